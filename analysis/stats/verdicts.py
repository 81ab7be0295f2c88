"""What a report may claim. All its claims are tested together, so that the chance of any false one is 5%."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from analysis.stats.estimates import ROUNDING, TAIL, Estimate, average, difference
from analysis.stats.results import MANY_ARMS, Contrast, Group
from probes.log.types import regime_named
from probes.measures import LOGPROB, Measure


class JointTest(NamedTuple):
    """A claim is clear if its interval, made so many times wider, still leaves out 0."""

    widening: float
    claims: int

    def sign(self, found: Estimate) -> int | None:
        """1 if it is clearly above 0, -1 if clearly below, otherwise 0; None where there is no interval."""
        if math.isnan(found.low) or not found.known:
            return None
        return int(np.sign(found.value)) if _distance(found) > self.widening else 0

    def above(self, found: Estimate) -> bool | None:
        sign = self.sign(found)
        return None if sign is None else sign > 0

    def largest_allowed(self, found: Estimate) -> float:
        """The largest true value that the test would not rule out."""
        return found.value + self.widening * (found.high - found.value)


def _distance(found: Estimate) -> float:
    """From 0, in units of the half of the interval that faces it."""
    half = found.value - found.low if found.value > 0 else found.high - found.value
    return (abs(found.value) - ROUNDING) / max(half, ROUNDING)


def joint_test(rises: Iterable[Estimate], differences: Iterable[Estimate]) -> JointTest:
    """Westfall and Young's step-down max-T test. The shared resamples carry how the claims are correlated.

    Of `rises`, a report only claims that they are above 0. Of `differences` it claims either sign.
    """
    distances, by_chance = [], []
    for claim, two_sided in [*((item, False) for item in rises), *((item, True) for item in differences)]:
        half = (claim.high - claim.low) / 2
        if claim.draws is not None and ROUNDING < half < math.inf:
            moves = np.nan_to_num(claim.draws[1:] - claim.value) / half
            by_chance.append(np.abs(moves) if two_sided else moves)
            distances.append(_distance(claim) if two_sided or claim.value > 0 else 0)
    undecided, widening = np.ones(len(distances), bool), 1.0
    while undecided.any():
        widening = max(1.0, float(np.quantile(np.array(by_chance)[undecided].max(0), 1 - 2 * TAIL)))
        cleared = undecided & (np.array(distances) > widening)
        if not cleared.any():
            break
        undecided &= ~cleared
    return JointTest(widening, len(distances))


@dataclass(frozen=True)
class Verdict:
    """Each answer is True, False where it was not seen, or None where it could not be measured."""

    evidence: Group  # in the strictest measure that the log has for it
    shown: Group  # the same probes in the measure that is easiest to read
    logprob: Group
    test: JointTest
    of_span: bool = (
        False  # it is about the change between two steps: a gain is `learned`, and a fall `forgetting`
    )

    @property
    def rose(self) -> bool | None:
        """Whether the evidence is above the controls' after the last encounter, or else at the end."""
        if self.of_span:
            return self.test.above(self.evidence.final_gain)
        at_peak = self.test.above(self.evidence.peak_gain)
        return self.stayed if self.stayed or at_peak is None else at_peak

    @property
    def stayed(self) -> bool | None:
        return None if self.of_span else self.test.above(self.evidence.final_gain)

    @property
    def fell(self) -> bool | None:
        return self.test.above(self.evidence.final_gain.scaled(-1)) if self.of_span else None

    @property
    def learned(self) -> bool | None:
        return self._as_knowledge(self.rose)

    @property
    def kept(self) -> bool | None:
        return self._as_knowledge(self.stayed)

    @property
    def forgetting(self) -> bool | None:
        if self.evidence.replaced:
            return None
        if self.of_span:
            return self.fell
        return self.test.above(self.evidence.lost) if self.rose else None

    @property
    def likelier(self) -> bool | None:
        """Whether the answers' log probability rose, which familiarity alone can do."""
        return Verdict(self.logprob, self.logprob, self.logprob, self.test, self.of_span).rose

    def _as_knowledge(self, gained: bool | None) -> bool | None:
        return None if gained and self.evidence.measure.includes_familiarity else gained


def pairs_to_contrast(names: Sequence[str]) -> list[tuple[str, str]]:
    """Every pair, or of many only each with the first."""
    pairs = itertools.combinations(names, 2)
    return [pair for pair in pairs if len(names) <= MANY_ARMS or pair[0] == names[0]]


class Claims:
    """The estimates of one run, or of pooled seeds, that its report may speak of. `--measure` changes none."""

    def __init__(
        self,
        table: Sequence[Group],
        of_span: bool = False,
        gap: Callable[[Group, Group], Estimate] | None = None,
    ) -> None:
        """`gap` gives one group's final gain minus another's, where that is known better than from the two."""
        self._of_span = of_span
        self._gap = gap or (lambda first, second: difference(first.final_gain, second.final_gain))
        by_place: dict[tuple[str, str], dict[Measure, Group]] = {}
        for group in table:
            by_place.setdefault((group.arm, group.kind), {})[group.measure] = group
        self._by_place = by_place
        self._candidates = [_strictest(own) for own in by_place.values() if own[LOGPROB].taught]
        self.evidence = [own[0] for own in self._candidates]
        self.differences = self._between_arms()
        self.lost_together = {} if of_span else self._lost_together()
        # Plain changes are all there is to say of watched facts, and of a log in which nothing has a verdict.
        judged = any(group.final_gain.positive is not None for group in self.evidence)
        self.changes = []
        for own in by_place.values():
            regime = regime_named(own[LOGPROB].regime)
            if not judged or not (regime.taught or regime.is_control):
                plain = dict.fromkeys(measure.shown_as for measure in own if measure.shown_as in own)
                self.changes += [own[measure] for measure in (*plain, LOGPROB) if measure]

    def _between_arms(self) -> list[Contrast]:
        found = []
        for kind in dict.fromkeys(group.kind for group in self.evidence):
            arms = {group.arm: group for group in self.evidence if group.kind == kind}
            if not self._of_span and not any(map(_may_rise, arms.values())):
                continue
            for first, second in pairs_to_contrast(list(arms)):
                # Two versions share their inputs, so they are not independent. Their lead compares them.
                if arms[first].measure is arms[second].measure and second not in arms[first].versions_in:
                    found.append(
                        Contrast(first, second, kind, "final_gain", self._gap(arms[first], arms[second]))
                    )
        return [item for item in found if item.difference.known]

    def _lost_together(self) -> dict[str, Estimate]:
        """By kind, the mean loss of the arms that gained. It can be clear where no single arm's is."""
        found = {}
        for kind in dict.fromkeys(group.kind for group in self.evidence):
            arms = [g for g in self.evidence if g.kind == kind and _may_rise(g) and g.lost.known]
            if len(arms) > 1 and len({group.measure for group in arms}) == 1:
                found[kind] = average([group.lost for group in arms])
        return found

    @property
    def rises(self) -> list[Estimate]:
        """Those behind the verdicts. Forgetting is only claimed of what rose, so it only counts there."""
        found = list(self.lost_together.values())
        for own in self._candidates:
            logprob = self._by_place[own[0].arm, own[0].kind][LOGPROB]
            for group in own if own[0] is logprob else [*own, logprob]:
                found += [group.final_gain.scaled(-1) if self._of_span else group.peak_gain, group.final_gain]
            found += [group.lost for group in own if _may_rise(group) and not self._of_span]
        return found

    @property
    def either_way(self) -> list[Estimate]:
        return [
            *(item.difference for item in self.differences),
            *(group.get("change") for group in self.changes),
        ]

    def verdicts(self, test: JointTest) -> tuple[Verdict, ...]:
        """Of equally strict measures, the first that shows a gain decides. The test allows for trying each."""
        found = []
        for own in self._candidates:
            groups = self._by_place[own[0].arm, own[0].kind]
            each = [
                Verdict(
                    g, groups.get(g.measure.shown_as or g.measure, g), groups[LOGPROB], test, self._of_span
                )
                for g in own
            ]
            found.append(next((verdict for verdict in each if verdict.rose or verdict.fell), each[0]))
        return tuple(found)


def _may_rise(group: Group) -> bool:
    return bool(group.peak_gain.positive or group.final_gain.positive)


def _strictest(groups: dict[Measure, Group]) -> list[Group]:
    def rank(group: Group) -> tuple[bool, int]:
        """One that has an interval comes before a stricter one that has none."""
        return group.final_gain.positive is not None, group.measure.strictness

    usable = [group for group in groups.values() if group.measure.strictness and not group.undermined]
    return [group for group in usable if rank(group) == max(map(rank, usable))]
