"""Facts that replace others: the lead of the new answer over the old, log p(new) − log p(old) after one input."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from analysis.stats.blocking import popularity
from analysis.stats.changes import Probes, mean_of
from analysis.stats.estimates import Band, Estimate, difference
from analysis.stats.prepared import Cell, PreparedLog
from analysis.stats.results import Group
from analysis.stats.timing import NEVER, Timing
from probes.choices import choice_sets
from probes.log.types import regime_named


@dataclass(frozen=True)
class Update:
    """One kind of probe, in the facts of `arm` that replace facts of the arm `replaces`. Leads are in nats."""

    arm: str
    replaces: str
    kind: str
    pairs: int  # of probes
    steps: np.ndarray = field(repr=False)
    curve: Band = field(repr=False)  # the lead at those steps
    copies: np.ndarray = field(repr=False)  # of a new fact by each step from 0, as a mean; NaN if not known
    first_step: int  # the last scored step before the new version is first shown
    peak_step: int  # the scored step at the peak after it is last shown
    lead_before: Estimate
    lead_at_peak: Estimate
    lead: Estimate  # at the last step
    fall: Estimate  # from the peak to the last step
    # An arm of new facts that are taught at the same steps, and how much more they have gained by `peak_step`.
    cost_against: str | None
    cost_measure: str | None
    cost: Estimate

    @property
    def crossover_step(self) -> Estimate:
        """Where the mean lead turns positive. If it never does, there is only a lower bound.

        The interval inverts the curve's own: it runs from the last scored step at which the old answer clearly
        leads to the first at which the new one does, so sparse scores widen it.
        """
        searched = self.steps >= self.first_step
        steps, lead = self.steps[searched], self.curve.value[searched]
        behind, ahead = steps[self.curve.high[searched] < 0], steps[self.curve.low[searched] > 0]
        rising = np.flatnonzero((lead[:-1] <= 0) & (lead[1:] > 0))
        if len(rising):
            around = slice(rising[0], rising[0] + 2)
            step = math.floor(np.interp(0, lead[around], steps[around])) + 1
        elif (lead > 0).all():
            step = self.first_step
        else:
            return Estimate(low=float(behind.max(initial=self.first_step)), high=math.inf)
        if np.isnan(self.curve.low).all():
            return Estimate(float(step))
        low = behind[behind < step].max(initial=self.first_step)
        return Estimate(float(step), float(low), float(min(ahead[ahead >= step], default=math.inf)))

    @property
    def crossover_copies(self) -> Estimate:
        step = self.crossover_step
        ends = (step.value, step.low, step.high)
        if np.isnan(self.copies).all():
            return Estimate()
        value, low, high = (float(self.copies[int(end)]) if math.isfinite(end) else end for end in ends)
        return Estimate(value, low, high)


def find_updates(prepared: PreparedLog, evidence: Sequence[Group]) -> tuple[Update, ...]:
    """One for each pair of arms and kind in which the new version is taught. `evidence` is the verdicts'."""
    sums = prepared.answer_logprob
    if sums is None:
        return ()
    log = prepared.log
    arm_of = {fact: arm.name for arm in log.arms for fact in arm.facts}
    updates = []
    for group in evidence:
        cells = prepared.cells(group.measure)
        cell = next(cell for cell in cells if (cell.timing.arm.name, cell.kind) == (group.arm, group.kind))
        pairs = defaultdict(list)  # by the old version's arm
        for new, old in prepared.versions.pairs:
            if log.probes[new].kind == group.kind and log.probes[new].fact in cell.timing.schedule_of:
                pairs[arm_of.get(log.probes[old].fact, "")].append((new, old))
        for old_arm, columns in pairs.items():
            new, old = np.array(columns).T
            updates.append(_update(prepared, group, cell, old_arm, _leads(prepared, sums, new, old)))
    return tuple(updates)


def _leads(prepared: PreparedLog, sums: np.ndarray, new: np.ndarray, old: np.ndarray) -> Probes:
    """`new` and `old` are (pairs,) columns of `sums`, which is (rows, probes)."""
    log, owners = prepared.log, prepared.owners[new]
    sums = np.where(np.isinf(sums), np.nan, sums)
    scores = (sums[:, new] - sums[:, old]).T.astype(np.float64)  # (pairs, rows)
    series = scores.copy()
    # Where each answer is as often the new one as the old, its popularity cancels in the mean, and is no noise.
    for alike in choice_sets(log.probes, prepared.choice_offsets, new):
        if log.choice_logprob is None or np.isnan(scores[alike.members]).any():
            continue
        answers = [
            [log.probes[column].target.strip() for column in side[alike.members]] for side in (new, old)
        ]
        if sorted(answers[0]) != sorted(answers[1]):
            continue
        number_of = dict(zip(answers[0], alike.answers, strict=True))
        liked = popularity(log, alike, prepared.versions.is_rival_choice(new[alike.members]))  # (rows, k)
        effect = liked[:, alike.answers] - liked[:, [number_of[answer] for answer in answers[1]]]
        if np.isfinite(effect).all():
            series[alike.members] -= effect.T
    resampler = prepared.resampler(np.unique(owners).tolist())
    return Probes(new, owners, scores, series, np.ones(len(new)), resampler)


def _update(prepared: PreparedLog, group: Group, cell: Cell, old_arm: str, leads: Probes) -> Update:
    steps, timing = prepared.index.steps, cell.timing
    facts = set(leads.owners.tolist())
    shown = [item.step for item in prepared.log.injections if item.fact in facts and item.step < steps[-1]]
    if group.injected:
        first = max(0, int(prepared.index.row(np.array(min(shown)))))
        peak = int(np.searchsorted(steps, max([max(shown) + 1, *(group.peak_read_at or ())])))
        # A copy at step t first shows at t + 1.
        copies = np.bincount(np.add(shown, 1), minlength=steps[-1] + 1).cumsum() / len(facts)
    else:
        first, peak, copies = 0, len(steps) - 1, np.full(1, np.nan)
    lead = mean_of(leads, leads.series)
    fresh = _taught_alike(prepared, cell)
    cost = Estimate()
    if fresh:
        # Since the log's first step, when neither had been taught. The controls' drift would cancel.
        gains = [
            mean_of(arm.probes, arm.probes.series[:, [peak]] - arm.probes.series[:, :1])
            for arm in (fresh, cell)
        ]
        cost = difference(gains[0].estimate(), gains[1].estimate())
    return Update(
        arm=timing.arm.name,
        replaces=old_arm,
        kind=cell.kind,
        pairs=len(leads.owners),
        steps=steps,
        curve=lead.band(),
        copies=copies,
        first_step=int(steps[first]),
        peak_step=int(steps[peak]),
        lead_before=lead.estimate(first),
        lead_at_peak=lead.estimate(peak),
        lead=lead.estimate(-1),
        fall=difference(lead.estimate(peak), lead.estimate(-1)) if peak < len(steps) - 1 else Estimate(),
        cost_against=fresh.timing.arm.name if fresh else None,
        cost_measure=cell.measure.name if fresh else None,
        cost=cost,
    )


def _taught_alike(prepared: PreparedLog, cell: Cell) -> Cell | None:
    """The first arm of new facts that has this one's regime, copies and steps, to within one gap."""

    def first_and_last(timing: Timing) -> np.ndarray:
        return np.array([timing.at[timing.at != NEVER].min(), timing.at.max()])

    # A version that is left out of the schedule is unknown to the model. A watched one may be known from before.
    arms = [arm for arm in prepared.arms if regime_named(arm.regime).is_control]
    unknown = {fact for arm in arms for fact in arm.facts} - prepared.taught
    timing = cell.timing
    copies, leeway = prepared.mean_copies(timing), timing.gaps.max(initial=1)
    for other in prepared.cells(cell.measure):
        if other is cell or (other.kind, other.timing.arm.regime) != (cell.kind, timing.arm.regime):
            continue
        if not copies or prepared.mean_copies(other.timing) != copies:
            continue
        if not all(prepared.versions.others(fact) <= unknown for fact in other.timing.schedule_of):
            continue
        if np.abs(first_and_last(other.timing) - first_and_last(timing)).max() <= leeway:
            return other
    return None
