"""Prompt-and-answer examples: reading users' files, and encoding with masked prompts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from factcurve.studies.settings import ExampleFile
from factcurve_core.errors import InputError
from factcurve_core.tables import read_table
from fictional_knowledge.schema import Probe
from injection.training.batch import Batch
from probes.scoring.spans import TokenSpan, find_spans, start_ids

logger = logging.getLogger("factcurve")
_PROMPT_COLUMNS = ("question", "prompt", "qText", "input", "query")
_ANSWER_COLUMNS = ("answer", "answers", "target", "output", "response", "completion")


@dataclass(frozen=True)
class Example:
    """The model reads `prompt`, and should go on with a space and `answer`. Any alias is right too."""

    prompt: str
    answer: str
    aliases: tuple[str, ...] = ()


def read_examples(source: ExampleFile) -> list[Example]:
    """Read a JSON, JSON Lines, CSV or Parquet file. Of several answers, the first is the one to train on."""
    prompts = [source.prompt] if source.prompt else _PROMPT_COLUMNS
    answers = [source.answer] if source.answer else _ANSWER_COLUMNS
    table = read_table(source.path, [*prompts, *answers])
    prompt_column, answer_column = table.column(prompts, "`prompt`"), table.column(answers, "`answer`")
    if prompt_column == answer_column:
        raise InputError(f"{source.path}: `prompt` and `answer` both name the column '{prompt_column}'")
    answers_of: dict[str, list[str]] = {}  # a question that comes twice cannot be taught two answers
    blank = []
    for place, row in table.rows:
        question = _texts(row.get(prompt_column), f"{place}, '{prompt_column}'")
        texts = _texts(row.get(answer_column), f"{place}, '{answer_column}'")
        if len(question) > 1:
            raise InputError(f"{place}: '{prompt_column}' should be one text, not a list")
        if question and texts:
            answers_of.setdefault(question[0], []).extend(texts)
        else:
            blank.append(place)
    if not answers_of:
        raise InputError(f"{source.path}: no row has both '{prompt_column}' and '{answer_column}'")
    if blank:
        logger.warning(f"Left out {len(blank)} rows with no question or no answer. The first is {blank[0]}.")
    repeats = len(table.rows) - len(blank) - len(answers_of)
    if repeats:
        logger.info(f"{source.path}: {repeats} rows repeat a question, so their answers became aliases.")
    examples = [
        Example(source.template.replace("{prompt}", question), texts[0], tuple(dict.fromkeys(texts))[1:])
        for question, texts in answers_of.items()
    ]
    if source.skip >= len(examples):
        raise InputError(f"{source.path} has {len(examples)} examples, so `skip: {source.skip}` leaves none")
    return examples[source.skip :][: source.limit]


def _texts(value: Any, place: str) -> list[str]:
    if isinstance(value, dict) and "text" in value:  # SQuAD's shape
        value = value["text"]
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if any(isinstance(item, dict | list | bytes) for item in items):
        raise InputError(f"{place}: expected text or a list of texts, not {value!r:.60}")
    # Scraped JSON can escape half of a surrogate pair, which no tokenizer accepts.
    not_nan = (item for item in items if item == item)
    texts = (str(item).encode(errors="replace").decode().strip() for item in not_nan)
    return [text for text in texts if text]


def encode_examples(tokenizer: Any, examples: Sequence[Example], *, end: bool = True) -> list[TokenSpan]:
    """Tokenise prompt and answer together. The span is the answer and, with `end`, the end-of-text token."""
    probes = [Probe(number, "answer", 0, e.prompt, e.answer) for number, e in enumerate(examples)]
    spans = find_spans(tokenizer, probes, start_ids(tokenizer, None), "space") if probes else []
    tail = (tokenizer.eos_token_id,) if end else ()
    return [TokenSpan(span.ids + tail, span.start, span.straddles) for span in spans]


def to_batch(spans: Sequence[TokenSpan]) -> Batch:
    """One span a row, padded on the right. Only what follows the prompt counts in the loss."""
    rows = [(np.array(span.ids), np.arange(len(span.ids)) >= span.start) for span in spans]
    return Batch.padded(rows, max(len(span.ids) for span in spans))
