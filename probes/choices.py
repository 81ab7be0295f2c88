"""Margin and accuracy, from the scores of the probes' choices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fictional_knowledge.schema import Probe
from probes.log.types import ProbeLog

FEWEST_TO_CALIBRATE = 4
TIE, UNSCORED = -1, -2  # in place of a choice's number; the report's facts.js has the same
_LEAST_REST = 1e-5  # of a choice's probability; float32 sums cannot resolve a smaller difference


def without_longer_choices(sums: np.ndarray, nested: np.ndarray) -> np.ndarray:
    """From `sums` (..., choices), take out of each choice the probability of the longer ones that begin with it.

    The sum of "old town" includes every "old town bridge", so it would always win. What is left is the
    probability of "old town" followed by anything else. `nested` is (pairs, 2): shorter, longer.
    """
    if not len(nested):
        return sums
    shorter, longer = nested[np.argsort(nested[:, 0], kind="stable")].T
    columns, starts = np.unique(shorter, return_index=True)
    with np.errstate(invalid="ignore"):  # both may be -inf
        shares = np.exp(sums[..., longer].astype(np.float64) - sums[..., shorter])  # (..., pairs)
    rest = 1 - np.add.reduceat(np.nan_to_num(shares), starts, -1)  # (..., columns)
    exclusive = sums.copy()
    exclusive[..., columns] += np.log(rest.clip(min=_LEAST_REST))
    return exclusive


class Choices:
    """The choices of all probes in one row. Probe i owns the columns offsets[i]:offsets[i + 1]."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self.offsets = np.cumsum([0, *(len(probe.choices) for probe in probes)])
        owners = np.repeat(np.arange(len(probes)), np.diff(self.offsets))  # (choices,)
        right = np.array([c.strip() == p.target.strip() for p in probes for c in p.choices], bool)
        # The probes that have both a right and a wrong choice; the measures of the others are NaN.
        self._asked = np.intersect1d(owners[right], owners[~right])
        # For those probes: the column of each one's target, the wrong columns, and where each one's wrong ones start.
        self._right = np.flatnonzero(right)[np.searchsorted(owners[right], self._asked)]
        self._wrong = np.flatnonzero(~right & np.isin(owners, self._asked))
        self._starts = np.searchsorted(owners[self._wrong], self._asked)

    def margin(self, sums: np.ndarray) -> np.ndarray:
        """Return (..., probes) from `sums` (..., choices): the target's minus the wrong choices' mean."""
        totals = np.add.reduceat(sums[..., self._wrong], self._starts, -1, np.float64)
        return self._by_probe(sums[..., self._right] - totals / np.diff([*self._starts, len(self._wrong)]))

    def accuracy(self, sums: np.ndarray) -> np.ndarray:
        """Return (..., probes): 1 where the target has the highest sum, and 0 otherwise, also on a tie."""
        right, best = sums[..., self._right], np.maximum.reduceat(sums[..., self._wrong], self._starts, -1)
        return self._by_probe(np.where(np.isnan(right) | np.isnan(best), np.nan, right > best))

    def picks(self, sums: np.ndarray) -> np.ndarray:
        """Return (rows, probes) from (rows, choices): the number of each probe's likeliest choice."""
        picks = np.full((len(sums), len(self.offsets) - 1), UNSCORED, np.int16)
        for probe in np.flatnonzero(np.diff(self.offsets)):
            offered = sums[:, self.offsets[probe] : self.offsets[probe + 1]]  # (rows, its choices)
            best = offered.max(1, keepdims=True)
            picks[:, probe] = np.where((offered == best).sum(1) > 1, TIE, offered.argmax(1))
            picks[np.isnan(best[:, 0]), probe] = UNSCORED
        return picks

    def _by_probe(self, values: np.ndarray) -> np.ndarray:
        full = np.full((*values.shape[:-1], len(self.offsets) - 1), np.nan)
        full[..., self._asked] = values
        return full


class ChoiceSet(NamedTuple):
    """Probes of one kind and index that offer the same choices."""

    members: np.ndarray  # (n,) their places among the probes that were asked about
    columns: np.ndarray  # (n, k) in `ProbeLog.choice_logprob`, with the choices in one order
    answers: np.ndarray  # (n,) which of the k is right

    def right(self, values: np.ndarray) -> np.ndarray:
        """From (rows, n, k) to (rows, n): the value of each probe's own answer."""
        return values[:, np.arange(len(self.answers)), self.answers]


def choice_sets(probes: Sequence[Probe], offsets: np.ndarray, among: Iterable[int]) -> list[ChoiceSet]:
    """Divide the probes with these numbers into sets. `offsets` are those of `Choices`."""
    alike = defaultdict(list)
    for place, number in enumerate(among):
        probe = probes[number]
        texts = [choice.strip() for choice in probe.choices]
        ordered = sorted(texts)
        if len(texts) > 1 and probe.target.strip() in texts:
            columns = offsets[number] + np.array(sorted(range(len(texts)), key=texts.__getitem__))
            alike[probe.kind, probe.index, *ordered].append(
                (place, columns, ordered.index(probe.target.strip()))
            )
    return [ChoiceSet(*map(np.array, zip(*rows, strict=True))) for rows in alike.values()]


def calibrated_accuracy(log: ProbeLog) -> np.ndarray:
    """Return (rows, probes): accuracy after each choice's mean score in its arm is subtracted (batch calibration)."""
    assert log.choice_logprob is not None
    offsets, values = Choices(log.probes).offsets, np.full(log.logprob.shape, np.nan, np.float32)
    owners = np.array([probe.fact for probe in log.probes])
    for facts in [arm.facts for arm in log.arms] or [tuple(owners)]:
        numbers = np.flatnonzero(np.isin(owners, facts))
        for alike in choice_sets(log.probes, offsets, numbers):
            if len(alike.members) < FEWEST_TO_CALIBRATE or len(set(alike.answers)) < 2:
                continue
            sums = log.choice_logprob[:, alike.columns].astype(np.float64)  # (rows, n, k)
            sums[np.isinf(sums)] = np.nan
            sums -= sums.mean(1, keepdims=True)
            right = alike.right(sums)
            wins = (sums >= right[..., None]).sum(-1) == 1  # a tie is wrong
            values[:, numbers[alike.members]] = np.where(np.isnan(sums).any(-1), np.nan, wins)
    return values
