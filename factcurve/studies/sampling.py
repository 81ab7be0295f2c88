"""Rows of text that a model samples itself: the stand-in for its pretraining data."""

import math

import numpy as np
import torch
from torch import nn

from factcurve_core.progress import track
from injection.corpus.sampled import sample_rows

_BLOCK_ROWS = 64


def sampled_block(model: nn.Module, first: int, length: int, seed: list[int]) -> np.ndarray:
    """Return 64 rows of `length` ids, each starting with the token `first`."""
    draws = np.random.default_rng(seed).random((_BLOCK_ROWS, length - 1, 2))
    return sample_rows(model, first, torch.from_numpy(draws)).numpy()


def sampled_rows(model: nn.Module, first: int, rows: int, length: int, seed: list[int]) -> np.ndarray:
    """Return (rows, length) ids. Asking for more rows only adds to them."""
    blocks = track(range(math.ceil(rows / _BLOCK_ROWS)), "Sampling text")
    return np.concatenate([sampled_block(model, first, length, [*seed, block]) for block in blocks])[:rows]
