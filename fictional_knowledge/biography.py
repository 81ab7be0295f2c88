"""Invented people with attributes from shared pools: facts on which only knowledge beats chance.

People come in groups. Within a group, the probes that share a set of choices differ only in a name, and each
choice is right exactly once. So a model that ignores the name is exactly at chance, whatever it finds familiar.
"""

import random
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Person:
    name: str
    values: tuple[str, ...]  # one for each attribute


@cache
def _phrases() -> dict[str, Any]:
    return yaml.safe_load(resource("biography.yaml"))


def biography_facts(
    n: int, seed: int = 0, *, multiple: int = MULTIPLE, paraphrases: int = PARAPHRASES, mentors: bool = True
) -> list[Fact]:
    """Return `n` people, each with a birthplace, a job, a game and a mentor, and probes with choices.

    Facts 0 to `multiple` - 1 are a group, and so on. A group holds each value of each pool once, and the mentors
    of its people, so an arm made of whole groups is balanced. A larger `n` gives the same whole groups and more.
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
    rng = random.Random(f"biography {seed}")
    names = Names(rng)
    pools = [tuple(attribute["values"].split("|")[:multiple]) for attribute in _phrases()["attributes"]]
    facts: list[Fact] = []
    while len(facts) < n:
        dealt = zip(*(rng.sample(pool, multiple) for pool in pools), strict=True)
        group = [_Person(_name(names, pools), values) for values in dealt][: n - len(facts)]
        # Each person's mentor is the next in a ring. In a ring of two, a link would also be its own reverse.
        ring = rng.sample(group, len(group) // 2 * 2) if len(group) >= MULTIPLES[0] else []
        facts += [_fact(person, ring if mentors else [], pools, paraphrases) for person in group]
    return facts


def _name(names: Names, pools: list[tuple[str, ...]]) -> str:
    """Return a name that hints at no value, as "Polovich" would."""
    while True:
        name = names.invent(2)
        if not any(value.lower() in name.lower() for pool in pools for value in pool):
            return name


def _fact(person: _Person, ring: list[_Person], pools: list[tuple[str, ...]], paraphrases: int) -> Fact:
    attributes, link = _phrases()["attributes"], _phrases()["link"]
    statements = list(zip(attributes, person.values, pools, strict=True))
    linked = []
    if person in ring:
        place = ring.index(person)
        mentor = ring[(place + 1) % len(ring)]
        # Choices come from every other person of the ring. They then never hold the name in the input or that
        # person's own value, which a model would pick by copying or by one hop, and each is still right once.
        peers, others = ring[place % 2 :: 2], ring[1 - place % 2 :: 2]
        for number, attribute in enumerate(attributes):
            text = attribute["says"].split("|")[0].format(link["role"].format(person.name))
            choices = tuple(sorted(other.values[number] for other in others))
            linked.append(ProbeEntry("composition", Cloze(text, mentor.values[number]), choices))
        reverse = Cloze(link["reverse"].format(mentor.name), person.name)
        linked.append(ProbeEntry("reverse", reverse, tuple(sorted(peer.name for peer in peers))))
        statements.append((link, mentor.name, tuple(sorted(other.name for other in others))))
    direct = [
        ProbeEntry(kind, Cloze(phrases[key].split("|")[0].format(person.name), value), choices)
        for kind, key in (("memorization", "says"), ("semantic", "asks"))
        for phrases, value, choices in statements
    ]
    sentences = [
        [f"{wording.format(person.name)} {value}." for wording in phrases["says"].split("|")]
        for phrases, value, _ in statements
    ]
    passage, *rewordings = (_variant(sentences, len(attributes), v) for v in range(paraphrases + 1))
    return make_fact(passage, rewordings, direct + linked)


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
