"""Going on from another run's checkpoint: its data position, its history, and what a branch may not change."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.hub import is_hub_id
from factcurve_core.resuming import changed_values
from factcurve_core.settings import validate
from injection.config import RunConfig
from injection.corpus.files import FileCorpus
from injection.folder import LOG, earlier_folder, stored_meta
from injection.schedule import NEVER_INJECTED
from injection.splicer import Splicer
from injection.training.checkpoints import CHECKPOINTS, checkpoint_steps
from probes.log.store import StoredLog
from probes.log.types import Injection

_POSITION = ("first_step", "epoch", "start_step", "start_row")
_SAME_AS_PARENT = ("facts", "tokenizer", "model", "eval", "train.seq_len", "train.start_step", "probe.")


def history(config: RunConfig) -> list[Injection]:
    """Return the injections that were made before a branch began."""
    if not config.branch:
        return []
    with StoredLog(earlier_folder(config) / LOG) as log:
        return [injection for injection in log.injections() if injection.step < config.branch.step]


def positioned(config: RunConfig, tokenizer: Any, vocabulary: int) -> RunConfig:
    """Return `config` with a branch's place in its corpus: the parent's corpus goes on, and another one begins."""
    if not config.branch:
        return config
    step, meta = config.branch.step, stored_meta(earlier_folder(config))
    earlier = validate(RunConfig, meta["config"], str(earlier_folder(config)), Path())
    # If the earlier run was a branch that moved in the corpus, the config as the user wrote it does not say so.
    moved = earlier.corpus.model_dump(include=set(_POSITION)) if earlier.corpus.first_step else {}
    if any(map(is_hub_id, config.corpus.path)) and config.corpus.path == earlier.corpus.path:
        # By default a run takes as much of a hub dataset as it needs, and another amount is shuffled otherwise.
        taken = (
            (earlier.train.steps - earlier.corpus.first_step)
            * earlier.train.batch_size
            * earlier.train.seq_len
        )
        config = _with_corpus(
            config, max_tokens=config.corpus.max_tokens or earlier.corpus.max_tokens or taken
        )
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
    if not same:
        return _with_corpus(config, first_step=step)
    if size == config.train.batch_size:
        return continued
    return _with_corpus(config, first_step=step, start_step=None, **position)


def _with_corpus(config: RunConfig, **changes: Any) -> RunConfig:
    return config.model_copy(update={"corpus": config.corpus.model_copy(update=changes)})


def corpus_stretches(config: RunConfig, corpus: FileCorpus | None) -> list[dict[str, Any]]:
    """Return from which step each corpus is read, and how fast. A branch may change its corpus or its batch."""
    step = config.corpus.first_step
    earlier = stored_meta(earlier_folder(config)).get("corpus_stretches", [])
    own: dict[str, Any] = {"step": step, "content": None, "passes_per_step": 0.0}  # sampled rows never repeat
    if corpus:
        own = {"step": step, "content": corpus.content, "passes_per_step": corpus.passes_per_step}
    return [*(stretch for stretch in earlier if stretch["step"] < step), own]


def most_passes(stretches: Sequence[Mapping[str, Any]], steps: int) -> float:
    """Return the most passes that a run of so many `steps` makes over any one of its corpora."""
    passes = defaultdict[str | None, float](float)
    ends = [*(stretch["step"] for stretch in stretches[1:]), steps]
    for stretch, end in zip(stretches, ends, strict=True):
        passes[stretch["content"]] += (end - stretch["step"]) * stretch["passes_per_step"]
    return max(passes.values())


def check_branch(config: RunConfig, splicer: Splicer) -> None:
    """Refuse a schedule that contradicts what has happened, or a step that the parent has no checkpoint of."""
    if not (branch := config.branch):
        return
    if not checkpoint_steps(config.out / CHECKPOINTS) and branch.step not in (
        kept := checkpoint_steps(branch.run / CHECKPOINTS)
    ):
        raise InputError(
            f"branch.step: {branch.run} has no checkpoint at step {branch.step}"
            + (f", only at {', '.join(map(str, kept))}" if kept else "")
            + ". A parent keeps more with train.checkpoint_every and train.keep_checkpoints."
        )
    made = Counter((i.step, i.fact, i.variant) for i in history(config))
    if (
        extra := Counter((i.step, i.fact, i.variant) for i in splicer.injections if i.step < branch.step)
        - made
    ):
        step, fact, _ = min(extra)
        raise InputError(
            f"schedule: it shows fact {fact} at step {step} in a way that {branch.run} did not. A branch can change "
            f"only what comes from step {branch.step} on."
        )
    shown = {fact for arm in splicer.arms if arm.regime not in NEVER_INJECTED for fact in arm.facts}
    if spoiled := {fact for _, fact, _ in made} - shown:
        raise InputError(
            f"schedule: fact {min(spoiled)} was injected before step {branch.step}, so it must stay in an arm that "
            "is injected. To show it no more, end that arm's encounters there."
        )


def check_like_parent(config: RunConfig, identity: Mapping[str, Any]) -> None:
    """Refuse a branch whose scores would not continue those of its parent."""
    assert config.branch
    with StoredLog(config.branch.run / LOG) as log:
        stored, updates = log.meta["identity"], log.updates
    if updates < config.branch.step:
        raise InputError(
            f"branch.step: the log of {config.branch.run} ends at step {updates}. Is its journal missing?"
        )
    if changes := changed_values(
        stored, {k: v for k, v in identity.items() if k.startswith(_SAME_AS_PARENT)}
    ):
        raise InputError(
            f"a branch goes on with its parent's log, so this must be as in {config.branch.run}: {', '.join(changes)}"
        )


def branch_meta(config: RunConfig) -> dict[str, Any]:
    """Return what a new branch's log records of its origin."""
    assert config.branch
    step, parent = config.branch.step, stored_meta(config.branch.run)
    sizes = [
        change
        for change in parent.get("tokens_per_step_changes") or [[0, parent["tokens_per_step"]]]
        if change[0] < step
    ]
    if (size := config.train.batch_size * config.train.seq_len) != sizes[-1][1]:
        sizes.append([step, size])
    return {
        "branch": config.branch.model_dump(mode="json"),
        "tokens_per_step_changes": sizes if len(sizes) > 1 else None,
    }
