import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from factcurve.studies.exact_match import ExactMatch
from factcurve.studies.examples import Example, encode_examples, read_examples, to_batch
from factcurve.studies.lora import lora_adapter
from factcurve.studies.settings import ExampleFile, LoraSettings
from fictional_knowledge import InputError
from injection.config import TrainConfig
from injection.training.engine import TorchEngine
from probes.answers import gives_answer, is_exact_match
from probes.scoring.heldout import held_out
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer, words

ROWS = [{"question": "Where, é?", "answer": "Here"}, {"question": "How many?", "answer": "007"}]
EXPECTED = [Example("Where, é?", "Here"), Example("How many?", "007")]


def read(path, content, **settings):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(ExampleFile(path=path, **{"template": "{prompt}"} | settings))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.csv", 'question,answer\n"Where, é?",Here\nHow many?,007\n'),
        ("a.csv", "sep=;\r\nMy quiz;\r\n ANSWER ;Question\r\nHere;Where, é?\r\n;\r\n007;How many?"),
        ("a.txt", "question\tanswer\nWhere, é?\tHere\nHow many?\t007\n".encode("utf-16")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == EXPECTED


def test_parquet_with_a_mapping_aliases_repeats_and_blanks(tmp_path, caplog):
    table = pa.table({"q": ["a {x}", "b", "a {x}", "c"], "gold": [["1", "one"], [], ["uno"], ["3"]]})
    pq.write_table(table, tmp_path / "a.parquet")
    source = ExampleFile(path=tmp_path / "a.parquet", prompt="q", answer="gold", template="{Q} {prompt}")
    assert read_examples(source) == [Example("{Q} a {x}", "1", ("one", "uno")), Example("{Q} c", "3")]
    assert read_examples(source.model_copy(update={"skip": 1, "limit": 5})) == [Example("{Q} c", "3")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "questoin,answer\na,b\n", "no column 'question'.*did you mean 'questoin'"),
        ("a.csv", "question,answer\na, b,c\n", "line 2 has 3 cells"),
        ("a.csv", 'question,answer\n"a,b\nc,d\n', "not valid CSV"),
        ("a.csv", "question,answer,answer\na,b,c\n", "2 columns named 'answer'"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n{"question": \n', "line 2, .* not valid JSON"),
        ("a.json", '[{"question": "a", "answer": {"x": 1}}]', "item 1, 'answer': expected text"),
        ("a.json", "[" * 100_000, "nests too deeply"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("entity_questions_P36.json", "question"),
        ("webquestions_train.json", "qText"),
        ("gsm8k_test.jsonl", "question"),
    ],
)
def test_public_files_need_no_mapping(outside_data, name, column):
    text = (path := outside_data / "qa" / name).read_text(encoding="utf-8")
    rows = [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)
    examples = read_examples(ExampleFile(path=path, template="{prompt}"))
    assert [e.prompt for e in examples] == list(dict.fromkeys(row[column].strip() for row in rows))
    assert examples[0].answer == (rows[0].get("answer") or rows[0]["answers"][0])


def test_only_the_answer_and_its_end_are_targets():
    tokenizer = tiny_tokenizer()
    batch = to_batch(
        encode_examples(tokenizer, [Example("kana lovo", "mista"), Example("runo", "zeva kano x")])
    )
    texts = [tokenizer.decode(row[mask]) for row, mask in zip(batch.tokens, batch.targets, strict=True)]
    assert texts == [" mista<|endoftext|>", " zeva kano x<|endoftext|>"]


def test_exact_match_is_that_of_full_greedy_decoding():
    rng, tokenizer, model = random.Random(0), tiny_tokenizer(), tiny_model()
    prompts = [f"{n} {words(rng, 1, 2)}" for n in range(12)]
    taught = [
        "kana",
        "KANA",
        "kana  ",
        "kana\nlovo",
        "lovo",
        "kana lovo",
        "kanalo",
        "kan",
        "é kana",
        "Éa",
        "x",
        "runo",
    ]
    batch = to_batch(encode_examples(tokenizer, list(map(Example, prompts, taught))))
    engine = TorchEngine(model, TrainConfig(steps=1, batch_size=12, seq_len=32, lr=0.01))
    asked = [Example(prompt, "kana", ("Lovo", "éa")) for prompt in prompts]
    match = ExactMatch(model, tokenizer, asked)
    for _ in range(3):
        for _ in range(20):
            engine.step(batch, 0.01)
        expected = []
        for prompt in prompts:
            ids = torch.tensor([tokenizer(prompt)["input_ids"]])
            reply = model.generate(ids, do_sample=False, max_new_tokens=10, pad_token_id=0)[0, ids.shape[1] :]
            text = tokenizer.decode(reply, skip_special_tokens=True).strip().split("\n")[0]
            expected.append(text.strip().lower() in ("kana", "lovo", "éa"))
        assert match().tolist() == expected
    assert np.flatnonzero(expected).tolist() == [0, 1, 2, 3, 4, 9]
    assert np.flatnonzero(ExactMatch(model, tokenizer, asked, whole=False)()).tolist() == [
        0,
        1,
        2,
        3,
        4,
        5,
        9,
    ]


@pytest.mark.parametrize("reply", ["Oslo or Bergen", "Oslo.", "the Oslo"])
def test_the_papers_exact_match_is_stricter_than_answered(reply):
    assert gives_answer(reply, ["Oslo"]) and is_exact_match(reply, ["Oslo"], ended=True) is False


def test_held_out_loss_is_the_models_own():
    model, rows = tiny_model(), torch.randint(VOCABULARY, (5, 20))
    assert held_out(model, rows.numpy()).loss() == pytest.approx(
        model(rows, labels=rows).loss.item(), abs=1e-5
    )


@pytest.mark.parametrize("merge", [True, False])
def test_an_adapter_trains_alone_and_leaves_a_plain_model(merge):
    pytest.importorskip("peft")
    model, start, rows = tiny_model(), tiny_model(), torch.randint(VOCABULARY, (2, 9))
    with lora_adapter(model, LoraSettings(rank=2), 0, merge=merge):
        engine = TorchEngine(model, TrainConfig(steps=1, batch_size=2, seq_len=9, lr=0.01))
        engine.step(to_batch(encode_examples(tiny_tokenizer(), EXPECTED)), 0.01)
        adapted = model(rows).logits
    assert not torch.allclose(adapted, start(rows).logits, atol=0.01)
    torch.testing.assert_close(
        model(rows).logits, adapted if merge else start(rows).logits, atol=1e-4, rtol=0
    )
    assert [name for name, p in model.named_parameters() if p.requires_grad] == list(
        dict(start.named_parameters())
    )
    name = "gpt_neox.layers.0.mlp.dense_h_to_4h.weight"
    assert (
        torch.linalg.matrix_rank(model.get_parameter(name) - start.get_parameter(name), atol=1e-5)
        == 2 * merge
    )
