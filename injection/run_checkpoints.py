"""Finding the checkpoint of a run that a path means."""

import re
from dataclasses import dataclass
from pathlib import Path

from factcurve_core.errors import InputError
from factcurve_core.settings import read_settings, validate
from injection.config import ModelConfig
from injection.folder import CHECKPOINTS, CONFIG, checkpoint_steps


@dataclass(frozen=True)
class RunCheckpoint:
    folder: Path  # the run's
    step: int


def starting_model(folder: Path) -> ModelConfig:
    """Return the model that a run began with. Its corpus and its facts need not be on this machine."""
    config = folder / CONFIG
    return validate(ModelConfig, read_settings(config).get("model"), f"{config}: model", folder)


def checkpoint_of(folder: Path, step: int | None = None) -> RunCheckpoint:
    """Return a run's checkpoint at `step`, or its latest."""
    steps = checkpoint_steps(folder / CHECKPOINTS)
    if not steps:
        raise InputError(f"{folder} holds no checkpoint. Give the `out` folder of a run that has saved one.")
    if step is not None and step not in steps:
        raise InputError(f"{folder} has no checkpoint at step {step}, only at {', '.join(map(str, steps))}")
    return RunCheckpoint(folder, steps[-1] if step is None else step)


def find_checkpoint(path: Path) -> RunCheckpoint | None:
    """Return what a run's folder, its `checkpoints` or one `step-N` in that means; None for any other path."""
    path = path.resolve() if path.is_symlink() and not _is_run(path.parent.parent) else path.absolute()
    if (path / "config.json").exists():
        return None
    match = re.fullmatch(r"step-(\d+)", path.name)
    if match and path.parent.name == CHECKPOINTS and _is_run(path.parent.parent):
        return checkpoint_of(path.parent.parent, int(match[1]))
    folder = path.parent if path.name == CHECKPOINTS else path
    return checkpoint_of(folder) if _is_run(folder) else None


def _is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and not (folder / "study.json").exists()
