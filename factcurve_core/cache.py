"""The folder that holds tokenised corpora, sampled text, large row orders and scores of documents."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError

import numpy as np

from factcurve_core.checksums import file_checksum, zeroed_block
from factcurve_core.files import remove_partials, replacing, write_text
from factcurve_core.locks import Lock

logger = logging.getLogger("factcurve")
CACHE_VERSION = 1


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "factcurve"
    return Path(os.environ.get("FACTCURVE_CACHE") or default).expanduser() / f"v{CACHE_VERSION}"


def cached(
    name: str, build: Callable[[Path], None], looks_whole: Callable[[Path], bool] = lambda _: False
) -> Path:
    """Return the cache's file `name`. If it is absent or damaged, one process builds it while any others wait.

    A file that was stored without a checksum is kept if it `looks_whole` and has no zeroed block.
    """
    path = cache_folder() / name
    stamp = path.with_name(f".{path.name}.checksum")

    def is_sound() -> bool:
        if not path.exists():
            return False
        if stamp.exists():
            return stamp.read_bytes() == file_checksum(path).encode()
        return looks_whole(path) and zeroed_block(path, exactly=False) is None

    if not is_sound():
        with Lock(path.with_name(f".{path.name}.lock"), wait=True):
            if not is_sound():
                if path.exists():
                    fault = "is damaged" if stamp.exists() else "has no checksum"
                    logger.warning(f"The cached file {path} {fault}, and is made again.")
                remove_partials(path)
                with replacing(path) as scratch:
                    build(scratch)
                    write_text(stamp, file_checksum(scratch))
    return path


def holds_array(path: Path) -> bool:
    """Whether a NumPy file is as long as its header says."""
    try:
        np.load(path, mmap_mode="r")
    except (ValueError, EOFError, TokenError, SyntaxError):
        return False
    return True
