"""One stage on the shared loop: a shuffled mixture with masked prompts, and stage 1's facts scored as it goes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from factcurve.studies.exact_match import ExactMatch
from factcurve.studies.examples import encode_examples, to_batch
from factcurve.studies.memorize.config import MemorizeConfig, Stop
from factcurve.studies.memorize.plan import Unit
from fictional_knowledge import Cloze, Fact
from injection.training.checkpoints import CHECKPOINTS
from injection.training.engine import Regulariser, TorchEngine
from injection.training.hooks import Checkpointing, Logging
from injection.training.loop import Hook, Update, train
from injection.training.mixing import EpochMixture
from injection.training.regularisers import Combined, Distillation, ElasticWeights
from probes.log.store import StoredLog
from probes.log.types import Arm, Injection
from probes.recorder import Recorder
from probes.records import log_header
from probes.scoring.scorer import ProbeScorer

LOG = "log.h5"
_STAGE_DATA, _REPLAY = 0, 1  # places among the mixture's sources; the mixed rows come last


@dataclass
class StopRule(Hook):
    """Ends a stage once its loss has been low often enough, or an epoch ends accurate enough."""

    settings: Stop
    steps_per_epoch: int
    match: ExactMatch | None
    low_losses: int = 0
    stopped_by: str = "epochs"

    def after_update(self, update: Update) -> None:
        self.low_losses += update.result.loss < self.settings.loss
        epoch_ends = update.done % self.steps_per_epoch == 0
        if self.low_losses >= self.settings.times:
            update.last, self.stopped_by = True, "loss"
        elif self.match and epoch_ends and self.match().mean() >= self.settings.accuracy:
            update.last, self.stopped_by = True, "accuracy"


def train_stage(
    config: MemorizeConfig, unit: Unit, model: Any, tokenizer: Any, folder: Path, title: str
) -> dict[str, Any]:
    """Train from the latest checkpoint in `folder`. The model as it is given is the regularisers' anchor."""
    treatment, seed = unit.treatment, config.seed + unit.number
    replayed = [example for _, example in unit.replayed]
    sources = [encode_examples(tokenizer, rows) for rows in (unit.examples, replayed, unit.mixed)]
    mixture = EpochMixture(list(map(len, sources)), config.train.batch_size, seed)
    assert treatment.epochs
    longest = max(len(span.ids) for source in sources for span in source)
    engine = TorchEngine(
        model, config.train.for_run(treatment.epochs * mixture.steps_per_epoch, longest, lr=treatment.lr)
    )
    parts: list[Regulariser] = []
    if treatment.ewc:
        parts.append(ElasticWeights(model, treatment.ewc))
    if treatment.kl:
        parts.append(Distillation(model, treatment.kl, treatment.kl_reverse))
    engine.regulariser = Combined(parts)
    match = ExactMatch(model, tokenizer, unit.examples) if config.stop.accuracy else None
    stop = StopRule(config.stop, mixture.steps_per_epoch, match)
    checkpoints = Checkpointing(engine, folder / CHECKPOINTS)

    def record(update: Update) -> str:
        step = update.done - 1
        shown = []  # the followed facts in the batch, as stage data or as replay
        for place, (source, row) in enumerate(mixture.rows(step)):
            fact = None
            if source == _STAGE_DATA and unit.number == 1:
                fact = row
            elif source == _REPLAY:
                fact = unit.replayed[row][0]
            if fact is not None and fact < len(recorder.latest):
                shown.append(Injection(step, fact, row=place, tokens=len(sources[source][row].ids)))
        recorder.record(
            update.done, shown, update.columns, update.done % config.probe.every == 0, update.last
        )
        if not recorder.latest.any():
            return ""
        return f"log probability of stage 1's facts {recorder.latest.mean():.2f}"

    with _recorder(config, unit, model, tokenizer, folder / LOG) as recorder:
        start = 0
        if recorder.path.exists():
            with StoredLog(recorder.path) as log:
                start = checkpoints.restore(log.updates)
                stop.low_losses = int((log.read("train/loss")[:start] < config.stop.loss).sum())
        recorder.start(start)
        steps = train(
            engine,
            lambda step: to_batch([sources[source][row] for source, row in mixture.rows(step)]),
            [stop, Logging(recorder, record), checkpoints],
            seed=seed,
            start=start,
            title="".join(filter(str.isprintable, title)),
        )
    return {"steps": steps, "epochs": steps / mixture.steps_per_epoch, "stopped_by": stop.stopped_by}


def _recorder(config: MemorizeConfig, unit: Unit, model: Any, tokenizer: Any, path: Path) -> Recorder:
    followed = unit.history[0].examples[: config.probe.facts]
    facts = [Fact(f"{e.prompt} {e.answer}", memorization=(Cloze(e.prompt, e.answer),)) for e in followed]
    meta = {
        "model": config.model.name,
        "revision": config.model.revision,
        "seed": config.seed,
        "first_step": 0,
        "batch_size": config.train.batch_size,
        "stage": unit.number,
        "treatment": unit.treatment.model_dump(mode="json"),
    }
    scorer = ProbeScorer(model, tokenizer, facts, joint="space")  # as the examples are trained
    arm = Arm("stage-1", "duplicate", tuple(range(len(facts))))
    return Recorder(path, scorer, log_header(scorer, facts, [arm], meta))
