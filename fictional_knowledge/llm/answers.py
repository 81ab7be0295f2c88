"""Finding a model's final answer in its reply, and never a draft from its reasoning."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fictional_knowledge.llm.replies import Reply

_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning|analysis)"
_OPENS = re.compile(rf"<{_TAG}>|\[{_TAG}\]|◁think▷|<\|START_THINKING\|>|<\|channel\|?>\s*{_TAG}", re.I)
_CLOSES = re.compile(
    rf"</{_TAG}>|\[/{_TAG}\]|◁/think▷|<\|END_THINKING\|>|<channel\|>|<\|channel\|>\s*final|assistantfinal",
    re.I,
)
_MARKUP = re.compile(r"<[^<>\s]*>|[\W_]")  # end tokens, code fences and closing brackets
MAX_OBJECTS = 50  # counted from the end of a reply


class Rejected(Exception):
    """A reply that cannot be used. The reason is counted, and the detail is told to the model."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def parse_reply(reply: Reply, fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the JSON object in a reply, which may come with reasoning, a code fence or remarks around it.

    Reasoning may have no tags, so the answer is the last object, and what follows must not look like a better one.
    """
    if reply.end != "stop":
        raise Rejected(reply.end, "it was too long" if reply.end == "cut off" else "no answer was given")
    text = _without_reasoning(reply.text)
    if not text.strip():
        raise Rejected("empty reply", "no answer was given")
    wanted = f"it must be one JSON object with: {', '.join(fields)}"
    objects = _objects(text, fields)
    if not objects:
        raise Rejected("not the JSON asked for", wanted)
    answer, rest = objects[max(objects)], text[max(objects) :]
    remark = len(_MARKUP.sub("", rest))  # how many letters follow the answer
    later_but_broken = any(re.search(rf"""[{{"']\s*{name}["']?\s*:""", rest) for name in fields)
    may_be_in_prose = 2 * remark > len(json.dumps(answer))
    may_be_an_earlier_one = remark and any(other != answer for other in objects.values())
    if later_but_broken or may_be_in_prose or may_be_an_earlier_one:
        raise Rejected("no clear final answer", f"{wanted}, and nothing after it")
    if re.search("[\ud800-\udfff\0]", "".join(str(answer[name]) for name in fields)):
        raise Rejected("broken characters", "it held characters that are not text")
    return answer


def _without_reasoning(text: str) -> str:
    """A chat template may have opened the reasoning, and a model may never close it."""
    *closed, rest = _CLOSES.split(text)
    kept = [_OPENS.split(piece)[0] for piece in closed if _OPENS.search(piece)]
    return "".join([*kept, _OPENS.split(rest)[0]])


def _objects(text: str, fields: Mapping[str, str]) -> dict[int, dict[str, Any]]:
    """Return the objects that have these fields and JSON types, by where each ends."""
    types = {name: {"string": str, "boolean": bool}[kind] for name, kind in fields.items()}
    decoder = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
    objects = {}
    for brace in list(re.finditer(r'\{\s*"', text))[-MAX_OBJECTS:]:
        with suppress(ValueError, RecursionError):
            answer, end = decoder.raw_decode(text, brace.start())
            if all(isinstance(answer.get(name), kind) for name, kind in types.items()):
                objects[end] = answer
    return objects
