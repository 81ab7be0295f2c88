"""An OLMo checkpoint's weights and Adam moments, under the names of transformers' OLMo and OLMo 2."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from factcurve_core.errors import InputError
from injection.model_folders import read_json_object
from injection.olmo.saved_config import Model, config_path, read_saved_config
from injection.olmo.state_files import Access, find_state, read_state
from injection.training.engine import MOMENTS, OptimizerState

_EMBEDDING = "model.embed_tokens.weight"
_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.|^module\.|^model\.")
_GROUPED = re.compile(r"block_groups\.(\d+)\.(\d+)\.")
# These say how a model is initialised, stored or rounded, and not what function it computes.
_HARMLESS = re.compile(
    r"(emb_)?init_.*|scale_emb_init|precision|rope_full_precision|flash_attention|block_group_size"
    r"|alibi_bias_max|pad_token_id"
)
# What each family requires, first choice first. The three layer norms differ only in their rounding.
_BOTH: dict[str, tuple] = {
    "block_type": ("sequential",),
    "activation_type": ("swiglu",),
    "alibi": (False,),
    "rope": (True,),
    "include_bias": (False,),
    "scale_logits": (False,),
    "embedding_layer_norm": (False,),
}
_OLMO = _BOTH | {
    "layer_norm_type": ("default", "low_precision", "amd_compatible"),
    "layer_norm_with_affine": (False,),
    "layer_norm_eps": (1e-5,),
    "attention_layer_norm": (False,),
}
_OLMO_2 = _BOTH | {
    "layer_norm_type": ("rms",),
    "layer_norm_with_affine": (True,),
    "bias_for_layer_norm": (False, None),
    "attention_layer_norm": (True,),
    "attention_layer_norm_with_affine": (True,),
    "clip_qkv": (None,),
}

Layout = dict[str, dict[str, tuple[int, ...]]]  # OLMo's name -> its parts along dim 0, with their shapes


def load_architecture(folder: Path) -> Any:
    """Return the transformers config that computes the same function, or say why there is none."""
    model = read_saved_config(folder).model
    _check_architecture(model, config_path(folder))
    mistaken_end = (model.eos_token_id, model.vocab_size) == (0, 50280)  # see inherit.py
    shared: dict[str, Any] = {
        "vocab_size": model.embedding_size or model.vocab_size,
        "hidden_size": model.d_model,
        "intermediate_size": (model.mlp_hidden_size or model.mlp_ratio * model.d_model) // 2,
        "num_hidden_layers": model.n_layers,
        "num_attention_heads": model.n_heads,
        "num_key_value_heads": model.n_kv_heads or (1 if model.multi_query_attention else model.n_heads),
        "max_position_embeddings": model.max_sequence_length,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "attention_dropout": model.attention_dropout,
        "tie_word_embeddings": model.weight_tying,
        "eos_token_id": 50279 if mistaken_end else model.eos_token_id,
        "pad_token_id": None,  # transformers would freeze that row of the embedding, which OLMo trains
    }
    if model.norm_after:
        return transformers.Olmo2Config(rms_norm_eps=model.layer_norm_eps, **shared)
    return transformers.OlmoConfig(clip_qkv=model.clip_qkv, **shared)


def load_model(folder: Path) -> Any:
    """Return the model in float32. Its weights map the file until they are changed or moved."""
    config = load_architecture(folder)
    paths = weight_files(folder)
    state, path = {key: value for path in paths for key, value in read_state(path).items()}, paths[0]
    weights = _convert(dict(zip(_plain_names(state), state.values(), strict=True)), _layout(config), path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Through NumPy each part of a fused matrix gets a storage of its own, still without a copy.
    weights = {
        name: torch.from_numpy(tensor.float().contiguous().numpy()) for name, tensor in weights.items()
    }
    model.load_state_dict({"lm_head.weight": weights[_EMBEDDING]} | weights, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its buffers are computed, not loaded
    model.name_or_path = str(folder)
    return model.eval()


def weight_files(folder: Path) -> list[Path]:
    """Return OLMo's own file, or else those that `hf_olmo` saves."""
    path = find_state(folder, "model") or folder / "pytorch_model.bin"
    if path.is_file():
        return [path]
    for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        shards = read_json_object(folder / index).get("weight_map")
        if shards:
            return [folder / name for name in sorted(set(shards.values()))]
    raise InputError(
        f"{folder} has no model.pt or model.safetensors. If it is a sharded checkpoint, "
        "unshard it first with OLMo's scripts/unshard.py."
    )


def load_optimizer(folder: Path) -> tuple[OptimizerState | None, set[str] | None]:
    """Return Adam's state, if the checkpoint has one, and the parameters that have no weight decay."""
    layout = _layout(load_architecture(folder))
    path = find_state(folder, "optim")
    if path is None:
        return None, _exempt_by_config(folder, layout)
    groups, states = read_optimizer(path, "read-only")
    keys = [key for group in groups for key in group["params"]]
    saved_names = [
        key if isinstance(key, str) else name
        for group in groups
        for key, name in zip(group["params"], group.get("param_names") or group["params"], strict=False)
    ]
    if len(saved_names) != len(keys) or not all(isinstance(name, str) for name in saved_names):
        raise InputError(f"{path} numbers its parameters without naming them, so they cannot be matched")
    names = dict(zip(keys, _plain_names(saved_names), strict=True))
    if any(group["weight_decay"] for group in groups):
        undecayed = [names[key] for group in groups if not group["weight_decay"] for key in group["params"]]
        exempt = {part for name in undecayed for part in layout.get(name, ())}
    else:
        exempt = _exempt_by_config(folder, layout)
    if not states:  # saved before the first update
        return None, exempt
    by_name = {names.get(key) or _plain_names([key])[0]: state for key, state in states.items()}
    if not all(isinstance(state, dict) and {"step", *MOMENTS} <= set(state) for state in by_name.values()):
        raise InputError(f"{path} does not hold AdamW's state. Move it away to warm fresh moments instead.")
    moments = {key: _convert({n: s[key] for n, s in by_name.items()}, layout, path) for key in MOMENTS}
    updates = {int(state["step"]) for state in by_name.values()}
    if len(updates) > 1:
        raise InputError(f"{path}: its parameters have had from {min(updates)} to {max(updates)} updates")
    return OptimizerState(updates.pop(), lambda name: {k: moments[k][name].float() for k in MOMENTS}), exempt


def read_optimizer(path: Path, tensors: Access) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """Return the parameter groups, and the state of each parameter."""
    saved = read_state(path, tensors)
    groups, states = saved.get("param_groups"), saved.get("state", {})
    whole = isinstance(groups, list) and isinstance(states, dict)
    if not (whole and groups and all(_is_group(group) for group in groups)):
        raise InputError(f"{path} does not hold an optimizer's `state` and `param_groups`")
    return groups, states


def _is_group(group: Any) -> bool:
    kinds: dict[str, Any] = {"params": list, "lr": int | float, "weight_decay": int | float}
    return isinstance(group, dict) and all(isinstance(group.get(key), kind) for key, kind in kinds.items())


def _exempt_by_config(folder: Path, layout: Layout) -> set[str]:
    optimizer = read_saved_config(folder).optimizer
    norms, embedding = optimizer.decay_norm_and_bias, optimizer.decay_embeddings
    if optimizer.no_decay_norm_and_bias is not None:
        norms = embedding = not optimizer.no_decay_norm_and_bias
    gains = {name for parts in layout.values() for name, shape in parts.items() if len(shape) == 1}
    return (set() if norms else gains) | (set() if embedding else {_EMBEDDING})


def _check_architecture(model: Model, path: Path) -> None:
    family, required = ("OLMo 2", _OLMO_2) if model.norm_after else ("OLMo", _OLMO)
    problems = [
        f"model.{key} is {getattr(model, key)}, not {allowed[0]}"
        for key, allowed in required.items()
        if getattr(model, key) not in allowed
    ]
    extra = model.model_extra or {}
    problems += [f"model.{key} is unknown" for key in extra if extra[key] and not _HARMLESS.fullmatch(key)]
    if model.d_model % (2 * model.n_heads) or model.n_heads % (model.n_kv_heads or 1):
        problems.append("the heads do not divide the width evenly")
    if problems:
        raise InputError(
            f"{path}: transformers' {family} would compute another function: {'; '.join(problems)}. "
            "Use Splicer and ProbeLogger in the model's own trainer instead; see docs/guides/trainers.md."
        )


def _layout(config: Any) -> Layout:
    width, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
    keys = width // config.num_attention_heads * config.num_key_value_heads
    outer: Layout = {"wte": {"model.embed_tokens": (vocabulary, width)}}
    block: Layout = {
        "att_proj": {
            f"self_attn.{n}_proj": (rows, width) for n, rows in (("q", width), ("k", keys), ("v", keys))
        },
        "attn_out": {"self_attn.o_proj": (width, width)},
        "ff_proj": {"mlp.up_proj": (inner, width), "mlp.gate_proj": (inner, width)},
        "ff_out": {"mlp.down_proj": (width, inner)},
    }
    if not config.tie_word_embeddings:
        outer["ff_out"] = {"lm_head": (vocabulary, width)}
    if config.model_type == "olmo2":
        outer["ln_f"] = {"model.norm": (width,)}
        block["q_norm"] = {"self_attn.q_norm": (width,)}
        block["k_norm"] = {"self_attn.k_norm": (keys,)}
        block["attn_norm"] = {"post_attention_layernorm": (width,)}
        block["ff_norm"] = {"post_feedforward_layernorm": (width,)}
    places = [("", "", outer)]
    places += [(f"blocks.{n}.", f"model.layers.{n}.", block) for n in range(config.num_hidden_layers)]
    return {
        f"transformer.{theirs}{name}.weight": {f"{ours}{part}.weight": shape for part, shape in parts.items()}
        for theirs, ours, modules in places
        for name, parts in modules.items()
    }


def _plain_names(names: Iterable[Any]) -> list[str]:
    """Take off what FSDP, DDP and torch.compile add, and number grouped blocks straight through."""
    plain = [_WRAPPERS.sub("", str(name)) for name in names]
    size = 1 + max((int(match[2]) for match in map(_GROUPED.search, plain) if match), default=0)
    return [_GROUPED.sub(lambda m: f"blocks.{int(m[1]) * size + int(m[2])}.", name) for name in plain]


def _convert(tensors: dict[str, Any], layout: Layout, path: Path) -> dict[str, torch.Tensor]:
    """Split and rename one tensor for each of OLMo's parameters. None may be missing or left over."""
    mismatch = f"{path} does not fit the {config_path(path.parent).name} beside it"
    for word, names in (
        ("lacks", layout.keys() - tensors.keys()),
        ("also has", tensors.keys() - layout.keys()),
    ):
        if names:
            raise InputError(f"{mismatch}: it {word} {min(names)}, among {len(names)} such")
    converted: dict[str, torch.Tensor] = {}
    for name, parts in layout.items():
        tensor, rows = tensors[name], [shape[0] for shape in parts.values()]
        shape = (sum(rows), *next(iter(parts.values()))[1:])
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise InputError(f"{path}: {name} is not a whole tensor of floats. Is the checkpoint unsharded?")
        if tensor.shape != shape:
            raise InputError(f"{mismatch}: {name} has shape {tuple(tensor.shape)}, not {shape}")
        converted.update(zip(parts, tensor.split(rows), strict=True))
    return converted
