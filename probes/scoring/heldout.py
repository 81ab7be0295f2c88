"""Scoring token spans and held-out rows on the scorer's own kernels, without full logits."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from probes.scoring import kernels
from probes.scoring.forward import Route, choose_route, inference
from probes.scoring.scorer import ScoringPass
from probes.scoring.spans import TokenSpan

LOGPROB, TOP_ID = kernels.LOGPROB, kernels.TOP_ID  # columns of `SpanScorer.stats`


class SpanScorer:
    """Packs the spans once. Each call is then one pass over the model as it is now."""

    def __init__(
        self,
        model: nn.Module,
        spans: Sequence[TokenSpan],
        route: Route | None = None,
        distributed: bool = False,
    ) -> None:
        self.model = model
        self.route = route or choose_route(model, spans, distributed)
        self._pass = ScoringPass(self.route, spans, distributed=distributed)
        self.offsets = self._pass.offsets  # span i owns the scored tokens offsets[i]:offsets[i + 1]

    def stats(self, top_k: int = 0) -> np.ndarray:
        """Return a row for each scored token: logit, log probability, rank, top ids, their log probabilities."""
        with inference(self.model):
            return self._pass.run(top_k)

    def losses(self) -> np.ndarray:
        """Return each span's mean cross-entropy, in nats per token."""
        sums = np.add.reduceat(self.stats()[:, LOGPROB], self.offsets[:-1], dtype=np.float64)
        return -sums / np.diff(self.offsets)

    def loss(self) -> float:
        """Return the mean cross-entropy over all scored tokens."""
        return -float(self.stats()[:, LOGPROB].mean(dtype=np.float64))


def held_out(
    model: nn.Module, rows: Sequence[Sequence[int]] | np.ndarray, distributed: bool = False
) -> SpanScorer:
    """Return a scorer of whole rows of token ids: every token but each row's first."""
    return SpanScorer(
        model, [TokenSpan(tuple(np.asarray(row).tolist()), 1) for row in rows], distributed=distributed
    )
