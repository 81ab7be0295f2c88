import dataclasses
import signal

import pytest
import torch

from factcurve_core.errors import RunStopped
from injection import load_config, run
from injection.doctor import trial
from injection.doctor.scratch import remove_abandoned, scratch_beside
from injection.models import ModelSource
from injection.training.engine import OptimizerState, TorchEngine
from probes import read_log
from probes.scoring import kernels
from probes.scoring.scorer import ProbeScorer
from tests.tiny import write_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("doctor"), "gpt2", train={"steps": 14}, probe={"every": 5})


def test_a_sound_run_passes_and_its_work_is_counted(cli, config, tmp_path):
    before = sorted(config.parent.rglob("*"))
    more = ["eval={source: model, rows: 2, every: 4}"]
    found = cli("doctor", config, "--json", "--set", *more).json
    assert sorted(config.parent.rglob("*")) == before
    assert [check["name"] for check in found["checks"]] == ["gradients", "scorer", "noise", "resume"]
    assert found["passed"] and "to the bit" in found["checks"][-1]["detail"]
    assert found["tokens_per_second"] == pytest.approx(4 * 48 / found["seconds"]["training"])
    assert found["peak_memory"] > 1e8 and 0 < found["scoring_share"] < 1
    log = read_log(run(load_config(config, [*more, "train.keep_checkpoints=9"], out=tmp_path)))
    assert found["counts"] == {
        "training": 14 + 2,
        "scoring": len(log.steps),
        "checkpoint": len(list(tmp_path.glob("checkpoints/step-*"))),
        "held-out loss": len(next(iter(log.measurements.values())).steps),
    }


@pytest.mark.parametrize(("corpus", "rows"), [({}, 4), ({"source": "model", "path": []}, 6)])
def test_a_branch_is_tried_and_only_its_own_work_is_counted(cli, tmp_path, corpus, rows):
    sections = {
        "train": {"steps": 7},
        "probe": {"every": 5},
        "eval": {"source": "model", "rows": 2, "every": 4},
    }
    run(load_config(write_run(tmp_path, corpus=corpus, **sections)))
    path = tmp_path / "branch.yaml"
    path.write_text(
        "out: branch\nbranch: {run: out, step: 6}\n"
        f"train: {{steps: 14, batch_size: {rows}, keep_checkpoints: 9}}"
    )
    found = cli("doctor", path, "--json")
    assert found.code == 0, found.err
    log = read_log(run(load_config(path)))
    assert found.json["counts"] == {
        "training": 8,
        "scoring": sum(log.steps > 6),
        "checkpoint": len(list(tmp_path.glob("branch/checkpoints/step-*"))),
        "held-out loss": sum(log.measurements["eval_loss"].steps > 6),
    }


def test_scoring_in_bf16_is_measured_and_a_run_of_one_step_is_tried(cli, config):
    found = cli("doctor", config, "--set", "probe.precision=bf16", "--set", "train.steps=1")
    assert found.code == 0 and "bf16 moves a score by" in found.err
    assert all(words in found.out for words in ("Peak memory", "tokens per second", "Projected time"))


def wrong_kernel(head, hidden, *arguments, real=kernels.stats_from_hidden, **options):
    return real(head, hidden * 1.05, *arguments, **options)


def cut_graph(source, real=ModelSource.load):
    model = real(source)
    model.transformer.h[0].mlp.register_forward_hook(lambda _module, _inputs, output: output.detach())
    return model


def noisy(scorer, real=ProbeScorer.score):
    scores = real(scorer)
    return dataclasses.replace(scores, logprob=scores.logprob + torch.randn(1).item() * 0.1)


def without_moments(folder, step, real=trial.read_checkpoint):
    state = real(folder, step)
    return OptimizerState(state.updates, lambda name: {"weight": state.read(name)["weight"]})


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError


FAULTS = {
    "scorer": (kernels, "stats_from_hidden", wrong_kernel, "of a naive pass"),
    "gradients": (ModelSource, "load", cut_graph, "transformer.h.0.ln_2.weight"),
    "noise": (ProbeScorer, "score", noisy, "when repeated"),
    "resume": (trial, "read_checkpoint", without_moments, "exp_avg"),
    "resume, with other dropout": (
        "injection.training.loop._seed_dropout",
        lambda *_: None,
        "gave the scores",
    ),
    "training": (TorchEngine, "backward", out_of_memory, "Lower train.micro_batch_size"),
    "training, with NaN": (TorchEngine, "update", lambda _: float("nan"), "non-finite"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(cli, config, monkeypatch, name):
    *patch, words = FAULTS[name]
    monkeypatch.setattr(*patch)
    found = cli("doctor", config)
    failed = {line.split()[0]: line for line in found.out.splitlines() if "FAILED" in line}
    assert found.code == 1 and words in failed[name.partition(",")[0]]
    assert len(failed) == 1 or name == "noise"
    assert not list(config.parent.glob(".doctor*"))


def test_the_scratch_folder_goes_on_sigterm_and_that_of_a_killed_trial_next_time(tmp_path):
    (tmp_path / ".doctor-killed/step-2").mkdir(parents=True)
    (tmp_path / ".doctor-killed/.trial.lock").touch()
    with pytest.raises(RunStopped), scratch_beside(tmp_path / "out") as scratch:
        remove_abandoned(tmp_path / "other")
        assert list(tmp_path.iterdir()) == [scratch]
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir())
