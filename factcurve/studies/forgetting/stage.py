"""One finetuning run on the shared loop, which stops once the domain's validation loss has turned upwards."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factcurve.studies.heldout import SpanScorer
from fictional_knowledge.files import write_text
from injection.batch import Batch
from injection.checkpoints import checkpoint_steps, read_checkpoint, save_checkpoint
from injection.engines.base import StepResult, TorchEngine
from injection.loop import Stage
from injection.mixing import RateMixture

CHECKPOINTS, PROGRESS = "checkpoints", "progress.json"


@dataclass
class MixedStage(Stage):
    """Trains on a mixture, and measures nothing."""

    mixture: RateMixture
    sources: tuple[np.ndarray, np.ndarray]  # the domain's rows and the pool's

    def batch(self, step: int) -> Batch:
        return Batch(torch.from_numpy(np.stack([self.sources[s][row] for s, row in self.mixture.rows(step)])))

    def after_update(self, done: int, lr: float, result: StepResult) -> str:
        return ""


@dataclass
class FinetuningStage(MixedStage):
    """The pretraining loss is needed at the minimum alone, so the best weights are set aside and scored late."""

    engine: TorchEngine
    validation: SpanScorer
    pretraining: SpanScorer
    every: int
    patience: int
    folder: Path
    curve: list[dict[str, Any]]  # step and loss, from step 0; at a minimum also each pretraining row's loss
    _best_weights: list[torch.Tensor] = field(default_factory=list)

    @property
    def best(self) -> dict[str, Any]:
        return min(self.curve, key=lambda point: point["loss"])

    def begin(self) -> int:
        """Go on from the latest checkpoint, if there is one. Return the first step to make."""
        start = max(checkpoint_steps(self.folder / CHECKPOINTS), default=0)
        try:
            curve = json.loads((self.folder / PROGRESS).read_text(encoding="utf-8")) if start else self.curve
        except (OSError, ValueError):
            return 0
        if start:
            self.engine.restore(read_checkpoint(self.folder / CHECKPOINTS, start))
        self.curve = [point for point in curve if point["step"] <= start]
        return start

    def after_update(self, done: int, lr: float, result: StepResult) -> str:
        if done % self.every == 0 or done == self.engine.train.steps:
            self.curve.append({"step": done, "loss": self.validation.loss()})
            if self.best is self.curve[-1]:
                self._best_weights = [p.detach().to("cpu", copy=True) for p in self.engine.model.parameters()]
            self.converged = sum(point["step"] > self.best["step"] for point in self.curve) >= self.patience
        return f"validation {self.curve[-1]['loss']:.3f}, lowest {self.best['loss']:.3f}"

    def checkpoint(self, done: int) -> None:
        if self._best_weights:
            self._swap_weights()
            self.best["pretraining"] = self.pretraining.losses().tolist()
            self._swap_weights()
            self._best_weights = []
        if not self.converged and done < self.engine.train.steps:
            write_text(
                self.folder / PROGRESS, json.dumps(self.curve)
            )  # first, so that no checkpoint is ahead
            save_checkpoint(self.folder / CHECKPOINTS, done, self.engine, keep=1)

    def _swap_weights(self) -> None:
        for number, parameter in enumerate(self.engine.model.parameters()):
            other, self._best_weights[number] = (
                self._best_weights[number],
                parameter.detach().to("cpu", copy=True),
            )
            parameter.detach().copy_(other)
