import random
import signal

import numpy as np
import pytest

from injection.training.checkpoints import checkpoint_steps
from probes.log.hdf5 import read_hdf5
from tests.injection.crashes import run_process
from tests.logs import assert_same_log
from tests.tiny import write_run

pytestmark = pytest.mark.slow

# How many of each occur in the run at least.
KILLS = {
    "at_file_operation": 150,
    "inside_journal_write": 8,
    "inside_hdf5_write": 90,
    "after_milliseconds": 200,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("crashes"), "gpt2")  # with dropout
    assert run_process(path, path.parent / "unbroken")[0] == 0
    return path


def assert_readable_and_resumes(config, out, cli):
    unbroken = config.parent / "unbroken/log.h5"
    if (out / "log.h5").exists():
        log = read_hdf5(out / "log.h5")
        np.testing.assert_array_equal(log.logprob, read_hdf5(unbroken).logprob[: len(log.steps)])
        assert log.steps[-1] >= max(checkpoint_steps(out / "checkpoints"), default=0)
        assert "groups" in cli("analyze", out / "log.h5", "--json").json
    code, errors = run_process(config, out)
    assert code == 0, errors
    assert_same_log(out / "log.h5", unbroken)
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize("seed", range(13))
def test_sigkill_at_any_moment(config, tmp_path, cli, seed):
    accident = list(KILLS)[seed % len(KILLS)]
    count = random.Random(seed).randint(1, KILLS[accident])
    code, errors = run_process(config, tmp_path / "out", accident, count)
    assert code == -signal.SIGKILL, errors
    if accident == "inside_journal_write":
        assert read_hdf5(tmp_path / "out/log.h5").steps[-1] == count - 1
    assert_readable_and_resumes(config, tmp_path / "out", cli)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_checkpoints_and_exits(config, tmp_path, cli, number):
    code, errors = run_process(config, tmp_path / "out", "signalled", number)
    assert (code, checkpoint_steps(tmp_path / "out/checkpoints")) == (128 + number, [3, 4])
    assert "saved at step 4" in errors
    assert_readable_and_resumes(config, tmp_path / "out", cli)


@pytest.mark.parametrize(("place", "size"), [("journal", 4000), ("checkpoint", 60_000), ("hdf5", 20_000)])
def test_a_full_disk_gives_a_clear_error_and_a_run_that_resumes(config, tmp_path, cli, place, size):
    code, errors = run_process(config, tmp_path / "out", f"disk_full_in_{place}", size)
    assert code == 2, errors
    assert "the disk is full" in errors
    assert "Traceback" not in errors
    assert_readable_and_resumes(config, tmp_path / "out", cli)
