"""Mean curves by step, and values by fact, for every arm and in every measure that a log has."""

from dataclasses import dataclass, field

import numpy as np

from analysis.stats.bootstrap import ratio
from analysis.stats.changes import Mean, Probes, level_band, mean_of
from analysis.stats.estimates import Band
from analysis.stats.prepared import PreparedLog
from analysis.stats.results import Group
from analysis.stats.timing import encounters_by_fact
from probes.log.types import ProbeLog, regime_named


@dataclass(frozen=True)
class Curve:
    """The mean over a group's probes at each scored step."""

    group: Group
    steps: np.ndarray = field(repr=False)
    level: Band = field(repr=False)
    change: Band = field(repr=False)  # since the log's first step
    gain: Band | None = field(repr=False)  # that change minus the controls'; None for them, and without them


def _change(probes: Probes) -> Mean:
    return mean_of(probes, probes.series - probes.series[:, :1])


def mean_curves(prepared: PreparedLog, table: tuple[Group, ...]) -> tuple[Curve, ...]:
    """One curve for each group of the table."""
    cells = (cell for measure in prepared.scores for cell in prepared.cells(measure))
    curves = []
    for cell, group in zip(cells, table, strict=True):
        probes, controls = cell.compared.probes, cell.compared.controls
        gain = _change(probes).minus(_change(controls)).band() if controls else None
        level = level_band(cell.probes, cell.probes.series, cell.measure.is_share)
        curves.append(Curve(group, cell.compared.index.steps, level, _change(cell.probes).band(), gain))
    return tuple(curves)


def fact_values(prepared: PreparedLog) -> list[dict]:
    """One row for each fact, kind and measure, in order of fact. One fact has no interval."""
    rows = []
    for cell in (cell for measure in prepared.scores for cell in prepared.cells(measure)):
        compared, arm = prepared.unadjusted(cell), cell.timing.arm
        net = cell.final_changes(compared).net
        table = np.column_stack(
            [cell.probes.scores[:, cell.end_rows], net if compared.controls else net * np.nan]
        )
        facts, starts, sizes = np.unique(cell.probes.owners, return_index=True, return_counts=True)
        known = np.add.reduceat(~np.isnan(table), starts, dtype=np.int64)
        means = ratio(np.add.reduceat(np.nan_to_num(table), starts), known)  # (facts, 3)
        names = {"arm": arm.name, "regime": arm.regime, "kind": cell.kind, "measure": cell.measure.name}
        regime = regime_named(arm.regime)
        unplaced = (prepared.mean_copies(cell.timing) or None) if regime.taught and not regime.injected else 0
        for fact, size, (start, end, gain) in zip(
            facts.tolist(), sizes.tolist(), means.tolist(), strict=True
        ):
            counts = {"probes": size, "copies": prepared.copies[fact] or unplaced}
            rows.append({"fact": fact, **names, **counts, "start": start, "end": end, "gain": gain})
    return sorted(rows, key=lambda row: row["fact"])


def weight_decay(log: ProbeLog | None, group: Group, t: np.ndarray) -> np.ndarray | None:
    """The share of a weight that decay alone leaves, t steps after the group's last peak.

    That is the product of 1 − rate × weight decay over the updates after the last injection's, as a mean over
    the arm's facts. It is NaN past the log's end, and None where the log lacks the rates or the decay.
    """
    if log is None or not group.injected:
        return None
    decay = ((log.meta.get("config") or {}).get("train") or {}).get("weight_decay")
    if decay is None or not len(log.train.get("lr", ())):
        return None
    steps, rates = log.train["step"], log.train["lr"].astype(np.float64)
    if np.isnan(rates).any() or (np.diff(steps) != 1).any():
        return None
    # logs[n] is the log of the product over the first n updates of the log.
    logs = np.r_[0, np.cumsum(np.log(np.maximum(1 - rates * decay, 1e-300)))]
    encounters = encounters_by_fact(log)
    facts = next(arm.facts for arm in log.arms if arm.name == group.arm)
    last, counts = np.unique(
        [encounters[fact][-1] for fact in facts if fact in encounters], return_counts=True
    )
    first = last[:, None] + 1 - steps[0]  # (distinct last injections, 1)
    end = first - 1 + (group.peak_step or 1) + np.asarray(t)
    kept = np.exp(logs.take(end, mode="clip") - logs.take(first, mode="clip"))
    return counts @ np.where((first >= 0) & (end < len(logs)), kept, np.nan) / counts.sum()
