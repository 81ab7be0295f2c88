"""The memory that training takes on one device, worked out from the architecture alone."""

from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import nn

from injection.config import RunConfig
from injection.pretrained import keep_soft_cap
from injection.training.deepspeed import deepspeed_settings
from injection.training.engine import micro_batch_size
from injection.training.loss import CPU_TILE, GPU_TILE

# DeepSpeed's defaults, in elements.
_REDUCE_BUCKET, _LIVE_PARAMETERS = 5 * 10**8, 10**9


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one device. CUDA's own context and the allocator's slack come on top."""

    weights: int
    gradients: int
    optimizer: int  # Adam's moments, and under DeepSpeed the float32 master weights
    activations: int  # what one micro-batch keeps for its backward pass
    buffers: int  # the loss's logits, bf16 casts, and DeepSpeed's buckets and gathered layers

    @property
    def peak(self) -> int:
        """The sum, which errs on the high side, as the parts are not all at their largest at once."""
        return sum(astuple(self))


def empty_model(architecture: Any) -> nn.Module:
    """Build the model with shapes but no values."""
    with torch.device("meta"):
        return keep_soft_cap(transformers.AutoModelForCausalLM.from_config(architecture))


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def device_memory(config: RunConfig, model: nn.Module, ranks: int = 1, gpu: bool = True) -> Memory:
    """Estimate what each of `ranks` devices holds. `model` may be an `empty_model`."""
    train, count = config.train, count_parameters(model)
    size = 2 if train.precision == "bf16" else 4  # of a number that is computed with
    if config.engine.name == "torch":
        rows, autocast = micro_batch_size(train, train.batch_size), size == 2
        weights, gradients, optimizer = 4 * count, 4 * count, 8 * count
        buffers = 2 * count if autocast else 0  # a bf16 cast of each weight
    else:
        settings = deepspeed_settings(config, ranks)
        rows, autocast = settings["train_micro_batch_size_per_gpu"], False
        weights, gradients, optimizer, buffers = _zero_states(
            settings["zero_optimization"], count, size, ranks
        )
    shape: Any = model.config
    tokens = rows * (train.seq_len - 1)
    stream = 4 if autocast else size  # autocast leaves the residual stream in float32
    # Gemma 4's layers differ in size, and its config answers only for a given one.
    layer_shapes = shape.per_layer_config if getattr(shape, "is_heterogeneous", False) else [shape]
    layer = fmean(_layer_bytes(model, each, size, stream, train.seq_len - 1) for each in layer_shapes)
    layers, between = shape.num_hidden_layers, stream * shape.hidden_size
    kept = layers * between + layer if train.activation_checkpointing else layers * layer
    # The loss holds one chunk of float32 logits, and the head's float32 gradient.
    chunk = min(tokens, (GPU_TILE if gpu else CPU_TILE)[0])
    buffers += 4 * shape.vocab_size * (chunk + shape.hidden_size)
    return Memory(weights, gradients, optimizer, round(tokens * (kept + 2 * between)), buffers)


def _zero_states(zero: dict[str, Any], count: int, size: int, ranks: int) -> tuple[int, int, int, int]:
    """Return the bytes of weights, gradients, optimizer and buffers. Gradients accumulate in float32."""

    def offloaded(section: str) -> bool:
        return (zero.get(section) or {}).get("device", "none") != "none"

    stage, share = zero["stage"], -(-count // ranks)
    on_device = 0 if offloaded("offload_optimizer") else share
    buffers = 4 * on_device  # the update works on a flat copy of the rank's gradients
    buffers += 4 * min(count, int(zero.get("reduce_bucket_size", _REDUCE_BUCKET)))
    if stage < 3:
        return size * count, 4 * (count if stage == 1 else on_device), 12 * on_device, buffers
    buffers += size * min(count, int(zero.get("stage3_max_live_parameters", _LIVE_PARAMETERS)))
    return 0 if offloaded("offload_param") else size * share, 4 * on_device, 12 * on_device, buffers


def _layer_bytes(model: nn.Module, shape: Any, size: int, stream: int, length: int) -> float:
    """Return what autograd keeps of one token in one layer of a transformer. `shape` is the layer's config."""

    def setting(*names: str, default: int) -> int:
        for name in names:
            value = getattr(shape, name, None)
            if isinstance(value, int):
                return value
        return default

    hidden, heads = shape.hidden_size, setting("num_attention_heads", default=1)
    head = setting("head_dim", default=hidden // heads)
    inner = setting("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    gated = any("gate" in name for name, _ in model.named_parameters())
    # The inputs of attention and of the MLP; under autocast each projection keeps a cast of its own.
    numbers = hidden * (5 if gated and stream != size else 2)
    # Queries and attention's output, then keys and values.
    numbers += 2 * head * (heads + setting("num_key_value_heads", default=heads))
    kinds = [type(module).__name__ for module in model.modules()]
    wide = 4 if gated else 2  # the tensors of the MLP's inner size
    if "NewGELUActivation" in kinds:  # GPT-2's is several operations
        wide += 3
    numbers += wide * inner * setting("num_experts_per_tok", default=1)
    if shape._attn_implementation == "eager":  # fused attention keeps no matrix of scores
        numbers += 2 * heads * length
    # torch's norm keeps its input. One written in Python keeps that in float32, and what its gain multiplies.
    norms = sum(
        stream if isinstance(module, nn.LayerNorm) else 4 + stream * hasattr(module, "weight")
        for module, kind in zip(model.modules(), kinds, strict=True)
        if kind.endswith("Norm")
    )
    return size * numbers + hidden * norms / shape.num_hidden_layers
