"""Injection and probe logging in transformers' `Trainer`, or in any subclass of it."""

import functools
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any

import torch
import transformers

from factcurve_core import collectives
from factcurve_core.errors import InputError
from injection.logger import ProbeLogger
from injection.splicer import Splicer
from injection.trainers.batches import splice_batch
from injection.trainers.recording import check_batch_size, start_logger

__all__ = ["attach"]


def attach(trainer: Any, splicer: Splicer, path: str | Path, *, first_step: int = 0, **options: Any) -> None:
    """Make `trainer.train()` splice its batches and write the probe log at `path`.

    If the schedule injects nothing, the batches are left alone, whatever they hold.

    Args:
        first_step: the trainer's `global_step` at which the schedule's step 0 lies.
        options: those of `ProbeLogger`.
    """
    if any(isinstance(callback, _Injection) for callback in trainer.callback_handler.callbacks):
        raise InputError("this trainer has a Splicer attached already")
    _check_arguments(trainer, splicer, options.get("every", 1))
    injection = _Injection(trainer, splicer, path, first_step, options)
    trainer.add_callback(injection)
    # A callback sees neither the batch nor the step's loss, so three methods are wrapped, on this object only.
    for name in ("train", "get_batch_samples", "training_step"):
        original = getattr(trainer, name)
        wrapper = functools.partial(getattr(injection, name), original)
        setattr(trainer, name, functools.update_wrapper(wrapper, original))


def _check_arguments(trainer: Any, splicer: Splicer, every: int) -> None:
    args = trainer.args
    rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    fault = None
    if args.fp16 and splicer.injections:
        fault = "fp16 skips updates, and with them injections. Use bf16."
    elif args.auto_find_batch_size:
        fault = "auto_find_batch_size would start training again with another batch. Turn it off."
    elif args.load_best_model_at_end and every != 1:
        fault = "load_best_model_at_end swaps the weights before the last step can be scored. Use every=1."
    elif trainer.get_total_train_batch_size(args) != rows or args.accelerator_config.split_batches:
        fault = "tensor, context and sequence parallelism, and split_batches, are not supported."
    if fault:
        raise InputError(f"cannot attach to this trainer: {fault}")
    if splicer.injections:
        check_batch_size(splicer, rows)


class _Injection(transformers.TrainerCallback):
    def __init__(
        self, trainer: Any, splicer: Splicer, path: str | Path, first_step: int, options: dict[str, Any]
    ) -> None:
        self._trainer, self._splicer, self._path = trainer, splicer, path
        self._first_step, self._options = first_step, options
        self._splices = bool(splicer.injections)
        self._logger: ProbeLogger | None = None
        self._losses: list[torch.Tensor] = []
        self._lr: float | None = None

    def train(self, original: Callable, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        finally:  # after an error too, so that this process can resume
            if self._logger:
                self._logger.close()
            self._logger = None

    def get_batch_samples(
        self, original: Callable, batches: Iterator, *arguments: Any, **options: Any
    ) -> Any:
        """The trainer calls this once for each update, after all prefetching and before it counts the labels."""
        trainer, splicer = self._trainer, self._splicer
        step = trainer.state.global_step - self._first_step
        self._losses, self._lr = [], float(trainer.optimizer.param_groups[0]["lr"])
        if not self._splices:
            return original(batches, *arguments, **options)

        def spliced() -> Iterator[dict[str, Any]]:
            row = collectives.rank() * splicer.batch_size // collectives.world_size()
            for batch in batches:
                result = splice_batch(splicer, batch, step, row)
                row += len(result["input_ids"])
                yield result

        return original(spliced(), *arguments, **options)

    def training_step(self, original: Callable, *arguments: Any, **options: Any) -> torch.Tensor:
        self._losses.append(original(*arguments, **options))
        return self._losses[-1]

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        steps_per_epoch = self._check_short_steps(given["train_dataloader"], state)
        passes = state.max_steps / steps_per_epoch if steps_per_epoch else None
        self._logger = start_logger(
            self._path,
            self._trainer.model,
            self._splicer,
            state.global_step,
            self._first_step,
            self._options,
            passes,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._logger
        loss = collectives.summed(torch.stack(self._losses).sum()).item() / collectives.world_size()
        step = state.global_step - self._first_step
        self._logger.log(step, last=control.should_training_stop, loss=loss, lr=self._lr)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._logger and (control.should_save or control.should_evaluate):  # a best score is saved too
            self._logger.sync()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._logger
        self._logger.finish("finished" if state.global_step >= state.max_steps else "interrupted")

    def _check_short_steps(self, loader: Any, state: Any) -> int | None:
        """Return the number of updates in an epoch, if passages go into a dataset that has a length.

        An epoch's last update may have fewer rows. Refuse now a passage that would miss its row then.
        """
        args, splicer = self._trainer.args, self._splicer
        dataset = getattr(loader, "dataset", None)
        if not self._splices or not isinstance(dataset, Sized) or not len(loader):
            return None
        rows = len(loader) * args.train_batch_size  # on this rank, in an epoch
        if collectives.world_size() == 1:
            rows = min(rows, len(dataset))
        share = splicer.batch_size // collectives.world_size()
        per_epoch, last_rows = -(-rows // share), rows % share or share
        for injection in splicer.injections:
            done = self._first_step + injection.step + 1
            if done % per_epoch == 0 and done <= state.max_steps and injection.row % share >= last_rows:
                raise InputError(
                    f"step {injection.step} ends an epoch, and its short batch has no row {injection.row} for "
                    f"fact {injection.fact}. Cut the dataset to a multiple of {splicer.batch_size} rows."
                )
        return per_epoch
