"""The examples of a study, and the true forgetting matrix: one resumable unit an error."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from factcurve.studies.examples import Example
from factcurve.studies.folder import StudyFolder
from factcurve.studies.forecast.answering import AnsweringModel, Judge
from factcurve.studies.forecast.config import FixSettings
from factcurve.studies.forecast.features import cache_upstream, worst_gaps
from factcurve.studies.forecast.fixing import Replay, fix_error, undone
from factcurve_core.errors import InputError
from factcurve_core.progress import track
from probes.scoring.spans import TokenSpan

logger = logging.getLogger("factcurve")
T = TypeVar("T")
_JUDGED_AT_ONCE = 512


def timed(device: torch.device, work: Callable[[], T]) -> tuple[T, float]:
    """Return the result and its seconds: of CPU time, which other jobs leave alone, or on a GPU by the clock."""

    def now() -> float:
        if device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    return work(), now() - start


def right_answers(
    answerer: AnsweringModel, folder: StudyFolder, name: str, examples: Sequence[Example]
) -> dict[int, TokenSpan]:
    """Return the base model's own tokens for each example that it gets right, by the example's number."""
    spans = answerer.encode(examples)

    def judge(start: int) -> list[Any]:
        part = slice(start, start + _JUDGED_AT_ONCE)
        asked = Judge(answerer, examples[part], spans[part])
        asked()
        return [[start + n, reply.ids, reply.start] for n, reply in sorted(asked.replies.items())]

    starts = track(range(0, len(examples), _JUDGED_AT_ONCE), f"Asking the {name} examples")
    parts = [folder.result(f"{name}-answers-{start}", partial(judge, start)) for start in starts]
    return {number: TokenSpan(tuple(ids), cut) for part in parts for number, ids, cut in part}


def shortfalls(answerer: AnsweringModel, folder: StudyFolder, examples: Sequence[Example]) -> np.ndarray:
    """Return how far the base model's best rival leads each answer, at the token where it leads most."""
    spans = list(map(answerer.answer_part, answerer.encode(examples)))

    def measure(start: int) -> list[float]:
        part = spans[start : start + _JUDGED_AT_ONCE]
        cached = cache_upstream(
            answerer.states(part), [span.target for span in part], answerer.base_logits, 2
        )
        return worst_gaps(cached.logits, cached.owners).tolist()

    starts = track(range(0, len(spans), _JUDGED_AT_ONCE), "Finding near misses")
    return np.concatenate([folder.result(f"shortfalls-{start}", partial(measure, start)) for start in starts])


@dataclass
class CorrectionTrials:
    """A model whose `fix` weights take gradients, and the upstream examples that it starts out getting right."""

    answerer: AnsweringModel
    fix: FixSettings
    examples: Sequence[Example]
    replies: Sequence[TokenSpan]

    @cached_property
    def answers(self) -> list[TokenSpan]:
        return list(map(self.answerer.answer_part, self.replies))

    def judge(self, examples: Sequence[Example], spans: Sequence[TokenSpan] | None = None) -> Judge:
        return Judge(
            self.answerer, examples, spans or self.answerer.encode(examples), self.fix.weights == "head"
        )

    @cached_property
    def still_right(self) -> Judge:
        return self.judge(self.examples, self.replies)

    def taught(self, error: Example) -> TokenSpan:
        return self.answerer.answer_part(self.answerer.encode([error])[0])

    def correct(self, error: Example, replay: Replay | None = None) -> bool:
        """Train on the error, and return whether the model now gets it right."""
        fix_error(self.answerer, self.taught(error), self.fix, replay)
        return bool(self.judge([error])()[0])

    def try_fix(self, error: Example, verify: bool = True) -> dict[str, Any]:
        """Correct one error, note what that did to it and, with `verify`, to the others; then take it back."""
        answerer, span = self.answerer, self.taught(error)
        states, reading = timed(answerer.device, lambda: answerer.states([span]))
        judge = self.still_right if verify else None  # made before the clock starts
        with undone(answerer):
            fixed, fixing = timed(answerer.device, lambda: self.correct(error))
            change, comparing = timed(
                answerer.device,
                lambda: answerer.logits(answerer.states([span])) - answerer.base_logits(states),
            )
            right, judging = timed(answerer.device, judge) if judge else (np.zeros(0, bool), 0.0)
        return {
            "forgotten": ~right,
            "fixed": fixed,
            "states": states.cpu().numpy(),
            "change": change.cpu().numpy(),
            "seconds": [reading, fixing, comparing, judging],
        }


def check_counts(right: int, wrong: int, training: int, upstream: int, candidates: int) -> None:
    if not right:
        raise InputError(
            f"upstream: the model gets none of the {upstream:,} examples right, so it can forget none. Check "
            "`template`; a model that was never taught to stop needs `match: start`."
        )
    if not 0 < training < wrong:
        raise InputError(
            f"errors: the model gets {wrong} of the {candidates} examples wrong, too few to both train and test "
            "a forecaster. Give more examples, or change `train_share`."
        )
    logger.info(
        f"The model gets {right:,} of {upstream:,} upstream examples right, and makes {wrong:,} errors."
    )
