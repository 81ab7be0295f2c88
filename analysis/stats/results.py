"""The table of estimates. A `Group` holds its rows for one arm, kind and measure."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from analysis.stats.estimates import Estimate, difference
from probes.log.notices import Notice
from probes.log.types import regime_named
from probes.measures import LOGPROB, Measure

# The metrics of Chang et al. come from three estimators, and `Group.get` tells those apart by a prefix.
ESTIMATORS = {"raw": "", "control": "control_", "corrected": "corrected_"}
FIT_METRICS = ("decay_constant", "intercept", "r_squared", "x_intercept_log10_steps", "decades_beyond_data")
METRICS = ("effectivity", *FIT_METRICS, "x_intercept_log10_tokens")
GAINS = ("final_gain", "peak_gain", "lost")  # always net of the controls
# Those that are subtracted between groups, strata and runs.
CONTRASTED = (
    "effectivity",
    "corrected_effectivity",
    "decay_constant",
    "corrected_decay_constant",
    "final_gain",
    "peak_gain",
)
MANY_ARMS = 8  # more than these are not contrasted pair by pair, and take long enough to show progress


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
    """The metrics of Chang et al. by one estimator, with the curves behind them."""

    effectivity: Estimate = field(default_factory=Estimate)
    per_encounter: tuple[Estimate, ...] = ()
    retention: Retention | None = None
    effectivity_filter: Filtered = Filtered()
    retainability_filter: Filtered = Filtered()


@dataclass(frozen=True)
class Group:
    """The probes of one kind in one arm, in one measure. Controls and watched facts have groups too."""

    arm: str
    regime: str
    kind: str
    measure: Measure = field(default=LOGPROB, repr=False)
    estimates: Mapping[str, Estimate] = field(default_factory=dict, repr=False)
    facts: int | None = None
    probes: int | None = None
    chance: float = math.nan
    undermined: bool = False  # a warning says that this measure cannot show knowledge on this kind of probe
    stratum: str | None = None
    notes: tuple[Notice, ...] = ()
    versions_in: frozenset[str] = frozenset()  # the arms that hold other versions of its facts
    replaced: bool = False  # another version is taught later, so the group has no loss, decay or threshold
    copies: float | None = None  # of a fact's passage in all, as a mean over the arm's facts
    # Only for an arm that was injected:
    encounters: int | None = None
    interval: int | None = None  # steps between encounters, where they are evenly spaced
    last_encounter: int | None = None  # its step, as a mean over the arm's facts
    peak_read_at: tuple[int, int] | None = None  # the first and last step at which `peak_gain` is read
    # Only in the analysis's own measure:
    peak_step: int | None = None  # steps from an encounter to the peak of the group's mean gain
    raw: Metrics = field(default=Metrics(), repr=False)
    control: Metrics | None = field(default=None, repr=False)  # never-injected facts, on this arm's timing
    corrected: Metrics | None = field(default=None, repr=False)  # for drift and for the bias of a maximum
    per_probe: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    def get(self, name: str) -> Estimate:
        """Return a statistic, such as `final_gain` or `corrected_effectivity`; NaN where there is none."""
        return self.estimates.get(name, Estimate())

    @property
    def injected(self) -> bool:
        return self.encounters is not None

    @property
    def taught(self) -> bool:
        """Whether the model trained on its facts: they were injected, or are in the user's own data."""
        regime = regime_named(self.regime)
        return self.injected or (regime.taught and not regime.injected)

    @property
    def final_gain(self) -> Estimate:
        """The change from before the first encounter to the end of the log, or over `between`, net of the controls."""
        return self.get("final_gain")

    @property
    def peak_gain(self) -> Estimate:
        """The same up to the peak after the last encounter."""
        return self.get("peak_gain")

    @property
    def lost(self) -> Estimate:
        """The fall from that peak to the end of the log, net of the controls."""
        return self.get("lost")

    @property
    def distinguishable(self) -> bool | None:
        """Whether the corrected effectivity is above 0 with 95% confidence; None without controls."""
        return self.get("corrected_effectivity").positive

    @property
    def forgetting(self) -> bool | None:
        """Whether the corrected curve surely falls after its last peak; None with no sure gain, or no tail."""
        if self.get("corrected_decay_constant").known:
            return self.get("corrected_decay_constant").positive
        return self.lost.positive if self.peak_gain.positive else None


class TableRow(NamedTuple):
    arm: str
    kind: str
    measure: str
    statistic: str
    estimator: str
    estimate: Estimate


def table_rows(groups: Iterable[Group]) -> Iterator[TableRow]:
    for group in groups:
        for name, estimate in group.estimates.items():
            statistic = name
            estimator = "corrected" if name in GAINS else "raw"
            for candidate, prefix in ESTIMATORS.items():
                if prefix and name.startswith(prefix):
                    statistic, estimator = name.removeprefix(prefix), candidate
            yield TableRow(group.arm, group.kind, group.measure.name, statistic, estimator, estimate)


@dataclass(frozen=True)
class Contrast:
    """`first` minus `second`, within one kind or arm."""

    first: str
    second: str
    within: str
    metric: str
    difference: Estimate


def contrast(
    first: Group, second: Group, names: tuple[str, str, str], metrics: Iterable[str] = CONTRASTED
) -> list[Contrast]:
    """`names` are those of the first, the second, and what they are within."""
    gaps = {metric: difference(first.get(metric), second.get(metric)) for metric in metrics}
    return [Contrast(*names, metric, gap) for metric, gap in gaps.items() if gap.known]


@dataclass(frozen=True)
class Split:
    """The groups again, with their probes divided into strata."""

    by: str
    description: str
    groups: tuple[Group, ...]
    contrasts: tuple[Contrast, ...]
