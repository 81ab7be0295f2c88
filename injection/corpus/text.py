"""Tokenising a text corpus, once, into a cached file of ids."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from factcurve_core.cache import cached
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from factcurve_core.hub import is_hub_id
from injection.config import CorpusConfig
from injection.corpus.documents import Conversation, Document, Tokenised, read_documents
from injection.corpus.layouts import expand_paths
from injection.corpus.token_files import TokenFile
from injection.pretrained import tokenizer_hash
from probes.scoring.spans import encode

logger = logging.getLogger("factcurve")
_HASHED_WHOLE = 2**28  # a larger file is known by its path, size and time of change


def tokenised(
    corpus: CorpusConfig, tokenizer: Any, max_tokens: int | None, start: Sequence[int] = ()
) -> TokenFile:
    """Return the documents' ids in one stream, each between `start` and the end-of-text token."""
    key = [*cache_key(corpus, tokenizer, max_tokens), *start]
    highest = max(tokenizer.get_vocab().values())
    dtype = np.dtype("<u2" if highest < 2**16 else "<u4")

    def build(path: Path) -> None:
        logger.info("Tokenising the corpus; later runs read it from the cache.")
        documents = read_documents(corpus.path, corpus.field, corpus.split, corpus.name, corpus.unit)
        written = 0
        with open(path, "wb") as file:
            for rows in _framed(documents, tokenizer, start, highest):
                ids = np.fromiter(itertools.chain.from_iterable(rows), dtype)
                written += file.write(ids[: max_tokens and max_tokens - written].data) // dtype.itemsize
                if written == max_tokens:
                    break

    def looks_whole(path: Path) -> bool:
        return path.stat().st_size / dtype.itemsize == max_tokens

    path = cached(f"corpora/{json_hash(key)[:32]}.tokens", build, looks_whole)
    return TokenFile(path, dtype, path.stat().st_size // dtype.itemsize)


def cache_key(corpus: CorpusConfig, tokenizer: Any, max_tokens: int | None) -> list[Any]:
    """Return all that decides which documents are read, and into which ids."""
    sources: list[Any] = []
    for path in corpus.path:
        if is_hub_id(path):
            sources.append(path)
        else:
            sources.append([_identity(file) for file in expand_paths([path], corpus.split, corpus.name)])
    reading = [corpus.field, corpus.split, corpus.name, corpus.unit, max_tokens]
    return [sources, *reading, tokenizer_hash(tokenizer)]


def _framed(
    documents: Iterable[Document], tokenizer: Any, start: Sequence[int], highest: int
) -> Iterator[Iterable[Sequence[int]]]:
    """Yield groups of documents as ids, with their start and end tokens. Packed rows get neither."""
    eos, packed = tokenizer.eos_token_id, None
    for is_text, alike in itertools.groupby(documents, lambda document: isinstance(document, str)):
        for group in _groups(alike):
            if is_text:
                yield ([*start, *ids, eos] for ids in encode(tokenizer, group))
                continue
            for row in group:
                _check_ids(row, highest)
            if packed is None:
                packed = len(group) > 2 and len({len(row.ids) for row in group[:-1]}) == 1
                if packed:
                    logger.info(
                        "The corpus is tokenised already. Its rows have one length, so they are taken as packed."
                    )
                else:
                    logger.info("The corpus is tokenised already. Each row is a document.")
            if packed:
                yield (row.ids for row in group)
            else:
                yield (_completed(row.ids, list(start), eos) for row in group)


def _check_ids(row: Tokenised, highest: int) -> None:
    for token in (min(row.ids), max(row.ids)):
        if not 0 <= token <= highest:
            raise InputError(
                f"{row.place} has the id {token}, and the tokenizer's end at {highest}. "
                "The corpus was made with another tokenizer."
            )


def _completed(ids: list[int], start: list[int], eos: int) -> list[int]:
    """Add the start and end tokens that a document lacks."""
    if ids[: len(start)] != start:
        ids = [*start, *ids]
    if ids[-1] != eos:
        ids = [*ids, eos]
    return ids


def _identity(path: Path) -> list[Any]:
    status = path.stat()
    if status.st_size > _HASHED_WHOLE:
        return [str(path), status.st_size, status.st_mtime_ns]
    with open(path, "rb") as file:
        return [path.suffixes, hashlib.file_digest(file, "sha256").hexdigest()]


def _groups(documents: Iterable[Any]) -> Iterator[list[Any]]:
    """Batch by characters or ids, so that the tokenizer works in parallel in bounded memory."""
    group: list[Any] = []
    size = 0
    for document in documents:
        if isinstance(document, Conversation):
            raise InputError(
                f"{document.place} holds `messages`, but is read as text. A run's corpus or held-out rows may "
                "hold messages if all their rows do; for a hub dataset, set `field: messages`."
            )
        group.append(document)
        size += len(document if isinstance(document, str) else document.ids)
        if size > 2**20:
            yield group
            group, size = [], 0
    if group:
        yield group
