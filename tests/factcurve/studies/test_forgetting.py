import csv
import json
import random
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from tokenizers.processors import TemplateProcessing

from factcurve.studies import forgetting, load_study
from factcurve.studies.forgetting import data, grid, report
from factcurve.studies.forgetting.config import ForgettingConfig
from factcurve.studies.forgetting.u_curve import UCurve
from fictional_knowledge import InputError
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer, words

pytestmark = pytest.mark.slow

ONE_RUN = ("models=[{name: small}]", "grid={tokens: 192, p: 0.25}")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("forgetting"), random.Random(0)
    for name, layers in (("small", 1), ("large", 2)):
        tiny_model(num_hidden_layers=layers).save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    (folder / "domain.txt").write_text("".join(words(rng, 20, 40) + "\n" for _ in range(40)))
    np.save(folder / "pool.npy", np.random.default_rng(0).integers(VOCABULARY, size=1200))
    config = {
        "out": "out",
        "models": [{"name": "small"}, {"name": "large"}],
        "domain": {"path": "domain.txt"},
        "pretraining": {"source": "model"},
        "seq_len": 12,
        "grid": {"tokens": [50, 96], "p": [0, 0.5], "anchor": 10},
        "train": {"batch_size": 8, "lr": 0.03, "device": "cpu"},
        "held_out": {"domain_tokens": 96, "pretraining_tokens": 192},
        "search": {"checks_per_epoch": 1, "patience": 2, "max_epochs": 20},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    return folder / "study.yaml"


@pytest.fixture(autouse=True)
def _overrides_start_at_the_study(study, monkeypatch):
    monkeypatch.chdir(study.parent)


def run_grid(study, out, *overrides):
    config = load_study(ForgettingConfig, study, overrides, out)
    with grid.open_folder(config) as folder:
        return config, list(grid.run_grid(config, folder))


def test_the_grid_writes_a_table_that_fit_law_reads(cli, study, monkeypatch):
    monkeypatch.setattr(report, "fit_law", partial(report.fit_law, resamples=4))
    rows, path = cli("study", "forgetting", study, "--json").json["runs"], study.with_name("out") / "runs.csv"
    assert [(r["tokens"], r["p"], r["anchor"]) for r in rows] == [
        (d, *m) for d in (48, 96) for m in ((0, 0), (0.5, 0), (0, 10))
    ] * 2
    assert rows[0]["params"] == sum(p.numel() for p in tiny_model(num_hidden_layers=1).parameters())
    assert rows[0]["params"] - rows[0]["non_embedding_params"] == 2 * VOCABULARY * 32
    assert rows[0]["loss"] != rows[2]["loss"]  # the anchor acts
    for plain, *others in (rows[first : first + 3] for first in range(0, 12, 3)):
        assert [row["prevented"] for row in (plain, *others)] == pytest.approx(
            [None, *(1 - row["forgetting"] / plain["forgetting"] for row in others)]
        )
    with open(path, newline="") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == pytest.approx(
            [row["loss"] for row in rows]
        )
    for law, column in (("forgetting", "loss"), ("finetuning", "finetuning_loss")):
        found = cli("fit-law", law, path, "--resamples", 0, "--json").json
        assert (found["runs"], found["columns"]["loss"]) == (8, column)
    assert (path.parent / "report/u-curves.png").exists()


def test_a_run_against_a_plain_training_loop(study, tmp_path):
    config, (found,) = run_grid(study, tmp_path, *ONE_RUN, "pretraining={path: pool.npy}", "pool_tokens=24")
    domain = data.domain_rows(config, tiny_tokenizer(), VOCABULARY)
    pool = data.pretraining_file_rows(config, tiny_tokenizer(), VOCABULARY)
    assert len(pool.train) == 2
    for split in (domain, pool):
        assert not set(map(tuple, split.train)) & set(map(tuple, split.held_out))
    model, mixture = tiny_model(num_hidden_layers=1), data.mixture_of(config, config.cells()[0], 2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, (0.9, 0.95), weight_decay=0)

    def loss(rows):
        return model(ids := torch.from_numpy(np.array(rows)), labels=ids).loss

    losses = []
    for step in range(found.curve[-1][0] + 1):
        losses.append((loss(domain.held_out).item(), loss(pool.held_out).item()))
        loss([(domain, pool)[source].train[row] for source, row in mixture.rows(step)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    steps = [step for step, _ in found.curve]
    best, row = min(steps, key=losses.__getitem__), found.row
    assert (row["step"], row["minimum"]) == (best, "found") and best == steps[-3] > 0
    assert (row["finetuning_loss"], row["loss"], row["base_loss"]) == pytest.approx(
        (*losses[best], losses[0][1]), abs=2e-3
    )
    assert (
        row["pretraining_rows"] == sum(source for step in range(best) for source, _ in mixture.rows(step)) > 2
    )
    config, (late,) = run_grid(
        study, tmp_path / "late", *ONE_RUN, "pretraining={path: pool.npy}", "pool_tokens=24", "measure_at=end"
    )
    assert late.row["loss"] == pytest.approx(losses[-1][1], abs=2e-3) != row["loss"]
    said = report.study_report(config, [late])
    assert "where the run stopped" in said.findings[0] and "forgetting at its end" in said.tables[0].title


def test_a_killed_run_resumes_and_the_grid_can_grow(study, tmp_path, monkeypatch):
    _, (whole,) = run_grid(study, tmp_path / "whole", *ONE_RUN)
    after_update, made, last = UCurve.after_update, [], whole.curve[-1][0]

    def dying(self, update):
        made.append(done := update.done)
        if done == last and made.count(last) == 1:  # past the minimum, whose weights die with the process
            raise KeyboardInterrupt
        return after_update(self, update)

    monkeypatch.setattr(UCurve, "after_update", dying)
    with pytest.raises(KeyboardInterrupt):
        run_grid(study, tmp_path / "cut", *ONE_RUN, "train.checkpoint_every=1")
    assert run_grid(study, tmp_path / "cut", *ONE_RUN)[1] == [whole]
    assert made == [*range(1, last + 1), last]
    _, (new, old) = run_grid(study, tmp_path / "cut", *ONE_RUN, "grid.tokens=[24, 192]")
    assert old == whole and len(made) == last + 1 + new.curve[-1][0]


def test_rewarming_moves_the_base_loss_alone_and_a_short_run_says_so(study, tmp_path):
    short = (*ONE_RUN, "search.max_epochs=1")
    (plain,), (warm,) = (run_grid(study, tmp_path / str(n), *short, f"rewarm_steps={n}")[1] for n in (0, 2))
    assert warm.row["loss"] == plain.row["loss"] and warm.row["base_loss"] != plain.row["base_loss"]
    assert warm.row["checkpoint_loss"] == plain.row["checkpoint_loss"] == plain.row["base_loss"]
    assert plain.row["minimum"] == "not reached"
    _, (capped,) = run_grid(study, tmp_path / "capped", *short, "rewarm_steps=2", "pool_tokens=12")
    assert capped.row["base_loss"] == warm.row["base_loss"] and capped.row["loss"] != warm.row["loss"]
    assert (
        "at most 5 pretraining rows"
        in report.summarise([replace(warm, row=warm.row | {"pretraining_rows": 5})])["warnings"][-1]
    )


def test_the_findings_say_which_base_loss_and_which_runs_they_rest_on():
    same = {"model": "m", "base_loss": 3.25, "checkpoint_loss": 3.0, "minimum": "found"}
    keys = ("tokens", "p", "anchor", "forgetting", "prevented")
    cells = [
        (1000, 0, 0, 1, None),
        (1000, 0.01, 0, 0.8, 0.2),
        (1000, 0, 1, 0.9, 0.1),
        (4000, 0, 0, 1, None),
        (4000, 0.01, 0, 0.5, 0.6),
    ]
    rows = [same | dict(zip(keys, cell, strict=True)) for cell in cells]
    assert report._findings(rows, rewarmed=True, measure_at="minimum") == [
        "Measured at the bottom of the U-curve, the pretraining loss rises by 0.500 to 1.000 nats per token "
        "from L0, its value after re-warming.",
        "Re-warming alone changes it by +0.250 for m.",
        "With 1,000 to 4,000 tokens, p = 1% prevents 20% to 60% of the forgetting at p = 0.",
        "With 1,000 tokens, anchor 1 prevents 10% of the forgetting at p = 0.",
    ]


def test_the_error_of_the_share_prevented_is_its_spread_over_samples_of_rows():
    rng = np.random.default_rng(0)
    plain = rng.normal(1, 0.5, (1000, 100))
    found = [grid.prevented(0.4 * rows + rng.normal(0, 0.1, 100), rows) for rows in plain]
    shares, errors = np.array([(row["prevented"], row["prevented_se"]) for row in found]).T
    assert (shares.mean(), errors.mean()) == (
        pytest.approx(0.6, abs=2e-3),
        pytest.approx(shares.std(), rel=0.1),
    )
    assert grid.prevented(plain[0], -plain[0])["prevented"] is None


def test_anchors_can_be_run_at_some_token_counts_only(study):
    cells = load_study(ForgettingConfig, study, ["grid.tokens=[96, 50]", "grid.anchor_sizes=1"]).cells()
    assert cells == [(48, 0, 0), (48, 0.5, 0), (48, 0, 10), (96, 0, 0), (96, 0.5, 0)]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grid.p=[0, 5]", "grid.p.1"),
        ("grid.tokens=5", "less than one row"),
        ("grid.tokens=100000", "domain has .* rows of 12 tokens, and the study needs 8,341"),
        ("grid.anchor=100", "overshoot"),
        ("domain.path=absent.txt", "domain.path: no file matches"),
        ("models.1.name=./absent", "does not exist"),
    ],
)
def test_mistakes_are_named_before_any_training(study, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        run_grid(study, tmp_path, override)
    assert not (tmp_path / "units").exists()


@pytest.mark.parametrize("override", ["pretraining={path: '%s'}", "validation={path: '%s'}"])
def test_held_out_rows_are_neither_trained_on_nor_rehearsed(study, tmp_path, override):
    (tmp_path / "copy.txt").write_bytes(study.with_name("domain.txt").read_bytes())
    with pytest.raises(InputError, match="is to be held out"):
        run_grid(study, tmp_path / "out", override % (tmp_path / "copy.txt"))


def test_the_shipped_recipe_loads():
    config = load_study(ForgettingConfig, Path(__file__).parents[3] / "data/forgetting.yaml")
    assert {0, 0.01} <= {cell.p for cell in config.cells()} and any(cell.anchor for cell in config.cells())


@pytest.mark.usefixtures("no_figures")
def test_the_models_conventions_are_followed_unless_the_study_began_without_them(study, tmp_path):
    routed = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "output_router_logits": True,
        "router_aux_loss_coef": 9.0,
    }
    tiny_model("olmoe", num_hidden_layers=1, **routed).save_pretrained(tmp_path / "moe")
    tokenizer = tiny_tokenizer()
    start = tokenizer.add_special_tokens({"bos_token": "<s>"}) and tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    tokenizer.save_pretrained(tmp_path / "moe")

    def losses(out, *more):
        own = [
            f"models=[{{name: '{tmp_path / 'moe'}'}}]",
            "grid={tokens: 96, p: 0.25}",
            "search.max_epochs=2",
        ]
        config = load_study(ForgettingConfig, study, [*own, *more], tmp_path / out)
        forgetting.run(config)
        (result,) = config.out.glob("units/*tokens=*/result.json")
        first = np.load(next(config.out.glob("units/*pool*/result.npz")))["rows"][0, 0]
        return json.loads(result.read_text())["result"]["curve"], first, config

    curve, first, config = losses("new")
    rows = data.domain_rows(config, tokenizer, VOCABULARY)
    rows = np.concatenate([rows.held_out, rows.train])
    assert first == start and start in rows and set(rows[:, 1:][rows[:, :-1] == 0]) == {start}
    assert losses("unbalanced", "train.auxiliary_loss=false")[0] != curve
    old, first, _ = losses("old", "train.auxiliary_loss=false", "train.start_token=false")
    assert first == 0
    stored = yaml.safe_load((path := tmp_path / "old/config.resolved.yaml").read_text())
    del stored["train"]["auxiliary_loss"], stored["train"]["start_token"]
    path.write_text(yaml.safe_dump(stored))
    shutil.rmtree(next(path.parent.glob("units/*tokens=*")))
    with pytest.raises(InputError, match=r"train\.auxiliary_loss \(was false, now true\)"):
        losses("old", "train.auxiliary_loss=true")
    with mock.patch("factcurve_core.resuming.logger") as logger:
        assert losses("old")[0] == old
    assert logger.warning.call_count == 1
