"""Metrics, fits, thresholds, figures and the report. Nothing here imports torch."""
