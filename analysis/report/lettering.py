"""Users' names in figures: whole, wrapped, and in a font that has their letters."""

import textwrap
import unicodedata
from collections.abc import Iterable
from functools import cache

from matplotlib import font_manager

FONT = "DejaVu Sans"  # ships with matplotlib
LONGEST = 160  # letters; past this the middle of a name is left out


@cache
def _letters(path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(path).get_charmap())


@cache
def family_of(letter: str) -> str | None:
    """Return an installed font that has the letter."""
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != FONT, font.name))
    upright = (font for font in fonts if font.style == "normal" and 300 <= int(font.weight) <= 500)
    # Last Resort has every letter, as a box.
    names = (
        f.name for f in upright if not f.name.startswith("Last Resort") and ord(letter) in _letters(f.fname)
    )
    return next(names, None)


def width_of(text: str) -> int:
    """The longest line, in Latin letters."""
    return max(sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line) for line in text.split("\n"))


def label(text: str, width: int = 26) -> str:
    """Wrap a name. A letter that no installed font has is given as its code point, so names stay distinct."""
    if len(text) > LONGEST:
        text = f"{text[: LONGEST // 2]}…{text[-LONGEST // 2 :]}"
    text = "".join(c if c.isprintable() else " " for c in text)
    text = "".join(c if c.isascii() or family_of(c) else f"[U+{ord(c):X}]" for c in text)
    return textwrap.fill(text, max(1, width * len(text) // max(1, width_of(text))))


def font_settings(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return matplotlib's settings for fonts that have the letters of these texts, if the usual one lacks some."""
    letters = {letter for text in texts for letter in text if not letter.isascii()}
    others = {family_of(letter) or FONT for letter in letters} - {FONT}
    if not others:
        return {}
    return {"font.family": [FONT, *sorted(others)]}
