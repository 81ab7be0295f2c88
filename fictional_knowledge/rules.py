"""The rules that a dataset should keep. The generators and `facts check` share them."""

import re
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

from fictional_knowledge.schema import PAPER_KINDS, Cloze, Fact, list_probes, version_sets
from fictional_knowledge.text import (
    content_words,
    find_names,
    has_phrase,
    invented_names,
    lower_case_words,
    ngrams,
    sentences,
    words,
)

MIN_INPUT_WORDS = 5
MAX_COMPOSITION_TARGET_WORDS = 4
MAX_SEMANTIC_SIMILARITY = 0.9  # difflib's ratio over words, against the memorization input
MAX_COPIED_SHARE = 0.8  # of a paraphrase's four-word runs, in any one earlier text
MAX_ONE_SENTENCE_SHARE = 0.8  # of a composition input's content words, in a sentence with the target

_PRONOUN = re.compile(r"^\W*(?:his|her|its|their|this|these)\b|\b(?:he|she|it|they)\b", re.I)
_BLANK = re.compile(
    r"_|(?<!\S)\{\w*\}|\[(?:x|y|subject|blank|mask|target|answer|name|insert[^\]]*)\]|<[a-z ]+>|(?:\.\.\.|…)\s*$",
    re.I,
)
_PLACEHOLDER = re.compile(r"___|\[(?:blank|mask|name|date|year|insert|your)\b[^\]]*\]|lorem ipsum|```", re.I)
# Text is kept as it is stored, so what a paste left behind would change its tokens unseen.
_INVISIBLE = re.compile("[\\0-\\x08\\x0b-\\x1f\\x7f-\\xa0\\xad\\u200b\\u2060\\ufeff]")

Flaw = tuple[str, str]  # the rule's fixed name, and the particulars


@dataclass(frozen=True)
class Problem:
    """One broken rule. `kind` is a probe kind, "paraphrase", "passage" or "column"; `index` counts within it."""

    fact: int
    kind: str
    index: int
    problem: str
    detail: str = ""


class UsedPassages:
    """The passages of a dataset so far and their names, to keep further facts from repeating either."""

    def __init__(self, passages: Sequence[str] = (), shared: Collection[str] = ()) -> None:
        self._shared = shared  # names that several facts are meant to have
        self._passages: dict[str, int] = {}
        self._owners: dict[str, int] = {}
        # "Level" in "a Level 5 storm" is no name. With no dictionary at hand, the dataset serves as one.
        self._ordinary = {word for passage in passages for word in lower_case_words(passage)}

    def add(self, passage: str, number: int) -> None:
        self._ordinary |= lower_case_words(passage)
        self._passages.setdefault(_plain(passage), number)
        for name in invented_names(passage):
            self._owners.setdefault(name, number)

    def flaws(self, passage: str, versions: Collection[int] = ()) -> Iterator[Flaw]:
        """`versions` are the facts that this one is another version of, and so shares its names with."""
        first = self._passages.get(_plain(passage))
        if first is not None:
            yield "duplicate passage", f"it repeats fact {first}"
            return
        for name in invented_names(passage):
            owner = self._owners.get(name)
            if owner is None or owner in versions:
                continue
            if name not in self._shared and name.lower() not in self._ordinary:
                yield "shared name", f"the name '{name}' is already used by fact {owner}"


def check_facts(facts: Sequence[Fact], only: Container[int] | None = None) -> list[Problem]:
    """Return every flaw in the facts, or in those whose numbers are in `only`. None of them stops a run."""
    problems = []
    # A name that is offered as a choice is a value of a shared pool.
    choices = {choice.strip() for probe in list_probes(facts) for choice in probe.choices}
    pooled = choices.union(*map(invented_names, choices))
    used = UsedPassages([fact.passage for fact in facts], pooled)
    versions = version_sets({number: fact.replaces for number, fact in enumerate(facts)})
    for number, fact in enumerate(facts):
        if only is not None and number not in only:
            continue
        if fact.passage:
            flaws = [*passage_flaws(fact.passage), *used.flaws(fact.passage, versions[number])]
            used.add(fact.passage, number)
            problems += [Problem(number, "passage", 0, *flaw) for flaw in flaws]
        problems += fact_problems(fact, number)
    return problems


@lru_cache(maxsize=64)  # a generator compares many candidates with the same fact
def fact_problems(fact: Fact, number: int = 0) -> tuple[Problem, ...]:
    """Return the flaws of one fact's probes and paraphrases."""
    problems = [
        Problem(number, kind, index, *flaw)
        for kind in fact.kinds
        for index in range(len(fact.clozes(kind)))
        for flaw in probe_flaws(fact, kind, index)
    ]
    for index in range(len(fact.paraphrases)):
        problems += [Problem(number, "paraphrase", index, *flaw) for flaw in paraphrase_flaws(fact, index)]
    return tuple(problems)


def new_flaws(before: Fact, after: Fact) -> list[Flaw]:
    """Return the flaws that an addition to a fact brings with it."""
    old = set(fact_problems(before))
    return [(problem.problem, problem.detail) for problem in fact_problems(after) if problem not in old]


def passage_flaws(text: str) -> Iterator[Flaw]:
    match = _PLACEHOLDER.search(text)
    if match:
        yield "placeholder", f"it holds '{match[0]}'"
    yield from _invisible(text)


def _invisible(text: str) -> Iterator[Flaw]:
    match = _INVISIBLE.search(text)
    if match:
        yield "invisible character", f"it holds U+{ord(match[0]):04X}"


def paraphrase_flaws(fact: Fact, index: int) -> Iterator[Flaw]:
    text = fact.paraphrases[index]
    yield from passage_flaws(text)
    for number, cloze in enumerate(fact.memorization):
        target = cloze.target.strip()
        if target not in text:
            yield "paraphrase lacks target", f"'{target}' (memorization probe {number}) is missing"
        elif not has_phrase(text, target):
            yield "target only inside a word", f"'{target}' (memorization probe {number}) never stands alone"
    for number in range(index + 1):
        earlier = fact.variant(number)
        if _plain(text) == _plain(earlier) or copied_share(text, earlier) > MAX_COPIED_SHARE:
            yield "paraphrase not distinct", f"it copies the wording of {_variant_name(number)}"
            break


def _variant_name(number: int) -> str:
    return f"paraphrase {number - 1}" if number else "the passage"


def copied_share(text: str, source: str) -> float:
    """Return the share of a text's four-word runs that `source` has too."""
    return len(_runs(text) & _runs(source)) / max(1, len(_runs(text)))


@lru_cache(maxsize=64)
def _plain(text: str) -> str:
    return f" {' '.join(words(text))} "


@lru_cache(maxsize=64)
def _runs(text: str) -> set[tuple[str, ...]]:
    # Runs stay inside sentences, so shuffling the sentences changes none of them.
    return {run for sentence in sentences(text) for run in ngrams(words(sentence), 4)}


def probe_flaws(fact: Fact, kind: str, index: int) -> Iterator[Flaw]:
    clozes = fact.clozes(kind)
    cloze = Cloze(clozes[index].input.rstrip(), clozes[index].target.strip())
    yield from _cloze_flaws(cloze, fact.passage)
    if any(words(other.input) == words(cloze.input) for other in clozes[:index]):
        yield "duplicate probe", "an earlier probe of this kind has the same input"
    if not fact.passage:  # the other rules compare a probe with its training text
        return
    if kind == "memorization":
        if not is_verbatim(cloze, fact.passage):
            yield "not verbatim", "the passage does not have the input with the target after it"
        return
    if kind not in PAPER_KINDS:  # what a kind of the user's own should be is not known here
        return
    sentence = _plain(f"{cloze.input} {cloze.target}")
    for number, text in enumerate((fact.passage, *fact.paraphrases)):
        if sentence in _plain(text):
            yield "probe copies training text", f"it repeats {_variant_name(number)} word for word"
            break
    if kind == "semantic":
        yield from _semantic_flaws(cloze, fact)
    else:
        yield from _composition_flaws(cloze, fact)


def is_verbatim(cloze: Cloze, passage: str) -> bool:
    """Whether the passage has the input and then the target, with white space between them or without."""
    joined = rf"{re.escape(cloze.input.rstrip())}\s*{re.escape(cloze.target.strip())}"
    if has_phrase(passage, f"{cloze.input.rstrip()} {cloze.target.strip()}"):
        return True
    return any(has_phrase(passage, match[0]) for match in re.finditer(joined, passage))


def _cloze_flaws(cloze: Cloze, passage: str) -> Iterator[Flaw]:
    text, target = cloze
    # A longer word that starts with the target gives it away too (European, Europe), but 12 is not in 1250.
    gives_away = target[-1:].isalpha() and len(target) > 3 and re.search(rf"(?<!\w){re.escape(target)}", text)
    if gives_away or has_phrase(text, target):
        yield "input holds target", f"'{target}' is already in the input"
    elif has_phrase(text.lower(), target.lower()):
        yield "input holds target in another case", f"'{target}' is already in the input"
    if text.endswith(tuple("\"'“‘«([{")):
        yield "input ends in quote or bracket", f"`joint: space` would put a space after {text[-1]}"
    if re.search(r"\w-$", text):
        yield "input ends inside a word", "`joint: space` would put a space after the hyphen"
    match = _BLANK.search(text) or _BLANK.search(target)
    if match:
        yield "underscore or blank", f"it holds '{match[0]}'"
    yield from _invisible(text + target)
    if not words(target):
        yield "target has no word", f"the target is '{target}'"
    if len(text.split()) < MIN_INPUT_WORDS:
        yield "input too short", f"fewer than {MIN_INPUT_WORDS} words come before the target"
    if _PRONOUN.search(text) and not find_names(text) and not names_something(text, passage):
        yield "pronoun subject", "the input does not name what it is about"


def names_something(text: str, passage: str) -> bool:
    """Say whether a text holds a name, or part of one, from the passage."""
    parts = {part for name in find_names(passage) for part in name.split() if content_words(part)}
    return any(has_phrase(text, part) for part in parts)


def _semantic_flaws(cloze: Cloze, fact: Fact) -> Iterator[Flaw]:
    if not fact.memorization:
        return
    sources = [source for source in fact.memorization if source.target.strip() == cloze.target]
    if not sources:
        yield "semantic target differs", f"'{cloze.target}' is the target of no memorization probe"
    for source in sources:
        matcher = SequenceMatcher(None, words(source.input), words(cloze.input), autojunk=False)
        if matcher.ratio() > MAX_SEMANTIC_SIMILARITY:
            yield "semantic not reworded", "it has nearly the same words as the original sentence"
            break


def _composition_flaws(cloze: Cloze, fact: Fact) -> Iterator[Flaw]:
    if len(cloze.target.split()) > MAX_COMPOSITION_TARGET_WORDS:
        yield "target too long", f"'{cloze.target}' has more than {MAX_COMPOSITION_TARGET_WORDS} words"
    asked = content_words(cloze.input)
    for sentence in sentences(fact.passage):
        shared = asked & content_words(sentence) if has_phrase(sentence, cloze.target) else set()
        if len(shared) > MAX_ONE_SENTENCE_SHARE * len(asked):
            yield "one sentence answers it", "a single sentence of the passage has its words and its target"
            break
