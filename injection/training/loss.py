"""The language-model loss, without ever holding the logits of a whole batch."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from injection.training.batch import Batch
from probes.scoring import kernels
from probes.scoring.head import Head, call_model, replaced_forward

# Logits are made a tile at a time: (tokens, vocabulary entries). On a CPU a tile fits the cores' caches.
CPU_TILE, GPU_TILE = (512, 1024), (2048, 65536)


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
        logits = call_model(model, inputs).flatten(0, 1)[chosen].float()  # (targets, vocabulary)
        losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        total = losses.sum()
        if z_loss:
            total = total + z_loss * logits.logsumexp(1).square().sum()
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
        rows, width = CPU_TILE if hidden.is_cpu else GPU_TILE
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        whole = (weight.to(dtype), bias, grad_weight, grad_bias)
        parts = [slice(start, start + width) for start in range(0, len(weight), width)]
        tiles = [_Tile(*(t if t is None else t[part] for t in whole)) for part in parts]
        with torch.autocast(device, enabled=False):
            chunks = zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True)
            results = [_chunk(states, wanted, tiles, head, z_loss) for states, wanted in chunks]
        losses, normalisers, grad_hidden = map(torch.cat, zip(*results, strict=True))
        ctx.grads = grad_hidden, grad_weight, grad_bias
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


class _Tile(NamedTuple):
    """A stretch of the vocabulary: views of the head's tensors and their gradients."""

    weight: Any
    bias: torch.Tensor | None
    grad_weight: torch.Tensor | None
    grad_bias: torch.Tensor | None


@lru_cache(1)
def _cpu_scratch(tiles: int, size: int) -> torch.Tensor:
    """Kept between steps, since fresh pages from the system cost as much as the arithmetic done on them."""
    return torch.empty((tiles, size), dtype=torch.float32)


def _chunk(
    states: torch.Tensor, targets: torch.Tensor, tiles: list[_Tile], head: Head, z_loss: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the cross-entropies, the log normalisers and the gradient of `states`; add to the tiles' gradients."""
    width = len(tiles[0].weight)
    numbers = torch.arange(len(tiles), device=states.device)[:, None, None]
    inside = targets[:, None] // width == numbers  # (tiles, tokens, 1)
    columns = targets[:, None] % width * inside
    scratch = _cpu_scratch(len(tiles), CPU_TILE[0] * CPU_TILE[1]) if states.is_cpu else None
    # First pass, an online softmax: each tile's exponentials are taken relative to that tile's largest logit.
    kept, picked, peaks, masses = [], [], [], []
    for number, tile in enumerate(tiles):
        logits = kernels.linear(states, tile.weight).float()  # (tokens, width)
        head.finish_(logits if tile.bias is None else logits.add_(tile.bias))
        picked.append(logits.gather(1, columns[number]))
        peaks.append(logits.amax(1, keepdim=True))
        home = logits if scratch is None else scratch[number, : logits.numel()].view_as(logits)
        slope = 1 - (logits / head.cap).square_() if head.cap else None
        exps = kernels.exp_(logits.sub_(peaks[-1]), out=home)
        masses.append(exps.sum(1, keepdim=True))
        kept.append((exps, slope))
    target_logits = torch.cat(picked, 1).gather(1, targets[:, None] // width)  # (tokens, 1)
    peak = torch.cat(peaks, 1).amax(1, keepdim=True)
    shares = (torch.cat(peaks, 1) - peak).exp_()  # (tokens, tiles): from each tile's scale to the common one
    mass = (torch.cat(masses, 1) * shares).sum(1, keepdim=True)
    normalisers = peak + mass.log()
    shares *= head.scale * (1 + 2 * z_loss * normalisers) / mass

    # Second pass: the gradient of the logits is softmax − one-hot, times the slope of any soft cap.
    grad_states = torch.zeros_like(states, dtype=torch.float32)  # (tokens, hidden)
    one_hot = inside * -head.scale
    for number, (tile, (exps, slope)) in enumerate(zip(tiles, kept, strict=True)):
        grad = exps.mul_(shares[:, number, None]).scatter_add_(1, columns[number], one_hot[number])
        if slope is not None:
            grad.mul_(slope)
        if tile.grad_bias is not None:
            tile.grad_bias.add_(grad.sum(0))
        grad = grad.to(states.dtype)
        grad_states += kernels.linear(grad, tile.weight.T)
        if tile.grad_weight is not None and states.dtype == torch.float32:
            tile.grad_weight.addmm_(grad.T, states)
        elif tile.grad_weight is not None:
            tile.grad_weight.add_(grad.T @ states)
    return (peak - target_logits + mass.log())[:, 0], normalisers[:, 0], grad_states
