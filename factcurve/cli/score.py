"""The `score` command."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli.facts_options import ColumnOption, column_roles
from factcurve.cli.output import JsonFlag, note, print_json, print_table, warn
from factcurve_core.errors import InputError
from fictional_knowledge.schema import Fact, Probe, facts_hash, kinds_in_order, list_probes

if TYPE_CHECKING:
    from probes import Scores
    from probes.log.types import Replies

app = typer.Typer()
_SHOWN_REPLIES = 20


class JointName(StrEnum):
    space = "space"
    auto = "auto"


@app.command()
def score(
    model: Annotated[
        str,
        typer.Option(help="A hub id, a transformers folder, an OLMo checkpoint, or a run or its checkpoint."),
    ],
    facts: Annotated[str, typer.Option(help="A JSON, JSON Lines, CSV or Parquet file, or a hub id.")],
    revision: Annotated[str | None, typer.Option(help="The model's revision on the hub.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer other than the model's own.")] = None,
    start_token: Annotated[
        bool | None,
        typer.Option(help="Put a start token in front; by default, what the tokenizer or run does."),
    ] = None,
    joint: Annotated[
        JointName | None,
        typer.Option(
            help="Between input and target: what the passage has (auto), or one space. Default: the run's, or auto."
        ),
    ] = None,
    foils: Annotated[
        int, typer.Option(min=0, max=100, help="Also score each target after this many other facts' inputs.")
    ] = 0,
    replies: Annotated[
        bool, typer.Option("--replies", help="Also decode each probe greedily, and judge the reply.")
    ] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, help="The longest reply. Default: the run's, or 16 and more for a long answer."
        ),
    ] = None,
    column: ColumnOption = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    bf16: Annotated[bool, typer.Option("--bf16", help="Run the model's body in bfloat16.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Score every probe once, on one checkpoint."""
    from fictional_knowledge import load_facts

    if max_tokens and not replies:
        raise InputError("--max-tokens limits replies. Add --replies, or leave it out.")
    loaded = load_facts(facts, columns=column_roles(column))

    import torch

    from injection.config import named_model
    from injection.folder import LOG
    from injection.models import resolve_model
    from injection.pretrained import choose_device
    from probes import ProbeScorer, Replier
    from probes.answers import unanswerable_warning
    from probes.scoring.spans import check_chat
    from probes.scoring.texts import text_warnings

    source = resolve_model(named_model(model, revision, tokenizer))
    target_device = choose_device(device)
    options: dict[str, Any] = {"arms": ()}
    if source.run and (source.run.folder / LOG).is_file():
        options, run_max_tokens = _settings_of_run(source.run.folder / LOG, loaded)
        max_tokens = max_tokens or run_max_tokens
        message = f"Scoring {source.run.folder} at step {source.run.step}."
        if not options["arms"]:
            message += " These are not that run's facts, so they have no arms."
        note(message)
    if joint:
        options["joint"] = joint.value
    if start_token is not None:
        options["start_token"] = start_token
    if bf16:
        options["autocast"] = torch.bfloat16

    vocabulary = source.tokenizer()
    check_chat(vocabulary, list_probes(loaded))
    scorer = ProbeScorer(source.load().to(target_device), vocabulary, loaded, foils=foils, **options)
    for warning in text_warnings(scorer.texts, options["arms"]):
        warn(warning)
    said = None
    if replies:
        replier = Replier(scorer, vocabulary, max_tokens)
        unanswerable = unanswerable_warning(scorer.probes, replier.answerable)
        if unanswerable:
            warn(unanswerable)
        said = replier.reply()
    arm_of = {fact: arm.name for arm in options["arms"] for fact in arm.facts}
    if as_json:
        _print_probes(scorer.probes, scorer.score(), said, arm_of)
        return
    _print_groups(scorer.probes, scorer.score(), said, arm_of)
    if said:
        _print_replies(scorer.probes, said)


def _settings_of_run(log_path: Path, facts: Sequence[Fact]) -> tuple[dict[str, Any], int | None]:
    """Return the options with which a run made its `ProbeScorer`, and its longest reply.

    Its arms come too, if `facts` are the run's. The facts of its `facts.watch` need not be among them.
    """
    from fictional_knowledge.dataset import with_watched
    from injection.migration import migrated_meta
    from probes.log.store import StoredLog

    with StoredLog(log_path) as log:
        meta, arms = migrated_meta(log.meta), log.arms
    probe = meta["config"]["probe"]
    options = {"arms": (), "joint": probe["joint"], "start_token": probe.get("start_token")}

    watched_files = meta["config"]["facts"].get("watch", [])
    hashes = [facts_hash(facts)]
    with suppress(InputError):  # a watched file may be gone
        hashes.append(facts_hash(with_watched(facts, watched_files)))
    if meta["hashes"]["facts"] in hashes:
        arms_here = [replace(arm, facts=tuple(n for n in arm.facts if n < len(facts))) for arm in arms]
        options["arms"] = [arm for arm in arms_here if arm.facts]
        options["seed"] = meta["seed"]
    return options, (probe.get("replies") or {}).get("max_tokens")


def _answered(probes: list[Probe], replies: "Replies") -> list[bool | None]:
    """None stands for a probe whose answer no reply can hold."""
    from probes.answers import judge_replies

    return [{1: True, 0: False}.get(value) for value in judge_replies(replies, probes)[0].tolist()]


def _print_replies(probes: list[Probe], replies: "Replies") -> None:
    """Show the replies to the first facts' probes."""
    rows = []
    for probe, reply, right in zip(probes, replies.texts[0], _answered(probes, replies), strict=True):
        verdict = {True: "yes", False: "no", None: ""}[right]
        rows.append([probe.fact, probe.kind, probe.input, probe.target, reply, verdict])
    footnote = ""
    if len(rows) > _SHOWN_REPLIES:
        footnote = f"These are the first {_SHOWN_REPLIES} of {len(rows)} replies. --json prints them all."
    columns = ["fact", "kind", "input", "target", "reply", "answered"]
    print_table(columns, rows[:_SHOWN_REPLIES], "Replies", footnote)


def _print_probes(
    probes: list[Probe], scores: "Scores", replies: "Replies | None", arm_of: dict[int, str]
) -> None:
    columns = {}  # each is (probes,)
    for name in ("tokens", "logprob_sum", "logprob_mean", "greedy", "specific"):
        if getattr(scores, name) is not None:
            columns[name] = getattr(scores, name)
    if replies:
        columns |= {"reply": replies.texts[0], "answered": _answered(probes, replies)}
    # Every probe's choices, one after another.
    sums = iter(() if scores.choice_logprob_sum is None else scores.choice_logprob_sum)
    rows = []
    for i, probe in enumerate(probes):
        row = {name: getattr(probe, name) for name in ("fact", "kind", "index", "input", "target")}
        if arm_of:
            row["arm"] = arm_of.get(probe.fact)
        row |= {name: column[i] for name, column in columns.items()}
        if probe.choices:
            assert scores.margin is not None and scores.accuracy is not None
            row |= {
                "choices": probe.choices,
                "choice_logprob_sums": [next(sums) for _ in probe.choices],
                "margin": scores.margin[i],
                "correct": {1: True, 0: False}.get(scores.accuracy[i]),
            }
        rows.append(row)
    print_json(rows)


def _print_groups(
    probes: list[Probe], scores: "Scores", replies: "Replies | None", arm_of: dict[int, str]
) -> None:
    import numpy as np

    # A column is its values, and a mask of the probes that count in its mean. Both are (probes,).
    everywhere = np.ones(len(probes), bool)
    columns = {
        "tokens": (scores.tokens, everywhere),
        "log prob per span": (scores.logprob_sum, everywhere),
        "log prob per token": (scores.logprob_mean, everywhere),
        "greedy match": (scores.greedy, everywhere),
    }
    if replies:
        answered = np.array(_answered(probes, replies), float)
        columns["answered"] = answered, ~np.isnan(answered)
    if scores.specific is not None:  # a probe without foils is left out, but a lost score is not
        columns["specific"] = scores.specific, ~np.isnan(scores.specific) | np.isnan(scores.logprob_sum)
    if scores.margin is not None and scores.accuracy is not None:
        counts = np.array([len(probe.choices) for probe in probes])
        measures = {"margin": scores.margin, "accuracy": scores.accuracy, "chance": 1 / counts.clip(1)}
        columns |= {name: (values, counts > 1) for name, values in measures.items()}
    kinds, arms = np.array([(probe.kind, arm_of.get(probe.fact, "")) for probe in probes], object).T
    rows = []
    for arm in dict.fromkeys([*arm_of.values(), ""]):
        for kind in kinds_in_order(kinds[arms == arm]):
            group = (arms == arm) & (kinds == kind)
            row = [kind, group.sum()]
            if arm_of:
                row.insert(0, arm or "(no arm)")
            for values, counted in columns.values():
                members = values[group & counted]
                row.append(f"{members.mean():.3f}" if len(members) else "")
            rows.append(row)
    header = ["kind", "probes", *columns]
    if arm_of:
        header.insert(0, "arm")
    print_table(header, rows)
