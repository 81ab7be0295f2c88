"""Placing the scheduled passages in batches."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from fictional_knowledge.schema import Fact, check_versions
from injection.config import RunConfig
from injection.folder import earlier_folder, stored_meta
from injection.schedule import NEVER_DEALT, ArmConfig, as_schedule, expand_schedule, hash_numbers
from injection.training.batch import Batch
from probes.log.types import Injection
from probes.scoring.spans import encode, start_ids

FILE_ORDER = "file order"  # the `places` of a log that began before places were dealt


class Splicer:
    """Plans which passage lands in which row, and splices batches accordingly.

    A passage, between any start token and the end-of-text token, goes in front of a row, whose tail is cut to
    keep its length. Passages share rows only if a step has more passages than rows. One that stands behind
    another is learned less, so the places are then dealt by a lottery, anew at each step.

    Args:
        schedule: the arms, as in a config's `schedule`, or the path of a YAML file that holds them.
        batch_size: the rows of one optimizer step, over all ranks and accumulated micro-batches.
            A schedule that injects nothing needs neither this nor `seq_len`.
        steps: the length of the run, if known. Later injections are left out, and counted in `left_out`.
        start_token: begin each passage with a start token; by default, if the tokenizer begins texts with one.
        from_step: injections before it are only history, and are given no row.
        seed: of the lottery for places in shared rows.
    """

    def __init__(
        self,
        facts: Sequence[Fact],
        tokenizer: Any,
        schedule: Sequence[ArmConfig | Mapping[str, Any]] | str | Path,
        *,
        batch_size: int = 0,
        seq_len: int = 0,
        steps: int | None = None,
        start_token: bool | None = None,
        from_step: int = 0,
        seed: int = 0,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no end-of-text token. Set its `eos_token`.")
        check_versions(facts, "the Splicer's `facts`")
        self.facts, self.tokenizer, self.batch_size, self.seq_len = facts, tokenizer, batch_size, seq_len
        self.schedule = as_schedule(schedule)
        self.arms, self._planned = expand_schedule(self.schedule, len(facts), facts)
        if self._planned and min(batch_size, seq_len) < 1:
            raise InputError("the schedule injects passages, so the Splicer needs batch_size and seq_len")
        _check_paraphrases(facts, self._planned)
        self._due = [injection for injection in self._planned if steps is None or injection.step < steps]
        self.left_out, self._from_step = len(self._planned) - len(self._due), from_step
        self._landed: dict[int, set[Injection]] = {}
        self.seed, self.file_order = seed, False
        self.use_start_token(start_token)

    def use_start_token(self, start_token: bool | None) -> None:
        """Tokenise and place the passages, with or without a start token."""
        self.start = start_ids(self.tokenizer, start_token)
        keys = sorted({(injection.fact, injection.variant) for injection in self._planned})
        encoded = encode(self.tokenizer, [self.facts[fact].variant(variant) for fact, variant in keys])
        self._ids = {
            key: torch.tensor([*self.start, *ids, self.tokenizer.eos_token_id])
            for key, ids in zip(keys, encoded, strict=True)
        }
        if keys:
            self._check_length(*max(keys, key=lambda key: len(self._ids[key])))
        self._place_all()

    def use_file_order(self) -> None:
        """Hold no lottery, so that a log that began without one goes on as it began."""
        self.file_order = True
        self._place_all()

    @property
    def places(self) -> str:
        """How places in shared rows are decided. A log holds this, and cannot go on with another."""
        return FILE_ORDER if self.file_order else f"dealt with seed {self.seed}"

    def _place_all(self) -> None:
        self._by_step: dict[int, list[Injection]] = {}
        for step, group in itertools.groupby(self._due, lambda injection: injection.step):
            injections = list(group)
            if step >= self._from_step:
                injections = self._place(injections)
            self._by_step[step] = injections

    @property
    def fingerprint(self) -> str:
        """A hash of the schedule. Stored runs hold it, so keys that format 1 lacked count only where they are used."""
        records = []
        for arm in self.schedule:
            record: list[Any] = [arm.regime, arm.facts, list(arm.encounters), arm.stagger]
            later = arm.model_dump(include={"within", "seed", "copies", "cycle"}, exclude_defaults=True)
            if later:
                record.append(later)
            records.append(record)
        return json_hash(records)

    @property
    def injections(self) -> list[Injection]:
        """The whole plan, by step. Passages that share a row are listed as they stand in it, front first."""
        return [injection for injections in self._by_step.values() for injection in injections]

    def planned(self, step: int) -> list[Injection]:
        return self._by_step.get(step, [])

    def token_ids(self, injection: Injection) -> list[int]:
        return self._ids[injection.fact, injection.variant].tolist()

    def splice(self, input_ids: torch.Tensor, step: int, first_row: int = 0) -> torch.Tensor:
        """Return `input_ids` (rows, seq_len) with this step's passages in it; the argument is not changed.

        `step` is the number of updates made so far. For a micro-batch or one rank's share, `first_row` is
        the place of its first row in the global batch.
        """
        if input_ids.ndim != 2 or input_ids.shape[1] != self.seq_len:
            raise InputError(
                f"the batch has shape {tuple(input_ids.shape)}, not (rows, seq_len = {self.seq_len})"
            )
        if not 0 <= first_row <= self.batch_size - len(input_ids):
            raise InputError(
                f"rows {first_row} to {first_row + len(input_ids) - 1} lie outside the batch of {self.batch_size}. "
                "`batch_size` counts the rows of all ranks and micro-batches."
            )
        here = [i for i in self.planned(step) if 0 <= i.row - first_row < len(input_ids)]
        if not here:
            return input_ids
        spliced = input_ids.clone()
        for injection in reversed(here):  # each goes in front, so passages that share a row end up in order
            row = spliced[injection.row - first_row]
            passage = self._ids[injection.fact, injection.variant].to(row)
            row[:] = torch.cat([passage, row])[: self.seq_len]
            self._landed.setdefault(step, set()).add(injection)
        return spliced

    def splice_batch(self, background: Batch, step: int, first_row: int = 0) -> Batch:
        """As `splice`. A loss mask moves with its tokens, and the passages are trained on in full."""
        tokens = self.splice(background.tokens, step, first_row)
        injected = self.injected_tokens(step, range(first_row, first_row + len(background)))
        if background.targets is None:
            return Batch(tokens, None, injected)
        targets = torch.ones_like(background.targets)  # (rows, seq_len)
        for row, count in enumerate(injected.tolist()):
            targets[row, count:] = background.targets[row, : self.seq_len - count]
        return Batch(tokens, targets, injected)

    def injected_tokens(self, step: int, rows: range) -> torch.Tensor:
        """Return how many tokens at the front of each of these rows are injected."""
        counts = [0] * len(rows)
        for injection in self.planned(step):
            if injection.row in rows:
                counts[injection.row - rows.start] += injection.tokens
        return torch.tensor(counts)

    def take_landed(self, step: int) -> list[bool]:
        """For each injection planned at `step`, say whether this process put it in a batch."""
        landed = self._landed.pop(step, set())
        return [injection in landed for injection in self.planned(step)]

    def _check_length(self, fact: int, variant: int) -> None:
        length = len(self._ids[fact, variant])
        if length > self.seq_len:
            text = f"paraphrase {variant}" if variant else "passage"
            raise InputError(
                f"fact {fact}: its {text} has {length} tokens with "
                f"the end-of-text token, longer than a row of {self.seq_len}. Raise seq_len to at least {length}."
            )

    def _place(self, injections: Sequence[Injection]) -> list[Injection]:
        """Give each of a step's passages its row. Within a row, they stand in the order of the returned list."""
        passages = [replace(i, tokens=len(self._ids[i.fact, i.variant])) for i in injections]
        if len(passages) <= self.batch_size:
            return [replace(passage, row=row) for row, passage in enumerate(passages)]
        rows = None
        if not self.file_order:
            passages = self._shuffled(passages)
            rows = self._deal_rows(passages)
        # Packing by length fits more, but tends to give a long passage a row of its own, so it comes second.
        lengths = [passage.tokens for passage in passages]
        rows = rows or self._pack_rows(lengths, evenly=True) or self._pack_rows(lengths, evenly=False)
        if rows is None:
            raise InputError(
                f"step {injections[0].step}: a batch of {self.batch_size} rows of {self.seq_len} tokens cannot "
                f"hold its {len(lengths)} passages of {sum(lengths):,} tokens. "
                "Raise batch_size or seq_len, or spread the facts out with `stagger`, `start` or a wider `within`."
            )
        return [replace(passage, row=row) for passage, row in zip(passages, rows, strict=True)]

    def _shuffled(self, passages: Sequence[Injection]) -> list[Injection]:
        """Return a step's passages in a uniformly random order. Each copy of a passage has its own ticket."""
        copies, by_ticket = Counter[int](), {}
        for passage in passages:
            by_ticket[hash_numbers(self.seed, passage.step, passage.fact, copies[passage.fact])] = passage
            copies[passage.fact] += 1
        return [by_ticket[ticket] for ticket in sorted(by_ticket)]

    def _deal_rows(self, passages: Sequence[Injection]) -> list[int] | None:
        """Put each passage in turn into the emptiest row, so the first ones get the fronts whatever their length."""
        used, rows = [0] * self.batch_size, []
        facts_in_row: list[set[int]] = [set() for _ in used]
        for passage in passages:
            fitting = [row for row, taken in enumerate(used) if taken + passage.tokens <= self.seq_len]
            if not fitting:
                return None
            # Behind a copy of itself, a passage can be read off the context and teaches little.
            without_copy = [row for row in fitting if passage.fact not in facts_in_row[row]]
            row = min(without_copy or fitting, key=used.__getitem__)
            rows.append(row)
            used[row] += passage.tokens
            facts_in_row[row].add(passage.fact)
        return rows

    def _pack_rows(self, lengths: Sequence[int], evenly: bool) -> list[int] | None:
        """Put the longest passage first: into the emptiest row if `evenly`, else the fullest that has room."""
        used, rows = [0] * self.batch_size, [0] * len(lengths)
        for number in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
            fitting = [row for row, taken in enumerate(used) if taken + lengths[number] <= self.seq_len]
            if not fitting:
                return None
            if evenly:
                rows[number] = min(fitting, key=used.__getitem__)  # worst-fit decreasing
            else:
                rows[number] = max(fitting, key=used.__getitem__)  # best-fit decreasing
            used[rows[number]] += lengths[number]
        return rows


def run_splicer(config: RunConfig, facts: Sequence[Fact], tokenizer: Any) -> Splicer:
    if config.assign == "random":
        dealt = {fact for arm in config.schedule if arm.regime not in NEVER_DEALT for fact in arm.facts}
        paired = [n for n, fact in enumerate(facts) if n in dealt and fact.replaces in dealt]
        if paired:
            raise InputError(
                f"`assign: random` would part fact {paired[0]} from the fact that it replaces, and could teach "
                "the newer one first. Leave `assign` out, and vary the seed of the facts."
            )
    sizes = config.train.model_dump(include={"batch_size", "seq_len", "steps", "start_token"})
    splicer = Splicer(facts, tokenizer, config.arms, from_step=config.branch_step, seed=config.seed, **sizes)
    earlier = stored_meta(earlier_folder(config))
    if earlier and earlier["identity"]["passage.places"] == FILE_ORDER:
        splicer.use_file_order()
    return splicer


def _check_paraphrases(facts: Sequence[Fact], injections: Sequence[Injection]) -> None:
    # By fact, its highest variant.
    needed = dict(sorted({(injection.fact, injection.variant) for injection in injections}))
    short = [fact for fact, count in needed.items() if count > len(facts[fact].paraphrases)]
    if short:
        fact = min(short)
        others = f", and {len(short) - 1} more facts have too few" if len(short) > 1 else ""
        raise InputError(
            f"schedule: fact {fact} has {len(facts[fact].paraphrases)} paraphrases, but its {needed[fact] + 1} "
            f"encounters need {needed[fact]}{others}. Lower `times`, set `cycle: true`, or add paraphrases with "
            "`factcurve facts generate`."
        )
