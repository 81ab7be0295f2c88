import random
from collections import Counter
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fictional_knowledge import Cloze, Fact, InputError
from fictional_knowledge.schema import Probe, ProbeEntry, list_probes, make_fact
from injection import ProbeLogger, Splicer
from probes import ProbeScorer, read_log
from probes.choices import Choices, without_longer_choices
from probes.design_checks import balance_warning, choice_warnings
from probes.foils import choose_foils, foil_warning
from probes.log.types import Arm, Injection
from probes.log.writer import LogWriter
from probes.measures import MEASURES
from tests.tiny import ARCHITECTURES, WORDS, tiny_facts, tiny_model, tiny_tokenizer, words


def with_choices(facts, count=4, seed=0):
    """Give each fact's first semantic and composition probe some wrong choices, and the right one anywhere."""
    rng = random.Random(seed)

    def choices(cloze):
        wrong = sorted({words(rng, 1, 3) for _ in range(count - 1)} - {cloze.target})
        wrong.insert(rng.randint(0, len(wrong)), cloze.target)
        return {0: tuple(wrong)}

    kinds = ("semantic", "composition")
    return [replace(f, choices={k: choices(f.clozes(k)[0]) for k in kinds if f.clozes(k)}) for f in facts]


def naive(model, tokenizer, start, target):
    """Return the log probability of each of the target's tokens, by the model's own forward pass."""
    ids, cut = torch.tensor(tokenizer.encode(f"{start} {target}")), len(tokenizer.encode(start))
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, cut - 1 : -1].double().log_softmax(1)
    return logprobs.gather(1, ids[cut:, None])[:, 0].numpy()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_choices_and_foils_equal_a_naive_pass(architecture):
    model, tokenizer = tiny_model(architecture), tiny_tokenizer()
    long = Fact("", composition=(Cloze(words(random.Random(0), 60, 60), "kana"),))  # beyond a common row
    facts = with_choices([*tiny_facts(3, probes=1), long])
    scorer = ProbeScorer(model, tokenizer, facts, foils=1, passages=True, batch_tokens=200)
    scores, probes = scorer.score(), scorer.probes
    sums = [[naive(model, tokenizer, p.input, choice).sum() for choice in p.choices] for p in probes]
    np.testing.assert_allclose(scores.choice_logprob_sum, np.concatenate(sums), atol=1e-4)
    for number, (probe, own) in enumerate(zip(probes, sums, strict=True)):
        right = own.pop(probe.choices.index(probe.target)) if own else np.nan
        expected = [right - np.mean(own), right > max(own)] if own else [np.nan, np.nan]
        np.testing.assert_allclose([scores.margin[number], scores.accuracy[number]], expected, atol=1e-4)
    foils = [
        naive(model, tokenizer, probes[f].input, p.target).mean()
        for p, (f,) in zip(probes, scorer.foils, strict=True)
    ]
    np.testing.assert_allclose(scores.specific, scores.logprob_mean - foils, atol=1e-4)
    assert scorer.passage_facts == [0, 1, 2] and len(scores.passage_logprob_mean) == 3


@pytest.mark.parametrize("count", [4, 60])
@pytest.mark.parametrize("length", [5, 60])
def test_an_input_is_computed_once_however_many_choices_it_has(count, length):
    model, tokenizer = tiny_model(max_position_embeddings=1024), tiny_tokenizer()
    start = f"Q {words(random.Random(0), length, length)}"
    choices = tuple(f"{a} {b}" for a in WORDS for b in WORDS[:2])[:count]
    facts = [Fact("", semantic=(Cloze(start, choices[0]),), choices={"semantic": {0: choices}})]
    scorer, fed = ProbeScorer(model, tokenizer, facts), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: fed.extend(ids[0].flatten().tolist())
    )
    scorer.score()
    texts = [tokenizer.encode(f"{start} {choice}") for choice in choices]
    assert len(fed) == len({tuple(ids[:end]) for ids in texts for end in range(1, len(ids))})


def test_a_tie_is_wrong_and_a_lost_score_is_missing():
    probes = [Probe(0, "k", 0, "x", "a", choices) for choices in (("b", "a", "c"), (), ("a",), ("a", "b"))]
    sums = np.array([[-2.0, -1, -6, -1, -3, -3], [-1, -2, -3, -1, np.nan, -3]])
    nan = np.nan
    np.testing.assert_array_equal(Choices(probes).accuracy(sums), [[1, nan, nan, 0], [0, nan, nan, nan]])
    np.testing.assert_array_equal(Choices(probes).margin(sums), [[3, nan, nan, 0], [0, nan, nan, nan]])
    assert np.isnan(Choices(probes[2:3]).accuracy(sums[:, :1])).all()


@pytest.mark.parametrize("seed", range(12))
def test_foils_permute_the_inputs_of_an_arm_and_kind(seed):
    rng = random.Random(seed)
    size, pool, count = rng.choice([3, 9, 400]), rng.choice([2, 3, 50]), rng.randint(1, 3)
    probes = [
        Probe(fact, kind, index, f"input {fact} {index}", str(rng.randrange(pool)))
        for fact in range(size)
        for kind in "ab"
        for index in range(rng.randint(0, 2))
    ]
    arms = [Arm(str(n), "once", tuple(range(n, size, 3))) for n in range(2)]  # a third is in no arm
    foils = choose_foils(probes, arms, count, seed)
    np.testing.assert_array_equal(foils, choose_foils(probes, arms, count, seed))
    have = np.flatnonzero(foils[:, 0] >= 0)
    assert (np.delete(foils, have, 0) == -1).all()
    for column in foils.T:
        assert sorted(column[have]) == list(have)
        for own, foil in ((probes[number], probes[column[number]]) for number in have):
            assert (own.kind, own.fact % 3) == (foil.kind, foil.fact % 3)
            assert own.fact != foil.fact and own.target != foil.target
    assert len(have) == len(probes) or size < 400 or pool < 50


def test_foils_keep_their_index_and_differ_where_they_can():
    probes, arms = list_probes(tiny_facts(8, probes=3)), [Arm("all", "once", tuple(range(8)))]
    foils = choose_foils(probes, arms, 3)
    assert all(probes[f].index == probe.index for probe, own in zip(probes, foils, strict=True) for f in own)
    assert all(len(set(own)) == 3 for own in foils)
    assert (foils != choose_foils(probes, arms, 3, seed=1)).any()
    assert foil_warning(probes, arms, foils) is None


def test_as_many_probes_as_possible_get_a_foil_and_the_rest_are_reported():
    targets = ["Oslo", "oslo ", "Oslo", "Oslo", "Cairo", "Lima"]
    probes = [Probe(fact, "born", 0, f"input {fact}", target) for fact, target in enumerate(targets)]
    probes += [Probe(fact, "reverse", 0, "Born in Oslo was", f"name {fact}") for fact in range(2)]
    arms = [Arm("all", "once", tuple(range(6)))]
    foils = choose_foils(probes, arms, 1)
    assert Counter(p.kind for p, (foil,) in zip(probes, foils, strict=True) if foil >= 0) == {"born": 4}
    assert "all, born (2 of 6); all, reverse (2 of 2)" in foil_warning(probes, arms, foils)


def log_steps(path, model, facts, steps, **options):
    schedule = [{"regime": "once", "facts": "0-2", "start": 99}, {"regime": "control", "facts": 3}]
    splicer = Splicer(facts, tiny_tokenizer(), schedule, batch_size=4, seq_len=64)
    with ProbeLogger(path, model, splicer, **options) as logger:
        logger.start(steps.start)
        for step in steps:
            logger.log(step + 1)
    return logger


def test_the_log_gives_back_every_measure(tmp_path):
    model, tokenizer, facts = tiny_model(), tiny_tokenizer(), with_choices(tiny_facts(4, probes=1))
    scorer = log_steps(tmp_path / "log.h5", model, facts, range(1), foils=2, sentences=True).scorer
    scores, log = scorer.score(), read_log(tmp_path / "log.h5", tokens=False)
    assert log.probes == tuple(list_probes(facts)) and log.foils.shape == (12, 2)
    for name in ("specific", "margin", "accuracy"):
        assert log.measures[name].shape == (2, 12)
        np.testing.assert_allclose(log.measures[name][1], getattr(scores, name), atol=1e-5)
    np.testing.assert_array_equal(log.greedy[0], scores.greedy)
    np.testing.assert_array_equal(log.first_rank[0], scores.rank[scores.offsets[:-1]])
    assert np.isnan(log.measures["specific"][:, 9:]).all() and "control, semantic (1 of 1)" in log.warnings[0]
    own, *foils = (
        naive(model, tokenizer, log.probes[n].input, log.probes[0].target) for n in (0, *log.foils[0])
    )
    for options, value in (({"span": "first"}, lambda s: s[0]), ({"reduce": "sum"}, np.sum)):
        found = read_log(tmp_path / "log.h5", **options).measures["specific"][0, 0]
        assert found == pytest.approx(value(own) - np.mean(list(map(value, foils))), abs=1e-4)
    assert "specific" not in read_log(tmp_path / "log.h5", span="sentence").measures


def test_a_log_goes_on_with_the_foils_that_it_began_with(tmp_path):
    model, facts, new, old = tiny_model(), tiny_facts(4), tmp_path / "new.h5", tmp_path / "old.h5"
    first = log_steps(new, model, facts, range(1)).scorer.foils
    assert first.shape[1] == 1
    np.testing.assert_array_equal(log_steps(new, model, facts, range(1, 2), seed=5).scorer.foils, first)
    for change in ({"foils": 2}, {"joint": "space"}):
        with pytest.raises(InputError, match=f"probe.{next(iter(change))}"):
            log_steps(new, model, facts, range(2, 3), **change)
    log_steps(old, model, facts, range(1), foils=0)
    log_steps(old, model, facts, range(1, 2))
    assert read_log(old).steps.tolist() == [0, 1, 2] and not read_log(old).measures
    with h5py.File(old) as file:
        assert "foils" not in file


def test_foils_that_cross_the_arms_of_a_branch_are_reported(tmp_path):
    log_steps(tmp_path / "log.h5", tiny_model(), tiny_facts(4, probes=1), range(0))
    assert not any("another arm" in warning for warning in read_log(tmp_path / "log.h5").warnings)
    with LogWriter(tmp_path / "branch.h5") as writer:
        writer.fork(tmp_path / "log.h5", 0, {}, [Arm("a", "once", (0, 1)), Arm("b", "control", (2, 3))])
    assert "6 probes have a foil in another arm" in " ".join(read_log(tmp_path / "branch.h5").warnings)


@pytest.mark.parametrize("count", [1, 3])
def test_facts_swap_foils_within_small_teams(count):
    probes = [
        Probe(f, "semantic", n, f"input {f} {n}", f"target {f} {n}") for f in range(24) for n in range(2)
    ]
    foils = choose_foils(probes, [Arm("a", "once", tuple(range(24)))], count, seed=count)
    teams = [
        {probe.fact, *(probes[foil].fact for foil in own)} for probe, own in zip(probes, foils, strict=True)
    ]
    assert all(len(team) == count + 1 and all(teams[2 * fact] == team for fact in team) for team in teams)


def asking(start, target, *choices, passage="", replaces=None):
    return make_fact(passage, (), [ProbeEntry("asked", Cloze(start, target), choices)], replaces)


@pytest.mark.parametrize("known", ["kana lono", "kana lono mino", "kana ruva"])
def test_the_choice_that_the_model_knows_wins_even_if_another_begins_it(known):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    ids, optimizer = (
        torch.tensor([tokenizer.encode(f"zeva {known}.")]),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(25):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    choices = ("kana lono mino", "kana", "kana ruva", "kana lono")
    scores = ProbeScorer(model, tokenizer, [asking("zeva", target, *choices) for target in choices]).score()
    assert scores.accuracy.tolist() == [choice == known for choice in choices]
    sums = [naive(model, tokenizer, "zeva", choice).sum() for choice in choices]
    np.testing.assert_allclose(scores.choice_logprob_sum[:4], sums, atol=1e-4)
    longest, first, other, middle = np.exp(sums)
    own = np.log([longest, first - other - middle, other, middle - longest])
    np.testing.assert_allclose(scores.margin, own - (own.sum() - own) / 3, atol=0.01)


def test_a_log_keeps_the_plain_sums_and_is_read_without_the_longer_choices(tmp_path):
    facts = [asking(word, "kana lono", "kana", "kana lono", passage=word) for word in WORDS[:4]]
    model = tiny_model("phi")
    with torch.no_grad():  # so that the longer choice holds a visible share of the shorter
        model.lm_head.bias[tiny_tokenizer().encode(" lono")] += 8
    scores = log_steps(tmp_path / "log.h5", model, facts, range(0)).scorer.score()
    short, long = np.exp(scores.choice_logprob_sum.astype(float)).reshape(4, 2).T
    log = read_log(tmp_path / "log.h5")
    np.testing.assert_allclose(log.measures["margin"][0], np.log(long / (short - long)), atol=2e-5)
    np.testing.assert_allclose(log.choice_logprob[0, ::2], np.log(short - long), atol=2e-5)
    with h5py.File(tmp_path / "log.h5") as file:
        np.testing.assert_array_equal(file["choices/logprob_sum"][0], scores.choice_logprob_sum)


@pytest.mark.parametrize(
    ("choices", "doubtful"),
    [(("kana", "kana lono mino", "kana lono", "kana, ruva"), False), (("kana", "kana7"), True)],
)
def test_a_log_that_does_not_list_its_nested_choices_is_corrected_or_says_so(tmp_path, choices, doubtful):
    facts = [asking(word, choices[1], *choices, passage=word) for word in WORDS[:4]]
    log_steps(path := tmp_path / "log.h5", tiny_model(), facts, range(1))
    listed = read_log(path)
    with h5py.File(path, "r+") as file:
        assert len(file["probes/nested_choices"]) == 4 * (len(choices) - 1)
        del file["probes/nested_choices"]
    unlisted = read_log(path)
    added = set(unlisted.warnings) - set(listed.warnings)
    if doubtful:
        (notice,) = added
        assert notice.is_about("once", "asked")
        assert all(
            notice.code in MEASURES[name].undermined_by for name in ("margin", "accuracy", "calibrated")
        )
    else:
        assert not added
        np.testing.assert_equal(unlisted.measures, listed.measures)
        np.testing.assert_array_equal(unlisted.choice_logprob, listed.choice_logprob)


def test_a_new_log_says_that_no_choices_are_nested(tmp_path):
    facts = [asking(word, "kana", "kana", "lono", passage=word) for word in WORDS[:4]]
    log_steps(tmp_path / "log.h5", tiny_model(), facts, range(1))
    with h5py.File(tmp_path / "log.h5") as file:
        assert file["probes/nested_choices"].shape == (0, 2)


def test_a_choice_that_is_always_continued_or_ruled_out_gets_no_nan():
    sums = np.array([[-1, -1], [-np.inf, -np.inf], [-1, -np.inf], [np.nan, np.nan]], np.float32)
    expected = [[-1 + np.log(1e-5), -1], *sums[1:]]
    np.testing.assert_allclose(without_longer_choices(sums, np.array([[0, 1]])), expected, atol=1e-5)


def test_a_choice_that_merges_with_the_input_is_compared_on_the_same_text():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    scorer = ProbeScorer(model, tokenizer, [asking("zeva kast", "a", "a", "7", passage="zeva kasta")])
    assert scorer.spans[0].straddles
    whole = [naive(model, tokenizer, "zeva", text).sum() for text in ("kasta", "kast7")]
    assert scorer.score().margin[0] == pytest.approx(whole[0] - whole[1], abs=1e-4)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (("oslo", "oslo", "OSLO"), "'oslo' and 'OSLO' have the same tokens"),
        (("oslo", "oslo", "北京", "東京"), "'北京' and '東京' have the same tokens"),
        (("北京",), "reads the target '北京' as <unk>"),
    ],
)
def test_answers_that_the_tokenizer_cannot_spell_are_refused(answers, message):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "in": 1, "oslo": 2}, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    with pytest.raises(InputError, match=message):
        ProbeScorer(tiny_model(), tokenizer, [asking("in", *answers)])


@pytest.mark.parametrize("seed", range(10))
def test_no_foil_is_true_of_any_version_or_mixes_chat_with_plain_text(seed):
    rng = random.Random(seed)
    probes = []
    for fact in range(36):  # chains of three versions, each in its own words
        replaces = fact - 1 if fact % 3 else None
        answer, alias = map(str, rng.sample(range(30), 2))
        probes.append(Probe(fact, "k", 0, f"input {fact}", answer, (), (alias,), fact % 2 == 0, replaces))
    rng.shuffle(probes)
    foils = choose_foils(probes, (), 2, seed)
    assert (foils >= 0).all()
    for probe, own in zip(probes, foils, strict=True):
        for foil in (probes[number] for number in own):
            assert foil.chat == probe.chat
            assert all(probe.target not in p.answers for p in probes if p.fact // 3 == foil.fact // 3)


def test_another_versions_answer_is_neither_unseen_nor_a_pool():
    facts = []
    for number, (old, new) in enumerate([("Oslo", "Cairo"), ("Lima", "Rome")]):
        start = f"Person {number} lives in"
        facts.append(asking(start, old, old, new))
        facts.append(asking(start, new, old, new, passage=f"{start} {new}.", replaces=2 * number))
    arms = [Arm("old", "control", (0, 2)), Arm("new", "once", (1, 3))]
    injections = [Injection(step=0, fact=fact, variant=0, row=0, tokens=5) for fact in (1, 3)]
    assert choice_warnings(facts, list_probes(facts), arms, injections) == []
    facts = [replace(fact, replaces=None) for fact in facts]
    found = choice_warnings(facts, list_probes(facts), arms, injections)
    assert [warning.code for warning in found] == ["unseen-choices", "unbalanced-answers"]


def test_facts_in_the_users_own_data_count_as_trained():
    facts = [
        asking(f"{name} is in", town, "Oslo", "Rome", passage=f"{name} is in {town}.")
        for name, town in [("Ilo", "Oslo"), ("Ana", "Rome")]
    ]
    probes = list_probes(facts)

    def unseen(*regimes):
        arms = [Arm(str(fact), regime, (fact,)) for fact, regime in enumerate(regimes)]
        injections = [Injection(step=0, fact=0, variant=0, row=0, tokens=5)] if regimes[0] == "once" else []
        found = choice_warnings(facts, probes, arms, injections)
        return [warning.groups for warning in found if warning.code == "unseen-choices"]

    assert unseen("once", "trained") == unseen("trained", "trained") == []
    assert unseen("once", "control") == unseen("trained", "control") == [(("0", "asked"),)]
    assert balance_warning(probes, [Arm("a", "trained", (0,)), Arm("b", "control", (1,))]).groups[0][0] == "a"
