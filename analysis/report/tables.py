"""A run's tables, which the terminal, the page and the LaTeX files share."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from analysis.report.findings import dose_goal
from analysis.report.types import Table
from analysis.report.updates import leakage_table, update_tables
from analysis.report.wording import (
    NONE,
    Scale,
    amount,
    amounts,
    filled,
    interval,
    listed,
    number,
    percent,
    probes_of,
)
from analysis.stats.estimates import Estimate
from analysis.stats.ranking import Ranking, final_statistic
from analysis.stats.results import ESTIMATORS, Contrast, Group, Metrics
from analysis.stats.run import Analysis
from probes.log.types import regime_named
from probes.measures import ACCURACY, LOGPROB, SPECIFIC, Measure

MOST_ROWS = 24  # of the table that the terminal shows by default
SIDES = {"corrected": "corrected for drift and noise", "raw": "uncorrected", "control": "of the controls"}


class Named(Protocol):
    @property
    def arm(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def distinguishable(self) -> bool | None: ...


def names(group: Named) -> list[str]:
    return [group.arm, group.kind + (" *" if group.distinguishable is False else "")]


def marked(groups: Sequence[Named], gain: str = "gain from a single encounter") -> str:
    unclear = any(group.distinguishable is False for group in groups)
    return f"* marks a group whose {gain} cannot be told from noise." if unclear else ""


def net_note(scale: Scale, groups: Sequence[Group] = ()) -> str:
    if scale.between:
        return f"Gains run{scale.over_span}, net of the controls."
    trained = (
        " (in a trained arm, from the first step)" if any(not group.injected for group in groups) else ""
    )
    return f"Gains run from before the first encounter{trained} to the end, net of the controls."


def chance_note(groups: Sequence[Group]) -> str:
    kinds: dict[str, dict[str, None]] = defaultdict(dict)
    for group in groups:
        kinds[f"{group.chance:.1%}"][group.kind] = None
    parts = [
        f"{chance} ({', '.join(with_chance)})" if len(kinds) > 1 else chance
        for chance, with_chance in kinds.items()
    ]
    return f"Chance is {listed(parts)}." if parts else ""


def summary_table(result: Analysis) -> Table:
    """Each group's final gain, beside the next two things that the log can tell."""
    scale, gain = Scale.of(result), final_statistic(result.groups)
    accuracy = {(group.arm, group.kind): group for group in result.in_measure(ACCURACY)}
    specific = {(group.arm, group.kind): group for group in result.in_measure(SPECIFIC)}
    if result.measure is SPECIFIC:  # the first column has it
        specific = {}
    rows = []
    for group in result.in_measure(result.measure):
        place = group.arm, group.kind
        answers = percent(accuracy[place].get("end")) if place in accuracy else NONE
        if not group.taught:
            if regime_named(group.regime).is_control and place in accuracy:
                rows.append([*place, NONE, NONE, answers, NONE, NONE])
            continue
        specific_gain = interval(specific[place].get(gain)) if place in specific else NONE
        per_encounter = decay = NONE
        if not scale.between:  # these two are of the whole run
            prefix = "corrected_" if group.corrected else ""
            if not result.doses:  # per encounter, an arm of many copies would look worse than an arm of one
                per_encounter = interval(group.get(f"{prefix}effectivity"))
            if not math.isnan(group.get(f"{prefix}decay_constant").low):
                decay = interval(group.get(f"{prefix}decay_constant"))
        rows.append([*place, scale.gain(group.get(gain)), specific_gain, answers, per_encounter, decay])
    columns = ["arm", "kind", "final gain", "specific gain", "accuracy", "per encounter", "decay constant"]
    if scale.between:
        columns[2], columns[4] = "gain", f"accuracy at {scale.ends[1]}"
    notes = [
        net_note(scale, result.groups)
        if gain == "final_gain"
        else "There are no controls, so gains include drift."
    ]
    if specific and Scale.of(result, SPECIFIC).unit != scale.unit:
        notes.append(f"Specific gains are in {Scale.of(result, SPECIFIC).unit}.")
    notes.append(chance_note([group for group in accuracy.values() if group.taught]))
    title = f"{scale.final_gain.capitalize()} in {scale.name}, in {scale.unit}"
    return filled(Table(title, columns, rows, " ".join(notes).strip(), "summary"), 5)


def ranking_table(rankings: Sequence[Ranking], scale: Scale, noun: str) -> Table:
    """The mean over all probes, unless it hides a gain that only some of them show."""
    ranking = next((ranking for ranking in rankings if ranking.gained), rankings[0])
    rows = [[one.name, scale.gain(one.gain), scale.gain(one.behind)] for one in ranking.standings]
    title = f"{scale.final_gain.capitalize()} in {scale.name}, in {scale.unit}, by {noun}"
    shared = f"Means over the {'kinds of probe' if noun == 'arm' else 'groups'} that all {noun}s have."
    note = f"On {probes_of(ranking.within)}." if ranking.within else shared
    note += f" {net_note(scale)}" if ranking.net else " There are no controls, so gains include drift."
    return filled(Table(title, [noun, scale.final_gain, "behind the highest"], rows, note, f"{noun}s"))


def headline_table(result: Analysis) -> Table:
    if result.log is None:
        return forgetting_table(result, "raw")
    if not result.rankings:
        return levels_table(result, result.measure)
    table = summary_table(result)
    return ranking_table(result.rankings, Scale.of(result), "arm") if len(table.rows) > MOST_ROWS else table


def levels_table(result: Analysis, measure: Measure) -> Table:
    scale, rows = Scale.of(result, measure), []
    for group in result.in_measure(measure) if result.log else ():
        levels = (scale.level(group.get(name)) for name in ("start", "end"))
        changes = (scale.gain(group.get(name)) for name in ("change", "final_gain"))
        rows.append(
            [
                group.arm,
                group.kind,
                *levels,
                *changes,
                NONE if math.isnan(group.chance) else f"{group.chance:.1%}",
            ]
        )
    columns = ["arm", "kind", *scale.ends, "change", "net of controls", "chance"]
    note = f"Changes are in {scale.unit}."
    if any(group.injected for group in result.groups) and not scale.between:
        note += " An injected arm's change starts before its first encounter."
    return filled(Table(scale.level_label.capitalize(), columns, rows, note, f"levels-{measure.name}"))


def knowledge_table(result: Analysis) -> Table:
    rows = [
        [s.arm, s.kind or "all kinds", *map(interval, (s.total, s.specific, s.familiarity)), percent(s.share)]
        for s in result.shares
    ]
    return Table(
        f"Knowledge and familiarity in the {Scale.of(result).final_gain}, in {Scale.of(result, LOGPROB).unit}",
        ["arm", "kind", "gain", "specific", "familiarity", "specific share"],
        rows,
        "Familiarity is the gain of the same target after other facts' inputs. Only probes with foils count.",
        "knowledge",
    )


def rank_table(result: Analysis) -> Table:
    rows = [
        [g.arm, g.kind, number(g.get("median_rank_start").value, 0), interval(g.get("median_rank_end"), 0)]
        for g in result.table
        if g.get("median_rank_end").known
    ]
    title, columns = "Median rank of the target's first token", ["arm", "kind", *Scale.of(result).ends]
    return Table(title, columns, rows, "1 is the model's first choice.", "ranks")


def dose_tables(result: Analysis) -> list[Table]:
    if not result.doses:
        return []
    scale, first = Scale.of(result), result.doses[0]
    write = scale.level if first.quantity == "level" else scale.gain
    what = scale.name if first.quantity == "level" else f"{first.quantity} in {scale.name}, in {scale.unit},"
    points = [
        [s.regime, s.kind, amount(p.copies), p.arm, write(p.value)] for s in result.doses for p in s.points
    ]
    needed = [
        [
            s.regime,
            s.kind,
            dose_goal(scale, s),
            amounts(s.needed, *s.tested),
            "yes" if s.rises else "not clearly",
        ]
        for s in result.doses
    ]
    note = "Read from the fitted curve. Outside the tested range there is only a bound."
    return [
        Table(
            "Copies needed", ["regime", "kind", "to reach", "copies", "rises"], needed, note, "copies-needed"
        ),
        Table(
            f"Final {what} against copies", ["regime", "kind", "copies", "arm", "value"], points, "", "doses"
        ),
    ]


def learning_table(result: Analysis) -> Table:
    metrics = ("corrected_effectivity", "effectivity", "control_effectivity")
    rows = [
        [
            *names(group),
            *(interval(group.get(metric)) for metric in metrics),
            f"{group.raw.effectivity_filter.dropped}/{group.raw.effectivity_filter.values}",
        ]
        for group in result.groups
        if group.raw.effectivity.known
    ]
    note = (
        "The uncorrected value follows the definition of Chang et al., and the next column applies it to the "
        f"controls. Many copies can gain less per encounter and still end higher. {marked(result.groups)}"
    )
    title = f"Effectivity: the gain from one encounter, in {Scale.of(result).unit}"
    columns = ["arm", "kind", "corrected", "uncorrected", "controls", "outliers"]
    return filled(Table(title, columns, rows, note.strip(), "effectivity"))


def lost_table(groups: Sequence[tuple[str, Group]], scale: Scale) -> Table:
    """Each group comes with the label of its run, or NONE."""
    rows = [
        [g.arm, g.kind, label, scale.gain(g.peak_gain), scale.gain(g.lost)]
        for label, g in groups
        if g.peak_gain.known
    ]
    title = f"{scale.name.capitalize()} from the last peak to the end, in {scale.unit}, net of the controls"
    note = "Each fact is read after its own last encounter, so the peak need not lie at one step of a curve."
    return filled(Table(title, ["arm", "kind", "run", "gain at the peak", "lost since"], rows, note, "lost"))


def forgetting_table(result: Analysis, side: str) -> Table:
    """`side` is one of SIDES."""
    rows, ranges = [], set()
    for group in result.groups:
        fit = (getattr(group, side) or Metrics()).retention
        if fit:
            ranges.add(f"{fit.t[0]} to {fit.last_t}")
            fits = (interval(group.get(ESTIMATORS[side] + name)) for name in ("decay_constant", "r_squared"))
            crossings = (
                group.get(f"{ESTIMATORS[side]}x_intercept_log10_{unit}") for unit in ("steps", "tokens")
            )
            rows.append([*names(group), *fits, *(interval(crossing, 1) for crossing in crossings)])
    note = (
        f"The decay constant is the share of the gain lost per tenfold increase in steps, fitted from "
        f"{' or '.join(sorted(ranges))} steps after the peak. The x-intercept is where that line reaches 0, in log10 "
        f"steps and tokens; past the fitted range it is an extrapolation. {marked(result.groups)}"
    )
    columns = ["arm", "kind", "decay constant", "R²", "x-intercept, steps", "tokens"]
    return filled(Table(f"Forgetting, {SIDES[side]}", columns, rows, note.strip(), f"forgetting-{side}"))


def contrast_table(contrasts: Sequence[Contrast], scale: Scale, title: str, side: str, name: str) -> Table:
    prefix = ESTIMATORS[side]
    metrics = {f"{prefix}effectivity": "effectivity", f"{prefix}decay_constant": "decay constant"}
    if prefix:
        metrics = {"final_gain": scale.final_gain, "peak_gain": "peak gain", "change": "change"} | metrics
    cells: dict[tuple[str, str], dict[str, Estimate]] = defaultdict(dict)  # by row, then metric
    for item in contrasts:
        if item.metric in metrics:
            cells[f"{item.first} minus {item.second}", item.within][item.metric] = item.difference
    rows = []
    for key, gaps in cells.items():
        rows.append([*key, *(scale.gain(gaps.get(metric, Estimate())) for metric in metrics)])
    columns = ["difference", "within", *metrics.values()]
    note = "Each interval stands alone; the findings allow for their number."
    return filled(Table(f"{title}, {SIDES[side]}", columns, rows, note, f"{name}-{side}"))


def law_table(result: Analysis, side: str) -> Table:
    rows = []
    for group in result.groups:
        fit = (getattr(group, side) or Metrics()).retention
        if fit and fit.best_law:
            best = fit.best_law
            wins = "" if math.isnan(best.wins) else f" ({best.wins:.0%})"
            rows.append([*names(group), *(interval(law.tail_rmse) for law in fit.laws), best.name + wins])
    return Table(
        f"Decay laws, {SIDES[side]}: the error on the held-out tail",
        ["arm", "kind", "log-linear", "power", "exponential", "best (in resamples)"],
        rows,
        name=f"laws-{side}",
    )


def split_tables(result: Analysis) -> list[Table]:
    tables, scale = [], Scale.of(result)
    for split in result.splits:
        side = "corrected" if any(group.final_gain.known for group in split.groups) else "raw"
        metrics = [ESTIMATORS[side] + name for name in ("effectivity", "decay_constant")]
        rows = [
            [
                *names(g),
                f"{g.stratum} ({g.probes})",
                *(scale.gain(g.get(m)) for m in ("final_gain", *metrics)),
            ]
            for g in split.groups
        ]
        columns = ["arm", "kind", "probes", scale.final_gain, "effectivity", "decay constant"]
        title, name = f"By {split.by.replace('_', ' ')}", f"by-{split.by}"
        note = f"{split.description} {marked(split.groups)}".strip()
        tables.append(filled(Table(f"{title}, {SIDES[side]}", columns, rows, note, name)))
        tables.append(
            contrast_table(split.contrasts, scale, f"{title}: contrasts", side, f"{name}-contrasts")
        )
    return tables


def sections(result: Analysis) -> dict[str, list[Table]]:
    """All of a run's tables but its strata, under the page's headings. Some may have no rows."""
    scale, ranked = Scale.of(result), []
    if result.rankings:
        ranked.append(summary_table(result))
    if result.rankings and len(result.arms) > 1:
        ranked.append(ranking_table(result.rankings, scale, "arm"))
    measures = dict.fromkeys([result.measure, *(group.measure for group in result.table)])
    sides = ("corrected", "raw")
    return {
        "Final gains": [*ranked, knowledge_table(result)],
        "Updates": update_tables(result),
        "Leakage": [leakage_table(result)],
        "Doses": dose_tables(result),
        "Learning and forgetting": [
            learning_table(result),
            lost_table([(NONE, group) for group in result.groups], scale),
            *(forgetting_table(result, side) for side in (*sides, "control")),
            *(law_table(result, side) for side in sides),
        ],
        "Levels": [*(levels_table(result, measure) for measure in measures), rank_table(result)],
        "Contrasts": [
            contrast_table(result.contrasts, scale, "Contrasts", side, "contrasts") for side in sides
        ],
    }
