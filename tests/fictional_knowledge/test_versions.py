"""Facts that replace others, and real facts to watch."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from fictional_knowledge import Cloze, Fact, InputError, biography_facts, check_facts, load_facts, save_facts
from fictional_knowledge.dataset import with_watched
from fictional_knowledge.schema import facts_hash, list_probes


def lives(city, replaces=None, person="Ilo"):
    probe = {"kind": "memorization", "input": f"{person} lives in", "target": city}
    return {"train_context": f"{person} lives in {city}.", "probes": [probe], "replaces": replaces}


@pytest.mark.parametrize(
    ("records", "said"),
    [
        ([lives("Oslo"), lives("Lima", 2)], "count from 0 to 1"),
        ([lives("Oslo"), lives("Lima", 1)], "itself"),
        ([lives("Oslo", 2), lives("Lima", 0), lives("Rome", 1)], "leads back"),
        ([lives("Oslo"), lives("Lima", 0, "Ana")], "no probe with the same kind and input"),
        ([lives("Oslo"), lives("Lima", -1)], "fact 1, replaces"),
        ([lives("Oslo"), lives("Lima", False)], "fact 1, replaces"),
    ],
)
def test_replaces_is_checked(tmp_path, records, said):
    (tmp_path / "a.json").write_text(json.dumps(records))
    with pytest.raises(InputError, match=said):
        load_facts(tmp_path / "a.json")


def test_numbers_stay_right_or_are_refused_when_facts_move(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    facts = biography_facts(8, paraphrases=0, versions=2)
    save_facts(facts, path := tmp_path / "repo/train.jsonl")
    assert [fact.replaces for fact in with_watched(facts, [path])[16:]] == [None] * 8 + list(range(16, 24))
    assert load_facts(path.parent) == facts
    with pytest.raises(InputError, match="renumber"):
        load_facts(path.parent, "train[1:]")
    with pytest.raises(InputError, match="replaces"):
        save_facts(facts[1:], tmp_path / "part.json")


@pytest.mark.parametrize(("multiple", "mentors"), [(4, False), (6, True), (8, True), (8, False), (16, True)])
def test_second_versions_are_balanced_true_and_all_different(multiple, mentors):
    n, options = 2 * multiple, {"multiple": multiple, "mentors": mentors, "paraphrases": 2, "questions": True}
    facts = biography_facts(n, 5, versions=2, **options)
    assert facts[:n] == biography_facts(n, 5, **options)
    assert [fact.replaces for fact in facts[n:]] == list(range(n))
    assert check_facts(facts) == []
    answers = defaultdict(list)
    for old, new in zip(list_probes(facts[:n]), list_probes(facts[n:]), strict=True):
        assert (old.kind, old.input, old.choices) == (new.kind, new.input, new.choices)
        assert old.target != new.target
        answers[new.fact // multiple, new.kind, new.index, new.choices].append(new.target)
    assert all(sorted(targets) == sorted(key[-1]) for key, targets in answers.items())
    people = {" ".join(fact.passage.split()[:2]): fact for fact in facts[n:]}
    for name, fact in people.items() if mentors else ():
        mentor = people[fact.memorization[3].target]
        assert [cloze.target for cloze in fact.composition] == [c.target for c in mentor.memorization[:3]]
        assert mentor.memorization[3].target != name
        ((text, pupil),) = fact.clozes("reverse")
        assert text.startswith(people[pupil].memorization[3].target)


def test_only_another_version_may_share_a_name():
    old, new = biography_facts(8, mentors=False, paraphrases=0, versions=2)[::8]
    assert check_facts([old, new]) == []
    assert [problem.problem for problem in check_facts([old, replace(new, replaces=None)])] == ["shared name"]


def test_the_command_writes_versions_and_questions_about_half_of_the_people(cli, tmp_path):
    out, rows = tmp_path / "a.json", tmp_path / "q.jsonl"
    command = ("facts", "generate", "--backend", "biography", "--paraphrases", 0, "--out", out)
    for wrong in (("--versions", 2), ("--questions", rows)):
        assert cli(*command, "-n", 12, *wrong).code == 2 and not out.exists()
    assert cli(*command, "-n", 16, "--versions", 2, "--questions", rows).code == 0
    facts = load_facts(out)
    assert facts == biography_facts(16, paraphrases=0, versions=2, questions=True)
    assert all(probe.chat == (probe.kind == "asked") for probe in list_probes(facts))
    turns = [json.loads(line)["messages"] for line in rows.read_text().splitlines()]
    assert {(user["role"], reply["role"]) for user, reply in turns} == {("user", "assistant")}
    assert Counter((user["content"], reply["content"]) for user, reply in turns) == Counter(
        cloze for fact in facts[:8] for cloze in fact.clozes("asked")
    )
    rows.write_text("mine")
    assert (
        cli(*command, "-n", 16, "--versions", 2, "--questions", rows).code == 2 and rows.read_text() == "mine"
    )


@pytest.mark.parametrize("wrap", [lambda rewrite: rewrite, lambda rewrite: [rewrite]])
def test_counterfact_gives_a_watched_fact_and_its_replacement(tmp_path, wrap):
    rewrite = {
        "prompt": "{} lives in",
        "subject": "Ilo",
        "target_true": {"str": "Oslo"},
        "target_new": {"str": "Lima"},
    }
    (tmp_path / "a.json").write_text(
        json.dumps([{"requested_rewrite": wrap(rewrite), "paraphrase_prompts": ["Ilo's home is"]}])
    )
    old, new = load_facts(tmp_path / "a.json")
    assert (old.passage, new.passage, new.replaces) == ("", "Ilo lives in Lima.", 0)
    assert (old.memorization, new.semantic) == ((("Ilo lives in", "Oslo"),), (("Ilo's home is", "Lima"),))


def test_bear_as_it_is_published(outside_data):
    folder = outside_data / "choices/bear"
    relations = json.loads((folder / "metadata_relations.json").read_bytes())
    probes = list_probes(load_facts(folder))
    assert len(probes) == 810 and not any("[" in probe.input for probe in probes)
    assert all(list(probe.choices) == relations[probe.kind]["answer_space_labels"] for probe in probes)
    assert (probes[0].input, probes[0].target) == ("The native language of Ali Akbar Khan is", "Bengali")
    assert len(with_watched([], [folder / "P36.jsonl"])) == 60
    watched = list_probes(with_watched([], [folder]))
    assert len(watched) == 200 and {probe.kind for probe in watched} == set(relations)


def test_a_run_stored_before_lists_of_answers_gave_aliases_keeps_its_hash():
    fact = Fact("a", memorization=(Cloze("b", "c"),))
    assert facts_hash([fact]) == facts_hash([replace(fact, aliases={"memorization": {0: ("d",)}})])
