"""A grid of runs over config keys and seeds."""

import itertools
import json
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis import Settings, analyze, compare
from analysis.report.builders import check_comparison_folder, comparison_report
from analysis.report.types import Report
from factcurve_core.errors import InputError
from factcurve_core.settings import parse_yaml
from injection.config import RunConfig
from injection.config_file import load_config
from injection.folder import LOG
from injection.resuming import with_settings_of
from probes import read_log

logger = logging.getLogger("factcurve")
MAX_RUNS = 1000
COMPARISON = "comparison"  # the folder of a sweep's report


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
    # With the grid's first point, which may hold a required key such as branch.step.
    first_point = {key: values[0] for key, values in axes.items()}
    base = load_config(path, [*overrides, *_as_overrides(first_point)], out=out)
    seeds = seeds or [base.seed]
    if len(seeds) * math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"the sweep is past the limit of {MAX_RUNS:,} runs")
    cells = []
    for seed, values in itertools.product(seeds, itertools.product(*axes.values())):
        point = dict(zip(axes, values, strict=True))
        label = ",".join(f"{key}={_spell(value)}" for key, value in point.items()) or "base"
        settings = [*overrides, *_as_overrides(point), f"seed={seed}"]
        # A folder is named by its values, not by its place in the grid, so a larger grid reuses finished runs.
        folder = base.out / re.sub(r"[^\w.,=+-]+", "_", label)[:200] / f"seed-{seed}"
        cells.append(Cell(label, _like_stored_runs(load_config(path, settings, out=folder))))
    if len({str(cell.config.out).lower() for cell in cells}) < len(cells):
        raise InputError("two points of the grid would share a folder. Remove a repeated value.")
    if len({cell.config.analysis.measure for cell in cells}) > 1:
        raise InputError(
            "--grid: a comparison is in one measure, so analysis.measure cannot vary. "
            "For another, give the finished runs to `factcurve compare --measure`."
        )
    return base.out, cells


def _like_stored_runs(config: RunConfig) -> RunConfig:
    """A run that joins a stored sweep is compared with its runs, so it gets the defaults that they began with."""
    point = config.out.parent
    logs = sorted(point.glob(f"seed-*/{LOG}")) or sorted(point.parent.glob(f"*/seed-*/{LOG}"))
    if not logs or (config.out / LOG).exists():
        return config
    return with_settings_of(logs[0].parent, config)


def run_sweep(folder: Path, cells: Sequence[Cell]) -> Report:
    """Check every run, make those that have not finished, and compare them."""
    from factcurve.planning import analysis_warnings  # only now, as they bring in torch
    from injection.plan import make_plan
    from injection.runs import run

    check_comparison_folder(folder / COMPARISON)
    warnings: list[str] = []
    for cell in cells:  # so that a mistake in the last run does not wait for all the others
        try:
            warnings += analysis_warnings(make_plan(cell.config))
        except InputError as error:
            raise InputError(f"{cell.label}, seed {cell.config.seed}: {error}") from error
    for warning in dict.fromkeys(warnings):
        logger.warning(warning)
    results = []
    for number, cell in enumerate(cells, 1):
        logger.info(f"Run {number} of {len(cells)}: {cell.label}, seed {cell.config.seed}")
        settings = Settings(**cell.config.analysis.model_dump())
        results.append(analyze(read_log(run(cell.config), tokens=False), settings))
    return comparison_report(compare(results, [cell.label for cell in cells]))


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    key, values = key.strip().lower(), parse_yaml(f"[{listed}]", f"--grid {text}")
    if not key or not values:
        raise InputError(f"--grid {text}: write it as key=value,value, for example train.lr=3e-5,1e-4")
    if key in ("seed", "out"):
        raise InputError(f"--grid {text}: use {'--seeds' if key == 'seed' else '--out'} for that")
    return key, values


def _as_overrides(point: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in point.items()]


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
