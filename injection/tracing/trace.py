"""Scoring a series of checkpoints, one at a time, into an ordinary log."""

import gc
import logging
import shutil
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
from injection.config import ProbeConfig, RepliesConfig, named_model
from injection.folder import LOG
from injection.logger import package_versions
from injection.memory import count_parameters
from injection.models import resolve_model
from injection.pretrained import choose_device, tokenizer_hash, weights_hash
from injection.tracing import weights
from injection.tracing.history import TRAINING_DATASETS, History, no_history, run_history
from injection.tracing.series import Checkpoint, CheckpointSeries
from injection.tracing.tokenizers import check_own_tokenizers, choose_tokenizer
from probes.foils import choose_foils
from probes.log.notices import Notice
from probes.log.store import StoredLog
from probes.log.writer import LogHeader, LogWriter, Record
from probes.records import REPLY_CLOCKS, SCORE_CLOCKS, log_header, reply_record, score_record
from probes.replies import Replier
from probes.scoring.scorer import ProbeScorer
from probes.scoring.spans import start_ids
from probes.scoring.texts import ProbeTexts, text_warnings, tokenise_probes

logger = logging.getLogger("factcurve")


@dataclass
class _Scored:
    """The checkpoints that a trace holds so far, by rising step."""

    entries: list[weights.Entry] = field(default_factory=list)
    rows: Record = field(default_factory=dict)  # each dataset has one row for each entry
    foils: np.ndarray | None = None
    finished: bool = False
    identity: dict[str, Any] = field(default_factory=dict)
    numbered: bool = False

    def add(self, entry: weights.Entry, row: Record) -> None:
        place = sum(other["step"] < entry["step"] for other in self.entries)
        self.entries.insert(place, entry)
        self.rows = {
            name: np.insert(self.rows.get(name, new[:0]), [place], new, axis=0) for name, new in row.items()
        }

    def remove(self, entry: weights.Entry) -> None:
        place = self.entries.index(entry)
        del self.entries[place]
        self.rows = {name: np.delete(rows, place, axis=0) for name, rows in self.rows.items()}


class _Tracer:
    """What is the same for every checkpoint of a trace: the facts, the tokenizer and the scorer's options."""

    def __init__(
        self,
        series: CheckpointSeries,
        facts: Sequence[Fact],
        history: History,
        tokenizer: str | None,
        replies: bool | None,
        chosen: dict[str, Any],
    ) -> None:
        self.series, self.facts, self.history, self.probes = series, facts, history, list_probes(facts)
        config = history.meta.get("config", {})
        probe = ProbeConfig()
        if config:
            probe = ProbeConfig(**({"joint": "space"} | config["probe"]))  # format 1 had no `joint`
        self.options = probe.model_dump(include={"joint", "start_token", "sentences", "passages"})
        self.options |= {"foils": probe.foils or 1, "seed": config.get("seed", 0)}
        self.options |= chosen
        self.replies = probe.replies  # at every checkpoint, whatever its `every`
        if replies:
            self.replies = probe.replies or RepliesConfig()
        elif replies is not None:
            self.replies = None
        self.tokenizer = choose_tokenizer(series, history, tokenizer)
        self._own_tokenizers = not (series.run or tokenizer)
        self.prefix = start_ids(self.tokenizer, self.options["start_token"])
        self.hashes = {"facts": facts_hash(facts), "tokenizer": tokenizer_hash(self.tokenizer)}
        self.identity = self.hashes | self.options
        self.identity |= {
            "start_token": self.prefix,
            "of a run": bool(series.run),
            "the manifest or schedule": history.schedule_hash,
            "--first-step": series.first_step,
            "replies": self.replies is not None,
        }
        self.identity |= {f"the run's {key}": value for key, value in history.identity.items()}
        self._foils = choose_foils(self.probes, history.arms, self.options["foils"], self.options["seed"])

    def check(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Refuse or warn of all that can be seen without weights."""
        architectures = [resolve_model(checkpoint.model).architecture() for checkpoint in checkpoints]
        if self._own_tokenizers:
            check_own_tokenizers(checkpoints, self.tokenizer, self.history)
        texts = tokenise_probes(
            self.tokenizer,
            self.facts,
            self.probes,
            self.prefix,
            self.options["joint"],
            self._foils,
            architectures[0],
        )
        for warning in self._warnings(texts, self.series.checkpoints[-1].step):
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
        files = weights.files_stamp(checkpoint.model)  # first, so that a write during the load shows later
        model = resolve_model(checkpoint.model).load()
        entry = {
            "step": checkpoint.step,
            "name": checkpoint.name,
            "weights": weights_hash(model),
            "matrices": weights.matrix_hashes(model),
            "files": files,
        }
        if checkpoint.step == 0 and history.identity.get("model", entry["weights"]) != entry["weights"]:
            raise InputError(
                f"{checkpoint.model.name} no longer holds the weights that {series.run} began with, so step 0 "
                "cannot be scored. Put them back, or export the checkpoints and list their folders."
            )
        options = self.options.copy()
        options["foils"] = self._foils if scored.foils is None else scored.foils
        scorer = ProbeScorer(model.to(device), self.tokenizer, self.facts, **options)
        row = score_record(checkpoint.step, scorer.score())
        if self.replies:
            replier = Replier(scorer, self.tokenizer, self.replies.max_tokens)
            row |= reply_record(replier.reply(checkpoint.step))
        scored.add(entry, row)
        meta: dict[str, Any] = {"model": series.checkpoints[0].model.name} | history.meta
        if series.first_step:
            meta["first_step"] = series.first_step
        meta |= {
            "parameters": count_parameters(model),
            "start_token_ids": self.prefix,
            "scoring_route": scorer.route,
            "versions": package_versions(),
            "hashes": self.hashes | history.hashes,
            "trace": {
                "run": series.run and str(series.run),
                "numbered": series.numbered,
                "identity": self.identity,
                "checkpoints": scored.entries,
            },
            "warnings": [
                *self._warnings(scorer.texts, scored.entries[-1]["step"]),
                *self._series_warnings(scored.entries),
            ],
        }
        return log_header(scorer, self.facts, history.arms, meta)

    def _series_warnings(self, entries: Sequence[weights.Entry]) -> list[Notice]:
        warnings = weights.same_weights_warnings(entries)
        if self.series.numbered:
            text = (
                "The checkpoints' names do not give one count of steps, so the log's steps are only their places in "
                "the list, from 0. For real steps, trace them into a new folder with --steps."
            )
            return [*warnings, Notice("unknown-steps", text)]
        shared = weights.shared_matrices_warning(entries)
        return [*warnings, shared] if shared else warnings


def trace(
    series: CheckpointSeries,
    facts: Sequence[Fact],
    out: Path,
    *,
    history: History | None = None,
    tokenizer: str | None = None,
    replies: bool | None = None,
    device: str = "auto",
    **chosen: Any,
) -> Path:
    """Score the checkpoints that the log in `out` lacks, and return its path.

    `history` is by default that of the run which saved them. `chosen` may hold the scorer's `foils`, `joint`
    and `start_token`. Those and `replies` are by default the run's.
    """
    path, target = out / LOG, choose_device(device)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file, not a folder")
    if history is None:
        history = run_history(series.run, facts) if series.run else no_history(facts)
    # A mistake is refused before anything is written, even the lock. The log is read again once it is ours.
    scored = _read(path)
    chosen = {key: value for key, value in chosen.items() if value is not None}
    if scored.entries:
        # A trace goes on as it began, whatever today's default is.
        chosen.setdefault("joint", scored.identity["joint"])
    _check_steps(series, history, scored)
    tracer = _Tracer(series, facts, history, tokenizer, replies, chosen)
    missing = _missing(path, tracer, scored)
    if missing:
        tracer.check(missing)
    with LogWriter(path) as writer:
        scored = _read(path)
        missing = _missing(path, tracer, scored)
        if scored.entries:
            _check_not_overwritten(path, series, scored)
            logger.info(
                f"{path} holds {len(scored.entries)} checkpoints already, and {len(missing)} are new."
            )
        for checkpoint in track(missing, "Tracing"):
            header = tracer.score(checkpoint, target, scored)
            gc.collect()  # a model in a reference cycle would still be there when the next one loads
            if not series.numbered:
                _check_not_mixed(path, header, scored, history)
            status = "finished" if checkpoint is missing[-1] else "tracing"
            _replace_log(path, header, scored, history, status)
        if not missing and not scored.finished:
            writer.finish()
    return path


def _check_steps(series: CheckpointSeries, history: History, scored: _Scored) -> None:
    """Refuse steps that cannot be laid beside those of a manifest or a schedule."""
    if not history.schedule_hash:
        return
    if series.numbered and "injections/step" in history.datasets:
        raise InputError(
            "the checkpoints' names do not give one count of steps, so they cannot be placed among the injections. "
            "Give --steps, or name the starting model with --start and list only the numbered checkpoints."
        )
    last = series.checkpoints[-1]
    if history.last_step is not None and last.step > history.last_step:
        raise InputError(
            f"{last.name} is at step {last.step:,}, but the manifest's rows last {history.last_step:,} steps. "
            "A second pass would repeat the passages, so leave later checkpoints out. If the trainer had counted "
            "steps before it read these rows, give their number in --first-step."
        )
    first_step = min([series.checkpoints[0].step, *(entry["step"] for entry in scored.entries)])
    if first_step > 0 and any(arm.regime == "trained" for arm in history.arms):
        raise InputError(
            f"the first checkpoint is at step {first_step:,}, when the trained facts may have been learned already. "
            "Name the model from before training with --start, so that gains count from there."
        )


def _read(path: Path) -> _Scored:
    if not path.exists():
        return _Scored()
    with StoredLog(path) as log:
        stored = log.meta.get("trace")
        if not stored:
            raise InputError(
                f"{path} is not the log of a trace, and is not overwritten. Choose another --out."
            )
        rows = {
            name: log.read(name) for name in log.growing_names() if not name.startswith(TRAINING_DATASETS)
        }
        foils = log.file["probes/foils"][:] if "probes/foils" in log.file else None
        # A trace that lacks these keys had none of them.
        identity = {"the manifest or schedule": None, "--first-step": 0, "replies": False}
        identity |= stored["identity"]
        return _Scored(
            stored["checkpoints"], rows, foils, log.status == "finished", identity, stored["numbered"]
        )


def _missing(path: Path, tracer: _Tracer, scored: _Scored) -> list[Checkpoint]:
    """Return the checkpoints that the trace at `path` lacks, if they may be added to it."""
    series = tracer.series
    check_unchanged(path, "trace", scored.identity, tracer.identity)
    for new in series.checkpoints:
        for old in scored.entries:
            agree = (old["step"] == new.step) == (old["name"] == new.name)
            if not agree or scored.numbered != series.numbered:
                raise InputError(
                    f"{path} has {old['name']} at {'place' if scored.numbered else 'step'} {old['step']}, so it "
                    f"cannot take {new.name} at {'place' if series.numbered else 'step'} {new.step}. List the "
                    "checkpoints as before, with --steps if you gave any, or choose another --out."
                )
    done = {entry["step"] for entry in scored.entries}
    return [checkpoint for checkpoint in series.checkpoints if checkpoint.step not in done]


def _check_not_overwritten(path: Path, series: CheckpointSeries, scored: _Scored) -> None:
    """Load again each scored checkpoint whose files have changed, whether or not it is listed this time."""
    listed = {checkpoint.name: checkpoint.model for checkpoint in series.checkpoints}
    for entry in scored.entries:
        model, folder = listed.get(entry["name"]), Path(entry["name"])
        if model is None and folder.is_absolute() and any(folder.glob("*")):
            model = named_model(str(folder))
        if model is None:  # it has been deleted, and its row stays
            continue
        files = weights.files_stamp(model)
        if files is not None and files == entry.get("files"):
            continue
        try:
            now = weights_hash(resolve_model(model).load())
        except InputError:
            if entry["name"] in listed:
                raise
            continue  # only its weights have been deleted
        if now != entry["weights"]:
            raise InputError(
                f"{entry['name']} has been overwritten since {path} scored it, so going on would join two "
                "trainings in one curve. Trace the new checkpoints into another --out."
            )
        entry["files"] = files
        gc.collect()


def _check_not_mixed(path: Path, header: LogHeader, scored: _Scored, history: History) -> None:
    """Nothing shows which of the checkpoints is the damaged one, so the log keeps the scores of none of them."""
    mixed = weights.mixed_checkpoints(scored.entries)
    if not mixed:
        return
    for entry in mixed:
        scored.remove(entry)  # the header has the same list
    _replace_log(path, header, scored, history, "tracing")
    names = " and ".join(entry["name"] for entry in mixed)
    raise InputError(
        f"{names} have some matrices in common, bit for bit, although those differ in between. So one holds part "
        "of another checkpoint. Fetch them again, or leave the damaged one out; the other scores are kept."
    )


def _replace_log(path: Path, header: LogHeader, scored: _Scored, history: History, status: str) -> None:
    """Write the log anew, since a checkpoint may belong between two others. A kill leaves the old one or the new."""
    scratch = path.with_name(".trace.partial") / LOG
    shutil.rmtree(scratch.parent, ignore_errors=True)
    try:
        with LogWriter(scratch) as writer:
            writer.declare(SCORE_CLOCKS | history.clocks)
            if "replies/steps" in scored.rows:
                writer.declare(REPLY_CLOCKS)
            writer.create(header, scored.rows | history.until(scored.entries[-1]["step"]))
            writer.finish(status)
        scratch.replace(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(scratch.parent, ignore_errors=True)
