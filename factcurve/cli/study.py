"""The `study` commands. A study imports torch only once its settings have been checked."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli.output import JsonFlag, note, print_json, print_table, say, show_report, warn
from factcurve.cli.training import Overrides

if TYPE_CHECKING:
    from analysis.report.types import Report

app = typer.Typer(no_args_is_help=True, help="Run a companion study from one YAML file.")
StudyFile = Annotated[
    Path, typer.Argument(metavar="STUDY.yaml", help="The study's settings.", show_default=False)
]
StudyOut = Annotated[Path | None, typer.Option(help="The study's folder, in place of the config's `out`.")]


def _show(report: "Report", out: Path, as_json: bool) -> None:
    from factcurve.studies.folder import REPORT

    show_report(report, as_json)
    note(f"Report: {out / REPORT / report.page}")


@app.command()
def memorize(
    path: StudyFile, overrides: Overrides = None, out: StudyOut = None, as_json: JsonFlag = False
) -> None:
    """Memorize facts, train on, and compare what REMIX and its baselines retain. The same command resumes."""
    from factcurve.studies import load_study, memorize

    config = load_study(memorize.MemorizeConfig, path, overrides or [], out)
    _show(memorize.run(config), config.out, as_json)


@app.command()
def forgetting(
    path: StudyFile, overrides: Overrides = None, out: StudyOut = None, as_json: JsonFlag = False
) -> None:
    """Finetune over a grid of models, tokens and pretraining fractions, and write runs.csv. It resumes."""
    from factcurve.studies import forgetting, load_study

    config = load_study(forgetting.ForgettingConfig, path, overrides or [], out)
    _show(forgetting.run(config), config.out, as_json)


@app.command()
def forecast(
    path: StudyFile, overrides: Overrides = None, out: StudyOut = None, as_json: JsonFlag = False
) -> None:
    """Forecast which examples a correction makes the model forget, and replay them. The same command resumes."""
    from factcurve.studies import forecast, load_study

    config = load_study(forecast.ForecastConfig, path, overrides or [], out)
    _show(forecast.run(config), config.out, as_json)


class MethodName(StrEnum):
    threshold = "threshold"
    fixed_logit = "fixed-logit"
    trainable_logit = "trainable-logit"
    representation = "representation"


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

    method_name = method.value if method else None
    forecast = ask(forecaster, question, answer, method_name, model, device, verify)  # type: ignore[arg-type]
    for warning in forecast["warnings"]:
        warn(warning)
    if as_json:
        print_json(forecast)
    else:
        _print_forecast(forecast, top, verify)


def _print_forecast(forecast: dict[str, Any], top: int, verified: bool) -> None:
    examples = forecast["examples"]
    flagged = [example for example in examples if example["flagged"]]
    name = forecast["method"]
    if forecast["held_out_f1"] is not None:
        name += f" (held-out F1 {100 * forecast['held_out_f1']:.1f})"
    say(f"{name} flags {len(flagged):,} of {len(examples):,} examples.")

    columns = ["score", "prompt", "the model's answer"]
    if verified:
        columns.append("broke")
    rows = []
    for example in flagged[:top]:
        row = [f"{example['score']:.3g}", example["prompt"], example["answer"]]
        if verified:
            row.append("yes" if example["forgotten"] else "no")
        rows.append(row)
    if rows:
        print_table(columns, rows)

    if verified:
        broke = sum(example["forgotten"] for example in examples)
        hits = sum(example["forgotten"] for example in flagged)
        verdict = "succeeded" if forecast["fixed"] else "failed"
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
    from factcurve.studies import load_study, select

    config = load_study(select.SelectConfig, path, overrides or [], out)
    _show(select.run(config, evaluate=evaluate), config.out, as_json)
