"""Reading a YAML file into typed settings, with errors that name the key."""

import copy
import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from factcurve_core.errors import InputError, did_you_mean
from factcurve_core.hub import is_hub_id
from factcurve_core.text import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000  # with aliases expanded
MAX_NUMBER = 2**63


class ConfigSection(BaseModel):
    """A section of a config file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        tidy = {}
        for written, value in values.items():
            key = str(written).strip().lower()
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{written}'; {did_you_mean(key, cls.model_fields)}")
            if key in tidy:
                raise ValueError(f"the key '{key}' is given twice")
            annotation = cls.model_fields[key].annotation
            kinds = (annotation, *typing.get_args(annotation))
            if isinstance(value, bool) and bool not in kinds:  # pydantic would read `yes` as the number 1
                raise ValueError(f"'{key}' cannot be true or false; put it in quotes if it is text")
            is_choice = any(typing.get_origin(kind) is typing.Literal for kind in kinds)
            tidy[key] = value.strip().lower() if is_choice and isinstance(value, str) else value
        return tidy

    @field_validator("*")
    @classmethod
    def _check_magnitude(cls, value: Any) -> Any:
        if any(abs(number) >= MAX_NUMBER for number in _numbers_in(value)):
            raise ValueError("the value is too large; no number in a config may reach 2^63, about 9.2e18")
        return value


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)


class _Override(str):
    """Text that was given with `--set`, and not in the config file."""


yaml.SafeDumper.add_representer(_Override, yaml.SafeDumper.represent_str)


def _base_folder(given: Any, info: ValidationInfo) -> Path:
    """A relative path starts at the config file's folder, or at the working folder if it came from `--set`."""
    if isinstance(given, _Override):
        return Path.cwd()
    return (info.context or {}).get("base", Path.cwd())


def _joined(path: Path, base: Path) -> Path:
    return Path(os.path.abspath(base / path.expanduser()))


def _absolute(given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Path:
    return _joined(parse(given), _base_folder(given, info))


def _local_if_present(given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> str:
    base = _base_folder(given, info)
    if isinstance(given, Path):
        return str(_joined(given, base))
    name = parse(given)
    if name.startswith(("http://", "https://", "s3://", "gs://", "r2://", "weka://")):
        raise ValueError(f"{name} is a URL. Download it, and give the local path.")
    return name if is_hub_id(name, base) else str(_joined(Path(name), base))


LocalPath = Annotated[Path, WrapValidator(_absolute)]
PathOrHubId = Annotated[str, WrapValidator(_local_if_present)]
S = TypeVar("S", bound=ConfigSection)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last, and reads 010 as ten, not eight."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        digits = node.value.replace("_", "")
        return int(digits) if re.fullmatch(r"[-+]?\d{1,100}", digits) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)  # `out: 2026-01-31` is a name


def parse_yaml(text: str, where: str) -> Any:
    try:
        check_size(text, where)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error)
        place = f"{where}, line {mark.line + 1}" if mark else where
        message = f"{place}: {problem}."
        if "'\\t'" in problem:
            message += " Indent with spaces, not tabs."
        if "\xa0" in text:
            message += " It has no-break spaces; replace them with plain ones."
        raise InputError(message) from error


def check_size(text: str, where: str) -> None:
    """Count from the parser's events, so that nothing is built before it is known to be small."""
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        if len(open_nodes) > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(f"{where} is past the limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values")


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_BYTES), str(path))


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    return _Override(value) if isinstance(value, str) else value


def apply_override(values: dict, override: str) -> None:
    """Apply one `a.b=value` in place. A number in the path picks an item of a list."""
    dotted, equals, text = override.partition("=")
    if not equals or not dotted.strip():
        raise InputError(f"--set {override}: write it as key=value, for example train.steps=100")
    keys = dotted.strip().lower().split(".")
    node: Any = values
    for depth, word in enumerate(keys, 1):
        key: str | int
        if isinstance(node, list) and word.isdecimal() and int(word) < len(node):
            key = int(word)
        elif isinstance(node, dict):
            key = next((written for written in node if str(written).lower() == word), word)
            node.setdefault(key, None)
        else:
            raise InputError(f"--set {override}: '{'.'.join(keys[: depth - 1])}' has no item '{word}'")
        if depth == len(keys):
            node[key] = _marked(parse_yaml(text, f"--set {override}"))
        else:  # a copy, since a YAML alias may share this node with another key
            node[key] = {} if node[key] is None else copy.copy(node[key])
            node = node[key]


def validate(kind: type[S], values: Any, where: str, base: Path) -> S:
    try:
        return kind.model_validate(values, context={"base": base})
    except ValidationError as error:
        raise InputError("\n".join(f"{where}: {_describe(item)}" for item in error.errors())) from error


def _describe(item: Any) -> str:
    key = ".".join(map(str, item["loc"]))
    if item["type"] == "missing":
        return f"{key} is missing"
    if item["type"] == "value_error":
        problem = item["msg"].removeprefix("Value error, ")
    elif item["type"] == "model_type":
        problem = f"expected `key: value` pairs, not {item['input']!r:.60}"
    else:
        problem = f"{item['msg'][0].lower()}{item['msg'][1:]}, not {item['input']!r:.60}"
    return f"{key}: {problem}" if key else problem


def read_settings(path: Path, overrides: Sequence[str] = ()) -> dict:
    """Return a YAML file's values with the overrides applied, not yet validated."""
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold `key: value` pairs; see docs/reference/config.md")
    lowered = {str(key).strip().lower(): value for key, value in values.items()}
    if len(lowered) < len(values):
        keys = [str(key).strip().lower() for key in values]
        raise InputError(f"{path}: the key '{max(keys, key=keys.count)}' is given twice")
    for override in overrides:
        apply_override(lowered, override)
    return lowered
