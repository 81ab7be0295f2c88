"""Writing a report's folder: one self-contained page, CSV and LaTeX tables, and figures as PDF and PNG."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from analysis.report.latex import latex_text
from analysis.report.types import PAGE, Report, Row
from analysis.report.wording import printable
from factcurve_core.errors import InputError
from factcurve_core.files import remove_partials, replacing
from factcurve_core.progress import track

SIGNATURE = '<meta name="generator" content="factcurve'
FIGURE_SUFFIXES = ("pdf", "png")
# The pages of format 1 named their figures, but not these.
FORMAT_1_TABLES = {
    PAGE: ["groups.csv", "probes.csv", "encounters.csv", "retainability.csv", "contrasts.csv"],
    "comparison.html": ["comparison.csv"],
}


def figure_files(names: Iterable[str]) -> list[str]:
    return [f"{name}.{suffix}" for name in names for suffix in FIGURE_SUFFIXES]


def _earlier_files(page: Path) -> list[str]:
    """Return the name of a page of ours and of the files that it was written with, or nothing."""
    text = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    if SIGNATURE not in text[:400]:
        return []
    listed = re.search(r'<meta name="factcurve-files" content="([^"]*)">', text)
    if listed:
        names = [unquote(name) for name in listed[1].split()]
    else:
        figures = re.findall(r'<span class="quiet">\(([\w-]+)\.pdf\)</span>', text)
        names = figure_files(figures) + FORMAT_1_TABLES.get(page.name, [])
    # A page can come from anywhere, so it has no say over other folders.
    return [page.name] + [name for name in names if re.fullmatch(r"\w[^/\\:]*", name)]


def check_folder(folder: Path, files: Iterable[str], page: str = PAGE) -> None:
    """Refuse a folder in which a report would replace a file that the earlier one did not write."""
    for path in (folder, *folder.parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, and a report needs a folder. Choose another --out.")
    earlier = _earlier_files(folder / page)
    for name in (page, *files):
        if os.path.lexists(folder / name) and name not in earlier:
            raise InputError(
                f"{folder / name} exists, and is no part of an earlier {page}. Move it, or choose another --out."
            )


def save_report(report: Report, folder: Path) -> Path:
    """Write or refresh a report, and return the path of its page. Nothing of an earlier one is left."""
    from analysis.report.drawing import render
    from analysis.report.page import page_text

    extras = report.extras()
    files = {
        f"{name}.csv": csv_text(rows).encode(errors="replace") for name, rows in extras.csv.items() if rows
    }
    for table in (report.verdicts, extras.table, *extras.section_tables()):
        if table and table.name and table.rows:
            files[f"{table.name}.tex"] = latex_text(table).encode(errors="replace")
    drawn = [figure for figure in map(render, track(extras.plots, "Drawing")) if figure]
    for figure in drawn:
        files |= {f"{figure.name}.pdf": figure.pdf, f"{figure.name}.png": figure.png}
    html = page_text(report, extras, drawn, list(files)).encode(errors="replace")
    check_folder(folder, files, report.page)

    # The old files go, then the page is replaced, then the new files come. So wherever a kill falls, every
    # file that is left belongs to the page beside it, and is listed there for the next refresh.
    page = folder / report.page
    remove_partials(page)
    for name in _earlier_files(page):
        if name != report.page:
            remove_partials(folder / name)
            (folder / name).unlink(missing_ok=True)
    for name, content in ({report.page: html} | files).items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
    return page


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    if isinstance(value, str):
        value = printable(value)
        if value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # or a spreadsheet would run the text as a formula
    return value


def csv_text(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    return text.getvalue()
