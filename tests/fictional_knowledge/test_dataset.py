import gzip
import json
import random
from dataclasses import replace

import pytest

from fictional_knowledge import Cloze, Fact, InputError, dataset, load_facts, save_facts
from fictional_knowledge.columns import from_record, updated_record
from fictional_knowledge.schema import list_probes

ROWS = [
    {
        "train_context": " Ana  rows.\r\n",
        "mem_input": ["Ana "],
        "mem_target": ["rows"],
        "paraphrases": ["Ana sculls."],
    },
    {"train_context": "Bö sings.", "paraphrases": None},
]
FACTS = [Fact(" Ana  rows.\r\n", ("Ana sculls.",), (Cloze("Ana ", "rows"),)), Fact("Bö sings.")]


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
def test_any_text_and_any_counts_survive_a_round_trip(tmp_path, suffix):
    rng = random.Random(0)

    def text():
        return "x" + "".join(rng.choices('a \t\n\r"\\{é\u2028\x85\ufeff😀', k=rng.randrange(12)))

    def clozes():
        return tuple(Cloze(text(), text()) for _ in range(rng.randrange(4)))

    facts = [
        Fact(text(), tuple(text() for _ in range(rng.randrange(3))), clozes(), clozes()) for _ in range(50)
    ]
    save_facts(facts, tmp_path / f"facts{suffix}")
    assert load_facts(tmp_path / f"facts{suffix}") == facts


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
        "\n\n".join(map(json.dumps, ROWS)).encode(),
        "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
        json.dumps([{key.upper(): value for key, value in row.items()} | {"id": 1} for row in ROWS]).encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    (tmp_path / "facts.json").write_bytes(data)
    assert load_facts(tmp_path / "facts.json") == FACTS


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "holds no facts"),
        (b'[{"train_context": "a"},\n]', "line 2, column 1: this is not valid JSON"),
        (b'[{"text": "a"}]', "fact 0: there is no 'train_context'.*It has: text"),
        (b'[{"train_context": "a"}, 3]', "fact 1: expected an object"),
        (b'{"train_context": "a", "mem_input": ["b"]}', "mem_input has 1 entries and mem_target has 0"),
        (b'{"train_context": "a", "paraphrases": "b"}', "paraphrases: expected a list"),
        (
            b'{"train_context": "a", "gen_input": ["b"], "gen_target": [1998]}',
            r"gen_target\[0\]: expected text",
        ),
        (b'{"train_context": " "}', "the text is empty"),
        (b'{"train_context": "a", "train_context": "b"}', "'train_context' twice"),
        (b'{"train_context": "\\ud800"}', "surrogate"),
        (b'{"train_context": "caf\xe9"}', "not UTF-8"),
        (b"[" * 200_000, "nests too deeply"),
        (b"PAR1 and no more", "damaged Parquet"),
        (b"\x1f\x8b\x08", "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_place_and_cause(tmp_path, data, said):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(InputError, match=f"bad.json.*{said}"):
        load_facts(tmp_path / "bad.json")


@pytest.mark.parametrize("suffix", [".json", ".parquet"])
def test_the_size_limit(tmp_path, monkeypatch, suffix):
    save_facts(FACTS, tmp_path / f"facts{suffix}")
    monkeypatch.setattr(dataset, "MAX_BYTES", 50)
    with pytest.raises(InputError, match="limit"):
        load_facts(tmp_path / f"facts{suffix}")


def test_a_misspelt_column_is_pointed_out(cli, tmp_path):
    (tmp_path / "facts.json").write_text(json.dumps([ROWS[0], {"train_context": "a", "paraphrase": ["b"]}]))
    assert "did you mean 'paraphrases'?" in cli("facts", "check", tmp_path / "facts.json").err


@pytest.mark.parametrize("names", [["train.jsonl", "test.jsonl"], ["train.jsonl.gz"], ["train.parquet"]])
def test_a_folder_past_the_limit_is_refused_before_it_is_converted(tmp_path, monkeypatch, names):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("fictional_knowledge.dataset.MAX_BYTES", 50_000)
    for name in names:
        path = tmp_path / "repo" / name.removesuffix(".gz")
        save_facts([Fact("a" * 1000)] * (60 // len(names)), path)
        if name.endswith(".gz"):
            path.with_name(name).write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    with pytest.raises(InputError, match="larger than the limit"):
        load_facts(tmp_path / "repo")
    assert not list(tmp_path.rglob("*.arrow"))


def test_dataset_folders_and_hub_ids(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    save_facts(FACTS, tmp_path / "repo/data/train-00000-of-00001.parquet")
    save_facts(FACTS[1:], tmp_path / "repo/data/test-00000-of-00001.parquet")
    assert load_facts(tmp_path / "repo") == FACTS
    assert load_facts(tmp_path / "repo", "test") == FACTS[1:]
    load = datasets.load_dataset
    load(str(tmp_path / "repo")).save_to_disk(tmp_path / "saved")
    assert load_facts(tmp_path / "saved") == FACTS
    for folder in ("repo", "saved"):
        with pytest.raises(InputError, match="split 'dev'"):
            load_facts(tmp_path / folder, "dev")

    hub = {"lab/facts": str(tmp_path / "repo")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, **options: load(hub[name], **options))
    assert load_facts("lab/facts") == FACTS
    with pytest.raises(InputError, match="no such file"):
        load_facts("data/fcats.json")  # a file name is never looked up on the hub


def test_the_published_files(outside_data):
    folder = outside_data / "fictional-knowledge"
    facts = load_facts(folder / "fictional_knowledge_paraphrased.json")
    raw = json.loads((folder / "fictional_knowledge_paraphrased.json").read_bytes())
    assert [fact.passage for fact in facts] == [row["train_context"] for row in raw]
    assert [len(fact.paraphrases) for fact in facts] == [9] * 40 + [0] * 90
    assert len(list_probes(facts)) == 1950
    assert facts[7].composition[3] == (raw[7]["hard_gen_input"][3], raw[7]["hard_gen_target"][3])
    full = load_facts(folder / "fictional_knowledge_paraphrased_all.json")
    assert [replace(fact, paraphrases=()) for fact in full[40:]] == facts[40:]


LISTED = {
    "train_context": "Ilo Tarn was born in Oslo.",
    "mem_input": ["Ilo Tarn was"],
    "mem_target": ["born"],
    "probes": [
        {"kind": "reverse", "input": "Oslo is the birthplace of", "target": "Ilo Tarn"},
        {"Kind": "Memorization", "input": "Ilo Tarn was born in", "target": "Oslo", "choices": ["Cairo"]},
    ],
}


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
def test_a_list_of_probes_beside_the_columns(tmp_path, suffix):
    (tmp_path / "one.json").write_text(json.dumps(LISTED))
    facts = [*load_facts(tmp_path / "one.json"), *FACTS]
    assert [(p.kind, p.index, p.target, p.choices) for p in list_probes(facts[:1])] == [
        ("memorization", 0, "born", ()),
        ("memorization", 1, "Oslo", ("Cairo", "Oslo")),
        ("reverse", 0, "Ilo Tarn", ()),
    ]
    save_facts(facts, tmp_path / f"facts{suffix}")
    assert load_facts(tmp_path / f"facts{suffix}") == facts
    record = updated_record(LISTED | {"id": 7}, plain := replace(facts[0], other_kinds={}, choices={}))
    assert record["id"] == 7 and from_record(record, "") == plain


@pytest.mark.parametrize(
    ("extra", "column"),
    [
        ({"reverse_input": ["a"], "reverse_target": ["b"]}, "reverse_input"),
        ({"questions": [{"q": "a"}]}, "questions"),
        ({"probes": 15}, "probes"),
        ({"probes": [LISTED["probes"][0] | {"choises": ["a"]}]}, "choises"),
    ],
)
def test_a_column_that_looks_like_probes_is_a_problem(cli, tmp_path, extra, column):
    (tmp_path / "facts.json").write_text(json.dumps([{"train_context": "a", "id": 3} | extra]))
    found = cli("facts", "check", tmp_path / "facts.json", "--json")
    assert found.json[0]["problem"] == "unused column" and f"'{column}' is ignored" in found.err
    assert "'id'" not in found.err


@pytest.mark.parametrize("passage", [{}, {"train_context": ""}, {"train_context": None}])
@pytest.mark.parametrize("suffix", [".json", ".parquet"])
def test_a_fact_may_have_probes_and_no_passage(cli, tmp_path, passage, suffix):
    probe = {"kind": "memorization", "input": "The capital city of France is", "target": "Paris"}
    (tmp_path / "in.json").write_text(json.dumps([passage | {"probes": [probe]}] * 2 + ROWS[1:]))
    facts = load_facts(tmp_path / "in.json")
    assert facts == [Fact("", memorization=(Cloze(probe["input"], "Paris"),))] * 2 + FACTS[1:]
    save_facts(facts, saved := tmp_path / f"facts{suffix}")
    assert load_facts(saved) == facts
    checked = cli("facts", "check", saved, "--strict")
    assert checked.code == 0 and "2 of the facts have no passage" in checked.out
    (tmp_path / "corpus.txt").write_text("Paris, Paris")
    first = cli("facts", "overlap", saved, "--corpus", tmp_path / "corpus.txt", "--json").json["facts"][0]
    assert (first["ngrams"], first["targets"][0]["count"]) == (0, 2)


@pytest.mark.parametrize("extra", [{"train_contxt": "a"}, {"passage": "a"}, {"paraphrases": ["a"]}])
def test_a_mislaid_passage_does_not_make_a_watched_fact(tmp_path, extra):
    (tmp_path / "in.json").write_text(json.dumps([LISTED, {"probes": LISTED["probes"]} | extra]))
    with pytest.raises(InputError, match="fact 1: there is no 'train_context'"):
        load_facts(tmp_path / "in.json")
