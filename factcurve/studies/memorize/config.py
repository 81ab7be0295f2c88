"""The settings of `factcurve study memorize`. docs/studies/memorize.md describes each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from factcurve.studies.settings import ExampleFile, LoraSettings, Optimizer, TextSource
from factcurve_core.settings import ConfigSection, LocalPath
from injection.config import Fraction, ModelConfig, Seed

Name = Annotated[str, Field(min_length=1, max_length=80)]
Ratio = Annotated[float, Field(ge=0, le=1000)]
_FILE_KEYS = {"path", "prompt", "answer", "template", "skip"}
_KEYS = {
    "key-value": set(),
    "arithmetic": set(),
    "dates": set(),
    "facts": {"path", "skip"},
    "file": _FILE_KEYS,
}


class Data(ConfigSection):
    source: Literal["file", "key-value", "facts", "dates", "arithmetic"] = "file"
    count: Annotated[int, Field(gt=0, le=10**6)] | None = None  # after filtering; by default all of a file
    held_out: Annotated[int, Field(ge=0, le=10**6)] = 0  # so many more, which are only measured
    unknown_only: bool = True
    path: LocalPath | None = None
    prompt: str | None = None
    answer: str | None = None
    template: str | None = None
    skip: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        given = _FILE_KEYS.intersection(self.model_dump(exclude_defaults=True))
        unused = sorted(given - _KEYS[self.source])
        if unused:
            raise ValueError(f"`source: {self.source}` takes no `{unused[0]}`")
        if self.source == "file" and not self.path:
            raise ValueError("give a `path`, or a `source`: key-value, facts, dates or arithmetic")
        if not self.path and not self.count:
            raise ValueError(f"`source: {self.source}` needs a `count` of examples to generate")
        if self.template is not None and "{prompt}" not in self.template:
            raise ValueError("`template` needs {prompt}, which stands for the question")
        return self

    @property
    def file(self) -> ExampleFile:
        return ExampleFile(**self.model_dump(include=_FILE_KEYS, exclude_none=True))


class StageConfig(ConfigSection):
    data: Data
    epochs: Annotated[int, Field(gt=0, le=10**5)]  # the cap
    lr: PositiveFloat | None = None


class Treatment(ConfigSection):
    """What a method does in one stage. The last three replace the stage's own."""

    random_words: Ratio = 0
    generic_text: Ratio = 0
    replay: Fraction = 0
    ewc: NonNegativeFloat = 0
    kl: NonNegativeFloat = 0
    kl_reverse: bool = False
    lora: LoraSettings | None = None
    data: Data | None = None
    epochs: Annotated[int, Field(gt=0, le=10**5)] | None = None
    lr: PositiveFloat | None = None


class Method(ConfigSection):
    name: Name
    stages: dict[PositiveInt, Treatment] = Field(default_factory=dict)  # by the stage's number, from 1
    against: list[Name] = Field(default_factory=list)  # other methods to compare it with, fact by fact


class Stop(ConfigSection):
    loss: NonNegativeFloat = 1e-4
    times: PositiveInt = 5
    accuracy: Annotated[float, Field(gt=0, le=1)] | None = None


class Mixing(ConfigSection):
    words: Annotated[int, Field(gt=0, le=10**4)] = 50
    word_list: LocalPath | None = None  # by default the whole words among the model's tokens
    show_words: bool = True  # the prompt shows the random words, and the answer repeats them
    text: TextSource = TextSource(source="model")


class Curve(ConfigSection):
    every: PositiveInt = 1
    facts: PositiveInt | None = None  # the first so many of stage 1; by default all


class MemorizeConfig(ConfigSection):
    out: LocalPath
    seed: Seed = 0
    model: ModelConfig
    train: Optimizer
    stages: Annotated[list[StageConfig], Field(min_length=2, max_length=100)]
    methods: Annotated[list[Method], Field(min_length=1, max_length=100)] = Field(
        default=[Method(name="none")]
    )
    stop: Stop = Stop()
    mixing: Mixing = Mixing()
    probe: Curve = Curve()

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        names = [method.name.casefold() for method in self.methods]
        for method in self.methods:
            where, first = f"methods: '{method.name}'", method.stages.get(1, Treatment())
            if names.count(method.name.casefold()) > 1:
                raise ValueError(f"{where} is given twice")
            last = max(method.stages, default=0)
            if last > len(self.stages):
                raise ValueError(f"{where} names stage {last}, but there are {len(self.stages)}")
            others = [other.name for other in self.methods if other is not method]
            unknown = [name for name in method.against if name not in others]
            if unknown:
                raise ValueError(
                    f"{where} has '{unknown[0]}' in `against`, but the other methods are: "
                    f"{', '.join(others) or '(there are no others)'}"
                )
            if first.replay:
                raise ValueError(f"{where} has `replay` in stage 1, where there is nothing to replay")
            if first.data:
                raise ValueError(f"{where} changes the `data` of stage 1, on which all methods are compared")
        return self

    def treatments(self, method: Method) -> list[Treatment]:
        """Return a method's whole treatment of each stage, with the stage's own settings filled in."""
        filled = []
        for number, stage in enumerate(self.stages, 1):
            treatment = method.stages.get(number, Treatment())
            update = {
                "data": treatment.data or stage.data,
                "epochs": treatment.epochs or stage.epochs,
                "lr": treatment.lr or stage.lr or self.train.lr,
            }
            filled.append(treatment.model_copy(update=update))
        return filled
