"""A run's results in a few fixed sentences. Each follows from a verdict, or from the test that all claims share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from analysis.report.updates import leakage_findings, update_findings
from analysis.report.wording import Scale, amount, amounts, counted, listed, probes_of, quoted
from analysis.stats.doses import DoseSeries
from analysis.stats.estimates import Estimate
from analysis.stats.results import Group
from analysis.stats.run import Analysis
from analysis.stats.verdicts import Verdict
from probes.log.notices import CAVEATS, Notice
from probes.log.types import regime_named
from probes.measures import ANSWERED, Measure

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

    risen = [verdict for verdict in judged if verdict.rose]
    headline = _first_kind(risen or judged, result)  # those whose numbers the first sentence quotes
    kind = headline[0].evidence.kind
    return [
        _learned(result, headline),
        *_other_verdicts(result, judged, headline),
        *_replied(result, kind),
        *update_findings(result),
        *caveats(result.warnings),
        *arms_differ(result),
        *(_dose(result, series) for series in result.doses if series.kind == result.doses[0].kind),
        *_lost(result, risen),
        *side_effects,
        _missed(result, judged, kind),
    ]


def caveats(warnings: Iterable[Notice]) -> Iterator[str]:
    """The warnings that qualify a verdict."""
    reasons = []
    for warning in warnings:
        if warning.code in ("familiarity", "one-seed", "shared-rows"):
            yield warning
        if warning.code in CAVEATS and CAVEATS[warning.code] not in reasons:
            reasons.append(CAVEATS[warning.code])
    if reasons:
        yield f"Take the verdicts with care: {listed(reasons, len(reasons))}. The warnings say more."


def _arms(verdicts: Sequence[Verdict], result: Analysis) -> str:
    arms = list(dict.fromkeys(verdict.evidence.arm for verdict in verdicts))
    if len(arms) == len(result.arms) > 1:
        return "both arms" if len(arms) == 2 else f"all {len(arms)} arms"
    return f"the {'arm' if len(arms) == 1 else 'arms'} {quoted(arms)}"


def _probes(verdicts: Sequence[Verdict], result: Analysis) -> str:
    """Such as "semantic probes in both arms, and reverse probes in the arm 'a'"."""
    kinds_by_place: dict[str, list[str]] = {}
    for kind in dict.fromkeys(verdict.evidence.kind for verdict in verdicts):
        of_kind = [verdict for verdict in verdicts if verdict.evidence.kind == kind]
        place = f" in {_arms(of_kind, result)}" if len(result.arms) > 1 else ""
        kinds_by_place.setdefault(place, []).append(kind)
    return ", and ".join(probes_of(*kinds) + place for place, kinds in kinds_by_place.items())


def _first_kind(verdicts: Sequence[Verdict], result: Analysis) -> list[Verdict]:
    """One rule picks the probes that are quoted, so that they are not the luckiest of many."""
    assert result.prepared
    kinds = result.prepared.kinds
    first = min(
        verdicts, key=lambda v: (v.evidence.measure.includes_familiarity, kinds.index(v.evidence.kind))
    )
    return [v for v in verdicts if (v.shown.kind, v.shown.measure) == (first.shown.kind, first.shown.measure)]


def _by_arm(
    result: Analysis, groups: Sequence[Group], statistic: str, write: Callable[[Estimate], str]
) -> str:
    """Each arm's value, or of many the lowest and the highest. A run's only arm is not named."""
    if len(result.arms) == 1:
        return write(groups[0].get(statistic))

    def named(group: Group) -> str:
        return f"{write(group.get(statistic))} in '{group.arm}'"

    if len(groups) <= MOST_NAMED:
        return listed([named(group) for group in groups])
    lowest, *_, highest = sorted(groups, key=lambda group: group.get(statistic).value)
    return f"between {named(lowest)} and {named(highest)}"


def _controls(result: Analysis, measure: Measure, kind: str) -> list[Group]:
    return [g for g in result.in_measure(measure) if g.kind == kind and regime_named(g.regime).is_control]


def _learned(result: Analysis, headline: Sequence[Verdict]) -> str:
    """The first finding. Its verdicts share a kind of probe, and either all rose or none did."""
    first, arms = headline[0], _arms(headline, result)
    kind = first.evidence.kind
    if first.learned:
        their = "its" if len(headline) == 1 else "their"
        claim = f"{arms[0].upper()}{arms[1:]} learned {their} facts"
    elif first.rose:
        claim = f"The answers became likelier in {arms}"
    elif first.evidence.measure.includes_familiarity:
        claim = "No answers clearly became likelier"
    else:
        claim = "No arm clearly learned its facts"

    if all(verdict.evidence.peak_gain.known for verdict in headline):
        when, level, gain = "After the last encounter", "peak", "peak_gain"
    else:
        when, level, gain = "At the end", "end", "final_gain"

    if first.rose and first.shown.measure.is_share:
        scale = Scale.of(result, first.shown.measure)
        levels = _by_arm(result, [verdict.shown for verdict in headline], level, scale.level)
        controls = _controls(result, scale.measure, kind)[0]
        return (
            f"{claim}. {when}, {scale.name} on {probes_of(kind)} is {levels}. The controls end at "
            f"{scale.level(controls.get('end'))}, and chance is {first.shown.chance:.1%}."
        )
    scale = Scale.of(result, first.evidence.measure)
    gains = _by_arm(result, [verdict.evidence for verdict in headline], gain, scale.gain)
    return (
        f"{claim}. {when}, the gain in {scale.name} on {probes_of(kind)} is {gains}, in {scale.unit} and net "
        "of the controls."
    )


def _replied(result: Analysis, kind: str) -> Iterator[str]:
    """How often the replies are right."""
    groups = [group for group in result.in_measure(ANSWERED) if group.kind == kind and group.get("end").known]
    taught = [group for group in groups if group.taught]
    if not taught:
        return
    write = Scale.of(result, ANSWERED).level
    sentence = f"On {probes_of(kind)}, the share of replies that give the answer"
    if all(group.get("peak").known for group in taught):
        sentence += f" is {_by_arm(result, taught, 'peak', write)} after the last encounter. It"
    sentence += f" ends at {_by_arm(result, taught, 'end', write)}"
    controls = [group for group in groups if regime_named(group.regime).is_control]
    if controls:
        sentence += f", against {write(controls[0].get('end'))} for the controls"
    yield f"{sentence}."


def _span(result: Analysis, judged: Sequence[Verdict]) -> Iterator[str]:
    """What happened between the two steps of `between`."""
    span = Scale.of(result).over_span
    risen = [verdict for verdict in judged if verdict.rose]
    fallen = [verdict for verdict in judged if verdict.fell]
    for verb, verdicts in (("rose", risen), ("fell", fallen)):
        if verdicts:
            measures = listed(list(dict.fromkeys(verdict.evidence.measure.label for verdict in verdicts)))
            yield f"Net of the controls, {measures} {verb}{span} on {_probes(verdicts, result)}."
    if not risen and not fallen:
        yield f"Net of the controls, no arm clearly changed{span}."

    kind = _first_kind(risen + fallen or judged, result)[0].evidence.kind
    evidence = [group for group in result.claims.evidence if group.kind == kind]
    scale = Scale.of(result, evidence[0].measure)
    alike = [group for group in evidence if group.measure is scale.measure]
    gains = _by_arm(result, alike, "final_gain", scale.gain)
    sentence = f"Over that span, the gain in {scale.name} on {probes_of(kind)} is {gains}, in {scale.unit}."
    unclear = [group.final_gain for group in evidence if not result.test.sign(group.final_gain)]
    if any(gain.positive or gain.scaled(-1).positive for gain in unclear):
        sentence += " Some of these intervals leave out 0, but do not pass the test of all claims together."
    yield sentence
    yield from _replaced(fallen, result)


def _replaced(verdicts: Sequence[Verdict], result: Analysis) -> Iterator[str]:
    replaced = [verdict for verdict in verdicts if verdict.evidence.replaced]
    if replaced:
        arms = _arms(replaced, result)
        yield f"Another version of facts in {arms} is taught later, so no loss there counts as forgetting."


def _other_verdicts(
    result: Analysis, judged: Sequence[Verdict], headline: Sequence[Verdict]
) -> Iterator[str]:
    """Name the groups that the first finding leaves out."""
    any_rose, kind = headline[0].rose, headline[0].evidence.kind
    said = {(verdict.evidence.arm, kind) for verdict in headline if verdict.rose}
    rest = [v for v in judged if (v.evidence.arm, v.evidence.kind) not in said]
    # An arm of the headline's kind is left for here if another measure decided its verdict.
    same_kind = [v for v in rest if v.learned and v.evidence.kind == kind]
    other_kinds = [v for v in rest if v.learned and v.evidence.kind != kind]
    flat = [v for v in rest if any_rose and not v.rose and not v.likelier]
    familiar = [v for v in rest if v.likelier and v.learned is False]
    only_logprob = [v for v in rest if v.rose and v.learned is None]
    unmeasured = [v for v in result.verdicts if v.rose is None]
    templates = [
        (same_kind, "By another measure, the facts were also learned on {}."),
        (other_kinds, "That carried over to {}."),
        (flat, "On {}, there is no clear gain."),
        (familiar, "On {}, the answers became likelier, but familiarity could explain that."),
        (only_logprob, "The answers also became likelier on {}."),
        (unmeasured, "The log gives no verdict on {}."),
    ]
    sentences = [text.format(_probes(verdicts, result)) for verdicts, text in templates if verdicts]
    if sentences:
        yield " ".join(sentences)


def arms_differ(result: Analysis) -> Iterator[str]:
    measures = {(group.arm, group.kind): group.measure for group in result.claims.evidence}
    clear = []
    for item in result.claims.differences:
        sign = result.test.sign(item.difference)
        if not sign:
            continue
        higher, lower = (item.first, item.second) if sign > 0 else (item.second, item.first)
        scale = Scale.of(result, measures[higher, item.within])
        gap = scale.said(item.difference.scaled(sign))
        verb = "gains more than" if scale.between else "ends above"
        clear.append(f"'{higher}' {verb} '{lower}' on {probes_of(item.within)}, by {gap} of {scale.name}")
    if len(clear) > MOST_NAMED:
        clear[MOST_NAMED:] = [f"and {len(clear) - MOST_NAMED} more such differences are clear"]
    span = Scale.of(result).over_span
    if clear:
        yield f"The arms differ{span}: {'; '.join(clear)}."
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
    headline = _first_kind(tested, result)
    kind = headline[0].evidence.kind
    evidence = Scale.of(result, headline[0].evidence.measure)
    shown = Scale.of(result, headline[0].shown.measure)

    sentences = []
    fading = [verdict for verdict in tested if verdict.forgetting]
    if fading:
        sentences.append(f"Part of the gain was lost on {_probes(fading, result)}.")
    together = result.claims.lost_together.get(kind, Estimate())
    if result.test.above(together) and not all(verdict.forgetting for verdict in headline):
        sentences.append(f"Taken together, the arms lost part of their gain on {probes_of(kind)}.")
    if not sentences and any(verdict.evidence.lost.positive for verdict in headline):
        sentences.append(
            "Part of the gain may have been lost: its own interval says so, but not the test of all claims together."
        )
    if not sentences:
        sentences.append("No clear part of the gain was lost.")
    alike = [verdict.evidence for verdict in headline if verdict.evidence.measure is evidence.measure]
    fall = _by_arm(result, alike, "lost", evidence.gain)
    sentences.append(
        f"By step {result.log.steps[-1]:,}, the fall in {evidence.name} on {probes_of(kind)} is "
        f"{fall}, in {evidence.unit}."
    )
    if any(group.lost.value < 0 for group in alike):
        sentences.append("A negative fall is a further rise.")
    if shown.is_share:
        ends = _by_arm(result, [verdict.shown for verdict in headline], "end", shown.level)
        sentences.append(f"There, {shown.name} ends at {ends}.")
    gone = [verdict for verdict in risen if verdict.stayed is False]
    if gone:
        sentences.append(f"No clear gain is left on {_probes(gone, result)}.")
    yield " ".join(sentences)


def _missed(result: Analysis, judged: Sequence[Verdict], kind: str) -> str:
    """For what was not seen, the largest size that the data allow. Arms are compared on one kind of probe."""
    limits: dict[str, tuple[float, Scale]] = {}

    def allow(what: str, estimate: Estimate, measure: Measure) -> None:
        size = result.test.largest_allowed(estimate)
        largest = limits[what][0] if what in limits else 0
        if size > largest:
            limits[what] = size, Scale.of(result, measure)

    for verdict in judged:
        if not verdict.rose:
            group = verdict.evidence
            for gain in (group.final_gain, group.peak_gain):
                allow(f"a gain on {probes_of(group.kind)}", gain, group.measure)
    measures = {group.arm: group.measure for group in result.claims.evidence if group.kind == kind}
    for item in result.claims.differences:
        if item.within == kind and not result.test.sign(item.difference):
            for gap in (item.difference, item.difference.scaled(-1)):
                allow(f"a difference between arms on {probes_of(kind)}", gap, measures[item.first])

    sizes: list[str] = []
    units_differ = len({scale for _, scale in limits.values()}) > 1
    for what, (size, scale) in limits.items():
        text = f"{what} of up to {size:.2g}"
        if units_differ or not sizes:
            text += f" {scale.unit} of {scale.name}"
        sizes.append(text)

    if len(result.seeds) > 1:
        runs, covered = "runs", "other facts and other seeds"
    else:
        runs, covered = "run", "other facts in this one run, and not other seeds"
    missed = f"The {runs} could have missed {listed(sizes, MOST_NAMED + 1)}. " if sizes else ""
    return f"{missed}The intervals cover {covered}."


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
    where = f"On the {probes_of(series.kind)} of the {series.regime} arms"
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
        where = "" if group.kind == "probe" else f" on {probes_of(group.kind)}"  # a table's default kind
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
    loss = result.held_out_loss
    if loss and loss["last_step"] > loss["first_step"]:
        yield (
            f"The held-out loss went from {loss['start']:.3f} to {loss['end']:.3f} nats per token between steps "
            f"{loss['first_step']:,} and {loss['last_step']:,}. It is measured on one fixed text, so it has no "
            "interval."
        )
