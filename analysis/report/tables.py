"""A run's tables, which the terminal, the page and the LaTeX files share."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from analysis.report.findings import dose_goal, leading
from analysis.report.overview import Overview
from analysis.report.types import Table
from analysis.report.wording import NONE, Scale, amount, amounts, interval, listed, number, percent
from analysis.stats.results import Analysis, Contrast, Estimate, Metrics, Ranking
from analysis.stats.summary_types import Outcome

MOST_ROWS = 24  # of the table that the terminal shows by default
SIDES = {"corrected": "corrected for drift and noise", "raw": "uncorrected", "control": "of the controls"}
NET = "Gains run from before the first encounter to the end, net of the controls."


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
    return f"* marks a group whose {gain} cannot be told from noise." * unclear


def filled(table: Table, most: int | None = None) -> Table:
    """Leave out the columns that hold nothing, and those past `most`."""
    kept = [n for n in range(len(table.columns)) if any(row[n] != NONE for row in table.rows)][:most]
    return table._replace(
        columns=[table.columns[n] for n in kept], rows=[[row[n] for n in kept] for row in table.rows]
    )


def _chance(outcomes: Sequence[Outcome]) -> str:
    kinds: dict[str, dict[str, None]] = defaultdict(dict)
    for outcome in (outcome for outcome in outcomes if outcome.regime != "watch"):
        kinds[f"{outcome.chance:.1%}"][outcome.kind] = None
    parts = [chance + f" ({', '.join(own)})" * (len(kinds) > 1) for chance, own in kinds.items()]
    return f"Chance is {listed(parts)}." if parts else ""


def summary_table(view: Overview) -> Table:
    """Each group's final gain, beside the next two things that the log can tell."""
    scale, groups = view.scale(), {(g.arm, g.kind): g for g in view.result.groups}
    found = {(o.arm, o.kind, o.measure): o for o in view.summary.outcomes}
    net, rows = any(o.gain.known for o in view.outcomes()), []
    for own in view.outcomes():
        group = groups.get((own.arm, own.kind))
        specific, answers = (found.get((own.arm, own.kind, name)) for name in ("specific", "accuracy"))
        if group or (answers and own.regime == "control"):
            specific = specific if group and scale.measure != "specific" else None
            metrics = (group.corrected or group.raw) if group else Metrics()
            rows.append(
                [
                    own.arm,
                    own.kind,
                    scale.gain(own.gain if net else own.change),
                    interval(specific.gain if net else specific.change) if specific else NONE,
                    percent(answers.end) if answers else NONE,
                    # Per encounter, an arm of many copies would look worse than an arm of one.
                    NONE if view.doses else interval(metrics.effectivity),
                    NONE if math.isnan((decay := metrics.get("decay_constant")).low) else interval(decay),
                ]
            )
    columns = ["arm", "kind", "final gain", "specific gain", "accuracy", "per encounter", "decay constant"]
    notes = [
        NET if net else "There are no controls, so gains include drift.",
        _chance(view.outcomes("accuracy")),
    ]
    if scale.measure in ("margin", "accuracy") and "specific" in view.summary.measures:
        notes.insert(1, f"Specific gains are in {view.scale('specific').unit}.")
    title = f"Final gain in {scale.name}, in {scale.unit}"
    return filled(Table(title, columns, rows, " ".join(notes).strip(), "summary"), 5)


def ranking_table(ranking: Ranking, scale: Scale, noun: str) -> Table:
    rows = [[one.name, scale.gain(one.gain), scale.gain(one.behind)] for one in ranking.standings]
    title = f"Final gain in {scale.name}, in {scale.unit}, by {noun}"
    shared = f"Means over the {'kinds of probe' if noun == 'arm' else 'groups'} that all {noun}s have."
    note = f"On {ranking.within} probes." if ranking.within else shared
    note += f" {NET}" if ranking.net else " There are no controls, so gains include drift."
    return filled(Table(title, [noun, "final gain", "behind the highest"], rows, note, f"{noun}s"))


def headline_table(view: Overview) -> Table:
    if view.result.log is None:
        return forgetting_table(view.result, "raw")
    if not view.summary.rankings:
        return levels_table(view, view.result.settings.measure)
    if len((table := summary_table(view)).rows) > MOST_ROWS:
        return ranking_table(leading(view.summary.rankings), view.scale(), "arm")
    return table


def levels_table(view: Overview, measure: str) -> Table:
    scale, outcomes = view.scale(measure), view.outcomes(measure)
    rows = [
        [
            o.arm,
            o.kind,
            scale.level(o.start),
            scale.level(o.end),
            scale.gain(o.change),
            scale.gain(o.gain),
            NONE if math.isnan(o.chance) else f"{o.chance:.1%}",
        ]
        for o in outcomes
    ]
    columns = ["arm", "kind", "first step", "last step", "change", "net of controls", "chance"]
    since = " An injected arm's change starts before its first encounter." * bool(view.arms)
    note = f"Changes are in {scale.unit}.{since}"
    return filled(Table(scale.level_label.capitalize(), columns, rows, note, f"levels-{measure}"))


def knowledge_table(view: Overview) -> Table:
    rows = [
        [s.arm, s.kind or "all kinds", *map(interval, (s.total, s.specific, s.familiarity)), percent(s.share)]
        for s in view.summary.shares
    ]
    return Table(
        f"Knowledge and familiarity in the final gain, in {view.scale('logprob').unit}",
        ["arm", "kind", "gain", "specific", "familiarity", "specific share"],
        rows,
        "Familiarity is the gain of the same target after other facts' inputs. Only probes with foils count.",
        "knowledge",
    )


def rank_table(view: Overview) -> Table:
    rows = [[r.arm, r.kind, number(r.start, 0), interval(r.end, 0)] for r in view.summary.ranks]
    columns = ["arm", "kind", "first step", "last step"]
    return Table("Median rank of the target's first token", columns, rows, "1 is the model's first choice.")


def dose_tables(view: Overview) -> list[Table]:
    if not view.doses:
        return []
    scale, first = view.scale(), view.doses[0]
    write = scale.level if first.quantity == "level" else scale.gain
    what = scale.name if first.quantity == "level" else f"{first.quantity} in {scale.name}, in {scale.unit},"
    points = [
        [s.regime, s.kind, amount(p.copies), p.arm, write(p.value)] for s in view.doses for p in s.points
    ]
    needed = [
        [
            s.regime,
            s.kind,
            dose_goal(scale, s),
            amounts(s.needed, *s.tested),
            "yes" if s.rises else "not clearly",
        ]
        for s in view.doses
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


def lost_table(view: Overview) -> Table:
    scale, verdicts = view.scale(), {True: "yes", False: "no", None: "not measured"}
    rows = [
        [g.arm, g.kind, scale.gain(g.peak_gain), scale.gain(g.lost), verdicts[g.forgetting]]
        for g in view.result.groups
        if g.peak_gain.known
    ]
    title = f"From the last peak to the end, in {scale.unit}, net of the controls"
    return filled(
        Table(title, ["arm", "kind", "gain at the peak", "lost since", "forgetting detected"], rows)
    )


def forgetting_table(result: Analysis, side: str) -> Table:
    """`side` is one of SIDES."""
    rows, ranges = [], set()
    for group in result.groups:
        if fit := (getattr(group, side) or Metrics()).retention:
            ranges.add(f"{fit.t[0]} to {fit.last_t}")
            crossing = fit.x_intercept_log10_steps
            rows.append(
                [
                    *names(group),
                    interval(fit.decay_constant),
                    interval(fit.r_squared),
                    interval(crossing, 1),
                    interval(result.in_tokens(crossing, group), 1),
                ]
            )
    note = (
        f"The decay constant is the share of the gain lost per tenfold increase in steps, fitted from "
        f"{' or '.join(sorted(ranges))} steps after the peak. The x-intercept is where that line reaches 0, in log10 "
        f"steps and tokens; past the fitted range it is an extrapolation. {marked(result.groups)}"
    )
    columns = ["arm", "kind", "decay constant", "R²", "x-intercept, steps", "tokens"]
    return filled(Table(f"Forgetting, {SIDES[side]}", columns, rows, note.strip(), f"forgetting-{side}"))


def contrast_table(contrasts: Sequence[Contrast], scale: Scale, title: str, corrected: bool) -> Table:
    prefix = "corrected_" * corrected
    metrics = {f"{prefix}effectivity": "effectivity", f"{prefix}decay_constant": "decay constant"}
    metrics = ({"final_gain": "final gain", "peak_gain": "peak gain"} if corrected else {}) | metrics
    cells: dict[tuple[str, str], dict[str, Estimate]] = {}
    for item in (item for item in contrasts if item.metric in metrics):
        cells.setdefault((f"{item.first} minus {item.second}", item.within), {})[item.metric] = (
            item.difference
        )
    rows = [
        [*key, *(scale.gain(own.get(name, Estimate())) for name in metrics)] for key, own in cells.items()
    ]
    title += f", {SIDES['corrected' if corrected else 'raw']}"
    return filled(Table(title, ["difference", "within", *metrics.values()], rows))


def law_table(result: Analysis, side: str) -> Table:
    rows = []
    for group in result.groups:
        fit = (getattr(group, side) or Metrics()).retention
        if fit and (best := fit.best_law):
            wins = "" if math.isnan(best.wins) else f" ({best.wins:.0%})"
            rows.append([*names(group), *(interval(law.tail_rmse) for law in fit.laws), best.name + wins])
    return Table(
        f"Decay laws, {SIDES[side]}: the error on the held-out tail",
        ["arm", "kind", "log-linear", "power", "exponential", "best (in resamples)"],
        rows,
    )


def split_tables(result: Analysis) -> list[Table]:
    tables, scale = [], Scale.of(result)
    for split in result.splits:
        corrected = any(group.final_gain.known for group in split.groups)
        metrics = [f"{'corrected_' * corrected}{name}" for name in ("effectivity", "decay_constant")]
        rows = [
            [
                *names(g),
                f"{g.stratum} ({g.probes})",
                *(scale.gain(g.get(m)) for m in ("final_gain", *metrics)),
            ]
            for g in split.groups
        ]
        columns = ["arm", "kind", "probes", "final gain", "effectivity", "decay constant"]
        title, way = f"By {split.by.replace('_', ' ')}", SIDES["corrected" if corrected else "raw"]
        note = f"{split.description} {marked(split.groups)}".strip()
        tables.append(filled(Table(f"{title}, {way}", columns, rows, note)))
        tables.append(contrast_table(split.contrasts, scale, f"{title}: contrasts", corrected))
    return tables


def sections(view: Overview) -> dict[str, list[Table]]:
    """All of a run's tables but its strata, under the page's headings. Some may have no rows."""
    result, scale, summary = view.result, view.scale(), view.summary
    ranked = [ranking_table(leading(summary.rankings), scale, "arm")] if summary.rankings else []
    first = dict.fromkeys([scale.measure, "accuracy"])
    return {
        "Results": [
            *([summary_table(view)] if summary.rankings else []),
            *(table for table in ranked if len(table.rows) > 1),
            knowledge_table(view),
            *(levels_table(view, m) for m in first),
        ],
        "Doses": dose_tables(view),
        "Learning and forgetting": [
            learning_table(result),
            lost_table(view),
            *(forgetting_table(result, side) for side in ("corrected", "raw")),
        ],
        "Details": [
            *(levels_table(view, m) for m in (*summary.measures, "greedy") if m not in first),
            rank_table(view),
            *(contrast_table(result.contrasts, scale, "Contrasts", corrected) for corrected in (True, False)),
            *(law_table(result, side) for side in ("corrected", "raw")),
            forgetting_table(result, "control"),
        ],
    }
