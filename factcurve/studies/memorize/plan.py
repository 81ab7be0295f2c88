"""Everything that a study trains on, made and checked before the first update."""

import itertools
import logging
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from factcurve.studies.conventions import first_token
from factcurve.studies.exact_match import ExactMatch
from factcurve.studies.examples import Example, encode_examples
from factcurve.studies.folder import StudyFolder
from factcurve.studies.lora import lora_adapter
from factcurve.studies.memorize import data as sources
from factcurve.studies.memorize.config import Data, MemorizeConfig, Treatment
from factcurve.studies.memorize.data import Item
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from injection.training.mixing import share_of
from probes.scoring.head import text_config
from probes.scoring.spans import check_fit

logger = logging.getLogger("factcurve")


@dataclass
class Unit:
    """One stage under one history of treatments. Methods with the same history share it."""

    name: str
    number: int  # of the stage, from 1
    treatment: Treatment
    parent: "Unit | None"
    items: list[Item]
    held_out_items: list[Item]  # of the same source, and not trained on
    known: int  # examples left out because the model could answer them before any training
    replayed: list[tuple[int | None, Example]] = field(default_factory=list)  # with its number in stage 1
    mixed: list[Example] = field(default_factory=list)

    @property
    def examples(self) -> list[Example]:
        return [item.example for item in self.items]

    @property
    def held_out(self) -> list[Example]:
        return [item.example for item in self.held_out_items]

    @property
    def history(self) -> list["Unit"]:
        """The units from stage 1 to this one."""
        if self.parent is None:
            return [self]
        return [*self.parent.history, self]


def plan_units(config: MemorizeConfig, folder: StudyFolder, model: Any, tokenizer: Any) -> dict[str, Unit]:
    """Return each method's last unit, by the method's name. `model` is the one that the study starts from."""
    units: dict[str, Unit] = {}
    last: dict[str, Unit] = {}
    chosen: dict[str, tuple[list[Item], list[Item], int]] = {}
    for method in config.methods:
        parent: Unit | None = None
        treatments = config.treatments(method)
        for number, treatment in enumerate(treatments, 1):
            history = [step.model_dump(mode="json", exclude_defaults=True) for step in treatments[:number]]
            name = f"stage{number}-{json_hash(history)[:10]}"
            key = json_hash([step["data"] for step in history])  # the examples depend on nothing else
            if key not in chosen:
                assert treatment.data
                earlier = {e.prompt for step in parent.history for e in step.examples} if parent else set()
                chosen[key] = _choose(treatment.data, number, earlier, config.seed, model, tokenizer)
            parent = units.setdefault(name, Unit(name, number, treatment, parent, *chosen[key]))
        assert parent
        last[method.name] = parent
    for unit in units.values():
        if unit.treatment.lora:
            with lora_adapter(model, unit.treatment.lora, 0, merge=False):
                pass  # names a missing package or module now
    _add_rows(list(units.values()), config, folder, model, tokenizer)
    for unit in units.values():
        rows = [*unit.examples, *(example for _, example in unit.replayed), *unit.mixed, *unit.held_out]
        _check_fit(unit.mixed, f"a mixed row of stage {unit.number} (see `mixing.words`)", model, tokenizer)
        folder.check({f"the examples of {unit.name}": json_hash(rows)})
    return last


def _choose(
    data: Data, stage: int, earlier: set[str], seed: int, model: Any, tokenizer: Any
) -> tuple[list[Item], list[Item], int]:
    """Return the first `count` examples that no earlier stage has and the model does not know.

    With them come the next `held_out` such examples, and the number that the model knew.
    """
    seen = set(earlier)
    kept: list[Item] = []
    known = 0

    def new(items: Iterable[Item]) -> Iterable[Item]:
        for item in items:
            if item.example.prompt not in seen:
                seen.add(item.example.prompt)
                yield item

    # A later stage draws other generated examples; of a file, it takes those that are left.
    stream = iter(new(sources.candidates(data, seed + stage - 1)))
    where = str(data.path or f"source {data.source}")
    while True:
        missing = data.count + data.held_out - len(kept) if data.count else None  # None takes all
        part = list(itertools.islice(stream, missing))
        if not part:
            break
        examples = [item.example for item in part]
        _check_fit(examples, f"{where}: the example", model, tokenizer)
        right = [False] * len(part)
        if data.unknown_only:
            right = ExactMatch(model, tokenizer, examples, whole=False)().tolist()
        kept += [item for item, is_known in zip(part, right, strict=True) if not is_known]
        known += sum(right)
    count = max(0, len(kept) - data.held_out)
    if count < (data.count or 1):
        besides = f" besides the {data.held_out} of `held_out`" if data.held_out else ""
        raise InputError(
            f"stage {stage}: {where} has {count} examples to train on{besides}, but needs {data.count or 1}. "
            f"The model knows {known}, and those of earlier stages are left out. Lower `count`, or add examples."
        )
    logger.info(
        f"Stage {stage}: {count} examples from {where}, after leaving out {known} that the model knows."
    )
    return kept[:count], kept[count:], known


def _add_rows(
    units: list[Unit], config: MemorizeConfig, folder: StudyFolder, model: Any, tokenizer: Any
) -> None:
    mixing, seed = config.mixing, config.seed
    words = cache(partial(sources.word_list, mixing, tokenizer))
    text_rows = {unit.name: share_of(len(unit.items), unit.treatment.generic_text) for unit in units}
    # Each stage reads on where the stage before it stopped.
    ends = {unit.name: sum(text_rows[step.name] for step in unit.history) for unit in units}
    needed = max(ends.values())

    def make_text() -> list[list[str]]:
        first = first_token(tokenizer, config.train)
        return [
            [e.prompt, e.answer] for e in sources.generic_text(mixing, needed, model, tokenizer, first, seed)
        ]

    # Samples are kept, since another device would round its way to other ones.
    is_sampled = needed and mixing.text.source == "model"
    text = folder.result(f"text-{needed}", make_text) if is_sampled else make_text()
    for unit in units:
        word_rows = share_of(len(unit.items), unit.treatment.random_words)
        if word_rows:
            unit.mixed += sources.random_words(mixing, words(), word_rows, f"{seed} {unit.number}")
        end = ends[unit.name]
        unit.mixed += [Example(*pair) for pair in text[end - text_rows[unit.name] : end]]
        for earlier in unit.history[:-1]:
            order = list(range(len(earlier.items)))
            random.Random(f"replay {seed} {earlier.number}").shuffle(order)
            picks = order[: share_of(len(order), unit.treatment.replay)]
            unit.replayed += [(i if earlier.number == 1 else None, earlier.items[i].example) for i in picks]


def _check_fit(examples: Sequence[Example], what: str, model: Any, tokenizer: Any) -> None:
    names = [f"{what} {example.prompt[:50]!r}" for example in examples]
    check_fit(encode_examples(tokenizer, examples), names, text_config(model))
