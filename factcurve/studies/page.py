"""A study's report: one self-contained page, CSV tables and figures, in the style of a run's report."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis import figures, report
from analysis.figures import GREY, PALETTE, WIDTH
from analysis.wording import Table

__all__ = ["GREY", "PALETTE", "WIDTH", "Plot", "Table", "check_folder", "label", "log_x", "write_page"]
PAGE = "report.html"


class Plot(NamedTuple):
    name: str  # of its .png and .pdf files
    caption: str
    draw: Callable[[], Figure]  # called under the report's style


def label(text: str, width: int = 26) -> str:
    """Fit a user's text for an axis or a legend."""
    return figures._short(text, width)


def log_x(panel: Axes, values: Sequence[float] = ()) -> None:
    """Make the x axis logarithmic. If the `values` on it are few, they are its ticks."""
    figures._log_x(panel)
    if 0 < len(set(values)) <= 6:
        panel.set_xticks(sorted(set(values)))
        panel.minorticks_off()


def check_folder(folder: Path, tables: Sequence[str], plots: Sequence[str]) -> None:
    """Refuse a folder in which these names would replace files that are not an earlier report's."""
    report.check_folder(folder, report.Layout(PAGE, tuple(tables), tuple(plots)))


def write_page(
    folder: Path,
    title: str,
    source: str,
    *,
    findings: Sequence[str],
    sections: Mapping[str, Sequence[Table]],
    plots: Sequence[Plot] = (),
    csv: Mapping[str, list[dict[str, Any]]] | None = None,
    warnings: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Write or refresh `report.html` in `folder`, and return its path. `csv` is by name, without the suffix."""
    layout = report.Layout(PAGE, tuple(csv or ()), tuple(plot.name for plot in plots))
    report.check_folder(folder, layout)
    settings = settings or {}
    nested = {key: value for key, value in settings.items() if isinstance(value, dict | list)}
    with figures._style():
        drawn = [figures._render(plot.name, plot.caption, plot.draw()) for plot in plots]
    return report._write(
        folder,
        layout,
        {f"{name}.csv": rows for name, rows in (csv or {}).items()},
        drawn,
        title=title,
        source=source,
        findings=findings,
        sections=sections,
        warnings=warnings,
        settings={key: value for key, value in settings.items() if key not in nested and value is not None},
        config=nested and json.dumps(nested, indent=2, ensure_ascii=False, default=str),
        facts=None,
    )
