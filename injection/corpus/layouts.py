"""Which files a corpus's path names, in the folders that other tools write."""

import functools
import glob
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError, did_you_mean, no_such_file
from factcurve_core.hub import MEGATRON_ENDINGS, is_hub_id
from factcurve_core.settings import parse_yaml
from factcurve_core.text import open_bytes, read_text

logger = logging.getLogger("factcurve")
_warn_once = functools.cache(logger.warning)  # a corpus is listed several times
_MAX_BYTES = 2**24  # of a file that describes a dataset
_DESCRIPTIONS = re.compile(r"(?i:readme|license)(\.[^.]*)?|dataset_(infos?|dict)\.json|_SUCCESS|meta\.pkl")
# The orders of samples that GPT-NeoX and Megatron leave beside their data, and datatrove's side files.
_SIDE_FILES = re.compile(
    r".*_indexmap_.*_(doc|sample|shuffle)_idx\.npy|[0-9a-f]{32}-\w+-.*(_index\.npy|description\.txt)"
    r"|.*\.ds\.(index|metadata|loss)"
)
# As `datasets` names splits: in full on the hub's shards, or by a word in the name of a folder or file.
_SHARD = re.compile(r"data/(?!data-)(\w+)-\d{5}-of-\d{5}[^/]*")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def find_sources(paths: Iterable[str], split: str, name: str | None) -> list[Path | str]:
    """Return files, and the ids of hub datasets as they are."""
    sources: list[Path | str] = []
    for path in map(str, paths):
        sources += [path] if is_hub_id(path) else expand_paths([path], split, name)
    return sources


def expand_paths(
    patterns: Iterable[str | Path], split: str | None = None, name: str | None = None
) -> list[Path]:
    """Return the files named, in the order given. The matches of a glob, and a folder's files, are sorted.

    `split` and `name` pick a part of a folder. A file or a glob is taken as it is.
    """
    files: list[Path] = []
    for pattern in map(str, patterns):
        indexes = [Path(pattern + end) for end in MEGATRON_ENDINGS if Path(pattern + end).is_file()]
        if Path(pattern).is_file():
            matches = [Path(pattern)]
        elif Path(pattern).is_dir() and Path(f"{pattern}.idx") not in indexes:  # else it is Megatron's cache
            matches = _folder_files(Path(pattern), split, name)
        else:
            matches = indexes[:1] or _data_files(map(Path, glob.glob(pattern, recursive=True)))
        if not matches:
            raise InputError(f"corpus: no file matches {pattern}") from no_such_file(pattern)
        files += matches
    return files


def _data_files(paths: Iterable[Path]) -> list[Path]:
    """Dolma lists the documents of X.npy in X.csv.gz. A worker with no document leaves 1 GiB of zeros."""
    files = {path for path in paths if path.is_file() and not _SIDE_FILES.fullmatch(path.name)}
    files -= {path.with_name("index.json") for path in files if path.suffix in (".bin", ".mds")}  # litData's
    for ids in [path for path in files if path.suffix == ".npy"]:
        documents = ids.with_suffix(".csv.gz")
        if documents.is_file():
            files.discard(documents)
            with open(ids, "rb") as file:
                blank = not any(file.read(4096))
            if blank:
                with open_bytes(documents) as stream:
                    if not stream.read(1):
                        _warn_once(f"{ids} is left out: Dolma wrote no document to it.")
                        files.discard(ids)
    return sorted(files)


def _folder_files(folder: Path, split: str | None, name: str | None) -> list[Path]:
    if split:
        if (folder / "dataset_dict.json").is_file():
            return _saved_files(
                folder / _choose(split, _field(folder / "dataset_dict.json", "splits"), folder)
            )
        if _is_saved(folder):
            return _saved_files(folder)
        declared = _declared_files(folder, split, name)
        if declared:
            return declared
        if name:
            subsets = {path.name: path for path in folder.glob("[!.]*") if path.is_dir()}
            folder = subsets[_choose(name, subsets, folder, "name")] if subsets else folder
            return _folder_files(folder, split, None)
    if (folder / "documents").is_dir() and (folder / "attributes").is_dir():  # the tags that Dolma gave them
        folder /= "documents"
    inside = (p for p in folder.rglob("*") if not any(n.startswith(".") for n in p.relative_to(folder).parts))
    loading_script = folder / f"{folder.name}.py"  # of a hub dataset
    files = _data_files(path for path in inside if path != loading_script)
    saved = {path.parent for path in files if path.name == "state.json" and _is_saved(path.parent)}
    files = [path for path in files if path.parent not in saved and not _DESCRIPTIONS.fullmatch(path.name)]
    files = sorted([*files, *(path for parent in saved for path in _saved_files(parent))])
    return _of_split(files, folder, split) if split else files


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_files(folder: Path) -> list[Path]:
    """What `save_to_disk` wrote. The folder may also hold the caches of later calls of `map`."""
    files = [
        folder / str(item.get("filename") if isinstance(item, dict) else item)
        for item in _field(folder / "state.json", "_data_files")
    ]
    for path in files:
        if not path.is_file():
            raise InputError(f"corpus: {path} is missing from the saved dataset. Copy it again.")
    return files


def _field(path: Path, key: str) -> list[Any]:
    text = read_text(path, _MAX_BYTES)
    try:
        return list(json.loads(text)[key])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"corpus: {path} is damaged: it should be JSON with a list '{key}'") from error


def _declared_files(folder: Path, split: str, name: str | None) -> list[Path]:
    """The files that a copy of a hub dataset gives for this part, under `configs` at the top of its README."""
    card = folder / "README.md"
    if not card.is_file():
        return []
    with open(card, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_BYTES)
    block = re.search(r"^configs:.*?(?=^[^\s#-]|^---)", text, re.M | re.S)
    if not block or not text.startswith("---"):
        return []
    values = parse_yaml(block[0], f"{card}, configs")
    try:
        configs = {str(config["config_name"]): config for config in values["configs"]}
        defaults = [
            key for key, c in configs.items() if len(configs) == 1 or key == "default" or c.get("default")
        ]
        if not name and not defaults:
            raise InputError(f"corpus: {folder} has several subsets. Set `name`; {did_you_mean('', configs)}")
        config = configs[_choose(name or defaults[0], configs, folder, "name")]
        base, listed = folder / config.get("data_dir", ""), _as_list(config.get("data_files", []))
        if not listed:
            return _folder_files(base, split, None) if base != folder else []
        by_split = {str(item["split"]): item["path"] for item in listed if isinstance(item, dict)}
        if not by_split:  # a plain list of files
            by_split = {"train": listed}
        patterns = _as_list(by_split[_choose(split, by_split, folder)])
        files = [base / match for p in patterns for match in glob.glob(p, root_dir=base, recursive=True)]
    except (LookupError, TypeError) as error:
        raise InputError(
            f"corpus: cannot follow `configs` in {card} ({error}). Name the files with a glob."
        ) from error
    if not files:
        raise InputError(f"corpus: {card} puts the split '{split}' in {patterns[0]}, which matches no file")
    return _data_files(files)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choose(wanted: str, choices: Iterable[Any], folder: Path, key: str = "split") -> str:
    names = list(map(str, choices))
    if wanted not in names:
        raise InputError(
            f"corpus: {folder} has no '{wanted}' (set by `{key}`); {did_you_mean(wanted, names)}"
        )
    return wanted


def _split_of(path: Path, wanted: str) -> str | None:
    """`path` is relative. A folder's name counts before the file's."""
    shard = _SHARD.fullmatch(path.as_posix())
    if shard:
        return _SPLIT_WORDS.get(shard[1], shard[1])
    for part in path.parts:
        words = [re.split(r"[-.]", part)[0], *re.split(r"[-._ 0-9]+", part.lower())]
        for word in words:
            if word == wanted or word in _SPLIT_WORDS:
                return _SPLIT_WORDS.get(word, word)
    return None


def _of_split(files: list[Path], folder: Path, split: str) -> list[Path]:
    """Files whose names give no split count as `train`, except beside the hub's shards."""
    splits = {path: _split_of(path.relative_to(folder), split) for path in files}
    wanted, named = _SPLIT_WORDS.get(split, split), set(filter(None, splits.values()))
    if not named:
        return files
    sharded = any(_SHARD.fullmatch(path.relative_to(folder).as_posix()) for path in files)
    unnamed = [path for path in files if not splits[path]]
    added = unnamed if wanted == "train" and not sharded else []
    if not added:
        _choose(wanted, named, folder)
    chosen = sorted([*added, *(path for path in files if splits[path] == wanted)])
    left = sorted({*files} - {*chosen})
    if left:
        guessed = f" {added[0].name} names no split, and counts as train." if added else ""
        _warn_once(
            f"{folder}: `split: {split}` takes {len(chosen):,} of its {len(files):,} files, and leaves out others "
            f"such as {left[0].name}.{guessed} To choose the files yourself, give a glob."
        )
    return chosen
