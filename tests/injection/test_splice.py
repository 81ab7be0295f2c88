"""Spliced files, read back by hand and through other trainers' own loaders."""

import errno
import json
import os
import subprocess
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import xxhash

from fictional_knowledge.schema import facts_hash
from injection import load_config
from injection.assembly import assemble
from injection.plan import make_plan
from injection.splicing import formats
from injection.splicing.manifest import read_manifest
from tests.injection.trainer_cases import passage_ids
from tests.tiny import VOCABULARY, tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

STEPS, BATCH, LENGTH = 8, 4, 48
ROWS = STEPS * BATCH


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A run whose model has no weights."""
    path = write_run(tmp_path_factory.mktemp("splice"), seed=11)
    (path.parent / "model/model.safetensors").unlink()
    return path


@pytest.fixture(scope="module")
def batches(config):
    plan = make_plan(load_config(config))
    return torch.stack([plan.batch(step) for step in range(STEPS)]).numpy()


@pytest.fixture
def splice(config, cli, tmp_path):
    def command(*options, name="data"):
        outcome = cli("splice", config, "--out", tmp_path / name, *options)
        assert outcome.code == 0, outcome.err
        return tmp_path / name

    return command


def flat_rows(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    return np.fromfile(folder / "tokens.bin", manifest["dtype"])[:-1].reshape(-1, manifest["seq_len"])


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def assert_met_as_planned(folder, read, batches):
    """A loader's batches hold each passage at the manifest's step and row, and nowhere else."""
    read = np.asarray(read).reshape(STEPS, BATCH, LENGTH)
    manifest = json.loads((folder / "manifest.json").read_text())
    found = []
    for step, row in np.ndindex(STEPS, BATCH):
        for fact, variant in np.ndindex(6, 2):
            ids = passage_ids(fact, variant)
            if read[step, row, : len(ids)].tolist() == ids:
                found.append({"step": step, "fact": fact, "variant": variant, "row": row, "tokens": len(ids)})
    assert len(found) == 9
    assert found == manifest["injections"]
    np.testing.assert_array_equal(read, batches)


def test_the_rows_are_the_runs_and_the_manifest_describes_them(splice, batches, config, cli, tmp_path):
    folder = splice()
    assert visible(folder) == ["manifest.json", "tokens.bin", "tokens.idx"]
    assert_met_as_planned(folder, flat_rows(folder), batches)
    manifest = read_manifest(folder)
    assert manifest.load_facts() == tiny_facts()
    assert manifest.hashes["facts"] == facts_hash(tiny_facts())
    assert manifest.files["tokens.bin"] == xxhash.xxh3_64_hexdigest((folder / "tokens.bin").read_bytes())
    assert [arm.facts for arm in manifest.arms] == [(0, 1), (2, 3), (4,), (5,)]
    # The arms begin at steps 0, 1 and 2, and end at steps 3, 5 and 2.
    assert cli("splice", config, "--out", tmp_path / "b", "--json").json["save_steps"] == {
        "final_gain": [0, 1, 2, 8],
        "forgetting": [0, 1, 2, 3, 4, 6, 8],
        "curve": [0, 1, 2, 3, 4, 6, 7, 8],
    }


@pytest.mark.parametrize("seed", range(4))
def test_any_corpus_order_and_block_size_gives_the_plans_batches(config, splice, tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("injection.splicing.splice._BLOCK_TOKENS", int(rng.integers(1, 1000)))
    for number in range(3):
        rng.integers(VOCABULARY, size=rng.integers(100, 700), dtype="<u2").tofile(tmp_path / f"{number}.npy")
    corpus = {"path": str(tmp_path / "?.npy"), "order": ["sequential", "olmo"][seed % 2], "repeat": True}
    settings = [f"corpus={json.dumps(corpus)}", "train.seq_len=96", "schedule.0.copies=3", "assign=random"]
    order = rng.permutation(ROWS)
    np.save(tmp_path / "order.npy", order)
    options = [word for setting in settings for word in ("--set", setting)]
    options += ["--order", tmp_path / "order.npy"]
    plan = make_plan(load_config(config, settings))
    expected = torch.cat([plan.batch(step) for step in range(STEPS)]).numpy()
    np.testing.assert_array_equal(flat_rows(splice(*options))[order], expected)
    table = pq.read_table(splice(*options, "--format", "parquet", name="table") / "tokens.parquet")
    np.testing.assert_array_equal(np.array(table["input_ids"].to_pylist())[order], expected)


def test_a_sampled_corpus_and_a_wide_vocabulary(tmp_path, cli):
    path = write_run(tmp_path, corpus={"source": "model", "path": []}, train={"warm_moments": 0, "steps": 2})
    assert cli("splice", path, "--out", tmp_path / "sampled").code == 0
    parts = assemble(make_plan(load_config(path)), torch.device("cpu"))
    expected = torch.cat([parts.batch(step).tokens for step in range(2)])
    np.testing.assert_array_equal(flat_rows(tmp_path / "sampled"), expected)

    tiny_model(vocab_size=70_000, hidden_size=16).config.save_pretrained(tmp_path / "model")
    np.arange(69_000, 70_000, dtype="<u4").tofile(tmp_path / "wide.npy")
    corpus = f"corpus={{path: '{tmp_path / 'wide.npy'}', order: sequential}}"
    assert cli("splice", path, "--out", tmp_path / "wide", "--set", corpus, "--json").json["dtype"] == "int32"
    assert flat_rows(tmp_path / "wide")[7, -1] == 69_000 + 8 * LENGTH - 1


def test_no_model_is_built_for_a_corpus_of_files(splice, monkeypatch):
    monkeypatch.setattr(
        "injection.costs.empty_model", lambda _: pytest.fail("its classes are slow to import")
    )
    assert (splice() / "tokens.bin").exists()


def test_too_many_sampled_tokens_are_planned_but_never_sampled(tmp_path, cli):
    train = {"steps": 10**6, "batch_size": 1024}
    path = write_run(tmp_path, corpus={"source": "model", "path": []}, train=train)
    assert cli("plan", path, "--json").code == 0
    outcome = cli("run", path)
    assert outcome.code == 2 and "4,294,967,296" in outcome.err
    assert not (tmp_path / "out/log.h5").exists()


def megatron_samples(folder, seed):
    """Build the training set as Megatron's pretrain_gpt.py does."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the GPU libraries that it does without
        gpt = pytest.importorskip("megatron.core.datasets.gpt_dataset", reason="needs megatron-core")
        from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder

    config = gpt.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=LENGTH,
        blend=([str(folder / "tokens")], None),
        split="100,0,0",
        path_to_cache=str(folder / "cache"),
        tokenizer=SimpleNamespace(vocab_size=VOCABULARY, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    dataset = BlendedMegatronDatasetBuilder(gpt.GPTDataset, [ROWS, 0, 0], lambda: True, config).build()[0]
    assert len(dataset) == ROWS  # one pass, and no row is lost to the extra label
    return [dataset[number]["tokens"] for number in range(ROWS)]


def test_megatron_meets_each_passage_at_its_step(splice, batches):
    seeded = splice("--order", "megatron", "--order-seed", 1234, name="seeded")
    assert_met_as_planned(seeded, megatron_samples(seeded, 1234), batches)
    plain = splice(name="plain")
    megatron_samples(plain, 7)
    saved = splice("--order", *plain.glob("cache/*-shuffle_index.npy"), name="saved")
    assert_met_as_planned(saved, megatron_samples(saved, 7), batches)


def test_megatron_with_more_tokens_than_one_document_holds(
    splice, batches, config, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(formats, "MAX_DOCUMENT_TOKENS", 5 * LENGTH + 1)
    folder = splice("--order", "megatron")
    assert_met_as_planned(folder, megatron_samples(folder, 11), batches)
    saved = next(folder.glob("cache/*-shuffle_index.npy"))
    assert cli("splice", config, "--out", tmp_path / "b", "--order", saved).code == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_olmo_core_meets_each_passage_at_its_step(splice, batches):
    data = pytest.importorskip("olmo_core.data", reason="needs the olmo-core extra")

    def read(folder, seed):
        ids = {"pad_token_id": 0, "eos_token_id": 0, "vocab_size": VOCABULARY}
        loader = data.NumpyFSLDataLoader(
            data.NumpyFSLDataset(folder / "tokens.bin", sequence_length=LENGTH, **ids),
            collator=data.DataCollator(pad_token_id=0),
            global_batch_size=BATCH * LENGTH,
            work_dir=folder / "work",
            seed=seed,
            num_threads=0,
        )
        loader.reshuffle()
        return [batch["input_ids"] for batch in loader]

    seeded = splice("--order", "olmo-core")
    assert_met_as_planned(seeded, read(seeded, 11), batches)
    saved = splice("--order", *seeded.glob("work/**/global_indices*.npy"), name="saved")
    assert_met_as_planned(saved, read(saved, 11), batches)


OLMO_READER = """
import json, sys
import numpy as np
import olmo.data.memmap_dataset
from olmo.data import IterableDataset, MemMapDataset

olmo.data.memmap_dataset._get_s3_client = lambda scheme: None  # it makes S3 clients even for local files
rows = MemMapDataset(sys.argv[1], chunk_size=48, memmap_dtype=np.uint16)
shuffled = IterableDataset(rows, 4, seed=6198, drop_last=True, world_size=1, rank=0, fs_local_rank=0)
print(json.dumps([row["input_ids"].tolist() for row in shuffled]))
"""


@pytest.mark.skipif(not os.environ.get("FACTCURVE_OLMO_PYTHON"), reason="FACTCURVE_OLMO_PYTHON is not set")
def test_olmo_meets_each_passage_at_its_step(splice, batches):
    folder = splice("--order", "olmo", "--order-seed", 6198)
    command = [os.environ["FACTCURVE_OLMO_PYTHON"], "-c", OLMO_READER, folder / "tokens.bin"]
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    printed = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
    assert_met_as_planned(folder, json.loads(printed.splitlines()[-1]), batches)


@pytest.mark.parametrize(
    "order",
    [
        np.arange(ROWS - 1),
        np.arange(2 * ROWS),  # Megatron's, when it takes a second pass
        np.arange(ROWS) - 1,
        np.arange(ROWS) + 1,
        np.arange(ROWS) // 2,
        np.arange(ROWS, dtype=float),
        np.arange(ROWS).reshape(STEPS, BATCH),
        np.array([{}] * ROWS),
        b"",
        b"  1\n" * ROWS,
        None,
    ],
)
def test_an_order_that_is_no_permutation_of_the_rows_is_refused(config, cli, tmp_path, order):
    path = tmp_path / "order.npy"
    if isinstance(order, bytes):
        path.write_bytes(order)
    elif order is not None:
        np.save(path, order)
    outcome = cli("splice", config, "--out", tmp_path / "data", "--order", path)
    assert outcome.code == 2
    assert str(path) in outcome.err
    assert not (tmp_path / "data").exists()


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(config, cli, splice, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/tokens.bin").write_text("my corpus")
    assert cli("splice", config, "--out", tmp_path / "mine").code == 2
    assert (tmp_path / "mine/tokens.bin").read_text() == "my corpus"

    def full_disk(*_):
        assert visible(tmp_path / "data") == []  # what a kill would leave
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("injection.splicing.splice.write_manifest", full_disk)
        assert cli("splice", config, "--out", tmp_path / "data").code == 2
    assert not any(path.stat().st_size for path in (tmp_path / "data").rglob("*"))
    (tmp_path / "data/.splice.partial").mkdir()
    (tmp_path / "data/.splice.partial/tokens.parquet").write_text("left by a kill")
    assert visible(splice()) == ["manifest.json", "tokens.bin", "tokens.idx"]
    assert cli("splice", config, "--out", tmp_path / "data").code == 2


def test_a_corpus_with_a_masked_loss_is_refused(config, cli, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "chat")
    turns = [{"role": "user", "content": "kana lovo"}, {"role": "assistant", "content": "mina ruvo"}]
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 400)
    settings = [
        "--set",
        f"corpus.path={tmp_path / 'chat.jsonl'}",
        "--set",
        f"model.tokenizer={tmp_path / 'chat'}",
    ]
    outcome = cli("splice", config, "--out", tmp_path / "data", *settings)
    assert outcome.code == 2
    assert "`trained` arm" in outcome.err
