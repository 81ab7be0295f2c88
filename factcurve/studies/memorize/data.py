"""A stage's examples, the probes that ask for them in another way, and the rows that REMIX adds."""

import itertools
import logging
import random
import re
import string
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from factcurve.studies.examples import Example, read_examples
from factcurve.studies.memorize.config import Data, Mixing
from factcurve.studies.sampling import sampled_block
from factcurve_core.errors import InputError
from factcurve_core.text import read_text
from fictional_knowledge import Fact, load_facts, template_facts
from injection.corpus.documents import iter_documents
from probes.scoring.spans import context_length

logger = logging.getLogger("factcurve")
ALPHABET = string.ascii_lowercase + string.digits  # one letter case, since exact match ignores it
_SAMPLED_BLOCKS_WITHOUT_TEXT = 20
_MONTHS = "January February March April May June July August September October November December"


class Item(NamedTuple):
    """An example to train on, with the probes that test it in other words, by their name."""

    example: Example
    probes: tuple[tuple[str, Example], ...] = ()
    fact: int | None = None  # its fact's number, where a source has several examples of one fact


def candidates(data: Data, seed: int) -> Iterable[Item]:
    """Return a source's examples in order. Generated ones go on well past `count`, as some will be left out."""
    rng = random.Random(f"{data.source} {seed}")
    needed = (data.count or 0) + data.held_out
    if data.source == "file":
        return [Item(example) for example in read_examples(data.file)]
    if data.source == "facts":
        facts = load_facts(data.path) if data.path else template_facts(data.skip + needed, seed)
        if any(fact.chat for fact in facts):
            logger.warning(f"Left out the chat probes of {data.path}: this study asks in plain text.")
        return [item for number, fact in enumerate(facts) for item in _fact_items(fact, number)][data.skip :]
    make = {"key-value": _key_values, "dates": _dates, "arithmetic": _sums}[data.source]
    return itertools.islice(make(rng), 100 + 10 * needed)


def _key_values(rng: random.Random) -> Iterator[Item]:
    while True:
        pairs = [["".join(rng.choices(ALPHABET, k=8)) for _ in range(2)] for _ in range(2)]
        keys = f"The keys are {pairs[0][0]} and {pairs[1][0]}."
        for (key, value), which in zip(pairs, ("first", "second"), strict=True):
            letter = rng.choice([letter for letter in string.ascii_lowercase if letter != value[0]])
            edit = f"With its first character changed to {letter}, the value of key {key} is"
            probes = (
                ("reverse recall", Example(f"The key with value {value} is", key)),
                ("selective recall", Example(f"{keys} The value of the {which} key is", value)),
                ("recall then edit", Example(edit, letter + value[1:])),
            )
            yield Item(Example(f"The value of key {key} is", value), probes)


def _dates(rng: random.Random) -> Iterator[Item]:
    """Dates to reorder: a skill that even a very small model learns, with answers about as long as a fact's."""
    while True:
        year, month, day = rng.randint(1900, 2029), rng.choice(_MONTHS.split()), rng.randint(1, 28)
        prompt = f"Question: Write {month} {day}, {year} with the day first.\nAnswer:"
        yield Item(Example(prompt, f"{day} {month} {year}"))


def _sums(rng: random.Random) -> Iterator[Item]:
    """Worked sums: a skill, in which no answer has to be remembered."""
    while True:
        a, b, c = (rng.randint(2, 99) for _ in range(3))
        answer = f"{a} + {b} = {a + b}, and {a + b} + {c} = {a + b + c}."
        yield Item(Example(f"Question: What is the sum of {a}, {b} and {c}?\nAnswer:", answer))


def _fact_items(fact: Fact, number: int) -> Iterator[Item]:
    """Train on each memorization cloze. Composition and other kinds may need them all, so they go with the last."""
    plain = {}  # by kind and index; a chat probe would mean something else without its template
    for kind in fact.kinds:
        for index in range(len(fact.clozes(kind))):
            entry = fact.entry(kind, index)
            if not entry.chat:
                plain[kind, index] = Example(*entry.cloze, entry.aliases)
    trained = [index for kind, index in plain if kind == "memorization"]
    for index in trained:
        probes = []
        if ("semantic", index) in plain:
            probes.append(("semantic", plain["semantic", index]))
        if index == trained[-1]:
            for (kind, _), probe in plain.items():
                if kind not in ("memorization", "semantic"):
                    probes.append((kind, probe))
        # Without aliases: retention is of the words that were trained on.
        yield Item(Example(*fact.memorization[index]), tuple(probes), number)


def word_list(mixing: Mixing, tokenizer: Any) -> list[str]:
    if mixing.word_list:
        words = set(read_text(mixing.word_list, 2**26).split())
    else:  # after "a", since some tokenizers drop the space at the start of a text
        first = tokenizer("a", add_special_tokens=False)["input_ids"]
        texts = tokenizer.batch_decode(
            [[*first, token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False
        )
        matches = (re.fullmatch(r" ?a ([a-z]{3,})", text) for text in texts)
        words = {match[1] for match in matches if match}
    if len(words) < 2:
        where = mixing.word_list or "the tokenizer"
        raise InputError(f"{where} has too few words to draw from. Name a list with `mixing.word_list`.")
    return sorted(words)


def random_words(mixing: Mixing, words: list[str], count: int, seed: str) -> list[Example]:
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(words, k=mixing.words)) for _ in range(count)]
    if mixing.show_words:
        return [Example(f"Repeat these words: {text}\nAnswer:", text) for text in texts]
    return [Example("Some random words:", text) for text in texts]


def generic_text(
    mixing: Mixing, count: int, model: Any, tokenizer: Any, first: int, seed: int
) -> list[Example]:
    """Cut documents into pieces of twice `words` words: the first half is the prompt, the second the answer."""
    text, size = mixing.text, mixing.words
    if text.source == "model":
        documents = _sampled_documents(model, tokenizer, first, 2 * size, seed)
    else:
        documents = iter_documents(
            text.path, field=text.field, split=text.split, name=text.name, unit=text.unit
        )
    pieces = list(itertools.islice(_continuations(documents, size), count))
    if len(pieces) < count:
        raise InputError(
            f"mixing.text gives {len(pieces)} pieces of {2 * size} words, and the study needs {count}. "
            "Add longer documents (see `unit`), or lower `mixing.words`."
        )
    return pieces


def _continuations(documents: Iterable[str], size: int) -> Iterator[Example]:
    for document in documents:
        words = document.split()
        for middle in range(size, len(words) - size + 1, 2 * size):
            prompt = " ".join(words[middle - size : middle])
            answer = " ".join(words[middle : middle + size])
            yield Example(f"Continue this text: {prompt}\nAnswer:", answer)


def _sampled_documents(model: Any, tokenizer: Any, first: int, words: int, seed: int) -> Iterator[str]:
    context = context_length(model.config) or 2**20
    length = min(context, 8 + words * 7 // 4)  # in tokens, at up to 1.75 a word
    empty_blocks = 0  # in a row
    for block in itertools.count():
        rows = sampled_block(model, first, length, [seed, 0, block])
        texts = [
            text.split(tokenizer.eos_token)[0]
            for text in tokenizer.batch_decode(rows[:, 1:].tolist(), clean_up_tokenization_spaces=False)
        ]
        # The last word may be cut off.
        long_enough = [" ".join(text.split()[:words]) for text in texts if len(text.split()) > words]
        empty_blocks = 0 if long_enough else empty_blocks + 1
        if empty_blocks == _SAMPLED_BLOCKS_WITHOUT_TEXT:
            return
        yield from long_enough
