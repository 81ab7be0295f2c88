"""Every text that is scored for a list of probes: their targets, choices and foils. It needs no model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from fictional_knowledge.schema import Fact, Probe
from probes.design_checks import crossing_foils_warning
from probes.foils import foil_warning
from probes.log.notices import Notice
from probes.log.types import Arm
from probes.scoring.joints import Joint
from probes.scoring.spans import (
    TokenSpan,
    check_fit,
    describe,
    find_spans,
    shared_length,
    spans_after,
    straddle_warning,
)


@dataclass(frozen=True)
class ProbeTexts:
    probes: Sequence[Probe]
    foil_table: np.ndarray  # (probes, foils), as `choose_foils` gives it
    targets: list[TokenSpan]  # one a probe
    choices: list[TokenSpan]  # probe by probe
    nested_choices: np.ndarray  # (pairs, 2): the numbers of a choice, and of a longer one that begins with it
    foils: list[TokenSpan]  # one for each entry of `foil_table` but the -1s, row by row

    def values_per_row(self, top_k: int = 0) -> int:
        """Return how many 4-byte numbers a scored step adds to the log, sentences and passages aside."""
        tokens = sum(len(span.target) for span in self.targets)
        return tokens * (3 + 2 * top_k) + len(self.choices) + 2 * self.foil_table.size


def tokenise_probes(
    tokenizer: Any,
    facts: Sequence[Fact],
    probes: Sequence[Probe],
    prefix: Sequence[int],
    joint: Joint,
    foils: np.ndarray,
    config: Any,
) -> ProbeTexts:
    """Tokenise them all, and refuse any that a model with this `config` cannot read."""
    targets = find_spans(tokenizer, probes, prefix, joint, facts)
    check_fit(targets, map(describe, probes), config)
    _check_known(tokenizer, probes, targets)
    by_probe = spans_after(tokenizer, probes, [probe.choices for probe in probes], prefix, joint, facts)
    choices: list[TokenSpan] = []
    nested = []
    for probe, spans in zip(probes, by_probe, strict=True):
        _check_distinct(probe, spans)
        nested += [(len(choices) + short, len(choices) + long) for short, long in _nested(spans)]
        choices += _after_one_context(probe, spans)
    check_fit(
        choices, (f"{describe(p)} with the choice {c!r:.40}" for p in probes for c in p.choices), config
    )
    owners = [probes[number] for number in np.nonzero(foils >= 0)[0].tolist()]
    inputs = [probes[number] for number in foils[foils >= 0]]
    by_foil = spans_after(tokenizer, inputs, [[probe.target] for probe in owners], prefix, joint, facts)
    after_foils = [span for (span,) in by_foil]
    pairs = zip(owners, inputs, strict=True)
    check_fit(
        after_foils, (f"the target of {describe(p)} after its foil, {describe(f)}," for p, f in pairs), config
    )
    return ProbeTexts(probes, foils, targets, choices, np.array(nested, np.int64).reshape(-1, 2), after_foils)


def _check_known(tokenizer: Any, probes: Sequence[Probe], spans: Sequence[TokenSpan]) -> None:
    """A target of unknown tokens alone would get the score of any other such text."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    for probe, span in zip(probes, spans, strict=True):
        if unknown not in span.target or tokenizer.unk_token in probe.target:
            continue
        if not tokenizer.decode([token for token in span.target if token != unknown]).strip():
            raise InputError(
                f"{describe(probe)}: the tokenizer reads the target {probe.target!r:.40} as {tokenizer.unk_token}, "
                "so no model can give it. Reword the target, or use a model whose tokenizer can spell it."
            )


def _check_distinct(probe: Probe, spans: Sequence[TokenSpan]) -> None:
    spelt: dict[tuple[int, ...], str] = {}
    for choice, span in zip(probe.choices, spans, strict=True):
        other = spelt.setdefault(span.ids, choice)
        if other.strip() != choice.strip():
            raise InputError(
                f"{describe(probe)}: the choices {other!r:.40} and {choice!r:.40} have the same tokens, so no model "
                "can tell them apart. Remove or reword one."
            )


def _after_one_context(probe: Probe, spans: Sequence[TokenSpan]) -> list[TokenSpan]:
    """Score all choices from the same token on.

    One choice may merge with the end of the input where another does not. Both must then pay for that end.
    """
    if not spans:
        return []
    context = spans[0].ids[: spans[0].start]
    start = min(shared_length(context, span.ids[: span.start]) for span in spans)
    if start == 0:
        raise InputError(f"{describe(probe)}: the input has no token that all choices share. Make it longer.")
    return [span if span.start == start else replace(span, start=start) for span in spans]


def _nested(spans: Sequence[TokenSpan]) -> list[tuple[int, int]]:
    """Pair each choice with those that go on from its tokens, unless a third lies between the two."""
    places = defaultdict(list)  # a list only for a choice that is given twice
    for place, span in enumerate(spans):
        places[span.ids].append(place)
    pairs = []
    begun: list[tuple[int, ...]] = []  # the choices that the present one begins with, shortest first
    for ids in sorted(places):
        while begun and ids[: len(begun[-1])] != begun[-1]:
            begun.pop()
        if begun:
            pairs += [(short, places[ids][0]) for short in places[begun[-1]]]
        begun.append(ids)
    return pairs


def text_warnings(texts: ProbeTexts, arms: Sequence[Arm]) -> list[Notice]:
    """Return what a user should know before these texts are scored."""
    warnings = [
        straddle_warning(texts.probes, texts.targets),
        foil_warning(texts.probes, arms, texts.foil_table),
        crossing_foils_warning(texts.probes, arms, texts.foil_table),
    ]
    return [warning for warning in warnings if warning]


def start_token_warning(of_probes: Sequence[int], of_passages: Sequence[int], fix: str) -> Notice | None:
    if list(of_probes) == list(of_passages):
        return None
    return Notice(
        "start-token-mismatch",
        f"Either the probes or the passages lack the start token that the others have. {fix}",
    )
