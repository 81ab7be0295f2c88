"""What commands print: results on stdout, everything else on stderr, and users' text never as markup."""

import json
import math
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from analysis.report.types import Report

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)
warned: set[str] = set()
_json_stream: ContextVar[TextIO | None] = ContextVar("json_stream", default=None)

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on stdout.")
]


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    stdout.print(printable(text), soft_wrap=True)


def note(text: str, style: str | None = None) -> None:
    stderr.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    """A command gives each warning once, although a run meets some both before it trains and in its report."""
    if text not in warned:
        warned.add(text)
        note(f"warning: {text}", "yellow")


def _paragraph(text: str, bullet: str = "", style: str | None = None) -> None:
    """Wrap only in a terminal, so that a sentence in a file stays one line."""
    text = bullet + printable(text)
    if stdout.is_terminal:
        text = textwrap.fill(text, min(stdout.width, 110), subsequent_indent=" " * len(bullet))
    stdout.print(text, style=style, soft_wrap=True)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None, footnote: str = ""
) -> None:
    """Print a table. No cell is ever cut short, and in a file or pipe none is wrapped."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(printable(column), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    if title:
        say(title)
    console = stdout
    if not stdout.is_terminal:
        console = Console(markup=False, highlight=False, emoji=False, width=1000)
    console.print(table)
    if footnote:
        _paragraph(footnote, style="dim")
    console.print()


def show_report(
    report: "Report", as_json: bool = False, folder: Path | None = None, details: bool = False
) -> None:
    """Print a report, and with a `folder` also write its files."""
    page = None
    if folder:  # first, since a reader that closes the pipe ends the command
        from analysis.report.files import save_report

        page = save_report(report, folder)
    if as_json:
        print_json(report.data)
    else:
        verdicts = report.verdicts
        if verdicts:
            print_table(verdicts.columns, verdicts.rows, verdicts.title, verdicts.note)
        say("Findings")
        for finding in report.findings:
            _paragraph(finding, "- ")
        say("")
        for table in report.tables:
            if table.rows:
                print_table(table.columns, table.rows, table.title, table.note)
            else:
                say(f"{table.title}\n")
        if details and report.methods:
            say("Methods")
            _paragraph(report.methods)
    for warning in report.warnings:
        warn(warning)
    if page:
        note(f"Report: {page}")


def print_json(value: Any) -> None:
    """Print strict JSON: NaN and infinities become null. An object is of format 1 unless it says otherwise."""
    if isinstance(value, dict):
        value = {"format_version": 1} | value
    print(json.dumps(_finite(value), allow_nan=False), file=_json_stream.get() or sys.stdout)


@contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Send whatever else is printed, by us or by a library, to stderr."""
    token = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(token)


def _finite(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
