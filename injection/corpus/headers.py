"""What a file says about itself before its token ids: headers that we read, and others that we refuse."""

import json
import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.text import read_text

HEAD_BYTES = 1024  # how much of a file the functions here are given
DTYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Megatron's, which LitGPT shares
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version: GPT-2, Llama 3
_LITGPT_HEADER = struct.Struct("<7sQBQ")  # LITPKDS, version, dtype code, tokens
_MAX_SIDE_FILE_BYTES = 2**26
# Each signature is long enough that the first ids of a flat array do not spell it by chance.
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive, as `np.savez` and `torch.save` write",
    rb".{257}ustar": "a tar archive",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": "an archive",
    rb"\x1f\x8b\x08[\0-\x1f]|BZh[1-9]1AY&SY|\xfd7zXZ\0|\x5d\0\0..\xff{8}": "compressed",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY": "compressed",
    rb"\x80[\x04\x05](\x95.{4}\0{4}|[\]}]\x94)|\x80[\x02\x03]([\]}]q\0|c[\w.]+\n|\x8a\x0al\xfc)": "a pickle",
    rb"[\]}]q\0\(|c[\w.]{3,}\n\w+\n": "a pickle",  # of the protocols 0 and 1
    rb"(.{512})?\x89HDF\r\n": "an HDF5 file",
    rb'.{4}\0{4}\{\s*"\w': "a safetensors file",
    rb"PAR1|ARROW1|\xff{4}.{2}\0\0\x10\0\0\0": "a Parquet or Arrow file",
    rb"GGUF|SQLite format": "a GGUF or SQLite file",
    rb"MMIDIDX\0|TNTIDX\0": "a Megatron index",
}


class Header(NamedTuple):
    writer: str
    dtype: np.dtype
    size: int  # in bytes, before the first id
    tokens: int


def read_header(path: Path, head: bytes) -> Header | None:
    """Return the layout of a file from llm.c, LitGPT, litData or datatrove, checked against its size."""
    header = _llmc(path, head) or _litgpt(path, head) or _litdata(path, head) or _datatrove(path)
    if header is None:
        return None
    size, expected = path.stat().st_size, header.size + header.tokens * header.dtype.itemsize
    if size != expected:
        raise InputError(
            f"{path} has {size:,} bytes, but {header.writer} describes {expected:,}. "
            "It is truncated, or joined to another file. Copy it again."
        )
    return header


def _llmc(path: Path, head: bytes) -> Header | None:
    """256 int32: a date as magic number, a version, the count of tokens, and zeros."""
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if (magic, version) in _LLMC_DTYPES:
        return Header("its llm.c header", np.dtype(_LLMC_DTYPES[magic, version]), 1024, count)
    if 20_200_000 < magic < 20_400_000 and 0 <= version < 256:
        raise _unread(path, f"has a header like llm.c's, but of an unknown kind ({magic}, version {version})")
    return None


def _litgpt(path: Path, head: bytes) -> Header | None:
    if not head.startswith(b"LITPKDS"):
        return None
    _, version, code, count = _LITGPT_HEADER.unpack_from(head.ljust(_LITGPT_HEADER.size, b"\0"))
    if version != 1 or code not in DTYPE_CODES:
        raise _unread(path, f"has a LitGPT header of an unknown kind (version {version}, dtype code {code})")
    return Header("its LitGPT header", np.dtype(DTYPE_CODES[code]), _LITGPT_HEADER.size, count)


def _litdata(path: Path, head: bytes) -> Header | None:
    """uint32: the count of items, then the offset of each and of the end. MosaicML's shards begin the same way."""
    items, first = struct.unpack_from("<2I", head.ljust(8, b"\0"))
    size, header_size = path.stat().st_size, 4 * (items + 2)
    if not items or not header_size <= first <= size:
        return None
    end = int(np.fromfile(path, "<u4", 1, offset=header_size - 4)[0])
    index = path.with_name("index.json")
    count = _litdata_counts(index, index.stat().st_mtime_ns).get(path.name) if index.is_file() else None
    if count and first == header_size:
        # Only where nothing stands between the items do the tokens fill the rest exactly.
        for dtype in map(np.dtype, ("<u2", "<i4", "<i8")):
            if end == header_size + count * dtype.itemsize:
                return Header("its litData header", dtype, header_size, count)
    if end == size or (first == header_size and path.name.startswith("chunk-")):
        raise InputError(
            f"{path} is a litData or MosaicML chunk. factcurve reads only uncompressed chunks that litData wrote "
            "with TokensLoader, beside their index.json. Save the ids of any other with `np.save`."
        )
    return None


@lru_cache(1)
def _litdata_counts(index: Path, _modified: int) -> dict[str, int]:
    """Return the tokens in each chunk, by its name. Only TokensLoader records them."""
    text = read_text(index, _MAX_SIDE_FILE_BYTES)
    try:
        return {chunk["filename"]: int(chunk["dim"]) for chunk in json.loads(text)["chunks"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


def _datatrove(path: Path) -> Header | None:
    """X.ds is flat. X.ds.metadata has the lines `tokenizer|bytes a token` and the count of tokens."""
    metadata = path.with_name(f"{path.name}.metadata")
    if not metadata.is_file():
        return None
    match = re.match(r".*\|([24])\n(\d{1,20})\b", read_text(metadata, _MAX_SIDE_FILE_BYTES))
    if not match:  # early versions gave no width
        return None
    return Header(metadata.name, np.dtype(f"<u{match[1]}"), 0, int(match[2]))


def check_flat(path: Path, head: bytes, dtype: str | None) -> None:
    """Refuse a file that was taken for a flat array of ids, but starts as something else does."""
    for signature, kind in _OTHER_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise _unread(path, f"is {kind}")
    if dtype == "uint8":  # the ids are the bytes of a text
        return
    if _is_text(head):
        raise InputError(
            f"{path} holds text, not token ids. If it was downloaded, it may be an error page. "
            "If it is your text, name it .txt or .jsonl."
        )
    if re.match(rb"[A-Z][A-Z0-9_]{5}", head) or _starts_with_own_length(head, path.stat().st_size):
        raise _unread(path, "starts with a header of an unknown kind")


def _is_text(head: bytes) -> bool:
    encoding = "utf-16" if head.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    text = head.decode(encoding, "replace")[:-1]  # the last character may be cut off
    return len(head) >= 32 and not re.search(r"[\0-\x08\x0e-\x1f\ufffd]", text)


def _starts_with_own_length(head: bytes, size: int) -> bool:
    """Whether one of the first words counts the bytes or ids behind a header of a usual size."""
    words = np.frombuffer(head[:24].ljust(24, b"\0"), "<u4").tolist()
    for place, word in enumerate(words):
        if word < 1024:  # a small number is too often an id
            continue
        for header_size in (4, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 4096):
            if header_size > 4 * place and size - header_size in (word, 2 * word, 4 * word, 8 * word):
                return True
    return False


def _unread(path: Path, what: str) -> InputError:
    return InputError(f"{path} {what}, which factcurve does not read as tokens. Save its ids with `np.save`.")
