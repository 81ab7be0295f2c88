"""One optimizer step under DeepSpeed, with ZeRO stage 1, 2 or 3."""

import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError, import_extra
from factcurve_core.settings import MAX_BYTES, check_size
from factcurve_core.text import read_text
from injection.config import RunConfig
from injection.model_folders import parse_json_object
from injection.training.batch import Batch
from injection.training.engine import (
    MOMENTS,
    OptimizerState,
    ParameterState,
    TorchEngine,
    micro_batch_size,
)
from injection.training.master_weights import MasterWeights

OLDEST = (0, 20, 3)  # the first that has been checked
# Sections of a DeepSpeed JSON that would make the run differ from what its config and log say.
_REFUSED = {
    "optimizer": "the optimizer is AdamW, set under `train`",
    "scheduler": "the schedule is `train.lr_schedule`",
    "fp16": "loss scaling skips updates, and with them injections; use train.precision: bf16",
    "amp": "use train.precision",
    "torch_autocast": "use train.precision",
}


def import_deepspeed(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds
        deepspeed = import_extra("deepspeed", "deepspeed")
    if (deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__) < OLDEST:
        raise InputError(
            f"DeepSpeed {deepspeed.__version__} is too old: some such versions add up ZeRO-2's gradients in bf16, "
            f'whatever they are told. Run: pip install "deepspeed>={".".join(map(str, OLDEST))}"'
        )
    # On a CPU it would compile a shared-memory all-reduce, which takes minutes and spins if a rank dies.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It calls collectives by names that torch has deprecated, which would print twice a step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


def deepspeed_settings(config: RunConfig, world: int) -> dict[str, Any]:
    """Return the user's DeepSpeed JSON, if any, completed from the run's settings. The two must agree."""
    train, path = config.train, config.engine.config
    settings = _without_auto(_read_json(path)) if path else {}
    for key in (*_REFUSED, "zero_optimization", "bf16", "bfloat16", "data_types"):
        if not isinstance(settings.get(key, {}), dict):
            raise InputError(f"{path}: '{key}' should be an object")
    for key, reason in _REFUSED.items():
        section = settings.pop(key, {})
        only_names_adamw = str(section.get("type")).lower() == "adamw" and not section.get("params")
        if section.get("enabled", "type" in section) and not only_names_adamw:
            raise InputError(f"{path}: remove '{key}': {reason}")
    zero = settings.setdefault("zero_optimization", {})
    rows = train.batch_size // world
    micro = micro_batch_size(train, rows)
    if train.micro_batch_size is None and isinstance(settings.get("train_micro_batch_size_per_gpu"), int):
        micro = min(rows, max(1, settings["train_micro_batch_size_per_gpu"]))
    passes = -(-rows // micro)
    bf16 = settings.pop("bfloat16", None) or settings.get("bf16", {})
    expected = [
        (settings, "train_batch_size", train.batch_size, "train.batch_size"),
        (settings, "train_micro_batch_size_per_gpu", micro, "train.micro_batch_size"),
        (settings, "gradient_accumulation_steps", passes, "train.micro_batch_size"),
        (settings, "gradient_clipping", train.clip or 0.0, "train.clip"),
        (bf16, "enabled", train.precision == "bf16", "train.precision"),
        (zero, "stage", config.engine.zero_stage or zero.get("stage", 2), "engine.zero_stage"),
    ]
    for section, key, value, setting in expected:
        if section.setdefault(key, value) != value:
            raise InputError(
                f"{path}: '{key}' is {json.dumps(section[key])}, but {setting} makes it {json.dumps(value)}. "
                "Remove it, or change one."
            )
    if zero["stage"] not in (1, 2, 3):
        raise InputError(f"{path}: the ZeRO stage is {zero['stage']}; use 1, 2 or 3")
    del settings[
        "train_batch_size"
    ]  # the last micro-batch may be short, which DeepSpeed's check would refuse
    defaults = {
        "steps_per_print": 10**9,
        "zero_force_ds_cpu_optimizer": False,
        "communication_data_type": "fp32",  # of the gradients' sum over ranks; else the model's dtype
    }
    settings.setdefault("data_types", {}).setdefault(
        "grad_accum_dtype", "fp32"
    )  # of their sum over micro-batches
    return defaults | settings | {"bf16": bf16, "train_micro_batch_size_per_gpu": micro}


def _read_json(path: Path) -> dict[str, Any]:
    values = parse_json_object(read_text(path, MAX_BYTES), path)
    check_size(json.dumps(values), str(path))
    return values


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers' Trainer say "auto" where the trainer is to fill a value in."""
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in values.items() if v != "auto"}


class _Loss(nn.Module):
    """DeepSpeed hooks the output of the module that it wraps, so that output must be the loss."""

    def __init__(self, model: nn.Module, loss: Callable[[Batch], tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return self._loss(batch)


class DeepSpeedEngine(TorchEngine):
    def __init__(
        self, model: Any, config: RunConfig, device: torch.device, no_decay: Collection[str] | None
    ) -> None:
        super().__init__(model, config.train, no_decay)
        self.device, self.autocast = device, None  # in bf16, DeepSpeed casts the weights instead
        self._deepspeed = import_deepspeed(device)
        settings = deepspeed_settings(config, collectives.world_size())
        self._micro, self._passes = (
            settings["train_micro_batch_size_per_gpu"],
            settings["gradient_accumulation_steps"],
        )
        rounded = config.train.precision == "bf16"
        weights = {}
        for name, parameter in model.named_parameters() if rounded else ():
            weights[name] = parameter.detach().cpu()
            # DeepSpeed would round the whole model on the host first, which takes 2 more bytes per parameter.
            parameter.data = parameter.data.to(device, torch.bfloat16)
        self._masters = MasterWeights(model, self._deepspeed.utils.safe_get_full_fp32_param)
        try:
            self._engine = self._deepspeed.initialize(
                model=_Loss(model, self._whole_loss), optimizer=self.optimizer, config=settings
            )[0]
        except (AssertionError, ValueError) as error:
            raise InputError(
                f"DeepSpeed refuses its settings ({config.engine.config or 'ours'}): {error}"
            ) from error
        if settings["zero_optimization"]["stage"] < 3:
            # These stages index the moments once the first group has stepped, and miss any that are not there yet.
            for shard in (shard for group in self.optimizer.param_groups for shard in group["params"]):
                moments = {key: torch.zeros_like(shard) for key in MOMENTS}
                self.optimizer.state[shard] = {"step": torch.zeros((), device=shard.device), **moments}
        if rounded:  # DeepSpeed has made its master weights from the rounded ones
            self.restore(OptimizerState(0, lambda name: {"weight": weights[name]}))

    @contextmanager
    def scoring(self, precision: str = "float32") -> Iterator[Callable[[], None] | None]:
        rounded = self.train.precision == "bf16"  # such weights compute in bf16 without autocast
        masters = self._masters.in_use() if rounded and precision == "float32" else nullcontext()
        with super().scoring("float32" if rounded else precision), masters as gather_all:
            yield gather_all

    def states(self) -> Iterator[tuple[str, ParameterState]]:
        utils = self._deepspeed.utils
        for name, parameter in self.model.named_parameters():
            moments = {key: utils.safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
            yield name, {"weight": utils.safe_get_full_fp32_param(parameter)} | moments

    def restore(self, state: OptimizerState) -> None:
        utils = self._deepspeed.utils
        for name, parameter in self.model.named_parameters():
            weight = state.read(name).get("weight")
            if weight is not None:
                utils.safe_set_full_fp32_param(parameter, weight.to(self.device))
        # A step at learning rate 0 copies the master weights into the model, and makes room for the moments.
        self._set_lr(0.0)
        tokens = torch.zeros((1, 2), dtype=torch.int64, device=self.device)
        for number in range(1, self._passes + 1):
            self.backward(self.loss(Batch(tokens))[0] * 0, last=number == self._passes)
        self.update()
        for name, parameter in self.model.named_parameters():
            tensors = state.read(name)
            for key in MOMENTS:
                if key in tensors:
                    utils.safe_set_full_optimizer_state(parameter, tensors[key].to(self.device), key)
        self.updates = state.updates
        for shard in self.optimizer.state.values():
            shard["step"].fill_(state.updates)

    def loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return self._engine(batch)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        # DeepSpeed averages over ranks and micro-batches, but `loss` is already a share of the global mean.
        self._engine.backward(loss * collectives.world_size() * self._passes)
        if not last:
            self._engine.step()  # only counts the micro-batch

    def update(self) -> float:
        self._engine.step()
        skipped = getattr(self._engine.optimizer, "overflow", False)
        norm = self._engine.get_global_grad_norm()
        return math.nan if skipped or norm is None or norm < 0 else float(norm)
