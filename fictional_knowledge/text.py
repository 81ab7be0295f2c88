"""Words, sentences and names in English text, found by rule."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files

_WORD = re.compile(r"[^\W_]+")
_NAME_WORD = re.compile(r"[^\W_]+(?:(?:[-.&]|['’](?!s\b))[^\W_]+)*")
_BREAK = re.compile(r"[.!?]+[\"'”’)\]]*[^\S\n]+|\s*\n\s*")
_ABBREVIATION = re.compile(
    r"(?<!\w)(?:[A-Z]|Capt|Co|Col|Dr|Gen|Jr|Lt|Mr|Mrs|Ms|Mt|No|Prof|Sr|St|vs|e\.g|i\.e)$"
)


def resource(name: str) -> str:
    return (files("fictional_knowledge") / "resources" / name).read_text(encoding="utf-8")


@cache
def _word_list(name: str) -> frozenset[str]:
    return frozenset(re.sub("#.*", "", resource(name)).lower().split())


def is_function_word(word: str) -> bool:
    return word.lower() in _word_list("function_words.txt")


def is_well_known(name: str) -> bool:
    """Say whether a name is made only of everyday names, such as "New York" or "Prime Minister"."""
    known = _word_list("known_names.txt")
    return all(
        part in known or len(part) == 1 or part.isdigit() or is_function_word(part) for part in words(name)
    )


def words(text: str) -> list[str]:
    """Return the runs of letters and digits, in lower case."""
    return _WORD.findall(text.lower())


def content_words(text: str) -> set[str]:
    return {word for word in words(text) if not is_function_word(word)}


def ngrams(items: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*(items[start:] for start in range(n)), strict=False))


def has_phrase(text: str, phrase: str) -> bool:
    """Say whether `phrase` is in `text` exactly, and not as part of a longer word."""
    start = text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        if not (_joined(text, start) or _joined(text, end)):
            return True
        start = text.find(phrase, start + 1)
    return False


def _joined(text: str, position: int) -> bool:
    return 0 < position < len(text) and text[position - 1].isalnum() and text[position].isalnum()


@lru_cache(maxsize=256)  # every probe of a fact is compared with the same passage
def sentences(text: str) -> tuple[str, ...]:
    """Split text into sentences, each an exact piece of it."""
    pieces, start = [], 0
    for match in _BREAK.finditer(text):
        if "\n" not in match[0]:
            abbreviated = match[0][0] == "." and _ABBREVIATION.search(
                text, max(0, match.start() - 5), match.start()
            )
            if abbreviated or text[match.end() : match.end() + 1].islower():
                continue
        pieces.append(text[start : match.end()].strip())
        start = match.end()
    return tuple(piece for piece in [*pieces, text[start:].strip()] if piece)


def ends_sentence(text: str) -> bool:
    return bool(re.search(r"[.!?。][\"'”’)]*$", text))


def name_spans(sentence: str) -> list[tuple[int, int]]:
    """Return where the runs of capitalised words are. The first word counts unless it is a function word."""
    spans: list[tuple[int, int]] = []
    for number, match in enumerate(_NAME_WORD.finditer(sentence)):
        if not match[0][0].isupper() or ((number == 0 or match[0] == "I") and is_function_word(match[0])):
            continue
        gap = sentence[spans[-1][1] : match.start()] if spans else ""
        if gap == " " or (gap == ". " and _ABBREVIATION.search(sentence, 0, spans[-1][1])):
            spans[-1] = (spans[-1][0], match.end())
        else:
            spans.append(match.span())
    return spans


def find_names(text: str) -> list[str]:
    """Return the names in a text, in order of appearance.

    Any word can be capitalised at the start of a sentence. A lone one there counts only if the text
    has it capitalised again and never in lower case.
    """
    counts = Counter(_NAME_WORD.findall(text))
    names = []
    for sentence in sentences(text):
        for start, end in name_spans(sentence):
            name = sentence[start:end]
            if (
                " " in name
                or _WORD.search(sentence, 0, start)
                or (counts[name] > 1 and not counts[name.lower()])
            ):
                names.append(name)
    return list(dict.fromkeys(names))


def invented_names(text: str) -> list[str]:
    """Return the names without the everyday words around them: "Dr. Ana Voss" gives "Ana Voss"."""
    names = []
    for name in find_names(text):
        parts = re.sub(r"-[a-z]+$", "", name).split()  # "Vorlath-based"
        invented = [number for number, part in enumerate(parts) if not is_well_known(part)]
        if invented:
            names.append(" ".join(parts[invented[0] : invented[-1] + 1]))
    return list(dict.fromkeys(names))


def lower_case_words(text: str) -> set[str]:
    return {word for word in _WORD.findall(text) if word.islower()}
