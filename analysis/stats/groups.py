"""Filling the table of estimates: every statistic of one arm, kind and measure."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from analysis.stats import raw
from analysis.stats.bootstrap import inside_fences, nanmean
from analysis.stats.changes import Compared, Probes, level, share_change
from analysis.stats.corrected import Facts
from analysis.stats.decay import MIN_POINTS
from analysis.stats.design import final_gain_notes
from analysis.stats.estimates import Estimate, estimate
from analysis.stats.prepared import Cell, PreparedLog
from analysis.stats.results import ESTIMATORS, FIT_METRICS, MANY_ARMS, Group, Metrics
from analysis.stats.timing import NEVER
from factcurve_core.progress import track
from probes.log.notices import Notice
from probes.measures import Measure

UNCORRECTED = Notice(
    "uncorrected", "No corrected values: they need 2 injected facts and 2 control facts with such probes."
)
REPLACED = Notice(
    "replaced",
    "Another version of some or all of these facts is taught later, so no forgetting, decay or threshold is "
    "measured. Facts that stay as they are need an arm of their own for that.",
)


def measure_groups(prepared: PreparedLog, measure: Measure, mask: np.ndarray | None = None) -> list[Group]:
    """The levels and gains of every arm and kind."""
    return [_group(prepared, cell) for cell in prepared.cells(measure, mask)]


def _group(prepared: PreparedLog, cell: Cell) -> Group:
    probes, timing, measure = cell.probes, cell.timing, cell.measure
    design, (first, last) = prepared.design(measure), cell.end_rows
    estimates = {
        "start": level(probes, probes.series[:, first], measure.is_share),
        "end": level(probes, probes.series[:, last], measure.is_share),
    }
    if len(design.index.steps) > 1:
        alone = Compared(probes, None, design.index)
        estimates["change"] = alone.gain(cell.final_changes(alone))
        if cell.controls:
            estimates["final_gain"] = cell.compared.gain(cell.final_changes(cell.compared))
    if measure.needs == "ranks" and prepared.log.first_rank is not None:
        estimates |= _median_ranks(probes, prepared.log.first_rank[cell.end_rows][:, probes.columns])
    read_at = None
    if prepared.is_injected(cell):
        peak, read_at = _peak_and_loss(cell)
        estimates |= peak
    if design.is_replaced(timing):
        estimates.pop("lost", None)
    if measure.is_share:
        for name in estimates.keys() & {"change", "final_gain", "peak_gain", "lost"}:
            estimates[name] = share_change(estimates[name], probes.facts)
    related = {other for fact in timing.schedule_of for other in prepared.versions.others(fact)}
    counts = [len(prepared.log.probes[column].choices) for column in probes.columns]
    group = Group(
        timing.arm.name,
        timing.arm.regime,
        cell.kind,
        measure,
        estimates,
        facts=probes.facts,
        probes=len(probes.owners),
        chance=float(np.mean(1 / np.array(counts))) if measure.has_chance and all(counts) else math.nan,
        undermined=prepared.undermined(measure, cell.kind),
        versions_in=frozenset(
            arm.name for arm in prepared.arms if related and not related.isdisjoint(arm.facts)
        ),
        replaced=design.is_replaced(timing),
        copies=prepared.mean_copies(timing) or None,
    )
    if not prepared.is_injected(cell):
        return group
    return replace(
        group,
        encounters=timing.at.shape[1],
        interval=timing.interval,
        copies=design.mean_copies(timing),
        last_encounter=round(timing.of_final(timing.at)[cell.schedules].mean()),
        peak_read_at=read_at,
    )


def _peak_and_loss(cell: Cell) -> tuple[dict[str, Estimate], tuple[int, int] | None]:
    """The level and gain at the peak after the last encounter, the fall from there, and the steps that are read."""
    fit, timing, index = cell.cross_fit, cell.timing, cell.compared.index
    if fit is None or fit.controls is None or cell.controls is None:
        return {}, None
    # All steps are (probes, 1).
    final, end = (timing.of_final(table)[cell.schedules, None] for table in (timing.at, timing.end))
    after = index.row(final) + 1  # a row that exists, since the log ends after every encounter
    measured = end != NEVER
    if not measured.all() and np.ptp(final) < index.stride:
        # The log cannot tell these facts' last encounters apart, so they are all read at one scored step.
        after, measured = np.full_like(after, after.max()), np.zeros_like(measured)
    # Where the last encounter's window cannot be measured, the first scored step after it stands in for the peak.
    lags, usual_lag = fit.last_peaks if measured.any() else (np.zeros((1, 1), int), 0)
    # `lags` is (folds, control folds).
    fold = _folds(fit.facts, cell.probes) % lags.shape[0]
    control_fold = _folds(fit.controls, cell.controls) % lags.shape[1]

    def step_at(lag: np.ndarray | int) -> np.ndarray:
        return np.where(measured, np.minimum(final + lag, end), index.steps[after])

    # Control folds that give the same lags are read together.
    distinct, which = np.unique(lags, axis=1, return_inverse=True)
    readings = [
        (step_at(fold_lags[fold, None]), which.ravel()[control_fold] == n)
        for n, fold_lags in enumerate(distinct.T)
    ]
    steps = np.hstack([at for at, _ in readings])
    has_tail = (after + MIN_POINTS <= len(index.steps)) & (step_at(usual_lag) < index.last)
    levels = nanmean(index.read(cell.probes.series, steps), 1, np.array([used.sum() for _, used in readings]))
    estimates = {
        "peak": level(cell.probes, levels, cell.measure.is_share),
        "peak_gain": cell.compared.gain_to_readings(cell.start, readings),
        "lost": cell.compared.gain_to_readings(np.where(has_tail, index.last, NEVER), readings),
    }
    return estimates, (int(steps.min()), int(steps.max()))


def _folds(facts: Facts, probes: Probes) -> np.ndarray:
    """Return (probes,): each one's fold. A fact that cross-fitting left out takes a neighbour's."""
    return facts.folds[np.searchsorted(facts.numbers[:-1], probes.owners)]


def _median_ranks(probes: Probes, ranks: np.ndarray) -> dict[str, Estimate]:
    """The median rank of the target's first token, from (rows, probes). 1 is the model's first choice."""
    order, resampler = np.argsort(ranks[-1]), probes.resampler
    weights = resampler.counts.astype(np.int32)[:, np.searchsorted(resampler.facts, probes.owners[order])]
    running = np.cumsum(weights, axis=1, dtype=np.int32)  # (draws, probes)
    size = running[:, -1:]
    middles = [ranks[-1, order][(running > place).argmax(1)] for place in ((size - 1) // 2, size // 2)]
    plain = np.where(size[:, 0] > 0, np.maximum(np.mean(middles, axis=0), 1), np.nan)
    # Ranks are stretched in the logarithm, since they span orders of magnitude.
    moves = resampler.stretch(np.log(plain / plain[0]), probes.owners)
    end = estimate(np.maximum(plain[0] * np.exp(np.minimum(moves, 20)), 1))
    return {"median_rank_start": Estimate(float(np.median(ranks[0]))), "median_rank_end": end}


def with_paper_metrics(
    prepared: PreparedLog, measure: Measure, groups: Iterable[Group], mask: np.ndarray | None = None
) -> Iterator[Group]:
    """Yield the taught ones of `measure_groups`, with the metrics of Chang et al. and the notes on them."""
    pairs = [pair for pair in zip(prepared.cells(measure, mask), groups, strict=True) if pair[1].taught]
    on_controls: dict[tuple, Metrics] = {}  # by kind and timing, which arms often share
    shown_pairs = track(pairs, "Measuring") if len(prepared.timings) > MANY_ARMS else pairs
    for cell, group in shown_pairs:
        if not group.injected:  # those metrics need the steps of the encounters
            yield group
            continue
        if not measure.is_share:
            # One control corrects nothing, but still shows what noise and drift give.
            controls = cell.controls or prepared.probes(prepared.controls, cell.kind, measure, mask)
            group = _with_maxima(group, prepared, cell, controls, on_controls)
        elif not group.peak_read_at:
            group = replace(group, notes=(UNCORRECTED,))
        notes = [] if cell.between else final_gain_notes(cell.timing)
        if group.replaced:
            notes.append(REPLACED)
        yield replace(group, notes=(*group.notes, *notes))


def _with_maxima(
    group: Group,
    prepared: PreparedLog,
    cell: Cell,
    controls: Probes | None,
    on_controls: dict[tuple, Metrics],
) -> Group:
    timing, index, fence = cell.timing, prepared.index, prepared.settings.fence
    t, range_notes = prepared.fit_range(timing)
    if group.replaced:
        t, range_notes = t[:0], []
    values = raw.measure(cell.probes, cell.schedules, timing, index, t)
    metrics = {"raw": raw.summarise(values, t, cell.probes.resampler, fence)}
    if controls:
        key = (cell.kind, timing.at.shape, *(x.tobytes() for x in (timing.at, np.unique(cell.schedules), t)))
        if key not in on_controls:
            measured = raw.measure_controls(controls, cell.schedules, timing, index, t)
            on_controls[key] = _no_intercept(raw.summarise(measured, t, controls.resampler, fence))
        metrics["control"] = on_controls[key]
    peak_step = None
    if cell.cross_fit and cell.cross_fit.controls:
        metrics["corrected"], lag = cell.cross_fit.metrics(t)
        peak_step = lag if metrics["corrected"].effectivity.known else None
        if metrics["corrected"].effectivity.positive is False:
            metrics = {estimator: _no_intercept(estimated) for estimator, estimated in metrics.items()}
    group = replace(group, peak_step=peak_step, per_probe=_per_probe(cell.probes, values, fence))
    group = with_metrics(group, metrics, prepared.settings.tokens_per_step, prepared.log.meta)
    return replace(group, notes=(*timing.notes, *range_notes, *_notes(group, values, len(t) > 0)))


def with_metrics(group: Group, metrics: dict[str, Metrics], tokens_per_step: int | None, meta: dict) -> Group:
    """Enter each estimator's metrics into the table."""
    estimates = dict(group.estimates)
    for estimator, measured in metrics.items():
        prefix = ESTIMATORS[estimator]
        estimates[f"{prefix}effectivity"] = measured.effectivity
        if measured.retention:
            estimates |= {prefix + name: getattr(measured.retention, name) for name in FIT_METRICS}
            crossing = measured.retention.x_intercept_log10_steps
            estimates[f"{prefix}x_intercept_log10_tokens"] = in_tokens(crossing, group, tokens_per_step, meta)
    raw_metrics, control, corrected = metrics["raw"], metrics.get("control"), metrics.get("corrected")
    return replace(group, estimates=estimates, raw=raw_metrics, control=control, corrected=corrected)


def in_tokens(log10_steps: Estimate, group: Group, tokens_per_step: int | None, meta: dict) -> Estimate:
    """Turn log₁₀ steps after a group's last peak into log₁₀ tokens, each step at its own batch size."""
    if not tokens_per_step:
        return Estimate()
    if not meta.get("tokens_per_step_changes"):
        return log10_steps.shifted(math.log10(tokens_per_step))
    peak = (group.last_encounter or 0) + (group.peak_step or 0)
    logs = np.array([log10_steps.value, log10_steps.low, log10_steps.high])
    steps = 10 ** np.clip(logs, -3, 15)
    tokens = steps * tokens_per_step
    for (start, size), (end, _) in itertools.pairwise(meta["tokens_per_step_changes"]):
        tokens += (size - tokens_per_step) * (np.clip(peak + steps, start, end) - np.clip(peak, start, end))
    return Estimate(*(logs + np.log10(tokens / steps)).tolist())


def _no_intercept(metrics: Metrics) -> Metrics:
    """Where nothing was surely learned, there is no time by which it is forgotten."""
    if metrics.retention is None:
        return metrics
    return replace(metrics, retention=replace(metrics.retention, x_intercept_log10_steps=Estimate()))


def _per_probe(probes: Probes, values: raw.ProbeValues, fence: float) -> dict[str, np.ndarray]:
    effectivity = values.effectivity
    kept = inside_fences(effectivity.reshape(-1, 1), fence).reshape(effectivity.shape)
    return {
        "column": probes.columns,
        "effectivity": nanmean(effectivity, 1),
        "encounters_dropped": (~kept & ~np.isnan(effectivity)).sum(1),
        "peak_gain": values.peak_gain,
        "last_retainability": nanmean(values.retainability[:, -1:], 1),
    }


def _notes(group: Group, values: raw.ProbeValues, has_range: bool) -> Iterator[Notice]:
    if not group.raw.effectivity.known:
        yield Notice(
            "no-effectivity", "No effectivity: no encounter has a score both before it and in its window."
        )
    if group.corrected is None:
        yield UNCORRECTED
    elif group.distinguishable is False:
        yield Notice(
            "unclear-encounter",
            "What one encounter adds cannot be told from noise, so no x-intercept is given.",
        )
    elif has_range and group.raw.retention and group.corrected.retention is None:
        yield Notice(
            "no-retainability",
            "No corrected retainability: the gain at the last peak, its denominator, may be 0.",
        )
    if group.raw.retention is None:
        if has_range:
            text = "No retainability: too few probes have scores and a gain other than 0 at the last peak."
            yield Notice("no-retainability", text)
        return
    if np.count_nonzero(values.peak_gain <= 0) > 0.1 * len(values.peak_gain):
        yield Notice(
            "small-denominators",
            "Over a tenth of the probes have gained nothing by the last peak. The uncorrected retainability "
            "divides by that gain, so prefer the corrected one.",
        )
    if group.distinguishable is not False and not group.raw.retention.x_intercept_log10_steps.known:
        yield Notice(
            "no-x-intercept", "No x-intercept: the uncorrected retainability does not surely fall towards 0."
        )
