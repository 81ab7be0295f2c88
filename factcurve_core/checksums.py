"""Noticing that a stored file has been damaged."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from factcurve_core.errors import InputError
from factcurve_core.files import replacing, write_text

DISK_BLOCK = 4096


class Damaged(Exception):
    """Names a file and what is wrong with it. Whoever catches it knows the remedy."""


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise InputError(f"{error}. {remedy}") from error


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()


def zeroed_block(path: Path, exactly: bool = True) -> int | None:
    """For a file without a checksum: return where a run of disk blocks is all zeros.

    With `exactly`, there must be data right before and after it. That is the mark of a lost block, since
    zeros that belong to the data start and end anywhere.
    """
    size = path.stat().st_size
    if size < DISK_BLOCK:
        return None
    data = np.memmap(path, np.uint8, "r").view(np.ndarray)
    heads = data[: size // DISK_BLOCK * DISK_BLOCK].view(np.uint64)[:: DISK_BLOCK // 8]
    candidates = (np.flatnonzero(heads == 0) * DISK_BLOCK).tolist()
    zeroed = {start for start in candidates if not data[start : start + DISK_BLOCK].any()}
    starts = sorted(start for start in zeroed if start - DISK_BLOCK not in zeroed)
    ends = sorted(start + DISK_BLOCK for start in zeroed if start + DISK_BLOCK not in zeroed)
    for start, end in zip(starts, ends, strict=True):
        if not exactly or (data[end : end + 8].any() and (not start or data[start - 8 : start].any())):
            return start
    return None


def check_version(version: int, latest: int, path: Path) -> None:
    if version > latest:
        raise InputError(f"{path} was written by a later factcurve. Upgrade factcurve.")


def write_checked_json(path: Path, version: int, values: Mapping[str, Any], indent: int | None = 1) -> None:
    """Write an object with its `format_version`, and last a `checksum` of all the rest as compact JSON."""
    stored = json.loads(json.dumps({"format_version": version, **values}))
    write_text(path, json.dumps(stored | {"checksum": checksum(json.dumps(stored).encode())}, indent=indent))


def read_checked_json(path: Path, latest: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """Read an object that has `keys`. Only version 1 of a format may lack the checksum."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version = int(stored["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error!s:.200})") from error
    check_version(version, latest, path)
    expected = stored.pop("checksum", None)
    if (expected or version != 1) and expected != checksum(json.dumps(stored).encode()):
        raise Damaged(f"{path} is damaged (it does not match its checksum)")
    for key in keys:
        if key not in stored:
            raise Damaged(f"{path} is damaged (it lacks '{key}')")
    return stored


def write_arrays(path: Path, version: int, arrays: Mapping[str, Any]) -> None:
    """Write a NumPy archive. The version comes last, so that a list of members that ends early is noticed."""
    with replacing(path) as scratch, open(scratch, "wb") as file:
        np.savez(file, **arrays, format_version=version)


def read_arrays(path: Path, latest: int, max_bytes: int | None = None) -> dict[str, np.ndarray]:
    """Read a NumPy archive without pickles. Unlike `np.load`, this always checks each member's CRC-32."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if max_bytes and sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise InputError(f"{path} holds more than the limit of {max_bytes >> 30} GiB for such a file")
            for member in archive.infolist():
                with archive.open(member) as file:
                    arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(file)
                    if file.read(1):
                        raise ValueError(f"{member.filename} is longer than its header says")
        version = int(arrays.pop("format_version"))
    except InputError:
        raise
    except Exception as error:  # a damaged archive raises nearly anything
        raise Damaged(f"{path} is damaged ({error!s:.200})") from error
    check_version(version, latest, path)
    return arrays
