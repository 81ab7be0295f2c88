"""Reading a run's settings, completed from its checkpoint, its parent and what it has stored."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.settings import ConfigSection, LocalPath, apply_override, read_settings, validate
from fictional_knowledge.schema import Fact
from injection.config import BranchConfig, ModelConfig, RunConfig
from injection.folder import CONFIG, LOG, stored_meta
from injection.resuming import with_stored_settings

_OBJECTS = "/facts given as objects"  # stands for `facts.path` until `out` is known


def load_config(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), *, out: str | Path | None = None
) -> RunConfig:
    """Read a run's YAML file, or a dictionary of its keys, then apply overrides such as `train.steps=100`.

    Paths in a file start at its folder; those in overrides or a dictionary start at the working folder. In a
    dictionary, `facts` may be a list of `Fact` objects. What the settings leave out is filled in from the parent
    of a branch, or from an OLMo checkpoint.
    """
    if not isinstance(source, Mapping):
        path = Path(source)
        values = read_settings(path, [*own_folder(path), *overrides])
        return _completed(values, str(path), path.absolute().parent, out)
    values = dict(_lowered(dict(source)))
    facts = values.get("facts")
    if isinstance(facts, list | tuple):
        if not facts or not all(isinstance(fact, Fact) for fact in facts):
            raise InputError("the config: `facts` should be a list of Fact objects, or {'path': FILE}")
        values["facts"] = {"path": _OBJECTS}
    for override in overrides:
        apply_override(values, override)
    config = _completed(values, "the config", Path.cwd(), out)
    if isinstance(facts, list | tuple) and Path(config.facts.path).name == Path(_OBJECTS).name:
        config = config.model_copy(update={"facts": config.facts.with_objects(facts, config.out)})
    return config


def _completed(values: dict[str, Any], path: str, base: Path, out: str | Path | None) -> RunConfig:
    if out is not None:
        values["out"] = Path(out).absolute()
    given = {name: _lowered(section) for name, section in values.items() if isinstance(section, dict)}
    if values.get("branch") is not None:
        values = _inherited(values | given, path, base)
    try:
        model = validate(ModelConfig, values.get("model"), path, base)
    except InputError:
        model = None  # reported below, with every other mistake
    if model and model.is_olmo_checkpoint and not values.get("branch"):
        from injection.olmo import inherit_settings  # only now, as it brings in torch

        values = inherit_settings(Path(model.name), values, base)
    config = validate(RunConfig, values, path, base)
    return with_stored_settings(config, given.get("model", {}))


def own_folder(path: Path) -> list[str]:
    """Return the override by which a folder's own config means that folder, wherever it has been copied to."""
    is_own = path.name == CONFIG and any(path.with_name(name).exists() for name in (LOG, "study.json"))
    if not is_own:
        return []
    return [f"out={json.dumps(str(path.absolute().parent), ensure_ascii=False)}"]


def _lowered(section: dict[Any, Any]) -> dict[Any, Any]:
    tidy = {str(key).strip().lower(): value for key, value in section.items()}
    return tidy if len(tidy) == len(section) else section  # validation names a repeated key


class _Out(ConfigSection):
    out: LocalPath


def _inherited(values: dict[str, Any], path: str, base: Path) -> dict[str, Any]:
    """A branch has its parent's settings, key by key. A corpus or held-out text that it names is its own, whole."""
    branch = validate(BranchConfig, values["branch"], f"{path}: branch", base)
    meta = {}
    if values.get("out"):
        meta = stored_meta(validate(_Out, {"out": values["out"]}, path, base).out)
    if not meta.get("branch"):  # a branch that has begun needs its parent no more
        meta = stored_meta(branch.run)
    if not meta:
        raise InputError(f"{path}: branch.run: {branch.run} holds no {LOG}. Give the `out` folder of a run.")
    merged = {name: section for name, section in meta["config"].items() if name != "out"}
    for name, section in values.items():
        if not isinstance(section, dict) or not isinstance(merged.get(name), dict):
            merged[name] = section
        elif name in ("corpus", "eval") and ("path" in section or "source" in section):
            merged[name] = section  # the parent's other keys describe the parent's data
        else:
            merged[name] = merged[name] | section
    return merged
