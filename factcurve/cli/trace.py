"""The `trace` command."""

from pathlib import Path
from typing import Annotated

import typer

from factcurve.cli import logs
from factcurve.cli.facts_options import ColumnOption, column_roles
from factcurve.cli.output import JsonFlag, show_report
from factcurve.cli.score import JointName
from factcurve_core.errors import InputError

app = typer.Typer()


@app.command()
def trace(
    out: Annotated[Path, typer.Option(help="The folder for the log and the report.")],
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN | FOLDER...]", help="A run's folder, or the folders of checkpoints."),
    ] = None,
    facts: Annotated[
        str | None, typer.Option(help="A file of facts, or a hub id. Default: the run's or the manifest's.")
    ] = None,
    column: ColumnOption = None,
    manifest: Annotated[
        Path | None, typer.Option(help="The manifest.json of the spliced rows that they trained on.")
    ] = None,
    schedule: Annotated[
        Path | None, typer.Option(help="A YAML list of arms, which says which of --facts they trained on.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(help="The model from before training, as step 0: a folder, or ID[@REVISION]."),
    ] = None,
    first_step: Annotated[
        int, typer.Option(min=0, help="The trainer's step at which the experiment began.")
    ] = 0,
    model: Annotated[str | None, typer.Option(help="A hub id, whose --revisions are scored.")] = None,
    revisions: Annotated[list[str] | None, typer.Option(help="Such as step1000,step3000.")] = None,
    steps: Annotated[
        list[str] | None,
        typer.Option(
            help="The step of each folder or revision, if its name does not say. Of a run: those to score."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer other than the first checkpoint's.")
    ] = None,
    foils: Annotated[int | None, typer.Option(help="Foils for each probe. Default: the run's, or 1.")] = None,
    joint: Annotated[
        JointName | None,
        typer.Option(help="What stands between input and target. Default: the run's, or auto."),
    ] = None,
    start_token: Annotated[
        bool | None,
        typer.Option(help="Put a start token in front. Default: as the run, or the tokenizer, does."),
    ] = None,
    replies: Annotated[
        bool | None,
        typer.Option(help="Also store what each checkpoint says. Default: if the run has probe.replies."),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Score facts over saved checkpoints, and report. The same command resumes, and adds new checkpoints."""
    from analysis import analyze
    from analysis.report.builders import check_run_folder, run_report
    from fictional_knowledge import load_facts
    from probes import read_log

    names = [name.strip() for listed in revisions or () for name in listed.split(",") if name.strip()]
    if bool(folders) == bool(model) or bool(model) != bool(names):
        raise InputError(
            "give a run's folder, or the folders of checkpoints, or --model with --revisions; "
            "`factcurve trace --help` says more"
        )
    if schedule and (manifest or not facts):
        raise InputError("give --schedule with --facts, or else --manifest, which has a schedule of its own")
    step_numbers = logs.whole_numbers(steps, "--steps")

    from injection.config import named_model
    from injection.folder import REPORT
    from injection.splicing.manifest import read_manifest
    from injection.tracing import history, series
    from injection.tracing.trace import trace

    if model:
        checkpoints = series.of_revisions(model, names, step_numbers)
    else:
        checkpoints = series.of_folders(folders or [], step_numbers)
    checkpoints = series.counted_from(checkpoints, first_step, start)
    spliced = read_manifest(manifest) if manifest else None
    if facts:
        loaded = load_facts(facts, columns=column_roles(column))
    elif spliced:
        loaded = spliced.load_facts()
    else:
        loaded = history.run_facts(checkpoints.run)
    training_history = None
    if spliced:
        training_history = history.manifest_history(spliced, loaded)
    elif schedule:
        training_history = history.schedule_history(schedule, loaded)
    check_run_folder(out / REPORT)
    log = trace(
        checkpoints,
        loaded,
        out,
        history=training_history,
        tokenizer=tokenizer and named_model(tokenizer).name,
        replies=replies,
        device=device,
        foils=foils,
        joint=joint and joint.value,
        start_token=start_token,
    )
    show_report(run_report(analyze(read_log(log, tokens=False))), as_json, out / REPORT)
