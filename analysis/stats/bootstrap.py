"""The cluster bootstrap over facts.

An array of *draws* has the estimate in row 0 and one resample in each further row, so that any formula
is applied to both at once. The spread of plain resamples is too narrow for a few facts, just as a normal
interval is narrower than Student's. Each resample's distance from the estimate is therefore stretched by
sqrt(n / χ²ₙ₋₁), which makes the draws of a mean follow Student's t. Percentiles then hold their level,
also for differences between arms of unequal size, and through ratios and fits.
"""

import math
from collections.abc import Sequence

import numpy as np

BLOCK = 2**21  # elements in one temporary array
TABLE_FACTS = 48  # up to so many, a table of running totals by fact is faster than one by resample


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, with NaN where the denominator is 0."""
    return top / (bottom if np.all(bottom) else np.where(bottom == 0, np.nan, bottom))


def nanmean(values: np.ndarray, axis: int, weights: np.ndarray | float = 1.0) -> np.ndarray:
    known = ~np.isnan(values)
    return ratio((np.where(known, values, 0) * weights).sum(axis), (known * weights).sum(axis))


def centred(values: np.ndarray) -> np.ndarray:
    """Each column minus its mean, with 0 for a missing value."""
    return np.where(np.isnan(values), 0, values - nanmean(values, 0))


class Resampler:
    """The resamples of one arm's facts. They depend on the seed and the facts alone, so they pair up.

    `facts` rise. `clusters` numbers from 0 those that are drawn together; by default each is drawn alone.
    """

    def __init__(self, facts: Sequence[int], resamples: int, seed: int, clusters: Sequence[int] = ()) -> None:
        self.facts = np.array(sorted(facts))
        self.clusters = np.array(clusters or range(len(facts)))
        self._key = hash((tuple(facts), tuple(clusters), resamples, seed))
        # The first fact, the count and the gaps identify the set of facts.
        gaps = np.flatnonzero(np.diff(self.facts) > 1)
        rng = np.random.default_rng(
            [seed, self.facts[0], len(facts), *self.facts[gaps], *self.facts[gaps + 1]]
        )
        n = self.clusters.max() + 1
        picks = rng.integers(n, size=(resamples, n)) + n * np.arange(resamples)[:, None]
        counts = np.bincount(picks.ravel(), minlength=resamples * n).reshape(resamples, n)
        self._cluster_counts = np.vstack([np.ones(n), counts])  # (draws, clusters)
        self.counts = self._cluster_counts[:, self.clusters]  # (draws, facts)
        # (resamples, n): column k is a χ² draw with k + 1 degrees of freedom.
        self._chi_squared = np.cumsum(rng.standard_normal((resamples, n)) ** 2, axis=1)

    def __hash__(self) -> int:
        return self._key

    def __eq__(self, other: object) -> bool:
        return hash(other) == self._key

    def cluster_of(self, facts: np.ndarray) -> np.ndarray:
        return self.clusters[np.searchsorted(self.facts, facts)]

    def _stretches(self, clusters: int) -> np.ndarray:
        """Return (draws,), with 1 for the estimate itself."""
        if clusters < 2:
            return np.r_[1, np.full(len(self._chi_squared), np.nan)]
        return np.r_[1, np.sqrt(clusters / self._chi_squared[:, clusters - 2])]

    def stretch(self, draws: np.ndarray, facts: np.ndarray) -> np.ndarray:
        """Widen plain resamples of a statistic that rests on these facts."""
        factor = self._stretches(len(np.unique(self.cluster_of(facts))))
        return draws[0] + (draws - draws[0]) * factor.reshape(-1, *[1] * (draws.ndim - 1))

    def moves(self, errors: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
        """Return (draws,): how far each resample moves a mean whose clusters have these errors."""
        # The errors and the stretch both hold the small-sample correction, so take it out once.
        shrink = math.sqrt(degrees_of_freedom / (degrees_of_freedom + 1))
        return (self._cluster_counts - 1) @ errors * shrink * self._stretches(degrees_of_freedom + 1)

    def plain_mean(self, facts: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Unstretched draws of Σ sums / Σ counts, from (facts, columns) arrays."""
        weights = self.counts[:, np.searchsorted(self.facts, facts)]
        alike = counts.shape[1] > 1 and (counts == counts[:, :1]).all()
        return ratio(weights @ sums, weights @ (counts[:, :1] if alike else counts))

    def mean(self, facts: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Draws of the weighted mean over facts of (facts, columns) values, which may be NaN."""
        known = ~np.isnan(values)
        plain = self.plain_mean(
            facts, np.where(known, values, 0) * weights[:, None], known * weights[:, None]
        )
        sizes = known.sum(0)
        for size in np.unique(sizes):
            columns = sizes == size
            plain[:, columns] = self.stretch(plain[:, columns], facts[known[:, columns.argmax()]])
        return plain

    def plain_filtered_mean(self, owners: np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
        """Unstretched draws of the mean inside the IQR fences, which each resample sets afresh."""
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        if not len(order):
            return np.full(len(self.counts), np.nan)
        values, columns = values[order], np.searchsorted(self.facts, owners[order])
        rows = max(1, BLOCK // len(values))
        blocks = (self.counts[start : start + rows] for start in range(0, len(self.counts), rows))
        return np.concatenate([_filtered_means(block, columns, values, factor) for block in blocks])

    def filtered_mean(self, owners: np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
        return self.stretch(self.plain_filtered_mean(owners, values, factor), owners[~np.isnan(values)])


def _filtered_means(counts: np.ndarray, columns: np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
    """`values` are sorted, so a resample is only a weight for each, and its quartiles need no new sort."""
    facts, points = counts.shape[1], len(values)
    size = counts @ np.bincount(columns, minlength=facts)
    total = counts @ np.bincount(columns, values, facts)
    if math.isinf(factor):
        return ratio(total, size)
    before, first = np.cumsum(size) - size, points * np.arange(len(counts))
    # `running` is (resamples × values,): the weight so far. One rising array serves all resamples' searches.
    if facts <= TABLE_FACTS:
        table = np.zeros((2, points + 1, facts))  # each fact's count and sum of the values before each place
        table[:, np.arange(1, points + 1), columns] = np.ones(points), values
        table = table.cumsum(1)
        exact = np.float32 if before[-1] + size[-1] < 2**24 else np.float64
        running = counts.astype(exact) @ table[0, 1:].T.astype(exact)
        running += before.astype(exact)[:, None]
        running = running.ravel()
    else:
        weights = counts.astype(np.int32).take(columns, axis=1)
        running = np.cumsum(weights.ravel(), dtype=np.int32)
    position = np.maximum(size - 1, 0) * np.array([[0.25], [0.75]])
    lower = np.floor(position)
    ranks = before + np.stack([lower, np.ceil(position)])  # (below and above, quartiles, resamples)
    places = running.searchsorted(ranks.astype(running.dtype), "right") - first
    below, above = values.take(places, mode="clip")
    low, high = _fences(below + (above - below) * (position - lower), factor)
    if facts <= TABLE_FACTS:
        inside = table.take(values.searchsorted(high, "right"), 1) - table.take(values.searchsorted(low), 1)
        size, total = np.einsum("krf,rf->kr", inside, counts)
        return ratio(total, size)
    suspects = np.flatnonzero((values < low.max()) | (values > high.min()))
    outside = weights[:, suspects] * ((values[suspects] < low[:, None]) | (values[suspects] > high[:, None]))
    return ratio(total - outside @ values[suspects], size - outside.sum(1))


def _fences(quartiles: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    q1, q3 = quartiles
    return q1 - factor * (q3 - q1), q3 + factor * (q3 - q1)


def inside_fences(values: np.ndarray, factor: float) -> np.ndarray:
    """Return which of (values, columns) the outlier filter keeps, column by column. NaN is never kept."""
    known = ~np.isnan(values)
    if math.isinf(factor):
        return known
    ordered = np.sort(values, axis=0)  # np.nanpercentile would loop over the columns in Python
    position = np.maximum(known.sum(0) - 1, 0) * np.array([[0.25], [0.75]])
    below = np.take_along_axis(ordered, np.floor(position).astype(int), 0)
    above = np.take_along_axis(ordered, np.ceil(position).astype(int), 0)
    low, high = _fences(below + (above - below) * (position % 1), factor)
    return (values >= low) & (values <= high)
