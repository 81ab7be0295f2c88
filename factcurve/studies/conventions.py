"""Following a model's conventions in a study, unless that began before they were followed."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factcurve.studies.folder import CONFIG
from factcurve.studies.settings import Optimizer
from factcurve_core.resuming import check_unchanged
from factcurve_core.settings import read_settings
from injection.config import ModelConfig
from injection.models import resolve_model
from injection.training.auxiliary import has_auxiliary_loss
from probes.scoring.spans import start_ids

logger = logging.getLogger("factcurve")
# For each setting: whether it changes anything for a model, and what a study that has it off does.
_CONVENTIONS = {
    "start_token": (
        lambda source: start_ids(source.tokenizer(), None),
        "begins its documents without the model's start token",
    ),
    "auxiliary_loss": (
        lambda source: has_auxiliary_loss(source.architecture()),
        "trains without the model's auxiliary loss",
    ),
}


def as_begun(train: Optimizer, out: Path, models: Sequence[ModelConfig], section: str = "train") -> Optimizer:
    """Return `train` with the conventions of the study in `out`, which has them off if it recorded none."""
    if not ((out / CONFIG).is_file() and (out / "units").is_dir()):
        return train
    stored: Any = read_settings(out / CONFIG)
    for key in section.split("."):
        stored = stored.get(key) or {}
    for key, (matters, effect) in _CONVENTIONS.items() if stored else ():
        name, began = f"{section}.{key}", stored.get(key, False)
        if key in train.model_fields_set:
            check_unchanged(out, "study", {name: began}, {name: getattr(train, key)})
        elif began is False and any(matters(resolve_model(model)) for model in models):
            logger.warning(f"As it began, {out} {effect}. Only a new study can change {name}.")
        train = train.model_copy(update={key: began})
    return train


def first_token(tokenizer: Any, train: Optimizer) -> int:
    """Return the token after which the model is asked for text of its own."""
    return [*start_ids(tokenizer, train.start_token), tokenizer.eos_token_id][0]
