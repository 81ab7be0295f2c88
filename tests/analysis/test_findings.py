"""The direction of every finding, on logs whose truth is planted."""

import re
from dataclasses import replace

import numpy as np
import pytest

from analysis import Settings, analyze, compare, find_thresholds
from analysis.report.builders import comparison_report, run_report, threshold_report
from analysis.report.wording import amounts, interval
from analysis.stats.results import Estimate
from probes.log.types import EVAL_LOSS, Arm, Series
from tests.analysis.planted import Planted, planted_log, quiz_log

SLOW = Planted("slow", steps=tuple(range(0, 100, 10)), gain=0.3, decay=0.1)
QUICK = Planted("quick", gain=1.5, decay=0.4)
NUMBER = r"(-?\d+\.?\d*)%? \[(-?\d+\.?\d*), (-?\d+\.?\d*)\]"


def analysed(log, **settings):
    return analyze(log, Settings(window=10, resamples=200, **settings))


def findings(log, **settings):
    return run_report(analysed(log, **settings)).findings


def only(sentences, words):
    (sentence,) = [sentence for sentence in sentences if words in sentence]
    return sentence


def numbers(sentence):
    """Each value that has an interval."""
    return [float(value) for value, _, _ in re.findall(NUMBER, sentence)]


@pytest.mark.parametrize("arms", [(SLOW, QUICK), (QUICK, SLOW)])
def test_a_slow_learner_that_ends_highest_is_the_winner(arms):
    first, familiarity, encounter, forgetting, limits = findings(
        planted_log(*arms, last=150, noise=0.02, drift=0.01)
    )
    assert (
        first.startswith("The arm 'slow' knows most at the end") and "ahead of the next arm, 'quick'" in first
    )
    assert numbers(first) == pytest.approx([SLOW.curve(150), SLOW.curve(150) - QUICK.curve(150)], abs=0.03)
    assert "include familiarity" in familiarity
    assert encounter.startswith("One encounter adds") and numbers(encounter) == pytest.approx([0.3], abs=0.05)
    assert forgetting.startswith("Forgetting was detected in 2 of 2 groups") and numbers(forgetting)[0] > 0
    assert "too short to say when a gain is gone" in limits and "8 facts" in limits


def test_a_mean_over_kinds_hides_no_gain_and_no_other_winner():
    arms = replace(QUICK, decay=0), Planted("other", gain=0)
    log = planted_log(*arms, last=30, noise=0.01, kinds=("a", "b"))
    by_probe = log.logprob.reshape(31, 24, 2, 5)
    by_probe[1:, 8:16, 1] += 1
    first, second = findings(log)[:2]
    assert "'quick' knows most" in first and second.endswith("ends higher: 'other' on b probes.")
    by_probe[1:, :16, 1] -= 4
    assert "'quick' knows most" in (first := findings(log)[0]) and "on a probes" in first


def test_equal_arms_have_no_winner():
    first = findings(planted_log(SLOW, replace(SLOW, name="twin"), last=120, noise=0.02, spread=0.3))[0]
    assert "knows most" not in first and "not clearly ahead of" in first


def test_pure_noise_shows_nothing():
    arms = [Planted(f"arm {n}", steps=(0, 10 + n), gain=0) for n in range(3)]
    runs = [findings(planted_log(*arms, last=60, noise=0.1, walk=0.02, seed=seed)) for seed in range(10)]
    for words in (
        "No arm ends clearly above the controls",
        "cannot be told from noise",
        "could not be measured",
    ):
        assert sum(words in " ".join(own) for own in runs) >= 8, words


def test_a_gain_that_stays_is_not_called_forgotten_and_one_that_goes_is_not_called_kept():
    kept = findings(planted_log(Planted(decay=0), last=100, noise=0.02))
    assert "ends with a gain" in kept[0] and only(kept, "No forgetting was detected")
    gone = findings(planted_log(Planted(decay=0.7), last=100, noise=0.02))
    assert gone[0].startswith("No arm ends clearly above") and only(gone, "One encounter adds")
    assert only(gone, "Forgetting was detected in 1 of 1 group")


def test_without_controls_no_gain_is_called_net():
    sentences = findings(planted_log(QUICK, controls=0, last=60, drift=0.01, noise=0.01))
    assert "no controls" in sentences[0] and "may be drift and noise" in only(sentences, "One encounter")


def test_knowledge_is_told_from_familiarity():
    """An injected arm's targets gain 2 nats after any input, and the planted gain after their own."""
    learned = Planted("learned", facts=16, gain=2, decay=0)
    report = run_report(analysed(quiz_log(learned, noise=0.2, balanced=True)))
    assert report.findings[1].startswith("Knowledge shows")
    assert numbers(report.findings[1]) == pytest.approx([2, 50, 2], rel=0.15)
    arm, controls = numbers(answers := only(report.findings, "Accuracy on"))
    assert arm > 80 > 30 > controls and answers.endswith("Chance is 12.5%.")
    assert "include familiarity" not in " ".join([*report.findings, *report.warnings])
    sentences = findings(quiz_log(replace(learned, gain=0), noise=0.2, balanced=True))
    assert sentences[1].startswith("No knowledge clearly shows") and "knows" not in sentences[0]


def test_a_specific_gain_on_one_kind_names_that_kind():
    arms = [Planted(f"x{n}", 8, tuple(range(0, 2 * n, 2)), decay=0, regime="duplicate") for n in (2, 4)]
    assert "'x4' on memorization probes:" in only(findings(quiz_log(*arms, noise=0.1)), "Knowledge shows")


def test_the_arm_with_most_familiarity_is_not_said_to_know_most():
    log = quiz_log(
        Planted("loud", 16, gain=0), Planted("wise", 16, gain=1, decay=0), noise=0.1, balanced=True
    )
    log.logprob[1:, : 16 * 3] += 3
    sentences = findings(log)
    assert "'loud' ends highest" in sentences[0] and sentences[1].startswith("No knowledge clearly shows")
    assert "'wise'" in only(sentences, "highest specific gain")
    assert findings(log, measure="specific")[0].startswith("The arm 'wise' knows most")


@pytest.mark.parametrize(
    ("measure", "unit"),
    [("specific", "nats per token"), ("margin", "nats,"), ("accuracy", "percentage points")],
)
def test_each_measure_has_its_unit(measure, unit):
    result = analysed(quiz_log(Planted(facts=16, gain=2, decay=0.4), noise=0.2), measure=measure)
    report = run_report(result, details=True)
    scaled = result.groups[0].final_gain.value * (100 if measure == "accuracy" else 1)
    assert f"] {unit}" in report.findings[0] and numbers(report.findings[0])[0] == pytest.approx(
        scaled, abs=0.06
    )
    assert only(report.findings, "Forgetting was detected")
    assert not any("nan" in cell.split() for table in report.tables for row in table.rows for cell in row)


def test_sixteen_copies_never_look_worse_than_one():
    arms = [
        Planted(f"x{n}", steps=tuple(range(0, 2 * n, 2)), gain=n**-0.5, decay=0, peak=1) for n in (1, 4, 16)
    ]
    result = analysed(planted_log(*arms, last=50, noise=0.02))
    report = run_report(result, level=3)
    table, needed = report.tables
    assert "'x16' knows most" in report.findings[0] and "per encounter" not in table.columns
    assert [numbers(row[2])[0] for row in table.rows] == pytest.approx([1, 2, 4], abs=0.05)
    assert numbers(only(report.findings, "more copies help")) == pytest.approx([1, 4, 9], rel=0.1)
    assert needed.title == "Copies needed"
    assert "is more than 16." in only(run_report(result, level=9).findings, "copies")
    flat = [replace(arm, gain=1 / len(arm.steps)) for arm in arms]
    assert only(findings(planted_log(*flat, last=50, noise=0.05)), "more copies do not clearly help")


def test_watched_facts_and_the_held_out_loss():
    log = planted_log(QUICK, Planted("known", gain=-1, decay=0), last=60, noise=0.02)
    log = replace(
        log,
        arms=(log.arms[0], replace(log.arms[1], regime="watch"), log.arms[2]),
        injections=tuple(item for item in log.injections if item.fact < 8),
        measurements={EVAL_LOSS: Series(np.array([0, 60]), np.array([3.0, 3.5]))},
    )
    sentences = findings(log)
    watched = only(sentences, "watched facts")
    assert " fell:" in watched and numbers(watched)[0] == pytest.approx(-1, abs=0.03)
    assert "from 3.000 to 3.500" in only(sentences, "held-out loss")


@pytest.mark.parametrize("rows", [[40], [10, 40], [10, 20, 40]])
def test_a_trace_leads_with_its_levels(rows):
    log = planted_log(last=40, drift=0.1, noise=0.01)
    arms = (Arm("all", "watch", tuple(range(8))),)
    report = run_report(analysed(replace(log, steps=log.steps[rows], logprob=log.logprob[rows], arms=arms)))
    assert "last step" in report.tables[0].columns
    if len(rows) > 1:
        assert numbers(only(report.findings, " rose:"))[0] == pytest.approx(3, abs=0.02)


def test_an_arm_that_a_late_trace_cannot_rank_is_not_passed_over_in_silence():
    log = planted_log(
        SLOW, Planted("late", steps=(30,)), Planted("later", steps=(30,), gain=0.5), last=60, noise=0.01
    )
    first, second = findings(replace(log, steps=log.steps[20::20], logprob=log.logprob[20::20]))[:2]
    assert "'late' ends highest" in first and second.startswith("That leaves out 'slow'")


def test_the_winner_of_three_runs_is_named_wherever_it_stands():
    def run(name, gain):
        log = planted_log(
            replace(QUICK, gain=gain), last=40, noise=0.02, seed=len(name), kinds=tuple("abcde")
        )
        return analysed(replace(log, source=name, meta=log.meta | {"config": {"train": {"lr": gain / 1000}}}))

    results = [run("middling", 1), run("low", 0.5), run("highest", 2)]
    report = comparison_report(compare(results), results)
    assert (
        report.findings[0].startswith("The run 'highest' ends highest") and "'middling'" in report.findings[0]
    )
    assert only(report.findings, "differ in train.lr") and only(report.findings, "only one seed")
    assert "ends lower" in only(report.findings, "'low'") and only(report.findings, "'highest' ends higher")
    assert [row[:3:2] for row in report.tables[0].rows] == [
        ["highest", "0.002"],
        ["middling", "0.001"],
        ["low", "0.0005"],
    ]
    rows = {row["label"]: row for row in report.extras().csv["comparison"] if row["kind"] == "a"}
    assert rows["low"]["setting:train.lr"] == "0.0005"
    assert rows["low"]["peak_gain_difference"] == pytest.approx(-0.5, abs=0.03)
    for label, share in (("highest", 1), ("low", -0.5)):
        assert rows[label]["final_gain_difference"] == pytest.approx(share * QUICK.curve(40) / 1.5, abs=0.03)


def test_the_run_with_most_familiarity_is_not_said_to_know_most():
    loud, wise = (quiz_log(Planted(facts=16, gain=g, decay=0), noise=0.1, balanced=True) for g in (0, 1))
    loud.logprob[1:, : 16 * 3] += 3
    for measure, verdict in (("logprob", "'loud' ends highest"), ("specific", "'wise' knows most")):
        results = [analysed(log, measure=measure) for log in (loud, wise)]
        assert verdict in comparison_report(compare(results, ["loud", "wise"]), results).findings[0]


def test_runs_differ_by_their_peak_gain_and_not_by_rounding():
    results = [analysed(planted_log(QUICK, last=30))] * 2
    found = compare(results, ["a", "b"])

    def said(gap):
        gaps = [
            replace(c, difference=Estimate(gap, gap, gap)) for c in found.contrasts if c.metric == "peak_gain"
        ]
        return only(comparison_report(replace(found, contrasts=tuple(gaps)), results).findings, "Against")

    assert "peaks lower in 1 of 1 group" in said(-0.5)
    assert "clearly differs in no group" in said(1e-16) and "clearly differs in no group" in said(-1e-16)


def test_threshold_quotes_the_measured_answer_before_the_predicted_one():
    arms = [Planted(f"every-{n}", steps=(0, n, 2 * n), decay=0.4) for n in (10, 40)]

    def quoted(arms, gain):
        result = analysed(planted_log(*arms, last=150, noise=0.01))
        return threshold_report(result, find_thresholds(result, gain)).findings

    first, advice = quoted(arms, 1.2)
    assert "is measured at" in first and 10 < numbers(first)[0] < 40 and advice.startswith("Use the measured")
    first, advice = quoted(arms[1:], float(arms[1].curve(120)))
    assert numbers(first)[0] == pytest.approx(40, rel=0.2) and advice.startswith("Use the predicted")
    assert "never to leave" in quoted(arms[1:], 5)[0]
    first = quoted([replace(arms[1], decay=0.15)], 0.7)[0]
    assert "too short to say" in first and not numbers(first)


def test_bounds_are_written_in_words():
    assert interval(Estimate(np.nan, 3.3, np.inf), 1) == "at least 3.3"
    assert amounts(Estimate(1.34, 0, 2.51)) == "1.34 [under 1, 2.51]"
    assert amounts(Estimate(12, 8, np.inf), 1, 16) == "12 [8, over 16]"
