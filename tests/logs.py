"""Reading every dataset of a log, to compare runs."""

import json

import h5py
import numpy as np

from probes.log.store import StoredLog


def datasets(path, without=()):
    with StoredLog(path) as log:
        return {name: log.read(name) for name in log.growing_names() if not name.startswith(without)}


def assert_same_log(path, expected_path, atol=0.0, without=()):
    """With no tolerance, every dataset must be the same to the bit."""
    actual, expected = datasets(path, without), datasets(expected_path, without)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype == object:
            assert actual[name].tolist() == values.tolist(), name
        elif not atol or name != "tokens/rank":
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=atol, err_msg=name)


def codes(log):
    return [notice.code for notice in log.warnings]


def store_as_earlier_release(path, sentences=()):
    """Take out of a log what releases before coded warnings and dealt places did not write."""
    with h5py.File(path, "r+") as file:
        meta = json.loads(file.attrs["meta"]) | {"warnings": list(sentences)}
        for key in ("warning_codes", "passages_behind", "corpus_stretches"):
            meta.pop(key, None)
        meta.get("identity", {}).pop("passage.places", None)
        meta.get("hashes", {}).pop("corpus_content", None)
        file.attrs["meta"] = json.dumps(meta)
