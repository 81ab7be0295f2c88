"""What is known of the training behind the checkpoints: the facts' arms and injections, and its settings.

It comes from a run's log, from the manifest of spliced rows, or from a schedule.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.hashes import json_hash
from factcurve_core.settings import read_settings, read_yaml, validate
from fictional_knowledge import Fact
from fictional_knowledge.schema import Probe, list_probes
from injection.config import FactsConfig
from injection.folder import CONFIG, LOG
from injection.schedule import expand_schedule, format_numbers, read_schedule, schedule_meta
from injection.splicing.manifest import Manifest, Tokenizer
from probes.design_checks import balance_warning, unseen_choices_warning
from probes.log.hdf5 import read_notices
from probes.log.notices import Notice
from probes.log.store import BASE_CLOCKS, StoredLog, clock_of
from probes.log.types import Arm, Injection
from probes.log.writer import Record, injection_record

# The keys of a run's `meta` that its trace keeps.
_INHERITED = (
    "model",
    "revision",
    "seed",
    "first_step",
    "moments",
    "config",
    "branch",
    "copies",
    "batch_size",
    "seq_len",
    "tokens_per_step",
    "tokens_per_step_changes",
)
# The run's warnings that hold for any probes. The others are about its own probes and scoring.
_ABOUT_TRAINING = (
    "repeated-corpus",
    "degenerate-corpus",
    "unseen-end-token",
    "eval-not-held-out",
    "long-conversations",
    "places-in-file-order",
    "controls-not-dealt",
    "unlike-pretraining",
)
TRAINING_DATASETS = ("train/", "injections/", "measurements/")  # a trace copies these, and scores all others
# These settings of a spliced config decided its rows. The others are for our own training loop.
_ROW_SETTINGS = ("steps", "batch_size", "seq_len", "start_token")


@dataclass(frozen=True)
class History:
    arms: list[Arm]
    datasets: Record = field(default_factory=dict)  # the injections, training's columns and the measurements
    clocks: dict[str, str] = field(default_factory=lambda: dict(BASE_CLOCKS))
    meta: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)  # the run's own
    warnings: list[Notice] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)  # those of the run that hold for the trace too
    first_shown: dict[str, int] = field(default_factory=dict)  # the first step of each wording that is known
    schedule_hash: str | None = None  # of a manifest's or a schedule's arms and injections
    tokenizer: Tokenizer | None = None  # that made a manifest's rows
    last_step: int | None = None  # at which a manifest's rows run out

    def choice_warnings(self, probes: Sequence[Probe], step: int) -> list[Notice]:
        """Check the traced probes' choices against what the run had trained on by `step`."""
        injected = set(self.until(step).get("injections/fact", np.empty(0)).tolist())
        texts = [text for text, first in self.first_shown.items() if first < step]
        unseen = unseen_choices_warning(probes, self.arms, injected, texts)
        unbalanced = balance_warning(probes, self.arms)
        return [warning for warning in (unseen, unbalanced) if warning]

    def until(self, step: int) -> Record:
        """Return the rows that a log ending at `step` would hold."""
        record: Record = {}
        for name, rows in self.datasets.items():
            clock = clock_of(name, self.clocks)
            side: Any = "right" if clock.endswith("steps") else "left"
            count = np.searchsorted(self.datasets[clock], step, side)
            if count:
                record[name] = rows[:count]
        return record


def run_facts(run: Path | None) -> list[Fact]:
    """Load the facts that a run's config names."""
    if run is None:
        raise InputError("give --facts or --manifest: only a run has facts of its own")
    config = validate(FactsConfig, read_settings(run / CONFIG).get("facts"), f"{run / CONFIG}: facts", run)
    try:
        return config.load()
    except InputError as error:
        raise InputError(f"cannot load the facts of {run}, so name them with --facts: {error}") from error


def no_history(facts: Sequence[Fact]) -> History:
    """Nothing says which facts the checkpoints were trained on, so none is injected and none a control."""
    return History([Arm("all", "watch", tuple(range(len(facts))))])


def run_history(run: Path, facts: Sequence[Fact]) -> History:
    with StoredLog(run / LOG) as log:
        columns = log.read("probes/fact").tolist(), log.texts("probes/input"), log.texts("probes/target")
        probes = list(zip(*columns, strict=True))
        history = _matched(facts, str(run), log.texts("facts/passage"), probes, log.arms, log.injections())
        warnings = [notice for notice in read_notices(log) if notice.code in _ABOUT_TRAINING]
        kept = [name for name in log.growing_names() if name.startswith(("train/", "measurements/"))]
        return replace(
            history,
            datasets={name: log.read(name) for name in kept} | history.datasets,
            clocks={group: clock for group, clock in log.clocks.items() if group != "replies"},
            meta={key: log.meta[key] for key in _INHERITED if key in log.meta} | log.count_behind(),
            identity=log.meta.get("identity", {}),
            warnings=warnings + history.warnings,
            hashes={
                key: value for key, value in log.meta.get("hashes", {}).items() if key == "corpus_content"
            },
        )


def manifest_history(manifest: Manifest, facts: Sequence[Fact]) -> History:
    spliced = manifest.load_facts()
    history = _matched(facts, "the manifest", *_texts(spliced), manifest.arms, manifest.injections)
    # The other trainer had its own model, optimizer and rates, which the report must not take from the config.
    config = {key: value for key, value in manifest.config.items() if key not in ("model", "engine", "eval")}
    config["train"] = {key: config["train"][key] for key in _ROW_SETTINGS}
    meta = {
        "seed": config["seed"],
        "config": config,
        "batch_size": manifest.batch_size,
        "seq_len": manifest.seq_len,
        "tokens_per_step": manifest.batch_size * manifest.seq_len,
        "passages_behind": len(manifest.injections) - len({(i.step, i.row) for i in manifest.injections}),
    }
    if manifest.copies:
        meta["copies"] = manifest.copies
    return replace(
        history,
        meta=meta,
        warnings=[notice for notice in manifest.notices() if notice.code in _ABOUT_TRAINING]
        + history.warnings,
        hashes={key: manifest.hashes[key] for key in ("corpus_content", "tokenizer")},
        schedule_hash=json_hash([manifest.files, [asdict(arm) for arm in manifest.arms], manifest.copies]),
        tokenizer=manifest.tokenizer,
        last_step=manifest.steps,
    )


def schedule_history(path: Path, facts: Sequence[Fact]) -> History:
    """The user says which facts were trained on, and perhaps when."""
    schedule = read_schedule(path)
    if not schedule:
        raise InputError(
            f"{path} lists no arm. Write at least one, as in: - {{regime: trained, facts: 0-15}}"
        )
    settings = read_settings(path) if isinstance(read_yaml(path), dict) else {}
    dealt = str(settings.get("assign")).strip().lower() == "random"
    drawn = settings.get("seed") and any(arm.within and arm.seed is None for arm in schedule)
    if dealt or drawn:
        raise InputError(
            f"{path}: its `seed` decides {'the arms of the facts' if dealt else 'the steps of `within`'}, so its "
            "schedule does not say what was trained on. Give the --manifest that `factcurve splice` writes for it."
        )
    try:
        arms, injections = expand_schedule(schedule, len(facts), facts)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    history = _matched(facts, str(path), *_texts(facts), arms, injections)
    meta = schedule_meta(schedule, arms)
    described = [[asdict(arm) for arm in arms], [asdict(injection) for injection in injections]]
    described.append([meta.get("copies", {})])
    return replace(history, meta=meta, schedule_hash=json_hash(described))


def _texts(facts: Sequence[Fact]) -> tuple[list[str], list[tuple[int, str, str]]]:
    """Return the passages, and each probe as (fact, input, target)."""
    probes = [(probe.fact, probe.input, probe.target) for probe in list_probes(facts)]
    return [fact.passage for fact in facts], probes


def _keys(passages: Sequence[str], probes: Sequence[tuple[int, str, str]]) -> list[object]:
    """A fact is known by its passage, or if it has none by its first probe."""
    first_probe = {fact: (text, target) for fact, text, target in reversed(probes)}
    return [passage or first_probe.get(number) for number, passage in enumerate(passages)]


def _matched(
    facts: Sequence[Fact],
    source: str,
    passages: Sequence[str],
    probes: Sequence[tuple[int, str, str]],
    source_arms: Sequence[Arm],
    injections: Sequence[Injection],
) -> History:
    """Give the traced `facts` the arms and injections of the same facts in `source`, wherever they stand there."""
    keys = _keys(passages, probes)
    # Of several facts with one passage, one that was trained on counts: no other is a control.
    taught = {injection.fact for injection in injections}
    taught |= {fact for arm in source_arms if arm.regime == "trained" for fact in arm.facts}
    by_key = {keys[number]: number for number in sorted(range(len(keys)), key=taught.__contains__)}
    traced = defaultdict(list)  # the source's number -> the numbers in `facts`
    for number, key in enumerate(_keys(*_texts(facts))):
        in_place = keys[number : number + 1] == [key]
        traced[number if in_place else by_key.get(key)].append(number)
    strangers = traced.pop(None, [])

    arms = []
    for arm in source_arms:
        numbers = tuple(number for fact in arm.facts for number in traced[fact])
        if numbers:
            arms.append(replace(arm, facts=numbers))
    others = sorted(set(range(len(facts))).difference(*(arm.facts for arm in arms)))
    if others:
        name = f"watch-{len(arms)}" if any(arm.name == "watch" for arm in arms) else "watch"
        arms.append(Arm(name, "watch", tuple(others)))
    warnings = []
    if strangers:
        text = (
            f"{len(strangers)} of the {len(facts)} traced facts have no passage of {source}'s: "
            f"{format_numbers(strangers):.200}. They form the arm '{arms[-1].name}', which has no injections and is "
            "no control. A fact keeps its arm only if its passage is the same, word for word."
        )
        warnings.append(Notice("facts-not-in-run", text))
    # They stay in the source's order, which says who stood in front in a shared row.
    renumbered = [replace(i, fact=number) for i in injections for number in traced[i.fact]]

    # The source has every passage, but paraphrases are known only for the traced facts.
    first_shown: dict[str, int] = {}
    for injection in injections:
        first_shown.setdefault(passages[injection.fact], injection.step)
    for injection in renumbered:
        fact = facts[injection.fact]
        if injection.variant <= len(fact.paraphrases):
            first_shown.setdefault(fact.variant(injection.variant), injection.step)
    return History(arms, injection_record(renumbered), warnings=warnings, first_shown=first_shown)
