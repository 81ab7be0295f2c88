"""The manifest: all that a trace needs to know of spliced rows. docs/guides/trainers.md lists its keys."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from factcurve_core.checksums import advising, read_checked_json, write_checked_json
from factcurve_core.errors import InputError
from factcurve_core.settings import validate
from factcurve_core.text import too_large
from fictional_knowledge.columns import from_record
from fictional_knowledge.schema import Fact
from injection.config import ModelConfig
from probes.log.notices import Notice
from probes.log.types import Arm, Injection

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
MAX_BYTES = 2**30
_REMEDY = f"Give the {MANIFEST} that `factcurve splice` wrote, unchanged."


class Tokenizer(BaseModel):
    model: dict[str, str | None]  # the config's section, which says where the tokenizer is
    eos_token: str
    eos_token_id: int

    @property
    def name(self) -> str:
        return str(self.model.get("tokenizer") or self.model.get("name"))

    def source(self) -> ModelConfig:
        return validate(ModelConfig, self.model, f"{MANIFEST}: tokenizer.model", Path.cwd())


class Order(BaseModel):
    name: str  # sequential, a trainer's, or the path of a permutation
    seed: int | None


class StoredWarning(BaseModel):
    code: str
    text: str
    groups: list[tuple[str, str]]


class Manifest(BaseModel):
    format: str
    dtype: str
    steps: PositiveInt
    batch_size: PositiveInt
    seq_len: PositiveInt
    order: Order
    tokenizer: Tokenizer
    hashes: dict[str, str]  # of the facts, the tokenizer and the corpus, as in a log
    files: dict[str, str]  # the 64-bit XXH3 of each
    save_steps: dict[str, list[int]]  # by question, the checkpoints that answer it
    warnings: list[StoredWarning]
    versions: dict[str, str]
    config: dict[str, Any]
    arms: list[Arm]
    copies: dict[str, int] = {}  # by trained arm, where known
    injections: list[Injection]  # `row` is the place in the step's batch, wherever that lies in the file
    facts: list[dict[str, Any]]

    def load_facts(self) -> list[Fact]:
        return [from_record(record, f"{MANIFEST}, fact {number}") for number, record in enumerate(self.facts)]

    def notices(self) -> list[Notice]:
        return [Notice(warning.code, warning.text, warning.groups) for warning in self.warnings]


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_checked_json(path, FORMAT_VERSION, manifest.model_dump(mode="json"))


def read_manifest(path: Path) -> Manifest:
    """`path` is a manifest, or the folder that holds one."""
    if path.is_dir():
        path /= MANIFEST
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. `factcurve splice` writes it last, once the rows are whole."
        )
    if path.stat().st_size > MAX_BYTES:
        raise too_large(path, MAX_BYTES)
    try:
        with advising(_REMEDY):
            return Manifest.model_validate(read_checked_json(path, FORMAT_VERSION, ()))
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply for a manifest. {_REMEDY}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}. {_REMEDY}") from error
