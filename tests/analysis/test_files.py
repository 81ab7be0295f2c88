"""Writing and refreshing a report's folder."""

import itertools
import os
import re

import pytest

from analysis.report.files import save_report
from analysis.report.types import Extras, Plot, Report, Table
from fictional_knowledge import InputError

GENERATOR = '<meta name="generator" content="factcurve 0.1">'


def report(word, *names, page="report.html"):
    """Every file of it holds `word`. It could have had doses, but has no data for them."""
    tables = [Table(word, ["a"], [[word]], name=name) for name in names]
    csv = {name: [{"a": word}] for name in names} | {"doses": []}
    extras = Extras({"Tables": tables}, [Plot("doses", "", lambda: None)], csv)
    return Report(word, "", {}, [], [], [], lambda: extras, page=page)


def contents(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}


def test_a_refresh_removes_its_own_stale_files_and_no_others(tmp_path):
    save_report(report("BEFORE", "kept", "stale arm é"), tmp_path)
    mine = dict.fromkeys(["notes.txt", "doses.csv", "doses.png"], "mine")
    for name in mine:
        (tmp_path / name).write_text("mine")
    save_report(report("AFTER", "kept"), tmp_path)
    left = contents(tmp_path)
    assert left.keys() == {"report.html", "kept.csv", "kept.tex", *mine} and mine.items() < left.items()


@pytest.mark.parametrize(("name", "refresh"), [("b.csv", False), ("b.csv", True), ("report.html", False)])
def test_files_of_others_are_not_replaced(tmp_path, name, refresh):
    if refresh:
        save_report(report("BEFORE", "a"), tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=re.escape(name)):
        save_report(report("AFTER", "a", "b"), tmp_path)
    assert contents(tmp_path) == before


def test_two_reports_share_a_folder_but_no_file(tmp_path):
    for word in ("BEFORE", "AFTER"):
        save_report(report(word, "a"), tmp_path)
        save_report(report(word, "b", page="comparison.html"), tmp_path)
    assert [word in text for text in contents(tmp_path).values()] == [True] * 6
    with pytest.raises(InputError, match=r"a\.csv"):
        save_report(report("AFTER", "a", page="comparison.html"), tmp_path)


@pytest.mark.parametrize(
    "listing",
    [
        '<span class="quiet">(gain.pdf)</span>',  # format 1 named only its figures
        '<meta name="factcurve-files" content="groups.csv gain.pdf gain.png ../outside.txt">',
    ],
)
def test_the_folder_of_an_earlier_release_refreshes(tmp_path, listing):
    folder = tmp_path / "report"
    folder.mkdir()
    for name in ("groups.csv", "gain.pdf", "gain.png", "comparison.csv", "../outside.txt"):
        (folder / name).write_text("old")
    (folder / "report.html").write_text(GENERATOR + listing)
    save_report(report("AFTER", "groups"), folder)
    assert contents(folder).keys() == {"report.html", "groups.csv", "groups.tex", "comparison.csv"}
    assert (tmp_path / "outside.txt").exists()


class Killed(BaseException):
    pass


def test_a_kill_at_any_moment_mixes_nothing_and_the_next_refresh_cleans_up(tmp_path, monkeypatch):
    def dying(change, count, moment):
        def changed(*arguments, **options):
            if next(count) >= moment:  # also in `finally`, since a killed process tidies nothing
                raise Killed
            change(*arguments, **options)

        return changed

    for moment in itertools.count():
        folder, count = tmp_path / str(moment), itertools.count()
        save_report(report("BEFORE", "a", "b"), folder)
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, dying(getattr(os, name), count, moment))
            try:
                save_report(report("AFTER", "b", "c"), folder)
                break
            except Killed:
                pass
        visible = [text for name, text in contents(folder).items() if not name.startswith(".")]
        assert len({"BEFORE" in text for text in visible}) == 1
        save_report(report("LAST", "a", "c"), folder)
        assert contents(folder).keys() == {"report.html", "a.csv", "a.tex", "c.csv", "c.tex"}
    assert moment >= 9
