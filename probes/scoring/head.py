"""Taking over a model's output head, so that logits are computed only where and when they are needed.

The head's `forward` is swapped and the whole model is called as usual. That needs no knowledge of the
architecture, and hooks that gather sharded weights (ZeRO-3, FSDP) still run.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from factcurve_core.errors import InputError


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = vars(module).get("forward")  # accelerate, for one, sets its own on the instance
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if previous is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = previous


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout, gradients and the compiler off, then put each module's mode and the random state back."""
    modes = [(module, module.training) for module in model.modules()]
    device = device_of(model)
    try:
        with ExitStack() as stack:
            for module, _ in modes:
                # Not by `eval()`, at which transformers swaps in kernels that may have no backward pass.
                module.training = False
                attributes = vars(module)
                if "layers_are_rescaled" in attributes:  # RWKV rescales its weights when this mode changes
                    module.training = not attributes["layers_are_rescaled"]
                if attributes.get("attn_logit_softcapping") and attention_of(module.config) == "sdpa":
                    stack.enter_context(using_attention(module.config, "eager"))  # sdpa has no soft cap
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            # Swapped layers and new shapes would be compiled anew, using up training's allowance of recompilations.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield
    finally:
        for module, training in modes:
            module.training = training


def attention_of(config: Any) -> str:
    """Return the name of transformers' attention kernel, or "" for any other model."""
    return getattr(config, "_attn_implementation", None) or ""


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    before = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


def device_of(model: nn.Module) -> torch.device:
    """Return the device for the model's inputs."""
    for parameter in model.parameters():
        if not parameter.is_meta:
            return parameter.device
    if not any("_hf_hook" in vars(module) for module in model.modules()):
        raise InputError(
            "the model's weights are on the meta device, so they have no values. Load them first."
        )
    return torch.device("cpu")  # accelerate has offloaded every weight, and moves the inputs itself


def _is_spread(model: nn.Module) -> bool:
    """Whether the weights lie on several devices or are offloaded, as with transformers' `device_map`."""
    return {parameter.device for parameter in model.parameters()} != {device_of(model)}


def text_config(model: nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def call_model(model: nn.Module, input_ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Return (rows, length, vocabulary): the logits of a transformers model, or of any module that maps ids to them."""
    if hasattr(text_config(model), "use_cache"):
        inputs["use_cache"] = False
    output = model(input_ids, **inputs)
    if isinstance(output, torch.Tensor):
        logits = output
    elif hasattr(output, "logits"):
        logits = output.logits
    else:
        logits = output[0]
    length = input_ids.shape[1]
    if logits.ndim == 3 and logits.shape[1] > length:  # prompt tuning puts virtual tokens in front
        logits = logits[:, -length:]
    return logits.to(input_ids.device)


@dataclass(frozen=True)
class Head:
    """A linear output layer, and what the model does to its result: cap · tanh(scale · z / cap)."""

    module: nn.Linear
    scale: float = 1.0
    cap: float | None = None

    def finish_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits


def find_head(model: nn.Module) -> Head | None:
    """Return the head if the model's logits provably are what `Head` computes, else None.

    The proof sends a known ramp out of the head and reads what comes out of the model. Comparing real
    logits would miss a cap that only starts to matter later in training.
    """
    module = _last_linear(model)
    if module is None or _is_spread(model):  # only its own forward pass knows where each tensor must go
        return None
    config = text_config(model)
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    input_ids = torch.ones((2, 3), dtype=torch.int64, device=device_of(model))
    ramp = torch.linspace(-100, 100, 6 * module.out_features, device=input_ids.device).view(2, 3, -1)
    shapes = []

    def send_ramp(hidden: torch.Tensor) -> torch.Tensor:
        shapes.append(hidden.shape[:-1])
        return ramp.clone()

    with evaluating(model), replaced_forward(module, send_ramp):
        logits = call_model(model, input_ids).float()
    if shapes != [input_ids.shape] or logits.shape != ramp.shape:
        return None
    for head in (Head(module), Head(module, scale, cap)):
        if torch.allclose(head.finish_(ramp.clone()), logits, rtol=1e-5, atol=1e-5):
            return head
    return None


def _last_linear(model: Any) -> nn.Linear | None:
    if hasattr(model, "get_output_embeddings"):
        module = model.get_output_embeddings()
    else:
        module = next((m for m in reversed(list(model.modules())) if isinstance(m, nn.Linear)), None)
    # A subclass with its own forward, such as a quantised or LoRA layer, is not weight @ hidden + bias.
    plain = (
        isinstance(module, nn.Linear) and inspect.getattr_static(type(module), "forward") is nn.Linear.forward
    )
    return module if plain and type(module.weight) is nn.Parameter else None
