"""`factcurve run FACTS --model M`, and the Python API without files."""

import random
import subprocess
import sys
from collections import Counter

import pytest
import torch

import factcurve
from factcurve.experiment import RELATIVE_STEP, design_run, learning_rate
from injection.plan import make_plan
from tests.tiny import tiny_facts, tiny_model, words, write_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_run(
        tmp_path_factory.mktemp("model"), architecture_settings={"max_position_embeddings": 1024}
    )
    return str(folder.parent / "model")


def table(path, count):
    rng = random.Random(0)
    rows = [(words(rng, 3, 3), f"answer{number}") for number in range(count)]
    lines = [f"{subject} is {answer}.,What is {subject}?,{answer}\n" for subject, answer in rows]
    path.write_text("statement,question,answer\n" + "".join(lines))
    return path


@pytest.mark.parametrize("count", [6, 7, 24, 101])
def test_every_design_has_controls_a_row_for_each_passage_and_time_to_forget(tmp_path, model, count):
    plan = make_plan(design_run(table(tmp_path / "my.csv", count), model, tmp_path / "out"))
    injected, control = plan.splicer.arms
    assert sorted(injected.facts + control.facts) == list(range(count))
    assert len(control.facts) == count // 3
    assert Counter(injection.fact for injection in plan.injections) == dict.fromkeys(injected.facts, 12)
    assert max(Counter(injection.step for injection in plan.injections).values()) <= 4
    assert (plan.scored_steps() > plan.injections[-1].step).sum() >= 6
    assert all(len(fact.memorization) == 1 for fact in plan.splicer.facts)
    assert not (tmp_path / "out").exists()


def test_the_seed_decides_the_controls(tmp_path, model):
    path = table(tmp_path / "my.csv", 24)
    controls = [design_run(path, model, tmp_path / "out", [f"seed={n}"]).arms[1].facts for n in (0, 0, 1)]
    assert controls[0] == controls[1] != controls[2]


def test_balanced_groups_are_dealt_whole(tmp_path, model):
    factcurve.save_facts(factcurve.biography_facts(24), tmp_path / "people.json")
    config = design_run(tmp_path / "people.json", model, tmp_path / "out")
    assert config.assign_block == 8 and config.analysis.measure == "accuracy"
    assert "unbalanced-answers" not in [notice.code for notice in make_plan(config).notices]


def test_the_rate_follows_the_size_of_the_weights():
    model = tiny_model()
    for size in (0.05, 0.5):
        for weight in model.parameters():
            torch.nn.init.constant_(weight, -size)
        assert learning_rate(model) == pytest.approx(RELATIVE_STEP * size)


def test_a_table_runs_to_a_verdict_and_leaves_a_config_that_runs(cli, tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(tmp_path / "my.csv", 6)
    (tmp_path / "text.txt").write_text((words(random.Random(0), 40, 40) + "\n") * 600)
    command = ["run", "my.csv", "--model", model, "--out", "a", "--set", "corpus.path=text.txt"]
    first = cli(*command, "--set", "probe.replies=null")
    assert first.code == 0, first.err
    assert {verdict.evidence.arm for verdict in factcurve.analyze("a").verdicts} == {"injected"}
    stored = (tmp_path / "a" / "log.h5").read_bytes()
    assert cli(*command, "--set", "probe.replies=null").code == 0
    assert cli(*command, "--set", "train.lr=0.5").code == 2
    assert (tmp_path / "a" / "log.h5").read_bytes() == stored
    assert cli("run", "a/run.yaml", "--out", "b", "--set", "train.steps=3").code == 0
    assert (factcurve.read_log("b").logprob[:2] == factcurve.read_log("a").logprob[:2]).all()


def test_too_few_facts_or_no_model_is_refused_at_once(cli, tmp_path, model):
    path = table(tmp_path / "my.csv", 5)
    few = cli("run", path, "--model", model, "--out", tmp_path / "out")
    assert few.code == 2 and "at least 6" in few.err
    bare = cli("run", path, "--out", tmp_path / "out")
    assert bare.code == 2 and "--model" in bare.err
    assert not (tmp_path / "out").exists()


def test_a_dict_and_a_list_of_facts_are_enough(tmp_path, model):
    log = factcurve.run(
        {
            "out": tmp_path / "a",
            "model": {"name": model},
            "facts": tiny_facts(8),
            "corpus": {"source": "model"},
            "train": {"steps": 4, "batch_size": 4, "seq_len": 48, "lr": 5e-4, "warm_moments": 1},
            "schedule": [{"regime": "duplicate", "facts": "0-3", "every": 1, "times": 2}],
        }
    )
    result = factcurve.analyze(log)
    assert result.findings and "AdamW" in result.methods and "<" in result._repr_html_()
    assert all(hasattr(factcurve, name) for name in factcurve.__all__)


def test_importing_factcurve_loads_nothing_heavy():
    check = "import sys, factcurve; assert not {'numpy', 'torch', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)
