"""The forecasters and their measures, on hand-worked cases and planted structure."""

import numpy as np
import pytest
import torch

from factcurve.studies.forecast.config import ForecasterSettings
from factcurve.studies.forecast.features import cache_upstream, describe_fix
from factcurve.studies.forecast.forecasters import balanced_pairs, fit_forecasters
from factcurve.studies.forecast.measures import best_cut, measure
from factcurve.studies.forecast.replay import pick


def test_measures_by_hand():
    truth = np.array([[1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
    flagged = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0]], bool)
    # The first error has precision 1/3, recall 1/2 and F1 2/5; the second, zeros; the third is left out.
    expected = {
        "precision": 1 / 6,
        "recall": 1 / 4,
        "f1": 0.2,
        "f1_error": 0.2,
        "pooled_f1": 2 / 7,
        "flagged_share": 1 / 3,
    }
    assert measure(flagged, truth) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random((8, 30)) < rng.beta(1, 4, 30)
    counts = truth.sum(0)

    def f1(gamma):
        flagged = set(np.flatnonzero(counts >= gamma))
        sets = [set(np.flatnonzero(row)) for row in truth if row.any()]
        return np.mean([2 * len(flagged & broken) / (len(flagged) + len(broken)) for broken in sets])

    cut, found = best_cut(np.tile(counts, (8, 1)), truth)
    assert found == pytest.approx(max(map(f1, range(10)))) == pytest.approx(f1(cut))


def test_a_cut_is_found_among_many_scores_with_few_positives():
    scores = np.random.default_rng(0).random((4, 5000))
    assert best_cut(scores, scores > 0.9995)[1] == 1


def test_each_class_weighs_half_over_all_errors():
    rng = np.random.default_rng(0)
    truth = rng.random((6, 200)) < np.array([0, 0.01, 0.05, 0.1, 0.4, 1])[:, None]
    drawn = [balanced_pairs(row, truth.mean(), 16, rng) for row in truth]
    for wanted in (True, False):
        total = sum(
            weights[row[picks] == wanted].sum() for row, (picks, weights) in zip(truth, drawn, strict=True)
        )
        assert total / len(truth) == pytest.approx(0.5)


def test_replay_draws_among_the_flagged_then_takes_the_next_best():
    scores, rng = np.array([9.0, 0, 7, 3, 8, 4]), np.random.default_rng(0)
    assert {tuple(sorted(pick(scores, 7, 2, rng))) for _ in range(40)} == {(0, 2), (0, 4), (2, 4)}
    assert sorted(pick(scores, 7, 4, rng)) == [0, 2, 4, 5]


@pytest.fixture(scope="module")
def planted():
    """An error breaks the examples of its topic. Its states and theirs are orthogonal, which hides that from H Hᵀ."""
    generator = torch.Generator().manual_seed(0)
    topics, width = 4, 12
    weight = torch.zeros(6, width)
    weight[0, -1] = 1  # token 0 is every upstream answer, and leads by 1

    def base_logits(states, tokens=slice(None)):
        return states @ weight[tokens].T

    def states_of(place, last):
        states = 0.05 * torch.randn(2, width, generator=generator)
        states[:, place] += 1
        states[:, -1] = last
        return states

    upstream = cache_upstream(
        torch.cat([states_of(j % topics, 1) for j in range(40)]), [[0, 0]] * 40, base_logits, 3
    )
    change = torch.tensor([[0.0, 0, 0, 0, 0, 0.5]] * 2)
    fixes = [
        describe_fix(upstream, states_of(4 + i % topics, 0), change, [5], base_logits) for i in range(40)
    ]
    truth = np.arange(40)[:, None] % topics == np.arange(40) % topics
    settings = ForecasterSettings(width=16, steps=80, lr=1e-2)
    return fit_forecasters(upstream, fixes[:24], truth[:24], settings, seed=0), fixes[24:], truth[24:]


@pytest.mark.parametrize(
    ("method", "low", "high"),
    [
        ("threshold", 0.399, 0.401),
        ("fixed-logit", 0, 0.4),
        ("trainable-logit", 0.9, 1),
        ("representation", 0.9, 1),
    ],
)
def test_only_the_trained_forecasters_find_planted_topics(planted, method, low, high):
    forecasters, fixes, truth = planted
    assert low <= measure(forecasters.matrix(method, fixes) >= forecasters.cuts[method], truth)["f1"] <= high


def test_trained_scores_follow_their_formulas(planted):
    forecasters, (fix, *_), _ = planted
    upstream = forecasters.upstream
    with torch.no_grad():
        h = forecasters.encoders["representation"]
        expected = [h(j).mean(0) @ h(fix.states).mean(0) + np.log(7 / 19) for j in upstream.states.split(2)]
        np.testing.assert_allclose(forecasters.scores("representation", fix), expected, atol=1e-4)
        h = forecasters.encoders["trainable-logit"]
        rival = 0.5 * (h(upstream.states) @ h(fix.states).T).sum(1)  # token 5; the others stay at 0
        expected = (rival.clamp(min=0) - 1).view(-1, 2).amax(1)
        np.testing.assert_allclose(forecasters.scores("trainable-logit", fix), expected, atol=1e-4)
