"""Reading a user's file as bytes or text, compressed or not, with errors that name it."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from factcurve_core.compression import COMPRESSED_SUFFIXES, UNPACKING_ERRORS, unpacked
from factcurve_core.errors import InputError

MAX_LINE_CHARACTERS = 2**26


def plain_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, without that of a compressor."""
    name = path.name.lower()
    return Path(Path(name).stem if name.endswith(COMPRESSED_SUFFIXES) else name).suffix


def refuse_lfs_pointer(head: bytes, path: str | Path) -> None:
    """`head` is the file's first 64 bytes or more."""
    if head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def too_large(path: str | Path, limit: int) -> InputError:
    return InputError(f"{path} is larger than the limit of {limit / 2**20:g} MiB for such a file")


@contextmanager
def open_bytes(path: str | Path, max_bytes: int | None = None) -> Iterator[io.BufferedReader]:
    """Yield the file's content, unpacked. It is opened once, so it may be a pipe.

    Content past `max_bytes` is refused here, before a parser has spent time and memory on its start.
    """
    try:
        with open(path, "rb") as file:
            if max_bytes and os.fstat(file.fileno()).st_size > max_bytes:
                raise too_large(path, max_bytes)
            with unpacked(file, path) as stream:
                refuse_lfs_pointer(stream.peek(64), path)
                if not max_bytes or stream.seekable():
                    yield stream
                    return
                data = stream.read(max_bytes + 1)  # only reading tells the size of a pipe or a packed file
                if len(data) > max_bytes:
                    raise too_large(path, max_bytes)
                yield io.BufferedReader(io.BytesIO(data))
    except (*UNPACKING_ERRORS, UnicodeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def encoding_of(stream: io.BufferedReader) -> str:
    """UTF-8, or UTF-16 or UTF-32 as the first bytes say."""
    return json.detect_encoding(stream.peek(4)[:4])


def is_binary(stream: io.BufferedReader) -> bool:
    """Whether the content starts as no text does: with zero bytes, but without a byte order mark."""
    return b"\0" in stream.peek(4096)[:4096] and encoding_of(stream) not in ("utf-16", "utf-32")


def text_lines(stream: io.BufferedReader, path: str | Path, max_bytes: int | None = None) -> Iterator[str]:
    """Yield lines that end in `\\n`. A line may be as long as the stream's own limit, if it has one."""
    text = io.TextIOWrapper(stream, encoding_of(stream), errors="surrogateescape")
    longest, number = max_bytes or MAX_LINE_CHARACTERS, 0
    while line := text.readline(longest + 1):
        number += 1
        if len(line) > longest:
            raise InputError(f"{path}, line {number}: past the limit of {longest:,} characters. Split it.")
        if not is_unicode(line):
            raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
        yield line.removeprefix("\ufeff")  # files joined with `cat` have a mark at each seam


def read_text(path: str | Path, max_bytes: int) -> str:
    with open_bytes(path, max_bytes) as stream:
        return "".join(text_lines(stream, path, max_bytes))


def is_unicode(text: str) -> bool:
    """False for half of a surrogate pair, which no tokenizer accepts."""
    return text.isascii() or text.encode(errors="replace").decode() == text
