"""A run's results in a few fixed sentences. Each follows from a verdict, or from the test that all claims share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from analysis.report.updates import leakage_findings, update_findings
from analysis.report.wording import Scale, amount, amounts, counted, listed, quoted
from analysis.stats.doses import DoseSeries
from analysis.stats.estimates import Estimate
from analysis.stats.results import Group
from analysis.stats.run import Analysis
from analysis.stats.verdicts import Verdict
from probes.log.notices import CAVEATS, Notice
from probes.log.types import regime_named
from probes.measures import ANSWERED

MOST_NAMED = 4  # arms, kinds or differences in one sentence


def run_findings(result: Analysis) -> list[str]:
    """What was learned and what was not, whether the arms differ, what was lost, and what could have been missed."""
    if result.log is None:
        return [
            "This file holds only mean retainability curves. It gives their decay constants, but no gains and "
            "no intervals, so it cannot show what was learned or whether two arms differ."
        ]
    if len(result.log.steps) < 2:
        return [f"The log holds only step {result.log.steps[0]:,}, so it shows levels and no change."]
    judged = [verdict for verdict in result.verdicts if verdict.rose is not None]
    side_effects = [*leakage_findings(result), *_changes(result), *_held_out(result), *_branch(result)]
    if not judged:
        return [_no_verdict(result), *update_findings(result), *side_effects, *caveats(result.warnings)]
    if result.settings.between:
        return [*_span(result, judged), *caveats(result.warnings), *arms_differ(result), *side_effects]
    return [
        _learned(result, judged),
        *_other_kinds(result, judged),
        *_replied(result, judged),
        *update_findings(result),
        *caveats(result.warnings),
        *arms_differ(result),
        *(_dose(result, series) for series in result.doses if series.kind == result.doses[0].kind),
        *_lost(result, [verdict for verdict in judged if verdict.rose]),
        *side_effects,
        _missed(result, judged),
    ]


def caveats(warnings: Iterable[Notice]) -> Iterator[str]:
    """The warnings that qualify a verdict."""
    warnings = list(warnings)
    yield from (warning for warning in warnings if warning.code in ("familiarity", "one-seed", "shared-rows"))
    if reasons := list(
        dict.fromkeys(CAVEATS[warning.code] for warning in warnings if warning.code in CAVEATS)
    ):
        yield f"Take the verdicts with care: {listed(reasons, len(reasons))}. The warnings say more."


def _arms(verdicts: Sequence[Verdict], result: Analysis) -> str:
    arms = list(dict.fromkeys(verdict.evidence.arm for verdict in verdicts))
    if len(arms) == len(result.arms) > 1:
        return "both arms" if len(arms) == 2 else f"all {len(arms)} arms"
    return f"the {'arm' if len(arms) == 1 else 'arms'} {quoted(arms)}"


def _probes(verdicts: Sequence[Verdict], result: Analysis) -> str:
    """Such as "semantic probes in both arms, and reverse probes in the arm 'a'"."""
    kinds: dict[str, list[str]] = {}  # by the arms
    for kind in dict.fromkeys(verdict.evidence.kind for verdict in verdicts):
        own = [verdict for verdict in verdicts if verdict.evidence.kind == kind]
        kinds.setdefault(f" in {_arms(own, result)}" if len(result.arms) > 1 else "", []).append(kind)
    return ", and ".join(f"{listed(own)} probes{arms}" for arms, own in kinds.items())


def _first_kind(verdicts: Sequence[Verdict], result: Analysis) -> list[Verdict]:
    """One rule picks the probes that are quoted, so that they are not the luckiest of many."""
    assert result.prepared
    kinds = result.prepared.kinds
    first = min(
        verdicts, key=lambda v: (v.evidence.measure.includes_familiarity, kinds.index(v.evidence.kind))
    )
    return [v for v in verdicts if (v.shown.kind, v.shown.measure) == (first.shown.kind, first.shown.measure)]


def _by_arm(groups: Sequence[Group], statistic: str, write: Callable[[Estimate], str]) -> str:
    """Each arm's value, or of many the lowest and the highest."""
    ordered = sorted(groups, key=lambda group: group.get(statistic).value)
    named = [ordered[0], ordered[-1]] if len(groups) > MOST_NAMED else groups
    values = [f"{write(group.get(statistic))} in '{group.arm}'" for group in named]
    return f"between {values[0]} and {values[1]}" if len(groups) > MOST_NAMED else listed(values)


def _learned(result: Analysis, judged: Sequence[Verdict]) -> str:
    risen = [verdict for verdict in judged if verdict.rose]
    own = _first_kind(risen or judged, result)
    evidence, shown = Scale.of(result, own[0].evidence.measure), Scale.of(result, own[0].shown.measure)
    arms, kind = _arms(own, result), own[0].evidence.kind
    if not risen:
        claim = (
            "No answers clearly became likelier"
            if evidence.measure.includes_familiarity
            else "No arm clearly learned its facts"
        )
    elif own[0].learned:
        their = "its" if len(own) == 1 else "their"
        claim = f"{arms[0].upper()}{arms[1:]} learned {their} facts"
    else:
        claim = f"The answers became likelier in {arms}"
    at_peak = all(verdict.evidence.peak_gain.known for verdict in own)
    when = "After the last encounter" if at_peak else "At the end"
    if risen and shown.is_share:
        levels = _by_arm([verdict.shown for verdict in own], "peak" if at_peak else "end", shown.level)
        controls = (
            g
            for g in result.in_measure(shown.measure)
            if g.kind == kind and regime_named(g.regime).is_control
        )
        return (
            f"{claim}. {when}, {shown.name} on {kind} probes is {levels}. The controls end at "
            f"{shown.level(next(controls).get('end'))}, and chance is {own[0].shown.chance:.1%}."
        )
    gains = _by_arm(
        [verdict.evidence for verdict in own], "peak_gain" if at_peak else "final_gain", evidence.gain
    )
    return (
        f"{claim}. {when}, the gain in {evidence.name} on {kind} probes is {gains}, in {evidence.unit} and net of "
        "the controls."
    )


def _replied(result: Analysis, judged: Sequence[Verdict]) -> Iterator[str]:
    """How often the replies are right, on the kind that the first sentence quotes."""
    risen = [verdict for verdict in judged if verdict.rose]
    kind = _first_kind(risen or judged, result)[0].evidence.kind
    groups = [group for group in result.in_measure(ANSWERED) if group.kind == kind and group.get("end").known]
    taught = [group for group in groups if group.taught]
    if not taught:
        return
    write = Scale.of(result, ANSWERED).level
    sentence = f"On {kind} probes, the share of replies that give the answer"
    if all(group.get("peak").known for group in taught):
        sentence += f" is {_by_arm(taught, 'peak', write)} after the last encounter. It"
    sentence += f" ends at {_by_arm(taught, 'end', write)}"
    controls = [group for group in groups if regime_named(group.regime).is_control]
    if controls:
        sentence += f", against {write(controls[0].get('end'))} for the controls"
    yield f"{sentence}."


def _span(result: Analysis, judged: Sequence[Verdict]) -> Iterator[str]:
    """What happened between the two steps of `between`."""
    moved = [verdict for verdict in judged if verdict.rose or verdict.fell]
    kind = _first_kind(moved or judged, result)[0].evidence.kind
    span = Scale.of(result).over_span
    for verb, own in (("rose", [v for v in moved if v.rose]), ("fell", [v for v in moved if v.fell])):
        if own:
            names = listed(list(dict.fromkeys(verdict.evidence.measure.label for verdict in own)))
            yield f"Net of the controls, {names} {verb}{span} on {_probes(own, result)}."
    if not moved:
        yield f"Net of the controls, no arm clearly changed{span}."
    evidence = [group for group in result.claims.evidence if group.kind == kind]
    scale = Scale.of(result, evidence[0].measure)
    gains = _by_arm([group for group in evidence if group.measure is scale.measure], "final_gain", scale.gain)
    sentence = f"Over that span, the gain in {scale.name} on {kind} probes is {gains}, in {scale.unit}."
    unclear = [group.final_gain for group in evidence if not result.test.sign(group.final_gain)]
    if any(gain.positive or gain.scaled(-1).positive for gain in unclear):
        sentence += " Some of these intervals leave out 0, but do not pass the test of all claims together."
    yield sentence
    yield from _replaced([verdict for verdict in moved if verdict.fell], result)


def _replaced(verdicts: Sequence[Verdict], result: Analysis) -> Iterator[str]:
    if replaced := [verdict for verdict in verdicts if verdict.evidence.replaced]:
        arms = _arms(replaced, result)
        yield f"Another version of facts in {arms} is taught later, so no loss there counts as forgetting."


def _other_kinds(result: Analysis, judged: Sequence[Verdict]) -> Iterator[str]:
    risen = [verdict for verdict in judged if verdict.rose]
    quoted_first = _first_kind(risen, result) if risen else []
    rest = [verdict for verdict in judged if not any(verdict is own for own in quoted_first)]
    sentences = []
    if carried := [verdict for verdict in rest if verdict.learned]:
        sentences.append(f"That carried over to {_probes(carried, result)}.")
    if risen and (flat := [verdict for verdict in rest if not verdict.rose and not verdict.likelier]):
        sentences.append(f"On {_probes(flat, result)}, there is no clear gain.")
    if familiar := [verdict for verdict in rest if verdict.likelier and verdict.learned is False]:
        sentences.append(
            f"On {_probes(familiar, result)}, the answers became likelier, but familiarity could explain that."
        )
    if unjudged := [verdict for verdict in rest if verdict.rose and verdict.learned is None]:
        sentences.append(f"The answers also became likelier on {_probes(unjudged, result)}.")
    if unmeasured := [verdict for verdict in result.verdicts if verdict.rose is None]:
        sentences.append(f"The log gives no verdict on {_probes(unmeasured, result)}.")
    if sentences:
        yield " ".join(sentences)


def arms_differ(result: Analysis) -> Iterator[str]:
    clear, scales = [], {(g.arm, g.kind): Scale.of(result, g.measure) for g in result.claims.evidence}
    for item in result.claims.differences:
        if sign := result.test.sign(item.difference):
            higher, lower = (item.first, item.second)[::sign]
            scale = scales[higher, item.within]
            gap = scale.said(item.difference.scaled(sign))
            verb = "gains more than" if scale.between else "ends above"
            clear.append(f"'{higher}' {verb} '{lower}' on {item.within} probes, by {gap} of {scale.name}")
    span = Scale.of(result).over_span
    if clear:
        more = (
            f"; and {len(clear) - MOST_NAMED} more such differences are clear"
            if len(clear) > MOST_NAMED
            else ""
        )
        yield f"The arms differ{span}: {'; '.join(clear[:MOST_NAMED])}{more}."
    elif result.claims.differences:
        yield f"The arms do not clearly differ{span or ' at the end'}."


def _lost(result: Analysis, risen: Sequence[Verdict]) -> Iterator[str]:
    yield from _replaced(risen, result)
    risen = [verdict for verdict in risen if not verdict.evidence.replaced]
    tested = [verdict for verdict in risen if verdict.forgetting is not None]
    if not tested:
        if any(verdict.evidence.injected for verdict in risen):
            yield "Forgetting could not be measured: that needs three scored steps after the last encounter."
        return
    assert result.log
    own, fading = _first_kind(tested, result), [verdict for verdict in tested if verdict.forgetting]
    evidence, shown = Scale.of(result, own[0].evidence.measure), Scale.of(result, own[0].shown.measure)
    kind, sentences = own[0].evidence.kind, []
    if fading:
        sentences.append(f"Part of the gain was lost on {_probes(fading, result)}.")
    together = result.claims.lost_together.get(kind, Estimate())
    if result.test.above(together) and not all(verdict.forgetting for verdict in own):
        sentences.append(f"Taken together, the arms lost part of their gain on {kind} probes.")
    if not sentences and any(verdict.evidence.lost.positive for verdict in own):
        sentences.append(
            "Part of the gain may have been lost: its own interval says so, but not the test of all claims together."
        )
    if not sentences:
        sentences.append("No clear part of the gain was lost.")
    alike = [verdict.evidence for verdict in own if verdict.evidence.measure is evidence.measure]
    fall = _by_arm(alike, "lost", evidence.gain)
    sentences.append(
        f"By step {result.log.steps[-1]:,}, the fall in {evidence.name} on {kind} probes is "
        f"{fall}, in {evidence.unit}."
    )
    if shown.is_share:
        sentences.append(
            f"There, {shown.name} ends at {_by_arm([verdict.shown for verdict in own], 'end', shown.level)}."
        )
    if gone := [verdict for verdict in risen if verdict.stayed is False]:
        sentences.append(f"No clear gain is left on {_probes(gone, result)}.")
    yield " ".join(sentences)


def _missed(result: Analysis, judged: Sequence[Verdict]) -> str:
    """For what was not seen, the largest size that the data allow."""
    limits: dict[str, tuple[float, Scale]] = {}

    def allow(what: str, found: Estimate, group: Group) -> None:
        size = result.test.largest_allowed(found)
        if size > limits.get(what, (0.0,))[0]:
            limits[what] = size, Scale.of(result, group.measure)

    for group in (verdict.evidence for verdict in judged if not verdict.rose):
        allow(f"a gain on {group.kind} probes", group.final_gain, group)
        allow(f"a gain on {group.kind} probes", group.peak_gain, group)
    kind = _first_kind([verdict for verdict in judged if verdict.rose] or judged, result)[0].evidence.kind
    first = next(group for group in result.claims.evidence if group.kind == kind)
    for item in result.claims.differences:
        if item.within == first.kind and not result.test.sign(item.difference):
            allow(f"a difference between arms on {first.kind} probes", item.difference, first)
            allow(f"a difference between arms on {first.kind} probes", item.difference.scaled(-1), first)
    units = {scale for _, scale in limits.values()}
    sizes = [
        f"{what} of up to {size:.2g}"
        + (f" {scale.unit} of {scale.name}" if len(units) > 1 or not place else "")
        for place, (what, (size, scale)) in enumerate(limits.items())
    ]
    runs = "runs" if len(result.seeds) > 1 else "run"
    missed = f"The {runs} could have missed {listed(sizes, MOST_NAMED + 1)}. " if sizes else ""
    if len(result.seeds) > 1:
        return f"{missed}The intervals cover other facts and other seeds."
    return f"{missed}The intervals cover other facts in this one run, and not other seeds."


def dose_goal(scale: Scale, series: DoseSeries) -> str:
    if series.quantity == "level":
        return f"{scale.name} of {series.level:.0%}"
    return f"{series.quantity} of {series.level:.3g} {scale.unit}"


def _dose(result: Analysis, series: DoseSeries) -> str:
    scale, (fewest, most) = Scale.of(result), series.tested
    write = scale.level if series.quantity == "level" else scale.said
    first, *_, last = (point for point in series.points if point.copies)
    change = (
        f"from {write(first.value)} with {counted(round(first.copies, 1), 'copy', 'copies')} to "
        f"{write(last.value)} with {amount(last.copies)}"
    )
    what = scale.name if series.quantity == "level" else f"{series.quantity} in {scale.name}"
    where = f"On the {series.kind} probes of the {series.regime} arms"
    if not result.test.above(result.dose_slopes.get((series.regime, series.kind), Estimate())):
        return f"{where}, more copies do not clearly help: the final {what} goes {change}."
    needed = series.needed
    count = amounts(needed, fewest, most)
    if needed.value == 0 and math.isfinite(needed.high):
        count = f"at most {amount(max(fewest, needed.high))}"
    elif math.isinf(needed.value) and needed.low > 0:
        count = f"more than {amount(min(most, needed.low))}"
    return (
        f"{where}, more copies help: the final {what} goes {change}. The number of copies needed for a final "
        f"{dose_goal(scale, series)} is {count}."
    )


def _no_verdict(result: Analysis) -> str:
    assert result.log
    steps = result.log.steps
    lacking = "taught facts, two controls and a scored step before the first encounter"
    return (
        f"The log shows only how the scores moved over {len(steps):,} scored steps, from {steps[0]:,} to "
        f"{steps[-1]:,}, and not why. A verdict needs {lacking}."
    )


def _changes(result: Analysis) -> Iterator[str]:
    """Plain changes: those of watched facts, or of every arm where there is no verdict."""
    groups = [group for group in result.claims.changes if group.get("change").known]
    groups = sorted(groups, key=lambda group: group.measure.includes_familiarity)[: 2 * MOST_NAMED]
    for group in groups:
        scale, change = Scale.of(result, group.measure), group.get("change")
        verb = {1: "rose", -1: "fell"}.get(result.test.sign(change) or 0, "did not clearly change")
        where = "" if group.kind == "probe" else f" on {group.kind} probes"
        chance = "" if math.isnan(group.chance) else f", where chance is {group.chance:.1%}"
        yield (
            f"For '{group.arm}', the {scale.name}{where} {verb}{scale.over_span}: the change is "
            f"{scale.said(change)}, and it ends at {scale.level(group.get('end'))}{chance}."
        )
    if result.arms and any(
        not group.taught and not regime_named(group.regime).is_control for group in groups
    ):
        yield (
            "Any training moves watched facts. To see what the injections did to them, compare this run with one in "
            "which nothing is injected."
        )


def _branch(result: Analysis) -> Iterator[str]:
    assert result.log
    steps, branch = result.log.steps, result.meta.get("branch")
    if branch and not result.settings.between and steps[0] <= branch["step"] < steps[-1]:
        start = steps[steps <= branch["step"]][-1]
        yield (
            f"This run's own stage began at step {branch['step']:,}, and the numbers above include the earlier one. "
            f"For this stage alone, add --between {start},{steps[-1]}."
        )


def _held_out(result: Analysis) -> Iterator[str]:
    if (loss := result.held_out_loss) and loss["last_step"] > loss["first_step"]:
        yield (
            f"The held-out loss went from {loss['start']:.3f} to {loss['end']:.3f} nats per token between steps "
            f"{loss['first_step']:,} and {loss['last_step']:,}. It is measured on one fixed text, so it has no "
            "interval."
        )
