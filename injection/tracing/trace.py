"""Scoring a series of checkpoints, one at a time, into an ordinary log."""

import gc
import logging
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factcurve_core.errors import InputError
from factcurve_core.files import flush_to_disk
from factcurve_core.progress import track
from factcurve_core.resuming import check_unchanged
from fictional_knowledge.schema import Fact, facts_hash, list_probes
from injection.config import ProbeConfig
from injection.folder import LOG
from injection.logger import package_versions
from injection.memory import count_parameters
from injection.models import resolve_model
from injection.pretrained import choose_device, tokenizer_hash, weights_hash
from injection.tracing.history import History, no_history, run_history
from injection.tracing.series import Checkpoint, CheckpointSeries
from probes.foils import choose_foils
from probes.log.notices import Notice
from probes.log.store import StoredLog, clock_of
from probes.log.writer import LogHeader, LogWriter, Record
from probes.records import SCORE_CLOCKS, log_header, score_record
from probes.scoring.scorer import ProbeScorer
from probes.scoring.spans import start_ids
from probes.scoring.texts import ProbeTexts, text_warnings, tokenise_probes

logger = logging.getLogger("factcurve")


@dataclass
class _Scored:
    """The checkpoints that a trace holds so far, by rising step."""

    entries: list[dict[str, Any]] = field(default_factory=list)  # each one's step, name and hash of weights
    rows: Record = field(default_factory=dict)
    foils: np.ndarray | None = None
    finished: bool = False

    def add(self, checkpoint: Checkpoint, weights: str, row: Record) -> None:
        place = sum(entry["step"] < checkpoint.step for entry in self.entries)
        self.entries.insert(place, {"step": checkpoint.step, "name": checkpoint.name, "weights": weights})
        self.rows = {
            name: np.insert(self.rows.get(name, new[:0]), [place], new, axis=0) for name, new in row.items()
        }


class _Tracer:
    """What is the same for every checkpoint of a trace: the facts, the tokenizer and the scorer's options."""

    def __init__(
        self, series: CheckpointSeries, facts: Sequence[Fact], tokenizer: str | None, chosen: dict[str, Any]
    ) -> None:
        self.series, self.facts, self.probes = series, facts, list_probes(facts)
        self.history = run_history(series.run, facts) if series.run else no_history(facts)
        config = self.history.meta.get("config", {})
        own = ProbeConfig(
            **({"joint": "space"} | config["probe"] if config else {})
        )  # format 1 had no `joint`
        self.options = own.model_dump(include={"joint", "start_token", "sentences", "passages"})
        self.options |= {"foils": own.foils or 1, "seed": config.get("seed", 0)}
        self.options |= {key: value for key, value in chosen.items() if value is not None}
        first = series.checkpoints[0].model
        named = first.model_copy(update={"tokenizer": tokenizer or first.tokenizer})
        self.tokenizer, self._own_tokenizers = resolve_model(named).tokenizer(), not (series.run or tokenizer)
        self.prefix = start_ids(self.tokenizer, self.options["start_token"])
        self.hashes = {"facts": facts_hash(facts), "tokenizer": tokenizer_hash(self.tokenizer)}
        self.identity = (
            self.hashes | self.options | {"start_token": self.prefix, "of a run": bool(series.run)}
        )
        self.identity |= {f"the run's {key}": value for key, value in self.history.identity.items()}
        self._foils = choose_foils(
            self.probes, self.history.arms, self.options["foils"], self.options["seed"]
        )

    def check(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Refuse or warn of all that can be seen without weights."""
        architectures = [resolve_model(checkpoint.model).architecture() for checkpoint in checkpoints]
        for checkpoint in checkpoints if self._own_tokenizers else ():
            _check_tokenizer(checkpoint, self.hashes["tokenizer"], self.series.checkpoints[0])
        texts = tokenise_probes(
            self.tokenizer,
            self.facts,
            self.probes,
            self.prefix,
            self.options["joint"],
            self._foils,
            architectures[0],
        )
        for warning in self._warnings(texts, max(checkpoint.step for checkpoint in self.series.checkpoints)):
            logger.warning(warning)

    def _warnings(self, texts: ProbeTexts, last_step: int) -> list[Notice]:
        return [
            *text_warnings(texts, self.history.arms),
            *self.history.warnings,
            *self.history.choice_warnings(self.probes, last_step),
        ]

    def score(self, checkpoint: Checkpoint, device: torch.device, scored: _Scored) -> LogHeader:
        """Add a checkpoint to `scored`, and return the header of the log that then holds it."""
        series, history = self.series, self.history
        model = resolve_model(checkpoint.model).load()
        weights = weights_hash(model)
        if checkpoint.step == 0 and history.identity.get("model", weights) != weights:
            raise InputError(
                f"{checkpoint.model.name} no longer holds the weights that {series.run} began with, so step 0 "
                "cannot be scored. Put them back, or export the checkpoints and list their folders."
            )
        options = self.options.copy()
        options["foils"] = self._foils if scored.foils is None else scored.foils
        scorer = ProbeScorer(model.to(device), self.tokenizer, self.facts, **options)
        scored.add(checkpoint, weights, score_record(checkpoint.step, scorer.score()))
        origin = {
            "run": series.run and str(series.run),
            "numbered": series.numbered,
            "identity": self.identity,
        }
        meta = {"model": series.checkpoints[0].model.name} | history.meta
        meta |= {
            "parameters": count_parameters(model),
            "start_token_ids": self.prefix,
            "scoring_route": scorer.route,
            "versions": package_versions(),
            "hashes": self.hashes | history.hashes,
            "trace": origin | {"checkpoints": scored.entries},
            "warnings": [
                *self._warnings(scorer.texts, scored.entries[-1]["step"]),
                *_series_warnings(scored.entries, series.numbered),
            ],
        }
        return log_header(scorer, self.facts, history.arms, meta)


def trace(
    series: CheckpointSeries,
    facts: Sequence[Fact],
    out: Path,
    *,
    tokenizer: str | None = None,
    device: str = "auto",
    **chosen: Any,
) -> Path:
    """Score the checkpoints that the log in `out` lacks, and return its path.

    `chosen` may hold the scorer's `foils`, `joint` and `start_token`. By default they are the run's.
    """
    path, target = out / LOG, choose_device(device)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file, not a folder")
    tracer = _Tracer(series, facts, tokenizer, chosen)
    # A mistake is refused before anything is written, even the lock. The log is read again once it is ours.
    if missing := _missing(series, _read(path, series, tracer.identity)):
        tracer.check(missing)
    with LogWriter(path) as writer:
        scored = _read(path, series, tracer.identity)
        missing = _missing(series, scored)
        if scored.entries:
            logger.info(
                f"{path} holds {len(scored.entries)} checkpoints already, and {len(missing)} are new."
            )
        for checkpoint in track(missing, "Tracing"):
            header = tracer.score(checkpoint, target, scored)
            gc.collect()  # a model in a reference cycle would still be there when the next one loads
            _replace_log(
                path, header, scored, tracer.history, "finished" if checkpoint is missing[-1] else "tracing"
            )
        if not missing and not scored.finished:
            writer.finish()
    return path


def _missing(series: CheckpointSeries, scored: _Scored) -> list[Checkpoint]:
    done = {entry["step"] for entry in scored.entries}
    return [checkpoint for checkpoint in series.checkpoints if checkpoint.step not in done]


def _check_tokenizer(checkpoint: Checkpoint, expected: str, first: Checkpoint) -> None:
    try:
        own = tokenizer_hash(resolve_model(checkpoint.model).tokenizer())
    except InputError:  # trainers often save a checkpoint without one
        return
    if own != expected:
        raise InputError(
            f"{checkpoint.name} has another tokenizer than {first.name}, so their scores per token do not "
            "compare. Trace them apart, or if one tokenizer suits both, name it with --tokenizer."
        )


def _read(path: Path, series: CheckpointSeries, identity: dict[str, Any]) -> _Scored:
    """Return what the trace at `path` holds, if `series` may be added to it."""
    if not path.exists():
        return _Scored()
    with StoredLog(path) as log:
        if not (stored := log.meta.get("trace")):
            raise InputError(
                f"{path} is not the log of a trace, and is not overwritten. Choose another --out."
            )
        check_unchanged(path, "trace", stored["identity"], identity)
        names = [name for name in log.growing_names() if clock_of(name, log.clocks) == "steps"]
        foils = log.file["probes/foils"][:] if "probes/foils" in log.file else None
        scored = _Scored(
            stored["checkpoints"], {n: log.read(n) for n in names}, foils, log.status == "finished"
        )
    for new in series.checkpoints:
        for old in scored.entries:
            if (old["step"] == new.step) != (old["name"] == new.name) or stored[
                "numbered"
            ] != series.numbered:
                raise InputError(
                    f"{path} has {old['name']} at {'place' if stored['numbered'] else 'step'} {old['step']}, so it "
                    f"cannot take {new.name} at {'place' if series.numbered else 'step'} {new.step}. List the "
                    "checkpoints as before, with --steps if you gave any, or choose another --out."
                )
    return scored


def _series_warnings(entries: Sequence[dict[str, Any]], numbered: bool) -> list[Notice]:
    by_weights = defaultdict(list)
    for entry in entries:
        by_weights[entry["weights"]].append(entry["name"])
    warnings = [
        Notice(
            "same-weights",
            f"{' and '.join(names)} hold the same weights, so no change between them can show. Check that they are "
            "the checkpoints that their names say.",
        )
        for names in by_weights.values()
        if len(names) > 1
    ]
    if numbered:
        text = (
            "The checkpoints' names do not give one count of steps, so the log's steps are only their places in the "
            "list, from 0. For real steps, trace them into a new folder with --steps."
        )
        warnings.append(Notice("unknown-steps", text))
    return warnings


def _replace_log(path: Path, header: LogHeader, scored: _Scored, history: History, status: str) -> None:
    """Write the log anew, since a checkpoint may belong between two others. A kill leaves the old one or the new."""
    scratch = path.with_name(".trace.partial") / LOG
    shutil.rmtree(scratch.parent, ignore_errors=True)
    try:
        with LogWriter(scratch) as writer:
            writer.declare(SCORE_CLOCKS | history.clocks)
            writer.create(header, scored.rows | history.until(scored.entries[-1]["step"]))
            writer.finish(status)
        scratch.replace(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(scratch.parent, ignore_errors=True)
