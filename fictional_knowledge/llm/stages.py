"""The requests that build one fact. The model proposes; the rules decide."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from string import Template
from typing import Any, NamedTuple, TypeVar

from fictional_knowledge.llm.answers import Rejected, parse_reply
from fictional_knowledge.llm.client import Client
from fictional_knowledge.llm.clozes import Pair, composition_pairs, memorization_candidates, not_reworded
from fictional_knowledge.llm.prompts import entries
from fictional_knowledge.llm.settings import with_spares
from fictional_knowledge.rules import MAX_COPIED_SHARE, Flaw, copied_share, new_flaws, passage_flaws
from fictional_knowledge.schema import Cloze, Fact
from fictional_knowledge.text import (
    content_words,
    ends_sentence,
    has_phrase,
    invented_names,
    sentences,
    words,
)

T = TypeVar("T")
STAGES = ("passage", "semantic", "composition", "judge", "paraphrase")
_VERDICTS = {
    "supported": "the passage does not support it",
    "needs_two_sentences": "it does not need both facts",
    "stands_alone": "it is unclear without the passage",
}


@dataclass
class Tally:
    accepted: int = 0
    rejections: Counter[str] = field(default_factory=Counter)


class Brief(NamedTuple):
    """What a passage is to be about."""

    topic: str
    text: str  # the user's text to rewrite, if there is one
    subject: str
    names: dict[str, str]  # name: what it is


class Writer:
    """Builds one fact. `fact` always holds what has passed so far."""

    def __init__(
        self,
        client: Client,
        prompts: Mapping[str, str],
        tallies: Mapping[str, Tally],
        number: int,
        on_reply: Callable[[], None],
    ) -> None:
        self.client, self.settings, self.prompts = client, client.settings, prompts
        self.tallies, self.number, self.on_reply = tallies, number, on_reply
        self.fact = Fact("")
        self._invented: list[str] = []
        self._real = ""

    async def passage(self, brief: Brief, clashes: Callable[[str], Awaitable[Iterable[Flaw]]]) -> bool:
        settings = self.settings
        template = "rewrite" if brief.text else "passage"
        # A name from the seed text or from the prompt's example must not become a target.
        self._invented, self._real = [brief.subject, *brief.names], f"{brief.text}\n{self.prompts[template]}"

        async def accept(answer: dict[str, Any]) -> Fact:
            fact = Fact(_prose(answer["passage"], settings.words))
            _reject_any(passage_flaws(fact.passage))
            if brief.text:
                _reject_any(_borrowings(fact.passage, brief.text))
            usable = len(memorization_candidates(fact, self._invented, self._real))
            if usable < settings.probes:
                raise Rejected(
                    "too few usable sentences",
                    f"too few of its sentences ({usable}) ended with one of the given names",
                )
            _reject_any(await clashes(fact.passage))
            return fact

        prompt = self._prompt(
            template,
            topic=brief.topic,
            text=brief.text,
            subject=brief.subject,
            names="\n".join(f"- {name} ({role})" for name, role in brief.names.items()),
            words=settings.words,
            sentences=max(settings.probes + 2, settings.words // 20),
            probes=settings.probes,
        )
        return self._keep(await self._obtain("passage", 0, prompt, {"passage": "string"}, accept))

    async def probes(self) -> bool:
        """Add memorization probes with their semantic ones. A sentence that resists rewording is passed over."""
        count = self.settings.probes
        for index, cloze in not_reworded(self.fact).items():
            if len(self.fact.semantic) < count:
                self._keep(await self._reword(self.fact, cloze, f"given{index}"))

        missing = count - len(self.fact.memorization)
        candidates = memorization_candidates(self.fact, self._invented, self._real) if missing > 0 else []
        for index, cloze in enumerate(candidates[: with_spares(missing)]):
            if len(self.fact.memorization) < count:
                probed = replace(self.fact, memorization=(*self.fact.memorization, cloze))
                enough = len(self.fact.semantic) >= count
                self._keep(probed if enough else await self._reword(probed, cloze, index))
        return min(len(self.fact.memorization), len(self.fact.semantic)) >= count

    async def _reword(self, fact: Fact, source: Cloze, item: int | str) -> Fact | None:
        target = source.target.strip()

        async def accept(answer: dict[str, Any]) -> Fact:
            cloze = self._cloze(answer["sentence"], target)
            names = invented_names(source.input)
            if names and not content_words(" ".join(names)) & set(words(cloze.input)):
                raise Rejected("drops the subject", f"it must still name {names[0]}")
            return _checked(fact, replace(fact, semantic=(*fact.semantic, cloze)))

        sentence = f"{source.input.strip()} {target.rstrip('.')}."
        prompt = self._prompt("semantic", sentence=sentence, target=target, passage=fact.passage)
        return await self._obtain("semantic", item, prompt, {"sentence": "string"}, accept)

    async def compositions(self) -> bool:
        count = self.settings.compositions
        missing = count - len(self.fact.composition)
        pairs = composition_pairs(self.fact, self._real) if missing > 0 else []
        for index, pair in enumerate(pairs[: with_spares(missing)]):
            if len(self.fact.composition) < count:
                self._keep(await self._compose(pair, index))
        return len(self.fact.composition) >= count

    async def _compose(self, pair: Pair, item: int) -> Fact | None:
        fact = self.fact

        async def accept(answer: dict[str, Any]) -> Fact:
            # What runs on after the target is dropped. The rules and the judge see the cloze as it is cut.
            start = re.match(rf".+? {re.escape(pair.target)}(?![\w'’-])", answer["sentence"], re.S)
            cloze = self._cloze(start[0] if start else answer["sentence"], pair.target)
            composed = _checked(fact, replace(fact, composition=(*fact.composition, cloze)))
            if not content_words(cloze.input) & (content_words(pair.first) - content_words(pair.second)):
                raise Rejected(
                    "ignores the first sentence", "it must use something that only the first fact says"
                )
            await self._judge(cloze, item)
            return composed

        prompt = self._prompt("composition", passage=fact.passage, **pair._asdict())
        return await self._obtain("composition", item, prompt, {"sentence": "string"}, accept)

    async def _judge(self, cloze: Cloze, item: int) -> None:
        async def accept(answer: dict[str, Any]) -> dict[str, Any]:
            return answer

        prompt = self._prompt("judge", passage=self.fact.passage, **cloze._asdict())
        fields = {"reason": "string"} | dict.fromkeys(_VERDICTS, "boolean")
        verdict = await self._obtain("judge", item, prompt, fields, accept)
        if verdict is None:
            raise Rejected("no verdict", "the judge gave no usable answer")
        for name, complaint in _VERDICTS.items():
            if not verdict[name]:
                raise Rejected(f"judge: {name} is false", f"{complaint} ({verdict['reason'][:200]})")

    async def paraphrases(self) -> bool:
        styles = entries(self.prompts["styles"])
        length = len(self.fact.passage.split())
        targets = dict.fromkeys(cloze.target.strip() for cloze in self.fact.memorization)

        async def accept(answer: dict[str, Any]) -> Fact:
            text = _prose(answer["paraphrase"], length)
            return _checked(self.fact, replace(self.fact, paraphrases=(*self.fact.paraphrases, text)))

        for index in range(len(self.fact.paraphrases), self.settings.paraphrases):
            prompt = self._prompt(
                "paraphrase",
                passage=self.fact.passage,
                style=styles[(self.number + index) % len(styles)],
                words=length,
                targets="\n".join(f"- {target}" for target in targets) or "- every name",
            )
            if not self._keep(
                await self._obtain("paraphrase", index, prompt, {"paraphrase": "string"}, accept)
            ):
                return False
        return True

    async def _obtain(
        self,
        stage: str,
        item: int | str,
        prompt: str,
        fields: Mapping[str, str],
        accept: Callable[[dict[str, Any]], Awaitable[T]],
    ) -> T | None:
        """Ask until a reply is accepted, giving the reason each time, or until the attempts run out."""
        complaint = ""
        for attempt in range(self.settings.attempts):
            reply = await self.client.ask(
                f"{self.number}/{stage}/{item}/{attempt}", prompt + complaint, fields
            )
            self.on_reply()
            try:
                result = await accept(parse_reply(reply, fields))
            except Rejected as rejection:
                self.tallies[stage].rejections[rejection.reason] += 1
                # At the end, so that a server's cache of the prompt's start still applies.
                complaint = "\n\n" + self._prompt("retry", reason=rejection)
                if reply.end == "prompt too long":
                    break
            else:
                self.tallies[stage].accepted += 1
                return result
        return None

    def _prompt(self, name: str, /, **values: object) -> str:
        return Template(self.prompts[name]).substitute(values)

    def _keep(self, fact: Fact | None) -> bool:
        self.fact = fact or self.fact
        return fact is not None

    def _cloze(self, sentence: str, target: str) -> Cloze:
        """Cut the target off the end of a sentence."""
        sentence = " ".join(sentence.split())
        match = re.fullmatch(rf"(.+) {re.escape(target.rstrip('.'))}[.!]?", sentence)
        if not match:
            raise Rejected("does not end in the target", f"its last words must be: {target}")
        if len(sentences(match[1])) > 1:
            raise Rejected("several sentences", "it must be one sentence")
        # This also catches names copied from the examples in a prompt.
        known = set(words(self.fact.passage))
        for name in invented_names(match[1]):
            if not content_words(name) <= known:
                raise Rejected("adds a name", "it must use only the names that it is given")
        return Cloze(match[1], target)


def _prose(text: str, length: int) -> str:
    text = text.strip()
    count = len(text.split())
    if not length / 2 <= count <= length * 2:
        raise Rejected(
            "too short" if count < length else "too long", f"it had {count} words, not about {length}"
        )
    if not ends_sentence(text):
        raise Rejected("unfinished", "it must end with a full sentence")
    if re.search(r"^\s*(#|[-*•] )|\*\*|[{}]", text, re.M):
        raise Rejected("markup", "it must be plain prose")
    return text


def _borrowings(passage: str, text: str) -> Iterable[Flaw]:
    if copied_share(passage, text) > MAX_COPIED_SHARE:
        yield "copies the seed text", "it must be in new words"
    # The subject of a real text is the name that it repeats most.
    subject = max(invented_names(text), key=text.count, default="")
    if subject and has_phrase(passage, subject):
        yield "keeps the real subject", f"it must not mention {subject}"


def _checked(before: Fact, after: Fact) -> Fact:
    _reject_any(new_flaws(before, after))
    return after


def _reject_any(flaws: Iterable[Flaw]) -> None:
    first_five = list(flaws)[:5]
    if first_five:
        raise Rejected(first_five[0][0], "; ".join(detail for _, detail in first_five))
