"""Fitting a law to runs, and how far to trust it: a bootstrap, extrapolation and cross-validation. No torch."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from analysis.report.wording import counted
from factcurve.studies.forgetting.laws import (
    LAWS,
    Forgetting,
    Points,
    Rival,
    RivalFromBase,
    ScalingLaw,
    best_fit,
    can_predict,
    points_at,
    unidentified_directions,
)
from factcurve.studies.uncertainty import mean_interval
from factcurve_core.errors import InputError

FORMAT_VERSION = 1
FOLDS = 20
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Extrapolation:
    held_out: str  # in words
    runs: int
    mre: float


@dataclass
class Fit:
    law: ScalingLaw
    runs: Points
    theta: np.ndarray
    objective: float
    delta: float
    resampled: np.ndarray  # (resamples, coefficients) θ; no rows if the grid is too small to resample
    left_out_mre: float  # of each resample's fit on the runs that it did not draw
    unidentified: list[str]
    extrapolation: Extrapolation | None
    warnings: list[str] = field(default_factory=list)

    @property
    def predicted(self) -> np.ndarray:
        return self.law.predict(self.theta, self.runs)

    def coefficients(self) -> dict[str, float | None]:
        """A coefficient that the grid cannot identify has no value: any would fit as well."""
        pairs = zip(self.law.coefficients, self.law.values(self.theta).tolist(), strict=True)
        return {name: None if name in self.unidentified else value for name, value in pairs}

    def intervals(self) -> dict[str, Interval]:
        values = np.array([self.law.values(theta) for theta in self.resampled]).reshape(-1, len(self.theta))
        pairs = zip(self.law.coefficients, values.T, strict=True)
        return {
            name: None if name in self.unidentified else _percentile_interval(column)
            for name, column in pairs
        }


def fit_law(name: str, runs: Points, delta: float = 1e-3, resamples: int = 128, seed: int = 0) -> Fit:
    runs = runs.ordered()
    law = LAWS[name](runs)
    theta, objective = best_fit(law, runs, delta)
    directions = unidentified_directions(law, runs)
    # (coefficients,) how far each moves along those directions
    moved = np.abs(law.uncentring() @ directions.T).max(1, initial=0)
    unidentified = [name for name, amount in zip(law.coefficients, moved, strict=True) if amount > 1e-5]
    degrees_of_freedom = len(runs) - (len(theta) - len(directions))
    resampled, left_out = _bootstrap(
        law, runs, theta, delta, resamples if degrees_of_freedom > 1 else 0, seed
    )
    extrapolation = _extrapolate(law, runs, delta)
    fit = Fit(law, runs, theta, objective, delta, resampled, left_out, unidentified, extrapolation)
    fit.warnings += _grid_warnings(fit, degrees_of_freedom, resamples) + _loss_warnings(fit)
    return fit


def relative_error(predicted: np.ndarray, runs: Points) -> float:
    return float(np.mean(np.abs(predicted - runs.loss) / runs.loss))


def smallest_p(
    fit: Fit, budget: float, relative: bool, at: list[tuple[float, float]]
) -> list[dict[str, Any]]:
    """For each (N, D), by default the grid's, return the least p that keeps the rise in loss within `budget`.

    The budget is in nats or, if `relative`, a share of the model's base loss.
    """
    runs, rows = fit.runs, []
    for params, tokens in at or sorted(set(zip(runs.params.tolist(), runs.tokens.tolist(), strict=True))):
        nats = budget
        if relative:
            base_losses = runs.base_loss[_has_size(runs, params)]
            if not len(base_losses):
                raise InputError(
                    f"no run has {params:g} parameters, so its base loss is unknown. Give --budget in nats."
                )
            nats = budget * float(base_losses.mean())
        rows.append(
            {"params": params, "tokens": tokens, "budget": nats} | _solve_for_p(fit, params, tokens, nats)
        )
    return rows


def _has_size(runs: Points, params: float) -> np.ndarray:
    """Return a (runs,) mask. Users round a model's size, so within 1% is the same."""
    return np.isclose(runs.params, params, rtol=0.01)


def _solve_for_p(fit: Fit, params: float, tokens: float, nats: float) -> dict[str, Any]:
    law, runs = fit.law, fit.runs
    assert isinstance(law, Forgetting)
    p = law.smallest_p(fit.theta, params, tokens, nats)
    # "No mixing is needed" rests on p = 0 alone; any other answer on the whole curve.
    fractions = [0] if p == 0 else [0, 0.03, 1]
    # With one model size, alpha is fitted to the effect of p. Nothing was measured about another size.
    size_is_covered = len(np.unique(runs.params)) > 1 or _has_size(runs, params).any()
    if not size_is_covered or not can_predict(law, runs, points_at(params, tokens, fractions)):
        return {"p": None, "interval": None, "status": "not identified"}

    resampled = np.array([law.smallest_p(theta, params, tokens, nats) for theta in fit.resampled])
    interval = _percentile_interval(resampled)
    if p > 1:
        return {"p": None, "interval": interval, "status": "out of reach"}
    axes = ((runs.params, params), (runs.tokens, tokens), (runs.p, p))
    inside = all(values.min() <= value <= values.max() for values, value in axes)
    return {"p": p, "interval": interval, "status": "within the grid" if inside else "extrapolated"}


def fit_object(fit: Fit) -> dict[str, Any]:
    """Return what `fit-law --json` prints. Relative errors are fractions, not percentages."""
    runs = fit.runs
    forgetting_error = None
    rise = np.abs(runs.loss - runs.base_loss).sum()
    if isinstance(fit.law, Forgetting) and rise:
        forgetting_error = float(np.abs(fit.predicted - runs.loss).sum() / rise)

    errors = np.array([relative_error(fit.law.predict(theta, runs), runs) for theta in fit.resampled])
    bootstrap: dict[str, Any] = {
        "resamples": len(errors),
        "mre": None,
        "mre_interval": None,
        "left_out_mre": None,
    }
    if len(errors):
        bootstrap["mre"] = float(errors.mean())
        bootstrap["mre_interval"] = _percentile_interval(errors)
        bootstrap["left_out_mre"] = fit.left_out_mre

    return {
        "format_version": FORMAT_VERSION,
        "law": fit.law.name,
        "formula": fit.law.formula,
        "runs": len(runs),
        "coefficients": fit.coefficients(),
        "intervals": fit.intervals(),
        "unidentified": fit.unidentified,
        "objective": fit.objective,
        "delta": fit.delta,
        "mre": relative_error(fit.predicted, runs),
        "forgetting_error": forgetting_error,
        "bootstrap": bootstrap,
        "extrapolation": asdict(fit.extrapolation) if fit.extrapolation else None,
        "warnings": fit.warnings,
    }


def compare_laws(runs: Points, delta: float, seed: int) -> list[dict[str, Any]]:
    """Return a row for the forgetting law, and one for each reading of the rival. Errors are fractions.

    The rival has one coefficient more, which would flatter it on the fitted runs. So the laws are cross-validated.
    """
    runs = runs.ordered()
    rows: list[dict[str, Any]] = []
    errors = []  # (runs,) for each law
    laws: tuple[ScalingLaw, ...] = (Forgetting(runs), Rival(runs), RivalFromBase(runs))
    for law in laws:
        theta = best_fit(law, runs, delta)[0]
        errors.append(_cross_validated_errors(law, runs, theta, delta, seed))
        rows.append(
            {
                "law": law.name,
                "formula": law.formula,
                "mre": relative_error(law.predict(theta, runs), runs),
                "cross_validated_mre": None if np.isnan(errors[-1]).any() else float(errors[-1].mean()),
                "difference": None,
                "interval": None,
                "verdict": None,
            }
        )
    for row, rival_errors in zip(rows[1:], errors[1:], strict=True):
        row["verdict"] = "undecided"
        excess = rival_errors - errors[0]  # paired by run
        if np.isnan(excess).any():
            continue
        mean, low, high = mean_interval(excess)
        row |= {"difference": mean, "interval": (low, high)}
        if (low > 0 or high < 0) and abs(mean) > 1e-6:  # less than that is the optimiser's tolerance
            row["verdict"] = "worse" if mean > 0 else "better"
    return rows


def _refit(
    law: ScalingLaw, runs: Points, theta: np.ndarray, delta: float, start: tuple[float, ...]
) -> np.ndarray:
    """All starts would be slow. Try the whole fit's θ, and one more so that the refit is not tied to it."""
    return best_fit(law, runs, delta, [theta, start])[0]


def _cross_validated_errors(
    law: ScalingLaw, runs: Points, theta: np.ndarray, delta: float, seed: int
) -> np.ndarray:
    """Return each run's relative error under a fit without its fold; NaN if the rest cannot fix the law there."""
    rng, starts = np.random.default_rng(seed), list(law.starts(runs))
    folds = rng.permutation(len(runs)) % FOLDS  # (runs,)
    errors = np.full(len(runs), np.nan)
    for fold in np.unique(folds):
        held_out, rest = runs[folds == fold], runs[folds != fold]
        if can_predict(law, rest, held_out):
            fitted = _refit(law, rest, theta, delta, starts[rng.integers(len(starts))])
            errors[folds == fold] = np.abs(law.predict(fitted, held_out) / held_out.loss - 1)
    return errors


def _percentile_interval(values: np.ndarray) -> Interval:
    """The middle 95%, rounded outwards to values that occur, since some may be infinite."""
    if not len(values):
        return None
    low = np.quantile(values, 0.025, method="lower")
    high = np.quantile(values, 0.975, method="higher")
    return float(low), float(high)


def _bootstrap(
    law: ScalingLaw, runs: Points, theta: np.ndarray, delta: float, resamples: int, seed: int
) -> tuple[np.ndarray, float]:
    """Return (resamples, coefficients) fits to runs drawn with replacement, and their out-of-bag error."""
    rng, starts = np.random.default_rng(seed), list(law.starts(runs))
    unidentified = len(unidentified_directions(law, runs))
    fits, errors = [], []
    for _ in range(20 * resamples):
        drawn = rng.integers(len(runs), size=len(runs))
        # Where a resample cannot see a coefficient, its fit would stay at the start and pass for agreement.
        if len(unidentified_directions(law, runs[drawn])) > unidentified:
            continue
        fits.append(_refit(law, runs[drawn], theta, delta, starts[rng.integers(len(starts))]))
        left_out = runs[np.setdiff1d(np.arange(len(runs)), drawn)]
        if len(left_out):
            errors.append(relative_error(law.predict(fits[-1], left_out), left_out))
        if len(fits) == resamples:
            return np.array(fits), float(np.mean(errors)) if errors else np.nan
    return np.empty((0, len(theta))), np.nan


def _extrapolate(law: ScalingLaw, runs: Points, delta: float) -> Extrapolation | None:
    """Fit without the top quarter of model sizes and of token counts, or just one if the rest cannot fix the law."""
    size, length = (values[len(values) * 3 // 4] for values in map(np.unique, (runs.params, runs.tokens)))
    large, long = runs.params >= size, runs.tokens >= length
    by_size, by_length = f"params >= {size:.3g}", f"tokens >= {length:.3g}"
    for words, rows in ((f"{by_size} or {by_length}", large | long), (by_size, large), (by_length, long)):
        if not rows.all() and can_predict(law, runs[~rows], runs[rows]):
            predicted = law.predict(best_fit(law, runs[~rows], delta)[0], runs[rows])
            return Extrapolation(words, int(rows.sum()), relative_error(predicted, runs[rows]))
    return None


def _grid_warnings(fit: Fit, degrees_of_freedom: int, resamples: int) -> list[str]:
    """Say what this grid cannot show, whatever its losses."""
    runs, warnings = fit.runs, []
    counts = {"params": len(np.unique(runs.params)), "tokens": len(np.unique(runs.tokens))}
    if fit.law.uses_p:
        counts["p"] = len(np.unique(runs.p))
    if fit.unidentified:
        few = [f"{counted(count, 'value')} of {name}" for name, count in counts.items() if count < 3]
        cause = "its sizes do not vary independently, or its runs are too few"
        if few:
            cause = f"it has only {' and '.join(few)}"
        warnings.append(
            f"The grid cannot identify {', '.join(fit.unidentified)}: {cause}. Add runs that differ there."
        )
    if counts["params"] == 1 and "alpha" not in fit.unidentified:
        warnings.append("With one model size, alpha comes from p alone and says nothing measured about size.")
    if counts["params"] == 2 and "alpha" not in fit.unidentified:
        warnings.append("With two model sizes, nothing tests the law's shape in N.")
    if degrees_of_freedom < 1:
        warnings.append("There are no more runs than free coefficients, so a small error means nothing.")
    if resamples and not len(fit.resampled):
        warnings.append("There are too few runs to resample, so there are no intervals.")
    if not fit.extrapolation:
        warnings.append(
            "Without its largest runs the grid cannot fix the law, so extrapolation is not tested."
        )
    return warnings


def _loss_warnings(fit: Fit) -> list[str]:
    """Name the coefficients that the grid could identify in principle, but these losses do not."""
    warnings, intervals = [], fit.intervals()
    for (name, value), theta, bounds in zip(
        fit.coefficients().items(), fit.theta, fit.law.bounds, strict=True
    ):
        if value is None:
            continue
        low, high = intervals[name] or (value, value)
        wide = high - low > max(abs(value), 0.1)
        if name in ("A", "B"):  # amplitudes vary by orders of magnitude
            wide = high > 100 * low
        if np.isclose(theta, bounds, rtol=0, atol=1e-6).any():
            warnings.append(
                f"{name} is at the edge of its range ({value:.3g}), so these losses do not identify it."
            )
        elif wide:
            warnings.append(
                f"{name} is only weakly identified: resamples put it between {low:.3g} and {high:.3g}."
            )
        if name == "alpha" and value < 0:
            warnings.append("alpha is negative: in these runs a larger model does worse.")
    if isinstance(fit.law, Forgetting) and (fit.runs.loss <= fit.runs.base_loss).mean() > 0.5:
        warnings.append("Most runs end at or below their base loss, and the law can only describe a rise.")
    return warnings
