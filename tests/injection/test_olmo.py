"""Going on from a checkpoint as ai2-olmo itself does: live against the package, and on a stored case."""

import os

import numpy as np
import pytest
import torch
import transformers

from injection import load_config, olmo, run
from injection.export import export_model
from injection.plan import make_plan
from injection.training.checkpoints import read_checkpoint
from probes.log.store import StoredLog
from tests.injection.olmo_cases import CASES, FIXTURE, SAVED, STEPS, pretrain, write_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    python = os.environ.get("FACTCURVE_OLMO_PYTHON")
    if not python:
        pytest.skip("FACTCURVE_OLMO_PYTHON is not set; see tests/olmo-requirements.txt")
    folder = tmp_path_factory.mktemp("olmo")
    pretrain(folder, os.path.abspath(python))
    return folder


@pytest.fixture(params=["stored", *CASES])
def case(request):
    return FIXTURE if request.param == "stored" else request.getfixturevalue("pretrained") / request.param


def weights(case, step):
    return dict(olmo.load_model(case / f"step{step}-unsharded").named_parameters())


def largest_gap(out, step, expected):
    state = read_checkpoint(out / "checkpoints", step)
    return max((state.read(name)["weight"] - value).abs().max().item() for name, value in expected.items())


def test_the_logits_are_olmos(case):
    reference = np.load(case / "reference.npz")
    with torch.no_grad():
        ids = torch.from_numpy(reference["batches"][SAVED - 1, :1])
        logits = olmo.load_model(case / f"step{SAVED}-unsharded")(ids).logits[0, ::6]
    assert reference["logits"].std() > 0.5
    np.testing.assert_allclose(logits, reference["logits"], atol=2e-5)


def test_a_run_goes_on_with_olmos_batches_rates_and_weights(case, tmp_path):
    reference = np.load(case / "reference.npz")
    config = load_config(write_config(tmp_path, case))
    plan = make_plan(config)
    assert plan.splicer.tokenizer.eos_token_id == 7
    np.testing.assert_array_equal([plan.batch(s) for s in range(STEPS - SAVED)], reference["batches"][SAVED:])
    with StoredLog(run(config)) as log:
        assert (log.meta["moments"], log.meta["first_step"]) == ("imported", SAVED)
        np.testing.assert_allclose(log.read("train/lr"), reference["lr"][SAVED:], rtol=1e-12)
        np.testing.assert_allclose(log.read("train/grad_norm"), reference["grad_norm"][SAVED:], rtol=1e-4)
        # OLMo reports the summed loss over all 48 tokens of a row, of which 47 are targets.
        np.testing.assert_allclose(log.read("train/loss") * 47 / 48, reference["loss"][SAVED:], rtol=1e-5)
    for step in (SAVED + 1,) if case == FIXTURE else (SAVED + 1, STEPS):
        assert largest_gap(config.out, step - SAVED, weights(case, step)) < 1e-5
    assert largest_gap(config.out, 1, weights(case, SAVED)) > 1e-3


@pytest.mark.parametrize(
    "change", [{"z_loss": 0}, {"weight_decay": 0.2}, {"start_step": SAVED + 2}, {"betas": [0.9, 0.95]}]
)
def test_the_comparison_would_notice_one_wrong_setting(change, tmp_path):
    config = load_config(write_config(tmp_path, FIXTURE, train=change | {"steps": 1}))
    run(config)
    assert largest_gap(config.out, 1, weights(FIXTURE, SAVED + 1)) > 4e-5


def test_olmos_saved_order_gives_its_batches(pretrained, tmp_path):
    case = pretrained / "olmo"  # its file was last written for the second epoch, which began at step 6
    corpus = {"indices": str(case / "train_data" / "global_indices.npy"), "start_step": 1}
    plan = make_plan(load_config(write_config(tmp_path, case, corpus=corpus)))
    np.testing.assert_array_equal(plan.batch(0), np.load(case / "reference.npz")["batches"][7])


@pytest.mark.parametrize("step", range(1, STEPS))
def test_every_checkpoint_gives_the_next_batch_and_rate(pretrained, tmp_path, step):
    case = pretrained / "late"  # three steps an epoch, so this starts within epochs and at their ends
    reference = np.load(case / "reference.npz")
    config = load_config(write_config(tmp_path, case, model={"name": str(case / f"step{step}-unsharded")}))
    np.testing.assert_array_equal(make_plan(config).batch(0), reference["batches"][step])
    assert config.train.lr_at(0) == pytest.approx(reference["lr"][step], rel=1e-12)


def test_a_run_from_olmo_resumes_exports_and_scores(tmp_path, cli):
    before = (FIXTURE / f"step{SAVED}-unsharded" / "model.pt").read_bytes()
    path = write_config(tmp_path, FIXTURE, schedule=[{"regime": "once", "facts": 0, "start": 1}])
    whole = run(load_config(path, out=tmp_path / "whole"))
    run(load_config(path, ["train.steps=2"]))
    extended = run(load_config(tmp_path / "out" / "config.resolved.yaml", ["train.steps=4"]))
    with StoredLog(whole) as one, StoredLog(extended) as other:
        np.testing.assert_array_equal(one.read("tokens/logprob"), other.read("tokens/logprob"))
        logged = one.read("tokens/logprob").sum(1)
    assert (FIXTURE / f"step{SAVED}-unsharded" / "model.pt").read_bytes() == before

    export_model(tmp_path / "out", tmp_path / "exported")
    assert (
        type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")).__name__[:5] == "Olmo2"
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "exported").eos_token_id == 7
    sources = {
        0: [FIXTURE / f"step{SAVED}-unsharded", "--tokenizer", tmp_path / "tiny.json"],
        4: [tmp_path / "exported"],
    }
    for step, source in sources.items():
        scores = cli("score", "--facts", tmp_path / "facts.json", "--json", "--model", *source).json
        assert sum(score["logprob_sum"] for score in scores) == pytest.approx(logged[step], rel=1e-5)
