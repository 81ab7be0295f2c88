"""Opening a log of any format, told apart by content, and converting the released ones."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.text import open_bytes
from fictional_knowledge.schema import Fact, list_probes
from probes.log.hdf5 import read_hdf5
from probes.log.types import ProbeLog, Reduce, Span
from probes.released.losses import ALL_SPANS, ASSUMED_BATCH, Losses, Schedule
from probes.released.pickles import load_plain, read_pickles, step_files
from probes.released.steps_json import read_steps_json, text_chunks

Format = Literal["hdf5", "steps-json", "pickles", "mean-curves"]
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def detect_format(path: str | Path) -> tuple[Format, Path]:
    """Return the format, and the log itself where `path` is the folder of a run."""
    path = Path(path)
    if path.is_dir():
        if (path / "log.h5").is_file():
            return detect_format(path / "log.h5")
        for folder in (path, path / "ppl_logs"):
            if folder.is_dir() and step_files(folder):
                return "pickles", folder
        raise InputError(
            f"{path} holds neither log.h5 nor files named STEP-RANK.pkl. Give a log or a run's folder."
        )
    if not path.is_file():
        raise InputError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    with open(path, "rb") as file:
        if file.read(8) == HDF5_MAGIC:
            return "hdf5", path
    with open_bytes(path) as stream:
        head = stream.read(8)
    if head.startswith((HDF5_MAGIC, b"PK\x03\x04")):
        raise InputError(f"{path} is compressed. Unpack it first.")
    with closing(text_chunks(path)) as chunks:
        text = next(chunks, b"").lstrip()
    if not text:
        raise InputError(f"{path} is empty")
    if re.match(rb'\{\s*"\s*(duplication|paraphrase|once)\s*"', text, re.IGNORECASE):
        return "mean-curves", path
    if re.match(rb"(\[\s*)?\{", text) and re.search(
        rb'"\s*(step|(mem|gen)\w*_(target|first|full))\s*"', text, re.I
    ):
        return "steps-json", path
    if head.startswith(b"\x80") or path.suffix.lower() == ".pkl":
        load_plain(path)
        raise InputError(
            f"{path} holds one step of one rank. Give the folder of all the STEP-RANK.pkl files."
        )
    if path.suffix.lower() in (".h5", ".hdf5"):
        raise InputError(f"{path} is damaged: it does not begin as an HDF5 file does. Copy it again.")
    raise InputError(
        f"{path} is not a log. Give a run's log.h5, or the per-step JSON, the ppl_logs folder or the "
        "forgetting measurements of Chang et al. (2024)."
    )


def _read_released(log_format: Format, path: Path, spans: Sequence[str]) -> Losses:
    if log_format == "mean-curves":
        raise InputError(
            f"{path} holds mean retainability curves, not probes by step. Give it to `analyze` as it is."
        )
    if log_format == "pickles":
        return read_pickles(path, spans)
    return read_steps_json(path, spans)


def read_log(
    path: str | Path,
    span: Span = "target",
    reduce: Reduce = "mean",
    *,
    schedule: Schedule | None = None,
    facts: Sequence[Fact] | None = None,
    tokens_per_step: int | None = None,
    tokens: bool = True,
) -> ProbeLog:
    """Read our HDF5 log, a run's folder, or a per-step log of Chang et al. (2024).

    The released formats do not describe themselves. `schedule` maps the number of facts to the arms and the
    injections (by default the paper's), and `facts` gives the probes their text. `tokens=False` leaves out
    the logits and ranks, which take most of the memory.
    """
    for value, choices in ((span, get_args(Span)), (reduce, get_args(Reduce))):
        if value not in choices:
            raise InputError(f"cannot read a log as '{value}'; {did_you_mean(value, choices)}")
    log_format, path = detect_format(path)
    if log_format == "hdf5":
        if schedule or facts:
            raise InputError(f"{path} holds its own injections and facts. Leave out --schedule and --facts.")
        log = read_hdf5(path, span, reduce, tokens)
        if not tokens_per_step:
            return log
        # A converted log assumed a batch, which has now been given.
        warnings = tuple(w for w in log.warnings if w.code != ASSUMED_BATCH.code)
        return replace(log, meta=log.meta | {"tokens_per_step": tokens_per_step}, warnings=warnings)
    if reduce == "sum" and span != "first":
        raise InputError(f"{path} holds means without token counts, so it has no sums. Use the mean.")
    return _with_text(_read_released(log_format, path, [span]).to_log(span, schedule, tokens_per_step), facts)


def convert_log(
    path: str | Path,
    out: Path,
    *,
    schedule: Schedule | None = None,
    facts: Sequence[Fact] | None = None,
    tokens_per_step: int | None = None,
) -> ProbeLog:
    """Write a released per-step log, with all its spans, as our HDF5."""
    log_format, path = detect_format(path)
    if log_format == "hdf5":
        raise InputError(f"{path} is HDF5 already, so there is nothing to convert")
    if out.exists():
        raise InputError(f"{out} exists already. Choose another name, or delete it.")
    losses = _read_released(log_format, path, ALL_SPANS)
    span: Span = next((span for span in get_args(Span) if span in losses.logprob), "target")
    log = _with_text(losses.to_log(span, schedule, tokens_per_step), facts)
    losses.write(log, out)
    return log


def _with_text(log: ProbeLog, facts: Sequence[Fact] | None) -> ProbeLog:
    if facts is None:
        return log
    known = {(probe.fact, probe.kind, probe.index): probe for probe in list_probes(facts)}
    for probe in log.probes:
        if (probe.fact, probe.kind, probe.index) not in known:
            raise InputError(
                f"{log.source} scores {probe.kind} probe {probe.index} of fact {probe.fact}, which --facts lacks. "
                "Give the facts that the run used."
            )
    probes = tuple(known[probe.fact, probe.kind, probe.index] for probe in log.probes)
    return replace(log, probes=probes, passages=tuple(fact.passage for fact in facts))
