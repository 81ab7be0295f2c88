"""Every text that is scored for a list of probes: their targets, choices and foils. It needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fictional_knowledge.schema import Fact, Probe
from probes.design_checks import crossing_foils_warning
from probes.foils import foil_warning
from probes.log.notices import Notice
from probes.log.types import Arm
from probes.scoring.joints import Joint, joint_warning
from probes.scoring.spans import TokenSpan, check_fit, describe, find_spans, spans_after, straddle_warning


@dataclass(frozen=True)
class ProbeTexts:
    probes: Sequence[Probe]
    joint: Joint
    foil_table: np.ndarray  # (probes, foils), as `choose_foils` gives it
    targets: list[TokenSpan]  # one a probe
    choices: list[TokenSpan]  # probe by probe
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
    by_probe = spans_after(tokenizer, probes, [probe.choices for probe in probes], prefix, joint, facts)
    choices = [span for spans in by_probe for span in spans]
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
    return ProbeTexts(probes, joint, foils, targets, choices, after_foils)


def text_warnings(
    texts: ProbeTexts, facts: Sequence[Fact], arms: Sequence[Arm], joint_fix: str = "probe.joint: auto"
) -> list[Notice]:
    """Return what a user should know before these texts are scored. `joint_fix` spells the setting for them."""
    warnings = [
        straddle_warning(texts.probes, texts.targets),
        joint_warning(facts, texts.probes, texts.joint, joint_fix),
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
