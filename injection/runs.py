"""A whole run in its folder: start it, branch it off another, resume it or extend it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from factcurve_core import collectives
from factcurve_core.errors import InputError
from factcurve_core.files import write_text
from injection import branching
from injection.assembly import Assembly, assemble
from injection.config import RunConfig
from injection.evaluation import eval_measurement
from injection.folder import CONFIG, LOG, REPORT, stored_meta
from injection.logger import ProbeLogger, check_arm_names, check_identity, log_identity
from injection.models import resolve_model
from injection.plan import Plan, make_plan
from injection.pretrained import weights_hash
from injection.schedule import format_numbers
from injection.trackers import Trackers
from injection.training.checkpoints import CHECKPOINTS, checkpoint_steps, latest_step, read_checkpoint
from injection.training.hooks import Checkpointing, Logging
from injection.training.launch import check_engine, joined_job
from injection.training.loop import Update, train
from probes.log.notices import notices_meta
from probes.log.store import StoredLog
from probes.log.types import EVAL_LOSS
from probes.log.writer import LogWriter
from probes.measurement import Measurement, check_measurements

logger = logging.getLogger("factcurve")
# These change how a run is computed or for how long, but not what it computes.
_FREE_TO_CHANGE = {
    "steps",
    "micro_batch_size",
    "device",
    "activation_checkpointing",
    "tf32",
    "checkpoint_every",
    "keep_checkpoints",
}


class _Position(NamedTuple):
    start: int  # the step to go on from
    owner: Path  # the run whose checkpoint that is
    finished: bool = False


def run(
    config: RunConfig,
    *,
    measurements: Sequence[Measurement] = (),
    on_plan: Callable[[Plan], None] | None = None,
) -> Path:
    """Train, inject and log as `config` says, going on from the latest checkpoint. Return the log's path.

    `on_plan` is called once the run has been checked, and before the long work.
    """
    path, first = config.out / LOG, collectives.on_first_rank
    check_engine(config)
    check_measurements(measurements)
    Trackers(config.track, config.out)  # names a missing package now, not after the corpus is ready
    with joined_job(config) as device, ExitStack() as stack:
        writers: list[LogWriter] = []

        def lock() -> None:
            if not writers:
                writers.append(stack.enter_context(LogWriter(path)))

        first(partial(_check_folder, config.out))
        if path.exists():  # a second process is refused at once; a mistaken config leaves no folder behind
            first(lock)
        plan = make_plan(config)
        config, identity = plan.config, _identity(plan)
        first(partial(_check_earlier_log, plan, identity))
        first(lock)
        for warning in plan.warnings:
            logger.warning(warning)
        if device.type == "cpu" and config.train.precision == "bf16":
            logger.warning(
                "On a CPU without bfloat16 instructions, train.precision: bf16 is many times slower."
            )
        if on_plan:
            on_plan(plan)
        position = first(partial(_find_position, config))
        model = resolve_model(config.model).load()
        weights = weights_hash(model)
        first(partial(_check_earlier_log, plan, {"model": weights}))
        if position.finished:
            first(partial(_say_finished, config, measurements))
            return path
        parts = assemble(plan, device, model, weights)
        identity |= {"model" if name == "weights" else name: value for name, value in parts.hashes.items()}
        first(partial(_check_earlier_log, plan, identity))
        meta = _describe(parts, identity)
        first(lambda: _open_log(writers[0], plan, meta, position))
        if parts.held_out is not None:
            measurements = [*measurements, eval_measurement(config, parts.held_out)]
        probe_logger = make_logger(parts, writers[0] if writers else path, meta, measurements)
        stack.callback(probe_logger.close)
        if position.start:
            logger.info(f"Going on from the checkpoint of {position.owner} at step {position.start}.")
        parts.prepare_optimizer(
            read_checkpoint(position.owner / CHECKPOINTS, position.start) if position.start else None
        )
        probe_logger.start(position.start)
        first(
            lambda: write_text(
                config.out / CONFIG, yaml.safe_dump(meta["config"] | {"out": "."}, sort_keys=False)
            )
        )
        hooks = [
            Logging(probe_logger, partial(_log_update, probe_logger)),
            Checkpointing(parts.engine, config.out / CHECKPOINTS, keep_last=True),
        ]
        train(parts.engine, parts.batch, hooks, seed=config.seed, start=position.start, title="Training")
    return path


def _log_update(probe_logger: ProbeLogger, update: Update) -> str:
    probe_logger.log(update.done, last=update.last, **update.columns)
    return "gain: " + ", ".join(f"{arm} {gain:+.2f}" for arm, gain in probe_logger.gains.items())


def _check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"out: {out} is a file, not a folder")
    taken = [name for name in (CHECKPOINTS, REPORT, CONFIG) if (out / name).exists()]
    if not stored_meta(out) and taken:
        raise InputError(
            f"out: {out} holds '{taken[0]}' but no {LOG}. Choose another folder, or move that away."
        )


def _check_earlier_log(plan: Plan, identity: dict[str, Any]) -> None:
    """Refuse to go on with this folder's log, or with that of a branch's parent, if `identity` does not fit it."""
    config = plan.config
    if (config.out / LOG).exists():
        with StoredLog(config.out / LOG) as log:
            check_identity(log, identity)
            check_arm_names(log, plan.splicer.arms)
    elif config.branch:
        branching.check_like_parent(config, identity)


def _find_position(config: RunConfig) -> _Position:
    origin = _Position(config.branch.step, config.branch.run) if config.branch else _Position(0, config.out)
    if not (config.out / LOG).exists():
        return origin
    with StoredLog(config.out / LOG) as log:
        logged, finished = log.updates, log.status == "finished"
        log.verify()
        sound = 0 if finished and logged >= config.train.steps else latest_step(config.out / CHECKPOINTS)
        log.check_journal(sound)
    if logged > config.train.steps:
        raise InputError(
            f"{config.out} has reached step {logged}, so train.steps cannot be {config.train.steps}"
        )
    if finished and logged == config.train.steps:
        return _Position(logged, config.out, finished=True)
    step = sound if sound <= logged else latest_step(config.out / CHECKPOINTS, logged)
    position = _Position(step, config.out) if step else origin
    if finished and logged not in checkpoint_steps(config.out / CHECKPOINTS):
        raise InputError(f"{config.out} cannot be extended: its last checkpoint, step-{logged}, is gone")
    if position.start < logged:
        logger.info(
            f"Steps {position.start + 1} to {logged} came after the last checkpoint, and are made again."
        )
    return position


def _say_finished(config: RunConfig, measurements: Sequence[Measurement]) -> None:
    logger.info(f"The run in {config.out} has finished already. Raise train.steps to extend it.")
    with StoredLog(config.out / LOG) as log:
        wanted = {measurement.name for measurement in measurements} | ({EVAL_LOSS} if config.eval else set())
        for name in sorted(wanted - log.measurements().keys()):
            logger.warning(
                f"The measurement '{name}' is not in the log, and is taken only if the run is extended."
            )


def _open_log(writer: LogWriter, plan: Plan, meta: dict[str, Any], position: _Position) -> None:
    """Begin a branch's log with its parent's rows, or cut a stored log back to the checkpoint."""
    if writer.path.exists():
        writer.resume(position.start)
    elif branch := plan.config.branch:
        writer.fork(
            branch.run / LOG, branch.step, meta | branching.branch_meta(plan.config), plan.splicer.arms
        )


def _identity(plan: Plan) -> dict[str, Any]:
    """What must stay the same when a run resumes, as far as it is known without the weights."""
    config = plan.config
    train = {
        f"train.{k}": v for k, v in config.train.model_dump(mode="json").items() if k not in _FREE_TO_CHANGE
    }
    own = {
        "seed": config.seed,
        "corpus.source": config.corpus.source,
        "branch.step": config.branch and config.branch.step,
    }
    corpus = {"corpus": plan.corpus.fingerprint} if plan.corpus else {}
    return log_identity(plan.splicer, **_scoring(plan)) | train | own | corpus


def _scoring(plan: Plan) -> dict[str, Any]:
    options = plan.config.probe.model_dump(
        include={"start_token", "sentences", "passages", "top_k", "foils", "joint"}
    )
    return options | {"only": plan.scored_facts}


def _describe(parts: Assembly, identity: dict[str, Any]) -> dict[str, Any]:
    config, device = parts.plan.config, parts.engine.device
    resolved = config.model_dump(mode="json")  # in a form that `factcurve run` reads back
    for arm in resolved["schedule"]:
        arm["facts"] = format_numbers(arm["facts"])
    return {
        "model": config.model.name,
        "revision": config.model.revision,
        "seed": config.seed,
        "first_step": config.train.start_step,
        "moments": parts.moments,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "config": resolved,
        "hashes": parts.hashes | {"corpus_content": parts.corpus.content},
        "identity": identity,
        "corpus_stretches": parts.plan.corpus_stretches,
        **notices_meta(parts.notices),
    }


def make_logger(
    parts: Assembly, log: LogWriter | Path, meta: dict[str, Any], measurements: Sequence[Measurement]
) -> ProbeLogger:
    plan, config = parts.plan, parts.plan.config
    return ProbeLogger(
        log,
        parts.engine.model,
        plan.splicer,
        every=config.probe.every,
        measurements=measurements,
        track=config.track,
        replies=config.probe.replies,
        meta=meta,
        batch_tokens=config.probe.batch_tokens,
        around_injections=config.probe.around_injections,
        seed=config.seed,
        scoring_context=partial(parts.engine.scoring, config.probe.precision),
        **_scoring(plan),
    )
