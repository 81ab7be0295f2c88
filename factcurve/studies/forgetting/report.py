"""The grid's CSV file, table, figures and page."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from analysis.report.drawing import PALETTE, WIDTH
from analysis.report.files import csv_text
from analysis.report.lettering import label
from analysis.report.types import Extras, Plot, Report, Row, Table
from analysis.report.wording import amount, counted
from factcurve.studies.forgetting.config import ForgettingConfig
from factcurve.studies.forgetting.fitting import fit_law, fit_object
from factcurve.studies.forgetting.grid import Run
from factcurve.studies.forgetting.law_report import law_plot, law_tables
from factcurve.studies.forgetting.reading import read_runs
from factcurve_core.files import write_text

FORMAT_VERSION = 1
RUNS = "runs.csv"
_FEW_ROWS = 5
_MEASURED_AT = {"minimum": "at the bottom of the U-curve", "end": "where the run stopped"}


def write_runs(out: Path, runs: Sequence[Run]) -> None:
    write_text(out / RUNS, csv_text([run.row for run in runs]))


def summarise(runs: Sequence[Run]) -> Row:
    """Return what `study forgetting --json` prints."""
    rows, warnings = [run.row for run in runs], []
    if count := sum(row["minimum"] == "not reached" for row in rows):
        warnings.append(
            f"{counted(count, 'run')} reached `search.max_epochs` before the U-curve had clearly turned. "
            "Raise it, in a new folder."
        )
    if count := sum(row["minimum"] == "at start" for row in rows):
        warnings.append(
            f"{counted(count, 'run')} never improved on the checkpoint. "
            "Lower `train.lr` or check more often, in a new folder."
        )
    if count := sum(
        row["p"] > 0 and row["step"] > 0 and row["pretraining_rows"] <= _FEW_ROWS for row in rows
    ):
        warnings.append(
            f"{counted(count, 'run')} with p > 0 drew at most {_FEW_ROWS} pretraining rows before the minimum, "
            "too few to show what mixing does. Raise `grid.tokens`."
        )
    return {"format_version": FORMAT_VERSION, "runs": rows, "warnings": warnings}


def _method(row: Row) -> str:
    return f"anchor {row['anchor']:g}" if row["anchor"] else f"p = {100 * row['p']:g}%"


def _prevented(row: Row) -> str:
    return "-" if row["prevented"] is None else f"{row['prevented']:.0%} ± {row['prevented_se']:.0%}"


def runs_table(rows: Sequence[Row], measure_at: str) -> Table:
    def cells(row: Row) -> list[str]:
        return [
            row["model"], f"{row['tokens']:,}", _method(row), f"{row['epochs']:.2f}", str(row["pretraining_rows"]),
            f"{row['finetuning_loss']:.3f}", f"{row['forgetting']:.3f} ± {row['forgetting_se']:.3f}",
            _prevented(row), row["minimum"],
        ]  # fmt: skip

    return Table(
        "Each run at the bottom of its U-curve" + ", and its forgetting at its end" * (measure_at == "end"),
        [
            "model",
            "tokens",
            "method",
            "epochs",
            "mixed rows",
            "domain loss",
            "forgetting",
            "prevented",
            "minimum",
        ],
        [cells(row) for row in rows],
        "Forgetting is the rise in pretraining loss from L0, in nats per token. `prevented` compares it with p = 0. "
        "± is one standard error over held-out rows, which leaves out the seed and where a flat curve's minimum falls.",
    )


def study_report(config: ForgettingConfig, runs: Sequence[Run]) -> Report:
    summary = summarise(runs)
    rows, warnings = summary["runs"], list(summary["warnings"])
    table = runs_table(rows, config.measure_at)
    sections = {"Runs": [table]}
    caption = "The domain's validation loss in each run. A dot marks the minimum."
    plots = [Plot("u-curves", caption, partial(_draw_curves, runs))]
    for law in ("forgetting", "finetuning") if sum(not row["anchor"] for row in rows) > 1 else ():
        fit = fit_law(law, read_runs(config.out / RUNS, law, {}, ["anchor=0"]).runs, seed=config.seed)
        sections[f"The {law} law"] = law_tables(fit_object(fit))
        plots.append(law_plot(fit, f"{law}-law"))
        warnings += [f"The {law} law: {warning}" for warning in fit.warnings]
    curves = [
        {key: run.row[key] for key in ("model", "tokens", "p", "anchor")}
        | {"step": step, "finetuning_loss": loss}
        for run in runs
        for step, loss in run.curve
    ]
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


def _span(values: Sequence[float], spec: str) -> str:
    return " to ".join(dict.fromkeys(format(end, spec) for end in (min(values), max(values))))


def _findings(rows: Sequence[Row], rewarmed: bool, measure_at: str) -> list[str]:
    rise = _span([row["forgetting"] for row in rows], ".3f")
    start = "after re-warming" if rewarmed else "at the checkpoint"
    found = [
        f"Measured {_MEASURED_AT[measure_at]}, the pretraining loss rises by {rise} nats per token from L0, "
        f"its value {start}."
    ]
    if rewarmed:
        changes = {row["model"]: row["base_loss"] - row["checkpoint_loss"] for row in rows}
        listed = ", ".join(f"{change:+.3f} for {model}" for model, change in changes.items())
        found.append(f"Re-warming alone changes it by {listed}.")
    compared = [row for row in rows if row["prevented"] is not None]
    for method in dict.fromkeys(map(_method, compared)):
        own = [row for row in compared if _method(row) == method]
        shares = _span([row["prevented"] for row in own], ".0%")
        tokens = _span([row["tokens"] for row in own], ",")
        found.append(f"With {tokens} tokens, {method} prevents {shares} of the forgetting at p = 0.")
    return found


def _draw_curves(runs: Sequence[Run]) -> Figure:
    models, tokens = (list(dict.fromkeys(run.row[key] for run in runs)) for key in ("model", "tokens"))
    methods = list(dict.fromkeys(_method(run.row) for run in runs))
    styles: dict[str, Any] = {
        method: {"color": PALETTE[n % len(PALETTE)], "linestyle": ("-", "--", ":", "-.")[n % 4]}
        for n, method in enumerate(methods)
    }
    figure = Figure((max(WIDTH, 1.5 * len(tokens)), 0.6 + 1.8 * len(models)), layout="constrained")
    panels = figure.subplots(len(models), len(tokens), squeeze=False)
    for run in runs:
        row, style = run.row, styles[_method(run.row)]
        panel = panels[models.index(row["model"]), tokens.index(row["tokens"])]
        panel.plot(*zip(*run.curve[1:], strict=True), **style)  # the start would dwarf the turn
        panel.plot(row["step"], row["finetuning_loss"], "o", color=style["color"])
        name = label(row["model"].replace("\\", "/").rpartition("/")[2], 18)
        panel.set(title=f"{name}, {amount(row['tokens'])} tokens", xlabel="step")
    for panel in panels[:, 0]:
        panel.set_ylabel("validation loss")
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()], methods, loc="outside upper center", ncols=6
    )
    return figure
