import json
import os
import socket
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fictional_knowledge import Fact, InputError
from injection import load_config, run
from injection.config import named_model
from injection.models import resolve_model
from injection.training.deepspeed import deepspeed_settings, import_deepspeed
from probes import ProbeScorer
from probes.log.hdf5 import read_hdf5
from tests.injection import ranks
from tests.injection.chats import write_chat_run
from tests.logs import assert_same_log
from tests.tiny import tiny_facts, write_run

pytestmark = pytest.mark.slow

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")
ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/fixtures/run-v1/run.yaml"
EXTENDED = "measurements/head_norm"  # an extended run also has it at its first last step
TRAIN = {"batch_size": 6, "steps": 4, "warm_moments": 1}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
CASES = {  # name: the run, the ZeRO stage, more settings
    "1-uneven": ("neox", 1, ["train.micro_batch_size=2"]),
    "2-own-json": ("neox", 2, ["train.micro_batch_size=1", "engine.config=../ds.json"]),
    "3-uneven": ("neox", 3, ["train.micro_batch_size=2", "probe.batch_tokens=200"]),
    "3-recomputed": ("tied", 3, ["train.activation_checkpointing=true"]),
    "3-one-probe": ("lone", 3, ["engine.config=null"]),  # and DeepSpeed's own sizes
    "3-conversations": ("chat", 3, ["train.micro_batch_size=2"]),
    "3-experts": ("moe", 3, ["train.micro_batch_size=2"]),
}
REPLIES = {"replies": {"max_tokens": 3}}
BF16 = ["train.precision=bf16", "train.micro_batch_size=2"]
# By default ZeRO-3 never shards a parameter as small as these, and one bucket would hold them all.
SHARDED = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 2000,
    "reduce_bucket_size": 5000,
    "sub_group_size": 5000,
}
TORCHRUN = (
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master_addr=127.0.0.1",
    "--local-addr=127.0.0.1",
)
DEEPSPEED = ("deepspeed.launcher.runner", "--hostfile=none", "--num_gpus=2", "--master_addr=127.0.0.1")


def launch(*arguments, launcher=TORCHRUN, **environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", *launcher, f"--master_port={port}", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=900)


def settings(folder, which, out, stage, *overrides):
    engine = {"name": "deepspeed", "zero_stage": stage, "timeout_minutes": 7}
    engine |= {"config": str(folder / "sharded.json")} if stage == 3 else {}
    overrides = [override.replace("../", f"{folder}/") for override in overrides]
    return [
        str(folder / which / "run.yaml"),
        [f"out={folder / out}", f"engine={json.dumps(engine)}", *overrides],
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One launch does all the jobs, as starting up takes longer than they do. The last job fails."""
    folder = tmp_path_factory.mktemp("deepspeed")
    lone = [
        Fact(fact.passage, fact.paraphrases, fact.memorization[: number == 0])
        for number, fact in enumerate(tiny_facts())
    ]
    short = TRAIN | {"steps": 2}
    for config in (
        write_run(folder / "neox", train=TRAIN),
        write_chat_run(folder / "chat", short),
        write_run(folder / "tied", "gemma2", train=short, probe=REPLIES),
        write_run(folder / "lone", facts=lone, train=short, probe=REPLIES),
        write_run(folder / "moe", "olmoe", architecture_settings=MOE, train=short),
    ):
        ranks.train(load_config(config))
    own = {
        "train_batch_size": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000},
    }
    (folder / "ds.json").write_text(json.dumps(own), encoding="utf-8-sig")
    (folder / "sharded.json").write_text(json.dumps({"zero_optimization": SHARDED}))
    ranks.train(load_config(folder / "neox/run.yaml", ["train.steps=3"], out=folder / "from-one"))
    job = partial(settings, folder)
    runs = [job(which, name, stage, *more) for name, (which, stage, more) in CASES.items()]
    runs += [job("neox", "from-one", 3), job("neox", "to-one", 2, "train.steps=3")]
    runs += [job("tied", "bf16-tied", 3, *BF16), job("neox", "rounded", 3, *BF16, "probe.precision=bf16")]
    for stage in (1, 2, 3):
        runs += [job("neox", f"bf16-{stage}", stage, *BF16)]
        runs += [job("neox", f"resumed-{stage}", stage, *BF16, f"train.steps={steps}") for steps in (3, 4)]
    jobs = [["train", *run] for run in runs]
    small = ["train.precision=bf16", "train.batch_size=8", "train.micro_batch_size=1"]
    jobs += [["inspect", *job("neox", f"inspected-{stage}", stage, *small)] for stage in (1, 2, 3)]
    jobs += [["doctor", *job("neox", "doctor", 3, *BF16)], ["fail", *job("neox", "failed", 3)]]
    done = launch("-m", "tests.injection.ranks", json.dumps(jobs))
    assert "ZeroDivisionError" in done.stderr, done.stderr.partition("Traceback")[2][:6000]
    assert done.returncode != 0
    return folder


@needs_deepspeed
@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_log_of_one_process(folder, name):
    assert read_hdf5(folder / name / "log.h5").meta["ranks"] == 2
    assert_same_log(folder / name / "log.h5", folder / CASES[name][0] / "out/log.h5", atol=1e-3)


@needs_deepspeed
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bf16_stays_close_and_resumes_to_the_bit(folder, stage):
    log, exact = read_hdf5(folder / f"bf16-{stage}/log.h5"), read_hdf5(folder / "neox/out/log.h5")
    assert 0 < np.abs(log.logprob - exact.logprob).mean() < 0.05
    np.testing.assert_allclose(log.train["grad_norm"], exact.train["grad_norm"], rtol=0.05)
    assert_same_log(folder / f"resumed-{stage}/log.h5", folder / f"bf16-{stage}/log.h5", without=EXTENDED)


@needs_deepspeed
@pytest.mark.parametrize("name", ["bf16-1", "bf16-2", "bf16-3", "bf16-tied"])
def test_a_bf16_run_logs_the_scores_and_measurements_of_its_master_weights(folder, name):
    log, source = read_hdf5(folder / name / "log.h5"), resolve_model(named_model(str(folder / name)))
    scores = ProbeScorer(model := source.load(), source.tokenizer(), tiny_facts()).score()
    np.testing.assert_allclose(log.logprob[-1], scores.logprob_mean, rtol=0, atol=1e-4)
    np.testing.assert_allclose(log.measurements["sums"].values[-1], ranks.sums(model), rtol=0, atol=1e-4)


@needs_deepspeed
def test_scoring_in_bf16_changes_the_scores_and_not_the_training(folder):
    rounded, exact = (read_hdf5(folder / name / "log.h5") for name in ("rounded", "bf16-3"))
    assert np.abs(rounded.logprob - exact.logprob).mean() > 1e-3
    np.testing.assert_equal(dict(rounded.train), dict(exact.train))


@needs_deepspeed
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_each_stage_holds_and_how_it_adds(folder, stage):
    assert json.loads((folder / f"inspected-{stage}.json").read_text()) == {
        "handed to DeepSpeed": ["torch.bfloat16"],
        "timeouts": [7 * 60],
        "any parameter is whole": stage < 3,
        "layers in float32 while each runs": [[True, False], [False, True]],
        "gradient": pytest.approx(1 + 9 / 1024, abs=2e-3),  # added in bf16, it would stay 1
    }


@needs_deepspeed
def test_doctor_runs_under_a_launcher(folder):
    found = json.loads((folder / "doctor.json").read_text())
    assert found["passed"] and found["ranks"] == 2 and len(found["checks"]) == 4, found
    assert not (folder / "doctor").exists() and not list(folder.glob(".doctor*"))


@needs_deepspeed
def test_a_run_goes_on_with_another_number_of_ranks(folder):
    ranks.train(load_config(folder / "neox/run.yaml", out=folder / "to-one"))
    for name in ("from-one", "to-one"):
        assert_same_log(folder / name / "log.h5", folder / "neox/out/log.h5", atol=1e-3, without=EXTENDED)


@needs_deepspeed
def test_the_command_runs_under_deepspeeds_own_launcher(folder):
    command = [
        "run",
        folder / "neox/run.yaml",
        "--set",
        "engine.name=deepspeed",
        "--out",
        folder / "launched",
    ]
    done = launch("--module", "factcurve", *command, launcher=DEEPSPEED, DS_ACCELERATOR="cpu")
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("Findings\n") == 1
    assert_same_log(
        folder / "launched/log.h5", folder / "neox/out/log.h5", atol=1e-3, without="measurements/"
    )


@needs_deepspeed
def test_a_failing_rank_ends_the_job(folder):
    assert read_hdf5(folder / "failed/log.h5").steps[-1] == 3


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"fp16": {"enabled": True}}, "remove 'fp16'"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1}}}, "remove 'optimizer'"),
        ({"scheduler": {"type": "WarmupLR"}}, "remove 'scheduler'"),
        ({"gradient_clipping": 5}, "train.clip makes it 1.0"),
        ({"train_batch_size": 64}, "train.batch_size makes it 4"),
        ({"bf16": {"enabled": True}}, "train.precision"),
        ({"bf16": True}, "should be an object"),
        ({"zero_optimization": {"stage": 0}}, "use 1, 2 or 3"),
        ([], "one JSON object"),
    ],
)
def test_a_deepspeed_json_that_contradicts_the_run_is_refused(tmp_path, own, message):
    (tmp_path / "ds.json").write_text(json.dumps(own))
    config = load_config(RUN, [f"engine={{name: deepspeed, config: '{tmp_path / 'ds.json'}'}}"])
    with pytest.raises(InputError, match=message):
        deepspeed_settings(config, world=2)


def test_gradients_are_summed_in_float32_whatever_else_the_json_sets(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"data_types": {}, "communication_data_type": "auto"}))
    engine = f"engine={{name: deepspeed, config: '{tmp_path / 'ds.json'}'}}"
    settings = deepspeed_settings(load_config(RUN, [engine]), world=2)
    assert settings["communication_data_type"] == settings["data_types"]["grad_accum_dtype"] == "fp32"


@pytest.mark.parametrize(
    ("engine", "environment", "message"),
    [
        ("torch", {"RANK": "0", "WORLD_SIZE": "2"}, "Set engine.name=deepspeed"),
        ("deepspeed", {}, "needs a launcher"),
        ("deepspeed", {"RANK": "0", "WORLD_SIZE": "3"}, "multiple of the 3 ranks"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(tmp_path, monkeypatch, engine, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        run(load_config(RUN, [f"engine.name={engine}"], out=tmp_path))


def test_a_deepspeed_that_adds_gradients_in_bf16_is_refused(monkeypatch):
    old = SimpleNamespace(
        __version__="0.19.6", __version_major__=0, __version_minor__=19, __version_patch__=6
    )
    monkeypatch.setitem(sys.modules, "deepspeed", old)
    with pytest.raises(InputError, match=r"0\.19\.6 is too old"):
        import_deepspeed(torch.device("cuda"))
