"""One optimizer step with plain torch, in one process. Other engines replace its last stages."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from factcurve_core import collectives
from injection.config import TrainConfig
from injection.training.auxiliary import find_balancing, own_z_loss
from injection.training.batch import Batch
from injection.training.loss import language_model_loss
from probes.scoring.head import device_of, find_head, text_config
from probes.scoring.kernels import tf32

MOMENTS = ("exp_avg", "exp_avg_sq")
ParameterState = dict[str, torch.Tensor]  # "weight" and the MOMENTS, whole and in float32


@dataclass(frozen=True)
class OptimizerState:
    """AdamW's state in a form that suits every engine and any number of ranks."""

    updates: int  # the count behind Adam's bias correction
    read: Callable[[str], ParameterState]  # by parameter name; without "weight", the weights stay


@dataclass(frozen=True)
class StepResult:
    loss: float
    background_loss: float  # over the tokens that were not injected
    grad_norm: float  # before clipping

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def micro_batch_size(train: TrainConfig, rows: int) -> int:
    """The size asked for, or by default as many rows as make about 4,096 tokens."""
    return min(rows, train.micro_batch_size or max(1, 4096 // train.seq_len))


def decay_groups(
    model: nn.Module, weight_decay: float, no_decay: Collection[str] | None
) -> list[dict[str, Any]]:
    """By default matrices decay, and biases and norm gains do not."""
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    if no_decay is None:
        no_decay = {name for name, parameter in named if parameter.ndim < 2}
    decayed = [parameter for name, parameter in named if name not in no_decay]
    exempt = [parameter for name, parameter in named if name in no_decay]
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


class Regulariser:
    """What a study adds to plain AdamW. Override either method.

    Studies train in one process. Under DeepSpeed, `before_update` would not see whole gradients or weights.
    """

    def penalty(self, batch: Batch) -> torch.Tensor | float:
        """Return a term to add to a micro-batch's loss, summed over its targets as that loss is."""
        return 0.0

    def before_update(self, lr: float) -> None:
        """Change gradients or weights, once the whole batch's gradient is there and before it is clipped."""


class TorchEngine:
    """`step` is the whole update. A subclass may replace its stages: `loss`, `backward` and `update`."""

    def __init__(self, model: Any, train: TrainConfig, no_decay: Collection[str] | None = None) -> None:
        self.model, self.train = model, train
        self.regulariser = Regulariser()
        self.device = device_of(model)
        self.autocast = torch.bfloat16 if train.precision == "bf16" else None
        self.updates = 0
        self._head = find_head(model)
        self._micro = micro_batch_size(train, train.batch_size)
        self._balancing = None  # the load-balancing loss of a mixture of experts
        self._z_loss = train.z_loss
        if train.auxiliary_loss:
            self._balancing = find_balancing(model, self._head)
            self._z_loss = train.z_loss or own_z_loss(text_config(model))
        if train.activation_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable()
        groups = decay_groups(model, train.weight_decay, no_decay)
        self.optimizer = torch.optim.AdamW(groups, train.lr, train.betas, train.eps, fused=True)
        model.train()

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Make one update from this rank's rows."""
        self._set_lr(lr)
        batch = batch.map(lambda tensor: tensor.to(self.device, non_blocking=True))
        predicted = batch.predicted()  # (rows, length - 1): the tokens that count in the loss
        background = predicted  # those of them that are not injected
        if batch.injected is not None:
            places = torch.arange(1, batch.tokens.shape[1], device=self.device)
            background = predicted & (places >= batch.injected[:, None])
        # Counts of the global batch, so that neither micro-batches nor ranks change the loss.
        counts = collectives.summed(torch.stack([predicted.sum(), background.sum()]))
        divisor: torch.Tensor | int = counts[0]
        if self.train.loss_denominator == "tokens":  # as OLMo does
            divisor = batch.tokens.numel() * collectives.world_size()
        # Gradient accumulation: each micro-batch adds its share of the gradient of the global mean.
        parts = [batch.rows(start, start + self._micro) for start in range(0, len(batch), self._micro)]
        losses = []
        with tf32(self.train.tf32):
            if self._balancing:
                with self._autocast():
                    self._balancing.survey(parts, divisor)
            for part in parts:
                total, token_losses = self.loss(part)
                self.backward(total / divisor, last=part is parts[-1])
                losses.append(token_losses)
        loss = torch.cat(losses).double()  # (rows, length - 1), and 0 where a token does not count
        means = collectives.summed(torch.stack([loss.sum(), (loss * background).sum()])) / counts
        self.regulariser.before_update(lr)
        grad_norm = self.update()
        self.updates += 1
        mean_loss, background_loss = means.tolist()
        return StepResult(mean_loss, background_loss, grad_norm)

    @contextmanager
    def scoring(self, precision: str = "float32") -> Iterator[Callable[[], None] | None]:
        """Inside, `model` computes as probes are scored: on its float32 master weights, or else in "bf16".

        Every rank must enter. If it yields a function, call that before reading weights outside a forward pass.
        """
        rounded = precision == "bf16"  # autocast's cache would then hold a second copy of every weight
        with tf32(False), torch.autocast(self.device.type, torch.bfloat16, rounded, cache_enabled=False):
            yield None

    def states(self) -> Iterator[tuple[str, ParameterState]]:
        """Yield each parameter's whole state. Every rank must run through all of it."""
        for name, parameter in self.model.named_parameters():
            state = self.optimizer.state.get(parameter, {})
            yield name, {"weight": parameter.detach()} | {key: state[key] for key in MOMENTS if key in state}

    def restore(self, state: OptimizerState) -> None:
        self.updates = state.updates
        for name, parameter in self.model.named_parameters():
            tensors = state.read(name)
            if "weight" in tensors:
                parameter.detach().copy_(tensors["weight"])
            if MOMENTS[0] in tensors:
                moments = {key: torch.empty_like(parameter).copy_(tensors[key]) for key in MOMENTS}
                step = torch.tensor(float(state.updates), device=self.device)
                self.optimizer.state[parameter] = {"step": step, **moments}

    def _set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a micro-batch's summed loss, and its detached cross-entropies as (rows, length - 1)."""
        with self._autocast():
            return self._whole_loss(batch)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=bool(self.autocast))

    def _whole_loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        balancing: AbstractContextManager = nullcontext([])
        if self._balancing:
            balancing = self._balancing.terms(batch)
        with balancing as terms:
            total, losses = language_model_loss(self.model, self._head, batch, self._z_loss)
        return total + sum(terms) + self.regulariser.penalty(batch), losses

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        loss.backward()

    def update(self) -> float:
        """Clip, step and return the gradient's norm."""
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.train.clip or math.inf, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)
