"""Random timing, doses, branches, and what a plan can know beforehand."""

import csv
import math
from dataclasses import replace

import numpy as np
import pytest

from analysis import Settings, analyze, compare, find_thresholds
from analysis.stats.design import schedule_warnings
from analysis.stats.doses import fit_hill
from analysis.stats.timing import StepIndex
from analysis.stats.widths import expected_widths
from fictional_knowledge import InputError
from probes.measures import ACCURACY, MARGIN
from tests.analysis.planted import Planted, planted_log, quiz_log, scheduled_log
from tests.analysis.simulation import dose_log, hill, left_out_errors

QUICK = Settings(window=8, resamples=200)


def find_doses(result, level=None):
    return replace(result, level=level).doses


def added(ages):
    return Planted(peak=1).trace(ages).sum(1)


@pytest.mark.parametrize("copies", [1, 3])
def test_corrected_metrics_hold_when_every_fact_has_its_own_timing(copies):
    schedule = [{"regime": "duplicate", "facts": "0-39", "times": 3, "within": [0, 59], "copies": copies}]
    log = scheduled_log(schedule, lambda ages: 0.5 * (ages > 0).sum(1), 60, last=90)
    shocks = np.random.default_rng(0).normal(0, 1, (91, 1)).astype(np.float32)
    result = analyze(replace(log, logprob=log.logprob + shocks), QUICK)
    (group,) = result.groups
    assert (group.encounters, group.copies, group.interval) == (3, 3 * copies, None)
    assert group.corrected.effectivity.value == pytest.approx(0.5 * copies, abs=1e-5)
    assert (group.final_gain.value, group.lost.value) == pytest.approx((1.5 * copies, 0), abs=1e-5)
    (found,) = find_thresholds(result).groups
    assert not found.interval_steps.known and "too uneven" in found.notes[-1]


def test_the_decay_of_facts_with_their_own_timing_is_read_from_each_ones_peak():
    log = scheduled_log([{"regime": "once", "facts": "0-29", "within": [0, 40]}], added, 40, 120)
    (group,) = analyze(log, QUICK).groups
    assert group.get("corrected_decay_constant").value == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize(
    ("steps", "cases"), [(np.arange(30), 2), (np.arange(30), 50), (np.arange(0, 90, 3), 50)]
)
def test_a_weighted_sum_equals_reading_each_case(steps, cases):
    rng, index = np.random.default_rng(0), StepIndex(steps, 0)
    series, at, weights = rng.random((4, 30)), rng.integers(30, size=(cases, 7)), rng.random((cases, 7))
    expected = [(np.interp(at, steps, one) * weights).sum(0) for one in series]
    assert index.weighted_sum(series, at, weights) == pytest.approx(np.array(expected))


def test_a_threshold_says_when_encounters_are_uneven_or_hold_copies():
    schedule = [{"regime": "duplicate", "facts": "0-5", "steps": [0, 4, 30], "copies": 2}]
    (found,) = find_thresholds(analyze(scheduled_log(schedule, added, 12), QUICK)).groups
    assert "from 4 to 26 steps apart" in found.notes[0] and "2 copies" in found.notes[1]
    assert found.interval_steps.value > 0


@pytest.fixture(scope="module")
def dosed():
    return analyze(dose_log(8, seed=0, noise=0.02), QUICK)


def test_a_planted_dose_curve_is_recovered(dosed):
    (series,) = find_doses(dosed, level=hill(6))
    assert [point.copies for point in series.points] == [0, 1, 2, 4, 8, 16, 32]
    assert series.fitted.value == pytest.approx(hill(series.copies), abs=0.03)
    assert series.needed.value == pytest.approx(6, rel=0.03) and series.needed.low < 6 < series.needed.high
    assert (series.rises, series.quantity, series.tested) == (True, "gain", (1, 32))


def test_a_level_outside_the_tested_doses_is_only_bounded(dosed):
    below, above = (find_doses(dosed, level=hill(copies))[0].needed for copies in (0.3, 60))
    assert (below.value, below.high, above.low, above.value) == (0, 0, math.inf, math.inf)
    with pytest.raises(InputError, match="gain above 0"):
        find_doses(dosed, level=-1)


def test_only_arms_that_differ_in_count_alone_form_a_series():
    entries = [
        {"regime": "duplicate", "every": 5, "times": 2},
        {"regime": "duplicate", "every": 5, "times": 2, "copies": 4},
        {"regime": "once"},
        {"regime": "duplicate", "every": 7, "times": 3},
        {"regime": "duplicate", "every": 5, "times": 3, "start": 1},
        {"regime": "paraphrase", "every": 5, "times": 4},
        {"regime": "duplicate", "within": [0, 9], "times": 2},
        {"regime": "duplicate", "within": [0, 12], "times": 4},
    ]
    schedule = [entry | {"facts": [2 * n, 2 * n + 1]} for n, entry in enumerate(entries)]
    (series,) = find_doses(analyze(scheduled_log(schedule, added, 18, last=17), QUICK))
    assert [point.arm for point in series.points] == ["controls", "once", "duplicate-0", "duplicate-1"]


def test_doses_of_accuracy_start_at_the_controls_and_stay_under_1():
    arms = [Planted(f"x{n}", 16, tuple(range(0, 2 * n, 2)), 0.5, regime="duplicate") for n in (1, 2, 4, 16)]
    result = analyze(quiz_log(*arms, noise=0.5), replace(QUICK, measure="accuracy"))
    (series,) = find_doses(result)
    assert series.points[0].value.low < 0.125 < series.points[0].value.high
    assert series.level == 0.5625 and 2 < series.needed.value < 16 and series.fitted.high.max() <= 1


def test_the_fit_is_as_good_as_scipys():
    from scipy.optimize import least_squares

    copies, rng = np.array([0, 1, 4, 16, 64, 256.0]), np.random.default_rng(0)
    for values in 0.2 + 0.8 * copies / (copies + 20) + rng.normal(0, 0.03, (5, 6)):

        def residuals(p, values=values):
            return p[0] + (p[1] - p[0]) * copies ** p[3] / (copies ** p[3] + p[2] ** p[3]) - values

        best = least_squares(residuals, [0.2, 0.9, 20, 1], bounds=([-1, 0, 0.1, 0.3], [1, 1, 1e5, 5]))
        assert fit_hill(copies, values[None], 1).at(copies)[0] == pytest.approx(best.fun + values, abs=0.02)


def test_real_curves_predict_a_dose_that_was_left_out(outside_data):
    with open(outside_data / "doses" / "contamination_accuracy.csv") as file:
        fitted, interpolated = left_out_errors(list(csv.DictReader(file)))
    assert fitted[:, 1:3].mean() < interpolated[:, 1:3].mean()


def branch(seed, name, extra, level=0.0):
    """Facts differ widely, and a branch adds exactly `extra` to each."""
    log = planted_log(Planted(gain=1 + level), last=30, spread=0.6, noise=0.01, seed=seed)
    log.logprob[20:, :40] += extra
    config = {"seed": seed, "out": name, "train": {"lr": extra}, "schedule": [{"regime": "once", "start": 0}]}
    meta = {"config": config, "seed": seed} | ({"branch": {"run": "parent", "step": 19}} if extra else {})
    return analyze(replace(log, source=f"runs/{name}/log.h5", meta=meta), QUICK)


def test_branches_are_paired_and_the_best_of_three_is_named():
    found = compare([branch(0, "parent", 0), branch(0, "low", -0.05), branch(0, "high", 0.05)])
    ranking = found.rankings[0]
    assert [item.name for item in ranking.standings] == ["high", "parent", "low"]
    assert ranking.standings[0].gain.high - ranking.standings[0].gain.low > 0.3
    gap = next(c.difference for c in found.contrasts if (c.first, c.metric) == ("high", "final_gain"))
    assert (gap.low, gap.high) == pytest.approx((0.05, 0.05), abs=1e-5)
    assert found.differences == {"train.lr": {"parent": 0, "low": -0.05, "high": 0.05}}
    assert "one-seed" in [warning.code for warning in found.warnings]


def test_branches_of_several_parents_are_paired_by_seed():
    runs = [branch(seed, f"{extra}-{seed}", extra, level=seed) for extra in (0, 0.05) for seed in range(3)]
    found = compare(runs, ["a"] * 3 + ["b"] * 3)
    final = next(item.difference for item in found.contrasts if item.metric == "final_gain")
    gaps = found.rankings[0].standings[1].behind, final
    assert [(gap.low, gap.high) for gap in gaps] == [pytest.approx((0.05, 0.05), abs=1e-4)] * 2
    assert not any("one seed" in warning for warning in found.warnings)


def test_runs_without_controls_are_ranked_by_their_plain_change():
    runs = [analyze(planted_log(Planted(gain=g), controls=n, last=20), QUICK) for g, n in ((1, 8), (2, 0))]
    found = compare(runs, ["a", "b"])
    assert (found.rankings[0].standings[0].name, found.rankings[0].net) == ("b", False)
    assert any(warning.startswith("b: The log has fewer than 2 control") for warning in found.warnings)


def test_a_group_that_one_seed_lacks_has_no_pooled_value():
    runs = [
        analyze(planted_log(Planted(), last=12, noise=0.01, kinds=kinds, seed=seed), QUICK)
        for seed, kinds in enumerate(["ab", "ab", "a"])
    ]
    (shared,) = compare(runs, ["all"] * 3).groups["all"]
    assert shared.final_gain.known and shared.kind == "a"


def test_runs_that_were_read_differently_get_a_warning():
    log = planted_log(Planted(), last=12)
    first = analyze(replace(log, span="first"), replace(QUICK, preset="reference-code"))
    warnings = " ".join(compare([first, analyze(replace(log, reduce="sum"), QUICK)], ["a", "b"]).warnings)
    assert all(f"differ ({pair})" in warnings for pair in ("1.5, 2.0", "first, target", "mean, sum"))


def test_a_run_in_accuracy_is_not_warned_about_windows():
    log = quiz_log(Planted(steps=(0, 2, 4)), last=12)
    planned = [schedule_warnings(log.arms, log.injections, log.steps, measure=m) for m in (MARGIN, ACCURACY)]
    assert planned[0] and planned[1] == list(analyze(log, Settings(measure="accuracy")).warnings) == []


@pytest.mark.parametrize("every", [1, 4])
def test_a_schedule_alone_gives_the_warnings_of_its_analysis(every):
    arms = (Planted(facts=3), Planted("dense", steps=(0, 5, 30)), Planted("late", steps=(90,)))
    log = planted_log(*arms, last=36)
    log = replace(log, steps=log.steps[::every], logprob=log.logprob[::every])
    result = analyze(log, QUICK)
    planned = schedule_warnings(log.arms, log.injections, log.steps, window=8)
    said = {
        *result.warnings,
        *(f"{g.arm}: {note}" for g in find_thresholds(result).groups for note in g.notes),
    }
    assert set(planned) <= said and len(planned) >= 6
    assert [
        warning for warning in result.warnings if warning not in planned and "familiar" not in warning
    ] == []


def test_expected_widths_are_those_of_simulated_runs():
    def run(facts, controls, seed):
        arms = (Planted(facts=facts), Planted("other", facts=facts))
        log = planted_log(*arms, controls=controls, last=12, noise=0.1, walk=0.04, spread=0.2, seed=seed)
        return analyze(log, QUICK)

    expected, seen = expected_widths(run(300, 300, 99), 8, 6)[0], []
    for result in (run(8, 6, seed) for seed in range(20)):
        gap = next(item.difference for item in result.contrasts if item.metric == "final_gain")
        group = result.groups[0]
        seen.append([item.high - item.low for item in (group.final_gain, group.corrected.effectivity, gap)])
    widths = expected.final_gain, expected.effectivity, expected.difference
    assert widths == pytest.approx(np.mean(seen, 0), rel=0.2)
    with pytest.raises(InputError, match="cannot serve as a pilot"):
        expected_widths(run(8, 0, 0), 8, 8)


def test_a_dose_series_at_random_steps_gets_each_warning_once():
    log = dose_log(6, seed=0, noise=0)
    warnings = schedule_warnings(log.arms, log.injections, log.steps)
    assert sum("No retainability" in warning for warning in warnings) == 1
    assert not any("--window" in warning or "threshold" in warning for warning in warnings)
