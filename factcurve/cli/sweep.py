"""The `sweep` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from factcurve.cli.output import JsonFlag, note, print_json
from factcurve.cli.training import ConfigFile, Overrides
from fictional_knowledge.errors import InputError

app = typer.Typer()


@app.command()
def sweep(
    config: ConfigFile,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B", help="A setting and its values, as in train.lr=3e-5,1e-4. Repeatable."
        ),
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="As in 0-2 or 1,5; the config's seed by default.")] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The sweep's folder, in place of the config's `out`.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every combination of settings and seeds, then compare them. The same command resumes."""
    from factcurve.sweep import expand_grid
    from injection.schedule import parse_fact_numbers

    try:
        numbers = parse_fact_numbers(seeds) if seeds else []
    except ValueError as error:
        raise InputError(f"--seeds: {error}") from error
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "a sweep runs in one process. Launch each `factcurve run`, then use `factcurve compare`."
        )
    folder, cells = expand_grid(config, grid or [], numbers, overrides or [], out)

    from analysis import analyze, compare, report, tables
    from factcurve.cli.logs import show
    from injection.plan import make_plan
    from injection.runs import run
    from probes import read_log

    report.check_folder(folder / "comparison", report.COMPARISON)
    for cell in cells:  # so that a mistake in the last run does not wait for all the others
        try:
            make_plan(cell.config)
        except InputError as error:
            raise InputError(f"{cell.label}, seed {cell.config.seed}: {error}") from error
    results = []
    for number, cell in enumerate(cells, 1):
        note(f"Run {number} of {len(cells)}: {cell.label}, seed {cell.config.seed}")
        results.append(analyze(read_log(run(cell.config))))
    found = compare(results, [cell.label for cell in cells])
    if as_json:
        print_json(tables.comparison_object(found))
    show([] if as_json else tables.comparison_tables(found, "steps"), found.warnings)
    note(f"Report: {report.write_comparison(found, results, folder / 'comparison', 'steps')}")
