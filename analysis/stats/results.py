"""What an analysis returns. A number that cannot be had is NaN here, and null in JSON."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analysis.stats.settings import Settings
from probes.log.types import ProbeLog

ROUNDING = 1e-9  # an interval must clear this, not 0, which rounding alone could pass
# The metrics that are subtracted between groups, strata and runs, by their names in `Group.get`.
CONTRASTED = (
    "effectivity",
    "corrected_effectivity",
    "decay_constant",
    "corrected_decay_constant",
    "final_gain",
    "peak_gain",
)


@dataclass(frozen=True)
class Estimate:
    """A number and its 95% interval. An end is infinite where the data do not bound it."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    # One value a resample. Estimates of one log share their resamples, so differences are paired.
    draws: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def known(self) -> bool:
        return math.isfinite(self.value)

    @property
    def positive(self) -> bool | None:
        """Whether the whole interval is above 0; None where there is no interval."""
        return None if math.isnan(self.low) else self.low > ROUNDING

    def shifted(self, by: float) -> "Estimate":
        draws = None if self.draws is None else self.draws + by
        return Estimate(self.value + by, self.low + by, self.high + by, draws)

    def scaled(self, by: float) -> "Estimate":
        draws = None if self.draws is None else self.draws * by
        return Estimate(self.value * by, self.low * by, self.high * by, draws)


@dataclass(frozen=True)
class DecayLaw:
    """One law of forgetting, fitted to the whole range and, apart from that, tested on its tail."""

    name: str  # log-linear: level − rate·log₁₀ t; power: level·t^−rate; exponential: level·exp(−rate·t)
    level: Estimate
    rate: Estimate
    tail_rmse: Estimate  # on the tail, of a fit that has not seen it
    wins: float  # the share of resamples in which this law predicts the tail best


@dataclass(frozen=True)
class Retention:
    """Retainability against t, the steps since the last peak, and the line fitted to it."""

    t: np.ndarray = field(repr=False)
    values: np.ndarray = field(repr=False)
    at: dict[int, Estimate] = field(repr=False)  # at round values of t, and at the last
    decay_constant: Estimate
    intercept: Estimate
    r_squared: Estimate
    x_intercept_log10_steps: Estimate  # NaN for a curve that cannot be told from a flat or rising one
    laws: tuple[DecayLaw, ...] = ()
    tail_from: int | None = None

    @property
    def last_t(self) -> int:
        return int(self.t[-1])

    @property
    def decades_beyond_data(self) -> Estimate:
        return self.x_intercept_log10_steps.shifted(-math.log10(self.last_t))

    @property
    def best_law(self) -> DecayLaw | None:
        return min(self.laws, key=lambda law: law.tail_rmse.value, default=None)


@dataclass(frozen=True)
class Filtered:
    """How many values the outlier filter saw, and how many it dropped."""

    values: int = 0
    dropped: int = 0


@dataclass(frozen=True)
class Metrics:
    """One way of measuring a group: the paper's, the paper's on the controls, or corrected."""

    effectivity: Estimate = Estimate()
    per_encounter: tuple[Estimate, ...] = ()
    retention: Retention | None = None
    effectivity_filter: Filtered = Filtered()
    retainability_filter: Filtered = Filtered()

    def get(self, metric: str) -> Estimate:
        """Return `effectivity` or a number of the retention fit, by name."""
        if metric == "effectivity":
            return self.effectivity
        return getattr(self.retention, metric) if self.retention else Estimate()


@dataclass(frozen=True)
class Group:
    """The probes of one kind in one injected arm."""

    arm: str
    regime: str
    kind: str
    raw: Metrics
    control: Metrics | None = None  # never-injected facts, measured on this arm's timing
    corrected: Metrics | None = None  # for drift and for the bias of a maximum
    facts: int | None = None
    probes: int | None = None
    encounters: int | None = None
    interval: int | None = None  # steps between encounters, where they are evenly spaced
    peak_step: int | None = None  # steps from an encounter to the peak of the group's mean gain
    final_gain: Estimate = Estimate()  # corrected, from the first encounter to the end of the log
    stratum: str | None = None
    notes: tuple[str, ...] = ()
    per_probe: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    peak_gain: Estimate = Estimate()  # corrected, from the first encounter to the peak after the last
    lost: Estimate = Estimate()  # corrected, from that peak to the end of the log; above 0 is forgetting
    copies: float | None = None  # of a fact's passage in all, as a mean over the arm's facts
    last_encounter: int | None = None  # its step, as a mean over the arm's facts

    @property
    def distinguishable(self) -> bool | None:
        """Whether the corrected effectivity is above 0 with 95% confidence; None without controls."""
        return self.corrected.effectivity.positive if self.corrected else None

    @property
    def forgetting(self) -> bool | None:
        """Whether the corrected curve surely falls after its last peak; None with no sure gain, or no tail."""
        if self.corrected and self.corrected.retention:
            return self.corrected.retention.decay_constant.positive
        return self.lost.positive if self.peak_gain.positive else None

    def get(self, metric: str) -> Estimate:
        """Return a number by its flat name, such as `decay_constant` or `corrected_effectivity`."""
        if metric in ("final_gain", "peak_gain", "lost"):
            return getattr(self, metric)
        side, _, rest = metric.partition("_")
        if side in ("corrected", "control"):
            return (getattr(self, side) or Metrics()).get(rest)
        return self.raw.get(metric)


@dataclass(frozen=True)
class Contrast:
    """`first` minus `second`, within one kind or arm."""

    first: str
    second: str
    within: str
    metric: str
    difference: Estimate


@dataclass(frozen=True)
class Standing:
    """The place of one arm, or of one run, by its final gain."""

    name: str
    gain: Estimate
    behind: Estimate  # the leader's gain minus this one; unknown for the leader


@dataclass(frozen=True)
class Ranking:
    within: str | None  # a kind, or for runs "arm, kind"; None for the mean over all that they share
    standings: tuple[Standing, ...]  # the highest gain first; never empty
    net: bool  # whether the gains are net of controls
    gained: bool | None  # whether the leader's gain is above 0, allowing for its being the best of so many

    @property
    def leader(self) -> Standing:
        return self.standings[0]

    @property
    def rivals(self) -> tuple[Standing, ...]:
        """Those that cannot be told from the leader."""
        return tuple(other for other in self.standings[1:] if not other.behind.positive)


@dataclass(frozen=True)
class Split:
    """The groups again, with their probes divided into strata."""

    by: str
    description: str
    groups: tuple[Group, ...]
    contrasts: tuple[Contrast, ...]


@dataclass(frozen=True)
class Analysis:
    source: str
    settings: Settings  # with the window, the IQR factor and the tokens per step filled in
    groups: tuple[Group, ...]
    contrasts: tuple[Contrast, ...] = ()
    splits: tuple[Split, ...] = ()
    warnings: tuple[str, ...] = ()
    log: ProbeLog | None = field(default=None, repr=False, compare=False)  # None for a file of mean curves

    def group(self, arm: str, kind: str) -> Group:
        return {(group.arm, group.kind): group for group in self.groups}[arm, kind]

    def tokens_at(self, steps: np.ndarray) -> np.ndarray:
        """The tokens trained on after so many steps, also where the batch changes. NaN where unknown."""
        latest = self.settings.tokens_per_step or math.nan
        changes = self.meta.get("tokens_per_step_changes") or [[0, latest]]
        tokens = np.asarray(steps, float) * latest
        for (start, size), (end, _) in itertools.pairwise(changes):
            tokens = tokens + (size - latest) * (np.clip(steps, start, end) - start)
        return tokens

    def in_tokens(self, log10_steps: Estimate, group: Group | None = None) -> Estimate:
        """Turn log₁₀ steps into log₁₀ tokens: those after a group's last peak, or else at the latest batch."""
        if not (tokens := self.settings.tokens_per_step):
            return Estimate()
        if group is None or group.last_encounter is None or "tokens_per_step_changes" not in self.meta:
            return log10_steps.shifted(math.log10(tokens))
        peak = np.array(group.last_encounter + (group.peak_step or 0))
        logs = np.array([log10_steps.value, log10_steps.low, log10_steps.high])
        steps = 10 ** np.clip(logs, -3, 15)
        mean_size = (self.tokens_at(peak + steps) - self.tokens_at(peak)) / steps
        return Estimate(*(logs + np.log10(mean_size)).tolist())

    @property
    def meta(self) -> dict[str, Any]:
        return self.log.meta if self.log else {}
