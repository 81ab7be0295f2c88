"""The cells of an .xlsx workbook, as text."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.text import too_large

MAX_BYTES = 2**25  # unpacked; openpyxl holds every cell as an object
MAX_CELLS = 2_000_000
MAX_COLUMNS = 256  # that are read where a title is merged across the whole sheet


class Formatted(str):
    """A cell that the spreadsheet shows otherwise than it stores it: a date, "50%", "007" or an error."""


def read_sheets(stream: io.BufferedReader, path: Path, max_bytes: int | None) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet. A formula gives the value that was saved with it."""
    import openpyxl

    limit = min(max_bytes or MAX_BYTES, MAX_BYTES)
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise too_large(path, limit)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise too_large(path, limit)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it skips
            workbook = openpyxl.load_workbook(io.BytesIO(data), data_only=True, keep_links=False)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise types of their own
        raise InputError(
            f"{path} is an archive or a damaged workbook ({error}). Unpack it, or save it as CSV or .xlsx."
        ) from error
    return {
        sheet.title: _rows(sheet, path) for sheet in workbook.worksheets if sheet.sheet_state == "visible"
    }


def _rows(sheet: Any, path: Path) -> list[list[str]]:
    width = sheet.max_column
    if any(merged.max_col == width for merged in sheet.merged_cells.ranges):
        width = min(width, MAX_COLUMNS)
    if sheet.max_row * width > MAX_CELLS:
        raise InputError(
            f"{path}, sheet '{sheet.title}' spans {sheet.dimensions}, past the limit of {MAX_CELLS:,} cells. "
            "Save it as CSV."
        )
    rows = [[_text(cell) for cell in row] for row in sheet.iter_rows(max_col=width)]
    # A cell that is merged downwards, such as a passage beside its questions, belongs to each of its rows.
    for merged in sheet.merged_cells.ranges:
        if merged.min_col <= width:
            column = merged.min_col - 1
            for row in rows[merged.min_row : merged.max_row]:
                row[column] = rows[merged.min_row - 1][column]
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if cell.data_type == "s":
        return str(value).strip()
    if cell.data_type != "n":
        return Formatted(value)
    digits = f"{value:.15g}"  # as many as a spreadsheet keeps
    if cell.number_format in ("General", "@") or (cell.number_format == "0" and value == int(value)):
        return digits
    return Formatted(digits)
