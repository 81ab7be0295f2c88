"""The hook that ends a finetuning run once the domain's validation loss has turned upwards."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from factcurve_core.files import write_text
from injection.training.engine import TorchEngine
from injection.training.hooks import Checkpointing
from injection.training.loop import Hook, Update
from probes.scoring.heldout import SpanScorer

PROGRESS = "progress.json"


@dataclass
class UCurve(Hook):
    """The pretraining loss is needed at the minimum alone, so the best weights are set aside and scored late."""

    engine: TorchEngine
    validation: SpanScorer
    pretraining: SpanScorer
    every: int
    patience: int
    progress: Path  # the curve so far, saved before each checkpoint
    curve: list[dict[str, Any]]  # step and loss, from step 0; at a minimum also each pretraining row's loss
    _best_weights: list[torch.Tensor] = field(default_factory=list)

    @property
    def best(self) -> dict[str, Any]:
        return min(self.curve, key=lambda point: point["loss"])

    @property
    def turned(self) -> bool:
        """Early stopping: `patience` checks have passed without a new minimum."""
        return sum(point["step"] > self.best["step"] for point in self.curve) >= self.patience

    def resume(self, checkpoints: Checkpointing) -> int:
        """Go on from the latest checkpoint, if it and its curve are there. Return the first step to make."""
        try:
            curve = json.loads(self.progress.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return 0
        start = checkpoints.restore()
        self.curve = [point for point in curve if point["step"] <= start]
        return start

    def after_update(self, update: Update) -> str:
        if update.done % self.every == 0 or update.last:
            self.curve.append({"step": update.done, "loss": self.validation.loss()})
            if self.best is self.curve[-1]:
                self._best_weights = [p.detach().to("cpu", copy=True) for p in self.engine.model.parameters()]
            update.last |= self.turned
        return f"validation {self.curve[-1]['loss']:.3f}, lowest {self.best['loss']:.3f}"

    def checkpoint(self, update: Update) -> None:
        if self._best_weights:
            self._swap_weights()
            self.best["pretraining"] = self.pretraining.losses().tolist()
            self._swap_weights()
            self._best_weights = []
        if not update.last:
            write_text(self.progress, json.dumps(self.curve))

    def _swap_weights(self) -> None:
        """One tensor at a time, so that memory never holds a third copy of the model."""
        for number, parameter in enumerate(self.engine.model.parameters()):
            set_aside = self._best_weights[number]
            self._best_weights[number] = parameter.detach().to("cpu", copy=True)
            parameter.detach().copy_(set_aside)
