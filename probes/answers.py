"""Whether a reply gives a probe's answer."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from probes.log.types import ProbeLog

_ARTICLES = ("a", "an", "the")


def normalised_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without punctuation or articles."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    kept = [word for word in words if word not in _ARTICLES]
    return kept or words  # the answer may be the letter "A"


def gives_answer(reply: str, answers: Iterable[str]) -> bool:
    """Whether the reply begins, in whole words, with one of the answers. Listing many answers earns nothing."""
    said = normalised_words(reply)
    for answer in answers:
        expected = normalised_words(answer)
        if expected and said[: len(expected)] == expected:
            return True
    return False


def answered(log: ProbeLog) -> np.ndarray:
    """Return (rows, probes): 1 or 0 at the steps that have replies, and NaN at the others."""
    assert log.replies is not None
    values = np.full(log.logprob.shape, np.nan, np.float32)
    for row, replies in zip(np.searchsorted(log.steps, log.replies.steps), log.replies.texts, strict=True):
        values[row] = [
            gives_answer(reply, probe.answers) for reply, probe in zip(replies, log.probes, strict=True)
        ]
    return values
