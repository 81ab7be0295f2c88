"""Writing the report."""

from pathlib import Path

from analysis.export import csv_tables, csv_text
from analysis.results import Analysis
from fictional_knowledge.files import write_text


def write_report(result: Analysis, out_dir: str | Path) -> Path:
    for name, rows in csv_tables(result).items():
        if rows:
            write_text(Path(out_dir) / name, csv_text(rows))
    return Path(out_dir)
