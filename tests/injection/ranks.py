"""What each rank of the DeepSpeed tests runs: several jobs in one launch, to start up only once."""

import gc
import json
import os
import sys
from contextlib import redirect_stdout
from unittest import mock

import torch

from factcurve.cli.doctor import doctor
from injection import Measurement, load_config, run
from injection.models import resolve_model
from injection.training.batch import Batch
from injection.training.deepspeed import import_deepspeed
from injection.training.engine import Regulariser
from injection.training.hooks import Checkpointing
from injection.training.launch import joined_job, make_engine
from tests.measures import MEASUREMENTS


def sums(model):
    return [parameter.double().sum().item() for parameter in model.parameters() if parameter.ndim > 1]


def train(config):
    run(config, measurements=[*MEASUREMENTS, Measurement("sums", sums, every=3)])


class Uneven(Regulariser):
    """Gives the embedding of an unused token a gradient of 1 in the first micro-batch, and 3/1024 in each other."""

    def __init__(self, model):
        self.embedding, self.sizes = model.get_input_embeddings(), iter([1, *[3 / 1024] * 3])

    def penalty(self, batch):
        return self.embedding(torch.tensor([9]))[0, 0].float() * next(self.sizes) * 8  # 16 targets on 2 ranks

    def before_update(self, lr):
        weight = self.embedding.weight
        own, weight.grad = weight.grad, None  # at stage 1 this rank's own, not the sum that DeepSpeed keeps
        self.gradient = sys.modules["deepspeed"].utils.safe_get_full_grad(weight)[9, 0].item()
        weight.grad = own


def inspect(config):
    """Look inside the engine, for what no log shows."""
    with joined_job(config) as device:
        deepspeed, model, found = import_deepspeed(device), resolve_model(config.model).load(), {}

        def initialize(real=deepspeed.initialize, **arguments):
            found["handed to DeepSpeed"] = sorted({str(parameter.dtype) for parameter in model.parameters()})
            return real(**arguments)

        with mock.patch.object(deepspeed, "initialize", initialize):
            engine = make_engine(config, model, device, None)
    groups = engine._engine.data_parallel_group, torch.distributed.group.WORLD
    found["timeouts"] = sorted({group._get_backend(device).options._timeout.seconds for group in groups})
    found["any parameter is whole"] = any(parameter.numel() for parameter in model.parameters())
    engine.regulariser = Uneven(model)
    engine.step(Batch(torch.ones((4, 3), dtype=torch.int64)), 0.0)
    found["gradient"] = engine.regulariser.gradient
    layers, exact = model.gpt_neox.layers, found.setdefault("layers in float32 while each runs", [])
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: exact.append([next(other.parameters()).dtype == torch.float32 for other in layers])
        )
    with engine.scoring(), torch.no_grad():
        model(torch.ones((1, 3), dtype=torch.int64))
    if os.environ["RANK"] == "0":
        config.out.with_suffix(".json").write_text(json.dumps(found))


if __name__ == "__main__":
    import_deepspeed(torch.device("cpu"))
    for kind, path, overrides in json.loads(sys.argv[1]):
        gc.collect()
        gc.freeze()  # DeepSpeed collects many times as it starts, which would take most of the time
        config = load_config(path, overrides)
        if kind == "doctor":
            with open(config.out.with_suffix(".json"), "a") as file, redirect_stdout(file):
                doctor(path, overrides, as_json=True)
        elif kind == "inspect":
            inspect(config)
        else:
            if kind == "fail" and os.environ["RANK"] == "1":
                Checkpointing.checkpoint = lambda *_: 1 / 0
            train(config)
