"""The precision and the conventions that `ProbeLogger` scores with, in loops that are not ours."""

import re

import numpy as np
import pytest
import torch
from tokenizers import processors
from torch import distributed
from torch.distributed import fsdp

from injection import Measurement, ProbeLogger, Splicer
from probes import ProbeScorer, read_log
from probes.log.writer import LogWriter
from probes.scoring.kernels import tf32
from tests.injection.trainer_cases import BATCH, LENGTH, SCHEDULE, background, make_splicer, read
from tests.tiny import EOS, tiny_facts, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


def scores_of(model, **options):
    return ProbeScorer(model, tiny_tokenizer(), tiny_facts(), **options).score()


def log_one_step(path, model, step=0, splicer=None, **options):
    splicer = splicer or make_splicer()
    with ProbeLogger(path, model, splicer, **options) as logger:
        logger.start(step)
        batch = splicer.splice(background(BATCH), step)
        logger.log(step + 1)
    return batch


def forget(path, *keys):
    """Make the log one from before these keys were recorded."""
    log = read_log(path)
    identity = {key: value for key, value in log.meta["identity"].items() if key not in keys}
    with LogWriter(path) as writer:
        writer.resume(int(log.steps[-1]), {"identity": identity})


def test_a_loops_own_autocast_does_not_reach_scores_or_measurements(tmp_path):
    model, path = tiny_model("llama"), tmp_path / "log.h5"
    bits = Measurement("bits", lambda model: 8 * model(torch.tensor([[1, 2]])).logits.element_size())
    with torch.autocast("cpu", torch.bfloat16):
        log_one_step(path, model, measurements=[bits])
    np.testing.assert_allclose(read(path, "tokens/logprob")[1], scores_of(model).logprob, atol=1e-4)
    assert read(path, "measurements/bits/values").tolist() == [32, 32]


def test_weights_in_bf16_are_scored_in_float32_and_the_log_names_their_rounding(tmp_path):
    model, path = tiny_model("llama").bfloat16(), tmp_path / "log.h5"
    log_one_step(path, model)
    assert model.dtype == torch.bfloat16
    np.testing.assert_allclose(read(path, "tokens/logprob")[1], scores_of(model.float()).logprob, atol=1e-4)
    assert "scoring-precision" in [warning.code for warning in read_log(path).warnings]


def precision_settings():
    backends = torch.backends
    getters = [
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ]
    for node in (backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv):
        getters.append(lambda node=node: node.fp32_precision)
    values = [backends.cudnn.enabled]
    for getter in getters:
        try:
            values.append(getter())
        except RuntimeError:  # the two APIs disagree
            values.append("raises")
    return values


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(
    "lower",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_scoring_uses_full_precision_and_puts_every_setting_back(lower):
    def settings_after(action):
        with tf32(False):  # which undoes `lower` for the other tests
            torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
            lower()
            action()
            at_once = precision_settings()
            torch.backends.fp32_precision = "ieee"  # what inherited from this must still do so
            return at_once, precision_settings()

    model, inside = tiny_model(), set()
    model.register_forward_hook(lambda *_: inside.add(tuple(precision_settings())))
    assert settings_after(lambda: scores_of(model)) == settings_after(lambda: None)
    ((cudnn, matmul, allow_tf32, _, _, cuda, cpu, _),) = inside
    assert (cudnn, matmul, allow_tf32, cuda, cpu) == (False, "highest", False, "ieee", "ieee")


def test_a_model_that_only_runs_in_bf16_is_scored_so_with_a_warning(tmp_path, caplog):
    def only_half(_module, inputs):
        if inputs[0].dtype == torch.float32:
            raise RuntimeError("only fp16 and bf16 are supported")

    model = tiny_model("llama")
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(only_half)
    log_one_step(tmp_path / "log.h5", model, training_autocast=torch.bfloat16)
    assert "does not run in float32 (only fp16 and bf16" in caplog.text


def test_a_model_with_an_autocast_of_its_own_does_not_pass_for_float32(tmp_path, caplog):
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = torch.autocast("cpu", torch.bfloat16)(mlp.forward)
    log_one_step(tmp_path / "log.h5", model)
    assert "still compute in torch.bfloat16" in caplog.text


def test_a_log_begun_in_bf16_goes_on_in_it(tmp_path, caplog):
    model, path = tiny_model("llama"), tmp_path / "log.h5"
    log_one_step(path, model, autocast=torch.bfloat16)
    forget(path, "scoring_precision")
    for step in (1, 2):
        caplog.clear()
        log_one_step(path, model, step, training_autocast=torch.bfloat16)
        assert "begun without float32 scoring" in caplog.text
    stated = float(re.search(r" by (\S+) nats", caplog.text)[1])
    error = scores_of(model, autocast=torch.bfloat16).logprob_sum - scores_of(model).logprob_sum
    assert stated == pytest.approx(np.abs(error).mean(), rel=0.5)
    rows = read(path, "tokens/logprob")
    np.testing.assert_array_equal(rows[3], rows[0])
    assert np.abs(rows[3] - scores_of(model).logprob).max() > 1e-2


def test_a_log_begun_without_a_start_token_in_its_passages_goes_on_so(tmp_path, caplog):
    tokenizer, model, path = tiny_tokenizer(), tiny_model(), tmp_path / "log.h5"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{EOS} $A", special_tokens=[(EOS, 0)]
    )

    def splicer(**options):
        schedule = [SCHEDULE[0] | {"every": 1, "times": 3}]
        return Splicer(tiny_facts(), tokenizer, schedule, batch_size=BATCH, seq_len=LENGTH, **options)

    assert log_one_step(tmp_path / "new.h5", model, 0, splicer())[0, 0] == 0
    log_one_step(path, model, 0, splicer(start_token=False))
    forget(path, "passage.start_token")
    assert all(log_one_step(path, model, step, splicer())[0, 0] != 0 for step in (1, 2))
    assert caplog.text.count("without a start token") == 2


def test_scoring_never_asks_a_model_to_change_its_kernels(tmp_path, monkeypatch):
    model = tiny_model("gpt2").train()
    monkeypatch.setattr(model, "train", lambda *_: pytest.fail("transformers swaps its kernels in train()"))
    log_one_step(tmp_path / "log.h5", model)
    rows = read(tmp_path / "log.h5", "tokens/logprob")
    np.testing.assert_array_equal(rows[0], rows[1])  # so dropout was off
    assert all(module.training for module in model.modules())


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="needs torch 2.6")
def test_fsdp_with_bf16_parameters_is_scored_on_its_float32_shards(tmp_path, monkeypatch):
    def train(path=None):
        model, policy = tiny_model("llama").train(), fsdp.MixedPrecisionPolicy(torch.bfloat16)
        for module in (*model.model.layers, model.lm_head, model):
            fsdp.fully_shard(module, mp_policy=policy)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(background(2 * BATCH).split(BATCH)):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            if path:
                log_one_step(path, model, step)
        return {name: weight.full_tensor() for name, weight in model.state_dict().items()}

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        weights, plain = train(tmp_path / "log.h5"), train()
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    model = tiny_model("llama")
    model.load_state_dict(weights)
    np.testing.assert_allclose(
        read(tmp_path / "log.h5", "tokens/logprob")[-1], scores_of(model).logprob, atol=1e-4
    )
