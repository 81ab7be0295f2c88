"""A run's figures as data: one panel a kind of probe, one colour an arm."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from analysis.report.palette import GREY, PALETTE, styles
from analysis.report.types import Chart, Line
from analysis.report.wording import Scale
from analysis.stats import curves
from analysis.stats.estimates import Band, Estimate
from analysis.stats.results import Group
from analysis.stats.run import Analysis
from analysis.threshold.answers import Thresholds
from probes.log.types import EVAL_LOSS, regime_named
from probes.measures import MEASURES, Measure

Panels = dict[str, list[Line]]
BLACK = PALETTE[-1]


def estimates(name: str, x: Iterable[float], points: Sequence[Estimate], **style: Any) -> Line:
    y, low, high = ([getattr(item, part) for item in points] for part in ("value", "low", "high"))
    return Line(name, list(x), y, low=low, high=high, **style)


def _band(name: str, x: Any, band: Band, **style: Any) -> Line:
    return Line(name, x, band.value, low=band.low, high=band.high, **style)


def _level(role: str, x: Any, value: float, dash: str = ":") -> Line:
    """A horizontal line across `x`, such as chance."""
    room = 1 if min(x) == max(x) else 0
    return Line("", [min(x) - room, max(x) + room], [value, value], BLACK, dash=dash, role=role)


def limits(panels: Mapping[str, Sequence[Line]], also: Sequence[float] = ()) -> tuple[float, float]:
    """A range for all panels. An interval counts only so far, or one wide band would flatten every curve."""
    lines = [line for in_panel in panels.values() for line in in_panel]
    values = np.concatenate([also, *(line.y for line in lines)])
    ends = np.concatenate([values, *(end for line in lines for end in (line.low, line.high))])
    values, ends = values[np.isfinite(values)], ends[np.isfinite(ends)]
    if not len(values):
        return 0, 1
    room = 2 * np.ptp(values) or math.inf
    low, high = max(ends.min(), values.min() - room), min(ends.max(), values.max() + room)
    margin = 0.04 * (high - low) or 0.5
    return float(low - margin), float(high + margin)


def _arm_styles(result: Analysis) -> dict[str, dict[str, Any]]:
    if result.log is None:
        return styles(group.arm for group in result.groups)
    controls = {arm.name: {"colour": GREY} for arm in result.log.arms if regime_named(arm.regime).is_control}
    return styles(arm.name for arm in result.log.arms if arm.name not in controls) | controls


def _without_crowded_bands(panels: Panels) -> Panels:
    """The bands of more arms than the palette has colours would hide each other."""
    if len({line.name for lines in panels.values() for line in lines}) <= len(PALETTE) + 2:
        return dict(panels)
    return {title: [line._replace(low=(), high=()) for line in lines] for title, lines in panels.items()}


def _against_steps(
    result: Analysis, panels: Panels, y_label: str, shares: bool, also: Sequence[float]
) -> Chart:
    """Add a row of ticks for each arm's injections, below the curves."""
    log, looks = result.log, _arm_styles(result)
    assert log is not None
    low, high = limits(panels, also)
    arm_of = {fact: arm.name for arm in log.arms for fact in arm.facts}
    steps = defaultdict(set)
    if len(result.arms) <= len(PALETTE):  # more rows would crowd out the curves
        for injection in log.injections:
            steps[arm_of.get(injection.fact)].add(injection.step)
    injected = [arm for arm in result.arms if steps[arm]]
    gap = 0.028 * (high - low)  # between rows of ticks
    floor = low - gap * len(injected)

    marks = [("first and last step of the span", step, ":") for step in result.settings.between or ()]
    if log.meta.get("branch"):
        marks.append(("this stage begins", log.meta["branch"]["step"], "--"))

    for lines in panels.values():
        drawn = {line.name for line in lines}
        for row, arm in enumerate(arm for arm in injected if arm in drawn):
            x = sorted(steps[arm])
            y = [low - gap * row] * len(x)
            lines.append(Line(arm, x, y, looks[arm]["colour"], marker="|", dash="", role="injections"))
        for role, step, dash in marks:
            lines.append(Line("", [step, step], [floor, high], GREY, marker="|", dash=dash, role=role))
    return Chart(_without_crowded_bands(panels), "step", y_label, percent=shares, limits=(floor, high))


def _against_counts(
    panels: Panels, x_label: str, y_label: str, shares: bool, ticks: Sequence[float]
) -> Chart:
    """For copies or spacings: a logarithmic axis with a tick at each one that was tested."""
    span = limits(panels, [0])
    return Chart(dict(panels), x_label, y_label, log_x=True, percent=shares, limits=span, ticks=ticks)


def _peak_mark(group: Group, statistic: str, colour: str) -> list[Line]:
    """The value after the last encounter, which the verdicts rest on."""
    if group.peak_read_at is None or not group.get(statistic).known:
        return []
    look = {"colour": colour, "dash": "", "marker": "D", "role": "after the last encounter"}
    return [estimates(group.arm, [sum(group.peak_read_at) / 2], [group.get(statistic)], **look)]


def levels(result: Analysis, measure: Measure) -> Chart | None:
    panels: Panels = defaultdict(list)
    marks: Panels = defaultdict(list)
    chances: dict[str, dict[float, Line]] = defaultdict(dict)
    looks, scale = _arm_styles(result), Scale.of(result, measure)
    every = (*result.curves, *result.leakage_curves)
    for curve in (curve for curve in every if curve.group.measure is measure):
        group = curve.group
        look = looks[group.arm] | ({} if len(curve.steps) > 1 else {"dash": "", "marker": "o"})
        panels[group.kind].append(_band(group.arm, curve.steps, curve.level, **look))
        marks[group.kind] += _peak_mark(group, "peak", look["colour"])
        if not math.isnan(group.chance):
            chances[group.kind][round(group.chance, 3)] = _level("chance", curve.steps, group.chance)
    for kind, lines in panels.items():
        lines += [*chances[kind].values(), *marks[kind]]
    if not panels:
        return None
    return _against_steps(result, panels, scale.level_label, scale.is_share, [0] if scale.is_share else [])


def gain(result: Analysis, measure: Measure) -> Chart | None:
    panels: Panels = defaultdict(list)
    looks, scale = _arm_styles(result), Scale.of(result, measure)
    taught = [curve for curve in result.curves if curve.group.measure is measure and curve.group.taught]
    net = any(curve.gain for curve in taught)
    for curve in taught:
        group, band = curve.group, curve.gain if net else curve.change
        if len(curve.steps) > 1 and band:
            panels[group.kind].append(_band(group.arm, curve.steps, band, **looks[group.arm]))
            panels[group.kind] += _peak_mark(group, "peak_gain", looks[group.arm]["colour"])
    label = f"{'net gain' if net else 'change'} in {scale.level_label}"
    return _against_steps(result, panels, label, scale.is_share, [0]) if panels else None


def lead(result: Analysis) -> Chart | None:
    panels: Panels = defaultdict(list)
    looks = _arm_styles(result)
    for update in result.updates:
        # An arm that replaces facts of several others has a panel for each.
        several = len({other.replaces for other in result.updates if other.arm == update.arm}) > 1
        title = f"{update.kind}, against {update.replaces}" if several else update.kind
        panels[title].append(_band(update.arm, update.steps, update.curve, **looks[update.arm]))
    return _against_steps(result, panels, "lead of the new answer (nats)", False, [0]) if panels else None


def leakage(result: Analysis) -> Chart | None:
    return levels(result, result.leakage[0].measure) if result.leakage else None


def forest(
    cells: Iterable[tuple[str, str, str, Estimate]], label: str, percent: bool, shared: bool = True
) -> Chart | None:
    """Draw (panel, row, series, estimate) cells, the series side by side in each row."""
    known = [cell for cell in cells if cell[3].known]
    rows = list(dict.fromkeys(row for _, row, _, _ in known))
    series = list(dict.fromkeys(name for _, _, name, _ in known))
    points: dict[tuple[str, str], dict[float, Estimate]] = defaultdict(dict)
    for panel, row, name, item in known:
        points[panel, name][rows.index(row) + 0.7 * ((series.index(name) + 0.5) / len(series) - 0.5)] = item
    panels: Panels = defaultdict(list)
    looks = styles(series)
    for (panel, name), by_place in points.items():
        panels[panel].append(estimates(name, by_place, list(by_place.values()), dash="", **looks[name]))
    span = limits(panels, [0]) if shared else None
    return Chart(dict(panels), "", label, percent=percent, rows=rows, limits=span) if known else None


def final_gain(result: Analysis) -> Chart | None:
    scale = Scale.of(result)
    cells = ((group.kind, group.arm, "", group.final_gain) for group in result.groups)
    return forest(cells, f"{scale.final_gain} in {scale.level_label}, net of controls", scale.is_share)


def effectivity(result: Analysis) -> Chart | None:
    sides = {
        "corrected_effectivity": "corrected",
        "effectivity": "uncorrected",
        "control_effectivity": "controls",
    }
    cells = ((g.kind, g.arm, name, g.get(metric)) for g in result.groups for metric, name in sides.items())
    return forest(cells, f"gain from one encounter ({Scale.of(result).unit})", False)


def encounters(result: Analysis) -> Chart | None:
    groups = [group for group in result.groups if sum(e.known for e in group.raw.per_encounter) > 1]
    looks, corrected = _arm_styles(result), all(group.corrected for group in groups)
    panels: Panels = defaultdict(list)
    for group in groups:
        gains = (group.corrected if corrected and group.corrected else group.raw).per_encounter
        panels[group.kind].append(estimates(group.arm, range(1, len(gains) + 1), gains, **looks[group.arm]))
    label = f"{'corrected ' if corrected else ''}effectivity ({Scale.of(result).unit})"
    return (
        Chart(_without_crowded_bands(panels), "encounter", label, limits=limits(panels, [0]))
        if panels
        else None
    )


def retainability(result: Analysis, corrected: bool, weight_decay: bool) -> Chart | None:
    panels: Panels = defaultdict(list)
    looks = _arm_styles(result)
    for group in result.groups:
        metrics = group.corrected if corrected else group.raw
        if metrics is None or metrics.retention is None:
            continue
        fit = metrics.retention
        # The interval is known at round values of t, and its width is carried between them.
        at = estimates("", fit.at, list(fit.at.values()), colour="")
        low, high = (
            fit.values + np.interp(np.log(fit.t), np.log(at.x), np.subtract(end, at.y)) if fit.at else ()
            for end in (at.low, at.high)
        )
        colour, ends = looks[group.arm]["colour"], fit.t[[0, -1]]
        fitted = fit.intercept.value - fit.decay_constant.value * np.log10(ends)
        panels[group.kind] += [
            Line(group.arm, fit.t, fit.values, low=low, high=high, **looks[group.arm]),
            Line(group.arm, ends, fitted, colour, dash="--", role="fitted line"),
        ]
        left = curves.weight_decay(result.log, group, fit.t) if weight_decay else None
        if left is not None:
            panels[group.kind].append(
                Line(group.arm, fit.t, left, colour, dash=":", role="weight decay alone")
            )
    bottom, top = limits(panels, [0, 1])
    if not panels:
        return None
    label = "corrected retainability" if corrected else "retainability"
    span = max(bottom, -1), min(top, 2)
    return Chart(_without_crowded_bands(panels), "steps after the last peak", label, log_x=True, limits=span)


def doses(result: Analysis) -> Chart | None:
    if not result.doses:
        return None
    panels: Panels = defaultdict(list)
    scale, first = Scale.of(result), result.doses[0]
    looks = styles(series.regime for series in result.doses)
    chances = {group.kind: group.chance for group in result.groups if not math.isnan(group.chance)}
    ticks = sorted({point.copies for series in result.doses for point in series.points} - {0})
    for series in result.doses:
        look, shown = looks[series.regime], [point for point in series.points if point.copies]
        panels[series.kind] += [
            estimates(series.regime, [p.copies for p in shown], [p.value for p in shown], dash="", **look),
            _band(series.regime, series.copies, series.fitted, colour=look["colour"]),
            _level("level sought", ticks, series.level, "--"),
        ]
        if series.kind in chances:
            panels[series.kind].append(_level("chance", ticks, chances[series.kind]))
        for point in series.points:
            if not point.copies and series.quantity != "gain":  # the controls; their net gain is 0
                panels[series.kind].append(
                    estimates(point.arm, [ticks[0], ticks[-1]], [point.value] * 2, colour=GREY)
                )
    label = {"level": "final", "gain": "final net gain in", "change": "final change in"}[first.quantity]
    label += f" {scale.level_label}"
    return _against_counts(panels, "copies of each fact", label, scale.is_share, ticks)


def sweep(result: Analysis, thresholds: Thresholds | None) -> Chart | None:
    if thresholds is None or not thresholds.sweeps:
        return None
    panels: Panels = defaultdict(list)
    fair = {one.regime for one in thresholds.sweeps if one.comparable}
    sweeps = [one for one in thresholds.sweeps if one.comparable or one.regime not in fair]
    counted = len({one.times for one in sweeps}) > 1
    names = [f"{one.regime}, {one.times} times" if counted and one.times else one.regime for one in sweeps]
    looks = styles(names)
    for name, one in zip(names, sweeps, strict=True):
        x, look = [point.interval for point in one.points], looks[name]
        predicted = [point.predicted.value for point in one.points]
        panels[one.kind] += [
            estimates(name, x, [point.measured for point in one.points], dash="", **look),
            Line(name, x, predicted, look["colour"], dash="--", role="predicted"),
        ]
    ticks = sorted({point.interval for one in sweeps for point in one.points})
    for lines in panels.values():
        lines.append(_level("counts as learned", ticks, thresholds.gain))
    scale = Scale.of(result, MEASURES[thresholds.measure])
    label = f"{scale.name} left" if scale.is_share else f"gain left in {scale.level_label}"
    return _against_counts(panels, "spacing in steps", label, scale.is_share, ticks)


def loss(result: Analysis) -> Chart | None:
    log = result.log
    if log is None:
        return None
    panels: Panels = defaultdict(list)
    for column, name, colour in (
        ("loss", "whole batch", PALETTE[4]),
        ("background_loss", "background", BLACK),
    ):
        if len(log.train.get(column, ())) == len(log.train.get("step", [0])) > 0:
            panels["training loss"].append(Line(name, log.train["step"], log.train[column], colour))
    held_out = log.measurements.get(EVAL_LOSS)
    if held_out:
        panels["held-out loss"].append(Line("held-out text", *held_out, PALETTE[0], marker="o"))
    return Chart(dict(panels), "step", "nats per token") if panels else None


def measurements(result: Analysis) -> Chart | None:
    """Draw each measurement of up to as many numbers as there are colours, one line a number."""
    panels = {
        name: [
            Line(f"index {number}" if values[0].size > 1 else "", steps, line, PALETTE[number], marker="o")
            for number, line in enumerate(values.reshape(len(steps), -1).T)
        ]
        for name, (steps, values) in (result.log.measurements if result.log else {}).items()
        if name != EVAL_LOSS and values[0].size <= len(PALETTE)
    }
    return Chart(panels, "step", "") if panels else None
