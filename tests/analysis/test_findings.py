"""The direction of every finding, on logs whose truth is planted."""

import re
from dataclasses import replace

import numpy as np
import pytest

from analysis import Estimate, Settings, analyze, compare, find_thresholds
from analysis.report.builders import comparison_report, run_report, threshold_report
from analysis.report.verdicts import verdict_rows
from analysis.report.wording import amounts, interval
from analysis.stats.run import remeasure
from fictional_knowledge import InputError
from probes.log.notices import Notice
from probes.log.types import EVAL_LOSS, Arm, Series
from probes.measures import MEASURES
from tests.analysis.planted import Planted, planted_log, quiz_log, with_replies

SLOW = Planted("slow", steps=tuple(range(0, 100, 10)), gain=0.3, decay=0.1)
QUICK = Planted("quick", gain=1.5, decay=0.4)
NUMBER = r"(-?\d+\.?\d*)%? \[(-?\d+\.?\d*), (-?\d+\.?\d*)\]"


def analysed(log, **settings):
    return analyze(log, Settings(window=10, resamples=200, **settings))


def findings(log, **settings):
    return analysed(log, **settings).findings


def only(sentences, words):
    (sentence,) = [sentence for sentence in sentences if words in sentence]
    return sentence


def numbers(sentence):
    """Each value that has an interval."""
    return [float(value) for value, _, _ in re.findall(NUMBER, sentence)]


def verdicts(log):
    return verdicts_of(analysed(log))


def verdicts_of(result):
    rows = verdict_rows(result.verdicts)
    return {
        row["arm"]: (row["measure"], row["learned"], row["kept"], row["forgetting"], row["likelier"])
        for row in rows
    }


@pytest.fixture(scope="module")
def quiz():
    """Every injected arm's targets gain 2 nats after any input, and the planted gain after their own."""
    arms = [("stays", 2, 0), ("fades", 2, 0.3), ("gone", 2, 0.9), ("familiar", 0, 0)]
    return quiz_log(*(Planted(name, 16, gain=g, decay=d) for name, g, d in arms), noise=0.2, balanced=True)


@pytest.fixture(scope="module")
def quiz_result(quiz):
    return analysed(with_replies(quiz, [0, 30, 60]))


@pytest.mark.parametrize("measure", MEASURES)
def test_verdicts_use_the_strictest_evidence_whatever_the_measure(quiz_result, measure):
    assert verdicts_of(remeasure(quiz_result, MEASURES[measure])) == {
        "stays": ("margin", True, True, False, True),
        "fades": ("margin", True, True, True, True),
        "gone": ("margin", True, False, True, True),
        "familiar": ("margin", False, False, None, True),
    }


def test_the_grid_the_sentences_and_the_evidence_agree(quiz):
    report = run_report(analysed(quiz))
    cells = ["learned, kept", "learned, kept, forgetting", "learned, forgetting", "only likelier"]
    assert [row[1] for row in report.verdicts.rows] == cells
    learned, familiar, differ, lost, missed = report.findings
    assert (
        learned.startswith("The arms 'stays', 'fades' and 'gone' learned") and min(numbers(learned)[:3]) > 80
    )
    assert "'familiar'" in familiar and differ.startswith("The arms differ: 'stays' ends above 'fades'")
    assert numbers(differ)[0] == pytest.approx(2 * 0.3 * np.log10(55), abs=0.15)
    assert (
        "lost on memorization probes in the arms 'fades' and 'gone'" in lost and "could have missed" in missed
    )
    rows = report.extras().table.rows
    assert [[cell.split(":")[0] for cell in row[3:5]] for row in rows[2:4]] == [["yes", "no"], ["no", "no"]]


@pytest.mark.parametrize("code", ["unseen-choices", "unbalanced-answers"])
def test_a_warning_about_the_choices_hands_the_verdict_to_the_foils_or_withholds_it(code):
    quiz = quiz_log(Planted("stays", 16, gain=2, decay=0), last=30, noise=0.2, balanced=True)
    log = replace(quiz, warnings=(Notice(code, "A flaw.", [("control", "memorization")]),))
    assert verdicts(log)["stays"][:3] == ("specific", True, True) and only(findings(log), "with care")
    no_foils = replace(
        log, foils=None, measures={name: log.measures[name] for name in ("margin", "accuracy")}
    )
    assert verdicts(no_foils)["stays"] == ("logprob", None, None, False, True)
    elsewhere = replace(quiz, warnings=(Notice(code, "A flaw.", [("control", "semantic")]),))
    assert verdicts(elsewhere)["stays"][0] == "margin"


@pytest.mark.parametrize("arms", [(SLOW, QUICK), (QUICK, SLOW)])
def test_log_probability_alone_only_makes_answers_likelier(arms):
    log = planted_log(*arms, last=150, noise=0.02, drift=0.01)
    assert verdicts(log)["quick"] == ("logprob", None, None, True, True)
    report = run_report(analysed(log))
    assert not re.search(
        "learned|know", " ".join([*report.findings, *report.verdicts.rows[0], report.verdicts.note])
    )
    differ = only(report.findings, "'slow' ends above 'quick'")
    assert numbers(differ) == pytest.approx([SLOW.curve(150) - QUICK.curve(150)], abs=0.03)


def test_equal_arms_do_not_differ_and_noise_shows_nothing():
    twins = findings(planted_log(SLOW, replace(SLOW, name="twin"), last=120, noise=0.02, spread=0.3))
    assert only(twins, "do not clearly differ") and only(twins, "missed a difference between arms")
    assert findings(planted_log(Planted(gain=0), last=30, noise=0.1))[0].startswith(
        "No answers clearly became"
    )


def test_without_controls_there_is_no_verdict():
    log = planted_log(QUICK, controls=0, last=60, drift=0.01, noise=0.01)
    assert verdicts(log) == {"quick": ("logprob", None, None, None, None)}
    assert numbers(only(findings(log), " rose:"))[0] == pytest.approx(QUICK.curve(60) + 0.6, abs=0.02)


def test_facts_whose_last_encounters_fall_between_two_scores_are_read_at_a_step_of_the_curve():
    log = planted_log(Planted(steps=tuple(range(0, 32, 4)), stagger=1), last=64, noise=0.05)
    result = analysed(replace(log, steps=log.steps[::8], logprob=log.logprob[::8]))
    (group,) = result.groups
    assert group.peak_read_at == (40, 40) and group.peak_gain.value == pytest.approx(
        result.curves[0].gain.value[5]
    )


def test_sixteen_copies_never_look_worse_than_one():
    arms = [
        Planted(f"x{n}", steps=tuple(range(0, 2 * n, 2)), gain=n**-0.5, decay=0, peak=1) for n in (1, 4, 16)
    ]
    result = analysed(planted_log(*arms, last=50, noise=0.02))
    report = run_report(replace(result, level=3))
    table, needed = report.tables
    assert "per encounter" not in table.columns
    assert [numbers(row[2])[0] for row in table.rows] == pytest.approx([1, 2, 4], abs=0.05)
    assert numbers(only(report.findings, "more copies help")) == pytest.approx([1, 4, 9], rel=0.1)
    assert needed.title == "Copies needed"
    assert "is more than 16." in only(run_report(replace(result, level=9)).findings, "copies")
    flat = [replace(arm, gain=1 / len(arm.steps)) for arm in arms]
    assert only(findings(planted_log(*flat, last=50, noise=0.05)), "more copies do not clearly help")


def test_a_lone_arm_is_named_once_and_the_kind_probe_is_not_doubled():
    log = planted_log(QUICK, last=40, noise=0.02, kinds=("memorization", "probe"))
    text = " ".join(findings(log))
    assert text.count("'quick'") == 1 and "probe probes" not in text and "'probe'" in text


def test_an_arm_that_another_measure_decides_is_not_said_to_carry_over(quiz):
    result = analysed(replace(quiz, choice_logprob=None, measures={"specific": quiz.measures["specific"]}))
    first, second, *rest = result.verdicts
    other = replace(second.evidence, measure=MEASURES["margin"])
    vars(result)["verdicts"] = (first, replace(second, evidence=other, shown=other), *rest)
    assert "carried over" not in " ".join(result.findings) and "'fades'" in result.findings[1]


def test_watched_facts_and_the_held_out_loss():
    log = planted_log(QUICK, Planted("known", gain=-1, decay=0), last=60, noise=0.02)
    log = replace(
        log,
        arms=(log.arms[0], replace(log.arms[1], regime="watch"), log.arms[2]),
        injections=tuple(item for item in log.injections if item.fact < 8),
        measurements={EVAL_LOSS: Series(np.array([0, 60]), np.array([3.0, 3.5]))},
    )
    sentences = findings(log)
    watched = only(sentences, "For 'known'")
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
    assert "'late' and 'later'" in first and second == only(
        [second], "no verdict on memorization probes in the arm 'slow'"
    )


def test_the_winner_of_three_runs_is_named_wherever_it_stands():
    def run(name, gain):
        log = planted_log(
            replace(QUICK, gain=gain), last=40, noise=0.02, seed=len(name), kinds=tuple("abcde")
        )
        return analysed(replace(log, source=name, meta=log.meta | {"config": {"train": {"lr": gain / 1000}}}))

    results = [run("middling", 1), run("low", 0.5), run("highest", 2)]
    report = comparison_report(compare(results))
    assert only(report.findings, "apart: train.lr") and only(report.findings, "only one seed")
    assert only(report.findings, "'low' ends lower than 'middling'") and only(
        report.findings, "'highest' ends higher than 'low'"
    )
    stated = sum(len(numbers(sentence)) for sentence in report.findings)
    assert stated == len(report.data["clear_differences"]) < len(report.data["contrasts"])
    assert [row[:2] for row in report.tables[1].rows] == [
        [name, name] for name in ("middling", "low", "highest")
    ]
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


def test_a_run_does_not_differ_from_itself_by_rounding():
    log = planted_log(QUICK, last=30, noise=0.01)
    found = compare([analysed(log), analysed(log)], ["a", "b"])
    assert found.contrasts and not found.clear_differences
    assert comparison_report(found).findings[0].startswith("The runs do not clearly differ")


@pytest.mark.parametrize(("fall", "clear"), [(1.0, False), (1.5, True)])
def test_a_run_with_nothing_injected_is_the_baseline_for_watched_facts(fall, clear):
    def run(seed, fall, injected):
        log = planted_log(QUICK, Planted("known", gain=-fall, decay=0), last=30, noise=0.02, seed=seed)
        arms = (*log.arms[:injected], replace(log.arms[1], regime="watch"), log.arms[2])
        return analysed(replace(log, arms=arms, injections=log.injections[: 8 * injected]))

    found = compare([run(0, 1, 0), run(1, fall, 1)], ["nothing", "injected"])
    sentence = only(comparison_report(found).findings, "watched facts (known")
    assert numbers(sentence) == pytest.approx([-fall, -1, 1 - fall], abs=0.03)
    assert [item.metric for _, item in found.clear_differences] == ["change"] * clear


def test_a_comparison_names_shared_rows_and_pools_no_other_corpus():
    def run(seed, rows=8, corpus="a"):
        log = planted_log(QUICK, last=9, noise=0.01, seed=seed)
        injections = tuple(replace(item, row=item.fact % rows) for item in log.injections)
        meta = {"config": {"seed": seed, "corpus": {"path": "text"}}, "hashes": {"corpus_content": corpus}}
        return analysed(replace(log, source=f"run{seed}", injections=injections, meta=meta))

    found = compare([run(0), run(1, rows=2)], ["own", "shared"])
    assert found.differences["passages behind another in their row"] == {"own": "0%", "shared": "75%"}
    assert only(comparison_report(found).findings, "75% in 'shared'")
    assert [len(setup.sources) for setup in compare([run(0), run(1), run(2, corpus="b")]).setups] == [2, 1]
    with pytest.raises(InputError, match="different corpora"):
        compare([run(0), run(1, corpus="b")], ["same"] * 2)


def test_threshold_quotes_the_measured_answer_before_the_predicted_one():
    arms = [Planted(f"every-{n}", steps=(0, n, 2 * n), decay=0.4) for n in (10, 40)]

    def quoted(arms, gain):
        result = analysed(planted_log(*arms, last=150, noise=0.01))
        return threshold_report(result, find_thresholds(result, gain)).findings[:2]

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


def test_a_loss_that_no_single_arm_shows_is_found_in_their_mean():
    arms = [Planted(name, 8, gain=3, decay=0.06) for name in "abcd"]
    results = [analysed(quiz_log(*arms, controls=64, noise=0.8, seed=seed)) for seed in range(6)]
    alone = np.mean([verdict.forgetting for result in results for verdict in result.verdicts])
    together = [result.claims.lost_together["memorization"] for result in results]
    for result, found in zip(results, together, strict=True):
        assert found.value == pytest.approx(np.mean([v.evidence.lost.value for v in result.verdicts]))
    assert np.mean([r.test.above(found) for r, found in zip(results, together, strict=True)]) > alone
