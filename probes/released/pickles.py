"""The authors' `ppl_logs` folder: one pickle a step and rank. No code that a pickle names is ever loaded."""

import io
import pickle
import pickletools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from factcurve_core.compression import COMPRESSED_SUFFIXES
from factcurve_core.errors import InputError
from factcurve_core.text import open_bytes
from fictional_knowledge.schema import PAPER_KINDS, Probe
from probes.log.notices import Notice
from probes.released.losses import SPAN_SUFFIXES, Losses

FILE_NAME = re.compile(
    rf"(\d{{1,15}})-(\d{{1,9}})\.pkl({'|'.join(map(re.escape, COMPRESSED_SUFFIXES))})?", re.IGNORECASE
)
LABEL = re.compile(r"(mem|gen|hard_gen|gen_hard|def)-(\d{1,6})-(\d{1,6})")
KIND_NUMBERS = {"mem": 0, "gen": 1, "hard_gen": 2, "gen_hard": 2, "def": 3}
PASSAGE = 3
MAX_BYTES = 2**26
Place = tuple[int, int, int]  # fact, kind, index


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"{module:.60}.{name:.60}")


def load_plain(path: Path) -> tuple[Any, int]:
    """Return what the pickle holds, and its size in bytes."""
    with open_bytes(path) as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for one step and rank")
    try:
        # The unpickler allocates whatever a memo index or a length asks for, before it reads on.
        for code, argument, _ in pickletools.genops(data):
            if code.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("a reference is out of range")
        return _PlainUnpickler(io.BytesIO(data)).load(), len(data)
    except InputError as error:
        raise InputError(
            f"{path} names the class or function {error}, and loading that could run code. Only lists, "
            "dictionaries, text and numbers are read: save tensors and arrays with .tolist()."
        ) from error
    except Exception as error:  # a damaged pickle raises nearly anything
        raise InputError(
            f"{path} is truncated, damaged or not a pickle ({error!s:.80}). Copy it again."
        ) from error


def _entries(path: Path) -> Iterator[tuple[Place, tuple[Any, ...]]]:
    """Yield each probe's place, and its losses in the order of SPAN_SUFFIXES."""
    batches, room = load_plain(path)  # a pickle can repeat one object without end, at two bytes a time
    keys = ("metadata", *SPAN_SUFFIXES.values())
    if not isinstance(batches, list | tuple):
        raise InputError(f"{path} should hold a list of objects with {', '.join(keys)}")
    for number, batch in enumerate(batches):
        columns = [batch.get(key) if isinstance(batch, dict) else None for key in keys]
        lists = [column for column in columns if isinstance(column, list | tuple)]
        if len(lists) < len(keys) or len(set(map(len, lists))) > 1:
            raise InputError(f"{path}, entry {number}: {', '.join(keys)} should be lists of one length")
        room -= len(lists[0])
        if room < 0:
            raise InputError(f"{path} repeats its entries more often than any log does")
        for label, *losses in zip(*lists, strict=True):
            if isinstance(label, list | tuple) and len(label) == 1:
                label = label[0]
            match = LABEL.fullmatch(label) if isinstance(label, str) else None
            if not match:
                shown = f"{label!r:.40}" if isinstance(label, str) else f"a {type(label).__name__}"
                raise InputError(f"{path}, entry {number}: metadata should read like 'mem-12-3', not {shown}")
            if not all(
                loss is None or (type(loss) in (float, int) and not abs(loss) > 1e30) for loss in losses
            ):
                losses = [_odd_loss(loss, f"{path}, entry {number}, {label}") for loss in losses]
            yield (int(match[2]), KIND_NUMBERS[match[1]], int(match[3])), tuple(losses)


def _odd_loss(loss: Any, place: str) -> float | None:
    if loss is not None and type(loss) not in (float, int):
        raise InputError(f"{place}: a loss should be a number or None, not a {type(loss).__name__}")
    return None if loss is None or abs(loss) > 1e30 else loss


def step_files(folder: Path) -> dict[int, list[Path]]:
    """Return each step's files, in the order of steps and ranks."""
    numbered = []
    for path in folder.iterdir():
        match = FILE_NAME.fullmatch(path.name)
        if match:
            numbered.append((int(match[1]), int(match[2]), path))
    by_step = defaultdict(list)
    for step, _, path in sorted(numbered):
        by_step[step].append(path)
    return by_step


def read_pickles(folder: Path, spans: Sequence[str]) -> Losses:
    files = step_files(folder)
    columns: dict[Place, int] = {}
    tables, disagreements = [], 0
    for paths in files.values():
        entries = [entry for path in paths for entry in _entries(path)]
        where = np.array([columns.setdefault(place, len(columns)) for place, _ in entries], int)
        losses = np.array([values for _, values in entries], np.float32).reshape(-1, len(SPAN_SUFFIXES))
        table = np.full((len(columns), len(SPAN_SUFFIXES)), np.nan, np.float32)
        for span, values in enumerate(losses.T):  # ranks are padded with repeats; the first real value counts
            known = ~np.isnan(values)
            distinct, first = np.unique(where[known], return_index=True)
            table[distinct, span] = values[known][first]
        disagreements += int((np.abs(table[where] - losses) > 0.05).any(1).sum())
        tables.append(table)
    places = sorted(place for place in columns if place[1] != PASSAGE)
    if not places:
        raise InputError(f"{folder} holds no probe's scores")
    tables = [np.pad(t, ((0, len(columns) + 1 - len(t)), (0, 0)), constant_values=np.nan) for t in tables]
    order = np.array([columns[place] for place in places])
    rows = {span: [t[order, n] for t in tables] for n, span in enumerate(SPAN_SUFFIXES) if span in spans}
    if "passage" in spans and len(places) < len(columns):
        passages = [columns.get((fact, PASSAGE, 0), -1) for fact in range(places[-1][0] + 1)]
        rows["passage"] = [table[passages, -1] for table in tables]  # the last row is padding: NaN
    warnings = []
    ranks = max(map(len, files.values()))
    short = [step for step, paths in files.items() if len(paths) < ranks]
    if short:
        warnings.append(
            Notice(
                "missing-ranks",
                f"{len(short)} steps lack a file of some of the {ranks} ranks, first step {short[0]}.",
            )
        )
    if disagreements:
        warnings.append(
            Notice(
                "ranks-disagree",
                f"{disagreements} repeated scores differ by over 0.05 between ranks; the lowest rank counts.",
            )
        )
    probes = [Probe(fact, PAPER_KINDS[kind], index, "", "") for fact, kind, index in places]
    return Losses.from_rows(folder, list(files), probes, rows, warnings)
