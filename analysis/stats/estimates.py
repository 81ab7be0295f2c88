"""Numbers with their uncertainty, and sums and differences of them. A number that cannot be had is NaN."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from analysis.stats.bootstrap import Resampler, ratio

TAIL = 0.025
ROUNDING = 1e-9  # an interval must clear this, not 0, which rounding alone could pass


class Error(NamedTuple):
    """What one arm's facts add to the error of a mean. Its cluster-robust variance is the sum of squares."""

    by_cluster: np.ndarray  # (clusters,) or (clusters, columns)
    degrees_of_freedom: np.ndarray  # () or (columns,)


Errors = Mapping[Resampler, Error]  # arms are independent of each other


@dataclass(frozen=True)
class Estimate:
    """A number and its 95% confidence interval. An end is infinite where the data do not bound it."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    # The value, then one for each resample. Estimates of one log share their resamples, so differences are paired.
    draws: np.ndarray | None = field(default=None, repr=False, compare=False)
    errors: Errors | None = field(default=None, repr=False, compare=False)  # of a mean, or a sum of means

    @property
    def known(self) -> bool:
        return math.isfinite(self.value)

    @property
    def positive(self) -> bool | None:
        """Whether the whole interval is above 0; None where there is no interval."""
        return None if math.isnan(self.low) else self.low > ROUNDING

    def shifted(self, by: float) -> "Estimate":
        draws = None if self.draws is None else self.draws + by
        return Estimate(self.value + by, self.low + by, self.high + by, draws)

    def scaled(self, by: float) -> "Estimate":
        draws = None if self.draws is None else self.draws * by
        low, high = (self.high, self.low) if by < 0 else (self.low, self.high)
        return Estimate(self.value * by, low * by, high * by, draws)


@dataclass(frozen=True)
class Band:
    """A curve and its 95% interval at each point. All three are (points,)."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(draws: np.ndarray) -> Estimate:
    """The percentile interval of draws. Infinite draws count, so an unbounded interval stays unbounded."""
    value = float(draws[0])
    ordered = np.sort(draws[1:])
    if len(ordered) and math.isnan(ordered[-1]):  # NaN sorts last
        ordered = ordered[~np.isnan(ordered)]
    if math.isnan(value) or len(ordered) < max(1, len(draws) // 2):
        return Estimate(value, draws=draws)
    cut = max(0, round(TAIL * (len(ordered) + 1)) - 1)
    return Estimate(value, min(float(ordered[cut]), value), max(float(ordered[-1 - cut]), value), draws)


def student(degrees_of_freedom: np.ndarray | float) -> np.ndarray:
    """The standard errors in half of a 95% interval; NaN without a degree of freedom."""
    from scipy.special import stdtrit  # slow to import

    return stdtrit(np.where(np.greater(degrees_of_freedom, 0), degrees_of_freedom, np.nan), 1 - TAIL)


def welch(errors: Iterable[Error]) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard error of a sum of independent means, and its Welch-Satterthwaite degrees of freedom."""
    variances, degrees = np.array(
        [((e.by_cluster**2).sum(0), e.degrees_of_freedom) for e in errors]
    ).swapaxes(0, 1)
    total = variances.sum(0)
    combined = ratio(total**2, ratio(variances**2, degrees).sum(0))
    return np.sqrt(total), np.where(total > 0, combined, degrees.min(0))


def of_errors(value: float, errors: Errors) -> Estimate:
    """Welch's t interval, with draws from the shared resamples that are scaled to it."""
    error, degrees = welch(errors.values())
    half = float(error * student(degrees))
    if math.isnan(value) or math.isnan(half):
        return Estimate(value)
    moves = np.sum(
        [resampler.moves(e.by_cluster, int(e.degrees_of_freedom)) for resampler, e in errors.items()], 0
    )
    reach = np.sort(np.abs(moves))[round((1 - 2 * TAIL) * len(moves))]
    draws = value + moves * (half / reach if reach else 1)
    return Estimate(value, value - half, value + half, draws, errors)


def combine(weights: Iterable[float], estimates: Sequence[Estimate]) -> Estimate:
    """A weighted sum. What the estimates share, such as their facts or their controls, adds up or cancels."""
    terms = list(zip(weights, estimates, strict=True))
    value = float(sum(weight * item.value for weight, item in terms))
    if any(item.draws is None for item in estimates):
        return Estimate(value)
    if not all(item.errors for item in estimates):
        return estimate(np.sum([weight * np.asarray(item.draws) for weight, item in terms], 0))
    errors: dict[Resampler, Error] = {}
    for weight, item in terms:
        for resampler, (by_cluster, degrees) in (item.errors or {}).items():
            earlier = errors.get(resampler, Error(np.zeros(1), degrees))
            errors[resampler] = Error(
                earlier.by_cluster + weight * by_cluster, np.maximum(earlier.degrees_of_freedom, degrees)
            )
    return of_errors(value, errors)


def difference(first: Estimate, second: Estimate) -> Estimate:
    return combine([1, -1], [first, second])


def average(estimates: Sequence[Estimate]) -> Estimate:
    return combine([1 / len(estimates)] * len(estimates), estimates)
