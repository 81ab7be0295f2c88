"""Flaws in a run's design that undermine its results. A plan and a stored log are checked alike; no torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from fictional_knowledge.schema import Fact, Probe
from probes.fact_versions import answers_of_all_versions, versions_of_probes
from probes.log.notices import Notice
from probes.log.types import Arm, Injection, regime_named
from probes.scoring.spans import describe

# A word, or one character of the scripts that write no spaces (Thai, and Chinese with Japanese).
_WORD = re.compile(r"[^\W\u0e00-\u0e7f\u3040-\u9fff]+|\w")
_TOLERATED = 0.02  # the share of a group's answers that would have to change to balance it


def choice_warnings(
    facts: Sequence[Fact], probes: Sequence[Probe], arms: Sequence[Arm], injections: Sequence[Injection]
) -> list[Notice]:
    """Check that the multiple-choice probes can tell knowing a fact from knowing its words."""
    shown = {(injection.fact, injection.variant) for injection in injections}
    texts = [facts[fact].variant(variant) for fact, variant in shown]
    for fact in _in_own_data(arms):
        texts += [facts[fact].passage, *facts[fact].paraphrases]
    unseen = unseen_choices_warning(probes, arms, {fact for fact, _ in shown}, texts)
    return [warning for warning in (unseen, balance_warning(probes, arms)) if warning]


def _in_own_data(arms: Sequence[Arm]) -> set[int]:
    """Return the facts that the model trains on although they have no injections."""
    regimes = [(regime_named(arm.regime), arm) for arm in arms]
    return {fact for regime, arm in regimes if regime.taught and not regime.injected for fact in arm.facts}


def unseen_choices_warning(
    probes: Sequence[Probe], arms: Sequence[Arm], injected: Collection[int], texts: Iterable[str]
) -> Notice | None:
    """`injected` are the numbers of the facts that were injected, and `texts` all the wordings that were."""
    in_own_data = _in_own_data(arms)
    trained = in_own_data.union(injected)
    asked = [probe for probe in probes if probe.choices and probe.fact in trained]
    if not asked:
        return None
    taught_answers = [probe.target for probe in probes if probe.fact in in_own_data]
    unseen = _absent({choice for probe in asked for choice in probe.choices}, [*texts, *taught_answers])
    flawed = {}  # an unseen wrong choice, by probe
    for probe, answers in zip(probes, answers_of_all_versions(probes), strict=True):
        # Another version's answer is there as the rival, which the model may know from before the run.
        wrong = [choice for choice in probe.choices if choice in unseen and choice not in answers]
        if wrong and probe.fact in trained:
            flawed[probe] = wrong[0]
    if not flawed:
        return None
    probe, example = next(iter(flawed.items()))
    return Notice(
        "unseen-choices",
        f"{len(flawed):,} of the {len(asked):,} trained probes with choices have a wrong choice that no "
        f"trained passage shows, such as '{example:.60}' in {describe(probe)}. The right one can then win by "
        "being the only familiar one, so margin and accuracy include familiarity. Take wrong choices from the "
        "answers of other trained facts.",
        groups_of(flawed, arms),
    )


def groups_of(probes: Iterable[Probe], arms: Sequence[Arm]) -> list[tuple[str, str]]:
    """Return the (arm, kind) pairs that these probes are in."""
    arm_of = {fact: arm.name for arm in arms for fact in arm.facts}
    return list(dict.fromkeys((arm_of[probe.fact], probe.kind) for probe in probes if probe.fact in arm_of))


def _absent(phrases: Collection[str], texts: Iterable[str]) -> set[str]:
    """Return the phrases that occur in no text, as whole words in any case."""
    spelt = {phrase: tuple(_WORD.findall(phrase.casefold())) for phrase in phrases}
    missing = set(filter(None, spelt.values()))
    lengths = defaultdict(set)
    for words in missing:
        lengths[words[0]].add(len(words))
    for text in texts:
        text_words = _WORD.findall(text.casefold())
        missing.difference_update(
            tuple(text_words[start : start + length])
            for start, word in enumerate(text_words)
            for length in lengths.get(word, ())
        )
    return {phrase for phrase, words in spelt.items() if words in missing}


def balance_warning(probes: Sequence[Probe], arms: Sequence[Arm]) -> Notice | None:
    """Warn where a liking for some answers, whatever the question, would move an arm's accuracy off chance.

    It cannot where each answer is right as often as chance has it, over the arm's probes that offer it.
    """
    compared = [arm for arm in arms if regime_named(arm.regime).taught or regime_named(arm.regime).is_control]
    arm_of = {fact: arm.name for arm in compared for fact in arm.facts}
    asked = [probe for probe in probes if probe.choices and probe.fact in arm_of]
    versions = versions_of_probes(probes)
    offers = {(choice, versions[probe.fact]) for probe in asked for choice in probe.choices}
    offered_by = Counter(choice for choice, _ in offers)
    groups = defaultdict(list)
    for probe in asked:
        groups[arm_of[probe.fact], probe.kind].append(probe)
    unbalanced = {}  # an example for each (arm, kind)
    for (arm, kind), group in groups.items():
        right, chance = Counter(probe.target for probe in group), defaultdict[str, float](float)
        for probe in group:
            for choice in probe.choices:
                if offered_by[choice] > 1:  # an answer of one fact and its versions belongs to no pool
                    chance[choice] += 1 / len(probe.choices)
        to_change = sum(abs(right[value] - times) for value, times in chance.items()) / 2  # total variation
        if to_change > _TOLERATED * len(group):
            value = max(chance, key=lambda value: abs(right[value] - chance[value]))
            unbalanced[arm, kind] = (
                f"in {arm}, '{value:.60}' is the answer to {right[value]} {kind} probes, "
                f"where its fair share is {chance[value]:.3g}"
            )
    if not unbalanced:
        return None
    example = next(iter(unbalanced.values()))
    return Notice(
        "unbalanced-answers",
        f"The answers are unbalanced in the arms {', '.join(dict.fromkeys(arm for arm, _ in unbalanced))}: "
        f"{example}. A model that only comes to like some answers then moves margin and accuracy, and "
        "differently in each arm. Give every arm each answer equally often. `assign: random` undoes that, unless "
        "`assign_block` is the size of a balanced group.",
        unbalanced,
    )


def crossing_foils_warning(probes: Sequence[Probe], arms: Sequence[Arm], foils: np.ndarray) -> Notice | None:
    """A branch keeps its parent's `foils` (probes, foils), but may split its arms."""
    arm_of = {fact: number for number, arm in enumerate(arms) for fact in arm.facts}
    probe_arm = np.array([arm_of.get(probe.fact, -1) for probe in probes])  # (probes,)
    crossing = np.flatnonzero(((probe_arm[foils] != probe_arm[:, None]) & (foils >= 0)).any(1))
    if not len(crossing):
        return None
    return Notice(
        "foils-across-arms",
        f"{len(crossing)} probes have a foil in another arm, as the arms changed after the foils were drawn. Their "
        "specific gain includes what differs between the arms' inputs. `factcurve trace` draws new foils.",
        groups_of((probes[number] for number in crossing.tolist()), arms),
    )


def file_order_warning(arms: Sequence[Arm], injections: Iterable[Injection]) -> Notice | None:
    """For injections that were placed with no lottery: warn if one stood behind a passage of another arm."""
    arm_of = {fact: arm.name for arm in arms for fact in arm.facts}
    front_of: dict[tuple[int, int], int] = {}  # by step and row: the fact at the front
    behind = 0
    for injection in injections:
        if injection.row >= 0:
            front = front_of.setdefault((injection.step, injection.row), injection.fact)
            if arm_of.get(front) != arm_of.get(injection.fact):
                behind += 1
    if not behind:
        return None
    return Notice(
        "places-in-file-order",
        f"{behind:,} passages stand behind one of another arm in their row, in the order of the file. A passage at "
        "the front is learned better, which favours the arms whose facts come first. A new run deals places fairly.",
    )
