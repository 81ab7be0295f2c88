"""Which of its choices an answer means: the one that it spells, or the one that it labels, as in MMLU."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_uppercase

from factcurve_core.errors import InputError
from fictional_knowledge.text import words

_LABEL = re.compile(r"(?:option|choice|answer)?[\s_:(\[]*([a-z]|\d\d?)(?:\.0)?[.)\]]?", re.I)
_LABEL_IN_FRONT = re.compile(r"\(?([a-z])(?:\)|[.:]\s)\s*(?=\S)", re.I)


def _spelling(text: str) -> str | Decimal:
    """The text without what a typist varies: case, accents, spacing, quotes, a full stop, a number's zeros."""
    letters = (c for c in unicodedata.normalize("NFKD", text.casefold()) if not "\u0300" <= c <= "\u036f")
    plain = " ".join("".join(letters).replace("’", "'").split()).rstrip(".").strip("\"'“”")
    if re.fullmatch(r"-?(\d+|[1-9]\d{0,2}(,\d{3})+)?(\.\d+)?", plain) and plain.strip("-"):
        return Decimal(plain.replace(",", ""))
    return plain


def spelled_choices(answer: str, choices: Sequence[str]) -> list[str]:
    """Return the choice that is the answer, or else those that are it in another spelling."""
    if any(choice.strip() == answer.strip() for choice in choices):
        return [answer]
    return list(dict.fromkeys(choice for choice in choices if _spelling(choice) == _spelling(answer)))


def with_answer(answers: Sequence[str], choices: Sequence[str], place: str) -> tuple[str, tuple[str, ...]]:
    """Return the target, and the choices with it as their only right one.

    `answers` are the target and its aliases. A target that is clearly none of the choices joins them.
    """
    target, *aliases = answers
    spelled = spelled_choices(target, choices)
    right = {text.strip() for text in (*spelled, *aliases)}
    if len(spelled) == 1:
        target = spelled[0]
    elif not any(choice.strip() in right for choice in choices) or spelled:
        for choice in choices:
            if _overlap(target, choice) or any(spelled_choices(alias, [choice]) for alias in aliases):
                raise InputError(
                    f"{place}: the answer '{target:.60}' is not among its choices, but '{choice:.60}' is like it. "
                    "Write the answer exactly as one of the choices."
                )
        if label_of(target).isalpha() and not all(label_of(choice) for choice in choices):
            raise InputError(
                f"{place}: the answer '{target}' looks like the label of a choice. Write it out as one of them."
            )
    offered = [target if choice.strip() in right else choice for choice in choices]
    distinct = {choice.strip(): choice for choice in (*offered, target)}
    if len(distinct) < 2:
        raise InputError(
            f"{place}, choices: the target is the only one. Add a wrong choice, or remove the key."
        )
    return target, tuple(distinct.values())


def _overlap(one: str, other: str) -> bool:
    """Whether the words of one text stand in the other, as "Oslo" does in "A) Oslo" and in "Oslo, Norway"."""
    short, long = sorted((f" {' '.join(words(text))} " for text in (one, other)), key=len)
    return short in long


def label_of(target: str) -> str:
    """Return "B" for "b", "(B)" or "Option B", "1" for "1.0", and "" for what cannot be a label."""
    match = _LABEL.fullmatch(target.strip())
    return match[1].upper() if match else ""


@dataclass
class Question:
    place: str
    target: str
    choices: list[str]  # blank ones too, since a label counts them


def replace_labels(questions: Sequence[Question]) -> bool:
    """If the targets are labels, replace each by its choice and return True."""
    for question in questions:
        fronts = [_LABEL_IN_FRONT.match(choice) for choice in question.choices if choice]
        letters = "".join(match[1] if match else "?" for match in fronts).upper()
        if len(letters) > 1 and ascii_uppercase.startswith(letters):
            raise InputError(
                f"{question.place}: the choices start with letters, as '{question.choices[0]:.60}', which would be "
                "scored as part of them. Remove the letters, or if they are initials, put the names in another order."
            )
    # A row such as "3" among "1|2|3|4" could be either, so the rows whose target is not a choice decide.
    deciding = [q for q in questions if not spelled_choices(q.target, q.choices)]
    size = max((len(question.choices) for question in questions), default=0)
    numbers = [str(number) for number in range(size + 1)]
    schemes = [list(ascii_uppercase[:size]), numbers[:-1], numbers[1:]]  # A, B, ...; from 0; from 1
    if not any(label_of(question.target) in labels for question in deciding for labels in schemes):
        return False
    misfits = [[q for q in questions if not _labelled(q, labels)] for labels in schemes]
    fitting = [labels for labels, rows in zip(schemes, misfits, strict=True) if not rows]
    if not fitting:
        odd = min(misfits, key=len)[0]
        raise InputError(
            f"{odd.place}: the targets look like labels of the choices, but '{odd.target:.60}' does not fit. "
            "Label every row as A, B, ... or by position, with no empty choice before the right one, "
            "or write each target out among its choices."
        )
    place = deciding[0].place
    shape = r"[A-Za-z]?" if fitting[0] is schemes[0] else r"\d*"
    if all(re.fullmatch(shape, choice.strip()) for question in questions for choice in question.choices):
        raise InputError(
            f"{place}: the targets could be positions among the choices, or answers that the choices leave out. "
            "Write each target out and put it among its choices."
        )
    if len(fitting) > 1:
        raise InputError(
            f"{place}: the targets look like positions among the choices, but could count from 0 or from 1. "
            "Write each target out."
        )
    for question in questions:
        question.target = _labelled(question, fitting[0])
    return True


def _labelled(question: Question, labels: list[str]) -> str:
    """Return the choice that has the target as its label, or ""."""
    for label, choice in zip(labels, question.choices, strict=False):
        if not choice:  # the labels may or may not count it
            return ""
        if label == label_of(question.target):
            return choice
    return ""
