"""A lock between processes that ends with its holder, also on a file system without `flock`.

There, as on Lustre mounted `noflock`, the lock is a lease: a file that its holder rewrites every second. A
lease that stands still has lost its holder. Only its content is compared, so the nodes' clocks need not agree.
"""

import itertools
import logging
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger("factcurve")
RENEW_SECONDS = 1.0
EXPIRY_SECONDS = 20.0
Release = Callable[[], None]


class LockBusy(Exception):
    """A live process holds the lock."""


class Lock:
    """Held from construction until it is released or garbage-collected, or the process dies."""

    def __init__(self, path: Path, wait: bool = False) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        release = _take_flock(path, wait) or _take_lease(path.with_name(f"{path.name}.lease"), wait)
        self.release = weakref.finalize(self, _release_in_owner, os.getpid(), release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _release_in_owner(owner: int, release: Release) -> None:
    if os.getpid() == owner:  # a forked child has a copy of the lock, but does not hold it
        release()


def _take_flock(path: Path, wait: bool) -> Release | None:
    """Return None where there is no `flock`."""
    file = open(path, "ab")  # noqa: SIM115

    def release() -> None:
        with file, suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked child has the file

    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            return release
    except (BlockingIOError, PermissionError) as error:
        file.close()
        raise LockBusy from error
    except OSError:  # ENOSYS, ENOLCK or EOPNOTSUPP, by file system
        pass
    file.close()
    return None


def _take_lease(path: Path, wait: bool) -> Release:
    token = uuid.uuid4().hex.encode()
    while not _claim(path, token):
        if not wait:
            raise LockBusy
    stop = threading.Event()
    threading.Thread(target=_renew, args=(path, token, stop), daemon=True).start()

    def release() -> None:
        stop.set()
        if _read(path).startswith(token):
            path.unlink(missing_ok=True)

    return release


def _claim(path: Path, token: bytes) -> bool:
    """Write `token` into a lease that is free or has expired. Return False if a live process holds it."""
    with suppress(FileExistsError), open(path, "xb") as file:
        file.write(token)
        return True
    seen, deadline = _read(path), time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if not path.exists():
            return _claim(path, token)
        if _read(path) != seen:
            return False
    # Fischer's protocol: of several that found it expired, the last to write is the one that reads its own token.
    path.write_bytes(token)
    time.sleep(2 * RENEW_SECONDS)
    return _read(path) == token


def _renew(path: Path, token: bytes, stop: threading.Event) -> None:
    for count in itertools.count():
        if stop.wait(RENEW_SECONDS):
            return
        with suppress(OSError), open(path, "r+b") as file:
            if file.read(len(token)) == token:
                file.write(b" %d" % count)
            elif not stop.is_set():
                # This process was suspended, and its successor is writing. Even a clean-up would do damage.
                logger.error(f"Another process has taken over {path}, so this one ends.")
                os._exit(2)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
