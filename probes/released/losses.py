"""What the two per-step formats share: mean cross-entropies by step, with no schedule and no text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from factcurve_core.errors import InputError
from fictional_knowledge.schema import PAPER_KINDS, Probe
from probes.log.notices import Notice, notices_meta
from probes.log.types import Arm, Injection, ProbeLog, Span
from probes.log.writer import LogHeader, LogWriter, injection_record

Schedule = Callable[[int], tuple[Sequence[Arm], Sequence[Injection]]]  # from the number of facts
KIND_PREFIXES = dict(zip(("mem", "gen", "gen_hard"), PAPER_KINDS, strict=True))
SPAN_SUFFIXES = {"target": "target", "first": "first", "sentence": "full"}
ALL_SPANS = (*SPAN_SUFFIXES, "passage")
PAPER_FACTS = 130
PAPER_TOKENS_PER_STEP = 2048 * 2048
ASSUMED_BATCH = Notice(
    "assumed-batch", "Tokens assume the paper's batch of 2048 × 2048. Give another with --tokens-per-step."
)


def paper_schedule(n_facts: int) -> tuple[list[Arm], list[Injection]]:
    if n_facts != PAPER_FACTS:
        raise InputError(
            f"the log has {n_facts} facts, and the paper's schedule is for {PAPER_FACTS}. Give this run's "
            "schedule with --schedule."
        )
    arms = [
        Arm("paraphrase", "paraphrase", tuple(range(40))),
        Arm("duplicate", "duplicate", tuple(range(40, 80))),
        Arm("once", "once", tuple(range(80, 120))),
        Arm("control", "control", tuple(range(120, 130))),
    ]
    injections = [
        Injection(100 * encounter, fact, encounter if fact < 40 else 0)
        for encounter in range(10)
        for fact in range(80 if encounter else 120)
    ]
    return arms, injections


@dataclass(frozen=True)
class Losses:
    """A released log, with its losses already turned into log probabilities."""

    path: Path
    steps: np.ndarray  # absolute, rising
    probes: tuple[Probe, ...]
    logprob: dict[str, np.ndarray]  # by span: (rows, probes), or (rows, facts) for the passage
    warnings: tuple[Notice, ...]

    @classmethod
    def from_rows(
        cls,
        path: Path,
        steps: list[int],
        probes: Sequence[Probe],
        rows: dict[str, list[np.ndarray]],
        warnings: list[Notice],
    ) -> Self:
        last_row = {step: row for row, step in enumerate(steps)}
        if len(last_row) < len(steps):
            warnings.append(
                Notice(
                    "repeated-steps",
                    f"{len(steps) - len(last_row)} steps are in the log twice, as after a restart. The later is used.",
                )
            )
        ordered = sorted(last_row)
        logprob = {}
        for span, losses in rows.items():
            values = np.stack([losses[last_row[step]] for step in ordered])
            losses.clear()
            if (values < -1e-4).any():
                step = ordered[int((values < -1e-4).any(1).argmax())]
                raise InputError(
                    f"{path}, step {step}: a value is negative, but this format holds cross-entropy, which is "
                    "minus the log probability. Change the sign."
                )
            logprob[span] = np.negative(values, out=values)
        return cls(path, np.array(ordered), tuple(probes), logprob, tuple(warnings))

    def to_log(self, span: Span, schedule: Schedule | None, tokens_per_step: int | None) -> ProbeLog:
        if span not in self.logprob or np.isnan(self.logprob[span]).all():
            raise InputError(
                f"{self.path} holds no scores for the span '{span}'. Choose another with --span."
            )
        try:
            arms, injections = (schedule or paper_schedule)(self.probes[-1].fact + 1)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        steps, warnings = self.steps - self.steps[0], list(self.warnings)
        happened = tuple(injection for injection in injections if injection.step < steps[-1])
        if schedule is None:
            warnings.append(
                Notice(
                    "assumed-schedule",
                    "The file holds no schedule, so the paper's is assumed, with the first row (step "
                    f"{self.steps[0]}) as step 0. Give another with --schedule.",
                )
            )
        if len(happened) < len(injections):
            warnings.append(
                Notice(
                    "injections-left-out",
                    f"The log ends at step {steps[-1]}, counted from its first row, before "
                    f"{len(injections) - len(happened)} of the schedule's {len(injections)} injections.",
                )
            )
        if tokens_per_step is None:
            warnings.append(ASSUMED_BATCH)
        meta = {"first_step": int(self.steps[0]), "tokens_per_step": tokens_per_step or PAPER_TOKENS_PER_STEP}
        return ProbeLog(
            str(self.path),
            steps,
            self.logprob[span],
            self.probes,
            tuple(arms),
            happened,
            span,
            meta=meta,
            warnings=tuple(warnings),
        )

    def write(self, log: ProbeLog, out: Path) -> None:
        """Write every span as our HDF5, under the probes, schedule and settings of `log`."""
        meta = log.meta | {"converted_from": self.path.name} | notices_meta(log.warnings)
        record = {f"{span}/logprob_mean": values for span, values in self.logprob.items()}
        record |= {"steps": log.steps} | injection_record(log.injections)
        with LogWriter(out) as writer:
            writer.create(LogHeader(log.probes, log.arms, meta, log.passages), record)
            writer.finish()
