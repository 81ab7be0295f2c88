"""Pretrains tiny models with the real ai2-olmo package, for the tests to compare against.

Run it with that package's interpreter: `python olmo_reference.py FOLDER`. FOLDER holds tokenizer.json and,
for each case, NAME/job.json with a TrainConfig. Each case gets its checkpoints, and `reference.npz` with the
batch, learning rate, loss and gradient norm of every step, and some logits after step `logits_at`.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(AWS_EC2_METADATA_DISABLED="true", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import numpy as np
import olmo.data.memmap_dataset
import torch
from olmo.config import TrainConfig
from olmo.data import build_train_dataloader
from olmo.model import OLMo
from olmo.optim import build_optimizer, build_scheduler
from olmo.safetensors_util import state_dict_to_safetensors_file
from olmo.train import Trainer
from torch import distributed

# The only changes to the package: it makes S3 clients even for local files, and saves a GPU's random state.
olmo.data.memmap_dataset._get_s3_client = lambda scheme: None
torch.cuda.get_rng_state = lambda: torch.zeros(1, dtype=torch.uint8)


def pretrain(folder, job):
    config = TrainConfig.new(**job["config"])
    torch.manual_seed(0)
    model = OLMo(config.model)
    for parameter in model.parameters():  # gains that differ, so that two swapped norms would show
        if parameter.ndim == 1:
            torch.nn.init.normal_(parameter, 1, 0.2)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = build_optimizer(config, wrapped)
    loader = build_train_dataloader(config)
    record = {"batches": [], "lr": [], "loss": [], "grad_norm": []}

    class Recording(Trainer):
        def train_step(self, batch, **options):
            record["batches"].append(batch["input_ids"].numpy().copy())
            metrics = super().train_step(batch, **options)
            record["lr"].append(optimizer.param_groups[0]["lr"])
            record["loss"].append(metrics["train/CrossEntropyLoss"])
            record["grad_norm"].append(metrics["optim/total_grad_norm"])
            if self.global_step == job["logits_at"]:
                record["logits"] = model(batch["input_ids"][:1]).logits[0, ::6].detach().numpy()
            return metrics

    cpu = torch.device("cpu")
    Recording(config, model, wrapped, optimizer, build_scheduler(config), loader, cpu, evaluators=[]).fit()
    np.savez(folder / "reference.npz", **record)
    if job.get("safetensors"):
        for path in folder.glob("step*-unsharded/*.pt"):
            state = torch.load(path, weights_only=False)
            state_dict_to_safetensors_file(state, path.with_suffix(".safetensors"))
            path.unlink()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    for job_file in sorted(Path(sys.argv[1]).absolute().glob("*/job.json")):
        os.chdir(job_file.parent)  # so that the saved config holds relative paths
        pretrain(job_file.parent, json.loads(job_file.read_text()))
    distributed.destroy_process_group()
