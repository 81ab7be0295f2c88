"""Running the grid: every run once, each from the model's own weights."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from factcurve.studies.conventions import first_token
from factcurve.studies.folder import StudyFolder
from factcurve.studies.forgetting import data
from factcurve.studies.forgetting.config import Cell, ForgettingConfig
from factcurve.studies.forgetting.data import HeldOutAndTrain
from factcurve.studies.forgetting.u_curve import PROGRESS, UCurve
from factcurve.studies.uncertainty import standard_error
from factcurve_core.hashes import json_hash
from injection.config import ModelConfig
from injection.models import resolve_model
from injection.pretrained import choose_device, weights_hash
from injection.training.batch import Batch
from injection.training.checkpoints import CHECKPOINTS
from injection.training.engine import TorchEngine
from injection.training.hooks import Checkpointing
from injection.training.loop import Batches, train
from injection.training.mixing import RateMixture
from injection.training.regularisers import AnchoredDecay
from probes.scoring.heldout import held_out
from probes.scoring.spans import check_row_length


@dataclass(frozen=True)
class Run:
    row: dict[str, Any]  # of runs.csv
    curve: list[tuple[int, float]]  # the step, and the domain's validation loss


def open_folder(config: ForgettingConfig) -> StudyFolder:
    # A run depends on no other, so the grid may grow.
    return StudyFolder(config.out, "forgetting", config, free=["models", "grid"])


def run_grid(config: ForgettingConfig, folder: StudyFolder) -> Iterator[Run]:
    """Yield each run as it finishes. Every model's data is checked before the first."""
    prepared = [_prepare(config, model) for model in config.models]
    for model, (first, domain, pretraining) in zip(config.models, prepared, strict=True):
        yield from _ModelRuns(config, folder, model, first, domain, pretraining).runs()


def _prepare(
    config: ForgettingConfig, model: ModelConfig
) -> tuple[int, HeldOutAndTrain, HeldOutAndTrain | None]:
    """Return the token that starts a sample, the domain's rows, and the pretraining rows unless they are sampled."""
    source = resolve_model(model)
    tokenizer, architecture = source.tokenizer(), source.architecture()
    check_row_length("seq_len", config.seq_len, model.name, architecture)
    domain = data.domain_rows(config, tokenizer, architecture.vocab_size)
    pretraining = None
    if config.pretraining.source == "files":
        pretraining = data.pretraining_file_rows(config, tokenizer, architecture.vocab_size)
    data.check_held_out(config, domain, pretraining, tokenizer.eos_token_id)
    return first_token(tokenizer, config.train), domain, pretraining


def _batches(mixture: RateMixture, *sources: np.ndarray) -> Batches:
    def batch(step: int) -> Batch:
        rows = [sources[source][row] for source, row in mixture.rows(step)]
        return Batch(torch.from_numpy(np.stack(rows)))

    return batch


def prevented(rise: np.ndarray, plain: np.ndarray | None) -> dict[str, float | None]:
    """Return the share of a plain run's forgetting that a run avoids, from each held-out row's rise in both.

    Its standard error is the delta method's, which keeps the rows paired.
    """
    if plain is None or plain.mean() <= 0:
        return {"prevented": None, "prevented_se": None}
    left = float(rise.mean() / plain.mean())
    return {"prevented": 1 - left, "prevented_se": standard_error((rise - left * plain) / plain.mean())}


class _ModelRuns:
    """One model's part of the grid. The model is loaded once, and its weights are put back before each run."""

    def __init__(
        self,
        config: ForgettingConfig,
        folder: StudyFolder,
        source: ModelConfig,
        first: int,
        domain: HeldOutAndTrain,
        pretraining: HeldOutAndTrain | None,
    ) -> None:
        self.config, self.folder, self.domain = config, folder, domain
        self.label = source.name + (f"@{source.revision}" if source.revision else "")
        self.name = f"model-{json_hash(source.model_dump())[:10]}"
        self.model = resolve_model(source).load()
        folder.check({f"the weights of {self.label}": weights_hash(self.model)})
        self._start = [parameter.detach().clone() for parameter in self.model.parameters()]
        self.model.to(choose_device(config.train.device))
        self.pretraining = pretraining or data.pretraining_samples(
            config, folder, self.name, self.model, first
        )
        # The rows are a shuffle of the whole corpus, so most changes to it show in the held-out ones.
        hashes = {
            f"the held-out rows of {self.name}": data.rows_hash(domain.held_out, self.pretraining.held_out)
        }
        for cell in config.cells():
            hashes[f"the {cell.tokens} domain tokens of {self.name}"] = data.rows_hash(
                domain.train[: cell.tokens // config.seq_len]
            )
        folder.check(hashes)
        self._validation = held_out(self.model, domain.held_out)
        self._pretraining = held_out(self.model, self.pretraining.held_out)

    def runs(self) -> Iterator[Run]:
        base = self.folder.result(f"{self.name}-base", self._base)
        before = np.array(base.get("rewarmed", base["pretraining"]))  # L0 of each held-out row
        rises: dict[Cell, np.ndarray] = {}  # of each held-out row's loss
        for cell in self.config.cells():
            unit = f"{self.name}-tokens={cell.tokens}-p={cell.p}-anchor={cell.anchor}"
            result = self.folder.result(unit, partial(self._finetune, cell, unit, base))
            shutil.rmtree(self.folder.path(unit) / CHECKPOINTS, ignore_errors=True)
            (self.folder.path(unit) / PROGRESS).unlink(missing_ok=True)
            plain = rises.get(Cell(cell.tokens, 0, 0))  # which is run before the others
            rises[cell] = result["best"]["pretraining"] - before
            row = self._row(cell, base, before, result) | prevented(rises[cell], plain)
            yield Run(row, result["curve"])

    def _engine(self, steps: int, **changes: object) -> TorchEngine:
        for parameter, start in zip(self.model.parameters(), self._start, strict=True):
            parameter.detach().copy_(start)
        return TorchEngine(self.model, self.config.train.for_run(steps, self.config.seq_len, **changes))

    def _base(self) -> dict[str, Any]:
        config, pool = self.config, self.pretraining.train
        base = {"loss": self._validation.loss(), "pretraining": self._pretraining.losses().tolist()}
        steps = config.rewarm_steps
        if steps:
            rows = min(len(pool), steps * config.train.batch_size)
            mixture = RateMixture((1, rows), 1.0, config.train.batch_size, steps, config.seed)
            train(self._engine(steps), _batches(mixture, pool, pool), seed=config.seed, title="Re-warming")
            base["rewarmed"] = self._pretraining.losses().tolist()
        return base

    def _finetune(self, cell: Cell, unit: str, base: dict[str, Any]) -> dict[str, Any]:
        config = self.config
        steps = data.max_steps(config, cell)
        if cell.anchor:  # anchored AdamW decays towards the starting weights, in place of zero
            engine = self._engine(steps, weight_decay=0)
            engine.regulariser = AnchoredDecay(self.model, cell.anchor)
        else:
            engine = self._engine(steps)
        mixture = data.mixture_of(config, cell, len(self.pretraining.train))
        steps_per_epoch = engine.train.steps / config.search.max_epochs
        search = UCurve(
            engine,
            self._validation,
            self._pretraining,
            every=max(1, round(steps_per_epoch / config.search.checks_per_epoch)),
            patience=config.search.patience,
            progress=self.folder.path(unit) / PROGRESS,
            curve=[{"step": 0, "loss": base["loss"], "pretraining": base["pretraining"]}],
        )
        method = f"anchor {cell.anchor:g}" if cell.anchor else f"p {cell.p:g}"
        title = f"{self._parameters() / 1e6:.3g}M parameters, {cell.tokens:,} tokens, {method}"
        checkpoints = Checkpointing(engine, self.folder.path(unit) / CHECKPOINTS)
        batches = _batches(mixture, self.domain.train, self.pretraining.train)
        train(
            engine,
            batches,
            [search, checkpoints],
            seed=config.seed,
            start=search.resume(checkpoints),
            title=title,
        )
        if config.measure_at == "end":
            search.best["pretraining"] = self._pretraining.losses().tolist()
        return {
            "curve": [(point["step"], point["loss"]) for point in search.curve],
            "best": search.best,
            "mixed_rows": mixture.mixed_rows(search.best["step"]),
            "turned": search.turned,
        }

    def _parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def _row(
        self, cell: Cell, base: dict[str, Any], before: np.ndarray, result: dict[str, Any]
    ) -> dict[str, Any]:
        best = result["best"]
        rise = np.array(best["pretraining"]) - before
        layers = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        embeddings = sum(weight.numel() for weight in {layer.weight for layer in layers if layer is not None})
        domain_rows = best["step"] * self.config.train.batch_size - result["mixed_rows"]
        if best["step"] == 0:
            minimum = "at start"
        elif result["turned"]:
            minimum = "found"
        else:
            minimum = "not reached"
        return {
            "model": self.label,
            "params": self._parameters(),
            "non_embedding_params": self._parameters() - embeddings,
            **cell._asdict(),
            "loss": float(np.mean(best["pretraining"])),
            "base_loss": float(before.mean()),
            "forgetting": float(rise.mean()),
            "forgetting_se": standard_error(rise),
            "finetuning_loss": best["loss"],
            "base_finetuning_loss": base["loss"],
            "step": best["step"],
            "epochs": domain_rows * self.config.seq_len / cell.tokens,
            "pretraining_rows": result["mixed_rows"],
            "minimum": minimum,
            "checkpoint_loss": float(np.mean(base["pretraining"])),
        }
