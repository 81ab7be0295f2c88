"""What follows from the arms, the injections and the scored steps alone, whatever the scores are."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import numpy as np

from analysis.stats.decay import MIN_POINTS
from analysis.stats.settings import PAPER_WINDOW, Settings
from analysis.stats.timing import NEVER, StepIndex, Timing, encounters_before, time_arm
from analysis.stats.versions import Versions
from probes.log.notices import Notice
from probes.log.types import Arm, Injection, ProbeLog, regime_named
from probes.measures import LOGPROB, MEASURES, Measure

FEW_FACTS = 5
UNEVEN = 2  # the longest gap between encounters over the shortest


def trained_facts(arms: Iterable[Arm]) -> set[int]:
    """The facts that are in the user's own data, at steps that the log does not know."""
    facts: set[int] = set()
    for arm in arms:
        regime = regime_named(arm.regime)
        if regime.taught and not regime.injected:
            facts.update(arm.facts)
    return facts


class Design:
    """Which facts are taught and when, which are controls, and what the schedule cannot show."""

    def __init__(
        self,
        arms: Sequence[Arm],
        injections: Sequence[Injection],
        steps: np.ndarray,
        probed: Collection[int],
        settings: Settings,
        versions: Versions | None = None,
    ) -> None:
        self.arms = arms
        self.probed = probed  # the facts that have probes
        self.versions = versions or Versions()
        self.settings = settings
        self.window = settings.window or PAPER_WINDOW
        self.warnings: list[Notice] = []

        last = int(steps[-1])
        injections = [injection for injection in injections if injection.step < last]
        self.index = StepIndex(steps, max((injection.step for injection in injections), default=0))

        # A branch may call facts `trained` that its parent injected. Those injections are then only some of
        # their encounters, so they are measured like any trained fact.
        self._trained = trained_facts(arms)
        injections = [injection for injection in injections if injection.fact not in self._trained]
        self._encounters = encounters_before(injections, last)
        self.copies = Counter(injection.fact for injection in injections)
        self.taught = self._trained | self._encounters.keys()

        self.timings = self._time_arms(arms, self._encounters, probed)
        # For each arm, the steps that the log goes on after its last injection.
        self._tails = {last - int(timing.at.max()) for timing in self.timings}
        self.controls = self._find_controls()
        self._check()

    def _find_controls(self) -> list[int]:
        """Return the control facts that the model cannot have learned, and warn of the others."""
        controls: set[int] = set()
        for arm in self.arms:
            regime = regime_named(arm.regime)
            if regime.taught:
                continue
            facts = {fact for fact in arm.facts if fact in self.probed}
            spoiled = facts & self._encounters.keys()
            if spoiled:
                text = f"{len(spoiled)} {arm.regime} facts were injected, so they are left out."
                self._warn("spoiled-facts", text)
            if not regime.is_control:
                continue
            related = {fact for fact in facts - spoiled if self.has_taught_version(fact)}
            if related:
                text = f"{arm.name}: {len(related)} facts are versions of taught facts, and are left out."
                self._warn("related-controls", text)
            controls |= facts - spoiled - related
        return sorted(controls)

    def _warn(self, code: str, text: str) -> None:
        self.warnings.append(Notice(code, text))

    def has_taught_version(self, fact: int) -> bool:
        return not self.versions.others(fact).isdisjoint(self.taught)

    def is_replaced(self, timing: Timing) -> bool:
        """Whether another version of one of the arm's facts is taught after it, so that a loss is not forgetting."""
        for fact in timing.schedule_of:
            for other in self.versions.others(fact) & self.taught:
                if fact in self._encounters and other in self._encounters:
                    is_later = self._encounters[other][-1] > self._encounters[fact][-1]
                else:  # the log lacks the steps, so the newer version is taken to come later
                    is_later = self.versions.replaces.get(other) == fact
                if is_later:
                    return True
        return False

    @cached_property
    def cohorts(self) -> list[Timing]:
        """Every arm with probes. One that was never injected is timed from the log's first step."""
        injected, start = {timing.arm.name: timing for timing in self.timings}, [int(self.index.steps[0])]
        cohorts = []
        for arm in self.arms or [Arm("all", "watch", tuple(sorted(self.probed)))]:
            facts = [fact for fact in arm.facts if fact in self.probed and fact not in self.copies]
            if regime_named(arm.regime).is_control:
                facts = [fact for fact in facts if not self.has_taught_version(fact)]
            if arm.name in injected:
                cohorts.append(injected[arm.name])
            elif facts:
                cohorts.append(time_arm(arm, dict.fromkeys(facts, start), self.index, self.window))
        return cohorts

    def _time_arms(
        self, arms: Sequence[Arm], encounters: dict[int, list[int]], probed: Collection[int]
    ) -> list[Timing]:
        timings = []
        for arm in (arm for arm in arms if regime_named(arm.regime).injected):
            facts = [fact for fact in arm.facts if fact in probed]
            shown = {fact: encounters[fact] for fact in facts if fact in encounters}
            if not facts:
                self._warn("no-probes", f"{arm.name}: none of its facts has a probe.")
            elif len(shown) < len(facts):
                self._warn(
                    "not-injected",
                    f"{arm.name}: {len(facts) - len(shown)} of {len(facts)} facts were not injected before "
                    f"the log ends at step {self.index.last}, and are left out.",
                )
            if shown:
                timings.append(time_arm(arm, shown, self.index, self.window))
        return timings

    def _check(self) -> None:
        trained = [timing for timing in self.cohorts if self._trained & timing.schedule_of.keys()]
        if trained and self.index.steps[0] > 0:
            self._warn(
                "late-start",
                f"The log begins at step {self.index.steps[0]:,}, so a trained arm's gain leaves out what was learned "
                "before that. Add the model from before training as step 0.",
            )
        if not self.timings and not trained:
            self._warn(
                "nothing-injected",
                "No probed fact was injected, so there are levels and curves, but no gain from an encounter.",
            )
        elif len(self.controls) < 2:
            self._warn(
                "no-controls",
                "The log has fewer than 2 control facts, so nothing is corrected for drift or for the bias of "
                "a maximum, and no gain can be told from noise. Leave some facts out of the schedule.",
            )
        sizes = {timing.arm.name: len(timing.schedule_of) for timing in (*self.timings, *trained)}
        if self.controls:
            sizes["the controls"] = len(self.controls)
        few = [f"{name} ({size})" for name, size in sizes.items() if size < FEW_FACTS]
        if few:
            self._warn(
                "few-facts",
                f"Confidence intervals are rough below {FEW_FACTS} facts, and one fact has none: {', '.join(few)}.",
            )
        # A share has no effectivity or retention, which are what thinning blurs.
        if self.index.stride > 1 and self.timings and not MEASURES[self.settings.measure].is_share:
            self._warn(
                "thinned",
                f"The log holds one step in {self.index.stride}. A peak between them is missed, and retention "
                f"is read from t = {self.index.stride} on, interpolated between rows where it must be.",
            )
        if self.index.missing and self.timings:
            self._warn(
                "missing-steps",
                f"{self.index.missing:,} scored steps are missing from the log, and are left out.",
            )

    def mean_copies(self, timing: Timing) -> float:
        return float(np.mean([self.copies[fact] for fact in timing.schedule_of]))

    def fit_range(self, timing: Timing) -> tuple[np.ndarray, list[Notice]]:
        """Return the values of t (steps after the last peak) for an arm's decay fit, and notes on them."""
        fit_to, stride = self.settings.fit_to, self.index.stride
        first = math.ceil(self.settings.fit_from / stride) * stride
        needed = first + (MIN_POINTS - 1) * stride  # the least last t that gives enough points
        reach = self._largest_t(timing)

        # One range for all arms keeps their decay constants comparable, since no curve is quite a line.
        # But an arm that belongs to a later stage of the run may not take over half of this one's.
        shared = [
            self._largest_t(other)
            for other in self.timings
            if 2 * self._largest_t(other) >= reach or _last_stage(other) <= timing.at.max() + self.window
        ]
        last = min(reach, fit_to or min(shared, default=reach))
        differs = not fit_to and last > min(map(self._largest_t, self.timings))

        notes = []
        if reach < needed:
            # All such arms get the same sentence, so that it is said once.
            tails = {tail for tail in self._tails if tail < self.window + needed}
            has = f"at most {max(tails)}" if len(tails) > 1 else max(tails)
            text = (
                f"No retainability: it needs {self.window + needed} steps after the last injection (the window "
                f"and {MIN_POINTS} points to fit), and the log has {has}."
            )
            notes.append(Notice("no-retainability", text))
        elif last < needed and fit_to:
            text = f"No retainability: the range of the fit holds fewer than {MIN_POINTS} scored steps."
            notes.append(Notice("no-retainability", text))
        elif last < needed or (fit_to or 0) > reach or differs:
            if last < needed:
                last = reach
            text = f"The decay is fitted up to t = {last}, which may not be the other arms' range."
            notes.append(Notice("own-fit-range", text))
        if last < needed:
            return np.arange(0), notes
        return np.arange(first, last + 1, stride), notes

    def _largest_t(self, timing: Timing) -> int:
        """The steps that the log goes on after the window of the arm's last injection."""
        return self.index.last - int(timing.at.max()) - self.window


def _last_stage(timing: Timing) -> int:
    """The step at which the arm's injections begin, or at which they last go on after an unusually long pause."""
    steps = np.unique(timing.at[timing.at != NEVER])
    usual_gap = np.median(timing.gaps) if timing.at.shape[1] > 2 else 0
    return int(steps[np.diff(steps, prepend=NEVER) > UNEVEN * usual_gap].max())


def final_gain_notes(timing: Timing) -> list[Notice]:
    unscored = timing.baseline[:, 0] == NEVER
    if unscored.all():
        return [
            Notice("no-final-gain", "No final gain: the log has no scored step before the first encounter.")
        ]
    if unscored.any():
        return [
            Notice(
                "no-final-gain", "Facts with no scored step before their first encounter have no final gain."
            )
        ]
    return []


def spacing_notes(timing: Timing) -> list[Notice]:
    """Where the threshold's model, which is about evenly spaced encounters, does not suit an arm."""
    if not timing.has_common_pattern:
        text = (
            "No predicted threshold: the facts' encounters are too uneven for its model, which needs one "
            "spacing for the arm. Use `every` for a threshold, or vary the count for a dose series."
        )
        return [Notice("own-spacing", text)]
    gaps = timing.gaps
    if len(gaps) and gaps.max() > UNEVEN * gaps.min():
        text = (
            f"Encounters are uneven, from {gaps.min()} to {gaps.max()} steps apart. The threshold is predicted "
            "for even spacing, so take it as rough."
        )
        return [Notice("uneven-spacing", text)]
    return []


def crowding(log: ProbeLog, first: int = 0, last: int | None = None) -> float:
    """The mean number of passages injected at a step, from `first` to `last` or to the log's end."""
    last = int(log.steps[-1]) - 1 if last is None else last
    return sum(first <= injection.step <= last for injection in log.injections) / max(1, last - first + 1)


def gather_notes(notes: Iterable[tuple[str, str, Sequence[Notice]]]) -> list[Notice]:
    """From (arm, kind, notes), say each note once, with the arms or groups that it is about."""
    about: dict[Notice, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by note, then arm
    all_kinds = defaultdict(list)  # by arm
    for arm, kind, group_notes in notes:
        all_kinds[arm].append(kind)
        for note in group_notes:
            about[note][arm].append(kind)
    gathered = []
    for note, arms in about.items():
        names, groups = [], []
        for arm, kinds in arms.items():
            names.append(arm if kinds == all_kinds[arm] else f"{arm} ({', '.join(kinds)})")
            groups += [(arm, kind) for kind in kinds]
        gathered.append(Notice(note.code, f"{', '.join(names)}: {note}", groups))
    return gathered


def schedule_warnings(
    arms: Sequence[Arm],
    injections: Sequence[Injection],
    steps: Sequence[int] | np.ndarray,
    window: int | None = None,
    probed: Collection[int] | None = None,
    measure: Measure = LOGPROB,
) -> list[Notice]:
    """The warnings that the analysis and the thresholds will give for a run that scores `steps`."""
    facts = {fact for arm in arms for fact in arm.facts} if probed is None else set(probed)
    design = Design(arms, injections, np.asarray(steps), facts, Settings(window=window, measure=measure.name))
    # Arms with each fact's own timing and several counts are a dose series, which needs no threshold.
    dosed = len({design.mean_copies(t) for t in design.timings if not t.has_common_pattern}) > 1
    notes = []
    for timing in design.timings:
        arm_notes = []
        # A share has no windows and no decay fit, and its report holds no threshold.
        if not measure.is_share:
            arm_notes += [*timing.notes, *design.fit_range(timing)[1]]
            if timing.has_common_pattern or not dosed:
                arm_notes += spacing_notes(timing)
        notes.append((timing.arm.name, "", arm_notes + final_gain_notes(timing)))
    return design.warnings + gather_notes(notes)
