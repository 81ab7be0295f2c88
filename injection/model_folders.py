"""Telling by its files what a model's folder is, and saying what to do with one that cannot be read. No torch."""

import json
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.text import read_text

ADAPTER = "adapter_config.json"
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_CONVERT = "Convert it to transformers' format"
_OLMO_CORE = (
    f"a checkpoint of OLMo-core. {_CONVERT} with OLMo-core's src/examples/huggingface/convert_checkpoint_to_hf.py "
    "and `--dtype float32`, or inject facts in its own trainer; see docs/guides/olmo.md"
)
_DEEPSPEED = f"a checkpoint of DeepSpeed or GPT-NeoX. {_CONVERT} with its trainer's own script"
# What a file shows a folder to be, where that has no transformers config. The first match counts.
_SIGNS = {
    "model_and_optim": _OLMO_CORE,
    "*.distcp": f"a sharded checkpoint of torch.distributed. {_CONVERT} with its trainer's own script",
    "*_model_states.pt": _DEEPSPEED,
    "*/*_model_states.pt": _DEEPSPEED,
    "latest_checkpointed_iteration.txt": f"a checkpoint of Megatron. {_CONVERT} with its trainer's own script",
    "consolidated*": "in Meta's or Mistral's own format. Use the same model's transformers release",
    "lit_model.pth": f"a checkpoint of LitGPT. {_CONVERT} with its own converter",
    "*.gguf": "a GGUF model, whose weights are usually rounded. Use the model that it was made from",
    "checkpoint.json": "a checkpoint without its run, whose config it needs. Leave it in the run's `checkpoints`",
    "study.json": "a study's folder, not a model",
}


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the settings in a model's JSON file; none if it is not there."""
    return parse_json_object(read_text(path, 2**26), path) if path.is_file() else {}


def parse_json_object(text: str, path: Path) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold one JSON object")
    return values


def is_hf_olmo(folder: Path) -> bool:
    """Whether `hf_olmo` converted it: OLMo's own settings and weights, under transformers' file names."""
    config = read_json_object(folder / "config.json")
    return config.get("model_type") in ("hf_olmo", "olmo") and "d_model" in config


def is_olmo_checkpoint(folder: Path) -> bool:
    """Whether OLMo's own trainer wrote it. Its converter may have added files since."""
    return (folder / "config.yaml").is_file() and (
        not (folder / "config.json").exists() or is_hf_olmo(folder)
    )


def check_transformers_folder(path: Path) -> None:
    """Refuse what is plainly another tool's output. transformers would advise installing or trusting something."""
    if path.is_file():
        if path.suffix == ".gguf":
            raise InputError(f"{path} is {_SIGNS['*.gguf']}.")
        raise InputError(f"{path} is a file. Give the folder with the model's config.json.")
    config = read_json_object(path / "config.json")
    if "model_type" in config or not path.exists():
        return
    if "_CLASS_" in config:
        raise InputError(f"{path} is {_OLMO_CORE}.")
    for sign, what in _SIGNS.items():
        if any(path.glob(sign)):
            raise InputError(f"{path} is {what}.")
    for pattern in ("*/config.json", "*/config.yaml", f"*/{ADAPTER}", "snapshots/*/config.json"):
        inside = sorted(path.glob(pattern))
        if inside:
            raise InputError(
                f"{path} holds models, but is none itself. Name one, such as {inside[-1].parent}."
            )
    lacking = "its config.json names no model_type" if config else "it has no config.json"
    raise InputError(
        f"{path} is not a model that can be read: {lacking}. Give a folder that transformers' save_pretrained "
        "wrote, a peft adapter, an unsharded OLMo checkpoint or a run."
    )
