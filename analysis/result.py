"""Results in Python: the estimates with the report's sentences, a view for notebooks, and pandas frames."""

import base64
import html
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.report.comparison import comparison_csv
from analysis.report.export import csv_tables
from analysis.report.findings import run_findings
from analysis.report.methods import methods_paragraph
from analysis.report.plots import run_plots
from analysis.stats import run
from analysis.stats.comparison import Comparison
from analysis.stats.settings import Settings
from probes.log.types import ProbeLog
from probes.reading import read_log

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False)
class Result(run.Analysis):
    @property
    def findings(self) -> list[str]:
        return run_findings(self)

    @property
    def methods(self) -> str:
        return methods_paragraph(self)

    def __repr__(self) -> str:
        return "\n".join([f"Findings for {self.source}", *(f"- {finding}" for finding in self.findings)])

    def _repr_html_(self) -> str:
        """The findings and the report's first figure."""
        from analysis.report.drawing import render  # matplotlib is slow to import

        items = "".join(f"<li>{html.escape(finding)}</li>" for finding in self.findings)
        text = f'<ul class="tex2jax_ignore mathjax_ignore">{items}</ul>'  # a `$` in a name is no formula
        figure = next(filter(None, map(render, run_plots(self, None, False))), None)
        if figure is None:
            return text
        picture, caption = base64.b64encode(figure.png).decode(), html.escape(figure.caption)
        return f'{text}<img src="data:image/png;base64,{picture}" width="700" alt=""><p>{caption}</p>'


def analyze(
    log: ProbeLog | str | os.PathLike[str], settings: Settings = run.DEFAULTS, by: str | Path | None = None
) -> Result:
    """Measure every arm and kind of probe in a log, or in the log or run's folder at a path.

    `by` adds the same metrics for strata of probes: "initial", or the path of an overlap file.
    """
    if not isinstance(log, ProbeLog):
        log = read_log(Path(log), tokens=False)
    analysis = run.analyze(log, settings, by)
    return Result(**{field.name: getattr(analysis, field.name) for field in fields(analysis)})


def to_frames(result: run.Analysis | Comparison) -> dict[str, "pandas.DataFrame"]:
    """Return tidy tables under the names of their CSV files. One that the log has no data for is empty."""
    import pandas

    tables = comparison_csv(result) if isinstance(result, Comparison) else csv_tables(result)
    return {name: pandas.DataFrame(rows) for name, rows in tables.items()}
