"""Exact match as the studies' papers define it. For a run's replies, `probes.answers` is more lenient."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from factcurve.studies.examples import Example, encode_examples
from probes.decoding import NO_TOKEN, GreedyDecoder
from probes.scoring.head import text_config
from probes.scoring.heldout import LOGPROB, TOP_ID, SpanScorer
from probes.scoring.spans import TokenSpan, context_length, shared_length


class ExactMatch:
    """Whether greedy decoding gives each example's answer or an alias, stripped and lower-cased.

    A reply ends at the end-of-text token, or at a line break unless the answer has one. With `whole=False`
    it need only start with the answer, which suits a model that was never taught to stop.

    One pass with the answers fed in shows where decoding would first leave each. Only the replies that could
    still come right from there are decoded further, so the result is that of full decoding.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        examples: Sequence[Example],
        whole: bool = True,
        spans: Sequence[TokenSpan] | None = None,
    ) -> None:
        self.spans = encode_examples(tokenizer, examples) if spans is None else spans
        self._model, self._tokenizer, self._whole = model, tokenizer, whole
        self._accepted = [{text.strip().lower() for text in (e.answer, *e.aliases)} for e in examples]
        self.replies: dict[int, TokenSpan] = {}  # the prompt and the model's own tokens, where it was right

    @cached_property
    def _scorer(self) -> SpanScorer:
        return SpanScorer(self._model, self.spans)

    @cached_property
    def _decoder(self) -> GreedyDecoder:
        return GreedyDecoder(self._model)

    def first_choices(self) -> list[int]:
        """Return the likeliest token at each scored place of the spans."""
        stats = self._scorer.stats(top_k=1)
        return np.where(np.isnan(stats[:, LOGPROB]), NO_TOKEN, stats[:, TOP_ID]).astype(np.int64).tolist()

    def __call__(self) -> np.ndarray:
        """Return one boolean an example, for the model as it is now."""
        choices, replies = iter(self.first_choices()), []
        for span in self.spans:
            chosen = list(islice(choices, len(span.target)))
            replies.append(chosen[: shared_length(chosen, span.target) + 1])
        verdicts = [self._verdict(number, reply) for number, reply in enumerate(replies)]
        undecided = [number for number, verdict in enumerate(verdicts) if verdict is None]
        for number, rest in zip(undecided, self._decode_further(undecided, replies), strict=True):
            replies[number] += rest
            verdicts[number] = self._verdict(number, replies[number])
        self.replies = {
            number: TokenSpan((*span.ids[: span.start], *replies[number]), span.start)
            for number, span in enumerate(self.spans)
            if verdicts[number]
        }
        return np.array([verdict is True for verdict in verdicts], bool)

    def _decode_further(self, numbers: list[int], replies: list[list[int]]) -> list[list[int]]:
        """Return the tokens that follow these examples' replies, until each is decided or fills the context."""
        if not numbers:
            return []

        def is_decided(place: int, rest: list[int]) -> bool:
            return self._verdict(numbers[place], replies[numbers[place]] + rest) is not None

        prompts = [(*self.spans[n].ids[: self.spans[n].start], *replies[n]) for n in numbers]
        limits = [self._longest_reply(number) for number in numbers]
        context = context_length(text_config(self._model))
        if context:
            limits = [min(limit, context + 1 - len(ids)) for limit, ids in zip(limits, prompts, strict=True)]
        return self._decoder.decode(prompts, limits, is_decided)

    def _longest_reply(self, number: int) -> int:
        """A token holds at least a byte, so a reply with more tokens than this holds little but spaces."""
        return max(len(answer.encode()) for answer in self._accepted[number]) + 4

    def _verdict(self, number: int, reply: list[int]) -> bool | None:
        """Judge the start of a reply; None if that needs another token."""
        accepted, span = self._accepted[number], self.spans[number]
        if NO_TOKEN in reply:
            return False
        if tuple(reply) == span.target:
            return True
        ended = reply[-1] == self._tokenizer.eos_token_id
        decoded = self._tokenizer.decode(reply[: len(reply) - ended], clean_up_tokenization_spaces=False)
        text = decoded.lstrip().lower()
        if "\n" in text and not any("\n" in answer for answer in accepted):
            text, ended = text.partition("\n")[0], True
        settled = text if ended else text.rstrip("\ufffd")  # a character's bytes may span tokens
        if not self._whole and any(settled.startswith(a) and _ends_word(settled[len(a) :]) for a in accepted):
            return True
        if ended:
            return text.strip() in accepted
        if len(reply) > self._longest_reply(number):
            return False
        hopeful = any(a.casefold().startswith(settled.rstrip().casefold()) for a in accepted)
        return None if hopeful else False


def _ends_word(rest: str) -> bool:
    return bool(rest) and not rest[0].isalnum()
