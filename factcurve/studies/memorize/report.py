"""The study's tables, figures and page."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from analysis.report.drawing import GREY, PALETTE, WIDTH
from analysis.report.lettering import label
from analysis.report.types import Extras, Plot, Report, Row, Table
from factcurve.studies.memorize.config import MemorizeConfig
from factcurve.studies.memorize.results import ValueAndBounds
from factcurve.studies.memorize.units import Outcome
from probes.log.hdf5 import read_hdf5

_HEADLINE = (
    "learned",
    "retention",
    "retention_of_learned",
    "difference",
    "logprob",
    "new_stage",
    "new_stage_logprob",
    "held_out",
)


def _percent(found: ValueAndBounds | None, sign: str = "") -> str:
    if found is None:
        return "-"
    return f"{100 * found['value']:{sign}.1f} [{100 * found['low']:.0f}, {100 * found['high']:.0f}]"


def _steps(method: Row) -> str:
    return "+".join(str(stage["steps"]) for stage in method["stages"])


def tables(summary: Row) -> list[Table]:
    methods = summary["methods"]
    found = [_methods_table(methods)]
    if summary["comparisons"]:
        found.append(_comparisons_table(summary["comparisons"]))
    if methods[0]["stages"][0]["probes"]:
        found.append(_probes_table(methods))
    return found


def _methods_table(methods: list[Row]) -> Table:
    first = methods[0]
    columns: dict[str, Callable[[Row], str]] = {
        "method": lambda m: m["method"],
        "steps": _steps,
        "after stage 1": lambda m: f"{100 * m['learned']['value']:.1f}",
        "retention": lambda m: _percent(m["retention"]),
        f"minus '{first['method']}'": lambda m: _percent(m["difference"], "+"),
        "log p": lambda m: f"{m['logprob']['value']:.2f}",
        "new stage": lambda m: _percent(m["new_stage"]),
    }
    if any(m["held_out"] for m in methods):
        columns["held out"] = lambda m: _percent(m["held_out"])
    return Table(
        "Exact match in percent, with 95% intervals over examples",
        list(columns),
        [[cell(m) for cell in columns.values()] for m in methods],
        "Retention and log p, the mean log probability of an answer's token, are of stage 1's "
        f"{first['stages'][0]['examples']} facts after the last stage. "
        "`new stage` is on the last stage's own training examples"
        + ", and `held out` on others from their source" * ("held out" in columns)
        + ". The intervals do not cover another seed.",
    )


def _differences(comparison: Row) -> dict[str, ValueAndBounds]:
    return {"retention": comparison["retention"]} | comparison["probes"]


def _comparisons_table(comparisons: list[Row]) -> Table:
    return Table(
        "One method minus another after the last stage, in points of exact match, with 95% intervals",
        ["method", "minus", *_differences(comparisons[0])],
        [
            [c["method"], c["against"], *(_percent(found, "+") for found in _differences(c).values())]
            for c in comparisons
        ],
        "The differences are paired by fact.",
    )


def _probes_table(methods: list[Row]) -> Table:
    names = methods[0]["stages"][0]["probes"]

    def change(method: Row, name: str) -> str:
        ends = [method["stages"][end]["probes"][name] for end in (0, -1)]
        right = " → ".join(f"{100 * end['exact_match']['value']:.0f}" for end in ends)
        return f"{right} ({' → '.join(format(end['logprob']['value'], '.1f') for end in ends)})"

    chance = " A model that gives either key's value, whichever is asked for, gets 50% on selective recall."
    return Table(
        "Stage 1's facts asked for in other ways: exact match (log p) after stage 1 → after the last stage",
        ["method", *names],
        [[m["method"], *(change(m, name) for name in names)] for m in methods],
        "No stage trains on these forms." + chance * ("selective recall" in names),
    )


def study_report(config: MemorizeConfig, outcome: Outcome, summary: Row) -> Report:
    methods = summary["methods"]
    curves = {method["method"]: _curve(Path(method["log"])) for method in methods}
    stages = [_stage_row(method, stage) for method in methods for stage in method["stages"]]
    keys = ("method", "stage", "examples", "known", "replayed", "mixed", "steps", "stopped_by")
    lengths = Table(
        "What each stage trained on",
        ["method", "stage", "examples", "known, left out", "replayed", "mixed in", "steps", "stopped by"],
        [[str(row[key]) for key in keys] for row in stages],
    )
    csv = {
        "methods": [{"method": m["method"], **_columns({key: m[key] for key in _HEADLINE})} for m in methods],
        "stages": stages,
        "comparisons": [
            {"method": c["method"], "against": c["against"], "on": name} | _columns({"difference": found})
            for c in summary["comparisons"]
            for name, found in _differences(c).items()
        ],
        "measures": list(_measure_rows(methods)),
        "examples": list(_example_rows(outcome)),
        "curves": [
            {"method": name, "step": step, "stage": 1 + int(np.searchsorted(ends, step)), "logprob": value}
            for name, (steps, values, ends) in curves.items()
            for step, value in zip(steps.tolist(), values.tolist(), strict=True)
        ],
    }
    some = config.probe.facts and config.probe.facts < methods[0]["stages"][0]["examples"]
    followed = f"the first {config.probe.facts} of" if some else "all of"
    plots = [
        Plot(
            "retention",
            "Exact match after the last stage, with 95% intervals.",
            partial(_draw_shares, methods),
        ),
        Plot(
            "curves",
            f"Mean log probability of {followed} stage 1's answers, step by step.",
            partial(_draw_curves, curves),
        ),
    ]
    return Report(
        "Keeping memorized facts",
        str(config.out),
        findings=_findings(methods),
        data=summary,
        tables=tables(summary),
        extras=lambda: Extras({"Methods": tables(summary), "Stages": [lengths]}, plots, csv),
        warnings=summary["warnings"],
        settings=config.model_dump(mode="json", exclude={"methods", "stages"})
        | {
            f"stage {n}": stage.model_dump_json(exclude_defaults=True)
            for n, stage in enumerate(config.stages, 1)
        }
        | {
            f"method {m.name}": m.model_dump_json(exclude_defaults=True, exclude={"name"})
            for m in config.methods
        },
    )


def _findings(methods: list[Row]) -> list[str]:
    first, *others = methods
    found = [f"'{first['method']}' retains {_percent(first['retention'])} percent of stage 1's facts."]
    groups: dict[str, list[str]] = {"retain more": [], "retain less": [], "cannot be told from it": []}
    for method in others:
        change = method["difference"]
        group = list(groups)[0 if change["low"] > 0 else 1 if change["high"] < 0 else 2]
        groups[group].append(f"{method['method']} ({100 * change['value']:+.0f} points)")
    found += [f"These {words}: {', '.join(names)}." for words, names in groups.items() if names]
    if unequal := [f"{m['method']} ({_steps(m)})" for m in others if _steps(m) != _steps(first)]:
        found.append(
            f"'{first['method']}' takes {_steps(first)} steps. These take another number, which alone can change "
            f"retention: {', '.join(unequal)}."
        )
    if behind := [m["method"] for m in others if m["new_stage"]["high"] < first["new_stage"]["low"]]:
        found.append(
            f"These score lower on their last stage, so read their retention with that in mind: {', '.join(behind)}."
        )
    return found


def _columns(estimates: dict[str, ValueAndBounds | None]) -> Row:
    ends = {"value": "", "low": "_low", "high": "_high"}
    return {
        name + end: found and found[key] for name, found in estimates.items() for key, end in ends.items()
    }


def _stage_row(method: Row, stage: Row) -> Row:
    measured = ("on_stages", "probes", "held_out")
    return {"method": method["method"]} | {k: v for k, v in stage.items() if k not in measured}


def _measure_rows(methods: list[Row]) -> Iterator[Row]:
    for method in methods:
        for stage in method["stages"]:
            sets = {f"stage {n}": own for n, own in enumerate(stage["on_stages"], 1)} | stage["probes"]
            sets |= {"held out": stage["held_out"]} if stage["held_out"] else {}
            for name, own in sets.items():
                names = {
                    "method": method["method"],
                    "after_stage": stage["stage"],
                    "on": name,
                    "examples": own["examples"],
                }
                yield names | _columns({key: own[key] for key in ("exact_match", "logprob")})


def _example_rows(outcome: Outcome) -> Iterator[Row]:
    for name, last in outcome.methods.items():
        for unit in last.history:
            own, final = (outcome.results[after.name]["stages"][unit.number - 1] for after in (unit, last))
            for number, example in enumerate(unit.examples):
                row = {"method": name, "stage": unit.number, "example": number, "prompt": example.prompt}
                yield (
                    row
                    | {"answer": example.answer, "learned": int(own["right"][number])}
                    | {"right": int(final["right"][number]), "logprob": final["logprob"][number]}
                )


def _curve(path: Path) -> tuple[np.ndarray, np.ndarray, list[int]]:
    log = read_hdf5(path, "target", "mean")
    return log.steps, log.logprob.mean(1, dtype=np.float64), log.meta["stage_ends"]


def _draw_shares(methods: list[Row]) -> Figure:
    figure = Figure((WIDTH, 0.9 + 0.22 * len(methods)), layout="constrained")
    titles = {"retention": "Stage 1's facts", "new_stage": "The last stage's examples"}
    for panel, key, colour in zip(figure.subplots(1, 2, sharey=True), titles, PALETTE, strict=False):
        value, low, high = 100 * np.array(
            [[m[key][end] for m in methods] for end in ("value", "low", "high")]
        )
        panel.errorbar(
            value, range(len(methods)), xerr=np.abs([value - low, high - value]), fmt="o", color=colour
        )
        panel.axvline(value[0], color=GREY, linewidth=0.6, zorder=0)
        panel.set(title=titles[key], xlabel="exact match, %", xlim=(-3, 103), ylim=(len(methods) - 0.5, -0.5))
        panel.set_yticks(range(len(methods)), [label(method["method"]) for method in methods])
    return figure


def _draw_curves(curves: dict[str, tuple[np.ndarray, np.ndarray, list[int]]]) -> Figure:
    figure = Figure((WIDTH, 3.0 + 0.15 * (len(curves) // 4)), layout="constrained")
    first, later = figure.subplots(1, 2, width_ratios=[2, 3])
    lines = []
    for number, (steps, values, ends) in enumerate(curves.values()):
        style = {
            "color": PALETTE[number % len(PALETTE)],
            "linestyle": ("-", "--", ":", "-.")[number // len(PALETTE) % 4],
        }
        # Drawn in reverse, so that a stage 1 that is shared shows as the first method that has it.
        first.plot(steps[steps <= ends[0]], values[steps <= ends[0]], zorder=200 - number, **style)
        between = np.searchsorted(steps[steps >= ends[0]], ends[1:-1]).tolist()
        lines += later.plot(
            steps[steps >= ends[0]] - ends[0],
            values[steps >= ends[0]],
            marker="|",
            markersize=8 * bool(between),
            markevery=between,
            **style,
        )
    first.set(title="Stage 1", xlabel="step", ylabel="log probability per token")
    later.set(title="Later training", xlabel="steps since stage 1 ended")
    figure.legend(lines, [label(name) for name in curves], loc="outside lower center", ncols=4)
    return figure
