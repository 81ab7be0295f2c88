"""The commands that read logs."""

import typer

app = typer.Typer()
