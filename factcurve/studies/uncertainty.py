"""The uncertainty of a mean of independent values. No torch."""

import math

import numpy as np

from analysis.stats.estimates import student


def standard_error(values: np.ndarray) -> float:
    """NaN for fewer than two values."""
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else math.nan


def mean_interval(values: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, and the ends of its 95% t interval."""
    mean, half = float(values.mean()), float(student(len(values) - 1)) * standard_error(values)
    return mean, mean - half, mean + half
