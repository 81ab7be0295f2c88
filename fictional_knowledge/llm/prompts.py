"""The prompt files, built in or replaced by a user's, and the user's own texts."""

import re
from pathlib import Path
from string import Template

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.files import write_text
from factcurve_core.records import RECORD_SUFFIXES, iter_records
from factcurve_core.text import plain_suffix, read_text
from fictional_knowledge.text import ends_sentence, resource

MAX_PROMPT_BYTES = 2**20
MAX_TEXTS_BYTES = 64 * 2**20

# For each file: the placeholders that it must have, and the others that it may have.
_PLACEHOLDERS = {
    "passage": ("", "topic subject names words sentences probes"),
    "rewrite": ("text", "subject names words sentences probes"),
    "semantic": ("sentence target", "passage"),
    "composition": ("target", "first second passage"),
    "judge": ("passage input target", ""),
    "paraphrase": ("passage", "style words targets"),
    "retry": ("reason", ""),
}
_LISTS = ("topics", "styles")
NAMES = (*_PLACEHOLDERS, *_LISTS)


def load_prompts(folder: Path | None = None) -> dict[str, str]:
    """Return the text of every prompt file: from `folder` where it has one, else the built-in one."""
    prompts = {name: resource(f"prompts/{name}.txt").strip() for name in NAMES}
    if folder is None:
        return prompts
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".txt")
    if not paths:
        raise InputError(
            f"{folder} is not a folder of .txt prompts. Make one with `factcurve facts prompts`."
        )
    for path in paths:
        name = path.stem.lower()
        if name not in NAMES:
            raise InputError(f"{path} is not the name of a prompt; {did_you_mean(name, NAMES)}")
        prompts[name] = read_text(path, MAX_PROMPT_BYTES).strip()
        if not prompts[name]:
            raise InputError(f"{path} is empty. Delete it to use the built-in one.")
        if name in _PLACEHOLDERS:
            _check_placeholders(prompts[name], path)
    return prompts


def _check_placeholders(text: str, path: Path) -> None:
    required, optional = (names.split() for names in _PLACEHOLDERS[path.stem.lower()])
    for number, line in enumerate(text.split("\n"), 1):
        if not Template(line).is_valid():
            raise InputError(f"{path}, line {number}: a $ starts no placeholder. Write $$ for a dollar sign.")
        for name in Template(line).get_identifiers():
            if name not in required + optional:
                hint = did_you_mean(name, required + optional)
                raise InputError(f"{path}, line {number}: there is no placeholder ${name}; {hint}")
    for name in required:
        if name not in Template(text).get_identifiers():
            raise InputError(f"{path} lacks the placeholder ${name}, which the model needs. Add it.")


def export_prompts(folder: Path) -> list[Path]:
    """Copy the built-in prompts that `folder` does not have yet, and return their paths."""
    paths = [folder / f"{name}.txt" for name in NAMES]
    paths = [path for path in paths if not path.exists()]
    for path in paths:
        write_text(path, resource(f"prompts/{path.name}"))
    return paths


def entries(text: str) -> list[str]:
    """Return the entries of a list file, one a line."""
    return [line.strip() for line in text.split("\n") if line.strip()]


def read_texts(path: Path) -> list[str]:
    """Read paragraphs from plain text, or from a file of records its strings or its column `text`."""
    if plain_suffix(path) in RECORD_SUFFIXES:
        texts = []
        for place, row in iter_records(path, ["text"], max_bytes=MAX_TEXTS_BYTES):
            value = row
            if isinstance(row, dict):
                value = next((row[key] for key in row if key.strip().lower() == "text"), None)
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"{place}: expected a text, or an object with a 'text'")
            texts.append(value)
    else:
        text = read_text(path, MAX_TEXTS_BYTES).strip()
        paragraphs = [entries(paragraph) for paragraph in re.split(r"\n\s*\n", text) if paragraph]
        # Without blank lines, lines that all end a sentence are separate texts; others are one, wrapped.
        if len(paragraphs) == 1 and all(map(ends_sentence, paragraphs[0])):
            paragraphs = [[line] for line in paragraphs[0]]
        texts = [" ".join(lines) for lines in paragraphs]
    if not texts:
        raise InputError(f"{path} holds no text. Put a blank line between one text and the next.")
    return texts
