"""Writing a model's scores and measurements to a log, step by step, in any training loop."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from factcurve_core import collectives
from factcurve_core.errors import InputError
from probes.log.store import StoredLog
from probes.log.types import Injection, Series
from probes.log.writer import LogHeader, LogWriter, Record, injection_record
from probes.measurement import Measurement, Measurer
from probes.records import REPLY_CLOCKS, SCORE_CLOCKS, reply_record, score_record
from probes.replies import Replier
from probes.scoring.scorer import ProbeScorer, Scores

logger = logging.getLogger("factcurve")
TRAIN_COLUMNS = ("loss", "background_loss", "lr", "grad_norm")


class _Stored(NamedTuple):
    """What a log holds up to the step at which it goes on."""

    initial: np.ndarray  # each probe's mean log probability at step 0
    scored_step: int  # the last one
    replied_step: int | None
    measurements: dict[str, Series]


class Recorder:
    """Call `start()` before the first update, `record(n)` after the nth, and `finish()` at the end.

    Under torch.distributed every rank makes these calls; rank 0 writes. A `replier` is asked at the first
    step, every `reply_every`th and the last, and those steps are scored too.
    """

    def __init__(
        self,
        path: str | Path | LogWriter,
        scorer: ProbeScorer,
        header: LogHeader,
        measurements: Sequence[Measurement] = (),
        replier: Replier | None = None,
        reply_every: int = 1,
    ) -> None:
        self.path = path.path if isinstance(path, LogWriter) else Path(path)
        self.scorer, self.header = scorer, header
        self.step: int | None = None  # the updates recorded; None unless the log is open
        self.initial = self.latest = np.zeros(len(scorer.probes))  # each probe's mean log probability
        self._writer = path if isinstance(path, LogWriter) else None
        self._measurer = Measurer(scorer.model, measurements, scorer.context)
        self._replier, self._reply_every = replier, reply_every
        self._scored_step = 0
        self._replied_step: int | None = None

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
            record = score_record(0, scores) | self._observe(0) | self._measurer.take(0)
            collectives.on_first_rank(lambda: self._opened().create(self.header, record))
        else:
            self.initial, self._scored_step, self._replied_step, measured = stored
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
        self._append(self._observe(step, self.needs_scores(step)))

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
        record |= self._observe(step, score, last)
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
            record = self._observe(self.step, last=True)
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

    def _open(self, step: int) -> _Stored | None:
        self._opened().declare(SCORE_CLOCKS | self._measurer.clocks)
        if self._replier:
            self._opened().declare(REPLY_CLOCKS)
        if not self.path.exists():
            if step:
                raise InputError(f"cannot resume at step {step}: there is no log at {self.path}")
            return None
        with StoredLog(self.path) as log:
            self.check_stored(log, step)
            offsets, steps = self.scorer.offsets, log.read("steps")
            sums = np.add.reduceat(log.file["tokens/logprob"][0], offsets[:-1], dtype=np.float64)
            replied = [earlier for earlier in log.read("replies/steps").tolist() if earlier <= step]
            if replied and not self._replier:
                logger.warning("The log has replies, which were not asked for again and so stop here.")
            scored_step = int(steps[steps <= step][-1])
            return _Stored(
                sums / np.diff(offsets), scored_step, max(replied, default=None), log.measurements()
            )

    def _observe(self, step: int, score: bool = False, last: bool = False) -> Record:
        """Return the scores and replies that are due and not yet taken. Replies that are new to the log are due."""
        record: Record = {}
        due = last or step % self._reply_every == 0 or self._replied_step is None
        if self._replier and due and self._replied_step != step:
            record |= reply_record(self._replier.reply(step))
            self._replied_step = step
            score = True
        if (score or last) and self._scored_step != step:
            scores = self.scorer.score()
            self._note(step, scores)
            record |= score_record(step, scores)
        return record

    def _note(self, step: int, scores: Scores) -> None:
        self._scored_step, self.latest = step, scores.logprob_mean
        self.on_scores(step)
