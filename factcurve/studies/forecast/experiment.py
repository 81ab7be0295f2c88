"""The whole study: the matrix, the forecasters on held-out errors, and replay."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from analysis.report.types import Row
from factcurve.studies.examples import Example, read_examples
from factcurve.studies.folder import StudyFolder
from factcurve.studies.forecast.answering import AnsweringModel, Judge, check_extras, load_answerer, trainable
from factcurve.studies.forecast.config import METHODS, FinetuneSettings, ForecastConfig, Method
from factcurve.studies.forecast.features import Correction, Upstream, cache_upstream, describe_fix
from factcurve.studies.forecast.finetuned import Finetuned, fit_finetuned
from factcurve.studies.forecast.forecasters import NEED_THE_FIX, Forecasters, fit_forecasters
from factcurve.studies.forecast.matrix import CorrectionTrials, check_counts, right_answers, shortfalls, timed
from factcurve.studies.forecast.measures import measure
from factcurve.studies.forecast.replay import Replayer
from factcurve.studies.forecast.saved import FORECASTER, from_arrays, save_forecaster, to_arrays
from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from factcurve_core.progress import track


@dataclass(frozen=True)
class Outcome:
    upstream: Sequence[Example]  # those that were right before
    upstream_total: int
    errors: Sequence[Example]  # the training ones first
    training: int
    truth: np.ndarray  # (errors, upstream)
    fixed: np.ndarray  # (errors,)
    forecasts: dict[Method, tuple[np.ndarray, float]]  # scores on held-out errors, and the cut
    seconds: dict[str, float]  # an error: each method, "inference", "judging" and "fix"
    single: dict[str, list[Row]]
    stream: dict[str, Row]


def open_folder(config: ForecastConfig) -> StudyFolder:
    # The matrix's rows depend on none of these, and the later units carry them in their names.
    return StudyFolder(
        config.out, "forecast", config, free=["forecasters", "replay", "train_share", "near_misses"]
    )


def run_study(config: ForecastConfig, folder: StudyFolder) -> Outcome:
    check_extras(config.fix)
    all_upstream = list(dict.fromkeys(e for source in config.upstream for e in read_examples(source)))
    candidates = read_examples(config.errors)
    answerer = load_answerer(config.model, config.match, config.device)
    folder.check({f"the {name}": value for name, value in answerer.hashes.items()})
    for name, examples in (("errors", candidates), ("upstream", all_upstream)):
        folder.check({f"the {name} examples": json_hash(list(map(astuple, examples)))})
        answerer.encode(examples)  # refuses an example that is too long, before any work
    with trainable(answerer, config.fix, config.seed):
        replies = right_answers(answerer, folder, "upstream", all_upstream)
        solved = replies
        if candidates != all_upstream:
            solved = right_answers(answerer, folder, "errors", candidates)
        numbers = _choose_errors(config, answerer, folder, candidates, solved)
        errors = [candidates[n] for n in numbers]
        training = round(config.train_share * len(numbers))
        check_counts(len(replies), len(errors), training, len(all_upstream), len(candidates))
        trials = CorrectionTrials(
            answerer, config.fix, [all_upstream[n] for n in replies], list(replies.values())
        )
        answers = [span.target for span in trials.answers]
        upstream = cache_upstream(
            answerer.states(trials.answers), answers, answerer.base_logits, config.forecasters.top_k
        )

        fixes, rows = _correct_each(config, folder, trials, upstream, {n: candidates[n] for n in numbers})
        truth = np.stack([row["forgotten"] for row in rows])  # the forgetting matrix, (errors, upstream)
        fixed = np.stack([row["fixed"] for row in rows])  # (errors,)
        if not truth[:training].any():
            raise InputError(
                f"none of the {training} training corrections broke an upstream example, so there is nothing to "
                "forecast. Raise `fix.lr` or `fix.steps`, or give more examples, in a new folder."
            )

        def fit() -> dict[str, np.ndarray]:
            fitted = fit_forecasters(
                upstream, fixes[:training], truth[:training], config.forecasters, config.seed
            )
            return to_arrays(fitted)

        key = _key(config, config.forecasters.model_dump(exclude={"finetune"}), training)
        forecasters = from_arrays(folder.arrays(f"forecasters-{key}", fit), upstream)
        forecasts, seconds = _forecast(trials, folder, forecasters, fixes[training:], rows[training:])
        keys: dict[str, str] = dict.fromkeys(METHODS, key)
        finetune = config.forecasters.finetune
        if finetune:
            name = keys["representation"] = _key(config, key, finetune.model_dump())
            forecasters.finetuned, scores, seconds["representation"] = _finetune(
                config, finetune, folder, name, trials, errors, truth[:training]
            )
            forecasts["representation"] = scores, forecasters.finetuned.cut
        f1 = {m: measure(scores >= cut, truth[training:])["f1"] for m, (scores, cut) in forecasts.items()}
        save_forecaster(config.out / FORECASTER, config, trials, forecasters, f1)

        others = [example for number, example in enumerate(all_upstream) if number not in replies]
        wrong_before = None
        if others and config.replay.em_over == "all":
            wrong_before = trials.judge(others)
        replayer = Replayer(
            trials,
            config.replay,
            config.seed,
            upstream.states.split(upstream.lengths.tolist()),
            errors[training:],
            forecasts,
            truth[training:],
            wrong_before,
        )
        single, stream = _replay(config, replayer, folder, keys, fixed[training:])
    return Outcome(
        trials.examples, len(all_upstream), errors, training, truth, fixed, forecasts, seconds, single, stream
    )


def _choose_errors(
    config: ForecastConfig,
    answerer: AnsweringModel,
    folder: StudyFolder,
    candidates: Sequence[Example],
    solved: Collection[int],
) -> list[int]:
    """Return the numbers of the candidates to correct, in a random order."""
    order = np.random.default_rng([config.seed, 0]).permutation(len(candidates))
    numbers = [int(number) for number in order if number not in solved]
    if not config.near_misses:
        return numbers
    gaps = shortfalls(answerer, folder, candidates)  # (candidates,)
    nearest = set(sorted(numbers, key=lambda number: gaps[number])[: config.near_misses])
    return [number for number in numbers if number in nearest]


def _correct_each(
    config: ForecastConfig,
    folder: StudyFolder,
    trials: CorrectionTrials,
    upstream: Upstream,
    errors: Mapping[int, Example],
) -> tuple[list[Correction], list[Row]]:
    """Correct each error alone. Return what forecasters may read of each, and what it really broke and cost."""
    answerer = trials.answerer
    fixes, rows = [], []
    for number in track(list(errors), "Correcting errors"):
        row = folder.arrays(f"error-{number}", partial(trials.try_fix, errors[number]))
        states = torch.from_numpy(row.pop("states")).to(answerer.device)  # (answer tokens, width)
        change = torch.from_numpy(row.pop("change")).to(answerer.device)  # (answer tokens, vocabulary)
        answer = trials.taught(errors[number]).target if config.forecasters.answer_tokens else ()
        describe = partial(describe_fix, upstream, states, change, answer, answerer.base_logits)
        fix, describing = timed(answerer.device, describe)
        fixes.append(fix)
        rows.append(row | {"describing": np.array(describing)})
    return fixes, rows


def _key(config: ForecastConfig, *parts: Any) -> str:
    """Name a unit by the free settings that it depends on, which include the choice of errors."""
    if config.near_misses:
        parts = (*parts, config.near_misses)
    return json_hash(list(parts))[:10]


def _forecast(
    trials: CorrectionTrials,
    folder: StudyFolder,
    forecasters: Forecasters,
    fixes: Sequence[Correction],
    rows: Sequence[Row],
) -> tuple[dict[Method, tuple[np.ndarray, float]], dict[str, float]]:
    """Score held-out errors. A method's cost counts the passes over the error that it needs, but not the fix."""
    device = trials.answerer.device
    reading, fixing, comparing, judging = np.mean([row["seconds"] for row in rows], 0).tolist()
    describing = float(np.mean([row["describing"] for row in rows]))
    seconds = {"fix": fixing, "judging": judging, "inference": judging}
    if trials.fix.weights == "head":  # the matrix was built on cached states, which no other setting allows
        uncached = Judge(trials.answerer, trials.examples, trials.replies)
        seconds["inference"] = folder.result("inference-time", lambda: timed(device, uncached)[1])
    forecasts = {}
    for method in METHODS:
        scores, took = timed(device, partial(forecasters.matrix, method, fixes))
        forecasts[method] = scores, forecasters.cuts[method]
        seconds[method] = took / len(fixes)
        if method != "threshold":
            seconds[method] += reading
        if method in NEED_THE_FIX:
            seconds[method] += comparing + describing
    return forecasts, seconds


def _finetune(
    config: ForecastConfig,
    finetune: FinetuneSettings,
    folder: StudyFolder,
    key: str,
    trials: CorrectionTrials,
    errors: Sequence[Example],
    truth: np.ndarray,
) -> tuple[Finetuned, np.ndarray, float]:
    """Fit on the errors that `truth` has rows for. Return that, the scores of the others, and the seconds of each."""
    spare = load_answerer(config.model, config.match, config.device)
    spans = list(map(trials.taught, errors))
    training, held_out = spans[: len(truth)], spans[len(truth) :]
    fit = partial(
        fit_finetuned, spare, trials.answers, training, truth, config.forecasters, finetune, config.seed
    )
    finetuned = Finetuned.from_arrays(folder.arrays(f"finetuned-{key}", lambda: fit().to_arrays()))
    scores, took = timed(spare.device, partial(finetuned.scorer(spare), held_out))
    return finetuned, scores, took / len(held_out)


def _replay(
    config: ForecastConfig,
    replayer: Replayer,
    folder: StudyFolder,
    forecaster_keys: Mapping[str, str],
    fixed: np.ndarray,
) -> tuple[dict[str, list[Row]], dict[str, Row]]:
    settings, held_out = replayer.settings, len(replayer.errors)
    methods = list(dict.fromkeys(settings.methods))
    count, length = (held_out if n is None else min(n, held_out) for n in (settings.single, settings.stream))
    how = settings.model_dump(exclude={"methods", "single", "stream", "candidates"})

    def name(method: str) -> str:
        depends_on: int | str = forecaster_keys.get(method, False)
        if method == "mir":
            depends_on = settings.candidates
        return f"{method}-{_key(config, how, held_out, depends_on)}"

    single: dict[str, list[Row]] = {method: [] for method in methods if count}
    for number, method in track([(n, m) for n in range(count) for m in methods], "Replaying, single errors"):
        if method == "none" and not replayer.wrong_before:  # the matrix holds it already
            row = {"fixed": bool(fixed[number]), "right": int((~replayer.truth[number]).sum())}
        else:
            row = folder.result(f"single-{name(method)}-{number}", partial(replayer.single, method, number))
        single[method].append(row)
    stream = {
        str(method): folder.result(
            f"stream-{name(method)}-{length}", partial(replayer.stream, method, length)
        )
        for method in track(methods if length else [], "Replaying, streams")
    }
    return single, stream
