"""The values of a flat record, as texts and lists of texts."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from factcurve_core.errors import InputError

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""


def cell_text(value: Any, place: str) -> str:
    """Return one text, which is empty for a blank cell. A number in JSON or Parquet is its digits."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f"{place}: expected one text, found {value!r:.60}")
    return value if value.strip() else ""


def cell_texts(value: Any, place: str, separators: str = "") -> list[str]:
    """Return the texts of a list, or of a cell that spells one or has one of the `separators` between them."""
    return list(filter(None, _with_blanks(value, place, separators)))


def _with_blanks(value: Any, place: str, separators: str) -> list[str]:
    if isinstance(value, dict) and "text" in value:  # as in SQuAD and ARC
        value = value["text"]
    if isinstance(value, str):
        items = spelled_list(value)
        if items is None and (separator := next((mark for mark in separators if mark in value), None)):
            items = [piece.strip() for piece in value.split(separator)]
        value = [value] if items is None else items
    return [cell_text(item, place) for item in (value if isinstance(value, list) else [value])]


def spelled_list(cell: str) -> list[Any] | None:
    """Read a list as JSON, pandas or NumPy writes it into a cell. Numbers keep their spelling."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_int=str, parse_float=str)
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        # One at a time: NumPy puts no commas between them, and Python would join them into one.
        if re.fullmatch(rf"\[(?:\s*+{_QUOTED}\s*+,?)*+\s*\]", cell):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    return None


def choice_texts(value: Any, place: str, target: str) -> list[str]:
    """Return one cell's choices, blank ones too. Commas separate them only if the target is then among them."""
    choices = _with_blanks(value, place, "\n|;")
    if isinstance(value, str) and choices == [value] and "," in value and value != target:
        choices = _with_blanks(value, place, ",")
        if target not in choices:
            raise InputError(
                f"{place}: cannot tell whether the commas in '{value:.60}' separate choices. Put | between choices."
            )
    return choices
