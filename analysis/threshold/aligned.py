"""An arm's mean curve, counted from each fact's first encounter and pooled over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from analysis.stats.bootstrap import nanmean
from analysis.stats.changes import mean_of
from analysis.stats.estimates import Estimate
from analysis.stats.pooling import Pool
from analysis.stats.prepared import Cell
from analysis.stats.timing import NEVER
from probes.measures import Measure

Key = tuple[str, str]  # arm, kind
SHORTEST_TAIL = 0.25  # as a share of the steps from the first encounter to the last


@dataclass(frozen=True)
class AlignedMeanCurve:
    """It holds the net gain, or for a share the level, of the facts that have the arm's usual spacing."""

    pool: Pool
    cells: Sequence[Cell]  # one for each run
    half: int = 0  # -1 or 1 keeps only the facts that begin before, or after, the median one

    @property
    def measure(self) -> Measure:
        return self.cells[0].measure

    @property
    def encounters(self) -> np.ndarray:
        return self.cells[0].timing.common_pattern[0]

    @property
    def last(self) -> int:
        """The most steps after their first encounter for which all those facts were followed."""
        return min(
            c.compared.index.last - int(c.timing.at[c.timing.common_pattern[1], 0].max()) for c in self.cells
        )

    @property
    def shows_decay(self) -> bool:
        """A measure that jumps does between its encounters. Without a tail, others confuse decay and power."""
        return self.measure.jumps or self.last - self.encounters[-1] >= self.encounters[-1] * SHORTEST_TAIL

    @cached_property
    def peak_step(self) -> int:
        return round(np.median([cell.cross_fit.last_peaks[1] for cell in self.cells if cell.cross_fit]))

    @cached_property
    def start(self) -> Estimate:
        """The arm's own level before its first encounter."""
        return self.pool.mean([_level(cell, cell.start) for cell in self.cells])

    def at(self, offset: int) -> Estimate:
        """So many steps after each fact's first encounter; unknown where some log cannot give that."""
        return self.pool.mean([self._read(cell, offset) for cell in self.cells])

    def early_and_late(self) -> tuple[Estimate, Estimate]:
        """The peak after the last encounter, for the facts that begin first and for those that begin last."""
        peak = self.encounters[-1] + self.peak_step
        return replace(self, half=-1).at(peak), replace(self, half=1).at(peak)

    def _read(self, cell: Cell, offset: int) -> Estimate:
        timing = cell.timing
        first, kept = timing.at[:, 0], timing.common_pattern[1]
        if self.half:
            kept = kept & (np.sign(first - np.median(first[kept])) == self.half)
        at = np.where(kept, first + offset, NEVER)[:, None]  # (schedules, 1)
        if self.measure.is_share:
            return _level(cell, at[cell.schedules])
        limit = None
        # A thinned log is not interpolated across a jump. Other measures are too noisy to spare the points.
        if self.measure.jumps:
            seen = ((timing.at != NEVER) & (timing.at < at)).sum(1, keepdims=True)
            limit = np.take_along_axis(timing.following, np.maximum(seen - 1, 0), 1)[cell.schedules]
        return cell.compared.gain(cell.compared.changes(cell.start, at[cell.schedules], limit))


def _level(cell: Cell, steps: np.ndarray) -> Estimate:
    return mean_of(
        cell.probes, nanmean(cell.compared.index.read(cell.probes.series, steps), 1)[:, None]
    ).estimate()


def aligned_curves(pool: Pool) -> dict[Key, AlignedMeanCurve]:
    """Those of the runs' groups whose facts share one spacing, the same in every run."""
    by_group = defaultdict(list)
    for run in pool.runs:
        wanted = {(group.arm, group.kind) for group in run.groups if group.injected and not group.replaced}
        if run.prepared is None:
            continue
        for cell in run.prepared.cells(run.measure):
            measurable = (cell.timing.arm.name, cell.kind) in wanted
            if measurable and cell.timing.has_common_pattern and cell.cross_fit:
                by_group[cell.timing.arm.name, cell.kind].append(cell)
    return {
        key: AlignedMeanCurve(pool, cells)
        for key, cells in by_group.items()
        if len(cells) == len(pool.runs) and len({tuple(cell.timing.common_pattern[0]) for cell in cells}) == 1
    }
