import pytest
import torch
import transformers

from fictional_knowledge import load_facts
from injection import load_config, run
from probes import ProbeScorer
from probes.log.store import StoredLog
from tests.tiny import tiny_model, write_run


@pytest.mark.parametrize("architecture", ["gpt_neox", "gpt2"])  # the second ties its head
def test_the_exported_model_is_the_one_that_was_logged(tmp_path, cli, architecture):
    with StoredLog(run(load_config(write_run(tmp_path, architecture)))) as log:
        logged = log.read("tokens/logprob")
    facts = load_facts(tmp_path / "facts.json")
    for name in ("facts.json", "corpus.txt"):
        (tmp_path / name).unlink()
    (tmp_path / "step-6").mkdir()
    for step, options in ((8, []), (6, ["--step", 6])):
        out = tmp_path / f"step-{step}"
        assert f"step {step}" in cli("export", tmp_path / "out", "--out", out, *options).out
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
        scores = ProbeScorer(model, transformers.AutoTokenizer.from_pretrained(out), facts).score()
        assert model.dtype == torch.float32
        assert scores.logprob == pytest.approx(logged[step], abs=1e-5)
    assert abs(logged[8] - logged[6]).max() > 0.01


def test_refusals_leave_nothing_behind(tmp_path, cli):
    run(load_config(write_run(tmp_path, train={"steps": 3})))
    tiny_model(intermediate_size=16).save_pretrained(tmp_path / "model")
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in (
        ([tmp_path, "--out", tmp_path / "new"], "holds no checkpoint"),
        ([tmp_path / "out", "--out", tmp_path / "new", "--step", 2], "only at 3"),
        ([tmp_path / "out", "--out", tmp_path / "model"], "not overwritten"),
        ([tmp_path / "out", "--out", tmp_path / "new"], "model.name"),
    ):
        outcome = cli("export", *arguments)
        assert outcome.code == 2 and message in " ".join(outcome.err.split())
    assert sorted(tmp_path.rglob("*")) == before
