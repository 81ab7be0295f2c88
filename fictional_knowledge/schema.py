"""What a fact and a probe are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash

PAPER_KINDS = ("memorization", "semantic", "composition")  # of Chang et al.; any other name is a kind too
MAX_GENERATED = 100_000


class Cloze(NamedTuple):
    """The start of a sentence, and the span that ends it."""

    input: str
    target: str


class ProbeEntry(NamedTuple):
    """All that a file says about one probe."""

    kind: str
    cloze: Cloze
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    chat: bool = False


@dataclass(frozen=True)
class Fact:
    """A passage to train on, its rewordings, and the clozes that test it.

    With an empty passage it is only watched: its probes show what training does to something else.
    """

    passage: str
    paraphrases: tuple[str, ...] = ()
    memorization: tuple[Cloze, ...] = ()
    semantic: tuple[Cloze, ...] = ()
    composition: tuple[Cloze, ...] = ()
    other_kinds: Mapping[str, tuple[Cloze, ...]] = field(default_factory=dict, hash=False)
    # By kind, then by the index of a cloze that has any: its candidate targets, the right one among them.
    choices: Mapping[str, Mapping[int, tuple[str, ...]]] = field(default_factory=dict, hash=False)
    # In the same way: other spellings of the target that make a reply right.
    aliases: Mapping[str, Mapping[int, tuple[str, ...]]] = field(default_factory=dict, hash=False)
    # By kind: the indices of the clozes that are asked through the tokenizer's chat template.
    chat: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    replaces: int | None = None  # the number of the fact that this one is a newer version of

    def __post_init__(self) -> None:
        taken = set(self.other_kinds).intersection(PAPER_KINDS)
        if taken:
            raise ValueError(f"'{min(taken)}' is a field of Fact, so it cannot be in `other_kinds`")

    @property
    def kinds(self) -> list[str]:
        """The kinds that this fact has probes of."""
        return [kind for kind in (*PAPER_KINDS, *self.other_kinds) if self.clozes(kind)]

    def clozes(self, kind: str) -> tuple[Cloze, ...]:
        if kind in PAPER_KINDS:
            return getattr(self, kind)
        return self.other_kinds.get(kind, ())

    def choices_of(self, kind: str, index: int) -> tuple[str, ...]:
        return self.choices.get(kind, {}).get(index, ())

    def entries(self) -> list[ProbeEntry]:
        """Return the probes by kind and then by index, as `make_fact` takes them."""
        return [self.entry(kind, index) for kind in self.kinds for index in range(len(self.clozes(kind)))]

    def entry(self, kind: str, index: int) -> ProbeEntry:
        aliases = self.aliases.get(kind, {}).get(index, ())
        chat = index in self.chat.get(kind, ())
        return ProbeEntry(kind, self.clozes(kind)[index], self.choices_of(kind, index), aliases, chat)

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
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    chat: bool = False  # the input is a user's turn, and the target the assistant's
    replaces: int | None = None  # the fact that this probe's fact is a newer version of

    @property
    def answers(self) -> tuple[str, ...]:
        """The texts that make a reply right."""
        return (self.target, *self.aliases)

    @property
    def text(self) -> str:
        """Input and target, joined by one space. With `joint: auto`, the scorer may join them otherwise."""
        return f"{self.input.rstrip()} {self.target.strip()}"


def make_fact(
    passage: str, paraphrases: Iterable[str], probes: Iterable[ProbeEntry], replaces: int | None = None
) -> Fact:
    """Build a fact from probes in any order."""
    clozes: dict[str, list[Cloze]] = {kind: [] for kind in PAPER_KINDS}
    choices: dict[str, dict[int, tuple[str, ...]]] = {}
    aliases: dict[str, dict[int, tuple[str, ...]]] = {}
    chat: dict[str, tuple[int, ...]] = {}
    for entry in probes:
        index = len(clozes.setdefault(entry.kind, []))
        clozes[entry.kind].append(entry.cloze)
        if entry.choices:
            choices.setdefault(entry.kind, {})[index] = entry.choices
        if entry.aliases:
            aliases.setdefault(entry.kind, {})[index] = entry.aliases
        if entry.chat:
            chat[entry.kind] = (*chat.get(entry.kind, ()), index)
    memorization, semantic, composition = (tuple(clozes.pop(kind)) for kind in PAPER_KINDS)
    others = {kind: tuple(listed) for kind, listed in clozes.items()}
    return Fact(
        passage,
        tuple(paraphrases),
        memorization,
        semantic,
        composition,
        others,
        choices,
        aliases,
        chat,
        replaces,
    )


def check_count(n: int) -> None:
    if not 1 <= n <= MAX_GENERATED:
        raise InputError(f"cannot generate {n:,} facts. Ask for 1 or more, and at most {MAX_GENERATED:,}.")


def check_versions(facts: Sequence[Fact], source: str | Path) -> None:
    """Refuse a `replaces` that does not lead to an older version with a probe to compare."""
    for number, fact in enumerate(facts):
        if fact.replaces is None:
            continue
        said = f"{source}: fact {number} replaces fact {fact.replaces}"
        if not 0 <= fact.replaces < len(facts):
            raise InputError(f"{said}, but the facts count from 0 to {len(facts) - 1}. Correct `replaces`.")
        if fact.replaces == number:
            raise InputError(f"{said}, which is itself. Facts count from 0; correct `replaces`.")
        inputs = {(entry.kind, entry.cloze.input) for entry in facts[fact.replaces].entries()}
        if not any((entry.kind, entry.cloze.input) in inputs for entry in fact.entries()):
            raise InputError(
                f"{said}, but they have no probe with the same kind and input, so their answers cannot be compared. "
                "Give them one, or correct `replaces`; facts count from 0."
            )
    versions = version_sets({number: fact.replaces for number, fact in enumerate(facts)})
    for numbers in dict.fromkeys(versions.values()):
        if all(facts[number].replaces is not None for number in numbers):  # none of them is the oldest
            raise InputError(
                f"{source}: the versions of fact {min(numbers)} have no oldest one, as `replaces` leads back to "
                "where it began. Name only the older version."
            )


def version_sets(replaces: Mapping[int, int | None]) -> dict[int, frozenset[int]]:
    """Given the fact that each fact replaces, return all the versions of each: older, newer and itself."""
    sets = {fact: frozenset([fact]) for fact in replaces}
    for new, old in replaces.items():
        if old is not None:
            joined = sets[new] | sets.get(old, {old})
            sets.update(dict.fromkeys(joined, joined))
    return sets


def list_probes(facts: Sequence[Fact]) -> list[Probe]:
    """Return every probe in file order: by fact, then kind, then index."""
    probes = []
    for number, fact in enumerate(facts):
        for kind in fact.kinds:
            for index in range(len(fact.clozes(kind))):
                _, cloze, choices, aliases, chat = fact.entry(kind, index)
                probes.append(Probe(number, kind, index, *cloze, choices, aliases, chat, fact.replaces))
    return probes


def kinds_in_order(kinds: Iterable[str]) -> list[str]:
    """Return each kind once: those of Chang et al. first, then the others as they first appear."""
    present = dict.fromkeys(kinds)
    return [kind for kind in dict.fromkeys([*PAPER_KINDS, *present]) if kind in present]


def facts_hash(facts: Sequence[Fact]) -> str:
    """Stored runs hold this hash, so a field that format 1 lacked counts only where it is used."""
    records = []
    for fact in facts:
        # The other kinds as a list, since their order is that of the log's columns.
        record = asdict(fact) | {"other_kinds": list(fact.other_kinds.items())}
        # Aliases change no training and no score, and a list of answers gave none when earlier runs were stored.
        del record["aliases"]
        for name in ("other_kinds", "choices", "chat", "replaces"):
            if record[name] in ([], {}, None):
                del record[name]
        records.append(record)
    return json_hash(records)
