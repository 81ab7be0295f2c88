"""A stand-in corpus: rows sampled from the checkpoint itself, at temperature 1.

On such rows the checkpoint's expected gradient is zero, as it roughly is on its own pretraining data. Each
row has its own random stream, so a longer run only adds rows.
"""

import hashlib
import io
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import DynamicLayer

from factcurve_core import collectives
from factcurve_core.cache import cached, holds_array
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from factcurve_core.progress import track
from injection.config import RunConfig
from injection.training.batch import Batch
from probes.log.notices import Notice
from probes.scoring import kernels
from probes.scoring.forward import inference
from probes.scoring.head import Head, device_of, find_head, replaced_forward
from probes.scoring.spans import start_ids

logger = logging.getLogger("factcurve")
MAX_SAMPLED_TOKENS = 2**32
_TILE = 2048  # vocabulary entries whose logits are computed at a time


def first_token_of_rows(config: RunConfig, tokenizer: Any) -> int:
    """Return the token that every sampled row begins with: the start token if there is one, else end-of-text."""
    start = start_ids(tokenizer, config.train.start_token)
    if start:
        return start[0]
    return tokenizer.eos_token_id


class SampledCorpus:
    masked = False

    def __init__(self, config: RunConfig, model: nn.Module, weights_hash: str, first_token: int) -> None:
        train = config.train
        self._batch_size = train.batch_size
        size = min(128, max(8, 2**15 // train.seq_len))  # rows are sampled and cached in blocks of this many
        self._block_rows = size
        key = json_hash([weights_hash, train.seq_len, config.corpus_seed, first_token])[:32]

        def build(block: int, path: Path) -> None:
            rows = range(block * size, (block + 1) * size)
            streams = (np.random.default_rng([config.corpus_seed, int(row < 0), abs(row)]) for row in rows)
            draws = np.stack([stream.random((train.seq_len - 1, 2)) for stream in streams])
            ids = sample_rows(model, first_token, torch.from_numpy(draws))  # (size, seq_len)
            buffer = io.BytesIO()
            np.save(buffer, ids.numpy().astype(np.uint32))
            path.write_bytes(buffer.getvalue())

        def block_file(block: int) -> Path:
            return cached(f"sampled/{key}/{block}.npy", partial(build, block), holds_array)

        start, first_step = config.corpus.start_row or 0, config.corpus.first_step
        self._row_of_step_0 = start - first_step * train.batch_size
        first_row = start
        if not first_step:
            first_row -= train.warm_moments * train.batch_size  # the steps that warm Adam come before step 0
        end_row = max(start + 1, self._row_of_step_0 + train.steps * train.batch_size)
        tokens = (end_row - first_row) * train.seq_len
        if tokens > MAX_SAMPLED_TOKENS:
            raise InputError(
                f"the run needs {tokens:,} tokens, past the limit of {MAX_SAMPLED_TOKENS:,} "
                "for `corpus.source: model`. Shorten the run, or give a corpus.path."
            )
        blocks = range(first_row // size, -(-end_row // size))
        for block in track(blocks[collectives.rank() :: collectives.world_size()], "Sampling the corpus"):
            block_file(block)
        self._files = {block: block_file(block) for block in blocks}
        first = self._files[start // size]
        counts = np.unique(np.load(first), return_counts=True)[1]
        self.warnings = []
        share = counts.max() / counts.sum()
        if share > 0.5:
            text = f"One token makes up {share:.0%} of the sampled corpus. Use real text for this model."
            self.warnings.append(Notice("degenerate-corpus", text))
            logger.warning(text)
        self.content = weights_hash  # every seed draws from the same distribution
        # The sampled ids count too, since another device or library may round its way to other rows.
        self.fingerprint = hashlib.sha256(f"{key}{start or ''}".encode() + first.read_bytes()).hexdigest()

    def read(self, step: int, rows: range) -> Batch:
        return Batch(torch.from_numpy(self.batch(step, rows)))

    def batch(self, step: int, rows: range) -> np.ndarray:
        first = self._row_of_step_0 + step * self._batch_size
        places = [divmod(first + row, self._block_rows) for row in rows]
        blocks = {block: np.load(self._files[block]) for block in {block for block, _ in places}}
        return np.stack([blocks[block][row] for block, row in places]).astype(np.int64)


def sample_rows(model: nn.Module, first_token: int, draws: torch.Tensor) -> torch.Tensor:
    """Sample (rows, n + 1) ids, given uniform `draws` of shape (rows, n, 2). `first_token` never follows itself.

    Some checkpoints (pythia-14m at step3000) would answer a leading end-of-text token with a whole row of them.
    """
    device, head = device_of(model), find_head(model)
    tokens = [torch.full((len(draws), 1), first_token, device=device)]  # the columns so far, each (rows, 1)
    state: dict[str, Any] = {}  # the key-value cache, under this model's name for it
    with inference(model):
        for draw in draws.to(device).unbind(1):
            fed = tokens[-1] if state else torch.cat(tokens, 1)
            if head:
                with replaced_forward(head.module, partial(_sampling_head, head, draw, tokens)):
                    output = model(fed, use_cache=True, **state)
            else:
                output = model(fed, use_cache=True, **state)
                tokens.append(_pick(list(output.logits[:, -1].float().split(_TILE, 1)), draw, tokens))
            name = next((key for key in ("cache", "past_key_values", "cache_params") if key in output), None)
            if name and not state:
                state = {name: output[name]}
                _preallocate(output[name], draws.shape[1])
    return torch.cat(tokens, 1).cpu()


class _PreallocatedLayer(DynamicLayer):
    """A layer of the key-value cache that writes in place. The usual one copies all of itself for each token."""

    def __init__(self, filled: Any, length: int) -> None:
        vars(self).update(vars(filled))
        self._room = [t.new_empty((*t.shape[:-2], length, t.shape[-1])) for t in (filled.keys, filled.values)]
        self._used = 0
        self.update(filled.keys, filled.values)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[Any, Any]:
        start, self._used = self._used, self._used + key_states.shape[-2]
        for room, states in zip(self._room, (key_states, value_states), strict=True):
            room[..., start : self._used, :] = states
        self.keys, self.values = (room[..., : self._used, :] for room in self._room)
        return self.keys, self.values


def _preallocate(cache: Any, length: int) -> None:
    for number, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.keys is not None:
            cache.layers[number] = _PreallocatedLayer(layer, length)


def _sampling_head(head: Head, draw: torch.Tensor, tokens: list, hidden: torch.Tensor) -> torch.Tensor:
    weights, bias = head.module.weight.split(_TILE), head.module.bias
    biases = [None] * len(weights) if bias is None else bias.split(_TILE)
    states = hidden[:, -1].contiguous()
    tiles = [head.finish_(kernels.linear(states, w, b)) for w, b in zip(weights, biases, strict=True)]
    tokens.append(_pick(tiles, draw, tokens))
    return hidden[..., :1].clone()


def _pick(tiles: list[torch.Tensor], draw: torch.Tensor, tokens: list[torch.Tensor]) -> torch.Tensor:
    """Return each row's next token, given its logits in tiles and the columns of `tokens` so far."""
    peak = torch.stack([tile.amax(1) for tile in tiles]).amax(0)[:, None]
    weights = [kernels.exp_(tile.sub_(peak)) for tile in tiles]
    picked = _from_tiles(weights, draw)
    repeated = (picked == tokens[0]) & (picked == tokens[-1])
    if not repeated.any():
        return picked
    tile, column = divmod(int(tokens[0][0]), _TILE)
    weights[tile][:, column] = 0
    redrawn = _from_tiles(weights, draw * 2**24 % 1)  # the low bits are a fresh draw
    return torch.where(repeated, redrawn, picked)


def _from_tiles(weights: list[torch.Tensor], draw: torch.Tensor) -> torch.Tensor:
    """Draw a tile by its mass, then a token in it: two short cumulative sums, not one long one."""
    chosen = _by_weight(torch.stack([tile.sum(1) for tile in weights], 1), draw[:, :1])
    rows = [weights[tile][row] for row, tile in enumerate(chosen[:, 0].tolist())]
    return chosen * _TILE + _by_weight(nn.utils.rnn.pad_sequence(rows, batch_first=True), draw[:, 1:])


def _by_weight(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
