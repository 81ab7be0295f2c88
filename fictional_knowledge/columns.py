"""A fact as a stored object: the columns of the published Fictional Knowledge dataset, and a `probes` list."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.records import fold
from factcurve_core.text import is_unicode
from fictional_knowledge.cells import cell_text, cell_texts, spelled_list
from fictional_knowledge.choices import with_answer
from fictional_knowledge.rules import Problem
from fictional_knowledge.schema import PAPER_KINDS, Cloze, Fact, ProbeEntry, make_fact

PREFIXES = dict(zip(PAPER_KINDS, ("mem", "gen", "hard_gen"), strict=True))
TEXT_LISTS = (
    *(f"{prefix}_{side}" for prefix in PREFIXES.values() for side in ("input", "target")),
    "paraphrases",
)
COLUMNS = ("train_context", *TEXT_LISTS, "probes", "replaces")
PROBE_KEYS = ("kind", "input", "target", "choices", "aliases", "chat")
MAX_KIND_CHARACTERS = 80
PASSAGE_NAMES = (
    "train_context",
    "passage",
    "context",
    "document",
    "paragraph",
    "text",
    "fact_text",
    "story",
    "statement",
)
_PROBE_LIKE = re.compile(
    r"input|target|probe|question|answer|choice|option|distractor|prompt|cloze|query|completion|paraphrase"
)


def looks_like_probes(column: str) -> bool:
    return bool(_PROBE_LIKE.search(fold(column))) and not re.search(r"(?i)[\W_](ids?|idx|count)$", column)


def to_record(fact: Fact) -> dict[str, Any]:
    """The published columns hold what they can. Other kinds, and probes that need more, go into `probes`."""
    record: dict[str, Any] = {"train_context": fact.passage}
    detailed = {*fact.choices, *fact.aliases, *fact.chat}
    listed = [kind for kind in fact.kinds if kind not in PREFIXES or kind in detailed]
    for kind, prefix in PREFIXES.items():
        clozes = () if kind in listed else fact.clozes(kind)
        record[f"{prefix}_input"] = [cloze.input for cloze in clozes]
        record[f"{prefix}_target"] = [cloze.target for cloze in clozes]
    record["paraphrases"] = list(fact.paraphrases)
    if listed:
        record["probes"] = [_probe_record(entry) for entry in fact.entries() if entry.kind in listed]
    if fact.replaces is not None:
        record["replaces"] = fact.replaces
    return record


def _probe_record(entry: ProbeEntry) -> dict[str, Any]:
    optional = {"choices": list(entry.choices), "aliases": list(entry.aliases), "chat": entry.chat}
    return {"kind": entry.kind, **entry.cloze._asdict(), **{k: v for k, v in optional.items() if v}}


def updated_record(record: dict[str, Any], fact: Fact) -> dict[str, Any]:
    """Return `fact` as a record, with the user's own columns of the `record` that it grew from."""
    kept = dict(record)
    kept.pop("replaces", None)
    if _listed(record):
        del kept["probes"]
    return kept | to_record(fact)


def from_record(record: dict[str, Any], place: str) -> Fact:
    probes: list[ProbeEntry] = []
    for kind, prefix in PREFIXES.items():
        inputs, targets = (_texts(record, f"{prefix}_{side}", place) for side in ("input", "target"))
        if len(inputs) != len(targets):
            raise InputError(
                f"{place}: {prefix}_input has {len(inputs)} entries and {prefix}_target has "
                f"{len(targets)}. Give one target for each input."
            )
        probes += [ProbeEntry(kind, cloze) for cloze in map(Cloze, inputs, targets)]
    probes += [
        read_probe(entry, f"{place}, probes[{number}]") for number, entry in enumerate(_listed(record))
    ]
    paraphrases = _texts(record, "paraphrases", place)
    replaces = fact_number(record.get("replaces"), place)
    # A passage under another key must not turn a fact into one that is only watched.
    elsewhere = "train_context" not in record and any(
        difflib.get_close_matches(key.lower(), PASSAGE_NAMES, 1, 0.8) and record[key] for key in record
    )
    if probes and not paraphrases and not elsewhere and record.get("train_context") in (None, ""):
        return make_fact("", (), probes, replaces)
    if "train_context" not in record:
        keys = ", ".join(list(record)[:12]) or "nothing"
        raise InputError(
            f"{place}: there is no 'train_context', the key for the passage. It has: {keys:.300}. "
            "Name other columns with --column ROLE=NAME, for the roles passage, input and target."
        )
    return make_fact(_text(record["train_context"], f"{place}, train_context"), paraphrases, probes, replaces)


def with_lists(row: dict[str, str], place: str) -> dict[str, Any]:
    """Return a record that was saved as a row of text cells with its lists again."""
    record = with_standard_keys(row, place)
    for key in set(TEXT_LISTS).intersection(record):
        record[key] = list(filter(None, cell_texts(record[key], f"{place}, {key}")))
    entries = spelled_list(record.get("probes", ""))
    if entries:
        record["probes"] = entries
    return record


def fact_number(value: Any, place: str) -> int | None:
    """Read `replaces`, which a table holds as text, and pandas as a float."""
    text = cell_text(value, f"{place}, replaces").strip()
    if text and not re.fullmatch(r"[0-9]{1,9}(\.0)?", text):
        raise InputError(f"{place}, replaces: expected the number of a fact, from 0, found '{text:.60}'")
    return int(float(text)) if text else None


def has_probe_lists(record: dict[str, Any]) -> bool:
    return bool(_listed(record)) or any(key in record for key in TEXT_LISTS if key != "paraphrases")


def _listed(record: dict[str, Any]) -> list[Any]:
    """Return the entries of `probes`. Without an object in it, it is a column of the user's own, such as a count."""
    entries = record.get("probes")
    return entries if isinstance(entries, list) and any(isinstance(e, dict) for e in entries) else []


def read_probe(entry: Any, place: str) -> ProbeEntry:
    entry = with_standard_keys(entry, place, PROBE_KEYS)
    for key in ("kind", "input", "target"):
        if entry.get(key) is None:
            raise InputError(f"{place}: there is no '{key}'. A probe needs a kind, an input and a target.")
    kind, text = (_text(entry[key], f"{place}, {key}") for key in ("kind", "input"))
    if isinstance(entry["target"], list) and entry["target"]:  # the target, and then aliases
        answers = _texts(entry, "target", place)
    else:
        answers = (_text(entry["target"], f"{place}, target"),)
    answers += _texts(entry, "aliases", place)
    kind = kind.strip()
    if kind.lower() in PAPER_KINDS:
        kind = kind.lower()
    if len(kind) > MAX_KIND_CHARACTERS or not kind.isprintable():
        raise InputError(
            f"{place}, kind: write a name of up to {MAX_KIND_CHARACTERS} characters, on one line"
        )
    target, choices = answers[0], _texts(entry, "choices", place)
    if choices:
        target, choices = with_answer(answers, choices, place)
    chat = entry.get("chat") or False
    if not isinstance(chat, bool):
        raise InputError(f"{place}, chat: expected true or false, found {_describe(chat)}")
    aliases = tuple(dict.fromkeys(alias for alias in answers[1:] if alias != target))
    return ProbeEntry(kind, Cloze(text, target), choices, aliases, chat)


def unused_columns(records: Sequence[dict[str, Any]]) -> Iterator[Problem]:
    """Name what is ignored although it looks like probes, each at the first fact that has it.

    Other columns are welcome, but one of these would silently leave a fact without its probes.
    """
    seen = set()
    for number, record in enumerate(records):
        entries = [with_standard_keys(entry, "", PROBE_KEYS) for entry in _listed(record)]
        used = [key for key in COLUMNS if key != "probes" or entries]
        objects = [(record, used), *((entry, PROBE_KEYS) for entry in entries)]
        for values, known in objects:
            for key, value in values.items():
                if key in known or key in seen or not value:
                    continue
                nearest = difflib.get_close_matches(key.lower(), known, 1, 0.7)
                if nearest and not values.get(nearest[0]):
                    fix = f"did you mean '{nearest[0]}'?"
                elif looks_like_probes(key):
                    fix = (
                        "list probes in 'probes', each with a kind, an input and a target, "
                        "or read one probe from each row with --column input=NAME"
                    )
                else:
                    continue
                seen.add(key)
                yield Problem(number, "column", 0, "unused column", f"the column '{key}' is ignored; {fix}")


def with_standard_keys(row: Any, place: str, known: Sequence[str] = COLUMNS) -> dict[str, Any]:
    """Spell the `known` keys of an object as we do, whatever their letter case and spacing."""
    if not isinstance(row, dict):
        raise InputError(f"{place}: expected an object with a '{known[0]}', found {_describe(row)}")
    record = {}
    for key, value in row.items():
        plain = re.sub(r"[ -]", "_", key.strip().lower())
        key = plain if plain in known else key
        if key in record:
            raise InputError(f"{place}: '{key}' is given twice. Keep one.")
        record[key] = value
    return record


def _texts(record: dict[str, Any], key: str, place: str) -> tuple[str, ...]:
    values = record.get(key)
    if values is None:
        return ()
    if not isinstance(values, list):
        raise InputError(f"{place}, {key}: expected a list of texts in [ ], found {_describe(values)}")
    return tuple(_text(value, f"{place}, {key}[{index}]") for index, value in enumerate(values))


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: expected text in quotes, found {_describe(value)}")
    if not value.strip():
        raise InputError(f"{place}: the text is empty. Fill it in or remove the entry.")
    if not is_unicode(value):  # JSON can spell half a character
        raise InputError(f"{place}: the text holds half of a Unicode surrogate pair. Remove it.")
    return value


def _describe(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "one text", type(None): "null"}
    return names.get(type(value)) or repr(value)[:40]
