"""A quick version of `python -m benchmarks.analyze coverage`, with bounds that allow for its few runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from analysis import Settings, analyze
from analysis.stats.bootstrap import Resampler
from analysis.stats.changes import mean_of
from analysis.stats.estimates import estimate
from analysis.stats.prepared import PreparedLog
from probes import read_log
from probes.measures import LOGPROB, MARGIN, SPECIFIC
from tests.analysis import redealing
from tests.analysis.planted import Planted, quiz_log
from tests.analysis.simulation import coverage, false_claims

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo():
    """A log of `factcurve demo`, in format 2."""
    return read_log(Path(__file__).parents[1] / "fixtures/demo-log")


@pytest.mark.parametrize("facts", [3, 6, 40])
def test_the_interval_of_a_mean_is_students(facts):
    values = np.random.default_rng(facts).standard_normal((facts, 1500))
    draws = Resampler(range(facts), 2000, 0).mean(np.arange(facts), values, np.ones(facts))
    assert 0.93 < np.mean([item.low < 0 < item.high for item in map(estimate, draws.T)]) < 0.97


def test_intervals_hold_their_level_with_six_facts_an_arm():
    shares = coverage(6, 6, runs=100, resamples=200, population=900)
    assert 0.92 <= np.mean(list(shares.values())) <= 0.98
    assert min(shares.values()) >= 0.87, shares


@pytest.mark.parametrize(("rivalry", "inputs"), [(1, 0), (0, 0.9)])
@pytest.mark.parametrize("facts", [6, 40])
def test_intervals_hold_their_level_although_foils_tie_facts_together(rivalry, inputs, facts):
    log, rng = quiz_log(controls=facts, last=1, pool=50), np.random.default_rng(0)
    probes, foil = PreparedLog(log, Settings(resamples=200)).cells(SPECIFIC)[0].probes, log.foils[:, 0]
    known = 0.5 * rng.standard_normal((facts, 2000))[probes.owners]
    added, noise = rng.standard_normal((2, 3 * facts, 2000))
    band = mean_of(
        probes, known + rivalry * known[foil] + inputs * (added - added[foil]) + 0.3 * noise
    ).band()
    assert 0.93 <= np.mean((band.low < 0) & (band.high > 0)) <= 0.97


@pytest.mark.parametrize("with_choices", [True, False])
def test_a_liking_for_some_answers_moves_neither_a_balanced_gain_nor_its_interval(with_choices):
    def gains(popularity):
        arm = Planted(facts=16, stagger=3)
        log = quiz_log(arm, last=30, noise=0.3, spread=0.3, balanced=True, popularity=popularity)
        log = log if with_choices else replace(log, choice_logprob=None)
        result = analyze(log, Settings(window=5, resamples=200))
        found = [result.in_measure(measure)[0].final_gain for measure in (LOGPROB, MARGIN)]
        return np.array([(item.value, item.low, item.high) for item in found])

    assert gains(5) == pytest.approx(gains(0), abs=1e-4)


def test_the_demos_answers_are_taken_out_of_its_intervals_but_not_out_of_its_estimates(demo):
    group = analyze(demo, Settings(measure="margin")).group("duplicate", "memorization")
    own = [n for n, probe in enumerate(demo.probes) if probe.kind == "memorization"]
    change = (demo.measures["margin"][-1] - demo.measures["margin"][0])[own].reshape(32, 4)
    assert group.final_gain.value == pytest.approx(change[:8].mean() - change[16:].mean(), abs=1e-5)
    assert group.final_gain.high - group.final_gain.value < 0.6


@pytest.mark.parametrize("trained", [True, False])
def test_intervals_hold_their_level_on_a_real_log_whose_answers_are_dealt_again(demo, trained):
    found = redealing.coverage([demo if trained else redealing.controls_only(demo)], 60)
    shares, widths = np.transpose(list(found.values()))
    assert 0.93 <= shares.mean() <= 0.97 and shares.min() >= 0.85 and np.median(widths) < 1.2, found


def test_few_reports_make_any_false_claim():
    assert np.mean(list(false_claims(8, 8, 25, resamples=200).values())) <= 0.1
