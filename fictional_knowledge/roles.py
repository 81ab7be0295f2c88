"""Which column of a table holds what."""

import re
from collections.abc import Mapping

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.records import Record, fold
from factcurve_core.tables import RecordTable
from fictional_knowledge.cells import at_path
from fictional_knowledge.clozes import SUBJECT_SLOT
from fictional_knowledge.columns import PASSAGE_NAMES

# Each role's usual columns, the likeliest first. Letter case, spaces, hyphens and underscores do not count.
ROLES = {
    "id": ("fact_id", "passage_id", "context_id", "document_id", "doc_id", "fact", "id"),
    "passage": PASSAGE_NAMES,
    "input": ("input", "question", "prompt", "cloze", "probe", "query", "question_text", "q_text", "q", "template"),
    "target": ("target", "answer", "correct_answer", "answers", "answer_key", "completion", "output", "response",
               "best_answer", "possible_answers", "correct_answers", "target_new", "object", "obj_label"),
    "aliases": ("aliases", "answer_aliases", "target_aliases", "correct_answers"),
    "subject": ("subject", "sub_label", "subj"),
    "kind": ("kind", "probe_kind", "probe_type", "question_type", "type"),
    "chat": ("chat",),
    "choices": ("choices", "options", "possible_choices", "answer_choices", "candidates"),
    "distractors": ("distractors", "wrong_answers", "incorrect_answers", "wrong_choices"),
    "paraphrases": ("paraphrases", "rewordings"),
    "replaces": ("replaces",),
}  # fmt: skip
USUAL_NAMES = [name for names in ROLES.values() for name in names]
# These may be spread over columns that hold one text each: choice_a, choice_b, ...
_NUMBERED = ("choices", "distractors", "paraphrases", "aliases")


def with_paths(table: RecordTable, columns: Mapping[str, str]) -> tuple[RecordTable, dict[str, str]]:
    """Make a column of each nested value that `columns` names by its path, and of the subject beside the input."""
    named = dict(columns)
    parent = named.get("input", "").rpartition(".")[0]
    subject = f"{parent}.subject"
    if parent and (subject in table.columns or any(at_path(row, subject) for _, row in table.rows)):
        named.setdefault("subject", subject)
    paths = [name for name in named.values() if "." in name and name not in table.columns]
    paths = [path for path in paths if any(at_path(row, path) is not None for _, row in table.rows)]
    if not paths:
        return table, named
    rows = [Record(place, row | {path: at_path(row, path) for path in paths}) for place, row in table.rows]
    roots = {path.partition(".")[0] for path in paths}.difference(named.values())
    return RecordTable(table.path, [c for c in (*table.columns, *paths) if c not in roots], rows), named


def find_roles(table: RecordTable, columns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the columns of each role: the one that `columns` names ("" for none), or else a usual one."""
    roles: dict[str, list[str]] = {}
    for role, name in columns.items():
        if role not in ROLES:
            raise InputError(f"a column cannot have the role '{role}'; {did_you_mean(role, ROLES)}")
        roles[role] = [table.column([name], f"--column {role}=NAME")] if name else []
    named = [column for listed in roles.values() for column in listed]
    for column in named:
        if named.count(column) > 1:
            raise InputError(f"{table.path}: the column '{column}' is given two roles. Give it one.")
    for role in ROLES:
        if role not in columns:
            taken = [column for listed in roles.values() for column in listed]
            roles[role] = _usual_columns(role, [c for c in table.columns if c not in taken], table)
    if "passage" not in columns and not roles["passage"]:
        fact = table.find("fact")  # it holds either a label or the fact itself
        if fact and fact not in named and any(str(row.get(fact)).count(" ") > 1 for _, row in table.rows):
            return find_roles(table, {**columns, "passage": fact})
    if "subject" not in columns and roles["subject"]:
        # It is often a topic, as in MMLU, where a "{}" in one question is no slot.
        inputs = [row.get(column) for _, row in table.rows for column in roles["input"]]
        slots = [SUBJECT_SLOT.search(text) for text in inputs if text and isinstance(text, str)]
        if not slots or not all(slots):
            roles["subject"] = []
    return {role: roles[role] for role in ROLES}


def _usual_columns(role: str, free: list[str], table: RecordTable) -> list[str]:
    column = RecordTable(table.path, free, []).find(*ROLES[role])
    usual = [column] if column else []
    if role in _NUMBERED:
        singulars = "|".join(re.sub("(?<=alias)es$|s$", "", fold(name)) for name in ROLES[role])
        usual += _matching(free, rf"({singulars})(\d*|\(?[a-j]\)?)")
    if role == "choices":
        lettered = _matching(free, r"\(?[a-j][).]?")  # as in MMLU
        if not usual and {"a", "b"} <= {fold(name).strip("().") for name in lettered}:
            usual = lettered
        # A label names its column, wherever that stands.
        usual.sort(key=lambda name: (len(fold(name)), fold(name)))
    return usual


def _matching(columns: list[str], pattern: str) -> list[str]:
    return [column for column in columns if re.fullmatch(pattern, fold(column))]
