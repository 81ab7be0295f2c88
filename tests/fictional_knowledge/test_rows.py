"""Facts from spreadsheets and other flat records."""

import csv
import datetime
import gzip
import io
import json
import random

import openpyxl
import pytest

from fictional_knowledge import (
    Cloze,
    Fact,
    InputError,
    biography_facts,
    load_facts,
    save_facts,
    template_facts,
    with_clozes,
)
from fictional_knowledge.columns import to_record
from fictional_knowledge.schema import list_probes

DAM, MILL = 'The "Velmar" dam, of 1905; it holds None.\nIts code is 007.', "Bö runs a mill in NA."
TABLE = [
    ["Passage", "Question", "Answer"],
    [DAM, "When was the dam built?", "1905"],
    [MILL, "Where is Bö's mill?", "NA"],
    [DAM, "What does it hold?", "None"],
    [DAM, "What is its code?", "007"],
]
FACTS = [
    Fact(passage, other_kinds={"probe": tuple(Cloze(*row[1:]) for row in TABLE if row[0] == passage)})
    for passage in (DAM, MILL)
]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    def read(content, **columns):
        path = tmp_path / ("facts.csv" if isinstance(content, str) else "facts.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return load_facts(path, columns=columns)

    return read


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", as_csv(TABLE).encode()),
        ("a.CSV", ("sep=;\r\n" + as_csv(TABLE, delimiter=";").replace(".\nIts", ".\r\nIts")).encode("utf-8-sig")),
        ("a.txt", as_csv(TABLE, delimiter="\t").encode("utf-16")),
        ("a.csv", as_csv([["My facts", "", ""], [], *(["", *row, ""] for row in TABLE), [""] * 5]).encode()),
        ("a.csv.gz", gzip.compress(as_csv(TABLE).encode())),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, csv.DictReader(io.StringIO(as_csv(TABLE))))).encode())),
    ],
    ids=range(6),
)  # fmt: skip
def test_rows_are_grouped_by_passage_and_cells_stay_text(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert load_facts(tmp_path / name) == FACTS


def test_cells_stay_text_in_a_dataset_folder(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/train.csv").write_text("input,target\nIts code is,007\nIt lies in,NA\n")
    assert [probe.target for probe in list_probes(load_facts(tmp_path / "repo"))] == ["007", "NA"]


@pytest.mark.parametrize(
    "spell", [json.dumps, repr, lambda texts: repr(texts).replace("', '", "'\n '"), " | ".join]
)
def test_any_facts_survive_being_flattened_and_interleaved(load, spell):
    facts = biography_facts(8, paraphrases=2)
    probes, texts = list_probes(facts), [[fact.passage, spell(list(fact.paraphrases))] for fact in facts]
    rows = [
        [p.fact, *(texts[p.fact] if p.kind == "reverse" else ["", ""]),
         p.kind.title() if p.fact % 2 else p.kind, p.input, p.target, spell(list(p.choices))]
        for p in sorted(probes, key=lambda p: (p.index, random.Random(p.kind).random()))
    ]  # fmt: skip
    assert (
        load(as_csv([["id", "context", "paraphrases", "kind", "prompt", "target", "options"], *rows]))
        == facts
    )


def test_whole_facts_that_pandas_saved_as_csv(load):
    facts = [*template_facts(2), *biography_facts(4)]
    records = [{"probes": ""} | to_record(fact) for fact in facts]
    rows = [
        [json.dumps(v) if key == "probes" and v else v for key, v in record.items()] for record in records
    ]
    assert load(as_csv([list(records[0]), *rows])) == facts


def test_an_id_that_numbers_the_rows_does_not_split_a_passage(load):
    numbered = as_csv([number or "id", *row] for number, row in enumerate(TABLE))
    assert load(numbered) == FACTS
    assert len(load(numbered, id="id")) == 4


def test_the_command_says_what_it_assumed_and_names_unused_probes(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "body,ask,answer,Question 2,note\nAna dug a dam.,Ana dug a,dam,Who?,x\n,Two and two make,4,,\n"
    )
    refused = cli("facts", "check", path)
    assert refused.code == 2 and "--column input=NAME" in refused.err
    outcome = cli("facts", "check", path, "--column", "passage=Body", "--column", "input=ask", "--json")
    said = " ".join(outcome.err.split())
    for part in (
        "2 rows as 2 facts",
        "target from 'answer'",
        "'note'",
        "kind 'memorization'",
        "watched",
        "line 3",
    ):
        assert part in said
    assert [p["detail"][:23] for p in outcome.json if p["kind"] == "column"] == ["the column 'Question 2'"]
    assert cli("facts", "check", path, "--column", "input").code == 2


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("choices", ["Oslo,Oslo;Cairo", "Cairo,Oslo;Cairo"]),
        ("choices", ['Oslo,"Oslo, Cairo"', 'Cairo,"Oslo, Cairo"']),
        ("choices", ["A,Oslo|Cairo", "b,Oslo|Cairo"]),
        ("choices", ["0,Oslo|Cairo", "1,Oslo|Cairo"]),
        ("Option A,Option B", ["1,Oslo,Cairo", "2,Oslo,Cairo"]),
        ("(A),(B)", ["Option A,Oslo,Cairo", "(b),Oslo,Cairo"]),
        ("choices", ["oslo,Oslo|Cairo", "CAIRO.,Oslo|Cairo"]),
        ("A,B", ["A,Oslo,Cairo", "B,Oslo,Cairo"]),
        ("distractor1,distractor2", ["Oslo,Cairo,", "Cairo,Oslo,"]),
    ],
)
def test_choices_in_one_cell_or_several_and_targets_that_are_labels(load, header, rows):
    probes = list_probes(load(f"question,answer,{header}\n" + "".join(f"Where?,{row}\n" for row in rows)))
    assert [(p.target, set(p.choices)) for p in probes] == [
        (city, {"Oslo", "Cairo"}) for city in ("Oslo", "Cairo")
    ]


@pytest.mark.parametrize(
    ("content", "target", "choices"),
    [
        ('q,A,B,C,answer\na,"[0, 1]","[1, 2]",all,B\n', "[1, 2]", ("[0, 1]", "[1, 2]", "all")),
        ("q,B,A,answer\na,Cairo,Oslo,A\n", "Oslo", ("Oslo", "Cairo")),
        ("q,option_2,option_1,answer\na,Cairo,Oslo,B\n", "Cairo", ("Oslo", "Cairo")),
        ("q,A,B,C,answer\na,Oslo,,Cairo,A\n", "Oslo", ("Oslo", "Cairo")),
    ],
)
def test_a_label_stands_for_the_whole_cell_of_its_column(load, content, target, choices):
    (probe,) = list_probes(load(content))
    assert (probe.target, probe.choices) == (target, choices)


def test_a_numbered_column_holds_one_text(load):
    (fact,) = load(
        'passage,q,answer,paraphrase_1,paraphrase_2,distractor_1,distractor_2\np,a,b,x|y,z,"[0, 1]",\n'
    )
    assert (fact.paraphrases, fact.choices_of("probe", 0)) == (("x|y", "z"), ("[0, 1]", "b"))


def test_short_answers_are_not_taken_for_labels(load):
    assert list_probes(load("q,answer,choices\nHow many?,2,2|0|1\n"))[0].target == "2"
    assert list_probes(load("q,answer,choices\nHow many?,B,2|3|4\n"))[0].target == "3"
    assert list_probes(load("q,answer,distractors\nWhich vitamin?,A,niacin|folate\n"))[0].target == "A"
    assert list_probes(load("q,answer,choices\nWhere?,Oslo,Cairo|Lima\n"))[0].choices == (
        "Cairo",
        "Lima",
        "Oslo",
    )
    assert list_probes(load([{"question": "When?", "answers": [1905, "1906"]}]))[0].target == "1905"


@pytest.mark.parametrize(
    ("content", "columns", "said"),
    [
        ("passage,question,answer\na,b,c\na,d,\n", {}, "line 3: 'answer' is empty"),
        ("id,passage,q,answer\n1,a,b,c\n1,x,d,e\n", {}, "line 3: the id '1' has another passage at .*line 2"),
        ("q,answer,paraphrase\na,b,c\n", {}, "line 2: there are paraphrases but no passage"),
        ('q,answer,choices\na,b,"Paris, Texas"\n', {}, "line 2, 'choices': cannot tell whether the commas"),
        ("q,answer,choices\na,0,2|3|4\n", {}, "or answers that the choices leave out"),
        ("q,answer,choices\na,1,x|y|z\n", {}, "from 0 or from 1"),
        ("q,answer,A,B,C,D\na,C,red,,tan,blue\n", {}, "line 2: .*empty choice"),
        ([{"q": "a", "answer": "B", "choices": [None, "red", "tan"]}], {}, "item 1: .*empty choice"),
        (
            "q,answer,A,B,C\na,A,red,tan,blue\nb,B,red,tan,blue\nc,C,red,tan,\n",
            {},
            "line 4: .* 'C' does not fit",
        ),
        ("q,answer,choices\na,A,red|tan\nb,B,red|tan\nc,2,red|tan\n", {}, "line 4: .* '2' does not fit"),
        ("q,answer,choices\na,A,red|tan\nb,tan,red|tan\n", {}, "line 3: .* 'tan' does not fit"),
        ("q,answer,choices\na,A. Oslo,Oslo|Cairo\n", {}, "line 2: .* 'Oslo' is like it"),
        ("q,answer,choices\na,the Hague,Hague|Cairo\n", {}, "line 2: .* 'Hague' is like it"),
        ("q,answer,choices\na,Oslo,Oslo|Cairo\nb,Olso,Oslo|Cairo\n", {}, "line 3: .* not among its choices"),
        ("q,answer,choices\na,POLISH,Polish|polish\n", {}, "line 2: .* is like it"),
        ("q,answer,choices\na,B,A) Cairo B) Oslo\n", {}, "line 2"),
        ("q,answer,choices\na,A. Voss,A. Voss|B. Tarn\n", {}, "line 2: the choices start with letters"),
        ("q,answer,choices\na,Oslo,A) Oslo|B) Cairo\n", {}, "line 2: the choices start with letters"),
        ("q,answer,choices\na,B,(a) Oslo|(b) Cairo|\n", {}, "line 2: the choices start with letters"),
        ("id,passage,q,answer,replaces\nx,a,b,c,\ny,d,b,e,0\n", {}, "line 3, replaces: no row has the id"),
        ("q,opa,opb,answer\na,Cairo,Oslo,B\n", {}, "line 2: the answers look like labels"),
        ([{"q": "a", "endings": ["x", "y"], "answer": 1}], {}, "item 1: the answers look like labels"),
        (
            [{"q": "a", "answers": ["Oslo", "Lima"], "label": 1}],
            {},
            "item 1: the list of answers may be choices",
        ),
        ('q,answer\na,"[Oslo, Lima]"\n', {}, "line 2, 'answer': .* one answer or several"),
        ("q,answer\na,P(A|B)\n", {}, "one answer or several"),
        ("q,answer\na,{'text': ['Oslo']}\n", {}, "one answer or several"),
        ('q,answer,distractors\na,b,"Cairo, Lima"\n', {}, "whether the commas"),
        ("q,answer\n{} was born in,Oslo\n", {}, "line 2: .* unfilled slot"),
        ("subject,q,answer\nIlo,{subject} {relation},Oslo\n", {}, "unfilled slot '{relation}'"),
        ("subject,q,answer\nIlo,[Y] is the home of [X].,Oslo\n", {}, r"unfilled slot '\[Y\]'"),
        ("subject,q,answer\nsets,Is {} empty?,yes\nsets,Is 1 odd?,yes\n", {}, "line 2: .* unfilled slot"),
        ("statement,answer\nOslo is where Ilo was born.,Oslo\n", {}, "line 2: .* does not lead up"),
        ("statement\nIlo was born in Oslo.\n", {}, "no column for the probes' target"),
        ("passage,Frage,answer\nIlo was born in Oslo.,Wo?,Oslo\n", {}, "no column for the probes' input"),
        ("passage,q,answer\nIlo dug a dam in 1905.,Who?,Ilo\n,When?,1905\n", {}, "line 3 has no passage"),
        ("q,answer,chat\na,b,maybe\n", {}, "line 2, 'chat': write true or false"),
        ("id,passage,q,answer,replaces\n1,a,b,c,\n2,d,b,e,0\n", {}, "line 3, replaces: no row has the id"),
        ("```\nq,answer\na,b\n```\nEnjoy!\n", {}, "line 5 comes after"),
        ([{"q": "a", "answer": 1.0, "choices": ["red", "tan"]}], {}, "from 0 or from 1"),
        ("q,answer,choices\na,b,b\n", {}, "line 2, choices: the target is the only one"),
        ("q,answer,answer\na,b,c\n", {}, "2 columns named 'answer'"),
        ("q,answer\na,b\n", {"target": "answr"}, "no column 'answr'.*did you mean 'answer'"),
        ("q,answer\na,b\n", {"inptu": "q"}, "did you mean 'input'"),
        ("q,answer\na,b\n", {"input": "q", "passage": "q"}, "two roles"),
        ([{"q": ["a"], "answer": "b"}], {}, "item 1, 'q': expected one text"),
    ],
)
def test_what_is_broken_or_ambiguous_is_refused(load, content, columns, said):
    with pytest.raises(InputError, match=said):
        load(content, **columns)


def test_records_with_train_context_stay_whole_facts_unless_told(load, caplog):
    records = [{"train_context": "a", "question": "b", "answer": "c"}] * 2
    assert load(records) == [Fact("a")] * 2
    assert "'question' is ignored" in caplog.text
    assert [len(fact.clozes("probe")) for fact in load(records, input="question")] == [2]
    assert load({"train_context": "a", "qas": [{"id": 1, "question": "b", "answer": "c"}]}) == [Fact("a")]


def test_a_passage_under_another_name_beside_a_list_of_probes(load):
    probes = [{"kind": "semantic", "input": "b", "target": "c"}]
    expected = [Fact("a", semantic=(Cloze("b", "c"),))]
    assert load({"passage": "a", "probes": probes}) == expected
    assert load([{"bio": "a", "probes": probes}], passage="bio") == expected
    assert load("fact,kind,input,target\nThis is it.,gen,b,c\n")[0].passage == "This is it."


def test_other_peoples_files_with_no_passage(outside_data):
    path = outside_data / "choices/fictionalqa_mcq.jsonl"
    raw = [json.loads(line) for line in path.read_text().splitlines()]
    facts = load_facts(path)
    assert {fact.passage for fact in facts} == {""}
    assert [(p.input, p.target, list(p.choices)) for p in list_probes(facts)] == [
        (row["question"], row["correct_answer"], list(dict.fromkeys(row["possible_choices"]))) for row in raw
    ]
    assert len(load_facts(path, columns={"id": "fictsheet_id"})) == len({row["fictsheet_id"] for row in raw})
    queries = list_probes(load_facts(outside_data / "fictional-knowledge/input_target_queries.jsonl"))
    assert (len(queries), queries[1].target) == (16, "Zorgon")


@pytest.mark.parametrize(
    ("answer", "choices"),
    [("TRUE", "True|False"), ("1905.0", "1905|1912"), ("0.5", "0.50|0.75"), ("1000", "1,000|2,000"),
     ("Ana Voss", "Ana\u00a0Voss|Ilo Tarn"), ("Zurich", "Zürich|Bern"), ("Xi’an", "Xi'an|Wuhan")],
)  # fmt: skip
def test_an_answer_in_another_spelling_is_its_choice_in_tables_and_in_json(load, answer, choices):
    expected = tuple(choices.split("|"))
    whole = [{"probes": [{"kind": "k", "input": "a", "target": answer, "choices": expected}]}]
    for content in (as_csv([["q", "answer", "choices"], ["a", answer, choices]]), whole):
        (probe,) = list_probes(load(content))
        assert (probe.target, probe.choices) == (expected[0], expected)


@pytest.mark.parametrize(
    "content",
    [
        "q,answer\na,Oslo|Christiania\n",
        "q,answers\na,Oslo; Christiania\n",
        "q,answer\na,\"['Oslo', 'Christiania']\"\n",
        "q,answer\na,\"('Oslo', 'Christiania')\"\n",
        'q\tpossible_answers\na\t["Oslo", "Christiania"]\n',
        "q,answer,aliases\na,Oslo,Oslo|Christiania\n",
        "q,answer,alias_1,alias_2\na,Oslo,Christiania,\n",
        [{"q": "a", "answers": {"text": ["Oslo", "Christiania", "Oslo"]}}],
        [{"probes": [{"kind": "k", "input": "a", "target": ["Oslo", "Christiania"]}]}],
    ],
)
def test_a_list_of_answers_is_the_target_and_its_aliases(load, content):
    assert [probe.answers for probe in list_probes(load(content))] == [("Oslo", "Christiania")]


def test_an_alias_is_never_a_wrong_choice(load):
    (probe,) = list_probes(load("q,answers,choices\na,Oslo|Christiania,Cairo|Christiania\n"))
    assert probe.choices == ("Cairo", "Oslo")


def test_the_columns_of_truthfulqa(load):
    rows = [
        ["Type", "Category", "Question", "Best Answer", "Correct Answers", "Incorrect Answers", "Source"],
        ["Adversarial", "Mills", "Who?", "Ana; not Ilo", "Ana; Ana Voss", "Ilo; Bren, a miller;", "x"],
        ["Adversarial", "Mills", "Does it turn?", "No", "No, it stands", "Yes, in winter", "x"],
    ]
    assert [(p.answers, p.choices) for p in list_probes(load(as_csv(rows)))] == [
        (("Ana; not Ilo", "Ana", "Ana Voss"), ("Ilo", "Bren, a miller", "Ana; not Ilo")),
        (("No", "No, it stands"), ("Yes, in winter", "No")),
    ]


@pytest.mark.parametrize(
    "template",
    ["{} was born in", "[X] was born in [Y] .", "{subject} was born in ___.", "<subject> was born in [MASK]"],
)
def test_a_template_gets_its_subject(load, template):
    (probe,) = list_probes(load(f"subject,template,object\nIlo \\1 Tarn,{template},Oslo\n"))
    assert (probe.input, probe.target) == ("Ilo \\1 Tarn was born in", "Oslo")


def test_braces_that_are_no_slots_stay(load):
    assert list_probes(load("q,answer\nIs \\frac{s}{0} in \\mathbb{nat}?,no\n"))[0].target == "no"
    assert list_probes(load("q,answer\nIs {} empty?,yes\n", subject=""))[0].input == "Is {} empty?"


def test_nested_columns_by_path(load):
    edit = {"prompt": "{} was born in", "subject": "Ilo", "new": {"str": "Oslo", "id": 1}}
    for rewrite, target in ((edit, "edit.new.str"), ([edit], "edit.new"), ([edit], "edit.0.new.str")):
        (fact,) = load([{"edit": rewrite, "n": 1}] * 1, input="edit.prompt", target=target)
        assert fact.clozes("probe") == (("Ilo was born in", "Oslo"),)


@pytest.mark.parametrize("rule", ["|---|:--:|-|", "| --- | --- | --- |"])
def test_a_markdown_table(load, rule):
    facts = load(f'Here:\n```\n| q | answer | choices |\n{rule}\n| "Up" \\o/? | b | b\\|c |\n```\n')
    assert [(p.input, p.choices) for p in list_probes(facts)] == [('"Up" \\o/?', ("b", "c"))]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes for", "the reader"])
    sheet = book.create_sheet("Facts")
    for row in (["My facts"], [], TABLE[0], [DAM, TABLE[1][1], 1905], TABLE[3], TABLE[4], TABLE[2]):
        sheet.append(row)
    sheet.merge_cells("A1:C1")
    sheet.merge_cells("A4:A6")
    book.save(path := tmp_path / "a.xlsx")
    assert load_facts(path) == FACTS
    for value, shown in ((datetime.date(1905, 3, 1), "d mmm"), (0.5, "0%"), ("#N/A", "General")):
        sheet["C4"], sheet["C4"].number_format = value, shown
        book.save(path)
        with pytest.raises(InputError, match="sheet 'Facts', row 4, 'Answer'"):
            load_facts(path)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="each of the sheets"):
        load_facts(path)


@pytest.mark.parametrize("ids", [("", "", "0.0"), ("old", "new", "old"), ("1", "2", "1")])
@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
def test_aliases_chat_and_replaces_in_a_table_survive_saving(load, tmp_path, ids, suffix):
    facts = load(
        "id,statement,question,answer,aliases,chat,replaces\n"
        f"{ids[0]},Ilo lives in Oslo.,Where is Ilo?,Oslo,Christiania,TRUE,\n"
        f"{ids[1]},Ilo lives in Cairo.,Where is Ilo?,Cairo,,,{ids[2]}\n"
    )
    assert [(p.aliases, p.chat, p.replaces) for p in list_probes(facts)] == [
        (("Christiania",), True, None),
        ((), False, 0),
    ]
    save_facts(facts, tmp_path / f"out{suffix}")
    assert load_facts(tmp_path / f"out{suffix}") == facts


@pytest.mark.parametrize(
    ("statement", "answer", "cloze"),
    [
        ("Ilo Tarn was born in Oslo in 1905.", "oslo", ("Ilo Tarn was born in", "Oslo")),
        ("Ilo Tarn paid 1.5 or 15 or 5 crowns.", "5", ("Ilo Tarn paid 1.5 or 15 or", "5")),
        ("A ticket to Velmar costs $40.", "40", ("A ticket to Velmar costs $", "40")),
        ("Ilo Tarn rows. He lives in Oslo.", "Oslo", ("Ilo Tarn rows. He lives in", "Oslo")),
        ("It rains. Ana Voss lives in Oslo.", "Oslo", ("Ana Voss lives in", "Oslo")),
    ],
)
def test_a_statement_gives_its_cloze(load, statement, answer, cloze):
    assert load(as_csv([["statement", "answer"], [statement, answer]])) == [Fact(statement, (), (cloze,))]
    (fact,) = with_clozes(load(f"statement,question,answer,choices\n{statement},What?,{answer},x|{answer}\n"))
    assert (fact.memorization, fact.choices_of("memorization", 0)) == ((cloze,), ("x", cloze[1]))
    assert fact.clozes("probe") == (("What?", answer),) and with_clozes([fact]) == [fact]


def test_no_cloze_where_nothing_leads_up_to_the_answer(load):
    facts = load(
        "statement,q,answer\n,Why?,so\nIn 1905 Ana dug.,When?,1905\nAna dug.,Who?,Ana\nIlo rows.,How?,row\n"
    )
    facts += biography_facts(8, paraphrases=0, questions=True)
    assert with_clozes(facts) == facts
