"""How many copies does a fact need? Arms that differ only in their count, and a rising curve through them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from analysis.stats.bootstrap import BLOCK
from analysis.stats.changes import level
from analysis.stats.estimates import Band, Estimate, average, combine, estimate
from analysis.stats.prepared import PreparedLog
from analysis.stats.ranking import final_statistic
from analysis.stats.results import Group
from analysis.stats.timing import Timing
from factcurve_core.errors import InputError
from probes.log.types import ProbeLog, regime_named
from probes.measures import Measure

STEEPNESS = np.geomspace(0.3, 5, 25)
CURVE_POINTS = 40


@dataclass(frozen=True)
class DosePoint:
    arm: str
    copies: float  # of each fact in all; 0 for the controls
    value: Estimate


@dataclass(frozen=True)
class DoseSeries:
    """Arms that differ only in their count of copies, and the rising curve that is fitted to them."""

    regime: str
    kind: str
    measure: str
    quantity: str  # "level" for a share; otherwise "gain", net of controls, or "change" without them
    points: tuple[DosePoint, ...]  # by rising copies
    copies: np.ndarray = field(repr=False)  # where `fitted` is given, over the tested range
    fitted: Band = field(repr=False)
    rises: bool | None  # whether the arms' values surely rise with the log of their copies
    level: float
    # The copies at which the curve reaches `level`. The value or an end is 0 where that is below the tested
    # range, and infinite where it is above.
    needed: Estimate

    @property
    def tested(self) -> tuple[float, float]:
        return float(self.copies[0]), float(self.copies[-1])


@dataclass(frozen=True)
class Hill:
    """The Hill equation: floor + rise · cⁿ / (cⁿ + halfⁿ) for c copies, with n the steepness.

    Each parameter is (draws, 1).
    """

    floor: np.ndarray
    rise: np.ndarray
    half: np.ndarray
    steepness: np.ndarray

    def at(self, copies: np.ndarray) -> np.ndarray:
        """Return (draws, copies)."""
        return self.floor + self.rise * _shape(copies, self.half, self.steepness)

    def needed(self, level: float) -> np.ndarray:
        """Return (draws,): the copies at which the curve reaches `level`, from 0 to infinity."""
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.clip((level - self.floor) / self.rise, 0, 1)
            return (self.half * (share / (1 - share)) ** (1 / self.steepness))[:, 0]


def _shape(copies: np.ndarray, half: np.ndarray, steepness: np.ndarray) -> np.ndarray:
    power = (copies / half) ** steepness
    return power / (1 + power)


def fit_hill(copies: np.ndarray, values: np.ndarray, ceiling: float = math.inf) -> Hill:
    """Least squares for each row of (draws, doses), with a rise of 0 or more that stays under `ceiling`.

    The floor and the rise have a closed form, so only the other two are searched, on a grid for all rows at
    once. With fewer than four distinct doses the steepness is 1.
    """
    doses = np.unique(copies)
    halves = np.geomspace(doses[doses > 0][0] / 10, doses[-1] * 1000, 140)
    half, steepness = (x.ravel() for x in np.meshgrid(halves, STEEPNESS if len(doses) > 3 else [1.0]))
    shapes = _shape(copies, half[:, None], steepness[:, None])  # (grid, doses)
    middle = shapes.mean(1)
    spread = np.maximum(((shapes - middle[:, None]) ** 2).sum(1), 1e-30)
    fits, rows = [], max(1, BLOCK // 16 // len(half))
    for block in np.split(values, range(rows, len(values), rows)):
        mean = block.mean(1, keepdims=True)
        along = (block - mean) @ shapes.T  # (rows, grid), as are the next three
        rise = np.maximum(along / spread, 0)
        floor, explained = mean - rise * middle, rise * along
        if math.isfinite(ceiling):
            # Where the top would pass it, the top is the ceiling and only the rise is free.
            gap, left = ceiling - block, 1 - shapes
            projected = np.maximum(gap @ left.T, 0)
            capped, over = projected / (left**2).sum(1), floor + rise > ceiling
            rise, floor = np.where(over, capped, rise), np.where(over, ceiling - capped, floor)
            explained = np.where(over, capped * projected - len(copies) * (ceiling - mean) ** 2, explained)
        best, each = explained.argmax(1), np.arange(len(block))
        fits.append(np.stack([floor[each, best], rise[each, best], half[best], steepness[best]]))
    return Hill(*np.hstack(fits)[:, :, None])


def dose_groups(prepared: PreparedLog, groups: Sequence[Group], statistic: str) -> list[list[Group]]:
    """For each dose series and kind, those of `groups` that have the statistic."""
    if prepared.settings.between:  # a dose's effect is its gain at the end, which a span does not give
        return []
    known = {(group.arm, group.kind): group for group in groups if group.get(statistic).known}
    all_series = []
    for family in dose_families(prepared):
        for kind in prepared.kinds:
            series = [known[timing.arm.name, kind] for timing in family if (timing.arm.name, kind) in known]
            if len({group.copies for group in series}) > 1:
                all_series.append(series)
    return all_series


def dose_slope(groups: Sequence[Group], statistic: str) -> Estimate:
    """The fitted curve cannot fall, so whether there is a rise is judged by the points' slope in log copies."""
    x = np.log([group.copies or 1 for group in groups])
    return combine((x - x.mean()) / x.var() / len(x), [group.get(statistic) for group in groups])


def find_doses(
    seeds: Sequence[PreparedLog], groups: Sequence[Group], measure: Measure, goal: float | None = None
) -> tuple[DoseSeries, ...]:
    """Fit each dose series of one log, or of pooled ones. `goal` is a level for a share, and otherwise a gain."""
    ceiling = 1 if measure.is_share else math.inf
    if goal is not None and not 0 < goal < ceiling:
        wanted = "an accuracy between 0 and 1" if measure.is_share else "a gain above 0"
        raise InputError(f"the level must be {wanted}, not {goal:g}")
    statistic = "end" if measure.is_share else final_statistic(groups)
    all_series = []
    for arms in dose_groups(seeds[0], groups, statistic):
        first = arms[0]
        points = [DosePoint(group.arm, group.copies or 0, group.get(statistic)) for group in arms]
        if statistic == "final_gain":
            # The controls' gain is net of themselves. Their uncertainty is in the other points.
            points.append(DosePoint("controls", 0, Estimate(0.0, 0.0, 0.0)))
        elif measure.is_share:
            controls = [seed.probes(seed.controls, first.kind, measure) for seed in seeds]
            ends = [level(probes, probes.series[:, -1], True) for probes in controls if probes]
            if len(ends) == len(seeds):
                points.append(DosePoint("controls", 0, average(ends) if len(ends) > 1 else ends[0]))
        points.sort(key=lambda point: point.copies)
        sought = goal or _default_goal(first)
        grid, fitted, needed = _fit(points, ceiling, sought)
        series = DoseSeries(
            regime=first.regime,
            kind=first.kind,
            measure=measure.name,
            quantity={"end": "level", "final_gain": "gain", "change": "change"}[statistic],
            points=tuple(points),
            copies=grid,
            fitted=fitted,
            rises=dose_slope(arms, statistic).positive,
            level=sought,
            needed=needed,
        )
        all_series.append(series)
    return tuple(all_series)


def _default_goal(group: Group) -> float:
    """In nats it is a doubling. For a share it is halfway from chance, or from 0, to 1."""
    if group.measure.is_share:
        return (1 + float(np.nan_to_num(group.chance))) / 2
    return math.log(2)


def _fit(points: Sequence[DosePoint], ceiling: float, goal: float) -> tuple[np.ndarray, Band, Estimate]:
    """Return a grid over the tested copies, the fitted curve on it, and the copies that reach the goal."""
    copies = np.array([point.copies for point in points])
    columns = [[p.value.value] if p.value.draws is None else p.value.draws for p in points]
    table = np.stack(np.broadcast_arrays(*columns), 1)  # (draws, doses)
    if any(math.isnan(point.value.low) for point in points):  # an arm of one fact has no resamples
        table = table[:1]
    curve = fit_hill(copies, table, ceiling)
    fewest, most = copies[copies > 0][0], copies[-1]
    grid = np.geomspace(fewest, most, CURVE_POINTS)
    fitted = np.array([(e.value, e.low, e.high) for e in map(estimate, curve.at(grid).T)])
    needed = curve.needed(goal)
    needed = np.where(needed < fewest, 0, np.where(needed > most, np.inf, needed))
    return grid, Band(*fitted.T), estimate(needed)


def dose_families(prepared: PreparedLog) -> list[list[Timing]]:
    """The sets of taught arms that differ only in their count, in times or in copies."""
    ranges = _ranges(prepared.log)
    # By the regime and how the encounters begin, then by their spacing, which is () where there is none.
    alike: dict[tuple, dict[tuple, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for timing in prepared.cohorts:
        regime = timing.arm.regime
        if not prepared.mean_copies(timing) or prepared.is_replaced(timing):
            continue
        if not regime_named(regime).injected:
            alike[regime, "unknown steps"][()].append(timing)
        elif timing.arm.name in ranges:
            alike[regime, "within", *ranges[timing.arm.name]][()].append(timing)
        elif timing.has_common_pattern:
            starts, gaps = np.unique(timing.at[:, 0]), np.diff(timing.common_pattern[0]).tolist()
            stagger = np.diff(starts[:2]).tolist()
            spacing = tuple(gaps[:1] if len(set(gaps)) == 1 else gaps)
            alike[regime, starts[0], *stagger][spacing].append(timing)
    families = []
    for (regime, *timing_key), spacings in alike.items():
        single = spacings.get((), [])  # one encounter has no spacing, so it starts the series of each
        # A `once` arm joins a series, but makes none with a single repeated arm: that is any run's design.
        once = alike.get(("once", *timing_key), {}).get((), []) if regime_named(regime).repeats else []
        for family in [single + spaced for spacing, spaced in spacings.items() if spacing] or [single]:
            if len(set(map(prepared.mean_copies, family))) > 1:
                families.append(family + once)
    return families


def _ranges(log: ProbeLog) -> dict[str, list[int]]:
    """By arm, the `within` from which its steps were drawn. Injections alone do not show it."""
    names, ranges = {arm.name for arm in log.arms}, {}
    schedule = (log.meta.get("config") or log.meta).get("schedule")  # a trace may have one without a config
    for position, entry in enumerate(schedule or ()):
        if isinstance(entry, dict) and entry.get("within"):
            # An arm without a name is called after its regime, and after its position too if that is taken.
            numbered = f"{entry['regime']}-{position}"
            default_name = numbered if numbered in names else entry["regime"]
            ranges[entry.get("name") or default_name] = entry["within"]
    return ranges
