"""Injection and probe logging in OLMo-core's trainer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from factcurve_core import collectives
from factcurve_core.errors import InputError, RunStopped, import_extra
from injection.logger import ProbeLogger
from injection.splicer import Splicer
from injection.trainers.batches import splice_batch
from injection.trainers.recording import check_batch_size, start_logger

if TYPE_CHECKING:
    from olmo_core.train import callbacks
else:
    callbacks = import_extra("olmo_core.train.callbacks", "olmo-core")

__all__ = ["InjectionCallback"]


class InjectionCallback(callbacks.Callback):
    """Splices each batch, and writes the probe log at `path`. Add it with `trainer.add_callback`.

    Args:
        first_step: the trainer's `global_step` at which the schedule's step 0 lies.
        options: those of `ProbeLogger`.
    """

    # Ahead of the checkpointer, so that no checkpoint is ever ahead of the log.
    priority: ClassVar[int] = callbacks.CheckpointerCallback.priority + 1

    def __init__(self, splicer: Splicer, path: str | Path, *, first_step: int = 0, **options: Any) -> None:
        self._splicer, self._path, self._first_step, self._options = splicer, path, first_step, options
        self._splices = bool(splicer.injections)
        self._logger: ProbeLogger | None = None
        self._status: str | None = None

    def pre_train(self) -> None:
        self._check_trainer()
        module: Any = self.trainer.train_module
        autocast = self._options.get("autocast", getattr(module, "autocast_precision", None))
        options = {"training_autocast": autocast} | self._options
        if self._enabled(callbacks.WandBCallback):
            # It numbers that run's steps, and sends our metrics itself.
            track = options.get("track") or ()
            if isinstance(track, str):
                track = [track]
            options["track"] = [name for name in track if name != "wandb"]
        steps, steps_per_epoch = self.trainer.max_steps, self.trainer.data_loader.total_batches
        passes = steps / steps_per_epoch if steps and steps_per_epoch else None
        self._logger = start_logger(
            self._path, module.model, self._splicer, self.step, self._first_step, options, passes
        )

    def pre_step(self, batch: dict[str, Any]) -> None:
        if not self._splices:
            return
        step = self.step - 1 - self._first_step  # the trainer has counted this update already
        if "labels" in batch:
            raise InputError(
                "a batch has `labels`, which OLMo-core takes as shifted. Give a `label_mask` instead."
            )
        rows = len(batch["input_ids"])
        spliced = splice_batch(self._splicer, batch, step, self.trainer.data_loader.dp_rank * rows)
        check_batch_size(self._splicer, rows * collectives.world_size())
        batch.update(spliced)

    def post_train_batch(self) -> None:
        assert self._logger
        step = self.step - self._first_step
        if self._splicer.planned(step - 1) and self._metric("optim/step skipped"):
            raise RunStopped(
                f"the optimizer skipped the update of step {step - 1}, so its passages were not trained on. "
                "The log is intact up to that step. Raise the optimizer's sigma_factor, and resume."
            )
        loss = self._metric("train/CE loss")
        if loss is not None and collectives.world_size() > 1:
            total = collectives.summed(torch.tensor(loss, device=self.trainer.device))
            loss = total.item() / collectives.world_size()
        optimizer = getattr(self.trainer.train_module, "optim", None)
        before = self._logger.gains
        self._logger.log(
            step,
            last=self.step == self.trainer.max_steps,
            loss=loss,
            lr=float(optimizer.param_groups[0]["lr"]) if optimizer else None,
            grad_norm=self._metric("optim/total grad norm"),
        )
        if self._logger.gains is not before:  # this step was scored
            for arm, gain in self._logger.gains.items():
                self.trainer.record_metric(f"gain/{arm}", gain)

    def state_dict(self) -> dict[str, Any]:
        """The trainer asks for this just before each checkpoint. The log itself is all of the state."""
        if self._logger:
            self._logger.sync()
        return {}

    def post_train(self) -> None:
        end = self.trainer.max_steps
        cut_short = self.trainer.is_canceled if end is None else self.step < end
        self._status = "interrupted" if cut_short else "finished"

    def close(self) -> None:
        """The log is finished only here, once the last checkpoint has been saved."""
        logger, status, self._logger, self._status = self._logger, self._status, None, None
        if logger:
            try:
                if status:
                    logger.finish(status)
            finally:
                logger.close()

    def _metric(self, name: str) -> float | None:
        value = self.trainer.get_metric(name)
        return None if value is None else float(value)

    def _enabled(self, kind: type) -> bool:
        others = self.trainer.callbacks.values()
        return any(isinstance(other, kind) and getattr(other, "enabled", True) for other in others)

    def _check_trainer(self) -> None:
        trainer, splicer = self.trainer, self._splicer
        if (
            not hasattr(trainer.train_module, "model")
            or trainer.data_loader.dp_world_size != collectives.world_size()
        ):
            raise InputError(
                "InjectionCallback supports data parallelism, but not tensor, context or pipeline"
            )
        if not self._splices:
            return
        if self._enabled(callbacks.SequenceLengthSchedulerCallback):
            raise InputError("SequenceLengthSchedulerCallback would cut the passages apart. Disable it.")
        if trainer.data_loader.global_batch_size != splicer.batch_size * splicer.seq_len:
            raise InputError(
                f"the trainer's batch has {trainer.data_loader.global_batch_size:,} tokens, but the Splicer's "
                f"has {splicer.batch_size} rows of {splicer.seq_len}. Its batch_size counts rows, not tokens."
            )
        for skipped in trainer.steps_to_skip or ():
            for injection in splicer.injections:
                if skipped.start <= self._first_step + injection.step + 1 < skipped.stop:
                    raise InputError(
                        f"steps_to_skip would skip fact {injection.fact} at step {injection.step}"
                    )
