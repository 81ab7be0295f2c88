import csv
import json
import math
import random
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import yaml

from factcurve.studies import load_study
from factcurve.studies.examples import Example
from factcurve.studies.memorize import units
from factcurve.studies.memorize.config import Data, MemorizeConfig
from factcurve.studies.memorize.data import candidates
from factcurve.studies.memorize.plan import plan_units
from factcurve.studies.memorize.stage import StopRule
from fictional_knowledge import Cloze, InputError, save_facts
from fictional_knowledge.schema import ProbeEntry, make_fact
from probes import read_log
from tests.tiny import WORDS, tiny_model, tiny_tokenizer, words

pytestmark = pytest.mark.slow

REMIX = {
    "name": "<b>remix",
    "stages": {1: {"random_words": 0.5}, 2: {"generic_text": 1.5, "replay": 0.5}},
    "against": ["held"],
}
METHODS = [{"name": "none"}, {"name": "held", "stages": {2: {"ewc": 10, "kl": 5}}}, REMIX]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("memorize"), random.Random(0)
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    (folder / "qa.csv").write_text("q,a\n" + "".join(f"{WORDS[n]},{WORDS[-1 - n]}\n" for n in range(20)))
    (folder / "text.txt").write_text("".join(words(rng, 8, 20) + "\n" for _ in range(20)))
    data = {"path": "qa.csv", "prompt": "q", "answer": "a", "template": "{prompt} is", "count": 6}
    config = {
        "out": "out",
        "model": {"name": "model"},
        "train": {"batch_size": 9, "lr": 0.01, "device": "cpu"},
        "stages": [{"data": data, "epochs": 30}, {"data": data, "epochs": 20}],
        "mixing": {"words": 3, "text": {"path": "text.txt"}},
        "methods": METHODS,
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    return folder / "study.yaml"


def run_study(study, out, *overrides):
    config = load_study(MemorizeConfig, study, overrides, out)
    with units.open_folder(config) as folder:
        return units.run_study(config, folder)


def plan(study, out, *overrides, model=None):
    config = load_study(MemorizeConfig, study, overrides, out)
    with units.open_folder(config) as folder:
        return plan_units(config, folder, model or tiny_model(), tiny_tokenizer())


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_the_whole_study(cli, study, tmp_path):
    out = study.with_name("out")
    found = cli("study", "memorize", study, "--json", "--set", "stages.1.data.held_out=4").json
    none, held, remix = found["methods"]
    assert none["learned"]["value"] == none["new_stage"]["value"] == 1 > none["retention"]["value"]
    assert held["logprob"]["value"] > none["logprob"]["value"] < remix["logprob"]["value"]
    assert none["stages"][0]["unit"] == held["stages"][0]["unit"] != remix["stages"][0]["unit"]
    assert len(list(out.glob("units/stage*"))) == 5 and not list(out.glob("units/*/checkpoints"))

    log = read_log(remix["log"])
    assert log.steps.tolist() == list(range(30 + 40 + 1)) and log.meta["stage_ends"] == [30, 70]
    assert log.logprob[-1].mean() == pytest.approx(remix["logprob"]["value"], abs=1e-4)
    assert [sum(low <= i.step < high for i in log.injections) for low, high in ((0, 30), (30, 70))] == [
        6 * 30,
        3 * 20,
    ]
    examples = read_csv(out / "report/examples.csv")
    right = [int(row["right"]) for row in examples if (row["method"], row["stage"]) == ("held", "1")]
    assert np.mean(right) == held["retention"]["value"]
    (row,) = read_csv(out / "report/comparisons.csv")
    assert (row["method"], row["against"], row["on"]) == ("<b>remix", "held", "retention")
    assert float(row["difference"]) == pytest.approx(remix["retention"]["value"] - np.mean(right), abs=1e-4)
    # The pairs follow no rule, so those that were not trained on stay unknown.
    assert none["held_out"]["value"] == 0 and none["stages"][0]["held_out"] is None
    measures = read_csv(out / "report/measures.csv")
    assert [(m["after_stage"], m["examples"]) for m in measures if m["on"] == "held out"] == [("2", "4")] * 3
    assert "&lt;b&gt;remix" in (page := (out / "report/report.html").read_text()) and "<b>remix" not in page
    assert "intervals over facts" in page and "6 facts after the last stage" in page
    assert "which alone can change retention: &lt;b&gt;remix (30+40)." in page

    changed = cli("study", "memorize", study, "--set", "train.lr=0.02")
    assert changed.code == 2 and "train.lr (was 0.01, now 0.02)" in changed.err

    # The model that stage 1 left knows its six examples, so a study that starts from it passes them over.
    model = tiny_model()
    safetensors.torch.load_model(model, out / "units" / none["stages"][0]["unit"] / "weights.safetensors")
    first = plan(study, tmp_path, model=model)["none"].history[0]
    assert (first.known, [e.prompt for e in first.examples]) == (6, [f"{word} is" for word in WORDS[6:12]])


def test_what_each_stage_trains_on(study, tmp_path):
    first, second = plan(study, tmp_path)["<b>remix"].history
    assert [e.prompt for e in first.examples + second.examples] == [f"{word} is" for word in WORDS[:12]]
    assert [len(rows) for rows in (first.mixed, first.replayed, second.mixed, second.replayed)] == [
        3,
        0,
        9,
        3,
    ]
    assert all(len(e.answer.split()) == 3 and e.answer in e.prompt for e in first.mixed)
    text = study.with_name("text.txt").read_text()
    assert all(" ".join([*e.prompt.split()[3:6], e.answer]) in text for e in second.mixed)
    assert all(first.examples[number] == example for number, example in second.replayed)


@pytest.mark.parametrize(("count", "trained"), [(6, 6), ("null", 11)])
def test_held_out_examples_follow_those_that_are_trained_on(study, tmp_path, count, trained):
    unit = plan(study, tmp_path, f"stages.1.data.count={count}", "stages.1.data.held_out=3")["none"]
    assert len(unit.examples) == trained
    assert [e.prompt for e in unit.examples + unit.held_out] == [f"{w} is" for w in WORDS[6 : 9 + trained]]


@pytest.mark.parametrize("treatment", ["{ewc: 10, kl: 1, replay: 0.5}", "{lora: {rank: 2}}"])
def test_a_killed_third_stage_resumes_to_the_same_numbers(study, tmp_path, monkeypatch, treatment):
    if "lora" in treatment:
        pytest.importorskip("peft")
    stages = [
        {"data": {"source": source, "count": 2}, "epochs": 2}
        for source in ("key-value", "facts", "arithmetic")
    ]
    stages[2]["epochs"] = 5
    settings = [
        f"stages={json.dumps(stages)}",
        f"methods=[{{name: a, stages: {{3: {treatment}}}}}]",
        "train.checkpoint_every=3",
    ]
    whole = run_study(study, tmp_path / "whole", *settings)
    after_update, made = StopRule.after_update, []

    def dying(self, update):
        made.append(done := update.done)
        if made.count(5) == 1 and done == 5:
            raise KeyboardInterrupt
        return after_update(self, update)

    monkeypatch.setattr(StopRule, "after_update", dying)
    with pytest.raises(KeyboardInterrupt):
        run_study(study, tmp_path / "cut", *settings)
    assert run_study(study, tmp_path / "cut", *settings).results == whole.results
    assert made == [1, 2, 1, 2, 1, 2, 3, 4, 5, 4, 5]
    last = whole.methods["a"].name
    assert list(whole.results[last]["probes"]) == ["reverse recall", "selective recall", "recall then edit"]
    logs = [read_log(tmp_path / name / "units" / last / "log.h5") for name in ("whole", "cut")]
    assert np.array_equal(logs[0].logprob, logs[1].logprob)


@pytest.mark.parametrize(("stop", "reason"), [("{loss: 3, times: 2}", "loss"), ("{accuracy: 1}", "accuracy")])
def test_a_stage_stops_by_its_rule(study, tmp_path, stop, reason):
    outcome = run_study(study, tmp_path, f"stop={stop}", "methods=[{name: none}]", "stages.1.epochs=1")
    name = outcome.methods["none"].parent.name
    result, losses = outcome.results[name], read_log(tmp_path / "units" / name / "log.h5").train["loss"]
    assert result["stopped_by"] == reason and result["steps"] == len(losses) < 30
    assert (losses < 3).sum() == 2 if reason == "loss" else all(result["stages"][0]["right"])


def test_the_manipulation_probes_follow_from_the_pairs():
    items = list(candidates(Data(source="key-value", count=10), 0))[:10]
    values = {
        re.fullmatch(r"The value of key ([a-z0-9]{8}) is", i.example.prompt)[1]: i.example.answer
        for i in items
    }
    for key, item in zip(values, items, strict=True):
        reverse, selective, edit = (example for _, example in item.probes)
        assert values[key] in reverse.prompt and reverse.answer == key
        first, second, which = re.fullmatch(
            r"The keys are (\w+) and (\w+)\..* the (\w+) key is", selective.prompt
        ).groups()
        assert selective.answer == values[first if which == "first" else second] == values[key]
        assert (
            key in edit.prompt
            and edit.answer == re.search(r"to (\w),", edit.prompt)[1] + values[key][1:] != values[key]
        )


def test_a_facts_probes_keep_their_aliases_and_chat_probes_are_left_out(tmp_path):
    entries = [
        ProbeEntry("memorization", Cloze("Ilo was born in", "Oslo")),
        ProbeEntry("semantic", Cloze("Ilo's birthplace is", "Oslo"), aliases=("Christiania",)),
        ProbeEntry("asked", Cloze("Where was Ilo born?", "Oslo"), chat=True),
        ProbeEntry("reverse", Cloze("Oslo saw the birth of", "Ilo")),
    ]
    save_facts([make_fact("Ilo was born in Oslo.", (), entries)], tmp_path / "facts.json")
    (item,) = candidates(Data(source="facts", path=tmp_path / "facts.json"), 0)
    assert item.example == Example("Ilo was born in", "Oslo")
    assert item.probes == (
        ("semantic", Example("Ilo's birthplace is", "Oslo", ("Christiania",))),
        ("reverse", Example("Oslo saw the birth of", "Ilo")),
    )


def test_a_date_is_answered_with_the_same_date():
    examples = [item.example for item in candidates(Data(source="dates", count=1, held_out=1), 0)]
    assert len({e.prompt for e in examples}) > 100
    for example in examples:
        asked = datetime.strptime(example.prompt, "Question: Write %B %d, %Y with the day first.\nAnswer:")
        assert datetime.strptime(example.answer, "%d %B %Y") == asked


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("methods.0.stages={3: {kl: 1}}", "names stage 3, but there are 2"),
        ("methods.0.stages={1: {replay: 0.1}}", "nothing to replay"),
        ("methods.0.stages={2: {ewk: 1}}", "did you mean 'ewc'"),
        ("methods.1.name=NONE", "given twice"),
        ("stages.1.data.count=15", "has 14 examples to train on, but needs 15"),
        ("stages.1.data.held_out=9", "has 5 examples to train on besides the 9 of `held_out`, but needs 6"),
        ("methods.0.against=[none]", "the other methods are: held, <b>remix"),
        ("stages.0.data={source: key-value}", "needs a `count`"),
        ("mixing.words=30", "gives 0 pieces of 60 words"),
    ],
)
def test_mistakes_are_named_before_any_training(study, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        run_study(study, tmp_path, override)
    assert not (tmp_path / "units").exists()


def test_the_shipped_recipe_has_every_method_and_controls_of_as_many_steps():
    config = load_study(MemorizeConfig, Path(__file__).parents[3] / "data/memorize.yaml")
    used = {
        key for m in config.methods for t in m.stages.values() for key in t.model_dump(exclude_defaults=True)
    }
    assert used >= {"random_words", "generic_text", "replay", "ewc", "kl", "lora"}

    def length(stage):
        rows = stage.data.count * (1 + stage.random_words + stage.generic_text)
        return stage.epochs * math.ceil(rows / config.train.batch_size)

    steps = {m.name: [length(stage) for stage in config.treatments(m)] for m in config.methods}
    assert config.stop.loss == 0 and config.stop.accuracy is None  # so that no stage ends early
    assert steps["dates"] == steps["none"] != steps["long/none"] == steps["REMIX words/none"]
    assert steps["none/long"] == steps["REMIX none/text"]
    assert steps["long/long"] == steps["REMIX words/text"]
