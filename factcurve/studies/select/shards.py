"""Streaming a corpus in shards, and caching what is computed from each under the hash of its text."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from factcurve.studies.select.config import Text
from factcurve_core.cache import cached, holds_array
from factcurve_core.errors import InputError
from factcurve_core.files import replacing
from factcurve_core.hashes import json_hash
from fictional_knowledge import load_facts
from injection.corpus.documents import iter_documents

SHARD_CHARACTERS, SHARD_DOCUMENTS = 2**19, 4096


def documents(source: Text, setting: str) -> Iterator[str]:
    """Yield the documents that `source` names, or refuse it if there are none."""
    texts: Iterable[str]
    if source.facts:
        texts = (fact.passage for fact in load_facts(source.facts, source.split) if fact.passage)
    else:
        texts = iter_documents(
            source.path, field=source.field, split=source.split, name=source.name, unit=source.unit
        )
    long_enough = (text for text in texts if len(text) >= source.min_characters)
    text = None
    for text in islice(long_enough, source.skip, source.limit and source.skip + source.limit):
        yield text
    if text is None:
        raise InputError(
            f"{setting}: {source.facts or source.path[0]} has no document that `min_characters` "
            f"({source.min_characters}) and `skip` ({source.skip}) leave"
        )


def text_hash(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        data = text.encode(errors="replace")
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Shard:
    texts: list[str]
    digest: str


def shards(texts: Iterable[str]) -> Iterator[Shard]:
    group: list[str] = []
    size = 0
    for text in texts:
        group.append(text)
        size += len(text)
        if size >= SHARD_CHARACTERS or len(group) == SHARD_DOCUMENTS:
            yield Shard(group, text_hash(group))
            group, size = [], 0
    if group:
        yield Shard(group, text_hash(group))


@dataclass(frozen=True)
class CachedScore:
    """A function from documents to a row each. `identity` holds all else that its result depends on."""

    name: str
    identity: object
    compute: Callable[[list[str]], np.ndarray]

    def __call__(self, shard: Shard) -> np.ndarray:
        def build(path: Path) -> None:
            values = self.compute(shard.texts)
            if not np.isfinite(values).all():
                raise InputError(
                    f"{self.name}: its model gives numbers that are not finite. Check its weights."
                )
            with open(path, "wb") as file:
                np.save(file, values, allow_pickle=False)

        name = f"scores/{self.name}-{json_hash(self.identity)[:16]}/{shard.digest[:32]}.npy"
        return np.load(cached(name, build, holds_array), allow_pickle=False)


def reread(source: Text, digests: list[str]) -> Iterator[str]:
    """Yield the corpus again, checking that it still is the one that was scored."""
    expected = iter(digests)
    changed = InputError("corpus: it changed while the study ran. Start the study again in another folder.")
    for shard in shards(documents(source, "corpus")):
        if shard.digest != next(expected, None):
            raise changed
        yield from shard.texts
    if next(expected, None):
        raise changed


def write_corpora(texts: Iterable[str], chosen: Mapping[Path, np.ndarray | None]) -> None:
    """In one pass, write each file's documents as JSON Lines. None chooses all."""
    with ExitStack() as stack:
        files = []
        for path, mask in chosen.items():
            scratch = stack.enter_context(replacing(path))
            files.append((stack.enter_context(open(scratch, "w", encoding="utf-8")), mask))
        for number, text in enumerate(texts):
            wanting = [file for file, mask in files if mask is None or mask[number]]
            if wanting:
                line = json.dumps({"document": number, "text": text}) + "\n"
                for file in wanting:
                    file.write(line)
