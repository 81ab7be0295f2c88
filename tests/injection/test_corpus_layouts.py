"""Corpora as other tools write them."""

import gzip

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from factcurve_core.errors import InputError
from factcurve_core.settings import validate
from injection.config import CorpusConfig
from injection.corpus.documents import iter_documents
from injection.corpus.files import open_files
from injection.corpus.layouts import expand_paths
from tests.injection.test_token_files import flat, ids, megatron
from tests.tiny import tiny_tokenizer

TRAIN, TEST = [f"kana lono {number}" for number in range(12)], ["zesta kavith"]


def stream(base, path, start=(), **corpus):
    config = validate(CorpusConfig, {"path": path, **corpus}, "corpus", base)
    files = open_files(config, tiny_tokenizer(), start=start)
    return [token for file in files for token in file.read(0, file.count).tolist()]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("kana\n")


def test_dolmas_tokens_and_documents(tmp_path):
    for number, (tokens, listed) in enumerate([([5, 60, 70], b"0,3,doc,a.json.gz,1\n"), ([0] * 4096, b"")]):
        flat(tmp_path / f"part-{number}-00000.npy", tokens, "uint16")
        (tmp_path / f"part-{number}-00000.csv.gz").write_bytes(gzip.compress(listed))
    assert stream(tmp_path, ".") == stream(tmp_path, "part-*", dtype="uint16") == [5, 60, 70]
    touch(tmp_path, ["documents/a.jsonl", "attributes/tagger/a.jsonl"])
    assert expand_paths([tmp_path]) == [tmp_path / "documents/a.jsonl"]
    with pytest.raises(InputError, match=r"mixes token files .* with others .*a\.jsonl"):
        stream(tmp_path, "**/*")


def test_megatron_by_its_prefix_and_beside_its_index_maps(tmp_path):
    values = ids(40).tolist()
    megatron(tmp_path / "pile_text_document", [values[:9], values[9:]])
    touch(
        tmp_path,
        [
            "pile_text_document_train_0_indexmap_147164160ns_2048sl_1234s_shuffle_idx.npy",
            f"pile_text_document/cache/GPTDataset_indices/{'a' * 32}-GPTDataset-train-document_index.npy",
            f"pile_text_document/cache/GPTDataset_indices/{'a' * 32}-GPTDataset-train-description.txt",
        ],
    )
    for path in ("pile_text_document", "pile", ".", "pile*", "pile_text_document.bin"):
        assert stream(tmp_path, path) == values
    assert stream(tmp_path, ["pile", "pile"]) == values * 2


def test_pythias_shards_are_one_file(tmp_path):
    values = ids(60)
    whole = megatron(tmp_path / "document", np.split(values, 6))
    data = whole.read_bytes()
    whole.unlink()
    for number in range(3):  # cut by bytes, even inside an id
        (tmp_path / f"document-{number:05}-of-00002.bin").write_bytes(data[45 * number : 45 * number + 45])
    for path in ("document", ".", "*.bin"):
        assert stream(tmp_path, path) == values.tolist()
    (file,) = open_files(CorpusConfig(path=str(tmp_path)), None)
    assert file.row_length == 10
    assert all(file.read(start, 7).tolist() == values[start : start + 7].tolist() for start in range(60))
    (tmp_path / "document-00001-of-00002.bin").unlink()
    with pytest.raises(InputError, match="the 2 shards of"):
        stream(tmp_path, ".")


def test_saved_datasets(tmp_path):
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"text": TRAIN}), held=datasets.Dataset.from_dict({"text": TEST})
    )
    splits.save_to_disk(tmp_path, num_shards={"train": 3, "held": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "changed"})  # leaves cache files there
    assert list(iter_documents([str(tmp_path)])) == list(iter_documents([str(tmp_path / "train")])) == TRAIN
    assert list(iter_documents([str(tmp_path)], split="held")) == TEST
    with pytest.raises(InputError, match=r"no 'test' .*held, train"):
        list(iter_documents([str(tmp_path)], split="test"))
    shard = tmp_path / "train/data-00001-of-00003.arrow"
    shard.write_bytes(shard.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated or damaged"):
        list(iter_documents([str(tmp_path)]))
    shard.unlink()
    with pytest.raises(InputError, match="missing from the saved dataset"):
        list(iter_documents([str(tmp_path)]))
    pyarrow.feather.write_feather(pa.table({"Text": TRAIN}), tmp_path / "file.arrow")
    assert list(iter_documents([str(tmp_path / "file.arrow")])) == TRAIN


@pytest.mark.parametrize("start", [[], [1]])
def test_tokenised_rows_give_the_stream_of_their_text(tmp_path, start):
    texts = ["kana", "lono zesta kavith", "kana lono", "zesta"]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    expected = stream(tmp_path, "a.txt", start)
    rows = [tiny_tokenizer().encode(text) for text in texts]
    padded = {
        "input_ids": [row + [0] * (30 - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (30 - len(row)) for row in rows],
    }
    datasets.Dataset.from_dict(padded).save_to_disk(tmp_path / "padded")
    pq.write_table(pa.table({"tokens": [[*start, *row, 0] for row in rows]}), tmp_path / "ended.parquet")
    (tmp_path / "packed.jsonl").write_text(
        "".join(f'{{"input_ids": {expected[n : n + 3]}}}\n' for n in range(0, len(expected), 3))
    )
    assert stream(tmp_path, "padded", start) == stream(tmp_path, "packed.jsonl", start) == expected
    assert stream(tmp_path, "ended.parquet", start, field="tokens") == expected
    with pytest.raises(InputError, match="holds token ids, but this needs text"):
        list(iter_documents([str(tmp_path / "padded")]))
    (tmp_path / "other.jsonl").write_text('{"input_ids": [5]}\n{"input_ids": [70000]}')
    with pytest.raises(InputError, match="line 2 has the id 70000"):
        stream(tmp_path, "other.jsonl")


@pytest.mark.parametrize(
    "layout",
    [
        {
            "train": ["data/train-00000-of-00002.txt", "data/train-00001-of-00002.txt"],
            "test": ["data/test-00000-of-00001.txt"],
            None: ["notes.txt"],
        },
        {
            "train_sft": ["data/train_sft-00000-of-00001.txt"],
            "test_sft": ["data/test_sft-00000-of-00001.txt"],
        },
        {"train": ["c4-train.00000.txt"], "validation": ["c4-validation.00000.txt"]},
        {"train": ["wiki.train.txt"], "validation": ["wiki.valid.txt"], "test": ["wiki.test.txt"]},
        {"train": ["train/a.txt", "train/test_of_time.txt"], "validation": ["dev/a.txt"]},
        {"train": ["contest.txt", "restraint.txt"], None: ["README.md", "dataset_infos.json"]},
    ],
    ids=range(6),
)
def test_a_folders_splits_are_those_that_datasets_finds(tmp_path, layout):
    touch(tmp_path, [name for names in layout.values() for name in names])
    patterns = datasets.data_files.get_data_patterns(str(tmp_path))
    theirs = datasets.data_files.DataFilesDict.from_patterns(patterns, str(tmp_path))
    for split in filter(None, layout):
        ours = expand_paths([tmp_path], split)
        assert ours == [tmp_path / name for name in layout[split]]
        assert list(map(str, ours)) == sorted(theirs[split])


def test_what_a_split_leaves_out_is_said_and_a_glob_takes_all(tmp_path, caplog):
    touch(tmp_path, ["books.txt", "test.txt"])
    assert expand_paths([tmp_path], "train") == [tmp_path / "books.txt"]
    assert "such as test.txt" in caplog.text
    assert len(expand_paths([tmp_path / "*"], "train")) == 2
    (tmp_path / "books.txt").unlink()
    with pytest.raises(InputError, match="no 'train'"):
        expand_paths([tmp_path], "train")


def test_subsets_by_their_folder_and_by_the_dataset_card(tmp_path):
    touch(tmp_path, ["en/train.txt", "en/test.txt", "de/train.txt", "sample/10/a.txt"])
    assert expand_paths([tmp_path], "train", "en") == [tmp_path / "en/train.txt"]
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: '??/train.*'\n"
        "- config_name: sample-10\n  data_files: sample/10/*\nlicense: mit\n---\n# A card\n"
    )
    assert expand_paths([tmp_path], "train") == [tmp_path / "de/train.txt", tmp_path / "en/train.txt"]
    assert expand_paths([tmp_path], "train", "sample-10") == [tmp_path / "sample/10/a.txt"]
    with pytest.raises(InputError, match="did you mean 'sample-10'"):
        expand_paths([tmp_path], "train", "sample10")


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_ids_under_an_unknown_suffix_are_not_text(tmp_path, dtype):
    values = (ids(500, 200) + 33).tolist()  # valid as UTF-16 and as UTF-32
    flat(tmp_path / "a.tokens", values, dtype)
    with pytest.raises(InputError, match=r"binary, not text.*set `dtype`"):
        stream(tmp_path, "a.tokens")
    assert stream(tmp_path, "a.tokens", dtype=dtype) == values
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress((tmp_path / "a.tokens").read_bytes()))
    with pytest.raises(InputError, match="Unpack it"):
        stream(tmp_path, "a.npy.gz")
