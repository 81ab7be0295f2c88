"""The settings of `factcurve study forecast`. docs/studies/forecast.md describes each key."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from factcurve.studies.settings import ExampleFile, LoraSettings, as_list
from factcurve_core.settings import ConfigSection, LocalPath
from injection.config import ModelConfig, Seed, one_or_many

Method = Literal["threshold", "fixed-logit", "trainable-logit", "representation"]
METHODS: tuple[Method, ...] = get_args(Method)
Picker = Literal["none", "random", "mir", Method, "oracle"]
Match = Literal["whole", "start"]


class FixSettings(ConfigSection):
    """How one error is corrected."""

    weights: Literal["head", "lora", "all"] = "head"
    optimizer: Literal["adam", "sgd"] = "adam"
    lr: PositiveFloat
    steps: Annotated[int, Field(gt=0, le=10**5)] = 30
    clip: PositiveFloat | None = 1.0
    lora: LoraSettings = LoraSettings()


class FinetuneSettings(ConfigSection):
    """The representation of Jin and Ren's code, with its defaults."""

    steps: PositiveInt = 10_000
    lr: PositiveFloat = 5e-6
    errors: Annotated[int, Field(gt=0, le=2**12)] = 8  # in a step, each with two upstream examples
    width: Annotated[int, Field(gt=0, le=2**14)] = 768


class ForecasterSettings(ConfigSection):
    top_k: Annotated[int, Field(ge=2)] = 100
    answer_tokens: bool = True
    width: Annotated[int, Field(gt=0, le=2**14)] = 128
    steps: PositiveInt = 400
    pairs: Annotated[int, Field(ge=2, le=2**16)] = 64
    lr: PositiveFloat = 1e-3
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    tune_cuts: bool = True
    finetune: FinetuneSettings | None = None


class ReplaySettings(ConfigSection):
    methods: Annotated[list[Picker], one_or_many] = Field(
        default_factory=lambda: [m for m in get_args(Picker) if m != "mir"]
    )
    examples: PositiveInt = 8
    candidates: PositiveInt = 64  # those among which `mir` chooses
    every: PositiveInt = 10
    weight: NonNegativeFloat = 1.0
    single: NonNegativeInt | None = None  # how many held-out errors; by default all
    stream: NonNegativeInt | None = None
    em_over: Literal["right", "all"] = "right"


class ForecastConfig(ConfigSection):
    out: LocalPath
    seed: Seed = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    model: ModelConfig
    upstream: Annotated[list[ExampleFile], Field(min_length=1), as_list]
    errors: ExampleFile
    near_misses: Annotated[int, Field(ge=2)] | None = None  # keep only so many errors, the nearest to right
    match: Match = "whole"
    train_share: Annotated[float, Field(gt=0, lt=1)] = 0.6
    fix: FixSettings
    forecasters: ForecasterSettings = ForecasterSettings()
    replay: ReplaySettings = ReplaySettings()

    @model_validator(mode="after")
    def _check_replay(self) -> Self:
        replay = self.replay
        replays = set(replay.methods) - {"none"} and (replay.single, replay.stream) != (0, 0)
        if replays and replay.every > self.fix.steps:
            raise ValueError(
                f"replay.every is {replay.every}, so a fix of {self.fix.steps} steps would replay nothing. Lower it."
            )
        if "mir" in replay.methods and replay.candidates <= replay.examples:
            raise ValueError(
                f"replay.candidates is {replay.candidates}, which leaves `mir` no choice of its {replay.examples} "
                "examples. Raise it."
            )
        return self
