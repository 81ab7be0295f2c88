"""Training on each selection and baseline, and measuring the loss on held-out text."""

import shutil
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from analysis.report.types import Row
from factcurve.studies.folder import StudyFolder
from factcurve.studies.select.choosing import fill
from factcurve.studies.select.config import SelectConfig, Text
from factcurve.studies.select.selecting import Outcome, Survey, in_tokens
from factcurve.studies.select.shards import documents, reread, write_corpora
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from injection.config import CorpusConfig
from injection.corpus.order import shuffled_rows
from injection.corpus.text import tokenised
from injection.corpus.token_files import TokenRows
from injection.models import resolve_model
from injection.pretrained import choose_device, weights_hash
from injection.training.auxiliary import has_auxiliary_loss
from injection.training.batch import Batch
from injection.training.checkpoints import CHECKPOINTS
from injection.training.engine import TorchEngine
from injection.training.hooks import Checkpointing
from injection.training.loop import Batches, train
from probes.scoring.heldout import held_out
from probes.scoring.spans import check_row_length, encode, start_ids

HELD_OUT = ("task", "general")


class Trained(NamedTuple):
    """Each result holds a model's steps, and its loss on each held-out row."""

    arms: dict[str, Row]  # the untrained model first
    sweep: dict[str, dict[int, Row]]  # by arm, then by rising budget in tokens


class Evaluator:
    """Made before the scoring, so that what is wrong with `evaluate` is reported before the long work."""

    def __init__(self, config: SelectConfig, tokenizer: Any) -> None:
        if config.evaluate is None:
            raise InputError(
                "--evaluate needs an `evaluate` section in the settings; see docs/studies/select.md"
            )
        self.config, self.settings, self.tokenizer = config, config.evaluate, tokenizer
        architecture = resolve_model(config.model).architecture()
        self._vocabulary = architecture.vocab_size
        self._start = start_ids(tokenizer, self.settings.train.start_token)
        self._auxiliary = self.settings.train.auxiliary_loss and has_auxiliary_loss(architecture)
        check_row_length("evaluate.seq_len", self.settings.seq_len, config.model.name, architecture)
        self._texts = {name: self._read(getattr(self.settings, name), name) for name in HELD_OUT}
        self.texts = {text for texts in self._texts.values() for text, _ in texts}
        self.rows: dict[str, np.ndarray] = {}
        self.warnings: list[str] = []
        self._budgets: list[int] = []  # of the sweep

    def _read(self, source: Text, name: str) -> list[tuple[str, list[int]]]:
        """Return the first documents, each with its ids, up to `max_tokens`."""
        texts, tokens = [], 0
        for text in documents(source, f"evaluate.{name}"):
            ids = [*self._start, *encode(self.tokenizer, [text])[0], self.tokenizer.eos_token_id]
            texts.append((text, ids))
            tokens += len(ids)
            if tokens >= self.settings.max_tokens:
                break
        return texts

    def prepare(self, survey: Survey) -> None:
        """Cut the held-out text into rows, without any document that is trained on or guides the choice."""
        task, seq_len = self.config.task, self.settings.seq_len
        seen = survey.texts_in_corpus | self.texts.intersection(documents(task, "task") if task else ())
        for name, texts in self._texts.items():
            leaked = sum(text in seen for text, _ in texts)
            if leaked:
                self.warnings.append(
                    f"Left out {leaked} of the {len(texts)} documents of evaluate.{name}: "
                    "`corpus` or `task` has them too."
                )
            ids = [token for text, part in texts if text not in seen for token in part]
            ids = ids[: self.settings.max_tokens]
            if len(ids) < 2 * seq_len:
                raise InputError(
                    f"evaluate.{name} has {len(ids)} tokens that are not also in `corpus` or `task`, and needs two "
                    f"rows of {seq_len}. Give it more text of its own."
                )
            self.rows[name] = np.array(ids[: len(ids) // seq_len * seq_len]).reshape(-1, seq_len)
        self._steps(survey.budget, "the budget")
        sweep = self.settings.sweep
        if sweep:
            what = "a budget in evaluate.sweep.budgets"
            others = (in_tokens(budget, int(survey.tokens.sum()), what) for budget in sweep.budgets)
            self._budgets = sorted({survey.budget, *others})
            self._steps(self._budgets[0], what)
        if task and "task" in self.settings.baselines:
            lengths = [len(encode(self.tokenizer, [text])[0]) + 1 for text in documents(task, "task")]
            self._steps(sum(lengths), "`task`")

    def _steps(self, tokens: int, what: str) -> int:
        """Return the steps that train on so many tokens, or refuse if there would be none."""
        settings = self.settings
        steps = int(settings.epochs * (tokens // settings.seq_len) / settings.train.batch_size)
        if steps:
            return steps
        raise InputError(
            f"evaluate: the {tokens:,} tokens of {what} do not fill one batch of {settings.train.batch_size} rows "
            f"of {settings.seq_len}. Lower `train.batch_size` or `seq_len`."
        )

    def run(self, folder: StudyFolder, outcome: Outcome) -> Trained:
        config, settings, survey = self.config, self.settings, outcome.survey
        device = config.device if settings.train.device == "auto" else settings.train.device
        model = resolve_model(config.model).load()
        folder.check({"the weights": weights_hash(model)})
        start = [parameter.detach().clone() for parameter in model.parameters()]
        model.to(choose_device(device))
        scorers = {name: held_out(model, rows) for name, rows in self.rows.items()}
        measured = {name: rows.tolist() for name, rows in self.rows.items()}

        def losses() -> Row:
            return {name: scorer.losses().tolist() for name, scorer in scorers.items()}

        def trained(label: str, rows: TokenRows, steps: int, checkpoints: Path) -> Row:
            for parameter, value in zip(model.parameters(), start, strict=True):
                parameter.detach().copy_(value)
            engine = TorchEngine(model, settings.train.for_run(steps, settings.seq_len))
            saving = Checkpointing(engine, checkpoints)
            batches = _epochs(rows, settings.train.batch_size, config.seed)
            train(
                engine,
                batches,
                [saving],
                seed=config.seed,
                start=saving.restore(),
                title=f"Training on {label}",
            )
            return losses()

        def result(label: str, rows: TokenRows, budget: int | None) -> Row:
            # Every arm with a budget gets the same steps, though its last document overshoots it.
            steps = self._steps(budget or rows.tokens, label)
            unit = f"trained-{json_hash([rows.fingerprint, steps, self._recipe(), measured])[:16]}"
            checkpoints = folder.path(unit) / CHECKPOINTS
            row = folder.result(unit, partial(trained, label, rows, steps, checkpoints))
            shutil.rmtree(checkpoints, ignore_errors=True)
            return row | {"steps": steps}

        arms = {"untrained": folder.result(f"untrained-{json_hash(measured)[:16]}", losses) | {"steps": 0}}
        orders = outcome.orders | {
            label: np.random.default_rng([config.seed, 0, draw]).permutation(len(survey.tokens))
            for draw, label in enumerate(settings.draws)
        }
        for label, rows in self._filled(survey, orders, survey.budget).items():
            arms[label] = result(label, rows, survey.budget)
        if "whole" in settings.baselines:
            whole = self._cut(reread(config.corpus, survey.digests), {"whole": None})
            arms["whole"] = result("whole", whole["whole"], None)
        if config.task and "task" in settings.baselines:
            task = self._cut(documents(config.task, "task"), {"task": None})
            arms["task"] = result("task", task["task"], None)

        sweep: dict[str, dict[int, Row]] = {label: {} for label in config.swept}
        swept = {label: orders[label] for label in sweep}
        for budget in self._budgets:
            # A budget of the whole corpus takes the steps of `whole`, so that they are one unit for all arms.
            limit = None if survey.budget < budget == survey.tokens.sum() else budget
            for label, rows in self._filled(survey, swept, budget).items():
                sweep[label][budget] = result(f"{label}, {budget:,} tokens", rows, limit)
        return Trained(arms, sweep)

    def _filled(self, survey: Survey, orders: Mapping[str, np.ndarray], budget: int) -> dict[str, TokenRows]:
        masks = {label: fill(order, survey.tokens, budget) for label, order in orders.items()}
        return self._cut(reread(self.config.corpus, survey.digests), masks)

    def _cut(self, texts: Iterable[str], masks: Mapping[str, np.ndarray | None]) -> dict[str, TokenRows]:
        """Return the rows of each mask's documents. None chooses all."""
        scratch = self.config.out / "units" / "baselines"
        paths = {label: scratch / f"{label}.jsonl" for label in masks}
        write_corpora(texts, {paths[label]: mask for label, mask in masks.items()})
        files = {
            label: tokenised(CorpusConfig(path=[str(path)]), self.tokenizer, None, self._start)
            for label, path in paths.items()
        }
        shutil.rmtree(scratch, ignore_errors=True)
        return {
            label: TokenRows([file], self.settings.seq_len, self._vocabulary) for label, file in files.items()
        }

    def _recipe(self) -> Row:
        """The settings that decide a result. The start token shows in the rows."""
        idle = {"device", "micro_batch_size", "activation_checkpointing", "checkpoint_every", "start_token"}
        if not self._auxiliary:
            idle.add("auxiliary_loss")
        return self.settings.train.model_dump(exclude=idle)


def _epochs(rows: TokenRows, size: int, seed: int) -> Batches:
    """The rows in a new order each epoch."""
    order = lru_cache(2)(lambda epoch: shuffled_rows(len(rows), seed + epoch))

    def batch(step: int) -> Batch:
        places = (divmod(place, len(rows)) for place in range(step * size, (step + 1) * size))
        chosen = [rows[int(order(epoch)[place])] for epoch, place in places]
        return Batch(torch.from_numpy(np.stack(chosen).astype(np.int64)))

    return batch
