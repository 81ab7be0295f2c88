"""Published sets of real facts that are not one table: BEAR, and CounterFact with MQuAKE."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.records import Record, iter_records
from factcurve_core.text import read_text
from fictional_knowledge.cells import cell_text, cell_texts
from fictional_knowledge.clozes import fill_template

BEAR_RELATIONS = "metadata_relations.json"
MAX_BEAR_BYTES = 2**26  # of each file

log = logging.getLogger("factcurve")


def is_bear(path: Path) -> bool:
    """Whether this is BEAR's folder, or the file of one relation in it, such as P19.jsonl."""
    if path.is_dir():
        return (path / BEAR_RELATIONS).is_file()
    return path.match("P[0-9]*.jsonl") and path.is_file() and (path.parent / BEAR_RELATIONS).is_file()


def bear_records(path: Path) -> list[dict[str, Any]]:
    """Return a watched fact for each subject. The relation is its probe's kind, and gives the choices."""
    files = sorted(path.glob("P[0-9]*.jsonl")) if path.is_dir() else [path]
    records = []
    for file in files:
        template, choices = _bear_relation(file)
        if not template:
            log.warning(f"{file} is left out: none of its templates has the subject before the answer.")
            continue
        for place, row in iter_records(file, max_bytes=MAX_BEAR_BYTES):
            text = fill_template(template, _field(row, "sub_label", place), place)
            target = _field(row, "obj_label", place)
            probe = {"kind": file.stem, "input": text, "target": target, "choices": choices}
            records.append({"train_context": "", "probes": [probe]})
    return records


def _bear_relation(file: Path) -> tuple[str, list[str]]:
    """Return the relation's template up to its answer, and its answers."""
    metadata = file.parent / BEAR_RELATIONS
    text = read_text(metadata, MAX_BEAR_BYTES)
    try:
        relation = json.loads(text)[file.stem]
        splits = [template.partition("[Y]") for template in relation["templates"]]
        choices = relation["answer_space_labels"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{metadata} has no templates and answer_space_labels for {file.stem}. Download BEAR again."
        ) from error
    usable = [(before, after) for before, _, after in splits if "[X]" in before]
    # Words after the answer are lost to a causal model, so prefer a template that has none.
    before, _ = min(usable, key=lambda parts: len(parts[1].strip(". ")), default=("", ""))
    return before.strip(), choices


def counterfact_records(rows: Sequence[Record]) -> list[dict[str, Any]]:
    """Return the N true facts, which are watched, and then the N rewrites. Fact N + i replaces fact i."""
    rewrites: dict[tuple[str, str, str], list[str]] = {}  # MQuAKE's cases share some
    for place, row in rows:
        listed = row.get("requested_rewrite") if isinstance(row, dict) else None
        for rewrite in listed if isinstance(listed, list) else [listed]:
            where = f"{place}, requested_rewrite"
            prompt, subject, old, new = (
                _field(rewrite, key, where) for key in ("prompt", "subject", "target_true", "target_new")
            )
            reworded = list(filter(None, cell_texts(row.get("paraphrase_prompts"), place)))
            rewrites.setdefault((fill_template(prompt, subject, where), old, new), reworded)
    true, rewritten = [], []
    for number, ((text, old, new), reworded) in enumerate(rewrites.items()):
        inputs = [("memorization", text), *(("semantic", other) for other in reworded)]
        probes = [{"kind": kind, "input": asked, "choices": [old, new]} for kind, asked in inputs]
        true.append({"train_context": "", "probes": [probe | {"target": old} for probe in probes]})
        rewritten.append(
            {
                "train_context": f"{text} {new}.",
                "probes": [probe | {"target": new} for probe in probes],
                "replaces": number,
            }
        )
    return true + rewritten


def _field(row: Any, key: str, place: str) -> str:
    value = row.get(key) if isinstance(row, dict) else None
    text = cell_text(value.get("str") if isinstance(value, dict) else value, f"{place}, {key}")
    if not text:
        raise InputError(f"{place}: there is no '{key}'. Fill it in, or remove the record.")
    return text
