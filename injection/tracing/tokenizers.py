"""The one tokenizer with which every checkpoint of a trace is scored."""

from collections.abc import Sequence
from typing import Any

from factcurve_core.errors import InputError
from injection.models import resolve_model
from injection.pretrained import tokenizer_hash
from injection.tracing.history import History
from injection.tracing.series import Checkpoint, CheckpointSeries


def choose_tokenizer(series: CheckpointSeries, history: History, named: str | None) -> Any:
    """Return the `named` tokenizer, or the first checkpoint's. With a manifest, it must be that of its rows."""
    first, spliced = series.checkpoints[0].model, history.tokenizer
    if named:
        first = first.model_copy(update={"tokenizer": named})
    if spliced is None:
        return resolve_model(first).tokenizer()
    source = named or series.checkpoints[0].name
    try:
        tokenizer = resolve_model(first).tokenizer()
    except InputError:
        if named:
            raise
        source = spliced.name  # the checkpoint has none
        try:
            tokenizer = resolve_model(spliced.source()).tokenizer()
        except InputError as error:
            raise InputError(f"the checkpoints hold no tokenizer, so give --tokenizer: {error}") from error
    if _hash_as_spliced(tokenizer, history) != history.hashes["tokenizer"]:
        raise _another_than_spliced(source, spliced.name)
    return tokenizer


def check_own_tokenizers(checkpoints: Sequence[Checkpoint], chosen: Any, history: History) -> None:
    expected = tokenizer_hash(chosen)
    for checkpoint in checkpoints:
        try:
            tokenizer = resolve_model(checkpoint.model).tokenizer()
        except InputError:  # trainers often save a checkpoint without one
            continue
        if _hash_as_spliced(tokenizer, history) == expected:
            continue
        if history.tokenizer:
            raise _another_than_spliced(checkpoint.name, history.tokenizer.name)
        raise InputError(
            f"{checkpoint.name} has another tokenizer than the first checkpoint, so their scores per token do not "
            "compare. Trace them apart, or if one tokenizer suits both, name it with --tokenizer."
        )


def _hash_as_spliced(tokenizer: Any, history: History) -> str:
    """The hash covers the end-of-text token, which the spliced config may have chosen. Give it that one."""
    if history.tokenizer and history.tokenizer.eos_token in tokenizer.get_vocab():
        tokenizer.eos_token = history.tokenizer.eos_token
    return tokenizer_hash(tokenizer)


def _another_than_spliced(source: str, spliced: str) -> InputError:
    return InputError(
        f"{source} has another tokenizer than the one that made the manifest's rows, which was that of {spliced}. "
        "Check that the manifest belongs to these checkpoints. If the trainer only added a token, such as one for "
        "padding, name the original with --tokenizer."
    )
