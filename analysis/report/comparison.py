"""A comparison of runs as sentences, tables, a figure and plain data."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from analysis.report.charts import forest
from analysis.report.export import FORMAT_VERSION, contrast_rows, flat, flat_fields, plain, warnings_object
from analysis.report.findings import arms_differ, caveats, run_findings
from analysis.report.tables import (
    SIDES,
    contrast_table,
    headline_table,
    lost_table,
    marked,
    names,
    ranking_table,
)
from analysis.report.types import Chart, Row, Table
from analysis.report.updates import (
    leakage_findings,
    leakage_rows,
    leakage_table,
    update_findings,
    update_rows,
    update_tables,
)
from analysis.report.verdicts import verdict_rows
from analysis.report.wording import NONE, Scale, amount, filled, interval, listed
from analysis.stats.comparison import Comparison
from analysis.stats.estimates import Estimate
from analysis.stats.results import CONTRASTED, ESTIMATORS, GAINS, Group

# How a finding says that the first is above the second, or below it.
VERBS = {
    "final_gain": ("ends higher than", "ends lower than"),
    "change": ("changes more upwards than", "changes more downwards than"),
    "peak_gain": ("peaks higher than", "peaks lower than"),
    "effectivity": ("gains more per encounter than", "gains less per encounter than"),
    "decay_constant": ("forgets faster than", "forgets more slowly than"),
}
FITTED = ("effectivity", "decay_constant", "intercept", "x_intercept_log10_steps", "x_intercept_log10_tokens")
COLUMNS = ("control_effectivity", *FITTED, *(f"corrected_{name}" for name in FITTED), *GAINS, "change")


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _labelled_groups(comparison: Comparison) -> list[tuple[str, Group]]:
    return [(label, group) for label, groups in comparison.groups.items() for group in groups]


def _clear_differences(comparison: Comparison, scale: Scale) -> Iterator[str]:
    """One sentence for each pair and way of differing, with every group in which it is clear."""
    places = defaultdict(list)
    for item in (item for label, item in comparison.clear_differences if label is None):
        metric, below = item.metric.removeprefix("corrected_"), item.difference.value < 0
        gap = item.difference.scaled(-1 if below else 1)
        size = interval(gap) if metric == "decay_constant" else scale.said(gap)
        above_verb, below_verb = VERBS["change" if scale.between else metric]
        verb = below_verb if below else above_verb
        places[f"'{item.first}' {verb} '{item.second}'"].append(f"on {item.within} by {size}")
    for claim, clauses in places.items():
        yield f"{claim} in {scale.name}{scale.over_span}: {'; '.join(clauses)}."


def _watched(comparison: Comparison, scale: Scale) -> Iterator[str]:
    """What the first run shows anyway is no effect of what the others did differently."""
    groups = {(label, f"{group.arm}, {group.kind}"): group for label, group in _labelled_groups(comparison)}
    for item in [item for item in comparison.contrasts if item.metric == "change"][:4]:
        change, base = (
            scale.gain(groups[label, item.within].get("change")) for label in (item.first, item.second)
        )
        verdict = "is clear" if comparison.test.sign(item.difference) else "could be chance"
        yield (
            f"The {scale.name} of the watched facts ({item.within}) changes{scale.over_span} by {change} in "
            f"'{item.first}', and by {base} in '{item.second}'. The difference, {scale.said(item.difference)}, "
            f"{verdict}."
        )


def comparison_findings(comparison: Comparison) -> list[str]:
    scale = Scale.of(comparison.results[0])
    if len(comparison.setups) == len(comparison.pooled) == 1:
        ((label, pooled),) = comparison.pooled.items()
        return [
            *run_findings(replace(pooled, warnings=comparison.warnings)),
            f"'{label}' pools {len(pooled.seeds)} runs.",
        ]
    sentences = list(_clear_differences(comparison, scale))
    if len(comparison.setups) > 1 and not sentences:
        compared = bool(
            comparison.contrasts or any(len(ranking.standings) > 1 for ranking in comparison.rankings)
        )
        if compared:
            sentences.append(f"The runs do not clearly differ in {scale.name}{scale.over_span}.")
        else:
            sentences.append("The runs share no group to compare.")
    sentences += _watched(comparison, scale)
    if comparison.differences:
        sentences.append(f"What sets the runs apart: {listed(list(comparison.differences), 6)}.")
    for setup in comparison.setups:
        if len(setup.sources) > 1:
            parts = [f"'{setup.label}' pools {len(setup.sources)} runs."]
            if setup.label in comparison.pooled:
                pooled = comparison.pooled[setup.label]
                parts.append(run_findings(pooled)[0])
                parts += [*update_findings(pooled), *arms_differ(pooled), *leakage_findings(pooled)]
            sentences.append(" ".join(parts))
    return [*sentences, *caveats(comparison.warnings)] or [
        "There is only one run, and so nothing to compare."
    ]


def runs_table(comparison: Comparison, scale: Scale) -> Table:
    """Each run with the settings that set it apart, the highest first."""
    table = Table("Runs", ["run"], [[setup.label] for setup in comparison.setups], name="runs")
    if comparison.rankings:
        table = ranking_table(comparison.rankings, scale, "run")
    seeds = {setup.label: len(setup.sources) for setup in comparison.setups}
    settings = dict(list(comparison.differences.items())[:3])
    rows = [
        [label, str(seeds[label]), *(_spelled(values.get(label)) for values in settings.values()), *rest]
        for label, *rest in table.rows
    ]
    return table._replace(columns=["run", "seeds", *settings, *table.columns[1:]], rows=rows)


def _sources_table(comparison: Comparison) -> Table:
    def size(value: float | None) -> str:
        return NONE if value is None else amount(value)

    rows = []
    for setup in comparison.setups:
        about = setup.description
        model = (
            str(about["model"] or NONE),
            size(about["parameters"]),
            str(about["revision"] or about["first_step"] or NONE),
        )
        rows.append(
            [
                setup.label,
                ", ".join(setup.sources),
                *model,
                size(about["batch_size"]),
                size(about["tokens_per_step"]),
            ]
        )
    columns = ["run", "logs", "model", "size", "stage", "batch", "tokens per step"]
    return filled(Table("Which log is which", columns, rows, name="logs"))


def _metrics_table(groups: list[tuple[str, Group]], scale: Scale, side: str, unit: str) -> Table:
    prefix = ESTIMATORS[side]
    shown = {"final_gain": scale.final_gain, "corrected_effectivity": "effectivity"}
    if not prefix:
        shown = {"change": "change", "effectivity": "effectivity", "control_effectivity": "controls"}
    shown[f"{prefix}decay_constant"] = "decay constant"
    rows = [
        [
            *names(g),
            label,
            *(scale.gain(g.get(name)) for name in shown),
            interval(g.get(f"{prefix}x_intercept_log10_{unit}"), 1),
        ]
        for label, g in groups
        if any(g.get(name).known for name in shown)
    ]
    columns = ["arm", "kind", "run", *shown.values(), "x-intercept"]
    note = f"Gains are in {scale.unit}, and x-intercepts in log10 {unit}. {marked([g for _, g in groups])}".strip()
    return filled(Table(f"Each group, {SIDES[side]}", columns, rows, note, f"comparison-{side}"))


def comparison_tables(comparison: Comparison, unit: str) -> dict[str, list[Table]]:
    scale, sides, first = Scale.of(comparison.results[0]), ("corrected", "raw"), comparison.setups[0].label
    differing = [
        [key, label, _spelled(value)]
        for key, values in comparison.differences.items()
        for label, value in values.items()
    ]
    order = list(dict.fromkeys((group.arm, group.kind) for _, group in _labelled_groups(comparison)))
    groups = sorted(_labelled_groups(comparison), key=lambda pair: order.index((pair[1].arm, pair[1].kind)))
    contrasts = [
        contrast_table(comparison.contrasts, scale, f"Each run minus '{first}'", side, "differences")
        for side in sides
    ]
    for number, (label, inner) in enumerate(comparison.inner_contrasts.items(), 1):
        contrasts += [
            contrast_table(inner, scale, f"Within '{label}', over its seeds", side, f"within-{number}")
            for side in sides
        ]
    seeds = []
    if len(comparison.setups) == len(comparison.pooled) == 1:
        pooled = comparison.pooled[first]
        seeds = [headline_table(pooled), *update_tables(pooled)]
        if any(pooled.test.above(group.get("change")) for group in pooled.leakage):
            seeds.append(leakage_table(pooled))
    return {
        # They share a folder with the tables of a run, so they take other names.
        "Pooled seeds": [table._replace(name=f"comparison-{table.name}") for table in seeds],
        "Runs": [
            runs_table(comparison, scale),
            _sources_table(comparison),
            Table("Settings that differ", ["setting", "run", "value"], differing, name="settings"),
        ],
        "Groups": [
            *(_metrics_table(groups, scale, side, unit) for side in sides),
            lost_table(groups, scale)._replace(name="comparison-lost"),
        ],
        "Contrasts": contrasts,
    }


def comparison_chart(comparison: Comparison, corrected: bool = True) -> Chart | None:
    scale, prefix = Scale.of(comparison.results[0]), "corrected_" if corrected else ""
    titles = {"final_gain": scale.final_gain} if corrected else {"change": "change"}
    titles |= {f"{prefix}effectivity": "effectivity", f"{prefix}decay_constant": "decay constant"}
    cells = (
        (title, f"{group.arm}, {group.kind}", label, group.get(metric))
        for metric, title in titles.items()
        for label, group in _labelled_groups(comparison)
    )
    return forest(
        cells,
        f"{'corrected' if corrected else 'uncorrected'} {scale.level_label}",
        scale.is_share,
        shared=False,
    )


def _group_rows(comparison: Comparison) -> list[Row]:
    setups = {setup.label: setup for setup in comparison.setups}
    return [
        {"label": label, "arm": g.arm, "regime": g.regime, "kind": g.kind}
        | {"runs": len(setups[label].sources), "distinguishable": g.distinguishable}
        | setups[label].description
        | flat_fields({name: g.get(name) for name in COLUMNS})
        for label, g in _labelled_groups(comparison)
    ]


def _inner_rows(comparison: Comparison) -> list[Row]:
    return [
        {"label": label} | row
        for label, contrasts in comparison.inner_contrasts.items()
        for row in contrast_rows(contrasts)
    ]


def comparison_csv(comparison: Comparison) -> dict[str, list[Row]]:
    gaps = {(item.first, item.within, item.metric): item.difference for item in comparison.contrasts}
    rows, sources = _group_rows(comparison), {setup.label: setup.sources for setup in comparison.setups}
    for row in rows:
        row |= {"measure": comparison.measure, "logs": ", ".join(sources[row["label"]])}
        row |= {
            f"setting:{key}": _spelled(values.get(row["label"]))
            for key, values in comparison.differences.items()
        }
        for metric in (*CONTRASTED, "change"):
            gap = gaps.get((row["label"], f"{row['arm']}, {row['kind']}", metric), Estimate())
            row |= flat(f"{metric}_difference", gap)
    between = [{"label": None} | row for row in contrast_rows(comparison.contrasts)]
    return {"comparison": rows, "differences": between + _inner_rows(comparison)}


def _clear_rows(comparison: Comparison) -> Iterator[Row]:
    """Between the arms of a pooled run, a difference is in the verdicts' measure."""
    for label, item in comparison.clear_differences:
        measure = comparison.measure
        if label is not None:
            evidence = comparison.pooled[label].claims.evidence
            measure = next(g.measure.name for g in evidence if (g.arm, g.kind) == (item.first, item.within))
        yield {"label": label, "measure": measure} | contrast_rows([item])[0]


def comparison_object(comparison: Comparison) -> Row:
    return plain(
        {
            "verdicts": [
                {"label": label} | row
                for label, verdicts in comparison.verdicts.items()
                for row in verdict_rows(verdicts)
            ],
            "clear_differences": list(_clear_rows(comparison)),
            "updates": [
                {"label": label} | row
                for label, pooled in comparison.pooled.items()
                for row in update_rows(pooled)
            ],
            "leakage": [
                {"label": label} | row
                for label, pooled in comparison.pooled.items()
                for row in leakage_rows(pooled)
            ],
            "between": comparison.results[0].settings.between,
            "format_version": FORMAT_VERSION,
            "measure": comparison.measure,
            "unit": Scale.of(comparison.results[0]).unit,
            "runs": comparison.setups,
            "differences": comparison.differences,
            "rankings": comparison.rankings,
            "groups": _group_rows(comparison),
            "contrasts": contrast_rows(comparison.contrasts),
            "inner_contrasts": _inner_rows(comparison),
            **warnings_object(comparison.warnings),
        }
    )
