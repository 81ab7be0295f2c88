"""How wide the intervals of a planned run will be, going by a pilot."""

import math
from dataclasses import dataclass

import numpy as np

from analysis.stats.estimates import Error, Estimate, student, welch
from analysis.stats.prepared import Cell
from analysis.stats.run import Analysis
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
    if pilot.prepared is None or not groups:
        raise InputError(
            f"{pilot.source} cannot serve as a pilot: it needs an injected arm of at least 2 facts, 2 control "
            "facts, and a scored step before the first encounter"
        )
    widths = []
    for cell in pilot.prepared.cells(pilot.measure):
        timing, group = cell.timing, groups.get((cell.timing.arm.name, cell.kind))
        if group is None or not group.final_gain.errors:
            continue
        arm, control = _planned_errors(cell, group.final_gain, facts, controls)
        effectivity = math.nan
        if group.peak_step is not None:
            peak = np.minimum(timing.at + group.peak_step, timing.end)
            each = cell.compared.gain(
                cell.compared.changes(timing.baseline[cell.schedules], peak[cell.schedules])
            )
            effectivity = _width(_planned_errors(cell, each, facts, controls)) if each.errors else math.nan
        widths.append(
            Widths(
                group.arm, group.regime, group.kind, _width([arm, control]), effectivity, _width([arm, arm])
            )
        )
    return tuple(widths)


def _planned_errors(cell: Cell, gain: Estimate, facts: int, controls: int) -> list[Error]:
    """The arm's error and the controls', at their planned sizes."""
    assert cell.controls and gain.errors
    errors = []
    for probes, planned in ((cell.probes, facts), (cell.controls, controls)):
        by_cluster, degrees = gain.errors[probes.resampler]
        growth = max(planned, 1) / probes.facts
        errors.append(Error(by_cluster / math.sqrt(growth), np.maximum((degrees + 1) * growth - 1, 0)))
    return errors


def _width(errors: list[Error]) -> float:
    error, degrees = welch(errors)
    return float(2 * error * student(degrees))
