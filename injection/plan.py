"""Everything about a run that can be worked out and checked without its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factcurve_core.errors import InputError
from factcurve_core.settings import validate
from fictional_knowledge import check_facts
from fictional_knowledge.schema import Probe, list_probes
from injection.branching import (
    check_branch,
    corpus_stretches,
    most_passes,
    parents_injections,
    with_corpus_position,
)
from injection.config import RunConfig
from injection.corpus.files import FileCorpus
from injection.costs import Costs, estimate_costs, repeated_corpus_warning
from injection.evaluation import check_held_out, check_unseen_by, file_rows
from injection.folder import LOG, earlier_folder, stored_meta
from injection.models import resolve_model
from injection.schedule import format_numbers
from injection.splicer import Splicer, run_splicer
from injection.training.auxiliary import convention_warnings
from injection.training.batch import Batch
from probes.design_checks import choice_warnings, file_order_warning
from probes.foils import choose_foils
from probes.log.notices import Notice
from probes.log.store import StoredLog
from probes.log.types import Arm, Injection
from probes.scoring.spans import TokenSpan, check_fit, check_row_length, start_ids
from probes.scoring.texts import ProbeTexts, start_token_warning, text_warnings, tokenise_probes


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    splicer: Splicer
    corpus: FileCorpus | None  # None where the corpus is sampled from the weights
    scored_facts: list[int]
    probes: int
    warnings: list[str]  # those that bear on the results are Notices
    injections: list[Injection]  # as the log will list them: in a branch, the parent's come first
    costs: Costs
    corpus_stretches: list[dict[str, Any]]
    held_out: Batch | None  # the rows of `eval`, unless they are sampled from the weights

    @property
    def notices(self) -> list[Notice]:
        """The warnings that the log keeps."""
        return [warning for warning in self.warnings if isinstance(warning, Notice)]

    def scored_steps(self) -> np.ndarray:
        """Return the steps of the log's rows."""
        periodic, others = _scored_steps(self.config, self.injections)
        return np.union1d(np.arange(0, periodic.stop, periodic.step), others).astype(np.int64)

    def batch(self, step: int) -> torch.Tensor:
        """Return the ids of a step's global batch, exactly as training will see them."""
        return self.masked_batch(step).tokens

    def masked_batch(self, step: int) -> Batch:
        """As `batch`, with the loss mask that a corpus has if it is `masked`."""
        train, first = self.config.train, self.config.branch_step
        if not first <= step < train.steps:
            raise InputError(f"there is no step {step}: the run trains on steps {first} to {train.steps - 1}")
        if self.corpus is None:
            raise InputError(
                "the corpus is sampled from the model, so its rows exist only once a run has begun"
            )
        return self.splicer.splice_batch(self.corpus.read(step, range(train.batch_size)), step)


def make_plan(config: RunConfig, ranks: int | None = None, *, size_model: bool = True) -> Plan:
    """Check the facts, schedule, tokenizer and corpus against each other, cheapest first.

    `ranks` is the number of processes to reckon the memory for; by default the launcher's, or one a GPU.
    Without `size_model`, the costs leave out the model, whose classes take seconds to import.
    """
    facts = config.facts.load()
    source = resolve_model(config.model)
    tokenizer = source.tokenizer()
    splicer = run_splicer(config, facts, tokenizer)
    check_branch(config, splicer)
    architecture = source.architecture()
    check_row_length("train.seq_len", config.train.seq_len, config.model.name, architecture)

    # The probes, their foils and the passages must all fit the model.
    scored = _scored_facts(config, splicer)
    probes = [probe for probe in list_probes(facts) if probe.fact in scored]
    foils = _foils(config, probes, splicer.arms)
    prefix = start_ids(tokenizer, config.probe.start_token)
    texts = tokenise_probes(tokenizer, facts, probes, prefix, config.probe.joint, foils, architecture)
    shown = {(injection.fact, injection.variant): injection for injection in splicer.injections}.values()
    passages = [TokenSpan(tuple(splicer.token_ids(injection)), 1) for injection in shown]
    check_fit(passages, [f"the passage of fact {injection.fact}" for injection in shown], architecture)

    # Opening the corpus may tokenise it, so it comes after the quick checks.
    held_out = file_rows(config, tokenizer, architecture.vocab_size)
    config = with_corpus_position(config, tokenizer, architecture.vocab_size)
    _check_parents_corpus(config, tokenizer, architecture.vocab_size)
    corpus, corpus_warnings = None, []
    if config.corpus.source == "files":
        corpus = FileCorpus(config, tokenizer, architecture.vocab_size)
        corpus_warnings.append(corpus.warning(tokenizer))
        if held_out is not None:
            corpus_warnings.append(check_held_out(config, held_out, corpus, tokenizer.eos_token_id))

    injections = parents_injections(config) + [i for i in splicer.injections if i.step >= config.branch_step]
    periodic, others = _scored_steps(config, injections)
    rows = len(periodic) + len(others)
    # Besides its scores, the log keeps about 40 bytes of each update and each injection.
    log_size = rows * _row_bytes(config, texts, len(scored)) + 40 * (config.train.steps + len(injections))
    stretches = corpus_stretches(config, corpus)
    passes = most_passes(stretches, config.train.steps)
    sized = architecture if size_model else None
    costs = estimate_costs(config, sized, log_size, passes if corpus else None, ranks)

    possible_warnings = [
        *text_warnings(texts, splicer.arms),
        *_design_warnings(config, splicer, scored),
        *choice_warnings(facts, probes, splicer.arms, injections),
        file_order_warning(splicer.arms, injections) if splicer.file_order else None,
        start_token_warning(
            prefix, splicer.start, "Give a new run one train.start_token and probe.start_token."
        ),
        _precision_warning(config),
        *corpus_warnings,
        *convention_warnings(architecture),
        *source.pretraining_notices(config),
        *costs.warnings,
        repeated_corpus_warning(passes),
    ]
    warnings = [warning for warning in possible_warnings if warning]
    return Plan(
        config, splicer, corpus, sorted(scored), len(probes), warnings, injections, costs, stretches, held_out
    )


def _scored_facts(config: RunConfig, splicer: Splicer) -> set[int]:
    if config.probe.facts == "all":
        return set(range(len(splicer.facts)))
    scheduled = {fact for arm in config.schedule for fact in arm.facts}
    watched = {fact for arm in splicer.arms if arm.regime == "watch" for fact in arm.facts}
    return scheduled | watched


def _check_parents_corpus(config: RunConfig, tokenizer: Any, vocabulary: int) -> None:
    """Check a new branch against the corpus that its parent was trained on."""
    if not config.branch or (config.out / LOG).exists():
        return
    meta = stored_meta(config.branch.run)
    parent = validate(RunConfig, meta["config"], str(config.branch.run), Path())
    if config.eval:
        check_unseen_by(parent, config)
    if config.corpus.source == "model" or config.corpus.first_step < config.branch.step:
        return
    # The branch is about to start a corpus anew. If it names the parent's, it means the parent's rows.
    reading = {"path", "field", "split", "name", "unit"}
    if config.corpus.model_dump(include=reading) != parent.corpus.model_dump(include=reading):
        return
    train = parent.train.model_copy(update={"start_token": config.train.start_token})
    now = FileCorpus(parent.model_copy(update={"train": train}), tokenizer, vocabulary)
    if now.fingerprint != meta["hashes"]["corpus"]:
        raise InputError(
            f"corpus.path no longer gives the rows that {config.branch.run} was trained on. The files have changed, "
            "or that run read a file's header as tokens. Restore the files, or give the branch a corpus of its own."
        )


def _foils(config: RunConfig, probes: Sequence[Probe], arms: Sequence[Arm]) -> np.ndarray:
    """Return the foils that the run will score. A log that exists, or a branch's parent, has drawn them already."""
    path = earlier_folder(config) / LOG
    if path.is_file():
        with StoredLog(path) as log:
            stored = log.read("probes/foils")
        if stored.shape == (len(probes), config.probe.foils):  # any other is refused when the run begins
            return stored
    return choose_foils(probes, arms, config.probe.foils, config.seed)


def _scored_steps(config: RunConfig, injections: list[Injection]) -> tuple[range, list[int]]:
    """Return the steps that `probe.every` scores, and the others."""
    steps, every = config.train.steps, config.probe.every
    extra = {steps}  # the last step is always scored
    if config.probe.around_injections:
        for injection in injections:
            extra.update((injection.step, injection.step + 1))
    replies = config.probe.replies
    if replies and replies.every % every:  # a step with replies is scored too
        extra.update(range(0, steps, replies.every))
    return range(0, steps + 1, every), [step for step in extra if step % every]


def _row_bytes(config: RunConfig, texts: ProbeTexts, facts: int) -> int:
    """Return the size of one scored step in the log, whose scores all take four bytes."""
    probe = config.probe
    values = texts.values_per_row(probe.top_k)
    if probe.sentences:
        values += len(texts.probes)
    if probe.passages:
        values += facts
    return 8 + 4 * values  # the step's own number takes eight


def _precision_warning(config: RunConfig) -> Notice | None:
    if config.probe.precision == "float32":
        return None
    return Notice(
        "scoring-precision", "The probes are scored in bf16. Small gains can be lost in the rounding."
    )


def _design_warnings(config: RunConfig, splicer: Splicer, scored: set[int]) -> list[str]:
    warnings: list[str] = []
    flaws = len(check_facts(splicer.facts, scored))
    if flaws:
        text = f"The scored facts have {flaws} flaws; `factcurve facts check` lists them."
        warnings.append(Notice("flawed-facts", text))
    unprobed = sorted(scored - {probe.fact for probe in list_probes(splicer.facts)})
    if unprobed:
        text = f"These facts have no probes, so nothing is measured for them: {format_numbers(unprobed)}."
        warnings.append(Notice("unprobed-facts", text))
    controls = {fact for arm in splicer.arms if arm.regime == "control" for fact in arm.facts} & scored
    if not controls:
        # Not for the log: the analysis counts the controls itself.
        warnings.append(
            "No fact is a control, so drift and noise cannot be told from learning. Add a control arm."
        )
    elif config.assign == "random" and not any(arm.regime == "control" for arm in config.schedule):
        text = (
            "`assign: random` deals only the facts that the schedule names, so the controls are the same at every "
            "seed, and may differ from the other facts. List them as a control arm, and they are dealt too."
        )
        warnings.append(Notice("controls-not-dealt", text))
    if splicer.left_out:
        text = (
            f"{splicer.left_out} scheduled injections come after the run's {config.train.steps} steps, and will "
            "not happen unless train.steps is raised."
        )
        warnings.append(Notice("injections-left-out", text))
    return warnings
