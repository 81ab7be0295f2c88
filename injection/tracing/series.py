"""Which checkpoints a trace scores, and the step of each."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from factcurve_core.errors import InputError
from injection.config import ModelConfig, named_model
from injection.folder import CONFIG, LOG
from injection.run_checkpoints import find_checkpoint, starting_model
from injection.training.checkpoints import CHECKPOINTS, checkpoint_steps
from probes.log.store import StoredLog

MAX_STEP = 10**12
_STEP = re.compile(r"(?:(?<![a-z])(?:step|checkpoint|iter)s?[-_=]?|^(?=\d+$))(\d+)(k?)(?![a-z\d]|[-_.]\d)")
# The one other number that may differ between the names: OLMo's `-tokens5B`, and TinyLlama's final `-105b`.
_TOKENS_SEEN = re.compile(r"[-_]tokens[-_=]?\d+(\.\d+)?[kmbt]?|(?<=\dk)-\d+(\.\d+)?[bt]$")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    name: str  # what a resumed trace knows it by
    model: ModelConfig


@dataclass(frozen=True)
class CheckpointSeries:
    checkpoints: list[Checkpoint]  # by rising step
    run: Path | None = None  # the folder of the run that saved them all
    numbered: bool = False  # their steps are unknown, so their places in the list stand in
    first_step: int = 0  # the trainer's step that counts as step 0


def steps_in_names(names: Sequence[str]) -> list[int] | None:
    """Read steps from names such as `step3000` or `checkpoint-500`; None unless they differ in nothing else.

    Any other difference may be a stage, an epoch or another run, each of which can count from 0 again.
    """
    steps, patterns = [], set()
    for name in names:
        name = _TOKENS_SEEN.sub("", name.lower())
        matches = list(_STEP.finditer(name))
        if len(matches) != 1:
            return None
        digits, thousands = matches[0].groups()
        steps.append(int(digits) * (1000 if thousands else 1))
        patterns.add((name[: matches[0].start(1)], name[matches[0].end() :]))
    if len(patterns) != 1 or len(set(steps)) < len(steps) or max(steps) > MAX_STEP:
        return None
    return steps


def counted_from(series: CheckpointSeries, first_step: int, start: str | None) -> CheckpointSeries:
    """Make the trainer's `first_step` step 0, and put the model `start` there."""
    if not first_step and not start:
        return series
    if series.run:
        raise InputError(f"{series.run} knows where it began, so it takes neither --start nor --first-step")
    first = series.checkpoints[0]
    if first_step and series.numbered:
        raise InputError(
            "--first-step needs the checkpoints' steps, which their names do not give. Add --steps."
        )
    if first.step < first_step:
        raise InputError(f"{first.name} is from before --first-step {first_step}. Leave it out.")
    shift = 1 if series.numbered else -first_step  # in a numbered list, `start` takes the first place
    checkpoints = [replace(checkpoint, step=checkpoint.step + shift) for checkpoint in series.checkpoints]
    if start:
        if checkpoints[0].step == 0:
            raise InputError(f"{first.name} is step 0 already, so leave out either it or --start")
        name, revision = start, ""
        if not Path(start).exists():
            name, _, revision = start.partition("@")
        model = named_model(name, revision or None)
        label = f"{model.name}@{revision}" if revision else model.name
        checkpoints.insert(0, Checkpoint(0, label, model))
    return replace(series, checkpoints=checkpoints, first_step=first_step)


def of_revisions(model: str, revisions: Sequence[str], steps: Sequence[int] = ()) -> CheckpointSeries:
    if Path(model).exists():
        raise InputError(f"{model} is a folder, which has no revisions. List folders without --model.")
    models = [named_model(model, revision) for revision in revisions]
    return _listed([f"{model}@{revision}" for revision in revisions], revisions, models, steps)


def of_folders(folders: Sequence[Path], steps: Sequence[int] = ()) -> CheckpointSeries:
    """`folders` is one run, some checkpoints of one run, or any models."""
    folders = [Path(os.path.abspath(folder)) for folder in folders]  # a link keeps its own name
    for folder in folders:
        if not folder.is_dir():
            raise InputError(
                f"{folder} is not a folder. For a model on the hub, use --model and --revisions."
            )
    whole = folders[0].parent if folders[0].name == CHECKPOINTS else folders[0]
    if len(folders) == 1 and (whole / LOG).is_file():
        return _of_run(whole, _saved(whole), steps)
    saved = [checkpoint for checkpoint in map(find_checkpoint, folders) if checkpoint]
    if len(saved) == len(folders) and len({checkpoint.folder for checkpoint in saved}) == 1:
        return _of_run(saved[0].folder, {checkpoint.step: checkpoint.folder for checkpoint in saved}, steps)
    models = [named_model(str(folder)) for folder in folders]
    return _listed(list(map(str, folders)), [folder.name for folder in folders], models, steps)


def _listed(
    names: Sequence[str], labels: Sequence[str], models: Sequence[ModelConfig], given: Sequence[int]
) -> CheckpointSeries:
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} is listed twice")
    if given and (len(set(given)) != len(names) or len(given) != len(names) or max(given) > MAX_STEP):
        raise InputError(
            f"--steps needs {len(names)} different steps up to {MAX_STEP:,}, one for each checkpoint in its order"
        )
    steps = given or steps_in_names(labels)
    if not steps:
        _check_listed_in_order(labels)
    checkpoints = map(Checkpoint, steps or range(len(names)), names, models)
    return CheckpointSeries(sorted(checkpoints, key=lambda checkpoint: checkpoint.step), numbered=not steps)


def _check_listed_in_order(labels: Sequence[str]) -> None:
    """The list's order is about to stand for that of training, but a shell sorts `step1000` before `step500`."""
    latest: dict[str, tuple[list[int], str]] = {}  # by a name without its numbers
    for label in labels:
        pattern, numbers = re.sub(r"\d+", "#", label), [int(n) for n in re.findall(r"\d{1,30}", label)]
        if pattern in latest and numbers < latest[pattern][0] and label > latest[pattern][1]:
            raise InputError(
                f"the checkpoints' names do not give one count of steps, and {latest[pattern][1]} is listed before "
                f"{label}. Give each one's step in --steps, or name a starting model with --start."
            )
        latest[pattern] = numbers, label


def _of_run(run: Path, saved: dict[int, Path], given: Sequence[int]) -> CheckpointSeries:
    """`saved` maps each step to the run whose folder holds it. `given` picks some of them."""
    if not (run / CONFIG).is_file():
        raise InputError(f"{run} has no {CONFIG}, so `factcurve run` did not write it. List models' folders.")
    if not saved:
        raise InputError(f"{run} holds no checkpoint. Trace it once it has saved one.")
    absent = sorted(set(given) - {0, *saved})
    if absent:
        raise InputError(
            f"--steps: {run} has no checkpoint at step {absent[0]}, only at {', '.join(map(str, sorted(saved)))}"
        )
    later = [
        Checkpoint(step, f"step-{step}", named_model(str(saved[step] / CHECKPOINTS / f"step-{step}")))
        for step in sorted(saved)
        if not given or step in given
    ]
    return CheckpointSeries([Checkpoint(0, "step-0", starting_model(run)), *later], run)


def _saved(run: Path) -> dict[int, Path]:
    """Return a run's checkpoints. Those of a branch include its parent's, up to the step where they part."""
    saved = dict.fromkeys(checkpoint_steps(run / CHECKPOINTS), run)
    with StoredLog(run / LOG) as log:
        branch, losses = log.meta.get("branch"), log.read("train/loss")
    if not branch:
        return saved
    parent, branch_step = Path(branch["run"]), branch["step"]
    if not (parent / LOG).is_file() or parent.samefile(run):
        return saved
    with StoredLog(parent / LOG) as log:  # another run may have taken the parent's folder since
        if not np.array_equal(log.read("train/loss")[:branch_step], losses[:branch_step]):
            return saved
    inherited = {step: folder for step, folder in _saved(parent).items() if step <= branch_step}
    return inherited | saved
