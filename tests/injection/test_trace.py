import json
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from matplotlib.figure import Figure

from fictional_knowledge import Cloze, save_facts
from fictional_knowledge.schema import list_probes
from injection import load_config, run
from injection.export import export_model
from injection.models import ModelSource
from injection.tracing.series import of_folders, steps_in_names
from injection.tracing.trace import trace
from probes import read_log
from tests.tiny import WORDS, tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

FACTS = [
    replace(fact, choices={"semantic": {0: (fact.semantic[0].target, "a", "b c")}}) for fact in tiny_facts()
]


def naive(model, prompt, target):
    """The target's log probabilities, from one plain forward pass."""
    tokenizer = tiny_tokenizer()
    ids, start = torch.tensor([tokenizer.encode(f"{prompt} {target}")]), len(tokenizer.encode(prompt))
    with torch.no_grad():
        return model(ids).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None]).numpy()


def naive_row(model, facts):
    return [naive(model, probe.input, probe.target).mean() for probe in list_probes(facts)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run with checkpoints at steps 3, 6 and 8."""
    config = write_run(tmp_path_factory.mktemp("traced"), facts=FACTS, train={"keep_checkpoints": 9}, seed=5)
    return run(load_config(config)).parent


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders as a trainer leaves them: the last two hold the same weights, and no tokenizer."""
    root = tmp_path_factory.mktemp("models")
    for name, seed in {"checkpoint-20": 1, "checkpoint-100": 2, "checkpoint-300": 3, "final": 3}.items():
        tiny_model(seed=seed).save_pretrained(root / name)
        if seed < 3:
            tiny_tokenizer().save_pretrained(root / name)
    save_facts(FACTS, root / "facts.json")
    return root


def test_a_runs_trace_equals_its_log_and_leaves_the_run_alone(parent, tmp_path, cli):
    before = contents(parent)
    assert cli("trace", parent, "--out", tmp_path, "--json").json["groups"]
    traced, logged = read_log(tmp_path), read_log(parent)
    assert traced.steps.tolist() == [0, 3, 6, 8]
    np.testing.assert_allclose(traced.logprob, logged.logprob[traced.steps], atol=1e-4)
    for measure in ("specific", "margin", "accuracy"):
        np.testing.assert_allclose(
            traced.measures[measure], logged.measures[measure][traced.steps], atol=1e-3
        )
    assert (traced.arms, traced.injections) == (logged.arms, logged.injections)
    assert traced.train["loss"].tolist() == logged.train["loss"].tolist()
    assert (tmp_path / "report/report.html").is_file()
    refused = cli("trace", parent, "--out", parent)
    assert refused.code == 2
    assert "is not overwritten" in refused.err
    assert contents(parent) == before


def test_new_probes_keep_their_passages_arms_and_other_facts_are_watched(parent, tmp_path):
    asked = (Cloze(" ".join(WORDS[:4]), WORDS[7]),)
    facts = [replace(tiny_facts(1, seed=9)[0]), *(replace(FACTS[n], composition=asked) for n in (5, 2))]
    log = read_log(trace(of_folders([parent / "checkpoints/step-3"]), facts, tmp_path / "trace"))
    assert [(arm.regime, arm.facts) for arm in log.arms] == [
        ("duplicate", (2,)),
        ("control", (1,)),
        ("watch", (0,)),
    ]
    assert [(i.step, i.fact) for i in log.injections] == [
        (1, 2)
    ]  # the next, at step 4, is after the last row
    assert any("1 of the 3 traced facts have no passage" in warning for warning in log.warnings)
    export_model(parent, tmp_path / "model", 3)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    np.testing.assert_allclose(log.logprob, [naive_row(m, facts) for m in (tiny_model(), trained)], atol=1e-4)


def test_a_branch_is_traced_through_its_parents_checkpoints(parent, tmp_path):
    settings = [f"branch={json.dumps({'run': str(parent), 'step': 6})}", "train.lr=0.02", "train.steps=9"]
    branch = run(load_config(parent.parent / "run.yaml", settings, out=tmp_path / "branch"))
    log = read_log(trace(of_folders([branch.parent]), FACTS, tmp_path / "trace"))
    assert log.steps.tolist() == [0, 3, 6, 9]
    np.testing.assert_allclose(log.logprob, read_log(branch).logprob[log.steps], atol=1e-4)


def test_rows_outlive_their_checkpoints_and_changed_starting_weights_are_refused(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "run")
    trace(of_folders([copy], [3]), FACTS, tmp_path / "trace")
    shutil.rmtree(copy / "checkpoints/step-3")
    assert read_log(trace(of_folders([copy], [8]), FACTS, tmp_path / "trace")).steps.tolist() == [0, 3, 8]
    series = of_folders([copy])
    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    tiny_tokenizer().save_pretrained(tmp_path / "other")
    start = series.checkpoints[0]
    series.checkpoints[0] = replace(
        start, model=start.model.model_copy(update={"name": str(tmp_path / "other")})
    )
    with pytest.raises(ValueError, match="no longer holds the weights"):
        trace(series, FACTS, tmp_path / "again")


def test_folders_are_scored_one_at_a_time_and_a_stopped_trace_goes_on(models, tmp_path, monkeypatch):
    load, loaded = ModelSource.load, []

    def watched_load(source):
        assert not any(earlier() for earlier in loaded)
        if len(loaded) == 1 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        loaded.append(weakref.ref(model := load(source)))
        return model

    monkeypatch.setattr(ModelSource, "load", watched_load)
    series = of_folders([models / "checkpoint-300", models / "checkpoint-20"])
    with pytest.raises(KeyboardInterrupt):
        trace(series, FACTS, tmp_path)
    assert "has not finished" in " ".join(read_log(tmp_path).warnings)
    trace(series, FACTS, tmp_path)
    log = read_log(trace(of_folders([models / "checkpoint-100"]), FACTS, tmp_path))
    assert len(loaded) == 3
    assert (log.steps.tolist(), log.warnings, log.injections) == ([20, 100, 300], (), ())
    for row, model in enumerate(tiny_model(seed=seed) for seed in (1, 2, 3)):
        np.testing.assert_allclose(log.logprob[row], naive_row(model, FACTS), atol=1e-4)
        probe, foil = log.probes[2], log.probes[log.foils[2, 0]]
        right, *wrong = (naive(model, probe.input, choice) for choice in probe.choices)
        specific = right.mean() - naive(model, foil.input, probe.target).mean()
        margin = right.sum() - np.mean([choice.sum() for choice in wrong])
        assert log.measures["specific"][row, 2] == pytest.approx(specific, abs=1e-3)
        assert log.measures["margin"][row, 2] == pytest.approx(margin, abs=1e-3)


def test_revisions_without_steps_are_numbered_and_equal_weights_are_named(models, tmp_path, cli, monkeypatch):
    home = tmp_path / "hub/models--some--model"
    (home / "refs").mkdir(parents=True)
    for number, (revision, folder) in enumerate(
        {"step20": "checkpoint-20", "step300": "checkpoint-300", "main": "final"}.items()
    ):
        shutil.copytree(models / folder, home / "snapshots" / (str(number) * 40))
        (home / "refs" / revision).write_text(str(number) * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    command = ["trace", "--model", "some/model", "--facts", models / "facts.json", "--revisions"]
    outcome = cli(*command, "step20,step300,main", "--out", tmp_path / "a")
    assert outcome.code == 0, outcome.err
    assert "some/model@step300 and some/model@main hold the same weights" in outcome.err
    assert "only their places in the list" in outcome.err
    assert read_log(tmp_path / "a").steps.tolist() == [0, 1, 2]
    assert "at place 0, so it cannot take" in cli(*command, "step20", "--out", tmp_path / "a").err
    assert cli(*command, "main,step20", "--steps", "999,20", "--out", tmp_path / "b").code == 0
    assert read_log(tmp_path / "b").steps.tolist() == [20, 999]
    np.testing.assert_array_equal(read_log(tmp_path / "b").logprob, read_log(tmp_path / "a").logprob[[0, 2]])
    assert read_log(tmp_path / "b").meta["trace"]["checkpoints"][1]["files"] == "2" * 40
    (home / "refs/main").write_text("0" * 40)  # somebody pushes other weights
    assert "main has been overwritten" in cli(*command, "main", "--steps", "999", "--out", tmp_path / "b").err
    assert (
        "changed since the trace began: foils"
        in cli(*command, "step20", "--foils", 2, "--out", tmp_path / "b").err
    )


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("step3000 step0 step143000", [3000, 0, 143000]),
        ("stage1-step1000-tokens5B stage1-step150-tokens1B", [1000, 150]),
        ("step1000-unsharded step557000-unsharded", [1000, 557000]),
        ("global_step700 global_step80", [700, 80]),
        ("iter_0000900 iter_0001000", [900, 1000]),
        ("1100 200", [1100, 200]),
        ("step-50K-105b step-1431k-3T", [50000, 1431000]),
        ("checkpoint-500 global_step700", None),
        ("checkpoint-1-500 checkpoint-2-1000", None),
        ("checkpoint-1-500 checkpoint-2-500", None),
        ("checkpoint_1_500", None),
        ("epoch1-step500 epoch2-step100", None),
        ("seed1-step100 seed2-step200", None),
        ("sft-step100 dpo-step200", None),
        ("stage1-step1000-tokens5B stage2-ingredient1-step2000-tokens9B", None),
        ("stage2-ingredient1-step1 stage2-ingredient2-step2", None),
        ("step3000 main", None),
        ("a-step5 b-step5", None),
        ("step1.5k step2k", None),
        ("pythia-14m pythia-31m", None),
    ],
)
def test_steps_are_read_from_names_only_where_they_are_one_count(names, steps):
    assert steps_in_names(names.split()) == steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--facts facts.json", "give a run's folder"),
        ("--model some/model --facts facts.json", "--model with --revisions"),
        ("--model final --revisions a --facts facts.json", "has no revisions"),
        ("checkpoint-20", "give --facts"),
        ("checkpoint-20 nothing --facts facts.json", "is not a folder"),
        ("checkpoint-20 . --facts facts.json", "holds models, but is none itself"),
        ("checkpoint-20 checkpoint-20 --facts facts.json", "listed twice"),
        ("checkpoint-20 final --steps 5,5 --facts facts.json", "2 different steps"),
        ("checkpoint-20 --foils 999 --facts facts.json", "from 0 to 100"),
        ("checkpoint-20 retokenised --facts facts.json", "has another tokenizer"),
    ],
)
def test_what_cannot_be_traced_is_refused_before_anything_is_written(
    models, tmp_path, cli, monkeypatch, arguments, message
):
    monkeypatch.chdir(models)
    if "retokenised" in arguments:
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["another"])
        tokenizer.save_pretrained(shutil.copytree("final", "retokenised"))
    outcome = cli("trace", *arguments.split(), "--out", tmp_path / "out")
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "out").exists()
