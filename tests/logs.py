"""Reading every dataset of a log, to compare runs."""

import numpy as np

from probes.store import StoredLog


def datasets(path):
    with StoredLog(path) as log:
        return {name: log.read(name) for name in log.growing_names()}


def assert_same_log(path, expected_path, atol=0.0):
    """With no tolerance, every dataset must be the same to the bit."""
    actual, expected = datasets(path), datasets(expected_path)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if not atol or name != "tokens/rank":
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=atol, err_msg=name)
