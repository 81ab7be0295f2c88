"""Training a LoRA adapter in place of a model's own weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from factcurve.studies.settings import LoraSettings
from factcurve_core.errors import InputError, import_extra


def require_peft() -> Any:
    """Call it before the long work, so that a missing package is named at once."""
    return import_extra("peft", "lora")


@contextmanager
def lora_adapter(model: Any, settings: LoraSettings, seed: int, *, merge: bool) -> Iterator[None]:
    """Inside the block, only a new adapter in `model` trains. Make the engine there.

    At the end the adapter is added into the weights (`merge`) or dropped, and `model` has its own layers back.
    """
    peft = require_peft()
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.modules or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),  # GPT-2
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        try:
            tuner = peft.LoraModel(model, config, "default")
        except ValueError as error:
            raise InputError(f"cannot add a LoRA adapter to these `modules`: {error}") from error
    try:
        yield
    finally:
        if merge:
            tuner.merge_and_unload()
        else:
            tuner.unload()
        vars(model).pop("peft_config", None)
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)
