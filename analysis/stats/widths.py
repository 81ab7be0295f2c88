"""How wide the intervals of a planned run will be, going by a pilot."""

import math
from dataclasses import dataclass

import numpy as np

from analysis.stats.changes import final_changes, read_changes, standard_errors, student
from analysis.stats.prepared import PreparedLog
from analysis.stats.raw import Probes
from analysis.stats.results import Analysis
from factcurve_core.errors import InputError


@dataclass(frozen=True)
class Widths:
    """The expected high minus low of 95% intervals, for an arm like one of the pilot's. NaN where there is none."""

    arm: str
    regime: str
    kind: str
    final_gain: float
    effectivity: float  # corrected
    difference: float  # in final gain, between two such arms


def expected_widths(pilot: Analysis, facts: int, controls: int) -> tuple[Widths, ...]:
    """For arms of so many facts and so many controls, which differ among themselves as the pilot's did."""
    groups = {(group.arm, group.kind): group for group in pilot.groups if group.final_gain.known}
    if pilot.log is None or not groups:
        raise InputError(
            f"{pilot.source} cannot serve as a pilot: it needs an injected arm of at least 2 facts, 2 control "
            "facts, and a scored step before the first encounter"
        )
    prepared, found = PreparedLog(pilot.log, pilot.settings), []
    for timing, kind, probes, others in prepared.cells(pilot.settings.measure):
        if not others or not (group := groups.get((timing.arm.name, kind))):
            continue
        final = final_changes(probes, others, timing, prepared.clock)
        arm = _width(probes, final.net, facts)
        whole, effectivity = math.hypot(arm, _width(others, final.control, controls)), math.nan
        if group.peak_step is not None:
            peak = np.minimum(timing.at + group.peak_step, timing.end)
            each = read_changes(probes, others, timing, prepared.clock, timing.baseline, peak)
            effectivity = math.hypot(_width(probes, each.net, facts), _width(others, each.control, controls))
        found.append(Widths(group.arm, group.regime, kind, whole, effectivity, math.sqrt(2) * arm))
    return tuple(found)


def _width(probes: Probes, values: np.ndarray, facts: int) -> float:
    errors, seen = standard_errors(probes, values[:, None])
    return float(2 * student(facts) * errors[0] * math.sqrt(seen[0] / max(facts, 1)))
