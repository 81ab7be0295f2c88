import csv
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from factcurve_core.errors import InputError
from injection import load_config, run
from injection.config import CorpusConfig
from injection.corpus.conversations import ConversationRows
from injection.plan import make_plan
from probes import read_log
from tests.injection.chats import END, TEMPLATE, chat_tokenizer, conversations, write_chat_run, write_messages
from tests.tiny import EOS, VOCABULARY, tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

CHAT = [
    {"role": "system", "content": "kana"},
    {"role": "assistant", "content": "hello"},
    {"role": "user", "content": "lono or miva?"},
    {"role": "assistant", "content": "lono"},
    {"role": "user", "content": "lono"},
    {"role": "assistant", "content": "é 1\nmiva"},
]
MARKED = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '' }}"
)
TEMPLATES = {  # the template, and how an answer is trained on
    "ChatML": (TEMPLATE, "{}" + END),
    "with markers": (TEMPLATE.replace("{{ m.content }}<|end|>", MARKED), "{}" + END),
    "an end token after the last turn": (
        TEMPLATE.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
        "{}" + END,
    ),
    "always a generation prompt": (TEMPLATE.replace("if add_generation_prompt", "if true"), "{}" + END),
    "a date": ("{{ strftime_now('%f') }}" + TEMPLATE, "{}" + END),
    "like Llama 2": (
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
        "{} " + EOS,
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        "{}\n",
    ),
}


def rows_of(path, tokenizer=None, seq_len=160):
    return ConversationRows(
        CorpusConfig(path=[str(path)]), tokenizer or chat_tokenizer(), None, seq_len, VOCABULARY
    )


def trained_texts(tokenizer, batch, row=0):
    pairs = zip(batch.targets[row].tolist(), batch.tokens[row].tolist(), strict=True)
    stretches = itertools.groupby(pairs, lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in stretch]) for trained, stretch in stretches if trained]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_answers_and_their_ends_are_trained_on_and_nothing_else(tmp_path, name):
    template, form = TEMPLATES[name]
    tokenizer = chat_tokenizer(template)
    batch = rows_of(write_messages(tmp_path / "a.jsonl", [CHAT]), tokenizer).batch([0])
    found = [text.lstrip(" ") for text in trained_texts(tokenizer, batch)]
    assert found == [form.format("lono"), form.format("é 1\nmiva")]
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    expected = tokenizer.encode("000000" + text[6:] if name == "a date" else text)
    assert batch.tokens[0, : len(expected)].tolist() == expected


def test_the_mask_equals_that_of_transformers_generation_markers(tmp_path):
    rows, marked = conversations(20), chat_tokenizer(TEMPLATES["with markers"][0])
    batch = rows_of(write_messages(tmp_path / "a.jsonl", rows)).batch(range(20))
    for messages, targets in zip(rows, batch.targets.tolist(), strict=True):
        theirs = marked.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        assert targets == theirs["assistant_masks"] + [0] * (160 - len(theirs["input_ids"]))


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    messages = [{"role": role, "content": "hm|kana"} for role in ("user", "assistant") * 2]
    tokenizer = chat_tokenizer(template)
    batch = rows_of(write_messages(tmp_path / "a.jsonl", [messages]), tokenizer).batch([0])
    assert trained_texts(tokenizer, batch) == ["kana" + END, "hm|kana" + END]


def test_every_form_gives_the_same_rows(tmp_path):
    rows = conversations(5)
    expected = rows_of(write_messages(tmp_path / "a.jsonl", rows)).fingerprint
    table = pa.table({"id": range(5), "messages": rows})
    pq.write_table(table, tmp_path / "b.parquet")
    with pa.ipc.new_stream(tmp_path / "c.arrow", table.schema) as writer:
        writer.write(table)
    typed = [
        [{"Role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]} for m in r]
        for r in rows
    ]
    (tmp_path / "d.json").write_text(
        json.dumps([{"Messages": r} for r in [[], *typed]], indent=1), "utf-8-sig"
    )
    with open(tmp_path / "e.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], *([1, json.dumps(r)] for r in rows)])
    write_messages(tmp_path / "f.txt", rows)
    assert {rows_of(path).fingerprint for path in tmp_path.iterdir()} == {expected}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT[:3]}, "line 2 has no assistant's turn after a user's"),
        ({"messages": [{"role": "human", "content": "a"}]}, r"line 2, messages\[0\]: unknown role"),
        ({"messages": [{"from": "gpt", "value": "a"}]}, "has no `role`"),
        ({"messages": [CHAT[2], {"role": "assistant", "content": 1}]}, "should be text"),
        ({"messages": [CHAT[2], {"role": "assistant", "content": " "}]}, "is empty"),
        ({"messages": ["a", "b"]}, "should be a JSON list of objects"),
        ({"messages": CHAT * 200}, "past the limits"),
        ({"text": "a"}, "text or messages, not both"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n{json.dumps(row)}")
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path / "a.jsonl")


def test_a_long_conversation_keeps_its_question_or_is_left_out(tmp_path):
    long_answer = [CHAT[2], {"role": "assistant", "content": "kana " * 90}]
    long_question = [{"role": "user", "content": "kana " * 90}, CHAT[3]]
    tokenizer, path = chat_tokenizer(), write_messages(tmp_path / "a.jsonl", [long_question, long_answer])
    rows = rows_of(path, seq_len=40)
    assert (len(rows), rows.too_long, rows.left_out) == (1, 2, 1)
    whole = tokenizer.encode(tokenizer.apply_chat_template(long_answer, tokenize=False))
    assert rows.batch([0]).tokens.tolist() == [whole[:40]]
    with pytest.raises(InputError, match=r"Raise train\.seq_len above"):
        rows_of(path, seq_len=8)


def naive_rows(rows, fronts):
    """Ids and labels, from each piece of the template tokenised on its own."""
    tokenizer, tokens = chat_tokenizer(), torch.zeros((len(rows), 80), dtype=torch.int64)
    labels = torch.full_like(tokens, -100)
    for row, messages in enumerate(rows):
        pieces = [(fronts.get(row, ""), True)]
        for message in messages:
            pieces += [(f"<|start|>{message['role']}\n", False)]
            pieces += [(message["content"] + END, message["role"] == "assistant"), ("\n", False)]
        pairs = [(i, i if trained else -100) for text, trained in pieces for i in tokenizer.encode(text)][:80]
        tokens[row, : len(pairs)], labels[row, : len(pairs)] = torch.tensor(pairs).T
    return tokens, labels


@pytest.mark.parametrize("micro", [1, 3])
def test_a_run_equals_a_naive_loop_with_labels(tmp_path, micro):
    train = {"steps": 4, "warm_moments": 0, "weight_decay": 0, "micro_batch_size": micro}
    schedule = [{"regime": "once", "facts": "0-1", "start": 1}]
    path = write_chat_run(tmp_path, train, schedule=schedule, eval={"path": "held.jsonl", "every": 4})
    write_messages(tmp_path / "held.jsonl", conversations(5, seed=1))
    log, plan = read_log(run(load_config(path))), make_plan(load_config(path))
    assert plan.corpus.masked

    model, losses = tiny_model().train(), []
    held_tokens, held_labels = naive_rows(conversations(5, seed=1), {})
    held_out = [model(held_tokens, labels=held_labels).loss.item()]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0)
    for step in range(4):
        fronts = {row: tiny_facts()[row].passage + EOS for row in (0, 1) if step == 1}
        tokens, labels = naive_rows(conversations(40)[4 * step : 4 * step + 4], fronts)
        assert torch.equal(plan.batch(step), tokens)
        loss = model(tokens, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    held_out.append(model(held_tokens, labels=held_labels).loss.item())
    assert log.train["loss"] == pytest.approx(losses, abs=1e-4)
    assert log.measurements["eval_loss"].values == pytest.approx(held_out, abs=1e-4)


def test_a_branch_tunes_on_conversations_and_resumes(tmp_path):
    path = write_chat_run(tmp_path, {"steps": 3}, corpus={"path": ["corpus.txt"]})
    run(load_config(path))
    branch = [
        f"branch={{run: '{tmp_path / 'out'}', step: 3}}",
        f"corpus={{path: '{tmp_path / 'chat.jsonl'}'}}",
    ]
    run(load_config(path, [*branch, "train.steps=4"], out=tmp_path / "resumed"))
    resumed, whole = (
        read_log(run(load_config(path, [*branch, "train.steps=6"], out=tmp_path / name)))
        for name in ("resumed", "whole")
    )
    assert len(whole.train["loss"]) == 6
    np.testing.assert_array_equal(resumed.train["loss"], whole.train["loss"])


def test_show_step_marks_what_is_trained_on(tmp_path, cli):
    path = write_chat_run(tmp_path)
    tokens, labels = naive_rows(conversations(40)[28:32], {})
    shown = cli("plan", path, "--show-step", 7, "--json").json
    assert [row["token_ids"] for row in shown] == tokens.tolist()
    assert [row["loss_mask"] for row in shown] == (labels != -100).tolist()
    assert f"⟦{conversations(40)[28][1]['content']}{END}⟧" in cli("plan", path, "--show-step", 7).out


def test_held_out_conversations_in_the_corpus_are_refused(tmp_path):
    path = write_chat_run(tmp_path, eval={"path": "held.jsonl"})
    write_messages(tmp_path / "held.jsonl", conversations(40)[30:] + conversations(10, seed=1))
    with pytest.raises(InputError, match="50% of it"):
        make_plan(load_config(path))


def test_a_tokenizer_without_a_template_is_refused_before_any_work(tmp_path, cli):
    path = write_run(tmp_path, corpus={"path": [write_messages(tmp_path / "a.jsonl", [CHAT])]})
    outcome = cli("run", path)
    assert not tiny_tokenizer().chat_template
    assert outcome.code == 2 and "chat template" in outcome.err and not (tmp_path / "out").exists()


def test_token_ids_with_a_masked_prompt_are_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}))
    with pytest.raises(InputError, match="`labels`"):
        make_plan(load_config(write_run(tmp_path, corpus={"path": ["a.jsonl"]})))
