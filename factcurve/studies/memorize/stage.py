"""One stage on the shared loop: a shuffled mixture with masked prompts, and stage 1's facts scored as it goes."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from factcurve.studies.examples import ExactMatch, encode_examples, to_batch
from factcurve.studies.memorize.config import MemorizeConfig
from factcurve.studies.memorize.plan import Unit
from fictional_knowledge import Cloze, Fact
from injection.batch import Batch
from injection.checkpoints import checkpoint_steps, read_checkpoint, save_checkpoint
from injection.engines.base import Regulariser, StepResult, TorchEngine
from injection.loop import Stage
from injection.mixing import EpochMixture
from injection.regularisers import Combined, Distillation, ElasticWeights
from injection.resuming import last_logged_step
from probes.log import Arm, Injection
from probes.records import log_header, score_record
from probes.scorer import ProbeScorer
from probes.store import StoredLog
from probes.writer import LogHeader, LogWriter, Record, injection_record

LOG, CHECKPOINTS = "log.h5", "checkpoints"


class MemorizeStage(Stage):
    """Make it on the model as the stage finds it, since that is the regularisers' anchor. Then call `begin`."""

    def __init__(
        self, config: MemorizeConfig, unit: Unit, model: Any, tokenizer: Any, writer: LogWriter
    ) -> None:
        self._config, self._unit, self._writer = config, unit, writer
        treatment, replayed = unit.treatment, [example for _, example in unit.replayed]
        self._sources = [encode_examples(tokenizer, rows) for rows in (unit.examples, replayed, unit.mixed)]
        sizes = [len(source) for source in self._sources]
        self.mixture = EpochMixture(sizes, config.train.batch_size, config.seed + unit.number)
        assert treatment.epochs
        longest = max(len(span.ids) for source in self._sources for span in source)
        steps = treatment.epochs * self.mixture.steps_per_epoch
        self.engine = TorchEngine(model, config.train.for_run(steps, longest, lr=treatment.lr))
        parts: list[Regulariser] = [ElasticWeights(model, treatment.ewc)] if treatment.ewc else []
        parts += [Distillation(model, treatment.kl, treatment.kl_reverse)] if treatment.kl else []
        self.engine.regulariser = Combined(parts)
        followed = unit.history[0].examples[: config.probe.facts]
        self._facts = [
            Fact(f"{e.prompt} {e.answer}", memorization=(Cloze(e.prompt, e.answer),)) for e in followed
        ]
        self._scorer = ProbeScorer(model, tokenizer, self._facts)
        self._match = ExactMatch(model, tokenizer, unit.examples) if config.stop.accuracy else None
        self._low_losses = 0
        self._detail = ""
        self.stopped_by = "epochs"

    @property
    def _checkpoints(self) -> Path:
        return self._writer.path.with_name(CHECKPOINTS)

    def begin(self) -> int:
        """Start the log, or go on from the latest checkpoint. Return the first step to make."""
        if not self._writer.path.exists():
            self._writer.create(self._header(), self._score(0))
            return 0
        with StoredLog(self._writer.path) as log:
            logged, losses = last_logged_step(log), log.read("train/loss")
        start = max((step for step in checkpoint_steps(self._checkpoints) if step <= logged), default=0)
        self._low_losses = int((losses[:start] < self._config.stop.loss).sum())
        if start:
            self.engine.restore(read_checkpoint(self._checkpoints, start))
        self._writer.resume(start)
        return start

    def batch(self, step: int) -> Batch:
        return to_batch([self._sources[source][row] for source, row in self.mixture.rows(step)])

    def after_update(self, done: int, lr: float, result: StepResult) -> str:
        stop = self._config.stop
        self._low_losses += result.loss < stop.loss
        if self._low_losses >= stop.times:
            self.converged, self.stopped_by = True, "loss"
        elif (
            self._match and done % self.mixture.steps_per_epoch == 0 and self._match().mean() >= stop.accuracy
        ):
            self.converged, self.stopped_by = True, "accuracy"
        columns = {"step": done - 1, "lr": lr, **asdict(result)}
        record = {f"train/{name}": np.array([value]) for name, value in columns.items()}
        record |= injection_record(self._injections(done - 1))
        if self._is_last(done) or done % self._config.probe.every == 0:
            record |= self._score(done)
        self._writer.append(record)
        return self._detail

    def checkpoint(self, done: int) -> None:
        if not self._is_last(done):  # the finished stage keeps its weights alone
            self._writer.sync()
            save_checkpoint(self._checkpoints, done, self.engine, keep=1)

    def end(self, status: str) -> None:
        self._writer.finish(status)

    def _is_last(self, done: int) -> bool:
        return self.converged or done == self.engine.train.steps

    def _injections(self, step: int) -> list[Injection]:
        """Return the followed facts that this step's batch holds, as stage data or as replay."""
        found = []
        for place, (source, row) in enumerate(self.mixture.rows(step)):
            own = row if source == 0 and self._unit.number == 1 else None
            fact = self._unit.replayed[row][0] if source == 1 else own
            if fact is not None and fact < len(self._facts):
                found.append(Injection(step, fact, row=place, tokens=len(self._sources[source][row].ids)))
        return found

    def _score(self, step: int) -> Record:
        scores = self._scorer.score()
        self._detail = f"log probability of stage 1's facts {scores.logprob_mean.mean():.2f}"
        return score_record(step, scores)

    def _header(self) -> LogHeader:
        config = self._config
        meta = {
            "model": config.model.name,
            "revision": config.model.revision,
            "seed": config.seed,
            "first_step": 0,
            "batch_size": config.train.batch_size,
            "stage": self._unit.number,
            "treatment": self._unit.treatment.model_dump(mode="json"),
        }
        arm = Arm("stage-1", "duplicate", tuple(range(len(self._facts))))
        return log_header(self._scorer, self._facts, [arm], meta)
