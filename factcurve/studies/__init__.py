"""The companion methods. Each subpackage has a config class, and `run(config)`, which returns its report."""

from factcurve.studies.settings import load_study

__all__ = ["load_study"]
