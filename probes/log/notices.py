"""Warnings about a result. Each is a sentence for the reader, with a code for programs."""

from collections.abc import Iterable
from typing import Self

# The warnings that undermine a verdict, and how a finding names each.
CAVEATS = {
    "unseen-choices": "some wrong choices were never trained on",
    "unbalanced-answers": "the answers are unbalanced",
    "repeated-corpus": "the corpus was repeated",
    "places-in-file-order": "passages that shared a row stood in the order of the file, which favours the first arm",
    "foils-across-arms": "some foils come from another arm",
}


class Notice(str):
    """A warning's sentence. `groups` are the (arm, kind) pairs that it is about; none means the whole run."""

    code: str
    groups: tuple[tuple[str, str], ...]

    def __new__(cls, code: str, text: str, groups: Iterable[tuple[str, str]] = ()) -> Self:
        notice = super().__new__(cls, text)
        notice.code, notice.groups = code, tuple(groups)
        return notice

    def __reduce__(self) -> tuple:
        return Notice, (self.code, str(self), self.groups)

    def is_about(self, arm: str, kind: str) -> bool:
        return not self.groups or (arm, kind) in self.groups
