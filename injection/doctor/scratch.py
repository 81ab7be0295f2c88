"""The trial's scratch folder, which holds a whole checkpoint and must not outlive it."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from factcurve_core import collectives
from factcurve_core.errors import InputError, RunStopped
from factcurve_core.locks import Lock, LockBusy

_PREFIX, _LOCK = ".doctor-", ".trial.lock"


@contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """It is on the run's file system, whose speed, locks and sharing are part of the trial."""
    parent = _existing_parent(out)
    with ExitStack() as stack:

        def create() -> Path:
            remove_abandoned(out)
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(Lock(folder / _LOCK))
            return folder

        if threading.current_thread() is threading.main_thread():
            # By default SIGTERM ends Python without any clean-up.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _stop))
        scratch = collectives.on_first_rank(create)
        # Listing the parent makes NFS forget that it has not seen the new folder.
        if not all(collectives.gathered(parent.exists() and scratch.name in os.listdir(parent))):
            raise InputError(
                f"not every rank sees {parent}. Put `out` on a file system that all nodes share."
            )
        yield scratch


def remove_abandoned(out: Path) -> None:
    """Delete the scratch folders beside `out` whose trials were killed outright. A live trial holds its lock."""
    for lock_file in _existing_parent(out).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(LockBusy, OSError):
            Lock(lock_file).release()
            shutil.rmtree(lock_file.parent)


def _existing_parent(out: Path) -> Path:
    return next(folder for folder in out.absolute().parents if folder.exists())


def _stop(number: int, _frame: object) -> None:
    raise RunStopped("interrupted.", 128 + number)
