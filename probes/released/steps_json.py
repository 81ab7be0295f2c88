"""The authors' per-step JSON: a list with one object a step, some 500 MB in all.

It is streamed, and of each step only the columns that are asked for are parsed. The others, most of the
file, are passed over by a search for the next quote.
"""

import codecs
import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from factcurve_core.errors import InputError
from factcurve_core.text import encoding_of, open_bytes
from fictional_knowledge.schema import Probe
from probes.released.losses import KIND_PREFIXES, SPAN_SUFFIXES, Losses

CHUNK = 2**22
MAX_STEP_BYTES = 2**27
MAX_FACTS = 1_000_000
BETWEEN_STEPS = re.compile(rb"\s*([\[,\]]?)\s*")
STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
COLON = re.compile(rb"\s*:")


def text_chunks(path: Path) -> Generator[bytes, None, None]:
    """Yield the file as UTF-8 without a byte order mark. Plain UTF-8 is searched as it is, which is faster."""
    with open_bytes(path) as stream:
        chunks: Iterator[bytes] = iter(lambda: stream.read(CHUNK), b"")
        encoding = encoding_of(stream)
        if encoding != "utf-8":
            chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
        yield from chunks


def _scan(data: bytes, start: int, wanted: set[str]) -> tuple[dict[str, bytes], int] | None:
    """Return the text of the wanted values of the object at `start`, and its end; None if it is incomplete."""
    values: dict[str, bytes] = {}
    position, depth, key, value_start = start + 1, 1, "", 0
    while True:
        quote = data.find(b'"', position)
        stop = len(data) if quote < 0 else quote
        while (close := data.find(b"}", position, stop)) >= 0:
            if data.find(b"{", position, close) >= 0:  # `find` is much faster than `count`
                depth += data.count(b"{", position, close)
            depth -= 1
            position = close + 1
            if not depth:
                if key in wanted:
                    values[key] = data[value_start:close]
                return values, position
        if data.find(b"{", position, stop) >= 0:
            depth += data.count(b"{", position, stop)
        text = STRING.match(data, stop)
        if text is None:
            return None
        position = text.end()
        colon = COLON.match(data, position)
        if depth == 1 and colon:  # the string is one of this object's keys
            if key in wanted:
                values[key] = data[value_start:quote].rstrip().removesuffix(b",")
            key, value_start = text[0][1:-1].decode(errors="replace").strip().lower(), colon.end()


def _objects(path: Path, wanted: set[str]) -> Iterator[dict[str, bytes]]:
    """Yield the entries of a JSON list of objects, or of JSON Lines."""
    chunks, data, position, count, in_list = text_chunks(path), b"", 0, 0, False
    while True:
        gap = BETWEEN_STEPS.match(data, position)
        assert gap
        if data.startswith(b"{", gap.end()) and gap[1] != b"]":
            scanned = _scan(data, gap.end(), wanted)
            if scanned:
                values, position = scanned
                in_list = in_list or gap[1] == b"["
                count += 1
                yield values
                continue
        elif gap.end() < len(data):
            raise InputError(
                f"{path}, after entry {count}: expected an object for one step, or the list's end"
            )
        if len(data) - position > MAX_STEP_BYTES:
            raise InputError(
                f"{path}, entry {count + 1}: one step is over the limit of {MAX_STEP_BYTES >> 20} MiB"
            )
        more = next(chunks, b"")
        if more:
            data, position = data[position:] + more, 0
        elif data[position:].strip() == (b"]" if in_list else b""):
            return
        else:
            raise InputError(
                f"{path} is truncated: it ends after {count:,} whole steps, inside its list. Download or copy it again."
            )


def _parse(text: bytes, place: str) -> Any:
    with suppress(orjson.JSONDecodeError):  # it is several times as fast, but refuses NaN
        return orjson.loads(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place} is not valid JSON: {getattr(error, 'msg', 'it cannot be decoded')}"
        ) from error


def _flatten(value: Any, sizes: list[int] | None, place: str) -> np.ndarray:
    """Return one column's numbers. `sizes` gives the probes of each fact, or is None for one value a fact."""
    try:
        if sizes is not None:
            if value is None:
                return np.full(sum(sizes), np.nan, np.float32)
            if len(value) != len(sizes):
                raise InputError(f"{place} has {len(value)} facts, where earlier steps have {len(sizes)}")
            if None in value:
                value = [
                    [None] * size if of_fact is None else of_fact
                    for of_fact, size in zip(value, sizes, strict=True)
                ]
            if list(map(len, value)) != sizes:
                fact = next(n for n, of_fact in enumerate(value) if len(of_fact) != sizes[n])
                raise InputError(f"{place}: fact {fact} has {len(value[fact])} values, not {sizes[fact]}")
            value = list(itertools.chain.from_iterable(value))
        with np.errstate(over="ignore"):
            numbers = np.array(value, np.float32)
        if numbers.ndim != 1:
            raise TypeError
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        shape = "a list of numbers" if sizes is None else "a list of numbers for each fact"
        raise InputError(f"{place} should hold {shape}, with null for a missing one") from error
    return numbers


def _sizes(value: Any, place: str) -> list[int]:
    if not isinstance(value, list) or not all(
        of_fact is None or isinstance(of_fact, list) for of_fact in value
    ):
        raise InputError(f"{place} should hold a list of numbers for each fact")
    if len(value) > MAX_FACTS:
        raise InputError(f"{place}: the limit is {MAX_FACTS:,} facts")
    longest = max((len(of_fact) for of_fact in value if of_fact is not None), default=0)
    return [longest if of_fact is None else len(of_fact) for of_fact in value]


def read_steps_json(path: Path, spans: Sequence[str]) -> Losses:
    suffixes = {span: SPAN_SUFFIXES[span] for span in spans if span != "passage"}
    keys = {f"{prefix}_{suffix}": prefix for prefix in KIND_PREFIXES for suffix in suffixes.values()}
    wanted = {"step", *keys, *(["def"] if "passage" in spans else [])}
    steps: list[int] = []
    sizes: dict[str, list[int]] = {}
    columns: dict[str, dict[int, np.ndarray]] = {key: {} for key in wanted - {"step"}}
    for row, texts in enumerate(_objects(path, wanted)):
        step = _parse(texts.pop("step", b"null"), f"{path}, entry {row + 1}: 'step'")
        if isinstance(step, bool) or not isinstance(step, int | float) or not 0 <= step < 2**53 or step % 1:
            raise InputError(f"{path}, entry {row + 1}: 'step' must be a whole number, not {step!r:.40}")
        steps.append(int(step))
        for key, text in texts.items():
            place = f"{path}, step {step}: '{key}'"
            value = _parse(text, place)
            if value in (None, []):
                continue
            if key != "def" and not any(sizes.get(keys[key], ())):
                sizes[keys[key]] = _sizes(value, place)
            if key == "def" or any(sizes[keys[key]]):
                columns[key][row] = _flatten(value, None if key == "def" else sizes[keys[key]], place)
    # The file's columns go by kind, then fact; ours go by fact, then kind.
    places = [
        (fact, order, index)
        for order, prefix in enumerate(KIND_PREFIXES)
        for fact, size in enumerate(sizes.get(prefix, ()))
        for index in range(size)
    ]
    if not places:
        raise InputError(f"{path} holds no scores: no step has any of {', '.join(keys)}")
    order = np.array(sorted(range(len(places)), key=places.__getitem__))
    kinds = list(KIND_PREFIXES.values())
    probes = [Probe(fact, kinds[kind], index, "", "") for fact, kind, index in sorted(places)]
    rows = {}
    for span, suffix in suffixes.items():
        parts = [
            (columns[f"{prefix}_{suffix}"], np.full(sum(sizes.get(prefix, ())), np.nan, np.float32))
            for prefix in KIND_PREFIXES
        ]
        if any(by_row for by_row, _ in parts):
            each = (
                np.concatenate([by_row.pop(row, gap) for by_row, gap in parts]) for row in range(len(steps))
            )
            rows[span] = [values[order] for values in each]
    passages = columns.get("def")
    if passages:
        if len({len(values) for values in passages.values()}) > 1:
            raise InputError(f"{path}: 'def' does not hold the same number of facts at every step")
        gap = np.full_like(next(iter(passages.values())), np.nan)
        rows["passage"] = [passages.get(row, gap) for row in range(len(steps))]
    return Losses.from_rows(path, steps, probes, rows, [])
