"""Writing the probe log. docs/reference/formats.md describes the datasets."""

import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, Self

import h5py
import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.files import remove_partials, replacing, take_lock
from fictional_knowledge.schema import Probe
from probes.log.checked import LIBVER, write_array, write_attributes, write_rows, write_texts
from probes.log.journal import encode_record, journal_head
from probes.log.store import BASE_CLOCKS, FORMAT_VERSION, StoredLog, clock_of, journal_path
from probes.log.types import Arm, Injection

Record = dict[str, np.ndarray]  # dataset name -> rows to add along its first axis
Description = tuple[dict[str, Any], Sequence[Arm]]  # a log's meta and arms


@dataclass(frozen=True)
class LogHeader:
    """The part of a log that is known before the first step."""

    probes: Sequence[Probe]
    arms: Sequence[Arm]
    meta: dict[str, Any]
    passages: Sequence[str] = ()
    tables: Mapping[str, np.ndarray] = field(default_factory=dict)  # more datasets under probes/ or facts/

    def write_tables(self, file: h5py.File) -> None:
        for column in ("fact", "index"):
            write_array(
                file, f"probes/{column}", np.array([getattr(p, column) for p in self.probes], np.int64)
            )
        for column in ("kind", "input", "target"):
            write_texts(file, f"probes/{column}", [getattr(p, column) for p in self.probes])
        # These three are stored only where a probe has them.
        if any(probe.aliases for probe in self.probes):
            write_texts(file, "probes/aliases", [json.dumps(probe.aliases) for probe in self.probes])
        if any(probe.chat for probe in self.probes):
            write_array(file, "probes/chat", np.array([probe.chat for probe in self.probes]))
        replaced = [-1 if probe.replaces is None else probe.replaces for probe in self.probes]
        if max(replaced, default=-1) >= 0:
            write_array(file, "probes/replaces", np.array(replaced, np.int64))
        write_texts(file, "facts/passage", self.passages)
        for name, table in self.tables.items():
            write_array(file, name, np.asarray(table))


def injection_record(injections: Sequence[Injection]) -> Record:
    if not injections:
        return {}
    names = [column.name for column in fields(Injection)]
    return {f"injections/{n}": np.array([getattr(i, n) for i in injections], np.int64) for n in names}


class LogWriter:
    """The one writer of a log: `create`, `resume` or `fork`, then `append` each step, then `finish`.

    Constructing it takes the lock, so that a second writer is refused before it does any work.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = take_lock(self.path.with_name(f".{self.path.name}.lock"), self.path)
        self._journal: BinaryIO | None = None
        self._appended = 0  # records in the open journal
        self._clocks = dict(BASE_CLOCKS)
        remove_partials(self.path)
        remove_partials(journal_path(self.path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def declare(self, clocks: Mapping[str, str]) -> None:
        """Name the clocks of further groups of datasets. Call it before `create`, `resume` or `fork`."""
        self._clocks |= clocks

    def create(self, header: LogHeader, record: Record | None = None) -> None:
        """Start a new log, whose first rows are `record`."""
        self._check_new()
        self._check_rows(record or {})

        def fill(file: h5py.File) -> Description:
            header.write_tables(file)
            for name, rows in (record or {}).items():
                write_array(file, name, rows)
            return header.meta, header.arms

        self._replace_snapshot(fill, "running")

    def resume(self, step: int, meta: dict[str, Any] | None = None) -> None:
        """Go on from the model after `step` updates. Later rows are dropped, to be measured again."""
        self._fold(self.path, "running", step, meta)

    def fork(
        self,
        parent: str | Path,
        step: int,
        meta: dict[str, Any] | None = None,
        arms: Sequence[Arm] | None = None,
    ) -> None:
        """Start a new log as `resume` would leave the log `parent`, which is only read.

        `meta` is merged into the parent's, and `arms` replace the parent's.
        """
        self._check_new()
        with StoredLog(parent) as log:
            if log.updates < step:
                raise InputError(
                    f"cannot branch at step {step}: {parent} ends at step {log.updates}. "
                    f"{log.journal_problem or ''}".rstrip()
                )
        self._fold(Path(parent), "running", step, meta, arms)

    def append(self, record: Record) -> None:
        """Add one step. Readers see all of it or none."""
        assert self._journal, "call create or resume first"
        self._check_rows(record)
        self._journal.write(encode_record(record))
        self._journal.flush()
        self._appended += 1

    def sync(self) -> None:
        """Make what was appended survive a power cut. Call it before a checkpoint."""
        assert self._journal, "call create or resume first"
        os.fsync(self._journal.fileno())
        if self._journal.tell() > self.path.stat().st_size:  # folds at doublings cost O(1) a step
            self._fold(self.path, "running")

    def finish(self, status: str = "finished", meta: dict[str, Any] | None = None) -> None:
        """Leave the whole log in the HDF5 file alone. `meta` is merged into the log's."""
        self._fold(self.path, status, meta=meta)

    def close(self) -> None:
        self._close_journal()
        self._lock.release()

    def _check_new(self) -> None:
        if self.path.exists():
            raise InputError(f"{self.path} exists already. Choose another name, or delete it.")

    def _check_rows(self, record: Record) -> None:
        """A row without its step would later be read as another step's."""
        for name, rows in record.items():
            clock = clock_of(name, self._clocks)
            if len(record.get(clock, ())) != len(rows):
                raise ValueError(f"each row of '{name}' needs its step in '{clock}'")

    def _close_journal(self) -> None:
        if self._journal:
            with suppress(OSError):  # only the rest of an append that has already failed is unwritten
                self._journal.close()
        self._journal, self._appended = None, 0

    def _fold(
        self,
        source: Path,
        status: str,
        last_step: int | None = None,
        meta: dict[str, Any] | None = None,
        arms: Sequence[Arm] | None = None,
    ) -> None:
        def fill(file: h5py.File) -> Description:
            with StoredLog(source) as old:
                if (old.journal.records if old.journal else 0) < self._appended:
                    raise InputError(
                        f"{journal_path(source)} was damaged or removed while it was being written, and the log "
                        f"now ends at step {old.updates}. Check the disk, and resume."
                    )
                self._clocks = old.clocks | self._clocks
                for name in old.static_names():
                    write_array(file, name, old.read(name))
                for name in old.growing_names():
                    count = _rows_up_to(old, name, last_step)
                    if count and old.holds_text(name):  # whole, since its longest item sets its width
                        write_texts(file, name, old.read(name)[:count])
                    elif count:
                        write_rows(file, name, count, old.blocks(name))
                new_meta = old.meta | (meta or {}) | old.count_behind(last_step)
                return new_meta, old.arms if arms is None else arms

        self._replace_snapshot(fill, status)

    def _replace_snapshot(self, fill: Callable[[h5py.File], Description], status: str) -> None:
        snapshot_id = uuid.uuid4().hex
        with (
            replacing(self.path) as scratch,
            _ErrorKeepingFile(scratch) as raw,
            h5py.File(raw, "w", libver=LIBVER, rdcc_nbytes=0) as file,
        ):
            meta, arms = fill(file)
            described = {"meta": meta, "arms": [asdict(arm) for arm in arms], "clocks": self._clocks}
            texts = {name: json.dumps(value) for name, value in described.items()}
            file.attrs["format_version"] = _format_needed(file, arms, self._clocks)
            write_attributes(file, texts | {"snapshot_id": snapshot_id, "status": status})
        self._close_journal()
        journal = journal_path(self.path)
        if status != "running":
            journal.unlink(missing_ok=True)
            return
        with replacing(journal) as scratch:
            scratch.write_bytes(journal_head(snapshot_id))
        self._journal = open(journal, "ab")  # noqa: SIM115


def _format_needed(file: h5py.File, arms: Sequence[Arm], clocks: Mapping[str, str]) -> int:
    """A reader of format 2 would ignore what these mean for the results, and cut replies short on a resume."""
    later = "replies" in clocks or "probes/chat" in file or "probes/replaces" in file
    if later or any(arm.regime == "trained" for arm in arms):
        return FORMAT_VERSION
    return 2


def _rows_up_to(old: StoredLog, name: str, last_step: int | None) -> int:
    clock = clock_of(name, old.clocks)
    steps = old.read(clock)
    if last_step is None:
        return len(steps)
    # The scores of `last_step` were made before its batch was trained on; its loss and injections after.
    return int(np.searchsorted(steps, last_step, "right" if clock.endswith("steps") else "left"))


class _ErrorKeepingFile:
    """A file for HDF5 to write to, which raises a failed write only once HDF5 has let go of it.

    HDF5 cannot close a file after a write has failed, as on a full disk, and then crashes at exit.
    """

    def __init__(self, path: Path) -> None:
        self._file = open(path, "w+b", buffering=0)  # noqa: SIM115
        self._error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: bytes) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self._error:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._error = error
        return size

    def truncate(self, size: int) -> int:
        try:
            self._file.truncate(size)
        except OSError as error:
            self._error = self._error or error
        return size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._error:
            raise self._error
