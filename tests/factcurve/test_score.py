import shutil
from pathlib import Path

import numpy as np
import torch

from fictional_knowledge import Cloze, Fact, save_facts
from injection import load_config, run
from probes import read_log
from tests.probes.test_foils_and_choices import with_choices
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run


def test_a_runs_checkpoint_scores_as_its_log_and_is_split_by_arm(tmp_path, cli):
    facts = with_choices(tiny_facts())
    save_facts([Fact("", semantic=(Cloze("lovo runo", "kana"),))], tmp_path / "watched.json")
    config = write_run(tmp_path, facts=facts, seed=3, train={"steps": 2, "warm_moments": 0})
    log = read_log(run(load_config(config, [f"facts.watch={tmp_path / 'watched.json'}"])))
    command = ["score", "--model", tmp_path / "out", "--facts", tmp_path / "facts.json", "--foils", 1]
    rows = cli(*command, "--json").json
    assert [(row["input"], row["target"]) for row in rows] == [(p.input, p.target) for p in log.probes[:-1]]
    logged = {"logprob_mean": log.logprob, "correct": log.measures["accuracy"], **log.measures}
    for name in ("logprob_mean", "specific", "margin", "correct"):
        np.testing.assert_allclose(
            np.array([r.get(name) for r in rows], float), logged[name][-1, :-1], atol=1e-4
        )
    assert rows[-1]["arm"] == "control" and len(rows[2]["choice_logprob_sums"]) == len(log.probes[2].choices)

    head, _, *lines = (line.split() for line in cli(*command).out.strip().splitlines())
    asked = [
        number for number, p in enumerate(log.probes) if p.fact < 2 and p.kind == "semantic" and p.choices
    ]
    expected = [log.measures[name][-1, asked].mean() for name in ("margin", "accuracy")]
    chance = np.mean([1 / len(log.probes[number].choices) for number in asked])
    assert head[-3:] == ["margin", "accuracy", "chance"] and len(lines) == 12
    assert lines[1][:3] == ["paraphrase", "semantic", "4"]
    np.testing.assert_allclose(np.array(lines[1][-3:], float), [*expected, chance], atol=1e-3)

    save_facts([Fact("It cost $40.", memorization=(Cloze("It cost $", "40"),))], tmp_path / "other.json")
    other = cli("score", "--model", tmp_path / "out", "--facts", tmp_path / "other.json")
    assert other.out.split()[0] == "kind" and "not that run's facts" in other.err


def test_an_old_run_is_scored_with_its_own_joint(tmp_path, cli):
    save_facts([Fact("It cost $40.", memorization=(Cloze("It cost $", "40"),))], tmp_path / "facts.json")
    run_folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path / "old") / "out"
    config = run_folder / "config.resolved.yaml"  # it names its model by a path that is gone
    config.write_text(config.read_text().replace("/tmp/example", str(tmp_path / "old")))
    command = ["score", "--model", run_folder, "--facts", tmp_path / "facts.json", "--json"]
    assert (
        cli(*command).json == cli(*command, "--joint", "space").json != cli(*command, "--joint", "auto").json
    )


def test_replies_are_judged_and_cannot_drive_the_terminal(tmp_path, cli):
    tokenizer, model, said = tiny_tokenizer(), tiny_model(), "kana \x1b[2J[red]"
    ids = torch.tensor([tokenizer.encode(f"lovo runo {said}\n")])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    targets = ("Kana", "zeva", "kana " * 20 + "zeva")
    save_facts([Fact("", semantic=(Cloze("lovo runo", t),)) for t in targets], tmp_path / "facts.json")
    command = ["score", "--model", tmp_path / "model", "--facts", tmp_path / "facts.json", "--replies"]
    rows = cli(*command, "--json").json
    assert [(row["reply"], row["answered"]) for row in rows] == [(said, True), (said, False), (said, False)]
    assert [row["answered"] for row in cli(*command, "--max-tokens", 16, "--json").json] == [
        True,
        False,
        None,
    ]
    printed = cli(*command).out
    assert "\x1b" not in printed and r"kana \x1b[2J[red]" in printed and "0.333" in printed
    assert cli(*command[:-1], "--max-tokens", 16).code == 2
