"""The files that hold the rows: flat token ids, their Megatron index, and Parquet."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index holds a document's length as int32
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_ROW_GROUP_TOKENS = 2**21


def token_dtype(vocabulary: int) -> np.dtype:
    """Megatron has no uint32. A trainer that wants it reads the same ids from these bytes."""
    return np.dtype("<u2" if vocabulary <= 2**16 else "<i4")


def write_flat(
    path: Path, blocks: Iterable[np.ndarray], places: np.ndarray | None, label: np.ndarray
) -> None:
    """Write blocks of (rows, seq_len), with the kth row at row `places[k]` of the file.

    Megatron reads one token beyond each row as its last label, so the last row is followed by `label`.
    """
    written = 0
    with open(path, "wb") as file:
        for block in blocks:
            if places is None:
                file.write(block.data)
            else:
                for place, row in zip(places[written : written + len(block)].tolist(), block, strict=True):
                    file.seek(place * row.nbytes)
                    file.write(row.data)
            written += len(block)
        file.seek(0, 2)
        file.write(label.data)


def document_lengths(rows: int, seq_len: int) -> np.ndarray:
    """Cut the flat file into as few documents as the index allows, so that Megatron's samples are our rows."""
    most = (MAX_DOCUMENT_TOKENS - 1) // seq_len
    lengths = np.diff([*range(0, rows, most), rows]) * seq_len
    lengths[-1] += 1  # the last label
    return lengths


def write_index(path: Path, dtype: np.dtype, lengths: np.ndarray, shuffle: np.ndarray | None) -> None:
    """List the documents so that a trainer which reads them in the order `shuffle` goes straight through the file."""
    offsets = (np.cumsum(lengths) - lengths) * dtype.itemsize
    count = len(lengths)
    listed = np.arange(count) if shuffle is None else np.argsort(shuffle)
    with open(path, "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, _DTYPE_CODES[dtype.name], count, count + 1))
        file.write(lengths[listed].astype("<i4").data)
        file.write(offsets[listed].astype("<i8").data)
        file.write(np.arange(count + 1, dtype="<i8").data)  # each sequence is a document of its own


def write_parquet(path: Path, flat: Path, dtype: np.dtype, rows: int, seq_len: int) -> None:
    """Copy the rows of a flat file into the column `input_ids`, one row group at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"input_ids": pa.list_(pa.int32())})
    group_rows = max(1, _ROW_GROUP_TOKENS // seq_len)
    with open(flat, "rb") as source, open(path, "wb") as file, pq.ParquetWriter(file, schema) as writer:
        for first in range(0, rows, group_rows):
            ids = np.fromfile(source, dtype, min(group_rows, rows - first) * seq_len)
            starts = np.arange(0, len(ids) + 1, seq_len, dtype=np.int32)
            column = pa.ListArray.from_arrays(starts, ids.astype(np.int32))
            writer.write_table(pa.table([column], schema=schema))
