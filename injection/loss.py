"""The language-model loss, without ever holding the logits of a whole batch."""

from typing import Any

import torch
from torch import nn

from injection.batch import Batch
from probes import kernels
from probes.head import Head, call_model, replaced_forward

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**28}  # 32 MiB of float32 on a CPU, 1 GiB on a GPU


def language_model_loss(
    model: nn.Module, head: Head | None, batch: Batch, z_loss: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the summed loss of the batch's targets, and their cross-entropies, detached, as (rows, length - 1).

    `z_loss` weighs the squared log of the softmax's denominator, which OLMo 2 adds to its loss.
    """
    inputs = batch.tokens[:, :-1]
    chosen = slice(None) if batch.targets is None else batch.predicted().flatten()
    targets = batch.tokens[:, 1:].flatten()[chosen]

    def in_place(losses: torch.Tensor) -> torch.Tensor:
        placed = losses.new_zeros(inputs.numel())
        placed[chosen] = losses
        return placed.view(inputs.shape)

    if head is None:
        logits = call_model(model, inputs).flatten(0, 1)[chosen].float()
        losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        total = losses.sum() + (z_loss * logits.logsumexp(1).square().sum() if z_loss else 0)
        return total, in_place(losses.detach())

    results: dict[str, torch.Tensor] = {}

    def head_forward(hidden: torch.Tensor) -> torch.Tensor:
        layer = head.module
        total, results["losses"] = _HeadLoss.apply(
            hidden.flatten(0, 1)[chosen], layer.weight, layer.bias, targets, head, z_loss
        )
        return total.view(1, 1, 1)

    def keep_total(_module: nn.Module, _inputs: Any, total: torch.Tensor) -> torch.Tensor:
        # Taken after other hooks have wrapped it for their backward pass, and before the model caps it.
        results["total"] = total
        return total.detach().clone()

    with replaced_forward(head.module, head_forward), head.module.register_forward_hook(keep_total):
        call_model(model, inputs)
    return results["total"].sum(), in_place(results["losses"])


class _HeadLoss(torch.autograd.Function):
    """Head and cross-entropy in chunks of tokens. A chunk's gradients are made while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        head: Head,
        z_loss: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        ctx.dtypes = hidden.dtype, weight.dtype, weight.dtype
        states, matrix = hidden.to(dtype), weight.to(dtype)
        rows = min(len(states) or 1, max(64, CHUNK_LOGITS.get(device, 2**28) // len(matrix)))
        buffer = states.new_empty((rows, len(matrix)))
        losses, normalisers = hidden.new_empty((2, len(states)), dtype=torch.float32)
        grad_hidden = torch.empty_like(states)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        with torch.autocast(device, enabled=False):
            for start in range(0, len(states), rows):
                part = slice(start, start + rows)
                chunk, wanted = states[part], targets[part, None]
                logits = torch.mm(chunk, matrix.T, out=buffer[: len(chunk)]).float()
                head.finish_(logits if bias is None else logits.add_(bias))
                slope = 1 - (logits / head.cap).square_() if head.cap else None
                own, peak = logits.gather(1, wanted), logits.amax(1, keepdim=True)
                grad = kernels.exp_(logits.sub_(peak))
                mass = grad.sum(1, keepdim=True)
                losses[part] = (peak - own + mass.log())[:, 0]
                normalisers[part] = (peak + mass.log())[:, 0]
                grad.mul_(head.scale * (1 + 2 * z_loss * normalisers[part, None]) / mass)
                grad.scatter_add_(1, wanted, torch.full_like(own, -head.scale))
                if slope is not None:
                    grad.mul_(slope)
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                grad = grad.to(dtype)
                torch.mm(grad, matrix, out=grad_hidden[part])
                if grad_weight is not None and dtype == torch.float32:
                    grad_weight.addmm_(grad.T, chunk)
                elif grad_weight is not None:
                    grad_weight += grad.T @ chunk
        ctx.grads = grad_hidden, grad_weight, grad_bias
        losses = losses.clone()
        ctx.mark_non_differentiable(losses)
        return losses.sum() + z_loss * normalisers.square().sum(), losses

    @staticmethod
    def backward(ctx: Any, grad_total: torch.Tensor, _grad_losses: torch.Tensor) -> tuple:
        grads, ctx.grads = ctx.grads, None
        scaled = (
            g if g is None else g.mul_(grad_total).to(dtype)
            for g, dtype in zip(grads, ctx.dtypes, strict=True)
        )
        return *scaled, None, None, None
