import hashlib
import random
import tracemalloc

import pytest

from fictional_knowledge import Cloze, Fact, InputError, overlap
from fictional_knowledge.overlap import measure_overlap


def occurrences(phrase, documents):
    return sum(words[i : i + len(phrase)] == phrase for words in documents for i in range(len(words)))


@pytest.mark.parametrize("seed", range(12))
def test_equals_a_naive_count_wherever_the_batches_are_cut(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(overlap, "BATCH_WORDS", rng.choice([1, 7, 1000]))
    monkeypatch.setattr(overlap, "PIECE_CHARACTERS", rng.choice([1, 10, 1000]))

    def text(most, vocabulary=("a", "bb", "c")):
        return " ".join(rng.choices(vocabulary, k=rng.randint(1, most)))

    n = rng.randint(1, 6)
    facts = [Fact(text(25), semantic=(Cloze("x", text(7)), Cloze("y", text(2)))) for _ in range(5)]
    documents = [text(40, ("a", "bb", "c", "other")) for _ in range(20)]
    corpus = [document.split() for document in documents]
    for fact, row in zip(facts, measure_overlap(facts, iter(documents), n)["facts"], strict=True):
        words = fact.passage.split()
        grams = {tuple(words[i : i + n]) for i in range(max(1, len(words) - n + 1))}
        assert row["overlap"] == sum(occurrences(list(gram), corpus) > 0 for gram in grams) / len(grams)
        assert [t["count"] for t in row["targets"]] == [
            occurrences(t.split(), corpus) for _, t in fact.semantic
        ]


def test_case_and_punctuation_are_ignored_but_not_the_ends_of_words_or_documents():
    fact = Fact("Ana Voss's dam, the Velmar", memorization=(Cloze("x", "Ana Voss"), Cloze("y", "...")))
    result = measure_overlap([fact], ["ANA  VOSS 's dam", "the Velmar, Ana", "Voss, Ana Vossberg"], n=2)
    (row,) = result["facts"]
    assert (row["overlap"], [target["count"] for target in row["targets"]]) == (4 / 5, [1, 0])
    assert row["passage_sha256"] == hashlib.sha256(fact.passage.encode()).hexdigest()
    assert result["corpus"] == {"documents": 3, "words": 10}


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(overlap, "BATCH_WORDS", 1000)

    def peak(documents):
        tracemalloc.start()
        measure_overlap(
            [Fact("a b c d e f g h i")], (f"a b c d e f g h w{i} " * 10 for i in range(documents))
        )
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    small = peak(100)
    assert peak(2000) < 1.5 * small


def test_an_empty_corpus_is_not_a_clean_one():
    with pytest.raises(InputError, match="no words"):
        measure_overlap([Fact("a b")], ["..."])
