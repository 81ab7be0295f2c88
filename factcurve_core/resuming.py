"""Continuing stored work with the settings that it began with."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from factcurve_core.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

logger = logging.getLogger("factcurve")
Section = TypeVar("Section", bound="BaseModel")


def fill_unnamed(section: Section, stored: Mapping[str, Any], name: str, where: Path) -> Section:
    """Return the config section `name` with the `stored` value of each key that the user has left out."""
    unnamed = {key: value for key, value in stored.items() if key not in section.model_fields_set}
    changed = [key for key, value in unnamed.items() if getattr(section, key) != value]
    if changed:
        listed = ", ".join(f"{name}.{key}: {json.dumps(unnamed[key])}" for key in changed)
        logger.warning(f"Going on with {listed}, as {where} began. A new folder gets today's defaults.")
    return section.model_copy(update=unnamed)


def changed_values(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A key that was not stored binds nothing. Long values, such as hashes, are named but not shown."""
    changes = []
    for key, value in json.loads(json.dumps(now)).items():  # as it would be stored, with tuples as lists
        old = stored.get(key, value)
        if old == value:
            continue
        if isinstance(value, str) and len(value) > 60:
            changes.append(key)
        else:
            changes.append(f"{key} (was {json.dumps(old):.200}, now {json.dumps(value):.200})")
    return changes


def check_unchanged(where: Path, work: str, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to go on with a `work`, such as "run", if a value differs from the one that it began with."""
    changes = changed_values(stored, now)
    if changes:
        raise InputError(
            f"cannot resume {where}, because this changed since the {work} began: {', '.join(changes)}. "
            f"Change it back, or start a new {work} in another folder."
        )
