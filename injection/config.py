"""The settings of a run. docs/reference/config.md describes each key."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from factcurve_core.settings import ConfigSection, LocalPath, PathOrHubId, validate
from fictional_knowledge.dataset import load_facts, save_facts, with_watched
from fictional_knowledge.schema import Fact, check_versions, facts_hash
from injection.corpus.documents import TextUnit
from injection.model_folders import is_olmo_checkpoint
from injection.schedule import NEVER_DEALT, ArmConfig, Schedule, format_numbers, shuffle_facts
from probes.measures import LOGPROB, MEASURES

MAX_BATCH_TOKENS = 2**30
MAX_EVAL_TOKENS = 2**22
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)


class ModelConfig(ConfigSection):
    name: PathOrHubId
    revision: str | None = None
    tokenizer: PathOrHubId | None = None
    eos_token: str | None = None

    @property
    def is_olmo_checkpoint(self) -> bool:
        """Whether `name` is a folder that OLMo's own trainer wrote."""
        return is_olmo_checkpoint(Path(self.name))


class FactsConfig(ConfigSection):
    path: PathOrHubId
    split: str = "train"
    columns: dict[str, str] = Field(default_factory=dict)
    watch: Annotated[list[LocalPath], one_or_many] = Field(default_factory=list)
    # Facts that were given as Python objects. `path` is then where the run saves them.
    _objects: tuple[Fact, ...] = PrivateAttr(())

    def with_objects(self, facts: Sequence[Fact], folder: Path) -> Self:
        """Use these facts. Their file is named by their hash, so that it replaces no other."""
        check_versions(facts, "the config's `facts`")
        path = folder / f"facts-{facts_hash(facts)[:12]}.json"
        changed = self.model_copy(update={"path": str(path), "columns": {}})
        changed._objects = tuple(facts)
        return changed

    def save_objects(self) -> None:
        if self._objects:
            save_facts(self._objects, self.path)

    def load(self) -> list[Fact]:
        """Return the facts of `path`, and after them those that are only watched."""
        if not self._objects:
            facts = load_facts(self.path, split=self.split, columns=self.columns or None)
            return with_watched(facts, self.watch)
        # Through a file, so that they are checked, and equal what a resumed run will read.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "facts.json"
            save_facts(self._objects, path)
            return with_watched(load_facts(path), self.watch)


class CorpusConfig(ConfigSection):
    source: Literal["files", "model"] = "files"
    path: Annotated[list[PathOrHubId], one_or_many] = Field(default_factory=list)
    repeat: bool = False
    seed: Seed | None = None
    order: Literal["olmo", "olmo-core", "sequential"] | None = None
    indices: LocalPath | None = None
    epoch: NonNegativeInt = 0  # whole epochs already trained, however the order numbers them
    start_step: NonNegativeInt | None = None
    start_row: NonNegativeInt | None = None
    first_step: NonNegativeInt = 0  # the run's step at which that position lies; a branch sets it
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    field: str = "text"
    split: str = "train"
    name: str | None = None
    unit: TextUnit = "line"
    max_tokens: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.source == "model":
            given = self.model_dump(include=set(CorpusConfig.model_fields), exclude_defaults=True)
            allowed = ("source", "seed", "repeat", "start_row", "first_step")
            unused = [key for key in given if key not in allowed]
            if unused:
                raise ValueError(f"`source: model` samples its own text, so it takes no `{unused[0]}`")
        elif not self.path:
            raise ValueError("give a `path`, or `source: model` to sample text from the checkpoint")
        if self.start_step is not None and self.start_row is not None:
            raise ValueError("give `start_step` or `start_row`, not both")
        if self.indices and self.order:
            raise ValueError("give `indices` or `order`, not both")
        return self


class EvalConfig(CorpusConfig):
    every: PositiveInt = 20
    rows: Annotated[int, Field(gt=0, le=2**20)] | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        ordering = {"repeat", "order", "indices", "epoch", "start_step", "first_step"}
        given = self.model_dump(include=ordering, exclude_defaults=True)
        if given:
            raise ValueError(f"held-out rows are read once, in file order, so `{min(given)}` does not apply")
        return self


class BranchConfig(ConfigSection):
    run: LocalPath
    step: PositiveInt


class LrSchedule(ConfigSection):
    name: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeFloat = 0
    warmup_from: Fraction = 0
    total_steps: PositiveFloat | None = None
    final_ratio: Fraction = 0.1

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.name != "constant" and (self.total_steps or 0) <= self.warmup_steps:
            raise ValueError(f"a {self.name} schedule needs `total_steps`, more than `warmup_steps`")
        return self

    def factor(self, update: int) -> float:
        """Return the share of the peak rate for the nth update of pretraining, counting from 1."""
        if update < self.warmup_steps:
            return self.warmup_from + (1 - self.warmup_from) * update / self.warmup_steps
        if self.name == "constant" or self.total_steps is None:
            return 1.0
        done = min(1.0, (update - self.warmup_steps) / (self.total_steps - self.warmup_steps))
        left = 1 - done  # of the way down from the peak rate
        if self.name == "cosine":
            left = (1 + math.cos(math.pi * done)) / 2
        return self.final_ratio + (1 - self.final_ratio) * left


class TrainConfig(ConfigSection):
    steps: Annotated[int, Field(gt=0, le=10**8)]
    batch_size: Annotated[int, Field(gt=0, le=2**20)]
    seq_len: Annotated[int, Field(ge=2, le=2**24)]
    lr: NonNegativeFloat
    micro_batch_size: PositiveInt | None = None
    lr_schedule: LrSchedule = LrSchedule()
    start_step: NonNegativeInt = 0
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip: NonNegativeFloat | None = 1.0
    z_loss: NonNegativeFloat = 0
    loss_denominator: Literal["targets", "tokens"] = "targets"
    auxiliary_loss: bool = True
    start_token: bool | None = None
    tf32: bool = False
    warm_moments: Annotated[int, Field(ge=0, le=10**6)] = 20
    precision: Literal["float32", "bf16"] = "float32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    activation_checkpointing: bool = False
    checkpoint_every: PositiveInt = 100
    keep_checkpoints: PositiveInt = 2

    def lr_at(self, step: int) -> float:
        """Return the learning rate of the update that this run makes on the batch of `step`."""
        return self.lr * self.lr_schedule.factor(self.start_step + step + 1)


class RepliesConfig(ConfigSection):
    every: PositiveInt = 40
    max_tokens: Annotated[int, Field(gt=0, le=1024)] | None = None  # 16, or more where an answer needs it


class ProbeConfig(ConfigSection):
    every: PositiveInt = 1
    around_injections: bool = True
    facts: Literal["all", "scheduled"] = "all"
    start_token: bool | None = None
    foils: Annotated[int, Field(ge=0, le=100)] = 1
    joint: Literal["space", "auto"] = "auto"
    precision: Literal["float32", "bf16"] = "float32"
    sentences: bool = False
    passages: bool = False
    top_k: Annotated[int, Field(ge=0, le=1000)] = 0
    batch_tokens: PositiveInt | None = None
    replies: RepliesConfig | None = None


class EngineConfig(ConfigSection):
    name: Literal["torch", "deepspeed"] = "torch"
    zero_stage: Annotated[int, Field(ge=1, le=3)] | None = None
    config: LocalPath | None = None
    timeout_minutes: PositiveFloat = 60

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.name == "torch" and (self.zero_stage or self.config):
            raise ValueError("`zero_stage` and `config` need `name: deepspeed`")
        return self


class AnalysisConfig(ConfigSection):
    window: PositiveInt | None = None
    measure: Literal[*MEASURES] = LOGPROB.name  # type: ignore[valid-type]


class RunConfig(ConfigSection):
    out: LocalPath
    seed: Seed = 0
    model: ModelConfig
    facts: FactsConfig
    corpus: CorpusConfig
    train: TrainConfig
    schedule: Annotated[Schedule, Field(min_length=1)]
    assign: Literal["listed", "random"] = "listed"
    assign_block: PositiveInt = 1
    probe: ProbeConfig = ProbeConfig()
    eval: EvalConfig | None = None
    branch: BranchConfig | None = None
    engine: EngineConfig = EngineConfig()
    analysis: AnalysisConfig = AnalysisConfig()
    track: Annotated[list[Literal["tensorboard", "wandb"]], one_or_many] = Field(default_factory=list)

    @property
    def arms(self) -> list[ArmConfig]:
        """The schedule as it is run: with `assign: random`, its facts are dealt to the arms by the seed."""
        schedule = self.schedule
        if self.assign == "random":
            schedule = shuffle_facts(schedule, self.seed, self.assign_block)
        arms = []
        for arm in schedule:
            if arm.within and arm.seed is None:
                arm = arm.model_copy(update={"seed": self.seed})
            arms.append(arm)
        return arms

    def as_stored(self) -> dict[str, Any]:
        """Return the settings as JSON values that `load_config` reads back, with fact numbers as ranges."""
        stored = self.model_dump(mode="json")
        for arm in stored["schedule"]:
            arm["facts"] = format_numbers(arm["facts"])
        return stored

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.assign != "random":
            return self
        size = self.assign_block
        for position, arm in enumerate(self.schedule):
            if arm.regime in NEVER_DEALT:
                continue
            counts = Counter(fact // size for fact in set(arm.facts))
            partial = [block * size for block, count in counts.items() if count < size]
            if partial:
                raise ValueError(
                    f"assign_block deals {size} facts together, but schedule.{position} has only some of "
                    f"{min(partial)}-{min(partial) + size - 1}. Make each arm of whole blocks."
                )
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        train = self.train
        batch_tokens = train.batch_size * train.seq_len
        if batch_tokens > MAX_BATCH_TOKENS:
            raise ValueError(
                f"train.batch_size × train.seq_len is past the limit of {MAX_BATCH_TOKENS:,} tokens. "
                "batch_size counts rows, not tokens."
            )
        if self.eval and (self.eval.rows or 1) * train.seq_len > MAX_EVAL_TOKENS:
            raise ValueError(
                f"eval.rows × train.seq_len is past the limit of {MAX_EVAL_TOKENS:,} tokens. "
                f"Set eval.rows to at most {MAX_EVAL_TOKENS // train.seq_len:,}."
            )
        return self

    @model_validator(mode="after")
    def _check_branch(self) -> Self:
        if self.branch and self.train.steps <= self.branch.step:
            raise ValueError(
                f"train.steps counts the parent's steps too, so it must be above branch.step ({self.branch.step})"
            )
        if self.branch and self.out.resolve().is_relative_to(self.branch.run.resolve()):
            raise ValueError(
                f"a branch never writes to its parent, so `out` cannot be in {self.branch.run}. Choose another."
            )
        if self.corpus.first_step > self.branch_step:
            raise ValueError("corpus.first_step cannot come after the run's own first step")
        return self

    @property
    def branch_step(self) -> int:
        """The first step that the run makes itself: 0, unless it is a branch."""
        return self.branch.step if self.branch else 0

    @property
    def corpus_seed(self) -> int:
        return self.seed if self.corpus.seed is None else self.corpus.seed


def named_model(name: str, revision: str | None = None, tokenizer: str | None = None) -> ModelConfig:
    """Describe a model that was named on the command line."""
    return validate(
        ModelConfig, {"name": name, "revision": revision, "tokenizer": tokenizer}, "--model", Path.cwd()
    )
