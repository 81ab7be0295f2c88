import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

# Before anything imports huggingface_hub: a mistyped model in a test must not reach the hub.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def outside_data():
    """The folder of other people's files that some tests check against."""
    folder = os.environ.get("FACTCURVE_TEST_DATA")
    if not folder:
        pytest.skip("FACTCURVE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACTCURVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        value = json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not strict JSON"))
        assert isinstance(value, list) or "format_version" in value
        return value


@pytest.fixture
def cli(capsys):
    """Run a factcurve command in this process."""
    from factcurve.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return Outcome(exit_.value.code or 0, *capsys.readouterr())

    return run
