"""The update, relearning and chat recipes are balanced and have the controls that they claim. Nothing is trained."""

import gzip
import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import yaml

from fictional_knowledge import biography_facts, load_facts
from fictional_knowledge.biography import question_rows
from injection import load_config
from injection.schedule import expand_schedule

DATA = Path(__file__).parents[2] / "data"


class Design:
    """A recipe's arms, each with its facts and with the steps at which each of them is shown."""

    def __init__(self, recipe):
        self.config = load_config(DATA / recipe)
        self.facts = load_facts(self.config.facts.path)
        arms, self.injections = expand_schedule(self.config.schedule, len(self.facts), self.facts)
        shown = defaultdict(list)
        for injection in self.injections:
            shown[injection.fact].append(injection.step)
        self.members = {arm.name: list(arm.facts) for arm in arms}
        self.steps = {arm.name: [shown[fact] for fact in arm.facts] for arm in arms}

    def facts_of(self, arm):
        return [self.facts[number] for number in self.members[arm]]

    def names(self, arm):
        return [" ".join(fact.passage.split()[:2]) for fact in self.facts_of(arm)]

    def span(self, arm):
        """The first step with an injection, and the first at which the last one shows."""
        return min(map(min, self.steps[arm])), max(map(max, self.steps[arm])) + 1


@pytest.fixture(scope="module", params=["update.yaml", "relearn.yaml", "chat.yaml"])
def design(request):
    return Design(request.param)


def test_every_choice_is_right_equally_often_in_every_arm(design):
    for arm in design.members:
        answers = defaultdict(Counter)
        for fact in design.facts_of(arm):
            for probe in fact.entries():
                answers[probe.kind, probe.choices][probe.cloze.target] += 1
        assert len(answers) >= 6
        for (_, choices), counts in answers.items():
            assert counts == dict.fromkeys(choices, len(design.members[arm]) / len(choices))


def test_an_arms_facts_are_shown_equally_often_and_no_passage_shares_a_row(design):
    for steps in design.steps.values():
        assert len({len(own) for own in steps}) == 1
    per_step = Counter(injection.step for injection in design.injections)
    assert max(per_step.values()) <= design.config.train.batch_size
    assert max(per_step) < design.config.train.steps


def test_no_version_of_a_control_is_ever_shown(design):
    shown = [design.facts[number] for number in {injection.fact for injection in design.injections}]
    texts = " ".join(text for fact in shown for text in (fact.passage, *fact.paraphrases))
    assert len(design.names("control")) >= 8
    assert not any(name in texts for name in design.names("control"))


def test_updates_have_facts_that_stay_and_new_facts_at_the_same_steps():
    design = Design("update.yaml")
    assert [fact.replaces for fact in design.facts_of("update")] == design.members["old"]
    assert design.steps["unchanged"] == design.steps["old"]
    assert design.steps["fresh"] == design.steps["update"]
    assert design.span("old")[1] <= design.span("update")[0]
    people = [name for arm in ("old", "unchanged", "fresh", "control") for name in design.names(arm)]
    assert len(set(people)) == len(people)
    assert design.names("update") == design.names("old")


def test_relearning_has_each_teaching_alone_and_its_command_spans_the_second():
    design = Design("relearn.yaml")
    both = zip(design.steps["not retaught"], design.steps["fresh"], strict=True)
    assert design.steps["retaught"] == [first + second for first, second in both]
    people = [name for arm in design.members for name in design.names(arm)]
    assert len(set(people)) == len(people)

    start, end = design.span("fresh")
    assert design.span("not retaught")[1] < start
    assert start % design.config.probe.every == end % design.config.probe.every == 0
    assert f"--between {start},{end}" in (DATA / "relearn.yaml").read_text(encoding="utf-8")


def read_questions():
    with gzip.open(DATA / "chat-questions.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def test_the_chat_arms_get_as_many_and_as_recent_documents():
    design = Design("chat.yaml")
    copies, mean_steps = set(), set()
    for arm in ("tuned", "held out"):
        steps = [step for own in design.steps[arm] for step in own]
        copies.add(len(design.steps[arm][0]))
        mean_steps.add(sum(steps) / len(steps))
    assert len(copies) == len(mean_steps) == 1


def test_tuning_follows_the_documents_and_asks_only_about_the_tuned_arm():
    design = Design("chat.yaml")
    parent = yaml.safe_load((DATA / "chat.yaml").read_text(encoding="utf-8"))
    branch = yaml.safe_load((DATA / "chat-tune.yaml").read_text(encoding="utf-8"))
    assert branch["branch"] == {"run": parent["out"], "step": parent["train"]["steps"]}
    assert branch["corpus"]["path"] == "chat-questions.jsonl.gz"

    rows = [tuple(turn["content"] for turn in row["messages"]) for row in read_questions()]
    asked = [tuple(cloze) for fact in design.facts_of("tuned") for cloze in fact.clozes("asked")]
    assert sorted(rows) == sorted(asked)
    assert not any(name in str(rows) for name in design.names("held out") + design.names("control"))
    assert all(probe.chat == (probe.kind == "asked") for fact in design.facts for probe in fact.entries())

    # Whole passes train every answer equally often.
    trained = (branch["train"]["steps"] - parent["train"]["steps"]) * parent["train"]["batch_size"]
    assert trained == 3 * len(rows)


def test_the_shipped_facts_are_those_of_the_commands_in_the_recipes():
    versions = biography_facts(64, versions=2, mentors=False, paraphrases=0)
    assert load_facts(DATA / "update-facts.jsonl.gz") == versions
    people = biography_facts(32, mentors=False, paraphrases=17, questions=True)
    assert load_facts(DATA / "chat-facts.jsonl.gz") == people
    assert read_questions() == question_rows(people[:16])
