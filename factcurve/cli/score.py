"""The `score` command."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli.facts_options import ColumnOption, column_roles
from factcurve.cli.output import JsonFlag, note, print_json, print_table, warn
from factcurve_core.errors import InputError
from fictional_knowledge.schema import Probe, kinds_in_order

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

    from fictional_knowledge.schema import facts_hash, list_probes
    from injection.config import named_model
    from injection.folder import LOG
    from injection.migration import migrated_meta
    from injection.models import resolve_model
    from injection.pretrained import choose_device
    from probes import ProbeScorer, Replier
    from probes.answers import unanswerable_warning
    from probes.log.store import StoredLog
    from probes.scoring.spans import check_chat
    from probes.scoring.texts import text_warnings

    source, target = resolve_model(named_model(model, revision, tokenizer)), choose_device(device)
    options: dict[str, Any] = {"arms": ()}
    if source.run and (source.run.folder / LOG).is_file():
        with StoredLog(source.run.folder / LOG) as log:
            settings = migrated_meta(log.meta)["config"]["probe"]
            options["joint"] = settings["joint"]
            options["start_token"] = settings.get("start_token")
            max_tokens = max_tokens or (settings.get("replies") or {}).get("max_tokens")
            own = log.meta["hashes"]["facts"] == facts_hash(loaded)
            options |= {"arms": log.arms, "seed": log.meta["seed"]} if own else {}
        others = "" if own else " These are not that run's facts, so they have no arms."
        note(f"Scoring {source.run.folder} at step {source.run.step}.{others}")
    given = {"joint": joint and joint.value, "start_token": start_token}
    options |= {name: value for name, value in given.items() if value is not None}
    vocabulary, autocast = source.tokenizer(), torch.bfloat16 if bf16 else None
    check_chat(vocabulary, list_probes(loaded))
    scorer = ProbeScorer(
        source.load().to(target), vocabulary, loaded, foils=foils, autocast=autocast, **options
    )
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
    names = ("tokens", "logprob_sum", "logprob_mean", "greedy", "specific")
    columns = {name: column for name in names if (column := getattr(scores, name)) is not None}
    if replies:
        columns |= {"reply": replies.texts[0], "answered": _answered(probes, replies)}
    sums = iter(() if scores.choice_logprob_sum is None else scores.choice_logprob_sum)
    rows = []
    for i, probe in enumerate(probes):
        row = {name: getattr(probe, name) for name in ("fact", "kind", "index", "input", "target")}
        row |= {"arm": arm_of.get(probe.fact)} if arm_of else {}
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
            means = [
                f"{v[group & has].mean():.3f}" if any(group & has) else "" for v, has in columns.values()
            ]
            rows.append([*([arm or "(no arm)"] if arm_of else []), kind, group.sum(), *means])
    print_table([*(["arm"] if arm_of else []), "kind", "probes", *columns], rows)
