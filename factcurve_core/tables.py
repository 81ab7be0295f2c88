"""A whole file of records, whose columns are looked up by name."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.records import Record, fold, iter_records

MAX_BYTES = 2**28


@dataclass(frozen=True)
class RecordTable:
    path: Path
    columns: list[str]
    rows: list[Record]

    def find(self, *names: str) -> str | None:
        """Return the first of `names` that is a column, whatever its letter case and spacing."""
        for name in names:
            matches = [column for column in self.columns if fold(column) == fold(name)]
            exact = [column for column in matches if column.rstrip() == name]
            if len(matches) > 1 and len(exact) != 1:
                raise InputError(
                    f"{self.path} has {len(matches)} columns named '{name}'. Rename all but one."
                )
            if matches:
                return (exact or matches)[0]
        return None

    def column(self, names: Sequence[str], setting: str) -> str:
        column = self.find(*names)
        if column is None:
            hint = did_you_mean(names[0], filter(str.strip, self.columns))
            raise InputError(f"{self.path} has no column '{names[0]}'. Name it with {setting}; {hint}")
        return column


def read_table(path: Path, expected: Collection[str], max_bytes: int = MAX_BYTES) -> RecordTable:
    rows = list(iter_records(path, expected, max_bytes=max_bytes))
    if not rows:
        raise InputError(f"{path} has no rows")
    for place, record in rows:
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected an object with named fields, not {record!r:.60}")
    return RecordTable(path, list(dict.fromkeys(key for _, record in rows for key in record)), rows)
