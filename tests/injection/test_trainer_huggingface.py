import numpy as np
import pytest
import torch
import transformers

from factcurve_core.errors import InputError
from injection.trainers.huggingface import attach
from probes import ProbeScorer, read_log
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
    passage_ids,
    read,
    spliced_by_hand,
)
from tests.measures import MEASUREMENTS, head_norm
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

pytest.importorskip("accelerate", reason="needs the trainer extra")


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def make_trainer(folder, rows, kind=InOrder, **changes):
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    data = [row if isinstance(row, dict) else {"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(str(folder), **(settings | changes))
    return kind(tiny_model("gpt2"), arguments, train_dataset=data, eval_dataset=data[:2])  # with dropout


def same_weights(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process")
@pytest.mark.parametrize(
    "changes",
    [
        {"dataloader_num_workers": 2, "dataloader_prefetch_factor": 3},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "bf16": True},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "eval_strategy": "steps"},
    ],
)
def test_the_weights_are_those_of_a_plain_trainer_on_rows_spliced_by_hand(tmp_path, cli, changes):
    rows = background(STEPS * BATCH)
    trainer = make_trainer(tmp_path, rows, **changes)
    attach(trainer, make_splicer(), tmp_path / "log.h5")
    trainer.train()
    plain = make_trainer(tmp_path, spliced_by_hand(rows.split(BATCH)).flatten(0, 1), **changes)
    plain.train()
    same_weights(trainer, plain)

    history = [entry for entry in plain.state.log_history if "loss" in entry]
    for ours, theirs in (("loss", "loss"), ("lr", "learning_rate")):
        np.testing.assert_allclose(
            read(tmp_path / "log.h5", f"train/{ours}"), [e[theirs] for e in history], 1e-5
        )
    exported = tiny_model("gpt2")  # free of the trainer's autocast, so a bf16 run too is scored in float32
    exported.load_state_dict(plain.model.state_dict())
    final = ProbeScorer(exported, tiny_tokenizer(), tiny_facts()).score().logprob
    np.testing.assert_allclose(read(tmp_path / "log.h5", "tokens/logprob")[STEPS], final, atol=1e-5)
    assert_analysed(cli, tmp_path / "log.h5")


def test_padded_rows_count_the_passages_labels(tmp_path):
    def padded(ids):
        fill = LENGTH - len(ids)
        return {
            "input_ids": ids + [0] * fill,
            "labels": ids + [-100] * fill,
            "attention_mask": [1] * len(ids) + [0] * fill,
        }

    texts = [row[: 5 + number].tolist() for number, row in enumerate(background(BATCH))]
    trainer = make_trainer(tmp_path, map(padded, texts), max_steps=1)
    attach(trainer, make_splicer([{"regime": "once", "facts": 1}]), tmp_path / "log.h5")
    trainer.train()
    plain = make_trainer(tmp_path, map(padded, [passage_ids(1) + texts[0], *texts[1:]]), max_steps=1)
    plain.train()
    same_weights(trainer, plain)
    assert read(tmp_path / "log.h5", "train/loss")[0] == pytest.approx(plain.state.log_history[0]["loss"])


@pytest.mark.parametrize("epoch", [3, STEPS])  # the checkpoint ends an epoch, or lies within one
def test_resuming_from_the_trainers_checkpoint_gives_the_unbroken_log(tmp_path, epoch):
    def attached(name):
        saving = {"save_strategy": "steps", "save_steps": 3}
        trainer = make_trainer(tmp_path / name, background(epoch * BATCH), transformers.Trainer, **saving)
        attach(trainer, make_splicer(), tmp_path / name / "log.h5", every=5, measurements=MEASUREMENTS)
        return trainer

    whole = attached("whole")
    whole.train()
    broken = attached("broken")  # building a trainer seeds its dropout
    broken.add_callback(Crash)
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    assert read(tmp_path / "broken" / "log.h5", "steps")[-1] == 5
    resumed = attached("broken")
    resumed.train(resume_from_checkpoint=True)
    same_weights(whole, resumed)
    assert_same_log(tmp_path / "whole" / "log.h5", tmp_path / "broken" / "log.h5")
    assert read(tmp_path / "broken/log.h5", "measurements/head_norm/steps").tolist() == [0, 4, 6]
    assert read(tmp_path / "broken/log.h5", "measurements/head_norm/values")[-1] == head_norm(whole.model)
    with pytest.raises(InputError, match="finished run"):
        attached("whole").train()


def test_the_schedule_can_start_at_a_checkpoint(tmp_path):
    rows = background((2 + STEPS) * BATCH)
    make_trainer(tmp_path, rows, max_steps=2, save_strategy="steps", save_steps=2).train()

    def resumed(rows, **options):
        trainer = make_trainer(tmp_path, rows, max_steps=2 + STEPS)
        if options:
            attach(trainer, make_splicer(), tmp_path / "log.h5", **options)
        trainer.train(resume_from_checkpoint=True)
        return trainer

    with pytest.raises(InputError, match="pass first_step=2"):
        resumed(rows, every=1)
    by_hand = torch.cat([rows[: 2 * BATCH], *spliced_by_hand(rows.split(BATCH)[2:])])
    same_weights(resumed(rows, first_step=2), resumed(by_hand))
    assert read(tmp_path / "log.h5", "steps").tolist() == list(range(STEPS + 1))


def test_what_would_misplace_a_passage_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="from 6 rows"):
        attach(make_trainer(tmp_path, background(8), gradient_accumulation_steps=3), make_splicer(), "log.h5")
    with pytest.raises(InputError, match="auto_find_batch_size"):
        attach(make_trainer(tmp_path, background(8), auto_find_batch_size=True), make_splicer(), "log.h5")
    trainer = make_trainer(tmp_path, background(4 * BATCH + 2))
    attach(trainer, make_splicer(), tmp_path / "log.h5")
    with pytest.raises(InputError, match="attached already"):
        attach(trainer, make_splicer(), tmp_path / "other.h5")
    with pytest.raises(InputError, match=r"step 4 ends an epoch.*no row 2"):
        trainer.train()
    assert not (tmp_path / "log.h5").exists()
    trainer = make_trainer(tmp_path, background(4 * BATCH + 3))
    attach(trainer, make_splicer(), tmp_path / "log.h5")
    assert trainer.train().global_step == STEPS


def test_replies_are_the_models_own_and_leave_training_alone(tmp_path):
    rows = background(STEPS * BATCH)
    trainer = make_trainer(tmp_path, rows)
    attach(trainer, make_splicer(), tmp_path / "log.h5", replies=REPLIES)
    trainer.train()
    plain = make_trainer(tmp_path, spliced_by_hand(rows.split(BATCH)).flatten(0, 1))
    plain.train()
    same_weights(trainer, plain)
    assert_greedy_replies(tmp_path / "log.h5", lambda ids: plain.model.eval()(ids).logits)


@pytest.mark.parametrize("batches", [STEPS, STEPS - 1])
def test_a_second_epoch_is_logged_as_a_repeated_corpus(tmp_path, batches):
    trainer = make_trainer(tmp_path, background(batches * BATCH))
    attach(trainer, make_splicer(), tmp_path / "log.h5")
    trainer.train()
    found = [notice.code for notice in read_log(tmp_path / "log.h5").warnings]
    assert found.count("repeated-corpus") == (batches < STEPS)
