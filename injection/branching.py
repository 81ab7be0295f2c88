"""Going on from another run's checkpoint: its data position, its history, and what a branch may not change."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.hub import is_hub_id
from factcurve_core.settings import validate
from injection.config import RunConfig
from injection.corpus.files import FileCorpus
from injection.folder import CHECKPOINTS, LOG, checkpoint_steps, earlier_folder, stored_meta
from injection.splicer import Splicer
from injection.training.checkpoints import checkpoint_fingerprint
from probes.log.store import StoredLog
from probes.log.types import Injection, regime_named

logger = logging.getLogger("factcurve")
_POSITION = ("first_step", "epoch", "start_step", "start_row")


def parents_injections(config: RunConfig) -> list[Injection]:
    """Return the injections that were made before a branch began."""
    if not config.branch:
        return []
    with StoredLog(earlier_folder(config) / LOG) as log:
        return [injection for injection in log.injections() if injection.step < config.branch.step]


def with_corpus_position(config: RunConfig, tokenizer: Any, vocabulary: int) -> RunConfig:
    """Return `config` with a branch's place in its corpus: the parent's corpus goes on, and another one begins."""
    if not config.branch:
        return config
    step, meta = config.branch.step, stored_meta(earlier_folder(config))
    earlier = validate(RunConfig, meta["config"], str(earlier_folder(config)), Path())
    # If the earlier run was a branch that moved in the corpus, the config as the user wrote it does not say so.
    moved = earlier.corpus.model_dump(include=set(_POSITION)) if earlier.corpus.first_step else {}
    if any(map(is_hub_id, config.corpus.path)) and config.corpus.path == earlier.corpus.path:
        # By default a run takes as much of a hub dataset as it needs, and another amount is shuffled otherwise.
        steps = earlier.train.steps - earlier.corpus.first_step
        taken = steps * earlier.train.batch_size * earlier.train.seq_len
        max_tokens = config.corpus.max_tokens or earlier.corpus.max_tokens or taken
        config = _with_corpus(config, max_tokens=max_tokens)
    continued = _with_corpus(config, **moved)
    if earlier_folder(config) == config.out:
        return continued
    size = earlier.train.batch_size
    if config.corpus.source == "model":
        same = (earlier.corpus.source, earlier.corpus_seed) == ("model", config.corpus_seed)
        same &= (continued.corpus.start_row or 0) == (earlier.corpus.start_row or 0)
        position = {"start_row": (earlier.corpus.start_row or 0) + (step - earlier.corpus.first_step) * size}
    else:
        as_parent = _with_corpus(continued, repeat=True).model_copy(update={"train": earlier.train})
        corpus = FileCorpus(as_parent, tokenizer, vocabulary)
        same = corpus.fingerprint == meta["hashes"]["corpus"]
        position = dict(zip(("epoch", "start_row"), corpus.position(step), strict=True))
    if not same:  # another corpus, which the branch reads from its start
        return _with_corpus(config, first_step=step)
    if size == config.train.batch_size:
        return continued
    # With another batch size, the step no longer gives the row, so the position is written out.
    return _with_corpus(config, first_step=step, start_step=None, **position)


def _with_corpus(config: RunConfig, **changes: Any) -> RunConfig:
    return config.model_copy(update={"corpus": config.corpus.model_copy(update=changes)})


def corpus_stretches(config: RunConfig, corpus: FileCorpus | None) -> list[dict[str, Any]]:
    """Return from which step each corpus is read, and how fast. A branch may change its corpus or its batch."""
    step = config.corpus.first_step
    earlier = stored_meta(earlier_folder(config)).get("corpus_stretches", [])
    stretches = [stretch for stretch in earlier if stretch["step"] < step]
    if corpus:
        stretches.append({"step": step, "content": corpus.content, "passes_per_step": corpus.passes_per_step})
    else:  # sampled rows never repeat
        stretches.append({"step": step, "content": None, "passes_per_step": 0.0})
    return stretches


def most_passes(stretches: Sequence[Mapping[str, Any]], steps: int) -> float:
    """Return the most passes that a run of so many `steps` makes over any one of its corpora."""
    passes = defaultdict[str | None, float](float)
    ends = [*(stretch["step"] for stretch in stretches[1:]), steps]
    for stretch, end in zip(stretches, ends, strict=True):
        passes[stretch["content"]] += (end - stretch["step"]) * stretch["passes_per_step"]
    return max(passes.values())


def check_branch(config: RunConfig, splicer: Splicer) -> None:
    """Refuse a parent that cannot be gone on from, or a schedule that contradicts what has happened."""
    branch = config.branch
    if not branch:
        return
    kept = checkpoint_steps(branch.run / CHECKPOINTS)
    if not checkpoint_steps(config.out / CHECKPOINTS) and branch.step not in kept:
        others = f", only at {', '.join(map(str, kept))}" if kept else ""
        raise InputError(
            f"branch.step: {branch.run} has no checkpoint at step {branch.step}{others}. "
            "A parent keeps more with train.checkpoint_every and train.keep_checkpoints."
        )
    if (config.out / LOG).exists():
        _check_same_parent(config.out, branch.run)
    else:
        with StoredLog(branch.run / LOG) as log:
            if log.updates < branch.step:
                raise InputError(
                    f"branch.step: the log of {branch.run} ends at step {log.updates}. Is its journal missing?"
                )
    _check_schedule(config, splicer)


def _check_same_parent(out: Path, parent: Path) -> None:
    """A branch that has begun knows its parent by what that trained, so the parent may be moved or extended."""
    meta = stored_meta(out)
    if not meta.get("branch"):
        raise InputError(f"out: {out} holds a run that is no branch. Choose another folder.")
    origin, step = meta["branch"]["run"], meta["branch"]["step"]
    same = True
    if (parent / LOG).exists():
        same = _same_beginning(out / LOG, parent / LOG, step)
    elif parent != Path(origin):
        logger.warning(
            f"branch.run: {parent} holds no run. {out} goes on as the branch of {origin} that it is."
        )
    if meta.get("parent_checkpoint") and step in checkpoint_steps(parent / CHECKPOINTS):
        same &= checkpoint_fingerprint(parent / CHECKPOINTS, step) == meta["parent_checkpoint"]
    if not same:
        raise InputError(
            f"branch.run: {out} branched off another run than the one that is now in {parent}. It began from what "
            f"{origin} held then, at step {step}. To branch off the present run, choose another `out`. To go on "
            "with this branch, name its own parent, or a path with no run if that is gone."
        )


def _same_beginning(first: Path, second: Path, step: int) -> bool:
    """Whether two logs made the same updates up to `step`, to the bit."""
    with StoredLog(first) as one, StoredLog(second) as other:
        return all(
            np.array_equal(one.read(name)[:step], other.read(name)[:step], equal_nan=True)
            for name in ("train/loss", "train/lr", "train/grad_norm")
        )


def _check_schedule(config: RunConfig, splicer: Splicer) -> None:
    assert config.branch
    parent, first = config.branch.run, config.branch.step
    made = Counter((i.step, i.fact, i.variant) for i in parents_injections(config))
    extra = Counter((i.step, i.fact, i.variant) for i in splicer.injections if i.step < first) - made
    if extra:
        step, fact, _ = min(extra)
        raise InputError(
            f"schedule: it shows fact {fact} at step {step} in a way that {parent} did not. A branch can change "
            f"only what comes from step {first} on."
        )
    taught = {fact for arm in splicer.arms if regime_named(arm.regime).taught for fact in arm.facts}
    spoiled = {fact for _, fact, _ in made} - taught
    if spoiled:
        raise InputError(
            f"schedule: fact {min(spoiled)} was injected before step {first}, so it must stay in an arm that is "
            "injected or `trained`. To show it no more, end that arm's encounters there."
        )
    with StoredLog(earlier_folder(config) / LOG) as log:
        spoiled = {fact for arm in log.arms if arm.regime == "trained" for fact in arm.facts} - taught
    if spoiled:
        raise InputError(
            f"schedule: fact {min(spoiled)} has been `trained` already, so it must stay in an arm that is "
            "injected or `trained`."
        )


def branch_meta(config: RunConfig) -> dict[str, Any]:
    """Return what a new branch's log records of its origin."""
    assert config.branch
    step, parent = config.branch.step, stored_meta(config.branch.run)
    # Each is [first step, tokens per step]. A branch with another batch size adds one.
    parents_sizes = parent.get("tokens_per_step_changes") or [[0, parent["tokens_per_step"]]]
    sizes = [change for change in parents_sizes if change[0] < step]
    size = config.train.batch_size * config.train.seq_len
    if size != sizes[-1][1]:
        sizes.append([step, size])
    return {
        "branch": config.branch.model_dump(mode="json"),
        "parent_checkpoint": checkpoint_fingerprint(config.branch.run / CHECKPOINTS, step),
        "tokens_per_step_changes": sizes if len(sizes) > 1 else None,
    }
