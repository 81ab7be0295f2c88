"""Coverage on a real log: its right answers are dealt again, so that the true gain is 0 and all else is real.

In the trained arms, that makes each fact one that was taught somebody else's answers.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from analysis import Settings, analyze
from analysis.stats.prepared import PreparedLog
from probes.choices import Choices, choice_sets
from probes.foils import choose_foils
from probes.log.types import Arm, Injection


def dealt_again(log, rng):
    """Shuffle the answers among the probes of an arm that offer the same choices, and draw new foils."""
    choices, probes = Choices(log.probes), list(log.probes)
    for arm in log.arms:
        numbers = np.array([n for n, probe in enumerate(probes) if probe.fact in arm.facts])
        for alike in choice_sets(log.probes, choices.offsets, numbers):
            members = numbers[alike.members]
            for number, other in zip(members, rng.permutation(members), strict=True):
                probes[number] = replace(probes[number], target=log.probes[other].target)

    def score(target_of, input_of):
        """NaN where that input does not offer that target, so the log has no score for it."""
        target, offered = probes[target_of].target, probes[input_of].choices
        if input_of < 0 or target not in offered:
            return np.full(len(log.steps), np.nan)
        return log.choice_logprob[:, choices.offsets[input_of] + offered.index(target)]

    foils, choices = choose_foils(probes, log.arms, 1, int(rng.integers(2**32))), Choices(probes)
    right = np.transpose([score(n, n) for n in range(len(probes))])
    # Specific gains are kept for the pools that all people share, where every foil has a score.
    shared = np.array([len(probe.choices) == max(len(p.choices) for p in probes) for probe in probes])
    specific = right - np.transpose([score(n, foil) for n, (foil,) in enumerate(foils)])
    measures = {
        "specific": np.where(shared, specific, np.nan),
        "margin": choices.margin(log.choice_logprob),
        "accuracy": choices.accuracy(log.choice_logprob),
    }
    return replace(
        log, probes=tuple(probes), logprob=right, measures=measures, foils=foils, greedy=None, warnings=()
    )


def controls_only(log):
    """Half of the controls pose as an injected arm."""
    (controls,) = (arm.facts for arm in log.arms if arm.regime == "control")
    first, second = controls[: len(controls) // 2], controls[len(controls) // 2 :]
    arms = (Arm("posing", "once", first), Arm("control", "control", second))
    return replace(log, arms=arms, injections=tuple(Injection(0, fact) for fact in first))


def coverage(logs, deals):
    """By measure and kind: how often the final gain's interval holds 0, and its width over what the deals need."""
    rng, seen = np.random.default_rng(0), defaultdict(lambda: defaultdict(list))
    for number, log in enumerate(logs):
        log = replace(log, steps=log.steps[[0, -1]], choice_logprob=log.choice_logprob[[0, -1]])
        for _ in range(deals):
            prepared = PreparedLog(dealt_again(log, rng), Settings(resamples=200))
            for measure in (measure for measure in prepared.scores if measure.needs):
                for cell in (cell for cell in prepared.cells(measure) if cell.controls):
                    gain = cell.compared.gain(cell.final_changes(cell.compared))
                    seen[measure.name, cell.kind][number, cell.timing.arm.name].append(
                        (gain.value, gain.low, gain.high)
                    )
    found = {}
    for key, arms in seen.items():
        value, low, high = np.moveaxis(list(arms.values()), 2, 0)  # each (arms of all logs, deals)
        held = (low <= 1e-9) & (high >= -1e-9)
        found[key] = held.mean(), (high - low).mean() / (2 * 1.96 * value.std(1).mean())
    return found


def false_claims(logs, deals):
    """The share of reports that say that anything was learned, kept or forgotten, or that two arms differ."""
    rng, wrong = np.random.default_rng(1), []
    for log in logs:
        for _ in range(deals):
            result = analyze(dealt_again(log, rng), Settings(measure="accuracy"))
            differ = any(result.test.sign(item.difference) for item in result.claims.differences)
            wrong.append(differ or any(verdict.learned for verdict in result.verdicts))
    return np.mean(wrong)
