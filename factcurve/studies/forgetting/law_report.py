"""A fitted law as tables, a figure and a page. No torch."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from analysis.report.types import Extras, Plot, Report, Table
from analysis.report.wording import amount, counted, listed
from factcurve.studies.forgetting.comparison import FOLDS, compare_laws
from factcurve.studies.forgetting.fitting import Fit, Interval, fit_law, fit_object, smallest_p
from factcurve.studies.forgetting.laws import Forgetting, can_predict, places
from factcurve.studies.forgetting.reading import Budget, RunTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _percent(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{100 * value:.3g}%"


def law_tables(found: dict[str, Any]) -> list[Table]:
    """Lay out the object that `fit_object` returns."""

    def span(interval: Interval) -> str:
        return f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "-"

    coefficients = [
        [name, "not identified" if value is None else f"{value:.4g}", span(found["intervals"][name])]
        for name, value in found["coefficients"].items()
    ]
    resampled, far = found["bootstrap"], found["extrapolation"]
    errors = [["mean relative error", _percent(found["mre"])]]
    if resampled["resamples"]:
        spread = " to ".join(map(_percent, resampled["mre_interval"]))
        errors += [
            [
                f"  of the fits to {resampled['resamples']} resamples",
                f"{_percent(resampled['mre'])} ({spread})",
            ],
            ["  on the runs that a resample left out", _percent(resampled["left_out_mre"])],
        ]
    if far:
        errors.append(
            [f"  extrapolating to {counted(far['runs'], 'run')} with {far['held_out']}", _percent(far["mre"])]
        )
    if found["forgetting_error"] is not None:
        errors.append(["error as a share of the rise L - L0", _percent(found["forgetting_error"])])
    errors.append([f"summed Huber loss, delta {found['delta']:g}", f"{found['objective']:.5g}"])
    title = f"The {found['law']} law on {found['runs']} runs: {found['formula']}"
    tables = [
        Table(title, ["coefficient", "value", "95% interval"], coefficients),
        Table("Its errors", ["measure", "value"], errors),
    ]
    if "smallest_p" in found:
        tables.append(
            Table(
                "The smallest p that keeps forgetting within the budget",
                ["params", "tokens", "budget, nats", "p", "95% interval", "status"],
                [_budget_row(row) for row in found["smallest_p"]],
            )
        )
    if "comparison" in found:
        tables.append(
            Table(
                "Mean relative errors, against the forgetting law's",
                ["law", "fitted", "cross-validated", "minus forgetting's", "95% interval", "verdict"],
                [_comparison_row(row) for row in found["comparison"]],
                f"`rival + L0` adds each run's base loss to the rival. Cross-validation has up to {FOLDS} folds.",
            )
        )
    return tables


def _comparison_row(row: dict[str, Any]) -> list[str]:
    errors = [_percent(row[key]) for key in ("mre", "cross_validated_mre", "difference")]
    return [
        row["law"],
        *errors,
        " to ".join(map(_percent, row["interval"] or ())) or "-",
        row["verdict"] or "-",
    ]


def _verdicts(comparison: list[dict[str, Any]]) -> list[str]:
    sentences = {
        "worse": "In cross-validation, the forgetting law predicts better than {}.",
        "better": "In cross-validation, the forgetting law predicts worse than {}.",
        "undecided": "Cross-validation cannot tell the forgetting law from {}.",
    }
    return [
        sentence.format(listed(laws))
        for verdict, sentence in sentences.items()
        if (laws := [f"`{row['law']}`" for row in comparison if row["verdict"] == verdict])
    ]


def _budget_row(row: dict[str, Any]) -> list[str]:
    ends = ["over 100%" if end > 1 else _percent(end) for end in row["interval"] or ()]
    sizes = [amount(row["params"]), amount(row["tokens"]), f"{row['budget']:.3g}"]
    return [*sizes, _percent(row["p"]), " to ".join(ends) or "-", row["status"]]


def law_plot(fit: Fit, name: str) -> Plot:
    caption = (
        f"The {fit.law.name} law. Left: runs as points, the fit as lines. Right: each run's relative error."
    )
    return Plot(name, caption, partial(_draw, fit))


def law_report(
    law: str, table: RunTable, source: Path, delta: float, resamples: int, seed: int, budget: Budget | None
) -> Report:
    fit = fit_law(law, table.runs, delta, resamples, seed)
    found: dict[str, Any] = fit_object(fit) | {
        "columns": table.columns,
        "warnings": table.warnings + fit.warnings,
    }
    if budget:
        found["smallest_p"] = smallest_p(fit, *budget)
    if law == "rival":
        found["comparison"] = compare_laws(table.runs, delta, seed)
    columns = {name: getattr(fit.runs, name) for name in table.columns} | {"predicted": fit.predicted}
    rows = [{name: float(c[row]) for name, c in columns.items()} for row in range(len(fit.runs))]
    values = [f"{name} = {value:.4g}" for name, value in found["coefficients"].items() if value is not None]
    return Report(
        f"The {law} law",
        str(source),
        data=found,
        tables=law_tables(found),
        findings=[
            ", with ".join([fit.law.formula, ", ".join(values) or "no coefficient identified"]) + ".",
            f"Its mean relative error is {_percent(found['mre'])}.",
            *_verdicts(found.get("comparison", [])),
        ],
        warnings=found["warnings"],
        extras=lambda: Extras({"Fit": law_tables(found)}, [law_plot(fit, "law")], {"predictions": rows}),
        settings={"columns": table.columns, "delta": delta},
    )


def _draw(fit: Fit) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    from analysis.report.drawing import GREY, PALETTE, WIDTH, log_x

    runs, is_forgetting = fit.runs, isinstance(fit.law, Forgetting)
    sizes, fractions = np.unique(runs.params).tolist(), np.unique(runs.p).tolist()
    shades = PALETTE if len(sizes) <= len(PALETTE) else colormaps["viridis"](np.linspace(0, 0.9, len(sizes)))
    colours: dict[float, Any] = dict(zip(sizes, shades, strict=False))
    markers = {p: "os^vDPX*"[number % 8] for number, p in enumerate(fractions)}
    dashes: dict[float, Any] = {p: ("-", "--", ":", "-.")[number % 4] for number, p in enumerate(fractions)}
    figure = Figure((WIDTH, 3.2), layout="constrained")
    curves, errors = figure.subplots(1, 2, width_ratios=[3, 2])
    for size, p in sorted(set(zip(runs.params.tolist(), runs.p.tolist(), strict=True))):
        own = runs[(runs.params == size) & (runs.p == p)]
        style: dict[str, Any] = {"color": colours[size], "marker": markers[p], "linestyle": "none"}
        curves.plot(own.tokens, own.loss - own.base_loss if is_forgetting else own.loss, **style)
        errors.plot(own.tokens, 100 * (fit.law.predict(fit.theta, own) / own.loss - 1), **style)
        line = places(size, np.geomspace(own.tokens.min(), own.tokens.max(), 50), p)
        if len(own) > 1 and can_predict(fit.law, runs, line):
            curves.plot(
                line.tokens, fit.law.predict(fit.theta, line), color=colours[size], linestyle=dashes[p]
            )
    curves.set(xlabel="tokens", ylabel="rise in pretraining loss, nats" if is_forgetting else "loss")
    errors.set(xlabel="tokens", ylabel="predicted minus observed, % of the loss")
    for panel in (curves, errors):
        log_x(panel, runs.tokens.tolist())
    errors.axhline(0, color=GREY, linewidth=0.6, zorder=0)
    shown = sizes[:: -(-len(sizes) // 8)]
    legend = [
        (f"N = {amount(size)}", Line2D([], [], color=colours[size], marker="o", linestyle="none"))
        for size in shown
    ]
    if fit.law.uses_p:
        legend += [
            (f"p = {p:g}", Line2D([], [], color=GREY, marker=markers[p], linestyle=dashes[p]))
            for p in fractions[:8]
        ]
    figure.legend(
        [line for _, line in legend], [name for name, _ in legend], loc="outside upper center", ncols=6
    )
    return figure
