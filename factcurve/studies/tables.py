"""Reading users' tables: CSV as spreadsheets save it, JSON, JSON Lines and Parquet. No torch."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fictional_knowledge.errors import InputError, did_you_mean
from fictional_knowledge.files import read_text

MAX_BYTES = 2**28
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # how far down a CSV file its header is looked for


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: list[tuple[str, dict[str, Any]]]  # each with its place in the file, for messages
    separator: str | None = None  # of a CSV file

    def find(self, *names: str) -> str | None:
        """Return the first of `names` that is a column, whatever its letter case and spacing."""
        for name in names:
            matches = [column for column in self.columns if fold(column) == fold(name)]
            if len(matches) > 1 and matches.count(name) != 1:
                raise InputError(
                    f"{self.path} has {len(matches)} columns named '{name}'. Rename all but one."
                )
            if matches:
                return name if name in matches else matches[0]
        return None

    def column(self, names: Sequence[str], setting: str) -> str:
        if (found := self.find(*names)) is None:
            hint = did_you_mean(names[0], filter(None, self.columns))
            raise InputError(f"{self.path} has no column '{names[0]}'. Name it with {setting}; {hint}")
        return found


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_table(path: Path, expected: Iterable[str], max_bytes: int = MAX_BYTES) -> Table:
    """Read a whole table. In a CSV file, the `expected` column names show the header and the separator."""
    try:
        with open(path, "rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or magic.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is a workbook or an archive. Unpack it, or save it as CSV.")
    if magic == b"PAR1":
        table = _from_records(path, _parquet_records(path, max_bytes))
    else:
        text = read_text(path, max_bytes)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text)
        table = _from_records(path, _json_records(path, text)) if is_json else _read_csv(path, text, expected)
    if not table.rows:
        raise InputError(f"{path} has no rows")
    return table


def _from_records(path: Path, records: list[tuple[str, Any]]) -> Table:
    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected an object with named fields, not {record!r:.60}")
    return Table(path, list(dict.fromkeys(key for _, record in records for key in record)), records)


def _json_records(path: Path, text: str) -> list[tuple[str, Any]]:
    def parse(part: str, first_line: int) -> Any:
        try:
            return json.loads(part)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(f"{path}, line {line}: not valid JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"{path}, line {first_line}: the JSON is nested too deeply or too large"
            ) from error

    lines = [
        (number, line.lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if len(lines) != 1 and all(re.fullmatch(r"\s*\{.*\}\s*", line) for _, line in lines[:1]):
        return [(f"{path}, line {number}", parse(line, number)) for number, line in lines]
    value = parse(text, 1)
    if isinstance(value, dict):  # one record, or a wrapper such as {"data": [...]}
        lists = [
            item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)
        ]
        value = lists[0] if len(lists) == 1 else [value]
    items = value if isinstance(value, list) else [value]
    return [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]


def _parquet_records(path: Path, max_bytes: int) -> list[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > max_bytes:
                raise InputError(
                    f"{path} holds more than the limit of {max_bytes / 2**20:g} MiB for such a file"
                )
            return [(f"{path}, row {number}", row) for number, row in enumerate(file.read().to_pylist(), 1)]
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated, damaged or not Parquet: {error}") from error


def _read_csv(path: Path, text: str, expected: Iterable[str]) -> Table:
    wanted = set(map(fold, expected))
    lines = io.StringIO(text).readlines()

    def fit(candidate: tuple[int, str]) -> tuple[int, int]:
        number, separator = candidate
        cells = [cell.strip(' "') for cell in lines[number].rstrip("\n").split(separator)]
        known = len(wanted.intersection(map(fold, cells)))
        return known, sum(map(bool, cells)) if not known else 0

    candidates = [(number, mark) for number in range(min(len(lines), _TITLE_ROWS)) for mark in _SEPARATORS]
    if not candidates:
        return Table(path, [], [])
    start, separator = max(candidates, key=fit)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    try:
        columns = [cell.strip() for cell in next(reader)]
        for cells in reader:
            place, cells = f"{path}, line {start + reader.line_num}", [cell.strip() for cell in cells]
            if (
                not any(cells) or [cell.lstrip("\ufeff") for cell in cells] == columns
            ):  # files joined end to end
                continue
            if any(cells[len(columns) :]):
                raise InputError(
                    f"{place} has {len(cells)} cells, but the header has {len(columns)}. "
                    f"Put quotes around a value that holds {separator!r}."
                )
            rows.append((place, dict(zip(columns, cells, strict=False))))
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: not valid CSV ({error})") from error
    return Table(path, columns, rows, separator)
