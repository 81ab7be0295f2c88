"""The held-out loss of a run, as one of its measurements."""

import glob
from functools import cache
from typing import Any

import numpy as np
from torch import nn

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from injection.config import MAX_EVAL_TOKENS, CorpusConfig, RunConfig
from injection.corpus import overlap
from injection.corpus.conversations import ConversationRows
from injection.corpus.files import FileCorpus, open_rows, read_rows
from injection.corpus.sampled import SampledCorpus
from injection.corpus.token_files import TokenRows
from injection.folder import stored_meta
from injection.training.batch import Batch
from probes.log.notices import Notice
from probes.log.types import EVAL_LOSS
from probes.measurement import Measurement
from probes.scoring.heldout import LOGPROB, SpanScorer
from probes.scoring.spans import TokenSpan

SAMPLED_ROWS = 32


def _as_corpus(config: RunConfig) -> CorpusConfig:
    assert config.eval
    return CorpusConfig(**config.eval.model_dump(include=set(CorpusConfig.model_fields)))


def file_rows(config: RunConfig, tokenizer: Any, vocabulary: int) -> Batch | None:
    """Return the held-out rows, if they come from files."""
    settings, seq_len = config.eval, config.train.seq_len
    if not settings or settings.source == "model":
        return None
    first, most = settings.start_row or 0, MAX_EVAL_TOKENS // seq_len
    # One row past the limit shows that a file is too long, without tokenising the rest of it.
    enough = (first + (settings.rows or most + 1)) * seq_len
    rows = open_rows(_as_corpus(config), config.train, tokenizer, vocabulary, "eval", enough=enough)
    chosen = range(first, len(rows))[: settings.rows]
    if not chosen:
        raise InputError(
            f"eval.path has {rows.tokens:,} tokens, which leave no whole row of {seq_len}. Add text."
        )
    if len(chosen) > most:
        raise InputError(
            f"eval has over {most:,} rows, past the limit of {MAX_EVAL_TOKENS:,} tokens. Set eval.rows."
        )
    return read_rows(rows, chosen)


def sampled_rows(config: RunConfig, model: nn.Module, weights_hash: str, first_token: int) -> Batch:
    """Return rows that the checkpoint samples from a stream of their own, the same for every seed of the run."""
    assert config.eval
    rows = config.eval.rows or min(SAMPLED_ROWS, MAX_EVAL_TOKENS // config.train.seq_len)
    corpus = _as_corpus(config)
    corpus = corpus.model_copy(update={"seed": 2**63 + (corpus.seed or 0)})  # no run's seed is this high
    train = config.train.model_copy(update={"steps": 1, "batch_size": rows, "warm_moments": 0})
    one_batch = config.model_copy(update={"corpus": corpus, "train": train})
    return SampledCorpus(one_batch, model, weights_hash, first_token).read(0, range(rows))


def rows_hash(rows: Batch) -> str:
    if rows.targets is None:
        return json_hash(rows.tokens.tolist())
    return json_hash([rows.tokens.tolist(), rows.targets.tolist()])


def check_held_out(config: RunConfig, rows: Batch, corpus: FileCorpus, eos: int) -> Notice | None:
    """Refuse held-out rows that would be trained on. A run that began with them goes on, and its log says so."""
    share = _shared(rows, corpus.rows, eos)
    try:
        overlap.check_no_shared_file(_as_corpus(config), config.corpus, "eval", "corpus")
        overlap.check_share(share, "eval.path", "corpus")
    except InputError:
        if stored_meta(config.out).get("hashes", {}).get("eval") != rows_hash(rows):
            raise
        return Notice(
            "eval-not-held-out", "The corpus holds the text of eval.path, so its loss is not held out."
        )
    if share < 0.01:
        return None
    return Notice("eval-not-held-out", f"{share:.0%} of the held-out text also occurs in the corpus.")


def check_unseen_by(parent: RunConfig, config: RunConfig) -> None:
    """Refuse a branch's held-out file if its parent trained on it, as far as the parent's files still exist."""
    present = [path for path in parent.corpus.path if glob.glob(path, recursive=True)]
    trained = parent.corpus.model_copy(update={"path": present})
    overlap.check_no_shared_file(_as_corpus(config), trained, "eval", "the parent's corpus")


def _shared(rows: Batch, trained: TokenRows | ConversationRows, eos: int) -> float:
    """Return the share of the held-out `rows` that is also trained on."""
    if isinstance(trained, TokenRows):
        # Held-out conversations share the template's text with any corpus that was rendered by it.
        if rows.targets is not None:
            return 0.0
        return overlap.shared_text(rows.tokens.numpy(), trained.pieces(), eos)
    held_out = [row.tobytes() for row in rows.tokens.numpy()]
    unseen = set(held_out)
    for start in range(0, len(trained), 256):
        part = trained.batch(range(len(trained))[start : start + 256])
        unseen.difference_update(row.tobytes() for row in part.tokens.numpy())
    return sum(row not in unseen for row in held_out) / len(held_out)


def eval_measurement(config: RunConfig, rows: Batch) -> Measurement:
    """The mean loss over the tokens that training would count: of conversations, the assistant's turns."""
    assert config.eval
    spans, counted = [], []
    for ids, predicted in zip(rows.tokens.tolist(), rows.predicted().numpy(), strict=True):
        first, last = np.flatnonzero(predicted)[[0, -1]].tolist()  # predicted[i] is about ids[i + 1]
        spans.append(TokenSpan(tuple(ids[: last + 2]), first + 1))
        counted.append(predicted[first : last + 1])
    mask = np.concatenate(counted)  # (scored tokens,)
    scorer = cache(lambda model: SpanScorer(model, spans, distributed=True))

    def loss(model: nn.Module) -> float:
        return -float(scorer(model).stats()[mask, LOGPROB].mean(dtype=np.float64))

    return Measurement(EVAL_LOSS, loss, config.eval.every, reads_weights=False)
