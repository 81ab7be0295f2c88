"""What one optimizer step trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch


@dataclass(frozen=True)
class Batch:
    """This rank's rows. Any padding is on the right, and left out of `targets`."""

    tokens: torch.Tensor  # (rows, length) int64
    targets: torch.Tensor | None = None  # (rows, length) bool: what to predict; by default all but the first
    injected: torch.Tensor | None = None  # (rows,) how many tokens at the front are not background

    @staticmethod
    def padded(rows: Sequence[tuple[np.ndarray, np.ndarray]], length: int, padding: int = 0) -> "Batch":
        """Stack rows of different lengths, each given as its ids and whether each of them is trained on."""
        tokens = np.full((len(rows), length), padding, np.int64)
        targets = np.zeros((len(rows), length), bool)
        for row, (ids, trained) in enumerate(rows):
            tokens[row, : len(ids)] = ids
            targets[row, : len(ids)] = trained
        return Batch(torch.from_numpy(tokens), torch.from_numpy(targets))

    def __len__(self) -> int:
        return len(self.tokens)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        targets = None if self.targets is None else change(self.targets)
        injected = None if self.injected is None else change(self.injected)
        return Batch(change(self.tokens), targets, injected)

    def rows(self, start: int, stop: int) -> "Batch":
        return self.map(lambda tensor: tensor[start:stop])

    def trimmed(self) -> "Batch":
        """Drop the columns after the last target, which a causal model's loss does not depend on."""
        if self.targets is None:
            return self
        length = int(self.targets.any(0).nonzero().max()) + 1
        return replace(self, tokens=self.tokens[:, :length], targets=self.targets[:, :length])

    def predicted(self) -> torch.Tensor:
        """Return which of `tokens[:, 1:]` count in the loss."""
        if self.targets is None:
            return torch.ones_like(self.tokens[:, 1:], dtype=torch.bool)
        return self.targets[:, 1:]
