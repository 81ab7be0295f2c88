"""The values of a flat record, as texts and lists of texts."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.workbooks import Formatted

SEPARATORS = "|\n;"  # between the texts of a list in one cell; the first that occurs counts
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""


def cell_text(value: Any, place: str) -> str:
    """Return one text, which is empty for a blank cell. A number in JSON or Parquet is its digits."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, Formatted):
        raise InputError(
            f"{place}: the cell is a date, an error or a formatted number, stored as '{value}'. "
            "Format it as text and type it again, or save the sheet as CSV."
        )
    if not isinstance(value, str):
        raise InputError(f"{place}: expected one text, found {value!r:.60}")
    return value if value.strip() else ""


def cell_texts(value: Any, place: str, separators: str = "") -> list[str]:
    """Return the texts of a list, or of a cell that spells one or has one of the `separators` between them.

    Blank ones are kept, since the label of a choice counts them.
    """
    if isinstance(value, dict):
        value = value.get("text", value.get("str", value))  # as in SQuAD and ARC, and in CounterFact
    if isinstance(value, list):
        return [cell_text(item, place) for item in value]
    text = cell_text(value, place)
    items = spelled_list(text)
    if items is not None:
        return [cell_text(item, place) for item in items]
    for separator in separators:
        if separator in text:
            return [piece.strip().removesuffix(";") for piece in text.split(separator)]
    return [text]


def spelled_list(cell: str) -> list[Any] | None:
    """Read a list as JSON, Python or NumPy writes it into a cell. Numbers keep their spelling."""
    if cell[:1] + cell[-1:] == "[]":
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_int=str, parse_float=str)
    if re.fullmatch(rf"[\[({{](?:\s*+{_QUOTED}\s*+,?)++\s*[\])}}]", cell):
        # One at a time: NumPy puts no commas between them, and Python would join them into one.
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    return None


def answer_texts(value: Any, place: str, plural: bool, typed: bool) -> list[str]:
    """Return the answers in a cell. In a `typed` file, such as JSON, a list would not have to be spelled."""
    texts = cell_texts(value, place, SEPARATORS if plural else "|")
    if isinstance(value, str) and not (spelled_list(value) and re.search(_QUOTED, value)):
        if typed and not plural:
            return [value] if value.strip() else []
        bracketed = re.fullmatch(r"(?s)\[.*\]|\{\s*['\"].*\}", value) and (not plural or texts == [value])
        inner_bar = "|" in value and not all(text and text.count("(") == text.count(")") for text in texts)
        if bracketed or inner_bar:
            raise InputError(
                f"{place}: cannot tell whether '{value:.60}' is one answer or several. "
                'Write a list in JSON, as ["Oslo", "Christiania"], even if it has one text.'
            )
    return list(filter(None, texts))


def at_path(value: Any, path: str) -> Any:
    """Return what a path such as "rewrite.0.prompt" names, or None. A list of one object needs no 0."""
    for step in path.split("."):
        if isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
            continue
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        value = value.get(step) if isinstance(value, dict) else None
    return value
