"""A log made ready for measuring, once: its design, its probes by arm and kind, and their resamples."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from analysis.stats import blocking
from analysis.stats.bootstrap import Resampler
from analysis.stats.changes import Changes, Compared, Probes
from analysis.stats.corrected import CrossFit, by_fact
from analysis.stats.design import Design, gather_notes
from analysis.stats.settings import Settings
from analysis.stats.timing import Timing, time_arm
from factcurve_core.errors import InputError
from fictional_knowledge.schema import kinds_in_order
from probes.choices import Choices
from probes.log.notices import Notice
from probes.log.types import Arm, ProbeLog, regime_named
from probes.measures import MEASURES, Measure

HOW_TO_GET = {
    "replies": "A run stores them with `probe.replies`.",
    "foils": "Run with `probe: {foils: 1}`, or score the run's checkpoints with `factcurve trace`.",
    "choices": "Give the probes `choices`, and run again or score the checkpoints with `factcurve trace`. "
    "Calibration needs four probes of an arm that offer the same ones.",
    "ranks": "Only a log from `factcurve run`, `trace` or a trainer hook has them.",
}


@dataclass(frozen=True)
class Cell:
    """What one group is measured from."""

    timing: Timing
    kind: str
    measure: Measure
    probes: Probes
    controls: Probes | None  # None for the controls themselves, and where there are fewer than two
    compared: Compared  # the same two, but matched by answer where the design allows

    @cached_property
    def schedules(self) -> np.ndarray:
        """(probes,): each one's row in the timing's arrays."""
        return self.timing.schedules(self.probes.owners)

    @property
    def start(self) -> np.ndarray:
        """(probes, 1): the last scored step before each one's first encounter."""
        return self.timing.baseline[self.schedules, :1]

    def final_changes(self, compared: Compared) -> Changes:
        return compared.changes(self.start, np.array(compared.index.last))

    @cached_property
    def cross_fit(self) -> CrossFit | None:
        facts, controls = by_fact(self.probes), by_fact(self.controls) if self.controls else None
        return CrossFit(facts, controls, self.timing, self.compared.index) if facts else None


class PreparedLog(Design):
    def __init__(self, log: ProbeLog, settings: Settings) -> None:
        if not len(log.steps) or (np.diff(log.steps) <= 0).any():
            raise InputError(f"{log.source}: a log needs at least one row, and its steps must rise")
        self.log = log
        self.scores: dict[Measure, np.ndarray] = {}  # (rows, probes), for the measures that the log has
        for measure in MEASURES.values():
            values = measure.compute(log)
            if values is not None and not (measure.needs and np.isnan(values).all()):
                self.scores[measure] = values
        self.owners = np.array([probe.fact for probe in log.probes], int)
        self.kinds = kinds_in_order(probe.kind for probe in log.probes)
        self._columns: dict[str, dict[int, list[int]]] = {kind: defaultdict(list) for kind in self.kinds}
        for column, probe in enumerate(log.probes):
            self._columns[probe.kind][probe.fact].append(column)
        self._probed = set(self.owners.tolist())
        super().__init__(log.arms, log.injections, log.steps, self._probed, settings.for_log(log.meta))
        self.notices = [item if isinstance(item, Notice) else Notice("other", item) for item in log.warnings]
        self._offsets = Choices(log.probes).offsets
        self._resamplers: dict[tuple, tuple[Resampler, bool]] = {}
        self._cells: dict[Measure, list[Cell]] = {}

    def require(self, measure: Measure) -> None:
        if measure.needs == "foils" and self.log.span == "sentence":
            raise InputError(
                f"the measure '{measure.name}' scores the target after foils, so it has no span 'sentence'"
            )
        if measure not in self.scores:
            raise InputError(
                f"{self.log.source} has no usable {measure.needs}, so it cannot be analysed with the measure "
                f"'{measure.name}'; it has {', '.join(own.name for own in self.scores)}. "
                f"{HOW_TO_GET[str(measure.needs)]}"
            )

    @cached_property
    def cohorts(self) -> list[Timing]:
        """Every arm with probes. One that was never injected is timed from the log's first step."""
        injected, start = {timing.arm.name: timing for timing in self.timings}, [int(self.index.steps[0])]
        found = []
        for arm in self.log.arms or [Arm("all", "watch", tuple(sorted(self._probed)))]:
            unseen = {fact: start for fact in arm.facts if fact in self._probed and fact not in self.copies}
            if arm.name in injected:
                found.append(injected[arm.name])
            elif unseen:
                found.append(time_arm(arm, unseen, self.index, self.window))
        return found

    def is_injected(self, timing: Timing) -> bool:
        return any(timing is own for own in self.timings)

    def undermined(self, measure: Measure, kind: str) -> bool:
        """It holds for all arms if it does for one, so that the arms are judged by the same evidence."""
        return any(
            notice.is_about(timing.arm.name, kind)
            for notice in self.notices
            if notice.code in measure.undermined_by
            for timing in self.cohorts
        )

    def cells(self, measure: Measure, mask: np.ndarray | None = None) -> list[Cell]:
        """One for each arm and kind. `mask` keeps only some of the log's probes."""
        if mask is None and measure in self._cells:
            return self._cells[measure]
        controls = {kind: self.probes(self.controls, kind, measure, mask) for kind in self.kinds}
        cells = []
        for timing in self.cohorts:
            for kind, others in controls.items():
                probes = self.probes(sorted(timing.schedule_of), kind, measure, mask)
                if probes is None:
                    continue
                if others is None or others.facts < 2 or regime_named(timing.arm.regime).is_control:
                    others = None
                pair = probes, others
                if others and not measure.cancels_answer:
                    pair = blocking.match_by_answer(probes, others, self.log)
                cells.append(Cell(timing, kind, measure, probes, others, Compared(*pair, self.index)))
        if mask is None:
            self._cells[measure] = cells
        return cells

    def probes(
        self, facts: list[int], kind: str, measure: Measure, mask: np.ndarray | None = None
    ) -> Probes | None:
        columns = self._find(facts, kind)
        columns = columns if mask is None else columns[mask[columns]]
        scores = np.ascontiguousarray(self.scores[measure][:, columns].T)
        scores = scores.astype(np.result_type(scores, np.float32), copy=False)
        scores[np.isinf(scores)] = np.nan
        if measure.needs:  # leave out the probes with no foil or choices
            has = ~np.isnan(scores).all(1)
            columns, scores = columns[has], scores[has]
        if not len(columns):
            return None
        foils = self.log.foils if measure.needs == "foils" else None
        resampler, has_teams = self._resampler(facts, foils)
        probes = Probes(columns, self.owners[columns], scores, scores, np.ones(len(columns)), resampler)
        if foils is not None and not has_teams:
            return blocking.widen_for_foils(probes, self.owners[foils[columns]])
        return blocking.centre_by_choices(probes, self.log, self._offsets, measure)

    def _find(self, facts: list[int], kind: str) -> np.ndarray:
        return np.array([column for fact in facts for column in self._columns[kind].get(fact, ())], int)

    def _resampler(self, facts: list[int], foils: np.ndarray | None) -> tuple[Resampler, bool]:
        key = (foils is None, *facts)
        if key not in self._resamplers:
            teams = None if foils is None else blocking.foil_teams(facts, self.owners, foils)
            resampler = Resampler(facts, self.settings.resamples, self.settings.seed, teams or ())
            self._resamplers[key] = resampler, teams is not None
        return self._resamplers[key]

    def unadjusted(self, cell: Cell) -> Compared:
        """For the values of single facts, which stay as they were logged."""
        controls = self.probes(self.controls, cell.kind, cell.measure)
        controls = replace(controls, series=controls.scores) if controls and controls.facts > 1 else None
        return Compared(replace(cell.probes, series=cell.probes.scores), controls, self.index)

    def log_warnings(self, measure: Measure) -> list[Notice]:
        """All that there is to say before anything is measured."""
        warnings = [*self.notices, *self.warnings]
        known = np.isfinite(self.scores[measure])
        known = known[:, known.any(0)] if measure.needs else known
        if missing := known.size - np.count_nonzero(known):
            text = f"{missing:,} of {known.size:,} scores are missing or not finite, and are left out."
            warnings.append(Notice("missing-scores", text))
        if len(changes := self.log.meta.get("tokens_per_step_changes") or ()) > 1:
            sizes = ", ".join(f"{size:,} from step {step:,}" for step, size in changes)
            text = (
                f"The tokens per step change: {sizes}. Curves and fits are in steps, so one that spans a change "
                "mixes two batch sizes. An interval between encounters is turned into tokens at the latest size."
            )
            warnings.append(Notice("batch-changes", text))
        if all(own.includes_familiarity for own in self.scores):
            by_sentence = self.log.span == "sentence"
            cause = "The span 'sentence' has no foils" if by_sentence else "This log has no foils or choices"
            text = (
                f"{cause}, so its gains include familiarity: a target that has only become a likelier phrase "
                "counts as much as the right answer to its question."
            )
            warnings.append(Notice("familiarity", text))
        if measure.needs == "choices":  # the log's own warnings say the same of foils
            warnings += self._without_choices(measure)
        return warnings

    def _without_choices(self, measure: Measure) -> list[Notice]:
        absent, notes = np.isnan(self.scores[measure]).all(0), []  # (probes,)
        whole = Notice("no-choices", f"These probes have no choices that give a {measure.label}.")
        part = Notice(
            "no-choices", f"Some probes have no choices that give a {measure.label}, and are left out."
        )
        for timing in self.cohorts:
            for kind in self.kinds:
                own = absent[self._find(sorted(timing.schedule_of), kind)]
                if own.any():
                    notes.append((timing.arm.name, kind, [whole if own.all() else part]))
                elif len(own):
                    notes.append((timing.arm.name, kind, []))
        return gather_notes(notes)
