"""Measure how language models learn and forget facts during training.

This one import is all that a script or a notebook needs. Each name is loaded when it is first used.
"""

from typing import TYPE_CHECKING

from factcurve_core.lazy import lazy_exports

if TYPE_CHECKING:
    from analysis import Settings, analyze, compare, figures, find_thresholds, to_frames, write_report
    from factcurve_core.errors import InputError
    from fictional_knowledge import Cloze, Fact, biography_facts, load_facts, save_facts, template_facts
    from injection import ProbeLogger, Splicer, run
    from probes import ProbeScorer, read_log

__all__ = [
    "Cloze",
    "Fact",
    "InputError",
    "ProbeLogger",
    "ProbeScorer",
    "Settings",
    "Splicer",
    "analyze",
    "biography_facts",
    "compare",
    "figures",
    "find_thresholds",
    "load_facts",
    "read_log",
    "run",
    "save_facts",
    "template_facts",
    "to_frames",
    "write_report",
]
_NAMES = {
    "fictional_knowledge": "Cloze Fact InputError biography_facts load_facts save_facts template_facts",
    "injection": "ProbeLogger Splicer run",
    "probes": "ProbeScorer read_log",
    "analysis": "Settings analyze compare figures find_thresholds to_frames write_report",
}
__getattr__ = lazy_exports(__name__, {name: home for home, names in _NAMES.items() for name in names.split()})
