import gzip
import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
import zstandard

from fictional_knowledge import InputError
from probes import read_log
from probes.log.types import Arm, Injection
from probes.reading import convert_log
from probes.released import steps_json
from tests.logs import codes, store_as_earlier_release

PREFIXES = ("mem", "gen", "gen_hard")
SUFFIXES = ("target", "first", "full")
LOSS = (
    np.random.default_rng(0).uniform(1, 9, (3, 6, 4, 3, 2)).astype(np.float32)
)  # span, step, fact, kind, index
EXPECTED = -LOSS.reshape(3, 6, -1)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 500000000\n"


def schedule(facts):
    return [Arm("once", "once", (0, 1)), Arm("control", "control", tuple(range(2, facts)))], [Injection(0, 0)]


def entries():
    return [
        {"step": 500 + 10 * step}
        | {
            f"{prefix}_{suffix}": LOSS[span, step, :, kind].tolist()
            for kind, prefix in enumerate(PREFIXES)
            for span, suffix in enumerate(SUFFIXES)
        }
        | {"def": [2.0] * 4}
        for step in range(6)
    ]


def read(tmp_path, content, **options):
    path = tmp_path / "log.dat"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(path, **{"schedule": schedule} | options)


def write_pickles(folder):
    folder.mkdir()
    for step in range(6):
        for rank, facts in enumerate(([0, 1, 2], [2, 3])):  # both ranks score fact 2
            places = [(f, k, i) for f in facts for k in range(3) for i in range(2)]
            batch = {
                suffix: [float(LOSS[s, step, *p]) for p in places] + [2.0]
                for s, suffix in enumerate(SUFFIXES)
            }
            labels = [f"{('mem', 'gen', 'hard_gen')[k]}-{f}-{i}" for f, k, i in places]
            batch["metadata"] = (*labels, f"def-{facts[0]}-0")
            (folder / f"{95 + step}-{rank}.pkl").write_bytes(pickle.dumps([batch]))
    return folder


@pytest.mark.parametrize("chunk", [97, 2**22])
@pytest.mark.parametrize(
    "save",
    [
        lambda rows: json.dumps(rows, indent=4),
        lambda rows: json.dumps(rows, separators=(",", ":"), sort_keys=True),
        lambda rows: "\ufeff" + json.dumps(rows, indent=1).replace("\n", "\r\n") + "\r\n",
        lambda rows: json.dumps(rows).encode("utf-16"),
        lambda rows: "\n".join(map(json.dumps, rows)),
        lambda rows: json.dumps(rows[::-1]),
        lambda rows: json.dumps([row | {"note": 'a "} \\', "more": {"step": 1, "x": {}}} for row in rows]),
    ],
)
def test_per_step_json_however_it_is_saved(tmp_path, monkeypatch, save, chunk):
    monkeypatch.setattr(steps_json, "CHUNK", chunk)
    log = read(tmp_path, save(entries()))
    assert np.array_equal(log.logprob, EXPECTED[0])
    assert (log.steps.tolist(), log.meta["first_step"]) == ([0, 10, 20, 30, 40, 50], 500)
    assert [(p.fact, p.kind, p.index) for p in log.probes[5:7]] == [
        (0, "composition", 1),
        (1, "memorization", 0),
    ]


def test_nulls_become_nan_at_every_level(tmp_path):
    rows, expected = entries(), -LOSS[0]
    rows[0]["gen_target"], expected[0, :, 1] = None, np.nan
    rows[0]["mem_target"][1], expected[0, 1, 0] = None, np.nan
    rows[2]["mem_target"][3], expected[2, 3, 0] = [None, float("nan")], np.nan
    del rows[3]["gen_hard_target"]
    expected[3, :, 2] = np.nan
    assert np.array_equal(read(tmp_path, json.dumps(rows)).logprob, expected.reshape(6, -1), equal_nan=True)


def test_a_step_logged_twice_keeps_the_later(tmp_path):
    rows = entries()
    log = read(tmp_path, json.dumps([rows[0], rows[5] | {"step": 510}, *rows[1:]]))
    assert np.array_equal(log.logprob, EXPECTED[0]) and "twice" in log.warnings[0]


def test_a_cut_at_any_place_is_called_truncated(tmp_path):
    text = json.dumps(entries())
    for cut in [*range(20, len(text), 211), text.index("}") + 1, text.index("}") + 2, len(text) - 1]:
        with pytest.raises(InputError, match="truncated"):
            read(tmp_path, text[:cut])


def changed(key, value):
    rows = entries()
    rows[2][key] = value
    return json.dumps(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS, "Git LFS pointer"),
        ("", "is empty"),
        ('[{"train_context": "facts, not a log"}]', "is not a log"),
        (b"PK\x03\x04", "compressed"),
        (changed("step", "ten"), "entry 3: 'step' must be a whole number"),
        (changed("mem_target", [[1, 2]]), "step 520: 'mem_target' has 1 facts"),
        (changed("mem_target", [[1, 2], [1], [1, 2, 3], [1, 2]]), "fact 1 has 1 values"),
        (changed("mem_target", [[1, "x"]] * 4), "list of numbers"),
        (changed("mem_target", [[1, -2]] * 4), "step 520: a value is negative"),
        (changed("mem_target", "@").replace('"@"', "[" * 5000), "not valid JSON"),
        (json.dumps(entries()) * 2, "after entry 6"),
        (pickle.dumps([Fraction(1, 2)]), "names the class or function fractions.Fraction"),
        (pickle.dumps([]), "Give the folder"),
    ],
    ids=range(13),
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_what_the_file_does_not_say_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"has 4 facts.*--schedule"):
        read(tmp_path, json.dumps(entries()), schedule=None)
    with pytest.raises(InputError, match="no sums"):
        read(tmp_path, json.dumps(entries()), reduce="sum")


def test_pickles_are_merged_over_ranks_and_ordered_by_number(tmp_path):
    folder = write_pickles(tmp_path / "ppl_logs")
    log = read_log(tmp_path, "first", schedule=schedule)
    assert np.array_equal(log.logprob, EXPECTED[1]) and log.steps.tolist() == list(range(6))
    (folder / "97-1.pkl").unlink()
    log = read_log(folder, schedule=schedule)
    assert np.isnan(log.logprob).sum() == 6 and "first step 97" in log.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS.encode(), "Git LFS pointer"),
        (pickle.dumps([{"first": [1.0] * 50}])[:40], "truncated"),
        (pickle.dumps([np.float32(1)]), "names the class or function numpy"),
        (pickle.dumps([{1, 2}], protocol=0), "names the class"),
        (pickle.dumps([dict.fromkeys(("metadata", *SUFFIXES), ("mem-1",))]), "should read like"),
        (pickle.dumps([dict.fromkeys(("metadata", *SUFFIXES), ("mem-1-1",))]), "should be a number"),
        (pickle.dumps([{"metadata": []}]), "lists of one length"),
    ],
    ids=range(7),
)
def test_a_bad_pickle_is_named(tmp_path, content, message):
    (write_pickles(tmp_path / "logs") / "96-1.pkl").write_bytes(content)
    with pytest.raises(InputError, match=rf"96-1\.pkl.*{message}"):
        read_log(tmp_path / "logs", schedule=schedule)


@pytest.mark.parametrize("name", ["log.json", "logs"])
def test_converting_keeps_every_span(tmp_path, name):
    (tmp_path / "log.json").write_text(json.dumps(entries()))
    write_pickles(tmp_path / "logs")
    source = convert_log(tmp_path / name, tmp_path / "out.h5", schedule=schedule, tokens_per_step=64)
    for span, expected in zip(("target", "first", "sentence"), EXPECTED, strict=True):
        log = read_log(tmp_path / "out.h5", span)
        assert np.array_equal(log.logprob, expected) and np.array_equal(log.steps, source.steps)
    assert (log.probes, log.arms, log.injections) == (source.probes, source.arms, source.injections)
    assert log.tokens_per_step == 64
    with pytest.raises(InputError, match="exists already"):
        convert_log(tmp_path / name, tmp_path / "out.h5", schedule=schedule)


def test_what_was_assumed_keeps_its_code_through_a_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr("probes.released.losses.paper_schedule", schedule)
    (tmp_path / "log.json").write_text(json.dumps(entries()))
    source, out = convert_log(tmp_path / "log.json", tmp_path / "out.h5"), tmp_path / "out.h5"
    assert codes(source) == codes(read_log(out)) == ["assumed-schedule", "assumed-batch"]
    assert codes(read_log(out, tokens_per_step=64)) == ["assumed-schedule"]
    assert "passages_behind" not in read_log(out).meta
    store_as_earlier_release(out, source.warnings)
    assert codes(read_log(out)) == codes(source)


def test_compressed_logs_open_as_they_are(tmp_path):
    log = read(tmp_path, zstandard.compress(json.dumps(entries()).encode()))
    np.testing.assert_array_equal(log.logprob, EXPECTED[0])
    write_pickles(folder := tmp_path / "ppl_logs")
    for path in list(folder.iterdir()):
        path.with_suffix(".pkl.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    np.testing.assert_array_equal(read_log(folder, schedule=schedule).logprob, EXPECTED[0])
