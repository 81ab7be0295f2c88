"""A whole run in its folder: start it, branch it off another, resume it or extend it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from factcurve_core import collectives
from factcurve_core.files import write_text
from injection import branching, resuming
from injection.assembly import Assembly, assemble
from injection.config import RunConfig
from injection.config_file import load_config
from injection.doctor.scratch import remove_abandoned
from injection.evaluation import eval_measurement
from injection.folder import CHECKPOINTS, CONFIG, LOG, protected_steps
from injection.logger import ProbeLogger
from injection.models import resolve_model
from injection.plan import Plan, make_plan
from injection.pretrained import weights_hash
from injection.schedule import format_numbers
from injection.trackers import Trackers
from injection.training.checkpoints import read_checkpoint
from injection.training.hooks import Checkpointing, Logging
from injection.training.launch import check_engine, joined_job
from injection.training.loop import Update, train
from probes.log.notices import notices_meta
from probes.log.store import StoredLog
from probes.log.types import EVAL_LOSS
from probes.log.writer import LogWriter
from probes.measurement import Measurement, check_measurements

logger = logging.getLogger("factcurve")


def run(
    config: RunConfig | Mapping[str, Any] | str | Path,
    *,
    measurements: Sequence[Measurement] = (),
    on_plan: Callable[[Plan], None] | None = None,
) -> Path:
    """Train, inject and log as `config` says, going on from the latest checkpoint. Return the log's path.

    `config` may be a YAML file, or a dictionary of the same keys whose `facts` are a list of `Fact` objects.
    `on_plan` is called once the run has been checked, and before the long work.
    """
    if not isinstance(config, RunConfig):
        config = load_config(config)
    path = config.out / LOG
    on_first_rank = collectives.on_first_rank  # only rank 0 touches the folder; all ranks get its result
    check_engine(config)
    check_measurements(measurements)
    Trackers(config.track, config.out)  # names a missing package now, not after the corpus is ready
    with joined_job(config) as device, ExitStack() as stack:
        writers: list[LogWriter] = []  # on rank 0, the log's one writer once it is locked

        def lock() -> None:
            if not writers:
                writers.append(stack.enter_context(LogWriter(path)))

        # 1. Check all that can be checked without the weights.
        on_first_rank(partial(resuming.check_folder, config.out))
        on_first_rank(partial(remove_abandoned, config.out))
        if path.exists():  # a second process is refused at once; a mistaken config leaves no folder behind
            on_first_rank(lock)
        plan = make_plan(config)
        config = plan.config  # in a branch, it now holds the position in the corpus
        identity = resuming.run_identity(plan)
        on_first_rank(partial(resuming.check_may_go_on, plan, identity))
        on_first_rank(lock)
        on_first_rank(config.facts.save_objects)
        for warning in plan.warnings:
            logger.warning(warning)
        if device.type == "cpu" and config.train.precision == "bf16":
            logger.warning(
                "On a CPU without bfloat16 instructions, train.precision: bf16 is many times slower."
            )
        if on_plan:
            on_plan(plan)

        # 2. Load the model and any sampled rows, and check that they are those that a stored run began with.
        position = on_first_rank(partial(resuming.find_position, config))
        model = resolve_model(config.model).load()
        weights = weights_hash(model)
        on_first_rank(partial(resuming.check_may_go_on, plan, {"model": weights}))
        if position.finished:
            on_first_rank(partial(_say_finished, config, measurements))
            return path
        parts = assemble(plan, device, model, weights)
        identity["model"] = weights
        identity |= {name: value for name, value in parts.hashes.items() if name != "weights"}
        on_first_rank(partial(resuming.check_may_go_on, plan, identity))

        # 3. Open the log, and restore the optimizer.
        protected = on_first_rank(partial(protected_steps, config.out))
        if protected:
            logger.info(f"The checkpoints that the run ended with stay: steps {format_numbers(protected)}.")
        meta = _describe(parts, identity)
        meta["protected_checkpoints"] = protected
        on_first_rank(lambda: _open_log(writers[0], plan, meta, position))
        if parts.held_out is not None:
            measurements = [*measurements, eval_measurement(config, parts.held_out)]
        probe_logger = make_logger(parts, writers[0] if writers else path, meta, measurements)
        stack.callback(probe_logger.close)
        if position.start:
            logger.info(f"Going on from the checkpoint of {position.folder} at step {position.start}.")
            parts.prepare_optimizer(read_checkpoint(position.folder / CHECKPOINTS, position.start, model))
        else:
            parts.prepare_optimizer()
        probe_logger.start(position.start)
        on_first_rank(partial(_write_config, config.out, meta["config"]))

        # 4. Train.
        hooks = [
            Logging(probe_logger, partial(_log_update, probe_logger)),
            Checkpointing(parts.engine, config.out / CHECKPOINTS, keep_last=True, protected=protected),
        ]
        train(parts.engine, parts.batch, hooks, seed=config.seed, start=position.start, title="Training")
    return path


def _write_config(out: Path, settings: dict[str, Any]) -> None:
    """Name the folder, and facts that lie in it, by relative paths, so that the folder can be moved."""
    settings = settings | {"out": "."}
    facts = Path(settings["facts"]["path"])
    if facts.parent == out:
        settings["facts"] = settings["facts"] | {"path": facts.name}
    write_text(out / CONFIG, yaml.safe_dump(settings, sort_keys=False))


def _log_update(probe_logger: ProbeLogger, update: Update) -> str:
    probe_logger.log(update.done, last=update.last, **update.columns)
    return "gain: " + ", ".join(f"{arm} {gain:+.2f}" for arm, gain in probe_logger.gains.items())


def _say_finished(config: RunConfig, measurements: Sequence[Measurement]) -> None:
    logger.info(f"The run in {config.out} has finished already. Raise train.steps to extend it.")
    with StoredLog(config.out / LOG) as log:
        wanted = {measurement.name for measurement in measurements}
        if config.eval:
            wanted.add(EVAL_LOSS)
        for name in sorted(wanted - log.measurements().keys()):
            logger.warning(
                f"The measurement '{name}' is not in the log, and is taken only if the run is extended."
            )


def _open_log(writer: LogWriter, plan: Plan, meta: dict[str, Any], position: resuming.Position) -> None:
    """Begin a branch's log with its parent's rows, or cut a stored log back to the checkpoint."""
    branch = plan.config.branch
    if writer.path.exists():
        # Stored in the same write that ends the status "finished", so that no kill comes between the two.
        writer.resume(position.start, {"protected_checkpoints": meta["protected_checkpoints"]})
    elif branch:
        branched = meta | branching.branch_meta(plan.config)
        writer.fork(branch.run / LOG, branch.step, branched, plan.splicer.arms)


def _describe(parts: Assembly, identity: dict[str, Any]) -> dict[str, Any]:
    config, device = parts.plan.config, parts.engine.device
    return {
        "model": config.model.name,
        "revision": config.model.revision,
        "seed": config.seed,
        "first_step": config.train.start_step,
        "moments": parts.moments,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "config": config.as_stored(),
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
        **resuming.scoring_options(plan),
    )
