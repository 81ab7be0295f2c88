"""Runs that are copied, half lost, or were begun under other conventions."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from tokenizers import processors

from factcurve.sweep import expand_grid
from factcurve_core.checksums import read_checked_json, write_checked_json
from fictional_knowledge import InputError
from injection import Measurement, load_config, run
from injection.config import named_model
from injection.folder import checkpoint_steps
from injection.models import resolve_model
from injection.plan import make_plan
from injection.training import checkpoints
from probes import read_log
from tests.logs import assert_same_log
from tests.tiny import EOS, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[1] / "fixtures/run-v1"
OLD_KEYS = {"probe": ("foils", "joint", "precision"), "train": ("start_token", "auxiliary_loss")}


def test_a_copied_folders_own_config_means_the_copy(tmp_path):
    run(load_config(write_run(tmp_path), ["train.steps=2"]))
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    run(load_config(tmp_path / "copy/config.resolved.yaml", ["train.steps=3"]))
    assert [read_log(tmp_path / name).steps[-1] for name in ("out", "copy")] == [2, 3]
    own = FIXTURE / "out/config.resolved.yaml"  # it names the folder in which it was written
    shutil.copytree(own.parent, tmp_path / "old")
    moved = [f"model.name={tmp_path / 'model'}", "train.auxiliary_loss=false"]
    assert load_config(tmp_path / "old" / own.name, moved).out == tmp_path / "old"
    assert (
        load_config(tmp_path / "old" / own.name, [*moved, f"out={tmp_path / 'new'}"]).out == tmp_path / "new"
    )


def test_a_lost_journal_is_named_before_anything_is_trained_again(tmp_path):
    calls, config = iter(range(99)), load_config(write_run(tmp_path))
    with pytest.raises(ZeroDivisionError):
        run(config, measurements=[Measurement("dies", lambda _: 1 / (next(calls) - 5))])
    (tmp_path / "out/log.h5.journal").rename(tmp_path / "journal")
    before = (tmp_path / "out/log.h5").read_bytes()
    with pytest.raises(InputError, match=r"log\.h5\.journal"):
        run(config)
    assert (tmp_path / "out/log.h5").read_bytes() == before
    (tmp_path / "journal").rename(tmp_path / "out/log.h5.journal")
    assert read_log(run(config)).steps[-1] == 8


def test_a_run_killed_after_its_last_checkpoint_clears_what_it_was_deleting(tmp_path, monkeypatch):
    config = load_config(write_run(tmp_path), ["train.steps=2"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("injection.training.hooks.Logging.end", lambda *_: 1 / 0)
        run(config)
    (tmp_path / "out/checkpoints/.old.partial").mkdir()
    run(config)
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-2"]


def test_a_damaged_last_checkpoint_is_trained_again_from_the_one_before(tmp_path):
    path = write_run(tmp_path)
    run(load_config(path, ["train.steps=5"]))
    with open(tmp_path / "out/checkpoints/step-5/0.safetensors", "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    assert_same_log(run(load_config(path)), run(load_config(path, out=tmp_path / "whole")))


def test_a_run_begun_under_the_old_conventions_goes_on_under_them(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("factcurve.cli.training._report", lambda *_: None)
    path = write_run(
        tmp_path,
        "mixtral",
        train={"precision": "bf16", "steps": 5},
        architecture_settings={
            "num_key_value_heads": 2,
            "num_local_experts": 3,
            "output_router_logits": True,
        },
    )
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{EOS} $A", special_tokens=[(EOS, 0)]
    )
    tokenizer.save_pretrained(tmp_path / "model")
    assert make_plan(load_config(path)).batch(0)[0, 0] == 0
    old = [
        "probe={foils: 0, joint: space, precision: bf16}",
        "train.start_token=false",
        "train.auxiliary_loss=false",
    ]
    whole = run(load_config(path, old, out=tmp_path / "whole"))
    with h5py.File(run(load_config(path, [*old, "train.steps=2"])), "r+") as file:  # as format 1 described it
        meta = json.loads(file.attrs["meta"])
        for section, key in ((section, key) for section, keys in OLD_KEYS.items() for key in keys):
            del meta["config"][section][key]
            meta["identity"].pop(f"{section}.{key}", None)
        file.attrs["meta"] = json.dumps(meta)
    with pytest.raises(InputError, match=r"probe.precision \(was .bf16., now .float32.\)"):
        load_config(path, ["probe.precision=float32"])
    for steps in (3, 5):
        said = cli("run", path, "--set", f"train.steps={steps}").err
        assert all(f"{section}.{key}" in said for section, keys in OLD_KEYS.items() for key in keys)
    assert_same_log(tmp_path / "out/log.h5", whole)
    assert not np.array_equal(
        read_log(run(load_config(path, out=tmp_path / "new"))).train["loss"], read_log(whole).train["loss"]
    )


def test_the_stored_run_its_branches_and_its_sweep_go_on_with_a_space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "run.yaml"
    shutil.copytree(tmp_path / "out", tmp_path / "sweep/train.lr=0.003/seed-0")
    _, cells = expand_grid(path, ["train.lr=0.003,0.001"], [0, 1], [], tmp_path / "sweep")
    assert [(cell.config.probe.joint, cell.config.probe.foils) for cell in cells] == [("space", 0)] * 4
    assert load_config(path, out=tmp_path / "new").probe.joint == "auto"
    for override, key in [
        ("probe.joint=auto", "probe.joint"),
        ("probe.replies.every=2", "probe.replies"),
        ("facts.watch=facts.json", "facts.watch"),
    ]:
        with pytest.raises(InputError, match=rf"{key} \(was"):
            run(load_config(path, [override, "train.steps=3"]))
    branch = load_config(path, ["branch={run: out, step: 2}", "train.steps=3"], out=tmp_path / "branch")
    for config in (branch, load_config(path, ["train.steps=3"])):
        assert read_log(run(config)).meta["identity"]["probe.joint"] == "space"
    assert_same_log(tmp_path / "branch/log.h5", tmp_path / "out/log.h5")


def test_a_checkpoint_opens_after_transformers_has_renamed_its_parameters(tmp_path):
    for name in ("same", "renamed"):
        shutil.copytree(FIXTURE, tmp_path / name)
    file = tmp_path / "renamed/out/checkpoints/step-2/checkpoint.json"
    file.write_text(file.read_text().replace("embed_tokens", "embed_in").replace("self_attn", "attention"))
    # The second update shows Adam's moments too.
    logs = [run(load_config(tmp_path / name / "run.yaml", ["train.steps=4"])) for name in ("same", "renamed")]
    assert_same_log(*logs)
    models = [
        resolve_model(named_model(str(tmp_path / name / "out/checkpoints/step-2"))).load()
        for name in ("same", "renamed")
    ]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)

    file = tmp_path / "renamed/out/checkpoints/step-4/checkpoint.json"
    index = read_checked_json(file, 2, ())
    names = index["parameters"]
    write_checked_json(file, 2, index | {"parameters": [names[1], "unknown", *names[2:]]})
    with pytest.raises(InputError, match="another model"):
        resolve_model(named_model(str(tmp_path / "renamed/out"))).load()


def test_extending_keeps_the_checkpoints_that_a_run_ended_with(tmp_path):
    path = write_run(tmp_path, train={"checkpoint_every": 1})
    run(load_config(path, ["train.steps=3"]))
    longer, calls = load_config(path), iter(range(99))
    assert make_plan(longer).costs.checkpoints_kept == [2, 3, 7, 8]
    with pytest.raises(ZeroDivisionError):
        run(longer, measurements=[Measurement("dies", lambda _: 1 / (next(calls) - 2))])
    run(longer)
    assert checkpoint_steps(tmp_path / "out/checkpoints") == [2, 3, 7, 8]


def test_a_checkpoint_that_does_not_read_back_costs_no_older_one(tmp_path, monkeypatch):
    path, write, folders = write_run(tmp_path), checkpoints._write_tensors, []

    def lose_the_third(file, tensors):
        if file.parent not in folders:
            folders.append(file.parent)
        checksum = write(file, tensors)
        if len(folders) == 3:  # which also shows that no scratch folder's name is used twice
            file.write_bytes(bytes(file.stat().st_size))
        return checksum

    monkeypatch.setattr(checkpoints, "_write_tensors", lose_the_third)
    with pytest.raises(InputError, match="step 8 did not read back"):
        run(load_config(path, ["train.keep_checkpoints=1"]))
    assert checkpoint_steps(tmp_path / "out/checkpoints") == [6]
    assert read_log(run(load_config(path))).steps[-1] == 8
    assert checkpoint_steps(tmp_path / "out/checkpoints") == [8]  # the stored keep_checkpoints holds
