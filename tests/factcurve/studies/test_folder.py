import shutil
from pathlib import Path

import numpy as np
import pytest

from factcurve.studies.folder import StudyFolder
from factcurve_core.settings import ConfigSection
from fictional_knowledge import InputError

FIXTURE = Path(__file__).parents[2] / "fixtures" / "study-v1"


class Part(ConfigSection):
    lr: float = 0.1
    device: str = "cpu"


class Config(ConfigSection):
    parts: tuple[Part, ...] = (Part(),)
    extra: Part | None = None
    grid: int = 1


def opened(out, study="example", **settings):
    return StudyFolder(out, study, Config(**settings), free=["grid"])


def never():
    raise AssertionError("computed again")


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "out")


def test_a_folder_of_format_1_resumes(out):
    with opened(out, grid=2, parts=[Part(device="cuda")]) as folder:
        assert folder.result("first", never) == {"loss": 1.5}
        assert folder.arrays("rows", never)["ids"].tolist() == [1, 2, 3]
        assert folder.result("second", lambda: (1, 2)) == folder.result("second", never) == [1, 2]
        assert folder.arrays("third", lambda: {"x": np.eye(2)})["x"].trace() == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parts": [Part(lr=0.2)]}, r"parts.0.lr \(was 0.1, now 0.2\)"),
        ({"parts": [Part(), Part()]}, "parts"),
        ({"extra": Part()}, "extra"),
        ({"study": "other"}, "holds a `example` study"),
    ],
)
def test_a_changed_study_is_refused_and_left_alone(out, change, message):
    before = (out / "study.json").read_bytes()
    with pytest.raises(InputError, match=message), opened(out, **change):
        pass
    assert (out / "study.json").read_bytes() == before
    with opened(out) as folder, pytest.raises(InputError, match="the weights"):
        folder.check({"the weights": "b" * 64})


def test_a_study_that_made_nothing_may_be_corrected(tmp_path):
    with opened(tmp_path):
        pass
    with opened(tmp_path, parts=[Part(lr=0.2)]):
        assert "lr: 0.2" in (tmp_path / "config.resolved.yaml").read_text()


def test_a_second_writer_and_a_foreign_folder_are_refused(out):
    with opened(out), pytest.raises(InputError, match="another process"), opened(out):
        pass
    with pytest.raises(InputError, match="holds 'out', but no study"), opened(out.parent):
        pass


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ('{"format_version": 3}', "later factcurve")]
)
def test_unreadable_results_are_named(out, text, message):
    (out / "units/first/result.json").write_text(text)
    with opened(out) as folder, pytest.raises(InputError, match=message):
        folder.result("first", never)
