"""What was run, as far as the log says."""

import itertools
import math
from collections import Counter, defaultdict

from analysis.report.wording import amount, counted
from analysis.stats.run import Analysis
from probes.log.types import Arm, ProbeLog, regime_named


def arm_schedules(log: ProbeLog) -> dict[str, str]:
    steps: dict[int, Counter[int]] = defaultdict(Counter)  # by fact, then step: the copies
    for injection in log.injections:
        steps[injection.fact][injection.step] += 1
    copies = log.meta.get("copies") or {}
    return {
        arm.name: f"{counted(len(arm.facts), 'fact')}, {_timing(arm, steps, copies.get(arm.name))}"
        for arm in log.arms
    }


def _most(counts: set[int]) -> str:
    return f"up to {max(counts)}" if len(counts) > 1 else str(max(counts))


def _timing(arm: Arm, steps: dict[int, Counter[int]], in_data: float | None) -> str:
    regime = regime_named(arm.regime)
    shown = [steps[fact] for fact in arm.facts if fact in steps]
    if regime.taught and not regime.injected:
        text = "in the training data at unknown steps"
        if in_data:
            text += f", with {counted(in_data, 'copy', 'copies')} each"
        if shown:  # by the run that this one branched off
            text += f", and {len(shown)} of them injected earlier"
        return text
    if not shown:
        return "never injected" if regime.injected or regime.is_control else "only watched"

    times = {len(by_step) for by_step in shown}
    gaps = {later - earlier for by_step in shown for earlier, later in itertools.pairwise(sorted(by_step))}
    copies = {count for by_step in shown for count in by_step.values()}
    first, last = min(map(min, shown)), max(map(max, shown))

    which = "each" if len(shown) == len(arm.facts) else f"{len(shown)} of them"
    count = "once" if max(times) == 1 else f"{_most(times)} times"
    parts = [f"{which} shown {count}{regime.wording}"]
    if len(gaps) == 1:
        parts.append(f"every {counted(gaps.pop(), 'step')}")
    parts.append(f"at step {first:,}" if first == last else f"between steps {first:,} and {last:,}")
    if max(copies) > 1:
        parts.append(f"with {_most(copies)} copies in a batch")
    return ", ".join(parts)


def learning_rate(log: ProbeLog, configured: bool = True) -> str | None:
    rates = [rate for rate in log.train.get("lr", ()) if not math.isnan(rate)]
    if rates:  # a trainer may give none
        low, high = f"{min(rates):.3g}", f"{max(rates):.3g}"
        return low if low == high else f"between {low} and {high}"
    rate = ((log.meta.get("config") or {}).get("train") or {}).get("lr")
    return None if rate is None or not configured else f"{rate:.3g}"


def batch(result: Analysis) -> str | None:
    changes = result.meta.get("tokens_per_step_changes")
    if changes:
        return ", then ".join(f"{size:,} tokens per step from step {step:,}" for step, size in changes)
    if not result.settings.tokens_per_step:
        return None
    text = f"{result.settings.tokens_per_step:,} tokens per step"
    rows, length = result.meta.get("batch_size"), result.meta.get("seq_len")
    if rows and length:
        text += f" ({counted(rows, 'row')} of {length:,})"
    return text


def about_run(result: Analysis) -> dict[str, str]:
    log, meta = result.log, result.meta
    if log is None:
        return {}
    lines = [f"{name}: {text}" for name, text in arm_schedules(log).items()]
    size = meta.get("parameters") and f"{amount(meta['parameters'])} parameters"
    branch, scored = meta.get("branch"), counted(len(log.steps), "checkpoint" if "trace" in meta else "step")
    codes = {warning.code for warning in result.warnings}
    about = {
        "model": ", ".join(str(part) for part in (meta.get("model"), meta.get("revision"), size) if part),
        "branch": branch and f"goes on from {branch['run']} at step {branch['step']:,}",
        "learning rate": learning_rate(log),
        "batch, assumed" if "assumed-batch" in codes else "batch": batch(result),
        "scored": f"{counted(len(log.probes), 'probe')} at {scored}, from step {log.steps[0]:,} to {log.steps[-1]:,}",
        "schedule, assumed" if "assumed-schedule" in codes else "schedule": "\n".join(lines),
    }
    return {key: value for key, value in about.items() if value}
