"""The one training loop. A `Stage` says what it trains on and what happens after each update."""

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from fictional_knowledge.errors import RunStopped
from injection.batch import Batch
from injection.engines.base import StepResult, TorchEngine
from injection.progress import Bar, track
from probes import ranks


class Stage(ABC):
    """A stretch of training."""

    title = "Training"
    converged = False  # `after_update` may set it, to end the stage early

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """Return this rank's rows. It depends on the step alone, as another thread calls it one step ahead."""

    @abstractmethod
    def after_update(self, done: int, lr: float, result: StepResult) -> str:
        """Measure and record the model after `done` updates. Return words for the progress bar."""

    def checkpoint(self, done: int) -> None:  # noqa: B027
        """Save what is needed to go on after `done` updates."""

    def end(self, status: str) -> None:  # noqa: B027
        """Close the stage's records: as "finished", or with the reason why it stopped."""


def train(engine: TorchEngine, stage: Stage, seed: int, start: int = 0) -> int:
    """Make the updates from `start` to `engine.train.steps`, or until the stage converges. Return their count."""
    settings, done = engine.train, start
    with Bar(stage.title, settings.steps, start) as bar, _noting_signals() as signals:
        for step, batch in _prefetched(stage, range(start, settings.steps), engine.device):
            _seed_dropout(seed, step)
            lr, done = settings.lr_at(step), step + 1
            result = engine.step(batch, lr)
            if not result.finite:
                stage.end("stopped by a non-finite loss")
                raise RunStopped(f"{_not_finite(result)} at step {step}. The log is intact up to that step.")
            bar.update(done, f"loss {result.loss:.2f}  {stage.after_update(done, lr, result)}")
            last = stage.converged or done == settings.steps
            stop = not last and ranks.any_rank(bool(signals), engine.device)
            if last or stop or done % settings.checkpoint_every == 0:
                stage.checkpoint(done)
            if stop:
                stage.end("interrupted")
                code = 128 + (signals[0] if signals else signal.SIGTERM)
                raise RunStopped(f"interrupted, and saved at step {done}. The same command resumes.", code)
            if last:
                break
        stage.end("finished")
    if signals and ranks.world_size() == 1:  # it came during the last step, and further stages must not begin
        raise RunStopped(
            "interrupted after the last step. The same command completes the job.", 128 + signals[0]
        )
    return done


def warm_moments(engine: TorchEngine, stage: Stage, seed: int) -> None:
    """Fill Adam's moments from the stage's negative steps, at learning rate 0, which changes no weight.

    From empty moments, Adam's first update would move every weight by the full learning rate.
    """
    for step in track(range(-engine.train.warm_moments, 0), "Warming Adam's moments"):
        _seed_dropout(seed, step)
        result = engine.step(stage.batch(step), lr=0.0)
        if not result.finite:
            raise RunStopped(f"{_not_finite(result)} before any update. Check the checkpoint and the corpus.")


def own_rows(batch_size: int) -> range:
    share = batch_size // ranks.world_size()
    return range(ranks.rank() * share, (ranks.rank() + 1) * share)


def _not_finite(result: StepResult) -> str:
    return f"the loss ({result.loss:.4g}) or its gradient ({result.grad_norm:.4g}) is non-finite"


def _seed_dropout(seed: int, step: int) -> None:
    """Randomness is a function of the step, so a checkpoint needs no generator state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step % 2**32, ranks.rank()]).generate_state(1)[0]))


def _prefetched(stage: Stage, steps: range, device: torch.device) -> Iterator[tuple[int, Batch]]:
    """Read each step's rows while the step before it trains."""

    def read(step: int) -> Batch:
        if device.type != "cuda":
            return stage.batch(step)
        with torch.cuda.device(device):  # a new thread would otherwise pin through GPU 0
            return stage.batch(step).map(torch.Tensor.pin_memory)

    with ThreadPoolExecutor(1) as reader:
        ahead = [reader.submit(read, step) for step in steps[:1]]
        for step in steps:
            if step + 1 in steps:
                ahead.append(reader.submit(read, step + 1))
            yield step, ahead.pop(0).result()


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C, to stop after the step in hand. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        # A launcher passes on to its ranks the Ctrl-C that they have already had from the terminal.
        if number == signal.SIGINT and number in received and ranks.world_size() == 1:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
