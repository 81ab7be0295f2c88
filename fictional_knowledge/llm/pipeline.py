"""Many facts at once, with results that do not depend on which reply comes first."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count

from fictional_knowledge.llm.client import Client, Stop
from fictional_knowledge.llm.prompts import entries
from fictional_knowledge.llm.settings import GenerationSettings
from fictional_knowledge.llm.stages import STAGES, Brief, Tally, Writer
from fictional_knowledge.names import Names
from fictional_knowledge.rules import Flaw, UsedPassages
from fictional_knowledge.schema import Fact

_ROLES = ("a person", "a town", "a person", "an organisation", "a region")


def briefs(
    settings: GenerationSettings, prompts: Mapping[str, str], texts: Sequence[str] = ()
) -> Iterator[Brief]:
    """Yield each candidate's topic and names. Left to itself, a model reuses a few favourite names."""
    rng = random.Random(f"briefs {settings.seed}")
    names, topics = Names(rng), entries(prompts["topics"])
    rng.shuffle(topics)
    for number in count():
        roles = [_ROLES[index % len(_ROLES)] for index in range(settings.probes + 2)]
        yield Brief(
            topic=topics[number % len(topics)],
            text=texts[number % len(texts)] if texts else "",
            subject=names.invent(),
            names={names.invent(2 if role == "a person" else 1): role for role in roles},
        )


class Pipeline:
    """Works on `concurrency` facts at a time, each one request at a time, so that a stop leaves whole facts."""

    def __init__(self, client: Client, prompts: Mapping[str, str], on_progress: Callable[[], None]) -> None:
        self.client, self.settings, self.prompts = client, client.settings, prompts
        self.on_progress = on_progress
        self.tallies = {stage: Tally() for stage in STAGES}
        self.passed: dict[int, Fact] = {}
        self.failed: dict[int, str] = {}  # the stage at which each gave up
        self.begun = 0

    async def generate(self, texts: Sequence[str]) -> list[Fact]:
        """Return up to `n` new facts. Each candidate that fails is replaced by the next."""
        settings, used = self.settings, UsedPassages()
        source = briefs(settings, self.prompts, texts)
        registered: list[asyncio.Event] = []

        async def candidate(number: int, brief: Brief) -> None:
            # Passages meet the used in candidate order. If the quickest reply got a contested name,
            # a resumed run would decide differently and pay for other requests.
            async def clashes(passage: str) -> Iterable[Flaw]:
                if number:
                    await registered[number - 1].wait()
                return used.flaws(passage)

            writer = self._writer(number)
            try:
                written = await writer.passage(brief, clashes)
                if written:
                    used.add(writer.fact.passage, number)
                elif number:
                    await registered[number - 1].wait()
            finally:
                registered[number].set()
            if not written:
                self.failed[number] = "passage"
                return
            for stage, step in _steps(writer):
                if not await step():
                    self.failed[number] = stage
                    return
            self.passed[number] = writer.fact

        async def work() -> None:
            while self.begun - len(self.failed) < settings.n and self.begun < settings.candidates:
                self.begun += 1
                registered.append(asyncio.Event())
                await self._until_stopped(candidate(self.begun - 1, next(source)))

        await self._run(work)
        return [self.passed[number] for number in sorted(self.passed)]

    async def complete(self, facts: Sequence[Fact]) -> list[Fact]:
        """Return every fact, in order, with whatever could be added to it."""
        results = list(facts)

        async def fill(number: int) -> None:
            writer = self._writer(number)
            writer.fact = facts[number]
            steps = _steps(writer) if writer.fact.passage else []  # a watched fact has nothing to reword
            try:
                short = [stage for stage, step in steps if not await step()]
            finally:
                results[number] = writer.fact
            if short:
                self.failed[number] = short[0]
            else:
                self.passed[number] = writer.fact

        async def work() -> None:
            while self.begun < len(facts):
                self.begun += 1
                await self._until_stopped(fill(self.begun - 1))

        await self._run(work)
        return results

    def _writer(self, number: int) -> Writer:
        return Writer(self.client, self.prompts, self.tallies, number, self.on_progress)

    async def _until_stopped(self, job: Awaitable[None]) -> None:
        # After a stop, further facts are still looked at: their replies may all be saved.
        with suppress(Stop):
            await job
        self.on_progress()

    async def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            # Every worker is awaited even if one fails: the requests in flight are paid for.
            jobs = (work() for _ in range(self.settings.concurrency))
            for outcome in await asyncio.gather(*jobs, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
        finally:
            await self.client.close()


def _steps(writer: Writer) -> list[tuple[str, Callable[[], Awaitable[bool]]]]:
    # Paraphrases come last: they cost the most, and must keep the targets that the probes settle on.
    return [
        ("semantic", writer.probes),
        ("composition", writer.compositions),
        ("paraphrase", writer.paraphrases),
    ]
