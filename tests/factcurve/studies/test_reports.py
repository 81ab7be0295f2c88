"""The studies' confidence intervals, findings and charts, on made-up results."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from factcurve.studies.forecast import report as forecast_report
from factcurve.studies.forgetting import report as forgetting_report
from factcurve.studies.forgetting.grid import Run
from factcurve.studies.memorize import report as memorize_report
from factcurve.studies.memorize import results
from factcurve.studies.memorize.config import Data, Method, Treatment
from factcurve.studies.memorize.data import candidates
from factcurve.studies.memorize.plan import Unit
from factcurve.studies.memorize.units import Outcome
from factcurve.studies.uncertainty import difference_interval, mean_interval, share_interval


def wilson(right, count):
    return right / count, *stats.binomtest(right, count).proportion_ci(method="wilson")


def test_with_one_example_a_fact_the_intervals_are_the_published_ones():
    # Newcombe (1998), table I.
    assert share_interval([1] * 81 + [0] * 182, range(263))[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    for right in range(8):
        assert share_interval(np.arange(7) < right, range(7)) == pytest.approx(wilson(right, 7))
    # The standard error is 1 / √3, and Student's t with two degrees of freedom is 4.3027.
    assert mean_interval([1, 2, 3]) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert np.isnan(mean_interval([1, 2], [0, 0])[1])
    # Two gained and one lost, with half an example added to each of the four cells.
    half = 1.959964 * (4 - 1 / 6) ** 0.5 / 6
    expected = (0.25, 1 / 6 - half, 1 / 6 + half)
    assert difference_interval([1, 1, 1, 0], [1, 0, 0, 1], range(4)) == pytest.approx(expected)


def test_asking_each_fact_five_times_adds_nothing():
    rng = np.random.default_rng(0)
    facts, logprob = np.arange(12), rng.normal(size=12)
    for right, other in [rng.random((2, 12)) < 0.5, np.zeros((2, 12)), np.ones((2, 12))]:
        cases = {share_interval: [right], difference_interval: [right, other], mean_interval: [logprob]}
        for interval, values in cases.items():
            repeated = [np.repeat(array, 5) for array in (*values, facts)]
            assert interval(*repeated) == pytest.approx(interval(*values, facts))


def test_with_many_facts_the_intervals_are_those_of_a_cluster_bootstrap():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 9, 300)
    facts = np.repeat(np.arange(300), sizes)
    right, other = rng.random((2, len(facts))) < rng.beta(0.7, 0.7, (2, 300))[:, facts]
    logprob = rng.normal(size=300)[facts] + rng.normal(size=len(facts))
    drawn = rng.integers(300, size=(4000, 300))
    for values, interval in [
        (right, share_interval(right, facts)),
        (right.astype(int) - other, difference_interval(right, other, facts)),
        (logprob, mean_interval(logprob, facts)),
    ]:
        means = np.bincount(facts, values)[drawn].sum(1) / sizes[drawn].sum(1)
        low, high = np.quantile(means, [0.025, 0.975])
        assert interval[1:] == pytest.approx((low, high), abs=0.04 * (high - low))


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (0.2, 1.8), (20, 20)])
def test_ten_facts_of_five_clozes_hold_the_level(a, b):
    rng, facts = np.random.default_rng(0), np.repeat(np.arange(10), 5)
    covered = []
    for _ in range(600):
        right = rng.random(50) < rng.beta(a, b, 10)[facts]
        other = rng.random(50) < rng.beta(1, 3, 10)[facts]
        share, difference = share_interval(right, facts), difference_interval(right, other, facts)
        truth = a / (a + b)
        covered.append((share[1] <= truth <= share[2], difference[1] <= truth - 0.25 <= difference[2]))
    assert all(0.925 < level < 0.995 for level in np.mean(covered, 0))


def memorize_summary(learned, retained):
    """Four facts of five clozes in stage 1, then two more with two held out. `retained` is by method."""
    items = list(candidates(Data(source="facts", count=40), 0))
    first = Unit("first", 1, Treatment(), None, items[:20], [], 0)

    def scores(right):
        return {"right": list(right), "logprob": [float(value) - 1 for value in right]}

    def result(right, *later):
        stages = [scores(values) for values in (right, *later)]
        stored = {"steps": 1, "epochs": 1, "stopped_by": "epochs", "held_out": scores([False] * 10)}
        return stored | {"stages": stages, "probes": {"semantic": scores(right)}}

    methods = {name: Unit(name, 2, Treatment(), first, items[20:30], items[30:40], 0) for name in retained}
    stored = {name: result(right, [True] * 10) for name, right in retained.items()}
    config = SimpleNamespace(methods=[Method(name="b", against=["a"])])
    outcome = Outcome(methods, stored | {"first": result(learned)})
    return results.summarise(config, outcome, dict.fromkeys(methods, Path()))


def test_every_interval_of_the_memorize_study_is_over_facts():
    facts = np.arange(20) // 5
    summary = memorize_summary(facts < 3, {"a": facts < 1, "b": facts < 3})
    a, b = summary["methods"]
    for share, (right, count) in [
        (a["learned"], (3, 4)),
        (a["retention"], (1, 4)),
        (a["retention_of_learned"], (1, 3)),
        (a["new_stage"], (2, 2)),
        (a["held_out"], (0, 2)),
        (a["stages"][1]["probes"]["semantic"]["exact_match"], (1, 4)),
    ]:
        assert tuple(share.values()) == pytest.approx(wilson(right, count))
    interval = stats.ttest_1samp([0, -1, -1, -1], 0).confidence_interval()
    assert (a["logprob"]["low"], a["logprob"]["high"]) == pytest.approx(interval)
    # Ten more clozes are right, but they are two facts, which could be chance.
    (comparison,) = summary["comparisons"]
    assert b["difference"] == comparison["retention"] == comparison["probes"]["semantic"]
    assert b["difference"]["low"] < 0 < b["difference"]["value"] == 0.5
    # A third of what it learned, and not a quarter of all.
    assert "33.3" in memorize_report._findings(summary["methods"])[0]


def forgetting_row(tokens, p, minimum, forgetting, prevented=None, model="m"):
    cell = {"model": model, "tokens": tokens, "p": p, "anchor": 0, "step": 1, "finetuning_loss": 2.0}
    return cell | {"minimum": minimum, "forgetting": forgetting, "prevented": prevented}


def test_a_run_that_never_left_the_checkpoint_is_not_said_to_prevent_forgetting():
    rows = [
        forgetting_row(10, 0, "found", 0.8),
        forgetting_row(10, 0.01, "found", 0.6, 0.25),
        forgetting_row(10, 0.5, "at start", 0, 1),
        forgetting_row(20, 0, "not reached", 0.1),
        forgetting_row(20, 0.01, "found", 0.7, -6),
    ]
    text = " ".join(forgetting_report._findings(rows, rewarmed=False, measure_at="minimum"))
    assert "0.600 to 0.800" in text and "25%" in text
    assert "100%" not in text and "600%" not in text


def test_models_whose_folders_have_one_name_get_a_panel_each():
    curve = [(0, 3.0), (1, 2.0), (2, 2.5)]
    runs = [Run(forgetting_row(10, 0, "found", 1, model=model), curve) for model in ("a/final", "b/final")]
    assert len(forgetting_report._u_curves_chart(runs).panels) == 2


def test_two_models_of_one_size_get_a_report_but_no_pooled_law(tmp_path):
    same = {"params": 1e6, "loss": 3.5, "base_loss": 3, "finetuning_loss": 2, "epochs": 1, "step": 1}
    same |= {"pretraining_rows": 0, "forgetting_se": 0.1, "prevented": None}
    rows = [forgetting_row(tokens, 0, "found", 0.5, model=m) | same for m in "ab" for tokens in (10, 20)]
    runs = [Run(row, [(0, 3.0), (1, 2.0)]) for row in rows]
    forgetting_report.write_runs(tmp_path, runs)
    config = SimpleNamespace(out=tmp_path, measure_at="minimum", rewarm_steps=0, model_dump=lambda mode: {})
    report = forgetting_report.study_report(config, runs)
    assert list(report.extras().sections) == ["Runs"] and "--where model=a" in report.warnings[0]


def test_the_matrix_chart_ranks_examples_by_the_training_errors_alone():
    forgotten = np.array([[0, 1, 1], [0, 0, 1], [1, 0, 1], [1, 1, 0]], bool)
    chart = forecast_report._matrix_chart(SimpleNamespace(truth=forgotten, training=2))
    (lines,) = chart.panels.values()
    assert lines[0].y.tolist() == [0, 0.25, 0.5, 1]
