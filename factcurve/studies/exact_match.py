"""The exact match of many examples, with as little decoding as will settle it. `probes.answers` has the rule."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from factcurve.studies.examples import Example, encode_examples
from probes.answers import is_exact_match
from probes.decoding import NO_TOKEN, GreedyDecoder
from probes.scoring.head import text_config
from probes.scoring.heldout import LOGPROB, TOP_ID, SpanScorer
from probes.scoring.spans import TokenSpan, context_length, shared_length


class ExactMatch:
    """Whether greedy decoding gives each example's answer or an alias, by `is_exact_match`.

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
        self._answers = [(example.answer, *example.aliases) for example in examples]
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
        choices = iter(self.first_choices())
        replies = []  # up to the first token that is not the answer's; what follows it was forced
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
        return max(len(answer.strip().lower().encode()) for answer in self._answers[number]) + 4

    def _verdict(self, number: int, reply: list[int]) -> bool | None:
        """Judge the start of a reply; None if that needs another token."""
        if NO_TOKEN in reply:
            return False
        if tuple(reply) == self.spans[number].target:
            return True
        ended = reply[-1] == self._tokenizer.eos_token_id
        text = self._tokenizer.decode(reply[:-1] if ended else reply, clean_up_tokenization_spaces=False)
        verdict = is_exact_match(text, self._answers[number], ended, self._whole)
        if verdict is None and len(reply) > self._longest_reply(number):
            return False
        return verdict
