"""One run, or the seeds of one, with the threshold's model fitted to each group that has learned."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from analysis.stats.accumulation import Accumulation, fit_accumulation
from analysis.stats.bootstrap import difference
from analysis.stats.comparison import compare
from analysis.stats.course import Key, find_courses
from analysis.stats.design import crowding, spacing_notes
from analysis.stats.metrics import with_progress
from analysis.stats.pooling import pool_estimates, seed_stream
from analysis.stats.prepared import PreparedLog
from analysis.stats.results import Analysis, Estimate, Group
from factcurve_core.errors import InputError

SPARSER = 2  # so many times fewer injections change how fast knowledge is lost
UNSTEADY = 1.25  # the larger of the gains of early and late facts, over the smaller


class Fitted:
    def __init__(self, runs: Analysis | Sequence[Analysis]) -> None:
        self.runs = [runs] if isinstance(runs, Analysis) else list(runs)
        if not self.runs:
            raise InputError("there is no run to find a threshold in")
        self.first, others = self.runs[0], self.runs[1:]
        self.source = self.first.source + f" +{len(others)}" * bool(others)
        if other := next(
            (run for run in others if run.log is None or _shape(run) != _shape(self.first)), None
        ):
            raise InputError(
                f"{other.source} cannot be pooled with {self.first.source}: both must be per-step logs with the "
                "same arms, counts and intervals, and be analysed alike"
            )
        self.logs = [PreparedLog(run.log, run.settings) for run in self.runs if run.log]
        if self.first.settings.measure != "logprob":  # their thresholds do not rest on windows or decay fits
            own = zip(self.runs, self.logs, strict=True)
            self.runs = [replace(run, warnings=tuple(log.log_warnings())) for run, log in own]
        self._pool = compare(self.runs, ["The seeds"] * len(self.runs)) if others else None
        self.warnings = (self._pool or self.runs[0]).warnings
        self.courses = find_courses(self.runs, self.logs) if self.logs else {}

    def pooled(self, group: Group, metric: str) -> Estimate:
        """`group` is one of the first run's."""
        key = group.arm, group.kind
        if metric.startswith("x_intercept"):  # it follows from the pooled line, and is no mean
            if self._pool:
                return next(own for own in self._pool.groups if (own.arm, own.kind) == key).metrics[metric]
            crossing = group.get("x_intercept_log10_steps")
            return self.first.in_tokens(crossing, group) if metric.endswith("tokens") else crossing
        return pool_estimates([run.group(*key).get(metric) for run in self.runs], seed_stream(self.runs))

    def distinguishable(self, group: Group) -> bool | None:
        """Whether one encounter's gain is clear. Knowledge builds up too slowly for that, so all may count together."""
        single = self.pooled(group, "corrected_effectivity").positive
        if single or self.first.settings.measure == "logprob":
            return single
        together = self.pooled(group, "peak_gain").positive
        return single if together is None else together

    @cached_property
    def learned(self) -> set[Key]:
        return {(g.arm, g.kind) for g in self.first.groups if self.distinguishable(g) is not False}

    @cached_property
    def models(self) -> dict[Key, Accumulation]:
        models = {}
        for timing in with_progress(self.logs[0].timings, "Fitting thresholds") if self.logs else ():
            for key, course in self.courses.items():
                if key[0] != timing.arm.name or key not in self.learned:
                    continue
                scored = course.measure != "logprob" or self.first.group(*key).raw.effectivity.known
                if scored and course.shows_decay and (model := fit_accumulation(course)):
                    models[key] = model
        return models

    @cached_property
    def notes(self) -> dict[str, list[str]]:
        """By arm, where its schedule does not suit the model."""
        notes: dict[str, list[str]] = {}
        for log in self.logs[:1]:
            for timing in log.timings:
                notes[timing.arm.name] = own = spacing_notes(timing)
                if self.first.settings.measure == "logprob":
                    continue
                first, last = int(timing.at[:, 0].mean()), int(timing.of_final(timing.at).mean())
                if crowding(log.log, first, last) > SPARSER * crowding(log.log, last + 1):
                    own.append(
                        "Far fewer passages were injected after its last encounter than before. That changes how "
                        "fast knowledge is lost, so take predictions for long intervals as rough."
                    )
        return notes

    def steadiness_notes(self, group: Group) -> list[str]:
        """A model that is still learning the facts' format gains more from later ones, whatever their schedule."""
        course = self.courses.get((group.arm, group.kind))
        if course is None or course.measure == "logprob":
            return []
        early, late = course.early_and_late()
        less, more = sorted((early, late), key=lambda half: half.value)
        gains = less.value - course.floor, more.value - course.floor
        if not (difference(more, less).positive and gains[1] > UNSTEADY * gains[0]):
            return []
        return [
            f"The half of its facts that begin first reach {early.value:.2f}, and the later half {late.value:.2f}. "
            "The run does not learn at a steady rate, so take thresholds from it as rough."
        ]


def _shape(run: Analysis) -> tuple:
    groups = [(group.arm, group.kind, group.regime, group.encounters, group.interval) for group in run.groups]
    return groups, run.settings, run.log and (run.log.span, run.log.reduce)
