"""The examples in docs/trainers.md, run as they are printed."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.injection.trainer_cases import passage_ids, read
from tests.tiny import tiny_model, write_run

PAGE = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text(encoding="utf-8")
PLAIN, TRANSFORMERS, OLMO_CORE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    write_run(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(PLAIN, names := {})
    return names


def test_the_plain_loop_trains_as_a_loop_without_factcurve_does(names, cli):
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
    command = shlex.split(re.search(r"`factcurve (analyze runs.*?)`", PAGE)[1])
    assert {"duplicate", "once"} <= {group["regime"] for group in cli(*command, "--json").json["groups"]}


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
