"""The stored probe log: an HDF5 snapshot, and a journal of the steps that came after it.

HDF5 does not survive a kill inside a write, so the snapshot is never changed in place. Steps go to the
journal, and now and then both are folded into a new snapshot that replaces the old one by a rename.
"""

import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from factcurve_core.errors import InputError
from probes.log.checked import decode_texts, read_attributes
from probes.log.journal import JournalReader, journal_head
from probes.log.types import Arm, Injection, Series

logger = logging.getLogger("factcurve")
FORMAT_VERSION = 3  # the latest; a log is written in the earliest format that can describe it
# A log declares, for each group of growing datasets, its clock: the dataset that gives the step of each row.
# A clock called `steps` counts the updates made so far, and one called `step` numbers the batch trained on.
# Format 1 declared none, and had these.
BASE_CLOCKS = {
    **dict.fromkeys(("steps", "tokens", "sentence", "passage", "target", "first"), "steps"),
    **{group: f"{group}/step" for group in ("train", "injections")},
}
STATIC_GROUPS = ("probes", "facts")  # everything else grows along its first axis
BLOCK_BYTES = 2**22
_HDF5_ERRORS = (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError)
_REMEDY = "Copy it again, restore it from a backup, or repeat the run in another folder."


def journal_path(path: Path) -> Path:
    return path.with_name(path.name + ".journal")


def clock_of(name: str, clocks: Mapping[str, str]) -> str:
    return clocks[name.rpartition("/")[0] or name]


class StoredLog:
    """A consistent, read-only view of a log, also while a run is writing it.

    Use it in a `with` block, which turns damage that is met inside into an error that names it.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        with ExitStack() as stack:
            # The journal is opened first. If a fold comes between the two, the ids differ and the
            # snapshot is the newer, complete one.
            try:
                journal_file = stack.enter_context(open(journal_path(self.path), "rb"))
            except FileNotFoundError:
                journal_file = None
            self.file = stack.enter_context(self._open_snapshot())
            with self._reading("its index or attributes"):
                self._datasets = _find_datasets(self.file)
                self._check_format()
                texts = read_attributes(self.file, self.path, self._datasets.values())
                self.status: str = texts["status"]
                self.meta: dict[str, Any] = json.loads(texts["meta"])
                self.clocks: dict[str, str] = BASE_CLOCKS | json.loads(texts.get("clocks", "{}"))
                self.arms = tuple(
                    Arm(arm["name"], arm["regime"], tuple(arm["facts"])) for arm in json.loads(texts["arms"])
                )
            head = journal_head(texts["snapshot_id"])
            self._has_journal = journal_file is not None
            self.journal: JournalReader | None = None
            if journal_file and journal_file.read(len(head)) == head:  # it continues this snapshot
                self.journal = JournalReader(journal_file)
            self._stack = stack.pop_all()

    def _open_snapshot(self) -> h5py.File:
        try:
            # Without a cache of chunks, since each is read once.
            return h5py.File(self.path, "r", locking=False, rdcc_nbytes=0)
        except FileNotFoundError as error:
            raise InputError(f"{self.path} does not exist") from error
        except PermissionError:
            raise
        except _HDF5_ERRORS as error:
            raise InputError(
                f"{self.path} is truncated, damaged or not an HDF5 file ({error}). {_REMEDY}"
            ) from error

    def _check_format(self) -> None:
        if not any(name.startswith("probes/") for name in self._datasets) or not len(self.file.attrs):
            raise InputError(f"{self.path} is an HDF5 file, but not a factcurve log")
        version = self.file.attrs["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has log format {version}, and this factcurve reads up to {FORMAT_VERSION}. "
                "Upgrade factcurve."
            )

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _HDF5_ERRORS as error:
            cause = "a checksum does not match" if "filter returned failure" in str(error) else error
            raise InputError(f"{self.path} is damaged in {part} ({cause!s:.200}). {_REMEDY}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            if isinstance(error, _HDF5_ERRORS) and not isinstance(error, InputError):
                self.verify()

    def verify(self) -> None:
        """Read every dataset, and so check every checksum."""
        for name in self._datasets:
            for _ in self._stored_blocks(name):
                pass

    @property
    def journal_problem(self) -> str | None:
        """A sentence on why later steps may be missing, if the journal is not as it should be."""
        name = journal_path(self.path).name
        if self.journal and self.journal.damaged:
            return f"{name} is damaged after step {self.updates}; the steps after that are left out."
        if self.journal or self.status != "running":
            return None
        if self._has_journal:
            return (
                f"{name} is damaged, or was not copied together with the log, so later steps may be missing."
            )
        return f"Later steps may be in {name}, which is not beside the log. Copy both files."

    def check_journal(self, checkpoint: int) -> None:
        """Refuse to go on if the journal has lost steps up to `checkpoint`, which were once safely in it.

        `checkpoint` is the step of the latest sound one. A damaged one may be ahead of a log that went back.
        """
        problem = self.journal_problem
        if self.status == "running" and self.updates < checkpoint:
            lost = problem or f"{journal_path(self.path).name} is cut short, or older than the checkpoint."
            raise InputError(
                f"{self.path} ends at step {self.updates}, but there is a checkpoint at step {checkpoint}. {lost} "
                f"If no sound journal is to be had, delete the checkpoints after step {self.updates}, and those "
                "steps are trained again."
            )
        if problem:
            logger.warning(problem)

    @property
    def updates(self) -> int:
        """The number of updates that the log covers."""
        batches = self.read("train/step")
        return int(batches[-1]) + 1 if len(batches) else 0

    def injections(self) -> list[Injection]:
        columns = (self.read(f"injections/{column.name}").tolist() for column in fields(Injection))
        return list(map(Injection, *columns))

    def count_behind(self, before_step: int | None = None) -> dict[str, int]:
        """Return the entry `passages_behind` of `meta`, or nothing if the log's own injections do not give it."""
        steps, rows = self.read("injections/step"), self.read("injections/row")
        if before_step is not None:
            steps, rows = steps[steps < before_step], rows[steps < before_step]
        if "trace" in self.meta or (rows < 0).any():  # a trace may hold only some of its run's facts
            return {}
        fronts = np.unique(steps * (rows.max(initial=0) + 1) + rows)  # one for each row that has a passage
        return {"passages_behind": len(rows) - len(fronts)}

    def measurements(self) -> dict[str, Series]:
        by_name = {}
        for dataset in self.growing_names():
            match = re.fullmatch("measurements/(.+)/values", dataset)
            if match:
                steps = self.read(clock_of(dataset, self.clocks))
                if len(steps):
                    by_name[match[1]] = Series(steps, self.read(dataset))
        return by_name

    def static_names(self) -> list[str]:
        return [name for name in self._datasets if name.partition("/")[0] in STATIC_GROUPS]

    def growing_names(self) -> list[str]:
        return sorted(
            {*self._datasets, *(self.journal.entries if self.journal else ())} - {*self.static_names()}
        )

    def texts(self, name: str) -> list[str]:
        with self._reading(f"'{name}'"):
            return [text.decode() for block in self._stored_blocks(name) for text in block.tolist()]

    def holds_text(self, name: str) -> bool:
        if name in self._datasets:
            return bool(h5py.check_string_dtype(self._datasets[name].dtype))
        entries = self.journal.entries.get(name, ()) if self.journal else ()
        return any(dtype.kind == "S" for _, dtype, _ in entries)

    def _stored_blocks(self, name: str) -> Iterator[np.ndarray]:
        dataset = self._datasets[name]
        with self._reading(f"'{name}'"):
            chunk = dataset.chunks[0] if dataset.chunks else 1
            rows = max(1, _rows_per_block(dataset) // chunk) * chunk
            for start in range(0, len(dataset), rows):
                yield dataset[start : start + rows]

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yield a growing dataset's rows in order, a bounded number at a time."""
        if name in self._datasets:
            yield from self._stored_blocks(name)
        if self.journal:
            arrays = self.journal.arrays(name)
            for first in arrays:
                yield np.concatenate([first, *itertools.islice(arrays, _rows_per_block(first) - 1)])

    def read(self, name: str) -> np.ndarray:
        """Return a whole dataset; one that nothing was written to is empty. Text comes as `str` objects."""
        if self.holds_text(name):
            with self._reading(f"'{name}'"):
                return np.concatenate(list(map(decode_texts, self.blocks(name))) or [np.empty(0, object)])
        if name in self._datasets and not (self.journal and name in self.journal.entries):
            with self._reading(f"'{name}'"):
                return self._datasets[name][:]
        return np.concatenate(list(self.blocks(name)) or [np.empty(0, np.int64)])


def _find_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Open everything, since h5py would report a damaged object as one that is absent."""
    items: dict[str, Any] = {}
    file.visititems(items.__setitem__)
    return {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}


def _rows_per_block(array: np.ndarray | h5py.Dataset) -> int:
    return max(1, BLOCK_BYTES // max(1, array.dtype.itemsize * int(np.prod(array.shape[1:]))))
