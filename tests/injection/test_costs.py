import shutil
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
import transformers

from factcurve_core.cache import cache_folder
from injection import load_config, run
from injection.memory import count_parameters, device_memory, empty_model
from injection.plan import make_plan
from injection.training import checkpoints
from injection.training.batch import Batch
from injection.training.engine import TorchEngine
from probes import read_log
from tests.tiny import tiny_facts, tiny_model, write_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("costs"))


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def saved_bytes(engine, rows):
    """Count what autograd really keeps for the backward pass of so many rows."""
    kept = {}

    def keep(tensor):
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        engine.loss(Batch(torch.randint(1, 300, (rows, 48))))
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


@pytest.mark.parametrize("architecture", ["gpt_neox", "olmo", "olmo2", "llama", "phi"])
@pytest.mark.parametrize("way", ["float32", "autocast", "bf16 weights"])
def test_activations_are_close_to_the_tensors_that_autograd_keeps(config, architecture, way):
    settings = ["train.batch_size=2", f"train.precision={'float32' if way == 'float32' else 'bf16'}"]
    planned = load_config(
        config, [*settings, f"engine.name={'deepspeed' if way == 'bf16 weights' else 'torch'}"]
    )
    model = tiny_model(architecture)
    engine = TorchEngine(model, planned.train)
    if way == "bf16 weights":  # as DeepSpeed runs it
        engine.model, engine.autocast = model.bfloat16(), None
    counted = saved_bytes(engine, 3) - saved_bytes(engine, 1)  # the weights, and casts of them, cancel
    assert device_memory(planned, empty_model(model.config)).activations == pytest.approx(counted, rel=0.15)


def test_checkpointing_keeps_each_layers_input_and_one_whole_layer(config):
    def engine(layers, checkpointing):
        planned = load_config(
            config, ["train.micro_batch_size=2", f"train.activation_checkpointing={checkpointing}"]
        )
        return planned, TorchEngine(tiny_model("llama", num_hidden_layers=layers), planned.train)

    (planned, deep), (_, one), (_, two) = engine(8, True), engine(1, False), engine(2, False)
    inputs, one, two = (saved_bytes(each, 3) - saved_bytes(each, 1) for each in (deep, one, two))
    assert device_memory(planned, deep.model).activations == pytest.approx(inputs + two - one, rel=0.1)


def test_weights_gradients_and_moments_equal_those_of_a_real_update(config):
    planned = load_config(config)
    engine = TorchEngine(tiny_model("gpt2"), planned.train)  # its embedding is its head, and counts once
    engine.loss(Batch(torch.ones((1, 8), dtype=torch.int64)))[0].backward()
    gradients = sum(parameter.grad.nbytes for parameter in engine.model.parameters())
    engine.update()
    states = [state for _, state in engine.states()]
    memory = device_memory(planned, empty_model(engine.model.config))
    assert (memory.weights, memory.gradients) == (sum(state["weight"].nbytes for state in states), gradients)
    assert memory.optimizer == sum(state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes for state in states)


def test_zero_shards_by_stage_and_olmo_7b_fits_eight_devices_of_80_gb(config):
    shape = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    model = empty_model(transformers.OlmoConfig(vocab_size=50304, **shape))
    count = count_parameters(model)
    assert count == 2 * 50304 * 4096 + 32 * (4 * 4096**2 + 3 * 4096 * 11008)
    train = "train={steps: 1, batch_size: 2048, micro_batch_size: 2, seq_len: 2048, lr: 0, precision: bf16}"
    # Rajbhandari et al. (2020), with gradients in float32.
    for stage, each in {1: 2 + 4 + 12 / 8, 2: 2 + 16 / 8, 3: 18 / 8}.items():
        memory = device_memory(
            load_config(config, [train, f"engine={{name: deepspeed, zero_stage: {stage}}}"]), model, 8
        )
        assert memory.weights + memory.gradients + memory.optimizer == each * count
    assert 40e9 < memory.peak < 60e9


@pytest.mark.parametrize(("every", "keep"), [(3, 2), (4, 9)])
def test_disk_and_kept_checkpoints_are_what_a_run_and_its_extension_write(tmp_path, monkeypatch, every, keep):
    path = write_run(
        tmp_path, train={"checkpoint_every": every, "keep_checkpoints": keep}, probe={"every": 5}
    )
    peaks, write_index = [], checkpoints.write_checked_json

    def measured(*arguments):  # the last file of a checkpoint, before any other is pruned
        write_index(*arguments)
        peaks.append(size(tmp_path / "out/checkpoints"))

    monkeypatch.setattr(checkpoints, "write_checked_json", measured)
    for steps in (8, 13):
        peaks.clear()
        planned = load_config(path, [f"train.steps={steps}"])
        plan, before = make_plan(planned), size(tmp_path / "out")
        log, (disk,) = read_log(run(planned)), plan.costs.disks
        assert plan.costs.checkpoints_kept == checkpoints.checkpoint_steps(tmp_path / "out/checkpoints")
        assert plan.costs.checkpoints_saved == len(peaks)
        assert disk.uses["checkpoints"] == pytest.approx(max(peaks), rel=0.03)
        assert disk.written == pytest.approx(before, rel=0.03)
        assert {8, *plan.scored_steps()} == set(log.steps)  # 8 was once the last step
        assert tuple(plan.injections) == log.injections
    assert make_plan(planned).costs.disks[0].needed == 0


def test_the_log_and_the_sampled_corpus_take_what_was_planned(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTCURVE_CACHE", str(tmp_path / "cache"))
    facts = [replace(f, choices={"semantic": {0: (f.semantic[0].target, "a")}}) for f in tiny_facts(probes=4)]
    path = write_run(tmp_path, facts=facts, probe={"top_k": 300, "foils": 2, "sentences": True})
    settings = [
        "corpus={source: model}",
        "train={steps: 1, batch_size: 128, seq_len: 48, lr: 0, warm_moments: 0}",
    ]
    uses = make_plan(planned := load_config(path, settings)).costs.disks[0].uses
    assert uses["log"] == pytest.approx(2 * run(planned).stat().st_size, rel=0.15)
    assert uses["sampled corpus"] == pytest.approx(size(cache_folder()), rel=0.05)
    longer = make_plan(load_config(path, [*settings, "train.steps=3"]))
    assert longer.costs.disks[0].uses["sampled corpus"] == 2 * uses["sampled corpus"]


def test_plan_and_run_warn_of_a_small_disk_too_little_memory_and_a_repeated_corpus(
    tmp_path, cli, monkeypatch
):
    path = write_run(tmp_path, corpus={"repeat": True})
    (tmp_path / "corpus.txt").write_text("kana lovo " * 200)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(500_000))
    monkeypatch.setattr("injection.costs._capacity", lambda _: 100_000)
    found = cli("plan", path, "--costs", "--json").json
    rows = (
        len(transformers.AutoTokenizer.from_pretrained(tmp_path / "model").encode("kana lovo " * 200)) // 48
    )
    assert found["passes"] == pytest.approx(8 * 4 / rows)
    assert found["memory"]["peak"] > found["device_memory"]
    assert found["disks"][0]["needed"] > 3 * 12 * found["parameters"]
    for words in ("which has 500.0 kB free", "of memory on each device", "passes over its corpus"):
        assert any(words in warning for warning in found["warnings"])
    monkeypatch.setattr("injection.runs.assemble", lambda *_, **__: exit(7))
    outcome = cli("run", path)
    assert outcome.code == 7
    assert all(warning in outcome.err for warning in found["warnings"])
