"""The one type of report. The terminal, the JSON, the page and its files are all rendered from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Row = dict[str, Any]
Numbers = Sequence[float] | np.ndarray
PAGE = "report.html"


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    name: str = ""  # of its .tex file; a table without one is not written as LaTeX


class Line(NamedTuple):
    """A curve with its interval, or without `dash` points with error bars."""

    name: str
    x: Numbers
    y: Numbers
    colour: str
    low: Numbers = ()
    high: Numbers = ()
    marker: str = ""
    dash: str = "-"
    role: str = ""  # for what goes with the line of the same name, such as its fit; one legend entry a role


class Chart(NamedTuple):
    """A figure as data, which matplotlib draws for the files and plotly.js for the page."""

    panels: Mapping[str, Sequence[Line]]  # by title
    x_label: str
    y_label: str
    log_x: bool = False
    percent: bool = False  # the values are shares of 1
    rows: Sequence[str] = ()  # makes it a forest plot: x numbers these rows downwards, and y runs across
    limits: tuple[float, float] | None = None  # of y in every panel; None leaves each its own
    ticks: Sequence[float] = ()  # of x


class Plot(NamedTuple):
    name: str  # of its .png and .pdf files
    caption: str
    draw: Callable[[], Chart | None]  # None where there is nothing to show


class Extras(NamedTuple):
    """What only a report's folder holds."""

    sections: Mapping[str, Sequence[Table | str]]  # the page's tables and paragraphs, by heading
    plots: Sequence[Plot]
    csv: Mapping[str, Sequence[Row]]  # by name, without the suffix
    facts: Row | None = None  # the data of the page's table of facts
    table: Table | None = None  # shown unfolded, below the first figure; it is in no section

    def section_tables(self) -> list[Table]:
        return [part for parts in self.sections.values() for part in parts if isinstance(part, Table)]


@dataclass(frozen=True)
class Report:
    title: str
    source: str
    data: Row  # what --json prints
    tables: Sequence[Table]  # what the terminal shows after the findings
    findings: Sequence[str]
    warnings: Sequence[str]
    extras: Callable[[], Extras]  # a function, since printing should not wait for them
    settings: Mapping[str, Any] = field(default_factory=dict)
    page: str = PAGE
    about: Mapping[str, str] = field(default_factory=dict)  # what was run
    glossary: str = ""  # explains the words of the findings, on the page
    methods: str = ""  # a paragraph for a paper
    verdicts: Table | None = None  # the grid of arms by kinds that the report opens with
