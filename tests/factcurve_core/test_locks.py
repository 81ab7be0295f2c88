import errno
import fcntl
import threading
import time

import pytest

from factcurve_core import locks
from factcurve_core.cache import cache_folder, cached
from factcurve_core.locks import Lock, LockBusy


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.04)


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_live_holder_keeps_others_out_until_it_lets_go(tmp_path, request, has_flock):
    if not has_flock:
        request.getfixturevalue("no_flock")
    with Lock(tmp_path / "lock"), pytest.raises(LockBusy):
        Lock(tmp_path / "lock")
    Lock(tmp_path / "lock")  # dropped without a release
    Lock(tmp_path / "lock").release()
    assert not (tmp_path / "lock.lease").exists()


@pytest.mark.parametrize("has_flock", [True, False])
def test_waiters_take_turns(tmp_path, request, has_flock):
    if not has_flock:
        request.getfixturevalue("no_flock")
    events = []

    def work():
        with Lock(tmp_path / "lock", wait=True):
            events.append("in")
            time.sleep(0.02)
            events.append("out")

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["in", "out"] * 4


def test_a_dead_builders_lease_expires(tmp_path, monkeypatch, no_flock):
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0.1)
    monkeypatch.setenv("FACTCURVE_CACHE", str(tmp_path))
    cache_folder().mkdir()
    (cache_folder() / ".rows.lock.lease").write_text("a holder on another node 17")
    assert cached("rows", lambda path: path.write_text("made")).read_text() == "made"
    assert not list(cache_folder().glob("*.lease"))
