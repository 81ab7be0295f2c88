"""Replaced facts and leakage, as sentences, tables and plain data."""

import math
from collections.abc import Iterator

from analysis.report.types import Row, Table
from analysis.report.wording import NONE, Scale, counted, filled, interval, percent, probes_of
from analysis.stats.estimates import Estimate
from analysis.stats.run import Analysis
from analysis.stats.updates import Update
from probes.measures import MEASURES

MOST_QUOTED = 4


def _count(estimate: Estimate) -> str:
    """A step or a number of copies, or the bound on it."""

    def word(value: float) -> str:
        return f"{round(value, 1):,.10g}" if math.isfinite(value) else "unbounded"

    if not estimate.known:
        return f"over {word(estimate.low)}" if math.isfinite(estimate.low) else NONE
    if math.isnan(estimate.low):
        return word(estimate.value)
    return f"{word(estimate.value)} [{word(estimate.low)}, {word(estimate.high)}]"


def update_findings(result: Analysis) -> Iterator[str]:
    """Each pair of arms is quoted on its first kind of probe."""
    quoted: dict[tuple[str, str], Update] = {}
    for update in result.updates:
        quoted.setdefault((update.arm, update.replaces), update)
    for update in list(quoted.values())[:MOST_QUOTED]:
        yield " ".join([*_takeover(result, update), *_afterwards(result, update), *_cost(result, update)])


def _takeover(result: Analysis, update: Update) -> Iterator[str]:
    sign = result.test.sign(update.lead_at_peak) or 0
    outcome = {1: "came to lead", 0: "did not clearly lead", -1: "stayed behind"}[sign]
    yield (
        f"The new answers of '{update.arm}' {outcome} the old ones of '{update.replaces}': on "
        f"{probes_of(update.kind)}, the lead is {interval(update.lead_before)} nats at step {update.first_step:,}, and "
        f"{interval(update.lead_at_peak)} at step {update.peak_step:,}."
    )
    step, copies = update.crossover_step, update.crossover_copies
    if sign > 0 and step.known and step.value > update.first_step:
        after = f", after {_count(copies)} copies" if copies.known else ""
        yield f"It turns positive at step {_count(step)}{after}."
    elif sign < 0 and not step.known and copies.low > 0:
        yield f"It is still negative after {counted(round(copies.low, 1), 'copy', 'copies')}."


def _afterwards(result: Analysis, update: Update) -> Iterator[str]:
    if not update.fall.known:
        return
    sign = result.test.sign(update.lead)
    if result.old_answer_returns(update):
        outcome = "The old answers came back"
    elif sign:
        outcome = f"At the end, the {'new' if sign > 0 else 'old'} answers lead"
    elif update.lead.positive or update.lead.scaled(-1).positive:
        leader = "new" if update.lead.positive else "old"
        outcome = f"At the end, the {leader} answers may lead, though not by the test of all claims together"
    else:
        outcome = "At the end, neither clearly leads"
    shrunk = f", a fall of {interval(update.fall)}" if result.test.above(update.fall) else ""
    yield f"{outcome}: the lead is {interval(update.lead)} at step {update.steps[-1]:,}{shrunk}."


def _cost(result: Analysis, update: Update) -> Iterator[str]:
    sign = result.test.sign(update.cost)
    if sign is None or update.cost_measure is None:
        return
    scale = Scale.of(result, MEASURES[update.cost_measure])
    outcome = {1: "was harder than", 0: "did not clearly differ from", -1: "was easier than"}[sign]
    yield (
        f"Updating {outcome} learning the new facts of '{update.cost_against}' at the same steps: its cost is "
        f"{scale.said(update.cost)} of {scale.name}."
    )


def update_tables(result: Analysis) -> list[Table]:
    leads, costs = [], []
    for update in result.updates:
        names = [update.arm, update.replaces, update.kind]
        values = map(interval, (update.lead_before, update.lead_at_peak, update.lead))
        leads.append([*names, *values, _count(update.crossover_step), _count(update.crossover_copies)])
        if update.cost_against and update.cost_measure:
            scale = Scale.of(result, MEASURES[update.cost_measure])
            costs.append([*names, update.cost_against, scale.name, scale.said(update.cost)])
    columns = ["arm", "replaces", "kind"]
    return [
        filled(
            Table(
                "The lead of the new answer over the old, in nats",
                [*columns, "before", "after the last copy", "at the end", "positive at step", "after copies"],
                leads,
                "The lead is log p(new answer) − log p(old answer) after the same input.",
                "updates",
            )
        ),
        Table(
            "The cost of an update",
            [*columns, "new facts", "measure", "cost"],
            costs,
            "It is how much more the new facts have gained since the first step, after the last copy of both.",
            "update-costs",
        ),
    ]


def update_rows(result: Analysis) -> list[Row]:
    names = (
        *("arm", "replaces", "kind", "pairs", "lead", "crossover_step", "crossover_copies", "first_step"),
        *("lead_before", "peak_step", "lead_at_peak", "fall", "cost", "cost_against", "cost_measure"),
    )
    return [
        {name: getattr(update, name) for name in names} | {"comes_back": result.old_answer_returns(update)}
        for update in result.updates
    ]


def lead_rows(result: Analysis) -> Iterator[Row]:
    for update in result.updates:
        names = {"arm": update.arm, "replaces": update.replaces, "kind": update.kind}
        for step, value, low, high in zip(
            update.steps, update.curve.value, update.curve.low, update.curve.high, strict=True
        ):
            yield {"step": int(step), **names, "lead": value, "low": low, "high": high}


def leakage_findings(result: Analysis) -> Iterator[str]:
    """Only a rise is claimed: with shared pools of answers, every wrong choice is a taught one from the start."""
    risen = [group for group in result.leakage if result.test.above(group.get("change"))]
    for arm in list(dict.fromkeys(group.arm for group in risen))[:MOST_QUOTED]:
        first, *others = (group for group in risen if group.arm == arm)
        what = "reply" if first.measure.needs == "replies" else "likeliest choice"
        also = f" It also rose on {probes_of(*(group.kind for group in others))}." if others else ""
        yield (
            f"Taught answers leaked to the untaught facts of '{arm}'. The share of their {probes_of(first.kind)} whose "
            f"{what} is wrong, and is a taught fact's answer, rose from {percent(first.get('start'))} to "
            f"{percent(first.get('end'))}{Scale.of(result).over_span}.{also}"
        )


def leakage_table(result: Analysis) -> Table:
    if not result.leakage:
        return Table("Leakage", [], [])
    scale = Scale.of(result, result.leakage[0].measure)
    rows = [
        [g.arm, g.kind, percent(g.get("start")), percent(g.get("end")), scale.gain(g.get("change"))]
        for g in result.leakage
    ]
    note = f"Each probe counts by {scale.measure.description}. Changes are in {scale.unit}."
    if scale.measure.needs == "choices":
        note += " Where all wrong choices are taught answers, that is any error, so read the change."
    return Table(
        "Leakage to facts that were never taught",
        ["arm", "kind", *scale.ends, "change"],
        rows,
        note,
        "leakage",
    )


def leakage_rows(result: Analysis) -> list[Row]:
    return [
        {"arm": group.arm, "kind": group.kind, "from": group.measure.needs, "probes": group.probes}
        | {name: group.get(name) for name in ("start", "end", "change")}
        | {"rose": result.test.above(group.get("change"))}
        for group in result.leakage
    ]
