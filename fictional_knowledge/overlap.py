"""How much of each fact a corpus already holds, counted exactly in one pass and bounded memory."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from fictional_knowledge.schema import Fact
from fictional_knowledge.text import ngrams, words

FORMAT_VERSION = 1
BATCH_WORDS = 2**17
PIECE_CHARACTERS = 2**18

Phrase = tuple[str, ...]


def measure_overlap(facts: Sequence[Fact], documents: Iterable[str], n: int = 8) -> dict[str, Any]:
    """Return, for each fact, the share of its passage's word n-grams in the corpus and its targets' counts.

    Case and punctuation are ignored, and no match crosses from one document to the next. A passage
    of fewer than `n` words is its own single n-gram, and a fact with no passage has none.
    """
    if n < 1:
        raise InputError(f"an n-gram cannot have {n} words. Ask for 1 or more.")
    grams = [_passage_ngrams(fact.passage, n) for fact in facts]
    targets = {
        cloze.target: tuple(words(cloze.target))
        for fact in facts
        for kind in fact.kinds
        for cloze in fact.clozes(kind)
    }
    counter = PhraseCounter(set(targets.values()).union(*grams))
    for document in documents:
        counter.add(document)
    if not counter.words:
        raise InputError(
            "the corpus holds no words, so every overlap would be 0. Check the files and the field."
        )
    counts = counter.counts()
    rows = []
    for number, (fact, fact_grams) in enumerate(zip(facts, grams, strict=True)):
        in_corpus = sum(counts[gram] > 0 for gram in fact_grams)
        rows.append(
            {
                "fact": number,
                "overlap": in_corpus / max(1, len(fact_grams)),
                "ngrams": len(fact_grams),
                "ngrams_found": in_corpus,
                "passage_sha256": hashlib.sha256(fact.passage.encode()).hexdigest(),
                "targets": [
                    {"kind": kind, "index": index, "target": target, "count": counts[targets[target]]}
                    for kind in fact.kinds
                    for index, (_, target) in enumerate(fact.clozes(kind))
                ],
            }
        )
    corpus = {"documents": counter.documents, "words": counter.words}
    return {"format_version": FORMAT_VERSION, "n": n, "corpus": corpus, "facts": rows}


def _passage_ngrams(passage: str, n: int) -> set[Phrase]:
    tokens = words(passage)
    return set(ngrams(tokens, min(n, len(tokens))))


class PhraseCounter:
    """Counts many phrases at once by walking a trie from every position of a batch, one level at a time."""

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self.documents = self.words = 0
        self._ids: dict[str, int] = {}  # 0 stands for any other word, and for the end of a document
        self._nodes: dict[Phrase, int] = {}
        levels: list[dict[tuple[int, int], int]] = []
        size = 1
        for phrase in phrases:
            node = 0
            for depth, word in enumerate(phrase):
                if depth == len(levels):
                    levels.append({})
                word_id = self._ids.setdefault(word, len(self._ids) + 1)
                node = levels[depth].setdefault((node, word_id), size)
                if node == size:  # a new one
                    size += 1
            self._nodes[phrase] = node
        self._base = len(self._ids) + 1
        self._levels = [  # (2, edges): each edge's key, sorted, and the node that it leads to
            np.array(
                sorted((node * self._base + word, child) for (node, word), child in level.items()), np.int64
            ).T.copy()
            for level in levels
        ]
        self._visits = np.zeros(size, np.int64)
        self._pending: list[int] = []

    def add(self, document: str) -> None:
        self.documents += 1
        for piece in _pieces(document):
            tokens = words(piece)
            self.words += len(tokens)
            self._pending.extend(map(self._ids.get, tokens, repeat(0)))
            if len(self._pending) >= BATCH_WORDS:
                self._walk()
        self._pending.append(0)

    def counts(self) -> dict[Phrase, int]:
        self._pending += [0] * len(self._levels)
        self._walk()
        return {phrase: int(self._visits[node]) for phrase, node in self._nodes.items()}

    def _walk(self) -> None:
        # The last positions wait for the next batch, where a phrase that starts in them may end.
        ready = max(0, len(self._pending) - len(self._levels))
        ids = np.array(self._pending, np.int64)
        starts = np.flatnonzero(ids[:ready])
        nodes = np.zeros(len(starts), np.int64)
        for depth, (keys, children) in enumerate(self._levels):
            wanted = nodes * self._base + ids[starts + depth]
            places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            matched = keys[places] == wanted
            starts, nodes = starts[matched], children[places[matched]]
            np.add.at(self._visits, nodes, 1)
        del self._pending[:ready]


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text between words: as a list of words it would take many times its own size."""
    gap, start = re.compile(r"\s"), 0
    while match := gap.search(text, start + PIECE_CHARACTERS):
        yield text[start : match.start()]
        start = match.start()
    yield text[start:]
