import hashlib
import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from analysis import Settings, analyze, compare
from probes import read_log
from probes.log.writer import LogHeader, LogWriter, injection_record
from tests.analysis.planted import Planted, planted_log

pytestmark = pytest.mark.slow

QUICK = ("--resamples", 200)
ARMS = [Planted(f"every-{n}", steps=(0, n, 2 * n), decay=0.4) for n in (10, 40)]
LOG = planted_log(*ARMS, last=150, noise=0.01)


def save(folder, log=LOG, **meta):
    meta = log.meta | {"config": {"analysis": {"window": 10}}} | meta
    with LogWriter(folder / "log.h5") as writer:
        record = {"steps": log.steps, "target/logprob_mean": log.logprob} | injection_record(log.injections)
        writer.create(LogHeader(log.probes, log.arms, meta, log.passages), record)
        writer.finish()
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run"))


@pytest.fixture(autouse=True)
def blank_figures(monkeypatch):
    """Drawing is slow, and tested in tests/analysis."""
    monkeypatch.setattr("analysis.report.drawing.chart_figure", lambda _: Figure((1, 1)))


def check_against_the_authors(groups, outside_data, names):
    found = {(group["regime"], group["kind"]): group for group in groups}
    expected = json.loads((outside_data / "released-log/expected.json").read_text())["groups"]
    assert len(found) == len(expected) == 9
    for wanted in expected:
        group = found[wanted["regime"], wanted["kind"]]
        for name in (*names, "decay_constant", "r_squared", "last_t"):
            assert group[name] == pytest.approx(wanted[name], abs=1e-4)
        assert group["x_intercept_log10_steps"] == pytest.approx(wanted["x_intercept_log10_steps"], abs=1e-3)
        for t, value in wanted["retainability"].items():
            assert group["retainability"][t] == pytest.approx(value, abs=1e-4)


def test_the_reference_preset_gives_the_values_of_the_authors_code(cli, outside_data, tmp_path):
    maker = outside_data.parent / "make_released_log.py"
    if not maker.exists():
        pytest.skip(f"{maker} is missing")
    # Indenting the file would take most of this test's time, and changes no value.
    unindented = "import json; json.dump = lambda rows, file, indent: file.write(json.dumps(rows)); "
    program = f"{unindented}import runpy; runpy.run_path({str(maker)!r}, run_name='__main__')"
    path = tmp_path / "released.json"
    subprocess.run([sys.executable, "-c", program, path, "--steps", "1100", "--seed", "1"], check=True)
    groups = cli("analyze", path, "--preset", "reference-code", "--json", *QUICK).json["groups"]
    path.unlink()
    check_against_the_authors(groups, outside_data, ["effectivity"])
    assert all(group["distinguishable"] for group in groups)


def test_the_authors_forgetting_measurements(cli, outside_data):
    path = outside_data / "released-log/forgetting_measurements.json"
    check_against_the_authors(cli("analyze", path, "--json").json["groups"], outside_data, [])
    assert "only --fit-from" in cli("analyze", path, "--window", 5).err
    assert "(a)" in cli("threshold", path).out
    beside = cli("analyze", path, "--published").out
    assert (
        re.search(r"paraphrase +composition +0\.\d\d +0.14 / 0.15 / 0.19", beside) and "2406.11813" in beside
    )


def test_analyze_needs_no_torch_and_prints_only_json(run):
    program = "import sys; sys.modules['torch'] = None; from factcurve.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "analyze", run, "--json"], capture_output=True, check=True
    )
    result = json.loads(done.stdout)
    group = result["groups"][1]
    low, high = group["corrected"]["intervals"]["effectivity"]
    assert result["settings"]["window"] == 10 and low < group["corrected"]["effectivity"] < high
    assert group["x_intercept_log10_tokens"] == pytest.approx(group["x_intercept_log10_steps"] + 3)


@pytest.mark.parametrize("command", ["analyze", "threshold", "compare"])
def test_the_terminal_opens_with_the_verdicts_and_the_findings_of_the_json(cli, run, command):
    findings = cli(command, run, "--json", *QUICK).json["findings"]
    short, long = (cli(command, run, *options, *QUICK) for options in ([], ["--details"]))
    grid, sentences = short.out.split("Findings\n")
    assert grid.startswith("Verdicts") and sentences.splitlines()[: len(findings)] == [
        f"- {text}" for text in findings
    ]
    assert short.out.count("─\n") <= 3 < long.out.count("─\n") and "every-40" in long.out
    assert max(len(line) for line in long.out.splitlines() if "──" in line) <= 120
    assert (short.out + short.err).count("include familiarity") == 1 and "An arm is" not in long.out
    assert not re.search(r"decade|paper's|none \(|\bnan\b|\binf\b", long.out + long.err)


def test_between_on_the_command_line_and_a_path_in_python(cli, run):
    data = json.loads(cli("analyze", run, "--between", "20,100", "--json", *QUICK).out)
    gains = [group["final_gain"]["value"] for group in data["groups"]]
    assert gains == pytest.approx([arm.curve(100) - arm.curve(20) for arm in ARMS], abs=0.02)
    result = analyze(run, Settings(resamples=200, between=(20, 100)))
    assert (result.findings, result.methods) == (data["findings"], data["methods"])


def test_threshold_as_json(cli, run):
    found = cli("threshold", run, "--gain", 1.2, "--interval", "20", "--times", "2,3", "--json", *QUICK).json
    assert [(p["interval"], p["times"]) for p in found["groups"][0]["predictions"]] == [(20, 2), (20, 3)]
    assert (
        found["sweeps"][0]["measured_status"] == "found"
        and 10 < found["sweeps"][0]["measured_steps"]["value"] < 40
    )
    assert cli("threshold", run, "--corpus-tokens", "1.5M", "--json", *QUICK).json["corpus_steps"] == 1500


def test_compare_pools_by_label_and_writes_a_page(cli, run, tmp_path):
    others = [
        save(tmp_path / f"s{n}", planted_log(*ARMS, last=150, noise=0.01, seed=n), seed=n) for n in (1, 2)
    ]
    arguments = (f"base={run}", *(f"$new$={other}" for other in others), "--unit", "tokens")
    found = cli("compare", *arguments, "--json", "--out", tmp_path / "out", *QUICK).json
    assert [(run["label"], len(run["sources"])) for run in found["runs"]] == [("base", 1), ("$new$", 2)]
    assert "$new$&#39; pools 2 runs" in (tmp_path / "out/comparison.html").read_text(encoding="utf-8")


def test_a_schedule_describes_a_released_log_and_stays_with_its_conversion(cli, tmp_path):
    log = planted_log(Planted(steps=(4,), facts=5), controls=5, last=70)
    rows = [
        {"step": 900 + n, "mem_target": (-row).reshape(10, 5).tolist()} for n, row in enumerate(log.logprob)
    ]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    (tmp_path / "arms.yaml").write_text("- {regime: once, facts: 0-4, start: 4}")
    schedule = ("--schedule", tmp_path / "arms.yaml")
    direct = cli("analyze", tmp_path / "log.json", *schedule, "--json", *QUICK).json["groups"]
    assert direct[0]["corrected"]["decay_constant"] == pytest.approx(0.25, abs=1e-4)
    assert cli("convert", tmp_path / "log.json", *schedule).code == 0
    converted = cli("analyze", tmp_path / "log.h5", "--json", *QUICK)
    assert converted.json["groups"] == direct and "Tokens assume" in converted.err
    assert "Tokens assume" not in cli("analyze", tmp_path / "log.h5", "--tokens-per-step", 64, *QUICK).err


@pytest.mark.parametrize(("options", "tokens"), [([], 2048**2), (["--tokens-per-step", 100], 100)])
def test_mean_curves_assume_the_papers_batch_as_other_released_logs_do(cli, tmp_path, options, tokens):
    curve = [100, *(100 - 25 * math.log10(t) for t in range(1, 50))]
    (tmp_path / "curves.json").write_text(json.dumps({"once": {"mem": curve}}))
    found = cli("analyze", tmp_path / "curves.json", "--json", *options)
    assert found.json["groups"][0]["x_intercept_log10_tokens"] == pytest.approx(4 + math.log10(tokens))
    assert ("Tokens assume" in found.err) == (not options)


def overlap_file():
    facts = [
        {
            "fact": fact,
            "overlap": 0.2 * (fact % 2),
            "passage_sha256": hashlib.sha256(passage.encode()).hexdigest(),
            "targets": [
                {"kind": p.kind, "index": p.index, "target": p.target, "count": p.index // 4}
                for p in LOG.probes
                if p.fact == fact
            ],
        }
        for fact, passage in enumerate(LOG.passages)
    ]
    return {"format_version": 1, "n": 8, "facts": facts}


def test_splitting_by_overlap(cli, run, tmp_path):
    (tmp_path / "overlap.json").write_text(json.dumps(overlap_file()))
    splits = cli("analyze", run, "--by", tmp_path / "overlap.json", "--json", *QUICK).json["splits"]
    sizes = [[(g["stratum"], g["facts"], g["probes"]) for g in split["groups"][:2]] for split in splits]
    assert sizes == [[("low", 4, 20), ("high", 4, 20)], [("unseen", 8, 32), ("seen", 8, 8)]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["facts"][3].update(passage_sha256="00"), "the passage of fact 3 differs"),
        (lambda data: data["facts"][2]["targets"][1].update(target="x"), "fact 2 has another target"),
        (lambda data: data["facts"].pop(), "made for other facts"),
        (lambda data: data["facts"][0].update(overlap="low"), "'overlap' must be a number"),
        (lambda data: data.update(format_version=2), "has format 2"),
    ],
)
def test_an_overlap_file_for_other_facts_is_refused(cli, run, tmp_path, change, message):
    change(data := overlap_file())
    (tmp_path / "overlap.json").write_text(json.dumps(data))
    outcome = cli("analyze", run, "--by", tmp_path / "overlap.json")
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analyze", "--by", "inital"], "give 'initial'"),
        (["analyze", "--span", "sentence"], "no scores for the span"),
        (["analyze", "--measure", "accuracy"], "choices"),
        (["analyze", "--between", "100,20"], "the earlier first"),
        (["compare", "--between", "20"], "two scored steps"),
        (["analyze", "--between", "20,999"], "such as 150"),
        (["analyze", "--level", "-1"], "a gain above 0"),
        (["analyze", "--weight-decay"], "needs --out"),
        (["threshold", "--gain", "0"], "above 0"),
        (["threshold", "--level", "0.5"], "Add --measure accuracy"),
        (["threshold", "--interval", "1,000"], "whole numbers"),
        (["threshold", "--times", "3", "--corpus-tokens", "1B"], "either --times or"),
        (["threshold", "--from-arm", "every-4"], "did you mean"),
        (["convert"], "HDF5 already"),
    ],
)
def test_mistakes_get_a_message(cli, run, arguments, message):
    outcome = cli(*arguments, run)
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


def test_threshold_writes_a_report_with_another_runs_predictions(cli, run, tmp_path):
    other = save(tmp_path / "other", planted_log(Planted("fit", steps=(0, 20, 40), decay=0.4), last=150))
    found = cli(
        "threshold", run, "--from-run", other, "--gain", 1.2, "--out", tmp_path / "out", "--json", *QUICK
    )
    assert found.json["sweeps"][0]["predicted_from"] == "fit"
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert f"predicted from {other}" in page and "leaves a gain in log probability of 1.2" in page


def test_threshold_pools_the_seeds_in_a_sweeps_folder(cli, tmp_path):
    logs = [planted_log(*ARMS, last=150, noise=0.05, seed=seed) for seed in range(3)]
    runs = [save(tmp_path / f"base/seed-{seed}", log, seed=seed) for seed, log in enumerate(logs)]
    pooled = cli(
        "threshold", tmp_path / "base", "--gain", 1.2, "--out", tmp_path / "out", "--json", *QUICK
    ).json
    each = [cli("threshold", run, "--json", *QUICK).json for run in runs]
    mean, *own = (found["sweeps"][0]["points"][0]["measured"]["value"] for found in (pooled, *each))
    assert mean == pytest.approx(sum(own) / 3) and pooled["seeds"] == 3
    assert "3 seeds" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_runs_with_different_tokenizers_are_compared_on_whole_targets(tmp_path):
    """Both models give each target the same probability, but one spells it in four tokens."""
    results = []
    for tokens in (1, 4):
        meta = LOG.meta | {"hashes": {"tokenizer": str(tokens)}}
        record = {"steps": LOG.steps, "target/logprob_mean": LOG.logprob / tokens}
        tables = {"probes/target_tokens": np.full(len(LOG.probes), tokens)}
        with LogWriter(tmp_path / f"{tokens}.h5") as writer:
            writer.create(
                LogHeader(LOG.probes, LOG.arms, meta, tables=tables),
                record | injection_record(LOG.injections),
            )
            writer.finish()
        results.append(analyze(read_log(tmp_path / f"{tokens}.h5"), Settings(window=10, resamples=200)))
    found = compare(results, ["whole", "pieces"])
    gaps = [item.difference.value for item in found.contrasts if item.metric == "final_gain"]
    assert gaps == pytest.approx([0, 0], abs=1e-6) and not found.clear_differences
