"""The warnings of a log that was stored before warnings had codes. Only here is one found by its English."""

from collections.abc import Sequence

from fictional_knowledge.schema import Probe
from probes.design_checks import balance_warning, file_order_warning, unseen_choices_warning
from probes.log.notices import Notice
from probes.log.store import StoredLog
from probes.log.types import Injection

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
