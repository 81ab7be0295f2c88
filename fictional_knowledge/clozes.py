"""Clozes from statements, and from templates with slots."""

import re
from collections.abc import Sequence

from factcurve_core.errors import InputError
from fictional_knowledge.schema import PAPER_KINDS, Cloze, Fact, ProbeEntry, make_fact
from fictional_knowledge.text import content_words, find_names, sentences

_NOT_LATEX = r"(?<![\w}^\\])"
SUBJECT_SLOT = re.compile(
    rf"{_NOT_LATEX}\{{\{{?\s*(?i:0|s|subj|subject)?\s*\}}\}}?|\[[XS]\]|[\[<](?i:subj|subject)[\]>]|%s\b"
)
_ANSWER_SLOT = r"\[[YO]\]|[\[<{](?i:obj|object)[\]>}]"
_LAST_BLANK = re.compile(rf"\s*(?:{_ANSWER_SLOT}|[\[<](?i:mask|blank)[\]>]|(?<!_)___+)[\s.]*$")
_ANY_SLOT = re.compile(rf"{SUBJECT_SLOT.pattern}|{_ANSWER_SLOT}|{_NOT_LATEX}\{{\{{?[A-Za-z_]{{3,}}\}}")


def with_subject(template: str, subject: str) -> str:
    return SUBJECT_SLOT.sub(lambda _: subject, template)


def fill_template(template: str, subject: str, place: str) -> str:
    """Return a probe's input: the template with its subject, up to a last slot for the answer."""
    text = _LAST_BLANK.sub("", template) or template
    slot = _ANY_SLOT.search(SUBJECT_SLOT.sub("", text) if subject else text)
    if slot:
        raise InputError(
            f"{place}: the input has the unfilled slot '{slot[0]}'. Write {{}} for the subject and name its column "
            "with --column subject=NAME, and leave the answer for last. If this is no slot, add --column subject="
        )
    return with_subject(text, subject)


def statement_cloze(statement: str, answer: str) -> Cloze | None:
    """Return the statement up to the answer, and the answer as the statement spells it.

    Return None unless the answer is there in whole words, after something to go by.
    """
    whole = rf"(?<!\w)(?<!\d[.,]){re.escape(answer.strip())}(?!\w)(?![.,]\d)"
    # In "The pilot Ilo Tarn is a pilot", the later one would have the answer in its input.
    match = re.search(whole, statement) or re.search(whole, statement, re.I)
    if not match or not content_words(statement[: match.start()]):
        return None
    before = statement[: match.start()].strip()
    last = sentences(before)[-1]
    if find_names(last):  # then the sentence can do without those before it
        before = last
    return Cloze(before, match[0])


def with_clozes(facts: Sequence[Fact]) -> list[Fact]:
    """Add a memorization probe for each question whose answer is in its fact's passage.

    A base model continues a statement long before it answers a bare question. The cloze has the question's
    choices and aliases. An answer that is already a memorization target gets none, so a second call adds nothing.
    """
    completed = []
    for fact in facts:
        entries = fact.entries()
        targets = {cloze.target.strip() for cloze in fact.memorization}
        for entry in fact.entries():
            cloze = None if entry.kind in PAPER_KINDS else statement_cloze(fact.passage, entry.cloze.target)
            if cloze and cloze.target not in targets:
                targets.add(cloze.target)
                choices = [cloze.target if text == entry.cloze.target else text for text in entry.choices]
                entries.append(
                    ProbeEntry("memorization", cloze, tuple(dict.fromkeys(choices)), entry.aliases)
                )
        completed.append(make_fact(fact.passage, fact.paraphrases, entries, fact.replaces))
    return completed
