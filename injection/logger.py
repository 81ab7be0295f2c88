"""Logging an injection experiment, in our training loop or in any other."""

import logging
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from factcurve_core.resuming import check_unchanged
from factcurve_core.settings import validate
from fictional_knowledge.schema import facts_hash, list_probes
from injection.config import RepliesConfig
from injection.migration import migrated_identity
from injection.pretrained import tokenizer_hash
from injection.schedule import schedule_meta
from injection.splicer import FILE_ORDER, Splicer
from injection.trackers import Trackers
from injection.trainers.precision import AS_TRAINED, Precision, choose_precision
from probes.answers import unanswerable_warning
from probes.design_checks import choice_warnings, file_order_warning
from probes.log.notices import Notice, notices_meta
from probes.log.store import StoredLog
from probes.log.types import Arm, Injection
from probes.log.writer import LogWriter
from probes.measurement import Measurement
from probes.recorder import TRAIN_COLUMNS, Recorder
from probes.records import log_header
from probes.replies import Replier
from probes.scoring.head import device_of, text_config
from probes.scoring.scorer import ProbeScorer
from probes.scoring.spans import check_fit, describe, find_spans, start_ids
from probes.scoring.texts import start_token_warning, text_warnings

logger = logging.getLogger("factcurve")
_PRECISION_SAMPLE = 32  # probes on which the error of a lower precision is measured


class ProbeLogger(Recorder):
    """Scores the probes and writes a log that `factcurve analyze` reads.

    Call `start()` before the first update, `log(n)` after the nth, and `finish()` at the end, or use it as
    a context manager. Under torch.distributed every rank makes these calls; rank 0 writes.

    Args:
        every: score every nth step. The last step always is.
        around_injections: also score the steps before and after each injection.
        measurements: functions of the model to log too, each on its own steps.
        track: "tensorboard" and "wandb", to send each arm's mean there too.
        replies: also store what the model says: True, or `every` and `max_tokens` as in `probe.replies`.
        meta: more to record about the run, as JSON values.
        foils: the foils of each probe; by default one, or as many as the log that is resumed has.
        training_autocast: the autocast dtype of training, for where the probes cannot be scored in float32.
        scoring: more options of `ProbeScorer`, such as `seed`, `joint` and `scoring_context`.
    """

    def __init__(
        self,
        path: str | Path | LogWriter,
        model: nn.Module,
        splicer: Splicer,
        *,
        every: int = 1,
        around_injections: bool = True,
        measurements: Sequence[Measurement] = (),
        track: Sequence[str] = (),
        replies: RepliesConfig | Mapping[str, Any] | bool | None = None,
        meta: Mapping[str, Any] | None = None,
        foils: int | None = None,
        training_autocast: torch.dtype | None = None,
        **scoring: Any,
    ) -> None:
        if every < 1:
            raise InputError(f"`every` is {every}, but must be at least 1")
        reply_settings = replies_config(replies)
        self._splicer, self._every, self._around_injections = splicer, every, around_injections
        file = path.path if isinstance(path, LogWriter) else Path(path)
        conventions = collectives.on_first_rank(partial(_read_conventions, file, splicer, foils, scoring))
        scoring = conventions.scoring | scoring
        if conventions.without_start_token:
            splicer.use_start_token(False)
        if conventions.in_file_order:
            splicer.use_file_order()

        log_meta = dict(meta or {})
        if "scoring_context" not in scoring:
            scoring["scoring_context"] = _scoring_context(
                model, splicer, scoring, conventions.precision, training_autocast, log_meta
            )
        scorer = ProbeScorer(
            model,
            splicer.tokenizer,
            splicer.facts,
            distributed=True,
            foils=conventions.foils,
            arms=splicer.arms,
            **scoring,
        )
        log_meta = _describe(scorer, splicer, log_meta, scoring | {"foils": scorer.foils.shape[1]})

        # `factcurve run` has checked its plan, and has printed and listed the warnings. Other loops have not.
        self._plan_checked = "warning_codes" in log_meta
        self._setup_warnings = list(log_meta.get("warnings", ()))
        if not self._plan_checked:
            self._setup_warnings += _scoring_warnings(scorer, splicer)
            injection_warnings = _injection_warnings(scorer, splicer, splicer.injections)
            log_meta["warnings"] = self._setup_warnings + injection_warnings
            if collectives.rank() == 0:
                for warning in (*conventions.warnings, *log_meta["warnings"]):
                    logger.warning(warning)

        header = log_header(scorer, splicer.facts, splicer.arms, log_meta)
        if reply_settings:
            replier = _replier(scorer, splicer, reply_settings, scoring.get("batch_tokens"))
            super().__init__(path, scorer, header, measurements, replier, reply_settings.every)
        else:
            super().__init__(path, scorer, header, measurements)
        self._trackers = Trackers(track if collectives.rank() == 0 else (), self.path.parent)
        facts = np.array([probe.fact for probe in scorer.probes])
        kinds = np.array([probe.kind for probe in scorer.probes])
        # Masks of shape (probes,), for the means on the progress bar and in the trackers.
        self._in_arm = {arm.name: np.isin(facts, arm.facts) for arm in splicer.arms}
        self._of_kind = {kind: kinds == kind for kind in dict.fromkeys(kinds.tolist())}
        self.gains: dict[str, float] = {}  # by arm: the mean log probability per token, minus that at step 0

    def log(self, step: int, *, last: bool = False, **train: float | None) -> None:
        """Record the update that has just been made, the `step`th. `train` may hold any of TRAIN_COLUMNS."""
        if self.step is None or step != self.step + 1:
            expected = "start() first" if self.step is None else f"log({self.step + 1}) next"
            raise InputError(f"log({step}) is out of turn: call {expected}, once for each optimizer step")
        unknown = set(train) - set(TRAIN_COLUMNS)
        if unknown:
            raise InputError(f"log() takes {', '.join(TRAIN_COLUMNS)}, but not {', '.join(sorted(unknown))}")
        self._check_landed(step - 1)
        injections = self._splicer.planned(step - 1)
        due = step % self._every == 0 or (self._around_injections and bool(injections))
        self.record(step, injections, train, due or self.needs_scores(step), last)

    def needs_scores(self, step: int) -> bool:
        return self._around_injections and bool(self._splicer.planned(step))

    def close(self) -> None:
        self._trackers.close()
        super().close()

    def check_stored(self, log: StoredLog, step: int) -> None:
        if log.status == "finished" and step < log.updates:
            raise InputError(
                f"{self.path} holds a finished run, and is not overwritten. Choose another path."
            )
        check_identity(log, self.header.meta["identity"])
        check_arm_names(log, self._splicer.arms)
        super().check_stored(log, step)

    def final_meta(self) -> dict[str, Any]:
        """Somebody else's loop may end before the schedule does, so check the injections that were really made."""
        if self._plan_checked or self.step is None:
            return {}
        made = [injection for injection in self._splicer.injections if injection.step < self.step]
        return notices_meta(self._setup_warnings + _injection_warnings(self.scorer, self._splicer, made))

    def on_start(self, step: int) -> None:
        self._trackers.start(self.header.meta["first_step"] + step)

    def on_scores(self, step: int) -> None:
        gain = self.latest - self.initial  # (probes,)
        self.gains = {arm: float(gain[probes].mean()) for arm, probes in self._in_arm.items() if probes.any()}
        if self._trackers.names:
            means = {}
            for arm, in_arm in self._in_arm.items():
                for kind, of_kind in self._of_kind.items():
                    probes = in_arm & of_kind
                    if probes.any():
                        means[f"gain/{arm}/{kind}"] = float(gain[probes].mean())
            self._trackers.log(self.header.meta["first_step"] + step, means)

    def _check_landed(self, step: int) -> None:
        planned, landed = self._splicer.planned(step), self._splicer.take_landed(step)
        if planned and collectives.world_size() > 1:
            on_this_rank = torch.tensor(landed, dtype=torch.int64, device=device_of(self.scorer.model))
            landed = collectives.summed(on_this_rank).tolist()
        for injection, count in zip(planned, landed, strict=True):
            if count != 1:
                fault = f"{count} ranks spliced it" if count else "reached no batch"
                raise InputError(
                    f"fact {injection.fact} was planned for row {injection.row} of step {step}, but {fault}. "
                    "Pass every batch through Splicer.splice, with its step and the place of its first row in "
                    "the global batch."
                )


def replies_config(replies: RepliesConfig | Mapping[str, Any] | bool | None) -> RepliesConfig | None:
    if replies is None or replies is False:
        return None
    if isinstance(replies, RepliesConfig):
        return replies
    if replies is True:
        return RepliesConfig()
    return validate(RepliesConfig, replies, "replies", Path())


def _replier(
    scorer: ProbeScorer, splicer: Splicer, settings: RepliesConfig, batch_tokens: int | None
) -> Replier:
    replier = Replier(
        scorer, splicer.tokenizer, settings.max_tokens, batch_tokens=batch_tokens, distributed=True
    )
    warning = unanswerable_warning(scorer.probes, replier.answerable)  # the log's reader gives it again
    if warning and collectives.rank() == 0:
        logger.warning(warning)
    return replier


def _scoring_warnings(scorer: ProbeScorer, splicer: Splicer) -> list[Notice]:
    warnings = text_warnings(scorer.texts, splicer.arms)
    fix = "For a new log, give the Splicer and the logger the same `start_token`."
    mismatch = start_token_warning(scorer.start_ids, splicer.start, fix)
    if mismatch:
        warnings.append(mismatch)
    return warnings


def _injection_warnings(
    scorer: ProbeScorer, splicer: Splicer, injections: Sequence[Injection]
) -> list[Notice]:
    warnings = choice_warnings(splicer.facts, scorer.probes, splicer.arms, injections)
    if splicer.file_order:
        unfair = file_order_warning(splicer.arms, injections)
        if unfair:
            warnings.append(unfair)
    return warnings


class _Conventions(NamedTuple):
    """A log that exists goes on with the conventions, and the very foils, that it began with."""

    foils: int | np.ndarray
    scoring: dict[str, Any]  # the scorer's options where none are given
    precision: str | None = None
    without_start_token: bool = False
    in_file_order: bool = False
    warnings: Sequence[str] = ()


def _read_conventions(
    path: Path, splicer: Splicer, foils: int | None, scoring: Mapping[str, Any]
) -> _Conventions:
    """Return those of the log at `path`, or today's defaults if there is none."""
    if not path.exists():
        # The probes begin as the passages do.
        return _Conventions(1 if foils is None else foils, {"start_token": bool(splicer.start)})
    with StoredLog(path) as log:
        stored = migrated_identity(log.meta)
        defaults = {"joint": stored["probe.joint"], "start_token": bool(stored.get("probe.start_token"))}
        now = log_identity(splicer, foils=foils, **(defaults | dict(scoring)))
        warnings = []
        if foils is None and not stored["probe.foils"]:
            warnings.append(f"As it began, {path} scores no foils, so its gains include familiarity.")
        without_start_token = bool(splicer.start and not stored["passage.start_token"])
        if without_start_token:
            now["passage.start_token"] = []
            warnings.append(f"As it began, {path} trains on passages without a start token.")
        in_file_order = stored["passage.places"] == FILE_ORDER
        if in_file_order:
            now["passage.places"] = FILE_ORDER
        check_identity(log, now)
        return _Conventions(
            foils=log.read("probes/foils") if stored["probe.foils"] else 0,
            scoring=defaults,
            precision=stored.get("scoring_precision", AS_TRAINED),
            without_start_token=without_start_token,
            in_file_order=in_file_order,
            warnings=warnings,
        )


def _scoring_context(
    model: nn.Module,
    splicer: Splicer,
    scoring: Mapping[str, Any],
    stored_precision: str | None,
    training_autocast: torch.dtype | None,
    meta: dict[str, Any],
) -> Callable[[], AbstractContextManager]:
    """Choose the precision of scoring, and record it in `meta`."""
    if scoring.get("autocast"):
        precision = Precision(f"autocast to {scoring['autocast']}", nullcontext)
    else:
        probes = list_probes(splicer.facts)
        if scoring.get("only") is not None:
            only = set(scoring["only"])
            probes = [probe for probe in probes if probe.fact in only]
        sample = probes[:: len(probes) // _PRECISION_SAMPLE + 1]
        prefix = start_ids(splicer.tokenizer, scoring.get("start_token"))
        spans = find_spans(splicer.tokenizer, sample, prefix)
        check_fit(spans, map(describe, sample), text_config(model))
        precision = choose_precision(model, spans, stored_precision, training_autocast)
    meta["identity"] = meta.get("identity", {}) | {"scoring_precision": precision.name}
    if precision.warning:
        meta["warnings"] = [*meta.get("warnings", ()), precision.warning]
    return precision.context


def _describe(
    scorer: ProbeScorer, splicer: Splicer, meta: dict[str, Any], scoring: Mapping[str, Any]
) -> dict[str, Any]:
    model, identity = scorer.model, log_identity(splicer, **scoring)
    hashes = {key: identity[key] for key in ("facts", "tokenizer")}
    return {
        "first_step": 0,
        "model": getattr(model, "name_or_path", "") or type(model).__name__,
        "parameters": sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()),
        "batch_size": splicer.batch_size or None,
        "seq_len": splicer.seq_len or None,
        "tokens_per_step": splicer.batch_size * splicer.seq_len or None,
        **schedule_meta(splicer.schedule, splicer.arms),
        **meta,
        "start_token_ids": scorer.start_ids,
        "scoring_route": scorer.route,
        "ranks": collectives.world_size(),
        "versions": package_versions(),
        "hashes": hashes | meta.get("hashes", {}),
        "identity": identity | meta.get("identity", {}),
    }


def package_versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("factcurve", "torch", "transformers", "numpy")}
    return packages | {"python": platform.python_version()}


def log_identity(splicer: Splicer, **scoring: Any) -> dict[str, Any]:
    """Return what must stay the same for two stretches of one log to belong together."""
    only, foils = scoring.get("only"), scoring.get("foils")
    scored = "all"
    if only is not None and len(set(only)) < len(splicer.facts):
        scored = json_hash(sorted(only))
    identity = {
        "facts": facts_hash(splicer.facts),
        "tokenizer": tokenizer_hash(splicer.tokenizer),
        "schedule": splicer.fingerprint,
        "passage.start_token": splicer.start,
        "passage.places": splicer.places,
        "train.batch_size": splicer.batch_size,
        "train.seq_len": splicer.seq_len,
        "probe.facts": scored,
        "probe.start_token": start_ids(splicer.tokenizer, scoring.get("start_token")),
        "probe.joint": scoring.get("joint", "auto"),
        "probe.sentences": bool(scoring.get("sentences")),
        "probe.passages": bool(scoring.get("passages")),
        "probe.top_k": scoring.get("top_k", 0),
    }
    if foils is not None:
        identity["probe.foils"] = foils
    return identity


def check_identity(log: StoredLog, identity: Mapping[str, Any]) -> None:
    if "identity" not in log.meta:
        raise InputError(f"{log.path} was not written by a training run, so none can continue it")
    check_unchanged(log.path, "run", migrated_identity(log.meta), identity)


def check_arm_names(log: StoredLog, arms: Sequence[Arm]) -> None:
    began = {"the arms' names": [arm.name for arm in log.arms]}
    now = {"the arms' names": [arm.name for arm in arms]}
    check_unchanged(log.path, "run", began, now)
