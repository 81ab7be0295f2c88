"""An analysis as plain data: the JSON object, and tidy CSV tables."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from analysis.report.types import Row
from analysis.report.updates import lead_rows, leakage_rows, update_rows
from analysis.report.verdicts import verdict_rows
from analysis.stats.curves import fact_values
from analysis.stats.estimates import Estimate
from analysis.stats.results import ESTIMATORS, GAINS, METRICS, Contrast, Group, Metrics, table_rows
from analysis.stats.run import Analysis
from probes.answers import answered
from probes.choices import Choices
from probes.log.notices import Notice

FORMAT_VERSION = 1
LARGEST_MEASUREMENT = 1000  # numbers a step; a larger one stays in the log


def plain(value: Any) -> Any:
    """Turn results into lists, dictionaries and finite numbers or None."""
    if isinstance(value, Estimate):
        value = {"value": value.value, "low": value.low, "high": value.high}
    elif hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flat(name: str, item: Estimate) -> Row:
    return {name: item.value, f"{name}_low": item.low, f"{name}_high": item.high}


def flat_fields(record: Row) -> Row:
    row: Row = {}
    for name, value in record.items():
        row |= flat(name, value) if isinstance(value, Estimate) else {name: value}
    return row


def warnings_object(warnings: Sequence[Notice]) -> Row:
    return {"warnings": list(warnings), "warning_codes": [warning.code for warning in warnings]}


def _estimates(group: Group, estimator: str) -> dict[str, Estimate]:
    return {name: group.get(ESTIMATORS[estimator] + name) for name in METRICS}


def _metrics_object(group: Group, estimator: str) -> Row | None:
    metrics: Metrics | None = getattr(group, estimator)
    if metrics is None:
        return None
    estimates, fit = _estimates(group, estimator), metrics.retention
    intervals: Row = {name: [item.low, item.high] for name, item in estimates.items()}
    intervals["effectivity_per_encounter"] = [[item.low, item.high] for item in metrics.per_encounter]
    intervals["retainability"] = {t: [item.low, item.high] for t, item in fit.at.items()} if fit else {}
    return {name: item.value for name, item in estimates.items()} | {
        "effectivity_per_encounter": [item.value for item in metrics.per_encounter],
        "last_t": fit.last_t if fit else None,
        "intervals": intervals,
        "outliers": {
            "effectivity": metrics.effectivity_filter,
            "retainability": metrics.retainability_filter,
        },
        "laws": fit.laws if fit else [],
        "best_law": fit.best_law.name if fit and fit.best_law else None,
        "tail_from": fit.tail_from if fit else None,
        "retainability": dict(zip(fit.t.tolist(), fit.values.tolist(), strict=True)) if fit else {},
    }


def _identity(group: Group) -> Row:
    names = (
        "arm",
        "regime",
        "kind",
        "stratum",
        "facts",
        "probes",
        "encounters",
        "interval",
        "distinguishable",
    )
    return {name: getattr(group, name) for name in names}


def _group_object(group: Group) -> Row:
    return (
        _identity(group)
        | {
            name: getattr(group, name)
            for name in ("peak_step", "peak_read_at", *GAINS, "forgetting", "copies", "notes")
        }
        | (_metrics_object(group, "raw") or {})
        | {estimator: _metrics_object(group, estimator) for estimator in ("control", "corrected")}
    )


def _outcomes(result: Analysis) -> list[Row]:
    return [
        {
            "arm": g.arm,
            "regime": g.regime,
            "kind": g.kind,
            "measure": g.measure.name,
            "facts": g.facts,
            "probes": g.probes,
        }
        | {name: g.get(name) for name in ("start", "end", "change")}
        | {"gain": g.final_gain, "chance": g.chance}
        for g in (result.table if result.log else ())
    ]


def contrast_rows(contrasts: Iterable[Contrast]) -> list[Row]:
    names = ("first", "second", "within", "metric")
    return [{name: getattr(item, name) for name in names} | plain(item.difference) for item in contrasts]


def settings_object(result: Analysis) -> Row:
    log = result.log
    return asdict(result.settings) | ({"span": log.span, "reduce": log.reduce} if log else {})


def status(estimate: Estimate, zero: str, infinite: str) -> str:
    """JSON has no infinity, so say in words what a null or a 0 stands for."""
    return (
        "none" if math.isnan(estimate.value) else {0: zero, math.inf: infinite}.get(estimate.value, "found")
    )


def analysis_object(result: Analysis) -> Row:
    splits = [
        vars(split)
        | {"groups": list(map(_group_object, split.groups)), "contrasts": contrast_rows(split.contrasts)}
        for split in result.splits
    ]
    ranks = [
        {
            "arm": g.arm,
            "kind": g.kind,
            "start": g.get("median_rank_start").value,
            "end": g.get("median_rank_end"),
        }
        for g in result.table
        if g.get("median_rank_end").known
    ]
    doses = [
        vars(series) | {"status": status(series.needed, "below_range", "above_range")}
        for series in result.doses
    ]
    return plain(
        {
            "verdicts": verdict_rows(result.verdicts),
            "format_version": FORMAT_VERSION,
            "source": result.source,
            "settings": settings_object(result),
            **warnings_object(result.warnings),
            "groups": list(map(_group_object, result.groups)),
            "contrasts": contrast_rows(result.contrasts),
            "splits": splits,
            "rankings": result.rankings,
            "knowledge": result.shares,
            "outcomes": _outcomes(result),
            "median_ranks": ranks,
            "held_out_loss": result.held_out_loss,
            "doses": doses,
            "updates": update_rows(result),
            "leakage": leakage_rows(result),
        }
    )


def _sides(result: Analysis) -> Iterator[tuple[Group, Row, Metrics]]:
    for by, groups in [(None, result.groups), *((split.by, split.groups) for split in result.splits)]:
        for group in groups:
            for side in ESTIMATORS:
                metrics = getattr(group, side)
                if metrics:
                    names = {"arm": group.arm, "regime": group.regime, "kind": group.kind}
                    yield group, names | {"by": by, "stratum": group.stratum, "measure": side}, metrics


def _group_rows(result: Analysis) -> Iterator[Row]:
    for group, names, metrics in _sides(result):
        row = names | _identity(group) | {"last_t": metrics.retention and metrics.retention.last_t}
        row |= flat_fields(_estimates(group, names["measure"]))
        for name in ("effectivity", "retainability"):
            row |= {f"{name}_{key}": n for key, n in asdict(getattr(metrics, f"{name}_filter")).items()}
        row |= flat_fields({name: group.get(name) for name in GAINS})
        yield row | {"forgetting": group.forgetting, "copies": group.copies, "scored_as": group.measure.name}


def _estimate_rows(result: Analysis) -> Iterator[Row]:
    for row in table_rows(result.table):
        names = row._asdict()
        estimate = names.pop("estimate")
        if estimate.known or not math.isnan(estimate.low):
            yield names | {"value": estimate.value, "low": estimate.low, "high": estimate.high}


def _encounter_rows(result: Analysis) -> Iterator[Row]:
    for _, names, metrics in _sides(result):
        for encounter, item in enumerate(metrics.per_encounter, 1):
            yield names | {
                "encounter": encounter,
                "effectivity": item.value,
                "low": item.low,
                "high": item.high,
            }


def _retainability_rows(result: Analysis) -> Iterator[Row]:
    unknown = Estimate()
    for _, names, metrics in _sides(result):
        fit = metrics.retention
        if fit:
            for t, value in zip(fit.t.tolist(), fit.values.tolist(), strict=True):
                item = fit.at.get(t, unknown)
                yield names | {"t": t, "retainability": value, "low": item.low, "high": item.high}


def probe_rows(result: Analysis) -> list[Row]:
    """One row a probe of the log, controls included, with no outlier filter or correction."""
    log = result.log
    if log is None:
        return []
    arms = {fact: arm for arm in log.arms for fact in arm.facts}
    measured = ("effectivity", "encounters_dropped", "peak_gain", "last_retainability")
    rows = []
    for probe, first, last in zip(log.probes, log.logprob[0].tolist(), log.logprob[-1].tolist(), strict=True):
        arm = arms.get(probe.fact)
        row: Row = {"fact": probe.fact, "kind": probe.kind, "index": probe.index}
        row |= {"arm": arm and arm.name, "regime": arm and arm.regime}
        row |= {"input": probe.input, "target": probe.target, "initial_logprob": first, "final_logprob": last}
        rows.append(row | dict.fromkeys(measured, math.nan))
    for group in result.groups:
        if not group.per_probe:
            continue
        for name in measured:
            for column, value in zip(group.per_probe["column"], group.per_probe[name].tolist(), strict=True):
                rows[column][name] = value
    if log.choice_logprob is not None:
        picks = Choices(log.probes).picks(log.choice_logprob[[0, -1]]).T  # (probes, 2)
        for row, probe, first_and_last in zip(rows, log.probes, picks, strict=True):
            row["initial_pick"], row["final_pick"] = (
                probe.choices[pick] if pick >= 0 else None for pick in first_and_last
            )
    return rows


def _curve_rows(result: Analysis) -> Iterator[Row]:
    keys = ("value", "low", "high", "gain", "gain_low", "gain_high")
    for curve in (*result.curves, *result.leakage_curves):
        names = {"arm": curve.group.arm, "kind": curve.group.kind, "measure": curve.group.measure.name}
        unknown = [np.full(len(curve.steps), np.nan)] * 3
        columns = [*vars(curve.level).values(), *(vars(curve.gain).values() if curve.gain else unknown)]
        for step, values in zip(curve.steps.tolist(), np.transpose(columns).tolist(), strict=True):
            yield {
                "step": step,
                **names,
                **dict(zip(keys, values, strict=True)),
                "chance": curve.group.chance,
            }


def _reply_rows(result: Analysis) -> Iterator[Row]:
    if result.log is None or result.log.replies is None:
        return
    log, steps, texts = result.log, result.log.replies.steps, result.log.replies.texts
    arms = {fact: arm.name for arm in log.arms for fact in arm.facts}
    right = answered(log)[np.searchsorted(log.steps, steps)]  # (reply rows, probes)
    for probe, replies, scores in zip(log.probes, texts.T.tolist(), right.T.tolist(), strict=True):
        names = {"fact": probe.fact, "kind": probe.kind, "index": probe.index, "arm": arms.get(probe.fact)}
        names |= {"input": probe.input, "target": probe.target}
        for step, reply, score in zip(steps.tolist(), replies, scores, strict=True):
            yield names | {"step": step, "reply": reply, "answered": score}


def _measurement_rows(result: Analysis) -> Iterator[Row]:
    for name, (steps, values) in (result.log.measurements if result.log else {}).items():
        if values[0].size <= LARGEST_MEASUREMENT:
            for step, row in zip(steps.tolist(), values.reshape(len(steps), -1).tolist(), strict=True):
                yield from ({"step": step, "name": name, "index": n, "value": v} for n, v in enumerate(row))


def _dose_rows(result: Analysis) -> Iterator[Row]:
    for series in result.doses:
        names = {name: getattr(series, name) for name in ("regime", "kind", "measure", "quantity")}
        for point in series.points:
            value = {"value": point.value.value, "low": point.value.low, "high": point.value.high}
            goal = {"level": series.level} | flat("copies_needed", series.needed)
            yield names | {"arm": point.arm, "copies": point.copies} | value | goal


def csv_tables(result: Analysis) -> dict[str, list[Row]]:
    contrasts = [*result.contrasts, *(item for split in result.splits for item in split.contrasts)]
    return {
        "verdicts": verdict_rows(result.verdicts),
        "estimates": list(_estimate_rows(result)),
        "curves": list(_curve_rows(result)),
        "groups": list(_group_rows(result)),
        "outcomes": list(map(flat_fields, _outcomes(result))),
        "knowledge": [flat_fields(vars(share)) for share in result.shares],
        "facts": fact_values(result.prepared) if result.prepared else [],
        "probes": probe_rows(result),
        "measurements": list(_measurement_rows(result)),
        "replies": list(_reply_rows(result)),
        "leakage": list(map(flat_fields, leakage_rows(result))),
        "updates": list(map(flat_fields, update_rows(result))),
        "leads": list(lead_rows(result)),
        "doses": list(_dose_rows(result)),
        "encounters": list(_encounter_rows(result)),
        "retainability": list(_retainability_rows(result)),
        "contrasts": contrast_rows(contrasts),
    }
