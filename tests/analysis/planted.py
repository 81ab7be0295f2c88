"""Logs with known answers."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from fictional_knowledge.schema import PAPER_KINDS, Probe
from injection.schedule import as_schedule, expand_schedule
from probes.choices import Choices
from probes.foils import choose_foils
from probes.log.types import Arm, Injection, ProbeLog, Replies


@dataclass(frozen=True)
class Planted:
    """An arm whose every encounter adds `gain` at `peak` steps, which then decays as 1 − decay·log₁₀ t."""

    name: str = "once"
    facts: int = 8
    steps: tuple = (0,)
    gain: float = 1.0
    decay: float = 0.25
    peak: int = 5
    stagger: int = 0
    regime: str = ""

    def trace(self, age):
        kept = np.maximum(1 - self.decay * np.log10(np.maximum(age - self.peak, 1)), 0)
        return self.gain * np.clip(age / self.peak, 0, 1) * kept

    def curve(self, step):
        return sum(self.trace(step - start) for start in self.steps)


def planted_log(
    *arms,
    controls=8,
    last=200,
    probes=5,
    kinds=PAPER_KINDS[:1],
    noise=0.0,
    walk=0.0,
    drift=0.0,
    spread=0.0,
    seed=0,
):
    """`noise` is white; `walk` moves each probe, each fact and (alike for every seed) all facts;
    `spread` is the
    standard deviation of the log of a fact's size, and of a probe's. Later kinds gain half as much."""
    rng = np.random.default_rng(seed)
    facts = sum(arm.facts for arm in arms) + controls
    step = np.arange(last + 1)
    shape = (last + 1, facts, len(kinds), probes)
    values = rng.uniform(-14, -9, shape[1:]) + drift * step[:, None, None, None]
    if noise:
        values += noise * rng.standard_normal(shape)
    if walk:
        values += np.cumsum(walk * rng.standard_normal(shape), axis=0)
        values += np.cumsum(walk * rng.standard_normal((*shape[:2], 1, 1)), axis=0)
        values += np.cumsum(walk * np.random.default_rng(7).standard_normal((last + 1, 1, 1, 1)), axis=0)
    sizes = rng.lognormal(-(spread**2) / 2, spread, (facts, 1, 1)) * 0.5 ** np.arange(len(kinds))[:, None]
    sizes = sizes * rng.lognormal(-(spread**2) / 2, spread, shape[1:])
    described, injections, first = [], [], 0
    for arm in arms:
        for order, fact in enumerate(range(first, first + arm.facts)):
            values[:, fact] += arm.curve(step - order % 6 * arm.stagger)[:, None, None] * sizes[fact]
            injections += [Injection(start + order % 6 * arm.stagger, fact) for start in arm.steps]
        regime = arm.regime or ("once" if len(arm.steps) == 1 else "duplicate")
        described.append(Arm(arm.name, regime, tuple(range(first, first + arm.facts))))
        first += arm.facts
    if controls:
        described.append(Arm("control", "control", tuple(range(first, facts))))
    return ProbeLog(
        source="planted",
        steps=step,
        logprob=values.reshape(last + 1, -1).astype(np.float32),
        probes=tuple(
            Probe(fact, kind, index, f"Fact {fact} has a {kind} probe", f"number {index}")
            for fact in range(facts)
            for kind in kinds
            for index in range(probes)
        ),
        arms=tuple(described),
        injections=tuple(injections),
        passages=tuple(f"The passage of fact {fact}." for fact in range(facts)),
        meta={"tokens_per_step": 1000},
    )


def scheduled_log(schedule, curve, facts, last=60, probes=3, noise=0.0, drift=0.0, seed=0):
    """A log of real schedule entries. `curve(ages)` is a fact's gain from (rows, copies) of its copies' ages."""
    step = np.arange(last + 1)
    arms, injections = expand_schedule(as_schedule(schedule), facts)
    shown = defaultdict(list)
    for injection in injections:
        shown[injection.fact].append(injection.step)
    log = planted_log(controls=facts, last=last, probes=probes, drift=drift, noise=noise, seed=seed)
    for fact, steps in shown.items():
        log.logprob[:, fact * probes : (fact + 1) * probes] += curve(step[:, None] - np.array(steps))[:, None]
    meta = log.meta | {"config": {"schedule": schedule}, "seed": seed}
    return replace(log, arms=tuple(arms), injections=tuple(injections), meta=meta)


def quiz_log(
    *arms,
    controls=16,
    last=60,
    probes=3,
    pool=8,
    inputs=0.0,
    rivalry=0.0,
    noise=0.0,
    seed=0,
    spread=0.0,
    balanced=False,
    foils=1,
    popularity=0.5,
):
    """Every probe chooses among `pool` values, and the score of an input with a value is a sum of:

    the value's familiarity, which grows in every arm and more in injected ones; what the input adds to any
    value, of size `inputs`; the arm's planted curve if the value is the right one, and minus `rivalry` times
    it if not; and a random walk of size `noise`. `spread` varies the facts, and `balanced` deals values evenly.
    """
    rng, log = np.random.default_rng(seed), planted_log(*arms, controls=controls, last=last, probes=probes)
    facts = len(log.probes) // probes
    owners, each = np.arange(facts).repeat(probes), np.arange(facts * probes)
    targets = rng.integers(pool, size=(facts, probes))
    known, familiar = np.zeros((2, last + 1, facts))
    for arm, described in zip((*arms, Planted(gain=0)), log.arms, strict=False):
        own = list(described.facts)
        known[:, own] = arm.curve(log.steps)[:, None] * rng.lognormal(-(spread**2) / 2, spread, len(own))
        familiar[:, own] = (described.regime != "control") * 2 * (log.steps > arm.steps[0])[:, None]
        if balanced:
            targets[own] = np.transpose([rng.permutation(len(own)) % pool for _ in range(probes)])
    targets, grown = targets.ravel(), np.sqrt(log.steps / last)[:, None]
    # It is alike for every seed.
    popularity = np.random.default_rng(7).normal(1, popularity, (probes, pool))[each % probes]
    by_input = inputs * (rng.standard_normal(len(each)) + 0.5 * rng.standard_normal(facts)[owners])
    table = -12 + grown[..., None] * (popularity + by_input[:, None])  # (rows, probes, pool)
    table += familiar[:, owners, None] + known[:, owners, None] * np.where(
        np.arange(pool) == targets[:, None], 1, -rivalry
    )
    if noise:
        table += noise * (rng.standard_normal(table.shape) / np.sqrt(last)).cumsum(0)
        table += noise * rng.standard_normal(table.shape[1:])
    described = tuple(
        replace(p, input=f"Fact {p.fact} has as {p.index}", target=f"{p.index} {target}", choices=choices)
        for p, target in zip(log.probes, targets, strict=True)
        for choices in [tuple(f"{p.index} {value}" for value in range(pool))]
    )
    foils = choose_foils(described, log.arms, foils, seed)
    right = table[:, each, targets]
    others = np.where(np.arange(pool) == targets[:, None], -np.inf, table)
    measures = {
        "specific": np.where(foils[:, 0] < 0, np.nan, right - table[:, foils, targets[:, None]].mean(2)),
        "margin": right - (table.sum(2) - right) / (pool - 1),
        "accuracy": right > others.max(2),
    }
    rank = 1 + (others >= right[..., None]).sum(2)
    return replace(
        log,
        logprob=right.astype(np.float32),
        probes=described,
        measures={name: values.astype(np.float32) for name, values in measures.items()},
        foils=foils,
        choice_logprob=table.reshape(last + 1, -1).astype(np.float32),
        greedy=rank == 1,
        first_rank=rank.astype(np.int32),
    )


def versions_log(*arms, replaces=None, controls=16, last=120, noise=0.0, spread=0.0, popularity=1.5, seed=0):
    """Balanced biographies with 2 attributes of 8 values. `replaces` maps a new arm's name to an old arm's.

    A person's score for a value is its popularity, plus the planted curve of each version that has it, plus noise.
    Values have 1 to 3 tokens, and the log holds means per token.
    """
    rng, log = np.random.default_rng(seed), planted_log(*arms, controls=controls, last=last, probes=2)
    by_name, facts = {arm.name: list(arm.facts) for arm in log.arms}, len(log.passages)
    targets, people, older = np.zeros((facts, 2), int), np.arange(facts), {}
    for own in by_name.values():
        targets[own] = np.transpose([rng.permutation(len(own)) % 8 for _ in range(2)])
    for new, old in (replaces or {}).items():
        pairs = dict(zip(by_name[new], by_name[old], strict=False))
        targets[list(pairs)] = (targets[list(pairs.values())] + [1, 3]) % 8
        people[list(pairs)] = list(pairs.values())
        older |= pairs
    table = -9 + np.random.default_rng(7).normal(0, popularity, (2, 8)) * np.ones((last + 1, facts, 1, 1))
    table += noise * (rng.standard_normal(table.shape) / np.sqrt(last)).cumsum(0)  # (rows, people, 2, 8)
    table += noise * rng.standard_normal(table.shape[1:])
    for arm in arms:
        for fact in by_name[arm.name]:
            size = rng.lognormal(-(spread**2) / 2, spread)
            table[:, people[fact], [0, 1], targets[fact]] += size * arm.curve(log.steps)[:, None]
    table, targets = table[:, people].reshape(last + 1, -1, 8), targets.ravel()
    probes = tuple(
        replace(
            probe,
            input=f"Person {people[probe.fact]} has as {probe.index}",
            target=f"v{probe.index}{target}",
            choices=tuple(f"v{probe.index}{value}" for value in range(8)),
            replaces=older.get(probe.fact),
        )
        for probe, target in zip(log.probes, targets, strict=True)
    )
    sums, tokens, choices = table.reshape(last + 1, -1), 1 + targets % 3, Choices(probes)
    return replace(
        log,
        probes=probes,
        logprob=(table[:, np.arange(len(probes)), targets] / tokens).astype(np.float32),
        offsets=np.r_[0, tokens.cumsum()],
        choice_logprob=sums.astype(np.float32),
        measures={"margin": choices.margin(sums), "accuracy": choices.accuracy(sums)},
    )


def with_replies(log, steps):
    """The model says nothing useful at step 0, and later its likeliest choice."""
    picks = Choices(log.probes).picks(log.choice_logprob[np.searchsorted(log.steps, steps)])
    texts = [
        [f" {p.choices[pick]}, I think" if step else " the" for p, pick in zip(log.probes, row, strict=True)]
        for step, row in zip(steps, picks, strict=True)
    ]
    return replace(log, replies=Replies(np.array(steps), np.array(texts, object)))


def at_steps(log, steps):
    """The log of a trace that has only these steps."""
    rows = np.searchsorted(log.steps, steps)
    arrays = ("steps", "logprob", "choice_logprob", "greedy", "first_rank")
    thinned = {name: getattr(log, name)[rows] for name in arrays if getattr(log, name) is not None}
    return replace(log, **thinned, measures={name: values[rows] for name, values in log.measures.items()})


def without_injections(log, **regimes):
    """Give the named arms a regime that has no injections."""
    arms = tuple(replace(arm, regime=regimes.get(arm.name, arm.regime)) for arm in log.arms)
    facts = {fact for arm in arms if arm.name in regimes for fact in arm.facts}
    return replace(
        log, arms=arms, injections=tuple(item for item in log.injections if item.fact not in facts)
    )
