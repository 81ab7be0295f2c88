"""A log made ready for measuring: its design, its probes by arm and kind, and one set of resamples an arm."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from analysis.stats.bootstrap import Resampler, nanmean
from analysis.stats.corrected import Corrector, by_fact
from analysis.stats.design import Design, gather_notes
from analysis.stats.raw import Probes
from analysis.stats.settings import MEASURES, PAPER_WINDOW, Settings
from analysis.stats.ties import Ties
from analysis.stats.timing import Timing, time_arm
from factcurve_core.errors import InputError
from fictional_knowledge.schema import kinds_in_order
from probes.log.types import Arm, ProbeLog

GREEDY = "greedy"  # like a measure, but only for levels and curves
PROPORTIONS = ("accuracy", GREEDY)
NEEDS = {"specific": "foils", "margin": "choices", "accuracy": "choices"}
HOW_TO_GET = {
    "foils": "Run with `probe: {foils: 1}`, or score the run's checkpoints with `factcurve trace`.",
    "choices": "Give the probes `choices`, and run again or score the checkpoints with `factcurve trace`.",
}


def resolve(settings: Settings, meta: dict) -> Settings:
    """Fill in what the settings leave to the log."""
    configured = ((meta.get("config") or {}).get("analysis") or {}).get("window")
    return replace(
        settings,
        window=settings.window or configured or PAPER_WINDOW,
        iqr_factor=settings.fence,
        tokens_per_step=settings.tokens_per_step or meta.get("tokens_per_step"),
    )


def measures_of(log: ProbeLog) -> tuple[str, ...]:
    """Those of MEASURES that the log has for some probe."""
    return tuple(
        name
        for name in MEASURES
        if name == "logprob" or (name in log.measures and not np.isnan(log.measures[name]).all())
    )


def is_per_token(measure: str, log: ProbeLog | None) -> bool:
    """Whether the measure is a mean over tokens, in nats per token."""
    return measure in ("logprob", "specific") and not (log and (log.reduce == "sum" or log.span == "first"))


def scores(log: ProbeLog, measure: str) -> np.ndarray:
    """Return (rows, probes) in one of the log's measures, or for "greedy"."""
    if measure == GREEDY and log.greedy is not None:
        return log.greedy
    return log.logprob if measure == "logprob" else log.measures[measure]


class PreparedLog(Design):
    def __init__(self, log: ProbeLog, settings: Settings) -> None:
        if not len(log.steps) or (np.diff(log.steps) <= 0).any():
            raise InputError(f"{log.source}: a log needs at least one row, and its steps must rise")
        self.log, self.measures = log, measures_of(log)
        if settings.measure == "specific" and log.span == "sentence":
            raise InputError(
                "the measure 'specific' scores the target after foils, so it has no span 'sentence'"
            )
        if settings.measure not in self.measures:
            lack = NEEDS[settings.measure]
            raise InputError(
                f"{log.source} has no usable {lack}, so it cannot be analysed with the measure "
                f"'{settings.measure}'; it has {', '.join(self.measures)}. {HOW_TO_GET[lack]}"
            )
        self.owners = np.array([probe.fact for probe in log.probes], int)
        self.kinds = kinds_in_order(probe.kind for probe in log.probes)
        self._columns: dict[str, dict[int, list[int]]] = {kind: defaultdict(list) for kind in self.kinds}
        for column, probe in enumerate(log.probes):
            self._columns[probe.kind][probe.fact].append(column)
        self._probed = set(self.owners.tolist())
        super().__init__(log.arms, log.injections, log.steps, self._probed, resolve(settings, log.meta))
        self._resamplers: dict[tuple[int, ...], Resampler] = {}

    @cached_property
    def cohorts(self) -> list[Timing]:
        """Every arm with probes. One that was never injected is timed from the log's first step."""
        injected, start = {timing.arm.name: timing for timing in self.timings}, [int(self.clock.steps[0])]
        found = []
        for arm in self.log.arms or [Arm("all", "watch", tuple(sorted(self._probed)))]:
            if arm.name in injected:
                found.append(injected[arm.name])
            elif unseen := {f: start for f in arm.facts if f in self._probed and f not in self.copies}:
                found.append(time_arm(arm, unseen, self.clock, self.window))
        return found

    def log_warnings(self) -> list[str]:
        """All that there is to say before anything is measured."""
        warnings, measure = [*self.log.warnings, *self.warnings], self.settings.measure
        known = np.isfinite(scores(self.log, measure))
        known = known if measure == "logprob" else known[:, known.any(0)]
        if missing := known.size - np.count_nonzero(known):
            warnings.append(
                f"{missing:,} of {known.size:,} scores are missing or not finite, and are left out."
            )
        if len(changes := self.log.meta.get("tokens_per_step_changes") or ()) > 1:
            sizes = ", ".join(f"{size:,} from step {step:,}" for step, size in changes)
            warnings.append(
                f"The tokens per step change: {sizes}. Curves and fits are in steps, so one that spans a change "
                "mixes two batch sizes. An interval between encounters is turned into tokens at the latest size."
            )
        if self.measures == ("logprob",):
            by_sentence = self.log.span == "sentence"
            cause = "The span 'sentence' has no foils" if by_sentence else "This log has no foils or choices"
            warnings.append(
                f"{cause}, so its gains include familiarity: a target that has only become a likelier phrase "
                "counts as much as a fact that was learned."
            )
        return warnings + (self._without_choices() if NEEDS.get(measure) == "choices" else [])

    def _without_choices(self) -> list[str]:
        """The log's own warnings say the same of foils."""
        measure, notes = self.settings.measure, []
        absent = np.isnan(scores(self.log, measure)).all(0)  # (probes,)
        whole = [f"These probes have no choices, so they have no {measure}."]
        part = [f"Some probes have no choices, and are left out of the {measure}."]
        for timing in self.cohorts:
            for kind in self.kinds:
                if len(own := absent[self._find(sorted(timing.schedule_of), kind)]):
                    notes.append((timing.arm.name, kind, whole if own.all() else part if own.any() else []))
        return gather_notes(notes)

    def _find(self, facts: list[int], kind: str) -> np.ndarray:
        return np.array([column for fact in facts for column in self._columns[kind].get(fact, ())], int)

    def probes(
        self, timing: Timing | None, kind: str, mask: np.ndarray | None = None, measure: str | None = None
    ) -> Probes | None:
        """Return an arm's probes of one kind, or with no timing the controls'. The measure is the settings'."""
        facts, measure = (
            sorted(timing.schedule_of) if timing else self.controls,
            measure or self.settings.measure,
        )
        columns = self._find(facts, kind)
        columns = columns if mask is None else columns[mask[columns]]
        series = np.ascontiguousarray(scores(self.log, measure)[:, columns].T)
        series = series.astype(np.result_type(series, np.float32), copy=False)
        series[np.isinf(series)] = np.nan
        if measure != "logprob":  # leave out the probes with no foil or choices
            has = ~np.isnan(series).all(1)
            columns, series = columns[has], series[has]
        if not len(columns):
            return None
        if (key := tuple(facts)) not in self._resamplers:
            self._resamplers[key] = Resampler(facts, self.settings.resamples, self.settings.seed)
        owners, resampler, ties = self.owners[columns], self._resamplers[key], None
        if measure == "specific" and self.log.foils is not None:
            ties = Ties(owners, self.owners[self.log.foils[columns]])
        return Probes(columns, owners, series, resampler, ties)

    def cells(self, measure: str) -> Iterator[tuple[Timing, str, Probes, Probes | None]]:
        """Yield each cohort's probes of each kind, with the controls that correct them, if any do."""
        controls = {kind: self.probes(None, kind, measure=measure) for kind in self.kinds}
        for timing in self.cohorts:
            for kind, others in controls.items():
                if probes := self.probes(timing, kind, measure=measure):
                    usable = others and others.facts > 1 and timing.arm.regime != "control"
                    yield timing, kind, probes, others if usable else None

    def chance(self, probes: Probes, measure: str) -> float:
        if measure != "accuracy":
            return np.nan
        counts = np.array([len(self.log.probes[column].choices) or np.nan for column in probes.columns])
        return float(nanmean(1 / counts, 0))

    def corrector(self, timing: Timing, probes: Probes, controls: Probes | None) -> Corrector | None:
        """Return None for a single fact, which has no others to choose its peak."""
        facts, others = by_fact(probes), by_fact(controls) if controls else None
        if facts is None or len(facts.numbers) < 2:
            return None
        return Corrector(facts, others if others and len(others.numbers) > 1 else None, timing, self.clock)
