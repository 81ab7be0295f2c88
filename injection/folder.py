"""The files of a run's folder. No torch."""

from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from injection.config import RunConfig
from probes.log.store import StoredLog

LOG, CONFIG, REPORT = "log.h5", "config.resolved.yaml", "report"


def stored_meta(folder: Path) -> dict[str, Any]:
    """Return what the run in `folder` recorded of itself, its `config` included; nothing if there is no log."""
    if not (folder / LOG).is_file():
        return {}
    with StoredLog(folder / LOG) as log:
        if "config" not in log.meta:
            raise InputError(f"{log.path} was not written by `factcurve run`. Choose another folder.")
        return log.meta


def earlier_folder(config: RunConfig) -> Path:
    """Return the folder whose log a run goes on with: its own, or the parent's until a branch has one."""
    if config.branch and not (config.out / LOG).exists():
        return config.branch.run
    return config.out
