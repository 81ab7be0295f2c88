import shutil

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from fictional_knowledge import InputError
from injection import load_config, run
from injection.plan import make_plan
from injection.training.checkpoints import read_checkpoint
from probes import read_log
from tests.logs import assert_same_log
from tests.measures import MEASUREMENTS
from tests.tiny import write_run

pytestmark = pytest.mark.slow


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("parent"), "gpt2", train={"keep_checkpoints": 9})
    (path.parent / "other.txt").write_text((path.parent / "corpus.txt").read_text()[::-1])
    run(load_config(path), measurements=MEASUREMENTS)
    before = contents(path.parent / "out")
    yield path
    assert contents(path.parent / "out") == before


def branch(parent, out, *overrides, of=None, step=3):
    return load_config(
        parent, [f"branch={{run: '{of or parent.parent / 'out'}', step: {step}}}", *overrides], out=out
    )


def background(config, steps):
    corpus, rows = make_plan(config).corpus, range(config.train.batch_size)
    return np.concatenate([corpus.batch(step, rows) for step in steps])


def test_an_unchanged_branch_equals_its_parent_to_the_bit(parent, tmp_path):
    (tmp_path / "short.yaml").write_text(f"out: b\nbranch: {{run: '{parent.parent / 'out'}', step: 3}}")
    log = run(load_config(tmp_path / "short.yaml"), measurements=MEASUREMENTS)
    assert_same_log(log, parent.parent / "out/log.h5")
    ours, theirs = (
        read_checkpoint(folder / "checkpoints", 8) for folder in (log.parent, parent.parent / "out")
    )
    torch.testing.assert_close(
        ours.read("transformer.wte.weight"), theirs.read("transformer.wte.weight"), rtol=0, atol=0
    )
    assert read_log(log).meta["branch"] == {"run": str(parent.parent / "out"), "step": 3}


def test_a_later_schedule_gives_the_run_that_had_it_all_along(parent, tmp_path):
    later = ["schedule.0.times=1", "schedule.1.times=3", "schedule.1.every=2", "probe.every=4"]
    ours, plain = (
        read_log(run(config))
        for config in (branch(parent, tmp_path / "b", *later), load_config(parent, later, out=tmp_path / "p"))
    )
    assert ours.injections == plain.injections
    np.testing.assert_array_equal(ours.logprob[np.isin(ours.steps, plain.steps)], plain.logprob)


def test_another_batch_size_reads_on_and_another_corpus_begins(parent, tmp_path, monkeypatch):
    monkeypatch.chdir(parent.parent)
    stream = background(load_config(parent, ["train.steps=12"]), range(12))
    larger = branch(parent, tmp_path / "b", "train.batch_size=6", "train.lr=0.001")
    np.testing.assert_array_equal(background(larger, range(3, 8)), stream[12:42])
    log = read_log(run(larger))
    assert log.meta["tokens_per_step_changes"] == [[0, 4 * 48], [3, 6 * 48]]
    assert log.train["lr"].tolist() == [0.003] * 3 + [0.001] * 5
    again = branch(parent, tmp_path / "c", "train.batch_size=3", of=tmp_path / "b", step=6)
    np.testing.assert_array_equal(background(again, range(6, 8)), stream[30:36])
    other = background(branch(parent, tmp_path / "d", "corpus.path=other.txt"), [3, 4])
    np.testing.assert_array_equal(
        other, background(load_config(parent, ["corpus.path=other.txt"], out=tmp_path / "e"), [0, 1])
    )


def test_a_branch_resumes_without_its_parent(parent, tmp_path):
    copy = shutil.copytree(parent.parent / "out", tmp_path / "copy")
    changes = ["train.batch_size=3", "seed=1", "corpus.seed=0"]
    whole = run(branch(parent, tmp_path / "whole", *changes))
    run(branch(parent, tmp_path / "parts", *changes, "train.steps=5", of=copy))
    shutil.rmtree(copy)
    assert_same_log(run(branch(parent, tmp_path / "parts", *changes, of=copy)), whole)
    assert (read_log(whole).foils == read_log(parent.parent / "out").foils).all()


def test_a_sampled_corpus_reads_on_too(tmp_path):
    path = write_run(
        tmp_path,
        corpus={"path": [], "source": "model"},
        train={"steps": 4, "lr": 0},
        schedule=[{"regime": "control", "facts": 0}],
    )
    losses = read_log(run(load_config(path))).train["loss"]
    halves = read_log(run(branch(path, tmp_path / "b", "train.batch_size=2", "train.steps=5"))).train["loss"]
    assert halves[3:].mean() == pytest.approx(losses[3], abs=1e-5)


def test_a_sweep_varies_branches(parent, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(parent.parent)
    monkeypatch.setattr("analysis.report.drawing.chart_figure", lambda _: Figure((1, 1)))
    found = cli(
        "sweep", parent, "--set", "branch.run=out", "--grid", "branch.step=3,6", "--out", tmp_path, "--json"
    ).json
    assert [own["label"] for own in found["runs"]] == ["branch.step=3", "branch.step=6"]
    assert {
        (own["value"], own["low"], own["high"]) for own in found["contrasts"] if own["low"] is not None
    } == {(0, 0, 0)}  # paired


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("branch.step=4", "no checkpoint at step 4, only at 3, 6, 8"),
        ("branch.run=model", "holds no log.h5"),
        ("train.steps=3", "above branch.step"),
        ("schedule.2.start=1", "shows fact 4 at step 1"),
        ("schedule.2={regime: control, facts: 4}", "fact 4 was injected before step 3"),
        ("probe.top_k=2", r"must be as in .*: probe.top_k"),
        ("probe.foils=2", r"probe.foils \(was 1, now 2\)"),
        ("train.seq_len=64", "train.seq_len"),
    ],
)
def test_a_branch_that_cannot_continue_the_log_is_refused(parent, tmp_path, override, message, monkeypatch):
    monkeypatch.chdir(parent.parent)
    with pytest.raises(InputError, match=message):
        run(branch(parent, tmp_path / "b", override))
    assert not (tmp_path / "b").exists()


def test_a_branch_is_not_put_inside_its_parent(parent):
    with pytest.raises(InputError, match="never writes to its parent"):
        branch(parent, parent.parent / "out/b")


def test_a_branch_knows_its_parent_by_what_it_trained(parent, tmp_path):
    copy = shutil.copytree(parent.parent / "out", tmp_path / "copy")
    run(branch(parent, tmp_path / "b", "train.steps=4", of=copy))
    make_plan(branch(parent, tmp_path / "b"))  # the same parent under another path
    shutil.rmtree(copy)
    run(load_config(parent, ["train.steps=3", "train.weight_decay=0.2"], out=copy))
    shutil.copytree(parent.parent / "out", tmp_path / "mixed")
    shutil.copytree(copy / "checkpoints", tmp_path / "mixed/checkpoints", dirs_exist_ok=True)
    shutil.rmtree(copy / "checkpoints")
    for other in (copy, tmp_path / "mixed"):  # one shows it by its log alone, and one by its checkpoint alone
        with pytest.raises(InputError, match="branched off another run"):
            run(branch(parent, tmp_path / "b", of=other))


def test_a_second_stage_has_its_own_corpus_and_rate_and_may_call_facts_trained(parent, tmp_path):
    other = parent.with_name("other.txt")
    changes = [f"corpus.path={other}", "train.lr=0.001", "schedule.2={regime: trained, facts: 4}"]
    log = read_log(run(branch(parent, tmp_path / "b", *changes)))
    assert log.meta["branch"]["step"] == 3 and log.train["lr"].tolist() == [0.003] * 3 + [0.001] * 5
    assert [arm.facts for arm in log.arms if arm.regime == "trained"] == [(4,)]
    assert [injection.step for injection in log.injections if injection.fact == 4] == [2]
