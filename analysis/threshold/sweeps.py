"""The threshold as it is measured across arms that differ in spacing, set against one arm's prediction."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from analysis.stats.bootstrap import nanmean, ratio
from analysis.stats.estimates import Estimate, estimate
from analysis.stats.results import Group
from analysis.stats.run import Analysis
from analysis.threshold.accumulation import predict
from analysis.threshold.aligned import AlignedMeanCurve
from analysis.threshold.fit import ThresholdFit


@dataclass(frozen=True)
class SweepPoint:
    arm: str
    interval: int
    times: int
    measured: Estimate
    predicted: Estimate


@dataclass(frozen=True)
class Sweep:
    """Arms of one regime that differ in spacing. A threshold is 0 below their range and infinite above it."""

    regime: str
    kind: str
    predicted_from: str | None
    points: tuple[SweepPoint, ...]
    measured_steps: Estimate
    measured_tokens: Estimate
    predicted_steps: Estimate
    predicted_tokens: Estimate
    ratio: Estimate  # predicted over measured

    @property
    def times(self) -> int | None:
        """The count of encounters, if all points have the same."""
        return self.points[0].times if len({point.times for point in self.points}) == 1 else None

    @property
    def comparable(self) -> bool:
        """Whether the arms have one count or fill one length of time, so that the crossing is a threshold."""
        return self.times is not None or len({point.times * point.interval for point in self.points}) == 1


def interval_in_tokens(steps: Estimate, result: Analysis) -> Estimate:
    return steps.scaled(result.settings.tokens_per_step or math.nan)


def _measure(group: Group, curve: AlignedMeanCurve) -> SweepPoint | None:
    """The gain one spacing after the last encounter that has a whole spacing after it in the log."""
    interval = group.interval or 0
    if not interval:
        return None
    times = min(len(curve.encounters), curve.last // interval)
    if not times:
        return None
    measured = curve.at(times * interval)
    return SweepPoint(group.arm, interval, times, measured, Estimate()) if measured.known else None


def _families(fit: ThresholdFit) -> Iterator[tuple[str, str, list[SweepPoint]]]:
    """Yield (regime, kind, points). A count that was tried at several spacings is a sweep of its own.

    If that leaves an arm out, all the arms together come first.
    """
    all_points: dict[tuple[str, str], list[SweepPoint]] = defaultdict(list)
    for group in sorted(fit.first.groups, key=lambda group: group.interval or 0):
        curve = fit.curves.get((group.arm, group.kind))
        point = _measure(group, curve) if curve else None
        if point:
            all_points[group.regime, group.kind].append(point)
    for (regime, kind), points in all_points.items():
        counts = [[p for p in points if p.times == times] for times in sorted({p.times for p in points})]
        swept = list(filter(_several_intervals, counts))
        if len(swept) < len(counts) and _several_intervals(points):
            yield regime, kind, points
        for same_count in swept:
            yield regime, kind, same_count


def _several_intervals(points: Sequence[SweepPoint]) -> bool:
    return len({point.interval for point in points}) > 1


def _crossing(intervals: Sequence[int], gains: Sequence[Estimate], gain: float) -> Estimate:
    """Where the gains last fall below `gain`, interpolated in the log of the spacing."""
    if any(item.draws is None for item in gains):
        return Estimate()
    table = np.array([item.draws for item in gains]).T  # (draws, arms)
    distinct = np.unique(intervals)
    # (draws, spacings): arms of one spacing are averaged.
    table = np.stack([nanmean(table[:, np.array(intervals) == one], 1) for one in distinct], 1)
    x, reached, rows = np.log(distinct), table >= gain, np.arange(len(table))
    left = np.minimum(len(x) - 1 - reached[:, ::-1].argmax(1), len(x) - 2)
    share = np.clip(ratio(table[rows, left] - gain, table[rows, left] - table[rows, left + 1]), 0, 1)
    inside = np.exp(x[left] + share * (x[left + 1] - x[left]))
    return estimate(np.where(reached[:, -1], np.inf, np.where(reached.any(1), inside, 0)))


def find_sweeps(
    fit: ThresholdFit, predictor: ThresholdFit, gain: float, from_arm: str | None
) -> tuple[Sweep, ...]:
    """The predictions are by a model of `predictor`, which may be `fit`."""
    sweeps, result, models = [], fit.first, predictor.models
    for regime, kind, points in _families(fit):
        intervals = [point.interval for point in points]
        alike = (group for group in predictor.first.groups if (group.regime, group.kind) == (regime, kind))
        fitted = [g.arm for g in sorted(alike, key=lambda g: g.interval or 0) if (g.arm, kind) in models]
        # One arm alone predicts, so that the others test the model instead of shaping it.
        source = from_arm or (fitted[(len(fitted) - 1) // 2] if fitted else None)
        model = models.get((source or "", kind))
        if model:
            points = [replace(p, predicted=predict(model, p.interval, p.times).gain) for p in points]
        clear = any((point.arm, kind) in fit.gained for point in points)
        measured = _crossing(intervals, [point.measured for point in points], gain) if clear else Estimate()
        predicted, quotient = _crossing(intervals, [point.predicted for point in points], gain), Estimate()
        bracketed = all(0 < one.value < math.inf for one in (measured, predicted))
        if bracketed and measured.draws is not None and predicted.draws is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                quotient = estimate(predicted.draws / measured.draws)
        sweep = Sweep(
            regime=regime,
            kind=kind,
            predicted_from=source if model else None,
            points=tuple(points),
            measured_steps=measured,
            measured_tokens=interval_in_tokens(measured, result),
            predicted_steps=predicted,
            predicted_tokens=interval_in_tokens(predicted, result),
            ratio=quotient,
        )
        sweeps.append(sweep)
    return tuple(sweeps)
