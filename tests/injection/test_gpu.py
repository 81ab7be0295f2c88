"""The CUDA paths: on a GPU if there is one, and otherwise on a pretend one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from fictional_knowledge import load_facts
from injection import Measurement, load_config, run
from injection.config import named_model
from injection.doctor.trial import diagnose
from injection.models import resolve_model
from injection.training.engine import Regulariser
from probes import ProbeScorer, read_log
from probes.scoring import kernels
from tests.logs import assert_same_log
from tests.pretend_gpu import pretend_gpu
from tests.tiny import write_run

pytestmark = pytest.mark.slow

REAL = torch.cuda.is_available()
gpu = nullcontext if REAL else pretend_gpu


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A compute node has no network, so transformers must not go looking for kernels."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: 1 / 0, raising=False)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    return write_run(folder, "llama", train={"steps": 3, "warm_moments": 1, "micro_batch_size": 3})


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_run_resumes_and_logs_the_scores_of_its_checkpoint(config, tmp_path, precision):
    def trained(out, *more):
        return run(load_config(config, [f"train.precision={precision}", *more], out=tmp_path / out))

    with gpu():
        trained("gpu", "train.device=cuda", "train.steps=2")
        log = read_log(trained("gpu", "train.device=cuda"))
    assert log.meta["device"] != "cpu"
    tolerance = 0.1 if REAL and precision == "bf16" else 1e-3 if precision == "float32" else 0.05
    assert_same_log(tmp_path / "gpu/log.h5", trained("cpu"), atol=tolerance)
    source = resolve_model(named_model(str(tmp_path / "gpu")))
    scores = ProbeScorer(source.load(), source.tokenizer(), load_facts(config.parent / "facts.json")).score()
    np.testing.assert_allclose(log.logprob[-1], scores.logprob_mean, atol=1e-3)


def test_doctor_passes_on_a_sampled_corpus(config):
    more = ["train.device=cuda", "train.precision=bf16", "corpus={source: model}", "train.seq_len=32"]
    with gpu():
        found = diagnose(load_config(config, more), steps=2)
    assert found.passed and found.speed.device != "cpu", found.checks


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_for_training_alone(config, tmp_path, monkeypatch, tf32):
    matmul, in_training = torch.backends.cuda.matmul, set()
    monkeypatch.setattr(Regulariser, "penalty", lambda *_: in_training.add(matmul.allow_tf32) or 0.0)
    in_scoring = Measurement("tf32", lambda _: matmul.allow_tf32)
    with kernels.tf32(True):  # as some containers have it
        log = run(load_config(config, [f"train.tf32={tf32}"], out=tmp_path), measurements=[in_scoring])
        assert matmul.allow_tf32
    assert in_training == {tf32} and not read_log(log).measurements["tf32"].values.any()
