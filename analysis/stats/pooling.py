"""The mean over runs that differ only in seed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from analysis.stats.decay import x_intercept
from analysis.stats.estimates import Band, Estimate, average, difference, estimate
from analysis.stats.groups import in_tokens
from analysis.stats.results import CONTRASTED, Contrast, Group
from analysis.stats.run import Analysis
from analysis.stats.updates import Update
from analysis.stats.verdicts import Claims, JointTest

AVERAGED = (
    "start",
    "end",
    "change",
    "peak",
    "lost",
    "intercept",
    "corrected_intercept",
    "control_effectivity",
    *CONTRASTED,
)


def pool_estimates(estimates: Sequence[Estimate], rng: np.random.Generator) -> Estimate:
    """The mean over seeds. Seeds share their facts, so a resample holds the same facts in all of them.

    That covers how facts differ, and each fact's noise. Whatever else the seeds differ by is added as a random
    effect, whose variance is estimated by moments, as DerSimonian and Laird do.
    """
    if len(estimates) == 1:
        return estimates[0]
    from scipy.special import stdtrit  # slow to import

    mean, seeds = average(estimates), len(estimates)
    if mean.draws is None or any(math.isnan(item.low) for item in estimates):
        return Estimate(mean.value)
    table = np.array([item.draws for item in estimates])  # (seeds, draws)
    moves = table[:, 1:] - table[:, :1]
    if np.ptp(table) == 0:
        # A share of 0 or 1 is the same in every resample. The seeds' own Wilson intervals still bound it.
        low, high = np.mean([(item.low, item.high) for item in estimates], 0)
        return Estimate(mean.value, float(low), float(high), mean.draws)
    # The variance between seeds that the facts' noise explains. A normal's IQR is 1.349 standard deviations.
    quartiles = np.nanpercentile(moves - moves.mean(0), [25, 75], axis=1)
    explained = (((quartiles[1] - quartiles[0]) / 1.349) ** 2).sum() / (seeds - 1)
    excess = max(0.0, float(table[:, 0].var(ddof=1) - explained))
    # Student's t has heavy tails with few seeds. Its quantiles, shuffled, give steadier ends than random draws.
    count = moves.shape[1]
    effects = rng.permutation(stdtrit(seeds - 1, np.arange(1, count + 1) / (count + 1)))
    return estimate(mean.draws + np.r_[0, math.sqrt(excess / seeds) * effects])


class Pool:
    """One run, or several that differ only in seed."""

    def __init__(self, runs: Sequence[Analysis]) -> None:
        self.runs = runs
        # The seeds' random effect is drawn alike for every statistic, so that it moves a level and a slope together.
        # The draws follow from what was measured, so pools are independent, and renaming one changes no interval.
        ends = np.sort(np.nan_to_num([group.get("end").value for run in runs for group in run.table]))
        self._seed = [runs[0].settings.seed, *ends.astype(np.float16).view(np.uint16)]

    def mean(self, estimates: Sequence[Estimate]) -> Estimate:
        """A number that some seed lacks has no mean, since the others would not be a fair sample."""
        return pool_estimates(estimates, np.random.default_rng(self._seed))

    @cached_property
    def table(self) -> tuple[Group, ...]:
        """The groups that all seeds have."""
        return self.pooled([run.table for run in self.runs])

    def pooled(self, tables: Sequence[Sequence[Group]]) -> tuple[Group, ...]:
        members = defaultdict(list)
        for group in (group for table in tables for group in table):
            members[group.arm, group.kind, group.measure].append(group)
        return tuple(self._pooled(same) for same in members.values() if len(same) == len(self.runs))

    def in_own_measure(self) -> dict[tuple[str, str], Group]:
        return {
            (group.arm, group.kind): group for group in self.table if group.measure is self.runs[0].measure
        }

    @cached_property
    def claims(self) -> Claims:
        table = self.table if all(run.log for run in self.runs) else ()
        return Claims(table, bool(self.runs[0].settings.between), self._gap)

    def _gap(self, first: Group, second: Group) -> Estimate:
        gaps = []
        for run in self.runs:
            gains = {g.arm: g.final_gain for g in run.in_measure(first.measure) if g.kind == first.kind}
            gaps.append(difference(gains[first.arm], gains[second.arm]))
        return self.mean(gaps)

    @cached_property
    def analysis(self) -> "Pooled":
        first = self.runs[0]
        groups = tuple(group for group in self.in_own_measure().values() if group.taught)
        return Pooled(
            first.source,
            first.settings,
            groups,
            log=first.log,
            prepared=first.prepared,
            table=self.table,
            pool=self,
        )

    @cached_property
    def contrasts(self) -> tuple[Contrast, ...]:
        """Subtracted within a seed and then pooled, so that what a seed does to both sides cancels."""
        gaps = defaultdict(list)
        for item in (item for run in self.runs for item in run.contrasts):
            gaps[item.first, item.second, item.within, item.metric].append(item.difference)
        return tuple(
            Contrast(*key, self.mean(by_seed))
            for key, by_seed in gaps.items()
            if len(by_seed) == len(self.runs)
        )

    def _pooled(self, same: Sequence[Group]) -> Group:
        first, run = same[0], self.runs[0]
        if len(same) == 1:
            return first
        means = {name: self.mean([group.get(name) for group in same]) for name in AVERAGED}
        if first.measure.is_share:
            for name, lowest in (("start", 0), ("end", 0), ("peak", 0), ("change", -1)):
                mean = means[name]
                means[name] = replace(mean, low=max(mean.low, lowest), high=min(mean.high, 1))
        for prefix in ("", "corrected_"):  # an x-intercept follows from the pooled line, and is no mean
            crossing = x_intercept(means[f"{prefix}intercept"], means[f"{prefix}decay_constant"])
            if means["corrected_effectivity"].positive is False:
                crossing = Estimate()
            means[f"{prefix}x_intercept_log10_steps"] = crossing
            means[f"{prefix}x_intercept_log10_tokens"] = in_tokens(
                crossing, first, run.settings.tokens_per_step, run.meta
            )
        return replace(first, estimates=means, undermined=any(group.undermined for group in same))


@dataclass(frozen=True, kw_only=True)
class Pooled(Analysis):
    """Seeds as one analysis, so that they get a run's findings and tables. Its `log` only gives their design."""

    pool: Pool = field(repr=False)
    shared_test: JointTest | None = None  # of a report that claims more than this analysis does

    @property
    def seeds(self) -> Sequence[Analysis]:
        return self.pool.runs

    @property
    def held_out_loss(self) -> dict[str, Any] | None:
        losses = [run.held_out_loss for run in self.seeds if run.held_out_loss]
        if len(losses) < len(self.seeds):
            return None
        return losses[0] | {end: float(np.mean([loss[end] for loss in losses])) for end in ("start", "end")}

    @cached_property
    def claims(self) -> Claims:
        return self.pool.claims

    @cached_property
    def test(self) -> JointTest:
        return self.shared_test or super().test

    @cached_property
    def leakage(self) -> tuple[Group, ...]:
        return self.pool.pooled([run.leakage for run in self.seeds])

    @cached_property
    def updates(self) -> tuple[Update, ...]:
        """Those that all seeds have, at the same scored steps."""
        members = defaultdict(list)
        for update in (update for run in self.seeds for update in run.updates):
            members[update.arm, update.replaces, update.kind, update.steps.tobytes()].append(update)
        return tuple(self._pooled_update(same) for same in members.values() if len(same) == len(self.seeds))

    def _pooled_update(self, same: Sequence[Update]) -> Update:
        names = ("lead_before", "lead_at_peak", "lead", "fall", "cost")
        means: dict[str, Any] = {
            name: self.pool.mean([getattr(seed, name) for seed in same]) for name in names
        }
        if len({update.cost_measure for update in same}) > 1:
            means["cost"] = Estimate()
        # The band only bounds the crossover. It spans the seeds' own bands, which errs on the wide side.
        value, low, high = np.array(
            [(seed.curve.value, seed.curve.low, seed.curve.high) for seed in same]
        ).swapaxes(0, 1)
        curve = Band(value.mean(0), low.min(0), high.max(0))
        copies = np.mean([update.copies for update in same], 0)
        peak_step = round(np.mean([update.peak_step for update in same]))  # each seed is read at its own peak
        return replace(same[0], curve=curve, copies=copies, peak_step=peak_step, **means)
