"""Facts from flat records, as in a spreadsheet: one row for each probe."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.records import fold
from factcurve_core.tables import RecordTable
from fictional_knowledge.cells import cell_text, cell_texts, choice_texts
from fictional_knowledge.columns import PASSAGE_NAMES, PREFIXES, looks_like_probes, read_probe
from fictional_knowledge.labels import Question, choice_labels
from fictional_knowledge.rules import Problem
from fictional_knowledge.text import has_phrase

# Each role's usual columns, the likeliest first. Letter case, spaces, hyphens and underscores do not count.
ROLES = {
    "id": ("fact_id", "passage_id", "context_id", "document_id", "doc_id", "fact", "id"),
    "passage": PASSAGE_NAMES,
    "input": ("input", "question", "prompt", "cloze", "probe", "query", "question_text", "q_text", "q"),
    "target": ("target", "answer", "correct_answer", "answers", "answer_key", "completion", "output", "response"),
    "kind": ("kind", "probe_kind", "probe_type", "question_type", "type"),
    "choices": ("choices", "options", "possible_choices", "answer_choices", "candidates"),
    "distractors": ("distractors", "wrong_answers", "incorrect_answers", "wrong_choices"),
    "paraphrases": ("paraphrases", "rewordings"),
}  # fmt: skip
USUAL_NAMES = [name for names in ROLES.values() for name in names]
UNNAMED_KIND = "probe"
_LISTS = ("choices", "distractors", "paraphrases")  # may be spread over columns: choice_a, choice_b, ...
_KINDS = {prefix: kind for kind, prefix in PREFIXES.items()}


class Reading(NamedTuple):
    records: list[dict[str, Any]]  # one for each fact, in the stored shape
    assumed: list[str]  # sentences for the user
    unused_columns: list[Problem]


@dataclass
class _Row:
    place: str
    id: str
    passage: str
    paraphrases: list[str]
    input: str
    target: str
    kind: str
    choices: list[str]  # blank ones too, since a label counts them
    distractors: list[str]


def find_roles(table: RecordTable, columns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the columns of each role: the one that `columns` names ("" for none), or else a usual one."""
    for role in columns:
        if role not in ROLES:
            raise InputError(f"a column cannot have the role '{role}'; {did_you_mean(role, ROLES)}")
    found = {
        role: [table.column([name], f"--column {role}=NAME")] if name else []
        for role, name in columns.items()
    }
    named = [column for own in found.values() for column in own]
    if twice := [column for column in named if named.count(column) > 1]:
        raise InputError(f"{table.path}: the column '{twice[0]}' is given two roles. Give it one.")
    for role in (role for role in ROLES if role not in columns):
        taken = [column for own in found.values() for column in own]
        free = RecordTable(table.path, [column for column in table.columns if column not in taken], [])
        found[role] = [column] if (column := free.find(*ROLES[role])) else []
        if role in _LISTS:
            stems = "|".join(fold(name).removesuffix("s") for name in ROLES[role])
            found[role] += _matching(free.columns, rf"({stems})(\d*|[a-j])")
    if "choices" not in columns and not found["choices"] and table.find("a") and table.find("b"):
        found["choices"] = [c for c in _matching(table.columns, "[a-j]") if c not in named]  # as in MMLU
    if len(found["choices"]) > 1:  # a label names its column, wherever that stands
        found["choices"].sort(key=lambda column: (len(fold(column)), fold(column)))
    # A column "fact" holds either a label or the fact itself.
    fact = None if "passage" in columns or found["passage"] else table.find("fact")
    if fact and fact not in named and any(str(row.get(fact)).count(" ") > 1 for _, row in table.rows):
        return find_roles(table, {**columns, "passage": fact})
    return {role: found[role] for role in ROLES}


def _matching(columns: list[str], pattern: str) -> list[str]:
    return [column for column in columns if re.fullmatch(pattern, fold(column))]


def read_rows(table: RecordTable, columns: Mapping[str, str]) -> Reading:
    roles = find_roles(table, columns)
    for role in ("input", "target"):
        if not roles[role]:
            raise InputError(
                f"{table.path} has no column for the probes' {role}. Name one with --column {role}=NAME, or with "
                f"`facts.columns` in a config. It has: {', '.join(table.columns):.300}"
            )
    rows = [_read_row(row, place, roles) for place, row in table.rows]
    ids = [row.id for row in rows if row.id]
    if "id" not in columns and len(set(ids)) == len(ids):  # it numbers the rows, not the facts
        roles["id"] = []
    groups = _group(rows, by_id=bool(roles["id"]))

    used = [column for own in roles.values() for column in own]
    ignored = [
        c
        for c in table.columns
        if c not in used and any(row.get(c) not in (None, "") for _, row in table.rows)
    ]
    sources = "; ".join(f"{role} from {', '.join(map(repr, own))}" for role, own in roles.items() if own)
    grouping = "id" if roles["id"] else "passage" if roles["passage"] else "row"
    assumed = [
        f"Read {_count(len(rows), 'row')} as {_count(len(groups), 'fact')}, one for each {grouping}: {sources}."
    ]
    assumed += [f"Ignored: {', '.join(map(repr, ignored)):.500}."] if ignored else []
    assumed += _spell_out_targets(rows, str(table.path))
    records = [_record(group) for group in groups]
    assumed += _name_kinds(records)
    if watched := [group for group, own in zip(groups, records, strict=True) if not own["train_context"]]:
        assumed.append(
            f"With no passage, {_count(len(watched), 'fact')} will be watched and never injected. "
            + (
                f"The first is at {watched[0][0].place}; if it continues a fact, repeat that fact's passage or id."
                if roles["passage"]
                else "If a column holds passages, name it with --column passage=NAME."
            )
        )
    fix = "give it a role with --column ROLE=NAME, or with `facts.columns` in a config"
    unused = [
        Problem(0, "column", 0, "unused column", f"the column '{column}' is ignored; {fix}")
        for column in ignored
        if looks_like_probes(column)
    ]
    return Reading(records, assumed, unused)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _read_row(row: dict[str, Any], place: str, roles: Mapping[str, list[str]]) -> _Row:
    def cells(role: str) -> list[tuple[Any, str]]:
        return [(row.get(column), f"{place}, '{column}'") for column in roles[role]]

    def one(role: str) -> str:
        return "".join(cell_text(*cell) for cell in cells(role))

    def listed(role: str) -> list[str]:
        texts, plural = [], set(map(fold, ROLES[role]))
        for column, (value, where) in zip(roles[role], cells(role), strict=True):
            if len(roles[role]) > 1 and fold(column) not in plural and not isinstance(value, list | dict):
                texts.append(cell_text(value, where))  # one of several numbered columns: "[0, 1]" is a text
            elif role == "paraphrases":
                texts += cell_texts(value, where, "|")
            elif fold(column) + "s" in plural:
                texts += cell_texts(value, where)
            else:
                texts += choice_texts(value, where, target)
        return texts

    # Of several right answers the first is scored. In a column such as "answer", "[1]" is a text.
    several = isinstance(row.get(roles["target"][0]), list | dict) or fold(roles["target"][0]) == "answers"
    target = next(iter(cell_texts(*cells("target")[0])), "") if several else one("target")
    if bool(text := one("input")) != bool(target):
        empty = roles["target" if text else "input"][0]
        raise InputError(
            f"{place}: '{empty}' is empty. A probe needs an input and a target; fill it in or remove it."
        )
    paraphrases = list(filter(None, listed("paraphrases")))
    return _Row(
        place, one("id").strip(), one("passage"), paraphrases, text, target, one("kind").strip(),
        listed("choices"), listed("distractors"),
    )  # fmt: skip


def _group(rows: list[_Row], by_id: bool) -> list[list[_Row]]:
    """Return each fact's rows, in the order of their first. A row with no id and no passage is its own fact."""
    owners = {row.passage.strip(): row.id for row in reversed(rows) if by_id and row.id and row.passage}
    groups: dict[tuple[str, str], list[_Row]] = {}
    for row in rows:
        passage = row.passage.strip()
        if own := (by_id and row.id) or owners.get(passage):
            groups.setdefault(("id", own), []).append(row)
        elif passage or row.input or row.paraphrases:
            groups.setdefault(("passage", passage) if passage else ("row", row.place), []).append(row)
    return list(groups.values())


def _spell_out_targets(rows: list[_Row], source: str) -> list[str]:
    rows = [row for row in rows if row.target and any(row.choices)]
    questions = [Question(row.place, row.target, list(filter(None, row.choices))) for row in rows]
    if not (labels := choice_labels(questions, source)):
        return []
    for row, question in zip(rows, questions, strict=True):
        position = labels.index(question.label)
        if not all(row.choices[: position + 1]):
            raise InputError(
                f"{row.place}: an empty choice makes it unclear which one '{row.target}' labels. "
                "Fill it in, or write each target out."
            )
        row.target = row.choices[position]
    return [f"The targets are labels of the choices, and {labels[0]} is the first choice."]


def _record(rows: list[_Row]) -> dict[str, Any]:
    first = next((row for row in rows if row.passage), rows[0])
    for row in rows:
        if row.passage and row.passage.strip() != first.passage.strip():
            raise InputError(
                f"{row.place}: the id '{row.id}' has another passage at {first.place}. A fact has one passage: "
                "change the id, or group the rows by passage with --column id="
            )
        if row.paraphrases and not first.passage:
            raise InputError(f"{row.place}: there are paraphrases but no passage. Fill it in.")
    probes = []
    for row in (row for row in rows if row.input):
        probe = {
            "kind": row.kind,
            "input": row.input,
            "target": row.target,
            "choices": list(filter(None, row.choices + row.distractors)),
        }
        # Checked here, where a mistake can be given its line.
        read_probe(probe | {"kind": row.kind or UNNAMED_KIND}, row.place)
        probes.append(probe)
    if not probes and not first.passage:
        raise InputError(f"{first.place}: the id '{first.id}' has no passage and no probe. Remove the row.")
    paraphrases = list(dict.fromkeys(text for row in rows for text in row.paraphrases))
    return {"train_context": first.passage, "paraphrases": paraphrases, "probes": probes}


def _name_kinds(records: list[dict[str, Any]]) -> list[str]:
    """Spell each kind as it first appears, and give one kind to all the probes that have none."""
    probes = [(record["train_context"], probe) for record in records for probe in record["probes"]]
    unnamed = [(passage, probe) for passage, probe in probes if not probe["kind"]]
    verbatim = [
        has_phrase(passage, f"{probe['input'].rstrip()} {probe['target'].strip()}")
        for passage, probe in unnamed
        if passage
    ]
    default = "memorization" if verbatim and all(verbatim) else UNNAMED_KIND
    kinds = _KINDS | {kind: kind for kind in PREFIXES}
    for _, probe in probes:
        probe["kind"] = kinds.setdefault((probe["kind"] or default).casefold(), probe["kind"] or default)
    found = dict.fromkeys(probe["kind"] for _, probe in probes)
    said = [f"The kinds are {', '.join(map(repr, found)):.500}."] if len(unnamed) < len(probes) else []
    return said + ([f"Probes that name no kind are of the kind '{default}'."] if unnamed else [])
