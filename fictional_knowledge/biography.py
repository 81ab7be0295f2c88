"""Invented people with attributes from shared pools: facts on which only knowledge beats chance.

People come in groups. Within a group, the probes that share a set of choices differ only in a name, and each
choice is right exactly once. So a model that ignores the name is exactly at chance, whatever it finds familiar.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from typing import Any

import yaml

from factcurve_core.errors import InputError
from fictional_knowledge.names import Names
from fictional_knowledge.schema import Cloze, Fact, ProbeEntry, check_count, make_fact
from fictional_knowledge.text import resource

MULTIPLE = 8
MULTIPLES = range(4, 17, 2)
PARAPHRASES = 24
WORDINGS = 7  # a prime, which `_variant` relies on
MAX_PARAPHRASES = WORDINGS**2 - 1
ASKED = "asked"  # the kind of the questions


@dataclass(frozen=True)
class _Person:
    name: str
    values: tuple[str, ...]  # one for each attribute


@dataclass(frozen=True)
class _Links:
    """A person's place in a ring of mentors.

    Choices come from every other person of the ring. They then never hold the name in the input or that person's
    own value, which a model would pick by copying or by one hop, and each is still right once.
    """

    mentor: _Person
    peers: list[_Person]  # the person's own half of the ring
    others: list[_Person]  # the mentor's half
    reverse: tuple[str, str]  # the mentor and the pupil that the reverse probe asks about


@cache
def _phrases() -> dict[str, Any]:
    return yaml.safe_load(resource("biography.yaml"))


def biography_facts(
    n: int,
    seed: int = 0,
    *,
    multiple: int = MULTIPLE,
    paraphrases: int = PARAPHRASES,
    mentors: bool = True,
    versions: int = 1,
    questions: bool = False,
) -> list[Fact]:
    """Return `n` people, each with a birthplace, a job, a game and a mentor, and probes with choices.

    Facts 0 to `multiple` - 1 are a group, and so on. A group holds each value of each pool once, and the mentors
    of its people, so an arm made of whole groups is balanced. A larger `n` gives the same whole groups and more.

    With `versions=2`, fact n + i replaces fact i: it has the same inputs and choices, and every answer differs.
    `questions` adds probes of the kind `asked`, which go through the chat template.
    """
    check_count(n)
    if multiple not in MULTIPLES:
        raise InputError(
            f"the multiple cannot be {multiple}. Give an even number from {MULTIPLES[0]} to {MULTIPLES[-1]}."
        )
    if not 0 <= paraphrases <= MAX_PARAPHRASES:
        raise InputError(
            f"a biography cannot have {paraphrases} paraphrases. Ask for 0 to {MAX_PARAPHRASES}."
        )
    if versions not in (1, 2):
        raise InputError(f"a biography cannot have {versions} versions. Ask for 1 or 2.")
    if versions == 2 and n % multiple:
        raise InputError(
            f"{n} people cannot have balanced second versions, which need whole groups of {multiple}. "
            f"Ask for {n - n % multiple + multiple}."
        )
    if versions == 2 and mentors and multiple == 4:
        raise InputError(
            "a group of 4 cannot change every answer that goes through a mentor. Give a multiple of 6 or more, "
            "or leave out the mentors."
        )
    rng = random.Random(f"biography {seed}")
    names = Names(rng)
    pools = [tuple(attribute["values"].split("|")[:multiple]) for attribute in _phrases()["attributes"]]
    facts: list[Fact] = []
    newer: list[Fact] = []
    while len(facts) < n:
        dealt = zip(*(rng.sample(pool, multiple) for pool in pools), strict=True)
        group = [_Person(_name(names, pools), values) for values in dealt][: n - len(facts)]
        # Each person's mentor is the next in a ring. In a ring of two, a link would also be its own reverse.
        ring = []
        if len(group) >= MULTIPLES[0]:
            ring = rng.sample(group, len(group) // 2 * 2)  # an even number, so that it has two halves
        for person in group:
            links = _links(person, ring) if mentors and person in ring else None
            if versions == 2:
                changed, changed_links = _second_version(person, ring)
                fact = _fact(changed, changed_links if mentors else None, pools, paraphrases, questions)
                newer.append(replace(fact, replaces=len(facts)))
            facts.append(_fact(person, links, pools, paraphrases, questions))
    return facts + newer


def question_rows(facts: Sequence[Fact], seed: int = 0) -> list[dict[str, Any]]:
    """Return the `asked` probes of these facts as rows of `messages` to tune on, in random order."""
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for fact in facts
        for question, answer in fact.clozes(ASKED)
    ]
    random.Random(f"questions {seed}").shuffle(rows)
    return rows


def _name(names: Names, pools: list[tuple[str, ...]]) -> str:
    """Return a name that hints at no value, as "Polovich" would."""
    while True:
        name = names.invent(2)
        if not any(value.lower() in name.lower() for pool in pools for value in pool):
            return name


def _links(person: _Person, ring: list[_Person]) -> _Links:
    place = ring.index(person)
    mentor = ring[(place + 1) % len(ring)]
    return _Links(mentor, ring[place % 2 :: 2], ring[1 - place % 2 :: 2], (mentor.name, person.name))


def _second_version(person: _Person, ring: list[_Person]) -> tuple[_Person, _Links]:
    """Rotate the values and the mentors within each half of the ring, so that all choices stay as they are."""
    # A mentor is now three places on. In a ring of six that link would be its own reverse, so turn the other way.
    turn = -2 if len(ring) == 6 else 2

    def changed(place: int) -> _Person:
        return _Person(ring[place % len(ring)].name, ring[(place + turn) % len(ring)].values)

    place, old = ring.index(person), _links(person, ring)
    # The reverse probe keeps its input, so it asks for the old mentor's new pupil.
    reverse = (old.mentor.name, changed(place - turn).name)
    return changed(place), _Links(changed(place + 1 + turn), old.peers, old.others, reverse)


def _fact(
    person: _Person, links: _Links | None, pools: list[tuple[str, ...]], paraphrases: int, questions: bool
) -> Fact:
    attributes, link = _phrases()["attributes"], _phrases()["link"]
    statements = list(zip(attributes, person.values, pools, strict=True))
    probes = []
    if links:
        for number, attribute in enumerate(attributes):
            text = attribute["says"].split("|")[0].format(link["role"].format(person.name))
            choices = tuple(sorted(other.values[number] for other in links.others))
            probes.append(ProbeEntry("composition", Cloze(text, links.mentor.values[number]), choices))
        mentor, pupil = links.reverse
        peers = tuple(sorted(peer.name for peer in links.peers))
        probes.append(ProbeEntry("reverse", Cloze(link["reverse"].format(mentor), pupil), peers))
        statements.append((link, links.mentor.name, tuple(sorted(other.name for other in links.others))))
    wordings = {"memorization": "says", "semantic": "asks"}
    if questions:
        wordings[ASKED] = "question"
    for kind, key in wordings.items():
        for phrases, value, choices in statements:
            cloze = Cloze(phrases[key].split("|")[0].format(person.name), value)
            probes.append(ProbeEntry(kind, cloze, choices, chat=kind == ASKED))
    sentences = [
        [f"{wording.format(person.name)} {value}." for wording in phrases["says"].split("|")]
        for phrases, value, _ in statements
    ]
    passage, *rewordings = (_variant(sentences, len(attributes), v) for v in range(paraphrases + 1))
    return make_fact(passage, rewordings, probes)


def _variant(sentences: list[list[str]], attributes: int, number: int) -> str:
    """Return one wording of a biography, from each statement's seven.

    It depends on `number` alone: a wording that only some people had would give their values away. Each number is
    a line modulo 7, and two lines meet at most once, so two variants share at most one sentence. The link stays
    last, so that nothing about a person follows the mentor's name and the reverse is never trained.
    """
    slope, offset = divmod(number, WORDINGS)
    orders = list(permutations(range(attributes)))
    order = [*orders[number % len(orders)], *range(attributes, len(sentences))]
    return " ".join(sentences[place][(offset + slope * place) % WORDINGS] for place in order)
