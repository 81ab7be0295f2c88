"""Scoring in float32 on a model that somebody else's loop trains in a lower precision."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError
from injection.training.master_weights import MasterWeights
from probes.log.notices import Notice
from probes.scoring.head import attention_of, device_of, replaced_forward, text_config, using_attention
from probes.scoring.heldout import SpanScorer
from probes.scoring.kernels import tf32
from probes.scoring.spans import TokenSpan

FLOAT32, AS_TRAINED = "float32", "as trained"
NEGLIGIBLE = 1e-3  # nats


class Precision(NamedTuple):
    name: str
    context: Callable[[], AbstractContextManager]
    warning: Notice | None = None


def choose_precision(
    model: nn.Module, sample: list[TokenSpan], begun: str | None, autocast: torch.dtype | None
) -> Precision:
    """Return float32 if it can be had, unless the log has `begun` otherwise. `autocast` is the trainer's own."""
    exact = Precision(FLOAT32, partial(in_float32, model), _rounded_weights_warning(model))
    if begun == FLOAT32:
        return exact
    reference, cause = None, "The log was begun without float32 scoring"
    try:
        reference = _float32_sums(model, sample)
    except InputError:
        raise
    except (RuntimeError, AssertionError, TypeError, ValueError) as failure:  # such as a kernel for bf16 only
        cause = f"This model does not run in float32 ({failure!s:.200})"
    failed = collectives.any_rank(reference is None, device_of(model))
    if not (begun or failed):
        return exact
    if failed and reference is not None:
        cause = "This model does not run in float32 on every rank"
    context = partial(torch.autocast, device_of(model).type, autocast) if autocast else nullcontext
    text = f"{cause}, so the probes are scored in the precision of training."
    if not failed and reference is not None:
        error = float(np.abs(_sums(model, sample, context) - reference).mean())
        if error < NEGLIGIBLE:
            return Precision(AS_TRAINED, context)
        text += f" That moves a probe's summed log probability by {error:.2g} nats on average."
    warning = Notice("scoring-precision", f"{text} Small gains can be lost in the rounding.")
    return Precision(AS_TRAINED, context, warning)


def _rounded_weights_warning(model: nn.Module) -> Notice | None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if all(not _is_rounded(parameter) or _in_deepspeed(parameter) for parameter in trained):
        return None
    return Notice(
        "scoring-precision",
        "This model has no float32 weights, so training rounds small updates away, and scoring in float32 cannot "
        "bring them back. Load it in float32, and train under autocast.",
    )


def _sums(
    model: nn.Module, spans: list[TokenSpan], context: Callable[[], AbstractContextManager]
) -> np.ndarray:
    with context():
        scorer = SpanScorer(model, spans, distributed=True)
        return -scorer.losses() * np.diff(scorer.offsets)


def _float32_sums(model: nn.Module, spans: list[TokenSpan]) -> np.ndarray:
    """Check too that nothing that we do not know of, in the model or around it, lowers the precision."""
    outputs: set[torch.dtype] = set()
    with ExitStack() as stack:
        for layer in (module for module in model.modules() if type(module) is nn.Linear):
            stack.enter_context(layer.register_forward_hook(lambda _m, _i, out: outputs.add(out.dtype)))
        sums = _sums(model, spans, partial(in_float32, model))
    lower = [dtype for dtype in outputs if dtype.itemsize < 4]
    if lower:
        raise TypeError(f"some layers still compute in {lower[0]}")
    return sums


@contextmanager
def in_float32(model: nn.Module) -> Iterator[Callable[[], None] | None]:
    """Inside, `model` computes in float32, on its master weights if it has any. Every rank must enter.

    If it yields a function, call that before reading weights outside a forward pass.
    """
    device, config = device_of(model), text_config(model)
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(tf32(False))
        for module in model.modules():
            if "_original_forward" in vars(module):  # accelerate has wrapped it in an autocast of its own
                stack.enter_context(replaced_forward(module, vars(module)["_original_forward"]))
            reshard = getattr(module, "reshard", None)
            if callable(reshard):  # FSDP's copy may be a rounded one
                reshard()
        if "flash" in attention_of(config):  # it has no float32
            fallback = "sdpa" if getattr(model, "_supports_sdpa", False) else "eager"
            stack.enter_context(using_attention(config, fallback))
        gather_all = None
        if any(_is_rounded(p) or hasattr(p, "full_tensor") for p in model.parameters()):
            gather_all = stack.enter_context(MasterWeights(model, _whole_float32).in_use())
        yield gather_all if any(map(_in_deepspeed, model.parameters())) else None


def _whole_float32(parameter: Any) -> torch.Tensor:
    if _in_deepspeed(parameter):
        return sys.modules["deepspeed"].utils.safe_get_full_fp32_param(parameter)
    if hasattr(parameter, "ds_id"):  # frozen under ZeRO-3
        with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
            return parameter.detach().to(torch.float32, copy=True)
    if not parameter.is_floating_point():
        raise TypeError("its weights are quantised")
    whole = parameter.detach()
    return (whole.full_tensor() if hasattr(whole, "full_tensor") else whole).float()


def _is_rounded(parameter: nn.Parameter) -> bool:
    return parameter.dtype.itemsize < 4


def _in_deepspeed(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and (
        hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")
    )
