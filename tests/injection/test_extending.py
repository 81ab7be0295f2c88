"""A probe kind and a measurement, added from outside the packages."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers

from fictional_knowledge import Cloze, InputError
from injection import Measurement, ProbeLogger, load_config, run
from injection.export import export_model
from probes import ProbeScorer, read_log
from tests.injection.trainer_cases import background, make_splicer
from tests.logs import assert_same_log, datasets
from tests.measures import MEASUREMENTS, head_norm
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

KIND = "<b>reverse $x"
FACTS = [
    replace(fact, other_kinds={KIND: (Cloze(*fact.memorization[0][::-1]),), "echo": fact.semantic})
    for fact in tiny_facts()
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    schedule = [{"regime": "duplicate", "facts": "0-2", "every": 2, "times": 2}]
    path = write_run(
        tmp_path_factory.mktemp("extending"), "gpt2", FACTS, schedule=schedule, probe={"every": 2}
    )
    run(load_config(path), measurements=MEASUREMENTS)
    return path


def test_a_new_kind_reaches_the_tables_and_the_page(config, tmp_path, cli):
    found = cli("analyze", config.parent / "out", "--window", 2, "--out", tmp_path, "--json").json
    groups = {group["kind"]: group for group in found["groups"]}
    assert list(groups) == ["memorization", "semantic", "composition", KIND, "echo"]
    assert groups["echo"]["effectivity"] == pytest.approx(groups["semantic"]["effectivity"], abs=1e-5)
    assert (groups[KIND]["probes"], groups["echo"]["probes"]) == (3, 6)
    assert any((item["first"], item["second"]) == (KIND, "echo") for item in found["contrasts"])
    assert "&lt;b&gt;reverse" in (page := (tmp_path / "report.html").read_text()) and "<b>rev" not in page
    assert (tmp_path / "measurements.png").exists()
    facts, model = config.parent / "facts.json", config.parent / "model"
    assert f"6 {KIND}, 12 echo" in cli("facts", "check", facts, "--model", model).out
    assert KIND in cli("score", "--facts", facts, "--model", model).out


def test_a_measurement_is_that_of_the_saved_weights_on_its_own_steps(config, tmp_path):
    log = read_log(config.parent / "out")
    assert {name: own.steps.tolist() for name, own in log.measurements.items()} == {
        "head_norm": [0, 4, 8],
        "both": [0, 3, 6, 8],
    }
    export_model(config.parent / "out", tmp_path / "6", 6)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "6")
    expected = [model(torch.tensor([[1, 2, 3]])).logits[0, -1, :2].tolist(), [head_norm(model), 1]]
    np.testing.assert_allclose(log.measurements["both"].values[2], expected, atol=1e-5)
    scores, row = ProbeScorer(model, tiny_tokenizer(), FACTS).score(), log.steps.tolist().index(6)
    np.testing.assert_allclose(log.logit[row], scores.logit, atol=1e-4)
    assert (log.rank[row] == scores.rank).all() and (log.offsets == scores.offsets).all()
    with h5py.File(config.parent / "out/log.h5") as file:
        assert file["measurements/both/values"].shape == (4, 2, 2)
        assert json.loads(file.attrs["clocks"])["measurements/both"] == "measurements/both/steps"


def test_measuring_changes_nothing_else(config, tmp_path):
    plain, measured = datasets(run(load_config(config, out=tmp_path))), datasets(config.parent / "out/log.h5")
    for name, values in plain.items():
        np.testing.assert_array_equal(measured[name], values)


@pytest.mark.parametrize("step", [3, 4, 8])
def test_a_run_that_dies_in_a_measurement_resumes_to_the_same_log(config, tmp_path, step):
    calls = iter(range(99))
    counter = Measurement("dies", lambda _: 1 / (next(calls) - step))
    with pytest.raises(ZeroDivisionError):
        run(load_config(config, out=tmp_path), measurements=[*MEASUREMENTS, counter])
    assert read_log(tmp_path).measurements["dies"].steps.tolist() == list(range(step))
    resumed, whole = (
        datasets(run(load_config(config, out=tmp_path), measurements=MEASUREMENTS)),
        datasets(config.parent / "out/log.h5"),
    )
    for name, values in whole.items():
        np.testing.assert_array_equal(resumed[name], values)
    assert resumed["measurements/dies/steps"].tolist() == list(range((step - 1) // 3 * 3 + 1))


def test_a_measurement_can_join_a_run_of_format_1(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path, dirs_exist_ok=True)
    log = read_log(run(load_config(tmp_path / "run.yaml", ["train.steps=5"]), measurements=MEASUREMENTS))
    assert log.measurements["head_norm"].steps.tolist() == [2, 4, 5]


def test_an_own_loop_gets_the_last_step_without_saying_which_it_is(tmp_path):
    for name, last in (("said", True), ("unsaid", False)):
        splicer = make_splicer()
        with ProbeLogger(
            tmp_path / name, tiny_model(), splicer, every=9, measurements=MEASUREMENTS
        ) as logger:
            logger.start()
            for step in range(7):
                splicer.splice(background(4), step)
                logger.log(step + 1, last=last and step == 6)
    assert_same_log(tmp_path / "said", tmp_path / "unsaid")
    assert read_log(tmp_path / "unsaid").measurements["both"].steps.tolist() == [0, 3, 6, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Measurement("a/b", head_norm)], "cannot be called 'a/b'"),
        (lambda: [Measurement("a", head_norm, 0)], "every=0"),
        (lambda: [Measurement("a", 3.0)], "needs a function"),
        (lambda: [head_norm], "list of Measurement"),
        (lambda: [Measurement("a", head_norm)] * 2, "two measurements are called 'a'"),
        (lambda: [Measurement("a", lambda _: None)], "returned None"),
        (lambda: [Measurement("a", lambda _: "1.5")], "returned '1.5'"),
        (lambda: [Measurement("a", lambda _: [[1], [1, 2]])], "Return a number"),
        (lambda: [Measurement("a", lambda _, seen=[]: seen.append(0) or seen)], r"shape \(2,\) at step 1"),
    ],
)
def test_a_bad_measurement_is_named(config, tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        run(load_config(config, out=tmp_path), measurements=make())
