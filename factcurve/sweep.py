"""A grid of runs over config keys and seeds."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fictional_knowledge.errors import InputError
from injection.config import RunConfig, load_config
from injection.settings import parse_yaml

MAX_RUNS = 1000


@dataclass(frozen=True)
class Cell:
    label: str  # the same for all seeds of one point of the grid
    config: RunConfig


def expand_grid(
    path: Path, grid: Sequence[str], seeds: Sequence[int], overrides: Sequence[str], out: Path | None
) -> tuple[Path, list[Cell]]:
    """Return the sweep's folder and its runs, seed by seed, so that a sweep cut short has whole seeds."""
    axes = dict(map(_axis, grid))
    if len(axes) < len(grid) or len(set(seeds)) < len(seeds):
        raise InputError("a key of the grid, or a seed, is given twice")
    base = load_config(path, overrides, out=out)
    seeds = seeds or [base.seed]
    if len(seeds) * math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"the sweep is past the limit of {MAX_RUNS:,} runs")
    cells = []
    for seed, values in itertools.product(seeds, itertools.product(*axes.values())):
        point = dict(zip(axes, values, strict=True))
        label = ",".join(f"{key}={_spell(value)}" for key, value in point.items()) or "base"
        settings = [
            *overrides,
            *(f"{key}={json.dumps(value)}" for key, value in point.items()),
            f"seed={seed}",
        ]
        # A folder is named by its values, not by its place in the grid, so a larger grid reuses finished runs.
        folder = base.out / re.sub(r"[^\w.,=+-]+", "_", label)[:200] / f"seed-{seed}"
        cells.append(Cell(label, load_config(path, settings, out=folder)))
    if len({str(cell.config.out).lower() for cell in cells}) < len(cells):
        raise InputError("two points of the grid would share a folder. Remove a repeated value.")
    return base.out, cells


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    key, values = key.strip().lower(), parse_yaml(f"[{listed}]", f"--grid {text}")
    if not key or not values:
        raise InputError(f"--grid {text}: write it as key=value,value, for example train.lr=3e-5,1e-4")
    if key in ("seed", "out"):
        raise InputError(f"--grid {text}: use {'--seeds' if key == 'seed' else '--out'} for that")
    return key, values


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
