"""What older versions did without recording it. After `migrated_meta`, no code asks how old a run is."""

from typing import Any

# For the settings whose default has changed: the value that a run which records none of them ran with.
_OLD_SETTINGS: dict[str, dict[str, Any]] = {
    "probe": {"foils": 0, "joint": "space"},
    "train": {"start_token": False, "auxiliary_loss": False},
}
# A stored run keeps these unless its config names them, as it would otherwise get today's defaults.
KEPT_SETTINGS = {"probe": ("foils", "joint", "precision"), "train": ("start_token", "auxiliary_loss")}
_OLD_IDENTITY = {
    "facts.watch": 0,
    "probe.foils": 0,
    "probe.joint": "space",
    "probe.replies": None,
    "passage.start_token": [],
    "passage.places": "file order",
    "branch.step": None,
}


def migrated_train(train: dict[str, Any]) -> dict[str, Any]:
    """Complete the stored `train` section of a run or a study."""
    return _OLD_SETTINGS["train"] | train


def migrated_identity(meta: dict[str, Any]) -> dict[str, Any]:
    """Return the complete identity of any training log, also of one from somebody else's loop."""
    return _OLD_IDENTITY | meta.get("identity", {})


def migrated_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """Complete the `meta` of a log that `factcurve run` wrote."""
    config = meta["config"]
    train = migrated_train(config["train"])
    # Probes used to be scored in the precision of training.
    probe = _OLD_SETTINGS["probe"] | {"precision": train["precision"]} | config["probe"]
    return meta | {"config": config | {"train": train, "probe": probe}, "identity": migrated_identity(meta)}
