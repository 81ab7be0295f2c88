"""The reports of a run, of its thresholds and of a comparison. Only their extras import matplotlib."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from analysis.report import comparison, export, tables
from analysis.report.about import MOST_ARMS, about_run, schedule_lines
from analysis.report.charts import MANY_ARMS, run_plots, sweep_plot
from analysis.report.files import check_folder, figure_files, save_report
from analysis.report.findings import run_findings
from analysis.report.overview import Overview
from analysis.report.published import published_tables
from analysis.report.thresholds import (
    PREDICTIONS,
    threshold_findings,
    threshold_notes,
    threshold_tables,
    thresholds_object,
)
from analysis.report.types import Extras, Plot, Report, Table
from analysis.report.wording import GLOSSARY, Scale
from analysis.stats import curves
from analysis.stats.comparison import Comparison
from analysis.stats.prepared import scores
from analysis.stats.results import Analysis
from analysis.stats.threshold import Thresholds, find_thresholds

_COMPARISON_PAGE = "comparison.html"


def check_run_folder(folder: Path) -> None:
    """Before the long work, look for the files that nearly every report has. Saving looks for all."""
    check_folder(
        folder, ["groups.csv", "probes.csv", "facts.csv", "curves.csv", *figure_files(["gain", "levels"])]
    )


def check_comparison_folder(folder: Path) -> None:
    check_folder(folder, ["comparison.csv", *figure_files(["comparison"])], _COMPARISON_PAGE)


def _with_rows(found: Iterable[Table]) -> list[Table]:
    return [table for table in found if table.rows]


def _shown(first: Sequence[Table], sections: Mapping[str, Sequence[Table]], details: bool) -> list[Table]:
    rest = [table for own in sections.values() for table in own if table not in first] if details else []
    return _with_rows([*first, *rest])


def _unsaid(sentences: Iterable[str], said: Sequence[str]) -> list[str]:
    return [sentence for sentence in sentences if sentence not in said]


def run_report(
    result: Analysis,
    thresholds: Thresholds | None = None,
    details: bool = False,
    *,
    level: float | None = None,
    weight_decay: bool = False,
    published: bool = False,
) -> Report:
    """Thresholds take a while to fit, so only the page has them. The options are those of `analyze`."""
    view = Overview(result, level)
    unmet = []
    if level is not None and not view.doses:
        unmet.append("--level has no effect, since no arms differ only in their count of copies.")
    if weight_decay and all(
        curves.weight_decay(result, group, np.ones(1, int)) is None for group in result.groups
    ):
        unmet.append("No weight decay is drawn: it needs the run's config and learning rates in the log.")
    findings, strata = run_findings(view), tables.split_tables(result)
    beside = published_tables(result) if published else []
    sections = tables.sections(view)

    def extras() -> Extras:
        from analysis.report.facts_table import facts_table

        found = thresholds
        if not found and 0 < len(view.arms) <= MANY_ARMS and result.settings.measure != "accuracy":
            found = find_thresholds(result)
        page: dict[str, Sequence[Table | str]] = {
            name: _with_rows(own)
            for name, own in (sections | {"Published": beside, "Strata": strata}).items()
        }
        if found:
            sentences = threshold_findings(found, view.scale())[0]
            page["Thresholds"] = [*sentences, *threshold_tables(found, view.scale()), *threshold_notes(found)]
        lines = schedule_lines(result.log) if result.log else []
        schedule = [Table("Schedule", ["arm"], [[line] for line in lines])] * (len(lines) > MOST_ARMS)
        page["Details"] = [*page.pop("Details"), *schedule]
        log, facts = result.log, None
        if log is not None:
            facts = facts_table(log, scores(log, result.settings.measure), view.scale())
        return Extras(page, run_plots(view, found, weight_decay), export.csv_tables(view), facts)

    meta = {
        key if isinstance(value, dict) else f"run: {key}": value
        for key, value in result.meta.items()
        if key != "warnings"
    }
    asked = [*(sections["Doses"][:1] if level is not None else []), *beside, *strata]
    return Report(
        "Learning and forgetting",
        result.source,
        data={"findings": findings} | export.analysis_object(result) | export.summary_object(view),
        tables=_shown([tables.headline_table(view), *asked], sections, details),
        findings=findings,
        warnings=_unsaid([*result.warnings, *unmet], findings),
        extras=extras,
        settings=meta | export.settings_object(result),
        about=about_run(result),
        glossary=GLOSSARY if result.groups else "Brackets hold 95% intervals.",
    )


def threshold_report(result: Analysis, thresholds: Thresholds, details: bool = False) -> Report:
    """The run's page, but it opens with the thresholds, and the terminal and the JSON have only those.

    For pooled seeds, `result` is any of them, and the page leaves out what is that seed's alone.
    """
    report, scale = run_report(result, thresholds), Scale.of(result)
    findings, answer = threshold_findings(thresholds, scale)
    found = threshold_tables(thresholds, scale)
    first = [t for t in found if t.name == f"threshold-{answer}" or t.title == PREDICTIONS]

    def extras() -> Extras:
        if thresholds.seeds > 1:
            return Extras({"Thresholds": found}, [sweep_plot(thresholds, scale)], {})
        whole = report.extras()
        rest = _unsaid(report.findings, thresholds.warnings)
        others = {name: own for name, own in whole.sections.items() if name != "Thresholds"}
        return whole._replace(sections={"Thresholds": found, "The run": rest, **others})

    return replace(
        report,
        source=thresholds.source,
        data={"findings": findings} | thresholds_object(thresholds),
        tables=_shown(first, {"": found}, details),
        findings=findings,
        warnings=[*thresholds.warnings, *threshold_notes(thresholds)],
        extras=extras,
    )


def write_report(result: Analysis, out_dir: str | Path, thresholds: Thresholds | None = None) -> Path:
    """Write or refresh the report in `out_dir`, and return the path of its page."""
    return save_report(run_report(result, thresholds), Path(out_dir))


def comparison_report(
    found: Comparison, results: Sequence[Analysis], unit: str = "steps", details: bool = False
) -> Report:
    scale = Scale.of(results[0])
    findings = comparison.comparison_findings(found, scale)
    sections = {
        name: _with_rows(own) for name, own in comparison.comparison_tables(found, scale, unit).items()
    }
    draw = partial(comparison.comparison_chart, found, scale)
    plots = [
        Plot("comparison", "The runs side by side, net of drift and noise, with 95% intervals.", draw),
        Plot("comparison-uncorrected", "The runs by the definitions of Chang et al.", partial(draw, False)),
    ]
    abouts = [about_run(result) for result in results]
    return Report(
        "Runs side by side",
        ", ".join(setup.label for setup in found.setups),
        data={"findings": findings} | comparison.comparison_object(found),
        tables=_shown(sections["Runs"][:1], sections, details),
        findings=findings,
        warnings=_unsaid(found.warnings, findings),
        extras=lambda: Extras(sections, plots, comparison.comparison_csv(found)),
        settings={r.source: json.dumps(export.plain(export.settings_object(r))) for r in results},
        page=_COMPARISON_PAGE,
        about={key: text for key, text in abouts[0].items() if all(one.get(key) == text for one in abouts)},
        glossary=GLOSSARY,
    )
