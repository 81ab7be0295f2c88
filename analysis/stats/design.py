"""What follows from the arms, the injections and the scored steps alone, whatever the scores are."""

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


class Design:
    def __init__(
        self,
        arms: Sequence[Arm],
        injections: Sequence[Injection],
        steps: np.ndarray,
        probed: Collection[int],
        settings: Settings,
        versions: Versions | None = None,
    ) -> None:
        self.arms, self.probed, self.versions = arms, probed, versions or Versions()
        self.settings, self.window = settings, settings.window or PAPER_WINDOW
        self.warnings: list[Notice] = []
        last = int(steps[-1])
        encounters = encounters_before(injections, last)
        self.copies = Counter(injection.fact for injection in injections if injection.step < last)
        self._encounters = encounters
        self.index = StepIndex(steps, max((own[-1] for own in encounters.values()), default=0))
        # The facts that are in the user's own data, at steps that the log does not know.
        self._trained = {
            fact
            for arm in arms
            if regime_named(arm.regime).taught and not regime_named(arm.regime).injected
            for fact in arm.facts
        }
        self.taught = self._trained | encounters.keys()
        self.timings = self._time_arms(arms, encounters, probed)
        self._tails = {last - int(timing.at.max()) for timing in self.timings}
        self.controls: list[int] = []
        for arm in (arm for arm in arms if not regime_named(arm.regime).injected):
            facts = {fact for fact in arm.facts if fact in probed}
            if spoiled := facts & encounters.keys():
                self._warn(
                    "spoiled-facts", f"{len(spoiled)} {arm.regime} facts were injected, so they are left out."
                )
            if regime_named(arm.regime).is_control:
                facts -= encounters.keys()
                if related := set(filter(self.has_taught_version, facts)):
                    text = f"{arm.name}: {len(related)} facts are versions of taught facts, and are left out."
                    self._warn("related-controls", text)
                self.controls = sorted({*self.controls, *facts} - related)
        self._check()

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
        found = []
        for arm in self.arms or [Arm("all", "watch", tuple(sorted(self.probed)))]:
            facts = [fact for fact in arm.facts if fact in self.probed and fact not in self.copies]
            if regime_named(arm.regime).is_control:
                facts = [fact for fact in facts if not self.has_taught_version(fact)]
            if arm.name in injected:
                found.append(injected[arm.name])
            elif facts:
                found.append(time_arm(arm, dict.fromkeys(facts, start), self.index, self.window))
        return found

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
        sizes |= {"the controls": len(self.controls)} if self.controls else {}
        if few := [f"{name} ({size})" for name, size in sizes.items() if size < FEW_FACTS]:
            self._warn(
                "few-facts",
                f"Intervals are rough below {FEW_FACTS} facts, and one fact has none: {', '.join(few)}.",
            )
        # A share has no effectivity or retention, which are what thinning blurs.
        if self.index.spacing > 1 and self.timings and not MEASURES[self.settings.measure].is_share:
            self._warn(
                "thinned",
                f"The log holds one step in {self.index.spacing}. A peak between them is missed, and retention "
                f"is read from t = {self.index.spacing} on, interpolated between rows where it must be.",
            )
        if self.index.missing and self.timings:
            self._warn(
                "missing-steps",
                f"{self.index.missing:,} scored steps are missing from the log, and are left out.",
            )

    def mean_copies(self, timing: Timing) -> float:
        return float(np.mean([self.copies[fact] for fact in timing.schedule_of]))

    def fit_range(self, timing: Timing) -> tuple[np.ndarray, list[Notice]]:
        """Return the values of t for an arm's decay fit, and notes on them."""
        settings, spacing = self.settings, self.index.spacing
        last_injection = int(timing.at.max())
        own = self.index.last - last_injection - self.window
        first = -(-settings.fit_from // spacing) * spacing
        needed = first + (MIN_POINTS - 1) * spacing
        # One range for all arms keeps their decay constants comparable, since no curve is quite a line.
        # But an arm that belongs to a later stage of the run may not take over half of this one's.
        ranges = [(self.index.last - int(other.at.max()) - self.window, other) for other in self.timings]
        shared = [
            end
            for end, other in ranges
            if 2 * end >= own or _last_stage(other) <= last_injection + self.window
        ]
        last = min(own, settings.fit_to or min(shared, default=own))
        differs = not settings.fit_to and last > min(end for end, _ in ranges)
        notes = []
        if own < needed:
            tails = {
                tail for tail in self._tails if tail < self.window + needed
            }  # one sentence for all such arms
            text = (
                f"No retainability: it needs {self.window + needed} steps after the last injection (the window "
                f"and {MIN_POINTS} points to fit), and the log has {'at most ' if len(tails) > 1 else ''}{max(tails)}."
            )
            notes.append(Notice("no-retainability", text))
        elif last < needed and settings.fit_to:
            text = f"No retainability: the range of the fit holds fewer than {MIN_POINTS} scored steps."
            notes.append(Notice("no-retainability", text))
        elif last < needed or (settings.fit_to or 0) > own or differs:
            if last < needed:
                last = own
            text = f"The decay is fitted up to t = {last}, which may not be the other arms' range."
            notes.append(Notice("own-fit-range", text))
        return np.arange(first, last + 1 if last >= needed else 0, spacing), notes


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
    about: dict[Notice, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    kinds = defaultdict(list)
    for arm, kind, own in notes:
        kinds[arm].append(kind)
        for note in own:
            about[note][arm].append(kind)
    gathered = []
    for note, arms in about.items():
        names = (arm if own == kinds[arm] else f"{arm} ({', '.join(own)})" for arm, own in arms.items())
        groups = [(arm, kind) for arm, own in arms.items() for kind in own]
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
        spacing = [] if dosed and not timing.has_common_pattern else spacing_notes(timing)
        # A share has no windows and no decay fit, and its report holds no threshold.
        maxima = [] if measure.is_share else [*timing.notes, *design.fit_range(timing)[1], *spacing]
        notes.append((timing.arm.name, "", [*maxima, *final_gain_notes(timing)]))
    return design.warnings + gather_notes(notes)
