import math
import shutil

import pytest
import torch
import transformers
import yaml

from fictional_knowledge import InputError, save_facts
from fictional_knowledge.biography import biography_facts
from injection import Splicer, load_config, run
from injection.config import TrainConfig
from injection.plan import make_plan
from injection.splicer import run_splicer
from probes import read_log
from tests.tiny import tiny_facts, tiny_tokenizer, write_run

TEXT = """\
out: runs/a
model: {name: EleutherAI/pythia-14m, revision: 3000}
facts: {path: facts.json}
corpus: {path: text.txt}
train: {steps: 010, batch_size: 2, seq_len: 16, lr: 3e-5}
schedule:
  - {regime: duplicate, facts: 0-3, every: 2, times: 2}
"""


def load(folder, data, *overrides):
    (folder / "run.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(folder / "run.yaml", overrides)


def test_paths_start_at_the_file_and_numbers_mean_what_they_say(tmp_path):
    config = load(tmp_path, TEXT, "schedule.0.times=3", "probe.every=5")
    assert (config.out, config.facts.path) == (tmp_path / "runs/a", str(tmp_path / "facts.json"))
    assert config.corpus.path == [str(tmp_path / "text.txt")]
    assert (config.model.name, config.model.revision) == ("EleutherAI/pythia-14m", "3000")
    assert (config.train.steps, config.train.lr, config.schedule[0].times, config.probe.every) == (
        10,
        3e-5,
        3,
        5,
    )


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n"),
        TEXT.replace("train:", "Train:").replace("steps", "STEPS").replace("duplicate", "Duplicate"),
        TEXT.replace("0-3", "0 – 3"),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    assert load(tmp_path, data) == load(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT + "out: runs/b\n", "line 8: the key 'out' is given twice"),
        (TEXT + "OUT: runs/b\n", "the key 'out' is given twice"),
        (TEXT + "probe:\n\tevery: 2\n", "not tabs"),
        (TEXT + "seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        (TEXT + "seed: 2026-13-45\n", "seed"),
        (TEXT + "seed: " + "[" * 5000 + "]" * 5000, "past the limits"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "past the limits",
        ),
        (TEXT.replace("0-3", "0-99999999999"), "limit is 1,000,000 facts"),
        (TEXT.replace("facts: {path: facts.json}\n", ""), "facts is missing"),
        (TEXT.replace("3e-5", "0,00003"), "unknown key"),
        ("# é\n".encode("cp1252") + TEXT.encode(), "line 1: this is not UTF-8"),
        ("#" * 2**21, "larger than the limit"),
        ("", "key: value"),
    ],
    ids=range(13),
)
def test_mistakes_are_named(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, data)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_schedule_started_midway_follows_transformers_own(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    theirs = transformers.get_scheduler(
        name, optimizer, num_warmup_steps=10, num_training_steps=50
    ).lr_lambdas[0]
    schedule = {"name": name, "warmup_steps": 10, "total_steps": 50, "final_ratio": 0}
    train = TrainConfig(steps=1, batch_size=1, seq_len=2, lr=0.01, start_step=4, lr_schedule=schedule)
    assert [train.lr_at(step) for step in range(46)] == pytest.approx(
        [0.01 * theirs(n) for n in range(5, 51)]
    )


def test_the_rate_ends_at_its_floor_and_stays_there():
    schedule = {"name": "cosine", "total_steps": 100}
    train = TrainConfig(steps=1, batch_size=1, seq_len=2, lr=1, lr_schedule=schedule)
    assert math.isclose(train.lr_at(49), 0.55)
    assert train.lr_at(99) == train.lr_at(500) == pytest.approx(0.1)


def test_paths_in_overrides_start_at_the_working_folder(tmp_path, monkeypatch):
    work = tmp_path / "work"
    (work / "tokens").mkdir(parents=True)
    monkeypatch.chdir(work)
    overrides = ["out=b", "eval={path: [tokens, someone/data]}", "facts.watch=w.json", "corpus.indices=i.npy"]
    config = load(tmp_path, TEXT, *overrides)
    assert (config.out, config.facts.watch, config.corpus.indices) == (
        work / "b",
        [work / "w.json"],
        work / "i.npy",
    )
    assert config.eval.path == [str(work / "tokens"), "someone/data"]
    assert config.corpus.path == [str(tmp_path / "text.txt")]
    assert "python" not in yaml.dump(load(tmp_path, TEXT, "model.revision=main").model_dump(mode="json"))


def test_facts_given_as_objects_are_saved_so_that_a_moved_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = yaml.safe_load(write_run(tmp_path).read_text())
    settings |= {"facts": tiny_facts(seed=3), "corpus": {"path": tmp_path / "corpus.txt"}}
    config = load_config(settings, ["train.steps=1"])
    assert not (tmp_path / "out").exists() and settings["train"]["steps"] == 8
    run(config)
    with pytest.raises(InputError, match="facts"):
        run(load_config(settings | {"facts": tiny_facts(seed=4)}))
    shutil.move(tmp_path / "out", tmp_path / "moved")
    stored = load_config(tmp_path / "moved/config.resolved.yaml", ["train.steps=2"])
    assert stored.facts.load() == tiny_facts(seed=3)
    assert read_log(run(stored)).steps[-1] == 2
    with pytest.raises(InputError, match="Fact objects"):
        load_config(settings | {"facts": ["Ilo Tarn was born in Oslo."]})


@pytest.mark.parametrize("more", [[], ["probe.facts=scheduled", "assign=random"]])
def test_watched_facts_get_an_arm_of_their_own(tmp_path, more):
    path = write_run(tmp_path, schedule=[{"regime": "once", "facts": "0-2"}])
    save_facts(tiny_facts(2, seed=9), tmp_path / "real.json")
    plan = make_plan(load_config(path, [f"facts.watch={tmp_path / 'real.json'}", *more]))
    assert [(arm.regime, arm.facts) for arm in plan.splicer.arms[1:]] == [
        ("control", (3, 4, 5)),
        ("watch", (6, 7)),
    ]
    assert {6, 7} <= set(plan.scored_facts) and {i.fact for i in plan.injections} == {0, 1, 2}


def test_a_run_without_injections_scores_facts_that_the_corpus_teaches(tmp_path, cli):
    schedule = [{"regime": "trained", "facts": "0-2"}, {"regime": "control", "facts": "3-5"}]
    path = write_run(tmp_path, schedule=schedule, train={"steps": 2})
    assert cli("plan", path).code == 0
    log = read_log(run(load_config(path)))
    assert [arm.regime for arm in log.arms] == ["trained", "control"]
    assert log.steps.tolist() == [0, 1, 2] and not log.injections


def test_replaces_is_checked_in_a_list_of_facts_as_in_a_file(tmp_path):
    newer = biography_facts(8, versions=2)[8:]  # a slice, so each fact now names itself
    settings = yaml.safe_load(TEXT) | {"facts": newer, "out": tmp_path}
    with pytest.raises(InputError, match="`facts`: fact 0 replaces fact 0"):
        load_config(settings)
    with pytest.raises(InputError, match="`facts`: fact 0 replaces fact 0"):
        Splicer(newer, tiny_tokenizer(), [{"regime": "control", "facts": 0}])


def test_random_assignment_may_leave_two_versions_in_trained_arms(tmp_path):
    facts = biography_facts(8, versions=2)
    schedule = [{"regime": "trained", "facts": [0, 8]}, {"regime": "control", "facts": "1-3"}]
    settings = yaml.safe_load(TEXT) | {"facts": facts, "out": tmp_path, "assign": "random"}
    splicer = run_splicer(load_config(settings | {"schedule": schedule}), facts, tiny_tokenizer())
    assert splicer.arms[0].facts == (0, 8)
    schedule[1]["facts"] = [1, 9]
    with pytest.raises(InputError, match="would part fact 9"):
        run_splicer(load_config(settings | {"schedule": schedule}), facts, tiny_tokenizer())
