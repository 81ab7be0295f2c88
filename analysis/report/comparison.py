"""A comparison of runs as sentences, tables, a figure and plain data."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from analysis.report.charts import forest
from analysis.report.export import FORMAT_VERSION, contrast_rows, flat, plain
from analysis.report.findings import leader_sentences, leading
from analysis.report.tables import SIDES, contrast_table, filled, marked, names, ranking_table
from analysis.report.types import Chart, Row, Table
from analysis.report.wording import NONE, Scale, amount, counted, interval, listed
from analysis.stats.comparison import Comparison
from analysis.stats.results import CONTRASTED, Contrast, Estimate


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _negated(found: Estimate) -> Estimate:
    return Estimate(-found.value, -found.high, -found.low)


def _tally(contrasts: Sequence[Contrast], metric: str, more: str, less: str) -> str | None:
    gaps = [
        item.difference for item in contrasts if item.metric == metric and not math.isnan(item.difference.low)
    ]
    counts = {
        more: sum(bool(gap.positive) for gap in gaps),
        less: sum(bool(_negated(gap).positive) for gap in gaps),
    }
    clear = [f"{words} in {n} of {counted(len(gaps), 'group')}" for words, n in counts.items() if n]
    return " and ".join(clear) or None


def _against_first(found: Comparison) -> Iterator[str]:
    side = "corrected_" * any(item.metric.startswith("corrected_") for item in found.contrasts)
    first, *others = (setup.label for setup in found.setups)
    for label in others:
        own = [item for item in found.contrasts if item.first == label]
        parts = [
            _tally(own, "final_gain", "ends higher", "ends lower"),
            _tally(own, "peak_gain", "peaks higher", "peaks lower"),
            _tally(own, f"{side}effectivity", "gains more per encounter", "gains less per encounter"),
            _tally(own, f"{side}decay_constant", "forgets faster", "forgets more slowly"),
        ]
        if own:
            yield f"Against '{first}', '{label}' {'; '.join(filter(None, parts)) or 'clearly differs in no group'}."


def _within_pools(found: Comparison, scale: Scale) -> Iterator[str]:
    """Name each pool's clear differences between arms, on its first kind of probe."""
    for setup in (setup for setup in found.setups if len(setup.sources) > 1):
        kind = next((group.kind for group in found.groups if group.label == setup.label), None)
        clear = [
            f"'{item.first}' ends above '{item.second}' by {scale.said(item.difference)}"
            if item.difference.positive
            else f"'{item.second}' ends above '{item.first}' by {scale.said(_negated(item.difference))}"
            for item in found.inner_contrasts.get(setup.label, ())
            if (item.metric, item.within) == ("final_gain", kind)
            and (item.difference.positive or _negated(item.difference).positive)
        ]
        arms = f" On its {kind} probes, {listed(clear)}." if clear else ""
        yield f"'{setup.label}' pools {len(setup.sources)} runs.{arms}"


def comparison_findings(found: Comparison, scale: Scale) -> list[str]:
    # A lead in log probability may be one of familiarity, and a comparison does not consult the foils.
    sentences = list(leader_sentences(found.rankings, scale, "run", knows=found.measure != "logprob"))
    if found.differences:
        sentences.append(f"The runs differ in {listed(list(found.differences), 6)}.")
    sentences += [*_against_first(found), *_within_pools(found, scale)]
    return sentences + [warning for warning in found.warnings if "one seed" in warning]


def runs_table(found: Comparison, scale: Scale) -> Table:
    """Each run with the settings that set it apart, the highest first."""
    table = Table("Runs", ["run"], [[setup.label] for setup in found.setups], name="runs")
    if found.rankings:
        table = ranking_table(leading(found.rankings), scale, "run")
    seeds = {setup.label: len(setup.sources) for setup in found.setups}
    settings = dict(list(found.differences.items())[:3])
    rows = [
        [label, str(seeds[label]), *(_spelled(values.get(label)) for values in settings.values()), *rest]
        for label, *rest in table.rows
    ]
    return table._replace(columns=["run", "seeds", *settings, *table.columns[1:]], rows=rows)


def comparison_tables(found: Comparison, scale: Scale, unit: str) -> dict[str, list[Table]]:
    def size(value: float | None) -> str:
        return NONE if value is None else amount(value)

    labels = [setup.label for setup in found.setups]
    setups = [
        [
            setup.label,
            str((about := setup.description)["model"] or NONE),
            size(about["parameters"]),
            str(about["revision"] or about["first_step"] or NONE),
            size(about["batch_size"]),
            size(about["tokens_per_step"]),
        ]
        for setup in found.setups
    ]
    differing = [
        [key, label, _spelled(own.get(label))] for key, own in found.differences.items() for label in labels
    ]
    order = list(dict.fromkeys((group.arm, group.kind) for group in found.groups))
    groups = sorted(found.groups, key=lambda group: order.index((group.arm, group.kind)))
    metrics = []
    for side, prefix in (("corrected", "corrected_"), ("raw", "")):
        shown = {"final_gain": "final gain"} if prefix else {}
        shown |= {f"{prefix}effectivity": "effectivity"} | (
            {} if prefix else {"control_effectivity": "controls"}
        )
        shown |= {f"{prefix}decay_constant": "decay constant"}
        crossing = f"{prefix}x_intercept_log10_{unit}"
        rows = [
            [
                *names(g),
                g.label,
                *(scale.gain(g.metrics[name]) for name in shown),
                interval(g.metrics[crossing], 1),
            ]
            for g in groups
            if any(g.metrics[name].known for name in shown)
        ]
        columns = ["arm", "kind", "run", *shown.values(), "x-intercept"]
        note = f"Gains are in {scale.unit}, and x-intercepts in log10 {unit}. {marked(groups)}".strip()
        metrics.append(filled(Table(f"Each group, {SIDES[side]}", columns, rows, note, f"comparison-{side}")))
    falls = [
        [*names(g), g.label, scale.gain(g.metrics["peak_gain"]), scale.gain(g.metrics["lost"])]
        for g in groups
        if g.metrics["peak_gain"].known
    ]
    title = "Each group's gain at its last peak, and what it has lost by the end"
    peaks = Table(title, ["arm", "kind", "run", "peak gain", "lost"], falls, f"In {scale.unit}.")
    between = [
        contrast_table(found.contrasts, scale, f"Each run minus '{labels[0]}'", way) for way in (True, False)
    ]
    inner = [
        contrast_table(own, scale, f"Within '{label}', over its seeds", way)
        for label, own in found.inner_contrasts.items()
        for way in (True, False)
    ]
    described = filled(Table("Models", ["run", "model", "size", "stage", "batch", "tokens per step"], setups))
    return {
        "Runs": [
            runs_table(found, scale),
            Table("Settings that differ", ["setting", "run", "value"], differing),
        ]
        + [described] * (len(described.columns) > 1),
        "Groups": [*metrics, between[0]],
        "Details": [peaks, between[1], *inner],
    }


def comparison_chart(found: Comparison, scale: Scale, corrected: bool = True) -> Chart | None:
    way, prefix = ("corrected", "corrected_") if corrected else ("uncorrected", "")
    titles = {"final_gain": "final gain"} if corrected else {}
    titles |= {f"{prefix}effectivity": "effectivity", f"{prefix}decay_constant": "decay constant"}
    cells = (
        (title, f"{group.arm}, {group.kind}", group.label, group.metrics[metric])
        for metric, title in titles.items()
        for group in found.groups
    )
    label = f"{way} values" + f"; gains in {scale.unit}" * (not scale.is_share)
    return forest(cells, label, scale.is_share, shared=False)


def _group_rows(found: Comparison) -> list[Row]:
    described = {setup.label: setup.description for setup in found.setups}
    return [
        {key: getattr(group, key) for key in ("label", "arm", "regime", "kind", "runs", "distinguishable")}
        | described[group.label]
        | {key: value for name, item in group.metrics.items() for key, value in flat(name, item).items()}
        for group in found.groups
    ]


def _inner_rows(found: Comparison) -> list[Row]:
    return [
        {"label": label} | row for label, own in found.inner_contrasts.items() for row in contrast_rows(own)
    ]


def comparison_csv(found: Comparison) -> dict[str, list[Row]]:
    gaps = {(item.first, item.within, item.metric): item.difference for item in found.contrasts}
    rows = _group_rows(found)
    for row in rows:
        row["measure"] = found.measure
        row |= {f"setting:{key}": _spelled(own.get(row["label"])) for key, own in found.differences.items()}
        for metric in CONTRASTED:
            gap = gaps.get((row["label"], f"{row['arm']}, {row['kind']}", metric), Estimate())
            row |= flat(f"{metric}_difference", gap)
    between = [{"label": None} | row for row in contrast_rows(found.contrasts)]
    return {"comparison": rows, "differences": between + _inner_rows(found)}


def comparison_object(found: Comparison) -> Row:
    return plain(
        {"format_version": FORMAT_VERSION, "measure": found.measure, "runs": found.setups}
        | {"differences": found.differences, "rankings": found.rankings, "groups": _group_rows(found)}
        | {"contrasts": contrast_rows(found.contrasts), "inner_contrasts": _inner_rows(found)}
        | {"warnings": found.warnings}
    )
