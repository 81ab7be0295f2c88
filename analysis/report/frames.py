"""A report's CSV tables as pandas frames."""

from typing import TYPE_CHECKING

from analysis.report.comparison import comparison_csv
from analysis.report.export import csv_tables
from analysis.stats.comparison import Comparison
from analysis.stats.run import Analysis

if TYPE_CHECKING:
    import pandas


def to_frames(result: Analysis | Comparison) -> dict[str, "pandas.DataFrame"]:
    """Return tidy tables under the names of their CSV files. One that the log has no data for is empty."""
    import pandas

    tables = comparison_csv(result) if isinstance(result, Comparison) else csv_tables(result)
    return {name: pandas.DataFrame(rows) for name, rows in tables.items()}
