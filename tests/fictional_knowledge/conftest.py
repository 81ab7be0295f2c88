import json

import pytest

from tests.fictional_knowledge.chat_server import serving

SMALL = ("--words", 40, "--probes", 2, "--paraphrases", 2)  # 9 requests a fact


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as running:
        yield running


@pytest.fixture
def generate(cli, server, tmp_path, monkeypatch):
    """Run `facts generate` against the test's server, in its folder. The side file is the result's `side`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, sizes=("-n", 1, *SMALL), out="facts.json"):
        outcome = cli(
            "facts", "generate", "--backend", "openai", "--model", "m", "--out", out, *sizes, *arguments
        )
        side = (tmp_path / out).with_suffix(".meta.json")
        outcome.side = json.loads(side.read_text()) if side.exists() else None
        return outcome

    return run
