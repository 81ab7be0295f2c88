"""Unpacking a file as it is read. Its first bytes name the compressor."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import zstandard

from factcurve_core.errors import InputError

COMPRESSED_SUFFIXES = (".gz", ".bgz", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".br")
UNPACKING_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # pzstd starts with a skippable frame
_REFUSED = {
    rb".{257}ustar": "a tar archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
    rb"\x1f\x9d": "made by `compress`",
    rb"LZIP\x01": "made by lzip",
    rb"\x89LZO\0": "made by lzop",
    rb"\x02\x21\x4c\x18": "in lz4's legacy format",
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0": "made by snappy",
}


def unpacked(file: io.BufferedReader, path: str | Path) -> io.BufferedReader:
    """Return the content of `file`, which is the file itself if it is not compressed."""
    head, pieces = file.peek(16), None
    if head.startswith(b"\x1f\x8b"):
        pieces = iter(partial(gzip.GzipFile(fileobj=file).read, 2**16), b"")
    elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        pieces = _streams(file, bz2.BZ2Decompressor)
    elif head.startswith((b"\xfd7zXZ\0", b"\x5d\0\0")) and (
        head[0] == 0xFD or str(path).lower().endswith(".lzma")
    ):
        pieces = _streams(file, lzma.LZMADecompressor)
    elif re.match(_ZSTD, head):
        pieces = _zstd_frames(file, path)
    elif head.startswith(b"\x04\x22\x4d\x18"):
        pieces = _through_arrow(file, "lz4")
    elif str(path).lower().endswith(".br"):  # brotli has no signature
        pieces = _through_arrow(file, "brotli")
    stream: Any = file if pieces is None else io.BufferedReader(_Reader(pieces), 2**16)
    for signature, kind in _REFUSED.items():
        if re.match(signature, stream.peek(262), re.DOTALL):
            raise InputError(f"{path} is {kind}, which factcurve does not read. Unpack it first.")
    return stream


def _streams(file: io.BufferedReader, new: Callable[[], Any]) -> Iterator[bytes]:
    """Python's own readers end in silence at padding between two streams, or at a later one that is damaged."""
    data = b""
    while data := data or file.read(2**16):
        data = data.lstrip(b"\0")
        if not data:
            continue
        stream = new()
        while not stream.eof:
            if stream.needs_input and not data:
                data = file.read(2**16)
                if not data:
                    raise EOFError("the compressed data ends early")
            yield stream.decompress(data, 2**16)
            data = b""
        data = stream.unused_data


def _zstd_frames(file: io.BufferedReader, path: str | Path) -> Iterator[bytes]:
    """zstandard's own reader ends in silence at a cut-off frame. The window is that of `zstd --long=31`."""
    decompressor, data = zstandard.ZstdDecompressor(max_window_size=2**31), b""
    while data := data or file.read(4096):
        frame = decompressor.decompressobj()
        while not frame.eof:
            data = data or file.read(4096)  # small, since it can grow 30,000-fold
            if not data:
                raise EOFError("the compressed data ends early")
            try:
                yield frame.decompress(data)
            except zstandard.ZstdError as error:
                if "Dictionary" in str(error):
                    raise InputError(
                        f"{path} needs a zstd dictionary. Unpack it with `zstd -d -D FILE`."
                    ) from error
                raise
            data = b""
        data = frame.unused_data


def _through_arrow(file: io.BufferedReader, codec: str) -> Iterator[bytes]:
    import pyarrow

    yield from iter(partial(pyarrow.CompressedInputStream(file, codec).read, 2**16), b"")


class _Reader(io.RawIOBase):
    """Fills each buffer if it can, so that `peek` sees past a short first piece."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._ready = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        done = 0
        while done < len(buffer):
            ready = self._ready or memoryview(next(self._pieces, b""))
            if not ready:
                break
            size = min(len(buffer) - done, len(ready))
            buffer[done : done + size], self._ready = ready[:size], ready[size:]
            done += size
        return done
