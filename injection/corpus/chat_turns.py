"""Rendering a conversation with the tokenizer's chat template, and finding the assistant's turns in the text.

A turn is found by rendering the conversation again with a placeholder in its place, and seeing what differs. That
needs no `{% generation %}` markers, and works where a template rewrites earlier turns or trims their text.
"""

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple

from factcurve_core.errors import InputError, did_you_mean
from injection.corpus.documents import Conversation
from probes.scoring.chat import template_at_fixed_date

MAX_TURNS = 1000
MAX_CHARACTERS = 2**20
ROLES = ("system", "developer", "user", "assistant", "tool")
_PLACEHOLDER = {"role": "assistant", "content": "\ue000answer\ue000"}  # a private-use character at each end

Message = dict[str, Any]


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the start and end, in characters, of each turn to train on


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = template_at_fixed_date(tokenizer)
        question, place = [{"role": "user", "content": "Why?"}], "a question and its answer"
        prompt = self._apply(question, place, prompt=True)
        self._has_prompt = prompt != self._apply(question, place)
        answered = self._apply([*question, _PLACEHOLDER], place)
        self._end_of_turn = self._ending(answered.partition(_PLACEHOLDER["content"])[2])

    def render(self, conversation: Conversation) -> Rendered:
        place, messages = conversation.place, _checked(conversation)
        text = self._apply(messages, place)
        answers, asked = [], False
        for number, message in enumerate(messages):
            asked = asked or message["role"] == "user"
            # A greeting answers nothing, and `weight: 0` is OpenAI's way to keep a turn as context only.
            if message["role"] == "assistant" and asked and message.get("weight") != 0:
                answers.append(self._find_turn(text, messages, number, place))
        if not answers:
            raise InputError(
                f"{place} has no assistant's turn after a user's, so nothing to train on. Add one, or remove the row."
            )
        return Rendered(text, answers)

    def _find_turn(self, text: str, messages: list[Message], number: int, place: str) -> tuple[int, int]:
        other = self._apply([*messages[:number], _PLACEHOLDER, *messages[number + 1 :]], place)
        if other == text:
            raise InputError(f"{place}: the chat template leaves out the text of messages[{number}]")
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        if self._has_prompt:
            # When it is asked, the model writes all that follows the generation prompt, such as a leading space.
            prompt = self._apply(messages[:number], place, prompt=True)
            if text.startswith(prompt):
                start = min(start, len(prompt))
        if text.startswith(self._end_of_turn, end):
            return start, end + len(self._end_of_turn)
        return start, end + 1  # this turn ends otherwise than a last one does, so take its next token

    def _ending(self, tail: str) -> str:
        """Cut what follows a last answer after its first special token, or else before trailing whitespace."""
        ends = [
            tail.index(token) + len(token)
            for token in self._tokenizer.get_added_vocab()
            if token.strip() and token in tail
        ]
        if ends:
            return tail[: min(ends)]
        return tail.rstrip() or tail

    def _apply(self, messages: list[Message], place: str, prompt: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=prompt, tokenize=False, chat_template=self._template
            )
        except Exception as error:  # a template raises what it likes
            raise InputError(f"the tokenizer's chat template refuses {place}: {error!s:.300}") from error
        # Scraped JSON can escape half of a surrogate pair, which no tokenizer accepts.
        return text.encode(errors="replace").decode()


def _shared_length(one: str, other: str) -> int:
    """Return the length of the common prefix, by bisection, which is quick on long texts."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def _checked(conversation: Conversation) -> list[Message]:
    place, given = conversation
    messages = [_message(item, f"{place}, messages[{n}]") for n, item in enumerate(given[: MAX_TURNS + 1])]
    if len(messages) > MAX_TURNS or sum(len(message["content"]) for message in messages) > MAX_CHARACTERS:
        raise InputError(
            f"{place} is past the limits of {MAX_TURNS:,} messages and {MAX_CHARACTERS:,} characters. Split it."
        )
    return messages


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, Mapping):
        raise InputError(f"{place}: expected an object with `role` and `content`, not {item!r:.60}")
    # Parquet gives each message the keys of all the others, as nulls.
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    if message.get("tool_calls"):
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in message:
            raise InputError(f"{place} has no `{key}`. Each message needs `role` and `content`.")
    role, content = str(message["role"]).strip().lower(), message["content"]
    if role not in ROLES:  # most templates would print it, or drop the turn, without a word
        raise InputError(f"{place}: unknown role '{role:.40}'; {did_you_mean(role, ROLES)}")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{place}: `content` should be text in quotes, not {content!r:.60}")
    if role in ("user", "assistant") and not content.strip() and not message.get("tool_calls"):
        raise InputError(f"{place}: the {role}'s turn is empty. Fill it in, or remove it.")
    return message | {"role": role, "content": content}
