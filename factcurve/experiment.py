"""Designing a first experiment from a file of facts and a model. docs/guides/own-facts.md gives the rules."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from factcurve_core.errors import InputError
from factcurve_core.files import write_text
from factcurve_core.settings import apply_override, validate
from fictional_knowledge import Fact, with_clozes
from fictional_knowledge.rows import UNNAMED_KIND
from fictional_knowledge.schema import list_probes, make_fact
from injection.config import FactsConfig, ModelConfig, RunConfig
from injection.config_file import load_config
from injection.models import resolve_model
from injection.plan import Plan, make_plan
from injection.schedule import format_numbers
from probes.design_checks import balance_warning
from probes.log.types import Arm
from probes.measures import ACCURACY, GREEDY
from probes.scoring.spans import encode

logger = logging.getLogger("factcurve")

DESIGN = "run.yaml"
FEWEST_FACTS = 6  # four to inject, which is two pairs of foils, and two controls
LARGEST_BLOCK = 32  # of facts whose answers are balanced among themselves
ROWS = 8  # of a batch; at most half of them get a passage, so each has a row of its own
ENCOUNTERS = 12
SCORED_STEPS = 20
# Adam moves each weight by about the learning rate a step. This is that move over the weights' typical size.
RELATIVE_STEP = 2e-3


def design_run(facts_path: Path, model_name: str, out: Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Choose every setting that `overrides` leave open, say what was chosen, and return the config."""
    given: dict[str, Any] = {"facts": {"path": str(facts_path.absolute())}, "model": {"name": model_name}}
    for override in overrides:
        apply_override(given, override)
    reading = validate(FactsConfig, given["facts"], "--set facts", Path.cwd())
    written = reading.model_copy(update={"watch": []}).load()  # the run adds the watched ones itself
    facts = [_with_questions_named(fact) for fact in with_clozes(written)]
    candidates = _injectable(facts, facts_path)
    source = resolve_model(validate(ModelConfig, given["model"], "--model", Path.cwd()))

    settings = _arms_and_steps(facts, candidates)
    settings["train"] |= {"seq_len": _row_length(facts, source.tokenizer()), "lr": 0}
    settings["model"], settings["facts"] = {"name": model_name}, facts
    if "path" not in (given.get("corpus") or {}):
        settings["corpus"] = {"source": "model"}
    plan = make_plan(load_config(settings, overrides, out=out))  # mistakes show before the weights are read

    model = source.load()
    settings["train"]["lr"] = learning_rate(model)
    config = load_config(settings, overrides, out=out)
    added = len(list_probes(facts)) - len(list_probes(written))
    logger.info(_describe(config, plan, added, _seconds(plan, model)))
    return config


def save_design(config: RunConfig) -> None:
    """Write the chosen settings into the run's folder, for the user to edit. An existing file is theirs."""
    settings = config.model_dump(mode="json", exclude_defaults=True)
    settings["out"], settings["facts"]["path"] = ".", Path(config.facts.path).name
    for arm in settings["schedule"]:
        arm["facts"] = format_numbers(arm["facts"])
    text = f"# Edit this, then: factcurve run {DESIGN} --out NEW_FOLDER\n"
    text += yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
    path = config.out / DESIGN
    if not path.exists():
        write_text(path, text)
    elif path.read_bytes() != text.encode():
        logger.info(f"Kept {path}, which differs from the settings of this command.")


def _with_questions_named(fact: Fact) -> Fact:
    """Beside the clozes, a table's own questions need a name that says what they are."""
    entries = []
    for entry in fact.entries():
        if entry.kind == UNNAMED_KIND and entry.cloze.input.rstrip().endswith("?"):
            entry = entry._replace(kind="question")
        entries.append(entry)
    return make_fact(fact.passage, fact.paraphrases, entries, fact.replaces)


def _injectable(facts: Sequence[Fact], path: Path) -> list[int]:
    numbers = [number for number, fact in enumerate(facts) if fact.passage and fact.kinds]
    if len(numbers) < FEWEST_FACTS:
        raise InputError(
            f"{path}: an experiment needs at least {FEWEST_FACTS} facts that have both a text to train on and a "
            f"probe, and this file has {len(numbers)}. About 24 give a clear answer. In a table, name the columns "
            "`statement`, `question` and `answer`."
        )
    if any(fact.replaces is not None and facts[fact.replaces].passage for fact in facts):
        raise InputError(
            f"{path}: some facts replace others, so they must be taught in order. Start from a recipe: "
            "`factcurve recipes . update`."
        )
    return numbers


def _arms_and_steps(facts: Sequence[Fact], candidates: list[int]) -> dict[str, Any]:
    """Inject two thirds of the facts, whose gains vary more than the controls' do, and then stop for a while."""
    block = _balanced_block(facts, candidates)
    count = len(candidates) - block * max(1, len(candidates) // block // 3)
    every = max(3, math.ceil(count / (ROWS // 2)))
    injecting = count + (ENCOUNTERS - 1) * every  # each fact starts one step after the one before it
    scored_every = math.ceil(1.5 * injecting / SCORED_STEPS)
    steps = SCORED_STEPS * scored_every
    injected: dict[str, Any] = {
        "name": "injected",
        "regime": "duplicate",
        "facts": format_numbers(candidates[:count]),
    }
    if all(facts[number].paraphrases for number in candidates):
        injected |= {"regime": "paraphrase", "cycle": True}
    has_choices = all(probe.choices for probe in list_probes([facts[number] for number in candidates]))
    return {
        "schedule": [
            injected | {"every": every, "times": ENCOUNTERS, "stagger": 1},
            {"regime": "control", "facts": format_numbers(candidates[count:])},
        ],
        "assign": "random",
        "assign_block": block,
        "train": {"steps": steps, "batch_size": ROWS, "warm_moments": 16},
        "probe": {"every": scored_every, "around_injections": False, "replies": {"every": 2 * scored_every}},
        "analysis": {"measure": ACCURACY.name if has_choices else GREEDY.name},
    }


def _balanced_block(facts: Sequence[Fact], candidates: list[int]) -> int:
    """Return the fewest neighbouring facts whose answers are balanced, so that dealing them together keeps that."""
    if len(candidates) < len(facts):
        return 1
    probes = list_probes(facts)
    for size in range(1, min(LARGEST_BLOCK, len(facts) // 2) + 1):
        if len(facts) % size:
            continue
        blocks = [Arm(str(n), "control", tuple(candidates[n : n + size])) for n in candidates[::size]]
        if not balance_warning(probes, blocks):
            return size
    return 1


def _row_length(facts: Sequence[Fact], tokenizer: Any) -> int:
    texts = [text for fact in facts for text in (fact.passage, *fact.paraphrases)]
    longest = max(map(len, encode(tokenizer, texts))) + 2  # with a start and an end token
    return max(32, 16 * math.ceil(longest / 16))


def learning_rate(model: torch.nn.Module) -> float:
    """Scale the rate to the median root mean square of the weight matrices, which differs tenfold between models."""
    sizes = [weight.detach().square().mean().sqrt() for weight in model.parameters() if weight.ndim >= 2]
    rate = RELATIVE_STEP * torch.stack(sizes).median().item()
    return float(f"{rate:.0e}")


def _seconds(plan: Plan, model: torch.nn.Module) -> float:
    """Time a forward pass on one batch, and count the run's work in such passes."""
    config, train = plan.config, plan.config.train
    model.to(plan.costs.device)
    batch = torch.zeros((train.batch_size, train.seq_len), dtype=torch.long, device=plan.costs.device)
    with torch.inference_mode():
        for _ in range(2):  # the first pass is slower than the rest
            start = time.perf_counter()
            model(batch).logits.sum().item()
            forward = time.perf_counter() - start
    # An update costs about four forward passes, and sampling its rows two more.
    per_step = 6 if config.corpus.source == "model" else 4
    # Each probe is scored with a foil, and sometimes decoded: about one row's worth.
    scoring = len(plan.scored_steps()) * plan.probes / train.batch_size
    return forward * (per_step * (train.steps + train.warm_moments) + scoring)


def _describe(config: RunConfig, plan: Plan, clozes: int, seconds: float) -> str:
    train, lines = config.train, []
    if clozes:
        lines.append(
            f"Added {clozes:,} clozes from the statements, since a base model cannot answer bare questions. "
            "Their kind is 'memorization', and questions of the kind 'probe' become 'question'."
        )
    arms = ", ".join(f"{len(arm.facts):,} {arm.name}" for arm in plan.splicer.arms)
    dealt = f", dealt at random with seed {config.seed}" if config.assign == "random" else ""
    lines.append(f"Facts: {arms}{dealt}. The controls are never trained on.")
    if plan.injections:
        times = len(plan.injections) / len({injection.fact for injection in plan.injections})
        lines.append(
            f"Schedule: each injected fact is shown {times:.3g} times up to step {plan.injections[-1].step:,}. "
            f"Training goes on to step {train.steps:,}, to see what is forgotten."
        )
    background = ", ".join(config.corpus.path) or "text that the model samples itself"
    lines.append(f"Background: {background}, in batches of {train.batch_size} × {train.seq_len} tokens.")
    lines.append(f"Learning rate: {train.lr:g}. Unless you set train.lr, it follows the size of the weights.")
    lines.append(f"Time: about {math.ceil(seconds / 60):,} min on this {plan.costs.device.upper()}.")
    lines.append(
        f"To change any of this, use --set, or edit {config.out / DESIGN} and run it with another --out."
    )
    return "\n- ".join(["The experiment:", *lines])
