"""95% confidence intervals for the studies' means, shares and paired differences. No torch.

`facts` numbers the fact that each value belongs to. Examples of one fact tend to be right or wrong together, so
whole facts are resampled, by the delete-one jackknife. Where each fact has one example, the intervals are exactly
Student's, Wilson's, and Agresti and Min's.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from analysis.stats.estimates import student

Z = 1.959963984540054  # the normal distribution's 97.5% quantile
Interval = tuple[float, float, float]  # the estimate, and the low and high ends


def standard_error(values: np.ndarray) -> float:
    """Of the mean of independent values; NaN for fewer than two."""
    if len(values) < 2:
        return math.nan
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def mean_interval(values: ArrayLike, facts: ArrayLike | None = None) -> Interval:
    """Student's t interval. Without `facts`, the values are independent."""
    values = np.asarray(values, float)
    if facts is None:
        facts = np.arange(len(values))
    mean = float(values.mean())
    half = _jackknife_half_width(values, facts)
    return mean, mean - half, mean + half


def share_interval(right: ArrayLike, facts: ArrayLike) -> Interval:
    """Wilson's interval at the effective sample size. Unlike a t interval, it has a width at 0% and 100%."""
    right = np.asarray(right, float)
    share, size = float(right.mean()), _effective_size(right, facts)
    centre = (share * size + Z**2 / 2) / (size + Z**2)
    half = Z * math.sqrt(share * (1 - share) * size + Z**2 / 4) / (size + Z**2)
    # Rounding must not put an end past the share itself, or past 0 or 1.
    return share, float(np.clip(centre - half, 0, share)), float(np.clip(centre + half, share, 1))


def difference_interval(right: ArrayLike, other: ArrayLike, facts: ArrayLike) -> Interval:
    """For two shares of the same examples: the interval of Agresti and Min (2005), at the effective sample size."""
    change = np.asarray(right, float) - np.asarray(other, float)  # (examples,) of -1, 0 and 1
    size = _effective_size(change, facts)
    # Add half an example to each cell of the 2 by 2 table, so that no change at all still has a width.
    gained = float((change > 0).mean()) * size + 0.5
    lost = float((change < 0).mean()) * size + 0.5
    total = size + 2
    centre = (gained - lost) / total
    half = Z * math.sqrt(gained + lost - (gained - lost) ** 2 / total) / total
    return float(change.mean()), max(-1.0, centre - half), min(1.0, centre + half)


def _jackknife_half_width(values: np.ndarray, facts: ArrayLike) -> float:
    """Half of the t interval of the mean, from leaving out one fact at a time; NaN with a single fact."""
    _, fact_index, sizes = np.unique(facts, return_inverse=True, return_counts=True)
    count = len(sizes)
    if count < 2:
        return math.nan
    sums = np.bincount(fact_index, values - values.mean())  # (facts,)
    shifts = -sums / (len(values) - sizes)  # (facts,) how far the mean moves without each
    variance = (count - 1) / count * (shifts**2).sum()
    return float(student(count - 1)) * math.sqrt(variance)


def _effective_size(values: np.ndarray, facts: ArrayLike) -> float:
    """How many independent examples would give as wide an interval: their number over the design effect."""
    sizes = np.unique(facts, return_counts=True)[1]
    # The worst case is that a fact's examples always agree. With equal sizes, this is the number of facts.
    least = len(values) ** 2 / float((sizes**2).sum())
    if len(sizes) < 2 or np.ptp(values) == 0:  # nothing shows how far they agree
        return least
    half = _jackknife_half_width(values, facts)
    if half == 0:
        return len(values)
    return float(np.clip(values.var() * (Z / half) ** 2, least, len(values)))
