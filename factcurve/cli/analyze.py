"""The commands that read logs."""

from pathlib import Path

import typer

from factcurve.cli.output import note, print_table, warn

app = typer.Typer()


def report_run(log_path: Path, out_dir: Path, window: int | None = None) -> None:
    """Print a finished run's tables and warnings, and write or refresh its report."""
    import analysis
    from analysis.wording import main_tables
    from probes.hdf5 import read_hdf5

    result = analysis.analyze(read_hdf5(log_path), analysis.Settings(window=window))
    for table in main_tables(result):
        print_table(table.columns, table.rows, table.title)
    for warning in result.warnings:
        warn(warning)
    note(f"Report: {analysis.write_report(result, out_dir)}")
