"""Whether a reply gives an answer: `gives_answer` for probes, and the stricter `is_exact_match` for the studies."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from fictional_knowledge.schema import Probe
from probes.log.notices import Notice
from probes.log.types import ProbeLog, Replies

# Scripts that put no space after a word, or, as Korean, none before its particles.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}--[[{_UNSPACED}]--\d]]"
_WORD = regex.compile(
    rf"""
      [〇零一二三四五六七八九十百千万萬億亿]+      # a number in Han numerals
    | [\p{{Katakana}}ー]+
    | [[{_UNSPACED}]&&\p{{L}}] \p{{M}}*         # elsewhere in those scripts, each character counts as a word
    | (?: (?<!\w) - (?=\d) )?                   # a minus sign
      {_LETTER}+
      (?: (?<=\d) [.,:/⁄] (?=\d) {_LETTER}+ )*  # 3.5, 3:30 and 3/4 are not 3
      (?: \+\+ | (?<=\p{{L}}) [+\#] (?!\w) )?   # nor are C++ and C# C
    """,
    regex.VERBOSE | regex.VERSION1,
)
_THOUSANDS = regex.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!\d)")
_INITIALS = regex.compile(r"\b\p{L}(?:\.\p{L}\b)+")
# What may yet become part of the word before it: in "3.5", "U.S.A." or "C++", or as a character's first bytes.
_MAY_JOIN_WORD = regex.compile(r"(?:(?<=\d)[.,:/]|(?<=\b\p{L})\.|(?<=\w)[+#]+|\ufffd+)\Z")
_ARTICLES = ("a", "an", "the")


def normalised_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without punctuation or articles."""
    words = _WORD.findall(_normalised(text))
    kept = [word for place, word in enumerate(words[:-1]) if not _is_article(words, place)]
    return kept + words[-1:]  # a last word always counts, as in "vitamin A"


def gives_answer(reply: str, answers: Iterable[str], cut: bool = False) -> bool:
    """Whether the reply begins, in whole words, with one of the answers. Listing many answers earns nothing.

    Letter case, punctuation and articles do not count. In a reply that was `cut` off, something must follow
    the answer, since "3" could have become "3.5".
    """
    if cut:
        reply = _MAY_JOIN_WORD.sub("", reply)
    text = _normalised(reply)
    said = _WORD.findall(text)
    if cut and said and text.endswith(said[-1]):
        said.pop()  # it may be only the start of a word
    for answer in answers:
        spelled, expected = _normalised(answer.strip()), normalised_words(answer)
        if expected and _begins_with(said, expected):
            return True
        if spelled and not expected and text.startswith(spelled):  # symbols alone, such as "+" or an emoji
            return True
    return False


def is_exact_match(reply: str, answers: Iterable[str], ended: bool, whole: bool = True) -> bool | None:
    """Whether the reply, stripped and lower-cased, is an answer. None if it has not `ended` and still may be.

    This is the exact match of Chen et al. (arXiv 2411.07175), so it keeps the punctuation and articles that
    `gives_answer` drops, and a reply that goes on after the answer is wrong. Stored studies hash the examples
    that it chose. A line break ends a reply unless an answer has one. Without `whole`, the reply need only start
    with the answer, which suits a model that was never taught to stop.
    """
    accepted = {answer.strip().lower() for answer in answers}
    text = reply.lstrip().lower()
    if "\n" in text and not any("\n" in answer for answer in accepted):
        text, ended = text.partition("\n")[0], True
    if not ended:
        text = text.rstrip("\ufffd")  # a character's bytes may span tokens
    if not whole:
        for answer in accepted:
            rest = text[len(answer) :]
            if text.startswith(answer) and rest and not rest[0].isalnum():
                return True
    if ended:
        return text.strip() in accepted
    if any(answer.casefold().startswith(text.rstrip().casefold()) for answer in accepted):
        return None
    return False


def _normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().lstrip().replace("\N{MINUS SIGN}", "-")
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return _INITIALS.sub(lambda initials: initials[0].replace(".", ""), text)


def _begins_with(said: Sequence[str], expected: Sequence[str]) -> bool:
    missing = list(expected)
    for place, word in enumerate(said):
        if word == missing[0]:
            del missing[0]
        elif not _is_article(said, place):
            return False
        if not missing:
            return True
    return False


def _is_article(words: Sequence[str], place: int) -> bool:
    before_a_letter = place + 1 < len(words) and len(words[place + 1]) == 1 and words[place + 1].isascii()
    if words[place] == "a" and before_a_letter:  # as in "A, B or C"
        return False
    return words[place] in _ARTICLES


def answered(log: ProbeLog) -> np.ndarray:
    """Return (rows, probes): 1 or 0 at the steps that have replies, and NaN at the others."""
    assert log.replies is not None
    values = np.full(log.logprob.shape, np.nan, np.float32)
    values[np.searchsorted(log.steps, log.replies.steps)] = judge_replies(log.replies, log.probes)
    return values


def judge_replies(replies: Replies, probes: Sequence[Probe]) -> np.ndarray:
    """Return (reply rows, probes): 1 or 0, and NaN where no reply could have held the answer."""
    values = np.empty(replies.texts.shape, np.float32)
    cut = np.zeros(values.shape, bool) if replies.cut is None else replies.cut
    for column, probe in enumerate(probes):
        cells = list(zip(replies.texts[:, column], cut[:, column].tolist(), strict=True))
        # A reply often stays the same from step to step.
        verdicts = {
            (text, was_cut): gives_answer(text, probe.answers, was_cut) for text, was_cut in set(cells)
        }
        values[:, column] = [verdicts[cell] for cell in cells]
    if replies.answerable is not None:
        values[~replies.answerable] = np.nan
    return values


def unanswerable_warning(probes: Sequence[Probe], answerable: np.ndarray) -> Notice | None:
    """`answerable` is (probes,)."""
    if answerable.all():
        return None
    first = probes[int(answerable.argmin())]
    return Notice(
        "unanswerable-probes",
        f"{np.count_nonzero(~answerable)} probes have an answer that no reply can hold, as it has a line break "
        "or is too long, so `answered` leaves them out. The first is "
        f"fact {first.fact}, {first.kind} probe {first.index}. Leave `max_tokens` unset, or shorten the answer.",
    )
