"""From a log to its groups' metrics and the contrasts between them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis.stats import raw
from analysis.stats.bootstrap import difference, inside_fences, nanmean
from analysis.stats.corrected import Corrector
from analysis.stats.decay import MIN_POINTS, CurveDraws, fit_retention
from analysis.stats.design import final_gain_notes, gather_notes
from analysis.stats.prepared import PreparedLog, resolve
from analysis.stats.results import CONTRASTED, Analysis, Contrast, Estimate, Group, Metrics, Split
from analysis.stats.settings import Settings
from analysis.stats.splits import Strata, stratify
from analysis.stats.timing import Timing
from factcurve_core.progress import track
from fictional_knowledge.schema import kinds_in_order
from probes.log.types import ProbeLog

REGIMES = ("duplicate", "paraphrase", "once")
DEFAULTS = Settings()
UNCORRECTED = "No corrected values: they need 2 injected facts and 2 control facts with such probes."
MANY_ARMS = 8  # more than these are not contrasted pair by pair, and take long enough to show progress


def analyze(log: ProbeLog, settings: Settings = DEFAULTS, by: str | Path | None = None) -> Analysis:
    """Measure every injected arm and kind of probe.

    `by` adds the same metrics for strata of probes: "initial", or the path of an overlap file.
    """
    prepared = PreparedLog(log, settings)
    stratifications = stratify(log, by) if by else []
    groups = _measure_groups(prepared)
    return Analysis(
        source=log.source,
        settings=prepared.settings,
        groups=groups,
        contrasts=_contrasts(groups, settings),
        splits=tuple(_split(prepared, strata) for strata in stratifications),
        warnings=(*prepared.log_warnings(), *_gather_notes(groups)),
        log=log,
    )


def _measure_groups(prepared: PreparedLog, mask: np.ndarray | None = None) -> tuple[Group, ...]:
    controls = {kind: prepared.probes(None, kind, mask) for kind in prepared.kinds}
    return tuple(
        _measure_group(prepared, timing, kind, probes, controls[kind])
        for timing in with_progress(prepared.timings, "Measuring")
        for kind in prepared.kinds
        if (probes := prepared.probes(timing, kind, mask))
    )


def with_progress(timings: Sequence[Timing], title: str) -> Iterable[Timing]:
    return track(timings, title) if len(timings) > MANY_ARMS else timings


def _measure_group(
    prepared: PreparedLog, timing: Timing, kind: str, probes: raw.Probes, controls: raw.Probes | None
) -> Group:
    group = Group(
        arm=timing.arm.name,
        regime=timing.arm.regime,
        kind=kind,
        raw=Metrics(),
        facts=probes.facts,
        probes=len(probes.owners),
        encounters=timing.at.shape[1],
        interval=timing.interval,
        copies=prepared.mean_copies(timing),
        last_encounter=round(timing.of_final(timing.at)[timing.schedules(probes.owners)].mean()),
    )
    corrector = prepared.corrector(timing, probes, controls)
    corrector = corrector if corrector and corrector.controls else None
    if corrector:
        peak_gain, lost = corrector.peak_and_loss()
        group = replace(group, final_gain=corrector.final_gain(), peak_gain=peak_gain, lost=lost)
    if prepared.settings.measure == "accuracy":  # the maximum of a score that is 0 or 1 says nothing
        notes = [] if corrector else [UNCORRECTED]
    else:
        group, notes = _with_maxima(group, prepared, timing, probes, controls, corrector)
    return replace(group, notes=(*notes, *final_gain_notes(timing)))


def _with_maxima(
    group: Group,
    prepared: PreparedLog,
    timing: Timing,
    probes: raw.Probes,
    controls: raw.Probes | None,
    corrector: Corrector | None,
) -> tuple[Group, list[str]]:
    """Add the metrics of Chang et al., on the arm, on the controls and corrected. Return the notes on them."""
    clock, fence = prepared.clock, prepared.settings.fence
    t, range_notes = prepared.fit_range(timing)
    schedules = timing.schedules(probes.owners)
    values = raw.measure(probes, schedules, timing, clock, t)
    group = replace(
        group,
        raw=raw.summarise(values, t, probes.usual_resampler, fence),
        per_probe=_per_probe(probes, values, fence),
    )
    if controls:
        key = (timing.at.shape, *(x.tobytes() for x in (timing.at, np.unique(schedules), t)))
        if key not in controls.measured:
            measured = raw.measure_controls(controls, schedules, timing, clock, t)
            controls.measured[key] = _no_intercept(
                raw.summarise(measured, t, controls.usual_resampler, fence)
            )
        group = replace(group, control=controls.measured[key])
    if corrector:
        corrected, peak_step = corrector.metrics(t)
        group = replace(
            group, corrected=corrected, peak_step=peak_step if corrected.effectivity.known else None
        )
    notes = [*timing.notes, *range_notes, *_notes(group, values, len(t) > 0, prepared.settings.measure)]
    if group.corrected and group.distinguishable is False:
        group = replace(group, raw=_no_intercept(group.raw), corrected=_no_intercept(group.corrected))
    return group, notes


def _no_intercept(metrics: Metrics) -> Metrics:
    """Where nothing was surely learned, there is no time by which it is forgotten."""
    if metrics.retention is None:
        return metrics
    return replace(metrics, retention=replace(metrics.retention, x_intercept_log10_steps=Estimate()))


def _per_probe(probes: raw.Probes, values: raw.ProbeValues, fence: float) -> dict[str, np.ndarray]:
    effectivity = values.effectivity
    kept = inside_fences(effectivity.reshape(-1, 1), fence).reshape(effectivity.shape)
    return {
        "column": probes.columns,
        "effectivity": nanmean(effectivity, 1),
        "encounters_dropped": (~kept & ~np.isnan(effectivity)).sum(1),
        "peak_gain": values.peak_gain,
        "last_retainability": nanmean(values.retainability[:, -1:], 1),
    }


def _notes(group: Group, values: raw.ProbeValues, has_range: bool, measure: str) -> Iterable[str]:
    if not group.raw.effectivity.known:
        yield "No effectivity: no encounter has a score both before it and in its window."
    if group.corrected is None:
        yield UNCORRECTED
    elif group.distinguishable is False:
        lacking = "x-intercept or threshold" if measure == "logprob" else "x-intercept"
        yield f"What one encounter adds cannot be told from noise, so no {lacking} is given."
    elif has_range and group.raw.retention and group.corrected.retention is None:
        yield "No corrected retainability: the gain at the last peak, its denominator, may be 0."
    if group.raw.retention is None:
        if has_range:
            yield "No retainability: too few probes have scores and a gain other than 0 at the last peak."
        return
    if np.count_nonzero(values.peak_gain <= 0) > 0.1 * len(values.peak_gain):
        yield (
            "Over a tenth of the probes have gained nothing by the last peak. The uncorrected retainability "
            "divides by that gain, so prefer the corrected one."
        )
    if group.distinguishable is not False and not group.raw.retention.x_intercept_log10_steps.known:
        yield "No x-intercept: the uncorrected retainability does not surely fall towards 0."


def _gather_notes(groups: Sequence[Group]) -> list[str]:
    return gather_notes((group.arm, group.kind, group.notes) for group in groups)


def _contrast(first: Group, second: Group, names: tuple[str, str], within: str) -> Iterable[Contrast]:
    for metric in CONTRASTED:
        if (gap := difference(first.get(metric), second.get(metric))).known:
            yield Contrast(*names, within, metric, gap)


def _contrasts(groups: Sequence[Group], settings: Settings) -> tuple[Contrast, ...]:
    """Kinds within an arm, and arms within a kind where they differ in regime alone or in schedule alone.

    With many arms, each is contrasted only with the first arm that is like it.
    """
    found: list[Contrast] = []
    kinds = kinds_in_order(group.kind for group in groups)
    ordered = sorted(groups, key=lambda group: (REGIMES.index(group.regime), kinds.index(group.kind)))
    arms = len({group.arm for group in groups})
    done = set()
    for first, second in itertools.combinations(ordered, 2):
        alike = first.regime == second.regime or first.interval == second.interval
        if first.kind != second.kind:
            continue
        if settings.all_contrasts or arms <= 3 or (alike and (second.arm, second.kind) not in done):
            found += _contrast(first, second, (first.arm, second.arm), first.kind)
            if arms > MANY_ARMS:
                done.add((second.arm, second.kind))
    for first, second in itertools.combinations(ordered, 2):
        if first.arm == second.arm:
            found += _contrast(first, second, (first.kind, second.kind), first.arm)
    return tuple(found)


def _split(prepared: PreparedLog, strata: Strata) -> Split:
    parts = [
        [replace(group, stratum=name) for group in _measure_groups(prepared, mask)]
        for name, mask in strata.masks.items()
    ]
    contrasts: list[Contrast] = []
    for low, high in itertools.product(*parts) if len(parts) == 2 else ():
        if (low.arm, low.kind) == (high.arm, high.kind):
            contrasts += _contrast(high, low, (str(high.stratum), str(low.stratum)), f"{low.arm}, {low.kind}")
    arms = [timing.arm.name for timing in prepared.timings]
    groups = sorted(
        itertools.chain(*parts), key=lambda group: (arms.index(group.arm), prepared.kinds.index(group.kind))
    )
    return Split(strata.by, strata.description, tuple(groups), tuple(contrasts))


def analyze_curves(
    curves: Mapping[tuple[str, str], np.ndarray], source: str, settings: Settings = DEFAULTS
) -> Analysis:
    """Fit mean retainability curves of log probability, by (regime, kind) from t = 0. They have no intervals."""
    groups = []
    for (regime, kind), values in curves.items():
        t = np.arange(len(values))[settings.fit_from : settings.fit_to + 1 if settings.fit_to else None]
        t = t[np.isfinite(values[t])]
        retention = (
            fit_retention(CurveDraws.without_resamples(t, values[t])) if len(t) >= MIN_POINTS else None
        )
        notes = () if retention else (f"No fit: its range holds fewer than {MIN_POINTS} values.",)
        if retention and not retention.x_intercept_log10_steps.known:
            notes = ("No x-intercept: the curve is flat or rises.",)
        groups.append(Group(regime, regime, kind, Metrics(retention=retention), notes=notes))
    warning = (
        "This file holds only mean retainability curves, so there is no effectivity, interval or control, and "
        "the window and the outlier filter are the ones that made it. Analyse the per-step log for those."
    )
    return Analysis(
        source,
        resolve(settings, {}),
        tuple(groups),
        _contrasts(groups, settings),
        (),
        (warning, *_gather_notes(groups)),
    )
