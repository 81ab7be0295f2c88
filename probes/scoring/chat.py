"""Putting text through a tokenizer's own chat template."""

from typing import Any

from factcurve_core.errors import InputError


def check_template(tokenizer: Any, needed_by: str) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"{needed_by} needs a chat template, and the tokenizer has none. "
            "Use an instruction-tuned model, or a tokenizer that has a template."
        )


def chat_prompt(tokenizer: Any, question: str) -> str:
    """Return the user's turn and the generation prompt. The text holds its own start token, if it needs one."""
    check_template(tokenizer, "a probe with `chat`")
    turn = {"role": "user", "content": question}
    return tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
