"""Looks for what a released manual showed. Each line of `fixtures/interface-*.txt` has one of three forms:

factcurve analyze --measure            a flag
run: train.lr                          a key of a run's or a study's config
python: probes.read_log(_, span=)      a name, with any arguments: `_` by position, `span=` by keyword
"""

import dataclasses
import importlib.util
import inspect
import pkgutil
import typing

import pydantic
import typer

from factcurve.cli import app

CONFIGS = {
    "run": "injection.config.RunConfig",
    "memorize": "factcurve.studies.memorize.MemorizeConfig",
    "forgetting": "factcurve.studies.forgetting.ForgettingConfig",
    "forecast": "factcurve.studies.forecast.ForecastConfig",
    "select": "factcurve.studies.select.SelectConfig",
}


def flags(command, path):
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"{path} {flag}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def keys(kind, prefix):
    if inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            yield prefix + name
            yield from keys(field.annotation, f"{prefix}{name}.")
    for inner in typing.get_args(kind):
        yield from keys(inner, prefix)


def has_name(usage):
    path, _, arguments = usage.removesuffix(")").partition("(")
    if ".olmo_core." in path and not importlib.util.find_spec("olmo_core"):
        return True  # it cannot be imported without its extra
    home, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(home)
    if not hasattr(owner, name):
        return inspect.isclass(owner) and name in instance_attributes(owner)
    if arguments:
        words = arguments.split(", ")
        keywords = {word.removesuffix("="): None for word in words if word != "_"}
        try:
            inspect.signature(getattr(owner, name)).bind(*[None] * words.count("_"), **keywords)
        except TypeError:
            return False
    return True


def instance_attributes(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return kind.__init__.__code__.co_names  # these include every `self.NAME` that it sets


def missing(lines):
    """Return the lines that no longer hold."""
    present = set(flags(typer.main.get_command(app), "factcurve"))
    for name, home in CONFIGS.items():
        present.update(keys(pkgutil.resolve_name(home), f"{name}: "))
    for line in lines:
        if line.startswith("python: ") and has_name(line.removeprefix("python: ")):
            present.add(line)
    return [line for line in lines if line not in present]
