"""How often the 95% intervals hold the truth, over simulated runs."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from analysis import Estimate, Settings, analyze, compare, find_thresholds
from analysis.stats.doses import fit_hill
from analysis.stats.run import remeasure
from probes.measures import MEASURES
from tests.analysis import knowing
from tests.analysis.planted import Planted, planted_log, quiz_log, scheduled_log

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
    return _shares(seen, truth)


def _shares(seen, truth):
    return {
        name: float(
            np.mean([item.low <= truth[name] <= item.high for item in items if not np.isnan(item.low)])
        )
        for name, items in seen.items()
    }


# How foils tie facts together: hardly, through what inputs add to any value, or through rivalry between values.
QUIZ = {"last": 50, "noise": 0.5, "spread": 0.5}
QUIZ_WORLDS = {
    "mixed": {"inputs": 0.4, "rivalry": 0.3},
    "inputs": {"inputs": 0.8},
    "rivalry": {"rivalry": 1.0},
    "balanced": {"inputs": 0.4, "rivalry": 0.3, "balanced": True, "popularity": 1.5},
}
QUIZ_MEASURES = {"mixed": ("specific", "margin", "accuracy"), "balanced": ("logprob", "margin", "accuracy")}


def measure_quiz(facts, controls, seed, resamples, world):
    log = quiz_log(Planted(facts=facts, gain=2.0), controls=controls, seed=seed, **QUIZ | QUIZ_WORLDS[world])
    result = analyze(
        replace(log, greedy=None), Settings(window=10, resamples=resamples, seed=seed, measure="accuracy")
    )
    found = {"specific: share": result.shares[0].share}
    for name in QUIZ_MEASURES.get(world, ["specific"]):
        (group,) = remeasure(result, MEASURES[name]).groups
        statistics = ("final_gain", "end", "lost", "corrected_effectivity", "corrected_decay_constant")
        found |= {
            f"{name}: {statistic}": group.get(statistic)
            for statistic in statistics
            if statistic in group.estimates
        }
    return found


def quiz_coverage(facts, controls, runs, world, resamples=1000, population=4000):
    """The truth is what very many facts give."""
    truth, seen = measure_quiz(population, population, 10**6, 200, world), defaultdict(list)
    for seed in range(runs):
        for name, item in measure_quiz(facts, controls, seed, resamples, world).items():
            seen[name].append(item)
    return _shares(seen, {name: item.value for name, item in truth.items()})


def false_claims(facts, controls, runs, resamples=1000):
    """The share of reports with a false claim, where nothing is learned, or where nothing differs or is forgotten."""
    settings, wrong = Settings(window=5, resamples=resamples), defaultdict(list)
    world = {
        "controls": controls,
        "last": 16,
        "probes": 2,
        "kinds": "abc",
        "noise": 0.1,
        "walk": 0.03,
        "spread": 0.3,
    }
    arms = [Planted(name, facts, decay=0, peak=2) for name in "xyz"]
    for seed in range(runs):
        nothing = analyze(planted_log(*(replace(arm, gain=0) for arm in arms), seed=seed, **world), settings)
        wrong["nothing is learned"].append(any(verdict.rose for verdict in nothing.verdicts))
        same = analyze(planted_log(*arms, seed=seed, **world), settings)
        differ = any(same.test.sign(item.difference) for item in same.claims.differences)
        wrong["identical arms, no forgetting"].append(differ or any(v.forgetting for v in same.verdicts))
        found = compare([analyze(planted_log(arms[0], seed=[seed, n], **world), settings) for n in range(3)])
        forgets = any(verdict.forgetting for own in found.verdicts.values() for verdict in own)
        wrong["three runs compared"].append(bool(found.clear_differences) or forgets)
    return {name: float(np.mean(own)) for name, own in wrong.items()}


def knowing_coverage(facts, controls, seeds, runs):
    """Thresholds in margin, from a thinned log of staggered facts. The seeds' gains differ by 10%."""
    goal, seen = knowing.left("margin", 25, 6), defaultdict(list)
    world = {"last": 240, "thin": 2, "noise": 0.15, "walk": 0.02, "spread": 0.35, "controls": controls}
    for first in range(0, runs * seeds, seeds):
        gains = np.random.default_rng(first).normal(1, 0.1 * (seeds > 1), seeds)
        results = [
            knowing.run(knowing.every(10, facts=facts, stagger=1, gain=gain), seed=first + number, **world)
            for number, gain in enumerate(gains)
        ]
        (group,) = find_thresholds(results, goal, intervals=[25], times=[6]).groups
        seen["longest interval"].append(group.interval_steps)
        seen["predicted gain"].append(group.predictions[0].gain if group.predictions else Estimate())
    return _shares(seen, {"longest interval": 25, "predicted gain": goal})


def hill(copies):
    return 3 * copies**1.5 / (copies**1.5 + 5**1.5)


def dose_log(facts, seed, noise):
    """Six doses at random steps. A fact's gain follows `hill` in the copies that it has had so far."""
    schedule = [
        {
            "regime": "duplicate",
            "facts": f"{n * facts}-{(n + 1) * facts - 1}",
            "within": [0, 19],
            "seed": seed,
        }
        | {"times": min(2**n, 4), "copies": max(2**n // 4, 1)}
        for n in range(6)
    ]
    return scheduled_log(schedule, lambda ages: hill((ages > 0).sum(1)), 7 * facts, 20, 3, noise, -0.01, seed)


def dose_coverage(facts, runs):
    seen = defaultdict(list)
    for seed in range(runs):
        # The fit needs only the final gains, and so only the first row and the last.
        log = dose_log(facts, seed, noise=0.5)
        result = analyze(
            replace(log, steps=log.steps[[0, -1]], logprob=log.logprob[[0, -1]]), Settings(seed=seed)
        )
        seen["copies needed"].append(replace(result, level=hill(6)).doses[0].needed)
    return _shares(seen, {"copies needed": 6})


def left_out_errors(rows):
    """Predict each dose of each real curve from the others, by the fit and by a line in log(1 + copies).

    Return the two absolute errors in points of accuracy, each (curves, doses).
    """
    names = [name for name in rows[0] if name.endswith("x")]
    copies = np.array([0, *(float(name[:-1]) for name in names)])
    table = np.array([[float(row[name]) for name in ("holdout", *names)] for row in rows])
    errors = []
    for dose in range(1, len(copies)):
        rest = np.arange(len(copies)) != dose
        fitted = fit_hill(copies[rest], table[:, rest], 100).at(copies[[dose]])[:, 0]
        line = [np.interp(np.log1p(copies[dose]), np.log1p(copies[rest]), row[rest]) for row in table]
        errors.append(np.abs([fitted, line] - table[:, dose]))
    return np.transpose(errors, (1, 2, 0))
