"""A study's output folder: one writer, the settings it began with, and a result for each finished unit of work.

study.json             the format's version, the study's name, and what may not change on a resume
config.resolved.yaml   every setting
report/                the page, tables and figures
units/NAME/            a unit's own files; `result.json` or `result.npz`, written last, marks it as done
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from analysis.report.files import save_report
from analysis.report.types import Report
from factcurve_core.checksums import (
    advising,
    read_arrays,
    read_checked_json,
    write_arrays,
    write_checked_json,
)
from factcurve_core.errors import InputError
from factcurve_core.files import take_lock, write_text
from factcurve_core.resuming import check_unchanged
from factcurve_core.settings import ConfigSection

FORMAT_VERSION = 2  # of the JSON files, which have a checksum since 2
ARRAYS_VERSION = 1
_RUN_AGAIN = "Delete it, and that part is run again."
INDEX, CONFIG, REPORT = "study.json", "config.resolved.yaml", "report"
# These change where and how a study is computed, but not what it computes.
_ALWAYS_FREE = ("out", "device", "micro_batch_size", "activation_checkpointing", "checkpoint_every")


class StudyFolder:
    """A context manager that holds the folder's lock.

    `free` names the settings that may change between runs: a dotted key with all below it, or a last word.
    """

    def __init__(self, out: Path, study: str, config: ConfigSection, free: Collection[str] = ()) -> None:
        self.out, self._study = out, study
        self._config = config.model_dump(mode="json")
        self._free = {*_ALWAYS_FREE, *free}
        self._identity: dict[str, Any] = {}

    def __enter__(self) -> Self:
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"out: {self.out} is a file, not a folder")
        taken = sorted(self.out.glob("[!.]*"))
        if taken and not (self.out / INDEX).exists():
            raise InputError(
                f"out: {self.out} holds '{taken[0].name}', but no study. Choose a new or empty folder."
            )
        self._lock = take_lock(self.out / ".study.lock", self.out)
        try:
            self._identity = self._stored_identity()
            self.check(self._flatten(self._config))
            write_text(self.out / CONFIG, yaml.safe_dump(self._config, sort_keys=False, allow_unicode=True))
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def check(self, identity: Mapping[str, Any]) -> None:
        """Record more that must not change, such as hashes of the weights and data. Refuse if it has."""
        check_unchanged(self.out, "study", self._identity, identity)
        self._identity |= json.loads(json.dumps(identity))
        write_checked_json(
            self.out / INDEX, FORMAT_VERSION, {"study": self._study, "identity": self._identity}
        )

    def save(self, report: Report) -> Report:
        save_report(report, self.out / REPORT)
        return report

    def path(self, unit: str) -> Path:
        """Return the folder for a unit's own files, such as its log and checkpoints."""
        assert re.fullmatch(r"\w[\w.=+-]*", unit), unit
        return self.out / "units" / unit

    def result(self, unit: str, compute: Callable[[], Any]) -> Any:
        """Return a unit's JSON values. Only the first time are they computed."""
        path = self.path(unit) / "result.json"
        if not path.exists():
            write_checked_json(path, FORMAT_VERSION, {"result": compute()}, indent=None)
        with advising(_RUN_AGAIN):
            return read_checked_json(path, FORMAT_VERSION, ("result",))["result"]

    def arrays(self, unit: str, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """As `result`, for named NumPy arrays."""
        path = self.path(unit) / "result.npz"
        if not path.exists():
            write_arrays(path, ARRAYS_VERSION, compute())
        with advising(_RUN_AGAIN):
            return read_arrays(path, ARRAYS_VERSION)

    def _stored_identity(self) -> dict[str, Any]:
        if not (self.out / INDEX).exists():
            return {}
        with advising("Start the study again in another folder."):
            index = read_checked_json(self.out / INDEX, FORMAT_VERSION, ("identity",))
        if index.get("study") != self._study:
            raise InputError(f"out: {self.out} holds a `{index.get('study')}` study. Choose another folder.")
        # A study that failed before it made anything, on a mistyped path say, binds nobody to that mistake.
        begun = any(path.name not in (INDEX, CONFIG) for path in self.out.glob("[!.]*"))
        return index["identity"] if begun else {}

    def _flatten(self, value: Any, key: str = "") -> dict[str, Any]:
        """Return the settings that may not change, by dotted key. A section has an entry too, so a new one shows."""
        if key in self._free or key.rpartition(".")[2] in self._free:
            return {}
        flat = {}
        if isinstance(value, dict):
            items = list(value.items())
            if key:
                flat[key] = "given"
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            items = list(enumerate(value))
            flat[key] = f"{len(value)} items"
        else:
            return {key: value}
        for name, item in items:
            flat |= self._flatten(item, f"{key}.{name}".lstrip("."))
        return flat
