"""A scorer's probes and scores, as the log stores them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fictional_knowledge.schema import Fact
from probes.foils import foil_warning
from probes.log.notices import notices_meta
from probes.log.types import Arm, Replies
from probes.log.writer import LogHeader, Record
from probes.scoring.scorer import ProbeScorer, Scores

SCORE_CLOCKS = {"foils": "steps", "choices": "steps"}  # for `LogWriter.declare`
REPLY_CLOCKS = {"replies": "replies/steps"}  # only for a log that has replies


def log_header(
    scorer: ProbeScorer, facts: Sequence[Fact], arms: Sequence[Arm], meta: dict[str, Any]
) -> LogHeader:
    tables = {
        "probes/offsets": scorer.offsets,
        "probes/token_ids": np.array([token for span in scorer.spans for token in span.target], np.int64),
        "probes/straddles": np.array([span.straddles for span in scorer.spans]),
        "probes/sentence_tokens": np.array([len(span.ids) - 1 for span in scorer.spans], np.int64),
    }
    if scorer.passage_spans:
        tables["facts/passage_fact"] = np.array(scorer.passage_facts, np.int64)
        tables["facts/passage_tokens"] = np.array([len(s.target) for s in scorer.passage_spans], np.int64)
    if scorer.foils.size:
        tables["probes/foils"] = scorer.foils
        tables["probes/foil_tokens"] = scorer.by_foil([len(s.target) for s in scorer.texts.foils], missing=0)
    if scorer.texts.choices:
        tables["probes/choices"] = np.array([c for probe in scorer.probes for c in probe.choices], object)
        tables["probes/choice_offsets"] = scorer.choices.offsets
        tables["probes/choice_tokens"] = np.array([len(s.target) for s in scorer.texts.choices], np.int64)
        # Also if it is empty: a log without it is taken to be older, and its pairs are inferred from text.
        tables["probes/nested_choices"] = scorer.texts.nested_choices
    warnings = [*meta.get("warnings", ()), foil_warning(scorer.probes, arms, scorer.foils)]
    meta = meta | notices_meta(filter(None, warnings))
    return LogHeader(scorer.probes, arms, meta, [fact.passage for fact in facts], tables)


def score_record(step: int, scores: Scores) -> Record:
    rows = {
        "tokens/logit": scores.logit,
        "tokens/logprob": scores.logprob,
        "tokens/rank": scores.rank,
        "tokens/top_ids": scores.top_ids,
        "tokens/top_logprob": scores.top_logprob,
        "sentence/logprob_mean": scores.sentence_logprob_mean,
        "passage/logprob_mean": scores.passage_logprob_mean,
        "foils/logprob_sum": scores.foil_logprob_sum,
        "foils/logprob_first": scores.foil_logprob_first,
        "choices/logprob_sum": scores.choice_logprob_sum,
    }
    record = {"steps": np.array([step], np.int64)}
    for name, row in rows.items():
        if row is not None:
            dtype = np.float32 if row.dtype.kind == "f" else np.int32
            record[name] = row[None].astype(dtype)  # (1, ...)
    return record


def reply_record(replies: Replies) -> Record:
    assert replies.cut is not None and replies.answerable is not None
    return {
        "replies/steps": replies.steps.astype(np.int64),
        "replies/text": replies.texts,
        "replies/cut": replies.cut,
        "replies/answerable": replies.answerable,
    }
