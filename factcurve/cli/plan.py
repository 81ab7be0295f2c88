"""The `plan` command."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from factcurve.cli import logs
from factcurve.cli.output import JsonFlag, print_json, print_table, say, warn
from factcurve.cli.training import ConfigFile, Overrides
from factcurve_core.errors import InputError

if TYPE_CHECKING:
    from analysis import Analysis
    from factcurve.planning import PlannedWidths
    from injection.plan import Plan
    from probes.log.types import Injection

app = typer.Typer()
MAX_STEPS_SHOWN = 10


@app.command("plan")
def plan_command(
    config: ConfigFile,
    overrides: Overrides = None,
    show_step: Annotated[
        int | None, typer.Option(metavar="N", help="Print the batch of step N, with the injections marked.")
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**20, help="Give the memory for so many DeepSpeed ranks. Default: the GPUs here."
        ),
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(metavar="LOG", help="Say how wide the intervals will be, going by this pilot."),
    ] = None,
    measure: logs.MeasureOption = logs.DEFAULT_MEASURE,
    costs: Annotated[
        bool,
        typer.Option("--costs", help="Leave out the injections. With --json, print the costs and warnings."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a run without loading its weights: what it costs, what it can answer, and what lands where."""
    from injection.config_file import load_config

    if show_step is not None and (costs or like):
        raise InputError("--show-step prints one batch alone, so it takes neither --costs nor --like")
    if measure != logs.DEFAULT_MEASURE and not like:
        raise InputError("--measure picks the measure of the intervals' widths, so it needs --like LOG")
    settings = load_config(config, overrides or [])

    from factcurve import planning
    from injection.plan import make_plan

    plan = make_plan(settings, ranks)
    warnings = [*plan.warnings, *planning.analysis_warnings(plan)]
    pilot = None
    widths: list[PlannedWidths] = []
    if like:
        pilot = planning.read_pilot(like, measure.value, plan)
        widths, pilot_warnings = planning.planned_widths(plan, pilot)
        warnings += pilot_warnings

    if show_step is not None:
        _show_batch(plan, show_step, as_json)
    elif as_json and (costs or like):
        result = _costs_object(plan)
        if like:
            result |= {"measure": measure.value, "widths": list(map(asdict, widths))}
        print_json(result | {"warnings": warnings})
    elif as_json:
        print_json([vars(i) | {"token_ids": plan.splicer.token_ids(i)} for i in _new_injections(plan)])
    else:
        if not costs:
            _show_plan(plan)
        _show_costs(plan)
        if pilot:
            _show_widths(widths, pilot)
    for warning in warnings:
        warn(warning)


def _costs_object(plan: "Plan") -> dict[str, Any]:
    costs = plan.costs
    return asdict(costs) | {
        "memory": costs.memory and asdict(costs.memory) | {"peak": costs.memory.peak},
        "disks": [asdict(disk) | {"folder": str(disk.folder), "needed": disk.needed} for disk in costs.disks],
    }


def _show_costs(plan: "Plan") -> None:
    from injection.costs import describe_passes, describe_sizes
    from injection.schedule import format_numbers

    costs = plan.costs
    if costs.memory:
        device = "GPU" if costs.device == "cuda" else "CPU"
        where = f"each of {costs.ranks} ranks" if costs.ranks > 1 else "one device"
        here = "no GPU here"
        if costs.device_memory:
            here = f"this machine's {device} has {decimal(costs.device_memory)}"
        say(
            f"Memory: about {decimal(costs.memory.peak)} on {where} for {costs.parameters:,} parameters "
            f"({describe_sizes(asdict(costs.memory))}); {here}"
        )
    else:
        say(
            "Memory and the size of checkpoints: not known for this architecture; `factcurve doctor` measures them"
        )
    for disk in costs.disks:
        written = f"; {decimal(disk.written)} written already" if disk.written else ""
        say(
            f"Disk: up to {decimal(disk.needed)} of the {decimal(disk.free)} free at {disk.folder} "
            f"({describe_sizes(disk.uses)}{written})"
        )
    size = f" of {decimal(costs.checkpoint_size)} each" if costs.checkpoint_size else ""
    kept = costs.checkpoints_kept
    listed = format_numbers(kept)
    if len(kept) > 12:
        listed = f"{format_numbers(kept[:3])}, …, {format_numbers(kept[-3:])}"
    say(f"Checkpoints: {costs.checkpoints_saved:,} to save{size}; {len(kept):,} kept, at steps {listed}")
    if costs.passes is not None:
        say(f"Passes over the corpus: {describe_passes(costs.passes)}")


def _show_widths(widths: Sequence["PlannedWidths"], pilot: "Analysis") -> None:
    from analysis.report.wording import Scale

    scale = Scale.of(pilot)

    def cell(width: float) -> str:
        if not math.isfinite(width):
            return "-"
        if scale.is_share:
            width *= 100
        return f"{width:.3g}"

    rows = []
    for group in widths:
        cells = [cell(group.final_gain), cell(group.effectivity), cell(group.difference)]
        rows.append([group.arm, group.kind, group.facts, group.controls, group.pilot_arm, *cells])
    columns = ["arm", "kind", "facts", "controls", "pilot's arm"]
    columns += ["final gain", "effectivity", "two arms' difference"]
    print_table(
        columns,
        rows,
        f"\nExpected full widths of the 95% intervals, going by {pilot.source} ({scale.name}, in {scale.unit})",
    )


def _new_injections(plan: "Plan") -> list["Injection"]:
    """Return the injections of the run itself, which in a branch are those after its parent's."""
    return [injection for injection in plan.injections if injection.step >= plan.config.branch_step]


def _show_plan(plan: "Plan") -> None:
    from injection.schedule import format_numbers

    train, splicer = plan.config.train, plan.splicer
    batch_tokens, injections = train.batch_size * train.seq_len, _new_injections(plan)
    first = plan.config.branch_step
    say(
        f"{train.steps - first:,} steps of {train.batch_size:,} × {train.seq_len:,} tokens; {plan.probes:,} probes"
    )
    if plan.config.branch:
        earlier = len(plan.injections) - len(injections)
        say(f"Branch of {plan.config.branch.run} at step {first:,}, after {earlier:,} injections there")
    say(f"Corpus: {plan.corpus.description if plan.corpus else 'sampled from the model'}")
    say(
        f"Learning rate: {train.lr_at(first):.3g} at the first step, {train.lr_at(train.steps - 1):.3g} at the last\n"
    )
    arms = []
    for arm in splicer.arms:
        members = set(arm.facts)
        steps = [injection.step for injection in injections if injection.fact in members]
        span = format_numbers(sorted({steps[0], steps[-1]})).replace(", ", "-") if steps else ""
        arms.append([arm.name, arm.regime, format_numbers(arm.facts), len(steps), span])
    print_table(["arm", "regime", "facts", "injections", "steps"], arms)
    rows = []
    by_step = itertools.groupby(injections, lambda injection: injection.step)
    for step, group in itertools.islice(by_step, MAX_STEPS_SHOWN):
        here = list(group)
        tokens = sum(injection.tokens for injection in here)
        places = [format_numbers([i.fact for i in here]), format_numbers(sorted({i.row for i in here}))]
        rows.append([step, *places, f"{tokens:,}", f"{tokens / batch_tokens:.2%}"])
    print_table(["step", "facts", "rows", "tokens", "share of batch"], rows)
    more = sum(1 for _ in by_step)
    if more:
        say(f"… and {more:,} more steps with injections; --json lists every injection.")
    share = sum(injection.tokens for injection in injections) / (batch_tokens * (train.steps - first))
    say(f"{len(injections):,} injections make up {share:.3%} of the run's tokens.\n")


def _show_batch(plan: "Plan", step: int, as_json: bool) -> None:
    splicer, batch = plan.splicer, plan.masked_batch(step)
    rows = []
    for row, ids in enumerate(batch.tokens.tolist()):
        here = [injection for injection in splicer.planned(step) if injection.row == row]
        mask = None if batch.targets is None else batch.targets[row].tolist()
        if as_json:
            rows.append({"step": step, "row": row, "facts": [i.fact for i in here], "token_ids": ids})
            if mask:
                rows[-1]["loss_mask"] = mask
            continue
        say(f"── step {step}, row {row}")
        for injection in here:
            wording = f"paraphrase {injection.variant}" if injection.variant else "passage"
            text = splicer.tokenizer.decode(ids[: injection.tokens])
            ids = ids[injection.tokens :]
            say(f">>> injected: fact {injection.fact}, {wording}\n{text}\n<<<")
        if mask:
            say(_with_trained_marked(splicer.tokenizer, ids, mask[len(mask) - len(ids) :]))
        else:
            say(splicer.tokenizer.decode(ids))
    if as_json:
        print_json(rows)


def _with_trained_marked(tokenizer: Any, ids: list[int], mask: list[bool]) -> str:
    """Put ⟦ ⟧ around what is trained on, and leave out the padding."""
    text = ""
    for trained, pairs in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
        part = tokenizer.decode([token for _, token in pairs])
        text += f"⟦{part}⟧" if trained else part
    padded = tokenizer.eos_token
    while text.endswith(padded):
        text = text.removesuffix(padded)
    return text
