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

    def sign(self, estimate: Estimate) -> int | None:
        """1 if it is clearly above 0, -1 if clearly below, otherwise 0; None where there is no interval."""
        if math.isnan(estimate.low) or not estimate.known:
            return None
        return int(np.sign(estimate.value)) if _distance(estimate) > self.widening else 0

    def above(self, estimate: Estimate) -> bool | None:
        sign = self.sign(estimate)
        return None if sign is None else sign > 0

    def largest_allowed(self, estimate: Estimate) -> float:
        """The largest true value that the test would not rule out."""
        return estimate.value + self.widening * (estimate.high - estimate.value)


def _distance(estimate: Estimate) -> float:
    """From 0, in units of the half of the interval that faces it."""
    half = estimate.value - estimate.low if estimate.value > 0 else estimate.high - estimate.value
    return (abs(estimate.value) - ROUNDING) / max(half, ROUNDING)


def joint_test(rises: Iterable[Estimate], differences: Iterable[Estimate]) -> JointTest:
    """Westfall and Young's step-down max-T test. The shared resamples carry how the claims are correlated.

    Of `rises`, a report only claims that they are above 0. Of `differences` it claims either sign.
    """
    # Both are in half-widths of each claim's interval, so 1 is just significant for a claim on its own.
    distances = []  # (claims,) from 0
    by_chance = []  # (claims, resamples) the bootstrap's null distribution
    for claims, two_sided in ((rises, False), (differences, True)):
        for claim in claims:
            half = (claim.high - claim.low) / 2
            if claim.draws is None or not ROUNDING < half < math.inf:
                continue
            moves = np.nan_to_num(claim.draws[1:] - claim.value) / half
            by_chance.append(np.abs(moves) if two_sided else moves)
            distances.append(_distance(claim) if two_sided or claim.value > 0 else 0)

    # Step down: the claims that pass leave the maximum, which lowers the critical value for the rest.
    undecided = np.ones(len(distances), bool)
    widening = 1.0
    while undecided.any():
        largest = np.array(by_chance)[undecided].max(0)  # (resamples,)
        widening = max(1.0, float(np.quantile(largest, 1 - 2 * TAIL)))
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
    # It is about the change between two steps: a gain is `learned`, and a fall `forgetting`.
    of_span: bool = False

    @property
    def rose(self) -> bool | None:
        """Whether the evidence is above the controls' after the last encounter, or else at the end."""
        if self.of_span:
            return self.test.above(self.evidence.final_gain)
        at_peak = self.test.above(self.evidence.peak_gain)
        if self.stayed or at_peak is None:
            return self.stayed
        return at_peak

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
        # For each taught arm and kind, its groups in the strictest measures.
        self._candidates = [
            _strictest(by_measure) for by_measure in by_place.values() if by_measure[LOGPROB].taught
        ]
        self.evidence = [candidates[0] for candidates in self._candidates]
        self.differences = self._between_arms()
        self.lost_together = {} if of_span else self._lost_together()
        # Plain changes are all there is to say of watched facts, and of a log in which nothing has a verdict.
        judged = any(group.final_gain.positive is not None for group in self.evidence)
        self.changes = []
        for by_measure in by_place.values():
            regime = regime_named(by_measure[LOGPROB].regime)
            if not judged or not (regime.taught or regime.is_control):
                plain = dict.fromkeys(
                    measure.shown_as for measure in by_measure if measure.shown_as in by_measure
                )
                self.changes += [by_measure[measure] for measure in (*plain, LOGPROB) if measure]

    def _between_arms(self) -> list[Contrast]:
        contrasts = []
        for kind in dict.fromkeys(group.kind for group in self.evidence):
            arms = {group.arm: group for group in self.evidence if group.kind == kind}
            if not self._of_span and not any(map(_may_rise, arms.values())):
                continue
            for first, second in pairs_to_contrast(list(arms)):
                # Two versions share their inputs, so they are not independent. Their lead compares them.
                if arms[first].measure is arms[second].measure and second not in arms[first].versions_in:
                    contrasts.append(
                        Contrast(first, second, kind, "final_gain", self._gap(arms[first], arms[second]))
                    )
        return [item for item in contrasts if item.difference.known]

    def _lost_together(self) -> dict[str, Estimate]:
        """By kind, the mean loss of the arms that gained. It can be clear where no single arm's is."""
        mean_losses = {}
        for kind in dict.fromkeys(group.kind for group in self.evidence):
            arms = [g for g in self.evidence if g.kind == kind and _may_rise(g) and g.lost.known]
            if len(arms) > 1 and len({group.measure for group in arms}) == 1:
                mean_losses[kind] = average([group.lost for group in arms])
        return mean_losses

    @property
    def rises(self) -> list[Estimate]:
        """Those behind the verdicts. Forgetting is only claimed of what rose, so it only counts there."""
        claims = list(self.lost_together.values())
        for candidates in self._candidates:
            first = candidates[0]
            tested = list(candidates)
            if first.measure is not LOGPROB:  # a verdict also says whether the answers became likelier
                tested.append(self._by_place[first.arm, first.kind][LOGPROB])
            for group in tested:
                if self._of_span:
                    claims += [group.final_gain.scaled(-1), group.final_gain]
                else:
                    claims += [group.peak_gain, group.final_gain]
            if not self._of_span:
                claims += [group.lost for group in candidates if _may_rise(group)]
        return claims

    @property
    def either_way(self) -> list[Estimate]:
        return [
            *(item.difference for item in self.differences),
            *(group.get("change") for group in self.changes),
        ]

    def verdicts(self, test: JointTest) -> tuple[Verdict, ...]:
        """Of equally strict measures, the first that shows a gain decides. The test allows for trying each."""
        verdicts = []
        for candidates in self._candidates:
            by_measure = self._by_place[candidates[0].arm, candidates[0].kind]
            tried = []
            for group in candidates:
                shown = by_measure.get(group.measure.shown_as or group.measure, group)
                tried.append(Verdict(group, shown, by_measure[LOGPROB], test, self._of_span))
            clear = [verdict for verdict in tried if verdict.rose or verdict.fell]
            verdicts.append(clear[0] if clear else tried[0])
        return tuple(verdicts)


def _may_rise(group: Group) -> bool:
    return bool(group.peak_gain.positive or group.final_gain.positive)


def _strictest(groups: dict[Measure, Group]) -> list[Group]:
    def rank(group: Group) -> tuple[bool, int]:
        """One that has an interval comes before a stricter one that has none."""
        return group.final_gain.positive is not None, group.measure.strictness

    usable = [group for group in groups.values() if group.measure.strictness and not group.undermined]
    return [group for group in usable if rank(group) == max(map(rank, usable))]
