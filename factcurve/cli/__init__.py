"""The `factcurve` command. Commands import their heavy dependencies only when they run."""

import errno
import io
import logging
import os
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from factcurve.cli import analyze, doctor, facts, fit_law, plan, score, splice, study, sweep, trace, training
from factcurve.cli.output import note, only_json_on_stdout, warn, warned
from factcurve.recipes import fetch_hint
from factcurve_core.errors import InputError, RunStopped

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may hold an API key
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (training, plan, sweep, doctor, score, splice, trace, analyze, fit_law):
    app.add_typer(commands.app)
app.add_typer(facts.app, name="facts")
app.add_typer(study.app, name="study")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("factcurve"))
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure how language models learn and forget facts during training."""


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            warn(record.getMessage())
        else:
            note(record.getMessage())


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one message and exit code 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0].startswith("--local_rank="):  # DeepSpeed's launcher also sets LOCAL_RANK
        arguments = arguments[1:]
    warned.clear()
    logger = logging.getLogger("factcurve")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # batch jobs often run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with only_json_on_stdout() if "--json" in arguments else nullcontext():
            app([word for word in arguments if word != "--debug"], prog_name="factcurve")
    except RunStopped as stop:
        note(f"stopped: {stop}", "red")
        sys.exit(stop.exit_code)
    except (InputError, OSError) as error:
        if "--debug" in arguments:
            raise
        message = f"{error}{fetch_hint(error)}"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = (
                f"the disk is full ({error.strerror}). Free some space, then run the same command again."
            )
        note(f"error: {message}", "red")
        sys.exit(2)
