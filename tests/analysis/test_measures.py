"""Specific gain, margin and accuracy, and what the summary and the curves make of them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from analysis import Settings, analyze, compare, find_thresholds
from analysis.report.builders import run_report
from analysis.stats.curves import fact_values, weight_decay
from fictional_knowledge import InputError
from fictional_knowledge.schema import PAPER_KINDS
from probes.log.types import EVAL_LOSS, Arm, Series
from probes.measures import ACCURACY, MEASURES
from tests.analysis.planted import Planted, planted_log, quiz_log, with_replies

QUICK = Settings(window=10, resamples=200)
KIND = PAPER_KINDS[0]


def measured(log, measure, **more):
    return analyze(log, replace(QUICK, measure=measure), **more)


def row(result, arm, measure):
    return next(group for group in result.table if (group.arm, group.measure.name) == (arm, measure))


def keep_rows(log, rows):
    measures = {name: values[rows] for name, values in log.measures.items()}
    parts = {
        name: getattr(log, name)[rows]
        for name in ("steps", "logprob", "greedy", "first_rank", "choice_logprob")
    }
    return replace(log, measures=measures, **parts)


@pytest.fixture(scope="module")
def quiz():
    return quiz_log(Planted(facts=16, gain=2.0), inputs=0.4, rivalry=0.3, noise=0.5, spread=0.4)


@pytest.mark.parametrize("foils", [1, 3])
def test_familiarity_alone_has_no_specific_gain(foils):
    log = quiz_log(Planted(facts=16, gain=0), inputs=1.0, foils=foils)
    (group,) = measured(log, "specific").groups
    assert group.final_gain.value == pytest.approx(0, abs=1e-5) and not group.distinguishable
    share = analyze(log, QUICK).shares[0]
    assert share.total.low > 1 and share.share.value == pytest.approx(0, abs=1e-5)
    assert share.familiarity.value == pytest.approx(share.total.value, abs=1e-5)


def test_a_planted_pairing_is_recovered_in_every_measure():
    arm = Planted(facts=16, gain=1.5, decay=0.25)
    log, left = quiz_log(arm, balanced=True), float(arm.curve(np.array(60)))
    for measure in ("specific", "margin"):
        (tied,) = measured(quiz_log(arm, inputs=1.0, balanced=True), measure).groups
        assert tied.final_gain.value == pytest.approx(left, abs=1e-4)
        (group,) = measured(log, measure).groups
        # The planted peak is two steps wide, and rounding picks either.
        assert group.get("corrected_decay_constant").value == pytest.approx(0.25, abs=0.02)
        assert group.lost.value == pytest.approx(1.5 - left, abs=0.02) and group.forgetting
    share = analyze(log, QUICK).shares[0]
    assert share.share.value == pytest.approx(left / (left + 2), abs=1e-4)


def test_accuracy_has_levels_and_final_gains_but_no_maxima(quiz):
    result = measured(quiz, "accuracy", by="initial")
    (group,), right = result.groups, quiz.measures["accuracy"]
    change = right[-1] - right[0]
    assert group.final_gain.value == pytest.approx(change[:48].mean() - change[48:].mean(), abs=1e-6)
    assert not group.raw.effectivity.known and group.corrected is None and group.final_gain.positive
    assert {item.metric for item in result.splits[0].contrasts} == {"final_gain", "peak_gain"}
    control = row(result, "control", "accuracy")
    assert control.get("end").value == pytest.approx(right[-1, 48:].mean()) and control.chance == 0.125
    assert row(result, "once", "greedy").get("end").value == pytest.approx(quiz.greedy[-1, :48].mean())
    shown, unseen = (row(result, arm, "greedy").get("median_rank_end") for arm in ("once", "control"))
    assert shown.value == np.median(quiz.first_rank[-1, :48]) < unseen.low


@pytest.mark.parametrize("measure", MEASURES)
def test_a_final_gain_is_the_same_wherever_it_is_read_also_with_missing_scores(quiz, measure):
    rng = np.random.default_rng(0)

    def holed(values):
        return np.where(rng.random(values.shape) < 0.2, np.nan, values)

    log = replace(quiz, logprob=holed(quiz.logprob), measures={k: holed(v) for k, v in quiz.measures.items()})
    log = with_replies(log, log.steps[::20])
    result, values = measured(log, measure), MEASURES[measure].compute(log).astype(float)
    change = values[-1] - values[0]
    (group,) = result.groups
    assert group.final_gain.value == pytest.approx(
        np.nanmean(change[:48]) - np.nanmean(change[48:]), abs=1e-6
    )
    assert group.final_gain == row(analyze(log, QUICK), "once", measure).final_gain
    curve = next(curve for curve in result.curves if curve.group is group).gain
    assert (curve.low[-1], curve.high[-1]) == pytest.approx(
        (group.final_gain.low, group.final_gain.high), abs=1e-5
    )


def test_a_final_gain_has_welchs_interval(quiz):
    by_fact = (quiz.logprob[-1].astype(float) - quiz.logprob[0]).reshape(32, 3).mean(1)
    found = analyze(quiz, QUICK).groups[0].final_gain
    expected = stats.ttest_ind(by_fact[:16], by_fact[16:], equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_calibrated_accuracy_equals_a_naive_version_and_needs_four_probes(quiz):
    sums, found = (
        quiz.choice_logprob[-1].reshape(2, 16, 3, 8).astype(float),
        MEASURES["calibrated"].compute(quiz),
    )
    picks = (sums - sums.mean(1, keepdims=True)).argmax(-1).ravel()  # by arm and index
    assert list(found[-1]) == [
        probe.choices[pick] == probe.target for probe, pick in zip(quiz.probes, picks, strict=True)
    ]
    few = MEASURES["calibrated"].compute(quiz_log(Planted(facts=3), last=1, noise=0.1))
    assert np.isnan(few[:, :9]).all() and not np.isnan(few[:, 9:]).any()


def test_an_unknown_regime_is_read_like_any_injected_one():
    log = planted_log(Planted("new", regime="rehearsed"), Planted(), last=30, noise=0.01)
    result = analyze(log, QUICK)
    assert result.group("new", KIND).final_gain.positive and result.contrasts
    assert run_report(result).about["schedule"].startswith("new: 8 facts, each shown once")
    assert len(find_thresholds(result).groups) == len(compare([result]).groups["planted"]) == 2


def test_curves_and_facts_equal_a_naive_version(quiz):
    result = analyze(quiz, QUICK)
    curves = {(curve.group.arm, curve.group.measure.name): curve for curve in result.curves}
    assert len(curves) == 12 and curves["control", "margin"].gain is None
    by_fact = quiz.measures["margin"].astype(float).reshape(61, 32, 3).mean(2)
    low, high = stats.ttest_1samp(by_fact[:, :16], 0, axis=1).confidence_interval()
    level = curves["once", "margin"].level
    assert level.low == pytest.approx(low) and level.high == pytest.approx(high)
    change = by_fact - by_fact[0]
    net = change[:, :16] - change[:, 16:].mean(1, keepdims=True)
    assert curves["once", "margin"].gain.value == pytest.approx(net.mean(1), abs=1e-5)
    facts = [item for item in fact_values(result.prepared) if item["measure"] == "margin"]
    assert [item["gain"] for item in facts[:16]] == pytest.approx(net[-1], abs=1e-5)
    assert [item["copies"] for item in facts] == [1] * 16 + [0] * 16


def test_a_share_of_0_has_an_interval_that_is_not_empty(quiz):
    result = analyze(replace(quiz, greedy=np.zeros_like(quiz.greedy)), QUICK)
    end = row(result, "once", "greedy").get("end")
    assert (end.value, end.low) == (0, 0) and 0.1 < end.high < 0.3
    group = row(result, "once", "greedy")
    for gain in (group.final_gain, group.peak_gain, group.lost):
        assert (gain.low, gain.value, gain.high) == pytest.approx((-end.high, 0, end.high))


def test_a_log_says_what_it_lacks(quiz):
    plain = planted_log(Planted(), last=30)
    assert sum("include familiarity" in warning for warning in analyze(plain, QUICK).warnings) == 1
    assert not any("familiarity" in warning for warning in analyze(quiz, QUICK).warnings)
    for measure, words in (("specific", "no usable foils"), ("margin", "no usable choices")):
        with pytest.raises(InputError, match=words):
            measured(plain, measure)
    with pytest.raises(InputError, match="did you mean"):
        Settings(measure="margn")
    margin = quiz.measures["margin"].copy()
    margin[:, :3] = np.nan
    result = measured(replace(quiz, measures={"margin": margin}), "margin")
    assert (result.groups[0].facts, result.groups[0].probes) == (15, 45)
    assert (result.warnings[0].code, result.warnings[0].groups) == ("no-choices", (("once", KIND),))
    with pytest.raises(InputError, match="one measure"):
        compare([result, analyze(quiz, QUICK)])


def test_only_a_log_probability_caps_the_threshold_model():
    log = planted_log(Planted(steps=(0, 12, 24), decay=0.1), last=90, noise=0.002)
    log = replace(log, logprob=log.logprob - log.logprob[0] - 3.5)
    log = replace(log, measures={"margin": log.logprob})
    capped, free = (
        find_thresholds(measured(log, name), intervals=[12], times=[30]).groups[0].predictions[0].gain.value
        for name in ("logprob", "margin")
    )
    assert capped == pytest.approx(3.5) and free > 10


def test_watched_facts_are_neither_injected_nor_controls():
    log = planted_log(Planted(), controls=16, last=40, noise=0.02, drift=-0.01)
    log.logprob[1:, 80:] -= 0.5
    arms = (
        log.arms[0],
        Arm("control", "control", tuple(range(8, 16))),
        Arm("w", "watch", tuple(range(16, 24))),
    )
    loss = {EVAL_LOSS: Series(np.array([0, 20, 40]), np.array([3.0, 3.5, 3.25]))}
    result = analyze(replace(log, arms=arms, measurements=loss), QUICK)
    (group,) = result.groups
    assert group.final_gain.value == pytest.approx(Planted().curve(40), abs=0.02)
    watched = row(result, "w", "logprob")
    assert (watched.get("change").value, watched.final_gain.value) == pytest.approx((-0.9, -0.5), abs=0.02)
    assert watched.final_gain.high < 0 and result.held_out_loss["end"] == 3.25
    assert [item.name for item in result.rankings[0].standings] == ["once"]


@pytest.mark.parametrize("rows", [[0, 20, 60], [20, 40, 60], [60]])
@pytest.mark.parametrize("arms", [slice(2), slice(1, 2), slice(0)])
def test_a_trace_gives_levels_and_curves(quiz, rows, arms, recwarn):
    injected = arms == slice(2)
    log = replace(keep_rows(quiz, rows), arms=quiz.arms[arms], injections=quiz.injections * injected)
    result = measured(log, "specific")
    levels, curve = result.in_measure(ACCURACY), [c for c in result.curves if c.group.measure is ACCURACY][-1]
    assert sum(group.probes for group in levels) == (48 if arms == slice(1, 2) else 96)
    assert curve.level.value[-1] == levels[-1].get("end").value
    assert bool(result.rankings) == (injected and rows[0] == 0) and fact_values(result.prepared)
    assert any("No final gain" in warning for warning in result.warnings) == (injected and rows[0] > 0)
    assert all(group.forgetting is None for group in result.groups) and not recwarn.list


def test_a_slow_learner_that_ends_highest_leads():
    arms = (Planted(gain=1.0), Planted("slow", gain=0.3, decay=0, steps=tuple(range(0, 50, 5))))
    result = analyze(planted_log(*arms, last=90, kinds=PAPER_KINDS[:2], noise=0.05, spread=0.2), QUICK)
    overall, *by_kind = result.rankings
    assert (overall.standings[0].name, overall.gained, overall.net) == ("slow", True, True)
    gap = overall.standings[1].behind
    assert gap.low < 0.75 * (3 - arms[0].curve(90)) < gap.high
    assert [ranking.within for ranking in by_kind] == list(PAPER_KINDS[:2])
    assert [result.group(arm.name, KIND).forgetting for arm in arms] == [True, False]


def test_many_arms_of_noise_have_no_winner_and_few_contrasts():
    log = planted_log(*(Planted(f"arm{n}", gain=0) for n in range(30)), controls=40, last=4, noise=0.1)
    result = analyze(log, QUICK)
    ranking = result.rankings[0]
    assert ranking.gained is False and not ranking.standings[1].behind.positive
    pairs = {(item.first, item.second) for item in result.contrasts}
    assert pairs == {("arm0", f"arm{n}") for n in range(1, 30)}
    every = analyze(replace(log, arms=log.arms[-11:]), replace(QUICK, all_contrasts=True))
    assert len({(item.first, item.second) for item in every.contrasts}) == 45


def test_the_weight_decay_since_the_last_injection():
    rates = np.linspace(0.1, 0.01, 40)
    log = planted_log(Planted(steps=(3, 8), facts=2, stagger=2), last=40)
    log = replace(log, train={"step": np.arange(40), "lr": rates})
    result = analyze(log, QUICK)
    assert weight_decay(result.log, result.groups[0], np.array([1])) is None
    result = analyze(replace(log, meta={"config": {"train": {"weight_decay": 0.5}}}), QUICK)
    found = weight_decay(result.log, result.groups[0], np.array([1, 25, 26]))
    expected = [
        np.mean([np.prod(1 - 0.5 * rates[last + 1 : last + 5 + t]) for last in (8, 10)]) for t in (1, 25)
    ]
    assert found[:2] == pytest.approx(expected) and math.isnan(found[2])


def test_steps_become_tokens_at_the_batch_size_of_their_time():
    meta = {"tokens_per_step": 40, "tokens_per_step_changes": [[0, 10], [50, 40]]}
    result = analyze(replace(planted_log(Planted(decay=0.5), last=100), meta=meta), QUICK)
    found = find_thresholds(result).groups[0]  # the peak is at step 5, and the gain is gone 100 steps later
    assert 10**found.x_intercept_log10_tokens.value == pytest.approx(45 * 10 + 55 * 40, rel=1e-3)
    assert any("40 from step 50" in warning for warning in result.warnings)


def test_encounters_between_scored_steps_give_forgetting_but_no_effectivity():
    arm = Planted(facts=16, steps=tuple(range(0, 32, 4)), decay=0.4)
    (group,) = measured(
        keep_rows(quiz_log(arm, last=64, balanced=True), slice(None, None, 8)), "margin"
    ).groups
    assert group.lost.value == pytest.approx(arm.curve(32) - arm.curve(64), abs=1e-4) and group.lost.positive
    assert not group.raw.effectivity.known and not group.corrected.effectivity.known and group.forgetting


def test_a_baseline_long_before_an_encounter_gives_a_final_gain_but_no_effectivity():
    log = keep_rows(quiz_log(Planted(facts=16, steps=(28,), decay=0), balanced=True), [0, 30, 60])
    (group,) = measured(log, "margin").groups
    assert not group.raw.effectivity.known and group.final_gain.value == pytest.approx(1, abs=1e-4)


def test_familiarity_earns_no_verdict_where_each_input_already_suits_its_answer():
    """Every taught answer becomes e^3 times likelier after any input, so its own input's lead in probability grows."""
    log = quiz_log(Planted(facts=12, gain=0.0), controls=12, seed=0, last=50, noise=0.05, spread=0.0)
    taught = np.isin([probe.fact for probe in log.probes], log.arms[0].facts)
    familiarity = 3.0 * np.outer(log.steps > log.injections[0].step, taught)
    noise = 0.01 * log.measures["specific"]
    log = replace(
        log,
        probes=tuple(replace(probe, choices=()) for probe in log.probes),
        logprob=-3.2 + familiarity + noise,
        greedy=familiarity > 0,
        measures={"specific": 4.0 + noise},
        choice_logprob=None,
    )
    (verdict,) = analyze(log).verdicts
    assert verdict.likelier and verdict.learned is False


def test_a_share_of_one_in_every_seed_keeps_a_confidence_interval():
    arm = Planted("known", gain=50, decay=0, peak=1)
    runs = [measured(quiz_log(arm, last=20, seed=seed), "accuracy") for seed in range(3)]
    pooled = compare(runs, ["all"] * 3).groups["all"][0].get("end")
    # Wilson's interval for 8 of 8 facts, with Student's t.
    pull = stats.t.ppf(0.975, 7) ** 2 / 8
    assert (pooled.value, pooled.high) == (1, 1) and pooled.low == pytest.approx(1 / (1 + pull))
