"""Metrics, fits, thresholds, figures and the report. Nothing here imports torch."""

from analysis.metrics import analyze
from analysis.report import write_report
from analysis.results import Analysis, Estimate, Group
from analysis.settings import Settings

__all__ = ["Analysis", "Estimate", "Group", "Settings", "analyze", "write_report"]
