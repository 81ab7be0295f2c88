import copy
import random

import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from fictional_knowledge import Cloze, Fact, InputError
from fictional_knowledge.schema import list_probes
from probes import ProbeScorer
from probes.scoring import forward
from probes.scoring.packing import ROW_WIDTH, make_batches
from probes.scoring.spans import TokenSpan, find_spans
from tests.tiny import ARCHITECTURES, EOS, tiny_facts, tiny_model, tiny_tokenizer, words


def naive(model, tokenizer, facts, prefix=()):
    """One probe at a time through the model's own forward pass; the target is what follows the input's tokens."""
    for probe in list_probes(facts):
        ids = [*prefix, *tokenizer.encode(f"{probe.input} {probe.target}", add_special_tokens=False)]
        start = len(prefix) + len(tokenizer.encode(probe.input, add_special_tokens=False))
        with torch.no_grad():
            logits = model(torch.tensor([ids], device=model.device)).logits[0, start - 1 : -1].double().cpu()
        yield logits, torch.tensor(ids[start:])[:, None]


def assert_scores_are_naive(scores, model, tokenizer, facts, prefix=(), atol=1e-4):
    pairs = list(naive(model, tokenizer, facts, prefix))
    logits, targets = (torch.cat(part) for part in zip(*pairs, strict=True))
    own = logits.gather(1, targets)
    np.testing.assert_allclose(scores.logit, own[:, 0], atol=atol)
    np.testing.assert_allclose(scores.logprob, logits.log_softmax(1).gather(1, targets)[:, 0], atol=atol)
    assert (scores.rank >= 1 + (logits > own + atol).sum(1).numpy()).all()
    assert (scores.rank <= (logits > own - atol).sum(1).numpy()).all()
    sums = [part.log_softmax(1).gather(1, wanted).sum() for part, wanted in pairs]
    np.testing.assert_allclose(scores.logprob_sum, sums, atol=atol)
    np.testing.assert_allclose(scores.logprob_mean * [len(wanted) for _, wanted in pairs], sums, atol=atol)


def mixed_facts():
    long = Cloze(words(random.Random(0), 70, 70), "kana")  # too long for a packed row
    return [*tiny_facts(5), Fact("kana lono", composition=(long, long))]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scores_equal_a_naive_forward_pass(architecture):
    model, tokenizer, facts = tiny_model(architecture), tiny_tokenizer(), mixed_facts()
    scorer = ProbeScorer(model, tokenizer, facts, batch_tokens=200)
    assert scorer.route == ("padded" if architecture == "bloom" else "packed")
    assert_scores_are_naive(scorer.score(), model, tokenizer, facts)


def test_a_long_start_that_probes_share_is_computed_once():
    model, tokenizer, rng = tiny_model(), tiny_tokenizer(), random.Random(0)
    passage = words(rng, 110, 110)
    facts = [Fact("", semantic=tuple(Cloze(f"{passage} {words(rng, 1, 4)}", "kana lono") for _ in range(6)))]
    scorer, fed = ProbeScorer(model, tokenizer, facts), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel())):
        scores = scorer.score()
    assert ROW_WIDTH < len(tokenizer.encode(passage)) < sum(fed) < 2 * len(tokenizer.encode(passage))
    assert_scores_are_naive(scores, model, tokenizer, facts)


def test_a_vocabulary_of_several_tiles_and_top_k():
    model, tokenizer, facts = tiny_model(vocab_size=4100), tiny_tokenizer(), tiny_facts(2)
    scores = ProbeScorer(model, tokenizer, facts, top_k=5).score()
    assert_scores_are_naive(scores, model, tokenizer, facts)
    best = torch.cat([logits for logits, _ in naive(model, tokenizer, facts)]).log_softmax(1).topk(5)
    np.testing.assert_array_equal(scores.top_ids, best.indices)
    np.testing.assert_allclose(scores.top_logprob, best.values, atol=1e-4)


@pytest.mark.parametrize("route", ["packed", "model"])
def test_logits_that_lie_far_apart_or_far_from_zero(route):
    model, tokenizer, facts = tiny_model("phi", vocab_size=4100), tiny_tokenizer(), tiny_facts(2)
    head = model.get_output_embeddings()
    with torch.no_grad():
        head.weight.mul_(25)
        head.bias.add_(1000)
    if route == "model":
        head.register_forward_hook(lambda _module, _inputs, logits: logits + 1)
    scorer = ProbeScorer(model, tokenizer, facts, top_k=2)
    scores = scorer.score()
    assert scorer.route == route and scores.logprob.min() < -100 < -80 < scores.logprob.max()
    assert_scores_are_naive(scores, model, tokenizer, facts, atol=2e-3)
    best = torch.cat([logits for logits, _ in naive(model, tokenizer, facts)]).log_softmax(1).topk(2)
    np.testing.assert_allclose(scores.top_logprob, best.values, atol=2e-3)


def test_a_certain_token_has_rank_one_and_one_that_is_ruled_out_has_no_probability():
    model, tokenizer = tiny_model("phi"), tiny_tokenizer()
    facts = [Fact("x", semantic=(Cloze("kana", "lono"), Cloze("kana", "mino")))]
    (certain, *_), (excluded, *_) = (span.target for span in find_spans(tokenizer, list_probes(facts)))
    with torch.no_grad():
        model.lm_head.bias[certain], model.lm_head.bias[excluded] = 3000, -torch.inf
    scores = ProbeScorer(model, tokenizer, facts).score()
    assert scores.logprob[scores.offsets[:2]].tolist() == [0, -np.inf]
    assert scores.rank[scores.offsets[:2]].tolist() == [1, model.config.vocab_size]


def test_an_unknown_step_after_the_head_falls_back_to_the_models_logits():
    model, tokenizer, facts = tiny_model(), tiny_tokenizer(), tiny_facts(2)
    model.get_output_embeddings().register_forward_hook(lambda _module, _inputs, logits: logits.clamp(max=50))
    scorer = ProbeScorer(model, tokenizer, facts)
    assert scorer.route == "model"  # although no logit is near 50 yet
    assert_scores_are_naive(scorer.score(), model, tokenizer, facts)


@pytest.mark.parametrize("ignored", ["attention_mask", "position_ids"])
def test_a_model_that_ignores_our_inputs_is_not_packed(ignored):
    model, tokenizer, facts = tiny_model("llama"), tiny_tokenizer(), tiny_facts(4)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {ignored: None}), with_kwargs=True
    )
    scorer = ProbeScorer(model, tokenizer, facts)
    assert scorer.route == "padded"
    assert_scores_are_naive(scorer.score(), model, tokenizer, facts)


def test_a_compiled_block_is_scored_eagerly_and_still_trains_compiled():
    model, tokenizer, facts, graphs = tiny_model(), tiny_tokenizer(), tiny_facts(2), []
    scorer = ProbeScorer(model, tokenizer, facts)
    expected = scorer.score().logprob
    model.gpt_neox.layers[0].compile(
        backend=lambda graph, _inputs: graphs.append(graph.code) or graph.forward
    )
    np.testing.assert_allclose(scorer.score().logprob, expected, atol=1e-4)
    assert not graphs
    model(torch.tensor([[1, 2, 3]]), use_cache=False)
    assert graphs


def test_the_last_mlp_runs_only_where_it_is_read():
    model = tiny_model()
    scorer = ProbeScorer(model, tiny_tokenizer(), tiny_facts())
    seen = []
    forward._last_mlp(model).act.register_forward_hook(
        lambda _module, _inputs, out: seen.append(out.shape[1])
    )
    targets = sum(scorer.score().tokens)
    assert seen == [-(-targets // 16) * 16]  # one batch, with its reads rounded up


def test_scores_follow_the_weights_and_leave_the_model_as_it_was():
    model, tokenizer, facts = tiny_model("gpt2").train(), tiny_tokenizer(), tiny_facts(2)
    model.transformer.drop.eval()
    scorer = ProbeScorer(model, tokenizer, facts)
    first = scorer.score()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    second = scorer.score()
    assert modes == [module.training for module in model.modules()]
    assert torch.equal(state, torch.get_rng_state())
    assert not any("forward" in vars(module) for module in model.modules())
    assert not np.allclose(first.logprob, second.logprob)
    assert_scores_are_naive(second, model.eval(), tokenizer, facts)


def test_sentence_and_passage_scores_equal_the_models_loss():
    model, tokenizer, facts = tiny_model(), tiny_tokenizer(), tiny_facts(3)
    scores = ProbeScorer(model, tokenizer, facts, sentences=True, passages=True).score()

    def logprob(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return -model(ids, labels=ids).loss.item()

    np.testing.assert_allclose(
        scores.sentence_logprob_mean, [logprob(p.text) for p in list_probes(facts)], atol=1e-4
    )
    np.testing.assert_allclose(scores.passage_logprob_mean, [logprob(f.passage) for f in facts], atol=1e-4)
    assert_scores_are_naive(scores, model, tokenizer, facts)


@pytest.mark.parametrize(
    ("template", "setting", "prefix"),
    [
        (None, None, []),
        (None, True, [0]),
        (f"{EOS} $A {EOS}", None, [0]),
        (f"{EOS} $A", False, []),
        (f"$A {EOS}", None, []),
    ],
)
def test_start_token(template, setting, prefix):
    model, tokenizer, facts = tiny_model(), tiny_tokenizer(), tiny_facts(1)
    if template:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[(EOS, 0)]
        )
    scores = ProbeScorer(model, tokenizer, facts, start_token=setting).score()
    assert_scores_are_naive(scores, model, tokenizer, facts, prefix)


def test_a_token_that_spans_input_and_target_is_scored_and_reported():
    backend = Tokenizer(models.WordLevel({"in": 0, " New York": 1, " City": 2, " New": 3, "?": 4}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" New York| ?\w+"), "isolated")
    facts = [Fact("x", memorization=(Cloze("in New", "York City"), Cloze("in New York", "City")))]
    spans = find_spans(PreTrainedTokenizerFast(tokenizer_object=backend), list_probes(facts))
    assert spans == [TokenSpan((0, 1, 2), 1, straddles=True), TokenSpan((0, 1, 2), 2, straddles=False)]


@pytest.mark.parametrize(
    ("cloze", "settings", "message"),
    [
        (Cloze("", "kana"), {}, "fact 0, semantic probe 0: the input has no token"),
        (Cloze("kana", " "), {}, "the target has no token"),
        (Cloze("kana " * 300, "lono"), {}, "but the model reads 256"),
        (Cloze("kana", "lono"), {"vocab_size": 64}, "beyond the model's vocabulary of 64"),
    ],
)
def test_probes_that_cannot_be_scored_are_refused(cloze, settings, message):
    with pytest.raises(InputError, match=message):
        ProbeScorer(tiny_model(**settings), tiny_tokenizer(), [Fact("x", semantic=(cloze,))])


@pytest.mark.parametrize("seed", range(20))
def test_every_read_position_sees_exactly_its_own_prefix(seed):
    rng = random.Random(seed)
    sequences = [tuple(rng.choices(range(1, 4), k=rng.choice([2, 3, 9, 40, 97, 130]))) for _ in range(40)]
    spans = [TokenSpan(ids, rng.randrange(1, len(ids))) for ids in sequences]
    expected = [span.ids[: place + 1] for span in spans for place in range(span.start, len(span.ids))]
    seen = {}
    for batch in make_batches(spans, rng.choice([1, 300, 5000]), ROW_WIDTH):
        inputs, width = batch.model_inputs(torch.float32), batch.input_ids.shape[1]
        for read, target, slot in zip(
            batch.reads.tolist(), batch.targets.tolist(), batch.slots.tolist(), strict=True
        ):
            row, place = divmod(read, width)
            visible = inputs["attention_mask"][row, 0, place] == 0 if inputs else torch.arange(width) <= place
            seen[slot] = (*batch.input_ids[row, visible].tolist(), target)
            assert not inputs or inputs["position_ids"][row, visible].tolist() == list(range(visible.sum()))
    assert seen == dict(enumerate(expected))


def test_bf16_keeps_a_float32_head_and_stays_close():
    model, tokenizer, facts = tiny_model("llama"), tiny_tokenizer(), tiny_facts(2)
    exact = ProbeScorer(model, tokenizer, facts).score()
    cached = []  # autocast's cache would hold a second copy of the weights
    model.model.register_forward_hook(lambda *_: cached.append(torch.is_autocast_cache_enabled()))
    rough = ProbeScorer(model, tokenizer, facts, autocast=torch.bfloat16).score()
    assert cached and not any(cached)
    assert 0 < np.abs(rough.logprob - exact.logprob).mean() < 0.05
    assert (torch.from_numpy(rough.logit).bfloat16().float().numpy() != rough.logit).any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_scores_equal_a_naive_forward_pass():
    model, tokenizer, facts = tiny_model("olmo2").cuda(), tiny_tokenizer(), mixed_facts()
    scorer = ProbeScorer(model, tokenizer, facts)
    assert_scores_are_naive(scorer.score(), model, tokenizer, facts, atol=1e-3)
    assert all(batch.input_ids.is_cuda for batch in scorer._pass._batches)
    rough = ProbeScorer(model, tokenizer, facts, autocast=torch.bfloat16).score()
    assert np.abs(rough.logprob - scorer.score().logprob).mean() < 0.1


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_do_not_shift_the_scores(method):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, tokenizer = peft.get_peft_model(tiny_model("llama"), config).eval(), tiny_tokenizer()
    scorer = ProbeScorer(model, tokenizer, tiny_facts(2))
    for span, found in zip(scorer.spans, scorer.score().logprob_mean, strict=True):
        labels = torch.tensor([[-100] * span.start + list(span.target)])
        assert found == pytest.approx(-model(torch.tensor([span.ids]), labels=labels).loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits[:, -1:],
        lambda logits: logits[:, -1],
        lambda logits: torch.cat([logits, logits[:, -1:]], 1),  # a virtual token at the end
        lambda logits: torch.cat([0 * logits[:, :1], logits[:, :-1]], 1),
        lambda logits: logits + logits.mean(1, keepdim=True),  # as if attention were not causal
    ],
)
def test_logits_that_do_not_line_up_are_refused(change):
    model = tiny_model()
    model.register_forward_hook(lambda _module, _inputs, output: change(output.logits))
    with pytest.raises(InputError, match="needs a causal language model"):
        ProbeScorer(model, tiny_tokenizer(), tiny_facts(1))


@pytest.mark.parametrize("training", [False, True])
def test_rwkv_keeps_its_weights(training):
    model = tiny_model("rwkv", attention_hidden_size=32, rescale_every=1).train(training)
    tokenizer, facts, untouched = tiny_tokenizer(), tiny_facts(1), copy.deepcopy(model)
    scores = ProbeScorer(model, tokenizer, facts).score()
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert_scores_are_naive(scores, untouched.train(), tokenizer, facts)


def test_a_model_that_writes_to_its_weights_is_refused():
    model = tiny_model()
    model.get_input_embeddings().max_norm = 0.1
    with pytest.raises(InputError, match=r"changes its weight gpt_neox\.embed_in"):
        ProbeScorer(model, tiny_tokenizer(), tiny_facts(1))


def test_the_soft_cap_on_attention_is_kept_under_sdpa():
    model, tokenizer, facts = (
        tiny_model("gemma2", attn_logit_softcapping=0.1),
        tiny_tokenizer(),
        tiny_facts(2),
    )
    model.config._attn_implementation = "sdpa"
    scores = ProbeScorer(model, tokenizer, facts).score()
    assert model.config._attn_implementation == "sdpa"
    model.config._attn_implementation = "eager"
    assert_scores_are_naive(scores, model, tokenizer, facts)


@pytest.mark.parametrize("offloaded", [["lm_head"], ["model.embed_tokens"], ["model.layers"], None])
def test_a_model_with_offloaded_weights_is_scored(tmp_path, offloaded):
    accelerate = pytest.importorskip("accelerate")
    model, tokenizer, facts = tiny_model("llama"), tiny_tokenizer(), tiny_facts(1)
    if offloaded:
        parts = ("model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head")
        places = {part: "disk" if part in offloaded else "cpu" for part in parts}
        spread = accelerate.dispatch_model(copy.deepcopy(model), places, offload_dir=tmp_path)
    else:
        spread = accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu"))
    assert_scores_are_naive(ProbeScorer(spread, tokenizer, facts).score(), model, tokenizer, facts)


def test_a_model_without_values_is_refused():
    with pytest.raises(InputError, match="meta device"):
        ProbeScorer(tiny_model().to("meta"), tiny_tokenizer(), tiny_facts(1))
