"""From each example's result to each method's, with 95% intervals over examples; and a method's whole log."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from factcurve.studies.folder import StudyFolder
from factcurve.studies.memorize.config import MemorizeConfig
from factcurve.studies.memorize.plan import Unit
from factcurve.studies.memorize.stage import LOG
from factcurve.studies.memorize.units import Outcome
from factcurve.studies.uncertainty import mean_interval
from factcurve_core.errors import InputError
from probes.log.hdf5 import read_hdf5
from probes.log.store import StoredLog, clock_of
from probes.log.writer import LogHeader, LogWriter

FORMAT_VERSION = 1
ValueAndBounds = dict[str, float]  # value, low, high


def share(right: Sequence[bool]) -> ValueAndBounds:
    """The share that is right, with Wilson's interval."""
    low, high = stats.binomtest(int(sum(right)), len(right)).proportion_ci(method="wilson")
    return {"value": sum(right) / len(right), "low": float(low), "high": float(high)}


def paired_difference(right: Sequence[bool], other: Sequence[bool]) -> ValueAndBounds:
    """The difference of two shares of the same examples, with the interval of Agresti and Min (2005)."""
    change, count = np.array(right, int) - np.array(other, int), len(right) + 2
    gained, lost = (change > 0).sum() + 0.5, (change < 0).sum() + 0.5
    centre = (gained - lost) / count
    half = stats.norm.ppf(0.975) * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return {"value": float(change.mean()), "low": max(-1.0, centre - half), "high": min(1.0, centre + half)}


def mean(values: Sequence[float]) -> ValueAndBounds:
    value, low, high = mean_interval(np.array(values))
    return {"value": value, "low": low, "high": high}


def _measured(result: dict[str, list]) -> dict[str, Any]:
    return {
        "examples": len(result["right"]),
        "exact_match": share(result["right"]),
        "logprob": mean(result["logprob"]),
    }


def summarise(config: MemorizeConfig, outcome: Outcome, logs: dict[str, Path]) -> dict[str, Any]:
    """Return what `study memorize --json` prints. Differences are from the first method."""
    reference = outcome.results[next(iter(outcome.methods.values())).name]["stages"][0]["right"]
    methods: list[dict[str, Any]] = []
    warnings = []
    for name, last in outcome.methods.items():
        results = [outcome.results[unit.name] for unit in last.history]
        learned, final = results[0]["stages"][0]["right"], results[-1]["stages"]
        kept = [after for before, after in zip(learned, final[0]["right"], strict=True) if before]
        if not all(learned):
            warnings.append(
                f"'{name}' ended stage 1 with {sum(learned)} of {len(learned)} facts, so not all that it lacks later "
                "was forgotten. Raise that stage's `epochs` or `lr`, or read `retention_of_learned`."
            )
        methods.append(
            {
                "method": name,
                "learned": share(learned),
                "retention": share(final[0]["right"]),
                "retention_of_learned": share(kept) if kept else None,
                "difference": paired_difference(final[0]["right"], reference) if methods else None,
                "logprob": mean(final[0]["logprob"]),
                "new_stage": share(final[-1]["right"]),
                "new_stage_logprob": mean(final[-1]["logprob"]),
                "held_out": share(results[-1]["held_out"]["right"]) if last.held_out else None,
                "stages": [_stage(unit, result) for unit, result in zip(last.history, results, strict=True)],
                "log": str(logs[name]),
            }
        )
    comparisons = [compare(outcome, m.name, other) for m in config.methods for other in m.against]
    return {
        "format_version": FORMAT_VERSION,
        "methods": methods,
        "comparisons": comparisons,
        "warnings": warnings,
    }


def compare(outcome: Outcome, method: str, against: str) -> dict[str, Any]:
    """Return one method's exact match minus another's after the last stage, on stage 1's facts and their probes."""
    own, other = (outcome.results[outcome.methods[name].name] for name in (method, against))
    return {
        "method": method,
        "against": against,
        "retention": paired_difference(own["stages"][0]["right"], other["stages"][0]["right"]),
        "probes": {
            name: paired_difference(found["right"], other["probes"][name]["right"])
            for name, found in own["probes"].items()
        },
    }


def _stage(unit: Unit, result: dict[str, Any]) -> dict[str, Any]:
    rows = {
        "examples": len(unit.items),
        "known": unit.known,
        "replayed": len(unit.replayed),
        "mixed": len(unit.mixed),
    }
    return (
        {"stage": unit.number, "unit": unit.name, **rows}
        | {key: result[key] for key in ("steps", "epochs", "stopped_by")}
        | {"on_stages": [_measured(own) for own in result["stages"]]}
        | {"probes": {name: _measured(own) for name, own in result["probes"].items()}}
        | {"held_out": _measured(result["held_out"]) if unit.held_out else None}
    )


def write_logs(outcome: Outcome, folder: StudyFolder) -> dict[str, Path]:
    """Join each method's stages into one probe log, whose steps run on from stage to stage."""
    paths: dict[str, Path] = {}
    for name, last in outcome.methods.items():
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "method"
        path = folder.out / "logs" / f"{stem}.h5"
        paths[name] = path.with_stem(f"{stem}_{len(paths) + 1}") if path in paths.values() else path
        parts = [folder.path(unit.name) / LOG for unit in last.history]
        if lost := [part for part in parts if not part.exists()]:
            raise InputError(f"{lost[0]} is gone. Delete its folder, and that stage is run again.")
        _join(parts, paths[name], name)
    return paths


def _join(parts: list[Path], out: Path, method: str) -> None:
    datasets: dict[str, list[np.ndarray]] = defaultdict(list)
    ends = [0]
    for part in parts:
        with StoredLog(part) as log:
            for name in log.growing_names():
                clock = clock_of(name, log.clocks)
                rows = log.read(name) + (ends[-1] if name == clock else 0)
                # A later stage's first scores are the last of the stage before it.
                datasets[name].append(rows[1:] if len(ends) > 1 and clock == "steps" else rows)
            ends.append(int(datasets["steps"][-1][-1]))
            names = ("offsets", "token_ids", "straddles", "sentence_tokens")
            tables = {f"probes/{name}": log.file[f"probes/{name}"][()] for name in names}
            meta = {key: value for key, value in log.meta.items() if key not in ("stage", "treatment")}
    first = read_hdf5(parts[0], "target", "mean")
    header = LogHeader(
        first.probes, first.arms, meta | {"method": method, "stage_ends": ends[1:]}, first.passages, tables
    )
    with LogWriter(out) as writer:
        out.unlink(missing_ok=True)
        writer.create(header, {name: np.concatenate(rows) for name, rows in datasets.items()})
        writer.finish()
