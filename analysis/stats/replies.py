"""What the model says: how often taught answers leak to other subjects, and one fact's replies to quote."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from analysis.stats.changes import Probes, level, level_band, mean_of, share_change
from analysis.stats.curves import Curve
from analysis.stats.design import trained_facts
from analysis.stats.prepared import PreparedLog
from analysis.stats.results import Group
from analysis.stats.timing import encounters_by_fact
from probes.answers import answered, gives_answer, normalised_words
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


Words = tuple[str, ...]


def _leaks_in_replies(texts: np.ndarray, right_answers: Sequence[str], taught: set[Words]) -> np.ndarray:
    """From one probe's (rows,) replies to (rows,): whether each is wrong, and begins with a taught answer."""
    leaks = {}
    for text in set(texts.tolist()):
        words = tuple(normalised_words(text))
        is_taught = any(words[:length] in taught for length in range(1, len(words) + 1))
        leaks[text] = is_taught and not gives_answer(text, right_answers)
    return np.array([leaks[text] for text in texts.tolist()])


def _leaks_in_picks(
    picks: np.ndarray, choices: Sequence[str], right_answers: Sequence[str], taught: set[Words]
) -> np.ndarray:
    """The same from the (rows,) numbers of its likeliest choices. It is NaN where there is none."""
    right = {tuple(normalised_words(answer)) for answer in right_answers}
    spelt = [tuple(normalised_words(choice)) for choice in choices]
    leaking = [number for number, words in enumerate(spelt) if words in taught and words not in right]
    return np.where(picks == UNSCORED, np.nan, np.isin(picks, leaking))


def find_leakage(prepared: PreparedLog) -> tuple[Curve, ...]:
    """For each kind of probe in the controls and in the watched facts: from replies, or else from choices."""
    log, between = prepared.log, prepared.settings.between
    answers = {answer for probe in log.probes if probe.fact in prepared.taught for answer in probe.answers}
    taught = {tuple(normalised_words(answer)) for answer in answers} - {()}
    if not taught:
        return ()
    # `said` is (rows, probes).
    if log.replies and len(log.replies.steps) > 1 and np.isin(between or (), log.replies.steps).all():
        measure, steps, said = LEAKAGE_IN_REPLIES, log.replies.steps, log.replies.texts
    elif log.choice_logprob is not None and len(log.steps) > 1:
        measure, steps, said = LEAKAGE_IN_CHOICES, log.steps, Choices(log.probes).picks(log.choice_logprob)
    else:
        return ()

    def leaked(column: int) -> np.ndarray:
        probe = log.probes[column]
        # Another version's answer is about this very subject, so it has not leaked.
        right_answers = [
            answer for version in (probe, *prepared.versions.rivals(column)) for answer in version.answers
        ]
        if measure.needs == "replies":
            return _leaks_in_replies(said[:, column], right_answers, taught)
        return _leaks_in_picks(said[:, column], probe.choices, right_answers, taught)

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
            estimates = {
                "start": level(probes, scores[:, first], True),
                "end": level(probes, scores[:, last], True),
                "change": share_change(change.estimate(last), probes.facts),
            }
            group = Group(
                timing.arm.name, timing.arm.regime, kind, measure, estimates, probes.facts, len(columns)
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
    trained = trained_facts(log.arms)
    taught = trained | encounters.keys()
    column = next((column for column, probe in enumerate(log.probes) if probe.fact in taught), None)
    if log.replies is None or not len(log.replies.steps) or column is None:
        return None
    probe, steps = log.probes[column], log.replies.steps
    rows = {"before": 0} if len(steps) > 1 else {}
    if probe.fact not in trained:
        shown = encounters[probe.fact]
        before, after = np.searchsorted(steps, [shown[0], shown[-1]], "right").tolist()
        rows = {"before": before - 1, "at the peak": after}
    rows["at the end"] = len(steps) - 1
    replies, right = [], answered(log)[np.searchsorted(log.steps, steps), column]
    for when, row in rows.items():
        if 0 <= row < len(steps):
            text = str(log.replies.texts[row, column])
            replies.append(Reply(when, int(steps[row]), text, bool(right[row] == 1)))
    return Example(probe.fact, probe.input, probe.target, replies)
