import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

from factcurve.cli import app
from factcurve.recipes import shipped_folder
from factcurve_core.settings import ConfigSection
from fictional_knowledge import InputError
from injection.config import RunConfig
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("commands")).parent


@pytest.mark.usefixtures("no_figures")
def test_the_demo_runs_from_any_folder_and_ends_with_a_table_and_a_report(folder, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    tiny_model(max_position_embeddings=1024).save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    corpus = f"corpus={{path: '{folder / 'corpus.txt'}', repeat: true}}"
    small = [
        f"model={{name: '{tmp_path / 'model'}'}}",
        corpus,
        "train={steps: 6, batch_size: 1, seq_len: 800, lr: 0.001, warm_moments: 1}",
        "analysis.window=2",
        "probe.facts=scheduled",
        "schedule=[{regime: once, facts: 0-1, stagger: 1}, {regime: control, facts: 2-3}]",
    ]
    outcome = cli("demo", *(word for setting in small for word in ("--set", setting)))
    assert outcome.code == 0, outcome.err
    assert "memorization" in outcome.out
    assert list(Path("runs/demo/report").glob("*.html"))
    assert {group["regime"] for group in cli("analyze", "runs/demo/log.h5", "--json").json["groups"]} == {
        "once"
    }


def test_score_prints_each_probe_in_file_order(folder, cli):
    rows = cli("score", "--model", folder / "model", "--facts", folder / "facts.json", "--json").json
    assert [(row["fact"], row["kind"], row["index"]) for row in rows[4:7]] == [
        (0, "composition", 0),
        (0, "composition", 1),
        (1, "memorization", 0),
    ]
    cloze, tokenizer = tiny_facts()[1].memorization[0], tiny_tokenizer()
    ids = torch.tensor([tokenizer.encode(" ".join(cloze))])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode(cloze.input)), -100)
    assert rows[6]["logprob_mean"] == pytest.approx(-tiny_model()(ids, labels=labels).loss.item(), abs=1e-4)
    assert rows[6]["logprob_sum"] == pytest.approx(rows[6]["logprob_mean"] * rows[6]["tokens"])
    assert "semantic" in cli("score", "--model", folder / "model", "--facts", folder / "facts.json").out


def test_a_mistake_gives_one_message_and_debug_gives_the_traceback(tmp_path, cli):
    outcome = cli("run", tmp_path / "[red]missing.yaml")
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err == f"error: cannot read {tmp_path}/[red]missing.yaml: No such file or directory\n"
    with pytest.raises(InputError):
        cli("run", tmp_path / "missing.yaml", "--debug")


def test_recipes_are_copied_but_an_edited_one_is_not_replaced(tmp_path, cli):
    assert cli("recipes", tmp_path).code == cli("recipes", tmp_path).code == 0
    assert (tmp_path / "demo.yaml").read_bytes() == (shipped_folder() / "demo.yaml").read_bytes()
    (tmp_path / "demo.yaml").write_text("mine")
    assert cli("recipes", tmp_path).code == 2
    assert (tmp_path / "demo.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["facts", "check", "data/demo-facts.json"]],
)
def test_light_commands_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "factcurve", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert re.search(r"\| +typer$", done.stderr, re.MULTILINE)
    heavy = "torch|numpy|pydantic|h5py|pyarrow|httpx" if arguments == ["--help"] else "torch"
    assert not re.search(rf"\| +({heavy})$", done.stderr, re.MULTILINE)


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if hasattr(command, "commands") else [command]


def test_every_command_and_option_has_help():
    for command in commands(typer.main.get_command(app)):
        assert command.help, command.name
        assert [p.name for p in command.params if not (p.help or p.hidden)] == [], command.name


def test_the_manual_names_every_config_key():
    def keys(section):
        for name, field in section.model_fields.items():
            yield name
            for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
                if isinstance(kind, type) and issubclass(kind, ConfigSection):
                    yield from keys(kind)

    page = (ROOT / "docs/reference/config.md").read_text()
    assert [key for key in keys(RunConfig) if not re.search(rf"[`.]{key}[`.]", page)] == []


def test_analyze_runs_beside_a_users_own_analysis_and_imports_no_torch(tmp_path):
    (tmp_path / "analysis.py").write_text("raise SystemExit('the wrong one')")
    (tmp_path / "probes").mkdir()
    log = Path(__file__).parents[1] / "fixtures/run-v1/out"
    paths = os.pathsep.join(
        [str(tmp_path), os.environ.get("PYTHONPATH", "")]
    )  # as DeepSpeed's launcher sets it
    command = [sys.executable, "-X", "importtime", "-m", "factcurve", "analyze", log, "--json"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "groups" in done.stdout, done.stderr[-2000:]
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
