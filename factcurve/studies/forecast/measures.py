"""Precision, recall and F1 of forecasts, and what fitting them shares. Matrices are (errors, upstream examples)."""

import numpy as np

from factcurve.studies.uncertainty import standard_error

_CUTS_TRIED = 512


def by_error(flagged: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return (errors, 3): precision, recall, F1. An error that broke nothing has no recall, and gets NaN."""
    hits, flags, broken = (flagged & truth).sum(1), flagged.sum(1), truth.sum(1)  # each (errors,)
    precision = hits / flags.clip(min=1)
    recall = hits / broken.clip(min=1)
    f1 = 2 * hits / (flags + broken).clip(min=1)
    return np.where(broken[:, None] > 0, np.stack([precision, recall, f1], 1), np.nan)


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """Return the mean of the values that are not NaN, and its standard error."""
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else np.nan, standard_error(values)


def measure(flagged: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Average over errors. The pooled F1 also counts false alarms on errors that broke nothing."""
    (precision, _), (recall, _), (f1, f1_error) = map(mean_and_error, by_error(flagged, truth).T)
    return {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "f1_error": f1_error,
        "pooled_f1": float(by_error(flagged.reshape(1, -1), truth.reshape(1, -1))[0, 2]),
        "flagged_share": float(flagged.mean()),
    }


def log_odds(counts: np.ndarray, errors: int) -> np.ndarray:
    """The prior of each example, which `counts` of the `errors` broke."""
    return np.log((counts + 1) / (errors - counts + 1))


def fitted_errors(truth: np.ndarray, validation_share: float) -> int:
    """Return how many of the first errors to fit on: all, unless both they and the rest broke something."""
    fitted = len(truth) - int(len(truth) * validation_share)
    return fitted if truth[:fitted].any() and truth[fitted:].any() else len(truth)


def best_cut(scores: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Return the cut at which `scores >= cut` has the best mean F1, the highest on a tie, and that F1."""
    cuts = np.unique(scores)
    if len(cuts) > _CUTS_TRIED:  # the best cut is always some broken example's score, however rare those are
        cuts = np.unique(np.quantile(scores[truth], np.linspace(0, 1, _CUTS_TRIED), method="nearest"))
    f1, cut = max((mean_and_error(by_error(scores >= cut, truth)[:, 2])[0], float(cut)) for cut in cuts)
    return cut, f1
