"""Prompt-and-answer examples: reading users' files, encoding with masked prompts, and exact match."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from factcurve.studies.heldout import LOGPROB, TOP_ID, SpanScorer
from factcurve.studies.sources import ExampleFile
from factcurve.studies.tables import read_table
from fictional_knowledge.errors import InputError
from fictional_knowledge.schema import Probe
from injection.batch import Batch
from probes.spans import TokenSpan, find_spans, start_ids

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
    found: dict[str, list[str]] = {}  # a question that comes twice cannot be taught two answers
    blank = []
    for place, row in table.rows:
        asked = _texts(row.get(prompt_column), f"{place}, '{prompt_column}'")
        given = _texts(row.get(answer_column), f"{place}, '{answer_column}'")
        if len(asked) > 1:
            raise InputError(f"{place}: '{prompt_column}' should be one text, not a list")
        if asked and given:
            found.setdefault(asked[0], []).extend(given)
        else:
            blank.append(place)
    if not found:
        raise InputError(f"{source.path}: no row has both '{prompt_column}' and '{answer_column}'")
    if blank:
        logger.warning(f"Left out {len(blank)} rows with no question or no answer. The first is {blank[0]}.")
    if repeats := len(table.rows) - len(blank) - len(found):
        logger.info(f"{source.path}: {repeats} rows repeat a question, so their answers became aliases.")
    examples = [
        Example(source.template.replace("{prompt}", asked), given[0], tuple(dict.fromkeys(given))[1:])
        for asked, given in found.items()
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
    texts = (str(item).encode(errors="replace").decode().strip() for item in items if item == item)
    return [text for text in texts if text]


def encode_examples(tokenizer: Any, examples: Sequence[Example], *, end: bool = True) -> list[TokenSpan]:
    """Tokenise prompt and answer together. The span is the answer and, with `end`, the end-of-text token."""
    probes = [Probe(number, "answer", 0, e.prompt, e.answer) for number, e in enumerate(examples)]
    spans = find_spans(tokenizer, probes, start_ids(tokenizer, None)) if probes else []
    tail = (tokenizer.eos_token_id,) if end else ()
    return [TokenSpan(span.ids + tail, span.start, span.straddles) for span in spans]


def to_batch(spans: Sequence[TokenSpan]) -> Batch:
    """One span a row, padded on the right. Only what follows the prompt counts in the loss."""
    shape = len(spans), max(len(span.ids) for span in spans)
    tokens, targets = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for row, span in enumerate(spans):
        tokens[row, : len(span.ids)] = span.ids
        targets[row, span.start : len(span.ids)] = True
    return Batch(torch.from_numpy(tokens), torch.from_numpy(targets))


class ExactMatch:
    """Whether greedy decoding gives each example's answer or an alias, stripped and lower-cased.

    A reply ends at the end-of-text token, or at a line break unless the answer has one. With `whole=False`
    it need only start with the answer, which suits a model that was never taught to stop.

    One pass with the answers fed in shows where decoding would first leave each. Only the replies that could
    still come right from there are decoded further, so the result is that of full decoding.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Any, examples: Sequence[Example], whole: bool = True
    ) -> None:
        self._tokenizer, self._whole = tokenizer, whole
        self._spans = encode_examples(tokenizer, examples)
        self._accepted = [{text.strip().lower() for text in (e.answer, *e.aliases)} for e in examples]
        self._scorer = SpanScorer(model, self._spans)

    def __call__(self) -> np.ndarray:
        """Return one boolean an example, for the model as it is now."""
        replies = {}
        for number, top in enumerate(_first_choices(self._scorer)):
            target = self._spans[number].target
            agreed = next((i for i, token in enumerate(top) if token != target[i]), len(top))
            replies[number] = top[: agreed + 1]
        right = np.zeros(len(self._spans), bool)
        while replies:
            verdicts = {number: self._verdict(number, reply) for number, reply in replies.items()}
            right[[number for number, verdict in verdicts.items() if verdict]] = True
            replies = {number: reply for number, reply in replies.items() if verdicts[number] is None}
            if replies:
                fed = [(*self._spans[n].ids[: self._spans[n].start], *reply) for n, reply in replies.items()]
                spans = [TokenSpan((*ids, 0), len(ids)) for ids in fed]
                tops = _first_choices(SpanScorer(self._scorer.model, spans, self._scorer.route))
                replies = {n: reply + top for (n, reply), top in zip(replies.items(), tops, strict=True)}
        return right

    def _verdict(self, number: int, reply: list[int]) -> bool | None:
        """Judge the start of a reply; None if that needs another token."""
        accepted, span = self._accepted[number], self._spans[number]
        if -1 in reply:
            return False
        if tuple(reply) == span.target:
            return True
        ended = reply[-1] == self._tokenizer.eos_token_id
        decoded = self._tokenizer.decode(reply[: len(reply) - ended], clean_up_tokenization_spaces=False)
        text = decoded.lstrip().lower()
        if "\n" in text and not any("\n" in answer for answer in accepted):
            text, ended = text.partition("\n")[0], True
        settled = text if ended else text.rstrip("\ufffd")  # a character's bytes may span tokens
        if not self._whole and any(settled.startswith(a) and _ends_word(settled[len(a) :]) for a in accepted):
            return True
        if ended:
            return text.strip() in accepted
        if len(reply) > max(len(answer.encode()) for answer in accepted) + 4:  # nothing but spaces
            return False
        hopeful = any(a.casefold().startswith(settled.rstrip().casefold()) for a in accepted)
        return None if hopeful else False


def _ends_word(rest: str) -> bool:
    return bool(rest) and not rest[0].isalnum()


def _first_choices(scorer: SpanScorer) -> list[list[int]]:
    """Return the likeliest token at each scored place of each span; -1 where the model's output is NaN."""
    stats = scorer.stats(top_k=1)
    top = np.where(np.isnan(stats[:, LOGPROB]), -1, stats[:, TOP_ID]).astype(np.int64)
    return [part.tolist() for part in np.split(top, scorer.offsets[1:-1])]
