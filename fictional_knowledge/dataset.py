"""Reading and writing files of facts."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from factcurve_core.errors import InputError, did_you_mean, no_such_file
from factcurve_core.files import replacing, write_text
from factcurve_core.hub import is_hub_id
from factcurve_core.records import (
    MAX_RECORDS,
    Cells,
    Record,
    fold,
    iter_records,
    too_many_rows,
    unpacked_size,
)
from factcurve_core.tables import RecordTable
from factcurve_core.text import too_large
from fictional_knowledge.benchmarks import bear_records, counterfact_records, is_bear
from fictional_knowledge.columns import (
    COLUMNS,
    PASSAGE_NAMES,
    TEXT_LISTS,
    from_record,
    has_probe_lists,
    to_record,
    unused_columns,
    with_lists,
    with_standard_keys,
)
from fictional_knowledge.roles import USUAL_NAMES, find_roles, with_paths
from fictional_knowledge.rows import Reading, read_rows
from fictional_knowledge.rules import Problem
from fictional_knowledge.schema import Fact, check_versions

MAX_BYTES = 512 * 2**20
MAX_WATCHED_BEAR = 200  # each has 25 to 60 choices, which are scored at every step
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".json", *JSON_LINES_SUFFIXES, ".parquet")

log = logging.getLogger("factcurve")


def load_facts(
    source: str | Path, split: str = "train", *, columns: Mapping[str, str] | None = None
) -> list[Fact]:
    """Read facts from a JSON, JSON Lines, CSV, .xlsx or Parquet file, a dataset folder, or a hub id.

    Each record is a whole fact, or else one probe. `columns` maps roles, such as "input", to the file's own
    names where those are not usual ones. `split` applies to folders and hub ids. Text is kept as it is stored.
    Only a broken shape is an error: `check_facts` finds probes that are well formed but flawed.
    """
    return load_dataset(source, split, columns).facts


def with_watched(facts: Sequence[Fact], sources: Sequence[str | Path]) -> list[Fact]:
    """Add the facts of other files without their passages, so that they are scored and never trained on."""
    check_versions(facts, "the facts")  # a caller's own list may be a slice, whose numbers are off
    joined = list(facts)
    for source in sources:
        watched, start = load_facts(source), len(joined)
        if is_bear(Path(source).expanduser()) and len(watched) > MAX_WATCHED_BEAR:
            log.info(f"{source}: watching {MAX_WATCHED_BEAR} of its {len(watched):,} facts, evenly spread.")
            watched = [watched[n * len(watched) // MAX_WATCHED_BEAR] for n in range(MAX_WATCHED_BEAR)]
        for fact in watched:
            older = None if fact.replaces is None else start + fact.replaces
            joined.append(replace(fact, passage="", paraphrases=(), replaces=older))
    return joined


class Dataset(NamedTuple):
    facts: list[Fact]
    records: list[dict[str, Any]]  # one for each fact, with the other columns that it was stored with
    unused_columns: list[Problem]


def load_dataset(
    source: str | Path, split: str = "train", columns: Mapping[str, str] | None = None
) -> Dataset:
    path, columns = Path(source).expanduser(), columns or {}
    if is_bear(path) and not columns:
        rows = [Record(str(source), record) for record in bear_records(path)]
    elif path.is_dir() or (isinstance(source, str) and is_hub_id(source)):
        rows = _read_dataset(str(path), split)
    elif path.exists():
        expected = [*COLUMNS, *USUAL_NAMES, *filter(None, columns.values())]
        whole = [*PASSAGE_NAMES[:3], "probes", "requested_rewrite"]
        rows = list(iter_records(path, expected, max_bytes=MAX_BYTES, unique_keys=True, never_wrapper=whole))
    else:
        raise InputError(
            f"{source}: no such file. Give a JSON, JSON Lines, CSV, .xlsx or Parquet file of facts, "
            "or a hub id such as kaist-ai/fictional-knowledge."
        ) from no_such_file(path)
    if not rows:
        raise InputError(f"{source} holds no facts. Make some with `factcurve facts generate`.")
    records, assumed, unused = _read_records(source, rows, columns)
    facts = [from_record(record, f"{source}, fact {number}") for number, record in enumerate(records)]
    if any(fact.replaces is not None for fact in facts) and not path.is_file() and set(split) & set("[+"):
        raise InputError(
            f"{source}: the split '{split}' would renumber the facts that `replaces` names. Load a whole split, "
            "and choose the facts in the schedule."
        )
    check_versions(facts, source)
    if assumed:
        log.info(f"{source}: {' '.join(assumed)}")
    for problem in unused:
        log.warning(f"{source}: {problem.detail}")
    return Dataset(facts, records, unused)


def _read_records(source: str | Path, rows: list[Record], columns: Mapping[str, str]) -> Reading:
    """Return one record for each fact, whether each row is a fact or a probe."""
    typed = not isinstance(rows[0].value, Cells)  # JSON or Parquet, which can hold lists
    standardise = with_standard_keys if typed else with_lists
    records = [standardise(row, f"{source}, fact {number}") for number, (_, row) in enumerate(rows)]
    if typed and not columns:
        if "requested_rewrite" in records[0] and "train_context" not in records[0]:
            pairs = counterfact_records(rows)
            n = len(pairs) // 2
            said = f"Read as CounterFact: facts 0-{n - 1} are true and only watched, and {n}-{2 * n - 1} replace them."
            return Reading(pairs, [said], [])
        if any("train_context" in record for record in records):
            return Reading(records, [], list(unused_columns(records)))

    table = RecordTable(Path(source), list(dict.fromkeys(key for _, row in rows for key in row)), rows)
    table, columns = with_paths(table, columns)
    roles = find_roles(table, columns)
    lists_probes = any(map(has_probe_lists, records))
    statements = any(fold(column) == "statement" for column in roles["passage"])
    if (roles["input"] or roles["target"] or statements) and ("input" in columns or not lists_probes):
        return read_rows(table, columns)

    # Each row is a whole fact, whose passage or paraphrases may be under another name.
    for role in columns:
        if role not in ("passage", "paraphrases"):
            raise InputError(
                f"{source}: the role '{role}' is for a file with one probe in each row. "
                "Leave it out, or name the columns for input and target."
            )
    assumed = []
    for role, key in (("passage", "train_context"), ("paraphrases", "paraphrases")):
        wanted = role in columns or (role == "passage" and lists_probes)
        if wanted and roles[role] and fold(roles[role][0]) != fold(key):
            column = roles[role][0]
            assumed.append(f"Read '{column}' as '{key}'.")
            for record, (_, row) in zip(records, table.rows, strict=True):
                if column in record or column in row:  # the row also has the columns that a path names
                    record[key] = record.pop(column, row.get(column))
    return Reading(records, assumed, list(unused_columns(records)))


def save_facts(facts: Sequence[Fact], path: str | Path) -> None:
    """Write facts as JSON, or as JSON Lines or Parquet if the suffix says so."""
    check_versions(facts, path)
    save_records([to_record(fact) for fact in facts], path)


def check_destination(path: Path) -> None:
    """Refuse, before any work, a path that facts cannot be written to."""
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write facts to {path}. Name a file that ends in {', '.join(SUFFIXES)}.")


def most_readable(sample: Sequence[Fact]) -> int:
    """Return how many facts like these stay within `MAX_BYTES`, with room for the longer names of a large set."""
    return int(0.85 * MAX_BYTES * len(sample) / len(json.dumps(list(map(to_record, sample)), indent=1)))


def save_records(records: Sequence[dict[str, Any]], path: str | Path) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        _write_parquet(records, path)
    elif suffix in JSON_LINES_SUFFIXES:
        write_text(path, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in records))
    else:
        write_text(path, json.dumps(list(records), ensure_ascii=False, indent=1, default=str) + "\n")


def _write_parquet(records: Sequence[dict[str, Any]], path: str | Path) -> None:
    import pyarrow
    import pyarrow.parquet

    keys = dict.fromkeys(key for record in records for key in record)
    # Without a stated type, a column of empty lists would be stored as lists of nulls.
    types = dict.fromkeys(TEXT_LISTS, pyarrow.list_(pyarrow.string()))
    columns = {key: pyarrow.array([record.get(key) for record in records], types.get(key)) for key in keys}
    with replacing(path) as scratch:
        pyarrow.parquet.write_table(pyarrow.table(columns), scratch)


def _check_folder_size(name: str) -> None:
    """`load_dataset` converts the files of every split before it returns one, so they count together."""
    import datasets

    by_split = datasets.load_dataset_builder(name).config.data_files or {}
    files = {Path(file) for listed in by_split.values() for file in listed}
    size = 0
    for file in sorted(filter(Path.is_file, files)):  # its README may also name remote ones
        size += unpacked_size(file, MAX_BYTES)
        if size > MAX_BYTES:
            raise too_large(f"the dataset '{name}'", MAX_BYTES)


def _read_dataset(name: str, split: str) -> list[Record]:
    import datasets

    shape: type[dict[str, Any]] = dict
    try:
        if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
        else:
            if Path(name).is_dir():
                _check_folder_size(name)
            dataset = datasets.load_dataset(name, split=split)
            if dataset.info.builder_name == "csv":  # pandas has made numbers of "007" and nothing of "NA"
                texts = datasets.Features(dict.fromkeys(dataset.column_names, datasets.Value("string")))
                dataset = datasets.load_dataset(name, split=split, features=texts, na_filter=False)
                shape = Cells
        if isinstance(dataset, datasets.DatasetDict):
            if split not in dataset:
                raise ValueError(f"there is no split '{split}'; {did_you_mean(split, dataset)}")
            dataset = dataset[split]
    except InputError:
        raise
    except Exception as error:  # the hub, the network and each file format raise types of their own
        raise InputError(
            f"cannot load facts from the dataset '{name}', split '{split}': {error}\n"
            "Check the name and the split, or give the path of a JSON, JSON Lines, CSV or Parquet file."
        ) from error
    if len(dataset) > MAX_RECORDS:
        raise too_many_rows(f"the dataset '{name}'")
    if dataset.data.nbytes > MAX_BYTES:
        raise too_large(f"the dataset '{name}'", MAX_BYTES)
    return [Record(f"{name}, row {number}", shape(row)) for number, row in enumerate(dataset.to_list(), 1)]
