"""Streaming the documents of a text corpus: text, a file of records, or a dataset."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.records import RECORD_SUFFIXES, iter_records
from factcurve_core.text import MAX_LINE_CHARACTERS, is_binary, open_bytes, plain_suffix, text_lines
from injection.corpus.layouts import find_sources

TextUnit = Literal["line", "paragraph", "file"]
IDS, MASK, LABELS = "input_ids", "attention_mask", "labels"  # the columns of transformers' tokenised rows
MESSAGES = "messages"


class Tokenised(NamedTuple):
    place: str
    ids: list[int]  # without padding


class Conversation(NamedTuple):
    place: str
    messages: list[Any]  # as the file has them


Document = str | Tokenised | Conversation


def iter_documents(
    paths: Sequence[str],
    *,
    field: str = "text",
    split: str = "train",
    name: str | None = None,
    unit: TextUnit = "line",
) -> Iterator[str]:
    """Yield the non-blank documents of files, folders, globs and hub datasets, in bounded memory.

    `unit` says what a document is in a plain text file. `name` and `split` pick a part of a dataset.
    """
    for document in read_documents(paths, field, split, name, unit):
        if not isinstance(document, str):
            kind = "token ids" if isinstance(document, Tokenised) else "messages"
            raise InputError(
                f"{document.place} holds {kind}, but this needs text. Name its column in `field`."
            )
        yield document


def read_documents(
    paths: Sequence[str], field: str, split: str, name: str | None, unit: TextUnit
) -> Iterator[Document]:
    """As `iter_documents`, but a row may also hold token ids or a conversation."""
    for source in find_sources(paths, split, name):
        if isinstance(source, Path):
            yield from read_file(source, field, unit)
        else:
            yield from itertools.filterfalse(_is_blank, _read_hub(source, name, split, field))


def _is_blank(document: Document) -> bool:
    if isinstance(document, str):
        return not document.strip()
    _, content = document
    return not content


def _read_hub(dataset: str, name: str | None, split: str, field: str) -> Iterator[Document]:
    import datasets

    try:
        rows = datasets.load_dataset(dataset, name, split=split, streaming=True)
    except Exception as error:  # the hub client has no common error type
        if re.search("trust_remote_code|Dataset scripts", str(error)):
            raise InputError(
                f"corpus: the hub dataset '{dataset}' is made by a script, which factcurve does not run. "
                "Download its data files, and name those."
            ) from error
        raise InputError(
            f"corpus: '{dataset}' is not a file here, and cannot be loaded as a hub dataset: {error}"
        ) from error
    for number, row in enumerate(rows, 1):
        yield _content_of(row, field, f"{dataset}, row {number}")


def read_file(path: Path, field: str, unit: TextUnit) -> Iterator[Document]:
    suffix = plain_suffix(path)
    if suffix in (".xlsx", ".pdf", ".docx", ".pt", ".pkl", ".safetensors", ".npz", ".h5"):
        raise InputError(
            f"{path}: a corpus cannot be a {suffix} file. Save text as JSON Lines or Parquet, and ids as .npy."
        )
    if suffix == ".arrow":
        rows = _arrow_rows(path, field)
    elif suffix in RECORD_SUFFIXES or _holds_records(path, field):
        rows = iter_records(path, [field, IDS, MASK, LABELS, MESSAGES], only_expected=True)
    else:
        return itertools.filterfalse(_is_blank, _read_plain(path, unit))
    return itertools.filterfalse(_is_blank, (_content_of(row, field, place) for place, row in rows))


def _arrow_rows(path: Path, field: str) -> Iterator[tuple[str, Any]]:
    """`datasets` saves Arrow's stream format; other tools write its file format."""
    import pyarrow

    try:
        with open_bytes(path) as stream:
            if stream.peek(6).startswith(b"ARROW1"):
                stream.read(8)  # a stream follows
            number = 0
            for batch in pyarrow.ipc.open_stream(stream):
                names = batch.schema.names
                text = [name for name in names if name.strip().lower() == field.lower() != IDS]
                others = [name for name in names if name in (IDS, MASK, LABELS, MESSAGES)]
                columns = batch.select(text or others or names)
                for start in range(0, len(batch), 256):
                    for row in columns.slice(start, 256).to_pylist():
                        number += 1
                        yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is a truncated or damaged Arrow file ({error}). Write it again.") from error


def _holds_records(path: Path, field: str) -> bool:
    """JSON Lines under another name must not be trained on as if its braces were prose."""
    with open_bytes(path) as stream:
        if stream.peek(4).startswith(b"PAR1"):
            return True
        if stream.peek(4).startswith(b"PK\x03\x04"):
            raise InputError(f"{path} is a zip archive. Unpack it, and name the files in it.")
        if is_binary(stream):
            raise InputError(
                f"{path} is binary, not text. If it is a flat array of token ids, set `dtype`. "
                "If it is UTF-16 without a byte order mark, save it as UTF-8."
            )
        first = next((line for line in text_lines(stream, path) if line.strip()), "")
    return first.lstrip().startswith("{") and bool(
        re.search(rf'"({re.escape(field)}|{IDS}|{MESSAGES})"\s*:', first, re.IGNORECASE)
    )


def _read_plain(path: Path, unit: TextUnit) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    with open_bytes(path) as stream:
        for number, line in enumerate(text_lines(stream, path), 1):
            if "\0" in line:
                raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
            lines.append(line)
            size += len(line)
            if size > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}: past the limit of {MAX_LINE_CHARACTERS:,} characters for one document. Split it."
                )
            if unit == "line" or (unit == "paragraph" and not line.strip()):
                yield "".join(lines).strip()
                lines, size = [], 0
    yield "".join(lines).strip()


def _find_key(keys: Iterable[str], field: str, place: str) -> str:
    keys = list(keys)
    matches = [key for key in keys if key.strip().lower() == field.lower()]
    if not matches and field == "text" and IDS in keys:
        return IDS
    if not matches and field == "text":
        matches = [key for key in keys if key.strip().lower() == MESSAGES]
    if len(matches) != 1:
        raise InputError(
            f"{place}: there is no field '{field}' (set by `field`); {did_you_mean(field, keys)}"
        )
    return matches[0]


def _content_of(row: Any, field: str, place: str) -> Document:
    if isinstance(row, Mapping):
        key = field if field in row else _find_key(row, field, place)
        row, columns = row[key], row
        if key != "text" and isinstance(row, list) and set(map(type, row)) <= {int}:
            return _tokenised(row, columns, place)
        if key != "text" and isinstance(row, list) and isinstance(row[0], Mapping):
            return Conversation(place, row)
        if key.strip().lower() == MESSAGES and row:
            return _spelled_conversation(row, place)
    if row is not None and not isinstance(row, str):
        raise InputError(f"{place}: '{field}' should be text, not {type(row).__name__}")
    text = row or ""
    # Scraped JSON can escape half of a surrogate pair, which no tokenizer accepts.
    return text.encode(errors="replace").decode()


def _tokenised(ids: list[int], columns: Mapping[str, Any], place: str) -> Tokenised:
    mask, labels = columns.get(MASK), columns.get(LABELS)
    if not isinstance(mask, list) or len(mask) != len(ids):
        mask = [1] * len(ids)
    if isinstance(labels, list) and list(itertools.compress(labels, mask))[:2] == [-100, -100]:
        raise InputError(
            f"{place}: its `labels` leave the prompt out of the loss, but token ids are trained on in full. "
            "Give the rows as `messages`, or drop that column."
        )
    return Tokenised(place, list(itertools.compress(ids, mask)))


def _spelled_conversation(cell: Any, place: str) -> Conversation:
    """A CSV cell, and often a Parquet one, holds the messages as JSON."""
    try:
        messages = json.loads(cell)
    except (ValueError, TypeError, RecursionError):
        messages = None
    if not isinstance(messages, list):
        raise InputError(
            f"{place}: `messages` should be a JSON list of objects with `role` and `content`, not {cell!r:.60}"
        )
    return Conversation(place, messages)
