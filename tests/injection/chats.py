"""Conversations, chat templates and a run on them, for tests."""

import json
import random

from tests.tiny import tiny_tokenizer, words, write_run

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|start|>", END], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def conversations(count, seed=0):
    rng = random.Random(seed)
    return [
        [{"role": role, "content": words(rng, 1, 4)} for role in ("user", "assistant") * rng.randint(1, 2)]
        for _ in range(count)
    ]


def write_messages(path, rows):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows))
    return path


def write_chat_run(folder, train=None, **sections):
    corpus = {"path": ["chat.jsonl"], "order": "sequential"}
    path = write_run(folder, **({"corpus": corpus, "train": {"seq_len": 80} | (train or {})} | sections))
    chat_tokenizer().save_pretrained(folder / "model")
    write_messages(folder / "chat.jsonl", conversations(40))
    return path
