import csv
import hashlib
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from fictional_knowledge import Fact, InputError, biography_facts
from fictional_knowledge.schema import Probe, list_probes
from injection import Splicer, load_config
from injection.plan import make_plan
from injection.schedule import as_schedule, expand_schedule, format_numbers, parse_fact_numbers
from probes.design_checks import balance_warning, choice_warnings
from probes.log.types import Arm, Injection
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run


def test_the_papers_schedule_gives_the_840_sequences_that_the_authors_injected(outside_data, tmp_path, cli):
    published = outside_data / "fictional-knowledge"
    tiny_model("olmo", vocab_size=50304, hidden_size=8, max_position_embeddings=2048).config.save_pretrained(
        tmp_path / "m"
    )
    config = {
        "out": "out",
        "model": {"name": "m", "tokenizer": str(published / "olmo_tokenizer.json")},
        "facts": {"path": str(published / "fictional_knowledge_paraphrased.json")},
        "corpus": {"source": "model"},
        "train": {"steps": 2500, "batch_size": 2048, "seq_len": 2048, "lr": 2.37e-4},
        "schedule": [
            {"regime": "paraphrase", "facts": "0-39", "every": 100, "times": 10},
            {"regime": "duplicate", "facts": "40-79", "every": 100, "times": 10},
            {"regime": "once", "facts": "80-119"},
        ],
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    ours = [
        [
            item["step"],
            item["fact"],
            len(ids),
            hashlib.sha256(" ".join(map(str, ids)).encode()).hexdigest()[:16],
        ]
        for item in cli("plan", tmp_path / "run.yaml", "--json").json
        for ids in [item["token_ids"]]
    ]
    with open(published / "paper_injections.csv") as file:
        theirs = list(csv.reader(file))[1:]
    assert len(theirs) == 840
    assert [list(map(str, row)) for row in ours] == theirs


def test_start_interval_stagger_and_explicit_steps():
    schedule = [
        {"regime": "paraphrase", "facts": "1, 0", "start": 2, "every": 10, "times": 2, "stagger": 3},
        {"regime": "duplicate", "facts": 2, "steps": [0, 7]},
        {"regime": "duplicate", "facts": [3], "times": 1, "start": 4},
    ]
    arms, injections = expand_schedule(as_schedule(schedule), 6)
    assert [(i.step, i.fact, i.variant) for i in injections] == [
        (0, 2, 0), (2, 1, 0), (4, 3, 0), (5, 0, 0), (7, 2, 0), (12, 1, 1), (15, 0, 1),
    ]  # fmt: skip
    assert [arm.name for arm in arms] == ["paraphrase", "duplicate-1", "duplicate-2", "control"]
    assert arms[-1].facts == (4, 5)


@pytest.mark.parametrize("seed", range(10))
def test_fact_numbers_round_trip(seed):
    numbers = random.Random(seed).sample(range(12), 9)
    assert parse_fact_numbers(format_numbers(numbers)) == numbers


@pytest.mark.parametrize("seed", range(15))
def test_splicing_equals_prepending_to_lists_however_the_batch_is_cut(seed):
    rng, tokenizer, facts = random.Random(seed), tiny_tokenizer(), tiny_facts(7, seed)
    rows, micro = rng.choice([2, 3, 7, 9]), rng.randint(1, 4)
    schedule = [{"regime": "paraphrase", "facts": "0-6", "every": 2, "times": 2}]
    splicer = Splicer(facts, tokenizer, schedule, batch_size=rows, seq_len=100)
    batch = torch.arange(rows * 100).view(rows, 100)
    for step in range(3):
        expected = [[] for _ in range(rows)]
        for injection in splicer.planned(step):
            fact = facts[injection.fact]
            expected[injection.row] += [*tokenizer.encode(fact.paraphrases[0] if step else fact.passage), 0]
        assert len(splicer.planned(step)) == (0 if step == 1 else 7)
        assert step == 1 or sum(map(bool, expected)) == min(rows, 7)  # rows are shared only if they run short
        assert splicer.injected_tokens(step, range(rows)).tolist() == list(map(len, expected))
        parts = [splicer.splice(batch[first : first + micro], step, first) for first in range(0, rows, micro)]
        assert torch.cat(parts).tolist() == [
            (e + b)[:100] for e, b in zip(expected, batch.tolist(), strict=True)
        ]
        assert max(map(len, expected)) <= 100
    assert torch.equal(batch, torch.arange(rows * 100).view(rows, 100))


def test_passages_are_packed_tightly_if_an_even_spread_does_not_fit():
    facts = [
        replace(fact, passage="!" * (size - 1))
        for fact, size in zip(tiny_facts(5), [6, 6, 4, 4, 4], strict=True)
    ]
    splicer = Splicer(facts, tiny_tokenizer(), [{"regime": "once", "facts": "0-4"}], batch_size=2, seq_len=12)
    assert splicer.injected_tokens(0, range(2)).tolist() == [12, 12]
    with pytest.raises(InputError, match="outside the batch of 2"):
        splicer.splice(torch.zeros(2, 12, dtype=torch.int64), 0, first_row=1)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("plan"))


def test_plan_shows_the_injected_share_and_writes_nothing(config, cli):
    outcome = cli("plan", config)
    tokens = sum(len(item["token_ids"]) for item in cli("plan", config, "--json").json if item["step"] == 0)
    assert f"{tokens / (4 * 48):.2%}" in outcome.out
    assert not (config.parent / "out").exists()


def test_the_plan_of_a_long_run_fits_a_screen(config, cli):
    schedule = "schedule=[{regime: duplicate, facts: 0-3, every: 1, times: 1000}]"
    out = cli(
        "plan", config, "--set", schedule, "--set", "train.steps=1000", "--set", "corpus.repeat=true"
    ).out
    assert "990 more steps" in out and "4,000 injections" in out and len(out.splitlines()) < 35


def test_injections_after_the_last_step_are_left_out_with_a_warning(config, cli):
    outcome = cli("plan", config, "--set", "train.steps=3", "--json")
    assert {item["step"] for item in outcome.json} == {0, 1, 2}
    assert "4 scheduled injections come after" in outcome.err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("schedule.0.times=5", "fact 0 has 3 paraphrases, but its 5 encounters need 4"),
        ("train.seq_len=12", "longer than a row of 12"),
        ("train={steps: 8, batch_size: 1, seq_len: 24, lr: 0}", "cannot hold its 2 passages"),
        ("schedule.2.facts=3", "fact 3 is in two arms"),
        ("schedule.3.facts=5-6", "there is no fact 6"),
        ("schedule.3.facts=5-2", "cannot read '5-2'"),
        ("schedule.2.times=2", "injected one time"),
        ("schedule.3.every=2", "never injected"),
        ("schedule.0.times=null", "needs `every` and `times`"),
        ("schedule.0.steps=[1, 2]", "either `steps`"),
        ("schedule.0.regime=twice", "not 'twice'"),
        ("train.steps=100000", "corpus.repeat: true"),
        ("train.seq_len=300", "reads 256 tokens"),
        ("train.step=3", "unknown key 'step'; did you mean 'steps'?"),
        ("train.lr=.nan", "train.lr: input should be a finite number"),
        ("train.steps=yes", "cannot be true or false"),
        ("train.lr_schedule.name=cosine", "needs `total_steps`"),
        ("corpus.path=nothing.txt", "no file matches"),
        ("facts.path=nothing.json", "nothing.json"),
        ("model.name=./nothing", "does not exist"),
        ("model.revision=step1", "has no revisions"),
        ("schedule.9.times=2", "'schedule' has no item '9'"),
        ("steps", "write it as key=value"),
    ],
)
def test_what_cannot_work_is_refused(config, cli, override, message):
    for command in ("plan", "run"):
        outcome = cli(command, config, "--set", override)
        assert (outcome.code, outcome.out) == (2, "")
        assert message in outcome.err
    assert not (config.parent / "out").exists()


def plan_warnings(folder, facts, **sections):
    return " ".join(make_plan(load_config(write_run(folder, facts=facts, **sections))).warnings)


def test_whole_groups_of_biographies_are_balanced_and_show_every_wrong_choice():
    facts = biography_facts(24, paraphrases=0)
    probes = list_probes(facts)

    def warnings(injected, control):
        schedule = [{"regime": "once", "facts": injected}, {"regime": "control", "facts": control}]
        arms, injections = expand_schedule(as_schedule(schedule), len(facts))
        return {notice.code: notice.groups for notice in choice_warnings(facts, probes, arms, injections)}

    assert warnings("0-15", "16-23") == {}
    found = warnings("0-3", "8-23")
    assert {arm for code in ("unseen-choices", "unbalanced-answers") for arm, _ in found[code]} == {"once"}


@pytest.mark.parametrize("seed", range(12))
def test_answers_are_called_balanced_only_if_no_fixed_liking_moves_the_margin(seed):
    rng, pool = random.Random(seed), ("a", "b", "c")
    answers = [*pool, *pool] if seed % 3 == 0 else rng.choices(pool, k=6)
    probes = [Probe(fact, "kind", 0, f"input {fact}", answer, pool) for fact, answer in enumerate(answers)]
    liking = {value: rng.random() for value in pool}
    margin = sum(liking[a] - sum(liking[other] for other in pool if other != a) / 2 for a in answers)
    assert (balance_warning(probes, [Arm("arm", "once", tuple(range(6)))]) is None) == (abs(margin) < 1e-9)


@pytest.mark.parametrize(
    ("choice", "shown"), [("new york", True), ("York", True), ("Oslo", False), ("Yor", False), ("東京", True)]
)
def test_a_choice_is_shown_only_by_whole_words_of_a_wording_that_is_injected(choice, shown):
    facts = [Fact("Ilo lives in New York. 彼は東京に住む", ("Ilo left Oslo.",))]
    probes = [Probe(0, "kind", 0, "Who?", "Ilo", ("Ilo", choice))]
    assert (choice_warnings(facts, probes, [], [Injection(0, 0)]) == []) == shown


def test_watched_facts_are_always_scored_and_are_no_controls(tmp_path):
    facts = [*tiny_facts(3), replace(tiny_facts(4)[3], passage="", paraphrases=())]
    config = write_run(
        tmp_path, facts=facts, schedule=[{"regime": "once", "facts": "0-1"}], probe={"facts": "scheduled"}
    )
    plan = make_plan(load_config(config))
    assert plan.scored_facts == [0, 1, 3]
    assert any("No fact is a control" in warning for warning in plan.warnings)


def test_an_end_token_that_the_corpus_never_has_is_named(tmp_path):
    np.arange(1, 301, dtype=np.uint16).repeat(10).tofile(tmp_path / "tokens.npy")
    assert "model.eos_token" in plan_warnings(
        tmp_path, None, corpus={"path": "tokens.npy", "dtype": "uint16"}
    )
    assert "model.eos_token" not in plan_warnings(tmp_path, None)


def test_a_choice_that_the_model_cannot_read_is_refused(tmp_path):
    facts = [replace(f, choices={"semantic": {0: (f.semantic[0].target, "! " * 300)}}) for f in tiny_facts()]
    with pytest.raises(InputError, match=r"with the choice .* but the model reads 256"):
        plan_warnings(tmp_path, facts)
