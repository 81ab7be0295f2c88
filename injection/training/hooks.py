"""The hooks that runs and studies share. Give the log first, so that no checkpoint is ever ahead of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from factcurve_core import collectives
from injection.training.checkpoints import latest_step, read_checkpoint, remove_partial, save_checkpoint
from injection.training.engine import TorchEngine
from injection.training.loop import Hook, Update
from probes.recorder import Recorder


@dataclass
class Logging(Hook):
    recorder: Recorder
    record: Callable[[Update], str]  # adds an update to the recorder, and returns words for the progress bar

    def after_update(self, update: Update) -> str:
        return self.record(update)

    def checkpoint(self, update: Update) -> None:
        self.recorder.sync()

    def end(self, status: str) -> None:
        self.recorder.finish(status)


@dataclass
class Checkpointing(Hook):
    engine: TorchEngine
    folder: Path
    keep_last: bool = False  # also save after the last update, so that training can be extended
    protected: Collection[int] = ()  # steps whose checkpoints are never deleted

    def restore(self, up_to: int | None = None) -> int:
        """Load the latest checkpoint, if there is one, and return the step to go on from."""
        step = collectives.on_first_rank(lambda: latest_step(self.folder, up_to))
        if step:
            self.engine.restore(read_checkpoint(self.folder, step, self.engine.model))
        return step

    def checkpoint(self, update: Update) -> None:
        if self.keep_last or not update.last:
            keep = self.engine.train.keep_checkpoints
            save_checkpoint(self.folder, update.done, self.engine, keep, self.protected)

    def end(self, status: str) -> None:
        # Each save does this too, but a run that resumes from its last checkpoint saves no other.
        if collectives.rank() == 0:
            remove_partial(self.folder)
