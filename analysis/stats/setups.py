"""Which runs are seeds of one set-up, what sets the set-ups apart, and what to warn of when they are compared."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from analysis.stats.run import Analysis
from factcurve_core.errors import InputError
from probes.log.notices import Notice

DESCRIBED = ("model", "revision", "parameters", "first_step", "batch_size", "seq_len")
BEHIND = "passages behind another in their row"
Labelled = Mapping[str, Sequence[Analysis]]  # each set-up's runs


def divide(results: Sequence[Analysis], labels: Sequence[str | None], pool: bool) -> Labelled:
    """Give each set-up the one name by which everything calls it."""
    pools: dict[tuple[str, str], list[Analysis]] = defaultdict(list)
    for number, (result, label) in enumerate(zip(results, labels or [None] * len(results), strict=True)):
        recipe = _recipe(result) if pool else None
        pools[("label", label) if label else ("recipe", recipe or str(number))].append(result)
    labelled, given = {}, {key for how, key in pools if how == "label"}
    names = _names([_home(runs) for runs in pools.values()])
    for number, (((how, key), runs), name) in enumerate(zip(pools.items(), names, strict=True), 1):
        if len(runs) > 1 and _home(runs) == runs[0].source:
            name += f" +{len(runs) - 1}"
        if name in given:
            name += f" ({number})"
        labelled[key if how == "label" else name] = runs
    return labelled


def _home(runs: Sequence[Analysis]) -> str:
    """The path that a set-up is named after: a sweep's folder for its seeds, or else the first log."""
    first = Path(runs[0].source).parent
    if len(runs) > 1 and first.name.startswith("seed-"):
        return str(first.parent)
    return runs[0].source


def hash_of(result: Analysis, what: str) -> str | None:
    return (result.meta.get("hashes") or {}).get(what)


def _corpus(result: Analysis) -> str | None:
    """Older logs hold only a hash that includes the rows' order, and so may differ by the seed alone."""
    return hash_of(result, "corpus_content")


def _recipe(result: Analysis) -> str | None:
    config = {
        key: value for key, value in (result.meta.get("config") or {}).items() if key not in ("seed", "out")
    }
    if not config or result.log is None:
        return None
    content = [hash((result.log.probes, result.log.passages)), _corpus(result), hash_of(result, "weights")]
    return json.dumps([config, content, int(result.log.steps[-1])], sort_keys=True, default=str)


def _names(sources: Sequence[str]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    paths = [Path(source).absolute() for source in sources]
    parts = [(path.parent if path.name == "log.h5" else path).parts for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*path[-depth:])) for path in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{source} ({number})" for number, source in enumerate(sources, 1)]


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from _flatten(item, f"{name}.{key}" if name else str(key))


def _share_behind(run: Analysis) -> str | None:
    placed = [(item.step, item.row) for item in run.log.injections if item.row >= 0] if run.log else []
    return f"{100 * (1 - len(set(placed)) / len(placed)):.3g}%" if placed else None


def differing_settings(labelled: Labelled) -> dict[str, dict[str, Any]]:
    """By setting, then by label. Where a set-up's own runs differ, its value is the list of theirs."""
    all_runs = [run for runs in labelled.values() for run in runs]
    configured = all(run.meta.get("config") for run in all_runs)

    def settings_of(run: Analysis) -> dict[str, Any]:
        if configured:
            settings = dict(_flatten(run.meta["config"]))
            settings.pop("out", None)
        else:
            settings = {key: run.meta.get(key) for key in (*DESCRIBED, "tokens_per_step", "seed")}
        # What no setting shows. It is left out unless every log can tell.
        unseen = {BEHIND: _share_behind, "the corpus's content": lambda run: (_corpus(run) or "")[:8]}
        return settings | {name: read(run) for name, read in unseen.items() if all(map(read, all_runs))}

    by_label = {label: [settings_of(run) for run in runs] for label, runs in labelled.items()}
    keys = dict.fromkeys(key for seeds in by_label.values() for settings in seeds for key in settings)
    differing = {}
    for key in keys:
        row = {}
        for label, seeds in by_label.items():
            values = [settings.get(key) for settings in seeds]
            row[label] = values[0] if _all_equal(values) else values
        if not _all_equal(list(row.values())):
            differing[key] = row
    return differing


def _all_equal(values: list[Any]) -> bool:
    """A set would not do, since a setting may be a list."""
    return values.count(values[0]) == len(values)


def check_pool(label: str, runs: Sequence[Analysis]) -> Iterator[Notice]:
    if len({run.settings.tokens_per_step for run in runs}) > 1:
        raise InputError(f"the runs labelled '{label}' differ in tokens per step, so they cannot be pooled")
    if len(set(map(_corpus, runs)) - {None}) > 1:
        raise InputError(
            f"the runs labelled '{label}' were trained on different corpora, so they are not seeds of one run. "
            "Give each its own label in `factcurve compare`."
        )
    if len({_recipe(run) for run in runs}) > 1:
        yield Notice("unlike-seeds", f"{label}: the pooled runs differ in more than their seed.")
    if len(runs) == 2:
        yield Notice(
            "two-seeds",
            f"{label}: two seeds say little of how seeds differ, so some intervals are very wide.",
        )
    seeds = [run.meta["seed"] for run in runs if "seed" in run.meta]
    if len(set(seeds)) < len(seeds):
        yield Notice(
            "same-seed", f"{label}: some pooled runs share a seed, so they say nothing of how seeds differ."
        )


def mismatches(results: Sequence[Analysis]) -> Iterator[Notice]:
    logs = [result.log for result in results if result.log]
    chosen: dict[tuple[str, str], set[object]] = {
        ("windows", "--window"): {result.settings.window for result in results},
        ("outlier filters", "--iqr-factor"): {result.settings.fence for result in results},
        ("first values of t", "--fit-from"): {result.settings.fit_from for result in results},
        ("spans", "--span"): {log.span for log in logs},
        ("reductions", "--reduce"): {log.reduce for log in logs},
    }
    for (name, option), values in chosen.items():
        if len(values) > 1:
            listed = ", ".join(sorted(map(str, values)))
            yield Notice("unlike-options", f"The runs' {name} differ ({listed}). Give one with {option}.")
    ends = {
        max((g.raw.retention.last_t for g in r.groups if g.raw.retention), default=0) for r in results
    } - {0}
    if len(ends) > 1:
        yield Notice(
            "unlike-fit-ranges",
            f"The decay fits end at different t, from {min(ends)} to {max(ends)}, which by itself changes a decay "
            f"constant. Give --fit-to {min(ends)}.",
        )


def design_warnings(labelled: Labelled, differences: Mapping[str, Mapping[str, Any]]) -> Iterator[Notice]:
    if len(labelled) < 2:
        return
    if BEHIND in differences:
        shares = ", ".join(f"{share} in '{label}'" for label, share in differences[BEHIND].items())
        yield Notice(
            "shared-rows",
            f"The share of passages that stood behind another in their row differs: {shares}. Such a passage is "
            "learned less, so that alone can make the runs differ.",
        )
    single = [label for label, runs in labelled.items() if len(runs) == 1]
    if single:
        yield Notice(
            "one-seed",
            f"{'Every run' if len(single) == len(labelled) else ', '.join(single)}: there is only one seed, so the "
            "intervals cover the choice of facts, but not how runs differ by chance. Pool three seeds or more.",
        )
    logs = [run.log for runs in labelled.values() for run in runs if run.log]
    ends = {int(log.steps[-1]) for log in logs}
    if len(ends) > 1:
        text = f"The runs end at different steps, from {min(ends):,} to {max(ends):,}, and so do their final gains."
        yield Notice("unlike-ends", text)
    if not any(log.meta.get("branch") for log in logs):
        return
    facts = defaultdict(set)  # by seed and arm: the different sets of facts that it holds
    for log in logs:
        for arm in log.arms:
            facts[log.meta.get("seed"), arm.name].add(frozenset(arm.facts))
    unpaired = sorted({name for (_, name), sets in facts.items() if len(sets) > 1})
    if unpaired:
        text = f"These arms hold other facts in some branch, so they are not paired: {', '.join(unpaired)}."
        yield Notice("unpaired-arms", text)


def run_warnings(labelled: Labelled) -> Iterator[Notice]:
    """Each of the runs' own warnings once, with the runs that have it."""
    about: dict[Notice, Counter[str]] = defaultdict(Counter)
    for label, runs in labelled.items():
        for warning in (warning for run in runs for warning in dict.fromkeys(run.warnings)):
            about[warning][label] += 1
    everywhere = {label: len(runs) for label, runs in labelled.items()}
    for warning, counts in about.items():
        names = (
            label if count == everywhere[label] else f"{label} ({count} of {everywhere[label]} runs)"
            for label, count in counts.items()
        )
        # A warning of every run keeps its words, so that a sweep, which has printed it, does not print it again.
        yield (
            warning
            if counts == everywhere
            else Notice(warning.code, f"{', '.join(names)}: {warning}", warning.groups)
        )
