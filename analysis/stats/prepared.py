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
from analysis.stats.timing import Timing
from analysis.stats.versions import Versions
from factcurve_core.errors import InputError
from fictional_knowledge.schema import kinds_in_order
from probes.choices import Choices, choice_sets
from probes.log.notices import Notice
from probes.log.types import ProbeLog, regime_named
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
    between: tuple[int, int] | None

    @cached_property
    def schedules(self) -> np.ndarray:
        """(probes,): each one's row in the timing's arrays."""
        return self.timing.schedules(self.probes.owners)

    @property
    def start(self) -> np.ndarray:
        """(probes, 1): the last scored step before each one's first encounter."""
        return self.timing.baseline[self.schedules, :1]

    @property
    def end_rows(self) -> list[int]:
        """The rows at which the levels `start` and `end` are read."""
        return self.compared.index.row(np.array(self.between)).tolist() if self.between else [0, -1]

    def final_changes(self, compared: Compared) -> Changes:
        if self.between:
            return compared.changes(np.full_like(self.start, self.between[0]), np.array(self.between[1]))
        return compared.changes(self.start, np.array(compared.index.last))

    @cached_property
    def cross_fit(self) -> CrossFit | None:
        facts, controls = by_fact(self.probes), by_fact(self.controls) if self.controls else None
        return CrossFit(facts, controls, self.timing, self.compared.index) if facts else None


class PreparedLog(Design):
    """A design with its scores in every measure. `cells` deals them out by arm and kind."""

    def __init__(self, log: ProbeLog, settings: Settings) -> None:
        if not len(log.steps) or (np.diff(log.steps) <= 0).any():
            raise InputError(f"{log.source}: a log needs at least one row, and its steps must rise")
        self.log = log
        self.scores: dict[Measure, np.ndarray] = {}  # (rows, probes), for the measures that the log has
        for measure in MEASURES.values():
            values = measure.compute(log)
            if values is not None and not (measure.needs and np.isnan(values).all()):
                self.scores[measure] = values
        self.owners = np.array([probe.fact for probe in log.probes], int)  # (probes,) the fact of each
        self.kinds = kinds_in_order(probe.kind for probe in log.probes)
        self._columns: dict[str, dict[int, list[int]]] = {kind: defaultdict(list) for kind in self.kinds}
        for column, probe in enumerate(log.probes):
            self._columns[probe.kind][probe.fact].append(column)
        probed, versions = set(self.owners.tolist()), Versions(log.probes)
        super().__init__(log.arms, log.injections, log.steps, probed, settings.for_log(log.meta), versions)
        self.notices = [item if isinstance(item, Notice) else Notice("other", item) for item in log.warnings]
        self.choice_offsets = Choices(log.probes).offsets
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
                f"'{measure.name}'; it has {', '.join(scored.name for scored in self.scores)}. "
                f"{HOW_TO_GET[str(measure.needs)]}"
            )
        steps = self.design(measure).index.steps
        for step in self.settings.between or ():
            if step not in steps:
                nearest = [*steps[steps < step][-1:], *steps[steps > step][:1]]
                raise InputError(
                    f"--between: {self.log.source} has no {measure.label} at step {step}. Take a step that has, "
                    f"such as {' or '.join(map(str, nearest))}."
                )

    def has_span(self, measure: Measure) -> bool:
        """Whether the measure was scored at both steps of `between`."""
        return bool(np.isin(self.settings.between or (), self.design(measure).index.steps).all())

    def design(self, measure: Measure) -> Design:
        """Replies come only at some of the scored steps, so their measures are timed on those."""
        return self._of_replies if measure.needs == "replies" else self

    @cached_property
    def _of_replies(self) -> Design:
        assert self.log.replies
        steps = self.log.replies.steps
        return Design(self.arms, self.log.injections, steps, self.probed, self.settings, self.versions)

    @cached_property
    def answer_logprob(self) -> np.ndarray | None:
        """(rows, probes): each whole answer's log probability, where the log has versions and can give that."""
        log = self.log
        if not self.versions.pairs:
            return None
        if log.span == "target" and log.reduce == "sum":
            return log.logprob
        if log.span == "target" and log.offsets is not None:
            return log.logprob * np.diff(log.offsets)
        if log.choice_logprob is None:
            return None
        sums = np.full(log.logprob.shape, np.nan)
        for alike in choice_sets(log.probes, self.choice_offsets, range(len(log.probes))):
            sums[:, alike.members] = alike.right(log.choice_logprob[:, alike.columns])
        return sums

    def mean_copies(self, timing: Timing) -> float:
        """0 where they are not known. Those of a `trained` arm are in the log's meta."""
        stated = self.log.meta.get("copies") or {}
        return super().mean_copies(timing) or float(stated.get(timing.arm.name) or 0)

    def is_injected(self, cell: Cell) -> bool:
        return any(cell.timing is timing for timing in self.design(cell.measure).timings)

    def undermined(self, measure: Measure, kind: str) -> bool:
        """It holds for all arms if it does for one, so that the arms are judged by the same evidence."""
        return any(
            notice.is_about(timing.arm.name, kind)
            for notice in self.notices
            if notice.code in measure.undermined_by
            for timing in self.cohorts
        )

    def cells(self, measure: Measure, mask: np.ndarray | None = None) -> list[Cell]:
        """One for each arm and kind. `mask` is (probes,), and keeps only some of the log's probes."""
        if not self.has_span(measure):
            return []
        if mask is None and measure in self._cells:
            return self._cells[measure]
        design = self.design(measure)
        controls_by_kind = {kind: self.probes(self.controls, kind, measure, mask) for kind in self.kinds}
        cells = []
        for timing in design.cohorts:
            for kind, controls in controls_by_kind.items():
                probes = self.probes(sorted(timing.schedule_of), kind, measure, mask)
                if probes is None:
                    continue
                if controls is None or controls.facts < 2 or regime_named(timing.arm.regime).is_control:
                    controls = None
                pair = probes, controls
                if controls and not measure.cancels_answer:
                    pair = blocking.match_by_answer(probes, controls, self.log)
                compared = Compared(*pair, design.index)
                cells.append(Cell(timing, kind, measure, probes, controls, compared, self.settings.between))
        if mask is None:
            self._cells[measure] = cells
        return cells

    def probes(
        self, facts: list[int], kind: str, measure: Measure, mask: np.ndarray | None = None
    ) -> Probes | None:
        columns = self.columns(facts, kind)
        if mask is not None:
            columns = columns[mask[columns]]
        scores = np.ascontiguousarray(self._scored_rows(measure, columns).T)  # (probes, rows)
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
        return blocking.centre_by_choices(probes, self.log, self.choice_offsets, measure, self.versions)

    def _scored_rows(self, measure: Measure, columns: np.ndarray | slice) -> np.ndarray:
        values, design = self.scores[measure][:, columns], self.design(measure)
        return values if design is self else values[self.index.row(design.index.steps)]

    def resampler(self, facts: list[int]) -> Resampler:
        return self._resampler(facts, None)[0]

    def columns(self, facts: list[int], kind: str) -> np.ndarray:
        return np.array([column for fact in facts for column in self._columns[kind].get(fact, ())], int)

    def _resampler(self, facts: list[int], foils: np.ndarray | None) -> tuple[Resampler, bool]:
        key = (foils is None, *facts)
        if key not in self._resamplers:
            teams = None if foils is None else blocking.foil_teams(facts, self.owners, foils, self.versions)
            clusters = teams or self.versions.clusters(facts)
            resampler = Resampler(facts, self.settings.resamples, self.settings.seed, clusters)
            self._resamplers[key] = resampler, teams is not None
        return self._resamplers[key]

    def unadjusted(self, cell: Cell) -> Compared:
        """For the values of single facts, which stay as they were logged."""
        controls = self.probes(self.controls, cell.kind, cell.measure)
        controls = replace(controls, series=controls.scores) if controls and controls.facts > 1 else None
        return Compared(replace(cell.probes, series=cell.probes.scores), controls, cell.compared.index)

    def log_warnings(self, measure: Measure) -> list[Notice]:
        """All that there is to say before anything is measured."""
        warnings = [*self.notices, *self.warnings]
        if self.versions.pairs and self.answer_logprob is None:
            text = (
                "Some facts replace others, but there is no lead: it needs whole targets' log probabilities."
            )
            warnings.append(Notice("no-lead", text))
        last = self.design(measure).index.last
        if last < self.index.last:
            text = f"The last replies are of step {last:,}, so the {measure.label} ends there."
            warnings.append(Notice("replies-end-early", text))
        known = np.isfinite(self._scored_rows(measure, slice(None)))
        if measure.needs:  # a probe with no foil or choices lacks nothing
            known = known[:, known.any(0)]
        missing = known.size - np.count_nonzero(known)
        if missing:
            text = f"{missing:,} of {known.size:,} scores are missing or not finite, and are left out."
            warnings.append(Notice("missing-scores", text))
        changes = self.log.meta.get("tokens_per_step_changes") or ()
        if len(changes) > 1:
            sizes = ", ".join(f"{size:,} from step {step:,}" for step, size in changes)
            text = (
                f"The tokens per step change: {sizes}. Curves and fits are in steps, so one that spans a change "
                "mixes two batch sizes. A spacing of encounters is turned into tokens at the latest size."
            )
            warnings.append(Notice("batch-changes", text))
        if all(scored.includes_familiarity for scored in self.scores):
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
                lacking = absent[self.columns(sorted(timing.schedule_of), kind)]
                if lacking.any():
                    notes.append((timing.arm.name, kind, [whole if lacking.all() else part]))
                elif len(lacking):
                    notes.append((timing.arm.name, kind, []))
        return gather_notes(notes)
