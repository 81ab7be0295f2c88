"""The commands of the companion studies."""

import typer

app = typer.Typer()
study = typer.Typer(no_args_is_help=True, help="Run a companion study from one YAML file.")
app.add_typer(study, name="study")
