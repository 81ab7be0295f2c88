"""What a model's own loss adds to the cross-entropy, and what its pretraining did that cannot be done here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from factcurve_core import collectives
from injection.training.batch import Batch
from probes.log.notices import Notice
from probes.scoring.head import Head, call_model, device_of, evaluating, replaced_forward, text_config


def own_z_loss(architecture: Any) -> float:
    return getattr(architecture, "z_loss_coefficient", None) or 0.0


def _balancing_weight(architecture: Any) -> float:
    section = getattr(architecture, "ffn_config", architecture)  # DBRX
    names = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
    return next(filter(None, (getattr(section, name, None) for name in names)), 0.0)


class Balancing:
    """The loss that keeps a mixture's experts evenly used: weight · experts · Σ share · mean probability.

    An expert's share of the tokens is a statistic of the whole batch, without a gradient. `survey` counts it in a
    pass of its own, and the rest is a sum over tokens, so neither micro-batches nor ranks change the result.
    """

    def __init__(self, model: nn.Module, head: Head | None, weight: float) -> None:
        self._model, self._head, self._weight = model, head, weight
        self._top_k = getattr(text_config(model), "num_experts_per_tok", None) or getattr(
            model, "num_experts_per_tok", 0
        )
        self._slopes: torch.Tensor | float = 0.0  # (experts,): of the summed loss, in a token's probabilities
        self._usual = True  # whether the model's own loss is that formula

    def applies(self) -> bool:
        """Return whether the model gives such a loss, and note if it is the usual one."""
        batch = Batch(torch.arange(14, device=device_of(self._model)).view(2, 7))
        with evaluating(self._model):
            output = self._output(batch)
        if not isinstance(getattr(output, "aux_loss", None), torch.Tensor):
            return False
        self._usual = bool(self._top_k) and all(isinstance(x, torch.Tensor) for x in output.router_logits)
        if self._usual:
            rows = torch.cat(_probabilities(output, batch))
            value = rows.shape[1] * (self._counts(rows) / len(rows) * rows.mean(0)).sum()
            self._usual = torch.allclose(value, output.aux_loss.float(), rtol=1e-3)
        return True

    @torch.no_grad()
    def survey(self, parts: Sequence[Batch], divisor: torch.Tensor | int) -> None:
        """Count the routing of a step's micro-batches, whose summed losses will be divided by `divisor`."""
        if not self._usual:
            return
        device = parts[0].tokens.device
        # The random state is put back, so that training draws the same dropout.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            each = (self._counts(rows) for part in parts for rows in _probabilities(self._output(part), part))
            counts = collectives.summed(sum(each, next(each)))
        rows = counts.sum() / self._top_k  # tokens × layers
        self._slopes = self._weight * len(counts) * divisor * (counts / rows / rows)

    @contextmanager
    def terms(self, batch: Batch) -> Iterator[list[torch.Tensor]]:
        """Yield a list, to which the model's forward pass on this micro-batch adds its part of the summed loss."""
        terms: list[torch.Tensor] = []

        def note(_model: nn.Module, _inputs: Any, output: Any) -> None:
            if self._usual:
                terms.extend((rows.sum(0) * self._slopes).sum() for rows in _probabilities(output, batch))
            else:
                terms.append(self._weight * output.aux_loss * batch.predicted().sum())

        with self._model.register_forward_hook(note):
            yield terms

    def _counts(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.bincount(rows.topk(self._top_k).indices.flatten(), minlength=rows.shape[1])

    def _output(self, batch: Batch) -> Any:
        outputs = []
        head = self._head
        with (
            replaced_forward(head.module, lambda hidden: hidden[..., :1].clone()) if head else nullcontext(),
            self._model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)),
        ):
            call_model(self._model, batch.tokens[:, :-1])
        return outputs[0]


def _probabilities(output: Any, batch: Batch) -> list[torch.Tensor]:
    """Return each layer's routing as (tokens, experts), without the padding after a row's last target."""
    real = slice(None) if batch.targets is None else batch.predicted().flip(1).cumsum(1).flip(1).flatten() > 0
    return [logits.flatten(0, -2)[real].float().softmax(-1) for logits in output.router_logits]


def find_balancing(model: nn.Module, head: Head | None) -> Balancing | None:
    """Return the balancing loss, if transformers' own loss for this model has one."""
    weight = _balancing_weight(text_config(model))
    if not weight:
        return None
    balancing = Balancing(model, head, weight)
    return balancing if balancing.applies() else None


def has_auxiliary_loss(architecture: Any) -> bool:
    """Return whether `train.auxiliary_loss` changes how a model with this transformers config trains."""
    routed = getattr(architecture, "output_router_logits", False)
    return bool(own_z_loss(architecture) or (routed and _balancing_weight(architecture)))


def convention_warnings(architecture: Any) -> list[Notice]:
    """Say where training a model with this transformers config will differ from its pretraining."""
    texts = []
    if _balancing_weight(architecture) and not getattr(architecture, "output_router_logits", True):
        texts.append(
            "The model's config has output_router_logits off, so its experts are trained without their balancing "
            'loss, as transformers would. To add it, set "output_router_logits": true in its config.json.'
        )
    if getattr(architecture, "n_routed_experts", None) and not _balancing_weight(architecture):
        texts.append("Nothing balances the model's experts here: transformers has no balancing loss for it.")
    if any(getattr(architecture, key, None) for key in ("num_mtp_layers", "num_nextn_predict_layers")):
        texts.append("Pretraining also predicted several tokens ahead. Only the next token is trained here.")
    return [Notice("unlike-pretraining", text) for text in texts]
