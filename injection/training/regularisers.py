"""Ways to keep a model near where it began. Each takes the model as it is when made for its anchor."""

import copy
from typing import Any

import torch
from torch import nn

from injection.training.batch import Batch
from injection.training.engine import Regulariser, decay_groups
from probes.scoring.head import call_model, find_head


class ElasticWeights(Regulariser):
    """EWC: adds weight / 2 · Σ F (θ − θ₀)² to the loss, with F the squared gradient of the batch in hand."""

    def __init__(self, model: nn.Module, weight: float) -> None:
        self._weight = weight
        self._pairs = [(p, p.detach().clone()) for p in model.parameters() if p.requires_grad]

    @torch.no_grad()
    def before_update(self, lr: float) -> None:
        for parameter, anchor in self._pairs:
            grad = parameter.grad
            if grad is not None:
                grad.addcmul_((parameter - anchor).mul_(grad), grad, value=self._weight)


class AnchoredDecay(Regulariser):
    """AdamW's decay, towards θ₀ and not 0: θ ← θ − lr · weight · (θ − θ₀). Give the engine no decay of its own."""

    def __init__(self, model: nn.Module, weight: float) -> None:
        self._weight = weight
        groups = decay_groups(model, 1.0, None)  # the parameters that plain AdamW would decay
        decayed = [parameter for group in groups if group["weight_decay"] for parameter in group["params"]]
        self._pairs = [(parameter, parameter.detach().clone()) for parameter in decayed]

    @torch.no_grad()
    def before_update(self, lr: float) -> None:
        for parameter, anchor in self._pairs:
            parameter.lerp_(anchor, lr * self._weight)


class Distillation(Regulariser):
    """Adds weight · KL(anchor ‖ model) at each of the batch's targets; with `reverse`, KL(model ‖ anchor)."""

    def __init__(self, model: nn.Module, weight: float, reverse: bool = False) -> None:
        self._weight, self._reverse = weight, reverse
        self._model, self._anchor = model, copy.deepcopy(model).eval().requires_grad_(False)
        self._plain_head = find_head(model) is not None

    def penalty(self, batch: Batch) -> torch.Tensor:
        with torch.no_grad():
            anchor = self._log_probabilities(self._anchor, batch)
        current = self._log_probabilities(self._model, batch)
        if self._reverse:
            return self._weight * _summed_kl(current, anchor)
        return self._weight * _summed_kl(anchor, current)

    def _log_probabilities(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return (targets, vocabulary). A plain head runs at the targets alone, not at prompts and padding."""
        inputs, chosen = batch.tokens[:, :-1], batch.predicted()
        if not self._plain_head:
            return call_model(model, inputs)[chosen].float().log_softmax(-1)
        head = model.get_output_embeddings()
        # Each target becomes a row of length 1. `call_model` would cut one long row to the length of the inputs.
        with head.register_forward_pre_hook(lambda _module, arguments: arguments[0][chosen][:, None]):
            logits = call_model(model, inputs)  # (targets, 1, vocabulary)
        return logits[:, 0].float().log_softmax(-1)


def _summed_kl(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    """Return KL(p ‖ q), summed over the rows of (targets, vocabulary)."""
    return (log_p.exp() * (log_p - log_q)).sum()


class Combined(Regulariser):
    def __init__(self, parts: list[Regulariser]) -> None:
        self._parts = parts

    def penalty(self, batch: Batch) -> torch.Tensor | float:
        return sum(part.penalty(batch) for part in self._parts)

    def before_update(self, lr: float) -> None:
        for part in self._parts:
            part.before_update(lr)
