"""Fitting retention curves: the paper's line, its x-intercept, and rival laws on a held-out tail."""

from dataclasses import dataclass

import numpy as np

from analysis.stats.bootstrap import nanmean, ratio
from analysis.stats.estimates import Estimate, estimate
from analysis.stats.results import DecayLaw, Retention

MIN_POINTS = 3
FLAT = 1e-6  # a slope this small is the rounding of float32 scores
ROUND_T = np.unique(np.outer(10 ** np.arange(12), [1, 1.5, 2, 3, 4, 5, 7]).astype(np.int64))


class Bins:
    """Runs of t that end at round numbers. Resamples are kept by bin, so a long log costs no more."""

    def __init__(self, t: np.ndarray) -> None:
        self.t = t
        self.starts = np.unique(np.searchsorted(ROUND_T, t), return_index=True)[1]
        self.marks = np.r_[self.starts[1:], len(t)] - 1  # the last point of each bin
        self.sizes = self.marks - self.starts + 1
        self.log_t = self.sum(np.log10(t)) / self.sizes

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, axis=-1, dtype=np.float64)

    def mean(self, values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        return ratio(self.sum(np.where(known, values, 0)), self.sum(known))

    def at_marks(self, values: np.ndarray) -> np.ndarray:
        return values[:, self.marks]

    def at_sample(self, values: np.ndarray) -> np.ndarray:
        return values[:, self.sample]

    @property
    def sample(self) -> slice:
        """Evenly spaced points, few enough to resample one by one."""
        return slice(None, None, -(-len(self.t) // 400))


@dataclass(frozen=True)
class CurveDraws:
    """A mean curve, with draws of its bin means, of its values at the marks and at the sample."""

    bins: Bins
    values: np.ndarray
    binned: np.ndarray
    marks: np.ndarray
    sample: np.ndarray

    @classmethod
    def without_resamples(cls, t: np.ndarray, values: np.ndarray) -> "CurveDraws":
        bins, row = Bins(t), values[None]
        return cls(bins, values, bins.mean(row), row[:, bins.marks], row[:, bins.sample])


def fit_line(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weighted least squares of each row of y ≈ level − rate·x."""
    share = weights / weights.sum()
    centred = x - share @ x
    rate = -(y @ (share * centred)) / (share @ centred**2)
    return y @ share + rate * (share @ x), rate


def _unexplained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """1 − R² of each row's line."""
    x, y = x - x.mean(), y - y.mean(-1, keepdims=True)
    spread = np.einsum("...i,...i", y, y)
    return 1 - ratio((y @ x) ** 2, np.where(spread > FLAT**2 * len(x), spread, 0) * (x @ x))


def _r_squared(curve: CurveDraws) -> Estimate:
    x = np.log10(curve.bins.t)
    rest = float(_unexplained(x, curve.values))
    logs = np.log(np.maximum(_unexplained(x[curve.bins.sample], curve.sample[1:]), 1e-12))
    if np.isnan(logs).all():
        return Estimate(1 - rest)
    # A resampled curve holds its noise twice and so fits worse: keep the spread, but not that shift.
    return estimate(np.clip(1 - rest * np.exp(np.r_[0, logs - np.nanmedian(logs)]), 0, 1))


def x_intercept(level: Estimate, rate: Estimate) -> Estimate:
    """log₁₀ of the t at which the line reaches 0. Unless the line surely falls, only a lower bound is left."""
    if level.draws is None or rate.draws is None or not level.value > 0:
        return Estimate()
    crossing = estimate(np.where(rate.draws <= FLAT, np.inf, ratio(level.draws, rate.draws)))
    if rate.value > FLAT and not rate.low <= FLAT:
        return crossing
    return Estimate(low=crossing.low, high=np.inf) if np.isfinite(crossing.low) else Estimate()


def fit_retention(curve: CurveDraws) -> Retention:
    bins = curve.bins
    # The estimate is the fit to every point, as in the paper; the bins give the resamples' distance from it.
    exact = fit_line(np.log10(bins.t), curve.values, np.ones(len(bins.t)))
    if len(bins.sizes) > 1:
        binned = fit_line(bins.log_t, curve.binned, bins.sizes)
    else:
        binned = fit_line(np.log10(bins.t[bins.sample]), curve.sample, np.ones(curve.sample.shape[1]))
    level, rate = (estimate(draws - draws[0] + value) for draws, value in zip(binned, exact, strict=True))
    laws, tail_from = _compare_laws(curve, level, rate)
    return Retention(
        t=bins.t,
        values=curve.values,
        at={int(t): estimate(draws) for t, draws in zip(bins.t[bins.marks], curve.marks.T, strict=True)},
        decay_constant=rate,
        intercept=level,
        r_squared=_r_squared(curve),
        x_intercept_log10_steps=x_intercept(level, rate),
        laws=laws,
        tail_from=tail_from,
    )


def _fit_exponential(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares of each row of y ≈ level·exp(−rate·x), on y itself, which may be 0 or negative.

    The best level for a rate has a closed form, so only the rate is searched: on a grid for all rows at
    once, then between the grid's points by a parabola.
    """
    span = x[-1] - x[0]
    grid = np.linspace(-2, 6, 161)  # sinh of this is the fall over the whole range, in e-folds
    shapes = np.exp(-np.outer(np.sinh(grid) / span, x - x[0]))
    shapes *= weights / np.sqrt(shapes**2 @ weights)[:, None]
    explained = np.where(np.isnan(y), 0, y) @ shapes.T  # (rows, grid)
    explained *= explained
    best = np.clip(explained.argmax(1), 1, len(grid) - 2)
    left, middle, right = explained.take(best + len(grid) * np.arange(len(y)) + np.array([[-1], [0], [1]]))
    nudge = np.clip(np.nan_to_num(ratio(left - right, 2 * (left - 2 * middle + right))), -1, 1)
    rate = np.sinh(grid[best] + nudge * (grid[1] - grid[0])) / span
    shape = np.exp(-np.outer(rate, x - x[0]))
    level = (y * shape) @ weights / (shape**2 @ weights) * np.exp(np.minimum(rate * x[0], 300))
    return level, np.where(np.isnan(level), np.nan, rate)


def law_values(name: str, level: np.ndarray | float, rate: np.ndarray | float, t: np.ndarray) -> np.ndarray:
    if name == "log-linear":
        return level - rate * np.log10(t)
    return level * np.exp(np.minimum(-rate * (np.log(t) if name == "power" else t), 50))


def _compare_laws(
    curve: CurveDraws, level: Estimate, rate: Estimate
) -> tuple[tuple[DecayLaw, ...], int | None]:
    bins, y = curve.bins, curve.binned
    split = int(np.abs(np.log(bins.t[bins.starts] / (bins.t[0] + bins.t[-1]) * 2)).argmin())
    if split < 4:
        return (), None
    head, tail = slice(split), slice(split, None)
    geometric, arithmetic = 10**bins.log_t, bins.sum(bins.t) / bins.sizes
    fits, errors = {}, []
    for name, fit, x, t in (
        ("log-linear", fit_line, bins.log_t, geometric),
        ("power", _fit_exponential, np.log(geometric), geometric),
        ("exponential", _fit_exponential, arithmetic, arithmetic),
    ):
        early = fit(x[head], y[:, head], bins.sizes[head])
        predicted = law_values(name, early[0][:, None], early[1][:, None], t[tail])
        errors.append(np.sqrt(nanmean((predicted - y[:, tail]) ** 2, 1, bins.sizes[tail])))
        fits[name] = (level, rate) if fit is fit_line else tuple(map(estimate, fit(x, y, bins.sizes)))
    resampled = np.array(errors)[:, 1:]
    winners = resampled[:, ~np.isnan(resampled).any(0)].argmin(0)
    wins = ratio(np.bincount(winners, minlength=3), np.array(len(winners)))
    laws = zip(fits.items(), errors, wins, strict=True)
    return (
        tuple(
            DecayLaw(name, fit[0], fit[1], estimate(error), float(won)) for (name, fit), error, won in laws
        ),
        int(bins.t[bins.starts[split]]),
    )
