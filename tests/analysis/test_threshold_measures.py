"""Thresholds in margin and accuracy, and over several seeds."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq

from analysis import Estimate, Settings, analyze, figures, find_thresholds
from analysis.report.builders import threshold_report
from analysis.threshold.accumulation import Accumulation
from analysis.threshold.answers import for_knowledge
from factcurve_core.errors import InputError
from probes.log.types import Injection
from tests.analysis.knowing import LINKS, drive, every, left, run
from tests.analysis.planted import Planted, quiz_log

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("measure", "goal"), [("margin", {"gain": 0.8}), ("accuracy", {"level": 0.4})])
def test_gains_that_speed_up_are_predicted_for_other_intervals_and_counts(measure, goal):
    found = find_thresholds(run(every(10, measure=measure)), **goal, intervals=[4, 25], times=[6, 24])
    (group,) = found.groups
    assert group.model["power"].value == pytest.approx(2, rel=0.1) and len(group.predictions) == 4
    for item in group.predictions:
        assert item.gain.value == pytest.approx(left(measure, item.interval, item.times), rel=0.05)
    longest = brentq(lambda interval: left(measure, interval, 24) - found.gain, 1, 1e4)
    assert group.interval_steps.value == pytest.approx(longest, rel=0.05)


def test_a_log_probability_never_speeds_up():
    log = run(every(10)).log
    (group,) = find_thresholds(analyze(log, Settings(window=8, resamples=200))).groups
    assert (group.model["power"].low, group.model["power"].high) == (1, 1)


def test_a_thinned_log_of_staggered_facts_serves_although_one_encounter_is_lost_in_noise():
    result = run(every(10, stagger=1, facts=24), thin=20, noise=0.1, controls=24)
    (group,) = find_thresholds(result, 0.8, intervals=[25]).groups
    assert not result.groups[0].distinguishable and group.distinguishable
    assert group.predictions[0].gain.value == pytest.approx(left("margin", 25, 12), rel=0.2)


def test_noise_gets_no_threshold_in_margin():
    (group,) = find_thresholds(run(every(10, gain=0), noise=0.1), 0.01).groups
    assert group.distinguishable is False and not group.interval_steps.known


def test_an_accuracy_is_asked_and_answered_as_a_level():
    result = run(*(every(interval, measure="accuracy") for interval in (5, 15, 30)))
    report = threshold_report(result, found := find_thresholds(result, level=left("accuracy", 15, 12)))
    (sweep,) = found.sweeps
    assert [point.measured.value for point in sweep.points] == pytest.approx(
        [left("accuracy", interval, 12) for interval in (5, 15, 30)], abs=0.005
    )
    assert (sweep.measured_steps.value, sweep.ratio.value) == pytest.approx((15, 1), rel=0.1)
    assert f"an accuracy of {100 * found.gain:.3g}%" in report.findings[0]
    assert report.data["quantity"] == "level" and find_thresholds(result).gain == 0.5
    assert "already reach" in find_thresholds(result, level=0.1).groups[0].notes[-1]
    for wrong, cause in (({"gain": 0.3}, "Give --level"), ({"level": 50}, "between 0 and 1")):
        with pytest.raises(InputError, match=cause):
            find_thresholds(result, **wrong)
    with pytest.raises(InputError, match="Add --measure accuracy"):
        find_thresholds(run(every(10), last=130), level=0.5)


def test_each_count_is_a_sweep_of_its_own():
    arms = [every(interval, times) for times in (6, 12) for interval in (5, 30)]
    few, many = find_thresholds(run(*arms), 1).sweeps
    assert (few.times, many.times) == (6, 12) and few.measured_steps.value < many.measured_steps.value
    assert [point.arm for point in few.points] == ["6x5", "6x30"]


def test_an_arm_of_another_count_does_not_spoil_a_sweep():
    result = run(every(5, 6), every(30, 6), every(11, 10))
    found = find_thresholds(result, math.sqrt(left("margin", 5, 6) * left("margin", 30, 6)))
    mixed, six = found.sweeps
    assert (len(mixed.points), mixed.comparable, six.times) == (3, False, 6)
    report = threshold_report(result, found, details=True)
    assert "between 6 duplicate encounters" in report.findings[0]
    (gains,) = (table for table in report.tables if table.name == "threshold-sweep")
    assert [row[0] for row in gains.rows] == ["6x5", "10x11 (fitted)", "6x30"]
    (panel,) = figures.sweep(result, found).axes
    assert list(panel.get_xticks()) == [5, 30]


def test_the_goal_is_one_line_across_all_sweeps():
    result = run(every(5, 6), every(20, 6), every(10, 3), every(30, 3))
    (panel,) = figures.sweep(result, find_thresholds(result, 0.123)).axes
    assert [list(line.get_xdata()) for line in panel.lines if 0.123 in line.get_ydata()] == [[5, 30]]


def test_a_ratio_whose_interval_reaches_0_says_0():
    result = run(every(5), every(15), every(30))
    found = find_thresholds(result, left("margin", 15, 12))
    found = replace(found, sweeps=(replace(found.sweeps[0], ratio=Estimate(0.5, 0, 0.9)),))
    assert threshold_report(result, found).tables[0].rows[0][-1] == "0.50 [0.00, 0.90]"


def test_seeds_are_pooled_and_their_differences_widen_the_intervals():
    def seeds(gains):
        runs = [run(every(10, gain=g), every(30, gain=g), seed=seed) for seed, g in enumerate(gains)]
        return find_thresholds(runs, 0.8, intervals=[20])

    alike, apart = seeds([1, 1, 1]), seeds([0.8, 1, 1.2])
    truth = left("margin", 20, 12)
    narrow, wide = (found.groups[0].predictions[0].gain for found in (alike, apart))
    assert (narrow.value, wide.value) == pytest.approx((truth, truth), rel=0.03)
    # Student's interval for three seeds whose standard deviation is 20%.
    measured = apart.sweeps[0].points[0].measured
    assert (measured.high - measured.low) / measured.value == pytest.approx(2 * 4.3 * 0.2 / 3**0.5, rel=0.4)
    assert wide.high - wide.low > 0.5 * truth > 10 * (narrow.high - narrow.low) and apart.seeds == 3
    with pytest.raises(InputError, match="cannot be pooled"):
        find_thresholds([run(every(10)), run(every(11), seed=1)])


def test_a_change_in_interference_is_named():
    def said(result):
        return any("Far fewer passages" in note for note in find_thresholds(result).groups[0].notes)

    others = [Injection(step, 99) for step in range(400) for _ in range(2)]
    quiet, crowded = run(every(10), every(20)), run(every(10), every(20), extra=others)
    assert said(quiet) and not said(crowded)
    assert (
        "passages injected per step (2.5 against 0.48)"
        in find_thresholds(quiet, from_run=crowded).warnings[-1]
    )


def test_a_model_that_gets_better_at_learning_is_named():
    def said(**world):
        result = run(every(10, facts=24, stagger=30), last=270, **world)  # too short a tail for a slow fit
        return [note for note in find_thresholds(result).groups[0].notes if "steady rate" in note]

    peak = LINKS["margin"](drive(1 + 10 * np.arange(12)))  # at steps 141 and 231, on average
    (note,) = said(aptitude=lambda step: step / 100)
    assert f"reach {1.41 * peak:.2f}, and the later half {2.31 * peak:.2f}" in note
    assert not said() and not said(aptitude=lambda step: 1 + step / 1000)
    false_alarms = sum(bool(said(noise=0.3, spread=0.4, seed=seed, thin=10)) for seed in range(30))
    assert false_alarms <= 4


def test_arms_that_also_differ_in_count_give_no_measured_answer_to_quote():
    def advice(*arms):
        result = run(*arms)
        return threshold_report(result, find_thresholds(result, 0.5)).findings[1]

    assert advice(every(10, 12), every(20, 4)).startswith("Use the predicted answer")
    assert advice(every(10, 12), every(20, 6)).startswith("Use the measured answer")


def test_knowledge_is_not_predicted_without_a_tail():
    (group,) = find_thresholds(run(every(10), last=120)).groups
    assert not group.interval_steps.known and "ends too soon" in group.notes[0]


@pytest.mark.parametrize(("interval", "times"), [(1, 300), (3, 49), (7, 2), (40, 1000)])
def test_restored_traces_sum_to_what_a_loop_gives(interval, times):
    model = Accumulation(*np.array([[1], [9], [0.5], [10], [1]]), peak_step=8, room=1e9, restores=True)
    ages = [interval * n for n in range(1, times + 1)]
    kept = 1 - 0.5 * math.log10(1 + (min(age for age in ages if age >= 8) - 8) / 10)
    total = sum(kept if age >= 8 else 1 - (1 - age / 8) ** 2 for age in ages)
    found = model.gain(*np.array([[[interval]], [[times]], [[interval]]]))
    assert found.item() == pytest.approx(9 * math.log1p(total / 9))


@pytest.mark.parametrize("controls_ahead", [0, 0.3])
def test_an_accuracy_starts_at_the_arms_own_level_whatever_the_controls_reach(controls_ahead):
    log = run(every(10, measure="accuracy")).log
    log.measures["accuracy"][:, 40:] += controls_ahead
    result = analyze(log, Settings(window=8, resamples=200, measure="accuracy"))
    (group,) = find_thresholds(result, level=0.6, intervals=[10], times=[1, 8]).groups
    expected = [left("accuracy", 10, times) for times in (1, 8)]
    assert [item.gain.value for item in group.predictions] == pytest.approx(expected, abs=0.01)


def test_a_kind_that_only_became_likelier_has_a_threshold_only_if_log_probability_is_asked_for():
    arms = [Planted(name, 16, (0, 10, 20), gain) for name, gain in (("familiar", 0), ("known", 1))]
    result = analyze(quiz_log(*arms, noise=0.05, balanced=True), Settings(window=8, resamples=200))
    found = find_thresholds(for_knowledge(result), 1)
    assert found.measure == "specific" and [group.model is None for group in found.groups] == [True, False]
    familiar, known = find_thresholds(result, 1).groups
    assert (
        familiar.model
        and "only-likelier" in [note.code for note in familiar.notes]
        and not known.only_likelier
    )
