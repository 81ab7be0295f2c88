"""What the analysis will be able to say of a run that has not been made."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from analysis import Analysis, Settings, analyze
from analysis.stats.design import schedule_warnings
from analysis.stats.settings import PAPER_WINDOW
from analysis.stats.widths import Widths, expected_widths
from factcurve_core.errors import InputError
from fictional_knowledge.schema import list_probes
from probes import read_log
from probes.log.types import Arm, ProbeLog, regime_named
from probes.measures import MEASURES

if TYPE_CHECKING:
    from injection.plan import Plan

MAX_ROWS = 2_000_000
# How far a pilot may be from the planned run: in its learning rate and batch, and in an arm's copies.
MAX_SETTING_RATIO = 1.25
MAX_DOSE_RATIO = 3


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


def read_pilot(path: Path, measure: str, plan: "Plan") -> Analysis:
    """Analyse a pilot as the planned run will be analysed. Refuse one that cannot speak for that run."""
    log, window = read_log(path, tokens=False), plan.config.analysis.window or PAPER_WINDOW
    # A share has no maximum, so no window.
    differences = _pilot_differences(log, plan, 0 if MEASURES[measure].is_share else window)
    if differences:
        raise InputError(
            f"--like: {path} cannot speak for this run: {'; '.join(differences)}. "
            "Make a pilot from this run's config, with fewer facts."
        )
    return analyze(log, Settings(measure=measure, window=window))


def _pilot_differences(log: ProbeLog, plan: "Plan", window: int) -> list[str]:
    """Return the differences that change how much a copy of a passage teaches, as far as the log records them."""
    from injection.pretrained import tokenizer_hash  # only now, as it brings in torch

    model, train, meta = plan.config.model, plan.config.train, log.meta
    differences = []
    name, revision = meta.get("model", model.name), meta.get("revision", model.revision)
    # A pilot from another machine has the model's folder under another path.
    moved = Path(name).is_absolute() and not Path(name).exists() and Path(name).name == Path(model.name).name
    tokenizer = meta.get("hashes", {}).get("tokenizer")
    if (name != model.name and not moved) or revision != model.revision:
        differences.append(f"its model is {name}" + (f" at revision {revision}" if revision else ""))
    elif tokenizer and tokenizer != tokenizer_hash(plan.splicer.tokenizer):
        differences.append("it has another tokenizer")

    sizes: dict[str, tuple[float | None, float]] = {}  # the pilot's, and the run's
    sizes["tokens per step"] = (log.tokens_per_step, train.batch_size * train.seq_len)
    rates = log.train.get("lr", np.empty(0))
    if np.isfinite(rates).any():
        steps = np.linspace(plan.config.branch_step, train.steps - 1, 1000).round()
        first = (meta.get("branch") or {}).get("step", 0)
        sizes["peak learning rate"] = (
            np.nanmax(rates[first:]),
            max(train.lr_at(int(step)) for step in steps),
        )
    for what, (piloted, planned) in sizes.items():
        if piloted is not None and max(piloted, planned) > MAX_SETTING_RATIO * min(piloted, planned):
            differences.append(f"it has {piloted:.4g} for the {what}, and the run {planned:.4g}")

    if log.injections and plan.injections:
        followed = int(log.steps[-1]) - min(injection.step for injection in log.injections)
        needed = min(window, train.steps - min(injection.step for injection in plan.injections))
        if followed < needed:
            differences.append(
                f"it ends {followed} steps after its first injection, within the run's analysis.window of {window}"
            )
    return differences


def planned_widths(plan: "Plan", pilot: Analysis) -> tuple[list[PlannedWidths], list[str]]:
    """Return the widths of each injected arm and kind, going by the pilot's most similar arm, and any warnings."""
    measure, scored = pilot.measure, set(plan.scored_facts)
    needs_choices = measure.needs == "choices"
    probes = [
        p for p in list_probes(plan.splicer.facts) if p.fact in scored and (p.choices or not needs_choices)
    ]
    is_off = {"foils": not plan.config.probe.foils, "replies": not plan.config.probe.replies}
    if not probes or is_off.get(measure.needs or ""):
        return [], [f"The run scores no {measure.needs or 'probes'}, so it will have no {measure.name}."]
    copies = Counter(injection.fact for injection in plan.injections)
    controls = {
        fact for arm in plan.splicer.arms if regime_named(arm.regime).is_control for fact in arm.facts
    }
    widths, unknown = [], []
    for kind in dict.fromkeys(probe.kind for probe in probes):
        probed = {probe.fact for probe in probes if probe.kind == kind}
        for arm in plan.splicer.arms:
            facts = probed.intersection(arm.facts, copies)
            if not facts or not regime_named(arm.regime).injected:
                continue
            sizes = len(facts), len(probed & controls)
            dose = sum(copies[fact] for fact in facts) / len(facts)
            similar = _most_similar(pilot, expected_widths(pilot, *sizes), arm, kind, dose)
            if similar is None:
                unknown.append(f"{arm.name} ({kind})")
                continue
            widths.append(
                PlannedWidths(
                    arm.name,
                    kind,
                    *sizes,
                    similar.arm,
                    similar.final_gain,
                    similar.effectivity,
                    similar.difference,
                )
            )
    order = [arm.name for arm in plan.splicer.arms]
    widths.sort(key=lambda row: order.index(row.arm))
    if not unknown:
        return widths, []
    lacking = (
        f"{pilot.source} has no arm with the {measure.name} of the same kind of probe and a number of copies "
        f"within a factor of {MAX_DOSE_RATIO}, so these widths are unknown: {', '.join(unknown)}."
    )
    if not widths:
        raise InputError(f"--like: {lacking} Make a pilot from this run's config, with fewer facts.")
    return widths, [lacking]


def _most_similar(
    pilot: Analysis, candidates: Sequence[Widths], arm: Arm, kind: str, dose: float
) -> Widths | None:
    """The spread between facts grows with the gain, so the nearest number of copies counts most."""

    def dose_ratio(widths: Widths) -> float:
        copies = pilot.group(widths.arm, kind).copies or 1
        return max(copies / dose, dose / copies)

    near = [widths for widths in candidates if widths.kind == kind and dose_ratio(widths) <= MAX_DOSE_RATIO]
    return min(
        near,
        key=lambda widths: (dose_ratio(widths), widths.regime != arm.regime, widths.arm != arm.name),
        default=None,
    )
