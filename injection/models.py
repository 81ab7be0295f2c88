"""What "a model" is, for every command and study: a hub id, a folder of a known kind, or a run's checkpoint."""

import math
import re
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from factcurve_core.errors import InputError, import_extra
from injection import olmo
from injection.config import ModelConfig, RunConfig, named_model
from injection.folder import CONFIG
from injection.model_folders import (
    ADAPTER,
    WEIGHTS,
    check_transformers_folder,
    is_hf_olmo,
    is_olmo_checkpoint,
    read_json_object,
)
from injection.pretrained import has_tokenizer, hub_loading, keep_soft_cap, read_tokenizer
from injection.run_checkpoints import RunCheckpoint, find_checkpoint, starting_model
from injection.training.checkpoints import CHECKPOINTS, read_checkpoint
from injection.training.engine import OptimizerState
from probes.log.notices import Notice

# The matrices with a row for each token, as an adapter stores them when it holds them whole.
_TOKEN_MATRIX = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|lm_head)(\.base_layer)?\.weight$"
)


class ModelSource:
    """A model that transformers loads. Nothing is read until it is asked for."""

    run: RunCheckpoint | None = None  # the run's folder and the step, if the model is a run's checkpoint

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def tokenizer(self) -> Any:
        return read_tokenizer(self.config)

    def architecture(self) -> Any:
        """Return the transformers config of a causal LM, without loading any weights."""
        architecture = self._stored_config()
        masked = any(name.endswith("ForMaskedLM") for name in architecture.architectures or ())
        if masked or getattr(architecture, "is_encoder_decoder", False):
            raise InputError(f"{self.config.name} is not a causal language model")
        return architecture.get_text_config()

    def load(self, encoder_decoder: bool = False) -> Any:
        """Load a causal LM, or if allowed an encoder-decoder: on the CPU, in float32 whatever its files hold."""
        name, kind = self.config.name, transformers.AutoModelForCausalLM
        if encoder_decoder and self._stored_config().is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM  # type: ignore[assignment]
        elif Path(name).is_dir():
            self.architecture()
        with hub_loading("model", name, self.config.revision) as options:
            # On a GPU, transformers would fetch kernels from the hub, and swap them at each train() and eval().
            options |= {"use_kernels": False, "dtype": torch.float32, "output_loading_info": True}
            loaded: Any = kind.from_pretrained(name, **options)
        model, report = loaded
        missing = sorted(report["missing_keys"])
        if missing:
            raise InputError(
                f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random"
            )
        return keep_soft_cap(model)

    def pretraining_state(self) -> tuple[OptimizerState | None, set[str] | None]:
        """Return Adam's state and the parameters without weight decay, where the checkpoint has them."""
        return None, None

    def pretraining_notices(self, run: RunConfig) -> list[Notice]:
        """Say where `run` departs from the pretraining that the checkpoint describes, if it describes one."""
        return []

    def _stored_config(self) -> Any:
        with hub_loading("model", self.config.name, self.config.revision) as options:
            architecture = transformers.AutoConfig.from_pretrained(self.config.name, **options)
            if architecture.model_type == "olmo" and hasattr(architecture, "d_model"):
                raise ValueError("hf_olmo's first releases took the name of transformers' OLMo")
        return architecture


class _OlmoSource(ModelSource):
    def tokenizer(self) -> Any:
        return read_tokenizer(olmo.inherit_tokenizer(self.config))

    def architecture(self) -> Any:
        return olmo.load_architecture(Path(self.config.name))

    def load(self, encoder_decoder: bool = False) -> Any:
        return olmo.load_model(Path(self.config.name))

    def pretraining_state(self) -> tuple[OptimizerState | None, set[str] | None]:
        return olmo.load_optimizer(Path(self.config.name))

    def pretraining_notices(self, run: RunConfig) -> list[Notice]:
        return olmo.pretraining_notices(run) if self.config.is_olmo_checkpoint else []


class _AdapterSource(ModelSource):
    """A peft adapter, added into the weights of its base model. All of them then train."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._folder = Path(config.name)
        where, settings = self._folder / ADAPTER, read_json_object(self._folder / ADAPTER)
        base = settings.get("base_model_name_or_path")
        if any(any(self._folder.glob(pattern)) for pattern in WEIGHTS):
            raise InputError(
                f"{config.name} holds both an adapter and a whole model, which may or may not include it. "
                "Move one of them to another folder."
            )
        named = isinstance(base, str) and base and named_model(base, settings.get("revision"))
        start = Path(named.name) if named else self._folder
        if not named or (start.is_absolute() and not start.exists()) or (start / ADAPTER).exists():
            raise InputError(
                f"{config.name} is a peft adapter for {base!r:.200}, which is not a whole model on this machine. "
                f"Correct base_model_name_or_path in {where}."
            )
        if config.revision:
            raise InputError(f"model.revision is '{config.revision}', but {config.name} is a folder")
        self._base = resolve_model(named.model_copy(update=_tokenizer_settings(config)))

    def tokenizer(self) -> Any:
        return super().tokenizer() if has_tokenizer(self._folder) else self._base.tokenizer()

    def architecture(self) -> Any:
        architecture = self._base.architecture()
        if self._vocabulary_size:
            architecture.vocab_size = self._vocabulary_size
        return architecture

    @cached_property
    def _vocabulary_size(self) -> int | None:
        """peft stores the embeddings of a model that was resized, as after adding a pad token."""
        peft = import_extra("peft", "lora")
        with hub_loading("adapter", self.config.name, None):
            weights = peft.load_peft_weights(self.config.name, device="cpu")
        return next((len(weight) for name, weight in weights.items() if _TOKEN_MATRIX.search(name)), None)

    def load(self, encoder_decoder: bool = False) -> Any:
        peft = import_extra("peft", "lora")
        base, ids = self._base.load(encoder_decoder), torch.arange(8)[None]
        if self._vocabulary_size:
            _resize_vocabulary(base, self._vocabulary_size)
        inputs = {"decoder_input_ids": ids} if base.config.is_encoder_decoder else {}
        with hub_loading("adapter", self.config.name, None), warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(base, self.config.name, torch_device="cpu").eval()
            if not hasattr(adapted.base_model, "merge_and_unload"):
                raise ValueError("its kind of adapter cannot be merged into a model's weights")
            expected = adapted(input_ids=ids, **inputs).logits
            model = adapted.merge_and_unload()
            if expected.isnan().any() or model.get_input_embeddings().weight.isnan().any():
                raise ValueError(
                    "it adds tokens, but lacks their input or output embeddings, which would be random. "
                    "Save it with save_embedding_layers=True."
                )
            if (model(ids, **inputs).logits - expected).norm() > 1e-2 * expected.norm():
                raise ValueError(
                    "merging it changes what it computes, as happens where it adapts a tied matrix"
                )
        vars(model).pop("peft_config", None)
        return model.requires_grad_()


def _resize_vocabulary(model: Any, size: int) -> None:
    """New rows are NaN, so that any which the adapter does not fill are noticed."""
    before = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.detach()[before:] = math.nan


def _tokenizer_settings(config: ModelConfig) -> dict[str, Any]:
    return config.model_dump(include={"tokenizer", "eos_token"}, exclude_none=True)


class _RunSource(ModelSource):
    """A run's checkpoint holds the weights. The architecture and the tokenizer are those that it began with."""

    run: RunCheckpoint

    def __init__(self, config: ModelConfig, run: RunCheckpoint) -> None:
        super().__init__(config)
        if config.revision:
            raise InputError(
                f"{config.name} is a run, which has no revisions. Name its {CHECKPOINTS}/step-N."
            )
        self.run, self._start = run, starting_model(run.folder).model_copy(update=_tokenizer_settings(config))

    def tokenizer(self) -> Any:
        return self._base().tokenizer()

    def architecture(self) -> Any:
        return self._base().architecture()

    def load(self, encoder_decoder: bool = False) -> Any:
        model = self._base().load()
        state = read_checkpoint(self.run.folder / CHECKPOINTS, self.run.step, model)
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(state.read(name)["weight"])
        return model

    def _base(self) -> ModelSource:
        start = Path(self._start.name)
        if start.is_absolute() and (not start.exists() or start == self.run.folder):
            raise InputError(
                f"{self.run.folder} began with the model {start}, which is no longer there. Its architecture and "
                f"tokenizer are needed: put it back, or correct model.name in the run's {CONFIG}."
            )
        return resolve_model(self._start)


def resolve_model(config: ModelConfig) -> ModelSource:
    folder = Path(config.name)
    run = find_checkpoint(folder)
    if run:
        return _RunSource(config, run)
    if (folder / ADAPTER).is_file():
        return _AdapterSource(config)
    if is_olmo_checkpoint(folder) or is_hf_olmo(folder):
        return _OlmoSource(config)
    check_transformers_folder(folder)
    return ModelSource(config)
