"""Drawing with matplotlib, at the size of a paper's page."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from analysis.report.lettering import font_settings, label, width_of
from analysis.report.palette import GREY
from analysis.report.types import Chart, Line, Plot
from analysis.report.wording import amount

WIDTH = 7.0  # inches
FEW_POINTS = 15  # a curve of more has a marker only at its end
BARS_IN_A_PANEL = 10  # about so many, shared among its curves
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # saves searching for a free place
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a `$` in an arm's name is a dollar sign
    "text.usetex": False,
}


class Drawn(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes
    chart: Chart


def render(plot: Plot) -> Drawn | None:
    """Draw a plot as PNG and PDF. Return None where it has nothing to show."""
    chart = plot.draw()
    if chart is None:
        return None
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = chart_figure(chart)
        # Lay it out once, instead of in a rehearsal before each format.
        figure.set_dpi(200)
        engine = figure.get_layout_engine()
        if engine:
            engine.execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(png, format="png", dpi=200)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawn(plot.name, plot.caption, png.getvalue(), pdf.getvalue(), chart)


def _log_x_axis(panel: Axes, values: Sequence[float]) -> None:
    """Make the x axis logarithmic. If the `values` on it are few, they are its ticks."""
    panel.set_xscale("log")
    low, high = panel.dataLim.intervalx
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value)))
    panel.xaxis.set_minor_locator(NullLocator())
    if 0 < len(set(values)) <= 8:
        panel.set_xticks(sorted(set(values)))


def error_bar_points(lines: Sequence[Line], logarithmic: bool) -> list[list[int] | None]:
    """For each line of a panel, return the points that get an error bar, or None if it gets a band.

    Bands of several colours blend into one that is nobody's. So such curves take turns along the axis with
    a few bars each, and only a curve that is alone, or grey, keeps its band.
    """
    rivals = [n for n, line in enumerate(lines) if line.dash and len(line.low) and line.colour != GREY]
    points: list[list[int] | None] = []
    for number, line in enumerate(lines):
        if not line.dash:
            points.append(list(range(len(line.low))))
        elif number in rivals and len(rivals) > 1:
            x = np.log(line.x) if logarithmic else np.asarray(line.x)
            turns = len(rivals) * max(3, BARS_IN_A_PANEL // len(rivals))
            places = np.linspace(x[0], x[-1], turns + 1)[1 + rivals.index(number) :: len(rivals)]
            points.append(sorted({int(np.abs(x - place).argmin()) for place in places}))
        else:
            points.append(None)
    return points


def chart_figure(chart: Chart) -> Figure:
    is_forest = bool(chart.rows)
    count = len(chart.panels)
    columns = min(count, 3)
    if count == 4:
        columns = 4 if is_forest else 2
    rows = math.ceil(count / columns)

    # Sizes are in inches.
    width = WIDTH if columns > 1 else 5.0
    panel_height = 2.1
    row_names = [label(row, 30) for row in chart.rows]
    if is_forest:
        most_series = max(len(lines) for lines in chart.panels.values())
        row_height = max(0.08 * most_series, 0.05 + 0.13 * _most_lines(row_names))
        panel_height = 0.8 + len(row_names) * row_height
    entries = _legend_entries(chart)
    # An inch holds about 15 letters, and an entry's marker takes the room of 7.
    legend_columns = max(1, int(15 * width) // (7 + max(map(width_of, entries), default=0)))
    legend_lines = math.ceil(len(entries) / legend_columns) * _most_lines(entries)

    fonts = font_settings([*chart.panels, *row_names, *entries, chart.x_label, chart.y_label])
    with matplotlib.rc_context(STYLE | fonts):
        figure = Figure((width, 0.1 + 0.17 * legend_lines + panel_height * rows), layout="constrained")
        for number, (title, lines) in enumerate(chart.panels.items()):
            panel = figure.add_subplot(rows, columns, number + 1)
            panel.set_title(label(title, 76 // max(2, columns)))
            for line, bars in zip(dodged(lines), error_bar_points(lines, chart.log_x), strict=True):
                _draw_line(panel, line, bars, is_forest)
            leftmost = number % columns == 0
            if is_forest:
                _forest_axes(panel, chart, row_names if leftmost else [])
            else:
                _curve_axes(panel, chart, leftmost)
        if is_forest:
            figure.supxlabel(chart.y_label, size="medium")
        if entries:
            figure.legend(entries.values(), entries, loc="outside upper center", ncols=legend_columns)
    return figure


def _most_lines(texts: Iterable[str]) -> int:
    return max((text.count("\n") + 1 for text in texts), default=0)


def _is_landmark(line: Line) -> bool:
    """Whether it marks a point on its curve, which must stand out from the curve and from the other bars."""
    return bool(line.role) and not line.dash and line.marker != "|"


def dodged(lines: Sequence[Line]) -> list[Line]:
    """Move landmarks that are at nearly the same step just far enough apart that none hides another."""
    moved = list(lines)
    landmarks = sorted(
        (line.x[0], n) for n, line in enumerate(lines) if _is_landmark(line) and len(line.x) == 1
    )
    gap = 0.02 * max((np.ptp(line.x) for line in lines if len(line.x)), default=0)
    free = -np.inf
    for x, number in landmarks:
        place = max(x, free)
        moved[number] = lines[number]._replace(x=[place])
        free = place + gap
    return moved


def _style(line: Line) -> dict[str, Any]:
    style: dict[str, Any] = {"color": line.colour, "marker": line.marker, "linestyle": line.dash}
    if _is_landmark(line):
        style |= {"marker": line.marker or "o", "markersize": 5, "markerfacecolor": "white", "zorder": 4}
    elif line.role:
        style |= {"linewidth": 0.8, "zorder": 1.5}
    return style


def _legend_entries(chart: Chart) -> dict[str, Line2D]:
    lines = sorted(
        (line for in_panel in chart.panels.values() for line in in_panel), key=lambda line: bool(line.role)
    )
    entries = {}
    for line in lines:
        name = label(line.role or line.name, 48)
        if name and name not in entries:
            entries[name] = Line2D([], [], **_style(line._replace(colour=GREY) if line.role else line))
    return entries


def _draw_line(panel: Axes, line: Line, bars: list[int] | None, across: bool) -> None:
    style = _style(line)
    if line.dash and len(line.x) > FEW_POINTS:
        style["markevery"] = np.flatnonzero(np.isfinite(line.y))[-1:].tolist()
    panel.plot(*((line.y, line.x) if across else (line.x, line.y)), **style)
    if not len(line.low):
        return
    known = np.flatnonzero(np.isfinite(line.low) & np.isfinite(line.high))
    if bars is not None:
        known = known[np.isin(known, bars)]
    x, low, high = (np.asarray(values)[known] for values in (line.x, line.low, line.high))
    draw_bars = panel.hlines if across else panel.vlines
    if bars is None:
        panel.fill_between(x, low, high, color=line.colour, alpha=0.14, linewidth=0)
    elif line.dash:
        draw_bars(x, low, high, color=line.colour, linewidth=0.6, alpha=0.6)
    else:
        draw_bars(x, low, high, color=line.colour, linewidth=1.2, zorder=3)


def _percent(share: float, _: float) -> str:
    return f"{round(100 * share, 6) + 0:g}%"


def _curve_axes(panel: Axes, chart: Chart, leftmost: bool) -> None:
    panel.set_xlabel(chart.x_label)
    if leftmost:
        parts = re.split(r" (?=\()", chart.y_label)  # the unit gets a line of its own
        panel.set_ylabel("\n".join(label(part, 30) for part in parts))
    if chart.log_x:
        _log_x_axis(panel, chart.ticks)
    else:
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    if chart.percent:
        panel.yaxis.set_major_formatter(_percent)
    if chart.limits:
        panel.set_ylim(chart.limits)
        panel.tick_params(labelleft=leftmost)
        panel.axhline(0, color="#cccccc", linewidth=0.6, zorder=0)


def _forest_axes(panel: Axes, chart: Chart, names: Sequence[str]) -> None:
    panel.set_yticks(range(len(names)), names)
    panel.axvline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
    panel.set(ylim=(len(chart.rows) - 0.5, -0.5), xlim=chart.limits)
    panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    if chart.percent:
        panel.xaxis.set_major_formatter(_percent)
