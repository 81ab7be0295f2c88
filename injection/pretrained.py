"""Loading tokenizers, choosing a device, and fingerprinting what was loaded."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from factcurve_core.text import refuse_lfs_pointer
from injection.config import ModelConfig
from injection.model_folders import read_json_object

_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@contextmanager
def hub_loading(what: str, name: str, revision: str | None) -> Iterator[dict[str, Any]]:
    """Yield the arguments for `from_pretrained`, and turn its failure into a message."""
    if Path(name).is_absolute() and not Path(name).exists():
        raise InputError(f"cannot load the {what}: {name} does not exist")
    if revision and Path(name).exists():
        raise InputError(f"model.revision is '{revision}', but {name} is a folder, which has no revisions")
    try:
        yield {"revision": revision, "trust_remote_code": False}
    except InputError:
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own types
        label = f"{name} at revision {revision}" if revision else name
        raise InputError(f"cannot load the {what} {label}: {_cause(error, what, Path(name)):.600}") from error


def _cause(error: Exception, what: str, folder: Path) -> str:
    """Return the library's words, unless their advice would not help here."""
    said = str(error).strip()
    for path in sorted(filter(Path.is_file, folder.glob("*"))):
        with open(path, "rb") as file:
            refuse_lfs_pointer(file.read(64), path)
    if "hf_olmo" in said:
        return "it is in OLMo's own format. Download it and give the folder, or use its twin whose name ends in -hf."
    if "trust_remote_code" in said:
        return (
            "it needs Python code of its own, which factcurve never runs. Use a release in transformers' own "
            "format, or load it yourself and give it to ProbeLogger; see docs/guides/trainers.md."
        )
    if what == "tokenizer" and folder.is_dir() and not has_tokenizer(folder):
        return "the folder holds no tokenizer. Name one with `model.tokenizer`."
    if what == "tokenizer" and _lacks_sentencepiece(said, folder):
        return "it is a SentencePiece model, which needs two more packages. Run: pip install sentencepiece protobuf"
    if what == "model" and read_json_object(folder / "config.json").get("quantization_config"):
        return "its weights are quantized, and cannot be trained. Use the model that it was made from."
    if "model_type" in said and not folder.exists():
        return "it has no transformers config. If it is a peft adapter, download it and give the folder."
    return said


def _lacks_sentencepiece(said: str, folder: Path) -> bool:
    """Without those packages, transformers tries the file as tiktoken's, and blames that."""
    if find_spec("sentencepiece") and transformers.utils.is_protobuf_available():
        return False
    if folder.is_dir():
        return any(folder.glob("*.model")) and not (folder / "tokenizer.json").exists()
    return any(word in said.lower() for word in ("sentencepiece", "tiktoken", "protobuf"))


def keep_soft_cap(model: Any) -> Any:
    """Gemma 2 caps its attention logits. SDPA, which transformers up to 5.16 picks for it, ignores the cap."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    return model


def has_tokenizer(folder: Path) -> bool:
    return any(
        any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab*", "*.tiktoken", "tekken*")
    )


def read_tokenizer(config: ModelConfig) -> Any:
    """Load the tokenizer from a hub id, a folder or a tokenizer.json, and make sure that it can end a text."""
    name = config.tokenizer or config.name
    with hub_loading("tokenizer", name, None if config.tokenizer else config.revision) as options:
        if Path(name).is_file():
            tokenizer: Any = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    vocabulary = tokenizer.get_vocab()
    if not set(vocabulary) - set(tokenizer.all_special_tokens):  # what transformers makes of no files
        raise InputError(f"{name} holds no tokenizer. Name one with `model.tokenizer`.")
    eos = config.eos_token or tokenizer.eos_token or next((t for t in _EOS_TOKENS if t in vocabulary), None)
    if eos not in vocabulary:
        raise InputError(f"the tokenizer {name} has no end-of-text token {eos or ''}. Set `model.eos_token`.")
    tokenizer.eos_token = eos
    return tokenizer


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"unknown device '{name}'; choose from: auto, cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("the device is 'cuda', but torch finds no GPU here. Use 'cpu' or 'auto'.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def weights_hash(model: nn.Module) -> str:
    """Hash the values alone: two revisions with the same weights get the same hash."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tokenizer_hash(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {}
    parts = [rules.get(key) for key in ("model", "normalizer", "pre_tokenizer")]
    return json_hash([parts, tokenizer.get_vocab(), tokenizer.eos_token_id])
