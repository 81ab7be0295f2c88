"""Effectivity and retainability, corrected for drift and for the bias of taking a maximum.

Drift: the controls' mean change over the very same steps is subtracted.

The maximum (cross-fitting): each fact is read at a peak step that was chosen on *other* facts, so its own noise cannot
raise its gain. That holds for the controls too, since all facts of an arm share the controls' noise. Facts
are dealt into folds on a circle, and a fold's step is chosen on the half circle after it. With all other
folds, two folds would choose for each other; their values would be correlated, and intervals too narrow.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analysis.stats.bootstrap import nanmean, ratio
from analysis.stats.changes import Probes
from analysis.stats.decay import MIN_POINTS, Bins, CurveDraws, fit_retention
from analysis.stats.estimates import estimate
from analysis.stats.results import Metrics, Retention
from analysis.stats.timing import NEVER, StepIndex, Timing

MAX_FOLDS = 9
MAX_MISSING = 0.1  # a probe that lacks more of its steps would make its fact's mean jump


@dataclass(frozen=True)
class Facts:
    """One curve a fact: the mean over its probes of the change since the start."""

    numbers: np.ndarray  # (facts,) rising
    series: np.ndarray  # (facts, rows)
    weights: np.ndarray  # (facts,) the count of probes, so that a mean over facts is one over probes
    probes: Probes

    @property
    def folds(self) -> np.ndarray:
        return np.arange(len(self.numbers)) % MAX_FOLDS

    def mean(self, values: np.ndarray) -> np.ndarray:
        """From (facts, columns) to (draws, columns)."""
        draws = self.probes.resampler.mean(self.numbers, values, self.weights)
        return draws[0] + (draws - draws[0]) * np.sqrt(np.mean(self.probes.error_scale**2))


def by_fact(probes: Probes) -> Facts | None:
    """Return None for fewer than two facts, since a fact needs others to choose its peak."""
    known = ~np.isnan(probes.series)  # (probes, rows)
    scored = known.sum(1)
    keep = (scored > 0) & (scored >= (1 - MAX_MISSING) * np.median(scored))
    if len(np.unique(probes.owners[keep])) < 2:
        return None
    series, known = probes.series[keep], known[keep]
    start = series[np.arange(len(series)), known.argmax(1)]
    numbers, first, sizes = np.unique(probes.owners[keep], return_index=True, return_counts=True)
    sums = np.add.reduceat(np.where(known, series - start[:, None], 0), first, dtype=np.float64)
    means = ratio(sums, np.add.reduceat(known, first, dtype=np.int32))
    return Facts(numbers, means, sizes.astype(float), probes)


@dataclass(frozen=True)
class Gains:
    """Each fact's and each control's part in some columns of corrected gains."""

    arm: np.ndarray  # (facts, columns), minus the controls' mean
    control: np.ndarray  # (controls, columns), minus the controls' mean, averaged over the arm's schedules


class CrossFit:
    """Finds a group's peak, and reads its gains there. Without controls the drift is taken as 0.

    Steps are given as (schedules, columns) arrays, like those of `Timing`.
    """

    def __init__(self, facts: Facts, controls: Facts | None, timing: Timing, index: StepIndex) -> None:
        self.facts, self.controls, self.timing, self.index = facts, controls, timing, index
        self.schedules = timing.schedules(facts.numbers)  # (facts,) each one's row in the timing's arrays
        # (rows,): what training does to facts that it never shows.
        drift = (
            nanmean(controls.series, 0, controls.weights[:, None]) if controls else np.zeros(len(index.steps))
        )
        self._arm = facts.series - drift  # (facts, rows)
        # (controls, rows). Their mean is 0, but resampling them carries the drift's uncertainty into each gain.
        self._control = controls.series - drift if controls else drift[None]
        self._control_folds = controls.folds if controls else np.zeros(1, int)
        self._control_weights = controls.weights if controls else np.ones(1)
        # A cell is the facts that share a schedule and a fold, and so are read at the same steps.
        keys, self._cell_of = np.unique(self.schedules * MAX_FOLDS + facts.folds, return_inverse=True)
        self._cell_schedules, self._cell_folds = np.divmod(keys, MAX_FOLDS)
        self._by_cell = np.argsort(self._cell_of, kind="stable")
        self._cell_starts = np.searchsorted(self._cell_of[self._by_cell], np.arange(len(keys)))
        # Controls that lack the same rows can be summed before they are read, which keeps the work linear.
        self._filled = np.nan_to_num(self._control)
        patterns: dict[bytes, int] = {}
        self._patterns = [
            patterns.setdefault(row.tobytes(), len(patterns)) for row in np.isnan(self._control)
        ]

    def _alike_controls(self, labels: np.ndarray) -> list[list[int]]:
        """Divide the controls into sets that lack the same rows, and whose folds have the same label."""
        sets = defaultdict(list)
        for number, key in enumerate(zip(labels[self._control_folds].tolist(), self._patterns, strict=True)):
            sets[key].append(number)
        return list(sets.values())

    def _change(self, series: np.ndarray, since: np.ndarray, at: np.ndarray, limit: np.ndarray) -> np.ndarray:
        return self.index.read(series, at, limit) - self.index.read(series, since)

    def choose_peaks(self, final_only: bool = False) -> tuple[np.ndarray, int]:
        """Return the steps from encounter to peak by (fold, control fold), and those of the whole group."""
        timing = self.timing
        tables = [timing.baseline, timing.at, timing.end, timing.following]
        baseline, at, end, following = [timing.of_final(t)[:, None] for t in tables] if final_only else tables
        lags = np.arange(1, max(1, (end - at)[end != NEVER].max(initial=1)) + 1)
        if not final_only and len(timing.gaps):  # later lags would rest on the last encounter alone
            lags = lags[: timing.gaps.max()]
        # (folds, control folds, lags): the net gain at each lag after an encounter, as a weighted sum.
        shape = (self.facts.folds.max() + 1, self._control_folds.max() + 1, len(lags))
        sums, weights = np.zeros(shape), np.zeros(shape)
        sets, each = self._alike_controls(np.arange(shape[1])), self._control_weights
        # (sets, rows): the mean curve of each set of controls.
        pooled = np.array([each[alike] @ self._control[alike] / each[alike].sum() for alike in sets])
        membership = np.zeros((shape[1], len(sets)))  # (control folds, sets)
        for number, alike in enumerate(sets):
            membership[self._control_folds[alike[0]], number] = each[alike].sum()
        cells = np.split(self._by_cell, self._cell_starts[1:])
        for schedule, fold, members in zip(self._cell_schedules, self._cell_folds, cells, strict=True):
            # These three are (encounters × lags,), and so are the columns of `arm_change` and `control_change`.
            steps = np.minimum(at[schedule, :, None] + lags, end[schedule, :, None]).ravel()
            since, limit = baseline[schedule].repeat(len(lags)), following[schedule].repeat(len(lags))
            fact_weights = self.facts.weights[members]
            arm_change = nanmean(
                self._change(self._arm[members], since, steps, limit), 0, fact_weights[:, None]
            )
            control_change = np.nan_to_num(self._change(pooled, since, steps, limit))
            # (control folds, encounters, lags)
            net = (arm_change - membership @ control_change / membership.sum(1)[:, None]).reshape(
                shape[1], -1, len(lags)
            )
            weight = fact_weights.sum() * membership.sum(1)[:, None]
            sums[fold] += np.nansum(net, axis=1) * weight
            weights[fold] += (~np.isnan(net)).sum(1) * weight

        def best(total: np.ndarray, weight: np.ndarray) -> np.ndarray:
            return lags[np.nan_to_num(ratio(total, weight), nan=-np.inf).round(9).argmax(-1)]

        def of_others(table: np.ndarray) -> np.ndarray:
            across = np.einsum("ab,bcl->acl", _half_circle(shape[0]), table)
            return np.einsum("cd,adl->acl", _half_circle(shape[1]), across)

        return best(of_others(sums), of_others(weights)), int(best(sums.sum((0, 1)), weights.sum((0, 1))))

    def gains(
        self,
        since: np.ndarray,
        at: np.ndarray,
        peaks: np.ndarray | None = None,
        end: np.ndarray | None = None,
        limit: np.ndarray | None = None,
    ) -> Gains:
        """The change from `since` to `at`, plus the peak's lag if `peaks` is given, but at most to `end`.

        `peaks` is (folds, control folds). A fact is read once for each control fold, at the lag that neither it
        nor those controls chose, and the readings are averaged.
        """
        cells, index = self._cell_of, self.index
        end, limit = (np.full((len(at), 1), -NEVER) if x is None else x for x in (end, limit))
        # From here on these have a row for each cell.
        since, at, end, limit = (x[self._cell_schedules] for x in (since, at, end, limit))
        peaks = np.zeros((MAX_FOLDS, MAX_FOLDS), int) if peaks is None else peaks
        lags, before = peaks[self._cell_folds], index.read(self._arm, since[cells])
        # Control folds that give the same lags are read together.
        labels = (peaks[:, :, None] == peaks[:, None]).all(0).argmax(1)
        arm, shares = np.zeros((2, len(self._arm), at.shape[1]))  # (facts, columns)
        sums, weights = np.zeros((2, len(self._control), at.shape[1]))  # (controls, columns)
        for alike in self._alike_controls(labels):
            steps = np.minimum(at + lags[:, self._control_folds[alike[0]], None], end)
            change = index.read(self._arm, steps[cells], limit[cells]) - before
            known, share = ~np.isnan(change), self._control_weights[alike].sum()
            arm += np.where(known, change, 0) * share
            shares += known * share
            # (cells, columns): the weight of the facts that were read there, if these controls can be too.
            weight = np.add.reduceat((known * self.facts.weights[:, None])[self._by_cell], self._cell_starts)
            sample = np.broadcast_to(self._control[alike[0]], (len(steps), len(index.steps)))
            weight *= ~np.isnan(self._change(sample, since, steps, limit))
            others = self._filled[alike]
            sums[alike] = index.weighted_sum(others, steps, weight) - index.weighted_sum(
                others, since, weight
            )
            weights[alike] = weight.sum(0)
        return Gains(ratio(arm, shares), ratio(sums, weights))

    def draws(self, gains: Gains) -> np.ndarray:
        """Resample the arm and the controls, each with its own stretch, into (draws, columns)."""
        arm = self.facts.mean(gains.arm)
        return arm - self.controls.mean(gains.control) if self.controls else arm

    @cached_property
    def _peaks(self) -> tuple[np.ndarray, int]:
        return self.choose_peaks()

    @cached_property
    def last_peaks(self) -> tuple[np.ndarray, int]:
        """Those after the last encounter, whose window is never cut short."""
        cut = (self.timing.gaps < self.timing.window).any()
        return self.choose_peaks(final_only=True) if cut else self._peaks

    def metrics(self, t: np.ndarray) -> tuple[Metrics, int]:
        """Return the corrected metrics, and the lag of the group's peak."""
        timing, (peaks, peak_step) = self.timing, self._peaks
        each = self.gains(timing.baseline, timing.at, peaks, timing.end, timing.following)
        pooled = Gains(nanmean(each.arm, 1)[:, None], nanmean(each.control, 1)[:, None])
        metrics = Metrics(
            effectivity=estimate(self.draws(pooled)[:, 0]),
            per_encounter=tuple(map(estimate, self.draws(each).T)),
            retention=self._retention(self.last_peaks[0], t),
        )
        return metrics, peak_step

    def _retention(self, peaks: np.ndarray, t: np.ndarray) -> Retention | None:
        """A ratio of mean gains: a mean of each probe's ratio is ruled by denominators near 0."""
        start, final = self.timing.baseline[:, :1], self.timing.of_final(self.timing.at)[:, None]
        if len(t) < MIN_POINTS:
            return None
        peak = self.draws(self.gains(start, final, peaks))  # (draws, 1)
        if not estimate(peak[:, 0]).positive:
            return None
        later = self.gains(start, final + t, peaks)
        curve = self._mean(later) / peak[0, 0]  # (t,)
        usable = ~np.isnan(curve)
        if usable.sum() < MIN_POINTS:
            return None
        bins = Bins(t[usable])
        # Carry the peak step's uncertainty into the interval, since t counts from the peak. Take six quantiles
        # of the lags that the folds chose, and move each resample by what one of them would change.
        choices = np.sort(peaks.ravel())[((np.arange(6) + 0.5) / 6 * peaks.size).astype(int)]
        lags, which = np.unique(choices, return_inverse=True)
        others = np.array([self._mean(self.gains(start, final + lag + np.r_[0, t[usable]])) for lag in lags])
        moves = np.nan_to_num(ratio(others[:, 1:], others[:, :1]) - curve[usable])  # (lags, usable t)
        which = which[np.arange(len(peak) - 1) % len(which)]
        draws = []
        for view in (bins.mean, bins.at_marks, bins.at_sample):
            draws.append(
                ratio(self.draws(Gains(view(later.arm[:, usable]), view(later.control[:, usable]))), peak)
            )
            draws[-1][1:] += view(moves)[which]
        return fit_retention(CurveDraws(bins, curve[usable], *draws))

    def _mean(self, gains: Gains) -> np.ndarray:
        arm = nanmean(gains.arm, 0, self.facts.weights[:, None])
        return arm - nanmean(gains.control, 0, self._control_weights[:, None])


def _half_circle(folds: int) -> np.ndarray:
    """Row a marks the folds that choose for fold a. No two choose for each other, unless there are only two."""
    if folds <= 2:
        return np.eye(folds)[::-1]
    fold = np.arange(folds)
    ahead = (fold - fold[:, None]) % folds
    within_half = (ahead > 0) & (2 * ahead < folds)
    opposite = (2 * ahead == folds) & (fold[:, None] < fold)  # of two opposite folds, only one chooses
    return (within_half | opposite).astype(float)
