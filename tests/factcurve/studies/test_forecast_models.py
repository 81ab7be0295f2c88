"""The model side of the forecast study, against transformers' own passes and plain torch training."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from factcurve.studies.examples import Example
from factcurve.studies.forecast.answering import AnsweringModel, Judge, trainable
from factcurve.studies.forecast.config import FinetuneSettings, FixSettings, ForecasterSettings
from factcurve.studies.forecast.features import (
    cache_upstream,
    describe_fix,
    fixed_kernel,
    forecast_logits,
    worst_gaps,
)
from factcurve.studies.forecast.finetuned import draw_pairs, fit_finetuned
from factcurve.studies.forecast.fixing import Replay, fix_error, undone
from factcurve.studies.forecast.matrix import CorrectionTrials
from factcurve.studies.forecast.measures import measure
from factcurve_core.errors import InputError
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer, words

pytestmark = pytest.mark.slow


def make_model(kind):
    if kind not in ("t5", "bart"):
        return tiny_model(kind)
    shared = {
        "vocab_size": VOCABULARY,
        "d_model": 32,
        "eos_token_id": 0,
        "pad_token_id": 330,
        "decoder_start_token_id": 331,
    }
    torch.manual_seed(0)
    if kind == "t5":
        config = transformers.T5Config(d_kv=8, d_ff=64, num_layers=2, num_heads=4, **shared)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(init_std=0.2, **sizes, **shared)
    )
    model.final_logits_bias.normal_()
    return model.eval()


def some_examples(count, seed=0):
    rng = random.Random(seed)
    return [Example(words(rng, 2, 7), words(rng, 1, 3)) for _ in range(count)]


def own_logits(model, span):
    """One example, through the model's ordinary interface."""
    ids = torch.tensor([span.ids])
    if model.config.is_encoder_decoder:
        return model(input_ids=ids[:, : span.start], labels=ids[:, span.start :].contiguous()).logits[0]
    return model(ids).logits[0, span.start - 1 : -1]


def greedy(model, tokenizer, span, limit=12):
    reply = []
    while len(reply) < limit and 0 not in reply:
        fed = type(span)((*span.ids[: span.start], *reply, 0), span.start)
        reply.append(int(own_logits(model, fed)[-1].argmax()))
    return tokenizer.decode([token for token in reply if token]).strip().lower() if 0 in reply else None


@pytest.mark.parametrize("kind", ["t5", "bart", "gpt_neox"])
def test_batched_states_give_the_models_own_logits(kind):
    answerer = AnsweringModel(make_model(kind), tiny_tokenizer())
    spans = answerer.encode(some_examples(9))
    expected = torch.cat([own_logits(answerer.inner, span) for span in spans])
    torch.testing.assert_close(answerer.logits(answerer.states(spans)), expected, atol=1e-4, rtol=1e-4)


def test_a_prompt_cannot_end_the_encoders_input_early():
    with pytest.raises(InputError, match="ends the encoder's input"):
        AnsweringModel(make_model("t5"), tiny_tokenizer()).encode([Example("ka <|endoftext|> lo", "mi")])


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(
    ("kind", "weights"), [("t5", "head"), ("gemma2", "head"), ("t5", "all"), ("gpt2", "all")]
)
def test_a_fix_with_replay_equals_plain_training(kind, weights, optimizer):
    answerer = AnsweringModel(make_model(kind), tiny_tokenizer())
    base, naive = copy.deepcopy(answerer.inner), copy.deepcopy(answerer.inner)
    error, *upstream = answerer.encode(some_examples(5))
    settings = FixSettings(
        weights=weights, optimizer=optimizer, lr=0.1 if optimizer == "sgd" else 3e-3, steps=4
    )
    picks = {1: np.array([0, 2]), 3: np.array([3])}

    if weights == "head":  # all three heads are tied to the embeddings, which must not move
        naive.requires_grad_(False).lm_head.weight = torch.nn.Parameter(naive.lm_head.weight.clone())
    moving = [p for p in naive.parameters() if p.requires_grad]
    plain = (torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam)(moving, settings.lr)
    for step in range(settings.steps):
        loss = functional.cross_entropy(own_logits(naive, error), torch.tensor(error.target))
        if step in picks:
            p, q = (
                torch.cat([own_logits(m, upstream[n]) for n in picks[step]]).log_softmax(1)
                for m in (base, naive)
            )
            loss = loss + 2.5 * (p.exp() * (p - q)).sum(1).mean()
        plain.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(moving, 1.0)
        plain.step()

    with trainable(answerer, settings, 0):
        before = answerer.logits(answerer.states(upstream))
        with undone(answerer):
            fix_error(
                answerer,
                error,
                settings,
                Replay(picks, upstream, [answerer.states([s]) for s in upstream], 2.5),
            )
            found = answerer.head.finish_(answerer.logits(answerer.states(upstream)))
        assert torch.equal(answerer.logits(answerer.states(upstream)), before)
    expected, start = (torch.cat([own_logits(m, span) for span in upstream]) for m in (naive, base))
    assert (found - expected).norm() < 2e-3 * (expected - start).norm()


@pytest.mark.parametrize("kind", ["t5", "gpt2", "phi"])
@pytest.mark.parametrize(("weights", "optimizer"), [("head", "sgd"), ("head", "adam"), ("all", "sgd")])
def test_the_fixed_logit_forecast_is_exact_for_head_only_sgd_and_only_then(kind, weights, optimizer):
    answerer = AnsweringModel(make_model(kind), tiny_tokenizer())
    error, *examples = some_examples(12)
    settings = FixSettings(weights=weights, optimizer=optimizer, lr=0.2, steps=5)
    spans = answerer.encode(examples)
    with trainable(answerer, settings, 0):
        upstream = cache_upstream(
            answerer.states(spans), [s.target for s in spans], answerer.base_logits, VOCABULARY
        )
        trials = CorrectionTrials(answerer, settings, examples, spans)
        tried = trials.try_fix(error, verify=False)
        trials.correct(error)
        after = answerer.logits(answerer.states(spans))
    fix = describe_fix(
        upstream, torch.tensor(tried["states"]), torch.tensor(tried["change"]), (), answerer.base_logits
    )
    forecast = forecast_logits(upstream, fix, fixed_kernel(upstream, fix))
    true = after.gather(1, upstream.columns[upstream.kept])
    miss = (forecast - true).norm() / (true - upstream.logits).norm()
    assert miss < 1e-4 if (weights, optimizer) == ("head", "sgd") else miss > 0.05


def test_the_errors_own_tokens_are_rivals_beyond_the_top_k():
    """Token 3 is the last choice of the upstream example, and the fix lifts it to the first."""
    weight = torch.tensor([[5.0], [4.0], [3.0], [0.0]])

    def base_logits(states, tokens=slice(None)):
        return states @ weight[tokens].T

    upstream = cache_upstream(torch.ones(1, 1), [[0]], base_logits, top_k=2)
    for answer, gap in (((), -1), ((3,), 2), ((0,), -1)):
        fix = describe_fix(upstream, torch.ones(1, 1), torch.tensor([[0.0, 0, 0, 7]]), answer, base_logits)
        assert worst_gaps(forecast_logits(upstream, fix, fixed_kernel(upstream, fix)), upstream.owners) == gap


@pytest.mark.parametrize("kind", ["t5", "gpt_neox"])
def test_the_judge_agrees_with_greedy_decoding(kind):
    answerer = AnsweringModel(make_model(kind), tiny_tokenizer())
    taught = some_examples(8)
    optimizer = torch.optim.Adam(answerer.inner.parameters(), 1e-2)
    spans = answerer.encode(taught[:5])
    targets = torch.tensor([token for span in spans for token in span.target])
    for _ in range(60):
        optimizer.zero_grad()
        functional.cross_entropy(answerer.head.module(answerer.traced_states(spans)), targets).backward()
        optimizer.step()
    # The model's answer is the first, an alias, the first in another case, or only the start of the right one.
    asked = [
        *taught,
        *(Example(e.prompt, "zevith", (e.answer,)) for e in taught),
        *(Example(e.prompt, e.answer.upper()) for e in taught),
        *(Example(e.prompt, f"{e.answer} kano") for e in taught),
    ]
    spans = answerer.encode(asked)
    with torch.no_grad():
        replies = [greedy(answerer.inner, answerer.tokenizer, span) for span in spans[:8]] * 4
    expected = [
        reply in {a.lower() for a in (e.answer, *e.aliases)} for reply, e in zip(replies, asked, strict=True)
    ]
    assert 9 <= sum(expected) < 24
    for cache in (False, True):
        judge = Judge(answerer, asked, spans, cache)
        assert judge().tolist() == expected
        assert all(
            answerer.tokenizer.decode(span.target[:-1]).strip() == replies[n]
            for n, span in judge.replies.items()
        )


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_lora_fixes_start_alike_and_leave_the_model_as_it_was(kind):
    pytest.importorskip("peft")
    answerer = AnsweringModel(make_model(kind), tiny_tokenizer())
    weights = copy.deepcopy(answerer.inner.state_dict())
    first, second, *examples = some_examples(4)
    settings = FixSettings(weights="lora", lr=1e-2, steps=3)
    with trainable(answerer, settings, 0):
        assert all("lora" in name for name, p in answerer.model.named_parameters() if p.requires_grad)
        trials = CorrectionTrials(answerer, settings, examples, answerer.encode(examples))
        changes = [trials.try_fix(error)["change"] for error in (first, second, first)]
    assert np.abs(changes[0]).max() > 0.1 and np.array_equal(changes[0], changes[2])
    torch.testing.assert_close(answerer.inner.state_dict(), weights, atol=0, rtol=0)


def finetune(model, upstream, errors, truth, **own):
    spare = AnsweringModel(copy.deepcopy(model), tiny_tokenizer())
    spans = spare.encode(upstream), spare.encode(errors)
    return fit_finetuned(spare, *spans, truth, ForecasterSettings(), FinetuneSettings(**own), seed=0)


def test_a_pair_is_one_broken_and_one_unbroken_example_of_an_evenly_drawn_error():
    truth = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 1]], bool)
    errors, (broken, unbroken) = draw_pairs(truth, 1000, np.random.default_rng(0))
    assert truth[errors, broken].all() and not truth[errors, unbroken].any()
    assert np.bincount(errors) / 1000 == pytest.approx([0, 0.5, 0, 0.5], abs=0.05)


@pytest.mark.parametrize("kind", ["bart", "gpt_neox"])
def test_finetuned_scores_follow_their_formula_on_the_models_own_last_state(kind):
    model, upstream, (new, *errors) = make_model(kind), some_examples(5), some_examples(4, seed=1)
    truth = np.array([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]], bool)
    found = finetune(model, upstream, errors, truth, steps=1, lr=1e-3, width=6)
    spare = AnsweringModel(copy.deepcopy(model), tiny_tokenizer())
    weights = {name: torch.tensor(value) for name, value in found.weights.items()}
    prefix = "model.inner." if kind == "bart" else "model."
    trained = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
    # Adam's first step moves a weight by its learning rate.
    moved = max((w - model.get_parameter(name)).abs().max().item() for name, w in trained.items())
    assert moved == pytest.approx(1e-3, rel=0.01)
    model.load_state_dict(trained, strict=False)

    def h(example):
        span = spare.encode([example])[0]
        ids = torch.tensor([span.ids])
        if kind == "bart":
            asked = {"input_ids": ids[:, : span.start], "labels": ids[:, span.start :].contiguous()}
            state = model(**asked, output_hidden_states=True).decoder_hidden_states[-1][0, -1]
        else:
            state = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1][0, -1]
        hidden = (weights["layers.0.weight"] @ state + weights["layers.0.bias"]).relu()
        return weights["layers.2.weight"] @ hidden + weights["layers.2.bias"]

    expected = [(h(new) * h(e)).mean().item() for e in upstream] + np.log([3 / 2, 2 / 3, 1 / 4, 1 / 4, 1 / 4])
    np.testing.assert_allclose(found.scorer(spare)(spare.encode([new]))[0], expected, rtol=1e-3, atol=1e-3)


def test_the_finetuned_representation_finds_topics_that_only_the_prompts_show():
    def examples(count, seed):
        topics = enumerate(some_examples(count, seed))
        return [Example(f"{e.prompt} {('kano', 'mi')[n % 2]}", "lo") for n, e in topics]

    model, upstream, errors = make_model("gpt_neox"), examples(20, 0), examples(70, 1)
    truth = np.arange(70)[:, None] % 2 == np.arange(20) % 2
    found = finetune(model, upstream, errors[:60], truth[:60], steps=100, lr=1e-4, width=16)
    spare = AnsweringModel(model, tiny_tokenizer())
    scores = found.scorer(spare)(spare.encode(errors[60:]))
    assert measure(scores >= found.cut, truth[60:])["f1"] > 0.9  # flagging everything gives 0.67


def test_finetuning_needs_a_correction_that_spares_something():
    with pytest.raises(InputError, match="no pairs to learn from"):
        finetune(make_model("gpt_neox"), some_examples(2), some_examples(2), np.array([[1, 1], [0, 0]], bool))
