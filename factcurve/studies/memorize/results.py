"""From each example's result to each method's, with 95% confidence intervals over facts; and a method's whole log.

A unit's stored result has `right` and `logprob`, one an example, for each stage so far, each probe, and `held_out`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from analysis.report.types import Row
from factcurve.studies.folder import StudyFolder
from factcurve.studies.memorize.config import MemorizeConfig
from factcurve.studies.memorize.data import Item
from factcurve.studies.memorize.plan import Unit
from factcurve.studies.memorize.stage import LOG
from factcurve.studies.memorize.units import Outcome
from factcurve.studies.uncertainty import Interval, difference_interval, mean_interval, share_interval
from factcurve_core.errors import InputError
from probes.log.hdf5 import read_hdf5
from probes.log.store import StoredLog, clock_of
from probes.log.writer import LogHeader, LogWriter

FORMAT_VERSION = 1
ValueAndBounds = dict[str, float]  # value, low, high


def summarise(config: MemorizeConfig, outcome: Outcome, logs: dict[str, Path]) -> Row:
    """Return what `study memorize --json` prints."""
    methods = [_method_summary(outcome, name, logs[name]) for name in outcome.methods]
    comparisons = [compare(outcome, m.name, other) for m in config.methods for other in m.against]
    warnings = []
    for method in methods:
        learned, examples = method["learned"]["value"], method["stages"][0]["examples"]
        if learned < 1:
            warnings.append(
                f"'{method['method']}' ended stage 1 with {learned * examples:.0f} of {examples} examples right, so "
                "not all that it lacks later was forgotten. Raise that stage's `epochs` or `lr`."
            )
    return {
        "format_version": FORMAT_VERSION,
        "methods": methods,
        "comparisons": comparisons,
        "warnings": warnings,
    }


def compare(outcome: Outcome, method: str, against: str) -> Row:
    """Return one method's exact match minus another's after the last stage, on stage 1's facts and their probes."""
    items = outcome.methods[method].history[0].items  # all methods share them
    first = outcome.results[outcome.methods[method].name]
    second = outcome.results[outcome.methods[against].name]

    def difference(scores: Row, other: Row, facts: Sequence[int]) -> ValueAndBounds:
        return _named(difference_interval(scores["right"], other["right"], facts))

    return {
        "method": method,
        "against": against,
        "retention": difference(first["stages"][0], second["stages"][0], fact_numbers(items)),
        "probes": {
            name: difference(scores, second["probes"][name], _probe_facts(items, name))
            for name, scores in first["probes"].items()
        },
    }


def fact_numbers(items: Sequence[Item]) -> list[int]:
    """Return each example's fact. A key and its value, or a question, is a fact of its own."""
    return [place if item.fact is None else item.fact for place, item in enumerate(items)]


def _probe_facts(items: Sequence[Item], probe: str) -> list[int]:
    """Return the fact of each probe of this name, in the order in which they were measured."""
    facts = []
    for item, fact in zip(items, fact_numbers(items), strict=True):
        facts += [fact for name, _ in item.probes if name == probe]
    return facts


def _named(interval: Interval) -> ValueAndBounds:
    return dict(zip(("value", "low", "high"), interval, strict=True))


def _method_summary(outcome: Outcome, name: str, log: Path) -> Row:
    units = outcome.methods[name].history
    stages = [_stage_summary(unit, outcome.results[unit.name]) for unit in units]
    old_facts, new_stage = stages[-1]["on_stages"][0], stages[-1]["on_stages"][-1]
    held_out = stages[-1]["held_out"]

    # Each is (stage 1's examples,).
    facts = np.array(fact_numbers(units[0].items))
    learned = np.array(outcome.results[units[0].name]["stages"][0]["right"], bool)
    retained = np.array(outcome.results[units[-1].name]["stages"][0]["right"], bool)
    retention_of_learned = None
    if learned.any():
        retention_of_learned = _named(share_interval(retained[learned], facts[learned]))

    first_method = next(iter(outcome.methods))
    difference = None
    if name != first_method:
        difference = compare(outcome, name, first_method)["retention"]

    return {
        "method": name,
        "learned": stages[0]["on_stages"][0]["exact_match"],
        "retention": old_facts["exact_match"],
        "retention_of_learned": retention_of_learned,
        "difference": difference,
        "logprob": old_facts["logprob"],
        "new_stage": new_stage["exact_match"],
        "new_stage_logprob": new_stage["logprob"],
        "held_out": held_out["exact_match"] if held_out else None,
        "stages": stages,
        "log": str(log),
    }


def _stage_summary(unit: Unit, result: Row) -> Row:
    first_items = unit.history[0].items
    held_out = None
    if unit.held_out_items:
        held_out = _measures(result["held_out"], fact_numbers(unit.held_out_items))
    return {
        "stage": unit.number,
        "unit": unit.name,
        "examples": len(unit.items),
        "known": unit.known,
        "replayed": len(unit.replayed),
        "mixed": len(unit.mixed),
        "steps": result["steps"],
        "epochs": result["epochs"],
        "stopped_by": result["stopped_by"],
        "on_stages": [
            _measures(scores, fact_numbers(earlier.items))
            for earlier, scores in zip(unit.history, result["stages"], strict=True)
        ],
        "probes": {
            name: _measures(scores, _probe_facts(first_items, name))
            for name, scores in result["probes"].items()
        },
        "held_out": held_out,
    }


def _measures(scores: Row, facts: Sequence[int]) -> Row:
    return {
        "examples": len(facts),
        "facts": len(set(facts)),
        "exact_match": _named(share_interval(scores["right"], facts)),
        "logprob": _named(mean_interval(scores["logprob"], facts)),
    }


def write_logs(outcome: Outcome, folder: StudyFolder) -> dict[str, Path]:
    """Join each method's stages into one probe log, whose steps run on from stage to stage."""
    paths: dict[str, Path] = {}
    for name, last in outcome.methods.items():
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "method"
        path = folder.out / "logs" / f"{stem}.h5"
        if path in paths.values():  # such as `KL 0.3` and `KL 0,3`
            path = path.with_stem(f"{stem}_{len(paths) + 1}")
        paths[name] = path
        parts = [folder.path(unit.name) / LOG for unit in last.history]
        for part in parts:
            if not part.exists():
                raise InputError(f"{part} is gone. Delete its folder, and that stage is run again.")
        _join_logs(parts, path, name)
    return paths


def _join_logs(parts: list[Path], out: Path, method: str) -> None:
    datasets: dict[str, list[np.ndarray]] = defaultdict(list)
    ends = [0]  # the last step of each stage so far
    for part in parts:
        with StoredLog(part) as log:
            for name in log.growing_names():
                clock = clock_of(name, log.clocks)
                rows = log.read(name)
                if name == clock:  # it holds steps, which each stage counts from 0
                    rows = rows + ends[-1]
                if len(ends) > 1 and clock == "steps":
                    rows = rows[1:]  # a later stage's first scores are the last of the stage before it
                datasets[name].append(rows)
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
