"""Correcting held-out errors while replaying what a forecaster flags, one at a time and as a stream."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from factcurve.studies.examples import Example
from factcurve.studies.forecast.answering import Judge
from factcurve.studies.forecast.config import Picker, ReplaySettings
from factcurve.studies.forecast.fixing import Replay, undone
from factcurve.studies.forecast.matrix import CorrectionTrials


def pick(scores: np.ndarray, cut: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` of the flagged examples; if they are too few, the next highest scores make up the number."""
    return np.lexsort((rng.random(len(scores)), -np.minimum(scores, cut)))[:count]


@dataclass
class Replayer:
    trials: CorrectionTrials
    settings: ReplaySettings
    seed: int
    base_states: Sequence[torch.Tensor]  # of each upstream example
    errors: Sequence[Example]  # the held-out ones
    forecasts: Mapping[Any, tuple[np.ndarray, float]]  # by method: scores (errors, examples), and the cut
    truth: np.ndarray  # (errors, examples): what each correction breaks without replay
    wrong_before: Judge | None  # of the upstream examples that were wrong before, if they count

    def single(self, method: Picker, number: int) -> dict[str, Any]:
        with undone(self.trials.answerer):
            return {"fixed": self._correct(method, number, self.truth[number]), "right": self._right()}

    def stream(self, method: Picker, length: int) -> dict[str, Any]:
        """Forecasts stay those made on the base model. Only the oracle looks at the model as it is by then."""
        fixed, right = [], []
        with undone(self.trials.answerer):
            for number in range(length):
                broken = self.truth[number]
                if method == "oracle" and number:
                    with undone(self.trials.answerer):
                        self.trials.correct(self.errors[number])
                        broken = ~self.trials.still_right()
                fixed.append(self._correct(method, number, broken))
                right.append(self._right())
            kept = self.trials.judge(self.errors[:length])().tolist()
        return {"fixed": fixed, "right": right, "fixed_at_end": kept}

    def _right(self) -> int:
        count = self.trials.still_right().sum()
        if self.wrong_before:
            count += self.wrong_before().sum()
        return int(count)

    def _correct(self, method: Picker, number: int, broken: np.ndarray) -> bool:
        if method == "none":
            return self.trials.correct(self.errors[number])
        rng, every = np.random.default_rng([self.seed, 2, number]), self.settings.every
        # Not at step 0: the model is still its own teacher there, and the gradient would be zero.
        steps = range(every - 1, self.trials.fix.steps, every)
        narrow = None
        if method == "mir":  # one draw of candidates for the whole correction, as in Jin and Ren's code
            candidates = rng.permutation(len(broken))[: self.settings.candidates]
            picks, narrow = dict.fromkeys(steps, candidates), self._most_interfered(candidates)
        else:
            if method == "random":
                scores, cut = np.zeros(len(broken)), 1.0
            elif method == "oracle":
                scores, cut = broken.astype(float), 1.0
            else:
                scores, cut = self.forecasts[method][0][number], self.forecasts[method][1]
            picks = {step: pick(scores, cut, self.settings.examples, rng) for step in steps}
        replay = Replay(picks, self.trials.answers, self.base_states, self.settings.weight, narrow)
        return self.trials.correct(self.errors[number], replay)

    def _most_interfered(self, candidates: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return what chooses the candidates that have gone wrong since now, and next those whose loss rose most."""
        before = self._damage(candidates)
        return lambda same: same[np.lexsort(before - self._damage(same))[: self.settings.examples]]

    def _damage(self, examples: np.ndarray) -> np.ndarray:
        """Return (2, examples): the mean loss of each answer, and 1 where greedy decoding now leaves it."""
        answerer, spans = self.trials.answerer, [self.trials.answers[n] for n in examples]
        if self.trials.fix.weights == "head":
            states = torch.cat([self.base_states[n] for n in examples])
        else:
            states = answerer.states(spans)
        tokens = torch.tensor([token for span in spans for token in span.target], device=states.device)
        parts = []
        for part, gold in zip(states.split(256), tokens.split(256), strict=True):
            logits = answerer.head.finish_(answerer.logits(part))
            losses = functional.cross_entropy(logits, gold, reduction="none")
            parts.append(torch.stack([losses, logits.argmax(1).ne(gold).float()]))
        by_example = torch.cat(parts, 1).cpu().split([len(span.target) for span in spans], 1)
        return np.array([(float(loss.mean()), float(missed.max())) for loss, missed in by_example]).T
