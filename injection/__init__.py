"""Corpora, the injection schedule, splicing, the training loop and hooks for other trainers."""

import importlib
from typing import TYPE_CHECKING, Any

from fictional_knowledge.errors import RunStopped

if TYPE_CHECKING:
    from injection.config import load_config
    from injection.logger import ProbeLogger
    from injection.runs import run
    from injection.splicer import Splicer

__all__ = ["ProbeLogger", "RunStopped", "Splicer", "load_config", "run"]
_HOMES = {
    "ProbeLogger": "logger",
    "Splicer": "splicer",
    "load_config": "config",
    "run": "runs",
}


def __getattr__(name: str) -> Any:  # so that reading a schedule or a corpus does not import torch
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
