from collections import Counter

import pytest

from fictional_knowledge import InputError, biography_facts
from fictional_knowledge.schema import list_probes
from injection import load_config, run
from injection.config import RunConfig
from injection.schedule import expand_schedule, shuffle_facts
from probes import read_log
from probes.design_checks import balance_warning
from tests.logs import assert_same_log
from tests.tiny import write_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("sweep"), assign="random", analysis={"window": 2})


def test_a_sweep_runs_the_grid_pools_seeds_and_reuses_finished_runs(config, tmp_path, cli):
    out = config.parent / "out"
    assert cli("sweep", config, "--grid", "train.lr=3e-3", "--seeds", "0-1").code == 0
    first = out / "train.lr=3e-3/seed-1/log.h5"
    before = first.stat().st_mtime_ns
    found = cli("sweep", config, "--grid", "train.lr=3e-3,1.0e-5", "--seeds", "0-1", "--json").json
    assert first.stat().st_mtime_ns == before
    assert {(group["label"], group["runs"]) for group in found["groups"]} == {
        ("train.lr=3e-3", 2),
        ("train.lr=1e-05", 2),
    }
    assert (out / "comparison/comparison.html").exists()
    again = cli("compare", f"renamed={first.parents[1]}", "--json").json
    assert [group | {"label": ""} for group in again["groups"]] == [
        group | {"label": ""} for group in found["groups"] if group["label"] == "train.lr=3e-3"
    ]
    alone = run(load_config(config, ["train.lr=1e-5", "seed=1"], out=tmp_path))
    assert_same_log(out / "train.lr=1e-05/seed-1/log.h5", alone)
    assert read_log(first).arms != read_log(first.parents[1] / "seed-0").arms

    # A finished sweep is compared in the window that is asked for now.
    sweep = ["sweep", config, "--grid", "train.lr=3e-3", "--seeds", "0-1", "--set", "analysis.window=1"]
    narrow = cli(*sweep, "--json").json["groups"]
    assert narrow != [group for group in found["groups"] if group["label"] == "train.lr=3e-3"]
    compared = cli("compare", f"renamed={first.parents[1]}", "--window", 1, "--json").json["groups"]
    assert [group | {"label": "renamed"} for group in narrow] == compared


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "train.seq_len=48,12"], "train.seq_len=12, seed 0: fact"),
        (["--grid", "train.lrr=1,2"], "did you mean 'lr'"),
        (["--grid", "train.lr"], "key=value,value"),
        (["--grid", "train.lr=1,1"], "share a folder"),
        (["--grid", "seed=1,2"], "use --seeds"),
        (["--grid", "analysis.measure=logprob,specific"], "is in one measure"),
        (["--seeds", "one"], "--seeds: cannot read"),
        (["--seeds", "0-5000"], "limit of 1,000 runs"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_is_found_before_any_run(config, tmp_path, cli, options, message):
    outcome = cli("sweep", config, "--out", tmp_path / "out", *options)
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "out").exists()


def test_random_assignment_keeps_the_arms_sizes_and_favours_no_fact(config):
    settings: RunConfig = load_config(config)
    controls = Counter()
    for seed in range(600):
        arms = shuffle_facts(settings.schedule, seed)
        assert [len(arm.facts) for arm in arms] == [2, 2, 1, 1]
        assert sorted(fact for arm in arms for fact in arm.facts) == list(range(6))
        controls[arms[-1].facts[0]] += 1
    assert all(70 < controls[fact] < 130 for fact in range(6))


def test_biographies_that_are_dealt_in_blocks_stay_balanced(config):
    probes = list_probes(biography_facts(32, paraphrases=0))
    schedule = "schedule=[{regime: once, facts: 0-7}, {regime: control, facts: 8-31}]"

    def dealt(seed, block):
        settings = load_config(config, [schedule, f"seed={seed}", f"assign_block={block}"])
        return expand_schedule(settings.arms, 32)[0]

    assert {dealt(seed, 8)[0].facts for seed in range(20)} == {tuple(range(n, n + 8)) for n in (0, 8, 16, 24)}
    assert not any(balance_warning(probes, dealt(seed, 8)) for seed in range(5))
    assert "assign_block" in balance_warning(probes, dealt(0, 1))
    with pytest.raises(InputError, match=r"schedule\.0 has only some of 0-15"):
        dealt(0, 16)
