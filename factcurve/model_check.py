"""The part of `facts check` that needs a model, and so torch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fictional_knowledge import Cloze, Fact, Problem
from fictional_knowledge.schema import Probe, kinds_in_order, list_probes, make_fact
from injection.config import named_model
from injection.models import resolve_model
from injection.pretrained import choose_device
from probes.scoring.head import text_config
from probes.scoring.joints import lead_ins
from probes.scoring.scorer import ProbeScorer, Scores
from probes.scoring.spans import check_chat, context_length, encode, spans_after, start_ids

LEAST_LEAD = 0.1  # of the way from chance to 100%: the least that counts as answering a kind


class OpenBook(NamedTuple):
    """The shares of one kind's probes that the model answers: by their choices, or else by greedy decoding."""

    kind: str
    probes: int
    alone: float
    with_passage: float
    chance: float

    @property
    def answerable(self) -> bool:
        """Whether the model clearly beats chance with the passage in front."""
        standard_error = math.sqrt(self.chance * (1 - self.chance) / self.probes)
        lead = max(2 * standard_error, LEAST_LEAD * (1 - self.chance))
        return self.with_passage >= min(1, self.chance + lead)


class ModelCheck(NamedTuple):
    problems: list[Problem]
    lengths: dict[str, list[int]]  # in tokens, for each sort of text
    open_book: list[OpenBook]


def check_with_model(
    facts: Sequence[Fact], name: str, revision: str | None, tokenizer_name: str | None
) -> ModelCheck:
    source = resolve_model(named_model(name, revision, tokenizer_name))
    tokenizer, probes = source.tokenizer(), list_probes(facts)
    check_chat(tokenizer, probes)
    model = source.load().to(choose_device("auto"))

    check = ModelCheck([], {"passage": [], "paraphrase": []}, [])
    _check_passages(check, facts, tokenizer, context_length(text_config(model)))
    if probes:
        scorer = ProbeScorer(model, tokenizer, facts)
        scores = scorer.score()
        _check_probes(check, facts, tokenizer, scorer, scores)
        _check_open_book(check, facts, tokenizer, model, _right(scores))
    return check


def _check_passages(check: ModelCheck, facts: Sequence[Fact], tokenizer: Any, context: int) -> None:
    for number, fact in enumerate(facts):
        if not fact.passage:
            continue
        for variant, ids in enumerate(encode(tokenizer, [fact.passage, *fact.paraphrases])):
            kind = "paraphrase" if variant else "passage"
            check.lengths[kind].append(len(ids))
            if context and len(ids) + 1 > context:  # it is injected with an end-of-text token
                detail = f"{len(ids)} tokens and an end token; the model reads {context}"
                check.problems.append(
                    Problem(number, kind, max(0, variant - 1), "longer than the context", detail)
                )


def _check_probes(
    check: ModelCheck, facts: Sequence[Fact], tokenizer: Any, scorer: ProbeScorer, scores: Scores
) -> None:
    for kind in kinds_in_order(probe.kind for probe in scorer.probes):
        check.lengths.update({f"{kind} probe": [], f"{kind} target": []})
    for probe, span, greedy, logprob in zip(
        scorer.probes, scorer.spans, scores.greedy, scores.logprob_sum, strict=True
    ):
        start_tokens = 0 if probe.chat else len(scorer.start_ids)
        check.lengths[f"{probe.kind} probe"].append(len(span.ids) - start_tokens)
        check.lengths[f"{probe.kind} target"].append(len(span.target))
        place = probe.fact, probe.kind, probe.index
        if span.straddles:
            detail = f"the token '{tokenizer.decode(span.target[:1])}' holds part of the input"
            check.problems.append(Problem(*place, "straddled span", detail))
        if greedy and facts[probe.fact].passage:  # a fact with no passage is there because it may be known
            detail = f"greedy decoding gives '{probe.target}' (log probability {logprob:.2f})"
            check.problems.append(Problem(*place, "model already answers", detail))


def _check_open_book(
    check: ModelCheck, facts: Sequence[Fact], tokenizer: Any, model: nn.Module, right_alone: np.ndarray
) -> None:
    """Score each probe after its passage, where it has one and the two fit the context together."""
    probes = list_probes(facts)
    numbers = [number for number, probe in enumerate(probes) if facts[probe.fact].passage]
    helped = [_after_passage(probes[number], facts[probes[number].fact]) for number in numbers]
    fitting = _fitting(helped, tokenizer, context_length(text_config(model)))
    if not fitting:
        return
    scores = ProbeScorer(model, tokenizer, [helped[place] for place in fitting]).score()
    by_kind = defaultdict(list)  # for each probe: right alone, right with the passage, and chance
    probes_of_kind = defaultdict(list)
    for place, right in zip(fitting, _right(scores), strict=True):
        probe = probes[numbers[place]]
        chance = 1 / len(probe.choices) if probe.choices else 0
        by_kind[probe.kind].append((right_alone[numbers[place]], right, chance))
        probes_of_kind[probe.kind].append(probe)
    for kind in kinds_in_order(by_kind):
        result = OpenBook(kind, len(by_kind[kind]), *np.mean(by_kind[kind], 0).tolist())
        check.open_book.append(result)
        if not result.answerable:
            check.problems.append(_unanswerable(result, probes_of_kind[kind], facts))


def _unanswerable(result: OpenBook, probes: Sequence[Probe], facts: Sequence[Fact]) -> Problem:
    detail = (
        f"with the passage in front, it answers {result.with_passage:.0%} of {result.probes} {result.kind} probes "
        f"(chance: {result.chance:.0%}), so a null result on them means little"
    )
    elsewhere = sum(p.target.strip().casefold() not in facts[p.fact].passage.casefold() for p in probes)
    if elsewhere:  # such a probe may need a second fact, which was not shown
        detail += f"; {elsewhere} of their targets are not in their own passage"
    return Problem(probes[0].fact, result.kind, probes[0].index, "model cannot answer this kind", detail)


def _after_passage(probe: Probe, fact: Fact) -> Fact:
    """Return a fact with this one probe, whose input now begins with the passage."""
    front = f"{fact.passage.rstrip()}\n"
    entry = fact.entry(probe.kind, probe.index)._replace(cloze=Cloze(front + probe.input, probe.target))
    # The new passage is there only to give the probe the joint that it had.
    (lead_in,) = lead_ins(probe, [probe.target], "auto", [fact])
    return make_fact(front + lead_in + probe.target.strip(), (), [entry])


def _fitting(facts: Sequence[Fact], tokenizer: Any, context: int) -> list[int]:
    """Of facts with one probe each, return the places of those whose target and choices the model can read."""
    probes = list_probes(facts)
    answers = [probe.choices or [probe.target] for probe in probes]
    spans = spans_after(tokenizer, probes, answers, start_ids(tokenizer, None), "auto", facts)
    longest = [max(len(span.ids) for span in probe_spans) for probe_spans in spans]
    return [place for place, length in enumerate(longest) if not context or length - 1 <= context]


def _right(scores: Scores) -> np.ndarray:
    """Return (probes,): 1 where the right choice wins or, with no choices, greedy decoding gives the target."""
    if scores.accuracy is None:
        return scores.greedy.astype(float)
    return np.where(np.isnan(scores.accuracy), scores.greedy, scores.accuracy)
