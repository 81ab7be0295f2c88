"""The order in which another trainer reads the rows of a file."""

from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.text import refuse_lfs_pointer
from injection.corpus.order import FIRST_EPOCH, shuffled_rows

SEEDED = ("megatron", *FIRST_EPOCH)


@dataclass(frozen=True)
class ReadingOrder:
    name: str
    seed: int | None = None
    rows: np.ndarray | None = None  # the kth row trained on is this row of the file; None if it is the kth
    documents: np.ndarray | None = None  # likewise, of the documents in a Megatron index


def reading_order(name: str | None, seed: int, rows: int, documents: int) -> ReadingOrder:
    """Return the first epoch's order of a named trainer, or the one saved in the file `name`."""
    if name is None:
        return ReadingOrder("sequential")
    if name in FIRST_EPOCH:
        return ReadingOrder(name, seed, shuffled_rows(rows, seed + FIRST_EPOCH[name]))
    if name == "megatron":
        return _megatron_order(seed, rows, documents)
    path = Path(name)
    if not path.is_file():
        raise InputError(f"--order: {name} is no file, and none of {', '.join(SEEDED)}")
    if documents > 1 and "shuffle_i" in path.name:  # as Megatron and GPT-NeoX name theirs
        raise InputError(
            f"--order: this many tokens make {documents} documents in the index, which the trainer shuffles too, "
            f"so {path} is not its whole order. Use `--order megatron --order-seed SEED`."
        )
    return ReadingOrder(str(path.absolute()), rows=_read_permutation(path, rows))


def _megatron_order(seed: int, rows: int, documents: int) -> ReadingOrder:
    """As in GPTDataset: one generator shuffles the documents, and then the samples that are cut from them."""
    if seed >= 2**32:
        raise InputError(f"Megatron's seed is below 2^32, so it cannot be {seed}. Give it in --order-seed.")
    generator = np.random.RandomState(seed)
    document_order, row_order = np.arange(documents), np.arange(rows, dtype=np.uint32)
    generator.shuffle(document_order)
    generator.shuffle(row_order)
    return ReadingOrder("megatron", seed, row_order, document_order)


def _read_permutation(path: Path, rows: int) -> np.ndarray:
    """Read a NumPy array, or uint32 without a header as OLMo saves its order."""
    with open(path, "rb") as file:
        head = file.read(64)
    refuse_lfs_pointer(head, path)
    try:
        order = np.load(path, "r") if head.startswith(b"\x93NUMPY") else np.memmap(path, np.uint32, "r")
    except (ValueError, EOFError, TokenError) as error:
        raise InputError(f"--order: {path} is empty, truncated or no NumPy array: {error}") from error
    if not head.startswith(b"\x93NUMPY") and b"\0" not in head:
        raise InputError(f"--order: {path} holds no row numbers in binary. Save them with numpy.save.")
    if order.ndim != 1 or order.dtype.kind not in "iu":
        raise InputError(f"--order: {path} holds {order.dtype} of shape {order.shape}, not a list of rows")
    if len(order) != rows:
        raise InputError(
            f"--order: {path} orders {len(order):,} rows, but train.steps and train.batch_size make {rows:,}. "
            "A trainer's order depends on the length of its data. Splice without --order, let the trainer save "
            "its order for one pass over that output alone, and give that file."
        )
    named = np.zeros(rows, bool)
    named[order[(order >= 0) & (order < rows)]] = True
    if not named.all():
        raise InputError(
            f"--order: {path} never names row {named.argmin():,}, so it is no permutation of 0 to {rows - 1:,}"
        )
    return order
