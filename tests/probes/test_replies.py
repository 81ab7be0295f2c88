import copy
import random

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from torch import nn

from fictional_knowledge import Cloze, Fact
from fictional_knowledge.schema import ProbeEntry, make_fact
from probes import ProbeScorer, Replier
from probes.answers import gives_answer, judge_replies
from probes.decoding import NO_TOKEN, GreedyDecoder, likeliest_tokens
from probes.scoring.head import Head
from tests.tiny import EOS, VOCABULARY, tiny_facts, tiny_model, tiny_tokenizer

MODELS = {  # the settings, and whether the model has a cache whose rows can be chosen
    "gpt_neox": ({}, True),
    "gpt2": ({}, True),
    "phi": ({}, True),
    "bloom": ({}, True),
    "gemma2": ({"sliding_window": 5}, True),
    "mistral": ({"num_key_value_heads": 2, "sliding_window": 4}, True),
    "mamba": ({"state_size": 4}, True),
    "lfm2": ({"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, True),
    "rwkv": ({"attention_hidden_size": 32, "context_length": 64}, False),
}


def some_prompts():
    """Of many lengths. Some are equal, some start alike, and one is the start of another."""
    rng = random.Random(0)
    prompts = [[rng.randrange(1, VOCABULARY) for _ in range(length)] for length in (1, 3, 3, 8, 13)]
    return [*prompts, prompts[3], prompts[4][:6], [*prompts[4][:9], 5]]


def generated(model, prompt, limit, ends=(0,)):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": limit, "eos_token_id": list(ends), "pad_token_id": 0, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def assert_decodes_as_generate(model, decoder, prompts=None):
    prompts, ends = prompts or some_prompts(), range(0, VOCABULARY, 7)
    limits = [3 + number % 4 for number in range(len(prompts))]
    expected = [generated(model, *request, ends) for request in zip(prompts, limits, strict=True)]
    assert decoder.decode(prompts, limits, lambda _, reply: reply[-1] in ends) == expected


@pytest.mark.parametrize("architecture", MODELS)
def test_decoding_equals_generate(architecture):
    settings, has_cache = MODELS[architecture]
    model = tiny_model(architecture, **settings)
    decoder = GreedyDecoder(model)
    assert decoder.uses_cache == has_cache
    assert_decodes_as_generate(model, decoder)


def test_small_batches_and_a_long_shared_start_change_nothing():
    model = tiny_model("llama")
    assert_decodes_as_generate(model, GreedyDecoder(model, batch_tokens=30))
    assert_decodes_as_generate(model, GreedyDecoder(model), [[*range(1, 30), *p] for p in some_prompts()])


@pytest.mark.parametrize("modules", [["q_proj"], ["q_proj", "lm_head"]])
def test_decoding_with_an_adapter(modules):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=modules, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    assert_decodes_as_generate(model, GreedyDecoder(model))


def test_a_plain_module_is_decoded_too():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model()

        def forward(self, ids):
            return self.inner(ids).logits

    model = Plain()
    assert_decodes_as_generate(model.inner, GreedyDecoder(model))


def test_equal_prompts_share_a_row_and_finished_ones_leave():
    model, fed = tiny_model(), []
    decoder = GreedyDecoder(model)
    model.register_forward_pre_hook(lambda _, inputs: fed.append(tuple(inputs[0].shape)))
    decoder.decode([[1, 2, 3], [4, 5, 6]] * 50, [2, 4] * 50, lambda *_: False)
    assert fed == [(2, 3), (2, 1), (1, 1), (1, 1)]


@pytest.mark.parametrize("vocabulary", [5, 64, 1100, 2500])
def test_the_likeliest_token_is_the_argmax(vocabulary):
    torch.manual_seed(vocabulary)
    layer, hidden = nn.Linear(8, vocabulary), torch.randn(200, 8)
    hidden[0], hidden[1] = torch.nan, layer.weight.data[-1] * 100
    with torch.no_grad():
        assert likeliest_tokens(Head(layer), hidden) == [NO_TOKEN, *layer(hidden)[1:].argmax(1).tolist()]


def test_replies_are_generates_text_and_leave_the_model_alone():
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer()
    scorer = ProbeScorer(model, tokenizer, tiny_facts(2), start_token=True)
    expected = []
    for probe in scorer.probes:
        text = tokenizer.decode(generated(model, [0, *tokenizer.encode(probe.input)], 6), True)
        expected.append(text.strip().split("\n")[0].strip())
    model.train().transformer.h[0].eval()
    modes, weights = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    assert Replier(scorer, tokenizer, 6).reply().texts[0].tolist() == expected
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


class Reciter(nn.Module):
    """Goes on with whichever of its texts it is given the start of."""

    def __init__(self, tokenizer, texts):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
        sequences = [tokenizer.encode(text) for text in texts]
        self.following = {tuple(ids[:n]): ids[n] for ids in sequences for n in range(len(ids))}

    def forward(self, ids):
        tokens = [
            [self.following.get(tuple(row[: n + 1]), 0) for n in range(len(row))] for row in ids.tolist()
        ]
        return nn.functional.one_hot(torch.tensor(tokens), VOCABULARY).float()


def replies_of(model, tokenizer, facts, max_tokens=None):
    scorer = ProbeScorer(model, tokenizer, facts)
    replies = Replier(scorer, tokenizer, max_tokens).reply()
    return replies, judge_replies(replies, scorer.probes)[0]


def test_where_a_reply_ends_and_what_it_can_answer():
    tokenizer, long = tiny_tokenizer(), " ".join(["kana lovo"] * 12)
    cases = [  # the target, what the model goes on with, and the reply
        ("kana", " kana\nlovo", "kana"),
        ("kana", "\n \nkana.\nlovo", "kana."),
        ("kana", f" lovo{EOS} kana", "lovo"),
        ("kana", " kana~ lovo", "kana"),  # the model's own second end token
        (long, f" {long}\n", long),
        ("kana\nlovo", " kana\nlovo", "kana"),
        ("3", "\n\n\n\n 3.5\n", "3.5"),
    ]
    model = Reciter(tokenizer, [f"{number}:{case[1]}" for number, case in enumerate(cases)])
    model.generation_config = transformers.GenerationConfig(eos_token_id=tokenizer.encode("~"))
    facts = [Fact("", memorization=(Cloze(f"{number}:", case[0]),)) for number, case in enumerate(cases)]
    replies, right = replies_of(model, tokenizer, facts)
    assert replies.texts[0].tolist() == [case[2] for case in cases] and not replies.cut.any()
    np.testing.assert_array_equal(right, [1, 1, 0, 1, 1, np.nan, 0])

    replies, right = replies_of(model, tokenizer, facts, max_tokens=6)
    assert (replies.texts[0, 6], replies.cut[0, 6], right[6]) == ("3", True, 0)
    assert replies.cut[0, 4] and np.isnan(right[4])

    aliased = make_fact("", (), [ProbeEntry("memorization", Cloze("4:", "kana zeva"), aliases=(long,))])
    assert replies_of(model, tokenizer, [aliased])[1].tolist() == [1]


def test_a_token_that_spans_input_and_target_is_no_wrong_reply():
    vocabulary = {token: number for number, token in enumerate([EOS, "生", "于", "北", "京", "于北"])}
    backend = Tokenizer(models.BPE(vocabulary, [("于", "北")]))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)
    facts = [Fact("生于北京", memorization=(Cloze("生于", "北京"),))]
    replies, right = replies_of(Reciter(tokenizer, ["生于北京"]), tokenizer, facts)
    assert (replies.texts[0, 0], right[0]) == ("北京", 1)


def test_a_reply_stays_within_the_context():
    model, tokenizer = tiny_model("gpt2", max_position_embeddings=8), tiny_tokenizer()
    facts = [Fact("", memorization=(Cloze("12345", "kana"),))]
    replies, _ = replies_of(model, tokenizer, facts)
    assert replies.texts[0, 0] == tokenizer.decode(generated(model, tokenizer.encode("12345"), 4)).strip()


RIGHT = [
    ("Oslo, in Norway", "oslo"),
    ('the "Hague".', "The Hague"),
    ("St Louis", "St. Louis"),
    ("the U.S.A. in 1990", "USA"),
    ("Lord of the Rings", "Lord of Rings"),
    ("a cook", "cook"),
    ("vitamin A is", "Vitamin A"),
    ("A B C", "A B"),
    ("STRASSE", "Straße"),
    ("3. Then", "3"),
    ("3.5 km", "3.5"),
    ("1,000 people", "1000"),
    ("1990-05-03", "1990"),
    ("−3 degrees", "-3"),
    ("$40.", "40"),
    ("C++ and Java", "C++"),
    ("北京市，他在那里", "北京"),
    ("１９９０年", "1990"),
    ("パリです", "パリ"),
    ("서울에서", "서울"),
    ("กรุงเทพมหานคร", "กรุงเทพ"),
    ("दिल्ली में", "दिल्ली"),
    ("+ is the sign", "+"),
]
WRONG = [
    ("Bergen or Oslo", "Oslo"),
    ("Oslonia", "Oslo"),
    ("New", "New York"),
    ("", "Oslo"),
    ("the", "Oslo"),
    ("vitamin C", "Vitamin A"),
    ("A, B or C", "B"),
    ("3.5", "3"),
    ("3", "3.5"),
    ("3 5", "3.5"),
    ("3,000", "3"),
    ("3:30", "3"),
    ("-3", "3"),
    ("1990s", "1990"),
    ("C++", "C"),
    ("C", "C#"),
    ("南京", "北京"),
    ("三十个", "三"),
    ("パリス", "パリ"),
    ("ป่า", "ป้า"),
    ("काम", "कीम"),
    ("- is the sign", "+"),
]


def test_which_replies_give_the_answer():
    assert [case for case in RIGHT if not gives_answer(case[0], ["something else", case[1]])] == []
    assert [case for case in WRONG if gives_answer(case[0], [case[1]])] == []


def test_cutting_a_wrong_reply_off_never_makes_it_right():
    for reply, answer in [*WRONG, ("U.S.A. today", "US")]:
        for length in range(len(reply) + 1):
            assert not gives_answer(reply[:length], [answer], cut=True), (reply[:length], answer)
    assert all(gives_answer(f"{reply} and", [answer], cut=True) for reply, answer in RIGHT)
