"""What the analysis will be able to say of a run that has not been made."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis import Analysis, Settings, analyze
from analysis.stats.design import schedule_warnings
from analysis.stats.widths import expected_widths
from fictional_knowledge.schema import list_probes
from probes import read_log
from probes.log.types import regime_named
from probes.measures import MEASURES

if TYPE_CHECKING:
    from injection.plan import Plan

MAX_ROWS = 2_000_000


@dataclass(frozen=True)
class PlannedWidths:
    """The expected full widths of one planned group's 95% intervals; NaN where there will be none."""

    arm: str
    kind: str
    facts: int
    controls: int
    pilot_arm: str
    final_gain: float
    effectivity: float
    difference: float  # of the final gain, between two such arms


def analysis_warnings(plan: "Plan") -> list[str]:
    """Return the warnings of the run's report that follow from its schedule alone."""
    config = plan.config
    if config.train.steps // config.probe.every > MAX_ROWS:
        return [
            f"The log will have over {MAX_ROWS:,} scored steps, too many to check its analysis ahead. "
            "Raise probe.every."
        ]
    probed = {fact for fact in plan.scored_facts if plan.splicer.facts[fact].kinds}
    window, measure = config.analysis.window, MEASURES[config.analysis.measure]
    return [
        *schedule_warnings(plan.splicer.arms, plan.injections, plan.scored_steps(), window, probed, measure)
    ]


def read_pilot(path: Path, measure: Any) -> Analysis:
    return analyze(read_log(path, tokens=False), Settings(measure=measure))


def planned_widths(plan: "Plan", pilot: Analysis) -> tuple[list[PlannedWidths], list[str]]:
    """Return the widths of each injected arm and kind, going by the pilot's likest arm, and any warnings."""
    measure, scored = pilot.measure, set(plan.scored_facts)
    needs_choices = measure.needs == "choices"
    probes = [
        p for p in list_probes(plan.splicer.facts) if p.fact in scored and (p.choices or not needs_choices)
    ]
    if not probes or (measure.needs == "foils" and not plan.config.probe.foils):
        return [], [f"The run scores no {measure.needs or 'probes'}, so it will have no {measure.name}."]
    copies = Counter(injection.fact for injection in plan.injections)
    controls = {
        fact for arm in plan.splicer.arms if regime_named(arm.regime).is_control for fact in arm.facts
    }
    widths, unknown = [], []
    for kind in dict.fromkeys(probe.kind for probe in probes):
        probed = {probe.fact for probe in probes if probe.kind == kind}
        for arm in (arm for arm in plan.splicer.arms if regime_named(arm.regime).injected):
            if not (facts := probed.intersection(arm.facts, copies)):
                continue
            sizes, dose = (
                (len(facts), len(probed & controls)),
                sum(map(copies.__getitem__, facts)) / len(facts),
            )
            candidates = [found for found in expected_widths(pilot, *sizes) if found.kind == kind]
            if not candidates:
                unknown.append(kind)
                continue
            # The spread grows with the gain, so the nearest number of copies counts most.
            like = min(
                candidates,
                key=lambda found: (
                    abs(math.log((pilot.group(found.arm, kind).copies or 1) / dose)),
                    found.regime != arm.regime,
                    found.arm != arm.name,
                ),
            )
            widths.append(
                PlannedWidths(
                    arm.name, kind, *sizes, like.arm, like.final_gain, like.effectivity, like.difference
                )
            )
    order = [arm.name for arm in plan.splicer.arms]
    lacking = f"{pilot.source} has no {measure.name} for these kinds, so their widths are unknown: "
    return (
        sorted(widths, key=lambda row: order.index(row.arm)),
        [lacking + ", ".join(dict.fromkeys(unknown)) + "."] if unknown else [],
    )
