"""Scoring and logging one step, in our training loop or in any other."""

import logging
import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fictional_knowledge.errors import InputError
from injection.models import json_hash, tokenizer_hash
from injection.resuming import check_unchanged, last_logged_step
from injection.splicer import Splicer
from injection.trackers import Trackers
from probes import ranks
from probes.head import device_of
from probes.records import log_header, score_record
from probes.scorer import ProbeScorer, Scores
from probes.spans import start_ids, straddle_warning
from probes.store import StoredLog
from probes.writer import LogHeader, LogWriter, Record, injection_record

logger = logging.getLogger("factcurve")
TRAIN_COLUMNS = ("loss", "background_loss", "lr", "grad_norm")


class ProbeLogger:
    """Scores the probes and writes a log that `factcurve analyze` reads.

    Call `start()` before the first update, `log(n)` after the nth, and `finish()` at the end, or use it as
    a context manager. Under torch.distributed every rank makes these calls; rank 0 writes.

    Args:
        every: score every nth step. The steps before and after an injection, and the last, always are.
        track: "tensorboard" and "wandb", to send each arm's mean there too.
        meta: more to record about the run, as JSON values.
        scoring: options of `ProbeScorer`.
    """

    def __init__(
        self,
        path: str | Path | LogWriter,
        model: nn.Module,
        splicer: Splicer,
        *,
        every: int = 1,
        track: Sequence[str] = (),
        meta: Mapping[str, Any] | None = None,
        **scoring: Any,
    ) -> None:
        if every < 1:
            raise InputError(f"`every` is {every}, but must be at least 1")
        self.path = path.path if isinstance(path, LogWriter) else Path(path)
        self._writer = path if isinstance(path, LogWriter) else None
        self._model, self._splicer, self._every = model, splicer, every
        self._trackers = Trackers(track if ranks.rank() == 0 else (), self.path.parent)
        self.scorer = ProbeScorer(model, splicer.tokenizer, splicer.facts, distributed=True, **scoring)
        warning = straddle_warning(self.scorer.probes, self.scorer.spans)
        if warning and "config" not in (meta or {}):  # a run's plan has said it already
            logger.warning(warning)
        self._meta = self._describe(dict(meta or {}), scoring)
        facts, kinds = (np.array([getattr(p, key) for p in self.scorer.probes]) for key in ("fact", "kind"))
        self._in_arm = {arm.name: np.isin(facts, arm.facts) for arm in splicer.arms}
        self._of_kind = {kind: kinds == kind for kind in dict.fromkeys(kinds.tolist())}
        self._initial = np.zeros(len(facts))
        self._step: int | None = None
        self._scored_step = 0
        self.gains: dict[str, float] = {}  # by arm: the mean log probability a token, less that at step 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None and self._step is not None:
            self.finish()
        self.close()

    def start(self, step: int = 0) -> None:
        """Begin a new log, or go on with one from a checkpoint that was saved after `step` updates."""
        stored = ranks.on_first_rank(lambda: self._open(step))
        scores = self.scorer.score() if step == 0 else None
        if stored is None:
            assert scores
            self._initial = scores.logprob_mean
            record = score_record(0, scores)
            ranks.on_first_rank(lambda: self._opened().create(self._header(), record))
        else:
            self._initial, self._scored_step = stored
            # pythia-14m's batching noise is below 0.01 in float32; other weights differ by far more.
            if scores and np.abs(scores.logprob_mean - self._initial).mean() > 0.05:
                raise InputError(f"{self.path} was started on other weights. Choose another path.")
            ranks.on_first_rank(lambda: self._opened().resume(step, self._meta))
        self._step = step
        self._trackers.start(self._meta["first_step"] + step)
        if scores:
            self._report(0, scores)

    def log(self, step: int, *, last: bool = False, **train: float | None) -> None:
        """Record the update that has just been made, the `step`th. `train` may hold any of TRAIN_COLUMNS."""
        if self._step is None or step != self._step + 1:
            expected = "start() first" if self._step is None else f"log({self._step + 1}) next"
            raise InputError(f"log({step}) is out of turn: call {expected}, once for each optimizer step")
        if unknown := set(train) - set(TRAIN_COLUMNS):
            raise InputError(f"log() takes {', '.join(TRAIN_COLUMNS)}, but not {', '.join(sorted(unknown))}")
        self._check_landed(step - 1)
        injections = self._splicer.planned(step - 1)
        record = {"train/step": np.array([step - 1], np.int64), **injection_record(injections)}
        for name in TRAIN_COLUMNS:
            value = train.get(name)
            record[f"train/{name}"] = np.array([math.nan if value is None else float(value)])
        if last or step % self._every == 0 or injections or self._splicer.planned(step):
            record |= self._score(step)
        if self._writer:
            self._writer.append(record)
        self._step = step

    def sync(self) -> None:
        """Make the log as durable as a checkpoint that is about to be saved."""
        ranks.on_first_rank(lambda: self._opened().sync())

    def finish(self, status: str = "finished") -> None:
        """Score the last step if it was skipped, and leave the whole log in its HDF5 file."""
        if self._step is None:
            return
        record = self._score(self._step) if status == "finished" and self._scored_step != self._step else {}
        if self._writer and record:
            self._writer.append(record)
        ranks.on_first_rank(lambda: self._opened().finish(status))
        self.close()

    def close(self) -> None:
        """Let go of the log without finishing it. What was logged stays readable."""
        self._step = None
        self._trackers.close()
        if self._writer:
            self._writer.close()

    def _opened(self) -> LogWriter:
        self._writer = self._writer or LogWriter(self.path)
        return self._writer

    def _open(self, step: int) -> tuple[np.ndarray, int] | None:
        """For a log that can go on at `step`, return its first scores and its last scored step up to there."""
        self._opened()
        if not self.path.exists():
            if step:
                raise InputError(f"cannot resume at step {step}: there is no log at {self.path}")
            return None
        with StoredLog(self.path) as log:
            if log.status == "finished" and step < last_logged_step(log):
                raise InputError(
                    f"{self.path} holds a finished run, and is not overwritten. Choose another path."
                )
            check_unchanged(log, self._meta["identity"])
            if last_logged_step(log) < step:
                raise InputError(
                    f"cannot resume at step {step}: {self.path} ends at step {last_logged_step(log)}"
                )
            offsets, steps = self.scorer.offsets, log.read("steps")
            sums = np.add.reduceat(log.file["tokens/logprob"][0], offsets[:-1], dtype=np.float64)
            return sums / np.diff(offsets), int(steps[steps <= step][-1])

    def _check_landed(self, step: int) -> None:
        planned, landed = self._splicer.planned(step), self._splicer.take_landed(step)
        if planned and ranks.world_size() > 1:
            landed = ranks.summed(
                torch.tensor(landed, dtype=torch.int64, device=device_of(self._model))
            ).tolist()
        for injection, count in zip(planned, landed, strict=True):
            if count != 1:
                raise InputError(
                    f"fact {injection.fact} was planned for row {injection.row} of step {step}, but "
                    f"{f'{count} ranks spliced it' if count else 'reached no batch'}. Pass every batch through "
                    "Splicer.splice, with its step and the place of its first row in the global batch."
                )

    def _score(self, step: int) -> Record:
        scores = self.scorer.score()
        self._scored_step = step
        self._report(step, scores)
        return score_record(step, scores)

    def _report(self, step: int, scores: Scores) -> None:
        gain = scores.logprob_mean - self._initial
        self.gains = {arm: float(gain[probes].mean()) for arm, probes in self._in_arm.items() if probes.any()}
        if self._trackers.names:
            groups = {
                f"gain/{a}/{k}": p & q for a, p in self._in_arm.items() for k, q in self._of_kind.items()
            }
            means = {name: float(gain[probes].mean()) for name, probes in groups.items() if probes.any()}
            self._trackers.log(self._meta["first_step"] + step, means)

    def _describe(self, meta: dict[str, Any], scoring: Mapping[str, Any]) -> dict[str, Any]:
        splicer = self._splicer
        identity = log_identity(splicer, **scoring)
        hashes = {key: identity[key] for key in ("facts", "tokenizer")}
        packages = {name: version(name) for name in ("factcurve", "torch", "transformers", "numpy")}
        return {
            "first_step": 0,
            "model": getattr(self._model, "name_or_path", "") or type(self._model).__name__,
            "parameters": sum(getattr(p, "ds_numel", p.numel()) for p in self._model.parameters()),
            **meta,
            "batch_size": splicer.batch_size,
            "seq_len": splicer.seq_len,
            "tokens_per_step": splicer.batch_size * splicer.seq_len,
            "start_token_ids": self.scorer.start_ids,
            "scoring_route": self.scorer.route,
            "ranks": ranks.world_size(),
            "versions": packages | {"python": platform.python_version()},
            "hashes": hashes | meta.get("hashes", {}),
            "identity": identity | meta.get("identity", {}),
        }

    def _header(self) -> LogHeader:
        return log_header(self.scorer, self._splicer.facts, self._splicer.arms, self._meta)


def log_identity(splicer: Splicer, **scoring: Any) -> dict[str, Any]:
    """Return what must stay the same for two stretches of one log to belong together."""
    only = scoring.get("only")
    return {
        "facts": json_hash([asdict(fact) for fact in splicer.facts]),
        "tokenizer": tokenizer_hash(splicer.tokenizer),
        "schedule": json_hash([[a.regime, a.facts, list(a.encounters), a.stagger] for a in splicer.schedule]),
        "train.batch_size": splicer.batch_size,
        "train.seq_len": splicer.seq_len,
        "probe.facts": "all"
        if only is None or len(set(only)) == len(splicer.facts)
        else json_hash(sorted(only)),
        "probe.start_token": start_ids(splicer.tokenizer, scoring.get("start_token")),
        "probe.sentences": bool(scoring.get("sentences")),
        "probe.passages": bool(scoring.get("passages")),
        "probe.top_k": scoring.get("top_k", 0),
    }
