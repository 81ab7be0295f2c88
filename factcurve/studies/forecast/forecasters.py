"""The four forecasters. Each gives every upstream example a score, and flags those at or above its cut."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from factcurve.studies.forecast.config import METHODS, ForecasterSettings, Method
from factcurve.studies.forecast.features import (
    Correction,
    Upstream,
    fixed_kernel,
    forecast_logits,
    worst_gaps,
)
from factcurve.studies.forecast.finetuned import Finetuned
from factcurve.studies.forecast.measures import best_cut, fitted_errors, log_odds
from factcurve_core.progress import track

TRAINED: tuple[Method, ...] = ("trainable-logit", "representation")
NEED_THE_FIX: tuple[Method, ...] = ("fixed-logit", "trainable-logit")
_ERRORS_A_STEP, _STEPS_BETWEEN_CHECKS = 4, 20


class Encoder(nn.Module):
    """h: a two-layer MLP on states, which are first standardised by those of the upstream examples."""

    def __init__(self, states: torch.Tensor, width: int, seed: int = 0) -> None:
        super().__init__()
        self._mean = states.mean(0)
        self._spread = (states - self._mean).square().mean().sqrt().clamp(min=1e-12)
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Linear(states.shape[1], width), nn.GELU(), nn.Linear(width, width))
        self._gain = width**-0.25  # so that a product of two starts near 0, at any width
        self.to(states.device)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.layers((states - self._mean) / self._spread) * self._gain

    def upstream_side(
        self, method: Method, upstream: Upstream, examples: np.ndarray | None = None
    ) -> torch.Tensor:
        """Return h(j): a row a token, or for `representation` their mean in each example."""
        rows, owners = upstream.rows_of(examples)
        encoded = self(upstream.states[rows])
        if method != "representation":
            return encoded
        lengths = owners.bincount()[:, None]
        return encoded.new_zeros((len(lengths), encoded.shape[1])).index_add(0, owners, encoded) / lengths


@dataclass
class Forecasters:
    upstream: Upstream
    counts: np.ndarray  # n_j: how many of the training errors broke each example
    training_errors: int
    encoders: Mapping[Method, Encoder]
    cuts: dict[Method, float]
    # If given, callers ask it for `representation`, since it needs a model.
    finetuned: Finetuned | None = None

    def __post_init__(self) -> None:
        self._prior = self.upstream.states.new_tensor(log_odds(self.counts, self.training_errors))
        with torch.no_grad():
            self._encoded = {name: h.upstream_side(name, self.upstream) for name, h in self.encoders.items()}

    @torch.no_grad()
    def scores(self, method: Method, fix: Correction) -> np.ndarray:
        upstream = self.upstream
        if method == "threshold":
            return self.counts.astype(np.float64)
        if method == "fixed-logit":
            scores = worst_gaps(forecast_logits(upstream, fix, fixed_kernel(upstream, fix)), upstream.owners)
        else:
            scores = _trained_scores(
                method, self.encoders[method], self._encoded[method], upstream, fix, self._prior
            )
        return scores.double().cpu().numpy()

    def matrix(self, method: Method, fixes: Sequence[Correction]) -> np.ndarray:
        return np.stack([self.scores(method, fix) for fix in fixes])


def _trained_scores(
    method: Method,
    encoder: Encoder,
    encoded: torch.Tensor,
    upstream: Upstream,
    fix: Correction,
    prior: torch.Tensor,
    examples: np.ndarray | None = None,
) -> torch.Tensor:
    if method == "representation":
        if examples is not None:
            prior = prior[examples.tolist()]
        return encoded @ encoder(fix.states).mean(0) + prior
    rows, owners = upstream.rows_of(examples)
    return worst_gaps(forecast_logits(upstream, fix, encoded @ encoder(fix.states).T, rows), owners)


def fit_forecasters(
    upstream: Upstream,
    fixes: Sequence[Correction],
    truth: np.ndarray,
    settings: ForecasterSettings,
    seed: int,
) -> Forecasters:
    """Fit everything on these errors and their rows of the matrix. Held-out ones are simply never passed in."""
    encoders = {method: _fit_encoder(method, upstream, fixes, truth, settings, seed) for method in TRAINED}
    forecasters = Forecasters(upstream, truth.sum(0), len(truth), encoders, dict.fromkeys(METHODS, 0.0))
    tuned: list[Method] = ["threshold"]
    if settings.tune_cuts:
        tuned += TRAINED
    for method in tuned:
        forecasters.cuts[method] = best_cut(forecasters.matrix(method, fixes), truth)[0]
    return forecasters


def _fit_encoder(
    method: Method,
    upstream: Upstream,
    fixes: Sequence[Correction],
    truth: np.ndarray,
    settings: ForecasterSettings,
    seed: int,
) -> Encoder:
    """Train on the first errors, and keep the weights with the best F1 on the last `validation_share` of them."""
    fitted = fitted_errors(truth, settings.validation_share)
    encoder = Encoder(upstream.states, settings.width, seed)
    optimizer = torch.optim.AdamW(encoder.parameters(), settings.lr)
    prior = upstream.states.new_tensor(log_odds(truth[:fitted].sum(0), fitted))
    share, rng = float(truth[:fitted].mean()), np.random.default_rng([seed, 1])
    best, best_f1 = encoder, -1.0
    for step in track(range(1, settings.steps + 1), f"Training {method}"):
        for error in rng.integers(fitted, size=_ERRORS_A_STEP):
            examples, weights = balanced_pairs(truth[error], share, settings.pairs, rng)
            encoded = encoder.upstream_side(method, upstream, examples)
            scores = _trained_scores(method, encoder, encoded, upstream, fixes[error], prior, examples)
            signed = scores * scores.new_tensor(2.0 * truth[error, examples] - 1)
            losses = _pair_losses(method, signed)
            (losses @ scores.new_tensor(weights) / _ERRORS_A_STEP).backward()
        optimizer.step()
        optimizer.zero_grad()
        if fitted < len(truth) and (step % _STEPS_BETWEEN_CHECKS == 0 or step == settings.steps):
            now = Forecasters(upstream, truth[:fitted].sum(0), fitted, {method: encoder}, {})
            _, f1 = best_cut(now.matrix(method, fixes[fitted:]), truth[fitted:])
            if f1 > best_f1:
                best, best_f1 = deepcopy(encoder), f1
    return best


def _pair_losses(method: Method, signed: torch.Tensor) -> torch.Tensor:
    """`signed` is (pairs,) scores, positive where they are on the right side."""
    if method == "representation":
        return functional.softplus(-signed)  # logistic loss
    return (1 - signed).relu()  # hinge loss, with a margin of 1


def balanced_pairs(
    broken: np.ndarray, share: float, pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw broken and unbroken examples of one error, weighted so that over all errors each class counts half."""
    examples, weights = [], []
    for members, overall in ((np.flatnonzero(broken), share), (np.flatnonzero(~broken), 1 - share)):
        drawn = min(len(members), pairs // 2)
        if drawn:
            examples.append(rng.choice(members, drawn, replace=False))
            weights.append(np.full(drawn, len(members) / len(broken) / overall / 2 / drawn))
    return np.concatenate(examples), np.concatenate(weights)
