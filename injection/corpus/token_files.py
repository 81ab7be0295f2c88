"""Files of token ids, and the rows that are cut from them."""

import glob
import hashlib
import re
import struct
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.text import is_binary, open_bytes, plain_suffix, refuse_lfs_pointer
from injection.corpus.headers import DTYPE_CODES, HEAD_BYTES, check_flat, read_header

SUFFIXES = (".npy", ".bin", ".idx", ".ds")
FULL_SCAN_BYTES = 2**30  # a larger corpus is checked and fingerprinted by samples
_PLAUSIBLE_ID = 2**19  # above any vocabulary in use
# Pythia cuts document.bin into document-00000-of-00020.bin and so on.
_SHARD = re.compile(r"-\d{5}-of-\d{5}$")
_INDEX_HEAD = struct.Struct("<9sQBQQ")


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    count: int
    offset: int = 0  # of the first id, in bytes
    row_length: int | None = None  # if the file was written as rows of one length
    shards: tuple[tuple[Path, int], ...] = ()  # each file and its size, if the bytes are spread over several

    def read(self, start: int, count: int) -> np.ndarray:
        """Open, read and close, so that neither open files nor resident pages pile up."""
        ids = np.empty(max(0, min(count, self.count - start)), self.dtype)
        room, offset = ids.view(np.uint8), self.offset + start * self.dtype.itemsize
        for path, size in self.shards or [(self.path, offset + len(room))]:
            wanted = max(0, min(len(room), size - offset))
            if wanted:
                got = 0
                with suppress(FileNotFoundError), open(path, "rb") as file:
                    file.seek(offset)
                    got = file.readinto(room[:wanted].data)
                if got < wanted:
                    raise InputError(f"{path} has been removed or cut short since it was opened")
            room, offset = room[wanted:], max(0, offset - size)
        return ids

    def pieces(self, whole: bool) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (position, ids): all of the file, or eight stretches from its start to its end."""
        size = 2**22 if whole else 2**13
        spread = [(self.count - size) * part // 7 for part in range(8)]
        for start in range(0, self.count, size) if whole or self.count <= 8 * size else spread:
            yield start, self.read(start, size)


def holds_ids(path: Path, dtype: str | None) -> bool:
    """Whether the name says so, or `dtype` is given for a binary file of no kind that we know."""
    if plain_suffix(path) in SUFFIXES:
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"{path} is compressed, and token files are read at random places. Unpack it.")
        return True
    if (
        not dtype
        or plain_suffix(path) != path.suffix.lower()
        or path.suffix.lower() in (".arrow", ".parquet")
    ):
        return False
    with open_bytes(path) as stream:
        return is_binary(stream)


def without_companions(paths: Sequence[Path]) -> list[Path]:
    """A folder or a glob matches all the files of a Megatron corpus. Keep one of them to stand for it."""
    chosen: dict[Path, Path] = {}
    for path in paths:
        index = _megatron_index(path)
        if index:
            chosen[index] = min(path, chosen.get(index, path))
    return [path for path in paths if chosen.get(_megatron_index(path) or Path(), path) == path]


def _megatron_index(path: Path) -> Path | None:
    if path.suffix.lower() == ".idx":
        return path
    indexes = (path.with_suffix(".idx"), path.with_name(f"{_SHARD.sub('', path.stem)}.idx"))
    return next((index for index in indexes if path.suffix.lower() == ".bin" and index.exists()), None)


def open_token_file(path: Path, dtype: str | None) -> TokenFile:
    """Open a file of ids. A header or an index decides its dtype. A flat file's is `dtype`, or is detected."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    refuse_lfs_pointer(head, path)
    index = _megatron_index(path)
    if index:
        opened = _open_megatron(index)
    elif head.startswith(b"\x93NUMPY"):
        opened = _open_numpy(path)
    else:
        header = read_header(path, head)
        if not header:
            check_flat(path, head, dtype)
            if path.suffix.lower() == ".bin" and not dtype:
                raise InputError(
                    f"{path} has no .idx beside it. If it is a flat array of ids, set `corpus.dtype`."
                )
            return _open_flat(path, dtype)
        opened = TokenFile(path, header.dtype, header.tokens, header.size)
    if dtype and np.dtype(dtype).itemsize != opened.dtype.itemsize:
        raise InputError(f"{path} says that it holds {opened.dtype.name}, but corpus.dtype is {dtype}")
    return opened


def _open_numpy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, tokenize.TokenError) as error:
        raise InputError(f"{path} is truncated, or not an array of token ids: {error}") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(f"{path} holds {array.dtype} of shape {array.shape}, not token ids in row order")
    return TokenFile(path, array.dtype, array.size, array.offset, array.shape[1] if array.ndim == 2 else None)


def _open_flat(path: Path, dtype: str | None) -> TokenFile:
    size = path.stat().st_size
    detected = _dtype_of_content(path, size)
    if size and not (dtype or detected):
        raise InputError(f"{path} reads as zeros, which do not show its dtype. Set `corpus.dtype`.")
    kind = np.dtype(dtype or detected or "uint16")
    # Bytes look like uint16 ids, so that choice is left to the check against the vocabulary.
    if detected and max(2, kind.itemsize) != np.dtype(detected).itemsize:
        raise InputError(
            f"{path}: corpus.dtype is {dtype}, but the content reads as {detected}. Set corpus.dtype to that."
        )
    if size % kind.itemsize:
        raise InputError(f"{path} is truncated: {size:,} bytes are no whole number of {kind.name} ids")
    return TokenFile(path, kind, size // kind.itemsize)


def _dtype_of_content(path: Path, size: int) -> str | None:
    """Narrow ids read as wide ones are huge, but wide ones read as narrow look fine. So the widest wins.

    Distinct values vote, so that neither a few corrupt ids nor a lot of padding decides.
    """
    for name in ("int64", "uint32", "uint16"):
        file = TokenFile(path, np.dtype(name), size // np.dtype(name).itemsize)
        ids = np.unique(np.concatenate([np.zeros(1, name), *(part for _, part in file.pieces(whole=False))]))
        ids = ids[ids != 0]
        if len(ids) and np.mean((ids > 0) & (ids < _PLAUSIBLE_ID)) > 0.75:
            return name
    return None


def _open_megatron(index: Path) -> TokenFile:
    data = index.with_suffix(".bin")
    cut = (
        p
        for p in index.parent.glob(f"{glob.escape(index.stem)}-*.bin")
        if _SHARD.sub("", p.stem) == index.stem
    )
    shards = tuple((path, path.stat().st_size) for path in ([data] if data.exists() else sorted(cut)))
    if not shards:
        raise InputError(f"a Megatron corpus is a pair of files, but {data} is missing")
    heads = {}
    for path in (*dict(shards), index):
        with open(path, "rb") as file:
            heads[path] = file.read(64)
        refuse_lfs_pointer(heads[path], path)
    head = heads[index][: _INDEX_HEAD.size]
    if head.startswith(b"TNTIDX"):
        raise InputError(
            f"{index} is not a Megatron index of the `mmap` kind, but of the older `lazy` or `cached` one. "
            "Preprocess the text again with `--dataset-impl mmap`."
        )
    magic, version, code, sequences, documents = _INDEX_HEAD.unpack(head.ljust(_INDEX_HEAD.size, b"\0"))
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in DTYPE_CODES or not sequences:
        raise InputError(f"{index} is not a Megatron index of integer token ids (MMIDIDX, version 1)")
    if index.stat().st_size < _INDEX_HEAD.size + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is truncated")
    dtype = np.dtype(DTYPE_CODES[code])
    sizes = TokenFile(index, np.dtype("<i4"), sequences, _INDEX_HEAD.size)
    offsets = replace(sizes, dtype=np.dtype("<i8"), offset=_INDEX_HEAD.size + 4 * sequences)
    length = int(sizes.read(sequences - 1, 1)[0])
    expected = int(offsets.read(sequences - 1, 1)[0]) + length * dtype.itemsize
    size = sum(shard_size for _, shard_size in shards)
    if size != expected:
        found = f"{data} has" if data.exists() else f"the {len(shards)} shards of {data} have"
        raise InputError(
            f"{found} {size:,} bytes, but its index describes {expected:,}. "
            "A file is truncated or missing, or belongs to another index."
        )
    first = int(offsets.read(0, 1)[0])  # not 0 if something stands before the ids
    if not 0 <= first <= expected:
        raise InputError(f"{index} is damaged: its first sequence lies outside {data}")
    count = (expected - first) // dtype.itemsize
    uniform = count == sequences * length and all((part == length).all() for _, part in sizes.pieces(False))
    return TokenFile(data, dtype, count, first, length if uniform else None, shards)


def check_ids(ids: np.ndarray, start: int, file: TokenFile, vocabulary: int) -> None:
    if ids.min() < 0 or ids.max() >= vocabulary:
        place = int(np.argmax((ids < 0) | (ids >= vocabulary)))
        raise InputError(
            f"{file.path}, read as {file.dtype.name}: token {start + place:,} has the id {ids[place]}, beyond "
            f"the model's vocabulary of {vocabulary}. The corpus was made with another tokenizer."
        )


def _check_width(file: TokenFile, vocabulary: int) -> None:
    """Ids from a smaller tokenizer pass any check of their range. Their dtype can still give them away."""
    spare = 1024  # embeddings are often padded
    if file.path.suffix.lower() in SUFFIXES and file.count and vocabulary > 256**file.dtype.itemsize + spare:
        raise InputError(
            f"{file.path} is read as {file.dtype.name}, which cannot hold the model's {vocabulary:,} ids. "
            "Either corpus.dtype is wrong, or the corpus was made with another tokenizer."
        )


class TokenRows:
    """Files cut into rows as OLMo cuts them: each on its own, and its remainder dropped."""

    def __init__(self, files: Sequence[TokenFile], seq_len: int, vocabulary: int) -> None:
        self._files, self._seq_len, self._vocabulary = files, seq_len, vocabulary
        self._first_rows = np.cumsum([0] + [file.count // seq_len for file in files])
        self.tokens = sum(file.count for file in files)
        # Pythia's files hold the rows of its batches, in the order of its training.
        self.preshuffled = all(file.path.suffix == ".bin" and file.row_length == seq_len for file in files)
        self._whole = sum(file.count * file.dtype.itemsize for file in files) <= FULL_SCAN_BYTES
        digest = hashlib.sha256()
        for file in files:
            _check_width(file, vocabulary)
            digest.update(struct.pack("<Q", file.count))
            for start, ids in file.pieces(self._whole):
                check_ids(ids, start, file, vocabulary)
                digest.update(ids.astype("<u4").data)
            if file.row_length == seq_len + 1:
                raise InputError(
                    f"{file.path} holds rows of {file.row_length} tokens, the last being only a target. "
                    f"Set train.seq_len to {file.row_length} to keep them whole."
                )
        self.fingerprint = digest.hexdigest()

    def pieces(self) -> Iterator[np.ndarray]:
        """Yield the ids in stretches: all of them, or samples of a corpus above FULL_SCAN_BYTES."""
        for file in self._files:
            for _, ids in file.pieces(self._whole):
                yield ids

    def occurs(self, token: int) -> bool:
        """Whether `token` is in a sample of about a million, taken from rows all over the corpus."""
        sampled = min(len(self), 1024, max(1, 2**20 // self._seq_len))
        numbers = np.linspace(0, len(self) - 1, sampled).round().astype(int).tolist()
        return any(token in self[number] for number in numbers)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __getitem__(self, row: int) -> np.ndarray:
        number = int(np.searchsorted(self._first_rows, row, "right")) - 1
        start = (row - int(self._first_rows[number])) * self._seq_len
        ids = self._files[number].read(start, self._seq_len)
        check_ids(ids, start, self._files[number], self._vocabulary)
        return ids

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, seq_len). Rows that follow one another in a file are read at once."""
        rows = rows.astype(np.int64)
        files = np.searchsorted(self._first_rows, rows, "right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(files) != 0)) + 1
        parts = []
        for first, end in zip([0, *breaks], [*breaks, len(rows)], strict=True):
            file = self._files[files[first]]
            start = int(rows[first] - self._first_rows[files[first]]) * self._seq_len
            parts.append(file.read(start, int(end - first) * self._seq_len))
            check_ids(parts[-1], start, file, self._vocabulary)
        ids = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return ids.reshape(len(rows), self._seq_len)
