"""The reports of a run, of its thresholds and of a comparison. Only their extras import matplotlib."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from analysis.report import comparison, export, tables
from analysis.report.about import about_run
from analysis.report.files import check_folder, figure_files, save_report
from analysis.report.findings import caveats, run_findings
from analysis.report.methods import comparison_methods, methods_paragraph, threshold_methods
from analysis.report.plots import CROWDED_ARMS, run_plots, sweep_plot
from analysis.report.published import published_tables
from analysis.report.thresholds import PREDICTIONS, threshold_findings, threshold_tables, thresholds_object
from analysis.report.types import Extras, Plot, Report, Table
from analysis.report.verdicts import evidence_table, verdict_grid
from analysis.report.wording import GLOSSARY, Scale
from analysis.stats import curves
from analysis.stats.comparison import Comparison
from analysis.stats.run import Analysis
from analysis.threshold.answers import Thresholds, find_thresholds, for_knowledge
from probes.measures import MEASURES

_COMPARISON_PAGE = "comparison.html"


def check_run_folder(folder: Path) -> None:
    """Before the long work, look for the files that nearly every report has. Saving looks for all."""
    check_folder(
        folder, ["groups.csv", "probes.csv", "facts.csv", "curves.csv", *figure_files(["gain", "levels"])]
    )


def check_comparison_folder(folder: Path) -> None:
    check_folder(folder, ["comparison.csv", *figure_files(["comparison"])], _COMPARISON_PAGE)


def _with_rows(candidates: Iterable[Table]) -> list[Table]:
    return [table for table in candidates if table.rows]


def _shown(first: Sequence[Table], sections: Mapping[str, Sequence[Table]], details: bool) -> list[Table]:
    rest = (
        [table for section in sections.values() for table in section if table not in first] if details else []
    )
    return _with_rows([*first, *rest])


def _unsaid(sentences: Iterable[str], said: Sequence[str]) -> list[str]:
    return [sentence for sentence in sentences if sentence not in said]


def _default_thresholds(result: Analysis) -> Thresholds | None:
    """Those that a run's page shows unasked."""
    if result.settings.between or result.measure.is_share or len(result.arms) > CROWDED_ARMS:
        return None
    if not any(group.injected for group in result.groups):
        return None
    return find_thresholds(for_knowledge(result))


def run_report(
    result: Analysis,
    thresholds: Thresholds | None = None,
    details: bool = False,
    *,
    weight_decay: bool = False,
    published: bool = False,
) -> Report:
    """Thresholds take a while to fit, so only the page has them. The options are those of `analyze`."""
    unmet = []
    if result.level is not None and not result.doses:
        unmet.append("--level has no effect, since no arms differ only in their count of copies.")
    if weight_decay and all(
        curves.weight_decay(result.log, g, np.ones(1, int)) is None for g in result.groups
    ):
        unmet.append("No weight decay is drawn: it needs the run's config and learning rates in the log.")
    findings, sections = run_findings(result), tables.sections(result)
    methods = methods_paragraph(result)
    beside, strata = published_tables(result) if published else [], tables.split_tables(result)

    def extras() -> Extras:
        from analysis.report.facts_table import facts_table

        all_sections = sections | {"Published": beside, "Strata": strata}
        page: dict[str, Sequence[Table | str]] = {
            name: _with_rows(part) for name, part in all_sections.items()
        }
        answers = thresholds or _default_thresholds(result)
        if answers:
            scale = Scale.of(result, MEASURES[answers.measure])
            page["Thresholds"] = [
                *threshold_findings(answers, scale)[0],
                *threshold_tables(answers, scale),
                *answers.notes,
            ]
        facts = facts_table(result.prepared, Scale.of(result)) if result.prepared else None
        plots = run_plots(result, answers, weight_decay)
        return Extras(page, plots, export.csv_tables(result), facts, evidence_table(result))

    meta = {
        key if isinstance(value, dict) else f"run: {key}": value
        for key, value in result.meta.items()
        if key not in ("warnings", "warning_codes", "corpus_stretches")
    }
    # The terminal shows the main table, and those that an option or the design asks for.
    asked = sections["Updates"][:1]
    if result.level is not None:
        asked += sections["Doses"][:1]
    asked += [*beside, *strata]
    return Report(
        "Learning and forgetting",
        result.source,
        data={"findings": findings, "methods": methods} | export.analysis_object(result),
        tables=_shown([tables.headline_table(result), *asked], sections, details),
        findings=findings,
        warnings=_unsaid([*result.warnings, *unmet], findings),
        extras=extras,
        settings=meta | export.settings_object(result),
        about=about_run(result),
        glossary=GLOSSARY,
        verdicts=verdict_grid({"": result.verdicts}, Scale.of(result)),
        methods=methods,
    )


def threshold_report(result: Analysis, thresholds: Thresholds, details: bool = False) -> Report:
    """The run's page, but it opens with the thresholds, and the terminal and the JSON have only those.

    For pooled seeds, `result` is any of them, and the page leaves out what is that seed's alone.
    """
    report, scale = run_report(result, thresholds), Scale.of(result)
    findings, answer = threshold_findings(thresholds, scale)
    findings += caveats(thresholds.warnings)
    methods = f"{report.methods} {threshold_methods(thresholds)}"
    answer_tables = threshold_tables(thresholds, scale)
    first = [t for t in answer_tables if t.name == f"threshold-{answer}" or t.title == PREDICTIONS]
    in_order = [*first, *(table for table in answer_tables if table not in first)]

    def extras() -> Extras:
        sweep = sweep_plot(result, thresholds)
        if thresholds.seeds > 1:
            return Extras({"Thresholds": in_order}, [sweep], {})
        whole = report.extras()
        the_run: list[Table | str] = [*_unsaid(report.findings, findings)]
        if whole.table:
            the_run.append(whole.table)
        others = {name: section for name, section in whole.sections.items() if name != "Thresholds"}
        plots = [sweep, *(plot for plot in whole.plots if plot.name != sweep.name)]
        return whole._replace(
            sections={"Thresholds": in_order, "The run": the_run, **others}, plots=plots, table=None
        )

    return replace(
        report,
        source=thresholds.source,
        data={"findings": findings, "methods": methods} | thresholds_object(thresholds, scale),
        tables=_shown(first, {"": answer_tables}, details),
        findings=findings,
        warnings=_unsaid([*thresholds.warnings, *thresholds.notes], findings),
        extras=extras,
        verdicts=verdict_grid({"": thresholds.verdicts}, scale),
        methods=methods,
    )


def write_report(result: Analysis, out_dir: str | Path, thresholds: Thresholds | None = None) -> Path:
    """Write or refresh the report in `out_dir`, and return the path of its page."""
    return save_report(run_report(result, thresholds), Path(out_dir))


def comparison_report(compared: Comparison, unit: str = "steps", details: bool = False) -> Report:
    results, findings = compared.results, comparison.comparison_findings(compared)
    sections = {
        name: _with_rows(section) for name, section in comparison.comparison_tables(compared, unit).items()
    }
    draw = partial(comparison.comparison_chart, compared)
    plots = [
        Plot(
            "comparison",
            "The runs side by side, net of drift and noise, with 95% confidence intervals.",
            draw,
        ),
        Plot("comparison-uncorrected", "The runs by the definitions of Chang et al.", partial(draw, False)),
    ]
    methods = comparison_methods(compared)
    abouts = [about_run(result) for result in results]
    return Report(
        "Runs side by side",
        "; ".join(f"{setup.label} is {', '.join(setup.sources)}" for setup in compared.setups),
        data={"findings": findings, "methods": methods} | comparison.comparison_object(compared),
        tables=_shown(sections.get("Pooled seeds") or sections["Runs"][:2], sections, details),
        findings=findings,
        warnings=_unsaid(compared.warnings, findings),
        extras=lambda: Extras(sections, plots, comparison.comparison_csv(compared)),
        settings={r.source: json.dumps(export.plain(export.settings_object(r))) for r in results},
        page=_COMPARISON_PAGE,
        about={key: text for key, text in abouts[0].items() if all(one.get(key) == text for one in abouts)},
        glossary=GLOSSARY,
        verdicts=verdict_grid(compared.verdicts, Scale.of(results[0])),
        methods=methods,
    )
