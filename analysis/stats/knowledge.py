"""How much of a final gain in log probability is specific to the fact, and how much is familiarity."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from analysis.stats.bootstrap import ratio
from analysis.stats.changes import Compared
from analysis.stats.estimates import Estimate, average, difference, estimate
from analysis.stats.prepared import PreparedLog
from probes.log.types import regime_named
from probes.measures import LOGPROB, SPECIFIC


@dataclass(frozen=True)
class Share:
    """On the probes that have foils."""

    arm: str
    kind: str | None  # None for the mean over the arm's kinds
    total: Estimate  # the gain in log probability
    specific: Estimate
    familiarity: Estimate  # total minus specific
    share: Estimate  # specific over total; unknown where the total may be 0


def specific_shares(prepared: PreparedLog) -> tuple[Share, ...]:
    if SPECIFIC not in prepared.scores:
        return ()
    has_foils = ~np.isnan(prepared.scores[SPECIFIC]).all(0)
    arms: dict[str, dict[str, tuple[Estimate, Estimate]]] = defaultdict(dict)
    for cell, plain in zip(prepared.cells(SPECIFIC), prepared.cells(LOGPROB, has_foils), strict=True):
        if not (cell.controls and plain.compared.controls and regime_named(cell.timing.arm.regime).taught):
            continue
        # Both gains are resampled by the foils' teams, so that they pair up.
        paired = Compared(
            replace(plain.compared.probes, resampler=cell.probes.resampler),
            replace(plain.compared.controls, resampler=cell.controls.resampler),
            prepared.index,
        )
        total, specific = (
            compared.gain(cell.final_changes(compared)) for compared in (paired, cell.compared)
        )
        if specific.known:
            arms[cell.timing.arm.name][cell.kind] = total, specific
    shares = []
    for arm, kinds in arms.items():
        totals, specifics = zip(*kinds.values(), strict=True)
        shares.append(_share(arm, None, average(totals), average(specifics)))
        shares += [_share(arm, kind, *gains) for kind, gains in kinds.items()]
    return tuple(shares)


def _share(arm: str, kind: str | None, total: Estimate, specific: Estimate) -> Share:
    share = Estimate()
    if total.positive and total.draws is not None and specific.draws is not None:
        share = estimate(ratio(specific.draws, total.draws))
    return Share(arm, kind, total, specific, difference(total, specific), share)
