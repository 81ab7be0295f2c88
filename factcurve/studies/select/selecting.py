"""Scoring the corpus and writing the selections. Text is held a shard at a time, and numbers for all of it."""

import csv
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from factcurve.studies.folder import StudyFolder
from factcurve.studies.select import scores
from factcurve.studies.select.choosing import combined, fill, order_of
from factcurve.studies.select.config import SelectConfig
from factcurve.studies.select.shards import Shard, documents, reread, shards, text_hash, write_corpora
from factcurve_core.errors import InputError
from factcurve_core.files import replacing
from factcurve_core.hashes import json_hash
from factcurve_core.progress import Bar
from injection.pretrained import choose_device

SELECTIONS, SCORES_FILE = "selections", "scores.csv"


@dataclass(frozen=True)
class Survey:
    """What one pass over the corpus shows, before any model runs."""

    digests: list[str]  # of the shards
    tokens: np.ndarray  # (documents,)
    budget: int
    texts_in_corpus: set[str]  # of those that were looked for


@dataclass(frozen=True)
class Outcome:
    survey: Survey
    scores: dict[str, np.ndarray]
    orders: dict[str, np.ndarray]  # the documents as a selection takes them, by its label
    chosen: dict[str, np.ndarray]  # a mask of those within the budget
    paths: dict[str, Path]


def open_folder(config: SelectConfig) -> StudyFolder:
    # Trained models are known by their text and settings, so selections may come and go.
    return StudyFolder(config.out, "select", config, free=["selections", "evaluate"])


def survey_corpus(config: SelectConfig, tokenizer: Any, look_for: Collection[str] = ()) -> Survey:
    """Read the whole corpus, so that a bad line is found before the slow scoring."""
    count, wanted = scores.token_counts(tokenizer), set(look_for)
    digests, counts, in_corpus = [], [], set()
    for shard in shards(documents(config.corpus, "corpus")):
        digests.append(shard.digest)
        counts.append(count(shard))
        in_corpus |= wanted.intersection(shard.texts)
    tokens = np.concatenate(counts)
    return Survey(digests, tokens, in_tokens(config.budget, int(tokens.sum()), "budget"), in_corpus)


def in_tokens(budget: float, corpus_tokens: int, setting: str) -> int:
    tokens = math.ceil(budget * corpus_tokens) if budget <= 1 else int(budget)
    if tokens > corpus_tokens:
        raise InputError(f"{setting} is {tokens:,} tokens, but the corpus has only {corpus_tokens:,}")
    return tokens


def select(config: SelectConfig, folder: StudyFolder, survey: Survey) -> Outcome:
    task = config.task and text_hash(documents(config.task, "task"))
    folder.check({"the corpus's text": json_hash(survey.digests), "the task's text": task})
    scorers = _scorers(config)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in scorers}
    done = 0
    with Bar("Scoring documents", len(survey.tokens)) as bar:
        for shard in shards(reread(config.corpus, survey.digests)):
            for name, score in scorers.items():
                parts[name].append(score(shard))
            done += len(shard.texts)
            bar.update(done)
    # Each is (documents,).
    by_score = {name: np.concatenate(values).astype(np.float64) for name, values in parts.items()}
    if any(selection.score == "combined" for selection in config.selections):
        by_score["combined"] = combined([by_score[name] for name in dict.fromkeys(config.combine)])
    orders = {}
    for selection in config.selections:
        # Seeded by what it does, so that a selection is the same whatever its name and its neighbours.
        seed = int(json_hash(selection.model_dump(exclude={"name"}))[:8], 16)
        rng = np.random.default_rng([config.seed, seed])
        orders[selection.label] = order_of(by_score[selection.score], selection, rng)
    chosen = {label: fill(order, survey.tokens, survey.budget) for label, order in orders.items()}
    paths = {label: config.out / SELECTIONS / f"{label}.jsonl" for label in chosen}
    write_corpora(
        reread(config.corpus, survey.digests), {paths[label]: mask for label, mask in chosen.items()}
    )
    outcome = Outcome(survey, by_score, orders, chosen, paths)
    _write_scores(config.out / SCORES_FILE, outcome)
    return outcome


def _scorers(config: SelectConfig) -> dict[str, Callable[[Shard], np.ndarray]]:
    device = choose_device(config.device)
    scorers: dict[str, Callable[[Shard], np.ndarray]] = {}
    if "entropy" in config.scores:  # first, so that a missing tagger is named before the task is embedded
        scorers["entropy"] = scores.entropy(config.entropy)
    if "perplexity" in config.scores:
        scorers["perplexity"] = scores.perplexity(config.perplexity, device)
    if "similarity" in config.scores:
        assert config.task
        embed = scores.embeddings(config.similarity, device)
        scorers["similarity"] = scores.similarity(embed, documents(config.task, "task"), config.similarity.to)
    return {name: scorers[name] for name in config.scores}


def _write_scores(path: Path, outcome: Outcome) -> None:
    columns = {"tokens": outcome.survey.tokens} | outcome.scores
    columns |= {f"in_{label}": mask.view(np.uint8) for label, mask in outcome.chosen.items()}
    with replacing(path) as scratch, open(scratch, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["document", *columns])
        writer.writerows(zip(range(len(outcome.survey.tokens)), *columns.values(), strict=True))
