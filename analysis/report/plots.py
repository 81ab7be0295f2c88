"""Which charts a run's report shows, in what order, and with what captions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from analysis.report import charts
from analysis.report.palette import PALETTE
from analysis.report.types import Plot
from analysis.report.wording import Scale
from analysis.stats.run import Analysis
from analysis.threshold.answers import Thresholds
from probes.measures import ACCURACY, LOGPROB, SPECIFIC

CROWDED_ARMS = 12  # past this, a report has fewer figures, and thresholds only if it is given them


def sweep_plot(result: Analysis, thresholds: Thresholds | None) -> Plot:
    caption = "What is left one spacing after the last encounter: measured, and predicted from one arm."
    return Plot("sweep", caption, partial(charts.sweep, result, thresholds))


def run_plots(result: Analysis, thresholds: Thresholds | None, weight_decay: bool) -> list[Plot]:
    """The first shows the verdicts' evidence, or the lead where facts are replaced."""
    measure = result.measure
    other = LOGPROB if measure is ACCURACY else measure  # accuracy's levels have a figure of their own
    few = len(result.arms) <= len(PALETTE)
    bands = "Bars and bands are 95% confidence intervals." if few else "The intervals are in curves.csv."
    plots: dict[str, tuple[str, Callable[[], Any]]] = {
        ACCURACY.name: (
            f"The share of probes whose target is likelier than every wrong choice. {bands}",
            partial(charts.levels, result, ACCURACY),
        ),
        SPECIFIC.name: (
            f"The part of the gain that belongs to the fact: it does not follow other facts' inputs. {bands}",
            partial(charts.gain, result, SPECIFIC),
        ),
        "gain": (
            f"The mean change in {measure.label} since the first step. {bands}",
            partial(charts.gain, result, measure),
        ),
        "lead": (
            f"The new answer's log probability minus the old one's, after the same input. {bands}",
            partial(charts.lead, result),
        ),
        "leakage": (
            f"The share of untaught facts' probes that get a taught fact's answer instead of their own. {bands}",
            partial(charts.leakage, result),
        ),
        "doses": (
            "The final value against the copies of each fact, with 95% confidence intervals and a fitted rising curve.",
            partial(charts.doses, result),
        ),
        "final-gain": (
            f"The {Scale.of(result).final_gain}, with 95% confidence intervals.",
            lambda: None if few else charts.final_gain(result),
        ),
        "levels": (
            f"The mean {other.label} of every arm, with nothing subtracted. {bands}",
            partial(charts.levels, result, other),
        ),
        "effectivity": (
            "The gain from one encounter, with 95% confidence intervals. The controls show what noise and drift "
            "alone give.",
            partial(charts.effectivity, result),
        ),
        "encounters": (f"The gain from each encounter. {bands}", partial(charts.encounters, result)),
        "retainability-corrected": (
            "The share of the gain that is left, net of drift and of the bias of a maximum.",
            partial(charts.retainability, result, True, weight_decay),
        ),
        "retainability": (
            "The share of the gain that is left, as Chang et al. define it.",
            partial(charts.retainability, result, False, weight_decay),
        ),
        "sweep": sweep_plot(result, thresholds)[1:],
        "loss": ("If the loss on other text moves much, so does every probe.", partial(charts.loss, result)),
        "measurements": (
            "The run's own measurements, each on its own steps.",
            partial(charts.measurements, result),
        ),
    }
    first = ACCURACY.name
    if result.verdicts:
        shown = result.verdicts[0].shown.measure
        if shown.needs == "foils":
            first = SPECIFIC.name
        elif shown.name in plots:
            first = shown.name
        else:
            first = "gain"
    if result.updates:
        first = "lead"
    # With many arms these are slow to draw, and too crowded to read.
    crowded = {SPECIFIC.name, "levels", "effectivity", "encounters", "retainability"}
    left_out = crowded if len(result.arms) > CROWDED_ARMS else set()
    return [
        Plot(name, *plots[name])
        for name in dict.fromkeys([first, *plots])
        if name == first or name not in left_out
    ]
