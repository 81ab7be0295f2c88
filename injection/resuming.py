"""Whether a stored log may be continued."""

import json
from collections.abc import Mapping
from typing import Any

from fictional_knowledge.errors import InputError
from probes.store import StoredLog


def last_logged_step(log: StoredLog) -> int:
    """Return the number of updates that the log covers."""
    updates = log.read("train/step")
    return int(updates[-1]) + 1 if len(updates) else 0


def check_unchanged(log: StoredLog, identity: Mapping[str, Any]) -> None:
    """Refuse to go on if anything in `identity` differs from what the log was started with."""
    stored = log.meta.get("identity")
    if stored is None:
        raise InputError(f"{log.path} was not written by a training run, so none can continue it")
    changes = [
        key if _is_hash(value) else f"{key} (was {json.dumps(stored[key])}, now {json.dumps(value)})"
        for key, value in json.loads(json.dumps(identity)).items()
        if stored.get(key, value) != value
    ]
    if changes:
        raise InputError(
            f"cannot resume {log.path}, because this changed since the run began: {', '.join(changes)}. "
            "Change it back, or start a new run in another folder."
        )


def _is_hash(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 64
