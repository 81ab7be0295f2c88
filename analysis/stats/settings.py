"""The choices that an analysis depends on."""

import math
from dataclasses import dataclass, replace

from factcurve_core.errors import InputError, did_you_mean
from probes.measures import LOGPROB, measure_named

PAPER_WINDOW = 50
PRESETS = {"paper": 1.5, "reference-code": 2.0}  # the IQR factor: the paper's text and its code disagree
MAX_RESAMPLES = 100_000


@dataclass(frozen=True)
class Settings:
    """How to analyse a log. The span, and mean or sum, are chosen when the log is read."""

    preset: str = "paper"
    window: int | None = None  # steps; None takes the run's own `analysis.window`, or else the paper's 50
    iqr_factor: float | None = None  # None takes the preset's; infinity turns the outlier filter off
    fit_from: int = 1  # the range of the decay fit, in steps after the peak
    fit_to: int | None = None  # None: the last step less (the run's last injection + window), for every arm
    resamples: int = 1000
    seed: int = 0
    tokens_per_step: int | None = None  # None takes the log's
    measure: str = LOGPROB.name
    all_contrasts: bool = False  # every pair of arms, also where there are many
    between: tuple[int, int] | None = None  # two scored steps: gains and verdicts are then of that span

    def __post_init__(self) -> None:
        measure_named(self.measure)
        if self.preset not in PRESETS:
            raise InputError(f"unknown preset '{self.preset}'; {did_you_mean(self.preset, PRESETS)}")
        for name in ("window", "fit_from", "fit_to", "tokens_per_step"):
            value = getattr(self, name)
            if value is not None and not 1 <= value < 2**53:
                raise InputError(f"{name} must be at least 1 and below 2^53, not {value}")
        if self.iqr_factor is not None and (math.isnan(self.iqr_factor) or self.iqr_factor < 0):
            raise InputError(f"iqr_factor must be 0 or more (inf for no filter), not {self.iqr_factor}")
        if self.fit_to is not None and self.fit_to <= self.fit_from:
            raise InputError(f"fit_to ({self.fit_to}) must be above fit_from ({self.fit_from})")
        if not 200 <= self.resamples <= MAX_RESAMPLES:
            raise InputError(f"resamples must be from 200 to {MAX_RESAMPLES:,}, not {self.resamples}")
        if self.seed < 0:
            raise InputError(f"seed must be 0 or more, not {self.seed}")
        if self.between is not None:
            object.__setattr__(self, "between", tuple(self.between))  # a list will do
            if len(self.between) != 2 or self.between[0] >= self.between[1]:
                raise InputError("between takes two scored steps, the earlier first, as in --between 100,200")

    @property
    def fence(self) -> float:
        """The IQR factor in force."""
        return PRESETS[self.preset] if self.iqr_factor is None else self.iqr_factor

    def for_log(self, meta: dict) -> "Settings":
        """Fill in what the settings leave to the log."""
        configured = ((meta.get("config") or {}).get("analysis") or {}).get("window")
        return replace(
            self,
            window=self.window or configured or PAPER_WINDOW,
            iqr_factor=self.fence,
            tokens_per_step=self.tokens_per_step or meta.get("tokens_per_step"),
        )
