"""The commands that read logs. None of them imports torch."""

import math
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from factcurve.cli import logs
from factcurve.cli.logs import Preset, Reader, Reduce, Span
from factcurve.cli.output import JsonFlag, note, show_report, warn
from factcurve_core.errors import InputError
from probes.measures import MEASURES

app = typer.Typer()
Out = Annotated[
    Path | None, typer.Option(help="Write the page, the figures, and CSV and LaTeX tables to this folder.")
]
Details = Annotated[bool, typer.Option("--details", help="Print every table, not only the main one.")]
Between = Annotated[
    str | None,
    typer.Option(
        metavar="A,B", help="Give gains, contrasts and verdicts from scored step A to scored step B."
    ),
]
Unit = StrEnum("Unit", ["steps", "tokens"])


@app.command()
def analyze(
    log: logs.LogArgument,
    out: Out = None,
    by: Annotated[
        str | None, typer.Option(help="Also split by 'initial' log probability, or by an overlap file.")
    ] = None,
    between: Between = None,
    details: Details = False,
    level: Annotated[
        float | None,
        typer.Option(
            help="For a dose series, find the copies that reach this gain, or this accuracy from 0 to 1.",
            show_default="ln 2, or halfway from chance to 1",
        ),
    ] = None,
    weight_decay: Annotated[
        bool, typer.Option("--weight-decay", help="Draw the cumulative weight decay beside retainability.")
    ] = False,
    published: Annotated[
        bool, typer.Option("--published", help="Set the results beside those published by Chang et al.")
    ] = False,
    as_json: JsonFlag = False,
    measure: logs.MeasureOption = logs.DEFAULT_MEASURE,
    preset: logs.PresetOption = Preset.paper,
    window: logs.Window = None,
    iqr_factor: logs.IqrFactor = None,
    span: logs.SpanOption = Span.target,
    reduce: logs.ReduceOption = Reduce.mean,
    fit_from: logs.FitFrom = 1,
    fit_to: logs.FitTo = None,
    resamples: logs.Resamples = 1000,
    seed: logs.Seed = 0,
    all_contrasts: logs.AllContrasts = False,
    schedule: logs.Schedule = None,
    facts: logs.Facts = None,
    tokens_per_step: logs.TokensPerStep = None,
) -> None:
    """Measure learning and forgetting in a log, with confidence intervals and controls."""
    from analysis.report import builders

    if weight_decay and not out:
        raise InputError("--weight-decay adds a curve to a figure, so it needs --out")
    if out:
        builders.check_run_folder(out)
    result = replace(Reader.of(locals()).analyze(log, by, facts), level=level)
    options = {"weight_decay": weight_decay, "published": published}
    show_report(builders.run_report(result, None, details, **options), as_json, out, details)


@app.command()
def convert(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A released per-step JSON, or a ppl_logs folder.")
    ],
    destination: Annotated[Path | None, typer.Argument(metavar="[OUT.h5]", help="The file to write.")] = None,
    out: Annotated[Path | None, typer.Option(help="The same as OUT.h5. Default: LOG with .h5.")] = None,
    schedule: logs.Schedule = None,
    facts: logs.Facts = None,
    tokens_per_step: logs.TokensPerStep = None,
) -> None:
    """Turn a log released by Chang et al. (2024) into factcurve's HDF5."""
    from probes.reading import convert_log

    if destination and out:
        raise InputError("give the file to write once: as OUT.h5 or with --out")
    out = destination or out or log.resolve().with_suffix(".h5")
    converted = convert_log(log, out, **logs.description(schedule, facts, tokens_per_step))
    for warning in converted.warnings:
        warn(warning)
    note(f"Wrote {out}: {len(converted.steps):,} steps of {len(converted.probes):,} probes.")


def _tokens(text: str | None) -> float | None:
    if text is None:
        return None
    digits = text.strip().upper()
    size = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}.get(digits[-1:], 1)
    try:
        return float(digits[:-1] if size > 1 else digits) * size
    except ValueError as error:
        raise InputError(f"--corpus-tokens {text}: write a number such as 3e9, 300B or 1.5T") from error


@app.command()
def threshold(
    log: Annotated[
        Path,
        typer.Argument(metavar="LOG", help="A log, a run's folder, or a folder of a sweep's seeds to pool."),
    ],
    gain: Annotated[
        float, typer.Option(help="The rise in the measure that counts as learned.", show_default="ln 2")
    ] = math.log(2),
    level: Annotated[
        float | None,
        typer.Option(
            help="With a share such as --measure accuracy, the share that counts as learned.",
            show_default="0.5",
        ),
    ] = None,
    corpus_tokens: Annotated[
        str | None, typer.Option(help="Find how often a fact must appear in so many tokens, such as 300B.")
    ] = None,
    times: Annotated[
        list[str] | None, typer.Option(help="Counts of encounters, such as 5,10. Default: each arm's own.")
    ] = None,
    interval: Annotated[
        list[str] | None,
        typer.Option(help="Also predict the gain at these spacings in steps, such as 10,100."),
    ] = None,
    from_arm: Annotated[
        str | None, typer.Option(help="The arm that predicts a sweep. Default: the middle spacing.")
    ] = None,
    from_run: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Predict the sweep from an arm of this other run.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the report, with these thresholds in it, to this folder.")
    ] = None,
    details: Details = False,
    as_json: JsonFlag = False,
    measure: logs.ThresholdMeasureOption = None,
    preset: logs.PresetOption = Preset.paper,
    window: logs.Window = None,
    iqr_factor: logs.IqrFactor = None,
    span: logs.SpanOption = Span.target,
    reduce: logs.ReduceOption = Reduce.mean,
    fit_from: logs.FitFrom = 1,
    fit_to: logs.FitTo = None,
    resamples: logs.Resamples = 1000,
    seed: logs.Seed = 0,
    schedule: logs.Schedule = None,
    tokens_per_step: logs.TokensPerStep = None,
) -> None:
    """Find how often a fact must appear to be learned."""
    from analysis.report import builders
    from analysis.threshold.answers import check_goal, check_request, find_thresholds, for_knowledge

    counts = logs.whole_numbers(times, "--times")
    intervals = logs.whole_numbers(interval, "--interval")
    corpus = _tokens(corpus_tokens)
    reader = Reader.of(locals() | {"measure": measure or logs.DEFAULT_MEASURE})
    check_goal(MEASURES[reader.measure], gain, level)
    check_request(counts, intervals, corpus)
    if out:
        builders.check_run_folder(out)
    results = [reader.analyze(path) for path in logs.seeds_in(log)]
    other = [reader.analyze(path) for path in logs.seeds_in(from_run)] if from_run else []
    if measure is None:
        results, other = list(map(for_knowledge, results)), list(map(for_knowledge, other))
    thresholds = find_thresholds(
        results,
        gain,
        level=level,
        times=counts,
        intervals=intervals,
        corpus_tokens=corpus,
        from_arm=from_arm,
        from_run=other,
    )
    show_report(builders.threshold_report(results[0], thresholds, details), as_json, out, details)


@app.command()
def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="[LABEL=]LOG...",
            help="Logs, runs, or folders of a sweep's seeds. Those with one label are pooled.",
        ),
    ],
    out: Out = None,
    unit: Annotated[Unit, typer.Option(help="Of the x-intercept.", case_sensitive=False)] = Unit.steps,
    pool: Annotated[bool, typer.Option(help="Pool unlabelled runs that differ only in seed.")] = True,
    between: Between = None,
    details: Details = False,
    as_json: JsonFlag = False,
    measure: logs.MeasureOption = logs.DEFAULT_MEASURE,
    preset: logs.PresetOption = Preset.paper,
    window: logs.Window = None,
    iqr_factor: logs.IqrFactor = None,
    span: logs.SpanOption = Span.target,
    reduce: logs.ReduceOption = Reduce.mean,
    fit_from: logs.FitFrom = 1,
    fit_to: logs.FitTo = None,
    resamples: logs.Resamples = 1000,
    seed: logs.Seed = 0,
    schedule: logs.Schedule = None,
    tokens_per_step: logs.TokensPerStep = None,
) -> None:
    """Set runs side by side, and pool their seeds."""
    from analysis.report import builders
    from analysis.stats import comparison
    from probes.reading import detect_format

    reader = Reader.of(locals())
    labels: list[str | None] = []
    paths = []
    for run in runs:
        label, place = "", run
        if "=" in run and not Path(run).exists():  # a sweep's folders have "=" in their names
            label, place = run.split("=", 1)
        for log in logs.seeds_in(Path(place)):
            labels.append(label or None)
            paths.append(detect_format(log)[1])
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("a log is given twice. Give each once.")
    if out:
        builders.check_comparison_folder(out)
    results = [reader.analyze(path) for path in paths]
    unknown = [result.source for result in results if not result.settings.tokens_per_step]
    if unit == "tokens" and unknown:
        raise InputError(f"{unknown[0]} does not say how many tokens a step holds. Give --tokens-per-step.")
    compared = comparison.compare(results, labels, pool)
    show_report(builders.comparison_report(compared, unit.value, details), as_json, out, details)
