"""The `doctor` command."""

import logging
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from factcurve.cli.output import JsonFlag, note, print_json, print_table, say
from factcurve.cli.training import ConfigFile, Overrides

if TYPE_CHECKING:
    from injection.doctor.trial import Diagnosis, Speed

app = typer.Typer()


@app.command()
def doctor(
    config: ConfigFile,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=2, max=100, help="How many steps to make.")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Check and time a few steps of a run on this hardware. Launch it as you would `run`. Exits 1 on a failure."""
    from injection.config_file import load_config

    settings = load_config(config, overrides or [])
    rank = os.environ.get("RANK", "0")
    if rank != "0":
        logging.getLogger("factcurve").setLevel(logging.ERROR)

    from injection.doctor.trial import diagnose

    diagnosis = diagnose(settings, steps)
    if rank == "0":
        if as_json:
            _print_json(diagnosis)
        else:
            _print(diagnosis)
    elif not diagnosis.speed:  # it may have stopped this rank alone
        note(f"rank {rank}: {diagnosis.checks[-1].detail}", "red")
    # Once one rank fails a launcher kills the others, and rank 0 may not have printed yet.
    if not diagnosis.passed and (rank == "0" or not diagnosis.speed):
        raise typer.Exit(1)


def _print_json(diagnosis: "Diagnosis") -> None:
    values = {"passed": diagnosis.passed, "checks": list(map(asdict, diagnosis.checks))}
    speed = diagnosis.speed
    if speed:
        values |= asdict(speed)
        values |= {"scoring_share": speed.scoring_share, "projected_seconds": speed.projected_seconds}
    print_json(values)


def _print(diagnosis: "Diagnosis") -> None:
    rows = [[check.name, "ok" if check.passed else "FAILED", check.detail] for check in diagnosis.checks]
    print_table(["check", "result", "detail"], rows)
    if diagnosis.speed:
        _print_speed(diagnosis.speed)
    failed = [check.name for check in diagnosis.checks if not check.passed]
    say(f"Failed: {', '.join(failed)}. Do not start the run yet." if failed else "All checks passed.")


def _print_speed(speed: "Speed") -> None:
    rows = [
        [part, _duration(speed.seconds[part]), f"{count:,}", _duration(speed.seconds[part] * count)]
        for part, count in speed.counts.items()
    ]
    print_table(["part", "each", "times", "whole run"], rows)
    say(f"Device: {speed.ranks} × {speed.device}")
    if speed.peak_memory:
        holder = "process" if speed.device == "cpu" else "GPU"
        say(f"Peak memory: {speed.peak_memory / 1e9:.1f} GB per {holder}")
    say(f"Training: {speed.tokens_per_second:,.0f} tokens per second")
    say(f"Scoring: {speed.scoring_share:.0%} of the time")
    say(f"Projected time: {_duration(speed.projected_seconds)}, without loading and preparing the corpus")


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 90:
        return f"{seconds / 60:.1f} min"
    if seconds >= 10:
        return f"{seconds:.1f} s"
    return f"{seconds:.3f} s"
