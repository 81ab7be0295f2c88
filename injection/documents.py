"""Streaming the documents of a text corpus: text, JSON Lines, Parquet, or a dataset on the hub."""

import bz2
import glob
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import zstandard

from fictional_knowledge.errors import InputError, did_you_mean
from fictional_knowledge.files import sniff_encoding
from injection.settings import is_hub_id

TextUnit = Literal["line", "paragraph", "file"]
MAX_DOCUMENT_CHARACTERS = 2**26
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_JSON = (".json", ".jsonl", ".ndjson")
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: io.BufferedReader(_ZstdReader(file)),
}


def expand_paths(patterns: Iterable[str | Path]) -> list[Path]:
    """Return the files named, in the order given. The matches of a glob, and a folder's files, are sorted."""
    files: list[Path] = []
    for pattern in map(str, patterns):
        if Path(pattern).is_dir():
            inside = Path(pattern).rglob("*")
            matches = [p for p in inside if not any(n.startswith(".") for n in p.relative_to(pattern).parts)]
            matches = [path for path in matches if path.stem.upper() not in ("README", "LICENSE")]
        elif Path(pattern).exists():
            matches = [Path(pattern)]
        else:
            matches = [Path(match) for match in glob.glob(pattern, recursive=True)]
        matches = sorted(path for path in matches if path.is_file())
        if not matches:
            raise InputError(f"corpus: no file matches {pattern}")
        files += matches
    return files


def iter_documents(
    paths: Sequence[str],
    *,
    field: str = "text",
    split: str = "train",
    name: str | None = None,
    unit: TextUnit = "line",
) -> Iterator[str]:
    """Yield the non-blank documents of files, folders, globs and hub datasets, in bounded memory.

    `unit` says what a document is in a plain text file. `name` and `split` pick a part of a hub dataset.
    """
    sources = [path if is_hub_id(str(path)) else expand_paths([path]) for path in paths]
    for source in sources:
        if isinstance(source, list):
            documents: Iterable[str] = (text for file in source for text in _read_file(file, field, unit))
        else:
            documents = _read_hub(str(source), name, split, field)
        yield from (text for text in documents if text.strip())


def _read_hub(dataset: str, name: str | None, split: str, field: str) -> Iterator[str]:
    import datasets

    try:
        rows = datasets.load_dataset(dataset, name, split=split, streaming=True)
    except Exception as error:  # the hub client has no common error type
        raise InputError(
            f"corpus: '{dataset}' is not a file here, and cannot be loaded as a hub dataset: {error}"
        ) from error
    for number, row in enumerate(rows, 1):
        yield _text_of(row, field, f"{dataset}, row {number}")


def _read_file(path: Path, field: str, unit: TextUnit) -> Iterator[str]:
    name = path.name.lower()
    suffix = Path(Path(name).stem if name.endswith(_COMPRESSED) else name).suffix
    if suffix in (".csv", ".tsv", ".xlsx", ".zip", ".tar", ".arrow", ".pdf", ".docx"):
        raise InputError(
            f"{path}: a corpus cannot be a {suffix} file. Save it as text, JSON Lines or Parquet."
        )
    with open(path, "rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet or suffix == ".parquet":
        return _read_parquet(path, field)
    if suffix in _JSON or _starts_with_record(path, field):
        return _read_json(path, field)
    return _read_plain(path, unit)


def _starts_with_record(path: Path, field: str) -> bool:
    """JSON Lines under another name must not be trained on as if its braces were prose."""
    first = next((line for line in _lines(path) if line.strip()), "")
    return first.lstrip().startswith("{") and bool(
        re.search(rf'"{re.escape(field)}"\s*:', first, re.IGNORECASE)
    )


def _lines(path: Path) -> Iterator[str]:
    number = 0
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            opener = next((o for magic, o in _OPENERS.items() if file.peek(8).startswith(magic)), None)
            stream = stack.enter_context(opener(file)) if opener else file
            encoding = sniff_encoding(stream.peek(64), path)
            text = stack.enter_context(io.TextIOWrapper(stream, encoding, errors="surrogateescape"))
            while line := text.readline(MAX_DOCUMENT_CHARACTERS + 1):
                number += 1
                _check_length(len(line), f"{path}, line {number}")
                if "\0" in line or not (line.isascii() or _is_unicode(line)):
                    raise InputError(
                        f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                    )
                yield line.removeprefix("\ufeff")  # files joined with `cat` have a mark at each seam
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise InputError(
            f"{path} is truncated, damaged or unreadable after line {number}: {error}"
        ) from error


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _check_length(characters: int, place: str) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{place}: past the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for one document or JSON list. "
            "Split it, or use JSON Lines."
        )


def _read_plain(path: Path, unit: TextUnit) -> Iterator[str]:
    if unit == "line":
        yield from (line.strip() for line in _lines(path))
        return
    lines: list[str] = []
    size = 0
    for line in _lines(path):
        lines.append(line)
        _check_length(size := size + len(line), str(path))
        if unit == "paragraph" and not line.strip():
            yield "".join(lines).strip()
            lines, size = [], 0
    yield "".join(lines).strip()


def _read_json(path: Path, field: str) -> Iterator[str]:
    if next((line for line in _lines(path) if line.strip()), "").lstrip().startswith("["):
        for number, row in enumerate(_parse(next(_read_plain(path, "file")), str(path)), 1):
            yield _text_of(row, field, f"{path}, item {number}")
        return
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            place = f"{path}, line {number}"
            yield _text_of(_parse(line, place), field, place)


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place}: not valid JSON ({error}). JSON Lines has one object on each line."
        ) from error


def _read_parquet(path: Path, field: str) -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open(path, "rb") as raw:
        sniff_encoding(raw.read(64), path)  # names a Git LFS pointer
    try:
        with pq.ParquetFile(path) as file:
            column = _find_key(file.schema_arrow.names, field, str(path))
            for batch in file.iter_batches(256, columns=[column]):
                yield from (_text_of(row, column, str(path)) for row in batch.to_pylist())
    except pa.ArrowException as error:
        raise InputError(f"{path} is truncated, damaged or not Parquet: {error}") from error


def _find_key(keys: Iterable[str], field: str, place: str) -> str:
    keys = list(keys)
    matches = [field] if field in keys else [key for key in keys if key.strip().lower() == field.lower()]
    if len(matches) != 1:
        raise InputError(
            f"{place}: there is no field '{field}' (set by `field`); {did_you_mean(field, keys)}"
        )
    return matches[0]


def _text_of(row: Any, field: str, place: str) -> str:
    if isinstance(row, Mapping):
        row = row[field if field in row else _find_key(row, field, place)]
    if row is not None and not isinstance(row, str):
        raise InputError(f"{place}: '{field}' should be text, not {type(row).__name__}")
    text = row or ""
    # Scraped JSON can escape half of a surrogate pair, which no tokenizer accepts.
    return text if text.isascii() or _is_unicode(text) else text.encode(errors="replace").decode()


class _ZstdReader(io.RawIOBase):
    """Reads every frame of a zstd file, and fails on a cut-off one, where zstandard's own reader just ends."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            data = (self._frame and between_frames and self._frame.unused_data) or self._file.read(4096)
            if not data:
                if between_frames:
                    return 0
                raise EOFError("the compressed data ends early")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size
