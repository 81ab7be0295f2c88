"""The analysis of one run: its table of estimates, the contrasts in it, and what follows from them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from analysis.stats.curves import Curve, mean_curves
from analysis.stats.decay import MIN_POINTS, CurveDraws, fit_retention
from analysis.stats.design import gather_notes
from analysis.stats.doses import DoseSeries, dose_groups, dose_slope, find_doses
from analysis.stats.estimates import Estimate
from analysis.stats.groups import measure_groups, with_metrics, with_paper_metrics
from analysis.stats.knowledge import Share, specific_shares
from analysis.stats.prepared import PreparedLog
from analysis.stats.ranking import Ranking, rank_arms
from analysis.stats.replies import find_leakage
from analysis.stats.results import MANY_ARMS, Contrast, Group, Metrics, Split, contrast
from analysis.stats.settings import Settings
from analysis.stats.splits import Strata, stratify
from analysis.stats.updates import Update, find_updates
from analysis.stats.verdicts import Claims, JointTest, Verdict, joint_test
from fictional_knowledge.schema import kinds_in_order
from probes.log.notices import Notice
from probes.log.types import EVAL_LOSS, REGIMES, ProbeLog
from probes.measures import MEASURES, Measure

DEFAULTS = Settings()


@dataclass(frozen=True)
class Analysis:
    """One log's estimates. What follows from them, such as the verdicts, is computed when it is first read."""

    source: str
    settings: Settings  # with the window, the IQR factor and the tokens per step filled in
    groups: tuple[Group, ...]  # the taught ones, in the settings' measure
    contrasts: tuple[Contrast, ...] = ()
    splits: tuple[Split, ...] = ()
    warnings: tuple[Notice, ...] = ()
    log: ProbeLog | None = field(default=None, repr=False, compare=False)  # None for a file of mean curves
    prepared: PreparedLog | None = field(default=None, repr=False, compare=False)
    # Every arm and kind, in every measure of the log.
    table: tuple[Group, ...] = field(default=(), repr=False)
    level: float | None = None  # that the copies needed are given for; None takes the measure's own

    def group(self, arm: str, kind: str) -> Group:
        return {(group.arm, group.kind): group for group in self.groups}[arm, kind]

    def in_measure(self, measure: Measure) -> list[Group]:
        return [group for group in self.table if group.measure is measure]

    @property
    def measure(self) -> Measure:
        return MEASURES[self.settings.measure]

    @property
    def meta(self) -> dict[str, Any]:
        return self.log.meta if self.log else {}

    @property
    def arms(self) -> list[str]:
        """The taught ones."""
        return list(dict.fromkeys(group.arm for group in self.groups))

    @property
    def seeds(self) -> Sequence["Analysis"]:
        """The runs that it is the mean of."""
        return [self]

    @property
    def held_out_loss(self) -> dict[str, Any] | None:
        """The log holds one number a step, so there is no interval."""
        series = self.log.measurements.get(EVAL_LOSS) if self.log else None
        if series is None or series.values.ndim != 1 or not len(series.steps):
            return None
        first, last = series.steps[[0, -1]].tolist()
        start, end = series.values[[0, -1]].tolist()
        return {"first_step": first, "last_step": last, "start": start, "end": end}

    @cached_property
    def claims(self) -> Claims:
        return Claims(self.table if self.log else (), bool(self.settings.between))

    @cached_property
    def updates(self) -> tuple[Update, ...]:
        return find_updates(self.prepared, self.claims.evidence) if self.prepared else ()

    @cached_property
    def leakage_curves(self) -> tuple[Curve, ...]:
        return find_leakage(self.prepared) if self.prepared else ()

    @cached_property
    def leakage(self) -> tuple[Group, ...]:
        return tuple(curve.group for curve in self.leakage_curves)

    @cached_property
    def dose_slopes(self) -> dict[tuple[str, str], Estimate]:
        """By regime and kind: how the verdicts' evidence grows with the copies."""
        series = dose_groups(self.prepared, self.claims.evidence, "final_gain") if self.prepared else []
        return {(arms[0].regime, arms[0].kind): dose_slope(arms, "final_gain") for arms in series}

    def claimed(self) -> tuple[list[Estimate], list[Estimate]]:
        """All that the findings may call clear: estimates that only count above 0, and those that count either way."""
        rises = [
            *self.claims.rises,
            *self.dose_slopes.values(),
            *(group.get("change") for group in self.leakage),
        ]
        either_way = self.claims.either_way
        for update in self.updates:
            either_way += [update.lead_at_peak, update.lead, update.cost]
            rises.append(update.fall)
        return rises, either_way

    @cached_property
    def test(self) -> JointTest:
        return joint_test(*self.claimed())

    @cached_property
    def verdicts(self) -> tuple[Verdict, ...]:
        return self.claims.verdicts(self.test)

    def old_answer_returns(self, update: Update) -> bool | None:
        """Whether it clearly leads at the end. None if the new one never clearly led, or the log ends there."""
        if not self.test.above(update.lead_at_peak) or not update.fall.known:
            return None
        return self.test.sign(update.lead) == -1

    @cached_property
    def rankings(self) -> tuple[Ranking, ...]:
        return rank_arms(self.groups)

    @cached_property
    def shares(self) -> tuple[Share, ...]:
        return specific_shares(self.prepared) if self.prepared else ()

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        return mean_curves(self.prepared, self.table) if self.prepared else ()

    @cached_property
    def doses(self) -> tuple[DoseSeries, ...]:
        logs = [run.prepared for run in self.seeds if run.prepared]
        return find_doses(logs, self.groups, self.measure, self.level) if logs else ()


def analyze(log: ProbeLog, settings: Settings = DEFAULTS, by: str | Path | None = None) -> Analysis:
    """Measure every arm and kind of probe.

    `by` adds the same metrics for strata of probes: "initial", or the path of an overlap file.
    """
    prepared, measure = PreparedLog(log, settings), MEASURES[settings.measure]
    prepared.require(measure)
    stratifications = stratify(log, by) if by else []
    # Levels and gains come in every measure, for the verdicts. The slower metrics come only in the chosen one.
    table = tuple(group for scored in prepared.scores for group in measure_groups(prepared, scored))
    result = Analysis(log.source, prepared.settings, groups=(), log=log, prepared=prepared, table=table)
    result = remeasure(result, measure)
    return replace(result, splits=tuple(_split(prepared, measure, strata) for strata in stratifications))


def remeasure(result: Analysis, measure: Measure) -> Analysis:
    """The same log with the metrics of Chang et al. in this measure. It is not prepared again."""
    prepared = result.prepared
    assert prepared
    groups = tuple(with_paper_metrics(prepared, measure, result.in_measure(measure)))
    completed = {(group.arm, group.kind, measure): group for group in groups}
    # The notes are on windows and fits, which a span does not use. Each group still has its own.
    notes = [] if result.settings.between else gather_notes((g.arm, g.kind, g.notes) for g in groups)
    return replace(
        result,
        settings=replace(result.settings, measure=measure.name),
        groups=groups,
        contrasts=_contrasts(groups, result.settings),
        warnings=(*prepared.log_warnings(measure), *notes),
        table=tuple(completed.get((g.arm, g.kind, g.measure), g) for g in result.table),
    )


def _contrasts(groups: Sequence[Group], settings: Settings) -> tuple[Contrast, ...]:
    """Kinds within an arm, and arms within a kind where they differ in regime alone or in schedule alone.

    With many arms, each is contrasted only with the first arm that is like it.
    """
    contrasts: list[Contrast] = []
    kinds = kinds_in_order(group.kind for group in groups)
    regimes = [*REGIMES, *(group.regime for group in groups)]
    ordered = sorted(groups, key=lambda group: (regimes.index(group.regime), kinds.index(group.kind)))
    arm_count = len({group.arm for group in groups})
    done = set()
    for first, second in itertools.combinations(ordered, 2):
        alike = first.regime == second.regime or first.interval == second.interval
        if first.kind != second.kind or second.arm in first.versions_in:
            continue
        if settings.all_contrasts or arm_count <= 3 or (alike and (second.arm, second.kind) not in done):
            contrasts += contrast(first, second, (first.arm, second.arm, first.kind))
            if arm_count > MANY_ARMS:
                done.add((second.arm, second.kind))
    for first, second in itertools.combinations(ordered, 2):
        if first.arm == second.arm:
            contrasts += contrast(first, second, (first.kind, second.kind, first.arm))
    return tuple(contrasts)


def _split(prepared: PreparedLog, measure: Measure, strata: Strata) -> Split:
    parts = []
    for name, mask in strata.masks.items():
        groups = with_paper_metrics(prepared, measure, measure_groups(prepared, measure, mask), mask)
        parts.append([replace(group, stratum=name) for group in groups])
    contrasts: list[Contrast] = []
    if len(parts) == 2:
        for low, high in itertools.product(*parts):
            if (low.arm, low.kind) == (high.arm, high.kind):
                names = str(high.stratum), str(low.stratum), f"{low.arm}, {low.kind}"
                contrasts += contrast(high, low, names)
    arms = [timing.arm.name for timing in prepared.cohorts]
    ordered = sorted(itertools.chain(*parts), key=lambda g: (arms.index(g.arm), prepared.kinds.index(g.kind)))
    return Split(strata.by, strata.description, tuple(ordered), tuple(contrasts))


def analyze_curves(
    curves: Mapping[tuple[str, str], np.ndarray], source: str, settings: Settings = DEFAULTS
) -> Analysis:
    """Fit mean retainability curves of log probability, by (regime, kind) from t = 0. They have no intervals."""
    groups = []
    for (regime, kind), values in curves.items():
        t = np.arange(len(values))[settings.fit_from : settings.fit_to + 1 if settings.fit_to else None]
        t = t[np.isfinite(values[t])]
        retention, notes = None, []
        if len(t) < MIN_POINTS:
            notes.append(
                Notice("no-retainability", f"No fit: its range holds fewer than {MIN_POINTS} values.")
            )
        else:
            retention = fit_retention(CurveDraws.without_resamples(t, values[t]))
            if not retention.x_intercept_log10_steps.known:
                notes.append(Notice("no-x-intercept", "No x-intercept: the curve is flat or rises."))
        group = Group(regime, regime, kind, notes=tuple(notes))
        groups.append(
            with_metrics(group, {"raw": Metrics(retention=retention)}, settings.tokens_per_step, {})
        )
    only_curves = Notice(
        "mean-curves",
        "This file holds only mean retainability curves, so there is no effectivity, interval or control, and "
        "the window and the outlier filter are the ones that made it. Analyse the per-step log for those.",
    )
    warnings = (only_curves, *gather_notes((group.arm, group.kind, group.notes) for group in groups))
    contrasts = _contrasts(groups, settings)
    return Analysis(source, settings.for_log({}), tuple(groups), contrasts, (), warnings, table=tuple(groups))
