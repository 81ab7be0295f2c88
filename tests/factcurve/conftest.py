import pytest


@pytest.fixture
def no_figures(monkeypatch):
    """Write reports without their figures, which take most of a small report's time."""
    monkeypatch.setattr("analysis.report.drawing.render", lambda plot: None)
