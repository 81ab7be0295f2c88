"""Saving a run's checkpoint as a transformers model."""

import os
import shutil
from pathlib import Path

from fictional_knowledge.errors import InputError
from injection.checkpoints import checkpoint_steps, read_checkpoint
from injection.config import load_config
from injection.models import load_model, load_tokenizer
from injection.runs import CHECKPOINTS, CONFIG


def export_model(run_folder: str | Path, out: str | Path, step: int | None = None) -> int:
    """Write the model and its tokenizer to the new folder `out`, and return the step that was exported."""
    run_folder, out = Path(run_folder), Path(out).absolute()
    steps = checkpoint_steps(run_folder / CHECKPOINTS)
    if not steps:
        raise InputError(f"{run_folder} holds no checkpoint. Give the `out` folder of a run.")
    step = steps[-1] if step is None else step
    if step not in steps:
        raise InputError(
            f"{run_folder} has no checkpoint at step {step}, only at {', '.join(map(str, steps))}"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and is not overwritten. Choose a new folder.")
    source = load_config(run_folder / CONFIG).model
    model, state = load_model(source), read_checkpoint(run_folder / CHECKPOINTS, step)
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(state.read(name)["weight"])
    scratch = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        model.save_pretrained(scratch)
        load_tokenizer(source).save_pretrained(scratch)
        scratch.replace(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return step
