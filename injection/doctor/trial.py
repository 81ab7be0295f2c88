"""A few steps of the real run in a scratch folder, and what they say about the whole."""

import dataclasses
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from factcurve_core import collectives
from factcurve_core.errors import InputError, RunStopped
from injection.assembly import Assembly, assemble
from injection.config import RunConfig
from injection.doctor import checks
from injection.doctor.checks import Check
from injection.doctor.scratch import scratch_beside
from injection.evaluation import eval_measurement
from injection.folder import LOG
from injection.logger import ProbeLogger
from injection.plan import Plan, make_plan
from injection.runs import make_logger
from injection.training.checkpoints import read_checkpoint, save_checkpoint
from injection.training.launch import check_engine, joined_job
from injection.training.loop import Hook, Update, train
from probes.log.notices import notices_meta
from probes.replies import Replier
from probes.scoring.scorer import ProbeScorer

logger = logging.getLogger("factcurve")


@dataclass(frozen=True)
class Speed:
    device: str
    ranks: int
    peak_memory: int | None  # bytes on the fullest GPU, or of the largest process on a CPU
    tokens_per_second: float  # of training alone, over all ranks
    seconds: dict[str, float]  # for one of each part of the work
    counts: dict[str, int]  # how often the whole run does each

    @property
    def projected_seconds(self) -> float:
        return sum(self.seconds[part] * count for part, count in self.counts.items())

    @property
    def scoring_share(self) -> float:
        return self.seconds["scoring"] * self.counts["scoring"] / self.projected_seconds


@dataclass(frozen=True)
class Diagnosis:
    checks: list[Check]
    speed: Speed | None  # None if the steps could not be made

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def diagnose(config: RunConfig, steps: int = 3) -> Diagnosis:
    """Make the run's first `steps` steps, at least two. Nothing is written to its folder."""
    check_engine(config)
    with joined_job(config) as device:
        plan = make_plan(config)
        for warning in plan.warnings:
            logger.warning(warning)
        # Warming the moments is training like any other, so it is counted but not done.
        short = plan.config.train.model_copy(update={"steps": steps, "warm_moments": 0})
        corpus = plan.config.corpus.model_copy(update={"first_step": 0})  # a branch too is tried from step 0
        # Replies come on fewer steps than scores, so they are timed apart.
        probe = plan.config.probe.model_copy(update={"replies": None})
        changes = {"train": short, "corpus": corpus, "probe": probe, "track": []}
        brief = dataclasses.replace(plan, config=plan.config.model_copy(update=changes))
        results: list[Check] = []
        with scratch_beside(config.out) as scratch:
            try:
                parts = assemble(brief, device)
                seconds = _Trial(parts, plan, scratch, results).run()
            except (RuntimeError, RunStopped) as error:
                if isinstance(error, RunStopped) and error.exit_code != 1:  # a signal
                    raise RunStopped("interrupted.", error.exit_code) from error
                return Diagnosis([*results, Check("training", False, _explain(error))], None)
        return Diagnosis(results, _speed(plan, parts, seconds))


def _explain(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return (
            "out of memory. Lower train.micro_batch_size or probe.batch_tokens, set train.activation_checkpointing, "
            "or shard over more ranks with engine.zero_stage: 3"
        )
    said = str(error).partition(" The log is intact")[0]
    return said if isinstance(error, RunStopped) else f"{type(error).__name__}: {said:.600}"


class _Trial(Hook):
    """Scores after every step, saves before the last, and then makes the last again from that checkpoint."""

    def __init__(self, parts: Assembly, whole: Plan, scratch: Path, results: list[Check]) -> None:
        self._parts, self._engine, self._config = parts, parts.engine, parts.plan.config
        self._scratch, self._results = scratch, results
        self._replies = whole.config.probe.replies
        rows = cache(parts.batch)
        self._batches = lambda step: rows(step % whole.config.train.steps)
        self._times: dict[str, list[float]] = defaultdict(list)
        self._scores: list[np.ndarray] = []
        self._first_step = ExitStack()
        self._logger: ProbeLogger = make_logger(parts, scratch / LOG, notices_meta(parts.notices), ())

    def run(self) -> dict[str, float]:
        """Add the checks to the list, and return the seconds that each part of the work takes."""
        engine, config = self._engine, self._config
        self._parts.prepare_optimizer()
        with self._logger:
            self._logger.start()
            self._first_step.enter_context(checks.watching_gradients(engine, self._results))
            self._clock = time.perf_counter()
            train(engine, self._batches, [self], seed=config.seed, title="Trial")
        if self._parts.held_out is not None:
            held_out = eval_measurement(config, self._parts.held_out).function
            for _ in range(2):
                with self._timing("held-out loss"), engine.scoring(config.probe.precision):
                    held_out(engine.model)
        self._time_replies()
        movement = float(abs(self._scores[-1] - self._scores[-2]).mean())
        self._check_scoring(movement)
        self._check_resume(movement)
        # The first of each pays for warming up.
        return {part: float(np.median(times[1:] or times)) for part, times in self._times.items()}

    def after_update(self, update: Update) -> None:
        self._times["training"].append(time.perf_counter() - self._clock)
        self._first_step.close()
        with self._timing("scoring"):
            # Not `log`, which would miss the passages that a branch has only as its parent's history.
            self._logger.record(update.done, (), update.columns, score=True, last=True)
        self._scores.append(self._logger.latest)
        if update.done == self._config.train.steps - 1:
            self._saved = checks.state_digest(self._engine)
            with self._timing("checkpoint"):
                self._logger.sync()
                save_checkpoint(self._scratch, update.done, self._engine, keep=1)
        self._clock = time.perf_counter()

    @contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[part].append(time.perf_counter() - start)

    def _time_replies(self) -> None:
        if not self._replies:
            return
        replier = Replier(
            self._logger.scorer,
            self._parts.plan.splicer.tokenizer,
            self._replies.max_tokens,
            batch_tokens=self._config.probe.batch_tokens,
            distributed=True,
        )
        for _ in range(2):
            with self._timing("replies"):
                replier.reply()

    def _check_scoring(self, movement: float) -> None:
        plan, settings, scorer = self._parts.plan, self._config.probe, self._logger.scorer
        in_float32 = partial(
            ProbeScorer,
            self._engine.model,
            plan.splicer.tokenizer,
            plan.splicer.facts,
            start_token=settings.start_token,
            joint=settings.joint,
            distributed=True,
            scoring_context=self._engine.scoring,
        )
        if settings.precision != "float32":
            scorer = in_float32(only=plan.scored_facts, batch_tokens=settings.batch_tokens)
            error = abs(scorer.score().logprob_mean - self._scores[-1]).mean()
            logger.warning(
                f"probe.precision: {settings.precision} moves a score by {error:.2g} nats per token, and an update "
                f"moved it by {movement:.2g}. The checks of the scorer are made in float32."
            )
        some = list(dict.fromkeys(probe.fact for probe in scorer.probes))[:16]
        self._results.append(checks.check_scorer(self._engine, scorer))
        self._results.append(checks.check_noise(scorer, in_float32(only=some, batch_tokens=256), movement))

    def _check_resume(self, movement: float) -> None:
        engine, step = self._engine, self._config.train.steps - 1
        try:
            engine.restore(read_checkpoint(self._scratch, step))
        except InputError as error:
            self._results.append(Check("resume", False, f"a checkpoint could not be read back: {error}"))
            return
        restored = checks.state_digest(engine)
        train(engine, self._batches, seed=self._config.seed, start=step, title="Resumed")
        difference = abs(self._logger.scorer.score().logprob_mean - self._scores[-1]).mean()
        self._results.append(checks.check_resume(self._saved, restored, difference, movement))


def _speed(plan: Plan, parts: Assembly, seconds: dict[str, float]) -> Speed:
    config, device = plan.config, parts.engine.device
    settings, first = config.train, config.branch_step
    new = int(not config.branch)  # a branch has its first scores and Adam's moments from its parent

    def every(interval: int) -> int:
        return -(-settings.steps // interval) - first // interval  # and the last step

    warming = settings.warm_moments if new and parts.moments != "imported" else 0
    counts = {
        "training": settings.steps - first + warming,
        "scoring": new + int((plan.scored_steps() > first).sum()),
        "checkpoint": every(settings.checkpoint_every),
    }
    if config.eval:
        counts["held-out loss"] = new + every(config.eval.every)
    if config.probe.replies:
        counts["replies"] = new + every(config.probe.replies.every)
    return Speed(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        collectives.world_size(),
        max(collectives.gathered(_peak_memory(device))) or None,
        settings.batch_size * settings.seq_len / seconds["training"],
        seconds,
        counts,
    )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
