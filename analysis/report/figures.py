"""A report's figures, each as a matplotlib `Figure`. One that the log has no data for raises InputError."""

from dataclasses import replace
from typing import TYPE_CHECKING

from analysis.report import charts
from analysis.report.comparison import comparison_chart
from analysis.report.types import Chart
from analysis.stats.comparison import Comparison
from analysis.stats.run import Analysis
from analysis.threshold.answers import Thresholds
from factcurve_core.errors import InputError
from probes.measures import ACCURACY, measure_named

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _drawn(chart: Chart | None, needs: str) -> "Figure":
    from analysis.report.drawing import chart_figure

    if chart is None:
        raise InputError(f"there is nothing to draw: this figure needs {needs}")
    return chart_figure(chart)


def accuracy(result: Analysis) -> "Figure":
    """Every arm's accuracy against the step, with chance."""
    return _drawn(charts.levels(result, ACCURACY), "probes with choices")


def levels(result: Analysis, measure: str | None = None) -> "Figure":
    """Every arm's mean against the step, in the analysis's measure or another."""
    return _drawn(
        charts.levels(result, measure_named(measure or result.settings.measure)), "a log with that measure"
    )


def gain(result: Analysis, measure: str | None = None) -> "Figure":
    """The injected arms' gain against the step, net of the controls."""
    chart = charts.gain(result, measure_named(measure or result.settings.measure))
    return _drawn(chart, "injected facts, in a log with that measure")


def lead(result: Analysis) -> "Figure":
    """The lead of the new answer over the old, against the step."""
    return _drawn(charts.lead(result), "taught facts that replace others")


def leakage(result: Analysis) -> "Figure":
    """The share of untaught facts' probes that get a taught fact's answer, against the step."""
    return _drawn(charts.leakage(result), "taught and untaught facts, and replies or choices")


def final_gain(result: Analysis) -> "Figure":
    """Each group's gain at the last step."""
    return _drawn(charts.final_gain(result), "injected facts and controls")


def doses(result: Analysis, level: float | None = None) -> "Figure":
    """The final value against the copies of a fact, with the fitted curve and the `level` sought."""
    return _drawn(
        charts.doses(replace(result, level=level)), "arms that differ only in their count of copies"
    )


def effectivity(result: Analysis) -> "Figure":
    """Each group's gain from one encounter."""
    return _drawn(charts.effectivity(result), "injected facts, and a measure other than accuracy")


def encounters(result: Analysis) -> "Figure":
    """The gain from each encounter in turn."""
    return _drawn(charts.encounters(result), "repeated facts, and a measure other than accuracy")


def retainability(result: Analysis, corrected: bool = True, weight_decay: bool = False) -> "Figure":
    """The share of the gain that is left after the last peak, and optionally what weight decay alone leaves."""
    chart = charts.retainability(result, corrected, weight_decay)
    return _drawn(chart, "a retainability curve; the analysis's warnings say why there is none")


def sweep(result: Analysis, thresholds: Thresholds) -> "Figure":
    """The gain left against the spacing of encounters."""
    return _drawn(charts.sweep(result, thresholds), "arms that differ in spacing")


def loss(result: Analysis) -> "Figure":
    """The training loss and the held-out loss."""
    return _drawn(charts.loss(result), "a log with a loss")


def measurements(result: Analysis) -> "Figure":
    """The run's own measurements."""
    return _drawn(charts.measurements(result), "a measurement of at most 7 numbers")


def comparison(runs: Comparison, corrected: bool = True) -> "Figure":
    """Runs side by side."""
    return _drawn(comparison_chart(runs, corrected), "runs with injected facts, and controls if corrected")
