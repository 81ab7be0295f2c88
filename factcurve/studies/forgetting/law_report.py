"""A fitted law as tables, a figure and a page. No torch."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from analysis.report.palette import GREY, styles
from analysis.report.types import Chart, Extras, Line, Plot, Report, Row, Table
from analysis.report.wording import amount, counted, listed
from factcurve.studies.forgetting.fitting import FOLDS, Fit, compare_laws, fit_law, fit_object, smallest_p
from factcurve.studies.forgetting.laws import Forgetting, can_predict, points_at
from factcurve.studies.forgetting.reading import Budget, RunTable

_MOST_DRAWN = 8  # model sizes, and values of p
_VERDICT_SENTENCES = {  # by the verdict on the rival
    "worse": "In cross-validation, the forgetting law predicts better than {}.",
    "better": "In cross-validation, the forgetting law predicts worse than {}.",
    "undecided": "Cross-validation cannot tell the forgetting law from {}.",
}


def law_report(
    law: str, table: RunTable, source: Path, delta: float, resamples: int, seed: int, budget: Budget | None
) -> Report:
    fit = fit_law(law, table.runs, delta, resamples, seed)
    summary: Row = fit_object(fit)
    summary["columns"] = table.columns
    summary["warnings"] = table.warnings + fit.warnings
    if budget:
        summary["smallest_p"] = smallest_p(fit, *budget)
    if law == "rival":
        summary["comparison"] = compare_laws(table.runs, delta, seed)
    columns = {name: getattr(fit.runs, name) for name in table.columns} | {"predicted": fit.predicted}
    predictions = [
        {name: float(values[run]) for name, values in columns.items()} for run in range(len(fit.runs))
    ]
    tables = law_tables(summary)
    return Report(
        f"The {law} law",
        str(source),
        data=summary,
        tables=tables,
        findings=_findings(summary),
        warnings=summary["warnings"],
        extras=lambda: Extras({"Fit": tables}, [law_plot(fit, "law")], {"predictions": predictions}),
        settings={"columns": table.columns, "delta": delta},
    )


# Findings and tables


def _percent(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{100 * value:.3g}%"


def _findings(summary: Row) -> list[str]:
    values = [f"{name} = {value:.4g}" for name, value in summary["coefficients"].items() if value is not None]
    error = f"Its mean relative error is {_percent(summary['mre'])}."
    if summary["forgetting_error"] is not None:  # most of L is the known L0, which flatters the law
        error += f" It misses the rise L - L0 by {_percent(summary['forgetting_error'])}."
    return [
        f"{summary['formula']}, with {', '.join(values) or 'no coefficient identified'}.",
        error,
        *_verdicts(summary.get("comparison", [])),
    ]


def _verdicts(comparison: list[Row]) -> list[str]:
    sentences = []
    for verdict, sentence in _VERDICT_SENTENCES.items():
        laws = [f"`{row['law']}`" for row in comparison if row["verdict"] == verdict]
        if laws:
            sentences.append(sentence.format(listed(laws)))
    return sentences


def law_tables(summary: Row) -> list[Table]:
    """Lay out the object that `fit_object` returns."""
    tables = [_coefficients_table(summary), _errors_table(summary)]
    if "smallest_p" in summary:
        tables.append(_budget_table(summary["smallest_p"]))
    if "comparison" in summary:
        tables.append(_comparison_table(summary["comparison"]))
    return tables


def _coefficients_table(summary: Row) -> Table:
    rows = []
    for name, value in summary["coefficients"].items():
        if value is None:
            rows.append([name, "not identified", "-"])
        else:
            ends = [f"{end:.4g}" for end in summary["intervals"][name] or ()]
            rows.append([name, f"{value:.4g}", " to ".join(ends) or "-"])
    title = f"The {summary['law']} law on {summary['runs']} runs: {summary['formula']}"
    return Table(title, ["coefficient", "value", "95% interval"], rows)


def _errors_table(summary: Row) -> Table:
    bootstrap, extrapolation = summary["bootstrap"], summary["extrapolation"]
    errors = {"mean relative error": _percent(summary["mre"])}
    if bootstrap["resamples"]:
        spread = " to ".join(map(_percent, bootstrap["mre_interval"]))
        errors[f"  of the fits to {bootstrap['resamples']} resamples"] = (
            f"{_percent(bootstrap['mre'])} ({spread})"
        )
        errors["  on the runs that a resample left out"] = _percent(bootstrap["left_out_mre"])
    if extrapolation:
        held_out = f"{counted(extrapolation['runs'], 'run')} with {extrapolation['held_out']}"
        errors[f"  extrapolating to {held_out}"] = _percent(extrapolation["mre"])
    if summary["forgetting_error"] is not None:
        errors["error as a share of the rise L - L0"] = _percent(summary["forgetting_error"])
    errors[f"summed Huber loss, delta {summary['delta']:g}"] = f"{summary['objective']:.5g}"
    return Table("Its errors", ["measure", "value"], [list(pair) for pair in errors.items()])


def _budget_table(answers: list[Row]) -> Table:
    rows = []
    for answer in answers:
        sizes = [amount(answer["params"]), amount(answer["tokens"]), f"{answer['budget']:.3g}"]
        ends = ["over 100%" if end > 1 else _percent(end) for end in answer["interval"] or ()]
        rows.append([*sizes, _percent(answer["p"]), " to ".join(ends) or "-", answer["status"]])
    return Table(
        "The smallest p that keeps forgetting within the budget",
        ["params", "tokens", "budget, nats", "p", "95% interval", "status"],
        rows,
    )


def _comparison_table(comparison: list[Row]) -> Table:
    rows = []
    for law in comparison:
        errors = [_percent(law[key]) for key in ("mre", "cross_validated_mre", "difference")]
        ends = [_percent(end) for end in law["interval"] or ()]
        rows.append([law["law"], *errors, " to ".join(ends) or "-", law["verdict"] or "-"])
    return Table(
        "Mean relative errors, against the forgetting law's",
        ["law", "fitted", "cross-validated", "minus forgetting's", "95% interval", "verdict"],
        rows,
        f"`rival + L0` adds each run's base loss to the rival. Cross-validation has up to {FOLDS} folds.",
    )


# The figure


def law_plot(fit: Fit, name: str) -> Plot:
    caption = f"The {fit.law.name} law, with runs as points. The last panel has every run's relative error."
    if max(len(np.unique(fit.runs.params)), len(np.unique(fit.runs.p))) > _MOST_DRAWN:
        caption += f" The others show at most {_MOST_DRAWN} model sizes and values of p."
    return Plot(name, caption, partial(_law_chart, fit))


def _evenly_spaced(values: np.ndarray) -> list[float]:
    """Return the distinct values, thinned to as many as a figure can show."""
    distinct = np.unique(values)
    places = np.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_DRAWN)).round().astype(int)
    return distinct[places].tolist()


def _law_chart(fit: Fit) -> Chart:
    """A law with p gets a panel for each model size, and a colour for each p. Others get a colour for each size."""
    law, runs = fit.law, fit.runs
    sizes, fractions = _evenly_spaced(runs.params), _evenly_spaced(runs.p)
    names = {
        (size, p): f"p = {100 * p:g}%" if law.uses_p else f"N = {amount(size)}"
        for size in sizes
        for p in fractions
    }
    style = styles(names.values())
    quantity, observed = "Loss", runs.loss
    if isinstance(law, Forgetting):
        quantity, observed = "Rise in loss", runs.loss - runs.base_loss
    errors = 100 * (fit.predicted / runs.loss - 1)  # (runs,)

    panels = defaultdict(list)
    error_lines = [Line("", [runs.tokens.min(), runs.tokens.max()], [0, 0], GREY, dash=":")]
    undrawn = np.ones(len(runs), bool)
    for (size, p), name in names.items():
        chosen = (runs.params == size) & (runs.p == p)
        if not chosen.any():
            continue
        undrawn &= ~chosen
        tokens = runs.tokens[chosen]
        title = f"{quantity} at N = {amount(size)} (nats)" if law.uses_p else f"{quantity} (nats)"
        panels[title].append(Line(name, tokens, observed[chosen], dash="", **style[name]))
        error_lines.append(Line(name, tokens, errors[chosen], dash="", **style[name]))
        curve = points_at(size, np.geomspace(tokens.min(), tokens.max(), 50), p)
        if len(tokens) > 1 and can_predict(law, runs, curve):
            fitted = law.predict(fit.theta, curve)
            panels[title].append(Line(name, curve.tokens, fitted, style[name]["colour"], role="fitted law"))
    if undrawn.any():
        error_lines.insert(
            0, Line("other runs", runs.tokens[undrawn], errors[undrawn], GREY, marker="o", dash="")
        )
    panels["Fit minus run (% of loss)"] = error_lines

    ticks = np.unique(runs.tokens).tolist()
    return Chart(dict(panels), "tokens", "", log_x=True, ticks=ticks if len(ticks) <= 5 else ())
