"""The grid's CSV file, table, figures and page."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from analysis.report.files import csv_text
from analysis.report.palette import styles
from analysis.report.types import Chart, Extras, Line, Plot, Report, Row, Table
from analysis.report.wording import counted
from factcurve.studies.forgetting.config import ForgettingConfig
from factcurve.studies.forgetting.fitting import fit_law, fit_object
from factcurve.studies.forgetting.grid import Run
from factcurve.studies.forgetting.law_report import law_plot, law_tables
from factcurve.studies.forgetting.reading import read_runs
from factcurve_core.errors import InputError
from factcurve_core.files import write_text

FORMAT_VERSION = 1
RUNS = "runs.csv"
_FEW_ROWS = 5
_MEASURED_AT = {"minimum": "at the bottom of the U-curve", "end": "where the run stopped"}


def write_runs(out: Path, runs: Sequence[Run]) -> None:
    write_text(out / RUNS, csv_text([run.row for run in runs]))


def summarise(runs: Sequence[Run]) -> Row:
    """Return what `study forgetting --json` prints."""
    rows = [run.row for run in runs]
    unfinished = [row for row in rows if row["minimum"] == "not reached"]
    never_improved = [row for row in rows if row["minimum"] == "at start"]
    barely_mixed = [
        row for row in rows if row["p"] > 0 and row["step"] > 0 and row["pretraining_rows"] <= _FEW_ROWS
    ]
    warnings = []
    if unfinished:
        warnings.append(
            f"{counted(len(unfinished), 'run')} reached `search.max_epochs` before the U-curve had clearly turned. "
            "Raise it, in a new folder."
        )
    if never_improved:
        warnings.append(
            f"{counted(len(never_improved), 'run')} never improved on the checkpoint. "
            "Lower `train.lr` or check more often, in a new folder."
        )
    if barely_mixed:
        warnings.append(
            f"{counted(len(barely_mixed), 'run')} with p > 0 drew at most {_FEW_ROWS} pretraining rows before the "
            "minimum, too few to show what mixing does. Raise `grid.tokens`."
        )
    return {"format_version": FORMAT_VERSION, "runs": rows, "warnings": warnings}


def study_report(config: ForgettingConfig, runs: Sequence[Run]) -> Report:
    summary = summarise(runs)
    rows, warnings = summary["runs"], list(summary["warnings"])
    table = _runs_table(rows, config.measure_at)
    sections = {"Runs": [table]}
    caption = "The domain's validation loss in each run. A dot marks the minimum."
    plots = [Plot("u-curves", caption, partial(_u_curves_chart, runs))]

    # The laws describe plain AdamW at the bottom of the U-curve.
    described = [row for row in rows if not row["anchor"] and row["minimum"] == "found"]
    if len(described) >= 2:
        for law in ("forgetting", "finetuning"):
            try:
                points = read_runs(config.out / RUNS, law, {}, ["anchor=0", "minimum=found"]).runs
            except InputError as error:  # such as two models of one size, which follow different laws
                warnings.append(f"No law is fitted here, so use `factcurve fit-law`. {error}")
                break
            fit = fit_law(law, points, seed=config.seed)
            sections[f"The {law} law"] = law_tables(fit_object(fit))
            plots.append(law_plot(fit, f"{law}-law"))
            warnings += [f"The {law} law: {warning}" for warning in fit.warnings]

    curves = []
    for run in runs:
        cell = {key: run.row[key] for key in ("model", "tokens", "p", "anchor")}
        curves += [cell | {"step": step, "finetuning_loss": loss} for step, loss in run.curve]
    return Report(
        "Forgetting in finetuning",
        str(config.out),
        findings=_findings(rows, bool(config.rewarm_steps), config.measure_at),
        data=summary,
        tables=[table],
        extras=lambda: Extras(sections, plots, {"curves": curves}),
        warnings=warnings,
        settings=config.model_dump(mode="json"),
    )


def _method(row: Row) -> str:
    if row["anchor"]:
        return f"anchor {row['anchor']:g}"
    return f"p = {100 * row['p']:g}%"


def _span(values: Sequence[float], spec: str) -> str:
    low, high = format(min(values), spec), format(max(values), spec)
    return low if low == high else f"{low} to {high}"


def _findings(rows: Sequence[Row], rewarmed: bool, measure_at: str) -> list[str]:
    # A run with no minimum was measured elsewhere. One that never left the checkpoint would seem to prevent all.
    finished = [row for row in rows if row["minimum"] == "found"]
    where = _MEASURED_AT[measure_at]
    findings = []
    if not finished:
        findings.append("No run found the bottom of its U-curve.")
        if measure_at == "minimum":
            where = "at the lowest validation loss that each run reached"
    elif len(finished) < len(rows):
        findings.append(
            f"{len(finished)} of {len(rows)} runs found the bottom of the U-curve. The findings are of those."
        )
        rows = finished

    rise = _span([row["forgetting"] for row in rows], ".3f")
    start = "after re-warming" if rewarmed else "at the checkpoint"
    findings.append(
        f"Measured {where}, the pretraining loss rises by {rise} nats per token from L0, its value {start}."
    )
    if rewarmed:
        changes = {row["model"]: row["base_loss"] - row["checkpoint_loss"] for row in rows}
        listed = ", ".join(f"{change:+.3f} for {model}" for model, change in changes.items())
        findings.append(f"Re-warming alone changes it by {listed}.")

    # `prevented` rests on two runs, and both must have finished.
    finished_baselines = {
        (row["model"], row["tokens"]) for row in finished if not row["p"] and not row["anchor"]
    }
    by_method = defaultdict(list)
    for row in finished:
        if row["prevented"] is not None and (row["model"], row["tokens"]) in finished_baselines:
            by_method[_method(row)].append(row)
    for method, method_rows in by_method.items():
        shares = _span([row["prevented"] for row in method_rows], ".0%")
        tokens = _span([row["tokens"] for row in method_rows], ",")
        findings.append(f"With {tokens} tokens, {method} prevents {shares} of the forgetting at p = 0.")
    return findings


def _runs_table(rows: Sequence[Row], measure_at: str) -> Table:
    def cells(row: Row) -> dict[str, str]:
        prevented = "-"
        if row["prevented"] is not None:
            prevented = f"{row['prevented']:.0%} ± {row['prevented_se']:.0%}"
        return {
            "model": row["model"],
            "tokens": f"{row['tokens']:,}",
            "method": _method(row),
            "epochs": f"{row['epochs']:.2f}",
            "mixed rows": str(row["pretraining_rows"]),
            "domain loss": f"{row['finetuning_loss']:.3f}",
            "forgetting": f"{row['forgetting']:.3f} ± {row['forgetting_se']:.3f}",
            "prevented": prevented,
            "minimum": row["minimum"],
        }

    title = "Each run at the bottom of its U-curve"
    if measure_at == "end":
        title += ", and its forgetting at its end"
    return Table(
        title,
        list(cells(rows[0])),
        [list(cells(row).values()) for row in rows],
        "Forgetting is the rise in pretraining loss from L0, in nats per token. `prevented` compares it with p = 0. "
        "± is one standard error over held-out rows, which leaves out the seed and where a flat curve's minimum falls.",
    )


def _u_curves_chart(runs: Sequence[Run]) -> Chart:
    style = styles(_method(run.row) for run in runs)
    names = {run.row["model"]: Path(run.row["model"]).name for run in runs}
    if len(set(names.values())) < len(names):  # such as a/final and b/final, which must not share a panel
        names = {model: model for model in names}
    panels: dict[str, list[Line]] = defaultdict(list)
    for run in runs:
        row, method = run.row, _method(run.row)
        steps, losses = zip(*run.curve[1:], strict=True)  # the start would dwarf the turn
        colour, dash = style[method]["colour"], "--" if row["anchor"] else "-"
        panels[f"{names[row['model']]}, {row['tokens']:,} tokens"] += [
            Line(method, steps, losses, colour, dash=dash),
            Line(method, [row["step"]], [row["finetuning_loss"]], colour, marker="o", dash=""),
        ]
    return Chart(dict(panels), "step", "validation loss (nats per token)")
