"""Finding held-out data among the data that is trained on: the same file, or the same text under another name."""

import filecmp
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from factcurve_core.errors import InputError
from injection.config import CorpusConfig
from injection.corpus.documents import MESSAGES
from injection.corpus.files import sources_of

# Independent samples of web text share a few per cent of their long passages. A copied file shares all.
MAX_SHARED = 0.1
_SHORTEST_CHUNK = 32  # tokens; a shorter stretch can recur by chance
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)  # SplitMix64's


def check_no_shared_file(held_out: CorpusConfig, corpus: CorpusConfig, key: str, corpus_key: str) -> None:
    """Refuse a held-out file that the corpus also reads: by name, folder, glob, link or copy."""
    if held_out.field != corpus.field and MESSAGES not in (held_out.field, corpus.field):
        return  # two columns of one file may hold different text
    trained = sources_of(corpus, corpus_key)
    for source in sources_of(held_out, key):
        # Rows past the part that the corpus reads are held out. Their text is still compared.
        if held_out.start_row and (corpus.max_tokens or isinstance(source, str)):
            continue
        if isinstance(source, Path):
            twins = [path for path in trained if isinstance(path, Path) and _same_content(source, path)]
        else:
            same_part = (held_out.name, held_out.split) == (corpus.name, corpus.split)
            twins = [Path(source)] if same_part and source in trained else []
        if twins:
            alias = "" if str(twins[0]) == str(source) else f", as {twins[0]}"
            raise InputError(
                f"{key}.path: {source} is to be held out, but {corpus_key}.path reads it too{alias}. "
                f"Hold out other text, or keep it out of {corpus_key}.path, as with a narrower glob."
            )


def _same_content(one: Path, other: Path) -> bool:
    one, other = _data_file(one), _data_file(other)
    if one.suffix == ".idx":  # any two corpora of one shape have equal indexes
        return one.samefile(other)
    return one.stat().st_size > 0 and (one.samefile(other) or filecmp.cmp(one, other, shallow=False))


def _data_file(path: Path) -> Path:
    """A Megatron corpus can be named by its index."""
    data = path.with_suffix(".bin")
    return data if path.suffix == ".idx" and data.is_file() else path


def shared_text(held_out: np.ndarray, trained: Iterable[np.ndarray], eos: int) -> float:
    """Return the share of the ids `held_out` that recur in the stretches `trained`, in any order and alignment."""
    hashes, lengths = _chunks(held_out, eos)
    if not len(hashes):
        return 0.0
    distinct, numbers = np.unique(hashes, return_inverse=True)
    recurs = np.zeros(len(distinct), bool)
    for ids in trained:
        others, _ = _chunks(ids, eos)
        places = np.searchsorted(distinct, others) % len(distinct)
        recurs[places[distinct[places] == others]] = True
    return float(lengths[recurs[numbers]].sum() / lengths.sum())


def _chunks(ids: np.ndarray, eos: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and lengths of the chunks that are long, or are whole documents.

    This is content-defined chunking. A chunk ends with a document, or at one pair of ids in 64, so equal text is
    cut at the same places wherever it stands.
    """
    ids = ids.reshape(-1).astype(np.uint64)
    pairs = (ids[:-1] << np.uint64(32) | ids[1:]) * _MULTIPLIERS[0]  # (tokens - 1,)
    pairs = (pairs ^ pairs >> np.uint64(31)) * _MULTIPLIERS[1]
    ends_document = ids[1:] == eos
    ends = np.flatnonzero(ends_document | (pairs < 2**58))
    hashes, lengths = np.diff(pairs.cumsum()[ends]), np.diff(ends)
    # A chunk of one token is no document: a run of end tokens is padding.
    whole = ends_document[ends[:-1]] & ends_document[ends[1:]] & (lengths > 1)
    kept = whole | (lengths >= _SHORTEST_CHUNK)
    return hashes[kept], lengths[kept]


def check_share(share: float, key: str, corpus_key: str) -> None:
    if share > MAX_SHARED:
        raise InputError(
            f"{key} is to be held out, but {share:.0%} of it is also in {corpus_key}.path, and would be trained on. "
            "Take that text out of one of them."
        )
