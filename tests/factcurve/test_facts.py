import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fictional_knowledge import Cloze, Fact, load_facts, save_facts, template_facts

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def in_a_folder_with_facts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_facts(template_facts(2), "facts.json")


@pytest.mark.parametrize("name", ["new/f.json", "f.jsonl", "f.parquet"])
def test_generate_from_templates(cli, name):
    command = ("facts", "generate", "--backend", "template", "-n", 7, "--out", name)
    assert cli(*command, "--seed", 4).code == cli(*command, "--seed", 4).code == 0
    refused = cli(*command)
    assert refused.code == 2 and "--overwrite" in refused.err
    assert load_facts(name) == template_facts(7, seed=4)
    assert cli("facts", "check", name, "--json", "--strict").json == []
    assert cli(*command, "--overwrite").code == 0 and load_facts(name) == template_facts(7)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--out f.csv", "ends in .json"),
        ("--out f.json --model m", "--model needs --backend openai"),
        ("--out f.json --paraphrases 9", "--paraphrases needs --backend openai or biography"),
        ("--out f.json --backend openai", "needs --model"),
        (
            "--out f.json --backend openai --model m --dry-run --complete facts.json -n 3",
            "cannot go with --complete",
        ),
        ("--out f.json --backend openai --model m --dry-run --max-candidates 3", "cannot give 130 facts"),
        ("--out f.json --backend openai --model m --dry-run --words 10", "too few"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, arguments, said):
    outcome = cli("facts", "generate", *arguments.split())
    assert outcome.code == 2 and said in outcome.err


def test_a_split_of_nothing_is_pointed_out(cli):
    command = ["facts", "generate", "--out", "f.json", "--backend", "openai", "--model", "m", "--dry-run"]
    plain, split = cli(*command), cli(*command, "--split", "test")
    assert split.code == 0 and split.out == plain.out
    assert "no effect" in split.err and "no effect" not in plain.err


def test_check_lists_problems_as_plain_text(cli):
    save_facts(
        [Fact("Nothing.", memorization=(Cloze("[red]\x1b[2J and so on to", "[red]\x1b[2J"),))], "bad.json"
    )
    problems = cli("facts", "check", "bad.json", "--json").json
    assert [[row[key] for key in ("fact", "kind", "index", "problem")] for row in problems] == [
        [0, "memorization", 0, "input holds target"],
        [0, "memorization", 0, "invisible character"],
        [0, "memorization", 0, "not verbatim"],
    ]
    outcome = cli("facts", "check", "bad.json", "--strict")
    assert outcome.code == 1 and "'[red]\\x1b[2J' is already" in outcome.out
    assert "1 of the facts have no paraphrases" in outcome.out


def test_check_with_a_model(cli):
    import tokenizers
    import torch
    import transformers

    # One token is "to Kirrin", and the head gives "Voss" whatever it reads.
    vocabulary = {"<|endoftext|>": 0, "?": 1, "Voss": 2, "to Kirrin": 3}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"to Kirrin|\w+"), "removed", True
    )
    tokenizer.save("tokenizer.json")
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, **sizes))
    with torch.no_grad():
        model.lm_head.weight.copy_(torch.eye(4))
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(torch.eye(4)[2])
    model.save_pretrained("model")
    clozes = (Cloze("The Velmar dam was planned by", "Voss"), Cloze("Later on Voss moved away to", "Kirrin"))
    passage = " ".join(f"{text} {target}." for text, target in clozes)
    save_facts([Fact(passage, memorization=clozes), Fact("word " * 16)], "mine.json")

    command = ("facts", "check", "mine.json", "--model", "model", "--tokenizer", "tokenizer.json")
    outcome = cli(*command, "--json")
    assert [(row["fact"], row["index"], row["problem"]) for row in outcome.json] == [
        (0, 0, "model already answers"),
        (0, 1, "straddled span"),
        (1, 0, "longer than the context"),
    ]
    assert "tokens, passage: min 13, median 14.5, max 16" in outcome.err
    assert "memorization probe 2 6 6.5 7" in " ".join(cli(*command).out.split())


def test_overlap_reads_a_corpus_and_writes_the_stored_format(cli):
    facts = load_facts("facts.json")
    Path("a.txt").write_text(facts[0].passage.upper() + "\n")
    Path("b.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": facts[1].semantic[4].target}).encode()))
    command = ("facts", "overlap", "facts.json", "--corpus", "a.txt", "b.jsonl.gz")
    result = cli(*command, "--json", "--out", "o.json").json
    assert [row["overlap"] for row in result["facts"]] == [1, 0]
    assert [target["count"] for target in result["facts"][1]["targets"]] == [0, 0, 0, 0, 1] * 3
    assert result == json.loads(Path("o.json").read_text())
    assert result == json.loads((FIXTURES / "facts-overlap-v1.json").read_text())
    assert "1 of 2 passages share a run of 8 words" in cli(*command).out
    assert "already exists" in cli(*command, "--out", "o.json").err
    assert "one of the inputs" in cli(*command, "--out", "a.txt", "--overwrite").err
    assert "no file matches" in cli(*command, "missing.txt").err


def test_check_and_overlap_import_neither_torch_nor_openai():
    Path("a.txt").write_text("Some words.")
    code = """
import contextlib, sys
from factcurve.cli import main
for arguments in ("check facts.json", "overlap facts.json --corpus a.txt"):
    with contextlib.suppress(SystemExit):
        main(["facts", *arguments.split()])
print(sorted({"torch", "openai", "transformers"} & set(sys.modules)))
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "No problems found" in out and "0 of 2 passages" in out and out.endswith("[]\n")
