"""Following a model's conventions in a study, unless that began before they were followed."""

from pathlib import Path
from typing import Any

from factcurve.studies.folder import CONFIG
from factcurve.studies.settings import Optimizer
from factcurve_core.resuming import check_unchanged, fill_unnamed
from factcurve_core.settings import read_settings
from injection.migration import KEPT_SETTINGS, migrated_train
from probes.scoring.spans import start_ids


def with_stored_settings(train: Optimizer, out: Path, section: str = "train") -> Optimizer:
    """Return `train` with the settings that the study in `out` began with, and refuse others."""
    if not ((out / CONFIG).is_file() and (out / "units").is_dir()):
        return train
    stored: Any = read_settings(out / CONFIG)
    for key in section.split("."):
        stored = stored.get(key) or {}
    if not stored:
        return train
    began = {key: migrated_train(stored)[key] for key in KEPT_SETTINGS["train"]}
    train = fill_unnamed(train, began, section, out)
    for key, value in began.items():
        check_unchanged(out, "study", {f"{section}.{key}": value}, {f"{section}.{key}": getattr(train, key)})
    return train


def first_token(tokenizer: Any, train: Optimizer) -> int:
    """Return the token after which the model is asked for text of its own."""
    start = start_ids(tokenizer, train.start_token)
    return start[0] if start else tokenizer.eos_token_id
