"""What code can choose without a model: memorization probes, and pairs of sentences to compose."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from fictional_knowledge.rules import MAX_COMPOSITION_TARGET_WORDS, names_something, new_flaws
from fictional_knowledge.schema import Cloze, Fact
from fictional_knowledge.text import content_words, has_phrase, is_well_known, name_spans, sentences, words

_NUMBER = re.compile(r"(?<= )\d+(?:[,.]\d+)*(?![\w-]|[,.]\d)")


class Pair(NamedTuple):
    first: str
    second: str
    target: str  # in the second sentence only


def memorization_candidates(fact: Fact, invented: Collection[str] = (), real: str = "") -> list[Cloze]:
    """Return a cloze for each usable sentence that has no probe yet, the best first.

    In order of weight: the input names what it is about; the target is no other probe's, is one of
    the `invented` names, is a name and not a number, and ends its sentence. Everyday names and those
    in the `real` text are never targets: a model could know them already.
    """
    given = {word for name in invented for word in words(name)}
    options = []
    for sentence in sentences(fact.passage):
        if any(cloze.input.strip() in sentence for cloze in fact.memorization):
            continue
        ranked = []
        for cloze, is_name, is_last in _cuts(sentence):
            probed = replace(fact, memorization=(*fact.memorization, cloze))
            if not has_phrase(real, cloze.target) and not new_flaws(fact, probed):
                is_given = not given.isdisjoint(words(cloze.target))
                rank = (names_something(cloze.input, fact.passage), is_given, is_name, is_last)
                ranked.append((rank, cloze))
        if ranked:
            options.append(ranked)

    chosen: list[Cloze] = []
    uses = Counter(cloze.target for cloze in fact.memorization)
    while options:
        *_, place, cloze = max(
            (rank[0], -uses[cloze.target], rank, -place, place, cloze)
            for place, ranked in enumerate(options)
            for rank, cloze in ranked
        )
        del options[place]
        if all(words(cloze.input) != words(other.input) for other in chosen):
            uses[cloze.target] += 1
            chosen.append(cloze)
    return chosen


def _cuts(sentence: str) -> Iterator[tuple[Cloze, bool, bool]]:
    """Yield each way to end a cloze at a name or number, whether it is a name, and whether it comes last."""
    spans = [(*span, True) for span in name_spans(sentence)]
    spans += [(*match.span(), False) for match in _NUMBER.finditer(sentence)]
    for start, end, is_name in spans:
        text, target = sentence[:start].rstrip(), sentence[start:end]
        invented = {word for word in words(target) if not is_well_known(word)}
        # "Voss" after "Ana Voss" can be copied from the input.
        if text and (invented if is_name else len(target) > 2) and invented.isdisjoint(words(text)):
            yield Cloze(text, target), is_name, not words(sentence[end:])


def not_reworded(fact: Fact) -> dict[int, Cloze]:
    """Return, by index, the memorization probes whose target no semantic probe stands for."""
    reworded = Counter(cloze.target.strip() for cloze in fact.semantic)
    lacking = {}
    for index, cloze in enumerate(fact.memorization):
        reworded[cloze.target.strip()] -= 1
        if reworded[cloze.target.strip()] < 0:
            lacking[index] = cloze
    return lacking


def composition_pairs(fact: Fact, real: str = "") -> list[Pair]:
    """Return pairs of related sentences with a target for each, spread over the targets, the best first."""
    pieces = sentences(fact.passage)
    frequency = Counter(word for piece in pieces for word in content_words(piece))
    clozes = [*fact.memorization, *memorization_candidates(Fact(fact.passage), real=real)]
    uses = Counter(cloze.target for cloze in fact.composition)
    ranked = []
    for text, target in dict.fromkeys((cloze.input.strip(), cloze.target.strip()) for cloze in clozes):
        second = next((piece for piece in pieces if text in piece and has_phrase(piece, target)), None)
        if second is None or len(target.split()) > MAX_COMPOSITION_TARGET_WORDS:
            continue
        # A word that few sentences share is the likeliest bridge between two of them.
        partners = {
            first: sum(1 / frequency[word] for word in content_words(first) & content_words(second))
            for first in pieces
            if not has_phrase(first, target) and content_words(first) - content_words(second)
        }
        for turn, first in enumerate(sorted(partners, key=lambda first: -partners[first])):
            ranked.append((turn + uses[target], Pair(first, second, target)))
        uses[target] += 1
    return list(dict.fromkeys(pair for _, pair in sorted(ranked, key=lambda entry: entry[0])))
