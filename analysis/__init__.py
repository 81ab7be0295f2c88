"""Metrics, fits, thresholds, figures and the report. Nothing here imports torch."""

from analysis.comparison import Comparison, compare
from analysis.metrics import analyze
from analysis.report import write_report
from analysis.results import Analysis, Estimate, Group
from analysis.settings import Settings
from analysis.threshold import Thresholds, find_thresholds

__all__ = [
    "Analysis",
    "Comparison",
    "Estimate",
    "Group",
    "Settings",
    "Thresholds",
    "analyze",
    "compare",
    "find_thresholds",
    "write_report",
]
