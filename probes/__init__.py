"""Scoring target spans, and writing and reading the probe log. Reading a log does not import torch."""

from typing import TYPE_CHECKING

from factcurve_core.lazy import lazy_exports

if TYPE_CHECKING:
    from probes.log.types import ProbeLog
    from probes.reading import read_log
    from probes.replies import Replier
    from probes.scoring.scorer import ProbeScorer, Scores

__all__ = ["ProbeLog", "ProbeScorer", "Replier", "Scores", "read_log"]
__getattr__ = lazy_exports(
    __name__,
    {
        "ProbeLog": ".log.types",
        "ProbeScorer": ".scoring.scorer",
        "Replier": ".replies",
        "Scores": ".scoring.scorer",
        "read_log": ".reading",
    },
)
