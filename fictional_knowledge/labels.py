"""Targets that are written as the letter or the position of a choice, as in MMLU."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from factcurve_core.errors import InputError


class Question(NamedTuple):
    place: str
    target: str
    choices: list[str]  # the filled ones

    @property
    def label(self) -> str:
        return self.target.strip().upper()

    @property
    def target_is_choice(self) -> bool:
        return self.label in (choice.strip().upper() for choice in self.choices)


def choice_labels(questions: Sequence[Question], source: str) -> list[str]:
    """Return the labels of the choices in order, or none if the targets are answers and not labels."""
    # Rows such as "3" among "1|2|3|4" could be either, so a row whose target is not a choice must decide.
    deciding = [question for question in questions if not question.target_is_choice]
    if not deciding:
        return []
    size = max(len(question.choices) for question in questions)
    letters, numbers = list(ascii_uppercase[:size]), list(map(str, range(size + 1)))
    schemes = (letters, numbers[:-1], numbers[1:])
    misfits = [[q for q in questions if q.label not in labels[: len(q.choices)]] for labels in schemes]
    fitting = [labels for labels, own in zip(schemes, misfits, strict=True) if not own]
    if not fitting:
        # One odd row must not leave the label of every other row to be scored as its answer.
        if 2 * sum(_looks_labelled(question, letters, numbers) for question in deciding) > len(deciding):
            odd = min(misfits, key=len)[0]
            raise InputError(
                f"{odd.place}: the targets look like labels of the choices, but '{odd.target:.60}' does not fit. "
                "Label every row as A, B, ... or by position, or write each target out among its choices."
            )
        return []
    shape = r"[A-Za-z]" if fitting == [letters] else r"\d+"
    if all(re.fullmatch(shape, choice.strip()) for question in questions for choice in question.choices):
        raise InputError(
            f"{source}: the targets could be positions among the choices, or answers that the choices leave out. "
            "Write each target out and put it among its choices."
        )
    if len(fitting) > 1:
        raise InputError(
            f"{source}: the targets look like positions among the choices, but could count from 0 or from 1. "
            "Write each target out."
        )
    return fitting[0]


def _looks_labelled(question: Question, letters: list[str], numbers: list[str]) -> bool:
    """Whether the target is such as "B", "(B)" or "1.0", and the choices are not letters or numbers like it."""
    bare = question.label.removesuffix(".0").strip("().")
    alike = r"[A-Za-z]" if bare in letters else r"[-+\d.,/]+"
    return bare in letters + numbers and not all(re.fullmatch(alike, c.strip()) for c in question.choices)
