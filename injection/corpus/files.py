"""A corpus of text, conversations or token files, checked against the run that will read it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from injection.config import CorpusConfig, RunConfig, TrainConfig
from injection.corpus.conversations import ConversationRows
from injection.corpus.documents import MESSAGES, Conversation, read_file
from injection.corpus.layouts import find_sources
from injection.corpus.order import RowOrder
from injection.corpus.text import tokenised
from injection.corpus.token_files import TokenFile, TokenRows, holds_ids, open_token_file, without_companions
from injection.training.batch import Batch
from probes.log.notices import Notice
from probes.scoring.spans import start_ids

logger = logging.getLogger("factcurve")


class Corpus(Protocol):
    fingerprint: str  # of the rows in their order
    content: str  # of the tokens alone, whatever the seed and the order
    masked: bool  # whether only some tokens are trained on, so that the ids alone do not describe a batch

    def read(self, step: int, rows: range) -> Batch:
        """Return these rows of the global batch, with their loss mask. Warming steps are negative."""

    def batch(self, step: int, rows: range) -> np.ndarray:
        """Return the ids alone, as int64 (rows, seq_len)."""


def sources_of(corpus: CorpusConfig, key: str) -> list[Path | str]:
    """Return the files and hub datasets that the setting `key` names."""
    try:
        return find_sources(corpus.path, corpus.split, corpus.name)
    except InputError as error:
        raise InputError(f"{key}.path: {str(error).removeprefix('corpus: ')}") from error


def open_rows(
    corpus: CorpusConfig,
    train: TrainConfig,
    tokenizer: Any,
    vocabulary: int,
    key: str = "corpus",
    *,
    hub_tokens: int | None = None,
    enough: int | None = None,
) -> TokenRows | ConversationRows:
    """Open a run's corpus or held-out data. No more than `enough` tokens are made; see also `open_files`."""
    sources = sources_of(corpus, key)
    if any(isinstance(source, Path) and holds_ids(source, corpus.dtype) for source in sources):
        return TokenRows(open_files(corpus, tokenizer, key=key), train.seq_len, vocabulary)
    if enough:
        corpus = corpus.model_copy(update={"max_tokens": min(corpus.max_tokens or enough, enough)})
    limit = _token_limit(corpus, sources, hub_tokens, key)
    if _holds_conversations(corpus, sources):
        return ConversationRows(corpus, tokenizer, limit, train.seq_len, vocabulary)
    file = tokenised(corpus, tokenizer, limit, start_ids(tokenizer, train.start_token))
    return TokenRows([file], train.seq_len, vocabulary)


def read_rows(rows: TokenRows | ConversationRows, numbers: Sequence[int]) -> Batch:
    if isinstance(rows, ConversationRows):
        return rows.batch(numbers)
    return Batch(torch.from_numpy(np.stack([rows[number] for number in numbers]).astype(np.int64)))


def open_files(
    corpus: CorpusConfig,
    tokenizer: Any,
    hub_tokens: int | None = None,
    key: str = "corpus",
    start: Sequence[int] = (),
) -> list[TokenFile]:
    """Map token files, or tokenise text: of a hub dataset by default `hub_tokens`. Errors call the setting `key`."""
    sources = sources_of(corpus, key)
    token_paths = [path for path in sources if isinstance(path, Path) and holds_ids(path, corpus.dtype)]
    if not token_paths:
        return [tokenised(corpus, tokenizer, _token_limit(corpus, sources, hub_tokens, key), start)]
    if len(token_paths) < len(sources):
        other = next(source for source in sources if source not in token_paths)
        raise InputError(
            f"{key}.path mixes token files ({token_paths[0].name}) with others ({other}). "
            f"Name one kind, as in *{token_paths[0].suffix}"
        )
    if corpus.max_tokens:
        raise InputError(f"{key}.max_tokens limits how much text is tokenised, and token files need none")
    return [open_token_file(path, corpus.dtype) for path in without_companions(token_paths)]


def _token_limit(
    corpus: CorpusConfig, sources: list[Path | str], hub_tokens: int | None, key: str
) -> int | None:
    if corpus.max_tokens or all(isinstance(source, Path) for source in sources):
        return corpus.max_tokens
    if not hub_tokens:
        raise InputError(f"{key}.path names no file here, so it is a hub dataset. Give `{key}.max_tokens`.")
    return hub_tokens


def _holds_conversations(corpus: CorpusConfig, sources: list[Path | str]) -> bool:
    """The first row decides. A hub dataset is not opened for that, so that a cached one needs no network."""
    for source in sources:
        if isinstance(source, str):
            return corpus.field == MESSAGES
        for document in read_file(source, corpus.field, corpus.unit):
            return isinstance(document, Conversation)
    return False


class FileCorpus:
    """Rows from files, in the run's order, checked against the vocabulary and the length of the run."""

    def __init__(self, config: RunConfig, tokenizer: Any, vocabulary: int) -> None:
        corpus, train = config.corpus, config.train
        self._first_step, steps = corpus.first_step, train.steps - corpus.first_step
        needed = steps * train.batch_size * train.seq_len
        self.rows = open_rows(corpus, train, tokenizer, vocabulary, hub_tokens=needed)
        self.masked = isinstance(self.rows, ConversationRows)
        unit = "conversations, each in a row" if self.masked else "rows"
        self.description = f"{self.rows.tokens:,} tokens in {len(self.rows):,} {unit} of {train.seq_len}"
        if not len(self.rows):
            raise InputError(f"the corpus is too short: it has {self.description}, so not one whole row")
        preshuffled = isinstance(self.rows, TokenRows) and self.rows.preshuffled
        self._order = RowOrder(config, len(self.rows), "sequential" if preshuffled else "olmo")
        if self._order.steps_without_repeat < steps:
            self._check_repeating(config, steps)
        self._order.prepare(steps)
        self.passes_per_step = train.batch_size / self._order.epoch_rows
        self.content = self.rows.fingerprint
        self.fingerprint = json_hash([self.rows.fingerprint, self._order.identity])

    def read(self, step: int, rows: range) -> Batch:
        numbers = self._order.rows(step - self._first_step)[rows.start : rows.stop]
        return read_rows(self.rows, numbers.tolist())

    def batch(self, step: int, rows: range) -> np.ndarray:
        return self.read(step, rows).tokens.numpy()

    def batches(self, steps: range) -> np.ndarray:
        """Return the rows of these steps as (steps * batch_size, seq_len), in an integer type that holds them."""
        numbers = np.concatenate([self._order.rows(step - self._first_step) for step in steps])
        if isinstance(self.rows, ConversationRows):
            return self.rows.batch(numbers).tokens.numpy()
        return self.rows.take(numbers)

    def position(self, step: int) -> tuple[int, int]:
        """Return the `epoch` and `start_row` at which the order stands before the run's `step`."""
        return self._order.position(step - self._first_step)

    def warning(self, tokenizer: Any) -> Notice | None:
        """Say where the rows do not fit the run."""
        rows, eos = self.rows, tokenizer.eos_token_id
        if isinstance(rows, ConversationRows):
            if not rows.too_long:
                return None
            left_out = f"; {rows.left_out:,} are left out, as no answer remains" if rows.left_out else ""
            return Notice(
                "long-conversations",
                f"{rows.too_long:,} conversations are longer than a row, and lose their ends{left_out}. "
                "Raise train.seq_len to keep them whole.",
            )
        if rows.occurs(eos):
            return None
        return Notice(
            "unseen-end-token",
            f"Each passage ends in {tokenizer.eos_token} (id {eos}), which never occurs in a sample of the corpus. "
            "If the corpus ends its documents with another token, name that in model.eos_token.",
        )

    def _check_repeating(self, config: RunConfig, steps: int) -> None:
        corpus, train, listed = config.corpus, config.train, self._order.epoch_rows
        lasts = (
            f"for {self._order.steps_without_repeat:,} steps from the starting position, and the run has "
            f"{steps:,} ({steps * train.batch_size * train.seq_len:,} tokens)"
        )
        # A whole order lacks less than a batch.
        if corpus.indices and listed + train.batch_size <= len(self.rows):
            raise InputError(
                f"corpus.indices: {corpus.indices} is too short. It orders {listed:,} of the corpus's "
                f"{len(self.rows):,} rows, which last {lasts}. If it was cut off, fetch it again, or leave it "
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
