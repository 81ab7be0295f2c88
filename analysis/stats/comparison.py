"""Runs side by side, with the seeds of one set-up pooled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from analysis.stats import setups
from analysis.stats.estimates import Estimate, average, difference
from analysis.stats.pooling import Pool
from analysis.stats.ranking import Ranking, contests, final_statistic, rank
from analysis.stats.results import CONTRASTED, Contrast, Group
from analysis.stats.run import Analysis, analyze
from analysis.stats.verdicts import JointTest, Verdict, joint_test, pairs_to_contrast
from factcurve_core.errors import InputError
from probes.log.notices import Notice
from probes.log.types import regime_named
from probes.reading import read_log

ALL_GROUPS = "all shared groups"
Place = tuple[str, str]  # arm, kind


@dataclass(frozen=True)
class Setup:
    """One run, or several that differ only in seed."""

    label: str
    sources: tuple[str, ...]
    seeds: tuple[int | None, ...]
    description: dict[str, Any]  # model, size, stage and batch, as far as the logs say


@dataclass(frozen=True)
class Comparison:
    results: tuple[Analysis, ...]
    setups: tuple[Setup, ...]
    groups: dict[str, tuple[Group, ...]]  # by label: the taught and the watched ones, pooled
    verdicts: dict[str, tuple[Verdict, ...]]  # by label
    contrasts: tuple[Contrast, ...]  # each set-up minus the first
    inner_contrasts: dict[str, tuple[Contrast, ...]]  # by pooled label: between its own arms and kinds
    pooled: dict[str, Analysis]  # by label, for the set-ups of several seeds
    # Those that pass the joint test, each with the label that it is within, or None if it is between set-ups.
    clear_differences: tuple[tuple[str | None, Contrast], ...]
    test: JointTest
    rankings: tuple[Ranking, ...]  # of the set-ups: over all shared groups, then within each
    differences: dict[str, dict[str, Any]]  # by setting, then by label
    warnings: tuple[Notice, ...]

    @property
    def measure(self) -> str:
        return self.results[0].settings.measure


def compare(results: Sequence[Analysis], labels: Sequence[str | None] = (), pool: bool = True) -> Comparison:
    """Runs with one label are pooled. So are unlabelled runs whose configs differ only in seed, if `pool`."""
    if not results:
        raise InputError("there is no run to compare")
    if len({(r.settings.resamples, r.settings.seed) for r in results}) > 1:
        raise InputError(
            "analyse the runs with the same `resamples` and `seed`, so that their resamples pair up"
        )
    measures = {result.settings.measure for result in results}
    if len(measures) > 1:
        raise InputError(f"analyse the runs in one measure, not in {' and '.join(sorted(measures))}")
    if len({result.settings.between for result in results}) > 1:
        raise InputError("analyse the runs with the same `between`, so that their gains are of one span")
    results, warnings = _on_one_scale(results)
    labelled = setups.divide(results, labels, pool)
    differences = setups.differing_settings(labelled)
    warnings += setups.mismatches(results)
    warnings += (notice for label, runs in labelled.items() for notice in setups.check_pool(label, runs))
    warnings += [*setups.design_warnings(labelled, differences), *setups.run_warnings(labelled)]

    pools = {label: Pool(runs) for label, runs in labelled.items()}
    groups = {
        label: tuple(g for g in seeds.in_own_measure().values() if not regime_named(g.regime).is_control)
        for label, seeds in pools.items()
    }
    contrasts = tuple(_against_first(pools, groups))
    inner = {label: seeds.contrasts for label, seeds in pools.items() if len(seeds.runs) > 1}
    rankings, overall = _rankings(pools, groups)

    # Findings use the corrected metrics where there are any.
    corrected = {
        (c.first, c.within, c.metric.removeprefix("corrected_"))
        for c in contrasts
        if "corrected_" in c.metric
    }
    claimed: list[tuple[str | None, Contrast]] = [
        (None, item)
        for item in (*overall, *contrasts)
        if (item.first, item.within, item.metric) not in corrected
    ]
    if results[0].settings.between:  # the other metrics are of the whole run
        claimed = [(label, item) for label, item in claimed if item.metric in ("final_gain", "change")]
    rises, either_way = [], [item.difference for _, item in claimed]
    pooled = {label: pools[label].analysis for label in inner if all(run.log for run in pools[label].runs)}
    for label, seeds in pools.items():
        if label in pooled:  # they get the findings of a run
            one_sided, two_sided = pooled[label].claimed()
            rises += one_sided
            either_way += two_sided
            claimed += [(label, item) for item in seeds.claims.differences]
        else:
            rises += seeds.claims.rises
    test = joint_test(rises, either_way)
    return Comparison(
        results=tuple(results),
        setups=tuple(_setup(label, runs) for label, runs in labelled.items()),
        groups=groups,
        verdicts={label: seeds.claims.verdicts(test) for label, seeds in pools.items()},
        contrasts=contrasts,
        inner_contrasts=inner,
        pooled={label: replace(seeds, shared_test=test) for label, seeds in pooled.items()},
        clear_differences=tuple((label, item) for label, item in claimed if test.sign(item.difference)),
        test=test,
        rankings=rankings,
        differences=differences,
        warnings=tuple(warnings),
    )


def _on_one_scale(results: Sequence[Analysis]) -> tuple[Sequence[Analysis], list[Notice]]:
    """A mean over a target's tokens depends on the tokenizer. Their sum, the target's log probability, does not."""
    if len({setups.hash_of(result, "tokenizer") for result in results} - {None}) < 2:
        return results, []
    summed = []
    for result in results:
        log = result.log
        if log is None or (log.span == "first" and result.measure.per_token):
            raise InputError(
                f"the runs differ in tokenizer, so only whole targets compare, unlike those of {result.source}"
            )
        if log.reduce != "sum":
            result = analyze(read_log(log.source, log.span, "sum", tokens=False), result.settings)
        summed.append(result)
    text = (
        "The runs differ in tokenizer, so log probabilities are summed over each target, not given per token."
    )
    return summed, [Notice("unlike-tokenizers", text)]


def _setup(label: str, runs: Sequence[Analysis]) -> Setup:
    description = {item: runs[0].meta.get(item) for item in setups.DESCRIBED}
    description["tokens_per_step"] = runs[0].settings.tokens_per_step
    return Setup(
        label, tuple(run.source for run in runs), tuple(run.meta.get("seed") for run in runs), description
    )


def _mean_over(places: Sequence[Place], statistic: str, run: Analysis) -> Estimate:
    groups = {(group.arm, group.kind): group for group in run.in_measure(run.measure)}
    return average([groups[place].get(statistic) for place in places])


def _gap(first: Pool, second: Pool, read: Callable[[Analysis], Estimate]) -> Estimate:
    """Branches are subtracted seed by seed and then pooled, so that the history which they share cancels."""
    partners = {run.meta.get("seed"): run for run in second.runs}
    seeds = {run.meta.get("seed") for run in first.runs}
    one_run_a_seed = len(first.runs) == len(second.runs) == len(partners)
    branched = any(run.meta.get("branch") for run in (*first.runs, *second.runs))
    if branched and one_run_a_seed and seeds == partners.keys():
        return first.mean([difference(read(run), read(partners[run.meta.get("seed")])) for run in first.runs])
    return difference(*(pool.mean([read(run) for run in pool.runs]) for pool in (first, second)))


def _against_first(pools: Mapping[str, Pool], groups: Mapping[str, Sequence[Group]]) -> Iterator[Contrast]:
    """Watched facts are compared by their plain change, so a run with nothing injected can be the baseline."""
    first, *others = pools
    base = {(group.arm, group.kind) for group in groups[first]}
    for label in others:
        for group in (group for group in groups[label] if (group.arm, group.kind) in base):
            for metric in CONTRASTED if regime_named(group.regime).taught else ["change"]:
                gap = _gap(pools[label], pools[first], partial(_mean_over, [(group.arm, group.kind)], metric))
                if gap.known:
                    yield Contrast(label, first, f"{group.arm}, {group.kind}", metric, gap)


def _rankings(
    pools: Mapping[str, Pool], groups: Mapping[str, Sequence[Group]]
) -> tuple[tuple[Ranking, ...], list[Contrast]]:
    """Also return the contrasts of the mean over all shared groups. Gains are net if every run has controls."""
    taught = {label: [group for group in run_groups if group.taught] for label, run_groups in groups.items()}
    net = all(final_statistic(run_groups) == "final_gain" for run_groups in taught.values() if run_groups)
    statistic = "final_gain" if net else "change"
    places = {
        label: {f"{g.arm}, {g.kind}": (g.arm, g.kind) for g in run_groups if g.get(statistic).known}
        for label, run_groups in taught.items()
    }
    place_count = len({place for by_name in places.values() for place in by_name})
    rankings, overall = [], []
    for title, labels, parts in contests(places):
        read = partial(_mean_over, [places[labels[0]][part] for part in parts], statistic)
        gains = {label: pools[label].mean([read(run) for run in pools[label].runs]) for label in labels}

        def gap(first: str, second: str, read: Callable[[Analysis], Estimate] = read) -> Estimate:
            return _gap(pools[first], pools[second], read)

        rankings.append(rank(title, gains, net, place_count, gap))
        if title is not None:  # it is of one group alone
            continue
        for first, second in pairs_to_contrast(labels):
            if len(parts) > 1 or first != next(iter(pools)) or not net:  # otherwise `_against_first` has it
                within = ALL_GROUPS if len(parts) > 1 else parts[0]
                overall.append(Contrast(second, first, within, statistic, gap(second, first)))
    return tuple(rankings), overall
