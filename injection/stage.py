"""The stage of an injection run: background rows with the passages spliced in, scored after every update."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from injection.batch import Batch
from injection.checkpoints import save_checkpoint
from injection.corpus import Corpus
from injection.engines.base import StepResult, TorchEngine
from injection.logger import ProbeLogger
from injection.loop import Stage, own_rows
from injection.splicer import Splicer


@dataclass
class InjectionStage(Stage):
    engine: TorchEngine
    corpus: Corpus
    splicer: Splicer
    logger: ProbeLogger
    checkpoints: Path

    def batch(self, step: int) -> Batch:
        rows = own_rows(self.splicer.batch_size)
        tokens = self.splicer.splice(torch.from_numpy(self.corpus.batch(step, rows)), step, rows.start)
        return Batch(tokens, injected=self.splicer.injected_tokens(step, rows))

    def after_update(self, done: int, lr: float, result: StepResult) -> str:
        self.logger.log(done, last=done == self.engine.train.steps, lr=lr, **asdict(result))
        return "gain: " + ", ".join(f"{arm} {gain:+.2f}" for arm, gain in self.logger.gains.items())

    def checkpoint(self, done: int) -> None:
        self.logger.sync()  # first, so that no checkpoint is ever ahead of the log
        save_checkpoint(self.checkpoints, done, self.engine, self.engine.train.keep_checkpoints)

    def end(self, status: str) -> None:
        self.logger.finish(status)
