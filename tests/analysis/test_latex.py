"""The LaTeX tables compile, and fit a page."""

import re
import shutil
import subprocess

import pytest
from matplotlib.figure import Figure

from analysis import Settings, analyze, write_report
from analysis.report.latex import escape, latex_text
from analysis.report.types import Table
from probes.log.writer import LogHeader, LogWriter, injection_record
from tests.analysis.planted import Planted, quiz_log

pytestmark = pytest.mark.slow

ARM = "$\\oops$ <i>arm_1"
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")


def assert_compiles_and_fits(tables, folder, options=""):
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{booktabs,graphicx}}"
    document = rf"{preamble}\begin{{document}}{''.join(tables)}\end{{document}}"
    (folder / "paper.tex").write_text(document, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=folder, capture_output=True)
    log = (folder / "paper.log").read_text(errors="replace")
    assert done.returncode == 0 and not re.search("Overfull|Float too large|Missing character", log), log


def test_text_stays_text():
    assert escape("a_b & 50% -1.5 x-2 a--b") == r"a\_b \& 50\% $-$1.5 x-2 a-{}-b"
    assert escape(ARM) == r"\$\textbackslash{}oops\$ \textless{}i\textgreater{}arm\_1"


@needs_latex
@pytest.mark.parametrize("options", ["", "12pt", "twocolumn"])
def test_odd_long_and_wide_tables_fit_a_page(tmp_path, options):
    signs = "† ² ± × – … − ≥ log₁₀ χ² é"
    note = f"A long note with {signs} in it. " * 30
    tables = [
        Table("#1 ~^", ["[a]", "R²"], [["[b]", "*"], ["*c", r"\input{x} }{"], ["", signs]], signs),
        Table("Long", ["arm", "gain"], [[f"arm {n}", "1.0"] for n in range(120)], note),
        Table(
            "Wide",
            ["a heading of some length"] * 9,
            [[f"row{n}", *["-12.3 [-1245.678, 78.901]"] * 8] for n in range(100)],
            note,
        ),
        Table("Texts", ["text"], [["Many words. " * 40], ["x" * 500]] * 5),
    ]
    texts = [latex_text(table) for table in tables]
    assert re.findall(r"row(\d+)", texts[2]) == [str(n) for n in range(100)]
    assert texts[2].count("1245.678, 78.901") == 800
    assert_compiles_and_fits(texts, tmp_path, options)


@needs_latex
def test_all_tables_of_a_run_and_of_a_comparison_in_one_folder_compile(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("analysis.report.drawing.chart_figure", lambda _: Figure((1, 1)))
    arms = Planted(ARM, steps=(0, 20), gain=2), Planted("once")
    logs = [quiz_log(*arms, last=90, noise=0.1, seed=seed) for seed in range(2)]
    paths = [tmp_path / name / "log.h5" for name in ("first", "second")]
    for log, path in zip(logs, paths, strict=True):
        record = {"steps": log.steps, "target/logprob_mean": log.logprob} | injection_record(log.injections)
        with LogWriter(path) as writer:
            writer.create(LogHeader(log.probes, log.arms, log.meta, log.passages), record)
            writer.finish()
    folder = tmp_path / "report"
    write_report(analyze(logs[0], Settings(window=10, resamples=200)), folder)
    assert cli("compare", *paths, "--window", 10, "--resamples", 200, "--out", folder).code == 0
    pages = "".join(
        (folder / name).read_text(encoding="utf-8") for name in ("report.html", "comparison.html")
    )
    offered = re.findall(r'<a download="([^"]*\.tex)"', pages)
    # Two tables of one name would share a file.
    assert offered and sorted(offered) == sorted(path.name for path in folder.glob("*.tex"))
    assert_compiles_and_fits([(folder / name).read_text(encoding="utf-8") for name in offered], tmp_path)
