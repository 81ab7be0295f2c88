"""What the model says after each probe's input."""

from functools import cache
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from probes.decoding import GreedyDecoder
from probes.log.types import Replies
from probes.scoring.head import text_config
from probes.scoring.scorer import ProbeScorer
from probes.scoring.spans import context_length, encode

DEFAULT_TOKENS = 16
_SPARE_TOKENS = 4  # beyond a long answer, for an article or a quotation mark before it and for what ends it


class Replier:
    """Decodes a scorer's probes greedily, each after the tokens that scoring puts before its target.

    A reply ends at an end token, at a line break after some text, or after `max_tokens`. By default that is 16,
    or more for a probe whose answer needs it. `batch_tokens` and `distributed` are as in `GreedyDecoder`.
    """

    def __init__(
        self,
        scorer: ProbeScorer,
        tokenizer: Any,
        max_tokens: int | None = None,
        *,
        batch_tokens: int | None = None,
        distributed: bool = False,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens is {max_tokens}, but must be at least 1")
        self.probes = scorer.probes
        self.prompts = [span.ids[: span.start] for span in scorer.spans]
        self._scorer, self._tokenizer, self._vocabulary = scorer, tokenizer, len(tokenizer)
        self.end_ids = end_ids(scorer.model, tokenizer)
        self._breaks_line = cache(lambda token: "\n" in self._decode([token]))

        needed = np.array([self._tokens_needed(number) for number in range(len(self.probes))])
        self.limits = np.maximum(DEFAULT_TOKENS, needed + _SPARE_TOKENS)
        if max_tokens is not None:
            self.limits[:] = max_tokens
        context = context_length(text_config(scorer.model))
        if context:  # a reply's last token is never fed
            self.limits = np.minimum(self.limits, [context + 1 - len(prompt) for prompt in self.prompts])
        one_line = [all("\n" not in answer.strip() for answer in probe.answers) for probe in self.probes]
        self.answerable = (needed <= self.limits) & one_line  # (probes,)

        # Where a token spans input and target, the prompt stops short of it, and a reply begins with that rest.
        self._rest_of_input = {
            number: self._decode(list(span.target)).rpartition(probe.target.strip())[0].strip()
            for number, (probe, span) in enumerate(zip(self.probes, scorer.spans, strict=True))
            if span.straddles
        }
        with scorer.running():
            self._decoder = GreedyDecoder(scorer.model, batch_tokens, distributed)

    def reply(self, step: int = 0) -> Replies:
        """Return one row of replies, from the model as it is now. Training is left untouched."""
        with self._scorer.running():
            replies = self._decoder.decode(self.prompts, self.limits.tolist(), self._is_finished)
        texts = [
            self._text(number, reply).partition("\n")[0].rstrip() for number, reply in enumerate(replies)
        ]
        cut = [not self._is_finished(number, reply) for number, reply in enumerate(replies)]
        return Replies(np.array([step]), np.array([texts], object), np.array([cut]), self.answerable[None])

    def _tokens_needed(self, number: int) -> int:
        """Return the length of the probe's longest answer, with what it takes to see that the answer has ended."""
        probe = self.probes[number]
        aliases = encode(self._tokenizer, [f" {alias.strip()}" for alias in probe.aliases])
        lengths = [len(self._scorer.spans[number].target), *map(len, aliases)]
        # After a digit, a full stop may still be a decimal point.
        endings = [2 if answer.strip()[-1:].isdigit() else 1 for answer in probe.answers]
        return max(length + ending for length, ending in zip(lengths, endings, strict=True))

    def _is_finished(self, number: int, reply: list[int]) -> bool:
        if reply[-1] in self.end_ids:
            return True
        return self._breaks_line(reply[-1]) and "\n" in self._text(number, reply)

    def _text(self, number: int, reply: list[int]) -> str:
        """Return the reply from its first text on."""
        text = self._decode([token for token in reply if token not in self.end_ids]).lstrip()
        text = text.removeprefix(self._rest_of_input.get(number, "")).lstrip()
        return text.replace("\0", "\ufffd")  # as the log stores it

    def _decode(self, tokens: list[int]) -> str:
        known = [token for token in tokens if 0 <= token < self._vocabulary]  # a head may have spare rows
        return self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def end_ids(model: Any, tokenizer: Any) -> set[int]:
    """Return the tokens that end a reply. A chat model often names more of them than its tokenizer does."""
    ids: set[int] = set()
    for source in (tokenizer, getattr(model, "generation_config", None)):
        named = getattr(source, "eos_token_id", None)
        if named is not None:
            ids.update(np.atleast_1d(named).tolist())
    return ids
