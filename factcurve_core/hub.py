"""Telling the id of a model or dataset on the hub from a path."""

import re
from pathlib import Path

# A mistyped file name must not turn into a request to the hub.
_FILE_NAME = re.compile(
    r"\.(jsonl?|ndjson|parquet|pq|gz|bz2|xz|zstd?|lz4|lzma|br|zip|tar|7z|arrow|txt|npy|bin|idx|[ct]sv|ya?ml"
    r"|xlsx)$",
    re.IGNORECASE,
)
# Megatron and GPT-NeoX name a corpus by what its two files' names begin with. Their preprocessing adds the
# middle part to the prefix that it is given.
MEGATRON_ENDINGS = (".idx", "_text_document.idx")


def is_hub_id(name: str, base: Path = Path()) -> bool:
    """Whether `name` has the shape of a hub id and names nothing in the folder `base`."""
    shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not _FILE_NAME.search(name)
    return bool(shaped) and not any((base / f"{name}{end}").exists() for end in ("", *MEGATRON_ENDINGS))
