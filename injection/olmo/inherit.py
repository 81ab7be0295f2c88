"""Filling in what a run's config leaves out, so that it goes on as the checkpoint's pretraining would have."""

import math
from pathlib import Path
from typing import Any

import tokenizers

from factcurve_core.errors import InputError
from factcurve_core.hub import is_hub_id
from factcurve_core.settings import validate
from injection.config import CorpusConfig, LrSchedule, ModelConfig, RunConfig
from injection.corpus.layouts import expand_paths
from injection.olmo.data_files import in_listed_order, listed_files
from injection.olmo.position import Position, lr_schedule, read_position
from injection.olmo.saved_config import SavedConfig, read_saved_config
from injection.olmo.state_files import find_state
from injection.olmo.weights import load_architecture, read_optimizer, weight_files
from injection.pretrained import read_tokenizer
from probes.log.notices import Notice

Section = dict[str, Any]
# The tokenizer files that ship inside ai2-olmo, and the same tokenizers on the hub.
_PACKAGED_TOKENIZERS = {
    "allenai_eleuther-ai-gpt-neox-20b-pii-special.json": "allenai/eleuther-ai-gpt-neox-20b-pii-special",
    "allenai_gpt-neox-olmo-dolma-v1_5.json": "allenai/gpt-neox-olmo-dolma-v1_5",
    "allenai_dolma2.json": "allenai/dolma2-tokenizer",
}
_Z_LOSS = 1e-4  # ai2-olmo 0.6 saves an auxiliary_loss_multiplier, but its trainer always uses this
_DATA_OPTIONS = {
    "instance_filter": "leaves highly repetitive rows out of the loss",
    "label_mask_paths": "leaves some tokens out of the loss",
    "generate_attention_mask": "masks padding",
    "generate_doc_lengths": "keeps attention within each document",
    "custom_dataset": "reads the data with other code",
}


def inherit_settings(folder: Path, values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return a raw config, completed from the checkpoint in `folder`. Its relative paths start from `base`.

    A setting that cannot be reproduced is refused, unless the config gives its own in its place.
    """
    saved = read_saved_config(folder)
    load_architecture(folder)
    weight_files(folder)
    model, train, corpus = (_section(values.get(name)) for name in ("model", "train", "corpus"))
    filled = {} if model is None else {"model": _model(folder, saved, model, base)}
    if train is None or corpus is None:  # a mistake, which validation will report
        return values | filled
    _check_trainable(saved, folder / "config.yaml")
    position = read_position(folder, saved, train.get("start_step"))
    filled["train"] = _train(folder, saved, position, train)
    filled["corpus"] = _corpus(folder, saved, position, corpus, base)
    return values | filled


def inherit_tokenizer(config: ModelConfig) -> ModelConfig:
    """Return `config` with the tokenizer and end-of-text token of its checkpoint, unless it names its own."""
    folder = Path(config.name)
    filled = _model(folder, read_saved_config(folder), config.model_dump(exclude_none=True), Path.cwd())
    return validate(ModelConfig, filled, "model", Path.cwd())


def pretraining_notices(config: RunConfig) -> list[Notice]:
    """Say where a run that seems to go on with the checkpoint's pretraining does something else."""
    folder = Path(config.model.name)
    saved, train = read_saved_config(folder), config.train
    where, texts = folder / "config.yaml", []
    if saved.softmax_auxiliary_loss and train.z_loss == _Z_LOSS != saved.auxiliary_loss_multiplier:
        texts.append(
            f"{where} has auxiliary_loss_multiplier: {saved.auxiliary_loss_multiplier}, which ai2-olmo ignores. "
            f"This run uses {_Z_LOSS}, as that trainer does. Set train.z_loss to choose."
        )
    share = train.lr_schedule.factor(train.start_step + 1)
    if train.lr != saved.optimizer.learning_rate and train.start_step and share != 1:
        texts.append(
            f"train.lr is the peak of the schedule, and the run starts at {share:.1%} of it. "
            "For a fixed rate, set train.lr_schedule.name=constant."
        )
    files, listed = _npy_files(config.corpus.path), saved.data.files
    if files and _unmatched_options(saved):
        texts.append(f"In pretraining, {_unmatched_options(saved)}. This run does not.")
    if files and in_listed_order(files, listed) != files:
        texts.append(
            f"corpus.path is not the list of {len(listed):,} files in {where}, so the batches are not those of "
            "pretraining. corpus.start_row sets where they start."
        )
    return [Notice("unlike-pretraining", text) for text in texts]


def _npy_files(names: list[str]) -> list[Path]:
    """Return the corpus's files if all are token files of OLMo's kind, and otherwise none."""
    if not names or any(map(is_hub_id, names)):
        return []
    files = expand_paths(names)
    return files if all(file.suffix.lower() == ".npy" for file in files) else []


def _unmatched_options(saved: SavedConfig) -> str:
    return "; ".join(
        f"data.{key} {effect}" for key, effect in _DATA_OPTIONS.items() if getattr(saved.data, key)
    )


def _section(values: Any) -> Section | None:
    """Return a section with its keys in their usual spelling, or None if validation will refuse it."""
    if not isinstance(values, dict):
        return {} if values is None else None
    tidy = {str(key).strip().lower(): value for key, value in values.items()}
    return tidy if len(tidy) == len(values) else None


def _model(folder: Path, saved: SavedConfig, given: Section, base: Path) -> Section:
    model = given | {"tokenizer": given.get("tokenizer") or _find_tokenizer(folder, saved)}
    if model.get("eos_token"):
        return model
    # OLMo names its end-of-text token by id, and that need not be the one that the tokenizer calls so.
    config = validate(ModelConfig, model, "model", base)
    name = str(config.tokenizer)
    if Path(name).is_file():
        try:
            vocabulary = tokenizers.Tokenizer.from_file(name).get_vocab()
        except Exception as error:  # tokenizers raises no narrower type
            raise InputError(f"cannot load the tokenizer {name}: {error!s:.600}") from error
    else:
        vocabulary = read_tokenizer(config).get_vocab()
    # The configs of 2023 say 0 by mistake. Their data end in <|endoftext|>, as Allen AI's converters also have it.
    end = saved.model.eos_token_id or vocabulary.get("<|endoftext|>", 0)
    eos = next((token for token, number in vocabulary.items() if number == end), None)
    if eos is None or len(vocabulary) != saved.model.vocab_size:
        raise InputError(
            f"the tokenizer {name} has {len(vocabulary):,} tokens, but {folder} was trained with "
            f"{saved.model.vocab_size:,}, and ends a text with id {end}. "
            "Name the right one in model.tokenizer, or set model.eos_token to use this one anyway."
        )
    return model | {"eos_token": eos}


def _find_tokenizer(folder: Path, saved: SavedConfig) -> str:
    identifier = saved.tokenizer.identifier
    for path in (folder / identifier, folder / Path(identifier).name, folder / "tokenizer.json"):
        if path.is_file():
            return str(path)
    name = _PACKAGED_TOKENIZERS.get(Path(identifier).name, identifier)
    if not is_hub_id(name):
        raise InputError(
            f"{folder} was trained with the tokenizer {identifier}, which is not on this machine. "
            "Copy it into that folder, or name it in model.tokenizer."
        )
    return name


def _check_trainable(saved: SavedConfig, where: Path) -> None:
    problems = [
        saved.optimizer.name != "adamw" and f"optimizer.name is {saved.optimizer.name}, not adamw",
        saved.optimizer.selective_updates and "optimizer.selective_updates is on",
        saved.model.residual_dropout and "model.residual_dropout is not 0",
        saved.model.embedding_dropout and "model.embedding_dropout is not 0",
    ]
    if any(problems):
        raise InputError(
            f"{where}: factcurve cannot train as this checkpoint was trained: "
            f"{'; '.join(map(str, filter(None, problems)))}. `factcurve score` can still read it."
        )


def _train(folder: Path, saved: SavedConfig, position: Position, given: Section) -> Section:
    where, optimizer, scheduler = folder / "config.yaml", saved.optimizer, saved.scheduler
    path = find_state(folder, "optim")
    # The optimizer's own record has what was in force, also where an old config has no such key.
    group = read_optimizer(path, "absent")[0][0] if path else {}
    if "clip" not in given:
        done = position.tokens if scheduler.units == "tokens" else position.step
        warming = scheduler.grad_clip_warmup_factor and done <= (scheduler.grad_clip_warmup_steps or -1)
        if saved.max_grad_norm_ratio or (warming and saved.max_grad_norm):
            cause = (
                "is adaptive (max_grad_norm_ratio)" if saved.max_grad_norm_ratio else "is still warming up"
            )
            raise InputError(f"{where}: its gradient clipping {cause}. Set train.clip to a fixed norm.")
    inherited = {
        "lr": optimizer.learning_rate,
        "betas": group.get("betas", optimizer.betas),
        "eps": group.get("eps", optimizer.eps),
        "weight_decay": optimizer.weight_decay,
        "clip": saved.max_grad_norm,
        "z_loss": _Z_LOSS if saved.softmax_auxiliary_loss else 0,
        "loss_denominator": "tokens",
        "batch_size": saved.global_train_batch_size,
        "seq_len": saved.model.max_sequence_length,
        "start_step": position.step,
    }
    own = _section(given.get("lr_schedule"))
    if own is None or "name" in own:  # a named schedule is the user's own, whole
        return inherited | given
    schedule = lr_schedule(saved, position, where, "total_steps" in own)
    if not own:
        factor = validate(LrSchedule, schedule, f"{where}: scheduler", folder).factor
        expected = optimizer.learning_rate * factor(position.step)
        if position.step and not math.isclose(group.get("lr", expected), expected, rel_tol=1e-3):
            raise InputError(
                f"{path} was saved at a learning rate of {group['lr']:.4g}, but the schedule in config.yaml "
                f"gives {expected:.4g} at step {position.step:,}. Set train.lr and train.lr_schedule."
            )
    return inherited | given | {"lr_schedule": schedule | own}


def _corpus(folder: Path, saved: SavedConfig, position: Position, given: Section, base: Path) -> Section:
    if str(given.get("source", "files")).strip().lower() != "files":
        return given
    listed, where = saved.data.files, folder / "config.yaml"
    unmatched = _unmatched_options(saved)
    inherited: Section = {
        "dtype": saved.data.memmap_dtype,
        "seed": saved.seed if saved.data.seed is None else saved.data.seed,
        "epoch": position.epoch,
    }
    if given.get("start_step") is None:
        inherited["start_row"] = position.rows
    if not given.get("path"):
        if unmatched:
            raise InputError(
                f"{where}: {unmatched}, which factcurve does not do. "
                "To train on every token with full attention instead, name the files in corpus.path."
            )
        return inherited | given | {"path": listed_files(listed, folder)}

    names = validate(CorpusConfig, {"path": given["path"]}, "corpus", base).path
    files = _npy_files(names)
    if not files:
        return given
    with open(files[0], "rb") as first:
        if first.read(6) == b"\x93NUMPY":  # its header says
            del inherited["dtype"]
    ordered = in_listed_order(files, listed)
    if ordered and len(names) == 1:  # a folder or a glob has no order of its own
        return inherited | given | {"path": [str(file) for file in ordered]}
    return inherited | given
