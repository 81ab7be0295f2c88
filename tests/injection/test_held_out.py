import gzip
import json
import random
import shutil

import numpy as np
import pytest

from factcurve_core.errors import InputError
from injection import evaluation, load_config, run
from injection.config import CorpusConfig
from injection.corpus.overlap import check_no_shared_file, shared_text
from injection.plan import make_plan
from probes import read_log
from tests.injection.test_token_files import ids, megatron
from tests.tiny import words, write_run


@pytest.fixture
def config(tmp_path):
    path = write_run(tmp_path, corpus={"path": ["data"]}, eval={"path": "held.txt"}, train={"steps": 1})
    (tmp_path / "data").mkdir()
    shutil.move(tmp_path / "corpus.txt", tmp_path / "data")
    rng = random.Random(5)
    (tmp_path / "held.txt").write_text("".join(words(rng, 8, 40) + "\n" for _ in range(40)))
    return path


def shuffled_records(held, data):
    lines = held.read_text().splitlines()
    random.Random(0).shuffle(lines)
    (data / "more.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))


LEAKS = {
    "link": lambda held, data: (data / "more.txt").symlink_to(held),
    "copy": lambda held, data: shutil.copy(held, data / "more.txt"),
    "compressed": lambda held, data: (data / "more.txt.gz").write_bytes(gzip.compress(held.read_bytes())),
    "appended": lambda held, data: (data / "more.txt").write_text("kana lono\n" + held.read_text()),
    "shuffled records": shuffled_records,
}


@pytest.mark.parametrize("leak", LEAKS)
def test_held_out_text_in_the_corpus_is_refused(config, tmp_path, leak):
    LEAKS[leak](tmp_path / "held.txt", tmp_path / "data")
    with pytest.raises(InputError, match="is to be held out"):
        run(load_config(config))
    assert not (tmp_path / "out").exists()


def test_a_megatron_corpus_is_known_by_its_tokens_under_any_of_its_names(tmp_path):
    for seed, name in enumerate("ab"):
        megatron(tmp_path / name, [ids(50, seed=seed)])
    data, prefix, other = (CorpusConfig(path=[str(tmp_path / name)]) for name in ("a.bin", "a", "b"))
    check_no_shared_file(prefix, other, "eval", "corpus")
    with pytest.raises(InputError, match="is to be held out"):
        check_no_shared_file(data, prefix, "eval", "corpus")


def test_separate_text_passes_and_so_do_rows_past_the_corpus(config, tmp_path):
    assert "eval-not-held-out" not in [notice.code for notice in make_plan(load_config(config)).notices]
    same = [f"eval.path={tmp_path / 'data'}", "corpus.max_tokens=4800"]
    assert len(make_plan(load_config(config, [*same, "eval.start_row=100"])).held_out) > 100
    with pytest.raises(InputError, match="is to be held out"):
        make_plan(load_config(config, [*same, "eval.start_row=50", "eval.rows=60"]))


def test_a_run_that_began_with_a_leak_goes_on_and_says_so(config, tmp_path, monkeypatch):
    shutil.copy(tmp_path / "held.txt", tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr("injection.plan.check_held_out", lambda *_: None)
        run(load_config(config))
    log = read_log(run(load_config(config, ["train.steps=2"])))
    assert log.steps[-1] == 2
    assert "eval-not-held-out" in [n.code for n in make_plan(load_config(config, ["train.steps=2"])).notices]


def test_a_branch_cannot_hold_out_what_its_parent_trained_on(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(load_config(config))
    branch = ["branch={run: out, step: 1}", "train.steps=2", "corpus={path: held.txt}", "eval={path: data}"]
    with pytest.raises(InputError, match="the parent's corpus"):
        make_plan(load_config(config, [*branch, "out=branch"]))


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_share_of_copied_ids_is_found_at_any_alignment_without_end_tokens(share):
    rng = np.random.default_rng(0)
    held_out, other = (1 + rng.zipf(1.3, 50_000) % 50_000 for _ in range(2))
    trained = np.concatenate([other[:777], held_out[: int(share * len(held_out))], other[777:]])
    assert shared_text(held_out, [trained], eos=0) == pytest.approx(share, abs=0.03 if share else 0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["eval={source: model, rows: 100000}"],
        ["eval.rows=100000"],
        ["train.batch_size=1000000", "train.seq_len=2048"],
    ],
)
def test_sizes_past_the_limits_are_refused_with_the_config(config, overrides):
    with pytest.raises(InputError, match="past the limit"):
        load_config(config, overrides)


def test_too_large_a_sampled_corpus_is_refused_before_sampling(config):
    with pytest.raises(InputError, match="past the limit"):
        run(load_config(config, ["corpus={source: model}", "train.steps=100000", "train.batch_size=4096"]))


def test_a_long_held_out_file_is_refused(config, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EVAL_TOKENS", 480)
    with pytest.raises(InputError, match="over 10 rows"):
        make_plan(load_config(config))
