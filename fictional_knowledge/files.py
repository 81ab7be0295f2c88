"""Reading text as people save it, and writing files so that a kill leaves no half of one."""

import codecs
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fictional_knowledge.errors import InputError

LFS_POINTER = b"version https://git-lfs"


def sniff_encoding(head: bytes, path: str | Path) -> str:
    """Return the codec for a file that starts with `head`: UTF-8 unless a byte order mark says otherwise."""
    if head.removeprefix(codecs.BOM_UTF8).startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def read_text(path: str | Path, max_bytes: int) -> str:
    """Return a whole text file, without its byte order mark and with `\\n` line ends."""
    try:
        with open(path, "rb") as file:
            data = b"" if os.fstat(file.fileno()).st_size > max_bytes else file.read(max_bytes + 1)
            too_large = bool(file.read(1)) or len(data) > max_bytes
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if too_large:
        raise InputError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB for such a file")
    try:
        text = data.decode(sniff_encoding(data[:64], path))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def take_lock(lock_file: Path, guarded: Path) -> filelock.BaseFileLock:
    """Become the only writer of `guarded`, until the lock is released or the process dies."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(
            f"another process is writing {guarded}. Wait for it, or choose another output folder."
        ) from error
    return lock


def remove_partials(path: Path) -> None:
    """Delete what killed writers of `path` left behind. The caller must be its only writer."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        leftover.unlink()
