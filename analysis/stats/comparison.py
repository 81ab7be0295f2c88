"""Runs side by side, with the seeds of one set-up pooled."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from analysis.stats.bootstrap import average, difference
from analysis.stats.decay import x_intercept
from analysis.stats.pooling import pool_estimates, seed_stream
from analysis.stats.prepared import PreparedLog, is_per_token
from analysis.stats.ranking import contests, rank
from analysis.stats.results import CONTRASTED, Analysis, Contrast, Estimate, Group, Ranking
from analysis.stats.summary import final_gains, outcomes
from factcurve_core.errors import InputError

SIDES = ("", "corrected_")
AVERAGED = (
    "control_effectivity",
    *(s + m for s in SIDES for m in ("effectivity", "decay_constant", "intercept")),
    "final_gain",
    "peak_gain",
    "lost",
)
DESCRIBED = ("model", "revision", "parameters", "first_step", "batch_size", "seq_len")


@dataclass(frozen=True)
class Setup:
    """One run, or several that differ only in seed."""

    label: str
    sources: tuple[str, ...]
    seeds: tuple[int | None, ...]
    description: dict[str, Any]  # model, size, stage and batch, as far as the logs say


@dataclass(frozen=True)
class PooledGroup:
    label: str
    arm: str
    regime: str
    kind: str
    runs: int
    distinguishable: bool | None
    metrics: dict[str, Estimate]


@dataclass(frozen=True)
class Comparison:
    setups: tuple[Setup, ...]
    groups: tuple[PooledGroup, ...]
    contrasts: tuple[Contrast, ...]  # each set-up minus the first
    inner_contrasts: dict[str, tuple[Contrast, ...]]  # by pooled label: between its own arms and kinds
    warnings: tuple[str, ...]
    measure: str = "logprob"
    per_token: bool = True  # whether a gain is in nats per token, and not in nats or a share of probes
    rankings: tuple[Ranking, ...] = ()  # of the set-ups: over all shared groups, then within each
    differences: dict[str, dict[str, Any]] = field(default_factory=dict)  # by setting, then by label


def compare(results: Sequence[Analysis], labels: Sequence[str | None] = (), pool: bool = True) -> Comparison:
    """Runs with one label are pooled. So are unlabelled runs whose configs differ only in seed, if `pool`."""
    if not results:
        raise InputError("there is no run to compare")
    if len({(r.settings.resamples, r.settings.seed) for r in results}) > 1:
        raise InputError(
            "analyse the runs with the same `resamples` and `seed`, so that their resamples pair up"
        )
    if len(measures := {result.settings.measure for result in results}) > 1:
        raise InputError(f"analyse the runs in one measure, not in {' and '.join(sorted(measures))}")
    pools: dict[tuple[str, str], list[Analysis]] = defaultdict(list)
    for number, (result, label) in enumerate(zip(results, labels or [None] * len(results), strict=True)):
        recipe = _recipe(result) if pool else None
        pools[("label", label) if label else ("recipe", recipe or str(number))].append(result)
    labelled = _label(pools)
    setups, groups, inner, warnings = [], [], {}, _mismatches(results)
    for label, runs in labelled.items():
        warnings += _check_pool(label, runs)
        description = {item: runs[0].meta.get(item) for item in DESCRIBED}
        description["tokens_per_step"] = runs[0].settings.tokens_per_step
        seeds = tuple(run.meta.get("seed") for run in runs)
        setups.append(Setup(label, tuple(run.source for run in runs), seeds, description))
        members = defaultdict(list)
        for group in (group for run in runs for group in run.groups):
            members[group.arm, group.kind].append(group)
        groups += [_pool_group(label, same, runs) for same in members.values()]
        if len(runs) > 1:
            inner[label] = _pool_contrasts(runs)
    return Comparison(
        setups=tuple(setups),
        groups=tuple(groups),
        contrasts=_contrasts(groups, labelled),
        inner_contrasts=inner,
        warnings=(*warnings, *_design_warnings(labelled), *_run_warnings(labelled)),
        measure=results[0].settings.measure,
        per_token=all(is_per_token(result.settings.measure, result.log) for result in results),
        rankings=_rankings(labelled),
        differences=_differences(labelled),
    )


Labelled = Mapping[str, Sequence[Analysis]]  # each set-up's runs


def _label(pools: Mapping[tuple[str, str], list[Analysis]]) -> Labelled:
    """Give each set-up the one name by which everything calls it."""
    labelled, given = {}, {key for how, key in pools if how == "label"}
    names = _names([runs[0].source for runs in pools.values()])
    for number, (((how, key), runs), name) in enumerate(zip(pools.items(), names, strict=True), 1):
        name += f" +{len(runs) - 1}" if len(runs) > 1 else ""
        labelled[key if how == "label" else f"{name} ({number})" if name in given else name] = runs
    return labelled


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from _flatten(item, f"{name}.{key}" if name else str(key))


def _differences(labelled: Labelled) -> dict[str, dict[str, Any]]:
    """The settings in which set-ups differ. Where one's own runs differ, its value is the list of theirs."""
    configured = all(run.meta.get("config") for runs in labelled.values() for run in runs)

    def settings(run: Analysis) -> dict[str, Any]:
        described = {key: run.meta.get(key) for key in (*DESCRIBED, "tokens_per_step", "seed")}
        own = dict(_flatten(run.meta["config"])) if configured else described
        return {key: value for key, value in own.items() if key != "out"}

    tables = {label: [settings(run) for run in runs] for label, runs in labelled.items()}
    found = {}
    for key in dict.fromkeys(key for own in tables.values() for table in own for key in table):
        values = {label: [table.get(key) for table in own] for label, own in tables.items()}
        row = {label: own[0] if own.count(own[0]) == len(own) else own for label, own in values.items()}
        if (seen := list(row.values())).count(seen[0]) < len(seen):
            found[key] = row
    return found


def _recipe(result: Analysis) -> str | None:
    config = {
        key: value for key, value in (result.meta.get("config") or {}).items() if key not in ("seed", "out")
    }
    if not config or result.log is None:
        return None
    content = hash((result.log.probes, result.log.passages))
    return json.dumps([config, content, int(result.log.steps[-1])], sort_keys=True, default=str)


def _names(sources: Sequence[str]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    paths = [Path(source).absolute() for source in sources]
    parts = [(path.parent if path.name == "log.h5" else path).parts for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := [str(Path(*own[-depth:])) for own in parts])) == len(parts):
            return names
    return [f"{source} ({number})" for number, source in enumerate(sources, 1)]


def _check_pool(label: str, runs: Sequence[Analysis]) -> list[str]:
    if len({run.settings.tokens_per_step for run in runs}) > 1:
        raise InputError(f"the runs labelled '{label}' differ in tokens per step, so they cannot be pooled")
    warnings = []
    if len({_recipe(run) for run in runs}) > 1:
        warnings.append(f"{label}: the pooled runs differ in more than their seed.")
    if len(runs) == 2:
        warnings.append(
            f"{label}: two seeds say little of how seeds differ, so some intervals are very wide."
        )
    seeds = [run.meta["seed"] for run in runs if "seed" in run.meta]
    if len(set(seeds)) < len(seeds):
        warnings.append(f"{label}: some pooled runs share a seed, so they say nothing of how seeds differ.")
    return warnings


def _mismatches(results: Sequence[Analysis]) -> list[str]:
    logs = [result.log for result in results if result.log]
    chosen: dict[tuple[str, str], set[object]] = {
        ("windows", "--window"): {result.settings.window for result in results},
        ("outlier filters", "--iqr-factor"): {result.settings.fence for result in results},
        ("first values of t", "--fit-from"): {result.settings.fit_from for result in results},
        ("spans", "--span"): {log.span for log in logs},
        ("reductions", "--reduce"): {log.reduce for log in logs},
    }
    warnings = [
        f"The runs' {name} differ ({', '.join(sorted(map(str, values)))}). Give one with {option}."
        for (name, option), values in chosen.items()
        if len(values) > 1
    ]
    ends = {
        max(g.raw.retention.last_t if g.raw.retention else 0 for g in r.groups) for r in results if r.groups
    }
    if len(ends := ends - {0}) > 1:
        warnings.append(
            f"The decay fits end at different t, from {min(ends)} to {max(ends)}, which by itself changes a decay "
            f"constant. Give --fit-to {min(ends)}."
        )
    return warnings


def _design_warnings(labelled: Labelled) -> Iterator[str]:
    if len(labelled) < 2:
        return
    if single := [label for label, runs in labelled.items() if len(runs) == 1]:
        yield (
            f"{'Every run' if len(single) == len(labelled) else ', '.join(single)}: there is only one seed, so the "
            "intervals cover the choice of facts, but not how runs differ by chance. Pool three seeds or more."
        )
    logs = [run.log for runs in labelled.values() for run in runs if run.log]
    if len(ends := {int(log.steps[-1]) for log in logs}) > 1:
        yield f"The runs end at different steps, from {min(ends):,} to {max(ends):,}, and so do their final gains."
    facts = defaultdict(set)
    for log in logs if any(log.meta.get("branch") for log in logs) else ():
        for arm in log.arms:
            facts[log.meta.get("seed"), arm.name].add(frozenset(arm.facts))
    if unpaired := sorted({name for (_, name), own in facts.items() if len(own) > 1}):
        yield f"These arms hold other facts in some branch, so they are not paired: {', '.join(unpaired)}."


def _run_warnings(labelled: Labelled) -> list[str]:
    about: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for label, runs in labelled.items():
        for warning in (warning for run in runs for warning in dict.fromkeys(run.warnings)):
            about[warning][label] += 1
    everywhere, warnings = {label: len(runs) for label, runs in labelled.items()}, []
    for warning, counts in about.items():
        names = (
            label if count == everywhere[label] else f"{label} ({count} of {everywhere[label]} runs)"
            for label, count in counts.items()
        )
        warnings.append(f"{'Every run' if counts == everywhere else ', '.join(names)}: {warning}")
    return warnings


def _pool_contrasts(runs: Sequence[Analysis]) -> tuple[Contrast, ...]:
    """Subtract within a seed and then pool, so that what a seed does to both sides cancels."""
    gaps = defaultdict(list)
    for item in (item for run in runs for item in run.contrasts):
        gaps[item.first, item.second, item.within, item.metric].append(item.difference)
    # One that some seed lacks is left out: the seeds that have it would not be a fair sample.
    return tuple(
        Contrast(*key, pool_estimates(own, seed_stream(runs)))
        for key, own in gaps.items()
        if len(own) == len(runs)
    )


def _pool_group(label: str, same: Sequence[Group], runs: Sequence[Analysis]) -> PooledGroup:
    lacking = [Estimate()] * (
        len(runs) - len(same)
    )  # the seeds that have the group would not be a fair sample
    metrics = {m: pool_estimates([*(g.get(m) for g in same), *lacking], seed_stream(runs)) for m in AVERAGED}
    distinguishable = metrics["corrected_effectivity"].positive
    for side in SIDES:
        crossing = x_intercept(metrics[f"{side}intercept"], metrics[f"{side}decay_constant"])
        crossing = Estimate() if distinguishable is False else crossing
        metrics[f"{side}x_intercept_log10_steps"] = crossing
        metrics[f"{side}x_intercept_log10_tokens"] = runs[0].in_tokens(crossing, same[0])
    return PooledGroup(label, same[0].arm, same[0].regime, same[0].kind, len(same), distinguishable, metrics)


def _paired_gap(
    first: Sequence[Analysis], second: Sequence[Analysis], get: Callable[[Analysis], Estimate]
) -> Estimate | None:
    """Subtract each seed's branches and then pool, so that the history which they share cancels.

    Return None for set-ups that are not such pairs. Two single runs are paired by their resamples alone.
    """
    partners = {run.meta.get("seed"): run for run in second}
    matched = len(first) == len(second) == len(partners) and {r.meta.get("seed") for r in first} == set(
        partners
    )
    if len(first) == 1 or not matched or not any(run.meta.get("branch") for run in (*first, *second)):
        return None
    gaps = [difference(get(run), get(partners[run.meta.get("seed")])) for run in first]
    return pool_estimates(gaps, seed_stream([*first, *second]))


def _metric(group: PooledGroup, metric: str, run: Analysis) -> Estimate:
    return next((g.get(metric) for g in run.groups if (g.arm, g.kind) == (group.arm, group.kind)), Estimate())


def _contrasts(groups: Sequence[PooledGroup], labelled: Labelled) -> tuple[Contrast, ...]:
    first, found = next(iter(labelled)), []
    base = {(group.arm, group.kind): group for group in groups if group.label == first}
    for group in groups:
        if group.label != first and (other := base.get((group.arm, group.kind))):
            for metric in CONTRASTED:
                paired = _paired_gap(labelled[group.label], labelled[first], partial(_metric, group, metric))
                if (gap := paired or difference(group.metrics[metric], other.metrics[metric])).known:
                    found.append(Contrast(group.label, first, f"{group.arm}, {group.kind}", metric, gap))
    return tuple(found)


def _rankings(labelled: Labelled) -> tuple[Ranking, ...]:
    """Net of controls if every run has them, and otherwise all without."""
    runs = [run for own in labelled.values() for run in own]
    net = all(any(group.final_gain.known for group in run.groups) for run in runs if run.log and run.groups)

    def gains_of(run: Analysis) -> dict[str, Estimate]:
        gains = {(group.arm, group.kind): group.final_gain for group in run.groups}
        if run.log and not net:
            gains = final_gains(
                run, outcomes(run, PreparedLog(run.log, run.settings), run.settings.measure), net
            )
        return {", ".join(key): gain for key, gain in gains.items() if gain.known}

    gains = {id(run): gains_of(run) for run in runs}

    def ranking(title: str | None, labels: list[str], parts: list[str]) -> Ranking:
        def mean(run: Analysis) -> Estimate:
            return average([gains[id(run)][part] for part in parts])

        def gap(first: str, second: str) -> Estimate:
            return _paired_gap(labelled[first], labelled[second], mean) or difference(
                pooled[first], pooled[second]
            )

        pooled = {k: pool_estimates(list(map(mean, labelled[k])), seed_stream(labelled[k])) for k in labels}
        return rank(title, pooled, net, len({part for own in complete.values() for part in own}), gap)

    complete = {
        label: [part for part in gains[id(own[0])] if all(part in gains[id(run)] for run in own)]
        for label, own in labelled.items()
    }
    return tuple(ranking(*contest) for contest in contests(complete))
