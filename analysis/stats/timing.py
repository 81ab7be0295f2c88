"""Steps, rows and windows. All arithmetic is on steps; only `StepIndex` turns a step into a row."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from analysis.stats.bootstrap import BLOCK
from probes.log.notices import Notice
from probes.log.types import Arm, Injection, ProbeLog

NEVER = -(2**60)  # a step that no log holds, also after a lag is added to it


class StepIndex:
    """The scored steps of a log."""

    def __init__(self, steps: np.ndarray, last_injection: int) -> None:
        self.steps = np.asarray(steps, np.int64)
        self.last = int(self.steps[-1])
        gaps = np.diff(self.steps)
        self.complete = bool((gaps == 1).all())
        # Runs score extra steps around injections, so the steps after them show the true thinning.
        quiet = gaps[self.steps[:-1] > last_injection]
        usual = np.sort(quiet if len(quiet) > 2 else gaps)
        self.stride = int(usual[len(usual) // 2]) if len(usual) else 1  # the median gap between rows
        # (rows,): whether the gap after each row is mere thinning, which is interpolated, or a hole.
        around = np.maximum(np.r_[0, gaps][:-1], np.r_[gaps, 0][1:])
        self._bridged = np.r_[(gaps <= self.stride) | ((gaps < 2 * around) & (self.stride > 1)), False]
        self.missing = int((gaps[~self._bridged[:-1]] // self.stride - 1).sum())

    def row(self, steps: np.ndarray) -> np.ndarray:
        """Return the last row at or before each step, or -1."""
        return np.searchsorted(self.steps, steps, "right") - 1

    def _locate(self, at: np.ndarray, limit: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Return the rows on either side of each step, the later one's share, and whether it can be read."""
        inside = (at >= self.steps[0]) & (at <= self.last)
        if self.complete:
            row = np.where(inside, at - self.steps[0], 0)
            return row, row, np.zeros(()), inside
        row = np.maximum(self.row(at), 0)
        exact = self.steps[row] == at
        following = np.where(exact, row, np.minimum(row + 1, len(self.steps) - 1))
        share = (at - self.steps[row]) / np.maximum(self.steps[following] - self.steps[row], 1)
        allowed = (
            self._bridged[row] if limit is None else self._bridged[row] & (self.steps[following] <= limit)
        )
        return row, following, share, inside & (exact | allowed)

    def read(self, series: np.ndarray, at: np.ndarray, limit: np.ndarray | None = None) -> np.ndarray:
        """Read (series, rows) at steps, given as (columns,) or (series, columns).

        A thinned log is interpolated between its rows, but not from a row after `limit`, which would
        already show the next encounter. Steps in a hole or outside the log are NaN.
        """

        def take(rows: np.ndarray) -> np.ndarray:
            picked = series[:, rows] if rows.ndim == 1 else series[np.arange(len(series))[:, None], rows]
            return picked.astype(np.float64, copy=False)

        row, following, share, readable = self._locate(at, limit)
        left = take(row)
        return np.where(readable, left if self.complete else left + (take(following) - left) * share, np.nan)

    def weighted_sum(self, series: np.ndarray, at: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Read (series, rows), free of NaN, at (cases, columns) steps, and sum the cases: (series, columns).

        Steps that cannot be read must have no weight.
        """
        rows, following, share, _ = self._locate(np.broadcast_to(at, weights.shape), None)
        if not self.complete:
            rows, weights = np.vstack([rows, following]), np.vstack([weights * (1 - share), weights * share])
        size = len(self.steps)
        if len(rows) * len(series) <= size:
            return np.einsum("sck,ck->sk", series[:, rows], weights)
        # Gather the weights by row first, so that the work is not the product of cases and series.
        parts, width = [], max(1, BLOCK // size)
        for start in range(0, rows.shape[1], width):
            block = rows[:, start : start + width]
            places = (block + size * np.arange(block.shape[1])).ravel()
            table = np.bincount(places, weights[:, start : start + width].ravel(), size * block.shape[1])
            parts.append(series @ table.reshape(-1, size).T)
        return np.hstack(parts)


@dataclass(frozen=True)
class Timing:
    """When the facts of one arm were injected. The arrays are (distinct schedules, encounters)."""

    arm: Arm
    schedule_of: dict[int, int]  # fact -> row of the arrays; only facts that were injected and probed
    at: np.ndarray  # NEVER past a schedule's last encounter
    baseline: np.ndarray  # the last scored step at or before `at`
    end: np.ndarray  # of the window; NEVER where the encounter cannot be measured
    following: np.ndarray  # the next encounter, or the last step
    window: int
    notes: tuple[Notice, ...]

    @property
    def final(self) -> np.ndarray:
        """The column of each schedule's last encounter."""
        return (self.at != NEVER).sum(1) - 1

    def of_final(self, table: np.ndarray) -> np.ndarray:
        return table[np.arange(len(table)), self.final]

    @property
    def gaps(self) -> np.ndarray:
        return np.diff(self.at, axis=1)[self.at[:, 1:] != NEVER]

    @property
    def interval(self) -> int | None:
        return int(self.gaps[0]) if len(set(self.gaps.tolist())) == 1 else None

    def schedules(self, facts: np.ndarray) -> np.ndarray:
        return np.array([self.schedule_of[fact] for fact in facts.tolist()], int)

    @cached_property
    def common_pattern(self) -> tuple[np.ndarray, np.ndarray]:
        """The encounters, counted from the first, that most facts have, and which schedules have them."""
        shapes = [tuple((row[row != NEVER] - row[0]).tolist()) for row in self.at]
        most = Counter(shapes[row] for _, row in sorted(self.schedule_of.items())).most_common(1)[0][0]
        return np.array(most), np.array([shape == most for shape in shapes])

    @property
    def has_common_pattern(self) -> bool:
        """Whether half of the facts follow it, or a start of it that the log's end cuts short."""
        pattern, real = self.common_pattern[0], self.at != NEVER
        width = len(pattern)
        follows = ((self.at[:, :width] - self.at[:, :1] == pattern) | ~real[:, :width]).all(1)
        count = int(follows[list(self.schedule_of.values())].sum())
        return count >= max(len(self.schedule_of) / 2, min(2, len(self.schedule_of)))


def encounters_before(injections: Iterable[Injection], last: int) -> dict[int, list[int]]:
    """Return the steps of each fact's encounters. Several copies in one batch are one encounter."""
    steps = defaultdict(set)
    for injection in injections:
        if injection.step < last:
            steps[injection.fact].add(injection.step)
    return {fact: sorted(fact_steps) for fact, fact_steps in steps.items()}


def encounters_by_fact(log: ProbeLog) -> dict[int, list[int]]:
    """The encounters that the log can show: those before its last step."""
    return encounters_before(log.injections, int(log.steps[-1]))


def time_arm(arm: Arm, encounters: dict[int, list[int]], index: StepIndex, window: int) -> Timing:
    """`encounters` holds this arm's facts alone."""
    distinct = {steps: row for row, steps in enumerate(sorted({tuple(s) for s in encounters.values()}))}
    at = np.full((len(distinct), max(map(len, distinct))), NEVER)
    for steps, row in distinct.items():
        at[row, : len(steps)] = steps
    real = at != NEVER
    never = np.full((len(at), 1), NEVER)
    upcoming, previous = np.hstack([at[:, 1:], never]), np.hstack([never, at[:, :-1]])
    cut = (upcoming != NEVER) & (upcoming < at + window)
    end = np.where(cut, upcoming, at + window)
    notes = {}  # by code
    if cut.any():
        gap = int((upcoming - at)[cut].min())
        steps_apart = "1 step" if gap == 1 else f"{gap} steps"
        notes["short-windows"] = (
            f"Encounters come as little as {steps_apart} apart, so a window ends at the next "
            f"encounter; only the last one has all {window} steps. A smaller --window makes them equal."
        )
    unfinished = real & (end > index.last)
    if unfinished.sum() == real.sum():
        notes["unfinished-windows"] = (
            f"The log ends inside every window of {window} steps, so effectivity may be too low."
        )
        end, unfinished = np.minimum(end, index.last), np.zeros_like(real)
    elif unfinished.any():
        notes["unfinished-windows"] = (
            "The log ends inside the window of a last encounter, which is left out of effectivity."
        )
    rows = index.row(at)
    baseline = np.where((rows >= 0) & (index.steps[rows] > previous), index.steps[rows], NEVER)
    # A baseline from more than a window earlier would count all the drift since then as the encounter's gain.
    unscored = real & ~unfinished & ((baseline < at - window) | (index.row(end) == rows))
    if unscored.any():
        notes["unscored-encounters"] = (
            "Encounters with no scored step shortly before them, or none in their window, are left out."
        )
    if (real & (baseline != at) & (baseline != NEVER)).any():
        notes["earlier-baseline"] = (
            "Where the step of an injection was not scored, the last scored step before it stands in."
        )
    timing = Timing(
        arm=arm,
        schedule_of={fact: distinct[tuple(steps)] for fact, steps in encounters.items()},
        at=at,
        baseline=baseline,
        end=np.where(real & ~unfinished & ~unscored, end, NEVER),
        following=np.where(upcoming == NEVER, index.last, upcoming),
        window=window,
        notes=tuple(Notice(code, text) for code, text in notes.items()),
    )
    if notes and not timing.has_common_pattern:
        rough = (
            "Each fact has its own timing, and some encounters are too close together, too late or too sparsely "
            "scored for a whole window, so effectivity is rough. Final gains and dose series do not use windows."
        )
        return replace(timing, notes=(Notice("rough-effectivity", rough),))
    return timing
