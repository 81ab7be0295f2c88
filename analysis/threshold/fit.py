"""One run, or the seeds of one, with the threshold's model fitted to each group that has learned."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from analysis.stats import setups
from analysis.stats.design import crowding, spacing_notes
from analysis.stats.estimates import difference
from analysis.stats.pooling import Pool
from analysis.stats.results import MANY_ARMS, Group
from analysis.stats.run import Analysis
from analysis.stats.verdicts import joint_test
from analysis.threshold.accumulation import Accumulation, fit_accumulation
from analysis.threshold.aligned import Key, aligned_curves
from factcurve_core.errors import InputError
from factcurve_core.progress import track
from probes.log.notices import Notice

SPARSER = 2  # so many times fewer injections change how fast knowledge is lost
UNSTEADY = 1.25  # the larger of the gains of early and late facts, over the smaller


class ThresholdFit:
    def __init__(self, runs: Analysis | Sequence[Analysis]) -> None:
        runs = [runs] if isinstance(runs, Analysis) else list(runs)
        if not runs:
            raise InputError("there is no run to find a threshold in")
        self.first, self.measure, self.pool = runs[0], runs[0].measure, Pool(runs)
        if self.first.settings.between:
            raise InputError("a threshold is of the whole run, so analyse the log without `between`")
        for run in runs[1:]:
            if run.log is None or _shape(run) != _shape(self.first):
                raise InputError(
                    f"{run.source} cannot be pooled with {self.first.source}: both must be per-step logs with the "
                    "same arms, counts and spacings, and be analysed alike"
                )
        if not self.measure.jumps:  # such thresholds do not rest on windows or decay fits
            runs = [
                replace(run, warnings=tuple(run.prepared.log_warnings(self.measure)))
                for run in runs
                if run.prepared
            ]
        self.source, self.verdicts = self.first.source, self.first.verdicts
        if len(runs) > 1:
            self.source += f" +{len(runs) - 1}"
            self.verdicts = self.pool.claims.verdicts(joint_test(self.pool.claims.rises, []))
        self.warnings = (*setups.check_pool("The seeds", runs), *setups.run_warnings({"The seeds": runs}))
        pooled = self.pool.in_own_measure()
        self.groups = {(group.arm, group.kind): pooled[group.arm, group.kind] for group in self.first.groups}
        self.curves = aligned_curves(self.pool)
        # Only evidence that can show knowledge can show its lack.
        judged = (v for v in self.verdicts if not v.evidence.measure.includes_familiarity)
        self.not_learned = {(v.evidence.arm, v.evidence.kind) for v in judged if v.learned is False}

    def distinguishable(self, group: Group) -> bool | None:
        """Whether there is a gain to give a threshold for.

        Knowledge builds up too slowly for one encounter to show, so there all may count together.
        """
        if (group.arm, group.kind) in self.not_learned and not self.measure.includes_familiarity:
            return False
        if group.distinguishable or self.measure.jumps or group.peak_gain.positive is None:
            return group.distinguishable
        return group.peak_gain.positive

    @cached_property
    def gained(self) -> set[Key]:
        return {key for key, group in self.groups.items() if self.distinguishable(group) is not False}

    @cached_property
    def models(self) -> dict[Key, Accumulation]:
        models, keys = {}, [key for key in self.curves if key in self.gained]
        for key in track(keys, "Fitting thresholds") if len(self.first.arms) > MANY_ARMS else keys:
            scored = not self.measure.jumps or self.groups[key].get("effectivity").known
            if not scored or not self.curves[key].shows_decay:
                continue
            model = fit_accumulation(self.curves[key])
            if model:
                models[key] = model
        return models

    def schedule_notes(self, group: Group) -> Iterator[Notice]:
        """Where an arm's schedule does not suit the model."""
        prepared = self.first.prepared
        if prepared is None:
            return
        for timing in prepared.timings:
            if timing.arm.name != group.arm:
                continue
            yield from spacing_notes(timing)
            if self.measure.jumps:
                continue
            first, last = int(timing.at[:, 0].mean()), int(timing.of_final(timing.at).mean())
            if crowding(prepared.log, first, last) > SPARSER * crowding(prepared.log, last + 1):
                yield Notice(
                    "quiet-tail",
                    "Far fewer passages were injected after its last encounter than before. That changes how "
                    "fast knowledge is lost, so take predictions for long spacings as rough.",
                )

    def steadiness_notes(self, group: Group) -> Iterator[Notice]:
        """A model that is still learning the facts' format gains more from later ones, whatever their schedule."""
        curve = self.curves.get((group.arm, group.kind))
        if curve is None or self.measure.jumps:
            return
        early, late = curve.early_and_late()
        less, more = sorted((early, late), key=lambda half: half.value)
        floor = curve.start.value if self.measure.is_share else 0
        if difference(more, less).positive and more.value - floor > UNSTEADY * (less.value - floor):
            yield Notice(
                "unsteady",
                f"The half of its facts that begin first reach {early.value:.2f}, and the later half {late.value:.2f}. "
                "The run does not learn at a steady rate, so take thresholds from it as rough.",
            )


def _shape(run: Analysis) -> tuple:
    groups = [(group.arm, group.kind, group.regime, group.encounters, group.interval) for group in run.groups]
    return groups, run.settings, run.log and (run.log.span, run.log.reduce), setups.hash_of(run, "tokenizer")
