"""How often the 95% intervals hold the truth, over simulated runs."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from analysis import Estimate, Settings, analyze, find_thresholds
from tests.analysis.planted import Planted, planted_log

# Facts differ by a skewed factor, wander on their own and together, and all drift down.
WORLD = {"last": 130, "noise": 0.04, "walk": 0.008, "drift": -0.002, "spread": 0.35}
ARMS = (
    Planted("once", gain=1.0),
    Planted("thrice", gain=0.6, steps=(0, 20, 40), stagger=1),
    Planted("nothing", gain=0.0),
)
FIT = ("effectivity", "decay_constant", "x_intercept_log10_steps")


def measure(facts, controls, seed, resamples, thresholds):
    log = planted_log(*(replace(arm, facts=facts) for arm in ARMS), controls=controls, seed=seed, **WORLD)
    result = analyze(log, Settings(window=15, resamples=resamples, seed=seed))
    once, thrice, nothing = result.groups
    found = {f"{side}{name}": once.get(f"{side}{name}") for side in ("", "corrected_") for name in FIT}
    found |= {f"staggered {name}": thrice.get(name) for name in ("effectivity", "corrected_effectivity")}
    found |= {
        "control_effectivity": thrice.get("control_effectivity"),
        "second encounter": thrice.raw.per_encounter[1],
        "retainability at 50": once.raw.retention.at[50],
        "r_squared": once.get("r_squared"),
        "corrected_effectivity of noise": nothing.get("corrected_effectivity"),
    }
    found |= {
        f"contrast in {item.metric}": item.difference
        for item in result.contrasts
        if (item.first, item.second) == ("thrice", "once")
    }
    if thresholds:
        group = find_thresholds(replace(result, groups=(thrice,)), 0.9, intervals=[30]).groups[0]
        found["longest interval"] = group.interval_steps
        found["predicted gain"] = group.predictions[0].gain if group.predictions else Estimate()
    return found


def coverage(facts, controls, runs, resamples=1000, thresholds=False, population=1800):
    """The truth is what was planted or, for the paper's biased measures, what very many facts give."""
    truth = {
        name: item.value for name, item in measure(population, population, 10**6, 200, thresholds).items()
    }
    truth |= {
        "corrected_effectivity": 1.0,
        "corrected_decay_constant": 0.25,
        "corrected_effectivity of noise": 0.0,
    }
    truth["corrected_x_intercept_log10_steps"] = 4.0
    seen = defaultdict(list)
    for seed in range(runs):
        for name, item in measure(facts, controls, seed, resamples, thresholds).items():
            seen[name].append(item)
    truth["r_squared"] = np.mean(
        [item.value for item in seen["r_squared"]]
    )  # it grows with the number of facts
    return {
        name: float(
            np.mean([item.low <= truth[name] <= item.high for item in items if not np.isnan(item.low)])
        )
        for name, items in seen.items()
    }
