"""A run's checkpoints: `step-N/`, with `checkpoint.json` and one safetensors file for each parameter.

They hold whole tensors and no pickle, so any engine on any number of ranks can go on from them. A
checkpoint is written under another name and renamed when it is complete. Older ones go once it has been read back.
"""

import functools
import logging
import os
import shutil
import uuid
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.checksums import (
    Damaged,
    advising,
    checksum,
    file_checksum,
    read_checked_json,
    write_checked_json,
    zeroed_block,
)
from factcurve_core.errors import InputError
from factcurve_core.files import flush_to_disk
from factcurve_core.hashes import json_hash
from injection.folder import CHECKPOINTS as CHECKPOINTS
from injection.folder import checkpoint_steps as checkpoint_steps
from injection.training.engine import OptimizerState, ParameterState, TorchEngine

logger = logging.getLogger("factcurve")
FORMAT_VERSION = 2
INDEX = "checkpoint.json"
_REMEDY = "Copy the checkpoint again, or use another step's."


def latest_step(folder: Path, up_to: int | None = None) -> int:
    """Return the step of the latest sound checkpoint, or 0. This reads all of that checkpoint."""
    for step in reversed(checkpoint_steps(folder)):
        if up_to is None or step <= up_to:
            try:
                _Stored(folder, step).verify()
                return step
            except Damaged as error:
                logger.warning(f"{error}, so the checkpoint of step {step} is passed over.")
    return 0


def checkpoint_fingerprint(folder: Path, step: int) -> str | None:
    """Return a hash of a checkpoint's tensors, from its index alone. Format 1 has none."""
    with advising(_REMEDY):
        checksums = _Stored(folder, step).index.get("checksums")
    return json_hash(checksums) if checksums else None


def save_checkpoint(
    folder: Path, step: int, engine: TorchEngine, keep: int, protected: Collection[int] = ()
) -> None:
    """Save a checkpoint, and delete all but the latest `keep` and those of the `protected` steps.

    Ranks share out the writing, so `folder` must be on a file system that all of them see.
    """

    def prepare() -> Path:
        remove_partial(folder)
        path = _unused_path(folder)
        path.mkdir(parents=True)
        return path

    def publish() -> None:
        index = {"step": step, "updates": engine.updates, "parameters": names, "checksums": checksums}
        write_checked_json(scratch / INDEX, FORMAT_VERSION, index)
        if (folder / f"step-{step}").exists():
            _discard(folder, step)
        scratch.rename(folder / f"step-{step}")
        flush_to_disk(folder)
        _verify_saved(folder, step)
        prunable = [other for other in checkpoint_steps(folder) if other <= step and other not in protected]
        for old in prunable[:-keep]:
            _discard(folder, old)

    scratch = collectives.on_first_rank(prepare)
    with suppress(OSError):  # listing a folder makes NFS forget that a name in it did not exist
        os.listdir(folder.parent)
    try:
        names, checksums = _write_parameters(scratch, engine)
        collectives.on_first_rank(publish)
    except OSError:
        shutil.rmtree(scratch, ignore_errors=True)  # on a full disk, give the space back
        raise


def remove_partial(folder: Path) -> None:
    """Delete the half-written and half-deleted checkpoints that a killed process left."""
    for leftover in folder.glob("*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def _unused_path(folder: Path) -> Path:
    """NFS remembers for a minute which folder a name meant, also after a rename. So no name is used twice."""
    return folder / f".{uuid.uuid4().hex}.partial"


def _verify_saved(folder: Path, step: int) -> None:
    try:
        _Stored(folder, step).verify()
    except Damaged as error:
        _discard(folder, step)
        raise InputError(
            f"the checkpoint of step {step} did not read back as it was written: {error}. The older ones are kept. "
            "Check the disk, and that every rank sees the same folder. The same command then resumes."
        ) from error


def _write_parameters(folder: Path, engine: TorchEngine) -> tuple[list[str], list[str]]:
    """Write every nth parameter on each of n ranks, and return the names and checksums of them all.

    Gathering a parameter takes every rank. So each writes in a thread, and holds the others up only when
    its previous file is still unfinished. After a failed write it goes on gathering, and then all ranks fail.
    """
    names, world = [], collectives.world_size()
    writes: list[Future[str]] = []
    with ThreadPoolExecutor(1) as pool:
        for number, (name, tensors) in enumerate(engine.states()):
            names.append(name)
            if number % world == collectives.rank() and not (writes and writes[-1].exception()):
                on_host = {key: tensor.contiguous().cpu() for key, tensor in tensors.items()}
                writes.append(pool.submit(_write_tensors, folder / f"{number}.safetensors", on_host))
    by_rank: list[list[Any]] = collectives.gathered([write.exception() or write.result() for write in writes])
    for results in by_rank:  # a rank's checksums, and last any error that ended its writing
        if results and isinstance(results[-1], BaseException):
            raise results[-1]
    return names, [by_rank[number % world][number // world] for number in range(len(names))]


def _write_tensors(path: Path, tensors: ParameterState) -> str:
    data = safetensors.torch.save(tensors)
    path.write_bytes(data)
    flush_to_disk(path)
    return checksum(data)


def _discard(folder: Path, step: int) -> None:
    """Rename first, so that a kill leaves no half-deleted checkpoint under a valid name."""
    trash = (folder / f"step-{step}").rename(_unused_path(folder))
    shutil.rmtree(trash, ignore_errors=True)  # NFS refuses while a file is open; the next save tries again


def read_checkpoint(folder: Path, step: int, model: nn.Module | None = None) -> OptimizerState:
    """Each parameter's file is checked when it is first read.

    Given the `model` to restore, parameters are read by the names that they have in it, and must have its shapes.
    """
    with advising(_REMEDY):
        stored = _Stored(folder, step)
    shapes = {}
    if model is not None:
        # ZeRO-3 keeps the whole shape of a sharded parameter in `ds_shape`.
        shapes = {name: getattr(p, "ds_shape", p.shape) for name, p in model.named_parameters()}
        stored.rename_parameters(list(shapes))
    checked_file = functools.cache(stored.checked_file)

    def read(name: str) -> ParameterState:
        if name not in stored.numbers:
            raise InputError(f"{stored.path} has no parameter {name}. It was saved from another model.")
        with advising(_REMEDY):
            tensors = safetensors.torch.load_file(checked_file(name))
        if shapes and tensors["weight"].shape != shapes[name]:
            raise InputError(
                f"{stored.path} has another shape of {name}, so it was saved from another model. "
                "Check that model.name still holds the model that the run began with."
            )
        return tensors

    return OptimizerState(stored.index["updates"], read)


class _Stored:
    def __init__(self, folder: Path, step: int) -> None:
        self.path = folder / f"step-{step}"
        self.index = read_checked_json(self.path / INDEX, FORMAT_VERSION, ("step", "updates", "parameters"))
        if self.index["step"] != step:
            raise Damaged(f"{self.path} holds the checkpoint of step {self.index['step']}")
        self.numbers = {name: number for number, name in enumerate(self.index["parameters"])}

    def rename_parameters(self, names: list[str]) -> None:
        """Follow transformers' renamings, such as GPT-NeoX's `embed_out` to `lm_head`, which keep the order."""
        if len(names) != len(self.numbers):
            raise InputError(
                f"{self.path} holds {len(self.numbers)} parameters, but the model has {len(names)}. It was saved "
                "from another model, or with a transformers that builds this one differently."
            )
        gone = self.numbers.keys() - set(names)
        for old, new in zip(self.index["parameters"], names, strict=True):
            if old in gone and new not in self.numbers:
                self.numbers[new] = self.numbers.pop(old)

    def verify(self) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.checked_file, self.numbers))

    def checked_file(self, name: str) -> Path:
        number = self.numbers[name]
        path = self.path / f"{number}.safetensors"
        fault = None
        try:
            if "checksums" in self.index:
                if file_checksum(path) != self.index["checksums"][number]:
                    fault = "its checksum does not match"
            else:  # format 1 shows only a wrong length, a broken header or a lost block
                with safetensors.safe_open(path, "pt"):
                    if zeroed_block(path) is not None:
                        fault = "a block of it is zeroed"
        except FileNotFoundError:
            raise Damaged(f"{path}, which holds {name}, is missing") from None
        except safetensors.SafetensorError as error:
            fault = str(error)
        if fault:
            raise Damaged(f"{path}, which holds {name}, is damaged ({fault})")
        return path
