"""A study's report: one self-contained page, CSV tables and figures, in the style of a run's report."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from analysis import report
from analysis.drawing import render, report_style
from analysis.wording import Table

PAGE = "report.html"


class Plot(NamedTuple):
    name: str  # of its .png and .pdf files
    caption: str
    draw: Callable[[], Figure]  # called under the report's style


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
    with report_style():
        drawn = [render(plot.name, plot.caption, plot.draw()) for plot in plots]
    return report.write_files(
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
