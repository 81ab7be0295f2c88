"""The checks. Every rank makes each of them, and gets the same verdict."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from factcurve_core import collectives
from injection.training.engine import TorchEngine
from probes.scoring.head import call_model, evaluating
from probes.scoring.scorer import ProbeScorer

# In nats per token. In float32, batching moves the scores of pythia-14m, a touchy model, by less than 0.01.
SCORER_LIMIT, NOISE_LIMIT = 0.02, 0.01
_NAIVE_PROBES = 24
_NOT_FOR_TEXT = re.compile(r"vision|visual|audio|multi_modal")


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def _largest(value: float) -> float:
    """Over the ranks. NaN stays NaN, which passes no limit."""
    return float(np.max(collectives.gathered(float(value))))


def check_scorer(engine: TorchEngine, scorer: ProbeScorer) -> Check:
    """Compare with the model's own logits, one probe a pass, on a spread of probes and the longest."""
    scores, spans = scorer.score(), scorer.spans
    longest = max(range(len(spans)), key=lambda number: len(spans[number].ids))
    numbers = sorted({*np.linspace(0, len(spans) - 1, _NAIVE_PROBES - 1).astype(int).tolist(), longest})
    errors = []
    with engine.scoring(), evaluating(engine.model):
        for number in numbers:
            ids, start = torch.tensor(spans[number].ids, device=engine.device), spans[number].start
            logprobs = call_model(engine.model, ids[None, :-1])[0, start - 1 :].float().log_softmax(1)
            naive = logprobs.gather(1, ids[start:, None])[:, 0].cpu().numpy()
            errors.append(
                abs(naive - scores.logprob[scores.offsets[number] : scores.offsets[number + 1]]).max()
            )
    error = _largest(np.max(errors))
    detail = f"{len(numbers)} probes are within {error:.2g} nats of a naive pass; the limit is {SCORER_LIMIT}"
    return Check("scorer", error <= SCORER_LIMIT, f"{detail} (route: {scorer.route})")


def check_noise(scorer: ProbeScorer, rebatched: ProbeScorer, movement: float) -> Check:
    """`rebatched` scores some of the same probes in other batches. `movement` is what one update does to a score."""
    first, facts = scorer.score().logprob_mean, {probe.fact for probe in rebatched.probes}
    shared = np.array([probe.fact in facts for probe in scorer.probes])
    again = _largest(abs(scorer.score().logprob_mean - first).mean())
    batching = _largest(abs(rebatched.score().logprob_mean - first[shared]).mean())
    return Check(
        "noise",
        again <= NOISE_LIMIT and batching <= NOISE_LIMIT,
        f"a score moves by {again:.2g} nats per token when repeated, and {batching:.2g} in other batches; the limit "
        f"is {NOISE_LIMIT}, and an update moved it by {movement:.2g}",
    )


@contextmanager
def watching_gradients(engine: TorchEngine, checks: list[Check]) -> Iterator[None]:
    """Add a check that each parameter got a gradient inside the block, from some rank's rows."""
    named = {name: p for name, p in engine.model.named_parameters() if not _NOT_FOR_TEXT.search(name)}
    seen = torch.zeros(len(named), device=engine.device)

    def note(number: int, gradient: torch.Tensor) -> None:
        seen[number] += gradient.any().to(seen.device)

    with ExitStack() as hooks:
        for number, parameter in enumerate(named.values()):
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(partial(note, number)))
        yield
    missing = [
        name for name, count in zip(named, collectives.summed(seen).tolist(), strict=True) if not count
    ]
    detail = f"all {len(named)} parameters got a gradient"
    if missing:
        detail = (
            f"{len(missing)} of {len(named)} parameters got no gradient, such as {', '.join(missing[:3])}"
        )
    checks.append(Check("gradients", not missing, detail))


def state_digest(engine: TorchEngine) -> dict[str, Any]:
    """Return sums of the weights and moments, taken over their bits so that they are exact."""
    digest: dict[str, Any] = {"the count of updates": engine.updates}
    for name, tensors in engine.states():
        for key, tensor in tensors.items():
            digest[f"{name} ({key})"] = tensor.view(torch.int32).sum().item()
    return digest


def check_resume(saved: dict[str, Any], restored: dict[str, Any], error: float, movement: float) -> Check:
    """`error` is how far a repeated update left the scores from where it first did, having moved them by `movement`."""
    lost = [key for key, value in saved.items() if restored.get(key) != value]
    if _largest(len(lost)):
        return Check(
            "resume", False, f"a checkpoint did not bring back {', '.join(lost[:3]) or 'all values'}"
        )
    error = _largest(error)
    # A GPU's backward pass need not add in the same order twice.
    passed = error <= 0.1 * movement + 1e-4
    outcome = f"the scores within {error:.2g} nats per token" if error else "the same scores to the bit"
    return Check("resume", passed, f"after a save and a restore, an update of {movement:.2g} gave {outcome}")
