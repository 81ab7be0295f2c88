"""`factcurve recipes --fetch` against a server on loopback, and the errors that point to it."""

import gzip
import hashlib
import re
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from factcurve import recipes
from factcurve.recipes import OUTSIDE_FILES, OutsideFile
from tests.tiny import write_run

ROOT = Path(__file__).parents[2]
CONTENT = {"first.json.gz": gzip.compress(b'{"text": "packed"}'), "second.txt": "naïve\r\n".encode() * 999}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/upstream-")
        self.server.asked.append(name)
        status, body, length = self.server.faults.get(name, (200, CONTENT[name], len(CONTENT[name])))
        self.send_response(status)
        if length is not None:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.faults = [], {}
        files = {
            name: OutsideFile(
                f"http://127.0.0.1:{server.server_port}/upstream-{name}", hashlib.sha256(data).hexdigest()
            )
            for name, data in CONTENT.items()
        }
        monkeypatch.setattr(recipes, "OUTSIDE_FILES", files)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def outside(folder):
    """Everything in the folder, hidden files too, that is not shipped."""
    return {
        p.name: p.read_bytes() for p in folder.iterdir() if not (recipes.shipped_folder() / p.name).exists()
    }


def test_files_are_downloaded_once_and_only_when_asked_for(server, tmp_path, cli):
    assert cli("recipes", tmp_path).code == 0 and server.asked == []
    first = cli("recipes", tmp_path, "--fetch")
    assert first.code == 0 and "first.json.gz, second.txt" in first.out and outside(tmp_path) == CONTENT
    assert (tmp_path / "second.txt").stat().st_mode == (tmp_path / "demo.yaml").stat().st_mode
    second = cli("recipes", tmp_path, "--fetch")
    assert (second.code, second.err) == (0, "") and server.asked == list(CONTENT)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((200, b"another file", 12), "does not have the SHA-256"),
        ((200, CONTENT["first.json.gz"][:9], len(CONTENT["first.json.gz"])), "cut off"),
        ((200, CONTENT["first.json.gz"][:9], None), "does not have the SHA-256"),
        ((404, b"Not Found", 9), "answered 404"),
    ],
)
def test_a_bad_download_leaves_nothing_and_is_tried_again_alone(server, tmp_path, cli, fault, message):
    server.faults["first.json.gz"] = fault
    failed = cli("recipes", tmp_path, "--fetch")
    assert failed.code == 2 and message in failed.err and "/upstream-first.json.gz" in failed.err
    assert list(outside(tmp_path)) == ["second.txt"]
    server.faults.clear()
    assert cli("recipes", tmp_path, "--fetch").code == 0 and outside(tmp_path) == CONTENT
    assert server.asked == [*CONTENT, "first.json.gz"]


def test_edited_files_are_kept_and_the_rest_is_fetched(server, tmp_path, cli):
    for name in ("demo.yaml", "second.txt"):
        (tmp_path / name).write_text("mine")
    outcome = cli("recipes", tmp_path, "--fetch")
    assert outcome.code == 0 and f"warning: Kept {tmp_path / 'second.txt'}" in outcome.err
    assert outside(tmp_path) == CONTENT | {"second.txt": b"mine"} and server.asked == ["first.json.gz"]
    assert (tmp_path / "demo.yaml").read_text() == "mine" and (tmp_path / "select.yaml").exists()


def test_a_link_to_a_file_that_is_away_is_kept(server, tmp_path, cli):
    (tmp_path / "second.txt").symlink_to(tmp_path / "unmounted")
    assert (
        "warning: Kept" in cli("recipes", tmp_path, "--fetch").err and (tmp_path / "second.txt").is_symlink()
    )


def test_the_manual_gives_each_pinned_address():
    page = (ROOT / "docs/reference/recipes.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| \[`(.+?)`\]\((https:.+?)\)", page, re.MULTILINE))
    assert listed == {name: file.url for name, file in OUTSIDE_FILES.items()}
    assert all(re.search("/[0-9a-f]{40}/", url) for url in listed.values())


@pytest.mark.parametrize("recipe", sorted((ROOT / "data").glob("*.yaml")), ids=lambda path: path.name)
def test_each_file_that_a_recipe_names_is_shipped_fetched_or_made_by_an_example(recipe):
    text = recipe.read_text(encoding="utf-8")
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").rglob("*.md"))
    made = re.findall(r'(?:--out |save_facts\(\w+, ")([\w.-]+)', text + pages)
    named = re.findall(r"(?<![\w/.-])[\w.-]+\.(?:txt|jsonl?|gz|csv|npy|parquet)\b", str(yaml.safe_load(text)))
    assert set(named) <= {*OUTSIDE_FILES, *made, *(path.name for path in recipe.parent.iterdir())}


def test_the_checksums_are_those_of_the_test_data(outside_data):
    for name, file in OUTSIDE_FILES.items():
        assert hashlib.sha256(next(outside_data.rglob(name)).read_bytes()).hexdigest() == file.sha256


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("recipes") / "my folder").parent
    model = {"name": "model"}
    questions = {"path": "webquestions_train.json"}
    studies = {
        "select": {"corpus": {"path": "wikitext2_test.txt"}, "selections": [{"score": "perplexity"}]},
        "forecast": {"upstream": questions, "errors": questions, "fix": {"lr": 0.1}},
    }
    for name, settings in studies.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"out": name, "model": model} | settings))
    return folder


@pytest.mark.parametrize(
    "command",
    [
        "run run.yaml --set corpus.path=wikitext2_valid.txt",
        "plan run.yaml --set facts.path=fictional_knowledge_paraphrased_all.json",
        "sweep run.yaml --seeds 0-1 --set corpus.path=c4-sample.01.json.gz",
        "trace model --facts entity_questions_P36.json --out traced",
        "study select select.yaml",
        "study forecast forecast.yaml",
    ],
)
def test_the_error_for_a_missing_outside_file_gives_the_command(folder, cli, monkeypatch, command):
    monkeypatch.chdir(folder)
    outcome = cli(*command.split())
    hint = re.search(r"^`factcurve (.+)` downloads (\S+)\.$", outcome.err, re.MULTILINE)
    assert outcome.code == 2 and hint, outcome.err
    program, place, flag = shlex.split(hint[1])
    assert (program, Path(place).resolve(), flag) == ("recipes", folder.resolve(), "--fetch")
    assert outcome.err.count(hint[2]) == 2


def test_other_errors_do_not_mention_fetching(cli, tmp_path):
    (tmp_path / "webquestions_train.json").write_text("{")
    for name in ("webquestions_train.json", "mine.json"):
        outcome = cli("facts", "check", tmp_path / name)
        assert outcome.code == 2 and "--fetch" not in outcome.err


@pytest.mark.parametrize(
    ("names", "copied"),
    [
        (["biographies"], {"biographies.yaml", "biographies.jsonl.gz"}),
        (["doses.yaml", "my-facts"], {"doses.yaml", "dose-facts.json.gz", "my-facts.csv"}),
        (["knowing-fit"], {"knowing-fit.yaml", "knowing-primer.yaml"}),
    ],
)
def test_only_the_named_recipes_and_what_they_need_are_copied(cli, tmp_path, names, copied):
    assert cli("recipes", tmp_path, *names).code == 0
    assert {path.name for path in tmp_path.iterdir()} == copied


def test_a_recipe_needs_only_its_own_outside_files():
    assert recipes.files_for(["forecast"]) == {"forecast.yaml", "webquestions_train.json"}


def test_an_unknown_recipe_copies_nothing(cli, tmp_path):
    outcome = cli("recipes", tmp_path / "new", "doses", "biografies")
    assert outcome.code == 2 and "biographies" in outcome.err
    assert not (tmp_path / "new").exists()
