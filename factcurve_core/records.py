"""The one reader of records: JSON, JSON Lines, CSV, Markdown tables, .xlsx and Parquet, compressed or not."""

import csv
import io
import itertools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from factcurve_core.errors import InputError
from factcurve_core.text import MAX_LINE_CHARACTERS, open_bytes, plain_suffix, text_lines, too_large
from factcurve_core.workbooks import read_sheets

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".parquet", ".csv", ".tsv")
MAX_RECORDS = 1_000_000  # of a file that has a limit in bytes, and so is held whole
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # how far down a CSV file its header is looked for
_VISIBLE = re.compile(r"\S")
_RULE = re.compile(r"[-=:+]{3,}|:-+|-+:|--")  # a cell of the line under a Markdown table's header


class Record(NamedTuple):
    place: str  # the file, and the line or item in it, for messages
    value: Any  # a dictionary, except where a JSON file holds something else


class Cells(dict[str, str]):
    """A row of a CSV file or a workbook. Its values are all text, even where they spell a number or a list."""


def fold(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def iter_records(
    path: Path,
    expected: Collection[str] = (),
    *,
    max_bytes: int | None = None,
    unique_keys: bool = False,
    only_expected: bool = False,
    never_wrapper: Collection[str] = (),
) -> Iterator[Record]:
    """Yield a file's records. Its content decides the format, and only a JSON list is held whole.

    Args:
        expected: likely column names. They show a CSV file's header, and the list inside a JSON wrapper.
        max_bytes: the limit on the unpacked file. Without one, the limit is on each line or JSON value.
        unique_keys: refuse an object that gives a key twice, where JSON readers keep the last.
        only_expected: other columns may be left out, which saves reading them from Parquet.
        never_wrapper: keys that show a lone object to be a record, whatever list it holds.
    """
    wanted = set(map(fold, expected))
    with open_bytes(path, max_bytes) as stream:
        if stream.peek(4).startswith(b"PAR1"):
            records = _parquet_records(stream, path, wanted if only_expected else set(), max_bytes)
        elif stream.peek(4).startswith(b"PK\x03\x04"):
            records = _workbook_records(read_sheets(stream, path, max_bytes), path, wanted)
        elif stream.peek(4).startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path} is an old or encrypted workbook. Save it as .xlsx or CSV.")
        else:
            lines = text_lines(stream, path, max_bytes)
            limit = max_bytes or MAX_LINE_CHARACTERS
            records = _text_records(lines, path, wanted, set(map(fold, never_wrapper)), limit, unique_keys)
        for count, record in enumerate(records, 1):
            if max_bytes and count > MAX_RECORDS:
                raise too_many_rows(path)
            yield record


def unpacked_size(path: Path, max_bytes: int) -> int:
    """Return how many bytes a file's records take once they are unpacked. Past `max_bytes` it may raise instead."""
    with open_bytes(path, max_bytes) as stream:
        if stream.peek(4).startswith(b"PAR1"):
            import pyarrow.parquet

            return _parquet_size(pyarrow.parquet.ParquetFile(stream), path, max_bytes)
        if stream.peek(4).startswith(b"PK\x03\x04"):
            return sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
        return stream.seek(0, io.SEEK_END)


def too_many_rows(path: str | Path) -> InputError:
    return InputError(f"{path} is past the limit of {MAX_RECORDS:,} rows for such a file")


def _text_records(
    rest: Iterator[str], path: Path, wanted: set[str], whole: set[str], limit: int, unique_keys: bool
) -> Iterator[Record]:
    head, filled = [], 0
    for line in rest:
        head.append(line)
        if not line.isspace():
            filled += 1
        if filled == _TITLE_ROWS:
            break
    lines, suffix = itertools.chain(head, rest), plain_suffix(path)
    if suffix in JSON_SUFFIXES or re.match(r"\s*(\[\s*)?\{", "".join(line[:200] for line in head)):
        yield from _json_records(_json_values(lines, path, limit, unique_keys), path, wanted, whole)
        return
    # The header is the line, under the separator, that fits best.
    candidates = list(itertools.product(range(len(head)), _SEPARATORS))
    fits = [_header_fit(head[start].split(separator), wanted) for start, separator in candidates]
    if suffix in (".parquet", ".xlsx") and not any(known for known, _ in fits):
        name = {".parquet": "Parquet", ".xlsx": "a workbook"}[suffix]
        raise InputError(f"{path} is truncated, damaged or not {name}. Write or download it again.")
    if filled:
        start, separator = candidates[fits.index(max(fits))]
        markdown = separator == "|" and head[start].lstrip().startswith("|")
        rows = _csv_rows(itertools.islice(lines, start, None), path, start, separator, markdown)
        yield from _table_records(rows, separator)


def _json_values(
    lines: Iterator[str], path: Path, limit: int, unique_keys: bool
) -> Iterator[tuple[int, Any]]:
    """Yield values that follow one another, each with the line on which it starts."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path}, from line {number}: an object gives '{repeated}' twice. Keep one.")
        return result

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats if unique_keys else None)
    number = 1
    for text in lines:
        position = counted = 0
        while match := _VISIBLE.search(text, position):
            number, counted = number + text.count("\n", counted, match.start()), match.start()
            try:
                value, position = decoder.raw_decode(text, counted)
            except InputError:
                raise
            except json.JSONDecodeError as error:
                # No token spans lines, so a value that is only unfinished fails at the very end.
                more = _take(lines, 3 * (len(text) - counted)) if error.pos >= len(text) else ""
                if not more:
                    end = min(error.pos, len(text.rstrip()))
                    line, column = number + text.count("\n", counted, end), end - text.rfind("\n", 0, end)
                    raise InputError(
                        f"{path}, line {line}, column {column}: this is not valid JSON ({error.msg}). "
                        "JSON allows no comments, single quotes or trailing commas."
                    ) from error
                if len(text) - counted > limit:
                    raise InputError(
                        f"{path}, line {number}: past the limit of {limit:,} characters for one JSON value. "
                        "Split it, or use JSON Lines."
                    ) from error
                text, position, counted = text[counted:] + more, 0, 0
            except (RecursionError, ValueError) as error:
                raise InputError(
                    f"{path}, line {number}: not valid JSON, as it nests too deeply or holds a huge number"
                ) from error
            else:
                yield number, value
        number += text.count("\n", counted)


def _take(lines: Iterator[str], characters: int) -> str:
    """Return whole lines, until they hold so many characters."""
    text = io.StringIO()
    while text.tell() < characters and text.write(next(lines, "")):
        pass
    return text.getvalue()


def _json_records(
    values: Iterator[tuple[int, Any]], path: Path, wanted: set[str], whole: set[str]
) -> Iterator[Record]:
    first = list(itertools.islice(values, 2))
    if len(first) == 1:
        first = [(first[0][0], _unwrapped(first[0][1], wanted, whole))]
    items = itertools.count(1)
    for number, value in itertools.chain(first, values):
        if isinstance(value, list):
            yield from (Record(f"{path}, item {next(items)}", item) for item in value)
        else:
            yield Record(f"{path}, line {number}", value)


def _unwrapped(value: Any, wanted: set[str], whole: set[str]) -> Any:
    """Return the list in a wrapper such as {"data": [...]}. A lone record that holds a list stays whole."""
    if not isinstance(value, dict) or whole.intersection(map(fold, value)):
        return value
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) != 1:
        return value
    outside, inside = (len(wanted.intersection(map(fold, keys))) for keys in (value, lists[0][0]))
    return lists[0] if inside > outside or not outside else value


def _parquet_records(
    stream: io.BufferedReader, path: Path, wanted: set[str], max_bytes: int | None
) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(stream if stream.seekable() else io.BytesIO(stream.read())) as file:
            if max_bytes:
                _parquet_size(file, path, max_bytes)
            columns = [name for name in file.schema_arrow.names if fold(name) in wanted]
            rows = (
                row for batch in file.iter_batches(256, columns=columns or None) for row in batch.to_pylist()
            )
            yield from (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is a truncated or damaged Parquet file ({error}). Write or download it again."
        ) from error


def _parquet_size(file: Any, path: Path, max_bytes: int) -> int:
    """Return the size of the decoded rows, or refuse a file that is past a limit."""
    if file.metadata.num_rows > MAX_RECORDS:
        raise too_many_rows(path)
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    if sum(group.total_byte_size for group in groups) > max_bytes:
        raise too_large(path, max_bytes)
    # The stated sizes count a repeated value once, so decode it all, a little at a time.
    size = 0
    for batch in file.iter_batches(64):
        size += batch.nbytes
        if size > max_bytes:
            raise too_large(path, max_bytes)
    return size


def _header_fit(cells: Sequence[str], wanted: set[str]) -> tuple[int, int]:
    """Rank a row as the header: by its wanted names, or without any by its filled cells."""
    names = [cell.strip(' "\n') for cell in cells]
    known = len(wanted.intersection(map(fold, names)))
    return known, 0 if known else sum(map(bool, names))


def _workbook_records(sheets: dict[str, list[list[str]]], path: Path, wanted: set[str]) -> Iterator[Record]:
    tables = {}  # by sheet: how well its header fits, and its rows from the header on
    for name, cells in sheets.items():
        rows = [(f"{path}, sheet '{name}', row {n}", row) for n, row in enumerate(cells, 1) if any(row)]
        fits = [_header_fit(row, wanted) for _, row in rows[:_TITLE_ROWS]]
        if fits:
            tables[name] = (max(fits), rows[fits.index(max(fits)) :])
    if not tables:
        return
    # One known name is what a sheet of notes may have too.
    likely = [name for name, ((known, _), _) in tables.items() if known > 1]
    if len(likely) > 1:
        raise InputError(
            f"{path} has a table in each of the sheets {', '.join(map(repr, likely))}. Join them, or hide all but one."
        )
    _, rows = max(tables.values(), key=lambda table: table[0])
    yield from _table_records(iter(rows), "")


def _csv_rows(
    lines: Iterable[str], path: Path, start: int, separator: str, markdown: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and cells. `start` lines of the file come before `lines`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    if markdown:  # it has no quotes, and a backslash escapes only a bar
        lines = (re.sub(r"\\(?!\|)", r"\\\\", line) for line in lines)
        reader = csv.reader(lines, delimiter="|", quoting=csv.QUOTE_NONE, escapechar="\\")
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    fence_closed = False
    try:
        for row in reader:
            place, cells = f"{path}, line {start + reader.line_num}", [cell.strip() for cell in row]
            if cells == ["```"]:
                fence_closed = True
            elif fence_closed and any(cells):
                raise InputError(f"{place} comes after the ``` that ends the table. Remove one of them.")
            else:
                yield place, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: not valid CSV ({error})") from error


def _table_records(rows: Iterator[tuple[str, list[str]]], separator: str) -> Iterator[Record]:
    """The first row is the header."""
    _, header = next(rows, ("", []))
    # A repeated name gets trailing spaces: both columns are kept, and whoever looks one up can refuse it.
    columns = [name + " " * header[:number].count(name) for number, name in enumerate(header)]
    for number, (place, cells) in enumerate(rows):
        if any(cells[len(columns) :]):
            raise InputError(
                f"{place} has {len(cells)} cells, but the header has {len(columns)}. "
                f"Put quotes around a value that holds {separator!r}."
            )
        is_rule = all(_RULE.fullmatch(cell) or (cell == "-" and not number) for cell in cells if cell)
        if any(cells) and not is_rule and cells != header:  # files joined end to end repeat the header
            yield Record(place, Cells(itertools.zip_longest(columns, cells[: len(columns)], fillvalue="")))
