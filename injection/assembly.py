"""Putting a planned run together: its model, corpus, engine and batches."""

from dataclasses import dataclass
from typing import Any

import torch

from injection import evaluation
from injection.corpus.files import Corpus
from injection.corpus.sampled import SampledCorpus, first_token_of_rows
from injection.models import resolve_model
from injection.plan import Plan
from injection.pretrained import weights_hash
from injection.training.batch import Batch
from injection.training.engine import OptimizerState, TorchEngine
from injection.training.launch import make_engine
from injection.training.loop import own_rows, warm_moments
from probes.log.notices import Notice


@dataclass
class Assembly:
    plan: Plan
    engine: TorchEngine
    corpus: Corpus
    held_out: Batch | None  # the rows of `eval`
    hashes: dict[str, str]  # of the starting weights, the corpus and the held-out rows
    moments: str  # where Adam's first moments come from: imported, warmed or zero
    notices: list[Notice]  # the warnings for the log: the plan's, and those of a sampled corpus
    _imported: OptimizerState | None

    def batch(self, step: int) -> Batch:
        """Return this rank's rows, with the step's passages in them."""
        splicer = self.plan.splicer
        rows = own_rows(splicer.batch_size)
        batch = splicer.splice_batch(self.corpus.read(step, rows), step, rows.start)
        if self.plan.config.train.loss_denominator == "tokens":  # which counts the padding too
            return batch
        return batch.trimmed()

    def prepare_optimizer(self, saved: OptimizerState | None = None) -> None:
        """Load a checkpoint, or else give Adam the moments that a run starts with."""
        state = saved or self._imported
        if state:
            self.engine.restore(state)
        else:
            warm_moments(self.engine, self.batch, self.plan.config.seed)
        self._imported = None


def assemble(plan: Plan, device: torch.device, model: Any = None, weights: str | None = None) -> Assembly:
    """A caller that has loaded the model and hashed its `weights` can pass both."""
    config, tokenizer = plan.config, plan.splicer.tokenizer
    source = resolve_model(config.model)
    if model is None:
        model = source.load()
    weights = weights or weights_hash(model)
    first_token = first_token_of_rows(config, tokenizer)
    corpus = plan.corpus or SampledCorpus(config, model.to(device), weights, first_token)
    notices = plan.notices
    if isinstance(corpus, SampledCorpus):
        notices = notices + corpus.warnings
    hashes = {"weights": weights, "corpus": corpus.fingerprint}
    held_out = plan.held_out
    if config.eval and held_out is None:
        held_out = evaluation.sampled_rows(config, model.to(device), weights, first_token)
    if held_out is not None:
        hashes["eval"] = evaluation.rows_hash(held_out)
    imported, no_decay = source.pretraining_state()
    if imported:
        moments = "imported"
    elif config.train.warm_moments:
        moments = "warmed"
    else:
        moments = "zero"
    engine = make_engine(config, model, device, no_decay)
    return Assembly(plan, engine, corpus, held_out, hashes, moments, notices, imported)
