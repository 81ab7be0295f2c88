"""A run's results in plain words. Each sentence follows from an interval; none claims more than it."""

import math
from collections.abc import Iterator, Sequence

from analysis.report.overview import Overview
from analysis.report.wording import Scale, amount, amounts, counted, interval, listed, percent
from analysis.stats.results import Estimate, Group, Ranking
from analysis.stats.summary_types import DoseSeries, Outcome

MOST_KINDS = 4  # that get a sentence each


def run_findings(view: Overview) -> list[str]:
    """Who knows most, knowledge or familiarity, one encounter, forgetting, the rest, and the limits."""
    result, rankings = view.result, view.summary.rankings
    if result.log is None:
        return [
            "This file holds only mean retainability curves. It gives their decay constants, but no gains and "
            "no intervals, so it cannot show which arm learned most or whether two arms differ."
        ]
    if not result.groups or len(result.log.steps) < 2:
        return [*_levels_only(view), *_familiarity_notice(view), *_held_out(view)]
    if view.doses:  # a mean over kinds would blur the series, so its own kind leads
        rankings = tuple(sorted(rankings, key=lambda ranking: ranking.within != view.doses[0].kind))
    ranking = leading(rankings) if rankings else None
    leader = ranking.leader.name if ranking else view.arms[0]
    kind = ranking.within if ranking else None
    # One rule picks the group that is quoted, so that it is not the luckiest of many.
    groups = sorted(result.groups, key=lambda group: (group.arm != leader, group.kind != kind))
    ranked = [standing.name for standing in ranking.standings] if ranking else view.arms
    unranked = [f"'{arm}'" for arm in view.arms if arm not in ranked]
    watched = view.outcomes(regime="watch")[:MOST_KINDS]
    return [
        *leader_sentences(rankings, view.scale(), "arm", not unranked and _knows_most(view, leader, kind)),
        *[f"That leaves out {listed(unranked)}, for which the log gives no final gain."] * bool(unranked),
        *(_dose(view, series) for series in view.doses if series.kind == view.doses[0].kind),
        *_knowledge(view, leader, kind, ranking is not None and ranking.gained is not False),
        *_familiarity_notice(view),
        *_encounter(view, groups),
        _forgetting(view, groups),
        *(_change(view, outcome, "The watched facts'") for outcome in watched),
        *_held_out(view),
        _limits(view, ranking),
    ]


def _knows_most(view: Overview, leader: str, kind: str | None) -> bool:
    """False where the foils show that the lead in log probability may be one of familiarity."""
    specific = {share.arm: share.specific for share in view.summary.shares if share.kind == kind}
    if view.result.settings.measure != "logprob" or not (own := specific.get(leader)):
        return True
    return bool(own.positive) and all(own.value >= other.value for other in specific.values())


def leading(rankings: Sequence[Ranking]) -> Ranking:
    """The mean over all probes, unless it hides a gain that only some of them show."""
    return next((ranking for ranking in rankings if ranking.gained), rankings[0])


def leader_sentences(
    rankings: Sequence[Ranking], scale: Scale, noun: str, knows: bool = True
) -> Iterator[str]:
    """Say which arm, or which run, ends highest, and on which probes another one does."""
    if not rankings:
        yield f"No {noun} has a final gain to compare."
        return
    main = leading(rankings)
    name = (
        f"{scale.name} on {main.within} probes" if main.within else "mean " * (len(rankings) > 2) + scale.name
    )
    yield _leader_sentence(main, scale, noun, name, knows)
    exceptions = [
        f"'{ranking.leader.name}' on {ranking.within} probes"
        for ranking in rankings
        if ranking.gained
        and any(s.name == main.leader.name and s.behind.positive for s in ranking.standings[1:])
    ]
    if exceptions:
        yield f"On some probes another {noun} ends higher: {listed(exceptions)}."


def _leader_sentence(ranking: Ranking, scale: Scale, noun: str, name: str, knows: bool) -> str:
    leader, others, rivals = ranking.leader, ranking.standings[1:], ranking.rivals
    if ranking.gained is False:
        return (
            f"No {noun} ends clearly above {'the controls' if ranking.net else 'where it began'} in {name}: "
            f"the {'highest ' * bool(others)}final gain is {scale.said(leader.gain)}"
            + (f", which the best of {len(others) + 1} can reach by chance." if leader.gain.positive else ".")
        )
    net = "net of the controls" if ranking.net else "with no controls to remove drift"
    verb = "knows most at the end, with" if knows and ranking.net else "ends highest, with"
    verb = verb if others and not rivals else "ends with"
    sentence = f"The {noun} '{leader.name}' {verb} a gain in {name} of {scale.said(leader.gain)}, {net}."
    if rivals:
        names = listed([f"'{rival.name}' at {scale.gain(rival.gain)}" for rival in rivals])
        return f"No {noun} wins outright. {sentence} It is not clearly ahead of {names}."
    if others:
        return f"{sentence} It is ahead of the next {noun}, '{others[0].name}', by {scale.gain(others[0].behind)}."
    return sentence


def _probes(group: Group | Outcome) -> str:
    return f"the {group.kind} probes of '{group.arm}'"


def _knowledge(view: Overview, leader: str, kind: str | None, gained: bool) -> Iterator[str]:
    scale = view.scale("logprob")
    shares = {
        share.arm: share for share in view.summary.shares if share.kind == kind and share.specific.known
    }
    where = f" on {kind} probes" if kind else ""
    if (own := shares.get(leader)) and not gained:
        yield f"In the highest arm, the gain{where} that is specific to its facts is {scale.said(own.specific)}."
    elif own:
        part = f"{scale.said(own.specific)}" + (
            f", or {percent(own.share)} of the whole" if own.share.known else ""
        )
        verdict = "Knowledge shows in" if own.specific.positive else "No knowledge clearly shows in"
        yield (
            f"{verdict} the log probability of '{leader}'{where}: the gain that is specific to its facts is "
            f"{part}. The rest, {interval(own.familiarity)}, is familiarity, which also follows other facts' inputs."
        )
        best = max(shares.values(), key=lambda share: share.specific.value)
        if best.arm != leader and best.specific.positive:
            yield f"The highest specific gain{where} is that of '{best.arm}', at {scale.said(best.specific)}."
    scored = (o for o in view.outcomes("accuracy") if o.arm == leader and kind in (None, o.kind))
    if answers := next((outcome for outcome in scored if outcome.end.known), None):
        controls = [o for o in view.outcomes("accuracy", "control") if o.kind == answers.kind]
        yield (
            f"Accuracy on {_probes(answers)} ends at {percent(answers.end)}"
            + "".join(f", against {percent(other.end)} for the controls" for other in controls[:1])
            + f". Chance is {answers.chance:.1%}."
        )


def _familiarity_notice(view: Overview) -> list[str]:
    return [warning for warning in view.result.warnings if "include familiarity" in warning]


def _encounter(view: Overview, groups: Sequence[Group]) -> Iterator[str]:
    scale, tested = view.scale(), [g for g in groups if g.distinguishable is not None]
    clear = [group for group in tested if group.distinguishable]
    uncontrolled = () if view.outcomes(regime="control") else groups
    if clear:
        yield (
            f"One encounter adds {scale.said(clear[0].get('corrected_effectivity'))} to {_probes(clear[0])}, on "
            f"average and net of drift and noise. Its gain is clear in {_how_many(clear, tested)}."
        )
    elif tested:
        yield (
            f"The gain from a single encounter cannot be told from noise: it is "
            f"{scale.said(tested[0].get('corrected_effectivity'))} on {_probes(tested[0])}, and clear in no group."
        )
    elif group := next((group for group in uncontrolled if group.raw.effectivity.known), None):
        yield (
            f"One encounter adds {scale.said(group.raw.effectivity)} to {_probes(group)}. That is not corrected by "
            "controls, so some or all of it may be drift and noise."
        )
    elif scale.measure != "accuracy":
        yield "What one encounter adds could not be measured; the warnings say why."


def _how_many(clear: Sequence[Group], tested: Sequence[Group]) -> str:
    few = len(clear) <= 0.15 * len(tested)
    return f"{len(clear)} of {counted(len(tested), 'group')}" + ", which chance alone could give" * few


def _forgetting(view: Overview, groups: Sequence[Group]) -> str:
    tested = [group for group in groups if group.forgetting is not None]
    if not tested:
        return (
            "Forgetting could not be measured: that needs controls, a clear gain, and steps after its peak."
        )
    clear = [group for group in tested if group.forgetting]
    group = (clear or tested)[0]
    verdict = f"Forgetting was detected in {_how_many(clear, tested)}"
    if not clear:
        verdict = (
            f"No forgetting was detected in the {counted(len(tested), 'group')} where it could be measured"
        )
    elif untested := len(groups) - len(tested):
        verdict += f", and could not be measured in {untested} more"
    if not (fit := group.corrected and group.corrected.retention):
        return (
            f"{verdict}. After their last encounter, {_probes(group)} lost {view.scale().said(group.lost)}."
        )
    return (
        f"{verdict}. In the {fit.last_t:,} steps after their last peak, {_probes(group)} lost "
        f"{percent(fit.decay_constant)} of their gain per tenfold increase in steps."
    )


def dose_goal(scale: Scale, series: DoseSeries) -> str:
    if series.quantity == "level":
        return f"{scale.name} of {series.level:.0%}"
    return f"{series.quantity} of {series.level:.3g} {scale.unit}"


def _dose(view: Overview, series: DoseSeries) -> str:
    scale, (fewest, most) = view.scale(), series.tested
    write = scale.level if series.quantity == "level" else scale.said
    first, *_, last = (point for point in series.points if point.copies)
    change = (
        f"from {write(first.value)} with {counted(round(first.copies, 1), 'copy', 'copies')} to "
        f"{write(last.value)} with {amount(last.copies)}"
    )
    what = scale.name if series.quantity == "level" else series.quantity
    where = f"On the {series.kind} probes of the {series.regime} arms"
    if not series.rises:
        return f"{where}, more copies do not clearly help: the final {what} goes {change}."
    needed = series.needed
    count = amounts(needed, fewest, most)
    if needed.value == 0 and math.isfinite(needed.high):
        count = f"at most {amount(max(fewest, needed.high))}"
    elif math.isinf(needed.value) and needed.low > 0:
        count = f"more than {amount(min(most, needed.low))}"
    return (
        f"{where}, more copies help: the final {what} rises {change}. The number of copies needed for a final "
        f"{dose_goal(scale, series)} is {count}."
    )


def _change(view: Overview, outcome: Outcome, whose: str) -> str:
    scale, change = view.scale(outcome.measure), outcome.change
    verb = "rose" if change.positive else "fell" if change.high < 0 else "did not clearly change"
    where = "" if outcome.kind == "probe" else f" on {outcome.kind} probes"
    chance = "" if math.isnan(outcome.chance) else f", where chance is {outcome.chance:.1%}"
    return (
        f"{whose} {scale.name}{where} {verb}: the change is {scale.said(change)}, and it ends at "
        f"{scale.level(outcome.end)}{chance}."
    )


def _levels_only(view: Overview) -> Iterator[str]:
    log = view.result.log
    assert log is not None
    if len(log.steps) < 2:
        yield f"The log holds only step {log.steps[0]:,}, so it shows levels and no change."
        return
    yield (
        f"The log shows only how the scores moved over {len(log.steps):,} scored "
        f"steps, from {log.steps[0]:,} to {log.steps[-1]:,}. Nothing here says why they moved."
    )
    for measure in dict.fromkeys([view.result.settings.measure, "accuracy"]):
        for outcome in view.outcomes(measure)[:MOST_KINDS]:
            yield _change(view, outcome, f"For '{outcome.arm}', the" if len(log.arms) > 1 else "The")


def _held_out(view: Overview) -> Iterator[str]:
    if (loss := view.summary.held_out_loss) and loss.last_step > loss.first_step:
        yield (
            f"The held-out loss went from {loss.start:.3f} to {loss.end:.3f} nats per token between steps "
            f"{loss.first_step:,} and {loss.last_step:,}. It is measured on one fixed text, so it has no interval."
        )


def _limits(view: Overview, ranking: Ranking | None) -> str:
    groups, scale, sentences = view.result.groups, view.scale(), []
    fits = [fit for group in groups if (fit := (group.corrected or group.raw).retention)]
    if fits and not any(fit.decades_beyond_data.high <= 0 for fit in fits):
        sentences.append(
            f"This run is too short to say when a gain is gone: it follows forgetting for "
            f"{counted(max(fit.last_t for fit in fits), 'step')}."
        )
    elif not fits and scale.measure != "accuracy":
        sentences.append("This run gives no rate of forgetting; the warnings say why.")
    gap = ranking.standings[1].behind if ranking and len(ranking.standings) > 1 else Estimate()
    if math.isfinite(width := (gap.high - gap.low) / 2):
        sentences.append(
            f"With {counted(min(group.facts or 0 for group in groups), 'fact')} in its smallest arm, the run can "
            f"miss a difference between arms of {width * (100 if scale.is_share else 1):.2g} {scale.unit} or less."
        )
    return " ".join([*sentences, "The intervals cover other facts in this one run, and not other seeds."])
