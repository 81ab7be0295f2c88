"""Reading our own HDF5 log into memory, reduced to one value a probe and step."""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from factcurve_core.errors import InputError
from fictional_knowledge.schema import Probe
from probes.answers import unanswerable_warning
from probes.choices import Choices, without_longer_choices
from probes.design_checks import crossing_foils_warning
from probes.log.migration import inferred_nested_choices, migrated_notices
from probes.log.notices import Notice
from probes.log.store import BLOCK_BYTES, StoredLog
from probes.log.types import Injection, ProbeLog, Reduce, Replies, Span


def read_hdf5(
    path: str | Path, span: Span = "target", reduce: Reduce = "mean", tokens: bool = True
) -> ProbeLog:
    with StoredLog(path) as log:
        table = log.file["probes"]
        probes = _probes(log)
        steps = log.read("steps")
        if not len(steps):
            raise InputError(f"{path} holds no scored step yet")
        names = log.growing_names()
        logprob = _reduced(log, (len(steps), len(probes)), span, reduce)
        injections = tuple(log.injections())
        warnings = [*_notices(log, probes, injections), *_state_warnings(log, int(steps[-1]))]
        greedy = first_rank = foils = choice_logprob = None
        measures = {}
        if "tokens/rank" in names:
            greedy, first_rank = _ranks(log, logprob.shape)
        if "foils" in table:
            foils = table["foils"][:]
            if span != "sentence":  # a foil's sentence is another one, so only targets compare
                measures["specific"] = logprob - _after_foils(log, logprob.shape, span, reduce)
        if "choices" in table:
            nested, doubt = _nested_choices(log, probes)
            if doubt:
                warnings.append(doubt)
            blocks = (without_longer_choices(block, nested) for block in log.blocks("choices/logprob_sum"))
            choice_logprob = _joined(log, blocks, (len(steps), len(table["choices"])))
            measures |= _choice_measures(log, probes, choice_logprob)
        replies = None
        if "replies/steps" in names:
            replies = _replies(log, steps, len(probes))
            assert replies.answerable is not None
            unanswerable = unanswerable_warning(probes, np.all(replies.answerable, axis=0))
            if unanswerable:
                warnings.append(unanswerable)
        return ProbeLog(
            source=str(path),
            steps=steps,
            logprob=logprob,
            probes=probes,
            arms=log.arms,
            injections=injections,
            span=span,
            reduce=reduce,
            passages=tuple(log.texts("facts/passage")),
            train={n.removeprefix("train/"): log.read(n) for n in names if n.startswith("train/")},
            meta=log.meta | log.count_behind(),
            warnings=tuple(warnings),
            measurements=log.measurements(),
            offsets=table["offsets"][:] if "offsets" in table else None,
            logit=log.read("tokens/logit") if tokens and "tokens/logit" in names else None,
            rank=log.read("tokens/rank") if tokens and "tokens/rank" in names else None,
            measures=measures,
            foils=foils,
            greedy=greedy,
            first_rank=first_rank,
            choice_logprob=choice_logprob,
            replies=replies,
        )


def _replies(log: StoredLog, scored_steps: np.ndarray, probes: int) -> Replies:
    steps = log.read("replies/steps")
    tables = [log.read(f"replies/{name}") for name in ("text", "cut", "answerable")]
    if any(table.shape != (len(steps), probes) for table in tables) or not np.isin(steps, scored_steps).all():
        raise InputError(f"{log.path} is inconsistent: its replies do not match its steps and probes")
    return Replies(steps, *tables)


def _probes(log: StoredLog) -> tuple[Probe, ...]:
    table = log.file["probes"]
    columns = {
        "fact": table["fact"][:].tolist(),
        "index": table["index"][:].tolist(),
        **{name: log.texts(f"probes/{name}") for name in ("kind", "input", "target")},
    }
    if "choices" in table:
        choices = log.texts("probes/choices")
        columns["choices"] = [
            tuple(choices[start:end]) for start, end in pairwise(table["choice_offsets"][:])
        ]
    if "aliases" in table:
        columns["aliases"] = [tuple(json.loads(text)) for text in log.texts("probes/aliases")]
    if "chat" in table:
        columns["chat"] = table["chat"][:].tolist()
    if "replaces" in table:
        columns["replaces"] = [None if fact < 0 else fact for fact in table["replaces"][:].tolist()]
    rows = zip(*columns.values(), strict=False)
    return tuple(Probe(**dict(zip(columns, row, strict=True))) for row in rows)


def _nested_choices(log: StoredLog, probes: Sequence[Probe]) -> tuple[np.ndarray, Notice | None]:
    if "probes/nested_choices" in log.file:
        return log.read("probes/nested_choices"), None
    return inferred_nested_choices(log, probes)


def _ranks(log: StoredLog, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return whether greedy decoding gives each whole target, and the rank of its first token."""
    offsets, greedy, first = log.read("probes/offsets"), [], []
    for ranks in log.blocks("tokens/rank"):
        greedy.append(~_by_probe(ranks != 1, offsets, bool))
        first.append(ranks.take(offsets[:-1], axis=1))
    return _joined(log, greedy, shape, bool), _joined(log, first, shape, np.int32)


def _by_probe(tokens: np.ndarray, offsets: np.ndarray, dtype: type) -> np.ndarray:
    """Sum (rows, tokens) to (rows, probes). A sparse product does that three times as fast as `reduceat`."""
    from scipy.sparse import csr_array  # a released log is read without it

    owner = csr_array((np.ones(offsets[-1], dtype), np.arange(offsets[-1]), offsets))  # (probes, tokens)
    return (owner @ tokens.T).T


def _after_foils(log: StoredLog, shape: tuple[int, ...], span: Span, reduce: Reduce) -> np.ndarray:
    """Return (rows, probes): each target's score after its foils, as a mean over them."""
    divisor: np.ndarray | int = 1
    if (span, reduce) == ("target", "mean"):
        divisor = np.maximum(log.read("probes/foil_tokens"), 1)  # (probes, foils)
    blocks = log.blocks("foils/logprob_first" if span == "first" else "foils/logprob_sum")
    return _joined(log, ((block / divisor).mean(-1, dtype=np.float64) for block in blocks), shape)


def _choice_measures(log: StoredLog, probes: Sequence[Probe], sums: np.ndarray) -> dict[str, np.ndarray]:
    """From `sums` (rows, choices), return margin and accuracy, each (rows, probes)."""
    choices, shape = Choices(probes), (len(sums), len(probes))
    blocks = np.array_split(sums, min(len(sums), 1 + sums.nbytes // BLOCK_BYTES))  # to keep temporaries small
    return {
        "margin": _joined(log, map(choices.margin, blocks), shape),
        "accuracy": _joined(log, map(choices.accuracy, blocks), shape),
    }


def _reduced(log: StoredLog, shape: tuple[int, int], span: Span, reduce: Reduce) -> np.ndarray:
    """Return (rows, probes): the log probability of each probe's `span`."""
    names = log.growing_names()
    if span != "sentence" and "tokens/logprob" in names:
        offsets = log.file["probes/offsets"][:]
        divisor = np.diff(offsets) if reduce == "mean" else 1
        by_token = log.blocks("tokens/logprob")  # each (some rows, target tokens)
        if span == "first":
            blocks = (tokens[:, offsets[:-1]] for tokens in by_token)
        else:
            blocks = (_by_probe(tokens, offsets, np.float64) / divisor for tokens in by_token)
    elif f"{span}/logprob_mean" in names:
        factor = 1
        if reduce == "sum" and span != "first":
            if f"probes/{span}_tokens" not in log.file:
                raise InputError(
                    f"{log.path} holds means without token counts, so it has no sums. Use the mean."
                )
            factor = log.file[f"probes/{span}_tokens"][:]
        blocks = (means * factor for means in log.blocks(f"{span}/logprob_mean"))
    else:
        hint = " A run logs them with `probe.sentences: true`." if span == "sentence" else ""
        raise InputError(f"{log.path} holds no scores for the span '{span}'.{hint}")
    return _joined(log, blocks, shape)


def _joined(
    log: StoredLog, blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type = np.float32
) -> np.ndarray:
    """Stack blocks of rows into one array, which they must fill exactly."""
    values: np.ndarray = np.empty(shape, dtype)
    done = 0
    for block in blocks:
        if block.shape[1] != shape[1]:
            continue
        if done + len(block) <= shape[0]:
            values[done : done + len(block)] = block
        done += len(block)
    if done != shape[0]:
        raise InputError(f"{log.path} is inconsistent: its scores do not match its steps and probes")
    return values


def read_notices(log: StoredLog) -> list[Notice]:
    """Return a log's warnings without reading its scores."""
    return _notices(log, _probes(log), log.injections())


def _notices(log: StoredLog, probes: Sequence[Probe], injections: Sequence[Injection]) -> list[Notice]:
    texts, codes = log.meta.get("warnings", []), log.meta.get("warning_codes")
    if codes is None or len(codes) != len(texts):  # an earlier release wrote the sentences
        notices = migrated_notices(log, probes, injections)
    else:
        notices = [
            Notice(entry["code"], text, map(tuple, entry["groups"]))
            for text, entry in zip(texts, codes, strict=True)
        ]
    # Whoever forks a log can change its arms, so this one is not left to the writer alone.
    if "probes/foils" in log.file and not any(notice.code == "foils-across-arms" for notice in notices):
        crossing = crossing_foils_warning(probes, log.arms, log.read("probes/foils"))
        if crossing:
            notices.append(crossing)
    return notices


def _state_warnings(log: StoredLog, last_step: int) -> list[Notice]:
    if log.status == "finished":
        return []
    notices = [
        Notice("unfinished", f"The run has not finished ({log.status}); the log ends at step {last_step}.")
    ]
    if log.journal_problem:
        notices.append(Notice("journal-problem", log.journal_problem))
    return notices
