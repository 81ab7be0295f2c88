"""The commands of the companion studies: `study memorize`, `study forgetting` and `fit-law`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli import study_replay
from factcurve.cli.output import JsonFlag, note, print_json, print_table, say, warn
from factcurve.cli.study_replay import StudyFile, StudyOut
from factcurve.cli.training import Overrides
from fictional_knowledge.errors import InputError

if TYPE_CHECKING:
    from analysis.wording import Table

app = typer.Typer()
study = typer.Typer(no_args_is_help=True, help="Run a companion study from one YAML file.")
app.add_typer(study, name="study")
study.add_typer(study_replay.app)


def _show(found: dict[str, Any], tables: Sequence["Table"], page: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        for table in tables:
            print_table(table.columns, table.rows, table.title)
            if table.note:
                say(f"{table.note}\n")
    for warning in found["warnings"]:
        warn(warning)
    if page:
        note(f"Report: {page}")


@study.command()
def memorize(
    path: StudyFile, overrides: Overrides = None, out: StudyOut = None, as_json: JsonFlag = False
) -> None:
    """Memorize facts, train on, and compare what REMIX and its baselines retain. The same command resumes."""
    from factcurve.studies.memorize.config import MemorizeConfig
    from factcurve.studies.sources import load_study

    config = load_study(MemorizeConfig, path, overrides or [], out)

    from factcurve.studies.memorize import report, results, run

    with run.open_folder(config) as folder:
        outcome = run.run_study(config, folder)
        summary = results.summarise(outcome, results.write_logs(outcome, folder))
        page = report.write_report(config, outcome, summary)
    _show(summary, report.tables(summary), page, as_json)


@study.command()
def forgetting(
    path: StudyFile, overrides: Overrides = None, out: StudyOut = None, as_json: JsonFlag = False
) -> None:
    """Finetune over a grid of models, tokens and pretraining fractions, and write runs.csv. It resumes."""
    from factcurve.studies.forgetting.config import ForgettingConfig
    from factcurve.studies.sources import load_study

    config = load_study(ForgettingConfig, path, overrides or [], out)

    from factcurve.studies.forgetting import report, run

    with run.open_folder(config) as folder:
        runs = []
        for finished in run.run_grid(config, folder):
            runs.append(finished)
            report.write_runs(config.out, runs)
        summary = report.summarise(runs)
        page = report.write_report(config, runs, summary)
    _show(summary, [report.runs_table(summary["runs"])], page, as_json)
    note(f"Runs, for `factcurve fit-law`: {config.out / report.RUNS}")


class LawName(StrEnum):
    forgetting = "forgetting"
    finetuning = "finetuning"
    additive = "additive"


def _column(name: str, holds: str) -> Any:
    return typer.Option(
        f"--{name}", metavar="COLUMN", help=f"The column of {holds}.", rich_help_panel="Columns"
    )


@app.command("fit-law")
def fit_law(
    law: Annotated[LawName, typer.Argument(case_sensitive=False, help="The law to fit.")],
    path: Annotated[Path, typer.Argument(metavar="RUNS.csv", help="One row a run.", show_default=False)],
    params: Annotated[str | None, _column("params", "the model's size, N")] = None,
    tokens: Annotated[str | None, _column("tokens", "the unique tokens, D")] = None,
    loss: Annotated[str | None, _column("loss", "the loss, L")] = None,
    p: Annotated[str | None, _column("p", "the pretraining fraction")] = None,
    base_loss: Annotated[str | None, _column("base-loss", "the loss before finetuning, L0")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Fit only these runs. Repeatable.")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="NATS", help="Find the smallest p whose rise in loss is within this, as in 0.05 or 2%."
        ),
    ] = None,
    at: Annotated[
        list[str] | None,
        typer.Option(metavar="N:D", help="Where the budget applies, as in 1.4B:30M; by default the grid."),
    ] = None,
    delta: Annotated[float, typer.Option(help="Huber's delta, on log residuals.")] = 1e-3,
    resamples: Annotated[int, typer.Option(min=0, max=10_000, help="Bootstrap resamples.")] = 128,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the resamples.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the figure, the page and the predictions.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a scaling law to a table of runs: coefficients with intervals, errors, and the p for a budget."""
    from factcurve.studies.forgetting import fitting, law_report, reading

    if (budget is not None and law != LawName.forgetting) or (at and budget is None):
        raise InputError("--budget goes with the forgetting law, and --at with --budget")
    if not 1e-9 <= delta <= 1e3:
        raise InputError(f"--delta is {delta:g}, but must lie between 1e-9 and 1000")
    wanted = None if budget is None else reading.parse_budget(budget, at or [])
    named = {"params": params, "tokens": tokens, "loss": loss, "p": p, "base_loss": base_loss}
    table = reading.read_runs(path, law.value, named, where or [])
    fit = fitting.fit_law(law.value, table.runs, delta, resamples, seed)
    found = fitting.fit_object(fit) | {"columns": table.columns, "warnings": table.warnings + fit.warnings}
    if wanted:
        found["smallest_p"] = fitting.smallest_p(fit, *wanted)
    note(f"Columns: {', '.join(f'{key} = {column!r}' for key, column in table.columns.items())}")
    page = out and law_report.write_law_report(fit, found, path, out)
    _show(found, law_report.law_tables(found), page, as_json)
