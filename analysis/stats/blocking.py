"""Making intervals follow the design: what cancels in a group's mean must not count as its noise.

Where each answer is right equally often, a liking for some answers moves single probes a lot, and their mean
not at all. That *answer effect* is estimated at each step and subtracted, which leaves the mean as it was.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analysis.stats.bootstrap import centred, nanmean
from analysis.stats.changes import Probes
from analysis.stats.versions import Versions
from probes.choices import ChoiceSet, choice_sets
from probes.log.types import ProbeLog
from probes.measures import Measure

FEWEST_TEAMS = 3


def _complete(series: np.ndarray) -> bool:
    """Whether the probes lack only whole steps. Otherwise those that are left are not balanced."""
    missing = np.isnan(series)
    return bool((missing == missing[:1]).all())


def popularity(log: ProbeLog, alike: ChoiceSet, is_rival: np.ndarray) -> np.ndarray:
    """Return (rows, k): each choice's mean score in the probes of which it answers no version. `is_rival` is (n, k)."""
    assert log.choice_logprob is not None
    unrelated = ~is_rival & (alike.answers[:, None] != np.arange(is_rival.shape[1]))
    return nanmean(np.nan_to_num(log.choice_logprob[:, alike.columns], nan=np.nan, neginf=0), 1, unrelated)


def centre_by_choices(
    probes: Probes, log: ProbeLog, offsets: np.ndarray, measure: Measure, versions: Versions
) -> Probes:
    """Estimate each answer's effect from the arm's probes in which it is a wrong choice."""
    if measure.of_each_choice is None or log.choice_logprob is None:
        return probes
    series, scale = probes.series.astype(np.float64), probes.error_scale.copy()
    for alike in choice_sets(log.probes, offsets, probes.columns):
        n, k = alike.columns.shape
        is_answer = alike.answers[:, None] == np.arange(k)  # (n, k)
        if k < 3 or (is_answer.sum(0) * k != n).any() or not _complete(series[alike.members]):
            continue
        sums = np.nan_to_num(log.choice_logprob[:, alike.columns].astype(np.float64), neginf=0)
        is_rival = versions.is_rival_choice(probes.columns[alike.members])  # (n, k)
        if is_rival.any():  # another version's answer scores high by being known, not by being liked
            liked = popularity(log, alike, is_rival)[:, None]
            sums = np.where(is_rival & ~np.isnan(liked), liked, sums)
        values = measure.of_each_choice(sums)  # (rows, n, k)
        everywhere, where_right = values.mean(1), alike.right(values) @ is_answer * (k / n)  # (rows, k)
        # What a fact's answer gains by being known, each of its k − 1 rivals loses a share of. Solving for the
        # part that is the same whether the choice is right or wrong leaves knowledge untouched.
        effect = ((k - 1) * everywhere - where_right) / (k - 2)
        series[alike.members] -= (effect - effect.mean(1, keepdims=True))[:, alike.answers].T
        # The effect's own noise shows in the residuals, but cancels in the mean (a leverage correction, HC2).
        scale[alike.members] /= math.sqrt(1 + k / (n * (k - 2)))
    return replace(probes, series=series, error_scale=scale)


def match_by_answer(probes: Probes, controls: Probes, log: ProbeLog) -> tuple[Probes, Probes]:
    """Estimate each answer's effect from the controls that have it, so that the answer is a blocking factor."""
    places: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))  # by the probes' index
    for side, side_probes in enumerate((probes, controls)):
        for place in np.flatnonzero(
            side_probes.error_scale == 1
        ).tolist():  # the others are centred by their choices
            places[log.probes[side_probes.columns[place]].index][side].append(place)
    series, control_series = probes.series.astype(np.float64), controls.series.astype(np.float64)
    scale = controls.error_scale.copy()
    for shown, unseen in places.values():
        answers = np.array([log.probes[column].target for column in probes.columns[shown]])
        control_answers = np.array([log.probes[column].target for column in controls.columns[unseen]])
        if not _can_match(answers, control_answers) or not _complete(
            np.r_[series[shown], control_series[unseen]]
        ):
            continue
        deviations = centred(control_series[unseen])
        for answer in np.unique(answers):
            mine, theirs = np.array(shown)[answers == answer], np.array(unseen)[control_answers == answer]
            effect = deviations[control_answers == answer].mean(0)
            series[mine] -= effect
            control_series[theirs] -= effect
            # The arm's residuals now hold 1 / len(mine) of these controls' noise. Their own give the rest.
            scale[theirs] = math.sqrt((1 - 1 / len(mine)) * len(theirs) / max(len(theirs) - 1, 1))
    return replace(probes, series=series), replace(controls, series=control_series, error_scale=scale)


def _can_match(answers: Sequence[str] | np.ndarray, control_answers: Sequence[str] | np.ndarray) -> bool:
    mine, theirs = Counter(answers), Counter(control_answers)
    if len(mine) < 2 or mine.keys() != theirs.keys():
        return False
    proportional = all(mine[answer] * theirs.total() == theirs[answer] * mine.total() for answer in mine)
    # One control that serves several facts would have noise that no residual shows.
    return proportional and all(theirs[answer] > 1 or mine[answer] == 1 for answer in mine)


def foil_teams(
    facts: Sequence[int], owners: np.ndarray, foils: np.ndarray, versions: Versions
) -> list[int] | None:
    """Number the sets of facts that take their foils from each other, which are independent clusters.

    Return None where there are too few such sets. `owners` and `foils` cover all probes of the log.
    """
    from scipy.sparse import csgraph, csr_array  # slow to import, and a log without foils needs none

    target, source = np.broadcast_to(owners[:, None], foils.shape)[foils >= 0], owners[foils[foils >= 0]]
    related = np.array([(fact, other) for fact in facts for other in versions.others(fact)], int).reshape(
        -1, 2
    )
    target, source = np.r_[target, related[:, 0]], np.r_[source, related[:, 1]]
    inside = np.isin(target, facts) & np.isin(source, facts)
    edges = np.searchsorted(facts, target[inside]), np.searchsorted(facts, source[inside])
    graph = csr_array((np.ones(inside.sum()), edges), (len(facts), len(facts)))
    count, teams = csgraph.connected_components(graph, directed=False)
    if count < FEWEST_TEAMS or np.bincount(teams).max() > max(4, len(facts) / FEWEST_TEAMS):
        return None
    return teams.tolist()


def widen_for_foils(probes: Probes, foil_owners: np.ndarray) -> Probes:
    """For foils without teams: add the covariance of each probe with its foil's fact, if that is positive.

    This is the larger of the dyadic-robust and the plain variance, over the whole curve (the max-se rule).
    """
    residuals = centred(probes.series - probes.series[:, :1])  # (probes, rows)
    by_fact = np.zeros((max(probes.owners.max(), foil_owners.max()) + 1, residuals.shape[1]))
    np.add.at(by_fact, probes.owners, residuals)
    plain = (by_fact**2).sum()
    shared = np.mean([(residuals * by_fact[column]).sum() for column in foil_owners.T])
    # Centring makes any two facts' residuals covary by −1 / (facts − 1), which is added back.
    covariance = shared / plain + 1 / max(probes.facts - 1, 1) if plain else 0
    return replace(probes, error_scale=probes.error_scale * math.sqrt(1 + 2 * max(covariance, 0)))
