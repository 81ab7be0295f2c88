"""Splicing a trainer's batch, with the labels, masks and document lengths that travel beside its ids."""

from collections.abc import Mapping
from typing import Any

import torch

from factcurve_core.errors import InputError
from injection.splicer import Splicer

IGNORED = -100  # the label of a token that is not trained on
_MASKS = ("attention_mask", "label_mask")
_KNOWN = ("input_ids", "labels", "position_ids", "token_type_ids", "doc_lens", *_MASKS)
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens", "cu_doc_lens", "seq_lengths", "attention_bias")
_WHOLE_ROWS = "Cut the text into rows of seq_len tokens, or pad rows to that length on the right."


def splice_batch(splicer: Splicer, batch: Mapping[str, Any], step: int, first_row: int) -> dict[str, Any]:
    """Return the batch with this step's passages in it, every token of them attended to and trained on.

    Every batch is checked, with or without a passage, so that one of the wrong kind fails at the first step.
    """
    _check(batch, splicer.seq_len)
    ids = splicer.splice(batch["input_ids"], step, first_row)
    rows = range(first_row, first_row + len(ids))
    if not any(injection.row in rows for injection in splicer.planned(step)):
        return dict(batch)
    counts = splicer.injected_tokens(step, rows).to(ids.device)
    # Where in its row each token was before; negative for the passages'.
    origin = torch.arange(splicer.seq_len, device=ids.device) - counts[:, None]

    def shifted(values: torch.Tensor, front: torch.Tensor) -> torch.Tensor:
        return torch.where(origin < 0, front.to(values.dtype), values.gather(1, origin.clamp(min=0)))

    spliced = {**batch, "input_ids": ids}
    if batch.get("labels") is not None:
        spliced["labels"] = shifted(batch["labels"], ids)
    for name in _MASKS:
        if batch.get(name) is not None:
            spliced[name] = shifted(batch[name], torch.ones_like(ids))
    if batch.get("instance_mask") is not None:
        # OLMo-core leaves repetitive rows out of the loss. Keep their text out, but not the passage.
        revived = (counts > 0) & ~batch["instance_mask"]
        if revived.any():
            trained = (origin < 0) | ~revived[:, None]
            spliced["label_mask"] = trained & spliced.get("label_mask", trained)
            spliced["instance_mask"] = batch["instance_mask"] | revived
    if batch.get("doc_lens") is not None:
        passages = [[i.tokens for i in splicer.planned(step) if i.row == row] for row in rows]
        spliced |= _document_lengths(batch["doc_lens"], passages, splicer.seq_len)
    return spliced


def _document_lengths(lengths: torch.Tensor, passages: list[list[int]], seq_len: int) -> dict[str, Any]:
    """Each passage is a document of its own. The documents at the row's end are cut short or dropped."""
    rows = []
    for front, documents in zip(passages, lengths.tolist(), strict=True):
        ends = torch.tensor([0, *front, *documents]).cumsum(0).clamp(max=seq_len)
        rows.append(ends.unique().diff())
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(lengths)
    return {"doc_lens": padded, "max_doc_lens": padded.amax(1).tolist()}


def _check(batch: Mapping[str, Any], seq_len: int) -> None:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor):
        raise InputError("the trainer's batch has no tensor `input_ids` to put the passages in")
    if ids.ndim != 2 or ids.shape[1] != seq_len:
        raise InputError(f"a batch has shape {tuple(ids.shape)}, but seq_len is {seq_len}. {_WHOLE_ROWS}")
    for name, value in batch.items():
        per_token = isinstance(value, torch.Tensor) and value.shape[:2] == ids.shape
        if (name in _PACKING and value is not None) or (per_token and name not in _KNOWN):
            raise InputError(f"a batch has `{name}`, which would not fit its tokens after a splice. Drop it.")
        if name in _KNOWN and name != "doc_lens" and value is not None and not _movable(name, value, ids):
            raise InputError(f"a batch's `{name}` {_PROBLEMS[name]}")


_PROBLEMS = {
    "labels": f"are not its input_ids, with {IGNORED} where masked. Leave the shifting to the model.",
    "attention_mask": f"is not ones and then zeros, so the rows are packed or padded on the left. {_WHOLE_ROWS}",
    "position_ids": f"do not count straight up from 0, so the rows are packed. {_WHOLE_ROWS}",
    "token_type_ids": "are not all 0, so a passage would have no type. Drop them.",
    "label_mask": "does not have the shape of its input_ids",
}


def _movable(name: str, values: Any, ids: torch.Tensor) -> bool:
    """Whether these values stay right, or can be made so, when a passage goes in front of a row."""
    if not isinstance(values, torch.Tensor):
        return False
    if name == "position_ids":
        straight = torch.arange(ids.shape[1], device=values.device)
        return values.shape[-1] == len(straight) and bool((values == straight).all())
    if values.shape != ids.shape:
        return False
    if name == "labels":
        return bool(((values == ids) | (values == IGNORED)).all())
    if name == "attention_mask":
        return bool(((values == 1).cumprod(1) == values).all())
    return name != "token_type_ids" or not values.any()
