"""The commands that choose what to replay and what to train on: `study forecast`, `breaks` and `select`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from factcurve.cli.output import JsonFlag, note, print_json, print_table, say, warn
from factcurve.cli.study_shared import StudyFile, StudyOut, show_study
from factcurve.cli.training import Overrides

app = typer.Typer()


class MethodName(StrEnum):
    threshold = "threshold"
    fixed_logit = "fixed-logit"
    trainable_logit = "trainable-logit"
    representation = "representation"


@app.command()
def forecast(
    path: StudyFile, overrides: Overrides = None, out: StudyOut = None, as_json: JsonFlag = False
) -> None:
    """Forecast which examples a correction makes the model forget, and replay them. The same command resumes."""
    from factcurve.studies.forecast.config import ForecastConfig
    from factcurve.studies.sources import load_study

    config = load_study(ForecastConfig, path, overrides or [], out)

    from factcurve.studies.forecast import report, run

    with run.open_folder(config) as folder:
        outcome = run.run_study(config, folder)
        summary = report.summarise(config, outcome)
        page = report.write_report(config, outcome, summary)
    show_study(summary, report.tables(summary), page, as_json)
    note(f"Forecaster, for `factcurve study breaks`: {summary['forecaster']}")


@app.command()
def breaks(
    forecaster: Annotated[
        Path, typer.Argument(metavar="FORECASTER", help="A forecast study's folder, or its forecaster.npz.")
    ],
    question: Annotated[str, typer.Option(help="The question; the study's template is put around it.")],
    answer: Annotated[str, typer.Option(help="The answer that the model is to learn.")],
    method: Annotated[
        MethodName | None, typer.Option(case_sensitive=False, help="By default the best on held-out errors.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many to list. --json gives every example.")] = 20,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also make the correction, and see what breaks.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="The study's model, if it has moved.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Ask a saved forecaster which upstream examples a new correction will break."""
    from factcurve.studies.forecast.saved import ask

    found = ask(forecaster, question, answer, method and method.value, model, device, verify)  # type: ignore[arg-type]
    for warning in found["warnings"]:
        warn(warning)
    if as_json:
        print_json(found)
        return
    rows = found["examples"]
    flagged = [row for row in rows if row["flagged"]]
    f1 = "" if found["held_out_f1"] is None else f" (held-out F1 {100 * found['held_out_f1']:.1f})"
    say(f"{found['method']}{f1} flags {len(flagged):,} of {len(rows):,} examples.")
    if flagged:
        print_table(
            ["score", "prompt", "the model's answer", *["broke"] * verify],
            [
                [f"{r['score']:.3g}", r["prompt"], r["answer"], *["yes" if r["forgotten"] else "no"] * verify]
                for r in flagged[:top]
            ],
        )
    if verify:
        broke, hits = (sum(row["forgotten"] for row in part) for part in (rows, flagged))
        verdict = "succeeded" if found["fixed"] else "failed"
        say(f"The correction {verdict}. It broke {broke:,}, {hits:,} of them flagged.")


@app.command()
def select(
    path: StudyFile,
    evaluate: Annotated[
        bool,
        typer.Option("--evaluate", help="Also train on each selection and baseline, and compare losses."),
    ] = False,
    overrides: Overrides = None,
    out: StudyOut = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a corpus, and write the parts of it to train on. The same command resumes."""
    from factcurve.studies.select.config import SelectConfig
    from factcurve.studies.sources import load_study

    config = load_study(SelectConfig, path, overrides or [], out)

    from factcurve.studies.select import report, run
    from factcurve.studies.select.evaluation import Evaluator
    from injection.models import load_tokenizer

    with run.open_folder(config) as folder:
        tokenizer = load_tokenizer(config.model)
        evaluator = Evaluator(config, tokenizer) if evaluate else None
        survey = run.survey_corpus(config, tokenizer, evaluator.texts if evaluator else ())
        if evaluator:
            evaluator.prepare(survey)
        outcome = run.select(config, folder, survey)
        trained = evaluator.run(folder, outcome) if evaluator else None
        summary = report.summarise(outcome, trained, evaluator.warnings if evaluator else [])
        page = report.write_report(config, outcome, summary)
    show_study(summary, report.tables(summary), page, as_json)
    note(f"Corpora, for `factcurve run`: {config.out / run.SELECTIONS}")
