"""The verdicts as a grid, as the table of their evidence, and as plain data."""

from collections.abc import Mapping, Sequence

from analysis.report.tables import chance_note, net_note
from analysis.report.types import Row, Table
from analysis.report.wording import NONE, Scale, filled, listed
from analysis.stats.estimates import Estimate
from analysis.stats.run import Analysis
from analysis.stats.verdicts import Verdict
from probes.log.types import regime_named

MEANINGS = {
    "learned": "clearly above the controls after being taught",
    "kept": "still so at the end",
    "forgetting": "it clearly fell in between",
    "likelier": "the answers' log probability rose, which familiarity alone can do",
    "still likelier": "also at the end",
    "fading": "that gain clearly fell",
    "only likelier": "the answers' log probability rose, but the stricter evidence did not clearly",
    "replaced": "another version is taught later, so what is lost does not count as forgetting",
    "gained": "it clearly rose between the two steps, net of the controls",
    "fell": "it clearly fell between the two steps, net of the controls",
}


def _words(verdict: Verdict) -> list[str]:
    if verdict.rose is None:
        return ["not measurable"]
    replaced = ["replaced"] if verdict.evidence.replaced else []
    if verdict.fell:
        return ["fell", *replaced]
    if verdict.of_span and verdict.rose:
        return ["gained" if verdict.learned else "likelier"]
    if not verdict.rose:
        unclear = "no clear change" if verdict.of_span else "no clear gain"
        return ["only likelier" if verdict.likelier else unclear]
    words = ("learned", "kept", "forgetting") if verdict.learned else ("likelier", "still likelier", "fading")
    answers = zip(words, (True, verdict.stayed, verdict.forgetting), strict=True)
    return [*(word for word, seen in answers if seen), *replaced]


def verdict_grid(by_run: Mapping[str, Sequence[Verdict]], scale: Scale) -> Table | None:
    """Arms by kinds. Runs are named if there are several."""
    cells = {
        (f"{label}: {v.evidence.arm}" if len(by_run) > 1 else v.evidence.arm, v.evidence.kind): _words(v)
        for label, verdicts in by_run.items()
        for v in verdicts
    }
    if not cells:
        return None
    arms, kinds = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    rows = [[arm, *(", ".join(cells.get((arm, kind), [NONE])) for kind in kinds)] for arm in arms]
    measures = dict.fromkeys(v.evidence.measure.label for verdicts in by_run.values() for v in verdicts)
    used = {word for words in cells.values() for word in words}
    note = " ".join(f"{word.capitalize()}: {meaning}." for word, meaning in MEANINGS.items() if word in used)
    return Table(
        f"Verdicts{scale.over_span}, judged by {listed(list(measures))}",
        ["arm", *kinds],
        rows,
        note,
        "comparison-verdicts" if "" not in by_run else "verdicts",
    )


def evidence_table(result: Analysis) -> Table | None:
    """Each verdict beside the number that decides it, and beside the values that the first figure marks."""
    verdicts = [verdict for verdict in result.verdicts if verdict.rose is not None]
    if not verdicts or result.settings.between:
        return None
    scales = {verdict.evidence.measure: Scale.of(result, verdict.evidence.measure) for verdict in verdicts}
    shown = [verdict.shown for verdict in verdicts if verdict.shown.measure.is_share]

    def judged(estimate: Estimate, scale: Scale, tested: bool = True) -> str:
        clear = result.test.above(estimate)
        if clear is None or not tested:
            return scale.gain(estimate)
        answer = "yes" if clear else "no"
        if estimate.positive and not clear:
            answer += "†"
        return f"{answer}: {scale.gain(estimate)}"

    rows = []
    for verdict in verdicts:
        group = verdict.evidence
        scale = scales[group.measure]
        plain = Scale.of(result, verdict.shown.measure)
        levels = [
            plain.level(verdict.shown.get(name)) if plain.is_share else NONE for name in ("peak", "end")
        ]
        read_at = [*(group.peak_read_at or ()), *(verdict.shown.peak_read_at or ())]
        steps = "–".join(f"{step:,}" for step in sorted({min(read_at), max(read_at)})) if read_at else NONE
        gains = (
            judged(group.peak_gain, scale),
            judged(group.final_gain, scale),
            judged(group.lost, scale, bool(verdict.rose)),
        )
        rows.append([group.arm, group.kind, scale.name if len(scales) > 1 else NONE, steps, *gains, *levels])
    for group in result.in_measure(shown[0].measure) if shown else ():
        if regime_named(group.regime).is_control:
            rows.append(
                [group.arm, group.kind, *[NONE] * 6, Scale.of(result, group.measure).level(group.get("end"))]
            )
    name = shown[0].measure.label if shown else ""
    columns = [
        "arm",
        "kind",
        "evidence",
        "read at step",
        "gain there",
        "gain at the end",
        "fall between",
        f"{name} there",
        "at the end",
    ]
    notes = [net_note(Scale.of(result), result.groups), chance_note(shown)]
    if any(verdict.evidence.peak_read_at for verdict in verdicts):
        notes.insert(
            1, "The first gain is read after each fact's last encounter instead, where the curves are marked."
        )
    if any("†" in cell for row in rows for cell in row[4:7]):
        notes.append(
            f"† This interval leaves out 0, but among the report's {result.test.claims} tests chance could do that."
        )
    title = "The evidence: " + listed([f"{scale.name} in {scale.unit}" for scale in scales.values()])
    return filled(Table(title, columns, rows, " ".join(filter(None, notes)), "evidence"))


def verdict_rows(verdicts: Sequence[Verdict]) -> list[Row]:
    return [
        {"arm": v.evidence.arm, "kind": v.evidence.kind, "measure": v.evidence.measure.name}
        | {"learned": v.learned, "kept": v.kept, "forgetting": v.forgetting, "likelier": v.likelier}
        | {"replaced": v.evidence.replaced}
        for v in verdicts
    ]
