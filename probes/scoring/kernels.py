"""The arithmetic of scoring: log-softmax and rank of target tokens, one cache-sized tile at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn import functional

from probes.scoring.head import Head
from probes.scoring.packing import ProbeBatch

# The columns of a scored token's statistics. The top k ids start at TOP_ID, and their log probabilities follow.
LOGIT, LOGPROB, RANK, TOP_ID = range(4)
LOG2_E = math.log2(math.e)
_Index = slice | torch.Tensor
# For some reads and a shift for each, yields (logit - shift)·log2(e) as (tokens, reads), through the vocabulary.
_Tiles = Callable[[_Index, torch.Tensor], Iterator[torch.Tensor]]
_ONEDNN = (
    getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
)
# From torch 2.9, float32 precision is a tree of settings, in which "none" inherits. Parents come first here.
_PRECISION_TREE = (
    ("generic", "all"),
    ("cuda", "all"),
    ("mkldnn", "all"),
    ("cuda", "matmul"),
    ("mkldnn", "matmul"),
    ("mkldnn", "conv"),
)


def onednn_applies(tensor: torch.Tensor) -> bool:
    return (
        _ONEDNN is not None
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Say whether a GPU may round the inputs of float32 matrix products to 10 bits. A CPU never may.

    torch has an older and a newer API for this, and its getters raise while the two disagree. Both are put back.
    """
    with ExitStack() as stack:
        if hasattr(torch.backends, "fp32_precision"):
            for node in _PRECISION_TREE:
                # With its parents cleared, a node shows its own value, and not an inherited one.
                before = torch._C._get_fp32_precision_getter(*node)
                stack.callback(torch._C._set_fp32_precision_setter, *node, before)
                torch._C._set_fp32_precision_setter(*node, "none")
        # The older setter overwrites part of the tree, so it is undone first.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = allowed
        yield


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`functional.linear` without gradients. On a CPU it uses oneDNN, which outruns torch's default BLAS."""
    if _ONEDNN is not None and onednn_applies(inputs):
        return _ONEDNN(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)


def exp_(values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Exp, overwriting `values`. On a CPU torch's exp2 can be several times as fast as its exp."""
    out = values if out is None else out
    if values.is_cpu:
        return torch.exp2(values.mul_(LOG2_E), out=out)
    return torch.exp(values, out=out)


def stats_from_hidden(head: Head, hidden: torch.Tensor, batch: ProbeBatch, top_k: int) -> torch.Tensor:
    """Apply the head to `hidden` (reads, width), always in float32, and return `_stats`."""
    weight, bias, states = head.module.weight, head.module.bias, hidden.float()

    def tiles(reads: _Index, shift: torch.Tensor) -> Iterator[torch.Tensor]:
        scale = head.scale * LOG2_E
        scaled, offset = states[reads] * scale, shift * -LOG2_E
        for part in _slices(len(weight), _tile_shape(hidden)[0]):
            # With the reads as its outputs, the product adds their offsets at no cost.
            tile = linear(weight[part].float(), scaled, None if head.cap else offset)
            if bias is not None:
                tile.add_(bias[part, None], alpha=scale)
            if head.cap:  # the offset must come after the soft cap
                cap = head.cap * LOG2_E
                tile.div_(cap).tanh_().mul_(cap).add_(offset)
            yield tile

    def logits_of(sources: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return (states[sources] * weight[tokens]).sum(1) + (0 if bias is None else bias[tokens])

    with torch.autocast(hidden.device.type, enabled=False):
        token_logits = torch.cat(list(map(logits_of, batch.sources.split(4096), batch.targets.split(4096))))
        return _stats(tiles, head.finish_(token_logits), batch, top_k)


def stats_from_logits(logits: torch.Tensor, batch: ProbeBatch, top_k: int) -> torch.Tensor:
    def tiles(reads: _Index, shift: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in _slices(logits.shape[1], _tile_shape(logits)[0]):
            yield (logits[reads, part].T - shift).mul_(LOG2_E)

    return _stats(tiles, logits[batch.sources, batch.targets].float(), batch, top_k)


def _tile_shape(tensor: torch.Tensor) -> tuple[int, int]:
    """Return at most how many tokens of the vocabulary, and how many reads, a tile has."""
    return (2048, 1024) if tensor.is_cpu else (16384, 4096)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _stats(tiles: _Tiles, token_logits: torch.Tensor, batch: ProbeBatch, top_k: int) -> torch.Tensor:
    """Return (n, 3 + 2·top_k): each token's logit, log probability and rank; top ids; their log probabilities.

    Only the first two are filled for a token that gets no rank. Ranks and ids are exact in float32 up to a
    vocabulary of 2**24.

    The softmax is shifted by the logit of a token that is scored there, in place of the highest logit. That
    saves the search for the highest, and a token outranks the target exactly if its exponential is above 1.
    """
    ranked, reads = batch.ranked, len(batch.reads)
    shift = token_logits.new_full((reads,), math.inf).scatter_reduce_(
        0, batch.sources, token_logits, "amax", include_self=False
    )
    shift[:ranked] = token_logits[:ranked]
    shift = shift.nan_to_num(math.nan, math.inf, -1e4)  # a token that the model rules out is still ranked
    targets, parts = batch.targets[:ranked], _slices(reads, _tile_shape(token_logits)[1])
    sweeps = [_sweep(tiles(part, shift[part]), targets[part], top_k) for part in parts]
    mass, ranks = map(torch.cat, zip(*sweeps, strict=True))
    log_mass = mass.log()  # (reads,) log-sum-exp minus shift
    overflowed = mass.isposinf().nonzero()[:, 0]  # the token is over 88 nats below another
    if len(overflowed):
        for some in overflowed.split(_tile_shape(token_logits)[1]):
            by_tile = [tile.div_(LOG2_E).logsumexp(0) for tile in tiles(some, shift[some])]
            log_mass[some] = torch.stack(by_tile).logsumexp(0)
    ranks[:, 1 + top_k :] -= log_mass[:ranked, None]
    stats = token_logits.new_zeros((len(token_logits), 3 + 2 * top_k))
    stats[:, LOGIT] = token_logits
    stats[:, LOGPROB] = (token_logits - shift[batch.sources] - log_mass[batch.sources]).clamp_(max=0)
    stats[:ranked, RANK:] = ranks
    return stats


def _sweep(
    tiles: Iterator[torch.Tensor], targets: torch.Tensor, top_k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each read's sum of exponentials. The first reads have `targets`, and for them also return
    (targets, 1 + 2·top_k): the rank, the top ids, and their logits minus the target's.
    """
    height, count = _tile_shape(targets)[0], len(targets)
    home, row = targets // height, (targets % height)[None]  # each target's tile, and its place in that
    masses, above, in_row, top_logits, top_ids = [], [], [], [], []
    for number, tile in enumerate(tiles):  # (height, reads), ours to overwrite
        ranked = tile[:, :count]
        if top_k:
            values, ids = ranked.topk(min(top_k, len(tile)), 0)
            top_logits.append(values)
            top_ids.append(ids + number * height)
        masses.append(tile.exp2_().sum(0))
        in_row.append(ranked.gather(0, row if len(tile) == height else row.clamp(max=len(tile) - 1)))
        above.append(ranked.gt_(1).sum(0))
    # The target's own exponential is 1, but the tile's may differ from that in the last bits.
    rounded = torch.cat(in_row).gather(0, home[None])[0]
    mass = torch.stack(masses).sum(0)
    mass[:count] += 1 - rounded
    columns = [1 + torch.stack(above).sum(0, keepdim=True) - (rounded > 1).float()]
    if top_k:
        values, places = torch.cat(top_logits).topk(top_k, 0)
        columns += [torch.cat(top_ids).gather(0, places).float(), values / LOG2_E]
    return mass, torch.cat(columns).T
