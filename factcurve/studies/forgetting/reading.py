"""Reading a table of runs, with numbers as spreadsheets write them."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from analysis.report.wording import counted
from factcurve.studies.forgetting.laws import LAWS, Points
from factcurve_core.errors import InputError
from factcurve_core.records import Record, fold
from factcurve_core.tables import RecordTable, read_table

MAX_BYTES, MAX_RUNS = 2**24, 20_000
_NAMES = {
    "params": ("params", "parameters"),
    "tokens": ("tokens",),
    "loss": ("loss",),
    "p": ("p",),
    "base_loss": ("base_loss",),
}
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "–", "—", "inf"}
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
Rows = list[Record]


class Budget(NamedTuple):
    """How much forgetting is allowed."""

    amount: float
    relative: bool  # the amount is a share of the base loss, and not in nats
    at: list[tuple[float, float]]  # each (N, D) at which it applies


@dataclass(frozen=True)
class RunTable:
    runs: Points
    columns: dict[str, str]  # the file's column for each quantity
    warnings: list[str]


def read_runs(path: Path, law: str, named: Mapping[str, str | None], where: Sequence[str] = ()) -> RunTable:
    """`named` maps quantities to the file's columns; `where` holds filters such as `train_set=rpj`."""
    names = dict(_NAMES)  # each quantity's possible columns
    if not LAWS[law].uses_p:
        del names["p"], names["base_loss"]
        # Our own runs.csv has both, and there `loss` is the pretraining loss.
        names["loss"] = ("finetuning_loss", "loss")
    names |= {key: (name,) for key, name in named.items() if name and key in names}
    table = read_table(path, [name for usual in names.values() for name in usual], MAX_BYTES)
    if not named.get("loss") and not table.find(*names["loss"]):
        base = table.find(*names.get("base_loss", _NAMES["base_loss"]))
        losses = [column for column in table.columns if "loss" in fold(column) and column != base]
        if len(losses) == 1:
            names["loss"] = (losses[0],)
    columns = {key: table.column(usual, f"--{key.replace('_', '-')}") for key, usual in names.items()}
    if len(set(columns.values())) < len(columns):
        raise InputError(f"{path}: one column is named for two quantities: {columns}")
    decimal = _decimal_mark(
        table.rows, [columns[key] for key in ("loss", "base_loss", "p") if key in columns]
    )
    warnings: list[str] = []
    wanted = _parse_where(table, where)
    rows = _choose_rows(table, wanted, decimal, warnings)
    rows = _with_a_loss(rows, columns["loss"], warnings)
    if not 2 <= len(rows) <= MAX_RUNS:
        raise InputError(f"{path} has {len(rows):,} runs to fit, but needs between 2 and {MAX_RUNS:,}")
    values = dict.fromkeys(_NAMES, np.zeros(len(rows)))
    for key, column in columns.items():
        values[key] = np.array(
            [_quantity(key, row.get(column), decimal, f"{place}, '{column}'") for place, row in rows]
        )
    runs = Points(**values)
    _refuse_pooling(table, rows, runs, exempt={*columns.values(), *wanted})
    return RunTable(runs, columns, warnings)


def parse_number(text: str, decimal: str = ".") -> float | None:
    """Read 1234.5, 1,234.5, 1.2E+03, 14M or 5%; with `decimal` a comma, the two marks change places."""
    match = re.fullmatch(
        r"'?([-+]?)([\d.,'’_\s]*\d[.,]?)(e[-+]?\d{1,3})?\s*([kmbgt%]?)", text.lower().replace("−", "-")
    )
    if not match:
        return None
    sign, digits, exponent, unit = match.groups("")
    whole, _, fraction = digits.partition(decimal)
    grouped = re.fullmatch(r"[1-9]\d{0,2}(\D\d{2,3})*\D\d{3}", whole)  # India groups by twos
    if not (grouped or re.fullmatch(r"\d*", whole)) or not re.fullmatch(r"\d*", fraction):
        return None
    value = float(f"{sign}{re.sub(r'[^0-9]', '', whole) or 0}.{fraction}{exponent}")
    return value / 100 if unit == "%" else value * _UNITS[unit]


def parse_budget(budget: str, at: Sequence[str]) -> Budget:
    amount = parse_number(budget.strip())
    if not amount or not 0 < amount < math.inf:
        raise InputError(
            f"--budget {budget}: give nats above 0, as in 0.05, or a share of the base loss, as in 2%"
        )
    sizes = []
    for place in at:
        params, tokens = (parse_number(part.strip()) or 0 for part in place.partition(":")[::2])
        if not (1e-12 <= params <= 1e18 and 1e-12 <= tokens <= 1e18):
            raise InputError(
                f"--at {place}: write the parameters and the tokens as N:D, for example 1.4B:30M"
            )
        sizes.append((params, tokens))
    return Budget(amount, "%" in budget, sizes)


def _text(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _decimal_mark(rows: Rows, columns: list[str]) -> str:
    """Losses and fractions are never in the thousands, so a mark in them is the file's decimal mark."""
    first: dict[str, str] = {}  # where each mark is first seen
    for place, row in rows:
        for column in columns:
            value = row.get(column)
            if not isinstance(value, str):
                continue
            match = re.fullmatch(r"'?[-+]?\d*([.,])\d+(?i:e[-+]?\d+)?\s*%?", value)
            if match:
                first.setdefault(match[1], f"{place} has {value}")
    if len(first) == 2:
        raise InputError(f"{first['.']}, but {first[',']}. Use one decimal mark throughout.")
    return next(iter(first), ".")


def _quantity(key: str, cell: Any, decimal: str, place: str) -> float:
    text = _text(cell)
    value = parse_number(text, decimal if isinstance(cell, str) else ".")
    if (
        value is None
        or (text[-1] == "%" and key != "p")
        or (text[-1].isalpha() and key not in ("params", "tokens"))
    ):
        raise InputError(f"{place}: {text!r:.40} is not a number with '{decimal}' as its decimal mark")
    if key == "p" and not 0 <= value <= 1:
        raise InputError(
            f"{place}: p is {text}, but must lie between 0 and 1. Write one percent as 0.01 or 1%."
        )
    if key != "p" and not 1e-12 <= value <= 1e18:
        raise InputError(f"{place}: {text:.40} must be above 0 (between 1e-12 and 1e18)")
    return value


def _without_totals(rows: Rows, warnings: list[str]) -> Rows:
    """Leave out the sums and averages that a spreadsheet puts under the runs."""
    end = len(rows)
    while end and any(fold(_text(cell)).rstrip(":") in _TOTALS for cell in rows[end - 1][1].values()):
        end -= 1
    if 0 < end < len(rows):
        warnings.append(f"Left out the totals from {rows[end][0]} on.")
        return rows[:end]
    return rows


def _parse_where(table: RecordTable, where: Sequence[str]) -> dict[str, list[str]]:
    """Return the values that `--where` names for each column. One column's values are alternatives."""
    wanted: dict[str, list[str]] = {}
    for condition in where:
        name, equals, value = condition.partition("=")
        if not equals or not name.strip():
            raise InputError(f"--where {condition}: write it as COLUMN=VALUE, for example train_set=rpj")
        wanted.setdefault(table.column([name.strip()], "--where"), []).append(value.strip())
    return wanted


def _choose_rows(table: RecordTable, wanted: dict[str, list[str]], decimal: str, warnings: list[str]) -> Rows:
    def same(cell: Any, value: str) -> bool:
        number = parse_number(_text(cell), decimal if isinstance(cell, str) else ".")
        other = parse_number(value)
        if number is not None and other is not None:
            return math.isclose(number, other, rel_tol=1e-12)
        return _text(cell).casefold() == value.casefold()

    rows = _without_totals(table.rows, warnings)
    for column, values in wanted.items():
        for value in values:
            if not any(same(row.get(column), value) for _, row in rows):
                held = ", ".join(list(dict.fromkeys(_text(row.get(column)) for _, row in rows))[:12])
                raise InputError(f"{table.path}: no run has '{column}' = {value}. There are: {held}")
        rows = [row for row in rows if any(same(row.value.get(column), value) for value in values)]

    # The laws describe plain AdamW at the bottom of the U-curve. Other runs are fitted only if `where` asks for them.
    anchor = table.find("anchor")
    if anchor and anchor not in wanted:
        plain = [row for row in rows if not _text(row.value.get(anchor)) or same(row.value[anchor], "0")]
        if 0 < len(plain) < len(rows):
            warnings.append(
                f"Left out {counted(len(rows) - len(plain), 'run')} of anchored AdamW, "
                f"which the law does not describe. Fit them apart with --where {anchor}=VALUE."
            )
            rows = plain
    minimum = table.find("minimum")
    if minimum and minimum not in wanted:
        rows = _at_their_minimum(rows, minimum, warnings)
    return rows


def _at_their_minimum(rows: Rows, column: str, warnings: list[str]) -> Rows:
    finished = [
        row for row in rows if _text(row.value.get(column)).casefold() not in ("not reached", "at start")
    ]
    if len(finished) == len(rows):
        return rows
    unfinished = counted(len(rows) - len(finished), "run")
    if len(finished) < 2:
        warnings.append(
            f"{unfinished} of {len(rows)} did not find the bottom of the U-curve, which leaves too few to fit. "
            "So this fit is of the losses as they stand, and not of the law at the minimum."
        )
        return rows
    warnings.append(
        f"Left out {unfinished} that did not find the bottom of the U-curve. "
        f"To fit them too, name each value with --where {column}=VALUE."
    )
    return finished


def _with_a_loss(rows: Rows, column: str, warnings: list[str]) -> Rows:
    """Leave out the runs that failed or have not ended."""
    kept, failed = [], []
    for row in rows:
        if _text(row.value.get(column)).lower() in _MISSING:
            failed.append(row[0])
        else:
            kept.append(row)
    if failed:
        warnings.append(
            f"Left out {counted(len(failed), 'row')} with no '{column}'. The first is {failed[0]}."
        )
    return kept


def _refuse_pooling(table: RecordTable, rows: Rows, runs: Points, exempt: set[str]) -> None:
    """Refuse a column of labels, such as a training set, that tells runs of the same N, D and p apart.

    Each label has a law of its own, and one law through all of them would describe none.
    """
    cells = list(zip(runs.params.tolist(), runs.tokens.tolist(), runs.p.tolist(), strict=True))
    for column in table.columns:
        if column in exempt or column == table.find("minimum"):
            continue
        texts = [_text(row.get(column)) for _, row in rows]
        labels = [text.casefold() for text in texts]  # as `--where` compares them
        splits_cells = len(set(zip(cells, labels, strict=True))) > len(set(cells))
        names_single_runs = len(set(labels)) > len(rows) / 2
        if splits_cells and not names_single_runs and any(map(_is_label, set(labels))):
            values = list(dict.fromkeys(texts))
            condition = shlex.quote(f"{column}={values[0]:.80}")
            raise InputError(
                f"{table.path}: runs of the same size differ in '{column}' "
                f"({', '.join(f'{value!r:.40}' for value in values[:12])}), and one law would describe none of "
                f"them. Fit one with --where {condition}. To pool them, give --where once for each value."
            )


def _is_label(text: str) -> bool:
    return text not in _MISSING and parse_number(text) is None and parse_number(text, ",") is None
