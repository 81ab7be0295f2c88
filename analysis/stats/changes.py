"""Means over probes, and their changes between two steps net of the controls: a difference-in-differences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from analysis.stats.bootstrap import Resampler, centred, nanmean, ratio
from analysis.stats.estimates import ROUNDING, Band, Error, Estimate, of_errors, student, welch
from analysis.stats.timing import StepIndex


@dataclass(frozen=True)
class Probes:
    """The probes of one kind in one arm, in order of fact."""

    columns: np.ndarray  # (probes,) in the log
    owners: np.ndarray  # (probes,) the fact of each
    scores: np.ndarray  # (probes, rows) as they were logged
    series: np.ndarray  # (probes, rows) with the same mean, but without what belongs to the answer alone
    error_scale: np.ndarray  # (probes,) corrects each residual, where residuals are not independent noise
    resampler: Resampler

    @property
    def facts(self) -> int:
        return len(np.unique(self.owners))


class Mean(NamedTuple):
    """Some columns of means, with what their intervals need."""

    value: np.ndarray  # (columns,)
    errors: dict[Resampler, Error]

    def minus(self, other: "Mean") -> "Mean":
        """`other` is of other facts."""
        negated = {
            key: Error(-error.by_cluster, error.degrees_of_freedom) for key, error in other.errors.items()
        }
        return Mean(self.value - other.value, self.errors | negated)

    def band(self) -> Band:
        error, degrees = welch(self.errors.values())
        half = error * student(degrees)
        return Band(self.value, self.value - half, self.value + half)

    def estimate(self, column: int = 0) -> Estimate:
        errors = {
            key: Error(error.by_cluster[:, column], error.degrees_of_freedom[column])
            for key, error in self.errors.items()
        }
        return of_errors(float(self.value[column]), errors)


def mean_of(probes: Probes, values: np.ndarray) -> Mean:
    """The means of (probes, columns), with Bell and McCaffrey's cluster-robust errors (CR2). NaN is left out."""
    values = values.astype(np.float64)
    clusters = probes.resampler.cluster_of(probes.owners)
    sums, counts = np.zeros((2, probes.resampler.clusters.max() + 1, values.shape[1]))
    np.add.at(sums, clusters, centred(values) * probes.error_scale[:, None])
    np.add.at(counts, clusters, ~np.isnan(values))
    # `sums` and `counts` are (clusters, columns). CR2 divides each cluster's residual by sqrt(1 − its leverage).
    total = counts.sum(0)
    errors = np.nan_to_num(ratio(sums, np.sqrt(total * (total - counts))))
    return Mean(nanmean(values, 0), {probes.resampler: Error(errors, np.count_nonzero(counts, 0) - 1)})


def level_band(probes: Probes, values: np.ndarray, is_share: bool) -> Band:
    """A share gets Wilson's interval at the effective number of probes, which is not empty at 0 or 1."""
    mean = mean_of(probes, values)
    if not is_share:
        return mean.band()
    share = np.clip(mean.value.round(12), 0, 1)
    error, degrees = welch(mean.errors.values())
    spread = share * (1 - share)
    # Where all probes agree, nothing shows how alike a fact's probes are, so each fact counts once.
    # Nor is a share known more finely than to one probe.
    size = np.where(spread > 0, spread / np.maximum(error, 1 / len(values)) ** 2, degrees + 1)
    pull = ratio(student(degrees) ** 2, size)  # z² / n in Wilson's formula
    middle = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    return Band(share, np.clip(middle - half, 0, share), np.clip(middle + half, share, 1))


def level(probes: Probes, values: np.ndarray, is_share: bool) -> Estimate:
    """The mean of one value a probe, with the interval that its curve has."""
    band = level_band(probes, values[:, None], is_share)
    estimate = mean_of(probes, values[:, None]).estimate()
    return replace(estimate, value=band.value.item(), low=band.low.item(), high=band.high.item())


def share_change(change: Estimate, facts: int) -> Estimate:
    """If all facts changed alike, there is no spread to go by. Use Wilson's bound on the share that might not."""
    if not change.high - change.low < ROUNDING:
        return change
    pull = float(student(facts - 1)) ** 2 / facts
    half = pull / (1 + pull)
    limit = max(1, abs(change.value))  # net of the controls, a change can pass 1
    return replace(change, low=max(change.value - half, -limit), high=min(change.value + half, limit))


class Changes(NamedTuple):
    net: np.ndarray  # (probes,) minus the controls' mean change over the same steps
    control: np.ndarray  # (control probes,) minus that mean, averaged over the arm's steps; may be empty


@dataclass(frozen=True)
class Compared:
    """An arm's probes of one kind, beside the controls' if there are any."""

    probes: Probes
    controls: Probes | None
    index: StepIndex

    def changes(self, since: np.ndarray, at: np.ndarray, limit: np.ndarray | None = None) -> Changes:
        """The steps are (probes, columns), and a probe's change is its mean over the columns.

        `at` is not interpolated from a row after `limit`.
        """
        read = self.index.read
        since, at, limit = np.broadcast_arrays(since, at, self.index.last if limit is None else limit)
        arm_change = read(self.probes.series, at, limit) - read(self.probes.series, since)
        if self.controls is None:
            return Changes(nanmean(arm_change, 1), np.empty(0))
        # The controls are read once for each distinct span.
        spans, which = np.unique([since.ravel(), at.ravel(), limit.ravel()], axis=1, return_inverse=True)
        series = self.controls.series
        control_change = read(series, spans[1], spans[2]) - read(series, spans[0])  # (control probes, spans)
        drift, uses = nanmean(control_change, 0), np.bincount(which.ravel(), ~np.isnan(arm_change.ravel()))
        net = arm_change - drift[which].reshape(arm_change.shape)
        return Changes(nanmean(net, 1), nanmean(control_change - drift, 1, uses))

    def gain(self, changes: Changes) -> Estimate:
        """The mean net change, with the controls' uncertainty. Without controls it is the plain change."""
        mean = mean_of(self.probes, changes.net[:, None])
        if self.controls:
            mean = mean.minus(mean_of(self.controls, changes.control[:, None]))
        return mean.estimate()

    def gain_to_readings(
        self, since: np.ndarray, readings: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Estimate:
        """The gain up to steps that were cross-fitted. A reading is (probes, 1) steps, and the controls to use."""
        each = [self.changes(since, at) for at, _ in readings]
        used = np.array([controls for _, controls in readings])  # (readings, control probes)
        net = nanmean(np.array([changes.net for changes in each]), 0, used.sum(1)[:, None])
        control = nanmean(np.array([changes.control for changes in each]), 0, used)
        return self.gain(Changes(net, control))
