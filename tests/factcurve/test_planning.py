import shutil
from types import SimpleNamespace

import pytest

from analysis import Settings, analyze, find_thresholds
from analysis.stats.widths import expected_widths
from factcurve.planning import analysis_warnings, planned_widths
from fictional_knowledge import save_facts
from injection import load_config, run
from injection.plan import make_plan
from probes import read_log
from probes.measures import MEASURES
from tests.tiny import tiny_facts, write_run

pytestmark = pytest.mark.slow


def test_plan_foretells_the_analysis_and_the_widths_of_a_run_like_its_pilot(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schedule = [{"regime": "duplicate", "facts": "0-3", "every": 3, "times": 2, "stagger": 1}]
    config = write_run(tmp_path, facts=tiny_facts(8), schedule=schedule, analysis={"window": 4})
    foretold = cli("plan", config, "--costs", "--json").json["warnings"]
    result = analyze(read_log(run(load_config(config))), Settings(measure="specific"))
    said = analysis_warnings(make_plan(load_config(config)))
    assert "no-retainability" in {warning.code for warning in said} and set(said) <= set(foretold)
    assert set(said) <= {*result.warnings, *find_thresholds(result).warnings}

    like = ["plan", config, "--like", tmp_path / "out", "--measure", "specific", "--json"]
    same = cli(*like).json["widths"]
    for row in same:
        gain = result.group(row["arm"], row["kind"]).final_gain
        assert row["final_gain"] == pytest.approx(gain.high - gain.low, rel=0.35)
    save_facts(tiny_facts(400), tmp_path / "many.json")
    more = [
        "--set",
        "facts.path=many.json",
        "--set",
        "schedule=[{regime: once, facts: 0-199, within: [0, 399]}]",
    ]
    many = cli(*like, *more, "--set", "train.steps=400", "--set", "corpus.repeat=true").json["widths"]
    # 50 times the facts, and Student's t for the 398 degrees of freedom of two arms in place of 6.
    expected = [row["difference"] / 50**0.5 * 1.966 / 2.447 for row in same]
    assert [row["difference"] for row in many] == pytest.approx(expected, rel=0.01)
    assert len(many) == 3
    assert "scores no foils" in cli(*like, "--set", "probe.foils=0", "--set", "out=new").err

    own = {"measure": "specific", "window": 1}
    narrow = expected_widths(analyze(result.log, Settings(**own)), 4, 4)
    planned = cli(*like, "--set", "analysis.window=1").json["widths"]
    assert [row["effectivity"] for row in planned] == [row.effectivity for row in narrow]
    assert [row["effectivity"] for row in planned] != [row["effectivity"] for row in same]
    shutil.copytree(tmp_path / "model", tmp_path / "other")
    for changes, cause in [
        (["model.name=other"], "its model is"),
        (["train.lr=0.03"], "learning rate"),
        (["train.batch_size=8"], "tokens per step"),
        (["train.steps=40", "analysis.window=20"], "analysis.window"),
        (["train.steps=40", "schedule.0.times=10"], "copies"),
    ]:
        refused = cli(*like, "--set=out=new", *(f"--set={change}" for change in changes))
        assert refused.code == 2 and cause in " ".join(refused.err.split())


def test_a_run_without_replies_is_promised_no_interval_for_answered(tmp_path):
    plan = make_plan(load_config(write_run(tmp_path)))
    widths, warnings = planned_widths(plan, SimpleNamespace(measure=MEASURES["answered"]))
    assert (widths, len(warnings)) == ([], 1)
