"""The paper's metrics: effectivity and retainability probe by probe, then the outlier filter and the mean."""

from dataclasses import dataclass

import numpy as np

from analysis.stats.bootstrap import Resampler, inside_fences, ratio
from analysis.stats.changes import Probes
from analysis.stats.decay import MIN_POINTS, Bins, CurveDraws, fit_retention
from analysis.stats.estimates import estimate
from analysis.stats.results import Filtered, Metrics, Retention
from analysis.stats.timing import NEVER, StepIndex, Timing


@dataclass(frozen=True)
class ProbeValues:
    owners: np.ndarray
    effectivity: np.ndarray  # (probes, encounters)
    peak_gain: np.ndarray  # (probes,) from before the first encounter to the last maximum
    retainability: np.ndarray  # (probes, t)


def measure(
    probes: Probes, schedules: np.ndarray, timing: Timing, index: StepIndex, t: np.ndarray
) -> ProbeValues:
    """Measure each probe on one of the arm's schedules."""
    at, end, each = timing.at[schedules], timing.end[schedules], np.arange(len(schedules))
    before = index.read(probes.scores, timing.baseline[schedules])
    peak, peak_step = np.full(at.shape, np.nan), np.full(at.shape, NEVER)
    for encounter in range(at.shape[1]):
        first, last = index.row(at[:, encounter]) + 1, index.row(end[:, encounter])
        rows = first[:, None] + np.arange(max(1, (last - first).max() + 1))
        values = np.take_along_axis(probes.scores, np.minimum(rows, len(index.steps) - 1), 1)
        values = np.where((rows <= last[:, None]) & ~np.isnan(values), values, -np.inf)
        best = values.argmax(1)  # the first on a tie
        has_peak = np.isfinite(values[each, best])
        peak[has_peak, encounter] = values[each, best][has_peak]
        peak_step[has_peak, encounter] = index.steps[rows[each, best][has_peak]]
    final = timing.final[schedules]
    gain = peak[each, final] - before[:, 0]
    later = index.read(probes.scores, peak_step[each, final][:, None] + t)
    return ProbeValues(probes.owners, peak - before, gain, ratio(later - before[:, :1], gain[:, None]))


def measure_controls(
    controls: Probes, schedules: np.ndarray, timing: Timing, index: StepIndex, t: np.ndarray
) -> ProbeValues:
    """Measure every control probe on the arm's schedule, or on up to 8 of a staggered arm's schedules."""
    distinct = np.unique(schedules)
    chosen = distinct[np.linspace(0, len(distinct) - 1, min(len(distinct), 8)).round().astype(int)]
    parts = [measure(controls, np.full(len(controls.owners), one), timing, index, t) for one in chosen]
    order = np.argsort(np.tile(controls.owners, len(parts)), kind="stable")
    names = ("owners", "effectivity", "peak_gain", "retainability")
    return ProbeValues(*(np.concatenate([getattr(part, name) for part in parts])[order] for name in names))


def summarise(values: ProbeValues, t: np.ndarray, resampler: Resampler, factor: float) -> Metrics:
    owners, pooled = values.owners, values.effectivity.ravel()
    kept = inside_fences(values.retainability, factor)
    return Metrics(
        effectivity=estimate(
            resampler.filtered_mean(owners.repeat(values.effectivity.shape[1]), pooled, factor)
        ),
        per_encounter=tuple(
            estimate(resampler.filtered_mean(owners, e, factor)) for e in values.effectivity.T
        ),
        retention=_retention(values, kept, t, resampler, factor),
        effectivity_filter=_count(pooled, inside_fences(pooled[:, None], factor)),
        retainability_filter=_count(values.retainability, kept),
    )


def _count(values: np.ndarray, kept: np.ndarray) -> Filtered:
    known = int(np.count_nonzero(~np.isnan(values)))
    return Filtered(known, known - int(kept.sum()))


def _retention(
    values: ProbeValues, kept: np.ndarray, t: np.ndarray, resampler: Resampler, factor: float
) -> Retention | None:
    # In a hole of the log, a t that only a few probes reach would be the mean of other probes than the rest.
    reach = (~np.isnan(values.retainability)).sum(0)
    usable = np.flatnonzero(kept.any(0) & (2 * reach >= reach.max(initial=0)))
    if len(usable) < MIN_POINTS:
        return None
    bins = Bins(t[usable])
    facts, starts = np.unique(values.owners, return_index=True)
    sums = np.add.reduceat(np.where(kept, values.retainability, 0), starts)[:, usable]
    counts = np.add.reduceat(kept, starts, dtype=np.float64)[:, usable]
    curve = sums.sum(0) / counts.sum(0)

    # Setting the fences afresh in every resample at every t would cost more than all else together. They
    # are set afresh once a bin, and what that changes is added to the bin's resamples with fixed fences.
    marks = np.stack(
        [
            resampler.plain_filtered_mean(values.owners, values.retainability[:, i], factor)
            for i in usable[bins.marks]
        ],
        axis=1,
    )
    refiltering = np.nan_to_num(
        marks - resampler.plain_mean(facts, sums[:, bins.marks], counts[:, bins.marks])
    )
    binned = resampler.plain_mean(facts, bins.sum(sums), bins.sum(counts))
    binned += bins.mean(curve) - binned[0] + refiltering
    sample = resampler.plain_mean(facts, sums[:, bins.sample], counts[:, bins.sample])
    stretched = (resampler.stretch(draws, facts[counts.any(1)]) for draws in (binned, marks, sample))
    return fit_retention(CurveDraws(bins, curve, *stretched))
