"""Correcting one error, with or without replay, on the common loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from factcurve.studies.examples import to_batch
from factcurve.studies.forecast.answering import AnsweringModel
from factcurve.studies.forecast.config import FixSettings
from factcurve_core.errors import InputError, RunStopped
from injection.config import TrainConfig
from injection.training.batch import Batch
from injection.training.engine import Regulariser, TorchEngine
from injection.training.loop import Hook, train
from probes.scoring.head import Head
from probes.scoring.spans import TokenSpan


@dataclass(frozen=True)
class Replay:
    """Upstream examples to distil from the base model, whose logits follow from its cached states."""

    picks: Mapping[int, np.ndarray]  # by step, the numbers of the examples
    spans: Sequence[TokenSpan]
    base_states: Sequence[torch.Tensor]
    weight: float
    narrow: Callable[[np.ndarray], np.ndarray] | None = None  # chooses among a step's picks, once it is there


def fix_error(
    answerer: AnsweringModel, span: TokenSpan, fix: FixSettings, replay: Replay | None = None
) -> None:
    """Train the weights that take gradients on `span`, from an empty optimizer state."""
    settings = TrainConfig(
        steps=fix.steps,
        batch_size=1,
        seq_len=len(span.ids),
        lr=fix.lr,
        betas=(0.9, 0.999),
        weight_decay=0,
        clip=fix.clip,
        auxiliary_loss=False,  # one example is no batch to balance experts on
    )
    engine: TorchEngine
    if fix.weights == "head":
        engine = _HeadEngine(_CachedHead(answerer, span), settings)
        batch = Batch(torch.tensor([span.ids[span.start - 1 :]]))  # the rest of the prompt is in the states
    else:
        engine = TorchEngine(answerer.model, settings)
        batch = to_batch([span])
    answerer.model.eval()  # without dropout, what a correction breaks is a function of the error alone
    if fix.optimizer == "sgd":
        weights = [parameter for parameter in answerer.model.parameters() if parameter.requires_grad]
        engine.optimizer = torch.optim.SGD(weights, fix.lr)  # type: ignore[assignment]
    if replay:
        engine.regulariser = _Replaying(answerer, engine, replay, len(span.target))
    try:
        train(engine, lambda _: batch, [_RefuseDivergence()], seed=0)
    except RunStopped as stop:  # the loop speaks of a checkpoint, but a fix is too short to have one
        raise RunStopped("interrupted. The same command resumes.", stop.exit_code) from stop


@contextmanager
def undone(answerer: AnsweringModel) -> Iterator[None]:
    """Put back, at the end of the block, the weights that it began with."""
    kept = [(p, p.detach().clone()) for p in answerer.model.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for parameter, value in kept:
            parameter.detach().copy_(value)
            parameter.grad = None


class _RefuseDivergence(Hook):
    def end(self, status: str) -> None:
        if "non-finite" in status:
            raise InputError("a correction's loss became non-finite. Lower `fix.lr`, or set `fix.clip`.")


def _finished(head: Head, logits: torch.Tensor) -> torch.Tensor:
    """`Head.finish_`, but not in place, so that it has a gradient."""
    if head.cap:
        return head.cap * (logits * (head.scale / head.cap)).tanh()
    return logits * head.scale


class _CachedHead(nn.Module):
    """Stands in for the model where only the head trains, so that the body runs once for a whole correction."""

    def __init__(self, answerer: AnsweringModel, span: TokenSpan) -> None:
        super().__init__()
        self.weight = answerer.head.module.weight  # (vocabulary, width)
        self.used: list[tuple[torch.Tensor, torch.Tensor]] = []  # this step's states, and their logits
        self._answerer = answerer
        self._states = answerer.states([span])  # (answer tokens, width)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """The backward pass stops at these logits. `_HeadEngine` takes it from there to the weight."""
        logits = self._answerer.logits(states).requires_grad_()
        self.used.append((states, logits))
        return _finished(self._answerer.head, logits)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.logits(self._states)[None]


class _HeadEngine(TorchEngine):
    """Writes the head's gradient, Gᵀ H, into one buffer, clipped on the way. Autograd would allocate it each step."""

    def __init__(self, head: _CachedHead, settings: TrainConfig) -> None:
        super().__init__(head, settings)
        self._gradient = torch.empty_like(head.weight)

    def update(self) -> float:
        used = self.model.used
        states = torch.cat([states for states, _ in used])  # H, (tokens, width)
        slopes = torch.cat([logits.grad for _, logits in used])  # G, (tokens, vocabulary)
        used.clear()
        # The norm of Gᵀ H, from two (tokens, tokens) Gram matrices.
        norm = float(((slopes @ slopes.T) * (states @ states.T)).sum().clamp(min=0).sqrt())
        scale = 1.0
        if self.train.clip:
            scale = min(1.0, self.train.clip / (norm + 1e-6))
        self.model.weight.grad = torch.mm(slopes.T, states * scale, out=self._gradient)
        self.optimizer.step()
        return norm


@dataclass
class _Replaying(Regulariser):
    """Knowledge distillation: the KL divergence from the base model, on the examples picked for this step."""

    answerer: AnsweringModel
    engine: TorchEngine
    replay: Replay
    error_tokens: int

    def penalty(self, batch: Batch) -> torch.Tensor | float:
        answerer, replay, head = self.answerer, self.replay, self.answerer.head
        picks = replay.picks.get(self.engine.updates)
        if picks is None:
            return 0.0
        if replay.narrow:
            picks = replay.narrow(picks)
        base = torch.cat([replay.base_states[number] for number in picks])  # (answer tokens, width)
        teacher = _finished(head, answerer.base_logits(base)).log_softmax(1)
        if isinstance(self.engine, _HeadEngine):
            student = self.engine.model.logits(base)
        else:
            student = _finished(head, head.module(answerer.traced_states([replay.spans[n] for n in picks])))
        divergence = functional.kl_div(
            student.log_softmax(1), teacher, reduction="batchmean", log_target=True
        )
        # The engine divides by the error's tokens, so both terms end up as means over their own.
        return replay.weight * self.error_tokens * divergence
