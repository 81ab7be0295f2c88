"""Replies, leakage, logs from other trainers, and the result in Python."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from analysis import Settings, analyze, compare, example_replies, figures, find_thresholds, to_frames
from analysis.report.builders import run_report
from analysis.report.files import csv_text
from probes.log.types import Replies
from tests.analysis.planted import (
    Planted,
    at_steps,
    planted_log,
    quiz_log,
    scheduled_log,
    versions_log,
    with_replies,
    without_injections,
)

TAUGHT = Planted("taught", 16, tuple(range(10, 60, 10)), gain=1, decay=0.3, peak=1)
HOSTILE = "=cmd|' /C calc'!A0 \x1b[2J\x00\u202e</script><img src=x>"


def analysed(log, **settings):
    return analyze(log, Settings(window=4, resamples=200, **settings))


@pytest.fixture(scope="module")
def log():
    return with_replies(versions_log(TAUGHT, noise=0.5), [0, *range(5, 121, 10), 120])


def test_answered_is_measured_on_the_steps_that_have_replies(log):
    result = analysed(log, measure="answered")
    right = log.measures["accuracy"]  # a reply is the likeliest choice, except at step 0
    net = right[:, :32].mean(1) - right[:, 32:].mean(1)
    (group,) = result.groups
    assert group.final_gain.value == pytest.approx(net[120] - net[5])
    assert group.peak_gain.value == pytest.approx(net[55] - net[5]) and group.lost.known
    assert "missing-scores" not in [warning.code for warning in result.warnings]
    assert figures.levels(result).axes[0].lines[0].get_xdata().tolist() == log.replies.steps.tolist()
    assert find_thresholds(result, level=0.3).groups[0].model
    assert compare([result, result], ["a", "b"]).contrasts[0].difference.value == 0
    spanned = analysed(log, measure="answered", between=(55, 120)).groups[0]
    assert spanned.final_gain.value == pytest.approx(net[120] - net[55])
    assert analysed(log, between=(50, 120)).leakage[0].measure.needs == "choices"


def test_replies_that_end_early_or_come_once(log):
    early = analysed(with_replies(log, [0, 30]), measure="answered")
    assert "replies-end-early" in [warning.code for warning in early.warnings]
    for steps in ([0], [120]):
        assert run_report(analysed(with_replies(log, steps), measure="answered")).extras().csv["replies"]


def test_leakage_is_claimed_for_its_rise_and_not_for_its_level(log):
    wrong = 1 - log.measures["accuracy"][:, 32:].mean(1)
    (row,) = run_report(analysed(log)).data["leakage"]
    assert (row["arm"], row["from"], row["rose"]) == ("control", "replies", True)
    assert (row["start"]["value"], row["end"]["value"]) == (0, pytest.approx(wrong[-1]))
    by_choices = analysed(replace(log, replies=None))
    (row,) = run_report(by_choices).data["leakage"]
    assert (row["from"], row["start"]["value"], row["rose"]) == ("choices", pytest.approx(wrong[0]), False)
    assert not any("leaked" in finding for finding in by_choices.findings)
    untaught = replace(log, replies=Replies(log.replies.steps, np.full(log.replies.texts.shape, "Atlantis")))
    assert analysed(untaught).leakage[0].get("end").value == 0


def test_the_example_is_the_first_taught_probe_at_steps_that_the_schedule_sets(log):
    example = example_replies(log)
    assert (example.fact, example.question) == (0, log.probes[0].input)
    assert [reply.step for reply in example.replies] == [5, 55, 120]
    assert [reply.answered for reply in example.replies] == log.measures["accuracy"][[5, 55, 120], 0].tolist()
    assert [reply.step for reply in example_replies(without_injections(log, taught="trained")).replies] == [
        0,
        120,
    ]
    assert example_replies(replace(log, replies=None)) is None


def test_a_reply_stays_text_in_the_csv(log):
    texts = log.replies.texts.copy()
    texts[0, 0] = HOSTILE
    frame = to_frames(analysed(replace(log, replies=Replies(log.replies.steps, texts))))["replies"]
    assert len(frame) == texts.size and frame["reply"][0] == HOSTILE
    cell = next(csv.DictReader(io.StringIO(csv_text(frame.to_dict("records")))))["reply"]
    assert cell.startswith("'=") and cell.isprintable()


def test_trained_arms_get_verdicts_and_doses_from_two_rows():
    arms = [Planted(f"x{n}", 16, gain=n**0.5 / 2, decay=0) for n in (1, 4, 16)]
    log = quiz_log(*arms, Planted("failed", 16, gain=0), noise=0.2, balanced=True)
    log = at_steps(without_injections(log, **{arm.name: "trained" for arm in log.arms[:4]}), [0, 60])
    result = analysed(replace(log, meta={"copies": {"x1": 1, "x4": 4, "x16": 16}}), measure="margin")
    assert [(v.learned, v.kept, v.forgetting) for v in result.verdicts] == [
        *[(True, True, None)] * 3,
        (False, False, None),
    ]
    assert [group.final_gain.value for group in result.groups] == pytest.approx([0.5, 1, 2, 0], abs=0.12)
    assert [point.copies for point in result.doses[0].points] == [0, 1, 4, 16] and result.doses[0].rises
    assert not result.warnings and "encounter" not in " ".join(result.findings)
    extras = run_report(result).extras()
    charts = [plot.draw() for plot in extras.plots]
    assert charts[0] and extras.csv["facts"][0]["copies"] == 1
    assert not any(group.model for group in find_thresholds(result).groups)
    assert compare([result, result], ["a", "b"]).contrasts


def test_facts_that_a_parent_injected_count_in_a_trained_arm():
    log = with_replies(quiz_log(Planted("both", 16, decay=0), noise=0.2, balanced=True), [0, 30, 60])
    never_injected = without_injections(log, both="trained")
    branch = replace(never_injected, injections=log.injections[:8])
    result = analysed(branch)
    (group,) = result.groups
    assert (group.facts, group.copies, group.injected) == (16, None, False)
    assert group.final_gain == analysed(never_injected).groups[0].final_gain
    assert not result.warnings and result.verdicts[0].learned
    assert [reply.step for reply in example_replies(branch).replies] == [0, 60]


@pytest.mark.parametrize("steps", [[0, 400], [0, 130, 400]])
@pytest.mark.parametrize("has_config", [True, False])
def test_a_sparse_trace_gets_verdicts_and_doses(steps, has_config):
    schedule = [
        {
            "regime": "duplicate",
            "name": f"x{n}",
            "facts": f"{8 * i}-{8 * i + 7}",
            "times": n,
            "within": [0, 300],
        }
        for i, n in enumerate((1, 4, 16))
    ]
    log = scheduled_log(
        schedule, lambda ages: np.sqrt((ages > 0).sum(1)), 32, last=400, noise=0.05, drift=0.01
    )
    result = analysed(at_steps(log if has_config else replace(log, meta={"schedule": schedule}), steps))
    assert [group.final_gain.value for group in result.groups] == pytest.approx([1, 2, 4], abs=0.08)
    assert [verdict.likelier for verdict in result.verdicts] == [True] * 3
    assert [point.copies for point in result.doses[0].points] == [0, 1, 4, 16]


def test_methods_say_only_what_the_log_knows():
    log = planted_log(TAUGHT, last=70, noise=0.1)
    config = {"train": {"lr": 0.003, "betas": [0.8, 0.9], "weight_decay": 0.25}}
    bare, spliced = (analysed(replace(log, meta=meta)).methods for meta in ({}, {"config": config}))
    assert bare == spliced and "AdamW" not in bare and "None" not in bare and "Westfall" in bare
    meta = {"config": config, "moments": "fresh", "model": "tiny", "versions": {"torch": "9.9"}}
    methods = run_report(analysed(replace(log, meta=meta))).data["methods"]
    assert all(part in methods for part in ("tiny", "0.003", "0.8", "0.25", "torch 9.9", "2406.11813"))


def test_a_result_shows_itself_in_a_notebook_and_marks_a_branch():
    log = planted_log(replace(TAUGHT, name="<b>"), last=70, noise=0.1)
    result = analysed(replace(log, meta={"branch": {"run": "parent", "step": 30}}))
    page = result._repr_html_()
    assert page.count("<li>") == len(result.findings) and "<img" in page and "<b>" not in page
    assert [30, 30] in [list(line.get_xdata()) for line in figures.gain(result).axes[0].lines]
