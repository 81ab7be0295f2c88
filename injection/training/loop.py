"""The one training loop. It is given its batches, and hooks that measure, stop and save."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import numpy as np
import torch

from factcurve_core import collectives
from factcurve_core.errors import RunStopped
from factcurve_core.progress import Bar, track
from injection.training.batch import Batch
from injection.training.engine import StepResult, TorchEngine

# From a step to this rank's rows. It depends on the step alone, as another thread calls it one step ahead.
Batches = Callable[[int], Batch]


@dataclass
class Update:
    """An update that has just been made."""

    done: int  # the count of updates, with this one
    lr: float
    result: StepResult
    last: bool  # a hook may set it to end training early, and the hooks after it then see that

    @property
    def columns(self) -> dict[str, float]:
        """What a log keeps of it."""
        return {"lr": self.lr, **asdict(self.result)}


class Hook:
    """Something that happens beside training. Hooks are called in the order given."""

    def after_update(self, update: Update) -> str | None:
        """Measure or record the model. Return any words for the progress bar."""
        return None

    def checkpoint(self, update: Update) -> None:
        """Save what is needed to go on from here."""

    def end(self, status: str) -> None:
        """Close any records: as "finished", or with the reason why training stopped."""


def train(
    engine: TorchEngine,
    batches: Batches,
    hooks: Sequence[Hook] = (),
    *,
    seed: int,
    start: int = 0,
    title: str = "",
) -> int:
    """Make the updates from `start` to `engine.train.steps`, or until a hook ends them. Return their count."""
    settings, done = engine.train, start

    def end(status: str) -> None:
        for hook in hooks:
            hook.end(status)

    with Bar(title, settings.steps, start) as bar, _noting_signals() as signals:
        for step, batch in _prefetched(batches, range(start, settings.steps), engine.device):
            _seed_dropout(seed, step)
            lr = settings.lr_at(step)
            done = step + 1
            update = Update(done, lr, engine.step(batch, lr), last=done == settings.steps)
            if not update.result.finite:
                end("stopped by a non-finite loss")
                raise RunStopped(
                    f"{_not_finite(update.result)} at step {step}. The log is intact up to that step."
                )
            words = [hook.after_update(update) for hook in hooks]
            bar.update(done, "  ".join([f"loss {update.result.loss:.2f}", *filter(None, words)]))
            # A signal may reach one rank only, but all must save and stop at the same step.
            stop = not update.last and collectives.any_rank(bool(signals), engine.device)
            if update.last or stop or done % settings.checkpoint_every == 0:
                for hook in hooks:
                    hook.checkpoint(update)
            if stop:
                end("interrupted")
                code = 128 + (signals[0] if signals else signal.SIGTERM)
                raise RunStopped(f"interrupted, and saved at step {done}. The same command resumes.", code)
            if update.last:
                break
        end("finished")
    # A signal that came during the last step must still keep further work from beginning.
    if signals and collectives.world_size() == 1:
        raise RunStopped(
            "interrupted after the last step. The same command completes the job.", 128 + signals[0]
        )
    return done


def warm_moments(engine: TorchEngine, batches: Batches, seed: int) -> None:
    """Fill Adam's moments from the batches of negative steps, at learning rate 0, which changes no weight.

    From empty moments, Adam's first update would move every weight by the full learning rate.
    """
    for step in track(range(-engine.train.warm_moments, 0), "Warming Adam's moments"):
        _seed_dropout(seed, step)
        result = engine.step(batches(step), lr=0.0)
        if not result.finite:
            raise RunStopped(f"{_not_finite(result)} before any update. Check the checkpoint and the corpus.")


def own_rows(batch_size: int) -> range:
    """Return the rows of the global batch that this rank trains on."""
    share = batch_size // collectives.world_size()
    return range(collectives.rank() * share, (collectives.rank() + 1) * share)


def _not_finite(result: StepResult) -> str:
    return f"the loss ({result.loss:.4g}) or its gradient ({result.grad_norm:.4g}) is non-finite"


def _seed_dropout(seed: int, step: int) -> None:
    """Randomness is a function of the step, so a checkpoint needs no generator state."""
    sequence = np.random.SeedSequence([seed, step % 2**32, collectives.rank()])  # warming steps are negative
    torch.manual_seed(int(sequence.generate_state(1)[0]))


def _prefetched(batches: Batches, steps: range, device: torch.device) -> Iterator[tuple[int, Batch]]:
    """Read each step's rows while the step before it trains."""

    def read(step: int) -> Batch:
        if device.type != "cuda":
            return batches(step)
        with torch.cuda.device(device):  # a new thread would otherwise pin through GPU 0
            return batches(step).map(torch.Tensor.pin_memory)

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
        if number == signal.SIGINT and number in received and collectives.world_size() == 1:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
