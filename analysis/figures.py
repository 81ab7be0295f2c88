"""The figures of an analysis and of a comparison. Kinds differ in marker as well as in colour."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from analysis.bootstrap import estimate, nanmean
from analysis.comparison import Comparison
from analysis.corrected import by_fact
from analysis.drawing import GREY, PALETTE, WIDTH, Drawn, log_x, render, report_style, shorten
from analysis.results import Analysis, Estimate, Group, Metrics
from analysis.study import Study
from analysis.threshold import Thresholds
from analysis.timing import NEVER, Timing
from analysis.wording import unit
from fictional_knowledge.schema import KINDS

COLOURS, MARKERS = dict(zip(KINDS, PALETTE, strict=False)), dict(zip(KINDS, "os^", strict=True))


def _panels(titles: Sequence[str], x: str, y: str, share_y: bool = True) -> tuple[Figure, list[Axes]]:
    columns = 2 if len(titles) == 4 else min(3, len(titles))
    rows = -(-len(titles) // columns)
    figure = Figure((WIDTH if columns > 1 else 5, 0.5 + 2.1 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)
    for number, (panel, title) in enumerate(zip(axes, titles, strict=False)):
        panel.set(title=shorten(title), xlabel=x, ylabel="" if number % columns else y)
        panel.axhline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
    for spare in axes[len(titles) :]:
        spare.set_visible(False)
    return figure, axes[: len(titles)]


def _legend(figure: Figure, kinds: Sequence[str], **others: dict[str, Any]) -> None:
    styles: dict[str, Any] = {
        kind: {"color": COLOURS[kind], "marker": MARKERS[kind]} for kind in KINDS if kind in kinds
    }
    styles |= {name: {"color": GREY} | style for name, style in others.items()}
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(
        handles, list(styles), loc="outside upper center", ncols=6 if figure.get_figwidth() == WIDTH else 3
    )


def _points(panel: Axes, x: Any, found: Sequence[Estimate], **style: Any) -> None:
    value, low, high = np.array([(item.value, item.low, item.high) for item in found]).T
    errors = np.nan_to_num([value - low, high - value], posinf=0)
    panel.errorbar(x, value, errors, elinewidth=0.8, linestyle=style.pop("linestyle", "none"), **style)


def _band(panel: Axes, x: Any, found: Sequence[Estimate], colour: str) -> None:
    low, high = [item.low for item in found], [item.high for item in found]
    panel.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)


def _arms(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(group.arm for group in groups))


def _draw_gain(panel: Axes, study: Study, timing: Timing, kind: str) -> None:
    probes, controls = study.probes(timing, kind), study.probes(None, kind)
    if not probes or not (facts := by_fact(probes)):
        return
    clock, starts = study.clock, timing.at[:, :1]
    offsets = (
        clock.steps[(clock.steps >= starts.min()) & (clock.steps <= clock.last - np.ptp(starts))]
        - starts.min()
    )
    if not len(offsets):
        return
    x, schedules = offsets + starts.min(), timing.schedules(facts.numbers)
    gains = clock.read(facts.series, starts[schedules] + offsets) - clock.read(
        facts.series, timing.baseline[schedules, :1]
    )
    mean = nanmean(gains, 0, facts.weights[:, None])
    panel.plot(x, mean, color=COLOURS[kind], marker=MARKERS[kind], markevery=[len(x) - 1])
    some = slice(None, None, -(-len(x) // 500))
    _band(panel, x[some], [estimate(draws) for draws in facts.mean(gains[:, some]).T], COLOURS[kind])
    if controls and (others := by_fact(controls)):
        drift = nanmean(others.series, 0, others.weights[:, None])[None]
        moved = [
            clock.read(drift, starts[s] + offsets) - clock.read(drift, timing.baseline[s, :1])
            for s in schedules
        ]
        panel.plot(x, nanmean(np.vstack(moved), 0), color=COLOURS[kind], linestyle=":", linewidth=0.8)


def gain_figure(result: Analysis) -> Figure | None:
    if result.log is None or not result.groups:
        return None
    study = Study(result.log, result.settings)
    figure, axes = _panels([timing.arm.name for timing in study.timings], "step", f"gain ({unit(result)})")
    for panel, timing in zip(axes, study.timings, strict=True):
        for kind in study.kinds:
            _draw_gain(panel, study, timing, kind)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        first = timing.at[timing.at[:, 0].argmin()]
        marks: Any = {"transform": panel.get_xaxis_transform(), "color": GREY, "linewidth": 0.5, "alpha": 0.5}
        panel.vlines(first[first != NEVER], 0, 1, zorder=0, **marks)
    controls = {"controls": {"linestyle": ":"}} if any(group.control for group in result.groups) else {}
    _legend(figure, study.kinds, **controls, injection={"linestyle": "none", "marker": "|", "markersize": 8})
    return figure


def retainability_figure(result: Analysis, side: str) -> Figure | None:
    fits = [(g, fit) for g in result.groups if (fit := (getattr(g, side) or Metrics()).retention)]
    if not fits:
        return None
    arms = _arms([group for group, _ in fits])
    label = "corrected retainability" if side == "corrected" else "retainability"
    figure, axes = _panels(arms, "t, steps after the last peak", label)
    for group, fit in fits:
        panel, colour = axes[arms.index(group.arm)], COLOURS[group.kind]
        faint = 0.35 if group.distinguishable is False else 1
        panel.plot(fit.t, fit.values, color=colour, marker=MARKERS[group.kind], markevery=[0], alpha=faint)
        _band(panel, list(fit.at), list(fit.at.values()), colour)
        line = fit.intercept.value - fit.decay_constant.value * np.log10(fit.t[[0, -1]])
        panel.plot(fit.t[[0, -1]], line, color=colour, linestyle="--", linewidth=0.8, alpha=faint)
        log_x(panel)
    # One group's wide band should not flatten all the curves.
    values = np.concatenate([fit.values for _, fit in fits])
    axes[0].set_ylim(max(-2, min(0, values.min()) - 0.1), min(3, max(1, values.max()) + 0.2))
    _legend(figure, [group.kind for group, _ in fits], fit={"linestyle": "--"})
    return figure


def effectivity_figure(result: Analysis) -> Figure | None:
    groups = [group for group in result.groups if group.raw.effectivity.known]
    if not groups:
        return None
    sides = {
        "effectivity": "paper's",
        "control_effectivity": "controls",
        "corrected_effectivity": "corrected",
    }
    sides = {metric: name for metric, name in sides.items() if any(g.get(metric).known for g in groups)}
    arms = _arms(groups)
    figure, axes = _panels(arms, "", f"effectivity ({unit(result)})")
    for group in groups:
        panel, x = axes[arms.index(group.arm)], np.arange(len(sides)) + 0.2 * (KINDS.index(group.kind) - 1)
        _points(
            panel, x, [group.get(m) for m in sides], color=COLOURS[group.kind], marker=MARKERS[group.kind]
        )
        panel.set_xticks(range(len(sides)), list(sides.values()))
        panel.set_xlim(-0.5, len(sides) - 0.5)
    _legend(figure, [group.kind for group in groups])
    return figure


def encounters_figure(result: Analysis) -> Figure | None:
    groups = [group for group in result.groups if len(group.raw.per_encounter) > 1]
    if not groups:
        return None
    arms, corrected = _arms(groups), all(group.corrected for group in groups)
    figure, axes = _panels(arms, "encounter", f"{'corrected ' * corrected}effectivity\n({unit(result)})")
    for group in groups:
        found = (group.corrected if corrected and group.corrected else group.raw).per_encounter
        panel, x = (
            axes[arms.index(group.arm)],
            np.arange(1, len(found) + 1) + 0.12 * (KINDS.index(group.kind) - 1),
        )
        _points(panel, x, found, color=COLOURS[group.kind], marker=MARKERS[group.kind], linestyle="-")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _legend(figure, [group.kind for group in groups])
    return figure


def sweep_figure(result: Analysis, found: Thresholds) -> Figure | None:
    if not found.sweeps:
        return None
    regimes = list(dict.fromkeys(sweep.regime for sweep in found.sweeps))
    figure, axes = _panels(regimes, "interval, steps", f"gain left ({unit(result)})")
    for sweep in found.sweeps:
        panel, colour = axes[regimes.index(sweep.regime)], COLOURS[sweep.kind]
        x = np.array([point.interval for point in sweep.points])
        beside = x * 1.03 ** (KINDS.index(sweep.kind) - 1)
        _points(
            panel,
            beside,
            [point.measured for point in sweep.points],
            color=colour,
            marker=MARKERS[sweep.kind],
        )
        panel.plot(x, [point.predicted.value for point in sweep.points], color=colour, linestyle="--")
        panel.axhline(found.gain, color=GREY, linestyle=":")
        log_x(panel, x.tolist())
    _legend(figure, [s.kind for s in found.sweeps], predicted={"linestyle": "--"}, learned={"linestyle": ":"})
    return figure


def loss_figure(result: Analysis) -> Figure | None:
    train = result.log.train if result.log else {}
    names = [
        name
        for name in ("loss", "background_loss")
        if len(train.get(name, ())) == len(train.get("step", [0])) > 0
    ]
    if not names:
        return None
    figure = Figure((5, 2.2), layout="constrained")
    panel = figure.subplots()
    for name, colour in zip(names, (PALETTE[4], PALETTE[6]), strict=False):
        panel.plot(train["step"], train[name], color=colour, linewidth=0.7, label=name.replace("_", " "))
    panel.set(xlabel="step", ylabel="nats a token")
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def analysis_figures(result: Analysis, found: Thresholds) -> list[Drawn]:
    plans: dict[str, tuple[Callable[[], Figure | None], str]] = {
        "gain": (
            lambda: gain_figure(result),
            "Mean change in log probability since a fact's first encounter, with 95% bands. Staggered facts are "
            "shifted onto the first fact's steps, and the controls are read on the same steps.",
        ),
        "effectivity": (
            lambda: effectivity_figure(result),
            "The gain from one encounter, with 95% intervals. The controls show what noise and drift alone give.",
        ),
        "encounters": (
            lambda: encounters_figure(result),
            "Effectivity at each encounter, with 95% intervals.",
        ),
        "retainability": (
            lambda: retainability_figure(result, "raw"),
            "The share of the gain that is left, as the paper defines it, with 95% bands and the fitted line. A "
            "faint curve cannot be told from its controls.",
        ),
        "retainability-corrected": (
            lambda: retainability_figure(result, "corrected"),
            "The share of the gain that is left, net of drift and of the bias of a maximum.",
        ),
        "sweep": (
            lambda: sweep_figure(result, found),
            "The gain left one interval after the last encounter: measured, and predicted from one arm.",
        ),
        "loss": (
            lambda: loss_figure(result),
            "Training loss. If the background's moves much, so does every probe.",
        ),
    }
    with report_style():
        return [
            render(name, caption, figure) for name, (draw, caption) in plans.items() if (figure := draw())
        ]


def comparison_figure(found: Comparison, time_unit: str) -> list[Drawn]:
    if not found.groups:
        return []
    corrected = all(group.distinguishable is not None for group in found.groups)
    metrics = {"effectivity": "effectivity", "decay_constant": "decay constant"}
    metrics[f"x_intercept_log10_{time_unit}"] = f"x-intercept, log₁₀ {time_unit}"
    measured = {name for group in found.groups for name, item in group.metrics.items() if item.known}
    metrics = {
        m: title for m, title in metrics.items() if measured & {m, f"corrected_{m}"} or m == "effectivity"
    }
    rows = list(dict.fromkeys((group.arm, group.kind) for group in found.groups))
    labels, sides = [setup.label for setup in found.setups], ["", "corrected_"] if corrected else [""]
    with report_style():
        height = len(sides) * (0.7 + len(rows) * max(0.2, 0.08 * len(labels))) + 0.4
        figure = Figure((WIDTH, height), layout="constrained")
        axes = figure.subplots(len(sides), len(metrics), sharey=True, squeeze=False)
        styles: list[Any] = [
            {"color": PALETTE[n % 7], "marker": "os^Dv"[n % 5], "linestyle": "none"}
            for n in range(len(labels))
        ]
        for side, panels in zip(sides, axes, strict=True):
            for panel, (metric, title) in zip(panels, metrics.items(), strict=True):
                values, lows = [], []
                for group in found.groups:
                    if (item := group.metrics[side + metric]).known:
                        run = labels.index(group.label)
                        y = rows.index((group.arm, group.kind)) + 0.7 * ((run + 0.5) / len(labels) - 0.5)
                        panel.plot(
                            [item.low, min(item.high, 1e6)], [y, y], color=styles[run]["color"], linewidth=0.8
                        )
                        panel.plot(item.value, y, **styles[run])
                        values.append(item.value)
                        lows.append(item.low if math.isfinite(item.low) else item.value)
                if metric.startswith("x_"):  # their intervals can run for dozens of decades
                    panel.set_xlim(max(0, min(lows, default=1) - 0.5), min(max(values, default=1), 20) + 3)
                panel.set_xlabel(title + ("\n(corrected)" if side else ""))
            panels[0].set_yticks(range(len(rows)), [f"{shorten(arm, 16)}, {kind}" for arm, kind in rows])
            panels[0].set_ylim(len(rows) - 0.5, -0.5)
        handles = [Line2D([], [], **style) for style in styles]
        shown = [shorten(label, 100) for label in labels]  # a sweep's labels differ only at their ends
        figure.legend(
            handles, shown, loc="outside upper center", ncols=max(1, 110 // (8 + max(map(len, shown))))
        )
        return [render("comparison", "The runs side by side, with 95% intervals.", figure)]
