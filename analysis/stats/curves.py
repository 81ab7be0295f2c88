"""Mean curves by step, and values by fact, for every arm and in every measure that a log has."""

from dataclasses import replace

import numpy as np

from analysis.stats.bootstrap import nanmean, ratio
from analysis.stats.changes import final_changes, mean_draws, standard_errors, student
from analysis.stats.prepared import GREEDY, PROPORTIONS, PreparedLog
from analysis.stats.raw import Probes
from analysis.stats.results import Analysis, Estimate, Group
from analysis.stats.summary_types import Band, Curve, FactValue
from analysis.stats.timing import encounters_by_fact


def all_measures(prepared: PreparedLog) -> tuple[str, ...]:
    return prepared.measures + (GREEDY,) * (prepared.log.greedy is not None)


def mean_band(probes: Probes, values: np.ndarray, proportion: bool = False) -> Band:
    """The means of (probes, columns) with Student's interval over facts, which is what the resamples follow.

    A proportion gets Wilson's interval at the effective number of probes, which is not empty at 0 or 1.
    """
    values = values.astype(np.float64)
    mean, (errors, facts) = nanmean(values, 0), standard_errors(probes, values)
    t = student(facts)
    if not proportion:
        return Band(mean, mean - t * errors, mean + t * errors)
    spread = mean * (1 - mean)
    # Where all probes agree, nothing shows how alike a fact's probes are, so each fact counts once.
    size = np.where(spread > 0, np.fmin(ratio(spread, errors**2), (~np.isnan(values)).sum(0)), facts)
    pull = ratio(t**2, size)
    middle, half = (mean + pull / 2) / (1 + pull), np.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    return Band(mean, np.clip(middle - half, 0, mean), np.clip(middle + half, mean, 1))


def levels(probes: Probes, measure: str) -> tuple[Estimate, Estimate]:
    """The means at the first step and at the last, with the intervals that their curve has there."""
    band = mean_band(probes, probes.series[:, [0, -1]], measure in PROPORTIONS)
    start, end = np.transpose([band.value, band.low, band.high]).tolist()
    return Estimate(*start), replace(Estimate(*end), draws=mean_draws(probes, probes.series[:, -1]))


def _change(probes: Probes) -> Band:
    return mean_band(probes, probes.series - probes.series[:, :1])


def mean_curves(result: Analysis) -> tuple[Curve, ...]:
    """One curve for each measure of the log, arm and kind."""
    if result.log is None:
        return ()
    prepared, curves = PreparedLog(result.log, result.settings), []
    for measure in all_measures(prepared):
        drifts: dict[str, Band] = {}
        for timing, kind, probes, controls in prepared.cells(measure):
            change, gain = _change(probes), None
            if controls:
                drift = drifts[kind] = drifts.get(kind) or _change(controls)
                net = change.value - drift.value
                half = np.hypot(change.high - change.value, drift.high - drift.value)
                gain = Band(net, net - half, net + half)
            level = mean_band(probes, probes.series, measure in PROPORTIONS)
            names, chance = (
                (timing.arm.name, timing.arm.regime, kind, measure),
                prepared.chance(probes, measure),
            )
            curves.append(Curve(*names, prepared.clock.steps, level, change, gain, chance))
    return tuple(curves)


def fact_values(result: Analysis) -> tuple[FactValue, ...]:
    """One entry for each fact, kind and measure, in order of fact."""
    if result.log is None:
        return ()
    prepared, found = PreparedLog(result.log, result.settings), []
    for measure in all_measures(prepared):
        controls = {kind: prepared.probes(None, kind, measure=measure) for kind in prepared.kinds}
        for timing, kind, probes, others in prepared.cells(measure):
            others = controls[kind] if timing.arm.regime == "control" else others
            net = final_changes(probes, others, timing, prepared.clock).net
            table = np.column_stack(
                [probes.series[:, [0, -1]], net if others else net * np.nan]
            )  # (probes, 3)
            facts, starts, sizes = np.unique(probes.owners, return_index=True, return_counts=True)
            known = np.add.reduceat(~np.isnan(table), starts, dtype=np.int64)
            means = ratio(np.add.reduceat(np.nan_to_num(table), starts), known)
            names = timing.arm.name, timing.arm.regime, kind, measure
            found += [
                FactValue(fact, *names, size, prepared.copies[fact], *values)
                for fact, size, values in zip(facts.tolist(), sizes.tolist(), means.tolist(), strict=True)
            ]
    return tuple(sorted(found, key=lambda item: item.fact))


def weight_decay(result: Analysis, group: Group, t: np.ndarray) -> np.ndarray | None:
    """The share of a weight that decay alone leaves, t steps after the group's last peak.

    That is the product of 1 − rate × weight decay over the updates after the last injection's, as a mean over
    the arm's facts. It is NaN past the log's end, and None where the log lacks the rates or the decay.
    """
    log, decay = result.log, ((result.meta.get("config") or {}).get("train") or {}).get("weight_decay")
    if log is None or decay is None or not len(log.train.get("lr", ())):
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
