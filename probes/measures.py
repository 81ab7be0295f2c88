"""The measures: each way of turning a probe's scores into one number. No other code compares their names.

`--help` lists them, so this module imports NumPy only when a measure is computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from factcurve_core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    import numpy as np

    from probes.log.types import ProbeLog


@dataclass(frozen=True)
class Measure:
    name: str
    label: str  # in a sentence
    description: str
    compute: Callable[[ProbeLog], np.ndarray | None]  # (rows, probes), with NaN for a probe that has none
    needs: Literal["foils", "choices", "ranks", "replies"] | None = None
    per_token: bool = False  # it follows `reduce`, so its mean over tokens depends on the tokenizer
    is_share: bool = False  # each probe scores 0 or 1, so a maximum says nothing and a goal is a level
    ceiling: float = math.inf
    includes_familiarity: bool = False  # it also rises when the target merely becomes a likelier phrase
    jumps: bool = False  # one encounter makes a visible step; other measures build up over many

    # What belongs to the answer alone can be estimated from the wrong choices, if this gives the value that
    # each choice would have as the answer: from summed log probabilities, both (rows, probes, choices).
    of_each_choice: Callable[[np.ndarray], np.ndarray] | None = None
    cancels_answer: bool = False  # the measure has taken that out already

    # A verdict uses the strictest measure that no warning undermines. 0 never serves as evidence.
    strictness: int = 0
    undermined_by: tuple[str, ...] = ()  # codes of warnings
    shown_as: Measure | None = None  # a verdict's sentences and figure use this plainer one

    @property
    def has_chance(self) -> bool:
        return self.is_share and self.needs == "choices"


def _margins(sums: np.ndarray) -> np.ndarray:
    count = sums.shape[-1]
    return (sums - sums.mean(-1, keepdims=True)) * count / (count - 1)


def _wins(sums: np.ndarray) -> np.ndarray:
    highest = sums == sums.max(-1, keepdims=True)
    return highest & (highest.sum(-1, keepdims=True) == 1)


def _calibrated(log: ProbeLog) -> np.ndarray | None:
    from probes.choices import calibrated_accuracy

    return None if log.choice_logprob is None else calibrated_accuracy(log)


def _answered(log: ProbeLog) -> np.ndarray | None:
    from probes.answers import answered

    return None if log.replies is None else answered(log)


LOGPROB = Measure(
    "logprob",
    "log probability",
    "the target's log probability",
    lambda log: log.logprob,
    per_token=True,
    ceiling=0,
    includes_familiarity=True,
    jumps=True,
    strictness=1,
)
SPECIFIC = Measure(
    "specific",
    "specific log probability",
    "the target's score minus its score after other facts' inputs",
    lambda log: log.measures.get("specific"),
    needs="foils",
    per_token=True,
    cancels_answer=True,
    strictness=2,
    undermined_by=("foils-across-arms",),
)
ACCURACY = Measure(
    "accuracy",
    "accuracy",
    "whether the target is the likeliest choice",
    lambda log: log.measures.get("accuracy"),
    needs="choices",
    is_share=True,
    ceiling=1,
    of_each_choice=_wins,
)
MARGIN = Measure(
    "margin",
    "margin",
    "the target's lead over its wrong choices",
    lambda log: log.measures.get("margin"),
    needs="choices",
    of_each_choice=_margins,
    strictness=3,
    undermined_by=("unseen-choices", "unbalanced-answers"),
    shown_as=ACCURACY,
)
GREEDY = Measure(
    "greedy",
    "greedy accuracy",
    "whether greedy decoding gives the target",
    lambda log: log.greedy,
    needs="ranks",
    is_share=True,
    ceiling=1,
    includes_familiarity=True,
)
CALIBRATED = Measure(
    "calibrated",
    "calibrated accuracy",
    "accuracy once each choice's mean score is subtracted",
    _calibrated,
    needs="choices",
    is_share=True,
    ceiling=1,
    of_each_choice=lambda sums: _wins(sums - sums.mean(-2, keepdims=True)),
    cancels_answer=True,
    strictness=MARGIN.strictness,
    undermined_by=MARGIN.undermined_by,
    shown_as=ACCURACY,
)
ANSWERED = Measure(
    "answered",
    "share answered",
    "whether the model's reply begins with the target or an alias",
    _answered,
    needs="replies",
    is_share=True,
    ceiling=1,
    includes_familiarity=True,
)
MEASURES = {
    measure.name: measure for measure in (LOGPROB, SPECIFIC, MARGIN, ACCURACY, GREEDY, CALIBRATED, ANSWERED)
}


def measure_named(name: str) -> Measure:
    if name not in MEASURES:
        raise InputError(f"unknown measure '{name}'; {did_you_mean(name, MEASURES)}")
    return MEASURES[name]
