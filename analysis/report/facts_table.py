"""The data behind the page's table of facts."""

import base64
import zlib
from collections import defaultdict

import numpy as np

from analysis.report.page import rounded
from analysis.report.palette import styles
from analysis.report.types import Row
from analysis.report.wording import Scale, printable
from analysis.stats.prepared import PreparedLog
from fictional_knowledge.schema import kinds_in_order
from probes.answers import answered
from probes.choices import UNSCORED, Choices
from probes.log.types import ProbeLog

CURVE_NUMBERS = 400_000  # in all facts' curves, about 3 MB; past that they are thinned
FEWEST_POINTS = 200  # of a thinned curve


def _picks(log: ProbeLog) -> np.ndarray:
    """Return (probes, rows): the number of each probe's likeliest choice."""
    if log.choice_logprob is None:
        return np.full((len(log.probes), len(log.steps)), UNSCORED, "<i2")
    return np.ascontiguousarray(Choices(log.probes).picks(log.choice_logprob).T, "<i2")


def _mean_of_probes(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(1).filled(np.nan)


def _reply_changes(log: ProbeLog) -> list[list[tuple[int, str, bool]]]:
    """Each probe's replies, as the step from which each was given, its text, and whether it is right."""
    changes: list[list[tuple[int, str, bool]]] = [[] for _ in log.probes]
    if log.replies is None:
        return changes
    steps, texts = log.replies.steps, log.replies.texts  # (reply rows,) and (reply rows, probes)
    right = answered(log)[np.searchsorted(log.steps, steps)] == 1
    is_new = np.ones(texts.shape, bool)
    is_new[1:] = texts[1:] != texts[:-1]
    for row, column in np.argwhere(is_new):
        changes[column].append((int(steps[row]), printable(texts[row, column]), bool(right[row, column])))
    return changes


def facts_table(prepared: PreparedLog, scale: Scale) -> Row:
    log, values = prepared.log, prepared.scores[scale.measure]  # (rows, probes)
    scored = prepared.index.row(prepared.design(scale.measure).index.steps)  # the rows that have this measure
    arms = {fact: arm.name for arm in log.arms for fact in arm.facts}
    kinds = kinds_in_order(probe.kind for probe in log.probes)
    injections = defaultdict(set)
    for injection in log.injections:
        injections[injection.fact].add(int(injection.step))
    columns: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for column, probe in enumerate(log.probes):
        columns[probe.fact][probe.kind].append(column)
    points = max(FEWEST_POINTS, CURVE_NUMBERS // max(1, sum(map(len, columns.values()))))
    rows = scored[np.unique(np.linspace(0, len(scored) - 1, points).round().astype(int))]
    values = values[rows].astype(float)  # (points, probes)
    ends, picks, replies = values[[0, -1]], _picks(log), _reply_changes(log)

    facts = []
    for fact, by_kind in sorted(columns.items()):
        numbers = [column for group in by_kind.values() for column in group]
        first, last = _mean_of_probes(ends[:, numbers])
        probes = []
        for number in numbers:
            probe = log.probes[number]
            scores = rounded(ends[:, number])
            probes.append([probe.kind, probe.input, probe.target, probe.choices, scores, replies[number]])
        facts.append(
            {
                "fact": fact,
                "arm": arms.get(fact, ""),
                "passage": log.passages[fact] if fact < len(log.passages) else "",
                **dict(zip(("first", "last", "change"), rounded([first, last, last - first]), strict=True)),
                "injections": sorted(injections[fact]),
                "probes": probes,
                "curves": [
                    (kinds.index(kind), rounded(_mean_of_probes(values[:, group])))
                    for kind, group in by_kind.items()
                ],
                # Picks are never thinned. They seldom change, so they deflate to almost nothing.
                "picks": base64.b64encode(zlib.compress(picks[numbers].tobytes())).decode(),
            }
        )
    return {
        "steps": log.steps.tolist(),
        "curveSteps": log.steps[rows].tolist(),
        "hasPicks": log.choice_logprob is not None,
        "facts": facts,
        "kinds": [(kind, style["colour"]) for kind, style in styles(kinds).items()],
        "unit": scale.level_label,
        "percent": scale.is_share,
    }
