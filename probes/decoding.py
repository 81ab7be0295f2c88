"""Greedy decoding of many prompts at once, on a model that may be in the middle of training.

All rows of a batch stand at the same position. A row whose prompt is not used up is fed the prompt's next
token, while the others are fed their own. So nothing is padded and no mask is made, which suits sliding
windows and recurrent models alike. Sequences share a row for as long as they are equal, and a finished one
leaves the batch.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from factcurve_core import collectives
from probes.scoring import kernels
from probes.scoring.forward import inference, is_float32
from probes.scoring.head import Head, call_model, device_of, find_head, replaced_forward, text_config
from probes.scoring.spans import shared_length

logger = logging.getLogger("factcurve")
NO_TOKEN = -1  # where the model's output is NaN; it ends a reply
IsFinished = Callable[[int, list[int]], bool]  # given a prompt's number and its reply so far

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_CACHE_BYTES = {"cpu": 2**29, "cuda": 2**31}
_MOST_ROWS = 512
_PLAIN_TOKENS = 2048  # of a batch that has no cache, or that gets the model's full logits
_PASS_COST = 32  # a pass reads every weight, which takes about as long as computing this many tokens
_BLOCK = 64  # tokens of the vocabulary that are searched as one


@dataclass
class _Sequence:
    number: int
    ids: list[int]  # the prompt, and then the reply
    reply: list[int] = field(default_factory=list)
    row: int = 0  # its row of the cache


class GreedyDecoder:
    """Checks once how the model can be run. Each `decode` leaves training untouched.

    Args:
        model: a transformers causal LM, or any module that maps token ids (rows, length) to logits.
        batch_tokens: the most tokens that a batch holds, replies included; by default, by their memory.
        distributed: share the prompts among the ranks of torch.distributed, which must all make each call.
    """

    def __init__(self, model: nn.Module, batch_tokens: int | None = None, distributed: bool = False) -> None:
        self._model, self._head = model, find_head(model)
        self._shared = distributed and collectives.world_size() > 1
        self.uses_cache = self._cache_works()
        if self._shared:
            self.uses_cache = not collectives.any_rank(not self.uses_cache, device_of(model))
        self._batch_tokens = batch_tokens or _PLAIN_TOKENS
        if self.uses_cache and self._head and not batch_tokens:
            self._batch_tokens = _tokens_that_fit(model)

    def decode(
        self, prompts: Sequence[Sequence[int]], limits: Sequence[int], is_finished: IsFinished
    ) -> list[list[int]]:
        """Return the tokens after each prompt: until `is_finished`, and at most its entry of `limits`."""
        numbers_of: dict[tuple[int, ...], list[int]] = {}
        for number, prompt in enumerate(prompts):
            if limits[number] > 0:
                numbers_of.setdefault(tuple(prompt), []).append(number)
        # Prompts of like length finish together, and neighbours in this order often start alike.
        distinct = sorted(numbers_of, key=lambda prompt: (len(prompt), prompt))
        if self._shared:
            distinct = distinct[collectives.rank() :: collectives.world_size()]
        sizes = [len(prompt) + max(limits[n] for n in numbers_of[prompt]) for prompt in distinct]
        replies: dict[int, list[int]] = {}
        with inference(self._model):
            for part in _batches(sizes, self._batch_tokens):
                batch = [_Sequence(n, list(prompt)) for prompt in distinct[part] for n in numbers_of[prompt]]
                self._decode_batch(batch, limits, is_finished)
                replies |= {sequence.number: sequence.reply for sequence in batch}
            if self._shared:
                self._keep_pace()
                for of_rank in collectives.gathered(replies.copy()):
                    replies |= of_rank
        return [replies.get(number, []) for number in range(len(prompts))]

    def _decode_batch(self, active: list[_Sequence], limits: Sequence[int], is_finished: IsFinished) -> None:
        cache: dict[str, Any] = {}  # under the name that the model gives it
        cached_rows = start = 0
        end = min(len(sequence.ids) for sequence in active)
        if self.uses_cache:
            end = _first_pass_length([sequence.ids for sequence in active])
        while active:
            # This pass feeds the positions start:end. A row is a row of the cache and the tokens that follow it.
            rows: dict[tuple[int, ...], int] = {}
            for sequence in active:
                parent = sequence.row if cache else 0
                sequence.row = rows.setdefault((parent, *sequence.ids[start:end]), len(rows))
            table = torch.tensor(list(rows), device=device_of(self._model))  # (rows, 1 + end - start)
            if [row[0] for row in rows] != list(range(cached_rows)):
                _select_rows(cache, table[:, 0])
            replying = [sequence for sequence in active if len(sequence.ids) == end]
            read_rows = sorted({sequence.row for sequence in replying})
            if self._shared:
                collectives.any_rank(True, table.device)  # see `_keep_pace`
            tokens = dict(zip(read_rows, self._next_tokens(table[:, 1:], cache, read_rows), strict=True))

            finished = set()
            for sequence in replying:
                number, token = sequence.number, tokens[sequence.row]
                sequence.ids.append(token)
                sequence.reply.append(token)
                if token == NO_TOKEN or is_finished(number, sequence.reply):
                    finished.add(number)
                if len(sequence.reply) >= limits[number]:
                    finished.add(number)
            active = [sequence for sequence in active if sequence.number not in finished]
            if cache:
                cached_rows, start, end = len(rows), end, end + 1
            else:  # the next pass feeds everything again
                end = min((len(sequence.ids) for sequence in active), default=0)

    def _keep_pace(self) -> None:
        """Sharded weights are gathered in every forward pass, so make idle ones until all ranks are done."""
        device = device_of(self._model)
        while collectives.any_rank(False, device):
            self._next_tokens(torch.ones((1, 1), dtype=torch.int64, device=device), {}, [])

    def _next_tokens(self, ids: torch.Tensor, cache: dict[str, Any], rows: list[int]) -> list[int]:
        """Feed `ids` (rows, length), and return the likeliest token after each of `rows`."""
        head, picked = self._head, []

        def pick(hidden: torch.Tensor) -> torch.Tensor:
            assert head
            if rows:
                picked.extend(likeliest_tokens(head, hidden[rows, -1]))
            return hidden[..., :1].clone()

        if head:
            # In place of the head, where hooks have gathered its weights if they are sharded.
            with replaced_forward(head.module, pick):
                _forward(self._model, ids, cache if self.uses_cache else None)
            return picked
        logits = _forward(self._model, ids, cache if self.uses_cache else None)
        peaks, tokens = logits[rows, -1].max(1)
        return torch.where(peaks.isnan(), NO_TOKEN, tokens).tolist()

    def _cache_works(self) -> bool:
        """Whether the model gives the same logits from a cache whose rows were copied and reordered."""
        model, device = self._model, device_of(self._model)
        if not hasattr(text_config(model), "use_cache"):
            return False
        starts = torch.tensor([[1, 2, 3], [5, 4, 2]], device=device)
        parents = torch.tensor([1, 0, 1], device=device)
        following = torch.tensor([[6, 1], [3, 7], [1, 5]], device=device)
        cache: dict[str, Any] = {}
        with inference(model):
            expected = call_model(model, torch.cat([starts[parents], following], 1))[:, -1].float()
            try:
                _forward(model, starts, cache)
                _select_rows(cache, parents)
                _forward(model, following[:, :1], cache)
                error = (_forward(model, following[:, 1:], cache)[:, -1] - expected).norm()
            except (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError) as problem:
                logger.debug("decoding cannot use this model's cache: %r", problem)
                return False
        tolerance = 1e-2 if is_float32(model) else 1e-1
        return bool(cache) and bool(error <= tolerance * (expected - expected.mean(0)).norm())


def likeliest_tokens(head: Head, hidden: torch.Tensor) -> list[int]:
    """Return the argmax of the head for each of `hidden` (rows, width), in float32; NO_TOKEN for NaN.

    torch finds a maximum many times as fast as its place. So the first sweep keeps only the maximum of each
    block of the vocabulary, and each row's best block is then computed again. A scale or cap keeps the order.
    """
    weight, bias, states = head.module.weight, head.module.bias, hidden.float()
    tile_tokens = 1024 if hidden.is_cpu else 32768  # on a CPU, so that a tile stays in the processor's cache
    maxima = []
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(weight), tile_tokens):
            tile = kernels.linear(weight[start : start + tile_tokens].float(), states)  # (tokens, rows)
            if bias is not None:
                tile += bias[start : start + tile_tokens, None]
            if len(tile) % _BLOCK:
                tile = torch.cat([tile, tile[-1:].expand(-len(tile) % _BLOCK, -1)])
            maxima.append(tile.view(-1, _BLOCK, len(states)).amax(1))
        peaks, blocks = torch.cat(maxima).max(0)  # (rows,)
        tokens = blocks[:, None] * _BLOCK + torch.arange(_BLOCK, device=blocks.device)  # (rows, block)
        tokens.clamp_(max=len(weight) - 1)
        logits = torch.bmm(nn.functional.embedding(tokens, weight).float(), states[:, :, None])[:, :, 0]
        if bias is not None:
            logits += bias[tokens]
    best = tokens.gather(1, logits.argmax(1, keepdim=True))[:, 0]
    return torch.where(peaks.isnan(), NO_TOKEN, best).tolist()


def _forward(model: nn.Module, ids: torch.Tensor, cache: dict[str, Any] | None) -> torch.Tensor:
    """Return the logits. A `cache`, which may still be empty, is used and brought up to date."""
    if cache is None:
        return call_model(model, ids)
    output = model(ids, use_cache=True, **cache)
    for name in _CACHE_NAMES:
        if name in output:
            cache[name] = output[name]
            break
    return output.logits


def _select_rows(cache: dict[str, Any], rows: torch.Tensor) -> None:
    for states in cache.values():
        states.reorder_cache(rows)


def _first_pass_length(prompts: Sequence[Sequence[int]]) -> int:
    """Return how many tokens to feed at once. Feeding them one by one shares more work, but takes more passes."""
    shortest = min(map(len, prompts))
    starts = sorted({tuple(prompt[:shortest]) for prompt in prompts})
    shared = list(map(shared_length, starts, starts[1:]))
    costs = {}
    rest = 0  # the cost of going on from `length` to `shortest`, a token a pass
    for length in range(shortest, 0, -1):
        rows = 1 + sum(common < length for common in shared)
        costs[length] = rows * length + rest
        rest += rows + _PASS_COST
    return min(costs, key=costs.__getitem__)


def _batches(sizes: Sequence[int], batch_tokens: int) -> Iterator[slice]:
    """Split rows of these sizes into runs that hold at most `batch_tokens`, or else one row."""
    start = widest = 0
    for row, size in enumerate(sizes):
        widest = max(widest, size)
        rows = row + 1 - start
        if rows > 1 and (rows * widest > batch_tokens or rows > _MOST_ROWS):
            yield slice(start, row)
            start, widest = row, size
    if sizes:
        yield slice(start, len(sizes))


def _tokens_that_fit(model: nn.Module) -> int:
    """Return for how many tokens there is room in the cache, which has a float32 key and value for each layer."""
    config = text_config(model)
    if not all(hasattr(config, name) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")):
        return _PLAIN_TOKENS
    heads = config.num_attention_heads
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    room = _CACHE_BYTES.get(device_of(model).type, _CACHE_BYTES["cpu"])
    return room // (2 * 4 * config.num_hidden_layers * width)
