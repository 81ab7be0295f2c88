"""A probe log in memory. Every log format is read into this one type."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from fictional_knowledge.schema import Probe
from probes.log.notices import Notice

# A `watch` arm holds the facts with no passage. They are never injected, and are no controls either.
# A `trained` arm holds facts that are in the user's own data, at steps that we do not know.
Regime = Literal["duplicate", "paraphrase", "once", "trained", "control", "watch"]
EVAL_LOSS = "eval_loss"  # the measurement that holds a run's held-out loss
Span = Literal["target", "first", "sentence"]
Reduce = Literal["mean", "sum"]


class RegimeEntry(NamedTuple):
    injected: bool = True  # whether its passages are spliced in, at steps that the log lists
    taught: bool = True  # whether the model trains on its facts at all
    is_control: bool = False
    repeats: bool = True  # whether its facts may be shown more than once
    wording: str = ""  # how a description of the schedule says what is shown


REGIMES = {
    "duplicate": RegimeEntry(),
    "paraphrase": RegimeEntry(wording=" in paraphrases"),
    "once": RegimeEntry(repeats=False),
    "trained": RegimeEntry(injected=False),
    "control": RegimeEntry(injected=False, taught=False, is_control=True),
    "watch": RegimeEntry(injected=False, taught=False),
}


def regime_named(name: str) -> RegimeEntry:
    """A regime from a later release or another writer is read like any other that is injected."""
    return REGIMES.get(name, RegimeEntry())


@dataclass(frozen=True)
class Arm:
    """Facts that are injected in the same way."""

    name: str
    regime: Regime
    facts: tuple[int, ...]


@dataclass(frozen=True)
class Injection:
    """One passage in the batch of `step`. It first shows in the log's row for `step + 1`."""

    step: int
    fact: int
    variant: int = 0  # 0 is the passage itself, n its nth paraphrase
    row: int = -1  # in the global batch; -1 where that is not known
    tokens: int = 0  # with the end-of-text token; 0 where that is not known


class Series(NamedTuple):
    """A measurement over a run."""

    steps: np.ndarray  # (rows,) the model after so many updates
    values: np.ndarray  # (rows, ...) float64


class Replies(NamedTuple):
    """What greedy decoding gave after each probe's input. It is a model's output, so it is untrusted text."""

    steps: np.ndarray  # (reply rows,) rising; each is also a scored step
    texts: np.ndarray  # (reply rows, probes) of str
    cut: np.ndarray | None = None  # (reply rows, probes) bool: it was cut off at its limit of tokens
    answerable: np.ndarray | None = None  # (reply rows, probes) bool: a reply can hold the probe's answers


@dataclass(frozen=True)
class ProbeLog:
    """The log probability of every probe over one run, and what was injected when."""

    source: str
    steps: np.ndarray  # (rows,) rising; a row is the model after that many updates, and rows may be thinned
    logprob: np.ndarray  # (rows, probes) float32; NaN where a value is missing
    probes: tuple[Probe, ...]
    arms: tuple[Arm, ...]
    injections: tuple[Injection, ...]
    span: Span = "target"
    reduce: Reduce = "mean"
    passages: tuple[str, ...] = ()  # by fact number; empty where the log has no text
    train: dict[str, np.ndarray] = field(default_factory=dict)  # step, loss, background_loss, lr, grad_norm
    meta: dict[str, Any] = field(default_factory=dict)  # see docs/reference/formats.md
    warnings: tuple[Notice, ...] = ()
    measurements: dict[str, Series] = field(default_factory=dict)
    # By target token, where the log has them: probe i owns the columns offsets[i]:offsets[i + 1].
    offsets: np.ndarray | None = None  # (probes + 1,)
    logit: np.ndarray | None = None  # (rows, target tokens) float32
    rank: np.ndarray | None = None  # (rows, target tokens) int32; 1 is the model's first choice
    # "specific", "margin" and "accuracy", where the log has foils or choices. Each is (rows, probes) float32, with
    # NaN for a probe that has none. `specific` follows `span` and `reduce`; the other two always use sums.
    measures: dict[str, np.ndarray] = field(default_factory=dict)
    foils: np.ndarray | None = None  # (probes, foils) the probe whose input each foil is, or -1
    greedy: np.ndarray | None = None  # (rows, probes) bool: greedy decoding gives the whole target
    first_rank: np.ndarray | None = None  # (rows, probes) int32: the rank of the target's first token
    # (rows, choices) float32: the summed log probability of every probe's choices, in the order of the probes
    choice_logprob: np.ndarray | None = None
    replies: Replies | None = None

    @property
    def tokens_per_step(self) -> int | None:
        return self.meta.get("tokens_per_step")
