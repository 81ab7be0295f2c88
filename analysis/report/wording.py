"""Numbers and names as text."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from analysis.report.types import Table
from analysis.stats.estimates import Estimate
from analysis.stats.run import Analysis
from probes.measures import Measure

NONE = "-"
GLOSSARY = (
    "An arm is a set of facts that are taught on one schedule, and the controls are facts that never are. A "
    "probe is an input with a target to complete it, and its kind says how it relates to the injected text. A "
    "group is one arm's probes of one kind. Brackets hold 95% confidence intervals. The verdicts and findings are "
    "tested together, so that the chance of any false claim among them is 5%."
)


def printable(text: str) -> str:
    """Spell out control characters, and those that reverse the text around them, except tabs and newlines."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


def number(value: float, digits: int = 2) -> str:
    if math.isnan(value):
        return NONE
    if math.isinf(value):
        return "unbounded"
    return f"{value:.1e}" if abs(value) >= 1e5 else f"{round(value, digits) + 0.0:.{digits}f}"


def amount(value: float) -> str:
    """Write a count of steps or tokens to three figures."""
    if not math.isfinite(value):
        return number(value)
    if value >= 1e15:
        return f"{value:.0e}".replace("e+", "e")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def interval(found: Estimate, digits: int = 2, suffix: str = "") -> str:
    if not found.known:
        return f"at least {number(found.low, digits)}" if math.isfinite(found.low) else NONE
    value = number(found.value, digits) + suffix
    if math.isnan(found.low):
        return value
    return f"{value} [{number(found.low, digits)}, {number(found.high, digits)}]"


def percent(found: Estimate) -> str:
    return interval(found.scaled(100), 0, "%")


def amounts(found: Estimate, below: float = 1, above: float = math.inf) -> str:
    """Write a count that is 0 where it lies below a range, and infinite where it lies above."""

    def word(value: float) -> str:
        if value == 0:
            return f"under {amount(below)}"
        return f"over {amount(above)}" if math.isinf(value) and math.isfinite(above) else amount(value)

    if math.isnan(found.value):
        return f"at least {amount(found.low)}" if math.isfinite(found.low) else NONE
    if math.isnan(found.low) or word(found.low) == word(found.high):
        return word(found.value)
    return f"{word(found.value)} [{word(found.low)}, {word(found.high)}]"


def counted(count: float, noun: str, plural: str = "") -> str:
    return f"{count:,.10g} {noun if count == 1 else plural or f'{noun}s'}"


def listed(words: Sequence[str], most: int = 4) -> str:
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(names: Sequence[str]) -> str:
    return listed([f"'{name}'" for name in names])


def filled(table: Table, most: int | None = None) -> Table:
    """Leave out the columns that hold nothing, and those past `most`."""
    kept = [n for n in range(len(table.columns)) if any(row[n] != NONE for row in table.rows)][:most]
    return table._replace(
        columns=[table.columns[n] for n in kept], rows=[[row[n] for n in kept] for row in table.rows]
    )


class Scale(NamedTuple):
    """How the values of one measure are named and written."""

    measure: Measure
    unit: str  # of a gain
    between: tuple[int, int] | None

    @classmethod
    def of(cls, result: Analysis, measure: Measure | None = None) -> "Scale":
        measure, log = measure or result.measure, result.log
        if measure.is_share:
            return cls(measure, "percentage points", result.settings.between)
        summed = log is not None and (log.reduce == "sum" or log.span == "first")
        unit = "nats per token" if measure.per_token and not summed else "nats"
        return cls(measure, unit, result.settings.between)

    @property
    def name(self) -> str:
        return self.measure.label

    @property
    def is_share(self) -> bool:
        return self.measure.is_share

    @property
    def level_label(self) -> str:
        return self.name if self.is_share else f"{self.name} ({self.unit})"

    @property
    def over_span(self) -> str:
        return " from step {:,} to step {:,}".format(*self.between) if self.between else ""

    @property
    def final_gain(self) -> str:
        return f"gain{self.over_span}" if self.between else "final gain"

    @property
    def ends(self) -> list[str]:
        """The names of the levels `start` and `end`."""
        return [f"step {step:,}" for step in self.between] if self.between else ["first step", "last step"]

    def level(self, found: Estimate) -> str:
        return percent(found) if self.is_share else interval(found)

    def gain(self, found: Estimate) -> str:
        return interval(found.scaled(100), 1) if self.is_share else interval(found)

    def said(self, found: Estimate) -> str:
        """A gain with its unit, for a sentence."""
        return f"{self.gain(found)} {self.unit}" + (" (no interval)" if math.isnan(found.low) else "")
