"""What forecasters read: states and logits at the answer tokens of upstream examples and of one error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

BaseLogits = Callable[..., torch.Tensor]  # of states, at every token or at the given ones


@dataclass(frozen=True)
class Upstream:
    """The examples that the base model gets right. A row is one token of its own answer."""

    lengths: torch.Tensor  # (examples,)
    states: torch.Tensor  # (rows, width)
    columns: torch.Tensor  # the tokens that any row keeps
    kept: torch.Tensor  # (rows, top_k) places in `columns`; the answer's token is first
    logits: torch.Tensor  # (rows, top_k)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def owners(self) -> torch.Tensor:
        """(rows,) the example that each row belongs to."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def examples_rows(self) -> tuple[torch.Tensor, ...]:
        return torch.arange(len(self.states), device=self.states.device).split(self.lengths.tolist())

    def rows_of(self, examples: np.ndarray | None) -> tuple[torch.Tensor | slice, torch.Tensor]:
        """Return the rows of these examples, or of all, and each row's place among the examples."""
        if examples is None:
            return slice(None), self.owners
        rows = torch.cat([self.examples_rows[number] for number in examples])
        return rows, torch.repeat_interleave(self.lengths[examples.tolist()])


@dataclass(frozen=True)
class Correction:
    """One error. Only the logit forecasters need more than its states, and so need the fix itself."""

    states: torch.Tensor  # (tokens, width), in the base model
    change: torch.Tensor | None = None  # (columns, tokens): what the fix did to its own logits
    answer: torch.Tensor | None = None  # (n,) its tokens, as further rivals to upstream answers
    answer_change: torch.Tensor | None = None  # (n, tokens)
    answer_logits: torch.Tensor | None = None  # (upstream rows, n), in the base model


def cache_upstream(
    states: torch.Tensor, answers: Sequence[Sequence[int]], base_logits: BaseLogits, top_k: int
) -> Upstream:
    gold = torch.tensor([token for answer in answers for token in answer], device=states.device)
    ids, values = [], []
    for part, part_gold in zip(states.split(256), gold[:, None].split(256), strict=True):
        logits = base_logits(part)
        rivals = logits.scatter(1, part_gold, -torch.inf).topk(min(top_k, logits.shape[1]) - 1).indices
        ids.append(torch.cat([part_gold, rivals], 1))
        values.append(logits.gather(1, ids[-1]))
    columns, kept = torch.cat(ids).unique(return_inverse=True)
    return Upstream(gold.new_tensor(list(map(len, answers))), states, columns, kept, torch.cat(values))


def describe_fix(
    upstream: Upstream,
    states: torch.Tensor,
    change: torch.Tensor,
    answer: Sequence[int],
    base_logits: BaseLogits,
) -> Correction:
    """Keep what matters of `change`, (tokens, vocabulary). `answer` may be empty."""
    tokens = torch.tensor(sorted(set(answer)), dtype=torch.int64, device=states.device)
    return Correction(
        states, change.T[upstream.columns], tokens, change.T[tokens], base_logits(upstream.states, tokens)
    )


def forecast_logits(
    upstream: Upstream, fix: Correction, kernel: torch.Tensor, rows: torch.Tensor | slice = slice(None)
) -> torch.Tensor:
    """Return logits₀ + kernel · Δ at each row's kept tokens, then at the error's. `kernel` is (rows, tokens)."""
    assert fix.change is not None and fix.answer is not None
    assert fix.answer_change is not None and fix.answer_logits is not None
    kept = upstream.kept[rows]
    at_kept = upstream.logits[rows] + torch.einsum("rkt,rt->rk", fix.change[kept], kernel)  # (rows, top_k)
    further = fix.answer_logits[rows] + kernel @ fix.answer_change.T  # (rows, n)
    # A row's own answer token is no rival to itself.
    no_rival = upstream.columns[kept[:, :1]].eq(fix.answer)
    return torch.cat([at_kept, further.masked_fill(no_rival, -torch.inf)], 1)


def worst_gaps(logits: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Return how far a rival leads the answer's token, where it leads most in each example."""
    gaps = logits[:, 1:].amax(1) - logits[:, 0]
    return gaps.new_zeros(int(owners[-1]) + 1).scatter_reduce(0, owners, gaps, "amax", include_self=False)


def fixed_kernel(upstream: Upstream, fix: Correction) -> torch.Tensor:
    """H_j Hᵢᵀ (Hᵢ Hᵢᵀ)⁻¹, by the pseudo-inverse, since an error's states may be dependent."""
    return upstream.states @ torch.linalg.pinv(fix.states.double(), rtol=1e-6).float()
