"""What a run knows of the traced facts: their arms and injections, and how it trained."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from factcurve_core.errors import InputError
from factcurve_core.settings import read_settings, validate
from fictional_knowledge import Fact
from fictional_knowledge.schema import Probe
from injection.config import FactsConfig
from injection.folder import CONFIG, LOG
from injection.schedule import format_numbers
from probes.design_checks import balance_warning, unseen_choices_warning
from probes.log.hdf5 import read_notices
from probes.log.notices import Notice
from probes.log.store import StoredLog, clock_of
from probes.log.types import Arm
from probes.log.writer import Record, injection_record

_INHERITED = (
    *("model", "revision", "seed", "first_step", "moments", "config", "branch"),
    *("batch_size", "seq_len", "tokens_per_step", "tokens_per_step_changes"),
)
# The run's warnings that hold for any probes. The others are about its own probes and scoring.
_ABOUT_TRAINING = (
    *("repeated-corpus", "degenerate-corpus", "unseen-end-token", "eval-not-held-out"),
    "long-conversations",
    *("places-in-file-order", "controls-not-dealt", "unlike-pretraining"),
)


@dataclass(frozen=True)
class History:
    arms: list[Arm]
    datasets: Record = field(default_factory=dict)  # the injections, training's columns and the measurements
    clocks: dict[str, str] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)  # the run's own
    warnings: list[Notice] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)  # those of the run that hold for the trace too
    first_shown: dict[str, int] = field(default_factory=dict)  # the first step of each wording that is known

    def choice_warnings(self, probes: Sequence[Probe], step: int) -> list[Notice]:
        """Check the traced probes' choices against what the run had trained on by `step`."""
        injected = set(self.until(step).get("injections/fact", np.empty(0)).tolist())
        texts = [text for text, first in self.first_shown.items() if first < step]
        found = unseen_choices_warning(probes, self.arms, injected, texts), balance_warning(probes, self.arms)
        return [warning for warning in found if warning]

    def until(self, step: int) -> Record:
        """Return the rows that a log ending at `step` would hold."""
        record: Record = {}
        for name, rows in self.datasets.items():
            clock = clock_of(name, self.clocks)
            count = np.searchsorted(
                self.datasets[clock], step, "right" if clock.endswith("steps") else "left"
            )
            record |= {name: rows[:count]} if count else {}
        return record


def run_facts(run: Path | None) -> list[Fact]:
    """Load the facts that a run's config names."""
    if run is None:
        raise InputError("give --facts: only a run has facts of its own")
    own = validate(FactsConfig, read_settings(run / CONFIG).get("facts"), f"{run / CONFIG}: facts", run)
    try:
        return own.load()
    except InputError as error:
        raise InputError(f"cannot load the facts of {run}, so name them with --facts: {error}") from error


def no_history(facts: Sequence[Fact]) -> History:
    """Nothing says which facts the checkpoints were trained on, so none is injected and none a control."""
    return History([Arm("all", "watch", tuple(range(len(facts))))])


def run_history(run: Path, facts: Sequence[Fact]) -> History:
    """A traced fact is the run's if it has the same passage, whatever its probes and its place in the file."""
    with StoredLog(run / LOG) as log:
        meta, clocks, stored_arms, passages = log.meta, log.clocks, log.arms, log.texts("facts/passage")
        injections, behind = log.injections(), log.count_behind()
        warnings = [notice for notice in read_notices(log) if notice.code in _ABOUT_TRAINING]
        kept = [name for name in log.growing_names() if name.startswith(("train/", "measurements/"))]
        datasets = {name: log.read(name) for name in kept}
    # Of the run's facts with one passage, an injected one counts: no other is a control.
    injected = {injection.fact for injection in injections}
    in_order = sorted(range(len(passages)), key=injected.__contains__)
    by_passage = {passages[number]: number for number in in_order if passages[number]}
    traced = defaultdict(list)  # the run's number -> the numbers in `facts`
    for number, fact in enumerate(facts):
        in_place = passages[number : number + 1] == [fact.passage]
        traced[number if in_place else by_passage.get(fact.passage)].append(number)
    strangers = traced.pop(None, [])

    arms = [
        replace(arm, facts=numbers)
        for arm in stored_arms
        if (numbers := tuple(number for fact in arm.facts for number in traced[fact]))
    ]
    if others := sorted(set(range(len(facts))).difference(*(arm.facts for arm in arms))):
        name = f"watch-{len(arms)}" if any(arm.name == "watch" for arm in arms) else "watch"
        arms.append(Arm(name, "watch", tuple(others)))
    if strangers:
        text = (
            f"{len(strangers)} of the {len(facts)} traced facts have no passage of {run}'s: "
            f"{format_numbers(strangers):.200}. They form the arm '{arms[-1].name}', which has no injections and is "
            "no control. A fact keeps its arm only if its passage is the run's, word for word."
        )
        warnings.append(Notice("facts-not-in-run", text))
    # They stay in the run's order, which says who stood in front in a shared row.
    renumbered = [replace(i, fact=number) for i in injections for number in traced[i.fact]]
    datasets |= injection_record(renumbered)

    # The log holds every passage, but paraphrases are known only for the traced facts.
    first_shown: dict[str, int] = {}
    for injection in injections:
        first_shown.setdefault(passages[injection.fact], injection.step)
    for injection in renumbered:
        fact = facts[injection.fact]
        if injection.variant <= len(fact.paraphrases):
            first_shown.setdefault(fact.variant(injection.variant), injection.step)

    inherited = {key: meta[key] for key in _INHERITED if key in meta} | behind
    hashes = {key: value for key, value in meta.get("hashes", {}).items() if key == "corpus_content"}
    return History(arms, datasets, clocks, inherited, meta.get("identity", {}), warnings, hashes, first_shown)
