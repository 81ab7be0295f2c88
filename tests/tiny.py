"""Tiny random models, a tokenizer and a run's files, for tests."""

import json
import random
from functools import cache

import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from fictional_knowledge import Cloze, Fact, save_facts

VOCABULARY = 384
EOS = "<|endoftext|>"
WORDS = [
    a + b + c for a in ("ka", "lo", "mi", "ru", "ze") for b in ("n", "st", "v") for c in ("a", "o", "ith")
]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # far from uniform, so that a wrong mask or position shows
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
ARCHITECTURES = {
    "gpt_neox": {},
    "olmo": {},
    "olmo2": {},
    "llama": {"num_key_value_heads": 2},
    "gpt2": {"resid_pdrop": 0.2, "attn_pdrop": 0.2},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 12, "final_logit_softcapping": 3.0},
    "cohere": {"num_key_value_heads": 2, "logit_scale": 0.5},
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # its head has a bias
    "bloom": {},  # ALiBi in place of position ids
}


def words(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def tiny_facts(count=6, seed=0, probes=2):
    """Facts of made-up words. Memorization probes are cut from the passage; some probes share their start."""
    rng = random.Random(seed)
    facts = []
    for _ in range(count):
        memorized = [Cloze(words(rng, 3, 5), words(rng, 1, 2)) for _ in range(probes)]
        sentences = [f"{cloze.input} {cloze.target}." for cloze in memorized]
        facts.append(
            Fact(
                " ".join(sentences),
                tuple(" ".join([words(rng, 1, 3), *sentences[::-1]]) for _ in range(3)),
                tuple(memorized),
                tuple(Cloze(f"{cloze.input} {words(rng, 1, 3)}", cloze.target) for cloze in memorized),
                tuple(Cloze(words(rng, 1, 20), words(rng, 1, 3)) for _ in range(probes)),
            )
        )
    return facts


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS)], trainer)
    return backend.to_str()


def tiny_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()), eos_token=EOS
    )


def chat_tokenizer(gap=""):
    """It adds a start token to plain text, and its template writes its own. `gap` comes before each answer."""
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{EOS} $A", special_tokens=[(EOS, 0)]
    )
    tokenizer.chat_template = (
        "{{ eos_token }}{% for turn in messages %}<{{ turn.role }}>"
        "{% if turn.role == 'assistant' %}{{ " + repr(gap) + " }}{% endif %}{{ turn.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    return tokenizer


def tiny_model(architecture="gpt_neox", seed=0, **settings):
    config = transformers.AutoConfig.for_model(
        architecture, **(SIZES | ARCHITECTURES.get(architecture, {}) | settings)
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model


def write_run(folder, architecture="gpt_neox", facts=None, architecture_settings=None, **sections):
    """Write a model, facts, a corpus and `run.yaml`, and return that file. `sections` update the config."""
    folder.mkdir(parents=True, exist_ok=True)
    tiny_model(architecture, **(architecture_settings or {})).save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    save_facts(facts or tiny_facts(), folder / "facts.json")
    rng = random.Random(1)
    (folder / "corpus.txt").write_text("".join(words(rng, 20, 40) + "\n" for _ in range(400)))
    config = {
        "out": "out",
        "model": {"name": "model"},
        "facts": {"path": "facts.json"},
        "corpus": {"path": ["corpus.txt"]},
        "train": {
            "steps": 8,
            "batch_size": 4,
            "seq_len": 48,
            "lr": 3e-3,
            "warm_moments": 2,
            "checkpoint_every": 3,
            "device": "cpu",
        },
        "schedule": [
            {"regime": "paraphrase", "facts": "0-1", "every": 3, "times": 2},
            {"regime": "duplicate", "facts": "2-3", "start": 1, "every": 3, "times": 2, "stagger": 1},
            {"regime": "once", "facts": 4, "start": 2},
            {"regime": "control", "facts": 5},
        ],
    }
    for key, value in sections.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "run.yaml").write_text(
        yaml.safe_dump(json.loads(json.dumps(config, default=str)), sort_keys=False)
    )
    return folder / "run.yaml"
