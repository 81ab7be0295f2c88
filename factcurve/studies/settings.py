"""Settings that several studies share. No torch, so that a mistake in a config is reported at once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from factcurve_core.settings import ConfigSection, LocalPath, PathOrHubId, S, read_settings, validate
from injection.config import Beta, Fraction, LrSchedule, TrainConfig, one_or_many
from injection.config_file import own_folder
from injection.corpus.documents import TextUnit

as_list = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Optimizer(ConfigSection):
    """A run's `train` section, less the lengths, which a study works out from its data."""

    batch_size: Annotated[int, Field(gt=0, le=2**20)]
    lr: PositiveFloat
    decay: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    final_ratio: Fraction = 0.1
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0
    clip: NonNegativeFloat | None = 1.0
    auxiliary_loss: bool = True
    start_token: bool | None = None
    micro_batch_size: PositiveInt | None = None
    precision: Literal["float32", "bf16"] = "float32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    activation_checkpointing: bool = False
    checkpoint_every: PositiveInt = 200

    def for_run(self, steps: int, seq_len: int, **changes: object) -> TrainConfig:
        schedule = LrSchedule(
            name=self.decay,
            warmup_steps=self.warmup_steps,
            total_steps=max(steps, self.warmup_steps + 1),
            final_ratio=self.final_ratio,
        )
        shared = self.model_dump(include=set(TrainConfig.model_fields) & set(Optimizer.model_fields))
        lengths = {"steps": steps, "seq_len": seq_len, "warm_moments": 0, "keep_checkpoints": 1}
        return TrainConfig.model_validate(shared | lengths | {"lr_schedule": schedule} | changes)


class TextSource(ConfigSection):
    """Text from files or the hub, read as a run's corpus is; or, with `source: model`, the model's own samples."""

    source: Literal["files", "model"] = "files"
    path: Annotated[list[PathOrHubId], one_or_many] = Field(default_factory=list)
    field: str = "text"
    split: str = "train"
    name: str | None = None
    unit: TextUnit = "line"

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.source == "model" and self.path:
            raise ValueError("`source: model` samples its own text, so it takes no `path`")
        if self.source == "files" and not self.path:
            raise ValueError("give a `path`, or `source: model` to sample text from the checkpoint")
        return self


class ExampleFile(ConfigSection):
    """A question-answer file, and which of its columns are which."""

    path: LocalPath
    prompt: str | None = None  # by default a column with a usual name, such as `question`
    answer: str | None = None
    template: str = "Question: {prompt}\nAnswer:"
    skip: NonNegativeInt = 0
    limit: PositiveInt | None = None

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if "{prompt}" not in template:
            raise ValueError("it needs {prompt}, which stands for the question")
        return template


class LoraSettings(ConfigSection):
    rank: Annotated[int, Field(gt=0, le=4096)] = 16
    alpha: PositiveFloat | None = None  # by default twice the rank
    modules: list[str] | None = None  # by default every linear layer but the head


def load_study(kind: type[S], path: str | Path, overrides: Sequence[str] = (), out: Path | None = None) -> S:
    """Read a study's YAML file, apply overrides such as `train.lr=1e-4`, and check it."""
    values = read_settings(Path(path), [*own_folder(Path(path)), *overrides])
    if out is not None:
        values["out"] = out.absolute()
    return validate(kind, values, str(path), Path(path).absolute().parent)
