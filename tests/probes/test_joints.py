import pytest

from fictional_knowledge import Cloze, Fact, InputError
from fictional_knowledge.schema import list_probes
from probes.foils import choose_foils
from probes.scoring.spans import find_spans
from probes.scoring.texts import tokenise_probes
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def scored(facts, joint="auto", foils=0):
    """Return the targets, choices and foils as (what is given, what is scored)."""
    probes = list_probes(facts)
    texts = tokenise_probes(TOKENIZER, facts, probes, (), joint, choose_foils(probes, (), foils), None)
    return [
        [(TOKENIZER.decode(span.ids[: span.start]), TOKENIZER.decode(span.target)) for span in spans]
        for spans in (texts.targets, texts.choices, texts.foils)
    ]


@pytest.mark.parametrize(
    ("start", "target", "passage", "expected"),
    [
        ("The toll was $", "40", "", ("The toll was $", "40")),
        ("The toll was 40 €", "a day", "", ("The toll was 40 €", " a day")),
        ("建造者是", "泰西尔", "", ("建造者是", "泰西尔")),
        ("作ったのは、", "Tessil", "", ("作ったのは、", "Tessil")),
        ("Its Chinese name is", "北京", "", ("Its Chinese name is", " 北京")),
        ("건축가는", "테실", "", ("건축가는", " 테실")),
        ("The keeper:\n", "Tessil", "", ("The keeper:\n", "Tessil")),
        ("The keeper is ", " Tessil", "", ("The keeper is", " Tessil")),
        ("built by Tessil", "'s son", "", ("built by Tessil", "'s son")),
        ('a song called "', "Rain", "", ('a song called "', "Rain")),
        ('the song "Rain"', "by Ilo", "", ('the song "Rain"', " by Ilo")),
        ("the mill (", "1905", "", ("the mill (", "1905")),
        ("its calibre is", ".45", "", ("its calibre is", " .45")),
        ("it fell to", "-40", "", ("it fell to", " -40")),
        ("Who?", "Tessil", "Who? Me. Who?\n\nTessil.", ("Who?\n\n", "Tessil")),
        ("The toll was $", "40", "The toll was $ 40.", ("The toll was $", " 40")),
        ("code X", "17", "Its code X17 is", ("code X", "17")),
    ],
)
def test_auto_joins_as_the_passage_does_or_else_as_writing_does(start, target, passage, expected):
    facts = [Fact(passage, memorization=(Cloze(start, target),))]
    assert scored(facts)[0] == [expected]
    assert scored(facts, "space")[0] == [(start.rstrip(), f" {target.strip()}")]


def test_choices_and_foils_are_joined_as_the_inputs_own_target_is():
    choices = {"semantic": {0: ("17", "23")}}
    facts = [
        Fact("code X17", semantic=(Cloze("code X", "17"),), choices=choices),
        Fact("gate 23", semantic=(Cloze("gate", "23"),), choices=choices),
    ]
    _, found, foils = scored(facts, foils=1)
    assert found == [("code X", "17"), ("code X", "23"), ("gate", " 17"), ("gate", " 23")]
    assert foils == [("gate", " 17"), ("code X", "23")]


def test_auto_is_the_default_and_another_name_is_refused():
    facts = [Fact("", memorization=(Cloze("It cost $", "40"), Cloze("The keeper:\n", "Tessil")))]
    spans = find_spans(TOKENIZER, list_probes(facts))
    assert [TOKENIZER.decode(span.ids) for span in spans] == ["It cost $40", "The keeper:\nTessil"]
    with pytest.raises(InputError, match="must be 'space' or 'auto'"):
        scored(facts, "none")


def test_a_version_with_no_passage_is_joined_as_the_one_that_has_one():
    old = Fact("", memorization=(Cloze("code X", "17"),))
    new = Fact("Its code X23 is", memorization=(Cloze("code X", "23"),), replaces=0)
    assert scored([old, new, old])[0] == [("code X", "17"), ("code X", "23"), ("code X", " 17")]
