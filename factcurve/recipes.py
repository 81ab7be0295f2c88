"""The recipes and facts that ship with factcurve, and the outside files that recipes read."""

import hashlib
import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from factcurve_core.errors import InputError, did_you_mean, missing_file
from factcurve_core.files import replacing

logger = logging.getLogger("factcurve")


class OutsideFile(NamedTuple):
    url: str
    sha256: str


def _on_github(repository: str, commit: str, path: str, sha256: str) -> OutsideFile:
    return OutsideFile(f"https://raw.githubusercontent.com/{repository}/{commit}/{path}", sha256)


# By the name that recipes use. docs/reference/recipes.md gives the licences.
OUTSIDE_FILES = {
    "fictional_knowledge_paraphrased_all.json": _on_github(
        "jyk13579/OLMo",
        "82b568604b0c2a619cc039b73525cba1f79dfb04",
        "fictional_knowledge/fictional_knowledge_paraphrased_all.json",
        "e34750e7002f491570ab71bac286b742f3361e81671272222ad87da3e1dc9f13",
    ),
    "wikitext2_valid.txt": _on_github(
        "pytorch/examples",
        "37ce9402ff0cae48d764d7788810fd2ed8238b25",
        "word_language_model/data/wikitext-2/valid.txt",
        "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
    ),
    "wikitext2_test.txt": _on_github(
        "pytorch/examples",
        "37ce9402ff0cae48d764d7788810fd2ed8238b25",
        "word_language_model/data/wikitext-2/test.txt",
        "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
    ),
    "c4-sample.01.json.gz": _on_github(
        "allenai/OLMo",
        "e25a9b7be91c92c8296ebc5446ee58c2cab01937",
        "test_fixtures/c4-sample.01.json.gz",
        "7f7e6ca0cec97d99c7d0d821582693d078a8d399b82812f91cefb3afc751cf0f",
    ),
    "webquestions_train.json": _on_github(
        "brmson/dataset-factoid-webquestions",
        "659fe0f50416d9803674562237c58d49aa95665e",
        "main/trainmodel.json",
        "eef8b21e5b65697b643f3904c4f1122f077a8afdf3dc91a2058d3cf7d34baa50",
    ),
    "entity_questions_P36.json": _on_github(
        "princeton-nlp/EntityQuestions",
        "096c261f327431b30af7ff718670f4bd13214908",
        "dataset/dev/P36.dev.json",
        "b0123ee7cecb56e58c0f5d01efff38f4c778fd9ef25dff40c0cda04131cee3b7",
    ),
}


def shipped_folder() -> Path:
    """Return `factcurve/data` in an installed wheel, or the top-level `data` in a checkout."""
    package = Path(__file__).parent
    return package / "data" if (package / "data").is_dir() else package.parent / "data"


def files_for(recipes: Sequence[str]) -> set[str]:
    """Return the names of these recipes, and of the shipped and outside files that they need. No recipe means all."""
    shipped = {path.name: path for path in shipped_folder().iterdir() if path.is_file()}
    if not recipes:
        return {*shipped, *OUTSIDE_FILES}
    by_stem = {name.split(".")[0]: name for name in sorted(shipped, key=lambda name: name.endswith(".yaml"))}
    waiting = []
    for recipe in recipes:
        if recipe not in shipped and recipe not in by_stem:
            raise InputError(f"there is no recipe '{recipe}'; {did_you_mean(recipe, by_stem)}")
        waiting.append(by_stem.get(recipe, recipe))
    from factcurve_core.settings import read_yaml  # pydantic would slow `--help`

    settings = {name: read_yaml(path) for name, path in shipped.items() if name.endswith(".yaml")}
    needed = set()
    while waiting:
        name = waiting.pop()
        if name in needed:
            continue
        needed.add(name)
        for text in _texts_in(settings.get(name)):
            if text in shipped or text in OUTSIDE_FILES:
                waiting.append(text)
            # A recipe that reads from another's results needs that one too.
            waiting += [
                other for other, values in settings.items() if Path(text).is_relative_to(values["out"])
            ]
    return needed


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def copy_recipes(folder: Path, recipes: Sequence[str] = (), *, skip_edited: bool = False) -> list[str]:
    """Copy the shipped files and return their names. An edited one stops it all, unless it is to be skipped."""
    sources = []
    for name in sorted(files_for(recipes) - OUTSIDE_FILES.keys()):
        source = shipped_folder() / name
        target = folder / source.name
        if not target.exists() or target.read_bytes() == source.read_bytes():
            sources.append(source)
        elif skip_edited:
            logger.info(f"Kept {target}, which differs from the shipped file.")
        else:
            raise InputError(f"{target} exists and differs from the shipped file. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        if not (folder / source.name).exists():
            shutil.copyfile(source, folder / source.name)
    return [source.name for source in sources]


def fetch_outside_files(folder: Path, recipes: Sequence[str] = ()) -> list[str]:
    """Download those that the folder lacks, and return their names. One that fails does not stop the others."""
    fetched, failures = [], []
    for name in sorted(files_for(recipes) & OUTSIDE_FILES.keys()):
        source, target = OUTSIDE_FILES[name], folder / name
        if target.exists() or target.is_symlink():
            if not target.is_file() or hashlib.sha256(target.read_bytes()).hexdigest() != source.sha256:
                logger.warning(
                    f"Kept {target}, but it is not the file that the recipes were made with. "
                    "To download that one, move it away and run this again."
                )
            continue
        logger.info(f"Downloading {name}")
        try:
            _download(source, target)
            fetched.append(name)
        except InputError as error:
            failures.append(f"  {name}, from {source.url}: {error}")
    if failures:
        advice = (
            "The same command tries only these again. You can also save them there yourself, by these names."
        )
        raise InputError("\n".join([f"could not download to {folder}:", *failures, advice]))
    return fetched


def _download(source: OutsideFile, target: Path) -> None:
    import pooch
    import requests

    pooch.get_logger().setLevel(logging.WARNING)
    # Not straight into the folder: pooch's files can be read by their owner alone.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            path = pooch.retrieve(source.url, f"sha256:{source.sha256}", target.name, scratch)
        except requests.RequestException as error:
            if error.response is not None:
                raise InputError(f"the server answered {error.response.status_code}") from error
            raise InputError(f"the connection failed or was cut off ({type(error).__name__})") from error
        except ValueError as error:
            raise InputError(f"what arrived does not have the SHA-256 {source.sha256}") from error
        with replacing(target) as partial:
            shutil.copyfile(path, partial)


def fetch_hint(error: BaseException) -> str:
    """Return a line to add to an error that a missing outside file caused, or else nothing."""
    path = missing_file(error)
    if path is None or path.name not in OUTSIDE_FILES:
        return ""
    return f"\n`factcurve recipes {shlex.quote(str(path.parent))} --fetch` downloads {path.name}."
