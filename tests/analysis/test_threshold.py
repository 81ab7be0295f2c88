import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.optimize import brentq

from analysis import Settings, analyze, compare, find_thresholds
from analysis.stats.bootstrap import Resampler
from analysis.stats.estimates import estimate
from analysis.stats.pooling import pool_estimates
from analysis.threshold.accumulation import Accumulation
from fictional_knowledge import InputError
from tests.analysis.planted import Planted, planted_log

QUICK = Settings(window=8, resamples=200)


def saturating(ages):
    """The model, written out: height 1, scale 0.8, decay 0.35, delay 2, with the peak after one step."""
    traces = [max(0, 1 - 0.35 * math.log10(1 + (age - 1) / 2)) for age in ages if age > 0]
    return 0.8 * math.log(1 + sum(traces) / 0.8)


def left(interval, times):
    return saturating([interval * n for n in range(1, times + 1)])


@dataclass(frozen=True)
class Saturating(Planted):
    def curve(self, step):
        return np.array([saturating([now - start for start in self.steps]) for now in step])


def every(interval, kind=Saturating, **more):
    return kind(f"every-{interval}", steps=tuple(range(0, 5 * interval, interval)), **more)


@pytest.fixture(scope="module")
def fitted():
    return analyze(planted_log(every(20, stagger=1), last=260, noise=0.002, drift=-0.002), QUICK)


def test_other_schedules_are_predicted(fitted):
    (group,) = find_thresholds(fitted, 0.7, intervals=[3, 150], times=[1, 12]).groups
    assert len(group.predictions) == 4
    for item in group.predictions:
        assert item.gain.value == pytest.approx(left(item.interval, item.times), rel=0.03)
        peak = saturating([1 + item.interval * n for n in range(item.times)])
        assert item.peak_gain.value == pytest.approx(peak, rel=0.03)
    longest = brentq(lambda interval: left(interval, 12) - 0.7, 1, 1e4)
    assert group.interval_steps.value == pytest.approx(longest, rel=0.05)
    assert group.interval_tokens.value == 1000 * group.interval_steps.value


def test_a_corpus_size_sets_the_count(fitted):
    (group,) = find_thresholds(fitted, 1.2, corpus_tokens=2e7).groups
    needed = next(n for n in range(1, 2000) if left(20_000 / n, n) >= 1.2)
    assert needed > 100 and group.encounters_needed.value == pytest.approx(needed, rel=0.05)


def test_a_run_without_forgetting_sets_no_threshold_and_says_so():
    result = analyze(planted_log(every(10, Planted, decay=0), last=100), QUICK)
    (group,) = find_thresholds(result, 1).groups
    assert group.interval_steps.value == math.inf and "too little forgetting" in group.notes[-1]


def test_a_gain_out_of_reach_has_no_interval(fitted):
    (group,) = find_thresholds(fitted, 5).groups
    assert group.interval_steps.value == 0 and group.notes[0].code == "never-reached"


@pytest.mark.parametrize(("interval", "times"), [(1, 5000), (7, 49), (3, 300), (100, 10)])
def test_the_integral_over_old_traces_equals_their_sum(interval, times):
    model = Accumulation(*np.array([[1], [0.8], [0.35], [2], [1]]), peak_step=1, room=99)
    found = model.gain(*np.array([[[interval]], [[times]], [[interval]]]))
    assert found.item() == pytest.approx(left(interval, times), rel=1e-4)


@pytest.mark.parametrize("kind", [Saturating, Planted])  # Planted does not follow the model
def test_a_sweep_measures_the_threshold_and_one_arm_predicts_it(kind):
    arms = [every(interval, kind, decay=0.4) for interval in (10, 20, 40, 80)]
    gain = float(every(30, kind, decay=0.4).curve(np.array([150]))[0])
    result = analyze(planted_log(*arms, last=400, noise=0.01, drift=-0.001), QUICK)
    (sweep,) = find_thresholds(result, gain).sweeps
    truth = [arm.curve(np.array([5 * arm.steps[1]]))[0] for arm in arms]
    assert [point.measured.value for point in sweep.points] == pytest.approx(truth, abs=0.02)
    assert sweep.predicted_from == "every-20"
    assert (sweep.measured_steps.value, sweep.ratio.value) == pytest.approx((30, 1), rel=0.1)


def test_a_threshold_outside_the_sweep_is_only_bounded():
    result = analyze(planted_log(every(10), every(20), last=120), QUICK)
    assert [find_thresholds(result, gain).sweeps[0].measured_steps.value for gain in (9, 0.01)] == [
        0,
        math.inf,
    ]


def test_noise_gets_no_threshold():
    arms = (every(interval, Planted, gain=0) for interval in (10, 20))
    found = find_thresholds(analyze(planted_log(*arms, noise=0.1, drift=0.01), QUICK), 0.01, intervals=[5])
    for group in found.groups:
        assert not (group.interval_steps.known or group.x_intercept_log10_steps.known or group.predictions)
    assert math.isnan(found.sweeps[0].measured_steps.value)


def run(seed, gain=1.0, batch=4):
    log = planted_log(Planted(gain=gain), last=60, noise=0.03, spread=0.1, seed=seed)
    config = {"seed": seed, "out": f"run{seed}", "train": {"batch_size": batch}}
    meta = {"config": config, "seed": seed, "tokens_per_step": 100 * batch}
    return analyze(replace(log, source=f"runs/{batch}-{seed}/log.h5", meta=meta), QUICK)


def test_runs_that_differ_only_in_seed_are_pooled():
    runs = [run(0), run(1), run(2), run(0, gain=2, batch=40)]
    found = compare(runs)
    assert [(setup.label, setup.seeds) for setup in found.setups] == [("4-0 +2", (0, 1, 2)), ("40-0", (0,))]
    pooled, large = (group.estimates for (group,) in found.groups.values())
    assert pooled["effectivity"].value == pytest.approx(
        np.mean([r.groups[0].raw.effectivity.value for r in runs[:3]])
    )
    assert large["x_intercept_log10_tokens"].value - large["x_intercept_log10_steps"].value == pytest.approx(
        math.log10(4000)
    )
    gap = next(item.difference for item in found.contrasts if item.metric == "corrected_effectivity")
    assert 0.5 < gap.low < 1 < gap.high
    assert len(compare(runs, pool=False).setups) == 4
    with pytest.raises(InputError, match="differ in tokens per step"):
        compare(runs, ["same"] * 4)


@pytest.mark.parametrize("between_seeds", [0, 0.5])
def test_pooling_counts_shared_facts_once_and_adds_what_seeds_differ_by(between_seeds):
    rng, resampler, hits = np.random.default_rng(0), Resampler(range(20), 400, 0), []
    for _ in range(300):
        values = rng.normal(0, 1, (20, 1)) + rng.normal(0, 0.5, (20, 4)) + rng.normal(0, between_seeds, 4)
        pooled = pool_estimates(
            list(map(estimate, resampler.mean(np.arange(20), values, np.ones(20)).T)), rng
        )
        hits.append(pooled.low < 0 < pooled.high)
    assert 0.92 < np.mean(hits) < 0.985


def test_another_run_predicts_a_sweep_that_it_never_saw(fitted):
    result = analyze(planted_log(every(8), every(40), every(80), last=400, noise=0.002), QUICK)
    found = find_thresholds(result, left(30, 5), from_run=fitted)
    (sweep,), (saved,) = found.sweeps, find_thresholds(fitted, intervals=[8, 40, 80]).groups
    assert (sweep.predicted_from, found.predicted_by) == ("every-20", "planted")
    assert [point.predicted for point in sweep.points] == [item.gain for item in saved.predictions]
    assert sweep.ratio.value == pytest.approx(1, rel=0.1)
    assert not any("differs in" in warning for warning in found.warnings)


def test_a_predicting_run_must_be_alike(fitted):
    log = planted_log(every(8), every(20), last=110)
    faster = replace(log, meta=log.meta | {"config": {"train": {"lr": 1.0}}})
    assert "differs in lr" in find_thresholds(analyze(faster, QUICK), from_run=fitted).warnings[-1]
    with pytest.raises(InputError, match="same span"):
        find_thresholds(analyze(replace(log, reduce="sum"), QUICK), from_run=fitted)
    with pytest.raises(InputError, match="none to predict"):
        find_thresholds(fitted, from_run=fitted)


def test_contrasts_within_a_set_up_are_pooled_so_that_a_seeds_own_level_cancels():
    def seeded(seed):
        arms = [
            Planted(regime, steps=(0, 20), gain=gain + seed, regime=regime)
            for regime, gain in (("duplicate", 1.3), ("paraphrase", 1.0))
        ]
        return analyze(planted_log(*arms, last=70, noise=0.01, seed=seed), QUICK)

    runs = list(map(seeded, range(3)))
    found = compare(runs, ["all"] * 3)
    gap = next(c.difference for c in found.inner_contrasts["all"] if c.metric == "corrected_effectivity")
    each = [
        run.groups[0].corrected.effectivity.value - run.groups[1].corrected.effectivity.value for run in runs
    ]
    assert gap.value == pytest.approx(np.mean(each)) and 0.25 < gap.low < gap.high < 0.35
    duplicate, paraphrase = (group.get("corrected_effectivity") for group in found.groups["all"])
    assert duplicate.low < paraphrase.high  # apart from each other, the two would not be told apart
    assert compare(runs[:1]).inner_contrasts == {}


def test_different_sets_of_facts_are_resampled_independently():
    first, second = (Resampler(facts, 50, 0).counts for facts in ([0, 3, 4, 9], [0, 2, 5, 6]))
    assert (first != second).any() and (first == Resampler([9, 4, 3, 0], 50, 0).counts).all()
