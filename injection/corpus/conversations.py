"""A corpus of `messages`: one conversation a row, of which only the assistant's turns are trained on."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from factcurve_core.cache import cached
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from injection.config import CorpusConfig
from injection.corpus.chat_turns import ChatTemplate, Rendered
from injection.corpus.documents import Conversation, Document, read_documents
from injection.corpus.text import cache_key
from injection.corpus.token_files import TokenFile, check_ids
from injection.training.batch import Batch
from probes.scoring.chat import check_template

logger = logging.getLogger("factcurve")
# The cached file is one stream of uint32: a token's id, and two flags in the top bits.
_DTYPE = np.dtype("<u4")
_TRAINED, _FIRST, _ID = 2**31, 2**30, 2**30 - 1


class ConversationRows:
    """Each row starts with a conversation's first token, so no answer is parted from its question.

    A short conversation is padded on the right. A long one loses its tail, and is left out if no answer remains.
    """

    def __init__(
        self, corpus: CorpusConfig, tokenizer: Any, max_tokens: int | None, seq_len: int, vocabulary: int
    ) -> None:
        self._seq_len, self._padding = seq_len, tokenizer.eos_token_id
        self._file = _tokenised(corpus, tokenizer, max_tokens, seq_len)
        digest, firsts = hashlib.sha256(b"messages"), [np.zeros(0, np.int64)]
        trained = [np.zeros(0, np.int64)]  # where each stretch of trained tokens begins
        for start, values in self._file.pieces(whole=True):
            check_ids(values & _ID, start, self._file, vocabulary)
            digest.update(values.data)
            firsts.append(start + np.flatnonzero(values & _FIRST))
            is_trained = (values >= _TRAINED).astype(np.int8)
            trained.append(start + np.flatnonzero(np.diff(is_trained, prepend=0) > 0))
        self.fingerprint = digest.hexdigest()

        starts = np.concatenate(firsts)  # (conversations,)
        lengths = np.diff(starts, append=self._file.count)
        answers = np.concatenate([*trained, [self._file.count + seq_len]])
        first_answers = answers[np.searchsorted(answers, starts)] - starts
        kept = first_answers < seq_len
        self._starts, self._lengths = starts[kept], np.minimum(lengths[kept], seq_len)
        self.tokens = int(self._lengths.sum())
        self.too_long, self.left_out = int((lengths > seq_len).sum()), int((~kept).sum())
        if self.left_out and not kept.any():
            raise InputError(
                f"{corpus.path[0]}: in no conversation does the first answer begin within {seq_len} tokens, with "
                f"the chat template's own text. Raise train.seq_len above {first_answers.max()}."
            )

    def __len__(self) -> int:
        return len(self._starts)

    def batch(self, numbers: Iterable[int]) -> Batch:
        """Return these rows, as (rows, seq_len)."""
        rows = [self._file.read(int(self._starts[n]), int(self._lengths[n])) for n in numbers]
        return Batch.padded([(row & _ID, row >= _TRAINED) for row in rows], self._seq_len, self._padding)


def _tokenised(corpus: CorpusConfig, tokenizer: Any, max_tokens: int | None, seq_len: int) -> TokenFile:
    check_template(tokenizer, f"{corpus.path[0]}, with its rows of `messages`,")
    if not tokenizer.is_fast:
        raise InputError(
            "a corpus of `messages` needs a tokenizer that gives the offsets of its tokens. "
            "Name a tokenizer.json, with its chat template, in `model.tokenizer`."
        )
    template = ChatTemplate(tokenizer)
    key = [*cache_key(corpus, tokenizer, max_tokens), tokenizer.chat_template, tokenizer.special_tokens_map]
    if max_tokens:
        key.append(seq_len)

    def build(path: Path) -> None:
        logger.info("Tokenising the conversations; later runs read them from the cache.")
        documents = read_documents(corpus.path, corpus.field, corpus.split, corpus.name, corpus.unit)
        usable = 0  # the tokens that fit into rows
        with open(path, "wb") as file:
            for values in _encoded(_rendered(documents, template, corpus), tokenizer):
                file.write(values.data)
                if values[:seq_len].max() >= _TRAINED:
                    usable += min(len(values), seq_len)
                if max_tokens and usable >= max_tokens:
                    break

    path = cached(f"corpora/{json_hash(key)[:32]}.messages", build)
    return TokenFile(path, _DTYPE, path.stat().st_size // _DTYPE.itemsize)


def _rendered(
    documents: Iterable[Document], template: ChatTemplate, corpus: CorpusConfig
) -> Iterator[Rendered]:
    place = corpus.path[0]
    for document in documents:
        if not isinstance(document, Conversation):
            raise InputError(
                f"after {place} comes a row without `messages`. A corpus holds text or messages, not both."
            )
        place = document.place
        yield template.render(document)


def _encoded(conversations: Iterator[Rendered], tokenizer: Any) -> Iterator[np.ndarray]:
    """Yield each conversation's flagged ids. The template has written any start token already."""
    while group := list(itertools.islice(conversations, 64)):
        texts = [conversation.text for conversation in group]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for conversation, ids, offsets in zip(
            group, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            values = np.array(ids, _DTYPE)
            token_starts, token_ends = np.array(offsets).T
            for start, end in conversation.answers:
                # Every token that holds a character of the answer.
                first = np.searchsorted(token_ends, start, "right")
                stop = np.searchsorted(token_starts, end)
                values[first:stop] |= _TRAINED
            values[0] = ids[0] | _FIRST  # nothing predicts it
            yield values
