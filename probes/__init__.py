"""Scoring target spans, and writing and reading the probe log."""

from probes.log import ProbeLog

__all__ = ["ProbeLog"]
