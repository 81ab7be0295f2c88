"""The files of a run's folder. No torch."""

import re
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from injection.config import RunConfig
from injection.migration import migrated_meta
from probes.log.store import StoredLog

LOG, CONFIG, REPORT = "log.h5", "config.resolved.yaml", "report"
CHECKPOINTS = "checkpoints"  # their folder, in that of a run or of a study's unit


def stored_meta(folder: Path) -> dict[str, Any]:
    """Return what the run in `folder` recorded of itself, its `config` included; nothing if there is no log."""
    if not (folder / LOG).is_file():
        return {}
    with StoredLog(folder / LOG) as log:
        if "config" not in log.meta or "trace" in log.meta:
            raise InputError(f"{log.path} was not written by `factcurve run`. Choose another folder.")
        return migrated_meta(log.meta)


def earlier_folder(config: RunConfig) -> Path:
    """Return the folder whose log a run goes on with: its own, or the parent's until a branch has one."""
    if config.branch and not (config.out / LOG).exists():
        return config.branch.run
    return config.out


def checkpoint_steps(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in names if match)


def protected_steps(folder: Path) -> list[int]:
    """Return the steps of the checkpoints that a run has ever ended with. Extending it deletes none of them."""
    if not (folder / LOG).is_file():
        return []
    present = checkpoint_steps(folder / CHECKPOINTS)
    with StoredLog(folder / LOG) as log:
        if log.status == "finished":
            return present
        return [step for step in present if step in log.meta.get("protected_checkpoints", ())]
