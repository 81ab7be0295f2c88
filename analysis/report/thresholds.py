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


def _unlogged(found: Estimate) -> Estimate:
    value, low, high = (math.inf if x > 300 else 10**x for x in (found.value, found.low, found.high))
    return Estimate(value, low, high)


def _in_range(sweep: Sweep, found: Estimate, per_step: int = 1) -> str:
    return amounts(found, *(sweep.points[end].interval * per_step for end in (0, -1)))


def _longest(group: GroupThreshold) -> str:
    steps = group.interval_steps
    if group.undetermined:
        return "cannot say"
    return "never reached" if steps.high == 0 else "no limit" if math.isinf(steps.low) else amounts(steps)


def _goal(found: Thresholds, scale: Scale) -> str:
    if scale.is_share:
        return f"{'an' if scale.name[0] in 'aeiou' else 'a'} {scale.name} of {100 * found.gain:.3g}%"
    return f"a gain in {scale.name} of {found.gain:.3g} {scale.unit}"


def _runs(found: Thresholds) -> str:
    return "this run" if found.seeds == 1 else f"this run's {found.seeds} seeds"


def _measured_sentence(found: Thresholds, sweep: Sweep, goal: str) -> str:
    tokens = (
        f", or {_in_range(sweep, sweep.measured_tokens, n)} tokens" if (n := found.tokens_per_step) else ""
    )
    times = f"{sweep.times} " * bool(sweep.times)
    return (
        f"In {_runs(found)}, the longest spacing between {times}{sweep.regime} encounters that leaves {goal} on "
        f"{probes_of(sweep.kind)} is measured at {_in_range(sweep, sweep.measured_steps)} steps{tokens}."
    )


def _is_answer(group: GroupThreshold) -> bool:
    return 0 < group.interval_steps.value < math.inf and not group.undetermined


def _predicted_sentence(found: Thresholds, group: GroupThreshold, goal: str) -> str:
    goal += f" on the {probes_of(group.kind)} of '{group.arm}'"
    steps, corpus = group.interval_steps, amount((found.corpus_steps or 0) * (found.tokens_per_step or 1))
    what = f"encounters in a corpus of {corpus} tokens" if found.corpus_steps else f"{group.times} encounters"
    if steps.high == 0:
        return f"In {_runs(found)}, {what} are predicted never to leave {goal}, however close together they come."
    if steps.value == 0 and not group.undetermined:
        return (
            f"In {_runs(found)}, {what} probably never leave {goal}; if they do, they must come at most "
            f"{amount(steps.high)} steps apart."
        )
    if not _is_answer(group):
        return f"This run shows too little forgetting to say how close together {what} must come to leave {goal}."
    if group.decades_beyond_data > FAR:
        return (
            f"This run is too short to say how close together {what} must come to leave {goal}: the prediction "
            "reaches over ten times past the longest time that was measured."
        )
    if found.corpus_steps:
        return (
            f"In a corpus of {corpus} tokens, a fact is predicted to need {amounts(group.encounters_needed)} evenly "
            f"spaced encounters to keep {goal}."
        )
    tokens = f", or {amounts(group.interval_tokens, n)} tokens," if (n := found.tokens_per_step) else ""
    subject = "one encounter is" if group.times == 1 else f"{what} are"
    reach = f"for {amounts(steps)} steps{tokens} after it" if group.times == 1 else ""
    reach = reach or f"if they come at most {amounts(steps)} steps{tokens} apart"
    return f"In {_runs(found)}, {subject} predicted to leave {goal} {reach}."


def threshold_findings(found: Thresholds, scale: Scale) -> tuple[list[str], str]:
    """Return a sentence to quote and one on which answer to use, and the name of that answer's table."""
    goal = _goal(found, scale)
    rough = " The x-intercept (a) is only the rough guide of Chang et al., and usually a far extrapolation."
    if scale.is_share:
        rough = ""
    sweeps = [
        sweep for sweep in found.sweeps if sweep.comparable and not math.isnan(sweep.measured_steps.value)
    ]
    groups = [group for group in found.groups if not math.isnan(group.interval_steps.value)]
    if sweeps and not found.corpus_steps:
        sweep = min(sweeps, key=lambda sweep: not 0 < sweep.measured_steps.value < math.inf)
        predicted = _in_range(sweep, sweep.predicted_steps)
        check = f" The model (b), fitted to '{sweep.predicted_from}', predicts {predicted} steps."
        advice = "Use the measured answer (c), since it assumes no law of forgetting."
        return [
            _measured_sentence(found, sweep, goal),
            f"{advice}{check * (predicted != NONE)}{rough}",
        ], "measured"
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
        return [_predicted_sentence(found, group, goal), f"{advice}{rough}"], "predicted"
    cause = "one encounter, and scores at the steps after it"
    if not scale.measure.jumps:
        cause = "evenly spaced encounters, and scores between and after them"
    first = f"This log gives no threshold: that needs a clear gain from {cause}."
    return [first, f"There is no answer to quote.{rough}"], "x-intercept"


def threshold_tables(found: Thresholds, scale: Scale) -> list[Table]:
    what, goal = scale.name if scale.is_share else "gain", _goal(found, scale)
    groups, corpus, per_step = found.groups, found.corpus_steps, found.tokens_per_step or 1
    crossings = [
        [*names(g), *(amounts(_unlogged(x)) for x in (g.x_intercept_log10_steps, g.x_intercept_log10_tokens))]
        for g in groups
    ]
    longest = [
        [
            *names(g),
            amounts(g.encounters_needed) if corpus else str(g.times or NONE),
            _longest(g),
            amounts(g.interval_tokens, per_step) if _is_answer(g) else NONE,
            f"{amount(10**g.decades_beyond_data)} times"
            if _is_answer(g) and g.decades_beyond_data > 0
            else NONE,
        ]
        for g in groups
    ]
    predictions = [
        [*names(g), str(p.interval), str(p.times), scale.level(p.gain), scale.level(p.peak_gain)]
        for g in groups
        for p in g.predictions
    ]
    points = {
        (p.arm, s.kind): [
            p.arm + " (fitted)" * (p.arm == s.predicted_from and not found.predicted_by),
            s.kind,
            str(p.interval),
            str(p.times),
            scale.level(p.measured),
            scale.level(p.predicted),
        ]
        for s in found.sweeps
        for p in s.points
    }
    measured = [
        [
            s.regime,
            s.kind,
            str(s.times or NONE),
            _in_range(s, s.measured_steps),
            _in_range(s, s.measured_tokens, per_step),
            _in_range(s, s.predicted_steps),
            interval(s.ratio),
        ]
        for s in found.sweeps
    ]
    unclear = marked(groups) if scale.measure.jumps else marked(groups, "gain")
    where = f", in a corpus of {amount(corpus * per_step)} tokens" if corpus else ""
    tables = [
        Table(
            "(a) The x-intercept of Chang et al.: when the gain is gone, if their line holds",
            ["arm", "kind", "steps", "tokens"],
            crossings,
            unclear,
            "threshold-x-intercept",
        ),
        Table(
            f"(b) Predicted: the longest spacing that leaves {goal}{where}",
            ["arm", "kind", "encounters", "steps", "tokens", "extrapolated"],
            longest,
            f"The {what} is read one spacing after the last encounter. An extrapolated answer reaches so many times "
            f"the longest time measured. {unclear}".strip(),
            "threshold-predicted",
        ),
        Table(
            PREDICTIONS,
            ["arm", "kind", "spacing", "encounters", f"{what} left", "at the peak"],
            predictions,
            name="threshold-predictions",
        ),
        Table(
            f"(c) The {what} left by each spacing",
            ["arm", "kind", "spacing", "encounters", "measured", "predicted"],
            list(points.values()),
            f"It is predicted from {found.predicted_by}." if found.predicted_by else "",
            "threshold-sweep",
        ),
        Table(
            f"(c) Measured: the longest spacing that leaves {goal}",
            ["regime", "kind", "encounters", "steps", "tokens", "predicted steps", "ratio"],
            measured,
            "The ratio is predicted over measured."
            + " A row without a count mixes arms of different counts."
            * (not all(s.times for s in found.sweeps)),
            "threshold-measured",
        ),
    ]
    return [table for table in map(filled, tables) if len(table.columns) > 2]


def thresholds_object(found: Thresholds, scale: Scale) -> Row:
    data: Row = {"format_version": FORMAT_VERSION, "quantity": "level" if scale.is_share else "gain"}
    data |= plain(vars(found) | {"verdicts": verdict_rows(found.verdicts)} | warnings_object(found.warnings))
    for group, entry in zip(found.groups, data["groups"], strict=True):
        reached = status(group.interval_steps, "never_reached", "always_reached")
        entry["status"] = "undetermined" if group.undetermined else reached
    for sweep, entry in zip(found.sweeps, data["sweeps"], strict=True):
        for name in ("measured", "predicted"):
            entry[f"{name}_status"] = status(getattr(sweep, f"{name}_steps"), "below_range", "above_range")
    return data
