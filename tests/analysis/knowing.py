"""Runs whose margin or accuracy follows the threshold's model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from analysis import Settings, analyze
from tests.analysis.planted import Planted, planted_log

CHANCE = 0.125


def drive(ages):
    """The model, written out: height / scale 0.2, decay 0.5, delay 10, power 2, with the peak after one step."""
    ages = [age for age in ages if age > 0]
    kept = max(0, 1 - 0.5 * math.log10(1 + (min(ages, default=1) - 1) / 10))  # since the last encounter
    return (0.2 * len(ages) * kept) ** 2


LINKS = {
    "margin": lambda u: 1.5 * math.log(1 + u),
    "accuracy": lambda u: 0.8 * u / (1 + u),
}


def left(measure, interval, times):
    return LINKS[measure](drive(interval * np.arange(1, times + 1))) + CHANCE * (measure == "accuracy")


@dataclass(frozen=True)
class Accelerating(Planted):
    measure: str = "margin"

    def curve(self, step):
        return self.gain * np.array([LINKS[self.measure](drive(now - np.array(self.steps))) for now in step])


def every(interval, times=12, **more):
    return Accelerating(f"{times}x{interval}", steps=tuple(range(0, times * interval, interval)), **more)


def run(*arms, thin=1, seed=0, last=400, extra=(), aptitude=np.ones_like, resamples=200, **world):
    log, measure = planted_log(*arms, last=last, seed=seed, **{"noise": 0.002} | world), arms[0].measure
    values = (log.logprob - log.logprob[0]) * aptitude(log.steps)[:, None] + CHANCE * (measure == "accuracy")
    log = replace(
        log,
        steps=log.steps[::thin],
        logprob=log.logprob[::thin],
        measures={measure: values[::thin]},
        injections=(*log.injections, *extra),
        meta=log.meta | {"seed": seed},
    )
    return analyze(log, Settings(window=8, resamples=resamples, measure=measure))
