"""The examples in docs/guides/own-loop.md and trainers.md, run as they are printed."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from matplotlib.figure import Figure

from probes import read_log
from tests.injection.trainer_cases import passage_ids, read
from tests.tiny import tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

GUIDES = Path(__file__).parents[2] / "docs/guides"
PAGE = (GUIDES / "own-loop.md").read_text(encoding="utf-8")
PLAIN, TRANSFORMERS, OLMO_CORE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    write_run(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(PLAIN, names := {})
    return names


def test_the_plain_loop_trains_as_a_loop_without_factcurve_does(names):
    rows, model = names["rows"].clone(), tiny_model().train()
    for step, facts in {1: (0, 1), 2: (2, 3), 4: (0, 1)}.items():
        for row, fact in enumerate(facts, 4 * step):
            rows[row] = torch.tensor(passage_ids(fact) + rows[row].tolist())[:192]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for batch in rows.split(4):
        halves = [model(micro, labels=micro).loss / 2 for micro in batch.split(2)]
        losses.append(sum(half.item() for half in halves))
        for half in halves:
            half.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(names["model"].state_dict(), model.state_dict(), rtol=0, atol=0)
    np.testing.assert_allclose(read("runs/own/log.h5", "train/loss"), losses)
    assert {"duplicate", "once"} <= {group.regime for group in names["result"].groups}


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_the_transformers_example(names):
    pytest.importorskip("accelerate", reason="needs the trainer extra")
    exec(TRANSFORMERS, names)
    assert read("runs/trainer/log.h5", "injections/step").tolist() == [1, 1, 2, 2, 4, 4]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_olmo_core_example(tmp_path, monkeypatch):
    from tests.injection import test_trainer_olmo_core as core

    monkeypatch.chdir(tmp_path)
    exec(
        OLMO_CORE,
        {"trainer": core.make_trainer(tmp_path, core.background(24)), "splicer": core.make_splicer()},
    )
    assert read("runs/core/log.h5", "steps").tolist() == list(range(7))


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_the_page_on_other_trainers(tmp_path, monkeypatch, cli):
    pytest.importorskip("accelerate", reason="needs the trainer extra")
    write_run(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    names = {"tokenizer": tiny_tokenizer()}
    page = (GUIDES / "trainers.md").read_text(encoding="utf-8")
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "yaml":
            Path("arms.yaml").write_text(text)
        elif language == "sh":
            words = [
                path for word in text.split()[1:] for path in (Path().glob(word) if "*" in word else [word])
            ]
            outcome = cli(*words)
            assert outcome.code == 0, outcome.err
        else:
            exec(text, names)
            names["trainer"] = transformers.Trainer(
                tiny_model(), names["arguments"], train_dataset=names["rows"]
            )
    assert len(read_log("runs/traced").injections) == 9
    assert read_log("runs/mine").meta["copies"] == read_log("runs/live").meta["copies"] == {"trained": 6}
