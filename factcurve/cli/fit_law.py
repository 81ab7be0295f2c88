"""The `fit-law` command. It imports no torch."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from factcurve.cli.output import JsonFlag, note, show_report
from factcurve_core.errors import InputError

app = typer.Typer()


class LawName(StrEnum):
    forgetting = "forgetting"
    rival = "rival"
    finetuning = "finetuning"
    additive = "additive"


def _column(name: str, holds: str) -> Any:
    return typer.Option(
        f"--{name}", metavar="COLUMN", help=f"The column of {holds}.", rich_help_panel="Columns"
    )


@app.command("fit-law")
def fit_law(
    law: Annotated[
        LawName,
        typer.Argument(
            case_sensitive=False, help="The law to fit. `rival` is also compared with `forgetting`."
        ),
    ],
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
    from factcurve.studies.forgetting import law_report, reading

    if budget is not None and law != LawName.forgetting:
        raise InputError(f"--budget goes with the forgetting law, and not with the {law} law")
    if at and budget is None:
        raise InputError("--at says where a budget applies, so it needs --budget")
    if not 1e-9 <= delta <= 1e3:
        raise InputError(f"--delta is {delta:g}, but must lie between 1e-9 and 1000")
    allowed = None if budget is None else reading.parse_budget(budget, at or [])
    named = {"params": params, "tokens": tokens, "loss": loss, "p": p, "base_loss": base_loss}
    table = reading.read_runs(path, law.value, named, where or [])
    note(f"Columns: {', '.join(f'{key} = {column!r}' for key, column in table.columns.items())}")
    report = law_report.law_report(law.value, table, path, delta, resamples, seed, allowed)
    show_report(report, as_json, out)
