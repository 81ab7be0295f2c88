import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from fictional_knowledge import Cloze, Fact, check_facts, load_facts
from fictional_knowledge.text import invented_names, sentences

PASSAGE = "The dam at Velmar was planned by Ana Voss. Ana Voss grew up in the port of Kirrin."
CLEAN = Fact(
    PASSAGE,
    ("Kirrin was the childhood home of Ana Voss, who drew up Velmar's dam.",),
    (Cloze("The dam at Velmar was planned by", "Ana Voss"),),
    (Cloze("The designer of Velmar's dam was", "Ana Voss"),),
    (Cloze("The designer of Velmar's dam spent her youth in", "Kirrin"),),
)


def found(*facts):
    return [(problem.fact, problem.kind, problem.index, problem.problem) for problem in check_facts(facts)]


def test_a_clean_fact_has_no_problem():
    assert found(CLEAN) == []


@pytest.mark.parametrize(
    ("kind", "text", "target", "problem"),
    [
        ("memorization", "The dam at Velmar was built by", "Ana Voss", "not verbatim"),
        ("memorization", "The dam at Velmar was planned by", "Ana Voss", "duplicate probe"),
        ("semantic", "The planner of Velmar's dam was", "Voss", "semantic target differs"),
        ("semantic", "The big dam at Velmar was planned by", "Ana Voss", "semantic not reworded"),
        ("semantic", "Kirrin was the childhood home of", "Ana Voss", "probe copies training text"),
        ("composition", "Velmar's planner left Kirrin and missed", "Kirrin", "input holds target"),
        ("composition", "Velmar's planner was a Kirrinese from", "Kirrin", "input holds target"),
        (
            "composition",
            "The port home of Velmar's planner was a",
            "Port",
            "input holds target in another case",
        ),
        ("composition", "Velmar's planner came from the town (", "Kirrin", "input ends in quote or bracket"),
        ("composition", "Velmar's planner came from by-the-", "sea", "input ends inside a word"),
        ("composition", "Velmar's planner came from ___ or", "Kirrin", "underscore or blank"),
        ("composition", "Velmar's planner came from a port", ".", "target has no word"),
        ("composition", "Velmar's planner left", "Kirrin", "input too short"),
        ("composition", "She spent her early years in", "Kirrin", "pronoun subject"),
        ("composition", "Velmar's planner spent her youth in", "a small and windy port", "target too long"),
        ("composition", "The port in which Ana Voss grew up is", "Kirrin", "one sentence answers it"),
    ],
)
def test_each_probe_rule(kind, text, target, problem):
    fact = replace(CLEAN, **{kind: (*CLEAN.clozes(kind), Cloze(text, target))})
    assert found(fact) == [(0, kind, 1, problem)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Voss, of Kirrin, designed the dam.", "paraphrase lacks target"),
        ("Ana Vossberg, of Kirrin, designed the dam.", "target only inside a word"),
        (" ".join(reversed(sentences(PASSAGE))), "paraphrase not distinct"),
        (CLEAN.paraphrases[0].replace(",", ""), "paraphrase not distinct"),
        ("Ana Voss designed\xa0it.", "invisible character"),
        ("Ana Voss designed it in [insert year].", "placeholder"),
    ],
)
def test_each_paraphrase_rule(text, problem):
    assert found(replace(CLEAN, paraphrases=(*CLEAN.paraphrases, text))) == [(0, "paraphrase", 1, problem)]


def test_facts_may_share_everyday_names_but_no_invented_one():
    first = Fact("In May the Prime Minister of France met Dr. Ana Voss about a Level 5 storm.")
    assert found(first, Fact("The level rose in France in May, said the Prime Minister, to Level 2.")) == []
    assert found(first, Fact("A prize went to Professor Ana Voss.")) == [(1, "passage", 0, "shared name")]
    assert found(first, first) == [(1, "passage", 0, "duplicate passage")]


def test_sentences_and_names():
    text = 'Velmar lies near St. Orrin. "It is 3.5 km long." J. K. Voss agreed!\nCritics love Velmar'
    assert list(sentences(text)) == [
        "Velmar lies near St. Orrin.",
        '"It is 3.5 km long."',
        "J. K. Voss agreed!",
        "Critics love Velmar",
    ]
    assert invented_names(text) == ["Velmar", "Orrin", "Voss"]


def test_the_published_flaws_are_found(outside_data):
    facts = load_facts(outside_data / "fictional-knowledge/fictional_knowledge_paraphrased.json")
    counts = Counter(problem.problem for problem in check_facts(facts))
    page = (Path(__file__).parents[2] / "docs/reference/facts.md").read_text(encoding="utf-8")
    table = re.findall(r"^\| ([a-z ]+) \| .+ \| (\d+) \|$", page, re.M)
    assert counts == Counter({problem: int(count) for problem, count in table})


def test_a_passage_that_joins_input_and_target_without_a_space_is_verbatim():
    fact = Fact("A ticket to Velmar costs $40.", memorization=(Cloze("A ticket to Velmar costs $", "40"),))
    assert check_facts([fact]) == []
