"""Running the study: each stage of each method once, from the weights that the stage before it left."""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import safetensors.torch

from factcurve.studies.examples import ExactMatch, Example, encode_examples
from factcurve.studies.folder import StudyFolder
from factcurve.studies.heldout import SpanScorer
from factcurve.studies.lora import lora_adapter
from factcurve.studies.memorize.config import MemorizeConfig
from factcurve.studies.memorize.plan import Unit, plan_units
from factcurve.studies.memorize.stage import CHECKPOINTS, LOG, MemorizeStage
from fictional_knowledge.errors import InputError
from fictional_knowledge.files import replacing
from injection.loop import train
from injection.models import choose_device, load_model, load_tokenizer, tokenizer_hash, weights_hash
from probes.writer import LogWriter

logger = logging.getLogger("factcurve")
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Outcome:
    methods: dict[str, Unit]  # each method's last unit
    results: dict[str, dict[str, Any]]  # by the unit's name


def open_folder(config: MemorizeConfig) -> StudyFolder:
    # A unit is named by all that a method does up to there, so methods may come and go.
    return StudyFolder(config.out, "memorize", config, free=["methods"])


def run_study(config: MemorizeConfig, folder: StudyFolder) -> Outcome:
    tokenizer, device = load_tokenizer(config.model), choose_device(config.train.device)
    model = load_model(config.model).to(device)
    folder.check({"the weights": weights_hash(model), "the tokenizer": tokenizer_hash(tokenizer)})
    methods = plan_units(config, folder, model, tokenizer)
    del model
    results: dict[str, dict[str, Any]] = {}
    for name, last in methods.items():
        for unit in last.history:
            title = f"{name}, stage {unit.number}"
            results[unit.name] = folder.result(
                unit.name, partial(_run_unit, config, folder, unit, tokenizer, title)
            )
            shutil.rmtree(folder.path(unit.name) / CHECKPOINTS, ignore_errors=True)
    return Outcome(methods, results)


def _run_unit(
    config: MemorizeConfig, folder: StudyFolder, unit: Unit, tokenizer: Any, title: str
) -> dict[str, Any]:
    model = load_model(config.model)
    if unit.parent:
        path = folder.path(unit.parent.name) / WEIGHTS
        try:
            safetensors.torch.load_model(model, path)
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"cannot read {path}. Delete its folder, and that stage is run again: {error}"
            ) from error
    model.to(choose_device(config.train.device))
    lora, seed = unit.treatment.lora, config.seed + unit.number
    with (
        LogWriter(folder.path(unit.name) / LOG) as writer,
        lora_adapter(model, lora, seed, merge=True) if lora else nullcontext(),
    ):
        stage = MemorizeStage(config, unit, model, tokenizer, writer)
        stage.title = "".join(filter(str.isprintable, title))
        steps = train(stage.engine, stage, seed, stage.begin())
    if unit.number < len(config.stages):
        with replacing(folder.path(unit.name) / WEIGHTS) as scratch:
            safetensors.torch.save_model(model, str(scratch))
    probes: dict[str, list[Example]] = {}
    for item in unit.history[0].items:
        for name, example in item.probes:
            probes.setdefault(name, []).append(example)
    measure = partial(_measure, model, tokenizer)
    return {
        "steps": steps,
        "epochs": steps / stage.mixture.steps_per_epoch,
        "stopped_by": stage.stopped_by,
        "stages": [measure(earlier.examples) for earlier in unit.history],
        "probes": {name: measure(examples) for name, examples in probes.items()},
    }


def _measure(model: Any, tokenizer: Any, examples: list[Example]) -> dict[str, list]:
    """Return each example's exact match, and the mean log probability of its answer's tokens."""
    losses = SpanScorer(model, encode_examples(tokenizer, examples, end=False)).losses()
    return {"right": ExactMatch(model, tokenizer, examples)().tolist(), "logprob": (-losses).tolist()}
