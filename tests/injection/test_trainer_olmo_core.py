import shutil

import numpy as np
import pytest
import torch

from factcurve_core.errors import InputError, RunStopped
from probes import ProbeScorer
from tests.injection.trainer_cases import (
    BATCH,
    LENGTH,
    REPLIES,
    STEPS,
    assert_analysed,
    assert_greedy_replies,
    assert_same_log,
    background,
    make_splicer,
    read,
    spliced_by_hand,
)
from tests.measures import MEASUREMENTS, head_norm
from tests.tiny import VOCABULARY, tiny_facts, tiny_tokenizer

pytest.importorskip("olmo_core", reason="needs the olmo-core extra")

from olmo_core import data, optim, train
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.train import callbacks
from olmo_core.train.common import StepSkipRange
from olmo_core.train.train_module import TransformerTrainModuleConfig

from injection.trainers.olmo_core import InjectionCallback

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


class Watcher(callbacks.Callback):
    def __init__(self, crash_at=None):
        self.metrics, self.crash_at = {}, crash_at

    def log_metrics(self, step, metrics):
        self.metrics.setdefault(step, {}).update(metrics)

    def post_step(self):
        if self.step == self.crash_at:
            raise KeyboardInterrupt


def make_trainer(folder, rows, *, loader=None, module=None, steps=STEPS, save=False, **settings):
    folder.mkdir(exist_ok=True)
    tokens = folder / f"tokens-{get_rank()}.npy"
    rows.numpy().astype(np.uint16).tofile(tokens)
    ids = {"pad_token_id": 0, "eos_token_id": 0, "vocab_size": VOCABULARY}
    batches = data.NumpyFSLDataLoader(
        data.NumpyFSLDataset(tokens, sequence_length=LENGTH, **ids),
        collator=data.DataCollator(pad_token_id=0),
        global_batch_size=BATCH * LENGTH,
        work_dir=folder / "work",
        dp_world_size=get_world_size(),
        dp_rank=get_rank(),
        **({"shuffle": False, "num_threads": 0} | (loader or {})),
    )
    sizes = {"d_model": 32, "n_layers": 2, "n_heads": 2, "hidden_size_multiple_of": 16}
    model = TransformerConfig.llama_like(vocab_size=VOCABULARY, **sizes).build()
    options = {"optim": optim.AdamWConfig(lr=3e-3), "scheduler": optim.CosWithWarmup(warmup=1, t_max=9)}
    built = TransformerTrainModuleConfig(
        rank_microbatch_size=2 * LENGTH,
        max_sequence_length=LENGTH,
        max_grad_norm=1.0,
        **(options | (module or {})),
    ).build(model)
    config = train.TrainerConfig(str(folder / "saved"), max_duration=train.Duration.steps(steps), **settings)
    saving = {"save_interval": 3 if save else 99, "save_async": False, "pre_train_checkpoint": False}
    config.with_callback("checkpointer", callbacks.CheckpointerCallback(**saving))
    config.with_callback("gc", callbacks.GarbageCollectorCallback(enabled=False))
    return config.build(built, batches)


def fit(trainer, log=None, crash_at=None, **options):
    trainer.add_callback("watcher", Watcher(crash_at))
    if log:
        trainer.add_callback("facts", InjectionCallback(make_splicer(), log, **options))
    trainer.fit()
    return trainer


def same_weights(one, other):
    torch.testing.assert_close(*(t.train_module.model.state_dict() for t in (one, other)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process")
def test_the_weights_are_those_of_a_plain_trainer_on_rows_spliced_by_hand(tmp_path, cli):
    rows, log = background(STEPS * BATCH), tmp_path / "log.h5"
    trainer = fit(make_trainer(tmp_path / "ours", rows, loader={"num_workers": 2, "prefetch_factor": 3}), log)
    plain = fit(make_trainer(tmp_path / "plain", spliced_by_hand(rows.split(BATCH))))
    same_weights(trainer, plain)

    names = {"loss": "train/CE loss", "lr": "optim/LR (group 0)", "grad_norm": "optim/total grad norm"}
    for ours, theirs in names.items():
        expected = [plain.callbacks["watcher"].metrics[step + 1][theirs] for step in range(STEPS)]
        np.testing.assert_allclose(read(log, f"train/{ours}"), expected, 1e-6)
    scorer = ProbeScorer(plain.train_module.model, tiny_tokenizer(), tiny_facts())
    with torch.no_grad():  # the model's own logits, one probe at a time
        final = [
            plain.train_module.model(torch.tensor([span.ids]))[0].log_softmax(1)[-2, span.ids[-1]]
            for span in scorer.spans
        ]
    np.testing.assert_allclose(read(log, "tokens/logprob")[STEPS, scorer.offsets[1:] - 1], final, atol=1e-5)
    assert trainer.callbacks["watcher"].metrics[STEPS]["gain/paraphrase"] > 0
    assert_analysed(cli, log)


def test_resuming_from_the_trainers_checkpoint_gives_the_unbroken_log(tmp_path):
    def go(name, **options):  # four steps an epoch
        trainer = make_trainer(tmp_path / name, background(4 * BATCH), loader={"shuffle": True}, save=True)
        return fit(trainer, tmp_path / name / "log.h5", every=5, measurements=MEASUREMENTS, **options)

    whole = go("whole")
    with pytest.raises(KeyboardInterrupt):
        go("broken", crash_at=5)
    resumed = go("broken")
    assert resumed.checkpoint_loaded
    same_weights(whole, resumed)
    assert_same_log(tmp_path / "whole" / "log.h5", tmp_path / "broken" / "log.h5")
    norm = head_norm(whole.train_module.model)
    assert read(tmp_path / "broken/log.h5", "measurements/head_norm/steps").tolist() == [0, 4, 6]
    assert read(tmp_path / "broken/log.h5", "measurements/head_norm/values")[-1] == norm


def test_the_schedule_can_start_at_a_checkpoint(tmp_path):
    rows = background((3 + STEPS) * BATCH)
    fit(make_trainer(tmp_path, rows, steps=3, save=True))
    with pytest.raises(InputError, match="pass first_step=3"):
        fit(make_trainer(tmp_path, rows, steps=3 + STEPS), tmp_path / "log.h5")
    trainer = fit(make_trainer(tmp_path, rows, steps=3 + STEPS), tmp_path / "log.h5", first_step=3)
    by_hand = torch.cat([rows[: 3 * BATCH], *spliced_by_hand(rows.split(BATCH)[3:])])
    shutil.rmtree(tmp_path / "saved" / f"step{3 + STEPS}", ignore_errors=True)
    same_weights(trainer, fit(make_trainer(tmp_path, by_hand, steps=3 + STEPS)))


def test_a_passage_is_never_logged_without_its_update(tmp_path):
    rows, log = background(STEPS * BATCH), tmp_path / "log.h5"
    with pytest.raises(InputError, match="would skip fact 3 at step 3"):
        fit(make_trainer(tmp_path, rows, steps_to_skip=[StepSkipRange(4, 5)]), log)
    touchy = optim.SkipStepAdamWConfig(rolling_interval_length=8, sigma_factor=-1000)  # skips from the 4th on
    with pytest.raises(RunStopped, match="skipped the update of step 3"):
        fit(make_trainer(tmp_path, rows, module={"optim": touchy}), log)
    assert read(log, "injections/step").tolist() == [0, 0, 0]


def test_another_batch_size_is_refused(tmp_path):
    trainer = make_trainer(tmp_path, background(8))
    trainer.add_callback(
        "facts", InjectionCallback(make_splicer(batch_size=BATCH * LENGTH), tmp_path / "log.h5")
    )
    with pytest.raises(InputError, match="counts rows, not tokens"):
        trainer.fit()


def test_replies_are_the_models_own(tmp_path):
    trainer = fit(make_trainer(tmp_path, background(STEPS * BATCH)), tmp_path / "log.h5", replies=REPLIES)
    assert_greedy_replies(tmp_path / "log.h5", trainer.train_module.model)
