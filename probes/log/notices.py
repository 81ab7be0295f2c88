"""Warnings about a result. Each is a sentence for the reader, with a code for programs."""

from collections.abc import Iterable
from typing import Any, Self

# The warnings that undermine a verdict, and how a finding names each.
CAVEATS = {
    "unseen-choices": "some wrong choices were never trained on",
    "unbalanced-answers": "the answers are unbalanced",
    "nested-choices": "some choices may begin with other choices",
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


def notices_meta(warnings: Iterable[str]) -> dict[str, Any]:
    """Return the two keys of a log's `meta` that store these warnings, each one once."""
    texts, codes = [], []
    for warning in dict.fromkeys(warnings):
        if not isinstance(warning, Notice):  # a user's own sentence
            warning = Notice("other", warning)
        texts.append(warning)
        codes.append({"code": warning.code, "groups": [list(group) for group in warning.groups]})
    return {"warnings": texts, "warning_codes": codes}
