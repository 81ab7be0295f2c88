import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from fictional_knowledge import InputError, Probe
from probes.log.hdf5 import read_hdf5
from probes.log.store import journal_path
from probes.log.types import Arm, Injection, Replies
from probes.log.writer import LogHeader, LogWriter, injection_record
from probes.measures import ANSWERED
from probes.records import REPLY_CLOCKS, reply_record

FIXTURES = Path(__file__).parents[1] / "fixtures"
HEADER = LogHeader(
    [Probe(0, "memorization", 0, "Ünï <b>", "a b"), Probe(1, "semantic", 0, "x", "c")],
    [Arm("seen", "duplicate", (0,)), Arm("control", "control", (1,))],
    {"tokens_per_step": 12},
    ["first passage", "second passage"],
    {"probes/offsets": np.array([0, 2, 3])},
)


def record(step):
    scores = {"steps": np.array([step]), "tokens/logprob": np.array([[-1, -3, -5]], np.float32) + step / 8}
    if not step:
        return scores
    update = {"train/step": np.array([step - 1]), "train/loss": np.array([10.0 - step])}
    return scores | update | injection_record([Injection(step - 1, 0, 0, 1, 7)] if step % 2 else [])


def write(path, steps):
    writer = LogWriter(path)
    writer.create(HEADER, record(0))
    for step in range(1, steps + 1):
        writer.append(record(step))
    return writer


def assert_holds(path, steps):
    log = read_hdf5(path)
    assert log.steps.tolist() == list(range(steps + 1))
    np.testing.assert_array_equal(log.logprob, [[-2 + step / 8, -5 + step / 8] for step in range(steps + 1)])
    assert log.injections == tuple(Injection(step, 0, 0, 1, 7) for step in range(0, steps, 2))
    assert list(log.train.get("loss", [])) == [10.0 - step for step in range(1, steps + 1)]
    assert (list(log.probes), list(log.arms), log.tokens_per_step) == (HEADER.probes, HEADER.arms, 12)
    return log


def test_a_log_reads_the_same_while_written_and_when_finished(tmp_path):
    path = tmp_path / "log.h5"
    with write(path, 5) as writer:
        assert "has not finished" in assert_holds(path, 5).warnings[0]
        writer.finish()
    assert assert_holds(path, 5).warnings == ()
    assert not journal_path(path).exists()
    with h5py.File(path) as file:
        assert (file.attrs["format_version"], file["tokens/logprob"].shape) == (2, (6, 3))
    assert read_hdf5(path, reduce="sum").logprob[0].tolist() == [-4, -5]
    assert read_hdf5(path, span="first").logprob[0].tolist() == [-1, -5]
    with pytest.raises(InputError, match=r"probe\.sentences"):
        read_hdf5(path, span="sentence")


def test_a_journal_cut_at_any_byte_gives_the_whole_steps_before_the_cut(tmp_path):
    path = tmp_path / "log.h5"
    with write(path, 1) as writer:
        first_end = journal_path(path).stat().st_size
        writer.append(record(2))
    whole = journal_path(path).read_bytes()
    for size in sorted({*range(0, len(whole), 11), first_end - 1, first_end, len(whole) - 1, len(whole)}):
        journal_path(path).write_bytes(whole[:size])
        assert_holds(path, (size >= first_end) + (size == len(whole)))


def test_damage_inside_the_journal_and_a_missing_journal_are_reported(tmp_path):
    path = tmp_path / "log.h5"
    with write(path, 1) as writer:
        place = journal_path(path).stat().st_size + 40
        writer.append(record(2))
        writer.append(record(3))
    data = bytearray(journal_path(path).read_bytes())
    data[place] ^= 1
    journal_path(path).write_bytes(data)
    assert "damaged after step 1" in assert_holds(path, 1).warnings[-1]
    journal_path(path).unlink()
    assert "Copy both files" in assert_holds(path, 0).warnings[-1]


def test_a_journal_that_was_folded_already_is_not_counted_twice(tmp_path):
    path = tmp_path / "log.h5"
    with write(path, 3) as writer:
        stale = journal_path(path).read_bytes()
        writer.finish()
    journal_path(path).write_bytes(stale)
    assert_holds(path, 3)


@pytest.mark.parametrize("step", [0, 2, 3, 5])
def test_resuming_drops_exactly_what_came_after_the_checkpoint(tmp_path, step):
    path = tmp_path / "log.h5"
    write(path, 5).close()
    with LogWriter(path) as writer:
        writer.resume(step)
        assert_holds(path, step)
        for later in range(step + 1, 8):
            writer.append(record(later))
        writer.finish()
    assert_holds(path, 7)


def test_the_snapshot_is_rewritten_ever_more_rarely(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    path, folds = tmp_path / "log.h5", 0
    with LogWriter(path) as writer:
        writer.create(HEADER)
        for step in range(600):
            writer.append({"steps": np.array([step]), "tokens/logit": np.zeros((1, 2000), np.float32)})
            writer.sync()
            folds += journal_path(path).stat().st_size < 100
    assert 3 <= folds <= np.log2(600)


def test_a_second_writer_and_an_existing_log_are_refused(tmp_path):
    path = tmp_path / "log.h5"
    with write(path, 2), pytest.raises(InputError, match="another process is writing"):
        LogWriter(path)
    with LogWriter(path) as writer, pytest.raises(InputError, match="exists already"):
        writer.create(HEADER)
    assert_holds(path, 2)


def test_other_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "log.h5"
    with write(path, 2) as writer:
        writer.finish()
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:2000])
    h5py.File(tmp_path / "other.h5", "w").close()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    for name, message in {
        "cut.h5": "truncated",
        "other.h5": "not a factcurve log",
        "log.h5": "Upgrade",
    }.items():
        with pytest.raises(InputError, match=message):
            read_hdf5(tmp_path / name)


def test_the_stored_log_and_journal_of_format_1_open(tmp_path):
    shutil.copytree(FIXTURES / "log-v1", tmp_path, dirs_exist_ok=True)
    assert assert_holds(tmp_path / "log.h5", 5).passages == ("first passage", "second passage")


def write_with_measurement(path):
    writer = LogWriter(path)
    writer.declare({"measurements/m": "measurements/m/steps"})
    writer.create(HEADER, record(0))
    for step in range(1, 8):
        own = {"measurements/m/steps": np.array([step]), "measurements/m/values": np.array([[step, -1.0]])}
        writer.append(record(step) | (own if step % 3 == 0 else {}))
        if step == 4:
            writer.resume(4)
    return writer


def test_rows_keep_their_own_steps(tmp_path):
    with write_with_measurement(path := tmp_path / "log.h5") as writer:
        assert assert_holds(path, 7).measurements["m"].steps.tolist() == [3, 6]
        with pytest.raises(ValueError, match="needs its step"):
            writer.append({"measurements/m/values": np.zeros((1, 2))})
        writer.resume(5)
    assert assert_holds(path, 5).measurements["m"].values.tolist() == [[3, -1]]


def test_the_stored_log_and_journal_of_format_2_open():
    steps, values = assert_holds(FIXTURES / "log-v2/log.h5", 7).measurements["m"]
    assert (steps.tolist(), values.tolist()) == ([3, 6], [[3, -1], [6, -1]])


RENAMED = [Arm("new name", "duplicate", (0,)), HEADER.arms[1]]


def test_a_fork_has_its_parents_rows_and_leaves_the_parent_alone(tmp_path):
    with write_with_measurement(parent := tmp_path / "parent/log.h5"):  # still being written
        before = {path: path.read_bytes() for path in parent.parent.iterdir()}
        with LogWriter(path := tmp_path / "log.h5") as writer:
            with pytest.raises(InputError, match="ends at step 7"):
                writer.fork(parent, 8)
            writer.fork(parent, 5, {"branch": 5})
            writer.append(record(6))
            log = assert_holds(path, 6)
            with pytest.raises(InputError, match="exists already"):
                writer.fork(parent, 5)
        with LogWriter(tmp_path / "renamed.h5") as writer:
            writer.fork(parent, 0, arms=RENAMED)
        assert before == {path: path.read_bytes() for path in parent.parent.iterdir()}
    assert (log.meta["branch"], log.measurements["m"].steps.tolist()) == (5, [3])
    assert list(read_hdf5(tmp_path / "renamed.h5").arms) == RENAMED


def test_the_stored_log_with_checksums_opens():
    assert assert_holds(FIXTURES / "log-v2/checksummed.h5", 7).measurements["m"].steps.tolist() == [3, 6]


SAID = {0: ["", "c"], 3: ["A b, <i>\x1b", "c"], 6: ["北京 " * 40, "c d"]}  # wider from step to step
ASKED = [replace(HEADER.probes[0], aliases=("北京",), chat=True), replace(HEADER.probes[1], replaces=0)]


def write_with_replies(path):
    """The first two rows of replies are in the snapshot, and the last is in the journal."""
    writer = LogWriter(path)
    writer.declare(REPLY_CLOCKS)
    for step in range(8):
        rows = record(step)
        if step in SAID:
            flags = np.array([[[False, step > 0]], [[True, step > 0]]])
            rows |= reply_record(Replies(np.array([step]), np.array([SAID[step]], object), *flags))
        if step:
            writer.append(rows)
        else:
            writer.create(replace(HEADER, probes=ASKED), rows)
        if step == 4:
            writer.resume(4)
    return writer


def assert_holds_replies(path, rows=3):
    log = read_hdf5(path)
    assert list(log.probes) == ASKED
    assert list(zip(log.replies.steps, log.replies.texts.tolist(), strict=True)) == list(SAID.items())[:rows]
    answered = ANSWERED.compute(log)
    np.testing.assert_array_equal(answered[::3], [[0, np.nan], [1, 0], [1, 1]][:rows])
    assert np.isnan(answered[1:3]).all() and "unanswerable-probes" in [w.code for w in log.warnings]


def test_replies_survive_the_journal_a_fork_and_a_fold(tmp_path):
    with write_with_replies(path := tmp_path / "log.h5") as writer:
        assert_holds_replies(path)
        with LogWriter(tmp_path / "fork.h5") as fork:
            fork.fork(path, 5)
        writer.finish()
    assert_holds_replies(path)
    assert_holds_replies(tmp_path / "fork.h5", rows=2)
    with h5py.File(path) as file:
        assert file["replies/text"].asstr()[:].tolist() == list(SAID.values())
        assert file.attrs["format_version"] == 3


def test_the_stored_log_and_journal_of_format_3_open():
    assert_holds_replies(FIXTURES / "log-v3/log.h5")


@pytest.mark.parametrize(
    ("change", "version"),
    [
        ({"probes": [replace(probe, aliases=("d",)) for probe in HEADER.probes]}, 2),
        ({"probes": [replace(probe, chat=True) for probe in HEADER.probes]}, 3),
        ({"probes": [HEADER.probes[0], ASKED[1]]}, 3),
        ({"arms": [Arm("own", "trained", (0, 1))]}, 3),
    ],
)
def test_a_log_that_an_earlier_reader_would_misread_has_a_later_format(tmp_path, change, version):
    with LogWriter(tmp_path / "log.h5") as writer:
        writer.create(replace(HEADER, **change), record(0))
        writer.finish()
    with h5py.File(tmp_path / "log.h5") as file:
        assert file.attrs["format_version"] == version
