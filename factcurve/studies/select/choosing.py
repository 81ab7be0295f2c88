"""From scores to a choice of documents that fills a token budget."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import rankdata

from factcurve.studies.select.config import Selection


def quantiles(scores: np.ndarray) -> np.ndarray:
    """Return each score's place among the others, between 0 and 1. Ties share theirs."""
    return (rankdata(scores) - 0.5) / len(scores)


def combined(scores: Sequence[np.ndarray]) -> np.ndarray:
    return np.mean([quantiles(values) for values in scores], 0)


def order_of(scores: np.ndarray, selection: Selection, rng: np.random.Generator) -> np.ndarray:
    """Return the documents in the order in which they are taken. Chance breaks ties."""
    chance = rng.exponential(size=len(scores))
    if selection.sampling == "hard":
        return np.lexsort((chance, -scores if selection.keep == "high" else scores))
    weights = quantiles(scores) if selection.weights == "quantile" else scores
    if selection.keep == "low":
        weights = weights.max() + weights.min() - weights
    # Weighted sampling without replacement (Efraimidis and Spirakis): sort by weight over an exponential draw.
    return np.lexsort((chance, -weights.clip(min=0) / chance))


def fill(order: np.ndarray, tokens: np.ndarray, budget: int) -> np.ndarray:
    """Return a mask of the first documents in `order`, up to the one that reaches the budget."""
    chosen = np.zeros(len(tokens), bool)
    chosen[order[: np.searchsorted(tokens[order].cumsum(), budget) + 1]] = True
    return chosen


def rank_correlations(columns: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Return Spearman's correlation of each pair; NaN with a column that never varies."""
    centred = {name: quantiles(values) - 0.5 for name, values in columns.items()}
    norms = {name: float(np.linalg.norm(values)) or np.nan for name, values in centred.items()}
    return {a: {b: float(centred[a] @ centred[b]) / (norms[a] * norms[b]) for b in columns} for a in columns}
