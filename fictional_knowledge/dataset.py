"""Reading and writing facts in the shape of the published Fictional Knowledge dataset."""

import difflib
import json
import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from fictional_knowledge.errors import InputError, did_you_mean
from fictional_knowledge.files import read_text, replacing, sniff_encoding, write_text
from fictional_knowledge.schema import Cloze, Fact

MAX_BYTES = 512 * 2**20
PREFIXES = {"memorization": "mem", "semantic": "gen", "composition": "hard_gen"}
COLUMNS = (
    "train_context",
    *(f"{prefix}_{side}" for prefix in PREFIXES.values() for side in ("input", "target")),
    "paraphrases",
)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".json", *JSON_LINES_SUFFIXES, ".parquet")
_OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".zst", ".yaml", ".yml", ".pq")

log = logging.getLogger("factcurve")


def load_facts(source: str | Path, split: str = "train") -> list[Fact]:
    """Read facts from a JSON, JSON Lines or Parquet file, a dataset folder, or a hub id.

    `split` applies to folders and hub ids. Text is kept exactly as it is stored. Only a broken
    shape is an error: `check_facts` finds probes that are well formed but flawed.
    """
    return [from_record(record, place) for place, record in load_records(source, split)]


def load_records(source: str | Path, split: str = "train") -> list[tuple[str, dict[str, Any]]]:
    """Return each stored object, other columns included, with its place for error messages."""
    path = Path(source).expanduser()
    if path.is_dir():
        rows = _read_dataset(str(path), split)
    elif path.exists():
        rows = _read_file(path)
    elif isinstance(source, str) and _looks_like_hub_id(source):
        rows = _read_dataset(source, split)
    else:
        raise InputError(
            f"{source}: no such file. Give a JSON, JSON Lines or Parquet file of facts, "
            "or a hub id such as kaist-ai/fictional-knowledge."
        )
    if not rows:
        raise InputError(f"{source} holds no facts. Make some with `factcurve facts generate`.")
    records = []
    for number, row in enumerate(rows):
        place = f"{source}, fact {number}"
        if not isinstance(row, dict):
            raise InputError(f"{place}: expected an object with a 'train_context', found {_describe(row)}")
        records.append((place, _with_standard_keys(row, place)))
    # Other columns are welcome, but a misspelt one would silently leave a fact without its probes.
    for key in sorted({key for _, record in records for key in record} - set(COLUMNS)):
        for meant in difflib.get_close_matches(key.lower(), COLUMNS, n=1, cutoff=0.7):
            if any(record.get(key) and not record.get(meant) for _, record in records):
                log.warning(f"{source}: the column '{key}' is ignored; did you mean '{meant}'?")
    return records


def save_facts(facts: Sequence[Fact], path: str | Path) -> None:
    """Write facts as JSON, or as JSON Lines or Parquet if the suffix says so."""
    save_records([to_record(fact) for fact in facts], path)


def check_destination(path: Path) -> None:
    """Refuse, before any work, a path that facts cannot be written to."""
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write facts to {path}. Name a file that ends in {', '.join(SUFFIXES)}.")


def save_records(records: Sequence[dict[str, Any]], path: str | Path) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        _write_parquet(records, path)
    elif suffix in JSON_LINES_SUFFIXES:
        write_text(path, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in records))
    else:
        write_text(path, json.dumps(list(records), ensure_ascii=False, indent=1, default=str) + "\n")


def to_record(fact: Fact) -> dict[str, Any]:
    record: dict[str, Any] = {"train_context": fact.passage}
    for kind, prefix in PREFIXES.items():
        record[f"{prefix}_input"] = [cloze.input for cloze in fact.clozes(kind)]
        record[f"{prefix}_target"] = [cloze.target for cloze in fact.clozes(kind)]
    record["paraphrases"] = list(fact.paraphrases)
    return record


def from_record(record: dict[str, Any], place: str) -> Fact:
    if "train_context" not in record:
        found = ", ".join(list(record)[:12]) or "nothing"
        raise InputError(f"{place}: there is no 'train_context', the key for the passage. It has: {found}")
    clozes = {}
    for kind, prefix in PREFIXES.items():
        inputs, targets = (_texts(record, f"{prefix}_{side}", place) for side in ("input", "target"))
        if len(inputs) != len(targets):
            raise InputError(
                f"{place}: {prefix}_input has {len(inputs)} entries and {prefix}_target has "
                f"{len(targets)}. Give one target for each input."
            )
        clozes[kind] = tuple(map(Cloze, inputs, targets))
    passage = _text(record["train_context"], f"{place}, train_context")
    return Fact(passage, _texts(record, "paraphrases", place), **clozes)


def _with_standard_keys(row: dict[str, Any], place: str) -> dict[str, Any]:
    record = {}
    for key, value in row.items():
        plain = re.sub(r"[ -]", "_", key.strip().lower())
        key = plain if plain in COLUMNS else key
        if key in record:
            raise InputError(f"{place}: '{key}' is given twice. Keep one.")
        record[key] = value
    return record


def _texts(record: dict[str, Any], key: str, place: str) -> tuple[str, ...]:
    values = record.get(key)
    if values is None:
        return ()
    if not isinstance(values, list):
        raise InputError(f"{place}, {key}: expected a list of texts in [ ], found {_describe(values)}")
    return tuple(_text(value, f"{place}, {key}[{index}]") for index, value in enumerate(values))


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: expected text in quotes, found {_describe(value)}")
    if not value.strip():
        raise InputError(f"{place}: the text is empty. Fill it in or remove the entry.")
    if re.search("[\ud800-\udfff]", value):  # JSON can spell half a character, which no tokenizer takes
        raise InputError(f"{place}: the text holds half of a Unicode surrogate pair. Remove it.")
    return value


def _describe(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "one text", type(None): "null"}
    return names.get(type(value)) or repr(value)[:40]


def _looks_like_hub_id(source: str) -> bool:
    # A mistyped file name must not turn into a request to the hub.
    is_file_name = source.lower().endswith(SUFFIXES + _OTHER_SUFFIXES)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not is_file_name


def _read_file(path: Path) -> list[Any]:
    if path.is_file():  # a pipe can be read only once
        try:
            with open(path, "rb") as file:
                head = file.read(64)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        sniff_encoding(head, path)
        if head.startswith(b"PAR1"):
            return _read_parquet(path)
        if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")):
            raise InputError(f"{path} is compressed. Unpack it first.")
    return parse_json(read_text(path, MAX_BYTES), path)


def parse_json(text: str, path: Path) -> list[Any]:
    """Parse one list of objects, or objects one after another, whatever the file is called."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            repeated = next(key for key, following in pairwise(keys) if key == following)
            line = text.count("\n", 0, position) + 1
            raise InputError(f"{path}, from line {line}: an object gives '{repeated}' twice. Keep one.")
        return result

    decoder, visible = json.JSONDecoder(object_pairs_hook=without_repeats), re.compile(r"\S")
    rows: list[Any] = []
    position = 0
    while match := visible.search(text, position):
        position = match.start()
        try:
            value, position = decoder.raw_decode(text, position)
        except InputError:
            raise
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
                "Facts are a JSON list of objects, JSON Lines or Parquet; JSON allows no comments, "
                "single quotes or trailing commas."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"{path} nests too deeply or holds a huge number. A fact is one object of texts and lists."
            ) from error
        rows.extend(value if isinstance(value, list) else [value])
    return rows


def _read_parquet(path: Path) -> list[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = (file.metadata.row_group(number) for number in range(file.metadata.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES // 2**20} MiB")
            return file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is a damaged Parquet file ({error}). Write or download it again."
        ) from error


def _write_parquet(records: Sequence[dict[str, Any]], path: str | Path) -> None:
    import pyarrow
    import pyarrow.parquet

    keys = dict.fromkeys(key for record in records for key in record)
    # Without a stated type, a column of empty lists would be stored as lists of nulls.
    types = dict.fromkeys(COLUMNS[1:], pyarrow.list_(pyarrow.string()))
    columns = {key: pyarrow.array([record.get(key) for record in records], types.get(key)) for key in keys}
    with replacing(path) as scratch:
        pyarrow.parquet.write_table(pyarrow.table(columns), scratch)


def _read_dataset(name: str, split: str) -> list[Any]:
    import datasets

    try:
        if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(name, split=split)
        if isinstance(dataset, datasets.DatasetDict):
            if split not in dataset:
                raise ValueError(f"there is no split '{split}'; {did_you_mean(split, dataset)}")
            dataset = dataset[split]
    except Exception as error:  # the hub, the network and each file format raise types of their own
        raise InputError(
            f"cannot load facts from the dataset '{name}', split '{split}': {error}\n"
            "Check the name and the split, or give the path of a JSON, JSON Lines or Parquet file."
        ) from error
    if dataset.data.nbytes > MAX_BYTES:
        raise InputError(f"the dataset '{name}' is larger than the limit of {MAX_BYTES // 2**20} MiB")
    return dataset.to_list()
