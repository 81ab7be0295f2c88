"""One model's rows: the domain's, the pretraining pool, and what is held out of each."""

import hashlib
import itertools
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from factcurve.studies.folder import StudyFolder
from factcurve.studies.forgetting.config import Cell, ForgettingConfig, Rows
from factcurve.studies.sampling import sampled_rows
from factcurve_core.errors import InputError
from injection.config import CorpusConfig
from injection.corpus import overlap
from injection.corpus.files import open_files
from injection.corpus.order import shuffled_rows
from injection.corpus.token_files import TokenRows
from injection.training.mixing import RateMixture
from probes.scoring.spans import start_ids

logger = logging.getLogger("factcurve")


@dataclass(frozen=True)
class HeldOutAndTrain:
    """Rows of ids. A smaller run trains on the first of them, so the grid's sets are nested."""

    held_out: np.ndarray  # (rows, seq_len)
    train: np.ndarray  # (rows, seq_len)


def max_steps(config: ForgettingConfig, cell: Cell) -> int:
    """The cap allows every p the same number of passes over the domain's rows."""
    rows = cell.tokens // config.seq_len
    return math.ceil(config.search.max_epochs * rows / (config.train.batch_size * (1 - cell.p)))


def mixture_of(config: ForgettingConfig, cell: Cell, available: int) -> RateMixture:
    """Return a run's mixture, whose pool is as large as it can use, within the cap and `available` rows."""
    rows = cell.tokens // config.seq_len
    settings = cell.p, config.train.batch_size, max_steps(config, cell), config.seed, config.spacing == "even"
    needed = RateMixture((rows, 1), *settings).mixed_rows(max_steps(config, cell))
    return RateMixture((rows, _capped(config, min(needed, available))), *settings)


def pool_rows(config: ForgettingConfig) -> int:
    """Return the most pretraining rows that a run of the grid draws, within the cap, or that re-warming does.

    Re-warming has no cap: on repeated rows it would overfit, raise L0 and so hide forgetting.
    """
    drawn = [mixture_of(config, cell, 1).mixed_rows(max_steps(config, cell)) for cell in config.cells()]
    return max(_capped(config, max(drawn)), config.rewarm_steps * config.train.batch_size)


def _capped(config: ForgettingConfig, rows: int) -> int:
    return min(rows, config.pool_tokens // config.seq_len) if config.pool_tokens else rows


def domain_rows(config: ForgettingConfig, tokenizer: Any, vocabulary: int) -> HeldOutAndTrain:
    held, rows = config.held_out.domain_tokens // config.seq_len, max(config.grid.tokens) // config.seq_len

    def exactly(key: str, count: int) -> np.ndarray:
        drawn = _random_rows(config, key, count, tokenizer, vocabulary)
        if len(drawn) < count:
            raise InputError(
                f"{key} has {len(drawn):,} rows of {config.seq_len} tokens, and the study needs {count:,}. "
                "Add text, or lower `grid.tokens` or `held_out.domain_tokens`."
            )
        return drawn

    if config.validation in (None, config.domain):
        return HeldOutAndTrain(*np.split(exactly("domain", held + rows), [held]))
    return HeldOutAndTrain(exactly("validation", held), exactly("domain", rows))


def pretraining_file_rows(config: ForgettingConfig, tokenizer: Any, vocabulary: int) -> HeldOutAndTrain:
    held, pool = config.held_out.pretraining_tokens // config.seq_len, pool_rows(config)
    drawn = _random_rows(config, "pretraining", held + pool, tokenizer, vocabulary)
    if len(drawn) < held + min(pool, 1):
        raise InputError(
            f"pretraining has {len(drawn):,} rows of {config.seq_len} tokens, and {held:,} are to be held out. "
            "Add text, or lower `held_out.pretraining_tokens`."
        )
    if len(drawn) < held + pool:
        logger.warning(
            f"The pretraining pool has {len(drawn) - held:,} rows, so a run that draws more repeats them."
        )
    return HeldOutAndTrain(*np.split(drawn, [held]))


def check_held_out(
    config: ForgettingConfig, domain: HeldOutAndTrain, pretraining: HeldOutAndTrain | None, eos: int
) -> None:
    """Refuse a source of held-out rows whose text another source would train on."""
    separate_validation = config.validation not in (None, config.domain)
    held_out = {"validation" if separate_validation else "domain": domain.held_out}
    trained = {"domain": domain.train}
    if pretraining:
        held_out["pretraining"], trained["pretraining"] = pretraining.held_out, pretraining.train
    for key, other in itertools.product(held_out, trained):
        if key != other:  # one source's rows are split in two
            first, second = (CorpusConfig(**getattr(config, name).model_dump()) for name in (key, other))
            overlap.check_no_shared_file(first, second, key, other)
            overlap.check_share(
                overlap.shared_text(held_out[key], [trained[other]], eos), f"{key}.path", other
            )


def pretraining_samples(
    config: ForgettingConfig, folder: StudyFolder, name: str, model: Any, first: int
) -> HeldOutAndTrain:
    def samples(part: str, stream: int, rows: int) -> np.ndarray:
        def sample() -> dict[str, np.ndarray]:
            return {"rows": sampled_rows(model, first, rows, config.seq_len, [config.seed, stream])}

        return folder.arrays(f"{name}-{part}-{rows}", sample)["rows"]

    held = config.held_out.pretraining_tokens // config.seq_len
    return HeldOutAndTrain(samples("held-out", 1, held), samples("pool", 2, max(1, pool_rows(config))))


def rows_hash(*parts: np.ndarray) -> str:
    return hashlib.sha256(b"".join(part.astype("<i8").tobytes() for part in parts)).hexdigest()


def _random_rows(
    config: ForgettingConfig, key: str, count: int, tokenizer: Any, vocabulary: int
) -> np.ndarray:
    source: Rows = getattr(config, key)
    start = start_ids(tokenizer, config.train.start_token)
    files = open_files(CorpusConfig(**source.model_dump()), tokenizer, key=key, start=start)
    rows = TokenRows(files, config.seq_len, vocabulary)
    chosen = shuffled_rows(len(rows), config.seed)[:count].tolist()
    return np.array([rows[number] for number in chosen], np.int64).reshape(-1, config.seq_len)
