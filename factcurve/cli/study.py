"""The `study` group, with `memorize` and `forgetting`."""

import typer

from factcurve.cli import study_replay
from factcurve.cli.output import JsonFlag, note
from factcurve.cli.study_shared import StudyFile, StudyOut, show_study
from factcurve.cli.training import Overrides

app = typer.Typer(no_args_is_help=True, help="Run a companion study from one YAML file.")
app.add_typer(study_replay.app)


@app.command()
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
    show_study(summary, report.tables(summary), page, as_json)


@app.command()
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
    show_study(summary, [report.runs_table(summary["runs"])], page, as_json)
    note(f"Runs, for `factcurve fit-law`: {config.out / report.RUNS}")
