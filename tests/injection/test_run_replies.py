"""Replies in runs and in a user's own loop."""

import shutil

import numpy as np
import pytest

from fictional_knowledge import Cloze, Fact, InputError
from injection import ProbeLogger, Splicer, load_config, run
from injection.config import named_model
from injection.models import resolve_model
from injection.plan import make_plan
from probes import ProbeScorer, Replier, read_log
from probes.log.store import journal_path
from tests.logs import assert_same_log, codes, datasets
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

PROBE = {"every": 4, "around_injections": False, "replies": {"every": 3, "max_tokens": 4}}


def assert_same(path, expected):
    np.testing.assert_equal(*({k: v.tolist() for k, v in datasets(p).items()} for p in (path, expected)))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("replies"), "gpt2", probe=PROBE, train={"keep_checkpoints": 9})
    run(load_config(path))
    return path


def test_replies_are_taken_on_scored_steps_from_the_model_of_that_step(config):
    log = read_log(config.parent / "out")
    assert (log.replies.steps.tolist(), log.steps.tolist()) == ([0, 3, 6, 8], [0, 3, 4, 6, 8])
    for row, folder in ((0, "model"), (1, "out/checkpoints/step-3"), (3, "out")):
        model = resolve_model(named_model(str(config.parent / folder))).load()
        replier = Replier(ProbeScorer(model, tiny_tokenizer(), tiny_facts()), tiny_tokenizer(), 4)
        assert replier.reply().texts[0].tolist() == log.replies.texts[row].tolist()
    assert log.replies.texts[0].tolist() != log.replies.texts[3].tolist()


def test_plan_and_doctor_count_the_steps_that_the_run_scored_and_replied_at(config, cli):
    log = read_log(config.parent / "out")
    assert make_plan(load_config(config)).scored_steps().tolist() == log.steps.tolist()
    counts = cli("doctor", config, "--json").json["counts"]
    assert (counts["scoring"], counts["replies"]) == (len(log.steps), len(log.replies.steps))


def test_training_is_the_same_to_the_bit_without_them(config, tmp_path):
    without = run(load_config(config, ["probe.replies=null"], out=tmp_path))
    assert read_log(without).replies is None
    assert_same_log(without, config.parent / "out/log.h5", without=("replies", "steps", "tokens", "foils"))
    for file in (tmp_path / "checkpoints/step-8").glob("*.safetensors"):
        assert file.read_bytes() == (config.parent / "out/checkpoints/step-8" / file.name).read_bytes()


def test_a_killed_run_and_a_branch_go_on_with_them(config, tmp_path, monkeypatch):
    def log_and_copy(self, step, real=ProbeLogger.log, **more):
        real(self, step, **more)
        if step == 6:  # as a kill would leave it: these replies are in the journal, after the last checkpoint
            shutil.copytree(tmp_path / "branch", tmp_path / "killed")

    branch = [f"branch={{run: '{config.parent / 'out'}', step: 3}}"]
    with monkeypatch.context() as patch:
        patch.setattr(ProbeLogger, "log", log_and_copy)
        assert_same(run(load_config(config, branch, out=tmp_path / "branch")), config.parent / "out/log.h5")
    assert journal_path(tmp_path / "killed/log.h5").exists()
    assert read_log(tmp_path / "killed").replies.steps.tolist() == [0, 3, 6]
    assert_same(run(load_config(config, branch, out=tmp_path / "killed")), config.parent / "out/log.h5")


FACTS = [Fact(f"It cost ${n}.", memorization=(Cloze("It cost $", str(n)),)) for n in (40, 51)]


def own_loop(path, steps, start=0, splicing=None, **options):
    schedule = [{"regime": "once", "facts": 0, "start": 99}]
    splicer = Splicer(FACTS, tiny_tokenizer(), schedule, batch_size=2, seq_len=32, **(splicing or {}))
    with ProbeLogger(path, tiny_model(), splicer, every=100, **options) as logger:
        logger.start(start)
        for step in range(start, steps):
            logger.log(step + 1)
    return read_log(path)


def test_an_own_loop_takes_them_from_the_step_at_which_it_asks(tmp_path):
    path = tmp_path / "log.h5"
    assert own_loop(path, 3, replies=False).replies is None
    assert own_loop(path, 5, start=3, replies=True).replies.steps.tolist() == [3, 5]
    log = own_loop(path, 9, start=5, replies={"every": 4, "max_tokens": 2})
    assert (log.replies.steps.tolist(), log.steps.tolist()) == ([3, 5, 8, 9], [0, 3, 5, 8, 9])
    assert log.replies.answerable.all(1).tolist() == [True, True, False, False]
    assert own_loop(path, 10, start=9).replies.steps.tolist() == [3, 5, 8, 9]
    for wrong in ({"every": 0}, {"evry": 4}, 5):
        with pytest.raises(InputError, match="replies"):
            own_loop(tmp_path / "other.h5", 1, replies=wrong)


def test_an_own_loop_keeps_the_joint_and_start_token_that_it_began_with(tmp_path):
    began = own_loop(tmp_path / "log.h5", 1, joint="space", start_token=True)
    log = own_loop(tmp_path / "log.h5", 2, start=1)
    np.testing.assert_array_equal(log.logprob[-1], began.logprob[0])
    with pytest.raises(InputError, match=r"probe\.joint"):
        own_loop(tmp_path / "log.h5", 3, start=2, joint="auto")


def test_by_default_the_probes_begin_as_the_passages_do(tmp_path):
    log = own_loop(tmp_path / "log.h5", 1, splicing={"start_token": True})
    assert log.meta["start_token_ids"] == [0] and "start-token-mismatch" not in codes(log)
