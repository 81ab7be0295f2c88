"""Noticing checkpoints that are not what their names say, from their files and hashes of their weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from factcurve_core.checksums import checksum
from factcurve_core.hashes import json_hash
from injection.config import ModelConfig
from injection.models import resolve_model
from probes.log.notices import Notice

Entry = dict[str, Any]  # of a scored checkpoint: its step, name, weights, matrices and files


def files_stamp(model: ModelConfig) -> str | None:
    """Return what changes whenever the checkpoint's files are written, without reading them."""
    folder = Path(model.name)
    if not folder.is_dir():
        resolve_model(model).architecture()  # asks the hub which commit the revision means now
        config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
        return Path(config).parent.name if isinstance(config, str) else None
    files = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file()]
    return json_hash([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files])[:16]


def matrix_hashes(model: nn.Module) -> str:
    """Return a hash of each weight matrix, with spaces between them. Norms and biases often stand still."""
    matrices = (
        parameter.detach().cpu().contiguous() for parameter in model.parameters() if parameter.ndim > 1
    )
    return " ".join(checksum(matrix.view(torch.uint8).numpy().data) for matrix in matrices)  # type: ignore[arg-type]


def _stretches(entries: Sequence[Entry]) -> Iterator[list[tuple[str, list[Entry]]]]:
    """For each matrix, yield its values over training: each a hash, with the checkpoints in a row that have it."""
    hashed = [entry for entry in entries if "matrices" in entry]  # a trace of format 2 may lack them
    hashes = [entry["matrices"].split() for entry in hashed]
    if len(set(map(len, hashes))) != 1:  # different architectures
        return
    for column in zip(*hashes, strict=True):
        groups = itertools.groupby(zip(column, hashed, strict=True), lambda pair: pair[0])
        yield [(value, [entry for _, entry in group]) for value, group in groups]


def mixed_checkpoints(entries: Sequence[Entry]) -> list[Entry]:
    """Return checkpoints that have a matrix in common, bit for bit, although it has other values in between.

    No training does that to a part of a model. A whole model can come back, as a restored best checkpoint does.
    """
    for stretches in _stretches(entries):
        earlier: dict[str, list[Entry]] = {}
        for value, holders in stretches:
            if value in earlier and earlier[value][-1]["weights"] != holders[0]["weights"]:
                return [*earlier[value], *holders]
            earlier[value] = holders
    return []


def shared_matrices_warning(entries: Sequence[Entry]) -> Notice | None:
    """Between neighbours, a matrix that stands still may be another checkpoint's shard, or only frozen for a time."""
    for stretches in _stretches(entries):
        if len(stretches) == 1:  # frozen throughout, as under LoRA
            continue
        for _, holders in stretches:
            for before, after in itertools.pairwise(holders):
                if before["weights"] != after["weights"]:
                    return Notice(
                        "shared-matrices",
                        f"{before['name']} and {after['name']} differ, but have some matrices in common, bit for "
                        "bit, that change at other steps. Unless training froze them there, one checkpoint holds "
                        "part of the other.",
                    )
    return None


def same_weights_warnings(entries: Sequence[Entry]) -> list[Notice]:
    by_weights = defaultdict(list)
    for entry in entries:
        by_weights[entry["weights"]].append(entry["name"])
    return [
        Notice(
            "same-weights",
            f"{' and '.join(names)} hold the same weights, so no change between them can show. Check that they are "
            "the checkpoints that their names say.",
        )
        for names in by_weights.values()
        if len(names) > 1
    ]
