import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from fictional_knowledge import InputError, load_facts, save_facts
from injection import ProbeLogger, RunStopped, Splicer, load_config, run
from injection.assembly import assemble
from injection.plan import make_plan
from injection.training.checkpoints import checkpoint_steps, read_checkpoint
from injection.training.engine import TorchEngine
from probes import ProbeScorer
from probes.log.hdf5 import read_hdf5
from probes.log.writer import LogWriter
from tests.logs import assert_same_log, datasets
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("run"))
    run(load_config(path))
    return path


def run_in(out, config, *overrides):
    return run(load_config(config, overrides, out=out))


def weights(log, step):
    folder = log.parent / "checkpoints"
    names = json.loads((folder / f"step-{step}/checkpoint.json").read_text())["parameters"]
    return {name: read_checkpoint(folder, step).read(name)["weight"] for name in names}


def test_the_log_equals_a_plain_pytorch_loop(config):
    plan, model = make_plan(load_config(config)), tiny_model().train()
    scorer = ProbeScorer(model, tiny_tokenizer(), tiny_facts())
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    rows, losses, norms = [], [], []
    for step in range(-2, 8):
        tokens = plan.batch(step) if step >= 0 else torch.from_numpy(plan.corpus.batch(step, range(4)))
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 if step >= 0 else 0
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        rows.append(scorer.score().logprob)
    with h5py.File(config.parent / "out/log.h5") as log:
        assert log["steps"][:].tolist() == list(range(9))
        assert log["tokens/logit"].dtype == log["tokens/logprob"].dtype == np.float32
        np.testing.assert_allclose(log["tokens/logprob"], rows[1:], atol=2e-4)
        np.testing.assert_allclose(log["train/loss"], losses[2:], atol=1e-4)
        np.testing.assert_allclose(log["train/grad_norm"], norms[2:], atol=1e-4)
    assert list(read_hdf5(config.parent / "out/log.h5").injections) == plan.splicer.injections


def test_background_loss_leaves_out_the_injected_tokens(config):
    plan = make_plan(load_config(config))
    tokens = plan.batch(0)
    labels = tokens.clone()
    for injection in plan.splicer.planned(0):
        labels[injection.row, : injection.tokens] = -100
    logged = read_hdf5(config.parent / "out/log.h5").train["background_loss"][0]
    assert logged == pytest.approx(tiny_model()(tokens, labels=labels).loss.item(), abs=1e-5)


def test_an_injection_at_step_t_first_moves_row_t_plus_1(config, tmp_path):
    with_it, without = (
        read_hdf5(
            run_in(tmp_path / str(step), config, f"schedule=[{{regime: once, facts: 0, start: {step}}}]")
        )
        for step in (3, 99)
    )
    np.testing.assert_array_equal(with_it.logprob[:4], without.logprob[:4])
    assert (with_it.logprob[4, :2] > without.logprob[4, :2]).all()  # fact 0's memorization probes


def test_scoring_leaves_training_with_dropout_untouched(tmp_path, monkeypatch):
    config = write_run(tmp_path, "gpt2")
    scored = run_in(tmp_path / "on", config)
    other_seed = run_in(tmp_path / "seed", config, "seed=1", "corpus.seed=0")
    once = ProbeScorer(tiny_model("gpt2"), tiny_tokenizer(), tiny_facts()).score()
    monkeypatch.setattr(ProbeScorer, "score", lambda _: once)
    torch.testing.assert_close(
        weights(run_in(tmp_path / "off", config), 8), weights(scored, 8), rtol=0, atol=0
    )
    assert datasets(other_seed)["train/loss"][0] != datasets(scored)["train/loss"][0]  # so dropout is at work


@pytest.mark.parametrize(
    "override",
    ["train.micro_batch_size=1", "train.micro_batch_size=3", "train.activation_checkpointing=true"],
)
def test_how_a_step_is_computed_does_not_change_it(config, tmp_path, override):
    assert_same_log(run_in(tmp_path, config, override), config.parent / "out/log.h5", atol=2e-4)


def test_bf16_stays_close_and_keeps_float32_weights(config, tmp_path):
    log = run_in(tmp_path, config, "train.precision=bf16")
    error = np.abs(read_hdf5(log).logprob - read_hdf5(config.parent / "out/log.h5").logprob)
    assert 0 < error.mean() < 0.05
    assert {tensor.dtype for tensor in weights(log, 8).values()} == {torch.float32}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("bf16", 0.1)])
def test_a_cuda_run_matches_the_cpu(config, tmp_path, precision, tolerance):
    log = read_hdf5(run_in(tmp_path, config, "train.device=cuda", f"train.precision={precision}"))
    assert np.abs(log.logprob - read_hdf5(config.parent / "out/log.h5").logprob).mean() < tolerance


def test_thinning_keeps_the_steps_around_injections_and_options_add_datasets(config, tmp_path):
    schedule = "schedule=[{regime: once, facts: 0, start: 1}, {regime: control, facts: 2}]"
    probe = "probe={every: 5, facts: scheduled, sentences: true, passages: true, top_k: 3}"
    stored = datasets(path := run_in(tmp_path, config, schedule, probe))
    assert stored["steps"].tolist() == [0, 1, 2, 5, 8]
    assert len(stored["train/loss"]) == 8
    assert stored["passage/logprob_mean"].shape == (5, 2)
    assert stored["tokens/top_ids"].shape == (*stored["tokens/logit"].shape, 3)
    log = read_hdf5(path, span="sentence")
    assert ({probe.fact for probe in log.probes}, log.logprob.shape) == ({0, 2}, (5, 12))


def test_a_non_finite_loss_stops_the_run_with_the_log_intact(config, tmp_path, monkeypatch):
    loss = TorchEngine.loss
    poisoned = lambda self, batch: [x * (np.nan if self.updates == 2 + 5 else 1) for x in loss(self, batch)]  # noqa: E731
    monkeypatch.setattr(TorchEngine, "loss", poisoned)
    with pytest.raises(RunStopped, match="non-finite at step 5"):
        run_in(tmp_path, config)
    log = read_hdf5(tmp_path / "log.h5")
    np.testing.assert_array_equal(log.logprob, read_hdf5(config.parent / "out/log.h5").logprob[:6])
    assert any("non-finite" in warning for warning in log.warnings)
    assert checkpoint_steps(tmp_path / "checkpoints") == [3]


def test_a_finished_run_is_kept_and_can_be_extended(config, tmp_path):
    log = run_in(tmp_path / "out", config, "train.steps=4")
    before = log.read_bytes()
    assert run_in(tmp_path / "out", config, "train.steps=4").read_bytes() == before
    with pytest.raises(InputError, match="has reached step 4"):
        run_in(tmp_path / "out", config, "train.steps=3")
    run(load_config(tmp_path / "out/config.resolved.yaml", ["train.steps=8"]))
    assert_same_log(log, config.parent / "out/log.h5")
    assert checkpoint_steps(tmp_path / "out/checkpoints") == [3, 4, 6, 8]
    shutil.rmtree(tmp_path / "out/checkpoints/step-8")
    with pytest.raises(InputError, match="cannot be extended"):
        run_in(tmp_path / "out", config, "train.steps=9")


@pytest.fixture(scope="module")
def others(config):
    folder = config.parent
    save_facts([*load_facts(folder / "facts.json")[:5], tiny_facts(1, seed=9)[0]], folder / "other.json")
    (folder / "other.txt").write_text((folder / "corpus.txt").read_text().replace("kana", "lono", 1))
    tiny_model(seed=1).save_pretrained(folder / "other")
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder / "other")
    tokenizer.add_tokens(["qqq"])
    tokenizer.save_pretrained(folder / "words")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("facts.path=other.json", "facts"),
        ("corpus.path=other.txt", "corpus"),
        ("corpus.start_step=1", "corpus"),
        ("model.tokenizer=words", "tokenizer"),
        ("model.name=other", "model"),
        ("schedule.2.start=3", "schedule"),
        ("schedule.2.name=renamed", ".*renamed.*"),
        ("schedule.2.copies=2", "schedule"),
        ("train.lr=0.001", r"train.lr \(was 0.003, now 0.001\)"),
        ("probe.top_k=2", r"probe.top_k \(was 0, now 2\)"),
    ],
)
def test_resuming_with_a_change_is_refused_by_name(config, others, override, named, monkeypatch):
    monkeypatch.chdir(config.parent)
    before = (config.parent / "out/log.h5").read_bytes()
    with pytest.raises(InputError, match=rf"since the run began: {named}\."):
        run(load_config(config, [override, "train.steps=9"]))
    assert (config.parent / "out/log.h5").read_bytes() == before


def test_a_folder_in_use_or_holding_other_work_is_refused(config, tmp_path):
    with LogWriter(config.parent / "out/log.h5"), pytest.raises(InputError, match="another process"):
        run(load_config(config))
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(InputError, match="holds 'checkpoints' but no log"):
        run_in(tmp_path, config)


def test_a_loop_that_forgets_to_splice_is_caught(tmp_path):
    splicer = Splicer(
        tiny_facts(), tiny_tokenizer(), [{"regime": "once", "facts": 1}], batch_size=2, seq_len=48
    )
    with (
        pytest.raises(InputError, match=r"fact 1 was planned .* reached no batch"),
        ProbeLogger(tmp_path / "log.h5", tiny_model(), splicer) as logger,
    ):
        logger.start()
        logger.log(1)
    assert read_hdf5(tmp_path / "log.h5").injections == ()


def test_a_run_stored_in_format_1_opens_and_goes_on(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path, dirs_exist_ok=True)
    stored = read_hdf5(tmp_path / "out/log.h5")
    extended = read_hdf5(run(load_config(tmp_path / "run.yaml", ["train.steps=4"])))
    unbroken = read_hdf5(run_in(tmp_path / "new", tmp_path / "run.yaml", "train.steps=4"))
    np.testing.assert_array_equal(extended.logprob[:3], stored.logprob)
    np.testing.assert_allclose(extended.logprob, unbroken.logprob, atol=1e-3)


@pytest.mark.parametrize("rows", [None, 3])
def test_the_held_out_loss_is_that_of_a_plain_pass(config, tmp_path, rows):
    lines = (config.parent / "corpus.txt").read_text()[::-1].split("\n")[1:9]
    (tmp_path / "held.txt").write_text("\n".join(lines))
    settings = json.dumps({"path": str(tmp_path / "held.txt"), "every": 5, "rows": rows})
    log = run_in(tmp_path / "out", config, f"eval={settings}")
    assert_same_log(log, config.parent / "out/log.h5", without="measurements/")
    ids = [token for line in lines for token in (*tiny_tokenizer().encode(line), 0)]
    tokens, model = torch.tensor(ids[: len(ids) // 48 * 48]).view(-1, 48)[:rows], tiny_model()
    before = model(tokens, labels=tokens).loss.item()
    model.load_state_dict(weights(log, 8))
    steps, values = read_hdf5(log).measurements["eval_loss"]
    assert steps.tolist() == [0, 5, 8]
    assert values[[0, -1]] == pytest.approx([before, model(tokens, labels=tokens).loss.item()], abs=1e-4)
    with pytest.raises(InputError, match="since the run began: eval"):
        run_in(tmp_path / "out", config, f"eval={settings}", "eval.rows=2", "train.steps=9")


def test_sampled_held_out_rows_are_not_those_of_the_corpus(tmp_path):
    path = write_run(tmp_path, corpus={"path": [], "source": "model"}, eval={"source": "model", "rows": 4})
    parts = assemble(make_plan(load_config(path)), torch.device("cpu"))
    trained = np.concatenate([parts.corpus.batch(step, range(4)) for step in range(-2, 8)])
    held_out = parts.held_out.tokens.numpy()
    assert held_out.shape == (4, 48) and not (held_out[:, None] == trained).all(2).any()
