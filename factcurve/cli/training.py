"""The commands around a run: `demo`, `recipes`, `run` and `export`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli.output import note, print_table, say, show_report, warn
from factcurve.recipes import copy_recipes, fetch_outside_files, shipped_folder
from factcurve_core.errors import InputError

if TYPE_CHECKING:
    from injection.config import RunConfig
    from injection.plan import Plan

app = typer.Typer()

ConfigFile = Annotated[
    Path, typer.Argument(metavar="RUN.yaml", help="The run's settings.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.steps=100. Repeatable."),
]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the log and the report.")] = Path("runs/demo"),
    overrides: Overrides = None,
) -> None:
    """Teach pythia-14m invented biographies, let it forget them, and report. Takes a few minutes on a laptop."""
    from injection.config_file import load_config
    from injection.folder import stored_meta

    recipe, stored = "biographies.yaml", stored_meta(out)
    if stored and Path(stored["config"]["facts"]["path"]).name == "demo-facts.json":
        recipe = "demo.yaml"
        note(
            f"{out} holds a demo on template facts, which goes on. For the one on biographies, give another --out."
        )
    _train(load_config(shipped_folder() / recipe, overrides or [], out=out))


@app.command()
def recipes(
    folder: Annotated[Path, typer.Argument(help="Where to put the copies.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Copy only these recipes, and the files that they need."),
    ] = None,
    fetch: Annotated[
        bool, typer.Option("--fetch", help="Also download the outside files that the recipes read (6 MB).")
    ] = False,
) -> None:
    """Copy the shipped recipes and the demo's facts into a folder, to run or edit. No file is replaced."""
    say(f"Copied to {folder}: {', '.join(copy_recipes(folder, names or (), skip_edited=fetch))}")
    if fetch:
        fetched = fetch_outside_files(folder, names or ())
        say(f"Downloaded to {folder}: {', '.join(fetched)}" if fetched else "Nothing needed downloading.")


@app.command()
def run(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="RUN.yaml|FACTS",
            help="The run's settings, or with --model a file of facts.",
            show_default=False,
        ),
    ],
    model: Annotated[
        str | None, typer.Option(help="Design an experiment on FACTS for this model: a hub id or a folder.")
    ] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder: by default the config's `out`, or runs/FACTS.")
    ] = None,
) -> None:
    """Train with facts injected, log the probes and report. The same command resumes a stopped run."""
    from injection.config_file import load_config

    suffixes = {suffix.lower() for suffix in path.suffixes}
    if model is None:
        if suffixes & {".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"}:
            raise InputError(f"{path} holds facts, so name a model too: --model EleutherAI/pythia-14m")
        _train(load_config(path, overrides or [], out=out))
        return
    if suffixes & {".yaml", ".yml"}:
        raise InputError(f"{path} is a config, which names its model. Use --set model.name={model}")

    from factcurve.experiment import design_run, save_design

    folder = out or Path("runs", path.name.split(".")[0])
    _train(design_run(path, model, folder, overrides or []), once_checked=save_design)


def _train(config: "RunConfig", once_checked: Callable[["RunConfig"], None] | None = None) -> None:
    first_rank = os.environ.get("RANK", "0") == "0"
    if not first_rank:
        logging.getLogger("factcurve").setLevel(logging.ERROR)

    from factcurve.planning import analysis_warnings
    from injection.folder import REPORT
    from injection.runs import run

    def on_plan(plan: "Plan") -> None:
        for warning in analysis_warnings(plan):
            warn(warning)
        if once_checked:
            once_checked(config)

    log = run(config, on_plan=on_plan if first_rank else None)
    if first_rank:
        _report(log, config.out / REPORT, config.analysis.model_dump())


def _report(log: Path, folder: Path, settings: dict[str, Any]) -> None:
    from analysis import Settings, analyze, example_replies
    from analysis.report.builders import run_report
    from probes import read_log

    result = analyze(read_log(log, tokens=False), Settings(**settings))
    show_report(run_report(result), folder=folder)
    example = example_replies(result.log) if result.log else None
    if example:
        rows = [[reply.when, reply.step, reply.text.strip()] for reply in example.replies]
        title = f"\nThe first taught fact: {example.question} … (answer: {example.answer})"
        print_table(["when", "step", "the model's reply"], rows, title)


@app.command()
def export(
    run_folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER", help="A run's `out` folder.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model and its tokenizer.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint to export; the latest by default.")] = None,
) -> None:
    """Save a run's trained model in transformers' format."""
    from injection.export import export_model

    say(f"Saved the model at step {export_model(run_folder, out, step)} to {out}")
