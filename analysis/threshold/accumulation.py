"""A model of how repeated encounters add up, fitted to an arm's mean curve of net gains.

Each encounter leaves a trace that rises to `height` at the peak and then decays by the law of Chang et al.,
1 − decay·log₁₀(1 + t / delay), down to 0. Traces add up to a strength x. With u = (x / scale)^power, the gain is
scale·ln(1 + u): the more is already known, the less one more encounter gives. A log probability has a power of 1.
Knowledge may have more, so that the first encounters show little. Accuracy rises by scale·u / (1 + u).
Knowledge also comes back when a fact is met again, so there each encounter restarts the decay of all earlier traces.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from analysis.stats.bootstrap import nanmean
from analysis.stats.estimates import Estimate, estimate
from analysis.threshold.aligned import AlignedMeanCurve

MAX_FITTED_ENCOUNTERS = 40
SUMMED = 48  # traces that are summed one by one; older ones are integrated
TINY = 1e-300
NO_CAP = 1e3  # nats; the room of a measure that is a difference of log probabilities, and so has no limit
PARAMETERS = ("height", "scale", "decay", "delay", "power")
HEIGHT, SCALE, DECAY, DELAY, POWER = range(len(PARAMETERS))
# The bounds of their logs. Height and scale are multiples of the largest gain seen.
LOWEST = np.log([1e-3, 0.05, 1e-3, 0.5, 1.0])
HIGHEST = np.log([1e3, 1e3, 5.0, 500.0, 3.0])


@dataclass(frozen=True)
class Accumulation:
    """The parameters are draws: the estimate, then one value a resample."""

    height: np.ndarray  # (draws,) of one trace at its peak
    scale: np.ndarray  # (draws,) the gain at which returns start to diminish
    decay: np.ndarray  # (draws,) the share of a trace lost per tenfold increase in steps
    delay: np.ndarray  # (draws,) in steps; it keeps the logarithm finite at the peak
    power: np.ndarray  # (draws,) above 1 where later encounters add more than the first
    peak_step: int
    room: float  # the largest possible gain: a log probability cannot pass 0
    # (draws,) for a share, the level before any encounter. The model then gives levels, not gains.
    floor: np.ndarray | None = None
    restores: bool = False  # whether an encounter, at its peak, makes earlier traces as young as its own
    oldest: int = 0  # the age of the oldest trace that was fitted, in steps
    times: int = 1  # the count of encounters that was fitted
    misfit: float = 0.0  # root mean square, as a share of the largest gain

    def trace(self, ages: np.ndarray) -> np.ndarray:
        """Return (draws, cases, encounters), as shares of the height. `ages` broadcasts against that."""
        rise = 1 - (1 - np.clip(ages / self.peak_step, 0, 1)) ** 2
        elapsed = np.maximum(ages - self.peak_step, 0) / self.delay[:, None, None]
        return rise * np.maximum(1 - self.decay[:, None, None] * np.log10(1 + elapsed), 0)

    def drive(self, traces: np.ndarray) -> np.ndarray:
        """From summed traces to u, both (draws, cases)."""
        return (self.height[:, None] * np.maximum(traces, 0) / self.scale[:, None]) ** self.power[:, None]

    def saturate(self, drive: np.ndarray) -> np.ndarray:
        return self.scale[:, None] * (np.log1p(drive) if self.floor is None else drive / (1 + drive))

    def gain(self, interval: np.ndarray, times: np.ndarray, after: np.ndarray) -> np.ndarray:
        """The gain `after` steps past the last of `times` encounters. The arrays are (draws or 1, cases)."""
        back = np.arange(min(SUMMED, int(times.max())))
        ages = after[..., None] + interval[..., None] * back
        if self.restores:  # all traces are as old as the youngest that has peaked
            youngest = after + interval * np.ceil(np.maximum(self.peak_step - after, 0) / interval)
            ages = np.minimum(ages, youngest[..., None])
            older = np.maximum(times - SUMMED, 0) * self.trace(youngest[..., None])[..., 0]
        else:
            newest, oldest = (after + interval * (n - 0.5) for n in (np.minimum(times, SUMMED), times))
            older = (self._area(oldest) - self._area(newest)) / interval
        recent = (self.trace(ages) * (back < times[..., None])).sum(-1)
        gain = np.minimum(self.saturate(self.drive(recent + older)), self.room)
        return gain if self.floor is None else np.clip(gain + self.floor[:, None], 0, 1)

    def _area(self, age: np.ndarray) -> np.ndarray:
        """The integral of a trace from its peak to `age`."""
        slope, delay = self.decay[:, None] / math.log(10), self.delay[:, None]
        u = np.minimum(1 + np.maximum(age - self.peak_step, 0) / delay, np.exp(np.minimum(1 / slope, 100)))
        return delay * ((u - 1) * (1 + slope) - slope * u * np.log(u)) + np.minimum(age - self.peak_step, 0)


@dataclass(frozen=True)
class Prediction:
    interval: int
    times: int
    gain: Estimate  # one spacing after the last encounter
    peak_gain: Estimate  # at the peak after the last encounter
    decades_beyond_data: float


def predict(model: Accumulation, interval: int, times: int) -> Prediction:
    after = np.array([[interval, model.peak_step]], float)
    kept, peak = model.gain(np.full((1, 2), float(interval)), np.full((1, 2), times), after).T
    return Prediction(interval, times, estimate(kept), estimate(peak), decades_beyond(model, interval, times))


def decades_beyond(model: Accumulation, interval: float, times: float) -> float:
    """How many powers of ten a schedule reaches past what was fitted."""
    reach = (
        max(interval / model.oldest, times / model.times)
        if model.restores
        else interval * times / model.oldest
    )
    return max(0.0, math.log10(reach)) if 0 < interval < math.inf else math.nan


def _observed_steps(encounters: np.ndarray, last: int, peak_step: int) -> np.ndarray:
    """The steps to fit: a few after each of up to 10 encounters, and more after the last.

    They are even in log time, and begin at the peak, since the model says little about the rise.
    """
    ends = np.r_[encounters[1:], last]
    chosen = np.linspace(0, min(len(encounters), MAX_FITTED_ENCOUNTERS) - 1, 10).round().astype(int)
    steps = []
    for number in np.unique(chosen):
        length = ends[number] - encounters[number]
        if length > 0:
            points = 14 if number == len(encounters) - 1 else 4
            steps += list(encounters[number] + np.geomspace(min(peak_step, length), length, points).round())
    return np.unique(steps).astype(int)


def fit_accumulation(curve: AlignedMeanCurve) -> Accumulation | None:
    """Return None where the log holds too few points, or no gain."""
    encounters, peak_step, measure = curve.encounters, curve.peak_step, curve.measure
    points = {step: curve.at(step) for step in _observed_steps(encounters, curve.last, peak_step)}
    steps = np.array([step for step, point in points.items() if point.draws is not None])
    floor = curve.start.draws if measure.is_share else None
    if len(steps) < 6 or (measure.is_share and floor is None):
        return None
    seen = np.array([points[step].draws for step in steps]).T
    if floor is not None:
        seen = np.clip(seen, 0, 1) - floor[:, None]
    size = float(seen[0].max())
    if not size > 0:
        return None
    room = measure.ceiling - curve.start.value
    room = room if 0 < room < NO_CAP else NO_CAP
    # `seen` is (draws, points). `ages` is (1, points, encounters), and negative before an encounter.
    ages = (steps[:, None] - encounters[:MAX_FITTED_ENCOUNTERS])[None]
    restores = not measure.jumps
    if restores:
        ages = np.minimum(ages, np.where(ages >= peak_step, ages, steps[-1]).min(2, keepdims=True))
    lowest, highest = LOWEST.copy(), HIGHEST.copy()
    if floor is not None:
        highest[SCALE] = math.log(room / size)
    if len(encounters) == 1:  # it shows nothing of saturation, so take the mildest that is possible
        lowest[SCALE] = highest[SCALE] = math.log(max(room, size) / size)
    if len(encounters) == 1 or measure.jumps:
        highest[POWER] = 0

    def model(logs: np.ndarray) -> Accumulation:
        height, scale, decay, delay, power = np.exp(logs).T
        return Accumulation(
            height * size, scale * size, decay, delay, power, peak_step, room, floor, restores
        )

    def solve(logs: np.ndarray, target: np.ndarray, rounds: int) -> tuple[np.ndarray, np.ndarray]:
        """Levenberg-Marquardt inside the bounds, on all rows of `logs` (fits, 5) at once."""
        residual, jacobian = _linearise(model(logs), ages, target, size)
        damping = np.full(len(logs), 1e-2)
        for _ in range(rounds):
            push = np.einsum("bpk,bp->bk", jacobian, residual)  # (fits, 5) minus the gradient
            # A parameter at a bound stays there while it is pushed outwards.
            free = ~(((logs <= lowest) & (push <= 0)) | ((logs >= highest) & (push >= 0)))
            slopes = jacobian * free[:, None]
            normal = slopes.transpose(0, 2, 1) @ slopes + damping[:, None, None] * np.eye(5)
            step = np.linalg.solve(normal, (push * free)[..., None])[..., 0]
            trial = np.clip(logs + step / np.maximum(np.abs(step).max(1, keepdims=True), 1), lowest, highest)
            new_residual, new_jacobian = _linearise(model(trial), ages, target, size)
            better = (new_residual**2).sum(1) < (residual**2).sum(1)
            logs[better], residual[better], jacobian[better] = (
                trial[better],
                new_residual[better],
                new_jacobian[better],
            )
            damping = np.clip(damping * np.where(better, 0.25, 6), 1e-7, 1e6)
        return logs, nanmean(residual**2, 1)

    # Fit the estimate from several starts, and then every resample from the best of them.
    powers = (1, 2) if highest[POWER] else (1,)
    starts = np.log(list(itertools.product([0.5], (0.3, 5), (0.1, 0.5), (1, 20), powers)))
    fits, errors = solve(np.clip(starts, lowest, highest), seen[:1], 60 * len(powers))
    best = fits[errors.argmin()]
    # Near no decay the search has no slope to follow, and every resample would stay there.
    start = best.copy()
    if best[DECAY] <= math.log(0.05):
        start[[DECAY, DELAY]] = np.log([0.1, 10])
    targets = np.where(np.isnan(seen[1:]), seen[0], seen[1:])
    resampled, _ = solve(np.tile(start, (len(targets), 1)), targets, 14 * len(powers))
    fitted = model(np.vstack([best, resampled]))
    return replace(
        fitted, oldest=max(1, int(ages.max())), times=ages.shape[2], misfit=math.sqrt(errors.min())
    )


def _linearise(
    model: Accumulation, ages: np.ndarray, target: np.ndarray, size: float
) -> tuple[np.ndarray, ...]:
    """Return the residuals, and the gain's derivatives by the logs of the parameters, in units of `size`.

    They are (fits, points) and (fits, points, 5).
    """
    distinct, where = np.unique(ages, return_inverse=True)  # evenly spaced encounters repeat most ages
    tally = np.zeros((len(distinct), ages.shape[1]))  # (ages, points): the traces of each age at each point
    np.add.at(tally, (where.reshape(ages.shape[1:]), np.arange(ages.shape[1])[:, None]), 1)
    distinct, tally = distinct[distinct > 0], tally[distinct > 0]
    trace = model.trace(distinct)[:, 0]  # (fits, ages)
    elapsed = np.maximum(distinct - model.peak_step, 0)
    decaying = (trace > 0) & (elapsed > 0)
    by_decay = (decaying * (trace - 1)) @ tally
    by_delay = (
        (decaying * elapsed / (elapsed + model.delay[:, None])) @ tally * model.decay[:, None] / math.log(10)
    )
    traces = trace @ tally  # (fits, points)
    drive = model.drive(traces)
    gain = model.saturate(drive)
    by_drive = model.scale[:, None] * drive / (1 + drive) ** (1 if model.floor is None else 2)
    by_height = by_drive * model.power[:, None]
    slope = by_height / np.maximum(traces, TINY)
    by_power = by_drive * np.log(np.maximum(drive, TINY))
    jacobian = np.stack([by_height, gain - by_height, slope * by_decay, slope * by_delay, by_power], -1)
    return (target - gain) / size, jacobian / size
