"""Writing files so that a kill leaves no half of one, and one writer at a time."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from factcurve_core.errors import InputError
from factcurve_core.locks import Lock, LockBusy


def flush_to_disk(path: Path) -> None:
    """Wait until a file, or a folder's list of names, has reached the disk."""
    if os.name == "nt":  # Windows cannot sync through a read-only handle
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to write. It becomes `path`, in one step, only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        flush_to_disk(scratch)
        os.replace(scratch, path)
        flush_to_disk(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write UTF-8 text, all of it or none."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def take_lock(lock_file: Path, guarded: Path) -> Lock:
    """Become the only writer of `guarded`, until the lock is released or the process dies."""
    try:
        return Lock(lock_file)
    except LockBusy as error:
        raise InputError(
            f"another process is writing {guarded}. Wait for it, or choose another output folder."
        ) from error


def remove_partials(path: Path) -> None:
    """Delete what killed writers of `path` left behind. The caller must be its only writer."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        leftover.unlink()
