"""A saved forecaster, and asking it which examples a new correction will break.

The file is a NumPy archive without pickles: `format_version`, `about` (UTF-8 JSON), the upstream examples' cached
states and logits, and what was fitted. Version 2 adds a finetuned representation, which takes the frozen one's place.
A file without one is still written as version 1.
"""

import json
from collections.abc import Mapping
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factcurve.studies.examples import Example
from factcurve.studies.forecast.answering import check_extras, load_answerer, trainable
from factcurve.studies.forecast.config import METHODS, FixSettings, ForecastConfig, Match, Method
from factcurve.studies.forecast.features import Correction, Upstream, describe_fix
from factcurve.studies.forecast.finetuned import Finetuned
from factcurve.studies.forecast.forecasters import NEED_THE_FIX, TRAINED, Encoder, Forecasters
from factcurve.studies.forecast.matrix import CorrectionTrials
from factcurve_core.checksums import Damaged, read_arrays, write_arrays
from factcurve_core.errors import InputError
from factcurve_core.settings import ConfigSection, validate
from injection.config import ModelConfig, Seed, named_model
from injection.pretrained import choose_device
from probes.scoring.spans import TokenSpan

FORMAT_VERSION = 2
FORECASTER = "forecaster.npz"
MAX_BYTES = 2**34


class About(ConfigSection):
    model: ModelConfig
    hashes: dict[str, str]
    seed: Seed
    match: Match
    template: str
    fix: FixSettings
    answer_tokens: bool
    f1: dict[Method, float | None]  # on held-out errors
    examples: list[tuple[str, str, tuple[str, ...]]]  # prompt, answer, aliases
    # The prompt's and the model's tokens, and where the latter start.
    replies: list[tuple[tuple[int, ...], int]]


def to_arrays(forecasters: Forecasters) -> dict[str, np.ndarray]:
    weights = {
        f"{method}.{name}": value.cpu().numpy()
        for method, encoder in forecasters.encoders.items()
        for name, value in encoder.state_dict().items()
    }
    return weights | {
        "counts": forecasters.counts,
        "training_errors": np.array(forecasters.training_errors),
        "cuts": np.array([forecasters.cuts[method] for method in METHODS]),
    }


def from_arrays(arrays: Mapping[str, np.ndarray], upstream: Upstream) -> Forecasters:
    encoders = {m: Encoder(upstream.states, len(arrays[f"{m}.layers.0.bias"])) for m in TRAINED}
    for method, encoder in encoders.items():
        encoder.load_state_dict(
            {key: torch.from_numpy(arrays[f"{method}.{key}"]) for key in encoder.state_dict()}
        )
    cuts = dict(zip(METHODS, arrays["cuts"].tolist(), strict=True))
    return Forecasters(upstream, arrays["counts"], int(arrays["training_errors"]), encoders, cuts)


def save_forecaster(
    path: Path,
    config: ForecastConfig,
    trials: CorrectionTrials,
    forecasters: Forecasters,
    f1: Mapping[Method, float],
) -> None:
    about = About(
        model=config.model,
        hashes=trials.answerer.hashes,
        seed=config.seed,
        match=config.match,
        template=config.errors.template,
        fix=config.fix,
        answer_tokens=config.forecasters.answer_tokens,
        f1={method: None if np.isnan(value) else value for method, value in f1.items()},
        examples=list(map(astuple, trials.examples)),
        replies=[(reply.ids, reply.start) for reply in trials.replies],
    )
    arrays: dict[str, Any] = {
        f"upstream.{field.name}": getattr(forecasters.upstream, field.name).cpu().numpy()
        for field in fields(Upstream)
    }
    arrays |= to_arrays(forecasters) | {"about": np.frombuffer(about.model_dump_json().encode(), np.uint8)}
    if forecasters.finetuned:
        arrays |= forecasters.finetuned.to_arrays()
    write_arrays(path, FORMAT_VERSION if forecasters.finetuned else 1, arrays)


def load_forecaster(path: Path, device: torch.device | str = "cpu") -> tuple[About, Forecasters]:
    """Read a forecaster's file, or the one in a study's folder."""
    path = path / FORECASTER if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} does not exist. `factcurve study forecast` writes it.")
    try:
        arrays = read_arrays(path, FORMAT_VERSION, MAX_BYTES)
        about = validate(About, json.loads(arrays["about"].tobytes()), str(path), path.parent)
        parts = (torch.from_numpy(arrays[f"upstream.{field.name}"]) for field in fields(Upstream))
        forecasters = from_arrays(arrays, Upstream(*(part.to(device) for part in parts)))
        sized = [about.examples, about.replies, forecasters.upstream, forecasters.counts]
        if any(key.startswith("finetuned.") for key in arrays):
            forecasters.finetuned = Finetuned.from_arrays(arrays)
            sized.append(forecasters.finetuned.prior)
        if len(set(map(len, sized))) > 1:  # type: ignore[arg-type]
            raise ValueError("its parts differ in their number of examples")
    except InputError:
        raise
    except (Damaged, ValueError, TypeError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or is not a forecaster ({error.__cause__ or error!s:.200}). "
            "Running its study again rewrites it."
        ) from error
    return about, forecasters


def ask(
    path: Path,
    question: str,
    answer: str,
    method: Method | None = None,
    model: str | None = None,
    device: str = "auto",
    verify: bool = False,
) -> dict[str, Any]:
    """Score every upstream example for a new correction, the likeliest to break first."""
    if not question.strip() or not answer.strip():
        raise InputError("--question and --answer must both hold some text")
    about, forecasters = load_forecaster(path, choose_device(device))
    check_extras(about.fix)
    method = method or max(METHODS, key=lambda name: about.f1.get(name) or 0)
    config = about.model
    if model:
        config = named_model(model, tokenizer=config.tokenizer).model_copy(
            update={"eos_token": config.eos_token}
        )
    answerer = load_answerer(config, about.match, device)
    changed = [name for name, value in answerer.hashes.items() if about.hashes.get(name) != value]
    if changed:
        raise InputError(
            f"{path} was made for other {changed[0]} than those of {config.name}. Name the right model with --model."
        )
    error = Example(about.template.replace("{prompt}", question.strip()), answer.strip())
    examples = [Example(*example) for example in about.examples]
    trials = CorrectionTrials(answerer, about.fix, examples, [TokenSpan(*reply) for reply in about.replies])
    span = trials.taught(error)
    fix = Correction(answerer.states([span]))
    warnings = []
    if trials.judge([error])()[0]:
        warnings.append("The model gives this answer already. The forecaster was trained on errors.")
    tried = {}
    if verify or method in NEED_THE_FIX:
        with trainable(answerer, about.fix, about.seed):
            tried = trials.try_fix(error, verify)
        change = torch.from_numpy(tried["change"]).to(answerer.device)
        rivals = span.target if about.answer_tokens else ()
        fix = describe_fix(forecasters.upstream, fix.states, change, rivals, answerer.base_logits)
    finetuned = forecasters.finetuned
    if method == "representation" and finetuned:
        spare = load_answerer(config, about.match, device) if tried else answerer
        scores, cut = finetuned.scorer(spare)([span])[0], finetuned.cut
    else:
        scores, cut = forecasters.scores(method, fix), forecasters.cuts[method]
    rows = [
        {
            "prompt": examples[number].prompt,
            "answer": answerer.tokenizer.decode(
                trials.answers[number].target, skip_special_tokens=True
            ).strip(),
            "score": float(scores[number]),
            "flagged": bool(scores[number] >= cut),
            "forgotten": bool(tried["forgotten"][number]) if verify else None,
        }
        for number in np.argsort(-scores, kind="stable")
    ]
    return {
        "method": method,
        "held_out_f1": about.f1.get(method),
        "cut": cut,
        "fixed": tried.get("fixed"),
        "examples": rows,
        "warnings": warnings,
    }
