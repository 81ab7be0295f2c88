"""Each kind of stored file, damaged at many places, gives the right result or an error that names it."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from factcurve.studies.forecast.saved import load_forecaster, to_arrays
from factcurve.studies.select.shards import CachedScore, shards
from factcurve_core import collectives
from factcurve_core.errors import InputError
from fictional_knowledge import Probe
from injection.config import CorpusConfig
from injection.corpus import order, sampled
from injection.corpus.text import tokenised
from injection.training import checkpoints
from injection.training.checkpoints import latest_step, read_checkpoint, save_checkpoint
from probes import read_log
from probes.log import checked, store
from probes.log.store import StoredLog, journal_path
from probes.log.types import Arm, Injection, Replies
from probes.log.writer import LogHeader, LogWriter, injection_record
from probes.records import REPLY_CLOCKS, reply_record
from tests.factcurve.studies.test_folder import never, opened
from tests.tiny import tiny_tokenizer

FIXTURES = Path(__file__).parent / "fixtures"
BLOCK = 4096


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setenv("FACTCURVE_CACHE", str(tmp_path / "cache"))


def zeroed(data, start, size=BLOCK):
    return (data[:start] + bytes(size) + data[start + size :])[: len(data)]


def damaged(path, places=6):
    """Damage `path` in turn: each disk block zeroed, then zeros, a flipped bit and a cut at random places."""
    sound, rng = path.read_bytes(), np.random.default_rng(0)
    versions = [zeroed(sound, start) for start in range(0, len(sound), BLOCK)]
    for at in rng.integers(0, len(sound), places).tolist():
        flipped = sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]
        versions += [zeroed(sound, at, int(2 ** rng.uniform(3, 15))), flipped, sound[:at]]
    for data in versions:
        if data != sound:
            path.write_bytes(data)
            yield
    path.write_bytes(sound)


def refusals(path, read, places=6):
    """Return how often damage to `path` was refused by name. Otherwise it must make no difference."""
    expected, count = read(), 0
    for _ in damaged(path, places):
        try:
            np.testing.assert_equal(read(), expected)
        except InputError as error:
            assert path.name in str(error) or "later factcurve" in str(error)
            count += 1
    return count


def write_log(path, finish=True):
    rng = np.random.default_rng(0)
    probes = [Probe(n, "semantic", 0, f"the input of probe {n} " * 3, f"é {n}") for n in range(60)]
    arms = [Arm("seen", "duplicate", tuple(range(30))), Arm("control", "control", tuple(range(30, 60)))]
    tables = {"probes/offsets": np.arange(61) * 2, "probes/minus_one": np.full(1500, -1)}
    header = LogHeader(probes, arms, {"files": ["a.npy"] * 900}, ["a passage " * 9] * 60, tables)

    def record(step):
        rows = {"steps": np.array([step]), "tokens/logprob": -rng.random((1, 120), np.float32)}
        update = {"train/step": np.array([step - 1]), **injection_record([Injection(step - 1, step)])}
        if step % 10 == 0:
            texts = np.array([[f"reply {n} at {step}" for n in range(60)]], object)
            rows |= reply_record(Replies(np.array([step]), texts, *np.ones((2, 1, 60), bool)))
        return rows | (update if step else {})

    writer = LogWriter(path)
    writer.declare(REPLY_CLOCKS)
    writer.create(header, record(0))
    for step in range(1, 30):
        writer.append(record(step))
    if finish:
        writer.finish()
    return writer


def contents(path):
    log = read_log(path)
    with StoredLog(path) as stored:
        tables = [stored.read(name) for name in stored.static_names()]
    return vars(log), tables


def test_a_log(tmp_path, monkeypatch):
    monkeypatch.setattr(checked, "CHUNK_BYTES", 2048)  # so that some are zeroed whole
    monkeypatch.setattr(store, "BLOCK_BYTES", 3000)
    write_log(path := tmp_path / "log.h5").close()
    assert refusals(path, lambda: contents(path), places=12) > 35


def test_plain_h5py_reads_a_log_and_notices_damage(tmp_path):
    write_log(path := tmp_path / "log.h5").close()
    with h5py.File(path) as file:
        assert (file.attrs["status"], file["probes/target"].asstr()[3]) == ("finished", "é 3")
        chunks = {
            name: file[name].id.get_chunk_info(0) for name in ("steps", "tokens/logprob", "probes/input")
        }
    sound = path.read_bytes()
    for name, chunk in chunks.items():
        path.write_bytes(zeroed(sound, chunk.byte_offset, chunk.size))
        with h5py.File(path) as file, pytest.raises(OSError, match="filter"):
            file[name][:]
        with pytest.raises(InputError, match=f"log.h5 is damaged in '{name}'"):
            read_log(path)


def test_a_log_without_checksums_shows_a_lost_block_and_never_hangs(tmp_path):
    path = Path(shutil.copy(FIXTURES / "run-v1/out/log.h5", tmp_path))
    heap = path.read_bytes().index(b"GCOL")
    with h5py.File(path, "r+") as file:
        file["sentence/logprob_mean"] = np.full((3, 2000), -1, np.float32)
        scores = file["sentence/logprob_mean"].id.get_offset()
    sound = path.read_bytes()
    read_log(path)
    for start, size in ((heap + 40, 200), (heap + 16, 16), (BLOCK, BLOCK), (scores + 100, BLOCK)):
        path.write_bytes(zeroed(sound, start, size))
        with pytest.raises(InputError, match=r"log\.h5 is damaged"):
            read_log(path)


def test_a_journal(tmp_path):
    write_log(path := tmp_path / "log.h5", finish=False).close()
    whole = read_log(path).logprob
    for _ in damaged(journal_path(path), places=4):
        rows = read_log(path).logprob
        np.testing.assert_array_equal(rows, whole[: len(rows)])
        with StoredLog(path) as log, pytest.raises(InputError, match=r"log\.h5\.journal"):
            log.check_journal(29)
    with StoredLog(path) as log:
        log.check_journal(29)


def test_a_journal_that_is_damaged_under_its_writer_leaves_no_gap(tmp_path):
    with write_log(path := tmp_path / "log.h5", finish=False) as writer:
        with open(journal_path(path), "r+b") as file:
            file.seek(BLOCK)
            file.write(bytes(BLOCK))
        with pytest.raises(InputError, match="damaged or removed while it was being written"):
            writer.finish()


def engine(seed, size=900):
    rng = np.random.default_rng(seed)
    states = {
        name: {
            key: torch.from_numpy(rng.random(size, np.float32)) for key in ("weight", "exp_avg", "exp_avg_sq")
        }
        for name in "abcd"
    }
    return SimpleNamespace(updates=seed, states=states.items)


def assert_restores(folder, step, size=900):
    state = read_checkpoint(folder, step)
    assert state.updates == step
    for name, tensors in engine(step, size).states():
        torch.testing.assert_close(state.read(name), tensors, rtol=0, atol=0)


def test_a_checkpoint(tmp_path, caplog):
    for step in (1, 2):
        save_checkpoint(tmp_path, step, engine(step), keep=2)
    for path in (tmp_path / "step-2/checkpoint.json", tmp_path / "step-2/1.safetensors"):
        for _ in damaged(path, places=12):
            caplog.clear()
            assert_restores(tmp_path, step := latest_step(tmp_path))
            if step == 1:
                assert path.name in caplog.text
                with pytest.raises(InputError, match=path.name):
                    assert_restores(tmp_path, 2)
    assert latest_step(tmp_path) == 2
    for step in (1, 2):
        (tmp_path / f"step-{step}/0.safetensors").unlink()
    assert latest_step(tmp_path) == 0


def test_stored_checkpoints_open_and_format_1_shows_a_lost_block(tmp_path):
    assert_restores(FIXTURES / "checkpoint-v2", 3, size=2)
    folder = shutil.copytree(FIXTURES / "run-v1/out/checkpoints", tmp_path / "old")
    assert latest_step(folder) == 2
    path = max(folder.glob("*/*.safetensors"), key=lambda path: path.stat().st_size)
    sound = path.read_bytes()
    for data in (zeroed(sound, BLOCK), zeroed(sound, 0), sound[:-4]):
        path.write_bytes(data)
        assert latest_step(folder) == 0


def test_a_rank_goes_on_gathering_while_it_writes(tmp_path, monkeypatch):
    """Rank 0 of two writes parameter 0. Rank 1 can write only if rank 0 joins in gathering parameter 1."""
    gathered, write = threading.Event(), checkpoints._write_tensors

    def states():
        for name, tensors in engine(0).states():
            if name == "b":
                gathered.set()
            yield name, tensors

    monkeypatch.setattr(collectives, "world_size", lambda: 2)
    monkeypatch.setattr(collectives, "gathered", lambda own: [own, ["b", "d"]])
    monkeypatch.setattr(checkpoints, "_write_tensors", lambda *a: write(*a) if gathered.wait(60) else None)
    _, checksums = checkpoints._write_parameters(tmp_path, SimpleNamespace(states=states))
    assert all(checksums) and checksums[1::2] == ["b", "d"]
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["0", "2"]


@pytest.fixture(params=["corpora", "orders", "sampled", "scores"])
def cache(request, tmp_path, monkeypatch):
    """The name of a cache, and a function that reads some 10 KiB through it."""
    (tmp_path / "a.txt").write_text("kana lono zesta kavith\n" * 600)
    tokenizer, corpus = tiny_tokenizer(), CorpusConfig(path=str(tmp_path / "a.txt"))
    monkeypatch.setattr(order, "_UNCACHED_ROWS", 4)
    monkeypatch.setattr(sampled, "sample_rows", lambda _, __, draws: (draws[..., 0] * 999).long() + 1)
    train = SimpleNamespace(batch_size=128, seq_len=25, steps=1, warm_moments=0)
    config = SimpleNamespace(train=train, corpus=CorpusConfig(source="model"), corpus_seed=0)
    score = CachedScore("length", 1, lambda texts: np.arange(1.0, 1500))
    readers = {
        "corpora": lambda: tokenised(corpus, tokenizer, None).read(0, 10**6),
        "orders": lambda: np.array(order.shuffled_rows(3000, 1)),
        "sampled": lambda: sampled.SampledCorpus(config, None, "weights", 0).batch(0, range(128)),
        "scores": lambda: score(next(shards(["text"]))),
    }
    return request.param, readers[request.param]


def test_a_cache(cache, tmp_path, caplog):
    name, read = cache
    expected = read()
    (path,) = (path for path in (tmp_path / "cache/v1" / name).rglob("[!.]*") if path.is_file())
    assert refusals(path, read, places=3) == 0 and f"{path} is damaged" in caplog.text
    (stamp,) = path.parent.glob(".*.checksum")
    assert refusals(stamp, read, places=1) == 0
    sound = path.read_bytes()
    for data in (sound[: len(sound) // 4 * 2], zeroed(sound, BLOCK), sound):  # as stored without a checksum
        stamp.unlink()
        path.write_bytes(data)
        np.testing.assert_array_equal(read(), expected)
    assert stamp.exists() == (name in ("corpora", "orders"))  # what takes a model to make is kept


def test_a_studys_results(tmp_path):
    values = np.random.default_rng(0).random(700)

    def read(result=never, arrays=never):
        with opened(tmp_path / "out") as folder:
            return folder.result("a", result), folder.arrays("b", arrays)

    read(lambda: {"losses": values.tolist()}, lambda: {"x": values, "y": np.arange(3)})
    for name in ("study.json", "units/a/result.json", "units/b/result.npz"):
        assert refusals(tmp_path / "out" / name, read, places=15) > 35


def test_a_study_of_format_2_resumes(tmp_path):
    with opened(shutil.copytree(FIXTURES / "study-v2", tmp_path / "out")) as folder:
        assert folder.result("first", never) == {"loss": 1.5}


def test_a_forecaster(tmp_path):
    path = Path(shutil.copy(FIXTURES / "forecaster-v1.npz", tmp_path))

    def read():
        about, forecasters = load_forecaster(path)
        return about, to_arrays(forecasters), forecasters.upstream.states.numpy()

    assert refusals(path, read, places=12) > 25
