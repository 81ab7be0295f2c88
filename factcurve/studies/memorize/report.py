"""The study's findings, tables, figures and CSV files."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analysis.report.charts import forest
from analysis.report.palette import styles
from analysis.report.types import Chart, Extras, Line, Plot, Report, Row, Table
from analysis.report.wording import counted
from analysis.stats.estimates import Estimate
from factcurve.studies.memorize.config import MemorizeConfig
from factcurve.studies.memorize.results import ValueAndBounds, fact_numbers
from factcurve.studies.memorize.units import Outcome
from probes.log.hdf5 import read_hdf5

_METHOD_COLUMNS = (
    "learned",
    "retention",
    "retention_of_learned",
    "difference",
    "logprob",
    "new_stage",
    "new_stage_logprob",
    "held_out",
)


class Curve(NamedTuple):
    """One method's mean log probability of stage 1's answers, through all its stages."""

    steps: np.ndarray  # (scorings,)
    logprob: np.ndarray  # (scorings,)
    stage_ends: list[int]  # the last step of each stage


def study_report(config: MemorizeConfig, outcome: Outcome, summary: Row) -> Report:
    settings = config.model_dump(mode="json", exclude={"methods", "stages"})
    for number, stage in enumerate(config.stages, 1):
        settings[f"stage {number}"] = stage.model_dump_json(exclude_defaults=True)
    for method in config.methods:
        settings[f"method {method.name}"] = method.model_dump_json(exclude_defaults=True, exclude={"name"})
    return Report(
        "Keeping memorized facts",
        str(config.out),
        findings=_findings(summary["methods"]),
        data=summary,
        tables=_tables(summary),
        extras=partial(_extras, config, outcome, summary),
        warnings=summary["warnings"],
        settings=settings,
    )


def _extras(config: MemorizeConfig, outcome: Outcome, summary: Row) -> Extras:
    methods = summary["methods"]
    curves = {method["method"]: _read_curve(Path(method["log"])) for method in methods}
    followed = "all"
    if config.probe.facts and config.probe.facts < methods[0]["stages"][0]["examples"]:
        followed = f"the first {config.probe.facts}"
    plots = [
        Plot(
            "retention",
            "Exact match after the last stage, with 95% confidence intervals over facts.",
            partial(_retention_chart, methods),
        ),
        Plot(
            "curves",
            f"Mean log probability of {followed} of stage 1's answers. "
            "A stage 1 that methods share is drawn once, as the first of them.",
            partial(_curves_chart, methods, curves),
        ),
    ]
    csv = {
        "methods": [_method_row(method) for method in methods],
        "stages": list(_stage_rows(methods)),
        "comparisons": list(_comparison_rows(summary["comparisons"])),
        "measures": list(_measure_rows(methods)),
        "examples": list(_example_rows(outcome)),
        "curves": list(_curve_rows(curves)),
    }
    return Extras({"Methods": _tables(summary), "Stages": [_stages_table(methods)]}, plots, csv)


# Findings and tables


def _percent(share: ValueAndBounds | None, sign: str = "") -> str:
    if share is None:
        return "-"
    return f"{100 * share['value']:{sign}.1f} [{100 * share['low']:.0f}, {100 * share['high']:.0f}]"


def _steps(method: Row) -> str:
    return "+".join(str(stage["steps"]) for stage in method["stages"])


def _retention_sentence(method: Row) -> str:
    """Say "retains" only of what was learned, or an unfinished stage 1 would read as forgetting."""
    name, learned = method["method"], method["learned"]["value"]
    if learned == 0:
        return f"'{name}' learned none of stage 1's examples, so it had nothing to retain."
    if learned == 1:
        return f"'{name}' retains {_percent(method['retention'])} percent of stage 1's examples."
    return (
        f"'{name}' learned {100 * learned:.1f} percent of stage 1's examples, "
        f"and retains {_percent(method['retention_of_learned'])} percent of those."
    )


def _findings(methods: list[Row]) -> list[str]:
    first, *others = methods
    findings = [_retention_sentence(first)]

    by_verdict = defaultdict(list)
    for method in others:
        difference = method["difference"]
        if difference["low"] > 0:
            verdict = "end with more of stage 1's examples right"
        elif difference["high"] < 0:
            verdict = "end with fewer of stage 1's examples right"
        else:
            verdict = "cannot be told from it"
        by_verdict[verdict].append(f"{method['method']} ({100 * difference['value']:+.0f} points)")
    findings += [f"These {verdict}: {', '.join(names)}." for verdict, names in by_verdict.items()]

    # What else can explain a difference: less learned at first, other steps, or less learned later.
    findings += [_retention_sentence(method) for method in others if method["learned"]["value"] < 1]
    other_steps = [f"{m['method']} ({_steps(m)})" for m in others if _steps(m) != _steps(first)]
    if other_steps:
        findings.append(
            f"'{first['method']}' takes {_steps(first)} steps. These take another number, which alone can change "
            f"retention: {', '.join(other_steps)}."
        )
    behind = [m["method"] for m in others if m["new_stage"]["high"] < first["new_stage"]["value"]]
    if behind:
        findings.append(
            f"These score lower on their last stage, so read their retention with that in mind: {', '.join(behind)}."
        )
    return findings


def _tables(summary: Row) -> list[Table]:
    methods = summary["methods"]
    tables = [_methods_table(methods)]
    if summary["comparisons"]:
        tables.append(_comparisons_table(summary["comparisons"]))
    if methods[0]["stages"][0]["probes"]:
        tables.append(_probes_table(methods))
    return tables


def _methods_table(methods: list[Row]) -> Table:
    first = methods[0]
    columns = [
        "method",
        "steps",
        "after stage 1",
        "retention",
        f"minus '{first['method']}'",
        "log p",
        "new stage",
    ]
    rows = [
        [
            method["method"],
            _steps(method),
            f"{100 * method['learned']['value']:.1f}",
            _percent(method["retention"]),
            _percent(method["difference"], "+"),
            f"{method['logprob']['value']:.2f}",
            _percent(method["new_stage"]),
        ]
        for method in methods
    ]
    sizes = first["stages"][0]["on_stages"][0]
    measured = counted(sizes["facts"], "fact")
    if sizes["examples"] > sizes["facts"]:
        measured = f"{sizes['examples']} examples of {measured}"
    note = (
        f"Retention and log p, the mean log probability of an answer's token, are of stage 1's {measured} after the "
        "last stage. `new stage` is on the last stage's own training examples. "
    )
    if any(method["held_out"] for method in methods):
        columns.append("held out")
        for row, method in zip(rows, methods, strict=True):
            row.append(_percent(method["held_out"]))
        note += "`held out` is on others from their source. "
    note += "The intervals do not cover another seed, and are not corrected for multiple comparisons."
    return Table("Exact match in percent, with 95% confidence intervals over facts", columns, rows, note)


def _differences(comparison: Row) -> dict[str, ValueAndBounds]:
    return {"retention": comparison["retention"]} | comparison["probes"]


def _comparisons_table(comparisons: list[Row]) -> Table:
    rows = []
    for comparison in comparisons:
        cells = [_percent(difference, "+") for difference in _differences(comparison).values()]
        rows.append([comparison["method"], comparison["against"], *cells])
    return Table(
        "One method minus another after the last stage, in points of exact match, with 95% confidence intervals",
        ["method", "minus", *_differences(comparisons[0])],
        rows,
        "The differences are paired by fact.",
    )


def _probes_table(methods: list[Row]) -> Table:
    names = methods[0]["stages"][0]["probes"]

    def change(method: Row, name: str) -> str:
        before, after = method["stages"][0]["probes"][name], method["stages"][-1]["probes"][name]
        right = f"{100 * before['exact_match']['value']:.0f} → {100 * after['exact_match']['value']:.0f}"
        return f"{right} ({before['logprob']['value']:.1f} → {after['logprob']['value']:.1f})"

    note = "No stage trains on these forms."
    if "selective recall" in names:
        note += (
            " A model that gives either key's value, whichever is asked for, gets 50% on selective recall."
        )
    return Table(
        "Stage 1's facts asked for in other ways: exact match (log p) after stage 1 → after the last stage",
        ["method", *names],
        [[method["method"], *(change(method, name) for name in names)] for method in methods],
        note,
    )


def _stages_table(methods: list[Row]) -> Table:
    keys = ("method", "stage", "examples", "known", "replayed", "mixed", "steps", "stopped_by")
    return Table(
        "What each stage trained on",
        ["method", "stage", "examples", "known, left out", "replayed", "mixed in", "steps", "stopped by"],
        [[str(row[key]) for key in keys] for row in _stage_rows(methods)],
    )


# Figures


def _read_curve(path: Path) -> Curve:
    log = read_hdf5(path, "target", "mean")
    return Curve(log.steps, log.logprob.mean(1, dtype=np.float64), log.meta["stage_ends"])


def _retention_chart(methods: list[Row]) -> Chart | None:
    titles = {"retention": "Stage 1's examples", "new_stage": "The last stage's examples"}
    cells = []
    for key, title in titles.items():
        for method in methods:
            share = method[key]
            cells.append((title, method["method"], "", Estimate(share["value"], share["low"], share["high"])))
    return forest(cells, "exact match", percent=True)


def _curves_chart(methods: list[Row], curves: dict[str, Curve]) -> Chart:
    style = styles(curves)
    dashes = cycle(("-", "--", ":", "-."))  # with many methods, colours alone are too alike
    for name, dash in zip(style, dashes, strict=False):
        style[name]["dash"] = dash
    first_stages: dict[str, Line] = {}  # by unit
    later_stages = []
    for method in methods:
        name = method["method"]
        steps, logprob, stage_ends = curves[name]
        first = steps <= stage_ends[0]
        first_stages.setdefault(
            method["stages"][0]["unit"], Line(name, steps[first], logprob[first], **style[name])
        )
        # Start these together, since stage 1 differs in length between methods.
        later, since = steps >= stage_ends[0], steps - stage_ends[0]
        later_stages.append(Line(name, since[later], logprob[later], **style[name]))
        colour, height = style[name]["colour"], [logprob[later].min(), logprob[later].max()]
        for end in np.subtract(stage_ends[1:-1], stage_ends[0]):
            later_stages.append(Line(name, [end, end], height, colour, dash=":", role="end of a stage"))
    panels = {"Stage 1": list(first_stages.values()), "After stage 1": later_stages}
    return Chart(panels, "steps", "log probability (nats per token)")


# CSV files


def _columns(name: str, estimate: ValueAndBounds | None) -> Row:
    names = (name, f"{name}_low", f"{name}_high")
    if estimate is None:
        return dict.fromkeys(names)
    return dict(zip(names, (estimate["value"], estimate["low"], estimate["high"]), strict=True))


def _method_row(method: Row) -> Row:
    row = {"method": method["method"]}
    for key in _METHOD_COLUMNS:
        row |= _columns(key, method[key])
    return row


def _stage_rows(methods: list[Row]) -> Iterator[Row]:
    nested = ("on_stages", "probes", "held_out")
    for method in methods:
        for stage in method["stages"]:
            yield {"method": method["method"]} | {key: stage[key] for key in stage if key not in nested}


def _comparison_rows(comparisons: list[Row]) -> Iterator[Row]:
    for comparison in comparisons:
        for name, difference in _differences(comparison).items():
            row = {"method": comparison["method"], "against": comparison["against"], "on": name}
            yield row | _columns("difference", difference)


def _measure_rows(methods: list[Row]) -> Iterator[Row]:
    for method in methods:
        for stage in method["stages"]:
            by_set = {f"stage {number}": measures for number, measures in enumerate(stage["on_stages"], 1)}
            by_set |= stage["probes"]
            if stage["held_out"]:
                by_set["held out"] = stage["held_out"]
            for name, measures in by_set.items():
                yield {
                    "method": method["method"],
                    "after_stage": stage["stage"],
                    "on": name,
                    "examples": measures["examples"],
                    **_columns("exact_match", measures["exact_match"]),
                    **_columns("logprob", measures["logprob"]),
                    "facts": measures["facts"],
                }


def _example_rows(outcome: Outcome) -> Iterator[Row]:
    for name, last in outcome.methods.items():
        for unit in last.history:
            after_its_stage = outcome.results[unit.name]["stages"][unit.number - 1]
            at_the_end = outcome.results[last.name]["stages"][unit.number - 1]
            facts = fact_numbers(unit.items)
            for number, example in enumerate(unit.examples):
                yield {
                    "method": name,
                    "stage": unit.number,
                    "example": number,
                    "prompt": example.prompt,
                    "answer": example.answer,
                    "learned": int(after_its_stage["right"][number]),
                    "right": int(at_the_end["right"][number]),
                    "logprob": at_the_end["logprob"][number],
                    "fact": facts[number],
                }


def _curve_rows(curves: dict[str, Curve]) -> Iterator[Row]:
    for name, curve in curves.items():
        for step, logprob in zip(curve.steps.tolist(), curve.logprob.tolist(), strict=True):
            stage = 1 + int(np.searchsorted(curve.stage_ends, step))
            yield {"method": name, "step": step, "stage": stage, "logprob": logprob}
