"""Choosing each probe's foils: other facts' inputs, after which its target is scored too."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from factcurve_core.errors import InputError
from fictional_knowledge.schema import Probe
from probes.fact_versions import answers_of_all_versions, versions_of_probes
from probes.log.notices import Notice
from probes.log.types import Arm

MAX_FOILS = 100
# A large group is permuted in random blocks of about so many facts and indices, which keeps the work linear.
_BLOCK_FACTS, _BLOCK_INDICES = 128, 16
_CANDIDATES = 32  # the facts among which a partner with other targets is sought


def check_foil_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or not 0 <= count <= MAX_FOILS:
        raise InputError(f"foils is {count!r}, but must be a whole number from 0 to {MAX_FOILS}")


def choose_foils(probes: Sequence[Probe], arms: Sequence[Arm], count: int, seed: int = 0) -> np.ndarray:
    """Return (probes, count): the probe whose input each foil is, or a row of -1 for a probe that has none.

    Each column permutes those probes of an arm and kind that have foils, so that any score of the form
    f(target) + g(input) cancels in the group's mean. Facts in no arm form one more group.

    Where they can, facts only swap inputs within small teams: pairs, for one foil. The teams' specific scores
    are then independent of each other, and an interval can treat each team as one observation.
    """
    check_foil_count(count)
    foils = np.full((len(probes), count), -1, np.int64)
    if not count or not probes:
        return foils
    rng = np.random.default_rng(seed % 2**64)
    facts, indices = np.array([(probe.fact, probe.index) for probe in probes]).T
    versions = versions_of_probes(probes)
    subjects = np.array([min(versions[probe.fact]) for probe in probes])  # the same for a fact's versions
    chat = np.array([probe.chat for probe in probes])
    answers = answers_of_all_versions(probes)
    numbers = _numbered([*itertools.chain(*answers), *(probe.input for probe in probes)])
    inputs = np.array([numbers[probe.input] for probe in probes])  # (probes,)
    targets = np.array([numbers[probe.target] for probe in probes])  # (probes,)
    # An input with an answer is coded as one number. These pairs are true, or were in some version of a fact.
    true_pairs = np.unique(
        [
            start * len(numbers) + numbers[text]
            for start, texts in zip(inputs, answers, strict=True)
            for text in texts
        ]
    )
    teams = _teams(probes, arms, targets, subjects, count + 1, rng)
    for group in _groups(probes, arms).values():
        group_teams, place = np.unique(teams[group], return_inverse=True)
        block_count = min(len(group_teams), math.ceil(len(np.unique(facts[group])) / _BLOCK_FACTS))
        blocks = indices[group] // _BLOCK_INDICES * block_count + place % block_count
        for block in np.unique(blocks):
            members = group[blocks == block]
            # Each matrix is (target's probe, input's probe). A sentence that any probe states as true is no foil.
            pairs = inputs[members] * len(numbers) + targets[members, None]
            true = true_pairs[np.searchsorted(true_pairs, pairs) % len(true_pairs)] == pairs
            other_subject = subjects[members] != subjects[members, None]
            allowed = ~true & other_subject & (chat[members] == chat[members, None])
            other_index = indices[members] != indices[members, None]
            other_team = teams[members] != teams[members, None]
            kept, chosen = _permutations(allowed, other_index, other_team, count, rng)
            foils[members[kept]] = members[chosen]
    return foils


def _teams(
    probes: Sequence[Probe],
    arms: Sequence[Arm],
    targets: np.ndarray,
    subjects: np.ndarray,
    size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (probes,): the team of each one's fact. Teams are random, within an arm, and share no answer."""
    of_subject = defaultdict[int, set[tuple]](set)
    answers = {}  # by fact: those of all its versions, which so fall into different teams
    for probe, target, subject in zip(probes, targets.tolist(), subjects.tolist(), strict=True):
        of_subject[subject].add((probe.kind, probe.index, target))
        answers[probe.fact] = of_subject[subject]
    arm_of = {fact: arm.name for arm in arms for fact in arm.facts}
    waiting = defaultdict(list)
    for fact in rng.permutation(sorted(answers)).tolist():
        waiting[arm_of.get(fact)].append(fact)
    team_of: dict[int, int] = {}
    for facts in waiting.values():
        while facts:
            members = len(facts) if len(facts) < 2 * size else size  # the last team takes those left over
            team, taken = len(team_of), set[tuple]()
            for _ in range(members):
                from_the_end = range(-1, -min(len(facts), _CANDIDATES) - 1, -1)
                fitting = (n for n in from_the_end if not taken & answers[facts[n]])
                fact = facts.pop(next(fitting, -1))
                team_of[fact] = team
                taken |= answers[fact]
    return np.array([team_of[probe.fact] for probe in probes])


def _permutations(
    allowed: np.ndarray, other_index: np.ndarray, other_team: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most members that can be permuted along `allowed` (n, n), and (those, count) their partners.

    Best is a partner at the same index, then one that was not used before, then one of the same team. Chance
    decides the rest. Each column is a linear assignment problem.
    """
    size = len(allowed)
    cost = np.where(allowed, other_index * 2.0 * (count + 1) + other_team, np.inf)
    # Staying put means having no foil, which is the last resort.
    np.fill_diagonal(cost, 2 * (count + 2) * size)
    kept, columns = np.arange(size), []
    for _ in range(count):
        partners = linear_sum_assignment(cost + rng.random(cost.shape) / size)[1]
        moved = partners != np.arange(len(kept))
        columns.append(kept[partners[moved]])
        cost[np.arange(len(kept)), partners] += 2
        # Later columns permute the same members, so that a probe has all of its foils or none.
        kept, cost = kept[moved], cost[np.ix_(moved, moved)]
        np.fill_diagonal(cost, np.inf)
    return kept, np.stack(columns, 1)


def _numbered(texts: Sequence[str]) -> dict[str, int]:
    """Number the texts. Those that differ only in case and spacing get the same number."""
    numbers: dict[str, int] = {}
    return {text: numbers.setdefault(" ".join(text.casefold().split()), len(numbers)) for text in texts}


def _groups(probes: Sequence[Probe], arms: Sequence[Arm]) -> dict[tuple[str | None, str], np.ndarray]:
    arm_of = {fact: arm.name for arm in arms for fact in arm.facts}
    groups = defaultdict(list)
    for number, probe in enumerate(probes):
        groups[arm_of.get(probe.fact), probe.kind].append(number)
    return {key: np.array(numbers) for key, numbers in groups.items()}


def foil_warning(probes: Sequence[Probe], arms: Sequence[Arm], foils: np.ndarray) -> Notice | None:
    """Name the groups in which some probes have no foil, although foils were asked for."""
    if not foils.size:
        return None
    lacking, groups = Counter[str](), []
    for (arm, kind), group in _groups(probes, arms).items():
        count = int((foils[group, 0] < 0).sum())
        if count and arm:
            lacking[f"{arm}, {kind} ({count} of {len(group)})"] = count
            groups.append((arm, kind))
        elif count and not arms:
            lacking[f"{kind} ({count} of {len(group)})"] = count
    if not lacking:
        return None
    named = "; ".join(name for name, _ in lacking.most_common(6))
    more = f"; and {len(lacking) - 6} more groups" if len(lacking) > 6 else ""
    return Notice(
        "missing-foils",
        f"{lacking.total()} probes have no usable foil, and so no specific gain: {named}{more}. "
        "A foil needs an unrelated fact of the same arm and kind, with another input and another target, "
        "and with the same `chat`.",
        groups,
    )
