"""The representation forecaster as Jin and Ren's code has it: a copy of the language model trains with the MLP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from factcurve.studies.forecast.answering import AnsweringModel
from factcurve.studies.forecast.config import FinetuneSettings, ForecasterSettings
from factcurve.studies.forecast.measures import best_cut, fitted_errors, log_odds
from factcurve_core.errors import InputError
from factcurve_core.progress import track
from probes.scoring.forward import inference
from probes.scoring.spans import TokenSpan

_MLP_RATE = 200  # times the language model's
_CHECKS = 4  # on the validation errors; each costs a pass over all upstream examples
_PREFIX = "finetuned."


class LastTokenEncoder(nn.Module):
    """h: the state that predicts an answer's last token, through an MLP. It takes over `answerer`'s weights."""

    def __init__(self, answerer: AnsweringModel, width: int) -> None:
        super().__init__()
        self._answerer, self.model, states = answerer, answerer.model, answerer.head.module.in_features
        self.layers = nn.Sequential(nn.Linear(states, states), nn.ReLU(), nn.Linear(states, width))
        self.layers.to(answerer.device)

    def forward(self, spans: Sequence[TokenSpan]) -> torch.Tensor:
        last = np.cumsum([len(span.target) for span in spans]) - 1
        return self.layers(self._answerer.traced_states(spans)[last.tolist()])

    def encode(self, spans: Sequence[TokenSpan]) -> np.ndarray:
        with inference(self):
            return self(spans).cpu().numpy()

    def restore(self, weights: Mapping[str, np.ndarray]) -> None:
        try:
            for name, value in weights.items():
                self.get_parameter(name).detach().copy_(torch.from_numpy(value))
        except (AttributeError, RuntimeError) as error:
            raise InputError(f"the finetuned forecaster's weights do not fit this model ({error})") from error


@dataclass(frozen=True)
class Finetuned:
    weights: Mapping[str, np.ndarray]  # those of a `LastTokenEncoder` that were trained
    upstream: np.ndarray  # h(j), (examples, width)
    prior: np.ndarray  # (examples,)
    cut: float = 0.0

    def scores(self, errors: np.ndarray) -> np.ndarray:
        """From h(i), (errors, width), to (errors, examples)."""
        return errors @ self.upstream.T / self.upstream.shape[1] + self.prior

    def scorer(self, spare: AnsweringModel) -> Callable[[Sequence[TokenSpan]], np.ndarray]:
        """Return a function from errors to their scores. `spare` is a base model, which this overwrites."""
        encoder = LastTokenEncoder(spare, self.upstream.shape[1])
        encoder.restore(self.weights)
        # One at a time, as `study breaks` asks, so that the cost is that of one forecast.
        return lambda errors: self.scores(np.concatenate([encoder.encode([error]) for error in errors]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        parts = {f"weights.{name}": value for name, value in self.weights.items()}
        parts |= {"upstream": self.upstream, "prior": self.prior, "cut": np.array(self.cut)}
        return {_PREFIX + name: value for name, value in parts.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Finetuned":
        start = f"{_PREFIX}weights."
        weights = {key.removeprefix(start): value for key, value in arrays.items() if key.startswith(start)}
        upstream, prior, cut = (arrays[_PREFIX + name] for name in ("upstream", "prior", "cut"))
        if not weights or upstream.ndim != 2 or prior.shape != upstream.shape[:1]:
            raise ValueError("the parts of its finetuned representation do not fit together")
        return cls(weights, upstream, prior, float(cut))


def draw_pairs(truth: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` errors, and for each a broken and an unbroken example. Return the latter as (2, count).

    Errors that broke nothing, or everything, have no such pair and are never drawn.
    """
    errors = rng.choice(np.flatnonzero(truth.any(1) & ~truth.all(1)), count)
    examples = [[rng.choice(np.flatnonzero(row)) for row in rows] for rows in (truth[errors], ~truth[errors])]
    return errors, np.array(examples)


def fit_finetuned(
    spare: AnsweringModel,
    upstream: Sequence[TokenSpan],
    errors: Sequence[TokenSpan],
    truth: np.ndarray,
    settings: ForecasterSettings,
    finetune: FinetuneSettings,
    seed: int,
) -> Finetuned:
    """Train `spare`, a base model, on the first errors. Keep the weights with the best F1 on the others."""
    fitted = fitted_errors(truth, settings.validation_share)
    if not (truth[:fitted].any(1) & ~truth[:fitted].all(1)).any():
        raise InputError(
            "forecasters.finetune: no training correction broke some upstream examples and spared others, so there "
            "are no pairs to learn from. Lower `fix.lr`, or give more examples, in a new folder."
        )
    torch.manual_seed(seed)  # for the MLP's first weights, and dropout
    encoder = LastTokenEncoder(spare, finetune.width).train()
    rng = np.random.default_rng([seed, 3])
    groups = [
        {"params": encoder.model.parameters()},
        {"params": encoder.layers.parameters(), "lr": _MLP_RATE * finetune.lr},
    ]
    optimizer = torch.optim.Adam(groups, finetune.lr, fused=True)
    prior = log_odds(truth[:fitted].sum(0), fitted)
    checks = {finetune.steps}
    if fitted < len(truth):  # there are errors to validate on
        checks = {finetune.steps * (n + 1) // _CHECKS for n in range(_CHECKS)}
    best, best_f1 = None, -1.0
    for step in track(range(1, finetune.steps + 1), "Finetuning representation"):
        i, j = draw_pairs(truth[:fitted], finetune.errors, rng)
        # (3, errors, width): the errors, an example that each broke, and one that it spared.
        h = encoder([errors[n] for n in i] + [upstream[n] for n in j.flat]).view(3, finetune.errors, -1)
        scores = (h[0] * h[1:]).mean(2) + h.new_tensor(prior[j])  # (2, errors): broken, then unbroken
        loss = functional.binary_cross_entropy_with_logits(scores, scores.new_tensor(truth[i, j]))
        if not loss.isfinite():
            raise InputError("the representation's loss became non-finite. Lower `forecasters.finetune.lr`.")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in checks:
            now, f1 = Finetuned({}, encoder.encode(upstream), prior), 0.0
            if fitted < len(truth):
                f1 = best_cut(now.scores(encoder.encode(errors[fitted:])), truth[fitted:])[1]
            if f1 > best_f1:
                trained = ((name, p) for name, p in encoder.named_parameters() if p in optimizer.state)
                weights = {name: p.detach().cpu().numpy().copy() for name, p in trained}
                best, best_f1 = replace(now, weights=weights), f1
    assert best
    best = replace(best, prior=log_odds(truth.sum(0), len(truth)))
    if not settings.tune_cuts:
        return best
    return replace(best, cut=best_cut(best.scorer(spare)(errors), truth)[0])
