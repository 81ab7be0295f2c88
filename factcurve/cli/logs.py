"""What the commands that read logs share: their options, and opening a log."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve_core.errors import InputError
from probes.measures import LOGPROB, MEASURES

if TYPE_CHECKING:
    from analysis import Analysis


def _metric(*names: str, **options: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Metrics", case_sensitive=False, **options)


def _released(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Logs that do not describe themselves")


Preset = StrEnum("Preset", {"paper": "paper", "reference_code": "reference-code"})
Span = StrEnum("Span", ["target", "first", "sentence"])
Reduce = StrEnum("Reduce", ["mean", "sum"])
Measure: Any = StrEnum("Measure", list(MEASURES))  # type: ignore[misc]
DEFAULT_MEASURE = Measure(LOGPROB.name)
MEASURES_HELP = " ".join(f"{measure.name}: {measure.description}." for measure in MEASURES.values())
LogArgument = Annotated[
    Path, typer.Argument(metavar="LOG", help="A log.h5, a run's folder, or a log released by Chang et al.")
]
MeasureOption = Annotated[Measure, _metric(help=MEASURES_HELP)]
ThresholdMeasureOption = Annotated[
    Measure | None, _metric(help=MEASURES_HELP, show_default="specific, or logprob in a log without foils")
]
AllContrasts = Annotated[
    bool, _metric("--all-contrasts", help="Contrast every pair of arms, also where there are many.")
]
PresetOption = Annotated[
    Preset, _metric(help="Sets the IQR factor: 1.5 as Chang et al. state, or their code's 2.")
]
Window = Annotated[int | None, _metric(help="Steps in which a peak is sought. Default: the run's, or 50.")]
IqrFactor = Annotated[float | None, _metric(help="Width of the outlier filter; inf turns it off.")]
SpanOption = Annotated[Span, _metric(help="Score the target, its first token, or the whole sentence.")]
ReduceOption = Annotated[Reduce, _metric(help="How the span's tokens are combined.")]
FitFrom = Annotated[int, _metric(help="First t of the decay fit, in steps after the peak.")]
FitTo = Annotated[int | None, _metric(help="Last t of the decay fit. Default: the last that all arms have.")]
Resamples = Annotated[int, _metric(help="Bootstrap resamples.")]
Seed = Annotated[int, _metric(help="Seed of the bootstrap.")]
Schedule = Annotated[Path | None, _released("YAML list of arms, or a run's config. Default: the paper's.")]
Facts = Annotated[str | None, _released("The facts file, to give the probes their text.")]
TokensPerStep = Annotated[int | None, _released("Batch size times row length.")]


def whole_numbers(values: list[str] | None, option: str) -> list[int]:
    words = [word.strip() for value in values or () for word in value.split(",")]
    if not all(word.isdecimal() and len(word) < 20 and (word == "0" or word[0] != "0") for word in words):
        raise InputError(f"{option} takes whole numbers with commas between them, as in 10,100,1000")
    return list(dict.fromkeys(map(int, words)))


def seeds_in(path: Path) -> list[Path]:
    """The logs in a folder of a sweep's seeds, or else the path itself."""
    return sorted(path.glob("seed-*/log.h5")) or [path]


def description(schedule: Path | None, facts: str | None, tokens_per_step: int | None) -> dict[str, Any]:
    """Return the reader's arguments for what a released log does not say."""
    if tokens_per_step is not None and tokens_per_step < 1:
        raise InputError(f"--tokens-per-step must be at least 1, not {tokens_per_step}")
    arguments: dict[str, Any] = {"tokens_per_step": tokens_per_step}
    if schedule:
        from injection.schedule import expand_schedule, read_schedule

        arms = read_schedule(schedule)
        arguments["schedule"] = lambda n_facts: expand_schedule(arms, n_facts)
    if facts:
        from fictional_knowledge import load_facts

        arguments["facts"] = load_facts(facts)
    return arguments


@dataclass(frozen=True)
class Reader:
    """The options that say how a log is read and measured."""

    preset: Preset
    window: int | None
    iqr_factor: float | None
    span: Any
    reduce: Any
    fit_from: int
    fit_to: int | None
    resamples: int
    seed: int
    schedule: Path | None
    tokens_per_step: int | None
    measure: Any
    all_contrasts: bool = False
    between: str | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Reader":
        return cls(**{field.name: options[field.name] for field in fields(cls) if field.name in options})

    def analyze(self, path: Path, by: str | None = None, facts: str | None = None) -> "Analysis":
        from analysis import Settings, analyze
        from analysis.stats.run import analyze_curves
        from analysis.stats.splits import overlap_file
        from probes.reading import detect_format, read_log
        from probes.released.losses import ASSUMED_BATCH, PAPER_TOKENS_PER_STEP
        from probes.released.mean_curves import read_mean_curves

        chosen = {field.name: getattr(self, field.name) for field in fields(Settings)}
        chosen["preset"], chosen["measure"] = self.preset.value, self.measure.value
        if self.between is not None:
            chosen["between"] = tuple(whole_numbers([self.between], "--between"))
        settings = Settings(**chosen)
        if by:
            overlap_file(by)  # refuse a mistake before the log is read
        if detect_format(path)[0] != "mean-curves":
            described = description(self.schedule, facts, self.tokens_per_step)
            return analyze(
                read_log(path, self.span.value, self.reduce.value, tokens=False, **described), settings, by
            )
        asked = by or facts or self.schedule or self.between or self.window or self.iqr_factor is not None
        if asked or (self.span, self.reduce, self.measure) != ("target", "mean", DEFAULT_MEASURE):
            raise InputError(
                f"{path} holds finished mean curves, so only --fit-from, --fit-to and --tokens-per-step can "
                "apply. Use the per-step log for the other options."
            )
        settings = replace(settings, tokens_per_step=self.tokens_per_step or PAPER_TOKENS_PER_STEP)
        result = analyze_curves(read_mean_curves(path), str(path), settings)
        return result if self.tokens_per_step else replace(result, warnings=(*result.warnings, ASSUMED_BATCH))
