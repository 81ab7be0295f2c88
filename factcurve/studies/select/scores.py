"""The three scores of a document, and its length in tokens."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factcurve.studies.select.config import EntropySettings, PerplexitySettings, SimilaritySettings
from factcurve.studies.select.shards import CachedScore, Shard, shards
from factcurve_core.errors import InputError, import_extra
from injection.models import resolve_model
from injection.pretrained import hub_loading, tokenizer_hash, weights_hash
from probes.scoring.forward import inference
from probes.scoring.head import text_config
from probes.scoring.heldout import SpanScorer
from probes.scoring.spans import TokenSpan, check_fit, context_length, encode, start_ids

MAX_TASK_DOCUMENTS = 2**20


def token_counts(tokenizer: Any) -> CachedScore:
    """Count as a run does, with the end-of-text token that follows each document."""
    return CachedScore(
        "tokens",
        tokenizer_hash(tokenizer),
        lambda texts: np.array([len(ids) + 1 for ids in encode(tokenizer, texts)]),
    )


def embeddings(settings: SimilaritySettings, device: torch.device) -> CachedScore:
    library = import_extra("sentence_transformers", "select")
    with hub_loading("embedding model", settings.model, None) as options:
        model = library.SentenceTransformer(settings.model, device=str(device), **options).float()

    def embed(texts: list[str]) -> np.ndarray:
        with inference(model):
            return model.encode(texts, batch_size=16, normalize_embeddings=True, show_progress_bar=False)

    prompt = model.prompts.get(model.default_prompt_name)
    identity = [
        weights_hash(model),
        model.tokenizer.get_vocab(),
        model.max_seq_length,
        prompt,
        repr(list(model)[1:]),
    ]
    return CachedScore("embedding", identity, embed)


def similarity(embed: CachedScore, task: Iterable[str], to: str) -> Callable[[Shard], np.ndarray]:
    """The cosine to the task's centroid, or to its nearest document. Embeddings are cached, so any task is quick."""
    parts = map(embed, shards(task))
    if to == "centroid":
        total = np.sum([part.sum(0, dtype=np.float64) for part in parts], 0)
        targets = [(total / np.linalg.norm(total))[None]]
    else:
        targets = []
        for part in parts:
            targets.append(part)
            if sum(map(len, targets)) > MAX_TASK_DOCUMENTS:
                raise InputError(
                    f"task: `to: nearest` takes up to {MAX_TASK_DOCUMENTS:,} documents. Set `limit`."
                )

    def score(shard: Shard) -> np.ndarray:
        vectors = embed(shard)  # (documents, width), each of length 1
        return np.max([(vectors @ part.T).max(1) for part in targets], 0)

    return score


def perplexity(settings: PerplexitySettings, device: torch.device) -> CachedScore:
    """Of a document's first tokens, after a start token, so that even one token has a perplexity."""
    source = resolve_model(settings.model)
    tokenizer = source.tokenizer()
    model = source.load().to(device)
    start, architecture = start_ids(tokenizer, True), text_config(model)
    context = context_length(architecture)
    length = min(settings.max_tokens, context + 1 - len(start)) if context else settings.max_tokens

    def measure(texts: list[str]) -> np.ndarray:
        rows = (ids[:length] or [tokenizer.eos_token_id] for ids in encode(tokenizer, texts))
        spans = [TokenSpan((*start, *ids), len(start)) for ids in rows]
        check_fit(spans, ["perplexity: a document"] * len(spans), architecture)
        return np.exp(SpanScorer(model, spans).losses())

    return CachedScore("perplexity", [weights_hash(model), tokenizer_hash(tokenizer), start, length], measure)


def tag_entropy(tags: Iterable[str]) -> float:
    """Return the entropy of the tags' frequencies, in bits."""
    counts = np.array(list(Counter(tags).values()), np.float64)
    return float((counts * np.log2(counts.sum() / counts)).sum() / max(1, counts.sum()))


def entropy(settings: EntropySettings) -> CachedScore:
    spacy = import_extra("spacy", "select")
    if not Path(settings.model).is_dir() and not spacy.util.is_package(settings.model):
        raise InputError(
            f"entropy.model: the spaCy pipeline '{settings.model}' is not installed, and is no folder. "
            "For English, run: python -m spacy download en_core_web_sm"
        )
    try:
        pipeline = spacy.load(settings.model, exclude=["parser", "ner", "lemmatizer", "senter"])
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(
            f"entropy.model: cannot load the spaCy pipeline {settings.model}: {error}"
        ) from error
    attribute = "pos_" if settings.tags == "universal" else "tag_"
    if not any(getattr(token, attribute) for token in pipeline("This is one short sentence.")):
        raise InputError(f"entropy.model: {settings.model} gives no {settings.tags} part-of-speech tags")

    def measure(texts: list[str]) -> np.ndarray:
        tagged = pipeline.pipe((text[: settings.max_characters] for text in texts), batch_size=16)
        return np.array([tag_entropy(getattr(t, attribute) for t in doc if not t.is_space) for doc in tagged])

    weights = hashlib.sha256(pipeline.to_bytes(exclude=["vocab", "tokenizer", "meta.json"])).hexdigest()
    return CachedScore("entropy", [weights, spacy.__version__, attribute, settings.max_characters], measure)
