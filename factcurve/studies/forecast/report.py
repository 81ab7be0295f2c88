"""The study's summary, findings, tables, figures and CSV files."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from analysis.report.charts import forest
from analysis.report.palette import GREY, PALETTE, styles
from analysis.report.types import Chart, Extras, Line, Plot, Report, Row, Table
from analysis.stats.estimates import Estimate, student
from factcurve.studies.forecast.config import METHODS, ForecastConfig
from factcurve.studies.forecast.experiment import Outcome
from factcurve.studies.forecast.measures import by_error, mean_and_error, measure
from factcurve.studies.forecast.saved import FORECASTER
from factcurve_core.files import replacing

MATRIX, MATRIX_VERSION = "matrix.npz", 1
_FEW_ERRORS, _FEW_FIXED, _MANY_BROKEN = 10, 0.8, 0.1


def study_report(config: ForecastConfig, outcome: Outcome) -> Report:
    summary = summarise(config, outcome)
    settings = config.model_dump(mode="json", exclude={"upstream"}, exclude_none=True)
    for number, source in enumerate(config.upstream):
        settings[f"upstream {number}"] = source.model_dump(mode="json", exclude_none=True)
    return Report(
        "Forecasting forgetting",
        str(config.out),
        findings=_findings(config, summary),
        data=summary,
        tables=_tables(summary),
        extras=partial(_extras, outcome, summary),
        warnings=summary["warnings"],
        settings=settings,
    )


def _extras(outcome: Outcome, summary: Row) -> Extras:
    plots = [
        Plot("f1", "F1 on held-out errors, with 95% confidence intervals.", partial(_f1_chart, summary)),
        Plot(
            "matrix",
            "The forgetting matrix, summed over errors. The higher the curve, the more new corrections break the "
            "same examples as the training ones did.",
            partial(_matrix_chart, outcome),
        ),
        Plot(
            "stream",
            "Upstream answers lost as errors are corrected in turn.",
            partial(_stream_chart, outcome),
        ),
    ]
    csv = {
        "forecasters": summary["forecasters"],
        "replay": summary["replay"],
        "errors": list(_error_rows(outcome)),
        "upstream": list(_upstream_rows(outcome)),
    }
    return Extras({"Forecasts and replay": _tables(summary)}, plots, csv)


# The summary


def summarise(config: ForecastConfig, outcome: Outcome) -> Row:
    """Return what `study forecast --json` prints."""
    forgotten = outcome.truth[outcome.training :]  # (held-out errors, upstream examples)
    seconds = outcome.seconds
    summary: Row = {
        "format_version": 1,
        "upstream": outcome.upstream_total,
        "upstream_right": len(outcome.upstream),
        "training_errors": outcome.training,
        "held_out_errors": len(forgotten),
        "scored_errors": int(forgotten.any(1).sum()),
        "positive_share": float(forgotten.mean()),
        "edit_success": float(outcome.fixed.mean()),
        "flag_all_f1": measure(np.ones_like(forgotten), forgotten)["f1"],
        "seconds": {
            "fix": seconds["fix"],
            "inference": seconds["inference"],
            "cached_inference": seconds["judging"] if config.fix.weights == "head" else None,
        },
        "representation": "finetuned" if config.forecasters.finetune else "frozen",
        "forecasters": list(_forecaster_rows(outcome)),
        "replay": list(_replay_rows(outcome)),
        "forecaster": str(config.out / FORECASTER),
    }
    return summary | {"warnings": _warnings(summary)}


def _f1_by_error(outcome: Outcome) -> dict[str, np.ndarray]:
    """Return each forecaster's (held-out errors,) F1, which is NaN for an error that broke nothing."""
    forgotten = outcome.truth[outcome.training :]
    return {m: by_error(scores >= cut, forgotten)[:, 2] for m, (scores, cut) in outcome.forecasts.items()}


def _paired(name: str, values: Mapping[str, np.ndarray], method: str, baseline: str) -> Row:
    """The mean difference from the baseline on the same errors. Errors differ far more than methods do."""
    mean = error = np.nan
    if method != baseline and baseline in values:
        mean, error = mean_and_error(values[method] - values[baseline])
    return {name: mean, f"{name}_error": error}


def _forecaster_rows(outcome: Outcome) -> Iterator[Row]:
    f1, seconds = _f1_by_error(outcome), outcome.seconds
    for method, (scores, cut) in outcome.forecasts.items():
        yield {
            "method": method,
            **measure(scores >= cut, outcome.truth[outcome.training :]),
            "seconds": seconds[method],
            "cost_ratio": seconds[method] / max(seconds["inference"], 1e-9),
            **_paired("f1_minus_threshold", f1, method, "threshold"),
        }


def _em_drops(outcome: Outcome, right: list[int]) -> np.ndarray:
    """Return (before - after) / before, from counts of the upstream examples that are right afterwards."""
    return 1 - np.array(right, float) / len(outcome.upstream)


def _mean(values: list[bool]) -> float:
    return float(np.mean(values)) if values else np.nan


def _replay_rows(outcome: Outcome) -> Iterator[Row]:
    drops = {m: _em_drops(outcome, [fix["right"] for fix in fixes]) for m, fixes in outcome.single.items()}
    no_stream: Row = {"fixed": [], "fixed_at_end": [], "right": [np.nan]}
    for method in dict.fromkeys([*outcome.single, *outcome.stream]):
        single, stream = outcome.single.get(method, []), outcome.stream.get(method) or no_stream
        drop, error = mean_and_error(drops.get(method, np.zeros(0)))
        yield {
            "method": method,
            "single_errors": len(single),
            "single_edit_success": _mean([fix["fixed"] for fix in single]),
            "single_em_drop": drop,
            "single_em_drop_error": error,
            **_paired("single_em_drop_minus_random", drops, method, "random"),
            "stream_errors": len(stream["fixed"]),
            "stream_edit_success": _mean(stream["fixed"]),
            "stream_edit_success_at_end": _mean(stream["fixed_at_end"]),
            "stream_em_drop": float(_em_drops(outcome, stream["right"])[-1]),
        }


def _warnings(summary: Row) -> list[str]:
    scored, fixed, broken = summary["scored_errors"], summary["edit_success"], summary["positive_share"]
    warnings = []
    if scored < _FEW_ERRORS:
        warnings.append(
            f"Only {scored} held-out errors broke anything, so F1 is very uncertain. Give more errors."
        )
    if fixed < _FEW_FIXED:
        warnings.append(
            f"Only {fixed:.0%} of the corrections made the model answer right. A higher `fix.lr` or "
            "more `fix.steps` would fix more, and break more. `near_misses` keeps the errors that are easiest to fix."
        )
    if broken > _MANY_BROKEN:
        warnings.append(
            f"A correction breaks {broken:.0%} of the examples. Jin and Ren's break a few percent at most, so F1 "
            "is not comparable with theirs, and random replay meets many broken examples by chance. "
            "Lower `fix.lr`, and set `near_misses` if corrections then fail."
        )
    return warnings


# Findings and tables


def _percent(value: float, error: float = np.nan) -> str:
    if np.isnan(value):
        return "-"
    if np.isnan(error):
        return f"{100 * value:.1f}"
    return f"{100 * value:.1f} ± {100 * error:.1f}"


def _t_interval(row: Row, key: str, errors: int) -> Estimate:
    half = float(student(errors - 1)) * row[f"{key}_error"]
    return Estimate(row[key], row[key] - half, row[key] + half)


def _findings(config: ForecastConfig, summary: Row) -> list[str]:
    kind = "corrections of near misses" if config.near_misses else "corrections"
    corrections = summary["training_errors"] + summary["held_out_errors"]
    findings = [
        f"The model gets {summary['upstream_right']:,} of {summary['upstream']:,} upstream examples right. "
        f"A held-out correction breaks {summary['positive_share']:.1%} of those, on average.",
        f"{summary['edit_success']:.0%} of the {corrections} {kind} succeed.",
    ]
    if not summary["scored_errors"]:
        return findings
    # An F1 says little alone: where much breaks, even flagging everything scores high.
    best = max(summary["forecasters"], key=lambda row: row["f1"])
    sentence = (
        f"The highest F1 is that of {best['method']}: {_percent(best['f1'], best['f1_error'])}, "
        f"where flagging everything gives {_percent(summary['flag_all_f1'])}."
    )
    lead = _t_interval(best, "f1_minus_threshold", summary["scored_errors"])
    if lead.positive is False:
        sentence += " It cannot be told from threshold."
    return [*findings, sentence]


def _tables(summary: Row) -> list[Table]:
    tables = [_forecasts_table(summary)]
    if summary["replay"]:
        tables.append(_replay_table(summary["replay"]))
    return tables


def _forecasts_table(summary: Row) -> Table:
    rows = [
        {
            "forecaster": row["method"],
            "precision": _percent(row["precision"]),
            "recall": _percent(row["recall"]),
            "F1": _percent(row["f1"], row["f1_error"]),
            "minus threshold": _percent(row["f1_minus_threshold"], row["f1_minus_threshold_error"]),
            "pooled F1": _percent(row["pooled_f1"]),
            "flagged": _percent(row["flagged_share"]),
            "ms per error": f"{1000 * row['seconds']:.1f}",
            "of inference": _percent(row["cost_ratio"]),
        }
        for row in summary["forecasters"]
    ]
    seconds = summary["seconds"]
    inference = f"{seconds['inference']:.2g} s an error"
    if seconds["cached_inference"] is not None:
        inference += f" ({seconds['cached_inference']:.2g} s on cached states)"
    return Table(
        f"Forecasts for {summary['held_out_errors']} held-out errors and {summary['upstream_right']:,} upstream "
        f"examples, in percent. {summary['positive_share']:.1%} of the pairs are forgotten",
        list(rows[0]),
        [list(row.values()) for row in rows],
        f"Means (± standard error) over the {summary['scored_errors']} errors that broke something. Flagging all "
        f"gives F1 {_percent(summary['flag_all_f1'])}. Rerunning inference takes {inference}. "
        f"It and the logit forecasters also need the fix, which takes {seconds['fix']:.2g} s. "
        f"The language model under `representation` is {summary['representation']}.",
    )


def _replay_table(replay: list[Row]) -> Table:
    rows = [
        {
            "replaying": row["method"],
            "edit success": _percent(row["single_edit_success"]),
            "EM drop": _percent(row["single_em_drop"], row["single_em_drop_error"]),
            "minus random": _percent(
                row["single_em_drop_minus_random"], row["single_em_drop_minus_random_error"]
            ),
            "stream: edit success": _percent(row["stream_edit_success"]),
            "still right at its end": _percent(row["stream_edit_success_at_end"]),
            "its EM drop": _percent(row["stream_em_drop"]),
        }
        for row in replay
    ]
    return Table(
        f"Replay in percent: {replay[0]['single_errors']} single errors, and a stream of {replay[0]['stream_errors']}",
        list(rows[0]),
        [list(row.values()) for row in rows],
        "EM drop is (before − after) / before, of exact match on the upstream examples. "
        "Differences are paired by error.",
    )


# Figures


def _f1_chart(summary: Row) -> Chart | None:
    title, rows = "Forecasts for held-out errors", summary["forecasters"]
    cells = [(title, row["method"], "", _t_interval(row, "f1", summary["scored_errors"])) for row in rows]
    chart = forest(cells, "F1", percent=True)
    if chart is None:  # no held-out error broke anything
        return None
    top_to_bottom = [-0.5, len(rows) - 0.5]
    floor = Line("", top_to_bottom, [summary["flag_all_f1"]] * 2, GREY, dash=":", role="flagging everything")
    return chart._replace(panels={title: [*chart.panels[title], floor]}, limits=(0, 1.02))


def _matrix_chart(outcome: Outcome) -> Chart | None:
    # How many errors broke each example. Both are (upstream examples,).
    in_training = outcome.truth[: outcome.training].sum(0)
    held_out = outcome.truth[outcome.training :].sum(0)
    if not held_out.any():
        return None
    order = np.argsort(-in_training, kind="stable")
    covered = np.append(0, held_out[order].cumsum()) / held_out.sum()
    lines = [
        Line("most often broken in training first", np.arange(len(covered)), covered, PALETTE[0]),
        Line("", [0, len(order)], [0, 1], GREY, dash=":", role="in random order"),
    ]
    return Chart(
        {"What held-out corrections break": lines},
        "upstream examples",
        "share of the forgotten pairs",
        percent=True,
    )


def _stream_chart(outcome: Outcome) -> Chart | None:
    if not outcome.stream:
        return None
    style, lines = styles(outcome.stream), []
    for method, stream in outcome.stream.items():
        drops = np.append(0, _em_drops(outcome, stream["right"]))
        dash = "-" if method in METHODS else "--"  # the baselines are dashed
        lines.append(Line(method, np.arange(len(drops)), drops, dash=dash, **style[method]))
    return Chart({"A stream, by what is replayed": lines}, "errors corrected", "EM drop", percent=True)


# Files


def write_matrix(out: Path, outcome: Outcome) -> None:
    arrays: dict[str, Any] = {
        "format_version": MATRIX_VERSION,
        "forgotten": outcome.truth,
        "training_errors": outcome.training,
    }
    for method, (scores, _) in outcome.forecasts.items():
        arrays[f"scores.{method}"] = scores
    with replacing(out / MATRIX) as scratch, open(scratch, "wb") as file:
        np.savez_compressed(file, **arrays)


def _error_rows(outcome: Outcome) -> Iterator[Row]:
    f1 = _f1_by_error(outcome)
    for number, error in enumerate(outcome.errors):
        is_held_out = number >= outcome.training
        row: Row = {
            "error": number,
            "split": "held out" if is_held_out else "training",
            "prompt": error.prompt,
            "answer": error.answer,
            "fixed": bool(outcome.fixed[number]),
            "broke": int(outcome.truth[number].sum()),
        }
        for method, values in f1.items():
            row[f"f1_{method}"] = float(values[number - outcome.training]) if is_held_out else None
        yield row


def _upstream_rows(outcome: Outcome) -> Iterator[Row]:
    for number, example in enumerate(outcome.upstream):
        yield {
            "example": number,
            "prompt": example.prompt,
            "answer": example.answer,
            "broken_in_training": int(outcome.truth[: outcome.training, number].sum()),
            "broken_held_out": int(outcome.truth[outcome.training :, number].sum()),
        }
