"""The laws, and the fit of one to a set of runs. No torch.

A law works on θ: amplitudes as logarithms at the grid's centre, where they are least tied to the exponents.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np
from scipy.optimize import minimize

_EXPONENT, _LOG_AMPLITUDE = (-5.0, 5.0), (-40.0, 20.0)  # bounds


@dataclass(frozen=True)
class Points:
    """Runs, or points to predict at. Every array is (points,)."""

    params: np.ndarray  # N
    tokens: np.ndarray  # D
    p: np.ndarray  # the share of pretraining rows
    base_loss: np.ndarray  # L0
    loss: np.ndarray  # L

    def __len__(self) -> int:
        return len(self.params)

    def __getitem__(self, rows: np.ndarray) -> "Points":
        return Points(*(getattr(self, column.name)[rows] for column in fields(self)))

    def ordered(self) -> "Points":
        """In one order, so that no fit or random draw depends on how a file was sorted."""
        return self[np.lexsort([self.loss, self.p, self.tokens, self.params])]


def points_at(params: object, tokens: object, p: object = 0.0) -> Points:
    """Return points to predict at. Their base loss is 0, so the forgetting law predicts the rise there."""
    columns = (np.atleast_1d(np.asarray(column, float)) for column in (params, tokens, p, 0, np.nan))
    return Points(*np.broadcast_arrays(*columns))


class ScalingLaw(ABC):
    name: str
    formula: str
    coefficients: tuple[str, ...]
    bounds: tuple[tuple[float, float], ...]
    typical: tuple[float, ...]  # a θ at which nothing cancels by accident
    uses_p = False  # and so describes the pretraining loss, and not the domain's

    def __init__(self, runs: Points) -> None:
        self._centre = float(np.log(runs.params).mean()), float(np.log(runs.tokens).mean())

    @abstractmethod
    def evaluate(self, theta: np.ndarray, at: Points) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted losses, and their derivatives by θ as (coefficients, points)."""

    @abstractmethod
    def starts(self, runs: Points) -> Iterable[tuple[float, ...]]:
        """Return the values of θ to start from. The objective has local minima, so there are several."""

    @abstractmethod
    def uncentring(self) -> np.ndarray:
        """Return the matrix that moves θ's amplitudes to N = D = 1, where the formula has them."""

    def predict(self, theta: np.ndarray, at: Points) -> np.ndarray:
        return self.evaluate(theta, at)[0]

    def values(self, theta: np.ndarray) -> np.ndarray:
        """Return the formula's coefficients."""
        moved = self.uncentring() @ theta
        return np.where([bound == _LOG_AMPLITUDE for bound in self.bounds], np.exp(moved), moved)

    def _centred_logs(self, at: Points) -> tuple[np.ndarray, np.ndarray]:
        """Return n and d, which are log N and log D less their means over the fitted runs."""
        return np.log(at.params) - self._centre[0], np.log(at.tokens) - self._centre[1]


class Finetuning(ScalingLaw):
    name, formula = "finetuning", "L = A / (N^alpha · D^beta) + E"
    coefficients = ("A", "alpha", "beta", "E")
    bounds = (_LOG_AMPLITUDE, _EXPONENT, _EXPONENT, (0, np.inf))
    typical = (0, 0.31, 0.43, 1)

    def evaluate(self, theta: np.ndarray, at: Points) -> tuple[np.ndarray, np.ndarray]:
        n, d = self._centred_logs(at)
        term = np.exp(theta[0] - theta[1] * n - theta[2] * d)
        return term + theta[3], np.array([term, -n * term, -d * term, np.ones_like(term)])

    def starts(self, runs: Points) -> Iterable[tuple[float, ...]]:
        for share, alpha, beta in itertools.product((0.1, 0.5, 0.9), (0.05, 0.3, 1), (0.05, 0.3, 1)):
            floor = share * runs.loss.min()
            yield np.log(runs.loss.mean() - floor), alpha, beta, floor

    def uncentring(self) -> np.ndarray:
        return np.vstack([[1, *self._centre, 0], np.eye(4)[1:]])


class Additive(ScalingLaw):
    name, formula = "additive", "L = E + A / N^alpha + B / D^beta"
    coefficients = ("A", "alpha", "B", "beta", "E")
    bounds = (_LOG_AMPLITUDE, _EXPONENT, _LOG_AMPLITUDE, _EXPONENT, (0, np.inf))
    typical = (0, 0.31, 0, 0.43, 1)

    def evaluate(self, theta: np.ndarray, at: Points) -> tuple[np.ndarray, np.ndarray]:
        n, d = self._centred_logs(at)
        size, data = np.exp(theta[0] - theta[1] * n), np.exp(theta[2] - theta[3] * d)
        return size + data + theta[4], np.array([size, -n * size, data, -d * data, np.ones_like(n)])

    def starts(self, runs: Points) -> Iterable[tuple[float, ...]]:
        for share, alpha, beta in itertools.product((0.1, 0.5, 0.9), (0.1, 0.4, 1), (0.1, 0.4, 1)):
            floor = share * runs.loss.min()
            half = np.log((runs.loss.mean() - floor) / 2)
            yield half, alpha, half, beta, floor

    def uncentring(self) -> np.ndarray:
        matrix = np.eye(5)
        matrix[0, 1], matrix[2, 3] = self._centre
        return matrix


class Forgetting(ScalingLaw):
    """θ holds log(1 + B), so that B = 0, where mixing does nothing, is within reach."""

    name, formula = "forgetting", "L = L0 + A · D^beta / ((1 + B·p) · N)^alpha"
    coefficients = ("A", "alpha", "beta", "B")
    bounds = (_LOG_AMPLITUDE, _EXPONENT, _EXPONENT, (0, 25))
    typical = (0, 0.31, 0.43, 3)
    uses_p = True

    def evaluate(self, theta: np.ndarray, at: Points) -> tuple[np.ndarray, np.ndarray]:
        n, d = self._centred_logs(at)
        boost = np.expm1(theta[3]) * at.p
        size = n + np.log1p(boost)
        rise = np.exp(theta[0] - theta[1] * size + theta[2] * d)
        by_b = -theta[1] * at.p * np.exp(theta[3]) / (1 + boost)
        return at.base_loss + rise, rise * np.array([np.ones_like(n), -size, d, by_b])

    def starts(self, runs: Points) -> Iterable[tuple[float, ...]]:
        rise = np.log(max(np.abs(runs.loss - runs.base_loss).mean(), 1e-9))
        return itertools.product([rise], (0.05, 0.3, 1), (0, 0.3, 1), (1, 4, 8))

    def uncentring(self) -> np.ndarray:
        return np.vstack([[1, self._centre[0], -self._centre[1], 0], np.eye(4)[1:]])

    def values(self, theta: np.ndarray) -> np.ndarray:
        return np.append(super().values(theta)[:3], np.expm1(theta[3]))

    def smallest_p(self, theta: np.ndarray, params: float, tokens: float, budget: float) -> float:
        """Return the least p at which the rise is within `budget` nats; infinity if no p up to 1 is enough."""
        unmixed, fully_mixed = self.predict(theta, points_at(params, tokens, [0, 1]))
        if unmixed <= budget:
            return 0.0
        if fully_mixed > budget:
            return np.inf
        return float(np.expm1(np.log(unmixed / budget) / theta[1]) / np.expm1(theta[3]))


class Rival(ScalingLaw):
    """Mixing acts by thinning the domain's rows. θ holds log(1 + kappa), as kappa may be 0 or in the hundreds."""

    name, formula = "rival", "L = A · D^beta · (1 - p)^kappa / N^alpha + E"
    coefficients = ("A", "alpha", "beta", "kappa", "E")
    bounds = (_LOG_AMPLITUDE, _EXPONENT, _EXPONENT, (0, 12), (0, np.inf))
    typical = (0, 0.31, 0.43, 1, 1)
    uses_p = True

    def evaluate(self, theta: np.ndarray, at: Points) -> tuple[np.ndarray, np.ndarray]:
        n, d = self._centred_logs(at)
        kept = np.log(np.maximum(1 - at.p, 1e-12))
        term = np.exp(theta[0] - theta[1] * n + theta[2] * d + np.expm1(theta[3]) * kept)
        slopes = [term, -n * term, d * term, np.exp(theta[3]) * kept * term, np.ones_like(n)]
        # With E = 0 and p near 1 the term can round to 0, which has no logarithm.
        return np.maximum(self._offset(at) + term + theta[4], 1e-100), np.array(slopes)

    def starts(self, runs: Points) -> Iterable[tuple[float, ...]]:
        above = np.abs(runs.loss - self._offset(runs))
        for share, exponent, kappa in itertools.product((0.1, 0.5, 0.9), (0.05, 0.3, 1), (1, 3, 5)):
            floor = share * above.min()
            yield np.log(max(above.mean() - floor, 1e-9)), exponent, exponent, kappa, floor

    def uncentring(self) -> np.ndarray:
        return np.vstack([[1, self._centre[0], -self._centre[1], 0, 0], np.eye(5)[1:]])

    def values(self, theta: np.ndarray) -> np.ndarray:
        return np.append(super().values(theta)[:3], [np.expm1(theta[3]), theta[4]])

    def _offset(self, at: Points) -> np.ndarray | float:
        return 0.0


class RivalFromBase(Rival):
    """The rival, told each model's L0 as the forgetting law is. It appears in comparisons alone."""

    name, formula = "rival + L0", "L = L0 + A · D^beta · (1 - p)^kappa / N^alpha + E"

    def _offset(self, at: Points) -> np.ndarray:
        return at.base_loss


LAWS: dict[str, type[ScalingLaw]] = {
    "forgetting": Forgetting,
    "rival": Rival,
    "finetuning": Finetuning,
    "additive": Additive,
}


def best_fit(law: ScalingLaw, runs: Points, delta: float, starts: Iterable = ()) -> tuple[np.ndarray, float]:
    """Return θ and the summed Huber loss of its log residuals: the best of L-BFGS from each start."""
    observed = np.log(runs.loss)

    def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
        predicted, slopes = law.evaluate(theta, runs)
        residual = np.log(predicted) - observed
        clipped = np.clip(residual, -delta, delta)  # (runs,) the derivative of Huber's loss
        huber_loss = clipped @ (residual - clipped / 2)
        gradient = slopes @ (clipped / predicted)  # (coefficients,)
        return huber_loss / scale, gradient / scale

    # L-BFGS stops on absolute changes, and unscaled the whole objective is so small that it would stop early.
    scale = min(delta, 1e-3) ** 2
    options = {"ftol": 1e-12, "gtol": 1e-9, "maxiter": 1000, "maxls": 50}
    fits = [
        minimize(objective, start, jac=True, method="L-BFGS-B", bounds=law.bounds, options=options)
        for start in list(starts) or law.starts(runs)
    ]
    best = min(fits, key=lambda fit: fit.fun if np.isfinite(fit.fun) else np.inf)
    return best.x, float(best.fun * scale)


def unidentified_directions(law: ScalingLaw, runs: Points) -> np.ndarray:
    """Return the directions of θ, as rows, that change no prediction for these runs whatever their losses."""
    # These are the Jacobian's null space. Rows of zeros make the SVD give every direction, however few the runs.
    padding = np.zeros((len(law.typical), len(law.typical)))
    jacobian = np.vstack([_unit_jacobian(law, runs), padding])
    _, singular_values, directions = np.linalg.svd(jacobian, full_matrices=False)
    return directions[singular_values < 1e-7 * singular_values[0]]


def can_predict(law: ScalingLaw, runs: Points, at: Points) -> bool:
    """Whether these runs fix the law's value at every one of these points."""
    return bool((np.abs(_unit_jacobian(law, at) @ unidentified_directions(law, runs).T) < 1e-5).all())


def _unit_jacobian(law: ScalingLaw, at: Points) -> np.ndarray:
    """Return (points, coefficients), each row of length 1."""
    slopes = law.evaluate(np.array(law.typical), at)[1].T
    return slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
