"""Metrics, fits, thresholds, figures and the report. Nothing here imports torch."""

from analysis.report import figures
from analysis.report.builders import write_report
from analysis.result import analyze, to_frames
from analysis.stats.comparison import Comparison, compare
from analysis.stats.estimates import Estimate
from analysis.stats.replies import example_replies
from analysis.stats.results import Group
from analysis.stats.run import Analysis
from analysis.stats.settings import Settings
from analysis.threshold.answers import Thresholds, find_thresholds

__all__ = [
    "Analysis",
    "Comparison",
    "Estimate",
    "Group",
    "Settings",
    "Thresholds",
    "analyze",
    "compare",
    "example_replies",
    "figures",
    "find_thresholds",
    "to_frames",
    "write_report",
]
