import csv
import json
import warnings
from dataclasses import replace

import numpy as np
import pandas
import pytest
from matplotlib.figure import Figure

from analysis import Settings, analyze, compare, figures, to_frames, write_report
from analysis.report import lettering
from analysis.report.builders import run_report
from fictional_knowledge import InputError
from probes.log.notices import Notice
from probes.log.types import EVAL_LOSS, Series
from tests.analysis.planted import Planted, planted_log, quiz_log

ARM = "$\\oops$ <i>arm"


@pytest.fixture(scope="module")
def result():
    log = planted_log(Planted(ARM, steps=(0, 20)), last=90, noise=0.02, spread=0.2)
    first = replace(log.probes[0], input="=1+1 <u>Zebra</u>", target='"$x$", ünï')
    log = replace(log, probes=(first, *log.probes[1:]))
    return analyze(log, Settings(window=10, resamples=200))


@pytest.fixture(scope="module")
def page(result, tmp_path_factory):
    return write_report(result, tmp_path_factory.mktemp("report"))


def test_the_tables_hold_the_results_and_no_formula(result, page):
    def table(name):
        return list(csv.DictReader((page.parent / name).read_text(encoding="utf-8").splitlines()))

    groups, probes = table("groups.csv"), table("probes.csv")
    assert [row["measure"] for row in groups] == ["raw", "control", "corrected"]
    assert float(groups[2]["effectivity_low"]) == pytest.approx(result.groups[0].corrected.effectivity.low)
    assert float(groups[2]["final_gain"]) == pytest.approx(result.groups[0].final_gain.value)
    assert len(probes) == 80 and probes[-1]["regime"] == "control"
    estimates = {(row["arm"], row["statistic"], row["estimator"]): row for row in table("estimates.csv")}
    assert estimates[ARM, "effectivity", "corrected"]["low"] == groups[2]["effectivity_low"]
    assert (probes[0]["input"], probes[0]["target"]) == ("'=1+1 <u>Zebra</u>", '"$x$", ünï')


def test_each_figure_is_a_pdf_and_a_png(page):
    for name in ("gain", "effectivity", "encounters", "retainability", "retainability-corrected"):
        pdf = (page.parent / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
        assert (page.parent / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_frames_are_tidy_and_equal_the_csv_files(result, page):
    frames = to_frames(result)
    curves = frames["curves"].set_index(["arm", "step"])
    assert list(frames["curves"])[:7] == ["step", "arm", "kind", "measure", "value", "low", "high"]
    own, controls = result.log.logprob.reshape(91, 2, 40).mean(2).T
    assert curves.loc[ARM].value.to_numpy() == pytest.approx(own, abs=1e-5)
    assert curves.loc[ARM].gain.to_numpy() == pytest.approx(own - own[0] - controls + controls[0], abs=1e-5)
    assert frames["facts"].end.to_numpy() == pytest.approx(result.log.logprob[-1].reshape(16, 5).mean(1))
    for name in ("curves", "groups", "facts"):
        numbers = frames[name].select_dtypes("number")
        assert np.allclose(
            pandas.read_csv(page.parent / f"{name}.csv")[numbers.columns], numbers, equal_nan=True
        )
    assert frames["doses"].empty and len(to_frames(compare([result]))["comparison"]) == 1


def test_measurements_as_a_frame_and_as_figures(result):
    steps = np.array([0, 90])
    taken = {
        "norms": Series(steps, np.array([[1.0, 2], [3, 4]])),
        EVAL_LOSS: Series(steps, np.array([5.0, 6])),
    }
    result = replace(result, log=replace(result.log, measurements=taken))
    rows = to_frames(result)["measurements"].to_numpy().tolist()
    assert rows[2:5] == [[90, "norms", 0, 3], [90, "norms", 1, 4], [0, EVAL_LOSS, 0, 5]]
    assert [line.get_ydata().tolist() for line in figures.measurements(result).axes[0].lines] == [
        [1, 3],
        [2, 4],
    ]
    assert figures.loss(result).axes[0].lines[0].get_ydata().tolist() == [5, 6]


def test_the_accuracy_figure_has_the_controls_and_chance(result):
    log = quiz_log(Planted(facts=16, gain=2), noise=0.2, last=20)
    figure = figures.accuracy(analyze(log, Settings(window=5, resamples=200)))
    arm, controls, chance = (line.get_ydata() for line in figure.axes[0].lines[:3])
    assert isinstance(figure, Figure) and list(chance) == [0.125, 0.125]
    assert np.allclose([arm, controls], log.measures["accuracy"].reshape(21, 2, 48).mean(2).T)
    with pytest.raises(InputError, match="needs probes with choices"):
        figures.accuracy(result)


def test_weight_decay_beside_retainability(result):
    train, config = {"step": np.arange(90), "lr": np.full(90, 0.1)}, {"train": {"weight_decay": 0.1}}
    trained = replace(result, log=replace(result.log, train=train, meta={"config": config}))
    left = figures.retainability(trained, weight_decay=True).axes[0].lines[2].get_ydata()
    assert left[1:] / left[:-1] == pytest.approx(0.99)
    assert "No weight decay is drawn" in run_report(result, weight_decay=True).warnings[-1]


def test_the_opening_tells_encounters_from_copies_and_gives_only_known_rates(result):
    def about(**changes):
        return run_report(replace(result, log=replace(result.log, **changes))).about

    line = "each shown 2 times, every 20 steps, between steps 0 and 20"
    assert f"{line}\n" in about()["schedule"]
    assert f"{line}, with 8 copies in a batch\n" in about(injections=result.log.injections * 8)["schedule"]
    assert about(train={"lr": np.array([np.nan, 0.2, 0.1])})["learning rate"] == "between 0.1 and 0.2"
    assert "learning rate" not in about(train={"lr": np.full(3, np.nan)})


def test_what_is_only_assumed_is_not_stated_as_fact(result):
    assumed = tuple(Notice(f"assumed-{what}", what) for what in ("schedule", "batch"))
    about = run_report(replace(result, warnings=assumed)).about
    assert {"schedule, assumed", "batch, assumed"} <= about.keys() and not {
        "schedule",
        "batch",
    } & about.keys()


def test_each_probes_first_and_last_pick_are_in_its_row():
    log = quiz_log(Planted(gain=2), noise=0.5, last=9)
    probes = to_frames(analyze(log, Settings(resamples=200)))["probes"]
    for name, step in (("initial_pick", 0), ("final_pick", -1)):
        assert list(probes[name] == probes.target) == list(log.measures["accuracy"][step])


def test_long_and_foreign_names_stay_distinct_in_a_figure(monkeypatch):
    names = ["repeated " * 8 + "early", "repeated " * 8 + "late", "重复", "改写", "повтор"]
    result = analyze(planted_log(*map(Planted, names), last=12), Settings(window=5, resamples=200))

    def shown():
        figure = figures.gain(result)
        figure.draw_without_rendering()
        legend = figure.legends[0]
        assert legend.get_window_extent().x0 >= 0 and legend.get_window_extent().x1 <= figure.bbox.x1
        return [" ".join(text.get_text().split()) for text in legend.get_texts()][:5]

    with warnings.catch_warnings(action="error"):  # such as of a missing glyph
        assert len(set(found := shown())) == 5 and found[:2] == names[:2] and found[4] == names[4]
    monkeypatch.setattr(lettering, "family_of", lambda _: None)
    assert lettering.label("重复") == "[U+91CD][U+590D]"


def test_forty_arms_give_a_report_that_grows_linearly():
    def sizes(count):
        arms = [Planted(f"arm {n}", facts=3, steps=(0, 3 + n % 5), peak=1) for n in range(count)]
        report = run_report(
            analyze(planted_log(*arms, last=10, probes=1, noise=0.01), Settings(resamples=200))
        )
        return len(report.data["contrasts"]), len(report.findings), len(json.dumps(report.data))

    assert all(large <= 4.5 * small for small, large in zip(sizes(10), sizes(40), strict=True))
