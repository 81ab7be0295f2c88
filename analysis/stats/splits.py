"""Dividing probes into strata. Controls are divided by the same cuts, which cancels regression to the mean."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.text import read_text
from probes.log.types import ProbeLog

MAX_BYTES = 2**28
REMAKE = "Make it with `factcurve facts overlap FACTS --corpus ... --out FILE`, from this run's facts."


@dataclass(frozen=True)
class Strata:
    by: str
    description: str
    masks: dict[str, np.ndarray]  # over the log's probes; the lower stratum comes first


def overlap_file(by: str | Path) -> Path | None:
    """Return the file that `by` names, or None for "initial"."""
    if isinstance(by, str) and by.strip().lower() == "initial":
        return None
    if not Path(by).is_file():
        raise InputError(f"--by {by}: give 'initial', or the file that `factcurve facts overlap --out` wrote")
    return Path(by)


def stratify(log: ProbeLog, by: str | Path) -> list[Strata]:
    path = overlap_file(by)
    if path is None:
        return [_by_initial(log)]
    overlap, counts = _read_overlap(path, log)
    owners = np.array([probe.fact for probe in log.probes])
    per_fact = overlap[np.unique(owners, return_index=True)[1]]
    cut = _median_cut(per_fact)
    if cut is None:
        by_overlap = Strata("overlap", f"Not split: every fact has an overlap of {per_fact[0]:.3g}.", {})
    else:
        description = f"Facts by their n-gram overlap with the corpus: low is at most {cut:.3g}."
        by_overlap = Strata("overlap", description, {"low": overlap <= cut, "high": overlap > cut})
    masks = {"unseen": counts == 0, "seen": counts > 0}
    if all(mask.any() for mask in masks.values()):
        by_count = Strata("target_count", "Probes by whether the corpus holds their target.", masks)
    else:
        share = "every" if masks["seen"].any() else "no"
        by_count = Strata("target_count", f"Not split: the corpus holds {share} target.", {})
    return [by_overlap, by_count]


def _median_cut(values: np.ndarray) -> float | None:
    """The cut that leaves the most equal halves, also when many values are tied."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) < 2:
        return None
    return float(distinct[np.abs(np.cumsum(counts)[:-1] - counts.sum() / 2).argmin()])


def _by_initial(log: ProbeLog) -> Strata:
    initial, kinds = log.logprob[0], np.array([probe.kind for probe in log.probes])
    cuts, words = np.full(len(initial), np.nan), []
    for kind in dict.fromkeys(kinds.tolist()):
        cut = _median_cut(initial[kinds == kind])
        if cut is not None:
            cuts[kinds == kind] = cut
            words.append(f"{cut:.2f} for {kind}")
    if not words:
        return Strata("initial", "Not split: the probes all start from the same log probability.", {})
    description = (
        f"Probes by their log probability at step {log.steps[0]}: low is at most {', '.join(words)}. Low scores "
        "rise and high ones fall by themselves, so read the corrected values, whose controls are split alike."
    )
    return Strata("initial", description, {"low": initial <= cuts, "high": initial > cuts})


def _read_overlap(path: Path, log: ProbeLog) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each probe of the log, its fact's overlap and its target's count."""
    try:
        data = json.loads(read_text(path, MAX_BYTES))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {REMAKE}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be an overlap file. {REMAKE}") from error
    if not isinstance(data, dict) or "format_version" not in data:
        raise InputError(f"{path} is not an overlap file. {REMAKE}")
    if data["format_version"] != 1:
        raise InputError(
            f"{path} has format {data['format_version']!r:.20}, and this factcurve reads 1. {REMAKE}"
        )
    try:
        facts = {_number(entry, "fact", path): entry for entry in data["facts"]}
        targets = {
            (n, t["kind"], _number(t, "index", path)): t for n, f in facts.items() for t in f["targets"]
        }
        if len(facts) < len(data["facts"]):
            raise InputError(f"{path} lists a fact twice. {REMAKE}")
        overlap, counts = [], []
        for probe in log.probes:
            target = targets.get((probe.fact, probe.kind, probe.index))
            place = f"{path} was made for other facts than those of {log.source}: fact {probe.fact}"
            if target is None:
                raise InputError(f"{place} has no {probe.kind} probe {probe.index} in it. {REMAKE}")
            if probe.target and str(target["target"]).strip() != probe.target.strip():
                raise InputError(f"{place} has another target for {probe.kind} probe {probe.index}. {REMAKE}")
            overlap.append(_number(facts[probe.fact], "overlap", path))
            counts.append(_number(target, "count", path))
        for number, passage in enumerate(log.passages):
            digest = hashlib.sha256(passage.encode()).hexdigest()
            if passage and number in facts and str(facts[number]["passage_sha256"]).lower() != digest:
                raise InputError(
                    f"{path} was made for other facts than those of {log.source}: the passage of fact "
                    f"{number} differs. {REMAKE}"
                )
    except (KeyError, TypeError) as error:
        problem = (
            f"the key {error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
        )
        raise InputError(f"{path} is not an overlap file: {problem}. {REMAKE}") from error
    return np.array(overlap), np.array(counts)


def _number(entry: dict[str, Any], key: str, path: Path) -> float:
    value = entry[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise InputError(f"{path}: '{key}' must be a number, 0 or more, not {value!r:.40}. {REMAKE}")
    return value
