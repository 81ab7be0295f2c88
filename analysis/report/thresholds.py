"""Thresholds as sentences, tables and plain data."""

import math

from analysis.report.export import FORMAT_VERSION, plain, status, warnings_object
from analysis.report.tables import marked, names
from analysis.report.types import Row, Table
from analysis.report.verdicts import verdict_rows
from analysis.report.wording import NONE, Scale, amount, amounts, filled, interval, probes_of
from analysis.stats.estimates import Estimate
from analysis.threshold.answers import GroupThreshold, Thresholds
from analysis.threshold.sweeps import Sweep
from probes.log.types import regime_named

PREDICTIONS = "Predictions"
FAR = 1  # in powers of ten past the data; a prediction from further out is no headline


def _unlogged(estimate: Estimate) -> Estimate:
    value, low, high = (math.inf if x > 300 else 10**x for x in (estimate.value, estimate.low, estimate.high))
    return Estimate(value, low, high)


def _in_range(sweep: Sweep, estimate: Estimate, per_step: int = 1) -> str:
    return amounts(estimate, *(sweep.points[end].interval * per_step for end in (0, -1)))


def _longest(group: GroupThreshold) -> str:
    steps = group.interval_steps
    if group.undetermined:
        return "cannot say"
    if steps.high == 0:
        return "never reached"
    if math.isinf(steps.low):
        return "no limit"
    return amounts(steps)


def _goal(thresholds: Thresholds, scale: Scale) -> str:
    if scale.is_share:
        return f"{'an' if scale.name[0] in 'aeiou' else 'a'} {scale.name} of {100 * thresholds.gain:.3g}%"
    return f"a gain in {scale.name} of {thresholds.gain:.3g} {scale.unit}"


def _runs(thresholds: Thresholds) -> str:
    return "this run" if thresholds.seeds == 1 else f"this run's {thresholds.seeds} seeds"


def _measured_sentence(thresholds: Thresholds, sweep: Sweep, goal: str) -> str:
    tokens = ""
    if thresholds.tokens_per_step:
        tokens = f", or {_in_range(sweep, sweep.measured_tokens, thresholds.tokens_per_step)} tokens"
    times = f"{sweep.times} " if sweep.times else ""
    return (
        f"In {_runs(thresholds)}, the longest spacing between {times}{sweep.regime} encounters that leaves {goal} on "
        f"{probes_of(sweep.kind)} is measured at {_in_range(sweep, sweep.measured_steps)} steps{tokens}."
    )


def _is_answer(group: GroupThreshold) -> bool:
    return 0 < group.interval_steps.value < math.inf and not group.undetermined


def _predicted_sentence(thresholds: Thresholds, group: GroupThreshold, goal: str) -> str:
    goal += f" on the {probes_of(group.kind)} of '{group.arm}'"
    steps, corpus = (
        group.interval_steps,
        amount((thresholds.corpus_steps or 0) * (thresholds.tokens_per_step or 1)),
    )
    what = (
        f"encounters in a corpus of {corpus} tokens"
        if thresholds.corpus_steps
        else f"{group.times} encounters"
    )
    if steps.high == 0:
        return f"In {_runs(thresholds)}, {what} are predicted never to leave {goal}, however close together they come."
    if steps.value == 0 and not group.undetermined:
        return (
            f"In {_runs(thresholds)}, {what} probably never leave {goal}; if they do, they must come at most "
            f"{amount(steps.high)} steps apart."
        )
    if not _is_answer(group):
        return f"This run shows too little forgetting to say how close together {what} must come to leave {goal}."
    if group.decades_beyond_data > FAR:
        return (
            f"This run is too short to say how close together {what} must come to leave {goal}: the prediction "
            "reaches over ten times past the longest time that was measured."
        )
    if thresholds.corpus_steps:
        return (
            f"In a corpus of {corpus} tokens, a fact is predicted to need {amounts(group.encounters_needed)} evenly "
            f"spaced encounters to keep {goal}."
        )
    spacing = f"{amounts(steps)} steps"
    if thresholds.tokens_per_step:
        spacing += f", or {amounts(group.interval_tokens, thresholds.tokens_per_step)} tokens,"
    if group.times == 1:
        return f"In {_runs(thresholds)}, one encounter is predicted to leave {goal} for {spacing} after it."
    return (
        f"In {_runs(thresholds)}, {what} are predicted to leave {goal} if they come at most {spacing} apart."
    )


def threshold_findings(thresholds: Thresholds, scale: Scale) -> tuple[list[str], str]:
    """Return a sentence to quote and one on which answer to use, and the name of that answer's table."""
    goal = _goal(thresholds, scale)
    rough = " The x-intercept (a) is only the rough guide of Chang et al., and usually a far extrapolation."
    if scale.is_share:
        rough = ""
    sweeps = [
        sweep
        for sweep in thresholds.sweeps
        if sweep.comparable and not math.isnan(sweep.measured_steps.value)
    ]
    groups = [group for group in thresholds.groups if not math.isnan(group.interval_steps.value)]
    if sweeps and not thresholds.corpus_steps:
        sweep = min(sweeps, key=lambda sweep: not 0 < sweep.measured_steps.value < math.inf)
        predicted = _in_range(sweep, sweep.predicted_steps)
        advice = "Use the measured answer (c), since it assumes no law of forgetting."
        if predicted != NONE:
            advice += f" The model (b), fitted to '{sweep.predicted_from}', predicts {predicted} steps."
        return [_measured_sentence(thresholds, sweep, goal), advice + rough], "measured"
    if groups:
        # A repeated arm shows how gains add up, which one encounter cannot.
        group = min(
            groups,
            key=lambda g: (
                g.only_likelier,
                not regime_named(g.regime).repeats,
                not _is_answer(g),
                g.decades_beyond_data > FAR,
            ),
        )
        advice = (
            "Use the predicted answer (b), for this model, learning rate and batch only. A measured one (c) needs "
            "arms that differ in spacing alone, and no corpus size."
        )
        if not scale.measure.jumps:
            advice += (
                " It also needs a model that learns such facts at a steady rate, so check it by a sweep."
            )
        return [_predicted_sentence(thresholds, group, goal), f"{advice}{rough}"], "predicted"
    cause = "one encounter, and scores at the steps after it"
    if not scale.measure.jumps:
        cause = "evenly spaced encounters, and scores between and after them"
    first = f"This log gives no threshold: that needs a clear gain from {cause}."
    return [first, f"There is no answer to quote.{rough}"], "x-intercept"


def threshold_tables(thresholds: Thresholds, scale: Scale) -> list[Table]:
    """Those that hold more than the groups' names."""
    unclear = marked(thresholds.groups) if scale.measure.jumps else marked(thresholds.groups, "gain")
    tables = [
        _x_intercept_table(thresholds, unclear),
        _predicted_table(thresholds, scale, unclear),
        _predictions_table(thresholds, scale),
        _sweep_table(thresholds, scale),
        _measured_table(thresholds, scale),
    ]
    return [table for table in map(filled, tables) if len(table.columns) > 2]


def _quantity(scale: Scale) -> str:
    return scale.name if scale.is_share else "gain"


def _x_intercept_table(thresholds: Thresholds, note: str) -> Table:
    rows = []
    for group in thresholds.groups:
        steps, tokens = _unlogged(group.x_intercept_log10_steps), _unlogged(group.x_intercept_log10_tokens)
        rows.append([*names(group), amounts(steps), amounts(tokens)])
    title = "(a) The x-intercept of Chang et al.: when the gain is gone, if their line holds"
    return Table(title, ["arm", "kind", "steps", "tokens"], rows, note, "threshold-x-intercept")


def _predicted_table(thresholds: Thresholds, scale: Scale, unclear: str) -> Table:
    corpus, per_step = thresholds.corpus_steps, thresholds.tokens_per_step or 1
    rows = []
    for group in thresholds.groups:
        encounters = amounts(group.encounters_needed) if corpus else str(group.times or NONE)
        tokens = extrapolated = NONE
        if _is_answer(group):
            tokens = amounts(group.interval_tokens, per_step)
            if group.decades_beyond_data > 0:
                extrapolated = f"{amount(10**group.decades_beyond_data)} times"
        rows.append([*names(group), encounters, _longest(group), tokens, extrapolated])
    title = f"(b) Predicted: the longest spacing that leaves {_goal(thresholds, scale)}"
    if corpus:
        title += f", in a corpus of {amount(corpus * per_step)} tokens"
    columns = ["arm", "kind", "encounters", "steps", "tokens", "extrapolated"]
    note = (
        f"The {_quantity(scale)} is read one spacing after the last encounter. An extrapolated answer reaches so "
        f"many times the longest time measured. {unclear}"
    )
    return Table(title, columns, rows, note.strip(), "threshold-predicted")


def _predictions_table(thresholds: Thresholds, scale: Scale) -> Table:
    rows = []
    for group in thresholds.groups:
        for prediction in group.predictions:
            schedule = [str(prediction.interval), str(prediction.times)]
            rows.append(
                [*names(group), *schedule, scale.level(prediction.gain), scale.level(prediction.peak_gain)]
            )
    columns = ["arm", "kind", "spacing", "encounters", f"{_quantity(scale)} left", "at the peak"]
    return Table(PREDICTIONS, columns, rows, name="threshold-predictions")


def _sweep_table(thresholds: Thresholds, scale: Scale) -> Table:
    rows = {}  # by arm and kind, since an arm can be in two sweeps
    for sweep in thresholds.sweeps:
        for point in sweep.points:
            arm = point.arm
            if arm == sweep.predicted_from and not thresholds.predicted_by:
                arm += " (fitted)"
            values = [scale.level(point.measured), scale.level(point.predicted)]
            rows[point.arm, sweep.kind] = [arm, sweep.kind, str(point.interval), str(point.times), *values]
    title = f"(c) The {_quantity(scale)} left by each spacing"
    columns = ["arm", "kind", "spacing", "encounters", "measured", "predicted"]
    note = f"It is predicted from {thresholds.predicted_by}." if thresholds.predicted_by else ""
    return Table(title, columns, list(rows.values()), note, "threshold-sweep")


def _measured_table(thresholds: Thresholds, scale: Scale) -> Table:
    rows = [
        [
            sweep.regime,
            sweep.kind,
            str(sweep.times or NONE),
            _in_range(sweep, sweep.measured_steps),
            _in_range(sweep, sweep.measured_tokens, thresholds.tokens_per_step or 1),
            _in_range(sweep, sweep.predicted_steps),
            interval(sweep.ratio),
        ]
        for sweep in thresholds.sweeps
    ]
    title = f"(c) Measured: the longest spacing that leaves {_goal(thresholds, scale)}"
    columns = ["regime", "kind", "encounters", "steps", "tokens", "predicted steps", "ratio"]
    note = "The ratio is predicted over measured."
    if not all(sweep.times for sweep in thresholds.sweeps):
        note += " A row without a count mixes arms of different counts."
    return Table(title, columns, rows, note, "threshold-measured")


def thresholds_object(thresholds: Thresholds, scale: Scale) -> Row:
    data: Row = {"format_version": FORMAT_VERSION, "quantity": "level" if scale.is_share else "gain"}
    data |= plain(
        vars(thresholds)
        | {"verdicts": verdict_rows(thresholds.verdicts)}
        | warnings_object(thresholds.warnings)
    )
    for group, entry in zip(thresholds.groups, data["groups"], strict=True):
        reached = status(group.interval_steps, "never_reached", "always_reached")
        entry["status"] = "undetermined" if group.undetermined else reached
    for sweep, entry in zip(thresholds.sweeps, data["sweeps"], strict=True):
        for name in ("measured", "predicted"):
            entry[f"{name}_status"] = status(getattr(sweep, f"{name}_steps"), "below_range", "above_range")
    return data
