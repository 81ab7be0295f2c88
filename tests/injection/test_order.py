"""The order of rows. test_olmo.py checks it against ai2-olmo's loader too."""

from types import SimpleNamespace

import numpy as np
import pytest

from factcurve_core.errors import InputError
from injection.config import CorpusConfig
from injection.corpus import order
from injection.corpus.files import FileCorpus
from injection.corpus.order import RowOrder


def settings(batch_size=4, seed=3, path="x.npy", steps=1, **corpus):
    train = SimpleNamespace(batch_size=batch_size, seq_len=8, steps=steps, start_token=False)
    return SimpleNamespace(corpus=CorpusConfig(path=path, **corpus), train=train, corpus_seed=seed)


def naive_order(rows, seed):
    numbers = np.arange(rows, dtype=np.uint32)
    np.random.Generator(np.random.PCG64(seed)).shuffle(numbers)
    return numbers


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_batches_are_those_of_olmo_cores_loader(tmp_path, dtype):
    data = pytest.importorskip("olmo_core.data", reason="needs the olmo-core extra")
    paths = [tmp_path / f"part-{number}.npy" for number in range(3)]
    for number, (path, count) in enumerate(zip(paths, (83, 64, 71), strict=True)):
        np.random.default_rng(number).integers(1, 300, count).astype(dtype).tofile(path)
    ids = {"pad_token_id": 0, "eos_token_id": 0, "vocab_size": 300}
    loader = data.NumpyFSLDataLoader(
        data.NumpyFSLDataset(*paths, sequence_length=8, dtype=dtype, **ids),
        collator=data.DataCollator(pad_token_id=0),
        global_batch_size=4 * 8,
        work_dir=tmp_path / "work",
        seed=3,
        num_threads=0,
    )
    expected = []
    for epoch in (1, 2, 3):
        loader.reshuffle(epoch)
        expected += [batch["input_ids"].numpy() for batch in loader]
        loader.reset()
    assert len(expected) == 18

    def batches(count, **corpus):
        opened = FileCorpus(settings(path=str(tmp_path / "part-*.npy"), repeat=True, **corpus), None, 300)
        return [
            np.concatenate([opened.batch(s, range(2)), opened.batch(s, range(2, 4))]) for s in range(count)
        ]

    for start in range(18):
        np.testing.assert_array_equal(
            batches(18 - start, order="olmo-core", start_step=start), expected[start:]
        )
    np.testing.assert_array_equal(batches(10, order="olmo-core", epoch=1, start_row=8), expected[8:])
    (saved,) = (tmp_path / "work").rglob("global_indices*epoch3*.npy")
    np.testing.assert_array_equal(batches(4, indices=saved, start_step=2, seed=99), expected[14:])


def test_any_start_gives_the_rest_of_the_same_stream():
    rng = np.random.default_rng(0)
    for _ in range(60):
        size, seed, start = (int(n) for n in rng.integers(1, 9, 3))
        rows = size + int(rng.integers(0, 20))
        epochs = [naive_order(rows, seed + epoch)[: rows // size * size] for epoch in range(20)]
        expected = np.concatenate(epochs).reshape(-1, size)
        opened = RowOrder(settings(size, seed, start_step=start), rows, "olmo")
        for step in rng.permutation(10):
            np.testing.assert_array_equal(opened.rows(int(step)), expected[start + step])


def test_a_start_between_batches_and_the_steps_that_warm_up():
    opened, expected = RowOrder(settings(start_row=6), 21, "olmo"), naive_order(21, 3)
    assert opened.steps_without_repeat == 3
    np.testing.assert_array_equal(
        np.concatenate([opened.rows(step) for step in range(-1, 3)]), expected[2:18]
    )
    np.testing.assert_array_equal(opened.rows(3), naive_order(21, 4)[:4])


def test_a_corpus_smaller_than_a_batch_repeats():
    expected = np.concatenate([naive_order(3, 3 + epoch) for epoch in range(6)])
    np.testing.assert_array_equal(RowOrder(settings(8), 3, "olmo").rows(1), expected[8:16])


def test_a_position_goes_on_with_the_same_batches():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, rows, start, epoch, step = (
            int(rng.integers(*span)) for span in ((1, 7), (1, 25), (30,), (3,), (12,))
        )
        name = str(rng.choice(["olmo", "olmo-core", "sequential"]))
        parent = RowOrder(settings(size, start_row=start, epoch=epoch), rows, name)
        epoch, start = parent.position(step)
        branch = RowOrder(settings(size, start_row=start, epoch=epoch), rows, name)
        for later in range(10):
            np.testing.assert_array_equal(branch.rows(later), parent.rows(step + later))
    assert RowOrder(settings(), 21, "olmo").position(5) == (0, 20)  # the next batch is not in this epoch


def test_a_corpus_that_begins_at_a_later_step(tmp_path):
    np.arange(1, 161, dtype="u2").tofile(path := tmp_path / "a.npy")
    corpus = FileCorpus(settings(path=str(path), order="sequential", steps=103, first_step=100), None, 300)
    assert corpus.batch(101, range(4))[:, 0].tolist() == [33, 41, 49, 57]
    assert (corpus.position(102), corpus.passes_per_step) == ((0, 8), 4 / 20)
    assert corpus.rows.occurs(160) and not corpus.rows.occurs(0)


def test_long_orders_are_shuffled_when_the_corpus_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "_UNCACHED_ROWS", 4)
    table = np.arange(1, 161, dtype="u2").reshape(20, 8)
    table.tofile(path := tmp_path / "a.npy")
    corpus = FileCorpus(settings(path=str(path), steps=11, repeat=True), None, 300)
    expected = table[np.concatenate([naive_order(20, seed) for seed in (3, 4, 5)])[:44]]
    monkeypatch.setattr(np.random, "PCG64", lambda _: pytest.fail("shuffled during training"))
    np.testing.assert_array_equal(np.concatenate([corpus.batch(s, range(4)) for s in range(11)]), expected)


def test_indices_that_are_cut_off_never_wrap_around(tmp_path, caplog):
    np.full(800, 99, "u2").tofile(path := tmp_path / "a.npy")

    def opened(entries, **corpus):
        naive_order(100, 0)[:entries].tofile(tmp_path / "i.npy")
        return FileCorpus(settings(path=str(path), indices=tmp_path / "i.npy", **corpus), None, 300)

    opened(60, start_step=14)
    for repeat in (False, True):
        with pytest.raises(InputError, match=r"i\.npy is too short\. It orders 60 of the corpus's 100"):
            opened(60, start_step=15, repeat=repeat)
    with pytest.raises(InputError, match="lasts for 0 steps"):
        opened(98, start_step=24)
    opened(98, start_step=24, repeat=True)
    assert "repeats its order" in caplog.text


def test_indices_are_known_by_all_of_their_values(tmp_path):
    numbers = naive_order(200_000, 1)
    numbers.tofile(tmp_path / "plain.npy")
    np.save(tmp_path / "header.npy", numbers.astype(np.int64))
    numbers[[100_000, 100_001]] = numbers[[100_001, 100_000]]
    numbers.tofile(tmp_path / "swapped.npy")
    plain, header, swapped = (
        RowOrder(settings(indices=tmp_path / f"{name}.npy"), 200_000, "olmo").identity
        for name in ("plain", "header", "swapped")
    )
    assert plain == header != swapped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (naive_order(101, 0).tobytes(), "names row 100, but the corpus has 100"),
        (naive_order(100, 0).astype(np.int64).tobytes(), "int64 without a header"),
        (bytes(400), "not written to the end"),
        (naive_order(100, 0)[:80].tobytes() + bytes(80), "only zeros from entry 80"),
        (naive_order(100, 0).tobytes()[:-1], "truncated"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n.", "LFS"),
    ],
    ids=["beyond", "int64", "zeros", "unfinished", "truncated", "empty", "pointer"],
)
def test_indices_that_do_not_fit(tmp_path, content, message):
    (tmp_path / "i.npy").write_bytes(content)
    with pytest.raises(InputError, match=message):
        RowOrder(settings(indices=tmp_path / "i.npy"), 100, "olmo")


def test_indices_of_a_smaller_corpus_are_pointed_out(tmp_path, caplog):
    naive_order(100, 0)[:96].tofile(tmp_path / "i.npy")
    RowOrder(settings(indices=tmp_path / "i.npy"), 100, "olmo")
    assert not caplog.text
    RowOrder(settings(indices=tmp_path / "i.npy"), 200, "olmo")
    assert "of the corpus's 200 rows" in caplog.text
