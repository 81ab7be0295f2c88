"""The held-out loss of a run, as one of its measurements."""

from functools import cache
from typing import Any

import numpy as np
from torch import nn

from factcurve_core.errors import InputError
from injection.config import CorpusConfig, RunConfig
from injection.corpus.files import open_files
from injection.corpus.sampled import SampledCorpus
from injection.corpus.token_files import TokenRows
from probes.log.notices import Notice
from probes.log.types import EVAL_LOSS
from probes.measurement import Measurement
from probes.scoring.heldout import held_out
from probes.scoring.spans import start_ids

MAX_TOKENS = 2**22
SAMPLED_ROWS = 32


def _as_corpus(config: RunConfig) -> CorpusConfig:
    assert config.eval
    return CorpusConfig(**config.eval.model_dump(include=set(CorpusConfig.model_fields)))


def file_rows(config: RunConfig, tokenizer: Any, vocabulary: int) -> np.ndarray | None:
    """Return the held-out rows (rows, seq_len), if they come from files."""
    settings, seq_len = config.eval, config.train.seq_len
    if not settings or settings.source == "model":
        return None
    start = start_ids(tokenizer, config.train.start_token)
    rows = TokenRows(open_files(_as_corpus(config), tokenizer, key="eval", start=start), seq_len, vocabulary)
    chosen = range(settings.start_row or 0, len(rows))[: settings.rows]
    if not chosen:
        raise InputError(
            f"eval.path has {rows.tokens:,} tokens, which leave no whole row of {seq_len}. Add text."
        )
    if len(chosen) * seq_len > MAX_TOKENS:
        raise InputError(
            f"eval has {len(chosen):,} rows, past the limit of {MAX_TOKENS:,} tokens. Set eval.rows."
        )
    return np.stack([rows[number] for number in chosen]).astype(np.int64)


def sampled_rows(config: RunConfig, model: nn.Module, weights_hash: str, first_token: int) -> np.ndarray:
    """Return rows that the checkpoint samples from a stream of their own, the same for every seed of the run."""
    assert config.eval
    corpus, rows = _as_corpus(config), config.eval.rows or SAMPLED_ROWS
    corpus = corpus.model_copy(update={"seed": 2**63 + (corpus.seed or 0)})  # no run's seed is this high
    train = config.train.model_copy(update={"steps": 1, "batch_size": rows, "warm_moments": 0})
    own = config.model_copy(update={"corpus": corpus, "train": train})
    return SampledCorpus(own, model, weights_hash, first_token).batch(0, range(rows))


def eval_warning(config: RunConfig) -> Notice | None:
    if not config.eval or not config.eval.path:
        return None
    if any(getattr(config.eval, key) != getattr(config.corpus, key) for key in ("path", "split", "name")):
        return None
    return Notice("eval-not-held-out", "eval.path is the training corpus, so its loss is not held out.")


def eval_measurement(config: RunConfig, rows: np.ndarray) -> Measurement:
    assert config.eval
    scorer = cache(lambda model: held_out(model, rows, distributed=True))
    return Measurement(EVAL_LOSS, lambda model: scorer(model).loss(), config.eval.every, reads_weights=False)
