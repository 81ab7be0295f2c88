"""The settings of `factcurve study forgetting`. docs/studies/forgetting.md describes each key."""

import itertools
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from factcurve.studies.settings import Optimizer, TextSource, as_list
from factcurve_core.settings import ConfigSection, LocalPath
from injection.config import ModelConfig, Seed

MAX_RUNS = 10_000


class Rows(TextSource):
    """Text, or token files."""

    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    max_tokens: PositiveInt | None = None  # how much text to tokenise


class Grid(ConfigSection):
    tokens: Annotated[list[PositiveInt], as_list, Field(min_length=1)]
    p: Annotated[list[Annotated[float, Field(ge=0, le=0.99)]], as_list] = Field(default=[0.0])
    anchor: Annotated[list[PositiveFloat], as_list] = Field(default=[])
    anchor_sizes: PositiveInt | None = None  # anchors are run at p = 0, at so many of the smallest `tokens`


class HeldOut(ConfigSection):
    domain_tokens: PositiveInt = 32_768
    pretraining_tokens: PositiveInt = 32_768


class Search(ConfigSection):
    """How the bottom of a U-curve is found."""

    checks_per_epoch: PositiveFloat = 4
    patience: PositiveInt = 4
    max_epochs: Annotated[float, Field(gt=0, le=10**4)] = 20


class Cell(NamedTuple):
    tokens: int
    p: float
    anchor: float


class ForgettingConfig(ConfigSection):
    out: LocalPath
    seed: Seed = 0
    models: Annotated[list[ModelConfig], as_list, Field(min_length=1)]
    domain: Rows
    validation: Rows | None = None  # by default, rows that are held out of `domain`
    pretraining: Rows
    pool_tokens: PositiveInt | None = None
    seq_len: Annotated[int, Field(ge=2, le=2**24)]
    grid: Grid
    train: Optimizer
    spacing: Literal["random", "even"] = "random"
    held_out: HeldOut = HeldOut()
    search: Search = Search()
    measure_at: Literal["minimum", "end"] = "minimum"  # where the pretraining loss is taken
    rewarm_steps: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if "model" in (self.domain.source, self.validation and self.validation.source):
            raise ValueError("only `pretraining` can have `source: model`; the domain needs a `path`")
        sizes: list[tuple[str, int | None]] = [("grid.tokens", tokens) for tokens in self.grid.tokens]
        sizes.append(("pool_tokens", self.pool_tokens))
        sizes += [(f"held_out.{name}", tokens) for name, tokens in self.held_out]
        for key, tokens in sizes:
            if tokens and tokens < self.seq_len:
                raise ValueError(f"{key}: {tokens} is less than one row of seq_len {self.seq_len}")
        anchored = len(self.grid.tokens[: self.grid.anchor_sizes]) * len(self.grid.anchor)
        runs = len(self.models) * (len(self.grid.tokens) * len(self.grid.p) + anchored)
        if not 0 < runs <= MAX_RUNS:
            raise ValueError(f"the grid has {runs:,} runs, but must have between 1 and {MAX_RUNS:,}")
        if len(set(self.models)) < len(self.models):
            raise ValueError("models: one is given twice")
        if self.train.lr * max(self.grid.anchor, default=0) > 1:
            raise ValueError("grid.anchor times train.lr is above 1, so the decay would overshoot its anchor")
        return self

    def cells(self) -> list[Cell]:
        """Return one model's runs. The unique tokens are rounded down to whole rows."""
        tokens = sorted({count // self.seq_len * self.seq_len for count in self.grid.tokens})
        mixed = itertools.product(tokens, self.grid.p, [0.0])
        anchored = itertools.product(tokens[: self.grid.anchor_sizes], [0.0], self.grid.anchor)
        cells = {Cell(*cell) for cell in (*mixed, *anchored)}
        return sorted(cells, key=lambda cell: (cell.tokens, cell.anchor, cell.p))
