"""What the integrations share: one ProbeLogger for each call of the trainer, on the trainer's own step count."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError
from injection.costs import repeated_corpus_warning
from injection.logger import ProbeLogger
from injection.splicer import Splicer


def start_logger(
    path: str | Path,
    model: nn.Module,
    splicer: Splicer,
    step: int,
    first_step: int,
    options: Mapping[str, Any],
    passes: float | None,
) -> ProbeLogger:
    """Begin or resume the log, for a trainer that has made `step` updates.

    `passes` is how often it will have gone through its data by the end, where that is known.
    """
    if step < first_step:
        raise InputError(f"first_step is {first_step}, but the trainer is only at step {step}")
    if step > first_step and not collectives.on_first_rank(Path(path).exists):
        raise InputError(
            f"the trainer resumes at step {step}, but there is no log at {path} to go on with. "
            f"To start the schedule at this checkpoint, pass first_step={step}."
        )
    start = {"first_step": first_step}
    meta: dict[str, Any] = dict(options.get("meta") or {}) | start | {"identity": start}
    if splicer.injections:
        repeated = repeated_corpus_warning(passes)
        if repeated:
            meta["warnings"] = [*meta.get("warnings", ()), repeated]
    else:
        # The batches may have any shape, and further epochs are how the data's own facts are taught.
        meta = dict.fromkeys(("batch_size", "seq_len", "tokens_per_step")) | meta
    logger = ProbeLogger(path, model, splicer, **{**options, "meta": meta})
    try:
        logger.start(step - first_step)
    except BaseException:
        logger.close()
        raise
    return logger


def check_batch_size(splicer: Splicer, rows: int) -> None:
    if rows != splicer.batch_size:
        raise InputError(
            f"the trainer makes an update from {rows} rows, over all ranks and micro-batches, "
            f"but the Splicer's batch_size is {splicer.batch_size}"
        )
