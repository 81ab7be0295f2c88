"""A key-value cache that is changed in place. The usual one copies all of itself for each token."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer


def preallocate(cache: Any, rows: int, length: int) -> None:
    """Give the plain attention layers of a filled cache room for so many rows and tokens."""
    for number, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.keys is not None:
            cache.layers[number] = _PreallocatedLayer(layer, rows, length)


class _PreallocatedLayer(DynamicLayer):
    def __init__(self, filled: Any, rows: int, length: int) -> None:
        vars(self).update(vars(filled))
        # For the keys and for the values: (rows, heads, length, head width)
        self._room = [
            t.new_empty((rows, t.shape[1], length, t.shape[3])) for t in (filled.keys, filled.values)
        ]
        self._used = 0
        self.update(filled.keys, filled.values)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[Any, Any]:
        rows, start = len(key_states), self._used
        self._used += key_states.shape[2]
        for room, states in zip(self._room, (key_states, value_states), strict=True):
            room[:rows, :, start : self._used] = states
        self.keys, self.values = (room[:rows, :, : self._used] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Make row i a copy of row `beam_idx[i]`. Only the rows that change are copied."""
        sources = beam_idx.to(self._room[0].device)
        changed = (sources != torch.arange(len(sources), device=sources.device)).nonzero()[:, 0]
        for room in self._room:
            filled = room[:, :, : self._used]
            filled.index_copy_(0, changed, filled.index_select(0, sources[changed]))
        self.keys, self.values = (room[: len(sources), :, : self._used] for room in self._room)
