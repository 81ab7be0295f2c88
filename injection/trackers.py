"""Sending each arm's mean gain to TensorBoard or Weights & Biases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fictional_knowledge.errors import InputError, did_you_mean, import_extra

_MODULES = {"tensorboard": "tensorboard", "wandb": "wandb"}


class Trackers:
    """Constructing it only checks that the packages are there; `start` opens them."""

    def __init__(self, names: Sequence[str], folder: Path) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        for name in self.names:
            if name not in _MODULES:
                raise InputError(f"track: unknown tracker '{name}'; {did_you_mean(name, _MODULES)}")
            import_extra(_MODULES[name], name)
        self._folder = folder
        self._board: Any = None
        self._run: Any = None
        self._own_run = False

    def start(self, step: int) -> None:
        if "tensorboard" in self.names:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self._folder / "tensorboard"), purge_step=step + 1)
        if "wandb" in self.names:
            wandb = import_extra("wandb", "wandb")
            self._own_run = wandb.run is None  # join the trainer's run if it has one
            self._run = wandb.run or wandb.init(dir=str(self._folder), name=self._folder.name)
            self._run.define_metric("gain/*", step_metric="probe_step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)
        if self._run:
            self._run.log({**values, "probe_step": step}, commit=self._own_run)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._run and self._own_run:
            self._run.finish()
        self._board = self._run = None
