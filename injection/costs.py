"""What a run will take of memory and disk, against what this machine has."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from factcurve_core.cache import cache_folder
from factcurve_core.errors import InputError
from injection.config import RunConfig
from injection.folder import CHECKPOINTS, LOG, checkpoint_steps, protected_steps, stored_meta
from injection.memory import Memory, count_parameters, device_memory, empty_model
from probes.log.notices import Notice
from probes.log.store import journal_path

_CHECKPOINT_BYTES = 12  # a parameter: its weight and Adam's two moments, in float32


@dataclass(frozen=True)
class Disk:
    """One file system that the run writes to. The sizes are bytes."""

    folder: Path
    uses: dict[str, int]  # by purpose, at the most
    written: int  # the part of them that is there already
    free: int

    @property
    def needed(self) -> int:
        return max(0, sum(self.uses.values()) - self.written)


@dataclass(frozen=True)
class Costs:
    """Sizes are bytes. Those that depend on the model are None if its architecture does not give them."""

    parameters: int | None
    device: str  # "cpu" or "cuda"
    ranks: int
    memory: Memory | None  # of one rank
    device_memory: int | None  # that one rank can have on this machine; None where the device is absent
    checkpoint_size: int | None
    checkpoints_saved: int  # from now on
    checkpoints_kept: list[int]  # their steps, once the run has ended
    disks: list[Disk]
    passes: float | None  # over the corpus; None where it is sampled

    @property
    def warnings(self) -> list[str]:
        warnings = []
        for disk in self.disks:
            if disk.needed > disk.free:
                remedy = "set FACTCURVE_CACHE"
                if "log" in disk.uses:
                    remedy = "lower train.keep_checkpoints or move `out`"
                warnings.append(
                    f"The run needs {decimal(disk.needed)} more of the disk that holds {disk.folder}, which has "
                    f"{decimal(disk.free)} free ({describe_sizes(disk.uses)}). Free some space, or {remedy}."
                )
        if self.memory and self.device_memory and self.memory.peak > self.device_memory:
            warnings.append(
                f"Training needs about {decimal(self.memory.peak)} of memory on each device, and this machine's "
                f"{'GPU' if self.device == 'cuda' else 'CPU'} has {decimal(self.device_memory)}. Lower "
                "train.micro_batch_size, set train.activation_checkpointing, or use more GPUs with ZeRO stage 3."
            )
        return warnings


def describe_sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {decimal(size)}" for name, size in sizes.items() if size)


def describe_passes(passes: float) -> str:
    return f"{passes:,.0f}" if passes >= 100 else f"{passes:.3g}"


def repeated_corpus_warning(passes: float | None) -> Notice | None:
    if passes is None or round(passes, 9) <= 1:
        return None
    return Notice(
        "repeated-corpus",
        f"The run makes {describe_passes(passes)} passes over its corpus. A model learns repeated "
        "text by heart, and then forgets facts at another rate than on new text. Add text.",
    )


def estimate_costs(
    config: RunConfig, architecture: Any, log_size: int, passes: float | None, ranks: int | None = None
) -> Costs:
    """`log_size` is that of the finished log. `ranks` defaults to the launcher's, or to the GPUs here.

    If `architecture` is None, the sizes that depend on the model are left out.
    """
    train, ranks = config.train, _ranks(config, ranks)
    gpu = train.device == "cuda" or (train.device == "auto" and torch.cuda.is_available())
    parameters, memory = _model_sizes(config, architecture, ranks, gpu)
    size = _CHECKPOINT_BYTES * (parameters or 0)

    present = [step for step in checkpoint_steps(config.out / CHECKPOINTS) if step <= train.steps]
    start, every = max(present, default=config.branch_step), train.checkpoint_every
    periodic = range(start // every * every + every, train.steps, every)
    saved = len(periodic)
    if start < train.steps:  # the last step is always saved
        saved += 1
    keep = train.keep_checkpoints
    kept, held = present, len(present)
    if saved:
        protected = protected_steps(config.out)
        prunable = [step for step in present if step not in protected]
        kept = protected + [*prunable, *periodic[-keep:], train.steps][-keep:]
        # The oldest checkpoint goes only once the new one is whole, and so does the log's old file.
        held = len(protected) + max(min(len(prunable) + saved, keep + 1), len(prunable) + 1)
    log = config.out / LOG
    logged = sum(path.stat().st_size for path in (log, journal_path(log)) if path.is_file())
    uses = {
        "checkpoints": held * size,
        "log": 2 * log_size if saved else logged,
    }
    return Costs(
        parameters=parameters,
        device="cuda" if gpu else "cpu",
        ranks=ranks,
        memory=memory,
        device_memory=_capacity(gpu),
        checkpoint_size=size or None,
        checkpoints_saved=saved,
        checkpoints_kept=kept,
        disks=_disks(config.out, uses, len(present) * size + logged, _sampled_bytes(config)),
        passes=passes,
    )


def _model_sizes(
    config: RunConfig, architecture: Any, ranks: int, gpu: bool
) -> tuple[int | None, Memory | None]:
    """Return the count of parameters and one rank's memory, where the architecture gives them."""
    if architecture is None:
        return None, None
    try:
        model = empty_model(architecture)
        return count_parameters(model), device_memory(config, model, ranks, gpu)
    except InputError:
        raise
    except (ValueError, AttributeError, RuntimeError):
        return None, None  # a text part that cannot be built alone, or unlike layers


def _ranks(config: RunConfig, asked: int | None) -> int:
    rows = config.train.batch_size
    if config.engine.name == "torch":
        if asked not in (None, 1):
            raise InputError(f"the torch engine uses one process, not {asked}. Set engine.name=deepspeed.")
        return 1
    if asked and rows % asked:
        raise InputError(f"train.batch_size ({rows}) must be a multiple of the {asked} ranks")
    return asked or int(os.environ.get("WORLD_SIZE", math.gcd(torch.cuda.device_count() or 1, rows)))


def _capacity(gpu: bool) -> int | None:
    if gpu:
        return torch.cuda.get_device_properties(0).total_memory if torch.cuda.device_count() else None
    if not hasattr(os, "sysconf"):  # Windows
        return None
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )


def _sampled_bytes(config: RunConfig) -> int:
    """A corpus of files is in the cache once it is planned. A sampled one is made whole before the log begins."""
    if config.corpus.source == "files":
        return 0
    train, begun = config.train, stored_meta(config.out)
    first = config.branch.step if config.branch else -train.warm_moments
    done = begun["config"]["train"]["steps"] if begun else first
    return 4 * max(0, train.steps - done) * train.batch_size * train.seq_len


def _disks(out: Path, uses: dict[str, int], written: int, cache: int) -> list[Disk]:
    home, cache_home = (
        next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        for path in (out, cache_folder().absolute())
    )
    sampled, free = {"sampled corpus": cache}, shutil.disk_usage(home).free
    if not cache or home.stat().st_dev == cache_home.stat().st_dev:
        return [Disk(out, uses | sampled, written, free)]
    return [
        Disk(out, uses, written, free),
        Disk(cache_folder(), sampled, 0, shutil.disk_usage(cache_home).free),
    ]
