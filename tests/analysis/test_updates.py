"""Facts that change or are taught again, and gains between any two steps."""

import json
from dataclasses import replace

import numpy as np
import pytest

from analysis import Settings, analyze, compare, figures, find_thresholds
from analysis.report.builders import comparison_report, run_report
from fictional_knowledge import InputError
from tests.analysis.planted import Planted, at_steps, planted_log, versions_log, without_injections

EARLY, LATE = tuple(range(0, 24, 4)), tuple(range(40, 80, 4))
OLD = Planted("old", 16, EARLY, gain=0.5, decay=0.1, peak=1)
NEW = Planted("new", 16, LATE, gain=0.5, decay=0.1, peak=1)
STAYS, FRESH = replace(OLD, name="stays"), replace(NEW, name="fresh", gain=0.7)


def analysed(log, **settings):
    return analyze(log, Settings(window=4, resamples=200, **settings))


def update_log(old=OLD, new=NEW, *others, **options):
    return versions_log(old, new, *others, replaces={"new": "old"}, **options)


def true_lead(old, new, last=120):
    return new.curve(np.arange(last + 1)) - old.curve(np.arange(last + 1))


@pytest.fixture(scope="module")
def log():
    return update_log(OLD, NEW, STAYS, FRESH, noise=0.1)


@pytest.fixture(scope="module")
def result(log):
    return analysed(log)


def test_the_lead_its_crossover_and_the_cost_are_those_planted(log, result):
    (update,), truth = result.updates, true_lead(OLD, NEW)
    assert update.curve.value == pytest.approx(truth, abs=0.1)
    assert update.lead.high - update.lead.low < 0.2  # the answers' popularity would make it ten times that
    sums = log.logprob[-1] * np.diff(log.offsets)
    assert update.lead.value == pytest.approx(sums[32:64].mean() - sums[:32].mean(), abs=1e-5)
    step = 40 + int(np.argmax(truth[40:] > 0))
    assert (update.crossover_step.value, update.crossover_copies.value) == (step, sum(s < step for s in LATE))
    # The old answer is one of the 7 wrong choices, so it takes a seventh of its own gain from the margin.
    peak = update.peak_step
    cost = FRESH.curve(peak) - NEW.curve(peak) + OLD.curve(peak) / 7
    assert (update.cost_against, update.cost.value) == ("fresh", pytest.approx(cost, abs=0.08))
    (row,) = json.loads(json.dumps(run_report(result).data, allow_nan=False))["updates"]
    assert (row["arm"], row["replaces"], row["comes_back"]) == ("new", "old", False)
    assert figures.lead(result).axes[0].lines[0].get_ydata() == pytest.approx(update.curve.value)


def test_the_lead_is_of_whole_answers_however_the_log_was_read(log, result):
    summed = replace(log, reduce="sum", logprob=log.logprob * np.diff(log.offsets))
    for other in (summed, replace(log, span="first", logprob=log.logprob * 0)):
        assert analysed(other).updates[0].lead.value == pytest.approx(result.updates[0].lead.value, abs=1e-4)
    lacking = analysed(replace(log, offsets=None, choice_logprob=None, measures={}))
    assert not lacking.updates and "no-lead" in [warning.code for warning in lacking.warnings]


def test_an_overwritten_fact_is_not_reported_as_forgotten(result):
    verdicts = {verdict.evidence.arm: verdict for verdict in result.verdicts}
    assert (verdicts["old"].learned, verdicts["old"].forgetting, verdicts["stays"].forgetting) == (
        True,
        None,
        True,
    )
    old = result.group("old", "memorization")
    assert old.forgetting is None and not old.lost.known and not old.get("decay_constant").known
    assert not any("lost" in finding and "'old'" in finding for finding in result.findings)
    assert {"old", "new"} not in [{item.first, item.second} for item in result.contrasts]
    thresholds = {group.arm: group for group in find_thresholds(result, 0.5).groups}
    assert thresholds["stays"].model and not thresholds["old"].model
    assert [note.code for note in thresholds["old"].notes] == ["replaced"]


def test_an_old_answer_that_comes_back_and_one_that_never_leaves():
    back = analysed(update_log(replace(OLD, decay=0), replace(NEW, gain=0.8, decay=0.45), noise=0.1))
    assert back.old_answer_returns(back.updates[0]) is True
    weak = analysed(update_log(OLD, replace(NEW, gain=0.1), noise=0.1))
    (row,) = run_report(weak).data["updates"]
    assert row["crossover_copies"] == {"value": None, "low": 10, "high": None} and row["comes_back"] is None


def test_versions_side_by_side_and_an_old_one_that_is_only_watched():
    often = replace(NEW, steps=tuple(range(0, 24, 2)))
    (update,) = analysed(update_log(OLD, often, noise=0.1)).updates
    assert update.lead.value == pytest.approx(true_lead(OLD, often)[-1], abs=0.08)
    watched = analysed(without_injections(update_log(noise=0.1), old="watch"))
    assert [(own.replaces, own.crossover_step.known) for own in watched.updates] == [("old", True)]
    # It now gives the new answer, which is the update itself.
    assert [group.get("end").value < 0.2 for group in watched.leakage if group.arm == "old"] == [True]


def test_a_version_of_a_taught_fact_is_no_control():
    log = versions_log(OLD, replace(NEW, gain=0), replaces={"new": "old"}, noise=0.1)
    old, new, control = log.arms
    log = without_injections(log, new="control")
    result = analysed(replace(log, arms=(old, replace(control, facts=new.facts + control.facts))))
    assert result.prepared.controls == list(control.facts) and not result.updates
    assert result.verdicts[0].evidence.final_gain.value == pytest.approx(OLD.curve(120), abs=0.08)
    assert "related-controls" in [warning.code for warning in result.warnings]


def test_the_other_version_does_not_widen_the_interval_as_an_answer_effect():
    def width(old):
        log = update_log(old, replace(NEW, gain=0), noise=0.05, spread=0.8)
        found = analysed(log, measure="margin").group("new", "memorization").get("end")
        return found.high - found.low

    # What is left is the old answer's own part in the margin, a seventh of its gain.
    assert width(OLD) == pytest.approx(2 * 2.13 * OLD.curve(120) * 0.95 / 7 / 4, rel=0.5)


def test_pooled_seeds_get_the_sentences_and_the_table_of_a_run(result):
    runs = [result, *(analysed(update_log(OLD, NEW, STAYS, FRESH, noise=0.1, seed=seed)) for seed in (1, 2))]
    report = comparison_report(compare(runs, ["seeds"] * 3))
    assert [text.split()[:3] for text in report.findings[:2]] == [
        text.split()[:3] for text in result.findings[:2]
    ]
    assert [row[:2] for row in report.tables[0].rows] == [
        row[:2] for row in run_report(result).tables[0].rows
    ]
    leads = [run.updates[0].lead.value for run in runs]
    assert report.data["updates"][0]["lead"]["value"] == pytest.approx(np.mean(leads))
    assert {row["measure"] for row in report.data["clear_differences"]} == {"margin"}


def test_between_gives_the_net_change_over_a_span_with_contrasts():
    again = Planted("again", steps=(0, 60, 64), decay=0.3)
    fades = Planted("fades", steps=(0,), gain=2, decay=0.3)
    log = planted_log(again, fades, last=100, drift=0.02, noise=0.02)
    result = analysed(log, between=(40, 80))
    change = (log.logprob[80] - log.logprob[40]).reshape(3, -1).mean(1)
    assert [group.final_gain.value for group in result.groups] == pytest.approx(
        change[:2] - change[2], abs=1e-5
    )
    (gap,) = [item.difference.value for item in result.contrasts if item.metric == "final_gain"]
    assert gap == pytest.approx(change[0] - change[1], abs=1e-5)
    assert result.groups[0].get("start").value == pytest.approx(log.logprob[40, :40].mean())
    assert [(v.rose, v.kept, v.forgetting) for v in result.verdicts] == [
        (True, None, False),
        (False, None, True),
    ]
    assert "from step 40 to step 80" in result.findings[0] and "step 40" in run_report(result).tables[0].title

    other = analysed(planted_log(replace(again, gain=2), fades, last=100, noise=0.02), between=(40, 80))
    found = compare([result, other], ["a", "b"])
    stated = {(item.within, item.metric): item.difference.value for _, item in found.clear_differences}
    assert stated["again, memorization", "final_gain"] == pytest.approx(
        again.curve(80) - again.curve(40), abs=0.03
    )
    assert {metric for _, metric in stated} == {"final_gain"}
    with pytest.raises(InputError, match="one span"):
        compare([result, analysed(log)])
    with pytest.raises(InputError, match="40 or 50"):
        analysed(at_steps(log, range(0, 101, 10)), between=(44, 80))


def test_a_late_stage_cuts_no_other_fit_short_and_the_papers_range_stays():
    def ranges(*arms):
        return [g.raw.retention.last_t for g in analysed(planted_log(*arms, last=200, noise=0.01)).groups]

    early = Planted("early", steps=(0, 8, 16))
    again, late = Planted("again", steps=(0, 8, 16, 176, 184)), Planted("late", steps=(176, 184))
    assert ranges(early, Planted("once"), again, late) == [180, 180, 12, 12]
    assert ranges(Planted("once"), Planted("repeated", steps=tuple(range(0, 181, 20)))) == [16, 16]


def test_coverage_of_the_lead_the_crossover_the_cost_and_a_span():
    """docs/methods.md gives the figures of 300 such logs."""
    assert all(share >= 0.8 for share in coverage(10).values())


def coverage(logs):
    truth, hits = true_lead(OLD, NEW), {name: [] for name in ("lead", "crossover", "cost", "span")}
    for seed in range(logs):
        log = at_steps(update_log(OLD, NEW, FRESH, noise=0.6, spread=0.4, seed=seed), range(0, 121, 4))
        result = analysed(replace(log, measures={"margin": log.measures["margin"]}), between=(40, 80))
        (update,), peak = result.updates, result.updates[0].peak_step
        span = next(group.final_gain for group in result.claims.evidence if group.arm == "new")
        margin = NEW.curve(log.steps) - OLD.curve(log.steps) / 7
        for name, found, value in (
            ("lead", update.lead, truth[-1]),
            ("crossover", update.crossover_step, 40 + np.argmax(truth[40:] > 0)),
            ("cost", update.cost, FRESH.curve(peak) - margin[peak // 4]),
            ("span", span, margin[20] - margin[10]),
        ):
            hits[name].append(found.low <= value <= found.high)
    return {name: np.mean(own) for name, own in hits.items()}
