"""Tracing checkpoints from other people's trainers, and facts that are in their own data."""

import json
import os
import shutil
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import transformers
import yaml
from matplotlib.figure import Figure

from analysis import analyze
from analysis.report.builders import run_report
from factcurve_core.errors import InputError
from injection import Splicer, load_config, run
from injection.models import ModelSource
from injection.schedule import as_schedule, expand_schedule, known_copies, shuffle_facts
from injection.splicing.splice import splice
from injection.tracing.history import manifest_history, schedule_history
from injection.tracing.series import of_folders
from injection.tracing.trace import trace
from probes import read_log
from tests.injection.test_trace import naive_row
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

FACTS = tiny_facts()
TRAINED = [{"regime": "trained", "facts": "0-1", "copies": 3}, {"regime": "trained", "facts": "2-3"}]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A run's config, its spliced rows, and unrelated models under the names of checkpoints."""
    folder = tmp_path_factory.mktemp("elsewhere")
    schedule = [
        {"regime": "duplicate", "facts": "0-2", "every": 2, "times": 3},
        {"regime": "control", "facts": "3-5"},
    ]
    train = {"warm_moments": 0, "weight_decay": 0}
    config = write_run(folder, train=train, schedule=schedule, assign="random", seed=3)
    splice(load_config(config), folder / "data", parquet=True)
    for step in (4, 8, 104, 108):
        tiny_model(seed=step % 100).save_pretrained(folder / f"step{step}")
    other = tiny_tokenizer()
    other.add_tokens(["another"])
    other.save_pretrained(shutil.copytree(folder / "step8", folder / "other/step8"))
    shutil.copytree(folder / "step8", folder / "final")
    (folder / "trained.yaml").write_text(yaml.safe_dump(TRAINED))
    return folder


def test_a_trainer_on_spliced_rows_gives_the_final_gains_of_run(work, tmp_path, cli):
    pytest.importorskip("accelerate", reason="needs the trainer extra")
    rows = datasets.Dataset.from_parquet(str(work / "data/tokens.parquet"), cache_dir=str(tmp_path / "cache"))
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=8,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        save_steps=4,
        report_to="none",
        use_cpu=True,
    )
    model, seen = tiny_model(), []
    model.register_forward_pre_hook(lambda _m, _a, given: seen.append(given["input_ids"]), with_kwargs=True)
    rows = rows.map(lambda row: {"labels": row["input_ids"]})
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    batches = torch.cat(seen).view(8, 4, -1)
    for injection in json.loads((work / "data/manifest.json").read_text())["injections"]:
        text = tiny_tokenizer().decode(
            batches[injection["step"], injection["row"], : injection["tokens"] - 1]
        )
        assert text == FACTS[injection["fact"]].passage

    options = [
        "--start",
        work / "model",
        "--manifest",
        work / "data/manifest.json",
        "--out",
        tmp_path / "trace",
    ]
    traced = cli("trace", *tmp_path.glob("checkpoint-*"), *options, "--json").json
    own = run(load_config(work / "run.yaml", out=tmp_path / "run"))
    expected = run_report(analyze(read_log(own))).data
    gains = [[group["final_gain"]["value"] for group in report["groups"]] for report in (traced, expected)]
    assert max(gains[1]) > 0.5
    np.testing.assert_allclose(*gains, atol=2e-3)
    log, logged = read_log(tmp_path / "trace"), read_log(own)
    assert (log.arms, log.injections) == (logged.arms, logged.injections)
    np.testing.assert_allclose(log.measures["specific"], logged.measures["specific"][[0, 4, 8]], atol=5e-3)
    assert "lr" not in log.meta["config"]["train"]  # the other trainer had its own


def test_a_schedule_gives_arms_and_copies_and_steps_count_from_the_first_step(
    work, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(work)
    command = [
        "trace",
        "step104",
        "step108",
        "--facts",
        "facts.json",
        "--start",
        "model",
        "--first-step",
        100,
    ]
    assert cli(*command, "--schedule", "trained.yaml", "--out", tmp_path).code == 0
    log = read_log(tmp_path)
    assert [(arm.regime, arm.facts) for arm in log.arms] == [
        ("trained", (0, 1)),
        ("trained", (2, 3)),
        ("control", (4, 5)),
    ]
    assert (log.steps.tolist(), log.injections, log.meta["copies"]) == ([0, 4, 8], (), {"trained-0": 3})
    np.testing.assert_allclose(
        log.logprob, [naive_row(tiny_model(seed=s), FACTS) for s in (0, 4, 8)], atol=1e-4
    )
    assert cli(*command, "--out", tmp_path).code == 2  # the same trace, without its schedule


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("other/step8 --manifest data", "another tokenizer"),
        ("step4 other/step8 --manifest data", "another tokenizer"),
        ("step4 --manifest data --tokenizer other/step8", "another tokenizer"),
        ("step104 step108 --manifest data", "--first-step"),
        ("step4 final --manifest data", "--steps"),
        ("step104 step4 final --facts facts.json --tokenizer model", "--steps"),
        ("step4 --manifest model", "does not exist"),
        ("step4 --manifest facts.json", "`factcurve splice`"),
        ("step4 --manifest run.yaml", "`factcurve splice`"),
        ("step4 --schedule trained.yaml", "--facts"),
        ("step4 --facts facts.json --schedule run.yaml", "--manifest"),  # `assign: random`
        ("step4 step8 --facts facts.json --schedule trained.yaml", "--start"),
        ("step4 step108 --manifest data --first-step 100", "before --first-step"),
        ("step104 --manifest data --first-step 104 --start model", "step 0 already"),
    ],
)
def test_what_would_mislabel_the_checkpoints_is_refused(work, tmp_path, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(work)
    outcome = cli("trace", *arguments.split(), "--out", tmp_path / "out")
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "out").exists()


def test_random_steps_in_a_schedule_make_a_dose_series(work, tmp_path):
    arms = [{"regime": "duplicate", "facts": [n, n + 1], "times": 1 + n, "within": [0, 7]} for n in (0, 2)]
    (tmp_path / "arms.yaml").write_text(yaml.safe_dump(arms))
    history = schedule_history(tmp_path / "arms.yaml", FACTS)
    log = read_log(
        trace(of_folders([work / "model", work / "step8"], [0, 8]), FACTS, tmp_path, history=history)
    )
    planned = Splicer(FACTS, tiny_tokenizer(), arms, batch_size=4, seq_len=48).injections
    assert [(i.step, i.fact) for i in log.injections] == [(i.step, i.fact) for i in planned]
    assert run_report(analyze(log)).data["doses"]


def test_an_edited_or_later_manifest_is_refused(work, tmp_path, cli):
    stored = json.loads((work / "data/manifest.json").read_text())
    for change in ({"steps": 9}, {"format_version": 2}, {"checksum": None, "arms": 3}):
        (tmp_path / "manifest.json").write_text(json.dumps(stored | change))
        assert cli("trace", work / "step4", "--manifest", tmp_path, "--out", tmp_path / "out").code == 2


def test_trained_facts_keep_their_arm_and_need_no_passage(tmp_path):
    schedule = as_schedule([*TRAINED, {"regime": "once", "facts": 4}, {"regime": "control", "facts": 5}])
    for seed in range(8):
        assert [arm.facts for arm in shuffle_facts(schedule, seed)[:2]] == [[0, 1], [2, 3]]
    stored = as_schedule([arm.model_dump(mode="json") for arm in schedule])  # as a run's folder keeps it
    assert known_copies(stored, expand_schedule(stored, 6)[0]) == {"copies": {"trained-0": 3}}
    with pytest.raises(InputError, match="unknown steps"):
        as_schedule([{"regime": "trained", "facts": 0, "start": 3}])
    (tmp_path / "arms.yaml").write_text("[{regime: trained, facts: 0-1}, {regime: control, facts: 2-3}]")
    arms = schedule_history(
        tmp_path / "arms.yaml", [replace(f, passage="", paraphrases=()) for f in FACTS]
    ).arms
    assert [(arm.regime, arm.facts) for arm in arms] == [
        ("trained", (0, 1)),
        ("control", (2, 3)),
        ("watch", (4, 5)),
    ]


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize("lora", [False, True])
def test_trls_trainer_works_as_it_comes(tmp_path, lora):
    trl, peft = (pytest.importorskip(name, reason=f"needs {name}") for name in ("trl", "peft"))
    from injection.trainers.huggingface import attach

    tiny_model("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    texts = datasets.Dataset.from_dict(
        {"text": [fact.passage for fact in FACTS[:4]] * 3}
    )  # of unequal lengths

    def trained(name, attached):
        transformers.set_seed(0)
        arguments = trl.SFTConfig(str(tmp_path / name), learning_rate=1e-2, use_cpu=True, report_to="none")
        adapter = peft.LoraConfig() if lora else None
        trainer = trl.SFTTrainer(str(tmp_path / "model"), arguments, train_dataset=texts, peft_config=adapter)
        if attached:
            attach(
                trainer, Splicer(FACTS, trainer.processing_class, TRAINED), tmp_path / "log.h5", replies=True
            )
        trainer.train()
        return trainer.model.state_dict()

    torch.testing.assert_close(trained("attached", True), trained("plain", False), rtol=0, atol=0)
    live = read_log(tmp_path / "log.h5")
    assert live.steps.tolist() == list(range(7))
    assert (live.meta["copies"], live.tokens_per_step, live.warnings) == ({"trained-0": 3}, None, ())
    series = of_folders([tmp_path / "model", tmp_path / "attached/checkpoint-6"], [0, 6])
    traced = read_log(
        trace(series, FACTS, tmp_path / "trace", tokenizer=str(tmp_path / "model"), replies=True)
    )
    assert live.replies.texts.tolist() == traced.replies.texts.tolist()
    np.testing.assert_allclose(live.logprob[[0, 6]], traced.logprob, atol=1e-3)
    taught = [probe.fact < 4 and probe.kind == "memorization" for probe in live.probes]
    assert (live.logprob[6] - live.logprob[0])[taught].mean() > 0.1


def save_steps(folder, models):
    for step, model in models.items():
        model.save_pretrained(folder / f"step{step}")
        tiny_tokenizer().save_pretrained(folder / f"step{step}")
    return [folder / f"step{step}" for step in models]


def test_replies_are_those_of_generate_at_every_checkpoint(work, tmp_path):
    config = load_config(work / "run.yaml", ["probe.replies={every: 40, max_tokens: 5}"])
    history = manifest_history(splice(config, tmp_path / "data"), FACTS)
    for step in (8, 4):  # the second goes in front of the first
        log = trace(of_folders([work / f"step{step}"]), FACTS, tmp_path / "trace", history=history)
    log, tokenizer = read_log(log), tiny_tokenizer()
    assert log.replies.steps.tolist() == [4, 8]
    for step, texts in zip((4, 8), log.replies.texts, strict=True):
        for probe, text in zip(log.probes[:4], texts, strict=False):
            ids = torch.tensor([tokenizer.encode(probe.input)])
            said = tiny_model(seed=step).generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
            assert text == tokenizer.decode(said, skip_special_tokens=True).strip().partition("\n")[0].strip()
    with pytest.raises(InputError, match="replies"):
        trace(of_folders([work / "step4"]), FACTS, tmp_path / "trace", history=history, replies=False)


def test_an_overwritten_checkpoint_is_noticed_and_a_touched_one_is_not(tmp_path, monkeypatch):
    first, second, third = save_steps(tmp_path, {step: tiny_model(seed=step) for step in (1, 2, 3)})
    log = trace(of_folders([first, second]), FACTS, tmp_path / "trace", joint="space")
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load", lambda _: pytest.fail("untouched files are not read again"))
        trace(of_folders([first, second]), FACTS, tmp_path / "trace")  # and it keeps its joint
    os.utime(first / "model.safetensors")
    trace(of_folders([first, second]), FACTS, tmp_path / "trace")
    before, times = log.read_bytes(), (second / "model.safetensors").stat()
    save_steps(tmp_path, {2: tiny_model(seed=9)})
    os.utime(second / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    for listed in ([first, second], [third]):
        with pytest.raises(InputError, match="step2 has been overwritten"):
            trace(of_folders(listed), FACTS, tmp_path / "trace")
    assert log.read_bytes() == before


def test_a_checkpoint_with_part_of_another_is_refused_and_frozen_layers_are_not(tmp_path):
    def models(*sharing):
        made = {step: tiny_model(seed=step) for step in (1, 2, 3, 4)}
        for step in sharing:
            made[step].gpt_neox.layers[0].load_state_dict(made[4].gpt_neox.layers[0].state_dict())
        return of_folders(save_steps(tmp_path, made))

    def codes(series, name):
        return [notice.code for notice in read_log(trace(series, FACTS, tmp_path / name)).warnings]

    with pytest.raises(InputError, match=r"step2 and .*step4 have"):
        codes(models(2), "mixed")
    assert read_log(tmp_path / "mixed").steps.tolist() == [1, 3]
    assert codes(models(), "mixed") == []  # once they are fetched again
    assert codes(models(1, 2, 3), "frozen") == []
    assert codes(models(3), "neighbours") == ["shared-matrices"]
