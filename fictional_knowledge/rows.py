"""Facts from flat records, as in a spreadsheet: one row for each probe."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from factcurve_core.errors import InputError
from factcurve_core.records import Cells, fold
from factcurve_core.tables import RecordTable
from fictional_knowledge.cells import SEPARATORS, answer_texts, cell_text, cell_texts
from fictional_knowledge.choices import Question, label_of, replace_labels, spelled_choices
from fictional_knowledge.clozes import fill_template, statement_cloze, with_subject
from fictional_knowledge.columns import PREFIXES, fact_number, looks_like_probes, read_probe
from fictional_knowledge.roles import ROLES, find_roles
from fictional_knowledge.rules import Problem, is_verbatim
from fictional_knowledge.schema import Cloze
from fictional_knowledge.text import has_phrase

UNNAMED_KIND = "probe"
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}


class Reading(NamedTuple):
    records: list[dict[str, Any]]  # one for each fact, in the stored shape
    assumed: list[str]  # sentences for the user
    unused_columns: list[Problem]


@dataclass
class _Row(Question):
    id: str
    passage: str
    paraphrases: list[str]
    replaces: str
    input: str
    aliases: list[str]
    kind: str
    chat: bool
    distractors: list[str]


def read_rows(table: RecordTable, columns: Mapping[str, str]) -> Reading:
    """`columns` holds the roles that the user has given to columns."""
    roles = find_roles(table, columns)
    used = [column for listed in roles.values() for column in listed]
    filled = [c for c in table.columns if any(row.get(c) not in (None, "") for _, row in table.rows)]
    ignored = [column for column in filled if column not in used]
    _check_roles(table, roles, ignored)

    reader = _RowReader(table, roles, slots=columns.get("subject") != "")
    rows = [reader.read(row, place) for place, row in table.rows]
    if "choices" not in columns and not roles["choices"] and not roles["distractors"]:
        _refuse_unread_choices(table, rows, ignored)
    labelled = _match_choices([row for row in rows if row.target and any(row.choices)])
    ids = [row.id for row in rows if row.id]
    if "id" not in columns and len(set(ids)) == len(ids):  # it numbers the rows, not the facts
        roles["id"] = []
    groups = _group(rows, by_id=bool(roles["id"]))
    numbers = {row.id: number for number, group in enumerate(groups) for row in group if row.id}
    records = [_record(group, numbers) for group in groups]

    assumed = _describe(groups, roles, ignored)
    if labelled:
        assumed.append("The targets are labels of the choices.")
    assumed += _name_kinds(records)
    fix = "give it a role with --column ROLE=NAME, or with `facts.columns` in a config"
    unused = [
        Problem(0, "column", 0, "unused column", f"the column '{column}' is ignored; {fix}")
        for column in filter(looks_like_probes, ignored)
    ]
    return Reading(records, assumed, unused)


def _check_roles(table: RecordTable, roles: Mapping[str, list[str]], ignored: list[str]) -> None:
    # Without inputs, the passages are cut at their answers, unless another column may be the questions.
    statements = any(fold(column) in ("statement", "fact") or not ignored for column in roles["passage"])
    required = ["target"] if statements else ["input", "target"]
    for role in required:
        if not roles[role]:
            raise InputError(
                f"{table.path} has no column for the probes' {role}. Name one with --column {role}=NAME, or with "
                f"`facts.columns` in a config; write a.b if it is nested. It has: {', '.join(table.columns):.300}"
            )


def _describe(groups: list[list[_Row]], roles: Mapping[str, list[str]], ignored: list[str]) -> list[str]:
    """Return sentences on how the table was read."""
    sources = "; ".join(f"{role} from {_quoted(names)}" for role, names in roles.items() if names)
    grouping = next((role for role in ("id", "passage") if roles[role]), "row")
    rows, facts = _count(sum(map(len, groups)), "row"), _count(len(groups), "fact")
    said = [f"Read {rows} as {facts}, one for each {grouping}: {sources}."]
    if not roles["input"]:
        said.append("Each input is its passage up to the answer.")
    if ignored:
        said.append(f"Ignored: {_quoted(ignored)}.")
    watched = [group for group in groups if not any(row.passage for row in group)]
    if watched:
        hint = "If a column holds passages, name it with --column passage=NAME."
        if roles["passage"]:
            hint = f"The first is at {watched[0][0].place}; if it continues a fact, repeat that fact's passage or id."
        said.append(
            f"With no passage, {_count(len(watched), 'fact')} will be watched and never injected. {hint}"
        )
    return said


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))[:500]


class _RowReader:
    def __init__(self, table: RecordTable, roles: Mapping[str, list[str]], slots: bool) -> None:
        self.roles, self.slots = roles, slots
        # Where a column has | or ; between the texts of some cell, a comma in another cell is part of its text.
        self.separated = {
            column
            for column in (*roles["distractors"], *roles["aliases"])
            if any(len(cell_texts(row.get(column), place, SEPARATORS)) > 1 for place, row in table.rows)
        }

    def read(self, row: dict[str, Any], place: str) -> _Row:
        def one(role: str) -> str:
            return "".join(cell_text(row.get(column), f"{place}, '{column}'") for column in self.roles[role])

        passage, text, subject = one("passage"), one("input"), one("subject")
        answers, choices = self._answers_and_choices(row, place, passage)
        target = answers[0] if answers else ""
        if subject:
            passage = with_subject(passage, subject)
        if self.slots:
            text = fill_template(text, subject, place)
        if target and not self.roles["input"]:
            cloze = statement_cloze(passage, target)
            if cloze is None:
                raise InputError(
                    f"{place}: the statement does not lead up to the answer '{target:.60}'. Reword it so that the "
                    "answer comes last, or name a column of inputs with --column input=NAME."
                )
            choices = [cloze.target if spelled_choices(target, [choice]) else choice for choice in choices]
            text, target = cloze
        if bool(text) != bool(target):
            empty = self.roles["target" if text else "input"][0]
            raise InputError(
                f"{place}: '{empty}' is empty. A probe needs an input and a target; fill it in or remove it."
            )
        chat = _BOOLEANS.get(one("chat").strip().lower().removesuffix(".0"))
        if chat is None:
            raise InputError(
                f"{place}, '{self.roles['chat'][0]}': write true or false, not '{one('chat'):.60}'"
            )
        return _Row(
            place=place,
            id=one("id").strip(),
            passage=passage,
            paraphrases=list(filter(None, self._list("paraphrases", row, place))),
            replaces=one("replaces").strip(),
            input=text,
            target=target,
            aliases=list(filter(None, answers[1:] + self._list("aliases", row, place))),
            kind=one("kind").strip(),
            chat=chat,
            choices=choices,
            distractors=list(filter(None, self._list("distractors", row, place))),
        )

    def _answers_and_choices(
        self, row: dict[str, Any], place: str, passage: str
    ) -> tuple[list[str], list[str]]:
        (column,) = self.roles["target"]
        value, where = row.get(column), f"{place}, '{column}'"
        choices = self._list("choices", row, place, cell_texts(value, where, "|"))
        # What the passage or the choices have word for word is one text, even if it is "[0, 1]".
        if isinstance(value, str) and value.strip() and (value in passage or value in choices):
            return [value], choices
        plural = fold(column).endswith(("answers", "targets", "aliases"))
        return answer_texts(value, where, plural, typed=not isinstance(row, Cells)), choices

    def _list(self, role: str, row: dict[str, Any], place: str, answers: Sequence[str] = ()) -> list[str]:
        """Return the texts of a role that has several, blank ones too."""
        texts = []
        plurals = set(map(fold, ROLES[role]))
        for column in self.roles[role]:
            value, where = row.get(column), f"{place}, '{column}'"
            numbered = len(self.roles[role]) > 1 and fold(column) not in plurals
            singular = fold(column) + "s" in plurals or fold(column) == "alias"
            if numbered and not isinstance(value, list | dict):
                texts.append(cell_text(value, where))  # one text, even if it is "[0, 1]"
            elif singular or role == "paraphrases":
                texts += cell_texts(value, where, "|")
            elif column in self.separated:
                texts += cell_texts(value, where, SEPARATORS)
            else:
                texts += _with_commas(value, where, answers)
        return texts


def _with_commas(value: Any, place: str, answers: Sequence[str]) -> list[str]:
    """Commas separate the texts of a cell if nothing else does, and one of the `answers` is then among them."""
    texts = cell_texts(value, place, SEPARATORS)
    if texts != [value] or "," not in value:
        return texts
    texts = cell_texts(value, place, ",")
    if not any(spelled_choices(answer, texts) for answer in answers if answer):
        raise InputError(
            f"{place}: cannot tell whether the commas in '{value:.60}' separate texts. "
            "Put | between the texts, or after a single one."
        )
    return texts


def _refuse_unread_choices(table: RecordTable, rows: list[_Row], ignored: list[str]) -> None:
    """Refuse the two shapes of multiple choice in which an unread column would make a wrong text the target."""
    probes = [row for row in rows if row.target]
    if not probes:
        return
    fix = "Name the columns with --column choices=NAME --column target=NAME, or add --column choices= if it has none."
    labels = [label_of(row.target) for row in probes]
    for column in ignored:
        values = [row.get(column) for _, row in table.rows]
        holds_lists = all(re.search(r"^\[|\|", str(value)) for value in values)
        if all(map(str.isalpha, labels)) or (all(labels) and holds_lists):
            raise InputError(
                f"{probes[0].place}: the answers look like labels, as '{probes[0].target}', but no column of choices "
                f"was found. {fix} Several columns are read if they are called A, B, ..."
            )
        picks_one = all(
            label_of(str(value)) or value in (row.target, *row.aliases)
            for value, row in zip(values, rows, strict=True)
        )
        named = re.search("label|correct|gold|answer|solution", fold(column))
        if picks_one and named and all(row.aliases for row in probes):
            raise InputError(
                f"{probes[0].place}: the list of answers may be choices, of which '{column}' gives the right one. {fix}"
            )


def _group(rows: list[_Row], by_id: bool) -> list[list[_Row]]:
    """Return each fact's rows, in the order of their first. A row with no id and no passage is its own fact."""
    id_of_passage = {
        row.passage.strip(): row.id for row in reversed(rows) if by_id and row.id and row.passage
    }
    replaced = any(row.replaces for row in rows)  # then an old version may rightly lack its passage
    groups: dict[tuple[str, str], list[_Row]] = {}
    above = ""  # the last passage so far
    for row in rows:
        passage = row.passage.strip()
        above = passage or above
        name = row.id if by_id and row.id else id_of_passage.get(passage)
        if name:
            groups.setdefault(("id", name), []).append(row)
        elif passage:
            groups.setdefault(("passage", passage), []).append(row)
        elif row.input and has_phrase(above, row.target.strip()) and not replaced:
            raise InputError(
                f"{row.place} has no passage, but the one above holds its answer. Repeat that passage or give both "
                "one id. To only watch this row, move it to the top."
            )
        elif row.input or row.paraphrases:
            groups.setdefault(("row", row.place), []).append(row)
    return list(groups.values())


def _match_choices(rows: list[_Row]) -> bool:
    """Replace labels by their choices, and return whether there were any. Refuse an answer that misses them."""
    labelled = replace_labels(rows)
    missing = [
        row for row in rows if not any(spelled_choices(a, row.choices) for a in (row.target, *row.aliases))
    ]
    if 0 < len(missing) < len(rows):
        raise InputError(
            f"{missing[0].place}: the answer '{missing[0].target:.60}' is not among its choices, as the answers of "
            "other rows are. Write it exactly as one of them."
        )
    return labelled


def _record(rows: list[_Row], numbers: Mapping[str, int]) -> dict[str, Any]:
    first = next((row for row in rows if row.passage), rows[0])
    for row in rows:
        if row.passage and row.passage.strip() != first.passage.strip():
            raise InputError(
                f"{row.place}: the id '{row.id}' has another passage at {first.place}. A fact has one passage: "
                "change the id, or group the rows by passage with --column id="
            )
        if row.paraphrases and not first.passage:
            raise InputError(f"{row.place}: there are paraphrases but no passage. Fill it in.")
    probes = [_probe(row) for row in rows if row.input]
    if not probes and not first.passage:
        raise InputError(f"{first.place}: the id '{first.id}' has no passage and no probe. Remove the row.")
    paraphrases = list(dict.fromkeys(text for row in rows for text in row.paraphrases))
    record: dict[str, Any] = {"train_context": first.passage, "paraphrases": paraphrases, "probes": probes}
    for row in rows:
        if row.replaces:
            older = _replaced_fact(row, numbers)
            if record.setdefault("replaces", older) != older:
                raise InputError(f"{row.place}: another row of this fact replaces a different one. Name one.")
    return record


def _probe(row: _Row) -> dict[str, Any]:
    choices = list(filter(None, row.choices + row.distractors))
    if row.distractors and not any(row.choices):
        choices.append(row.target)
    probe = {
        "input": row.input,
        "target": row.target,
        "choices": choices,
        "aliases": row.aliases,
        "chat": row.chat,
    }
    read_probe({"kind": row.kind or UNNAMED_KIND, **probe}, row.place)  # here a mistake can be given its line
    return {"kind": row.kind, **probe}


def _replaced_fact(row: _Row, numbers: Mapping[str, int]) -> int | None:
    """In a table with ids, `replaces` is an id, and `numbers` holds each id's fact. Otherwise it is a number."""
    if not numbers:
        return fact_number(row.replaces, row.place)
    for name in (row.replaces, row.replaces.removesuffix(".0")):  # pandas makes floats of a column with gaps
        if name in numbers:
            return numbers[name]
    raise InputError(
        f"{row.place}, replaces: no row has the id '{row.replaces:.60}'. Give the older fact's id."
    )


def _name_kinds(records: list[dict[str, Any]]) -> list[str]:
    """Spell each kind as it first appears, give one kind to all the probes that have none, and say so."""
    probes = [(record["train_context"], probe) for record in records for probe in record["probes"]]
    unnamed = [(passage, probe) for passage, probe in probes if not probe["kind"]]
    verbatim = [is_verbatim(Cloze(probe["input"], probe["target"]), text) for text, probe in unnamed if text]
    default = "memorization" if verbatim and all(verbatim) else UNNAMED_KIND
    spellings = {name: kind for kind, prefix in PREFIXES.items() for name in (kind, prefix)}
    for _, probe in probes:
        kind = probe["kind"] or default
        probe["kind"] = spellings.setdefault(kind.casefold(), kind)
    said = []
    if len(unnamed) < len(probes):
        said.append(f"The kinds are {_quoted(dict.fromkeys(probe['kind'] for _, probe in probes))}.")
    if unnamed:
        said.append(f"Probes that name no kind are of the kind '{default}'.")
    return said
