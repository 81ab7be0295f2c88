"""A whole run in its folder: start it, resume it or extend it."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from fictional_knowledge.errors import InputError
from fictional_knowledge.files import write_text
from injection.checkpoints import checkpoint_steps, read_checkpoint
from injection.config import RunConfig
from injection.corpus import Corpus
from injection.corpus.sampled import SampledCorpus
from injection.engines.base import OptimizerState, TorchEngine
from injection.engines.launch import check_engine, joined_job, make_engine
from injection.logger import ProbeLogger, log_identity
from injection.loop import train, warm_moments
from injection.models import load_model, weights_hash
from injection.plan import Plan, make_plan
from injection.resuming import check_unchanged, last_logged_step
from injection.schedule import format_numbers
from injection.stage import InjectionStage
from injection.trackers import Trackers
from probes import ranks
from probes.store import StoredLog
from probes.writer import LogWriter

logger = logging.getLogger("factcurve")
LOG, CONFIG, CHECKPOINTS, REPORT = "log.h5", "config.resolved.yaml", "checkpoints", "report"
# These change how a run is computed or for how long, but not what it computes.
_FREE_TO_CHANGE = {
    "steps",
    "micro_batch_size",
    "device",
    "activation_checkpointing",
    "checkpoint_every",
    "keep_checkpoints",
}


@dataclass(frozen=True)
class _Position:
    start: int = 0  # the step to go on from
    finished: bool = False


def run(config: RunConfig) -> Path:
    """Train, inject and log as `config` says, going on from the latest checkpoint. Return the log's path."""
    path = config.out / LOG
    check_engine(config)
    Trackers(config.track, config.out)  # names a missing package now, not after the corpus is ready
    with joined_job(config) as device, ExitStack() as stack:
        writers: list[LogWriter] = []
        ranks.on_first_rank(partial(_check_folder, config.out))
        if path.exists():  # a second process is refused at once; a mistaken config leaves no folder behind
            ranks.on_first_rank(lambda: writers.append(stack.enter_context(LogWriter(path))))
        plan = make_plan(config)
        if not path.exists():
            ranks.on_first_rank(lambda: writers.append(stack.enter_context(LogWriter(path))))
        for warning in plan.warnings:
            logger.warning(warning)
        position = ranks.on_first_rank(partial(_find_position, plan))
        model = load_model(config.model)
        hashes = {"weights": weights_hash(model)}
        ranks.on_first_rank(partial(_check_log, path, {"model": hashes["weights"]}))
        if position.finished:
            logger.info(f"The run in {config.out} has finished already. Raise train.steps to extend it.")
            return path
        eos = plan.splicer.tokenizer.eos_token_id
        corpus: Corpus = plan.corpus or SampledCorpus(config, model.to(device), hashes["weights"], eos)
        hashes["corpus"] = corpus.fingerprint
        imported, no_decay = _pretraining_state(config)
        engine = make_engine(config, model, device, no_decay)
        moments = "imported" if imported else "warmed" if config.train.warm_moments else "zero"
        probe_logger = _make_logger(plan, engine, writers[0] if writers else path, hashes, moments)
        stack.callback(probe_logger.close)
        stage = InjectionStage(engine, corpus, plan.splicer, probe_logger, config.out / CHECKPOINTS)
        if position.start:
            logger.info(f"Resuming from the checkpoint at step {position.start}.")
            engine.restore(read_checkpoint(config.out / CHECKPOINTS, position.start))
        elif imported:
            engine.restore(imported)
        else:
            warm_moments(engine, stage, config.seed)
        del imported
        probe_logger.start(position.start)
        ranks.on_first_rank(
            lambda: write_text(config.out / CONFIG, yaml.safe_dump(_resolved(config), sort_keys=False))
        )
        train(engine, stage, config.seed, position.start)
    return path


def _check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"out: {out} is a file, not a folder")
    taken = [name for name in (CHECKPOINTS, REPORT, CONFIG) if (out / name).exists()]
    if taken and not (out / LOG).exists():
        raise InputError(
            f"out: {out} holds '{taken[0]}' but no {LOG}. Choose another folder, or move that away."
        )


def _check_log(path: Path, identity: dict[str, Any]) -> None:
    if path.exists():
        with StoredLog(path) as log:
            check_unchanged(log, identity)


def _find_position(plan: Plan) -> _Position:
    config = plan.config
    if not (config.out / LOG).exists():
        return _Position()
    with StoredLog(config.out / LOG) as log:
        corpus = {"corpus": plan.corpus.fingerprint} if plan.corpus else {}
        check_unchanged(
            log, log_identity(plan.splicer, **_scoring(plan)) | _settings_identity(config) | corpus
        )
        if "config" not in log.meta:
            raise InputError(f"{log.path} was written by another trainer. Choose another `out` folder.")
        logged, finished = last_logged_step(log), log.status == "finished"
    if logged > config.train.steps:
        raise InputError(
            f"{config.out} has reached step {logged}, so train.steps cannot be {config.train.steps}"
        )
    if finished and logged == config.train.steps:
        return _Position(logged, finished=True)
    start = max((step for step in checkpoint_steps(config.out / CHECKPOINTS) if step <= logged), default=0)
    if finished and start < logged:
        raise InputError(f"{config.out} cannot be extended: its last checkpoint, step-{logged}, is gone")
    if start < logged:
        logger.info(
            f"Steps {start + 1} to {logged} came after the latest checkpoint, and will be measured again."
        )
    return _Position(start)


def _settings_identity(config: RunConfig) -> dict[str, Any]:
    train = {
        f"train.{k}": v for k, v in config.train.model_dump(mode="json").items() if k not in _FREE_TO_CHANGE
    }
    return train | {"seed": config.seed, "corpus.source": config.corpus.source}


def _scoring(plan: Plan) -> dict[str, Any]:
    return plan.config.probe.model_dump(include={"start_token", "sentences", "passages", "top_k"}) | {
        "only": plan.scored_facts
    }


def _pretraining_state(config: RunConfig) -> tuple[OptimizerState | None, set[str] | None]:
    """Return Adam's state and the parameters without weight decay, where the checkpoint has them."""
    if not config.model.is_olmo_checkpoint:
        return None, None
    from injection import olmo

    return olmo.load_optimizer(Path(config.model.name))


def _make_logger(
    plan: Plan, engine: TorchEngine, log: LogWriter | Path, hashes: dict[str, str], moments: str
) -> ProbeLogger:
    config = plan.config
    device = engine.device
    meta = {
        "model": config.model.name,
        "revision": config.model.revision,
        "seed": config.seed,
        "first_step": config.train.start_step,
        "moments": moments,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "config": _resolved(config),
        "hashes": hashes,
        "identity": _settings_identity(config) | {"model": hashes["weights"], "corpus": hashes["corpus"]},
    }
    options = _scoring(plan) | {"batch_tokens": config.probe.batch_tokens, "autocast": engine.autocast}
    return ProbeLogger(
        log, engine.model, plan.splicer, every=config.probe.every, track=config.track, meta=meta, **options
    )


def _resolved(config: RunConfig) -> dict[str, Any]:
    """Return every setting, in a form that `factcurve run` reads back."""
    values = config.model_dump(mode="json")
    for arm in values["schedule"]:
        arm["facts"] = format_numbers(arm["facts"])
    return values
