"""Which arm, or which run, gained most."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from analysis.stats.estimates import ROUNDING, TAIL, Estimate, average, difference
from analysis.stats.results import Group


@dataclass(frozen=True)
class Standing:
    """The place of one arm, or of one run, by its final gain."""

    name: str
    gain: Estimate
    behind: Estimate  # the leader's gain minus this one; unknown for the leader


@dataclass(frozen=True)
class Ranking:
    within: str | None  # a kind, or for runs "arm, kind"; None for the mean over all that they share
    standings: tuple[Standing, ...]  # the highest gain first; never empty
    net: bool  # whether the gains are net of controls
    gained: bool | None  # whether the leader's gain is above 0, allowing for its being the best of so many


def final_statistic(groups: Iterable[Group]) -> str:
    """The final gain, or without controls the plain change."""
    return "final_gain" if any(group.final_gain.known for group in groups) else "change"


def rank_arms(groups: Sequence[Group]) -> tuple[Ranking, ...]:
    """Over all the kinds that the arms share, then within each."""
    statistic = final_statistic(groups)
    gains: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for group in (group for group in groups if group.get(statistic).known):
        gains[group.arm][group.kind] = group.get(statistic)
    kind_count = len({kind for by_kind in gains.values() for kind in by_kind})
    rankings = []
    for title, arms, kinds in contests(gains):
        means = {arm: average([gains[arm][kind] for kind in kinds]) for arm in arms}
        rankings.append(rank(title, means, statistic == "final_gain", kind_count))
    return tuple(rankings)


def contests(parts: Mapping[str, Collection[str]]) -> Iterator[tuple[str | None, list[str], list[str]]]:
    """From the parts that each name has, yield (title, names, parts): those that all share, then each alone."""
    parts = {name: its_parts for name, its_parts in parts.items() if its_parts}
    every = list(dict.fromkeys(part for its_parts in parts.values() for part in its_parts))
    if shared := [part for part in every if all(part in its_parts for its_parts in parts.values())]:
        yield None, list(parts), shared
    for part in every:
        yield part, [name for name, its_parts in parts.items() if part in its_parts], [part]


def rank(
    within: str | None,
    gains: Mapping[str, Estimate],
    net: bool,
    parts: int,
    gap: Callable[[str, str], Estimate] | None = None,
) -> Ranking:
    """`gap` gives one name's gain minus another's, where that is known better than from the two gains.

    `parts` is how many parts are ranked alone, since any of them could show a gain by chance.
    """
    (name, best), *rest = sorted(gains.items(), key=lambda item: -item[1].value)
    others = (
        Standing(other, gain, gap(name, other) if gap else difference(best, gain)) for other, gain in rest
    )
    gained = best.positive
    if gained and best.draws is not None:  # the best of many noisy gains is usually above 0: Bonferroni
        gained = bool(np.mean(best.draws[1:] <= ROUNDING) <= TAIL / (len(gains) * (parts if within else 1)))
    return Ranking(within, (Standing(name, best, Estimate()), *others), net, gained)
