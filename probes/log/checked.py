"""Storing arrays and text in HDF5 so that damage is noticed, also by plain h5py.

- The file format of HDF5 1.10 has a checksum on every piece of metadata.
- Each chunk of data has a Fletcher-32. That passes a chunk that is zeroed whole, and -1 turned into 0, so the
  chunk also goes through deflate, for its header and Adler-32. Numbers are not compressed, which is fast.
- Text has a fixed length. Other strings go to the global heap, which has no checksum.
"""

import math
import mmap
import re
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np

from factcurve_core.checksums import zeroed_block

LIBVER = ("v110", "v110")
CHUNK_BYTES = 2**18
TEXT_ATTRIBUTES = ("arms", "meta", "clocks", "snapshot_id", "status")
# Scripts compare `status` with a str, which h5py returns only for text on the global heap. So it is stored twice.
_STORED_AS = {name: name for name in TEXT_ATTRIBUTES} | {"status": "checked_status"}
_CRCS = "text_crc32"  # HDF5 keeps a long attribute outside its checksummed blocks


def write_rows(file: h5py.File, name: str, count: int, blocks: Iterable[np.ndarray]) -> None:
    """Store the first `count` rows of `blocks`. Only whole chunks are written, so none is encoded twice."""
    dataset, done, rest = None, 0, None
    for block in blocks:
        if dataset is None:
            dataset = _create(file, name, (count, *block.shape[1:]), block.dtype)
        if not dataset.size:
            return
        if rest is not None and len(rest):
            block = np.concatenate([rest, block])
        block = block[: count - done]
        whole = len(block)
        if done + whole < count:  # the rows of an unfinished chunk wait for the next block
            whole -= whole % dataset.chunks[0]
        dataset[done : done + whole] = block[:whole]
        rest = block[whole:]
        done += whole
        if done == count:
            return
    raise ValueError(f"'{name}' has fewer rows than its steps")


def write_array(file: h5py.File, name: str, values: np.ndarray) -> None:
    if values.dtype.kind in "OU":
        write_texts(file, name, values)
    else:
        write_rows(file, name, len(values), [values])


def write_texts(file: h5py.File, name: str, texts: Sequence[str] | np.ndarray) -> None:
    encoded = encode_texts(texts)
    dtype = h5py.string_dtype("utf-8", max([1, *map(len, encoded.flat)]))
    rows = max(1, CHUNK_BYTES // (dtype.itemsize * math.prod(encoded.shape[1:])))
    blocks = (encoded[start : start + rows].astype(dtype) for start in range(0, len(texts) or 1, rows))
    write_rows(file, name, len(texts), blocks)


def encode_texts(texts: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return an array of `bytes` objects. Stored text is padded with zeros, so it can hold none itself."""
    return np.frompyfunc(lambda text: text.replace("\0", "\ufffd").encode(), 1, 1)(np.array(texts, object))


def decode_texts(stored: np.ndarray) -> np.ndarray:
    """Return an array of `str` objects, which unlike stored text has no width that could cut a longer one."""
    return np.frompyfunc(bytes.decode, 1, 1)(stored)


def _create(file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
    size = int(np.prod(shape)) * dtype.itemsize
    if not size:
        return file.create_dataset(name, shape, dtype)
    chunks = math.ceil(size / CHUNK_BYTES)
    level = int(dtype.kind == "S")  # text is padded to its longest item
    rows = math.ceil(shape[0] / chunks)
    return file.create_dataset(
        name, shape, dtype, chunks=(rows, *shape[1:]), compression=level, fletcher32=True
    )


def write_attributes(file: h5py.File, texts: Mapping[str, str]) -> None:
    encoded = [texts[name].encode() for name in TEXT_ATTRIBUTES]
    for stored, data in zip(_STORED_AS.values(), encoded, strict=True):
        file.attrs[stored] = np.array(data, h5py.string_dtype("utf-8", len(data)))
    file.attrs[_CRCS] = np.array([zlib.crc32(data) for data in encoded], np.uint32)
    file.attrs["status"] = texts["status"]


def read_attributes(file: h5py.File, path: Path, datasets: Iterable[h5py.Dataset]) -> dict[str, str]:
    """Return the text attributes. Damage, as far as it can be seen without reading the data, is a ValueError."""
    if _CRCS not in file.attrs:
        _check_without_checksums(path, datasets)
        return {name: file.attrs[name] for name in TEXT_ATTRIBUTES if name != "clocks" or name in file.attrs}
    texts = {}
    for (name, stored), expected in zip(_STORED_AS.items(), file.attrs[_CRCS], strict=True):
        value = file.attrs[stored]
        if isinstance(value, bytes) and zlib.crc32(value) != expected:  # a str was put there on purpose
            raise ValueError(f"'{name}' does not match its checksum")
        texts[name] = value.decode() if isinstance(value, bytes) else value
    return texts


def _check_without_checksums(path: Path, datasets: Iterable[h5py.Dataset]) -> None:
    """Look for a lost disk block, for zeroed scores, and for a global heap that HDF5 would walk for ever."""
    place = zeroed_block(path)
    if place is not None:
        raise ValueError(f"the block at byte {place:,} is zeroed")
    extents = sorted(
        (d.id.get_offset(), d.id.get_storage_size(), d.name) for d in datasets if d.id.get_offset()
    )
    for start, size, name in extents:
        if size >= 1024 and re.fullmatch("/tokens/(logit|logprob|rank)|.*/logprob_mean", name):
            stretches = np.memmap(path, np.uint64, "r", start, (size // 1024, 128))
            if not all(stretches[row].any() for row in np.flatnonzero(stretches[:, 0] == 0)):
                raise ValueError(f"256 scores in a row of '{name[1:]}' are zero")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        starts, ends = [0, *(e[0] + e[1] for e in extents)], [*(e[0] for e in extents), len(data)]
        for start, end in zip(starts, ends, strict=True):
            for heap in re.finditer(rb"GCOL\x01\0\0\0", data[start:end]):
                _walk_heap(data, start + heap.start())


def _walk_heap(data: mmap.mmap, start: int) -> None:
    """A heap and each object in it have a head of 16 bytes that ends in a size. Object 0 is the free space."""
    place, end = start + 16, start + struct.unpack_from("<Q", data, start + 8)[0]
    while place + 16 <= min(end, len(data)):
        number, size = struct.unpack_from("<H6xQ", data, place)
        step = 16 + -(-size // 8) * 8 if number else size
        if not 16 <= step <= end - place or (number and b"\0" in data[place + 16 : place + 16 + size]):
            raise ValueError(f"the text at byte {place:,} is unreadable")
        place += step
