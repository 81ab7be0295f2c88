"""What the model says: how often taught answers leak to other subjects, and one fact's replies to quote."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from analysis.stats.changes import Probes, level, level_band, mean_of
from analysis.stats.curves import Curve
from analysis.stats.prepared import PreparedLog
from analysis.stats.results import Group
from analysis.stats.timing import encounters_by_fact
from probes.answers import gives_answer, normalised_words
from probes.choices import UNSCORED, Choices
from probes.log.types import ProbeLog, regime_named
from probes.measures import Measure

# These are no choice of `--measure`, since only facts that were never taught have them.
LEAKAGE_IN_REPLIES = Measure(
    "leakage",
    "leakage",
    "whether the reply is wrong, and is a taught fact's answer",
    lambda log: None,
    needs="replies",
    is_share=True,
)
LEAKAGE_IN_CHOICES = replace(
    LEAKAGE_IN_REPLIES,
    description="whether the likeliest choice is wrong, and is a taught fact's answer",
    needs="choices",
)


def find_leakage(prepared: PreparedLog) -> tuple[Curve, ...]:
    """For each kind of probe in the controls and in the watched facts: from replies, or else from choices."""
    log, between = prepared.log, prepared.settings.between
    taught = {
        tuple(normalised_words(answer))
        for probe in log.probes
        if probe.fact in prepared.taught
        for answer in probe.answers
    }
    if not taught:
        return ()
    if log.replies and len(log.replies.steps) > 1 and np.isin(between or (), log.replies.steps).all():
        measure, steps = LEAKAGE_IN_REPLIES, log.replies.steps
    elif log.choice_logprob is not None and len(log.steps) > 1:
        measure, steps = LEAKAGE_IN_CHOICES, log.steps
        picks = Choices(log.probes).picks(log.choice_logprob)  # (rows, probes)
    else:
        return ()
    lengths = {len(words) for words in taught} - {0}

    def leaked(column: int) -> np.ndarray:
        """Return (rows,): 1 or 0, and NaN where the probe has no pick."""
        probe = log.probes[column]
        # Another version's answer is about this very subject, so it has not leaked.
        own = [answer for version in (probe, *prepared.versions.rivals(column)) for answer in version.answers]
        if log.replies and measure is LEAKAGE_IN_REPLIES:
            texts, which = np.unique(log.replies.texts[:, column], return_inverse=True)
            said = [normalised_words(text) for text in texts]
            is_taught = [any(tuple(words[:length]) in taught for length in lengths) for words in said]
            return np.array(
                [hit and not gives_answer(t, own) for t, hit in zip(texts, is_taught, strict=True)]
            )[which]
        wrong = {tuple(normalised_words(choice)) for choice in probe.choices}
        wrong -= {tuple(normalised_words(answer)) for answer in own}
        leaks = [
            n for n, choice in enumerate(probe.choices) if tuple(normalised_words(choice)) in wrong & taught
        ]
        return np.where(picks[:, column] == UNSCORED, np.nan, np.isin(picks[:, column], leaks))

    first, last = np.searchsorted(steps, between or steps[[0, -1]])
    curves = []
    for timing in prepared.cohorts:
        if regime_named(timing.arm.regime).taught:
            continue
        facts = sorted(timing.schedule_of)
        for kind in prepared.kinds:
            columns = prepared.columns(facts, kind)
            scores = np.array([leaked(column) for column in columns], float).reshape(len(columns), len(steps))
            has = ~np.isnan(scores).all(1)
            if not has.any():
                continue
            columns, scores = columns[has], scores[has]  # (probes,) and (probes, rows)
            owners = prepared.owners[columns]
            probes = Probes(columns, owners, scores, scores, np.ones(len(columns)), prepared.resampler(facts))
            change = mean_of(probes, scores - scores[:, [first]])
            found = {
                "start": level(probes, scores[:, first], True),
                "end": level(probes, scores[:, last], True),
                "change": change.estimate(last),
            }
            group = Group(
                timing.arm.name, timing.arm.regime, kind, measure, found, probes.facts, len(columns)
            )
            curves.append(Curve(group, steps, level_band(probes, scores, True), change.band(), None))
    return tuple(curves)


class Reply(NamedTuple):
    when: str  # "before", "at the peak" or "at the end"
    step: int
    text: str  # a model's output, so it is untrusted
    answered: bool


class Example(NamedTuple):
    fact: int
    question: str
    answer: str
    replies: list[Reply]


def example_replies(log: ProbeLog) -> Example | None:
    """Return the replies to the first probe of the first fact that was taught, or None if the log has none.

    No reply has a say in that choice, or in the steps: the last with replies before the fact's first encounter,
    the first after its last, and the last of all. One that the log lacks is left out.
    """
    encounters = encounters_by_fact(log)
    regimes = {fact: regime_named(arm.regime) for arm in log.arms for fact in arm.facts}
    taught = {fact for fact, regime in regimes.items() if regime.taught and not regime.injected} | set(
        encounters
    )
    column = next((column for column, probe in enumerate(log.probes) if probe.fact in taught), None)
    if log.replies is None or not len(log.replies.steps) or column is None:
        return None
    probe, steps = log.probes[column], log.replies.steps
    rows = {"before": 0} if len(steps) > 1 else {}
    if probe.fact in encounters:
        shown = encounters[probe.fact]
        before, after = np.searchsorted(steps, [shown[0], shown[-1]], "right").tolist()
        rows = {"before": before - 1, "at the peak": after}
    rows["at the end"] = len(steps) - 1
    replies = []
    for when, row in rows.items():
        if 0 <= row < len(steps):
            text = str(log.replies.texts[row, column])
            replies.append(Reply(when, int(steps[row]), text, gives_answer(text, probe.answers)))
    return Example(probe.fact, probe.input, probe.target, replies)
