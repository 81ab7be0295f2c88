"""The schedule: which fact is shown at which step, and in which wording."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from factcurve_core.errors import InputError
from factcurve_core.settings import ConfigSection, read_yaml, validate
from fictional_knowledge.schema import Fact
from probes.log.types import REGIMES, Arm, Injection, Regime

MAX_FACTS = 1_000_000
MAX_INJECTIONS = 5_000_000
NEVER_INJECTED = tuple(name for name, regime in REGIMES.items() if not regime.injected)
# `assign: random` leaves these where they are. The user's own data decides which facts are trained.
NEVER_DEALT = ("watch", "trained")


def _fact_ranges(value: Any) -> Iterator[range]:
    for item in value if isinstance(value, list | tuple | range) else [value]:
        for part in str(item).split(","):
            match = re.fullmatch(r"\s*(\d{1,30})\s*(?:[-–]\s*(\d{1,30})\s*)?", part)
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise ValueError(f"cannot read '{part.strip():.40}'; write numbers or ranges, as in 0-39, 45")
            yield range(int(match[1]), int(match[2] or match[1]) + 1)


def _within_limit(ranges: Iterable[range]) -> list[range]:
    """Count before any range is spelt out."""
    kept, count = [], 0
    for run in ranges:
        count += run.stop - run.start  # len() overflows on a huge range
        if run.stop > MAX_FACTS or count > MAX_FACTS:
            raise ValueError(f"the limit is {MAX_FACTS:,} facts")
        kept.append(run)
    return kept


def parse_fact_numbers(value: Any) -> list[int]:
    """Read `7`, `0-39`, `0-9, 20` or a list of those. A range includes both ends."""
    return [number for run in _within_limit(_fact_ranges(value)) for number in run]


def format_numbers(numbers: Sequence[int]) -> str:
    """Write numbers in their order, with runs as ranges: the inverse of `parse_fact_numbers`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


class ArmConfig(ConfigSection):
    regime: Regime
    facts: Annotated[list[int], BeforeValidator(parse_fact_numbers), Field(min_length=1)]
    name: str | None = None
    start: NonNegativeInt = 0
    every: PositiveInt | None = None
    times: Annotated[int, Field(gt=0, le=MAX_INJECTIONS)] | None = None
    steps: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    stagger: NonNegativeInt = 0
    within: tuple[NonNegativeInt, NonNegativeInt] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # of `within`; in a run, the run's by default
    # In each batch that shows the fact. Of a `trained` arm: in all of training, or None if that is not known.
    copies: Annotated[int, Field(gt=0, le=MAX_INJECTIONS)] | None = 1
    cycle: bool = False

    @model_validator(mode="after")
    def _check_timing(self) -> Self:
        periodic = bool(self.start or self.every or self.times)
        if self.cycle and self.regime != "paraphrase":
            raise ValueError("`cycle` goes round a fact's paraphrases, so it needs `regime: paraphrase`")
        if self.seed is not None and not self.within:
            raise ValueError("`seed` decides the random steps of `within`, which this arm does not have")
        timed = periodic or self.steps or self.stagger or self.within
        if self.regime == "trained":
            if timed:
                raise ValueError(
                    "a trained arm is in your data at unknown steps, so it takes only `facts`, `name` and `copies`"
                )
            if "copies" not in self.model_fields_set:
                object.__setattr__(self, "copies", None)  # the model is frozen
        elif self.copies is None:
            raise ValueError("`copies` needs a number")
        elif self.regime in NEVER_INJECTED:
            if timed or self.copies > 1:
                raise ValueError(
                    f"a {self.regime} arm is never injected, so it takes only `facts` and `name`"
                )
        elif self.within:
            first, last = self.within
            if self.start or self.every or self.steps or self.stagger:
                raise ValueError(
                    "`within` draws each fact's steps, so it takes no `start`, `every`, `steps` or `stagger`"
                )
            if not self.times and self.regime != "once":
                raise ValueError(f"a {self.regime} arm with `within` needs `times`")
            if last - first + 1 < (self.times or 1):
                raise ValueError(
                    f"`within: [{first}, {last}]` has fewer than {self.times or 1} steps. Widen it, or put "
                    "several `copies` in one batch."
                )
        elif self.steps:
            if periodic:
                raise ValueError("give either `steps`, or `start`, `every` and `times`")
            if sorted(set(self.steps)) != self.steps:
                raise ValueError("`steps` must rise, with no step twice")
        elif self.regime != "once" and not (self.times == 1 or (self.times and self.every)):
            raise ValueError(f"a {self.regime} arm needs `every` and `times`, or a list of `steps`")
        if self.regime == "once" and (self.every or len(self.encounters) > 1):
            raise ValueError("a `once` arm is injected one time; use `duplicate` to repeat a passage")
        return self

    @property
    def encounters(self) -> Sequence[int]:
        """One step an encounter: those of the arm's first fact, unless `within` draws each fact's own."""
        if self.regime in NEVER_INJECTED:
            return []
        every = self.every or 1
        return self.steps or range(self.start, self.start + (self.times or 1) * every, every)

    def steps_of(self, order: int, fact: int) -> list[int]:
        """Return the steps of the arm's `order`th fact."""
        if not self.within:
            return [step + order * self.stagger for step in self.encounters]
        # Floyd's sample without replacement, drawn from hashes, which no library version can change.
        size, chosen = self.within[1] - self.within[0] + 1, set[int]()
        for top in range(size - len(self.encounters), size):
            pick = int.from_bytes(hash_numbers(self.seed or 0, fact, top)) % (top + 1)
            chosen.add(top if pick in chosen else pick)
        return [self.within[0] + offset for offset in sorted(chosen)]


def hash_numbers(*numbers: int) -> bytes:
    """Return random bytes that depend on these numbers alone, and on no library's version."""
    return hashlib.sha256(" ".join(map(str, numbers)).encode()).digest()


def _few_facts_in_all(arms: Any) -> Any:
    """Many YAML aliases of one long range would fill the memory before their overlap is found."""

    def ranges(arm: Any) -> Iterator[range]:
        for key, value in arm.items() if isinstance(arm, dict) else ():
            with suppress(ValueError):  # the arm's own validation names it
                yield from _fact_ranges(value) if str(key).strip().lower() == "facts" else ()

    _within_limit(run for arm in (arms if isinstance(arms, list) else ()) for run in ranges(arm))
    return arms


Schedule = Annotated[list[ArmConfig], BeforeValidator(_few_facts_in_all)]


def shuffle_facts(schedule: Sequence[ArmConfig], seed: int, block: int = 1) -> list[ArmConfig]:
    """Permute the scheduled facts over all the arms' places, so that no arm is confounded with its facts.

    Facts 0 to `block` - 1 move together, and so on. Each arm must be made of whole blocks.
    """
    dealt = [arm for arm in schedule if arm.regime not in NEVER_DEALT]
    blocks = sorted({fact // block for arm in dealt for fact in arm.facts})
    shuffled = sorted(blocks, key=lambda number: hash_numbers(seed, number))
    swap = {
        old * block + place: new * block + place
        for old, new in zip(blocks, shuffled, strict=True)
        for place in range(block)
    }
    return [
        arm.model_copy(update={"facts": [swap.get(fact, fact) for fact in arm.facts]}) for arm in schedule
    ]


def expand_schedule(
    schedule: Sequence[ArmConfig], n_facts: int, facts: Sequence[Fact] = ()
) -> tuple[list[Arm], list[Injection]]:
    """Return the arms, and the injections by step and fact.

    If the schedule has no control arm, the facts that it leaves out become one. Given the `facts`
    themselves, those with no passage are only watched, and a cycle goes round each fact's own paraphrases.
    """
    if sum(len(arm.facts) * len(arm.encounters) * (arm.copies or 1) for arm in schedule) > MAX_INJECTIONS:
        raise InputError(f"schedule: the limit is {MAX_INJECTIONS:,} injections")
    _check_fact_numbers(schedule, n_facts)
    no_passage = {number for number, fact in enumerate(facts) if not fact.passage}
    configs = _with_spare_arms(schedule, n_facts, no_passage)
    arms = [
        Arm(name, arm.regime, tuple(arm.facts)) for name, arm in zip(_names(configs), configs, strict=True)
    ]
    injections = []
    for arm in configs:
        for order, fact in enumerate(arm.facts):
            for encounter, step in enumerate(arm.steps_of(order, fact)):
                variant = 0  # the passage itself; 1 is its first paraphrase
                if arm.regime == "paraphrase":
                    variant = encounter
                if arm.cycle and facts:
                    # At least 2, so that a fact with no paraphrase is refused later, and not just repeated.
                    variant %= max(2, 1 + len(facts[fact].paraphrases))
                injections += [Injection(step, fact, variant)] * (arm.copies or 1)
    return arms, sorted(injections, key=lambda injection: (injection.step, injection.fact))


def _check_fact_numbers(schedule: Sequence[ArmConfig], n_facts: int) -> None:
    arm_of: dict[int, int] = {}  # by fact, the position of its arm
    for position, arm in enumerate(schedule):
        for fact in arm.facts:
            if fact >= n_facts:
                raise InputError(
                    f"schedule.{position}: there is no fact {fact}; the facts count from 0 to {n_facts - 1}"
                )
            if fact in arm_of:
                place = "this arm twice"
                if arm_of[fact] != position:
                    place = f"two arms, also schedule.{arm_of[fact]}"
                raise InputError(
                    f"schedule.{position}: fact {fact} is in {place}. A fact belongs to one arm."
                )
            arm_of[fact] = position


def schedule_meta(schedule: Sequence[ArmConfig], arms: Sequence[Arm]) -> dict[str, Any]:
    """Return what a log's `meta` keeps of a schedule. A dose series needs it, as injections do not show `within`."""
    entries = [
        arm.model_dump(mode="json", exclude_defaults=True) | {"facts": format_numbers(arm.facts)}
        for arm in schedule
    ]
    return {"schedule": entries, **known_copies(schedule, arms)}


def known_copies(schedule: Sequence[ArmConfig], arms: Sequence[Arm]) -> dict[str, dict[str, int]]:
    """Return the entry `copies` of a log's `meta`: by name, the dose of each trained arm that gives one."""
    name_of = {arm.facts[0]: arm.name for arm in arms}
    copies = {name_of[arm.facts[0]]: arm.copies for arm in schedule if arm.regime == "trained" and arm.copies}
    return {"copies": copies} if copies else {}


def _with_spare_arms(schedule: Sequence[ArmConfig], n_facts: int, no_passage: set[int]) -> list[ArmConfig]:
    """Add an arm for the facts with no passage, and one of controls if there is none."""
    need_no_passage = {"watch"}
    if any(arm.regime == "trained" for arm in schedule):
        # The user's data holds the text of the trained facts, and their controls are held out of that.
        need_no_passage |= {"trained", "control"}
    arms = []
    for position, arm in enumerate(schedule):
        bare = set() if arm.regime in need_no_passage else no_passage.intersection(arm.facts)
        if bare and arm.regime != "control":
            raise InputError(
                f"schedule.{position}: fact {min(bare)} has no passage to inject. Leave it out of the schedule, and "
                "it is watched."
            )
        kept = [fact for fact in arm.facts if fact not in bare]
        if kept:
            arms.append(arm.model_copy(update={"facts": kept}))
    taken = {fact for arm in arms for fact in arm.facts}
    unused = [fact for fact in range(n_facts) if fact not in taken and fact not in no_passage]
    if unused and not any(arm.regime == "control" for arm in arms):
        arms.append(ArmConfig(regime="control", facts=unused))
    watched = sorted(no_passage - taken)
    if watched:
        arms.append(ArmConfig(regime="watch", facts=watched))
    return arms


def _names(schedule: Sequence[ArmConfig]) -> list[str]:
    """An arm without a name is called after its regime, and after its position too if that is taken."""
    wanted = Counter(arm.name or arm.regime for arm in schedule)
    names = []
    for position, arm in enumerate(schedule):
        if arm.name:
            names.append(arm.name)
        elif wanted[arm.regime] == 1:
            names.append(arm.regime)
        else:
            names.append(f"{arm.regime}-{position}")
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"schedule: {count} arms are named '{name}'. Give each its own name.")
    return names


class _ScheduleFile(ConfigSection):
    schedule: Schedule


def read_schedule(path: str | Path) -> list[ArmConfig]:
    """Read a YAML list of arms, or the `schedule` of a run's config."""
    values = read_yaml(Path(path))
    if isinstance(values, dict):
        values = {key: value for key, value in values.items() if str(key).lower() == "schedule"}
    else:
        values = {"schedule": values}
    return validate(_ScheduleFile, values, str(path), Path(path).parent).schedule


def as_schedule(schedule: Sequence[ArmConfig | Mapping[str, Any]] | str | Path) -> list[ArmConfig]:
    """Accept arms as settings, as dictionaries or as the path of a YAML file."""
    if isinstance(schedule, str | Path):
        return read_schedule(schedule)
    return validate(_ScheduleFile, {"schedule": list(schedule)}, "the arms", Path()).schedule
