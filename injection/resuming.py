"""Whether a run may go on, with which settings, and from which checkpoint.

A log never changes convention halfway. It stores an *identity*, the values that must stay the same, and a run
goes on only if its own identity agrees. A new branch answers to the part of its parent's that bears on scores.
"""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from factcurve_core.errors import InputError
from factcurve_core.resuming import changed_values, check_unchanged, fill_unnamed
from injection.config import RunConfig
from injection.folder import CHECKPOINTS, CONFIG, LOG, REPORT, checkpoint_steps, earlier_folder, stored_meta
from injection.migration import KEPT_SETTINGS
from probes.log.store import StoredLog

if TYPE_CHECKING:
    from injection.plan import Plan

logger = logging.getLogger("factcurve")
# The `train` settings that change how a run is computed or for how long, but not what it computes.
_FREE_TO_CHANGE = {
    "steps",
    "micro_batch_size",
    "device",
    "activation_checkpointing",
    "tf32",
    "checkpoint_every",
    "keep_checkpoints",
}
_SAME_AS_PARENT = ("facts", "tokenizer", "model", "eval", "train.seq_len", "train.start_step", "probe.")


class Position(NamedTuple):
    start: int  # the step to go on from
    folder: Path  # of the run whose checkpoint that is: this run, or a branch's parent
    finished: bool = False


def with_stored_settings(config: RunConfig, model_keys: Collection[str]) -> RunConfig:
    """Return `config` with the settings that its run, or a new branch's parent, began with.

    `model_keys` are those that the user wrote under `model`. An OLMo checkpoint has filled in others.
    """
    folder = earlier_folder(config)
    meta = stored_meta(folder)
    if not meta:
        return config
    stored = meta["config"]
    config = with_settings_of(folder, config)
    for section, keys in KEPT_SETTINGS.items():
        began = {f"{section}.{key}": stored[section][key] for key in keys}
        now = {f"{section}.{key}": getattr(getattr(config, section), key) for key in keys}
        check_unchanged(folder, "run", began, now)
    if "keep_checkpoints" not in config.train.model_fields_set:  # a forgotten --set must not delete any
        train = config.train.model_copy(update={"keep_checkpoints": stored["train"]["keep_checkpoints"]})
        config = config.model_copy(update={"train": train})
    if config.model.is_olmo_checkpoint and "eos_token" not in model_keys:
        model = config.model.model_copy(update={"eos_token": stored["model"].get("eos_token")})
        config = config.model_copy(update={"model": model})
    return config


def with_settings_of(folder: Path, config: RunConfig) -> RunConfig:
    """Return `config` with the values of the run in `folder` for those KEPT_SETTINGS that it does not name."""
    stored, sections = stored_meta(folder)["config"], {}
    for section, keys in KEPT_SETTINGS.items():
        began = {key: stored[section][key] for key in keys}
        sections[section] = fill_unnamed(getattr(config, section), began, section, folder)
    return config.model_copy(update=sections)


def run_identity(plan: "Plan") -> dict[str, Any]:
    """Return the part of the identity that is known without the weights."""
    from injection.logger import log_identity  # only now, as it brings in torch

    config = plan.config
    identity = log_identity(plan.splicer, **scoring_options(plan))
    for key, value in config.train.model_dump(mode="json", exclude=_FREE_TO_CHANGE).items():
        identity[f"train.{key}"] = value
    identity["seed"] = config.seed
    identity["corpus.source"] = config.corpus.source
    identity["branch.step"] = config.branch and config.branch.step
    # The files may move. What they hold is in the hash of the facts.
    identity["facts.watch"] = len(config.facts.watch)
    # Like `probe.every`, the steps that have replies may change.
    identity["probe.replies"] = config.probe.replies and config.probe.replies.model_dump(exclude={"every"})
    if plan.corpus:
        identity["corpus"] = plan.corpus.fingerprint
    return identity


def scoring_options(plan: "Plan") -> dict[str, Any]:
    """Return the options of `ProbeScorer` that decide what is logged."""
    keys = {"start_token", "sentences", "passages", "top_k", "foils", "joint"}
    return plan.config.probe.model_dump(include=keys) | {"only": plan.scored_facts}


def check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"out: {out} is a file, not a folder")
    taken = [name for name in (CHECKPOINTS, REPORT, CONFIG) if (out / name).exists()]
    if not stored_meta(out) and taken:
        raise InputError(
            f"out: {out} holds '{taken[0]}' but no {LOG}. Choose another folder, or move that away."
        )


def check_may_go_on(plan: "Plan", identity: Mapping[str, Any]) -> None:
    """Refuse to go on with this folder's log, or with that of a new branch's parent, if `identity` does not fit."""
    from injection.logger import check_arm_names  # only now, as it brings in torch

    folder = earlier_folder(plan.config)
    meta = stored_meta(folder)
    if not meta:
        return
    if folder != plan.config.out:
        shared = {key: value for key, value in identity.items() if key.startswith(_SAME_AS_PARENT)}
        changes = changed_values(meta["identity"], shared)
        if changes:
            raise InputError(
                f"a branch goes on with its parent's log, so this must be as in {folder}: {', '.join(changes)}"
            )
        return
    check_unchanged(folder / LOG, "run", meta["identity"], identity)
    with StoredLog(folder / LOG) as log:
        check_arm_names(log, plan.splicer.arms)


def find_position(config: RunConfig) -> Position:
    from injection.training.checkpoints import latest_step  # only now, as it brings in torch

    origin = Position(0, config.out)
    if config.branch:
        origin = Position(config.branch.step, config.branch.run)
    if not (config.out / LOG).exists():
        return origin
    checkpoints, steps = config.out / CHECKPOINTS, config.train.steps
    with StoredLog(config.out / LOG) as log:
        log.verify()
        logged, finished = log.updates, log.status == "finished"
        if logged > steps:
            raise InputError(f"{config.out} has reached step {logged}, so train.steps cannot be {steps}")
        if finished and logged == steps:
            return Position(logged, config.out, finished=True)
        start = latest_step(checkpoints)
        log.check_journal(start)
    if finished and logged not in checkpoint_steps(checkpoints):
        raise InputError(f"{config.out} cannot be extended: its last checkpoint, step-{logged}, is gone")
    if start > logged:
        start = latest_step(checkpoints, logged)
    position = Position(start, config.out) if start else origin
    if position.start < logged:
        logger.info(
            f"Steps {position.start + 1} to {logged} came after the last checkpoint, and are made again."
        )
    return position
