"""How often must a fact appear to be learned? By the x-intercept, by a model, and by measurement.

Throughout, a schedule's gain is the one that is left when its next encounter would be due: one spacing
after the last. The peak would not do, since one encounter reaches it however rare the fact is.
The spacing is the steps between encounters. Flags, arguments and JSON keys call it `interval`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from analysis.stats.bootstrap import ratio
from analysis.stats.design import crowding, gather_notes
from analysis.stats.estimates import Estimate, estimate
from analysis.stats.groups import REPLACED
from analysis.stats.results import Group
from analysis.stats.run import Analysis, remeasure
from analysis.stats.setups import hash_of
from analysis.stats.verdicts import Verdict
from analysis.threshold.accumulation import PARAMETERS, Accumulation, Prediction, decades_beyond, predict
from analysis.threshold.fit import SPARSER, ThresholdFit
from analysis.threshold.sweeps import Sweep, find_sweeps, interval_in_tokens
from factcurve_core.errors import InputError, did_you_mean
from probes.log.notices import Notice
from probes.measures import SPECIFIC, Measure

DOUBLING = math.log(2)
HALF = 0.5
LONGEST = 1e9  # steps; a spacing past this counts as unbounded
MAX_PREDICTIONS = 200
POOR_FIT = 0.12
UNKNOWN = Estimate()


@dataclass(frozen=True)
class GroupThreshold:
    arm: str
    regime: str
    kind: str
    distinguishable: bool | None
    x_intercept_log10_steps: Estimate = UNKNOWN
    x_intercept_log10_tokens: Estimate = UNKNOWN
    times: int | None = None  # the count that `interval_steps` is for; None where a corpus size sets it
    interval_steps: Estimate = UNKNOWN  # 0 if no spacing reaches the gain, infinite if every one does
    interval_tokens: Estimate = UNKNOWN
    decades_beyond_data: float = math.nan
    encounters_needed: Estimate = UNKNOWN  # in the corpus, if its size was given
    model: dict[str, Estimate] | None = None
    predictions: tuple[Prediction, ...] = ()
    notes: tuple[Notice, ...] = ()
    # The measure includes familiarity, and the verdict is that nothing was learned.
    only_likelier: bool = False

    @property
    def undetermined(self) -> bool:
        """Whether the data allow both that no spacing reaches the gain and that every one does."""
        return self.interval_steps.low == 0 and math.isinf(self.interval_steps.high)


@dataclass(frozen=True)
class Thresholds:
    source: str
    gain: float
    tokens_per_step: int | None
    corpus_steps: float | None
    groups: tuple[GroupThreshold, ...]
    sweeps: tuple[Sweep, ...]
    predicted_by: str | None  # the other run whose model predicts the sweeps
    warnings: tuple[Notice, ...]
    measure: str  # for a share, `gain` and every predicted or measured gain is a level
    seeds: int
    verdicts: tuple[Verdict, ...]

    @property
    def notes(self) -> list[Notice]:
        """Those of the groups that have a gain."""
        return gather_notes(
            (g.arm, g.kind, g.notes if g.distinguishable is not False else ()) for g in self.groups
        )


def for_knowledge(result: Analysis) -> Analysis:
    """A threshold in log probability is mostly one of familiarity, so use the foils where the log has them."""
    has_foils = result.prepared is not None and SPECIFIC in result.prepared.scores
    return remeasure(result, SPECIFIC) if has_foils and result.measure.includes_familiarity else result


def find_thresholds(
    result: Analysis | Sequence[Analysis],
    gain: float = DOUBLING,
    *,
    level: float | None = None,
    times: Sequence[int] = (),
    intervals: Sequence[int] = (),
    corpus_tokens: float | None = None,
    from_arm: str | None = None,
    from_run: Analysis | Sequence[Analysis] | None = None,
) -> Thresholds:
    """Find the longest spacing that leaves `gain`, or an accuracy of `level`, and predict other schedules.

    The count of encounters is the largest of `times`, or as many as fit into `corpus_tokens`, or else each
    arm's own. Predictions are made for every pair of `intervals` and `times`. A sweep of spacings is predicted
    from one arm, of this run or of `from_run`. Several runs are pooled as the seeds of one.
    """
    fit = ThresholdFit(result)
    settings = fit.first.settings
    goal, tokens = check_goal(fit.measure, gain, level), settings.tokens_per_step
    check_request(times, intervals, corpus_tokens)
    predictor = ThresholdFit(from_run) if from_run else fit
    arms = {group.arm for group in predictor.first.groups}
    if from_arm and from_arm not in arms:
        raise InputError(
            f"{predictor.source} has no injected arm '{from_arm}'; {did_you_mean(from_arm, arms)}"
        )
    warnings = list(fit.warnings)
    if from_run:
        warnings += _differences(fit.first, predictor.first)
    corpus_steps = None
    if corpus_tokens:
        if not tokens:
            raise InputError(f"{fit.source} does not give its tokens per step. Give --tokens-per-step.")
        corpus_steps = corpus_tokens / tokens
        if corpus_steps < 1:
            raise InputError(f"a corpus of {corpus_tokens:g} tokens is less than one step of {tokens:,}")
    groups = tuple(
        _group_threshold(fit, group, goal, times, intervals, corpus_steps) for group in fit.groups.values()
    )
    sweeps = find_sweeps(fit, predictor, goal, from_arm)
    if from_run and not sweeps:
        raise InputError(f"{fit.source} has no arms of one regime that differ in spacing, so none to predict")
    return Thresholds(
        source=fit.source,
        gain=goal,
        tokens_per_step=tokens,
        corpus_steps=corpus_steps,
        groups=groups,
        sweeps=sweeps,
        predicted_by=predictor.source if from_run else None,
        warnings=tuple(warnings),
        measure=settings.measure,
        seeds=len(fit.pool.runs),
        verdicts=fit.verdicts,
    )


def _differences(result: Analysis, other: Analysis) -> list[Notice]:
    """Refuse a run whose numbers are on another scale, and warn of one that was trained otherwise."""
    scales = [
        (r.settings.resamples, r.settings.measure, r.log and (r.log.span, r.log.reduce))
        for r in (result, other)
    ]
    if scales[0] != scales[1]:
        raise InputError(
            f"{other.source} cannot predict {result.source}: both must be per-step logs, analysed with the same "
            "span, reduction, measure and resamples"
        )

    tokenizers = {hash_of(run, "tokenizer") for run in (result, other)} - {None}
    if len(tokenizers) > 1 and result.measure.per_token and result.log and result.log.reduce == "mean":
        raise InputError(
            f"{other.source} has another tokenizer, so gains per token do not compare. Add --reduce sum."
        )

    def training(run: Analysis) -> dict[str, object]:
        config = run.meta.get("config") or {}
        rates = {key: config.get("train", {}).get(key) for key in ("lr", "lr_schedule", "weight_decay")}
        described = {key: run.meta.get(key) for key in ("model", "revision", "first_step")}
        corpus = {key: value for key, value in config.get("corpus", {}).items() if key in ("source", "path")}
        return described | rates | {"tokens per step": run.settings.tokens_per_step, "corpus": corpus}

    changed = [key for key, value in training(result).items() if value != training(other)[key]]
    if result.log and other.log and not result.measure.jumps:
        rates = crowding(result.log), crowding(other.log)
        if max(rates) > SPARSER * min(rates):
            changed.append(f"passages injected per step ({rates[1]:.2g} against {rates[0]:.2g})")
    text = f"{other.source} differs in {', '.join(changed)}, and its model holds only for its own training."
    return [Notice("unlike-training", text)] if changed else []


def check_goal(measure: Measure, gain: float, level: float | None) -> float:
    """Return the value that counts as learned."""
    if measure.is_share:
        if gain != DOUBLING:
            raise InputError("a threshold in accuracy is for a level, not a gain. Give --level, such as 0.5.")
        if level is not None and not 0 < level < 1:
            raise InputError(f"the level must be an accuracy between 0 and 1, not {level:g}")
        return level or HALF
    if level is not None:
        raise InputError(
            f"--level is an accuracy. Add --measure accuracy, or give a --gain in {measure.name}."
        )
    if not 0 < gain < math.inf:
        raise InputError(f"the gain must be above 0, not {gain}")
    return gain


def check_request(times: Sequence[int], intervals: Sequence[int], corpus: float | None) -> None:
    if not all(1 <= value <= LONGEST for value in (*times, *intervals)):
        raise InputError(f"spacings and counts of encounters must be from 1 to {LONGEST:,.0f}")
    if max(1, len(times)) * len(intervals) > MAX_PREDICTIONS:
        raise InputError(f"the limit is {MAX_PREDICTIONS} pairs of a spacing and a count")
    if corpus is not None and times:
        raise InputError("give either --times or --corpus-tokens: a corpus size sets the count of encounters")
    if corpus is not None and not 0 < corpus < 1e21:
        raise InputError(f"the corpus must hold more than 0 and fewer than 1e21 tokens, not {corpus:g}")


def longest_interval(model: Accumulation, gain: float, times: int, corpus_steps: float | None) -> np.ndarray:
    """Return draws of the longest spacing that leaves `gain`: a scan for the last crossing, then bisection."""

    def reaches(interval: np.ndarray) -> np.ndarray:
        count = np.floor(corpus_steps / interval + 1e-9) if corpus_steps else np.full(interval.shape, times)
        return model.gain(interval, np.maximum(count, 1), interval) >= gain

    grid = np.geomspace(1, corpus_steps or LONGEST, 31)
    reached = np.hstack([reaches(np.array([[interval]])) for interval in grid])  # (draws, grid)
    last = len(grid) - 1 - reached[:, ::-1].argmax(1)  # (draws,) the last point that reaches it
    low, high = grid[last], grid[np.minimum(last + 1, len(grid) - 1)]
    for _ in range(12):
        middle = np.sqrt(low * high)
        good = reaches(middle[:, None])[:, 0]
        low, high = np.where(good, middle, low), np.where(good, high, middle)
    longest = np.where(reached.any(1), low, 0)
    return np.where(reached[:, -1], corpus_steps or np.inf, longest)


def _group_threshold(
    fit: ThresholdFit,
    group: Group,
    gain: float,
    times: Sequence[int],
    intervals: Sequence[int],
    corpus_steps: float | None,
) -> GroupThreshold:
    key = group.arm, group.kind
    model, curve = fit.models.get(key), fit.curves.get(key)
    notes = list(fit.schedule_notes(group))
    threshold = GroupThreshold(group.arm, group.regime, group.kind, fit.distinguishable(group))
    if group.replaced:
        return replace(threshold, notes=(REPLACED,))
    if fit.first.log and not group.injected:
        text = "No threshold: it needs the steps at which the facts were shown."
        return replace(threshold, notes=(Notice("no-prediction", text),))
    if threshold.distinguishable is False:
        what = "What one encounter adds" if fit.measure.jumps else "What it learned"
        return replace(
            threshold,
            notes=(Notice("no-gain", f"{what} cannot be told from noise, so it has no threshold."), *notes),
        )
    threshold = replace(
        threshold,
        x_intercept_log10_steps=group.get("x_intercept_log10_steps"),
        x_intercept_log10_tokens=group.get("x_intercept_log10_tokens"),
        only_likelier=key in fit.not_learned,
    )
    notes += fit.steadiness_notes(group)
    if threshold.only_likelier:
        notes.append(
            Notice(
                "only-likelier", "These answers only became likelier, so this is a threshold of familiarity."
            )
        )
    if model is None:
        unfit = "No prediction: it needs 2 facts with the same spacing, a gain, and 6 scored steps of their curve."
        if curve and not curve.shows_decay:
            unfit = "No prediction: the run ends too soon after the last encounter."
        return replace(threshold, notes=(Notice("no-prediction", unfit), *notes))
    counts = list(times) or [group.encounters or 1]
    draws = longest_interval(model, gain, max(counts), corpus_steps)
    longest = estimate(draws)
    if corpus_steps:  # also where no spacing is short enough, which gives 0
        spacing = max(longest.value, 1)
        beyond = decades_beyond(model, spacing, corpus_steps / spacing)
    else:
        beyond = decades_beyond(model, longest.value, max(counts))
    notes += _model_notes(group, model, repeated=bool(corpus_steps) or max(counts) > 1)
    notes += _answer_notes(model, gain, longest, beyond)
    predictions = []
    for interval in intervals:
        if corpus_steps:
            predictions.append(predict(model, interval, max(1, int(corpus_steps // interval))))
        else:
            predictions += [predict(model, interval, count) for count in counts]
    needed = Estimate()
    if corpus_steps:
        needed = estimate(np.where(draws > 0, np.floor(ratio(np.array(corpus_steps), draws) + 1e-6), np.inf))
    return replace(
        threshold,
        times=None if corpus_steps else max(counts),
        interval_steps=longest,
        interval_tokens=interval_in_tokens(longest, fit.first),
        decades_beyond_data=beyond,
        encounters_needed=needed,
        model={name: estimate(getattr(model, name)) for name in PARAMETERS}
        | {"peak_step": Estimate(model.peak_step), "misfit": Estimate(model.misfit)},
        predictions=tuple(predictions),
        notes=tuple(notes),
    )


def _model_notes(group: Group, model: Accumulation, repeated: bool) -> Iterator[Notice]:
    copies = (group.copies or 0) / (group.encounters or 1)
    if copies > 1:
        yield Notice(
            "copies", f"An encounter here is {copies:.3g} copies in one batch, and so is each predicted one."
        )
    if not group.final_gain.known:
        yield Notice(
            "uncorrected", "Without controls, the prediction takes drift for learning or forgetting."
        )
    if group.encounters == 1 and repeated:
        yield Notice(
            "one-encounter",
            "One encounter shows nothing of saturation, so gains from many are probably too high.",
        )
    if model.misfit > POOR_FIT:
        yield Notice(
            "poor-fit",
            "The model fits this curve poorly, or the curve is noisy, so take its predictions as rough.",
        )


def _answer_notes(model: Accumulation, gain: float, longest: Estimate, beyond: float) -> Iterator[Notice]:
    if model.floor is not None and model.floor[0] >= gain:
        yield Notice(
            "level-too-low",
            f"Before any encounter, the arm already reaches {model.floor[0]:.0%}. Ask for a higher --level.",
        )
    elif longest.low == 0 and math.isinf(longest.high):
        yield Notice(
            "unbounded",
            "The data do not bound the threshold. It needs more facts, or a longer run after the injections.",
        )
    elif longest.value == 0:
        what = "gain" if model.floor is None else "level"
        yield Notice(
            "never-reached",
            f"No spacing reaches the {what}. Ask for a smaller --{what}, or more encounters.",
        )
    elif math.isinf(longest.value):
        yield Notice("always-reached", "The run shows too little forgetting to set a longest spacing.")
    elif beyond > 1:
        yield Notice(
            "extrapolated",
            "The prediction runs over ten times as long as the data; its confidence interval assumes the law of decay.",
        )
