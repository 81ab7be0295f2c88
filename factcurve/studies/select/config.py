"""The settings of `factcurve study select`. docs/studies/select.md describes each key."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from factcurve.studies.settings import Optimizer
from factcurve_core.errors import did_you_mean
from factcurve_core.settings import ConfigSection, LocalPath, PathOrHubId
from injection.config import ModelConfig, Seed, one_or_many
from injection.corpus.documents import TextUnit

Score = Literal["similarity", "perplexity", "entropy"]
SCORES: tuple[Score, ...] = get_args(Score)
Baseline = Literal["random", "task", "whole"]


class Text(ConfigSection):
    """Documents, read as a run's corpus is, or the passages of a facts file."""

    path: Annotated[list[PathOrHubId], one_or_many] = Field(default_factory=list)
    facts: PathOrHubId | None = None
    field: str = "text"
    split: str = "train"
    name: str | None = None
    unit: TextUnit = "line"
    min_characters: NonNegativeInt = 0
    skip: Annotated[int, Field(ge=0, le=2**60)] = 0
    limit: Annotated[int, Field(gt=0, le=2**60)] | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.path) == bool(self.facts):
            raise ValueError("give either `path`, for text, or `facts`, for the passages of a facts file")
        return self


class SimilaritySettings(ConfigSection):
    model: PathOrHubId = "sentence-transformers/all-MiniLM-L6-v2"
    to: Literal["centroid", "nearest"] = "centroid"


class PerplexitySettings(ConfigSection):
    model: ModelConfig = ModelConfig(name="EleutherAI/pythia-70m")
    max_tokens: PositiveInt = 512


class EntropySettings(ConfigSection):
    model: PathOrHubId = "en_core_web_sm"
    tags: Literal["universal", "fine"] = "universal"
    max_characters: Annotated[int, Field(gt=0, le=10**6)] = 20_000


class Selection(ConfigSection):
    score: Literal[Score, "combined"]
    sampling: Literal["hard", "soft"] = "hard"
    keep: Literal["high", "low"] = "high"
    weights: Literal["score", "quantile"] = "score"  # of soft sampling
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,59}$")] | None = None

    @property
    def label(self) -> str:
        if self.name:
            return self.name
        label = f"{self.score}-{self.sampling}"
        if self.keep == "low":
            label += "-low"
        if self.weights == "quantile":
            label += "-quantile"
        return label


def _check_budget(budget: float) -> float:
    if budget > 1 and (budget < 101 or budget % 1):
        raise ValueError(f"it is {budget:g}. Write a share as in 0.1, or over 100 whole tokens.")
    return budget


# Up to 1, a share of the corpus's tokens; above, a number of tokens.
Budget = Annotated[PositiveFloat, AfterValidator(_check_budget)]


class Sweep(ConfigSection):
    """Other budgets at which arms are trained, beside the study's own."""

    budgets: Annotated[list[Budget], Field(min_length=1, max_length=100)]
    arms: Annotated[list[str], one_or_many] = Field(default_factory=list)  # see SelectConfig.swept


class Evaluation(ConfigSection):
    task: Text
    general: Text
    max_tokens: PositiveInt = 65_536  # of each
    seq_len: Annotated[int, Field(ge=2, le=2**24)]
    epochs: PositiveFloat = 1
    train: Optimizer
    baselines: Annotated[list[Baseline], one_or_many] = Field(
        default_factory=lambda: list(get_args(Baseline))
    )
    random_draws: Annotated[int, Field(gt=0, le=100)] = 3
    sweep: Sweep | None = None

    @property
    def draws(self) -> list[str]:
        """The names of the random arms."""
        if "random" not in self.baselines:
            return []
        return [f"random-{draw + 1}" for draw in range(self.random_draws)]


class SelectConfig(ConfigSection):
    out: LocalPath
    seed: Seed = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    model: ModelConfig  # its tokenizer counts the budget, and `--evaluate` trains it
    corpus: Text
    task: Text | None = None
    budget: Budget = 0.1
    selections: Annotated[list[Selection], Field(min_length=1, max_length=100)]
    combine: Annotated[list[Score], Field(min_length=2)] = Field(default_factory=lambda: list(SCORES))
    similarity: SimilaritySettings = SimilaritySettings()
    perplexity: PerplexitySettings = PerplexitySettings()
    entropy: EntropySettings = EntropySettings()
    evaluate: Evaluation | None = None

    @property
    def scores(self) -> list[Score]:
        """The scores that the selections need."""
        named = {selection.score for selection in self.selections}
        return [
            score for score in SCORES if score in named or ("combined" in named and score in self.combine)
        ]

    @property
    def swept(self) -> list[str]:
        """The arms of the sweep: by default each selection, and the first random draw."""
        if not (self.evaluate and self.evaluate.sweep):
            return []
        default = [*(selection.label for selection in self.selections), *self.evaluate.draws[:1]]
        return list(dict.fromkeys(self.evaluate.sweep.arms)) or default

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        labels = [selection.label for selection in self.selections]
        for label in labels:
            if labels.count(label) > 1 or label.partition("-")[0] in (*get_args(Baseline), "untrained"):
                raise ValueError(
                    f"selections: the name '{label}' is taken. Give that selection another `name`."
                )
        known = [*labels, *(self.evaluate.draws if self.evaluate else ())]
        for arm in self.swept:
            if arm not in known:
                raise ValueError(
                    f"evaluate.sweep.arms: '{arm}' is no selection or random draw; {did_you_mean(arm, known)}"
                )
        if self.task is None and "similarity" in self.scores:
            raise ValueError("similarity needs `task`, the text to be similar to")
        if self.task is None and self.evaluate and "task" in self.evaluate.baselines:
            raise ValueError(
                "the baseline 'task' needs `task`. Give it, or leave it out of `evaluate.baselines`."
            )
        return self
