"""Laying token sequences out in fixed batches.

A packed row holds a prefix tree in depth-first order, so that sequences with the same start share its
tokens. Token j is then an ancestor of token i exactly if j <= i < subtree_end[j], which gives the
attention mask. A sequence's last token is never fed to the model, as nothing is predicted from it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from probes.scoring.spans import TokenSpan, shared_length

ROW_WIDTH = 96  # wide enough to pack tightly, narrow enough that attention stays cheap
BRANCH_TOKENS = 384  # the most that follows one copy of an input, which keeps attention linear in the choices
WIDEST_ROW = 1024


@dataclass(frozen=True)
class ProbeBatch:
    """The head runs once at each of the `reads`, however many tokens are scored there.

    The first `ranked` scored tokens also get a rank, and have the first `ranked` reads, one each.
    """

    input_ids: torch.Tensor  # (rows, width)
    reads: torch.Tensor  # (reads,) the positions, in the flattened batch, that predict a scored token
    targets: torch.Tensor  # (n,) the scored tokens
    sources: torch.Tensor  # (n,) which of the reads predicts each
    slots: torch.Tensor  # (n,) their places among the scored tokens of all batches
    ranked: int
    position_ids: torch.Tensor | None = None  # (rows, width), for packed rows
    subtree_end: torch.Tensor | None = None  # (rows, width), for packed rows

    def to(self, device: torch.device) -> "ProbeBatch":
        moved: dict[str, Any] = {k: v.to(device) for k, v in vars(self).items() if torch.is_tensor(v)}
        return replace(self, **moved)

    def with_even_reads(self) -> "ProbeBatch":
        """Repeat the last read up to a multiple of 16.

        Were every batch to have its own shapes, cached kernels and a fragmented heap would grow with the probes.
        """
        count = len(self.reads)
        return replace(self, reads=self.reads[torch.arange(math.ceil(count / 16) * 16).clamp(max=count - 1)])

    def model_inputs(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        if self.subtree_end is None or self.position_ids is None:
            return {}  # padding is on the right, where a causal model cannot see it
        index = torch.arange(self.input_ids.shape[1], device=self.input_ids.device)
        hidden = (index > index[:, None]) | (index[:, None] >= self.subtree_end[:, None, :])
        mask = hidden[:, None].to(dtype).mul_(torch.finfo(dtype).min)  # (rows, 1, query, key)
        return {"attention_mask": mask, "position_ids": self.position_ids}


class _Item(NamedTuple):
    fed: tuple[int, ...]  # the span's ids but the last
    span: TokenSpan
    first_slot: int  # the place of its first scored token among those of all spans
    ranked: bool


class _Tree(NamedTuple):
    """Sequences that go into one row, and at most how many tokens they take there."""

    items: list[_Item]
    size: int


def token_offsets(spans: Sequence[TokenSpan]) -> np.ndarray:
    """Span i owns the scored tokens offsets[i]:offsets[i + 1]."""
    return np.cumsum([0] + [len(span.target) for span in spans])


def make_batches(
    spans: Sequence[TokenSpan],
    batch_tokens: int,
    pack_up_to: int,
    ranked: int | None = None,
    widest: int = WIDEST_ROW,
) -> list[ProbeBatch]:
    """Pack the sequences of at most `pack_up_to` tokens; give the others a row each, batched by length.

    The tokens of the first `ranked` spans get ranks; by default, all do.
    """
    offsets = token_offsets(spans).tolist()
    if ranked is None:
        ranked = len(spans)
    items = sorted(
        (_Item(span.ids[:-1], span, offsets[i], i < ranked) for i, span in enumerate(spans)),
        key=lambda item: item.fed,
    )
    families = list(_families([item for item in items if len(item.fed) <= pack_up_to], widest))
    rows = _fill_rows([family for family in families if family.size <= ROW_WIDTH])
    count = math.ceil(len(rows) / max(1, batch_tokens // ROW_WIDTH))  # of batches for these rows
    chains = _chains([item for item in items if len(item.fed) > pack_up_to])
    wide: list[_Tree] = []
    for family in _joined([family for family in families if family.size > ROW_WIDTH], widest):
        # One that does not branch needs no mask, and plain causal attention is faster.
        if family.size == len(family.items[-1].fed):
            chains.append(family)
        else:
            wide.append(family)
    return [
        *(_build(rows[i::count], packed=True) for i in range(count)),
        *(_build(part, packed=True) for part in _by_size(wide, batch_tokens)),
        *(_build(part, packed=False) for part in _by_size(chains, batch_tokens)),
    ]


def _tree(items: list[_Item]) -> _Tree:
    ordered = sorted({item.fed for item in items})
    return _Tree(items, sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:])))


def _families(items: Sequence[_Item], widest: int) -> Iterator[_Tree]:
    """Keep the sorted sequences that have the same input together, so that it is computed once."""
    starts: dict[tuple[int, ...], int] = {}  # a sentence's score goes with the target's, which starts later
    for item in items:
        starts[item.fed] = max(item.span.start, starts.get(item.fed, 0))
    by_input = defaultdict(list)
    for item in items:
        by_input[item.fed[: starts[item.fed]]].append(item)
    for shared, members in sorted(by_input.items()):
        limit = min(widest, len(shared) + BRANCH_TOKENS) if len(shared) > 1 else ROW_WIDTH
        part: list[_Item] = []
        size = 0
        for item in members:
            added = len(item.fed) - (shared_length(item.fed, part[-1].fed) if part else 0)
            if part and added and size + added > limit:
                yield _Tree(part, size)
                part, size, added = [], 0, len(item.fed)
            part.append(item)
            size += added
        yield _Tree(part, size)


def _joined(families: Sequence[_Tree], widest: int) -> list[_Tree]:
    """Join the sorted families that share a long start, such as a passage, so that it is computed once."""
    trees: list[_Tree] = []
    for family in families:
        shared = shared_length(family.items[0].fed, trees[-1].items[-1].fed) if trees else 0
        if shared >= ROW_WIDTH:
            both = _tree(trees[-1].items + family.items)
            if both.size <= min(widest, shared + BRANCH_TOKENS):
                trees[-1] = both
                continue
        trees.append(family)
    return trees


def _chains(items: Sequence[_Item]) -> list[_Tree]:
    """Without our mask, a sorted sequence can still be read from the row of one that continues it."""
    chains: list[_Tree] = []
    for item in reversed(items):
        if not chains or chains[-1].items[0].fed[: len(item.fed)] != item.fed:
            chains.append(_Tree([], len(item.fed)))
        chains[-1].items.append(item)
    return chains


def _by_size(rows: Sequence[_Tree], batch_tokens: int) -> Iterator[list[_Tree]]:
    rest = sorted(rows, key=lambda row: row.size)
    while rest:
        fitting = max(1, batch_tokens // rest[-1].size)  # all rows are padded to the widest
        yield [rest.pop() for _ in range(min(len(rest), fitting))]


def _fill_rows(families: Sequence[_Tree]) -> list[_Tree]:
    """Cluster the families that share a start, then place the clusters: largest first, tightest fit."""
    clusters: list[_Tree] = []
    for items, size in families:
        shared = shared_length(items[0].fed, clusters[-1].items[-1].fed) if clusters else 0
        if shared >= 2 and clusters[-1].size + size - shared <= ROW_WIDTH:
            clusters[-1] = _Tree(clusters[-1].items + items, clusters[-1].size + size - shared)
        else:
            clusters.append(_Tree(items, size))
    with_room: list[list[_Tree]] = [[] for _ in range(ROW_WIDTH + 1)]  # rows by their free tokens
    for items, size in sorted(clusters, key=lambda cluster: -cluster.size):
        fitting = next((bucket for bucket in with_room[size:] if bucket), None)
        row = _tree(fitting.pop().items + items if fitting else items)
        with_room[ROW_WIDTH - row.size].append(row)
    return [row for bucket in with_room for row in bucket]


def _build(rows: Sequence[_Tree], packed: bool) -> ProbeBatch:
    width = max(row.size for row in rows)
    input_ids, position_ids = np.zeros((2, len(rows), width), np.int64)
    subtree_end = np.tile(np.arange(1, width + 1), (len(rows), 1))  # so a padding token sees only itself
    ranked: list[tuple[int, int, int]] = []  # position, token, slot
    others: list[tuple[int, int, int]] = []
    for number, row in enumerate(rows):
        used = 0
        path: list[int] = []  # where the previous sequence's tokens are
        previous: tuple[int, ...] = ()
        for fed, span, first_slot, with_rank in sorted(row.items, key=lambda item: item.fed):
            shared = shared_length(fed, previous)
            end = used + len(fed) - shared
            path = [*path[:shared], *range(used, end)]
            input_ids[number, used:end] = fed[shared:]
            position_ids[number, used:end] = range(shared, len(fed))
            subtree_end[number, path] = end
            scored = ranked if with_rank else others
            scored.extend(
                (number * width + place, token, first_slot + i)
                for i, (place, token) in enumerate(zip(path[span.start - 1 :], span.target, strict=True))
            )
            used, previous = end, fed
    reads = [position for position, _, _ in ranked]
    reads += sorted({position for position, _, _ in others}.difference(reads))
    read_at = {position: i for i, position in enumerate(reads)}
    sources = [*range(len(ranked)), *(read_at[position] for position, _, _ in others)]
    _, targets, slots = zip(*ranked, *others, strict=True)
    tensors = [torch.as_tensor(a, dtype=torch.int64) for a in (input_ids, reads, targets, sources, slots)]
    batch = ProbeBatch(*tensors, ranked=len(ranked))  # type: ignore[arg-type, misc]
    if packed:
        return replace(batch, position_ids=torch.tensor(position_ids), subtree_end=torch.tensor(subtree_end))
    return batch
