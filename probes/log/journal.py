"""An append-only file of checksummed records, so that a kill can cost only the record being written.

Layout: MAGIC, the 32-character id of the snapshot that the journal continues, then records. A record is
`<QI` (length, CRC-32) and a body: `<I`, that many bytes of JSON `[[name, dtype, shape], ...]`, and the
arrays' bytes in that order. Text is UTF-8, padded with zeros to the longest item of its array.
"""

import json
import math
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np

from probes.log.checked import encode_texts

MAGIC = b"factcurve journal 1\n"
_FRAME = struct.Struct("<QI")
_SIZE = struct.Struct("<I")


def journal_head(snapshot_id: str) -> bytes:
    return MAGIC + snapshot_id.encode()


def encode_record(record: Mapping[str, np.ndarray]) -> bytes:
    texts = {
        name: encode_texts(array).astype(bytes) for name, array in record.items() if array.dtype == object
    }
    record = {**record, **texts}
    table = json.dumps([[name, array.dtype.str, array.shape] for name, array in record.items()]).encode()
    body = b"".join([_SIZE.pack(len(table)), table, *(array.tobytes() for array in record.values())])
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


class JournalReader:
    """An index of the whole records that a journal holds now, from the file's current position on."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.entries: dict[str, list[tuple[int, np.dtype, tuple[int, ...]]]] = defaultdict(list)
        self.damaged = False  # a bad record that is not the last one, which a kill cannot explain
        self.records = 0
        end = os.fstat(file.fileno()).st_size
        while file.tell() + _FRAME.size <= end:
            length, checksum = _FRAME.unpack(file.read(_FRAME.size))
            start = file.tell()
            if start + length > end:
                break
            body = file.read(length)
            if length < _SIZE.size or zlib.crc32(body) != checksum:
                self.damaged = start + length < end
                break
            self.records += 1
            table_end = _SIZE.size + _SIZE.unpack_from(body)[0]
            offset = start + table_end
            for name, dtype, shape in json.loads(body[_SIZE.size : table_end]):
                self.entries[name].append((offset, np.dtype(dtype), tuple(shape)))
                offset += math.prod(shape) * np.dtype(dtype).itemsize

    def arrays(self, name: str) -> Iterator[np.ndarray]:
        for offset, dtype, shape in self.entries.get(name, ()):
            self._file.seek(offset)
            yield np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
