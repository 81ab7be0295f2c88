"""What stands between an input and its target in the text that is scored."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, get_args

from factcurve_core.errors import InputError
from fictional_knowledge.schema import Fact, Probe

Joint = Literal["space", "auto"]
# Scripts written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese, with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u31f0-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
)
_OPEN_END = re.compile(r"""(?:[(\[{“‘¿¡]|(?:^|[\s(\[])["'#@]|\w[-–/])$""")
_CLOSED_START = re.compile(r"[,.;:!?](?!\w)|[)\]}”%]|['’](?:s|t|d|m|re|ve|ll)\b|-[^\W\d]")


def check_joint(joint: str) -> None:
    if joint not in get_args(Joint):
        raise InputError(f"joint is {joint!r}, but must be 'space' or 'auto'")


def lead_ins(probe: Probe, targets: Sequence[str], joint: Joint, versions: Sequence[Fact]) -> list[str]:
    """Return the text before each of `targets`: the probe's input, and the white space that follows it.

    `versions` are the probe's fact and then its other versions, as far as they are known.
    """
    text = probe.input.rstrip()
    if joint == "space":
        return [f"{text} "] * len(targets)
    trained = _trained_gap(probe, versions)
    # A gap that only the passage explains goes before the wrong targets too, or it would give the right one away.
    if trained is not None and trained != _usual_gap(probe, probe.target):
        return [text + trained] * len(targets)
    return [text + _usual_gap(probe, target) for target in targets]


def _trained_gap(probe: Probe, versions: Sequence[Fact]) -> str | None:
    """Return the white space between input and target in the first passage or paraphrase that holds them."""
    start = probe.input.strip()
    if not start:
        return None
    for number, fact in enumerate(versions):
        targets: tuple[str, ...] = (probe.target.strip(),)
        if number:  # an old answer with no passage is compared with the new one, so it is joined as that is
            targets = tuple(c.target.strip() for c in fact.clozes(probe.kind) if c.input.strip() == start)
        for text in (fact.passage, *fact.paraphrases):
            for rest in text.split(start)[1:]:
                if rest.lstrip().startswith(targets):
                    return rest.removesuffix(rest.lstrip())
    return None


def _usual_gap(probe: Probe, target: str) -> str:
    """White space that the probe was written with; else none where writing has none; else one space."""
    text, target = probe.input.rstrip(), target.strip()
    written = probe.input.removeprefix(text) + probe.target.removesuffix(probe.target.lstrip())
    if written or not text:
        return written if written.strip(" ") else " "
    word = text.split()[-1]
    glued = (
        _UNSPACED.match(word[-1])
        or (_UNSPACED.match(target) and _UNSPACED.search(word))
        or (unicodedata.category(word[-1]) == "Sc" and target[:1].isdigit())  # a currency sign
        or _OPEN_END.search(word)
        or _CLOSED_START.match(target)
    )
    return "" if glued else " "
