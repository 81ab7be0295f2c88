"""Which rows of a corpus make up the batch of each step."""

import hashlib
import logging
from pathlib import Path
from tokenize import TokenError

import numpy as np

from factcurve_core.cache import cached
from factcurve_core.errors import InputError
from factcurve_core.text import refuse_lfs_pointer
from injection.config import RunConfig
from injection.corpus.token_files import TokenFile

logger = logging.getLogger("factcurve")
FIRST_EPOCH = {"olmo": 0, "olmo-core": 1}  # each trainer adds its epoch's number to the seed
_UNCACHED_ROWS = 2**22


def shuffled_rows(count: int, seed: int) -> np.ndarray:
    """Return OLMo's order of `count` rows. A long one is shuffled once, in memory, and mapped from the cache."""
    if count >= 2**32:
        raise InputError(f"corpus: {count:,} rows are more than the 2^32 that can be shuffled")

    def shuffle() -> np.ndarray:
        order = np.arange(count, dtype=np.uint32)
        np.random.Generator(np.random.PCG64(seed)).shuffle(order)
        return order

    def build(path: Path) -> None:
        logger.info(
            f"Shuffling {count:,} rows in {4 * count / 2**30:.2f} GiB of memory; later runs read the cache."
        )
        path.write_bytes(shuffle().data)

    if count <= _UNCACHED_ROWS:
        return shuffle()
    return np.memmap(cached(f"orders/{count}-{seed}.u32", build), np.uint32, "r")


class RowOrder:
    """An epoch is one pass in whole batches; as in OLMo, the rows left over are skipped.

    Steps count from the starting position.
    """

    def __init__(self, config: RunConfig, rows: int, default_order: str) -> None:
        corpus = config.corpus
        self._batch_size, self._seed = config.train.batch_size, config.corpus_seed
        self._name = corpus.order or default_order
        self._given: np.ndarray | None = None  # the row numbers in `corpus.indices`
        source = self._name
        if corpus.indices:
            self._given, source = _read_indices(corpus.indices, rows)
        self.epoch_rows = rows if self._given is None else len(self._given)
        self._epoch = corpus.epoch
        self._start = corpus.start_row or (corpus.start_step or 0) * self._batch_size
        self._latest: tuple[int, np.ndarray] | None = None
        self.steps_without_repeat = max(0, self.epoch_rows - self._start) // self._batch_size
        seed = self._seed if source in FIRST_EPOCH else None
        self.identity = [source, seed, self.epoch_rows, self._epoch, self._start]

    def rows(self, step: int) -> np.ndarray:
        """Return the rows of one global batch. Steps before 0, which warm the optimizer, count backwards."""
        size, count = self._batch_size, self.epoch_rows
        places = self._start + step * size + np.arange(size)
        if step < 0:
            return self._look_up(0, places % count)
        if count < size:
            return np.concatenate([self._look_up(p // count, np.array([p % count])) for p in places.tolist()])
        epoch, first = self._locate(step)
        return self._look_up(epoch, first + np.arange(size))

    def position(self, step: int) -> tuple[int, int]:
        """Return the `epoch` and `start_row` of an order whose first batch is that of `step`."""
        row = self._start + step * self._batch_size
        # The end of an epoch stays in it, so that going on still takes `repeat`, and a smaller batch gets the rest.
        epoch, row = (0, row) if row <= self.epoch_rows else self._locate(step)
        return self._epoch + epoch, row

    def prepare(self, steps: int) -> None:
        """Put the long orders that so many steps need into the cache, so that training never waits for one."""
        if self.epoch_rows > _UNCACHED_ROWS:
            for epoch in range(self._locate(steps - 1)[0], -1, -1):
                self._look_up(epoch, np.arange(0))

    def _locate(self, step: int) -> tuple[int, int]:
        """Return how many epochs after the first a batch begins, and at which place in that epoch."""
        size, per_epoch = self._batch_size, self.epoch_rows // self._batch_size
        if step < self.steps_without_repeat or not per_epoch:
            return divmod(self._start + step * size, self.epoch_rows)
        later = step - self.steps_without_repeat + max(0, self._start // size - per_epoch)
        return 1 + later // per_epoch, later % per_epoch * size

    def _look_up(self, epoch: int, places: np.ndarray) -> np.ndarray:
        if self._given is not None:
            return self._given[places]
        if self._name == "sequential":
            return places
        if self._latest is None or self._latest[0] != epoch:
            seed = self._seed + FIRST_EPOCH[self._name] + self._epoch + int(epoch)
            self._latest = None  # let go of one order before making the next
            self._latest = epoch, shuffled_rows(self.epoch_rows, seed)
        return self._latest[1][places]


def _read_indices(path: Path, rows: int) -> tuple[np.ndarray, str]:
    """Return the mapped row numbers and their hash."""
    if not path.is_file():
        raise InputError(f"corpus.indices: {path} does not exist")
    with open(path, "rb") as file:
        head = file.read(64)
    refuse_lfs_pointer(head, path)
    try:
        indices = np.load(path, "r") if head.startswith(b"\x93NUMPY") else np.memmap(path, np.uint32, "r")
    except (ValueError, EOFError, TokenError) as error:
        raise InputError(f"{path} is empty, truncated or not an array of row numbers: {error}") from error
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise InputError(f"{path} is not a flat array of row numbers")
    digest, highest, zeros = hashlib.sha256(), 0, 0
    for start, part in TokenFile(path, indices.dtype, indices.size, indices.offset).pieces(whole=True):
        if part.min() < 0 or part.max() >= rows:
            raise InputError(
                f"{path} names row {part.min() if part.min() < 0 else part.max()}, but the corpus has {rows:,} "
                "rows. It was made for other files or another train.seq_len."
            )
        places = np.flatnonzero(part == 0)
        runs = np.flatnonzero(places[7:] - places[:-7] == 7)  # where eight zeros follow one another
        if rows > 8 and len(runs):
            raise InputError(
                f"corpus.indices: {path} holds only zeros from entry {start + places[runs[0]]:,}. It was not "
                "written to the end, or is damaged. Fetch it again, or leave it out and give corpus.seed."
            )
        digest.update(part.astype("<u4").data)
        highest, zeros = max(highest, int(part.max())), zeros + len(places)
    if rows > 8 and len(indices) > 8 and 2 * zeros >= len(indices):
        raise InputError(
            f"{path}: half of its row numbers or more are 0. It was not written to the end, "
            "or holds int64 without a header, where OLMo writes uint32."
        )
    if 0.9 * highest < len(indices) and highest + 1 < 0.99 * rows - 8:
        logger.warning(
            f"{path} orders only the first {highest + 1:,} of the corpus's {rows:,} rows. If OLMo wrote it, "
            "it was made for other files or another train.seq_len."
        )
    return indices, digest.hexdigest()
