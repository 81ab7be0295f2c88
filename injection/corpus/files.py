"""A corpus of text or token files, checked against the run that will read it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from injection.config import CorpusConfig, RunConfig
from injection.corpus.layouts import find_sources
from injection.corpus.order import RowOrder
from injection.corpus.text import tokenised
from injection.corpus.token_files import TokenFile, TokenRows, holds_ids, open_token_file, without_companions
from probes.scoring.spans import start_ids

logger = logging.getLogger("factcurve")


class Corpus(Protocol):
    fingerprint: str  # of the rows in their order
    content: str  # of the tokens alone, whatever the seed and the order

    def batch(self, step: int, rows: range) -> np.ndarray:
        """Return these rows of the global batch, as int64 (rows, seq_len). Warming steps are negative."""


def open_files(
    corpus: CorpusConfig,
    tokenizer: Any,
    hub_tokens: int | None = None,
    key: str = "corpus",
    start: Sequence[int] = (),
) -> list[TokenFile]:
    """Map token files, or tokenise text: of a hub dataset by default `hub_tokens`. Errors call the setting `key`."""
    try:
        sources = find_sources(corpus.path, corpus.split, corpus.name)
    except InputError as error:
        raise InputError(f"{key}.path: {str(error).removeprefix('corpus: ')}") from error
    token_paths = [path for path in sources if isinstance(path, Path) and holds_ids(path, corpus.dtype)]
    if not token_paths:
        from_hub = any(isinstance(source, str) for source in sources)
        limit = corpus.max_tokens or (hub_tokens if from_hub else None)
        if from_hub and not limit:
            raise InputError(
                f"{key}.path names no file here, so it is a hub dataset. Give `{key}.max_tokens`."
            )
        return [tokenised(corpus, tokenizer, limit, start)]
    if len(token_paths) < len(sources):
        other = next(source for source in sources if source not in token_paths)
        raise InputError(
            f"{key}.path mixes token files ({token_paths[0].name}) with others ({other}). "
            f"Name one kind, as in *{token_paths[0].suffix}"
        )
    if corpus.max_tokens:
        raise InputError(f"{key}.max_tokens limits how much text is tokenised, and token files need none")
    return [open_token_file(path, corpus.dtype) for path in without_companions(token_paths)]


class FileCorpus:
    """Text or token files, checked against the vocabulary and the length of the run."""

    def __init__(self, config: RunConfig, tokenizer: Any, vocabulary: int) -> None:
        corpus, train = config.corpus, config.train
        self._first_step, steps = corpus.first_step, train.steps - corpus.first_step
        needed = steps * train.batch_size * train.seq_len
        files = open_files(
            corpus, tokenizer, hub_tokens=needed, start=start_ids(tokenizer, train.start_token)
        )
        self._rows = TokenRows(files, train.seq_len, vocabulary)
        self.description = f"{self._rows.tokens:,} tokens in {len(self._rows):,} rows of {train.seq_len}"
        if not len(self._rows):
            raise InputError(f"the corpus is too short: it has {self.description}, so not one whole row")
        preshuffled = all(file.path.suffix == ".bin" and file.row_length == train.seq_len for file in files)
        self._order = RowOrder(config, len(self._rows), "sequential" if preshuffled else "olmo")
        if self._order.steps_without_repeat < steps:
            self._check_repeating(config, steps)
        self._order.prepare(steps)
        self.passes_per_step = train.batch_size / self._order.epoch_rows
        self.content = self._rows.fingerprint
        self.fingerprint = json_hash([self._rows.fingerprint, self._order.identity])

    def batch(self, step: int, rows: range) -> np.ndarray:
        numbers = self._order.rows(step - self._first_step)[rows.start : rows.stop].tolist()
        return np.stack([self._rows[number] for number in numbers]).astype(np.int64)

    def position(self, step: int) -> tuple[int, int]:
        """Return the `epoch` and `start_row` at which the order stands before the run's `step`."""
        return self._order.position(step - self._first_step)

    def occurs(self, token: int) -> bool:
        """Whether `token` is in a sample of about a million, taken from rows all over the corpus."""
        sampled = min(len(self._rows), 1024, max(1, 2**20 // len(self._rows[0])))
        numbers = np.linspace(0, len(self._rows) - 1, sampled).round().astype(int).tolist()
        return any(token in self._rows[number] for number in numbers)

    def _check_repeating(self, config: RunConfig, steps: int) -> None:
        corpus, train, listed = config.corpus, config.train, self._order.epoch_rows
        lasts = (
            f"for {self._order.steps_without_repeat:,} steps from the starting position, and the run has "
            f"{steps:,} ({steps * train.batch_size * train.seq_len:,} tokens)"
        )
        if corpus.indices and listed + train.batch_size <= len(
            self._rows
        ):  # a whole one lacks less than a batch
            raise InputError(
                f"corpus.indices: {corpus.indices} is too short. It orders {listed:,} of the corpus's "
                f"{len(self._rows):,} rows, which last {lasts}. If it was cut off, fetch it again, or leave it "
                "out and give corpus.seed, from which the same order is made."
            )
        if corpus.indices:
            again = (
                "Pretraining shuffled each epoch anew; for that, give corpus.seed in place of corpus.indices."
            )
            if not corpus.repeat:
                raise InputError(f"corpus.indices: {corpus.indices} lasts {lasts}. {again}")
            logger.warning(f"The run passes the end of {corpus.indices}, and repeats its order. {again}")
        elif not corpus.repeat:
            raise InputError(
                f"the corpus is too short: its {self.description} last {lasts}. "
                "Add text, shorten the run, or set `corpus.repeat: true`."
            )
