"""A report as one HTML page that needs no other file and no network."""

import base64
import json
from collections.abc import Sequence
from importlib.metadata import version

import jinja2
import numpy as np

from analysis.report.drawing import Drawn, dodged, error_bar_points
from analysis.report.latex import latex_text
from analysis.report.types import Chart, Extras, Numbers, Report, Row


def rounded(values: Numbers) -> list[float | None]:
    numbers = np.asarray(values, float).round(4)
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


def _chart_object(chart: Chart) -> Row:
    panels = []
    for title, lines in chart.panels.items():
        objects = []
        for line, moved, bars in zip(lines, dodged(lines), error_bar_points(lines, chart.log_x), strict=True):
            arrays = {key: rounded(getattr(line, key)) for key in ("x", "y", "low", "high")}
            if moved is not line:
                arrays["drawnX"] = rounded(moved.x)
            objects.append(line._asdict() | arrays | {"bars": bars})
        panels.append({"title": title, "lines": objects})
    return chart._asdict() | {"panels": panels}


def page_text(report: Report, extras: Extras, drawn: Sequence[Drawn], files: Sequence[str]) -> str:
    charts = {figure.name: _chart_object(figure.chart) for figure in drawn}
    library = ""
    if charts or extras.facts:
        from plotly.offline import get_plotlyjs

        library = get_plotlyjs()
    table = extras.table
    if table is None:
        table = next((table for table in extras.section_tables() if table.rows), None)
    sections = {
        name: [part for part in parts if part is not table] for name, parts in extras.sections.items()
    }
    nested = {key: value for key, value in report.settings.items() if isinstance(value, dict | list)}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["latex"] = lambda table: latex_text(table).encode(errors="replace")
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(
        report=report,
        table=table,
        sections=sections,
        figures=drawn,
        files=files,
        data={"charts": charts, "table": extras.facts},
        library=library,
        settings={key: value for key, value in report.settings.items() if key not in nested},
        config=nested and json.dumps(nested, indent=2, ensure_ascii=False, default=str),
        version=version("factcurve"),
    )
