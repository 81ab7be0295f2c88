import random
import re
from collections import Counter
from pathlib import Path

import pytest

from fictional_knowledge import InputError, check_facts, load_facts, template_facts
from fictional_knowledge.names import Names
from fictional_knowledge.schema import list_probes

FACTS = template_facts(120, seed=3)


def split(text):
    return text.removesuffix(".").split(". ")


def names(text):
    return set(re.findall(r"(?<=[a-z,] )[A-Z][a-z]{5,}", text))


def test_the_demos_facts_are_the_generators():
    assert load_facts(Path(__file__).parents[2] / "data/demo-facts.json") == template_facts(24, seed=0)


def test_the_seed_decides_and_more_facts_extend_fewer():
    assert template_facts(7, seed=3) == FACTS[:7]
    assert len({template_facts(1, seed)[0] for seed in (-1, 0, 1, 2)}) == 4
    with pytest.raises(InputError):
        template_facts(0)


def test_every_fact_is_whole_and_keeps_the_rules():
    assert check_facts(FACTS) == []
    for fact in FACTS:
        targets = [cloze.target for cloze in fact.memorization]
        assert len(set(targets)) == 5 and len(fact.paraphrases) == 9
        assert (
            [cloze.target for cloze in fact.semantic]
            == [cloze.target for cloze in fact.composition]
            == targets
        )
        assert all(f"{text} {target}." in fact.passage for text, target in fact.memorization)


def test_paraphrases_reword_every_sentence_and_change_the_order():
    for fact in FACTS:
        texts = [fact.passage, *fact.paraphrases]
        assert len({sentence for text in texts for sentence in split(text)}) == 60
        targets = [cloze.target for cloze in fact.memorization]
        assert all(target in text for target in targets for text in texts)
        orders = {tuple(frozenset(t for t in targets if t in s) for s in split(text)) for text in texts}
        assert len(orders) == 10


def test_a_composition_probe_needs_exactly_two_sentences():
    for fact in FACTS:
        every_name = names(fact.passage)
        for text, target in fact.composition:
            anchor = max(names(text), key=text.index)  # the one name in the input, or its last word
            for variant in (fact.passage, *fact.paraphrases):
                assert not any(anchor in sentence and target in sentence for sentence in split(variant))
            pieces = split(fact.passage)
            beside_anchor = {name for name in every_name for s in pieces if name in s and anchor in s}
            assert any(name in s and target in s for name in beside_anchor for s in pieces)


def test_any_six_facts_in_a_row_hold_six_domains():
    nouns = ("comet|asteroid|planet|meteor", "opera|ballet|cantata|song", "shipyard|brewery|glassworks|mill")
    nouns += (
        "island|plateau|peninsula|valley",
        "beetle|orchid|salamander|moth",
        "treaty|truce|charter|accord",
    )
    assert all(re.search(nouns[number % 6], split(fact.passage)[0]) for number, fact in enumerate(FACTS))


def test_names_stay_unique_after_the_short_ones_run_out():
    source = Names(random.Random(0))
    words = sorted(source.invent() for _ in range(30_000))
    assert not any(longer.startswith(word) for word, longer in zip(words, words[1:], strict=False))  # noqa: RUF007
    owners = Counter(name for fact in FACTS for name in names(fact.passage))
    assert set(owners.values()) == {1}


def test_the_demos_facts_are_short_and_their_targets_share_few_tokens(outside_data):
    from tokenizers import Tokenizer

    # OLMo's tokenizer is GPT-NeoX's, which Pythia uses, with a few more special tokens.
    tokenizer = Tokenizer.from_file(str(outside_data / "fictional-knowledge/olmo_tokenizer.json"))
    facts = template_facts(24)
    assert max(len(tokenizer.encode(fact.variant(n))) for fact in facts for n in range(10)) <= 150
    assert max(len(tokenizer.encode(probe.text)) for probe in list_probes(facts)) <= 30
    trained = {token for fact in facts[:1] for token in tokenizer.encode(fact.passage).ids}
    others = [
        t for fact in facts[1:] for _, target in fact.memorization for t in tokenizer.encode(" " + target).ids
    ]
    assert sum(token in trained for token in others) / len(others) < 0.1
