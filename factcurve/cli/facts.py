"""The `facts` commands."""

import typer

app = typer.Typer(no_args_is_help=True, help="Generate and audit datasets of facts.")
