"""What a log from an earlier release lacks: the codes of its warnings, and which choices begin others."""

import re
from collections.abc import Sequence

import numpy as np

from fictional_knowledge.schema import Probe
from probes.design_checks import balance_warning, file_order_warning, groups_of, unseen_choices_warning
from probes.log.notices import Notice
from probes.log.store import StoredLog
from probes.log.types import Injection
from probes.scoring.spans import describe

_END_OF_WORD = re.compile(r"\s|(?<=\w),")
# Only here is a warning recognised by its English.
_CODE_OF_PHRASE = {
    "have no usable foil": "missing-foils",
    "scored in the precision of training": "scoring-precision",
    "traced facts have no passage of": "facts-not-in-run",
    "hold the same weights": "same-weights",
    "only their places in the list": "unknown-steps",
    "The file holds no schedule": "assumed-schedule",
    "Tokens assume the paper's batch": "assumed-batch",
    "counted from its first row, before": "injections-left-out",
    "steps are in the log twice": "repeated-steps",
    "steps lack a file": "missing-ranks",
    "repeated scores differ": "ranks-disagree",
}


def migrated_notices(
    log: StoredLog, probes: Sequence[Probe], injections: Sequence[Injection]
) -> list[Notice]:
    """Give the stored sentences their codes, and add the warnings that such a log did not keep."""
    notices = []
    for text in log.meta.get("warnings", ()):
        code = next((code for phrase, code in _CODE_OF_PHRASE.items() if phrase in text), "other")
        notices.append(Notice(code, text))
    # The log holds no paraphrases, so a choice that only they show counts as unseen.
    injected = {injection.fact for injection in injections}
    passages = (text for fact, text in enumerate(log.texts("facts/passage")) if fact in injected)
    worked_out = [
        unseen_choices_warning(probes, log.arms, injected, passages),
        balance_warning(probes, log.arms),
        file_order_warning(log.arms, injections),
    ]
    return notices + [notice for notice in worked_out if notice]


def inferred_nested_choices(log: StoredLog, probes: Sequence[Probe]) -> tuple[np.ndarray, Notice | None]:
    """Return (pairs, 2) as in `probes/nested_choices`, and a warning about the probes that stay in doubt.

    The log has each choice's text and number of tokens, but not its ids. Tokenizers split at the end of a
    word, so the tokens of "old town bridge" begin with those of "old town". For "Ann" and "Annika" it depends.
    """
    texts = [choice.strip() for probe in probes for choice in probe.choices]
    tokens = log.read("probes/choice_tokens").tolist()
    pairs = []
    doubtful = {}  # by probe: a choice, and a longer one that may begin with its tokens
    start = 0
    for probe in probes:
        numbers = {texts[number]: number for number in range(start, start + len(probe.choices))}
        start += len(probe.choices)
        for text, longer in numbers.items():
            for end in range(len(text) - 1, 0, -1):  # from the longest start down
                shorter = numbers.get(text[:end])
                if shorter is None or tokens[shorter] >= tokens[longer]:
                    continue
                if _END_OF_WORD.match(text, end):
                    pairs.append((shorter, longer))
                    break
                doubtful[probe] = text[:end], text
    nested = np.array(pairs, np.int64).reshape(-1, 2)
    if not doubtful:
        return nested, None
    probe, (short_text, long_text) = next(iter(doubtful.items()))
    return nested, Notice(
        "nested-choices",
        f"In {len(doubtful):,} probes one choice may be the first tokens of another, such as '{short_text:.40}' of "
        f"'{long_text:.40}' in {describe(probe)}. The shorter one then always wins, so margin and accuracy may be "
        "wrong. This log is too old to correct that; `factcurve trace` scores its checkpoints again.",
        groups_of(doubtful, log.arms),
    )
