"""What a user can choose about a generation run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GenerationSettings:
    model: str
    n: int = 130
    seed: int = 0
    words: int = 350  # about 500 tokens, with invented names
    paraphrases: int = 9
    probes: int = 5  # memorization probes, each with its semantic one
    compositions: int = 5
    temperature: float = 0.8
    max_tokens: int = 4096
    attempts: int = 3  # for one passage, paraphrase or probe
    max_candidates: int | None = None
    max_requests: int | None = None
    concurrency: int = 8
    timeout: float = 600.0

    @property
    def candidates(self) -> int:
        """How many facts may be begun to get `n` that pass."""
        return self.max_candidates or 2 * self.n + 4


def with_spares(count: int) -> int:
    """How many probes may be begun to get `count`: eight for five, as in Chang et al."""
    return (8 * count + 4) // 5
