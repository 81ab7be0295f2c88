"""An arm's mean curve, counted from each fact's first encounter and pooled over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from analysis.stats.bootstrap import estimate, nanmean
from analysis.stats.corrected import Corrector
from analysis.stats.pooling import pool_estimates, seed_stream
from analysis.stats.prepared import PreparedLog
from analysis.stats.results import Analysis, Estimate
from analysis.stats.timing import NEVER

Key = tuple[str, str]  # arm, kind
SHORTEST_TAIL = 0.25  # as a share of the steps from the first encounter to the last


@dataclass(frozen=True)
class Course:
    """It holds the corrected gain, or for accuracy the level, of the facts that have the arm's usual spacing."""

    runs: Sequence[Analysis]
    correctors: Sequence[Corrector]  # one for each run
    half: int = 0  # -1 or 1 keeps only the facts that begin before, or after, the median one

    @property
    def measure(self) -> str:
        return self.runs[0].settings.measure

    @property
    def encounters(self) -> np.ndarray:
        return self.correctors[0].timing.common_pattern[0]

    @property
    def last(self) -> int:
        """The most steps after their first encounter for which all those facts were followed."""
        return min(
            c.clock.last - int(c.timing.at[c.timing.common_pattern[1], 0].max()) for c in self.correctors
        )

    @property
    def shows_decay(self) -> bool:
        """A log probability does between its encounters. Without a tail, other measures confuse decay and power."""
        return (
            self.measure == "logprob"
            or self.last - self.encounters[-1] >= self.encounters[-1] * SHORTEST_TAIL
        )

    @cached_property
    def peak_step(self) -> int:
        return round(np.median([corrector.peak_step() for corrector in self.correctors]))

    @property
    def start(self) -> float:
        """The level of the arm at the log's first step."""
        return float(np.mean([nanmean(c.facts.probes.series[:, 0], 0) for c in self.correctors]))

    @cached_property
    def floor(self) -> float:
        """The value for a fact that is never shown: no gain, or the controls' mean accuracy."""
        if self.measure != "accuracy":
            return 0.0
        means = [np.nanmean(c.controls.probes.series) for c in self.correctors if c.controls]
        return float(np.mean(means)) if means else self.start

    def at(self, offsets: np.ndarray) -> np.ndarray:
        """Return (draws, offsets), with NaN at those that some log cannot give."""
        each = np.array([self._read(corrector, offsets) for corrector in self.correctors])
        pooled = each.mean(0)
        for column, seeds in enumerate(each.transpose(2, 0, 1)):
            # Every column gets the same stream, so that a seed moves the whole curve.
            draws = pool_estimates(list(map(estimate, seeds)), seed_stream(self.runs)).draws
            pooled[:, column] = pooled[:, column] if draws is None else draws
        return np.clip(pooled, 0, 1) if self.measure == "accuracy" else pooled

    def early_and_late(self) -> tuple[Estimate, Estimate]:
        """The peak after the last encounter, for the facts that begin first and for those that begin last."""
        peak = self.encounters[-1:] + self.peak_step
        early, late = (estimate(replace(self, half=half).at(peak)[:, 0]) for half in (-1, 1))
        return early, late

    def _read(self, corrector: Corrector, offsets: np.ndarray) -> np.ndarray:
        timing, facts = corrector.timing, corrector.facts
        first, kept = timing.at[:, 0], timing.common_pattern[1]
        if self.half:
            kept = kept & (np.sign(first - np.median(first[kept])) == self.half)
        at = np.where(kept[:, None], first[:, None] + offsets, NEVER)
        if self.measure == "accuracy":
            return facts.mean(
                corrector.clock.read(facts.start[:, None] + facts.series, at[corrector.schedules])
            )
        since, limit = timing.baseline[:, :1], None
        # A log probability jumps at each encounter, so a thinned log is not interpolated across one. The other
        # measures rise too smoothly for that to matter, and are too noisy to spare the points.
        if self.measure == "logprob":
            seen = np.array(
                [np.searchsorted(row[row != NEVER], s) for row, s in zip(timing.at, at, strict=True)]
            )
            limit = np.take_along_axis(timing.following, np.maximum(seen - 1, 0), 1)
        return corrector.draws(corrector.gains(since, at, limit=limit))


def find_courses(runs: Sequence[Analysis], logs: Sequence[PreparedLog]) -> dict[Key, Course]:
    """Those of the runs' groups whose facts share one spacing, the same in every run."""
    found = defaultdict(list)
    for run, log in zip(runs, logs, strict=True):
        controls = {kind: log.probes(None, kind) for kind in log.kinds}
        timings = {timing.arm.name: timing for timing in log.timings if timing.has_common_pattern}
        for group in (group for group in run.groups if group.arm in timings):
            probes = log.probes(timing := timings[group.arm], group.kind)
            if probes and (corrector := log.corrector(timing, probes, controls[group.kind])):
                found[group.arm, group.kind].append(corrector)
    return {
        key: Course(runs, own)
        for key, own in found.items()
        if len(own) == len(runs) and len({tuple(c.timing.common_pattern[0]) for c in own}) == 1
    }
