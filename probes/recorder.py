"""Writing a model's scores and measurements to a log, step by step, in any training loop."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from factcurve_core import collectives
from factcurve_core.errors import InputError
from probes.log.store import StoredLog
from probes.log.types import Injection, Series
from probes.log.writer import LogHeader, LogWriter, Record, injection_record
from probes.measurement import Measurement, Measurer
from probes.records import SCORE_CLOCKS, score_record
from probes.scoring.scorer import ProbeScorer, Scores

TRAIN_COLUMNS = ("loss", "background_loss", "lr", "grad_norm")


class Recorder:
    """Call `start()` before the first update, `record(n)` after the nth, and `finish()` at the end.

    Under torch.distributed every rank makes these calls; rank 0 writes.
    """

    def __init__(
        self,
        path: str | Path | LogWriter,
        scorer: ProbeScorer,
        header: LogHeader,
        measurements: Sequence[Measurement] = (),
    ) -> None:
        self.path = path.path if isinstance(path, LogWriter) else Path(path)
        self.scorer, self.header = scorer, header
        self.step: int | None = None  # the updates recorded; None unless the log is open
        self.initial = self.latest = np.zeros(len(scorer.probes))  # each probe's mean log probability
        self._writer = path if isinstance(path, LogWriter) else None
        self._measurer = Measurer(scorer.model, measurements, scorer.context)
        self._scored_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self.finish()
        self.close()

    def start(self, step: int = 0) -> None:
        """Begin a new log, or go on with one from a checkpoint that was saved after `step` updates."""
        stored = collectives.on_first_rank(lambda: self._open(step))
        scores = self.scorer.score() if step == 0 else None
        if stored is None:
            assert scores
            self.initial = scores.logprob_mean
            record = score_record(0, scores) | self._measurer.take(0)
            collectives.on_first_rank(lambda: self._opened().create(self.header, record))
        else:
            self.initial, self._scored_step, measured = stored
            # pythia-14m's batching noise is below 0.01 in float32; other weights differ by far more.
            if scores and np.abs(scores.logprob_mean - self.initial).mean() > 0.05:
                raise InputError(f"{self.path} was started on other weights. Choose another path.")
            self._measurer.resume(step, measured)
            record = self._measurer.take(step)
            collectives.on_first_rank(lambda: self._opened().resume(step, self.header.meta))
            self._append(record)
        self.step = step
        self.on_start(step)
        if scores:
            self._note(0, scores)
        elif self._scored_step != step and self.needs_scores(step):
            self._append(self._score(step))

    def record(
        self,
        step: int,
        injections: Sequence[Injection],
        train: Mapping[str, float | None],
        score: bool,
        last: bool,
    ) -> None:
        """Add the `step`th update, whose batch held `injections`. `train` may hold any of TRAIN_COLUMNS."""
        record = {"train/step": np.array([step - 1], np.int64), **injection_record(injections)}
        for name in TRAIN_COLUMNS:
            value = train.get(name)
            record[f"train/{name}"] = np.array([math.nan if value is None else float(value)])
        if score or last:
            record |= self._score(step)
        self._append(record | self._measurer.take(step, last))
        self.step = step

    def sync(self) -> None:
        """Make the log as durable as a checkpoint that is about to be saved."""
        collectives.on_first_rank(lambda: self._opened().sync())

    def finish(self, status: str = "finished") -> None:
        """Score and measure the last step if it was skipped, and leave the whole log in its HDF5 file."""
        if self.step is None:
            return
        if status == "finished":
            record = self._score(self.step) if self._scored_step != self.step else {}
            self._append(record | self._measurer.take(self.step, last=True))
        collectives.on_first_rank(lambda: self._opened().finish(status, self.final_meta()))
        self.close()

    def close(self) -> None:
        """Let go of the log without finishing it. What was logged stays readable."""
        self.step = None
        if self._writer:
            self._writer.close()

    def check_stored(self, log: StoredLog, step: int) -> None:
        """Raise an error if `log` must not go on from `step`. Only rank 0 calls it."""
        if log.updates < step:
            raise InputError(f"cannot resume at step {step}: {self.path} ends at step {log.updates}")

    def needs_scores(self, step: int) -> bool:
        """Whether the model must be scored before the batch of `step` is trained on."""
        return False

    def final_meta(self) -> dict[str, Any]:
        """Return the entries of the log's `meta` that change when it ends. Only rank 0 calls it."""
        return {}

    def on_start(self, step: int) -> None:
        """Called once the log is open."""

    def on_scores(self, step: int) -> None:
        """Called whenever `latest` has changed."""

    def _opened(self) -> LogWriter:
        self._writer = self._writer or LogWriter(self.path)
        return self._writer

    def _append(self, record: Record) -> None:
        if self._writer and record:
            self._writer.append(record)

    def _open(self, step: int) -> tuple[np.ndarray, int, dict[str, Series]] | None:
        """Of a log that can go on, return the first scores, the last scored step up to `step`, and the measurements."""
        self._opened().declare(SCORE_CLOCKS | self._measurer.clocks)
        if not self.path.exists():
            if step:
                raise InputError(f"cannot resume at step {step}: there is no log at {self.path}")
            return None
        with StoredLog(self.path) as log:
            self.check_stored(log, step)
            offsets, steps = self.scorer.offsets, log.read("steps")
            sums = np.add.reduceat(log.file["tokens/logprob"][0], offsets[:-1], dtype=np.float64)
            return sums / np.diff(offsets), int(steps[steps <= step][-1]), log.measurements()

    def _score(self, step: int) -> Record:
        scores = self.scorer.score()
        self._note(step, scores)
        return score_record(step, scores)

    def _note(self, step: int, scores: Scores) -> None:
        self._scored_step, self.latest = step, scores.logprob_mean
        self.on_scores(step)
