"""Tiny pretraining jobs for the real ai2-olmo package, and the checks that a run goes on as they did.

`python -m tests.injection.olmo_cases OLMO_PYTHON` makes tests/fixtures/olmo again.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from fictional_knowledge import save_facts
from tests.tiny import tiny_facts, tiny_tokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "olmo"
SAVED, STEPS, ROWS, LENGTH = 4, 8, 4, 48  # the step that is resumed, of how many, and a batch's shape
SHARDS = {"b/part-0.npy": 9 * LENGTH + 7, "a/part-0.npy": 11 * LENGTH, "a/part-1.npy": 6 * LENGTH + 47}
OLMO = {
    "d_model": 16,
    "n_heads": 2,
    "n_layers": 2,
    "mlp_ratio": 2,
    "rope": True,
    "include_bias": False,
    "layer_norm_with_affine": False,
    "attention_dropout": 0,
    "residual_dropout": 0,
    "embedding_dropout": 0,
    "max_sequence_length": LENGTH,
    "vocab_size": len(tiny_tokenizer()),
    "embedding_size": 384,
    "eos_token_id": 7,  # not the tokenizer's own
    "pad_token_id": 1,
    "init_device": "cpu",
    "init_std": 0.3,
}
OLMO_2 = OLMO | {
    "norm_after": True,
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "layer_norm_eps": 1e-6,
    "attention_layer_norm": True,
    "rope_theta": 500_000,
    "n_kv_heads": 1,
}
ADAMW = {"name": "adamw", "learning_rate": 0.01, "weight_decay": 0.3}
# An epoch has 6 steps, so every case goes on into the next one, except "late", which is saved in it.
CASES = {
    "olmo": {
        "model": OLMO | {"weight_tying": False, "clip_qkv": 1.5},
        "scheduler": {"name": "linear_with_warmup", "t_warmup": 2},
        "max_duration": "2.2e3T",
    },
    "olmo2": {
        "model": OLMO_2,
        "optimizer": ADAMW | {"eps": 1e-8, "decay_norm_and_bias": True, "betas": [0.8, 0.9]},
        "scheduler": {"units": "tokens", "t_warmup": 1000, "t_max": 2100, "warmup_min_lr": 0},
        "max_duration": "2ep",
        "softmax_auxiliary_loss": True,
        "auxiliary_loss_multiplier": 0.02,  # which ai2-olmo ignores
        "data": {"memmap_dtype": "uint32", "seed": 11},
    },
    "grouped": {
        "model": OLMO | {"n_layers": 4, "block_group_size": 2, "multi_query_attention": True},
        "optimizer": ADAMW | {"decay_embeddings": True},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": 6},
        "max_grad_norm": None,
    },
    "late": {
        "model": OLMO_2 | {"weight_tying": False, "n_kv_heads": None, "mlp_hidden_size": 24},
        "scheduler": {"t_warmup": 1, "alpha_f": 0.3},
        "global_train_batch_size": 2 * ROWS,
        "max_duration": 9,
    },
}


def pretrain(folder, python, names=CASES):
    for name in names:
        case = folder / name
        config = {
            "seed": 5,
            "optimizer": ADAMW,
            "tokenizer": {"identifier": "tokenizers/tiny.json"},
            "global_train_batch_size": ROWS,
            "device_train_microbatch_size": 3,
            "max_duration": 12,
            "stop_at": STEPS,
            "max_grad_norm": 0.5,
            "precision": "fp32",
            "distributed_strategy": "ddp",
            "save_interval_unsharded": 1,
            "save_folder": ".",
            "gen1_gc_interval": None,
        } | CASES[name]
        config["device_train_batch_size"] = config["global_train_batch_size"]
        config["data"] = {"paths": [f"data/{s}" for s in SHARDS], "drop_last": True} | config.get("data", {})
        rng = np.random.default_rng(0)
        for shard, count in SHARDS.items():
            (case / "data" / shard).parent.mkdir(parents=True, exist_ok=True)
            ids = rng.integers(0, OLMO["vocab_size"], count)
            ids[::9] = 1  # the padding id, whose embedding OLMo trains like any other
            ids.astype(config["data"].get("memmap_dtype", "uint16")).tofile(case / "data" / shard)
        job = {"config": config, "logits_at": SAVED, "safetensors": name == "late"}
        (case / "job.json").write_text(json.dumps(job))
    script = Path(__file__).with_name("olmo_reference.py")
    done = subprocess.run([python, script, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def write_config(folder, case, **sections):
    """Write a run that leaves out all it can. Its one injection comes after its last step."""
    save_facts(tiny_facts(2), folder / "facts.json")
    tiny_tokenizer().backend_tokenizer.save(str(folder / "tiny.json"))
    config = {
        "out": "out",
        "model": {"name": str(case / f"step{SAVED}-unsharded"), "tokenizer": str(folder / "tiny.json")},
        "facts": {"path": "facts.json"},
        "corpus": {"path": str(case / "data"), "repeat": True},
        "train": {"steps": STEPS - SAVED, "checkpoint_every": 1, "keep_checkpoints": 9, "device": "cpu"},
        "schedule": [{"regime": "once", "facts": 0, "start": 99}],
    }
    for key, value in sections.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    (folder / "run.yaml").write_text(yaml.safe_dump({k: v for k, v in config.items() if v is not None}))
    return folder / "run.yaml"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pretrain(Path(scratch), sys.argv[1], ["olmo2"])
        made, after = Path(scratch) / "olmo2", f"step{SAVED + 1}-unsharded"
        shutil.rmtree(FIXTURE, ignore_errors=True)
        for part in ("data", f"step{SAVED}-unsharded"):
            shutil.copytree(made / part, FIXTURE / part)
        shutil.copytree(made / after, FIXTURE / after, ignore=shutil.ignore_patterns("optim.pt", "train.pt"))
        shutil.copy(made / "reference.npz", FIXTURE)
