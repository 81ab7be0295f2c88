"""Putting text through a tokenizer's own chat template."""

import re
from datetime import date
from typing import Any

from jinja2 import TemplateError

from factcurve_core.errors import InputError

# Some templates state today's date. A run that is resumed on another day must score the same text.
_TODAY = date(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def check_template(tokenizer: Any, needed_by: str) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"{needed_by} needs a chat template, and the tokenizer has none. "
            "Use an instruction-tuned model, or a tokenizer that has a template."
        )


def chat_prompt(tokenizer: Any, question: str) -> str:
    """Return the user's turn and the generation prompt. The text holds its own start token, if it needs one."""
    check_template(tokenizer, "a probe with `chat`")
    return _render(tokenizer, [{"role": "user", "content": question}], generation_prompt=True)


def answer_gap(tokenizer: Any) -> str:
    """Return the white space that the template puts between its generation prompt and an answer.

    Most put none. Llama 2's prompt ends in "[/INST]", and its answers begin with a space.
    """
    question, answer = "Why?", "Because."
    prompt = chat_prompt(tokenizer, question)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    whole = _render(tokenizer, turns, generation_prompt=False)
    gap = whole.removeprefix(prompt).partition(answer)[0]
    return gap if gap.isspace() else ""


def template_at_fixed_date(tokenizer: Any) -> str:
    return _ASKS_THE_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())


def _render(tokenizer: Any, turns: list[dict[str, str]], generation_prompt: bool) -> str:
    try:
        template = template_at_fixed_date(tokenizer)
        return tokenizer.apply_chat_template(
            turns, add_generation_prompt=generation_prompt, tokenize=False, chat_template=template
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(
            f"the tokenizer's chat template fails on a probe with `chat`: {error!s:.300}. "
            "Use a tokenizer whose template takes a plain question from the user."
        ) from error
