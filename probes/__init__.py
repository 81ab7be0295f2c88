"""Scoring target spans, and writing and reading the probe log. Only scoring imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probes.log import ProbeLog
    from probes.reading import read_log
    from probes.scorer import ProbeScorer, Scores

__all__ = ["ProbeLog", "ProbeScorer", "Scores", "read_log"]
_HOMES = {"ProbeLog": "log", "ProbeScorer": "scorer", "Scores": "scorer", "read_log": "reading"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
