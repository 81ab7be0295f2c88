"""Correcting one error, with or without replay, on the common loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from factcurve.studies.examples import to_batch
from factcurve.studies.forecast.config import FixSettings
from factcurve.studies.forecast.subject import Subject
from fictional_knowledge.errors import InputError, RunStopped
from injection.batch import Batch
from injection.config import TrainConfig
from injection.engines.base import StepResult, TorchEngine
from injection.loop import Stage, train
from probes.spans import TokenSpan


@dataclass(frozen=True)
class Replay:
    """Upstream examples to distil from the base model, whose logits follow from its cached states."""

    picks: Mapping[int, np.ndarray]  # by step, the numbers of the examples
    spans: Sequence[TokenSpan]
    base_states: Sequence[torch.Tensor]
    weight: float


def fix_error(subject: Subject, span: TokenSpan, settings: FixSettings, replay: Replay | None = None) -> None:
    """Train the weights that take gradients on `span`, from an empty optimizer state."""
    kind = _HeadEngine if settings.weights == "head" else _FixEngine
    try:
        train(kind(subject, span, settings, replay), _FixStage(to_batch([span])), seed=0)
    except RunStopped as stop:  # the loop speaks of a checkpoint, but a fix is too short to have one
        raise RunStopped("interrupted. The same command resumes.", stop.exit_code) from stop


@contextmanager
def undone(subject: Subject) -> Iterator[None]:
    """Put back, at the end of the block, the weights that it began with."""
    kept = [(p, p.detach().clone()) for p in subject.model.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for parameter, value in kept:
            parameter.detach().copy_(value)
            parameter.grad = None


@dataclass
class _FixStage(Stage):
    rows: Batch
    title = ""

    def batch(self, step: int) -> Batch:
        return self.rows

    def after_update(self, done: int, lr: float, result: StepResult) -> str:
        return ""

    def end(self, status: str) -> None:
        if "non-finite" in status:
            raise InputError("a correction's loss became non-finite. Lower `fix.lr`, or set `fix.clip`.")


class _FixEngine(TorchEngine):
    def __init__(self, subject: Subject, span: TokenSpan, fix: FixSettings, replay: Replay | None) -> None:
        settings = TrainConfig(
            steps=fix.steps,
            batch_size=1,
            seq_len=len(span.ids),
            lr=fix.lr,
            betas=(0.9, 0.999),
            weight_decay=0,
            clip=fix.clip,
        )
        super().__init__(subject.model, settings)
        subject.model.eval()  # without dropout, what a correction breaks is a function of the error alone
        if fix.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(self._weights(), fix.lr)  # type: ignore[assignment]
        self._subject, self._span, self._replay = subject, span, replay

    def _weights(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        total, losses = self._error_loss(batch)
        if self._replay and (picks := self._replay.picks.get(self.updates)) is not None:
            base = torch.cat([self._replay.base_states[number] for number in picks])
            teacher = self._finish(self._subject.base_logits(base)).log_softmax(1)
            student = self._replayed_logits([self._replay.spans[n] for n in picks], base).log_softmax(1)
            divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
            # The engine divides by the error's tokens, so both terms end up as means over their own.
            total = total + self._replay.weight * len(self._span.target) * divergence
        return total, losses

    def _error_loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return super()._loss(batch)

    def _replayed_logits(self, spans: Sequence[TokenSpan], base_states: torch.Tensor) -> torch.Tensor:
        return self._finish(self._subject.head.module(self._subject.traced_states(spans)))

    def _finish(self, logits: torch.Tensor) -> torch.Tensor:
        head = self._subject.head
        return head.cap * (logits * (head.scale / head.cap)).tanh() if head.cap else logits * head.scale


class _HeadEngine(_FixEngine):
    """Trains the head's matrix on cached states. Its gradient, Gᵀ H, goes into one buffer, clipped on the way."""

    def __init__(self, subject: Subject, span: TokenSpan, fix: FixSettings, replay: Replay | None) -> None:
        super().__init__(subject, span, fix, replay)
        self._states = subject.states([span])
        self._used: list[tuple[torch.Tensor, torch.Tensor]] = []  # this step's states, and their logits
        self._gradient = torch.empty_like(subject.head.module.weight)

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        self._used.append((states, self._subject.logits(states).requires_grad_()))
        return self._finish(self._used[-1][1])

    def _error_loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        start = self._span.start
        losses = functional.cross_entropy(
            self._logits(self._states), batch.tokens[0, start:], reduction="none"
        )
        return losses.sum(), functional.pad(losses.detach(), (start - 1, 0))[None]

    def _replayed_logits(self, spans: Sequence[TokenSpan], base_states: torch.Tensor) -> torch.Tensor:
        return self._logits(base_states)

    def _update(self) -> float:
        states = torch.cat([states for states, _ in self._used])
        slopes = torch.cat([logits.grad for _, logits in self._used if logits.grad is not None])
        self._used.clear()
        norm = float(((slopes @ slopes.T) * (states @ states.T)).sum().clamp(min=0).sqrt())
        scale = min(1.0, self.train.clip / (norm + 1e-6)) if self.train.clip else 1.0
        self._subject.head.module.weight.grad = torch.mm(slopes.T, states * scale, out=self._gradient)
        self.optimizer.step()
        return norm
