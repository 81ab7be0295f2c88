"""What the studies' commands share: their arguments, and printing a result."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli.output import note, print_json, print_table, say, warn

if TYPE_CHECKING:
    from analysis.wording import Table

StudyFile = Annotated[
    Path, typer.Argument(metavar="STUDY.yaml", help="The study's settings.", show_default=False)
]
StudyOut = Annotated[Path | None, typer.Option(help="The study's folder, in place of the config's `out`.")]


def show_study(found: dict[str, Any], tables: Sequence["Table"], page: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        for table in tables:
            print_table(table.columns, table.rows, table.title)
            if table.note:
                say(f"{table.note}\n")
    for warning in found["warnings"]:
        warn(warning)
    if page:
        note(f"Report: {page}")
