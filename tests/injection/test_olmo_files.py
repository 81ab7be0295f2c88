"""The forms that OLMo checkpoints come in, what is inherited from them, and what is refused."""

import base64
import json
import os
import pickle
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from torch._subclasses import FakeTensorMode

from factcurve.recipes import shipped_folder
from factcurve_core.errors import InputError
from injection import load_config, olmo
from injection.olmo.data_files import in_listed_order
from injection.olmo.state_files import read_state
from injection.plan import make_plan
from tests.injection.olmo_cases import FIXTURE, SAVED, SHARDS, write_config
from tests.tiny import EOS, tiny_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "case")
    copy = tmp_path / "case" / f"step{SAVED}-unsharded"
    edit(copy, auxiliary_loss_multiplier=1e-4)
    return copy


def edit(folder, **changes):
    saved = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in changes.items():
        saved[key] = saved[key] | value if isinstance(value, dict) else value
    (folder / "config.yaml").write_text(yaml.safe_dump(saved))


def rewrite(path, change):
    state = change(torch.load(path, weights_only=False))
    path.unlink()
    torch.save(state, path)


def configured(folder, **sections):
    return load_config(write_config(folder.parents[1], folder.parent, **sections))


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_run(tmp_path):
    trap = Trap(tmp_path / "ran")
    torch.save(
        {"global_step": 3, "rng": [trap, np.random.get_state()], "at": Path("x")}, tmp_path / "train.pt"
    )
    assert read_state(tmp_path / "train.pt")["global_step"] == 3

    def name(key):
        return base64.urlsafe_b64encode(pickle.dumps(key)).decode()

    value = torch.frombuffer(bytearray(pickle.dumps([5, trap])), dtype=torch.uint8)
    safetensors.torch.save_file({name((("a", "b"), True)): value}, tmp_path / "value.safetensors")
    assert read_state(tmp_path / "value.safetensors")["a"]["b"][0] == 5
    safetensors.torch.save_file({name(trap): value}, tmp_path / "key.safetensors")
    torch.save({"a": trap}, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    for refused in ("key.safetensors", "legacy.pt"):
        with pytest.raises(InputError, match="not a file of an OLMo checkpoint"):
            read_state(tmp_path / refused)
    assert not (tmp_path / "ran").exists()


def test_tensors_read_as_torch_reads_them(tmp_path):
    base = torch.randn(6, 8)
    state = {
        "view": base[2:, ::3].T,
        "bf16": base.bfloat16(),
        "step": torch.tensor(3.0),
        "none": base[:0].clone(),
    }
    torch.save(state | {"parameter": torch.nn.Parameter(base)}, tmp_path / "x.pt")
    torch.testing.assert_close(read_state(tmp_path / "x.pt"), state | {"parameter": base}, rtol=0, atol=0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_weights_and_moments_are_mapped_not_copied(folder):
    tensors = dict(olmo.load_model(folder).named_parameters())
    state, _ = olmo.load_optimizer(folder)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name, weight in tensors.items():
        for tensor in (weight, *state.read(name).values()):
            assert any(tensor.data_ptr() in span for span in spans), name


def sparse_optimizer(path, groups, gigabytes):
    """Write a file whose moments take no room on the disk."""
    count = gigabytes * 2**28
    if path.suffix == ".pt":
        with FakeTensorMode():
            state = {number: {"exp_avg": torch.empty(2**28)} for number in range(gigabytes)}
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save({"param_groups": groups, "state": state}, path)
        return
    pickled = pickle.dumps(groups).ljust(2**14)
    entries = {
        (("param_groups",), True): ("U8", [2**14], [0, 2**14]),
        (("state", 0, "exp_avg"), False): ("F32", [count], [2**14, 2**14 + 4 * count]),
    }
    header = {
        base64.urlsafe_b64encode(pickle.dumps(key)).decode(): {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": at,
        }
        for key, (dtype, shape, at) in entries.items()
    }
    path.write_bytes((2**12).to_bytes(8, "little") + json.dumps(header).encode().ljust(2**12) + pickled)
    os.truncate(path, path.stat().st_size + 4 * count)


@contextmanager
def one_more_gigabyte(limit, field):
    resource = pytest.importorskip("resource")
    used = int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    before = resource.getrlimit(limit := getattr(resource, limit))
    resource.setrlimit(limit, (used + 2**30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's account of memory")
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_55_gb_of_moments_take_no_memory(folder, suffix):
    expected = make_plan(configured(folder)).config
    groups = torch.load(folder / "optim.pt")["param_groups"]
    (folder / "optim.pt").unlink()
    sparse_optimizer(path := folder / f"optim{suffix}", groups, 52)
    assert path.stat().st_size > 55e9
    with one_more_gigabyte("RLIMIT_AS", "VmSize"):  # planning maps nothing
        assert make_plan(configured(folder)).config == expected
    with one_more_gigabyte("RLIMIT_DATA", "VmData"):  # a run maps them read-only
        assert read_state(path, "read-only")["state"][0]["exp_avg"][-1] == 0
    path.unlink()


def test_an_end_token_of_0_is_corrected_unless_one_is_given(folder):
    edit(folder, model={"eos_token_id": 0})
    tokenizer = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["!"], vocabulary[EOS] = 0, vocabulary["!"]
    tokenizer["added_tokens"][0]["id"] = vocabulary[EOS]
    (folder / "moved.json").write_text(json.dumps(tokenizer))
    model = {"tokenizer": str(folder / "moved.json")}
    assert configured(folder, model=model).model.eos_token == EOS
    assert configured(folder, model=model | {"eos_token": "!"}).model.eos_token == "!"


def test_fsdp_names_and_the_older_trainer_state(folder):
    expected, exempt = olmo.load_optimizer(folder)
    assert exempt == {"model.embed_tokens.weight"}

    def by_name(saved):
        names = {}
        for group in saved["param_groups"]:
            plain = [name.removeprefix("module.") for name in group["param_names"]]
            group["param_names"] = ["_fsdp_wrapped_module." + name for name in plain]
            names |= dict(zip(group["params"], plain, strict=True))
            group["params"] = plain
        return saved | {"state": {names[key]: state for key, state in reversed(saved["state"].items())}}

    rewrite(folder / "optim.pt", by_name)
    rewrite(folder / "model.pt", lambda state: {f"_fsdp_wrapped_module.{k}": v for k, v in state.items()})
    state, again = olmo.load_optimizer(folder)
    assert (state.updates, again) == (SAVED, exempt)
    for name, _ in olmo.load_model(folder).named_parameters():
        torch.testing.assert_close(state.read(name), expected.read(name), rtol=0, atol=0)

    (folder / "train.pt").unlink()
    torch.save({"global_step": SAVED, "global_train_examples_seen": 20}, folder / "other.pt")
    config = configured(folder)
    assert (config.train.start_step, config.corpus.start_row, config.corpus.epoch) == (SAVED, 20, 0)


def test_without_optimizer_or_trainer_state(folder):
    (folder / "optim.pt").unlink()
    assert olmo.load_optimizer(folder) == (None, {"model.embed_tokens.weight"})
    edit(folder, optimizer={"decay_norm_and_bias": False, "decay_embeddings": True})
    gains = {name for name, weight in olmo.load_model(folder).named_parameters() if weight.ndim == 1}
    assert olmo.load_optimizer(folder) == (None, gains)
    (folder / "train.pt").unlink()
    with pytest.raises(InputError, match=r"no train\.pt.*train\.start_step"):
        configured(folder)
    assert configured(folder, train={"start_step": 3}).corpus.start_row == 12


def notices(config):
    return " ".join(olmo.pretraining_notices(config))


def test_only_what_is_left_out_is_filled_in(folder):
    train = {"LR": 0.5, "clip": None, "batch_size": 2, "lr_schedule": {"name": "constant"}}
    config = configured(folder, train=train, corpus={"start_step": 1, "seed": 0}, model={"eos_token": "a"})
    assert (config.train.lr_at(0), config.train.clip, config.train.batch_size) == (0.5, None, 2)
    assert (config.corpus.start_row, config.corpus.seed, config.corpus.dtype) == (None, 0, "uint32")
    assert (config.train.eps, config.train.z_loss, config.model.eos_token) == (1e-8, 1e-4, "a")
    assert not notices(config)
    longer = configured(folder, train={"lr_schedule": {"total_steps": 99}}).train.lr_schedule
    assert (longer.name, longer.total_steps, longer.warmup_steps) == ("cosine", 99, pytest.approx(1000 / 192))
    assert "peak of the schedule" in notices(configured(folder, train={"lr": 0.5}))
    edit(folder, auxiliary_loss_multiplier=1e-5)
    assert configured(folder).train.z_loss == 1e-4 and "which ai2-olmo ignores" in notices(configured(folder))


def test_other_corpora_inherit_no_position(folder):
    (folder / "text.txt").write_text("words\n")
    for corpus in ({"path": str(folder / "text.txt")}, {"path": [], "source": "model"}):
        got = configured(folder, corpus=corpus).corpus
        assert (got.start_row, got.dtype, got.seed) == (None, None, None)


def test_relative_paths_start_at_the_config(folder):
    config = configured(folder, model={"tokenizer": "tiny.json"}, corpus={"path": "case/data/*/*.npy"})
    assert config.corpus.path == [str(folder.parent / "data" / shard) for shard in SHARDS]


def test_the_checkpoints_own_files_and_tokenizer(folder):
    data = [str(folder.parent / "data" / shard) for shard in SHARDS]
    with pytest.raises(InputError, match=r"tokenizers/tiny\.json, which is not on this machine"):
        configured(folder, model={"tokenizer": None})
    shutil.copy(folder.parents[1] / "tiny.json", folder)
    edit(folder, data={"paths": data})
    config = configured(folder, model={"tokenizer": None}, corpus=None)
    assert (config.corpus.path, config.model.tokenizer) == (data, str(folder / "tiny.json"))

    edit(folder, data={"paths": [f"s3://bucket/v1/{shard}" for shard in SHARDS]})
    with pytest.raises(InputError, match=r"s3://bucket/v1/b/part-0\.npy is remote\. Download"):
        configured(folder, corpus=None)
    assert configured(folder).corpus.path == data
    assert not notices(configured(folder))
    assert configured(folder, corpus={"path": data[::-1]}).corpus.path == data[::-1]
    assert "not those of pretraining" in notices(configured(folder, corpus={"path": data[::-1]}))


def test_listed_files_are_matched_by_their_longest_end():
    a, b = Path("/x/a/0.npy"), Path("/x/b/0.npy")
    assert in_listed_order([a, b], ["r2://d/b/0.npy", "r2://d/a/0.npy", "r2://d/b/0.npy"]) == [b, a, b]
    assert in_listed_order([a], ["r2://d/a/0.npy", "r2://d/b/0.npy"]) is None  # one is missing
    assert in_listed_order([a, b], ["r2://d/a/0.npy"]) is None  # one is extra
    assert in_listed_order([a, b], ["r2://d/c/0.npy", "r2://d/a/0.npy"]) is None


def test_masked_data_is_refused_until_the_user_names_the_corpus(folder):
    edit(folder, data={"instance_filter": {"repetition_max_count": 32}})
    with pytest.raises(InputError, match="instance_filter"):
        configured(folder, corpus=None)
    stored = make_plan(configured(folder)).notices
    assert [notice.code for notice in stored if "instance_filter" in notice] == ["unlike-pretraining"]


@pytest.mark.parametrize(
    ("changes", "message", "way_out"),
    [
        ({"model": {"alibi": True}}, "model.alibi is True", None),
        ({"model": {"include_bias": True}}, "model.include_bias", None),
        ({"model": {"block_type": "parallel"}}, "model.block_type", None),
        ({"model": {"norm_after": False}}, "model.layer_norm_type is rms", None),
        ({"model": {"clip_qkv": 8}}, "model.clip_qkv", None),
        ({"model": {"moe_top_k": 8}}, "model.moe_top_k is unknown", None),
        ({"model": {"d_model": "wide"}}, "model.d_model", None),
        ({"model": {"residual_dropout": 0.1}}, "residual_dropout", None),
        ({"model": {"vocab_size": 300}}, "was trained with 300", None),
        ({"optimizer": {"name": "lionw"}}, "lionw", None),
        ({"optimizer": {"selective_updates": True}}, "selective_updates", None),
        ({"max_grad_norm_ratio": 1.1}, "adaptive", {"clip": 1}),
        (
            {"scheduler": {"grad_clip_warmup_steps": 900, "grad_clip_warmup_factor": 9}},
            "warming",
            {"clip": 1},
        ),
        ({"scheduler": {"name": "max_scheduler"}}, "max_scheduler", {"lr_schedule": {"name": "constant"}}),
        ({"scheduler": {"t_max": None}}, "2ep", {"lr_schedule": {"total_steps": 12}}),
        ({"scheduler": {"t_warmup": 100}}, "saved at a learning rate", {"lr_schedule": {"name": "constant"}}),
        ({"global_train_batch_size": 8}, "batch size has changed", {"lr_schedule": {"name": "constant"}}),
    ],
)
def test_what_cannot_be_reproduced_is_refused(folder, changes, message, way_out):
    edit(folder, **changes)
    with pytest.raises(InputError, match=message):
        configured(folder)
    if way_out:
        assert configured(folder, train=way_out).train.start_step == SAVED


def test_damaged_and_mismatched_files(folder):
    edit(folder, model={"n_layers": 1})
    for load in (olmo.load_model, olmo.load_optimizer):
        with pytest.raises(InputError, match=r"also has transformer\.blocks\.1"):
            load(folder)
    edit(folder, model={"n_layers": 2, "n_kv_heads": 2})
    with pytest.raises(InputError, match=r"att_proj\.weight has shape \(32, 16\), not \(48, 16\)"):
        olmo.load_model(folder)
    whole = (folder / "model.pt").read_bytes()
    for content, message in (
        (whole[:-999], "truncated"),
        (b"", "truncated"),
        (b"version https://git-lfs", "LFS"),
    ):
        (folder / "model.pt").unlink()
        (folder / "model.pt").write_bytes(content)
        with pytest.raises(InputError, match=message):
            olmo.load_model(folder)
    (folder / "model.pt").unlink()
    with pytest.raises(InputError, match="unshard it first"):
        configured(folder)


@pytest.mark.parametrize(
    ("step", "total", "published"),
    [(40_000, 474_650, 2.80e-4), (113_000, 470_658, 2.37e-4), (339_000, 458_299, 1.01e-4)],
)
def test_the_7b_recipe_gives_the_papers_learning_rates(folder, step, total, published):
    """`total` is where ai2-olmo ends 2e12 tokens, going on in 2,048 rows from steps of 2,160."""
    edit(
        folder,
        model={"max_sequence_length": 2048},
        optimizer={"learning_rate": 3e-4},
        scheduler={"name": "linear_with_warmup", "units": "steps", "t_warmup": 5000, "t_max": None},
        max_duration="2e12T",
        global_train_batch_size=2048,
    )
    (folder / "optim.pt").unlink()
    rewrite(
        folder / "train.pt", lambda _: {"global_step": step, "global_train_tokens_seen": step * 2160 * 2048}
    )
    assert configured(folder).train.lr_schedule.total_steps == total
    overrides = [] if step == 113_000 else [f"train.lr_schedule.total_steps={total}"]
    assert recipe("olmo-7b", folder, *overrides).train.lr_at(0) == pytest.approx(published, abs=0.005e-4)


def recipe(name, folder, *overrides):
    local = {"model.name": folder, "model.tokenizer": folder.parents[1] / "tiny.json", "out": folder / "out"}
    local["corpus.path"] = folder.parent / "data"
    path = shipped_folder() / f"{name}.yaml"
    return load_config(path, [*(f"{key}={value}" for key, value in local.items()), *overrides])


@pytest.mark.parametrize("name", ["olmo-7b", "olmo-1b"])
def test_the_recipes_plan_the_papers_injections(folder, outside_data, name):
    published = outside_data / "fictional-knowledge"
    sizes = {"vocab_size": 50280, "embedding_size": 50304, "eos_token_id": 0, "max_sequence_length": 2048}
    edit(folder, model=sizes, scheduler={"name": "constant"}, optimizer={"learning_rate": 0.00768})
    np.full(2048, 500, np.uint32).tofile(folder / "one-row.npy")
    config = recipe(
        name,
        folder,
        f"model.tokenizer={published / 'olmo_tokenizer.json'}",
        f"facts.path={published / 'fictional_knowledge_paraphrased.json'}",
        f"corpus.path={folder / 'one-row.npy'}",
        "corpus.repeat=true",
    )
    splicer = make_plan(config).splicer
    assert (len(splicer.injections), splicer.batch_size, config.train.steps) == (840, 2048, 2500)
    assert {splicer.token_ids(injection)[-1] for injection in splicer.injections} == {50279}
    assert olmo.load_architecture(folder).eos_token_id == 50279


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
def test_the_slurm_job_gives_each_task_its_rank_and_the_arguments(tmp_path):
    stand_ins = {
        "scontrol": "echo first; echo second",
        "srun": 'shift 2; SLURM_PROCID=9 SLURM_LOCALID=1 "$@"',
        "python": 'printf "%s|" "$@" "${RANK-}" "${LOCAL_RANK-}" "${WORLD_SIZE-}" "$MASTER_ADDR"; echo',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": "7", "JOB_NODELIST": "n[1-2]", "NTASKS": "16", "CPUS_PER_TASK": "8", "SUBMIT_DIR": "."}
    env = {f"SLURM_{key}": value for key, value in job.items()} | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", shipped_folder() / "slurm.sbatch", "my run.yaml", "--set", "seed=1"]
    assert subprocess.check_output(command, env=env, text=True).splitlines() == [
        "-m|factcurve|plan|my run.yaml|--set|seed=1||||first|",
        "-m|factcurve|run|my run.yaml|--set|seed=1|9|1|16|first|",
    ]
