"""The rival law against the forgetting law, on runs that neither was fitted to. No torch.

The rival has one coefficient more, so its error on the fitted runs would flatter it.
"""

from typing import Any

import numpy as np

from factcurve.studies.forgetting.fitting import relative_error
from factcurve.studies.forgetting.laws import (
    Forgetting,
    Points,
    Rival,
    RivalFromBase,
    ScalingLaw,
    best_fit,
    can_predict,
)
from factcurve.studies.uncertainty import mean_interval

FOLDS = 20


def compare_laws(runs: Points, delta: float, seed: int) -> list[dict[str, Any]]:
    """Return a row for the forgetting law, and one for each reading of the rival. Errors are fractions."""
    runs, errors = runs.ordered(), []
    rows: list[dict[str, Any]] = []
    laws: tuple[ScalingLaw, ...] = (Forgetting(runs), Rival(runs), RivalFromBase(runs))
    for law in laws:
        theta = best_fit(law, runs, delta)[0]
        errors.append(_cross_validated(law, runs, theta, delta, seed))
        rows.append(
            {
                "law": law.name,
                "formula": law.formula,
                "mre": relative_error(law.predict(theta, runs), runs),
                "cross_validated_mre": None if np.isnan(errors[-1]).any() else float(errors[-1].mean()),
                "difference": None,
                "interval": None,
                "verdict": "undecided" if rows else None,
            }
        )
    for row, own in zip(rows[1:], errors[1:], strict=True):
        if not np.isnan(excess := own - errors[0]).any():
            mean, low, high = mean_interval(excess)
            row |= {"difference": mean, "interval": (low, high)}
            if (low > 0 or high < 0) and abs(mean) > 1e-6:  # less than that is the optimiser's tolerance
                row["verdict"] = "worse" if mean > 0 else "better"
    return rows


def _cross_validated(law: ScalingLaw, runs: Points, theta: np.ndarray, delta: float, seed: int) -> np.ndarray:
    """Return each run's relative error under a fit without its fold; NaN if the rest cannot fix the law there."""
    rng, starts = np.random.default_rng(seed), list(law.starts(runs))
    folds, errors = rng.permutation(len(runs)) % FOLDS, np.full(len(runs), np.nan)
    for fold in np.unique(folds):
        held, rest = runs[folds == fold], runs[folds != fold]
        if can_predict(law, rest, held):
            fitted = best_fit(law, rest, delta, [theta, starts[rng.integers(len(starts))]])[0]
            errors[folds == fold] = np.abs(law.predict(fitted, held) / held.loss - 1)
    return errors
