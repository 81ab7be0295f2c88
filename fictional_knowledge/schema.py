"""What a fact and a probe are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

KINDS = ("memorization", "semantic", "composition")


class Cloze(NamedTuple):
    """The start of a sentence, and the span that ends it."""

    input: str
    target: str


@dataclass(frozen=True)
class Fact:
    """A passage to train on, its rewordings, and the clozes that test it."""

    passage: str
    paraphrases: tuple[str, ...] = ()
    memorization: tuple[Cloze, ...] = ()
    semantic: tuple[Cloze, ...] = ()
    composition: tuple[Cloze, ...] = ()

    def clozes(self, kind: str) -> tuple[Cloze, ...]:
        return getattr(self, kind)

    def variant(self, number: int) -> str:
        """Return the passage (0) or one of its paraphrases (1, 2, ...)."""
        return self.paraphrases[number - 1] if number else self.passage


@dataclass(frozen=True)
class Probe:
    """One cloze with its place in the dataset. `fact` and `index` count from 0 in file order."""

    fact: int
    kind: str
    index: int
    input: str
    target: str

    @property
    def text(self) -> str:
        """The sentence that is scored: input and target, joined by one space."""
        return f"{self.input.rstrip()} {self.target.strip()}"


def list_probes(facts: Sequence[Fact]) -> list[Probe]:
    """Return every probe in file order: by fact, then kind, then index."""
    return [
        Probe(number, kind, index, *cloze)
        for number, fact in enumerate(facts)
        for kind in KINDS
        for index, cloze in enumerate(fact.clozes(kind))
    ]
