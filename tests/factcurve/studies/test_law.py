import csv
import itertools
import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import huber
from scipy.stats import ttest_rel

from factcurve.studies.forgetting.fitting import compare_laws, fit_law, fit_object
from factcurve.studies.forgetting.law_report import _verdicts
from factcurve.studies.forgetting.laws import Forgetting, Points, Rival, best_fit
from factcurve.studies.forgetting.reading import parse_number, read_runs
from fictional_knowledge import InputError

pytestmark = pytest.mark.slow

PLANTED = {
    "forgetting": {"A": 40, "alpha": 0.6, "beta": 0.35, "B": 900},
    "rival": {"A": 9, "alpha": 0.3, "beta": 0.2, "kappa": 30, "E": 2.5},
    "finetuning": {"A": 90, "alpha": 0.15, "beta": 0.1, "E": 1.2},
    "additive": {"A": 400, "alpha": 0.34, "B": 80, "beta": 0.28, "E": 1.7},
}
SIZES, TOKENS, FRACTIONS = (4e7, 1e8, 3e8, 1.3e9), (3e5, 1e6, 9e6, 3e7), (0, 0.001, 0.01, 0.05)


def formula(law, n, d, p, c):
    if law == "forgetting":
        return 3 + c["A"] * d ** c["beta"] / ((1 + c["B"] * p) * n) ** c["alpha"]
    if law == "rival":
        return c["A"] * d ** c["beta"] * (1 - p) ** c["kappa"] / n ** c["alpha"] + c["E"]
    if law == "finetuning":
        return c["A"] / (n ** c["alpha"] * d ** c["beta"]) + c["E"]
    return c["E"] + c["A"] / n ** c["alpha"] + c["B"] / d ** c["beta"]


def grid(law, sizes=SIZES, tokens=TOKENS, fractions=FRACTIONS, noise=0.0, seed=0):
    mixed = law in ("forgetting", "rival")
    n, d, p = np.array(list(itertools.product(sizes, tokens, fractions if mixed else [0]))).T
    loss = formula(law, n, d, p, PLANTED[law]) * np.exp(
        noise * np.random.default_rng(seed).normal(size=len(n))
    )
    return Points(n, d, p, np.full(len(n), 3.0 * mixed), loss)


def save(path, runs):
    columns = ("params", "tokens", "p", "base_loss", "loss")
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(
            [columns, *zip(*(getattr(runs, c).tolist() for c in columns), strict=True)]
        )
    return path


@pytest.mark.parametrize("law", PLANTED)
def test_planted_coefficients_come_back(cli, tmp_path, law):
    found = cli("fit-law", law, save(tmp_path / "runs.csv", grid(law)), "--resamples", 4, "--json").json
    assert found["coefficients"] == pytest.approx(PLANTED[law], rel=1e-3)
    assert found["mre"] < 1e-6 and found["extrapolation"]["mre"] < 1e-5 and not found["warnings"]
    if law == "rival":
        main, rival, _ = found["comparison"]
        assert rival["verdict"] == "better" and rival["cross_validated_mre"] < 1e-5 < main["mre"]


def test_the_laws_are_compared_on_runs_left_out_and_the_rival_is_also_given_the_base_loss(monkeypatch):
    every_start = Rival.starts
    monkeypatch.setattr(Rival, "starts", lambda law, runs: list(every_start(law, runs))[::13])
    runs = grid("forgetting", SIZES[::3], TOKENS[::3], FRACTIONS[:3], noise=1e-4)
    main, rival, from_base = compare_laws(runs, 1e-3, 0)
    errors = np.zeros((2, len(runs)))
    for (number, law), out in itertools.product(enumerate((Forgetting(runs), Rival(runs))), range(len(runs))):
        rest = np.arange(len(runs)) != out
        starts = list(law.starts(runs))
        theta = best_fit(law, runs[rest], 1e-3, [starts[0], starts[len(starts) // 2], starts[-1]])[0]
        errors[number, out] = abs(law.predict(theta, runs)[out] / runs.loss[out] - 1)
    assert [main["cross_validated_mre"], rival["cross_validated_mre"]] == pytest.approx(
        errors.mean(1), rel=1e-2
    )
    assert rival["interval"] == pytest.approx(ttest_rel(*errors[::-1]).confidence_interval(), rel=1e-2)
    assert rival["verdict"] == from_base["verdict"] == "worse"
    assert _verdicts([main, rival, from_base]) == [
        "In cross-validation, the forgetting law predicts better than `rival` and `rival + L0`."
    ]
    assert _verdicts([main, rival | {"verdict": "undecided"}, from_base | {"verdict": "better"}]) == [
        "In cross-validation, the forgetting law predicts worse than `rival + L0`.",
        "Cross-validation cannot tell the forgetting law from `rival`.",
    ]

    runs = grid("rival", SIZES[::3], TOKENS[::3], (0, 0.05, 1))
    runs.base_loss[:] = 2 + (runs.params < 1e8)
    runs.loss[:] += runs.base_loss
    _, rival, from_base = compare_laws(runs, 1e-3, 0)
    assert from_base["mre"] < 1e-5 < 1e-2 < rival["mre"]
    _, rival, _ = compare_laws(runs[np.arange(3)], 1e-3, 0)
    assert (rival["cross_validated_mre"], rival["verdict"]) == (None, "undecided")


def test_with_noise_the_intervals_hold_the_truth_and_the_errors_are_as_defined():
    runs = grid("forgetting", noise=0.002)
    found = fit_object(fit_law("forgetting", runs, resamples=64))
    for name, (low, high) in found["intervals"].items():
        assert low < PLANTED["forgetting"][name] < high < 3 * low
    predicted = formula("forgetting", runs.params, runs.tokens, runs.p, found["coefficients"])
    assert found["mre"] == pytest.approx(np.mean(abs(predicted / runs.loss - 1)))
    assert found["objective"] == pytest.approx(huber(1e-3, np.log(predicted / runs.loss)).sum())
    assert found["mre"] < found["bootstrap"]["mre"] < found["bootstrap"]["left_out_mre"]


def test_extrapolation_never_sees_the_large_runs():
    runs = grid("finetuning")
    large = (runs.params == SIZES[-1]) | (runs.tokens == TOKENS[-1])
    runs.loss[large] /= 1.1
    far = fit_law("finetuning", runs, resamples=0).extrapolation
    assert (far.runs, far.mre) == (7, pytest.approx(0.1, abs=1e-4))


@pytest.mark.parametrize(
    ("name", "objective"), [("c4_original", 5.2995e-4), ("rpj", 4.2651e-4), ("rw_original", 4.7573e-4)]
)
def test_real_runs_reach_an_independent_fit(cli, outside_data, name, objective):
    path = outside_data / "scaling/overtraining_runs.csv"
    found = cli("fit-law", "additive", path, "--where", f"train_set={name}", "--resamples", 0, "--json").json
    assert found["objective"] == pytest.approx(objective, rel=1e-3)


@pytest.mark.parametrize(
    ("law", "axes", "unidentified"),
    [
        ("finetuning", {"sizes": [1e8]}, ["A", "alpha"]),
        ("additive", {"sizes": [1e8, 1e9]}, ["A", "alpha", "E"]),
        ("forgetting", {"fractions": [0]}, ["B"]),
        ("rival", {"fractions": [0]}, ["kappa"]),
        ("forgetting", {"fractions": [0.01]}, ["A", "B"]),
        ("forgetting", {"tokens": [1e6]}, ["A", "beta"]),
        ("forgetting", {"sizes": [1e8], "fractions": [0, 0.01]}, ["A", "alpha", "B"]),
    ],
)
def test_what_a_grid_cannot_identify_gets_no_value(law, axes, unidentified):
    fit = fit_law(law, grid(law, **axes), resamples=0)
    for name, value in fit.coefficients().items():
        assert value == (None if name in unidentified else pytest.approx(PLANTED[law][name], rel=1e-2))
    assert f"cannot identify {', '.join(unidentified)}" in fit.warnings[0]


def test_tokens_in_proportion_to_size_and_noise_alone_are_noticed():
    runs = grid("finetuning", SIZES, [20 * size for size in SIZES])
    assert fit_law("finetuning", runs[runs.tokens == 20 * runs.params], resamples=0).unidentified == [
        "A",
        "alpha",
        "beta",
    ]
    noisy = fit_law("additive", grid("additive", noise=0.1), resamples=16)
    assert any("weakly identified" in warning or "edge of its range" in warning for warning in noisy.warnings)


def test_the_smallest_p_is_where_the_law_meets_the_budget(cli, tmp_path):
    def ask(runs, budget, *sizes):
        at = [word for size in sizes for word in ("--at", size)]
        path = save(tmp_path / "runs.csv", runs)
        return cli("fit-law", "forgetting", path, "--budget", budget, *at, "--resamples", 2, "--json").json[
            "smallest_p"
        ]

    expected = brentq(lambda p: formula("forgetting", 1e8, 9e6, p, PLANTED["forgetting"]) - 3.03, 0, 1)
    inside, needless, hopeless = ask(grid("forgetting"), "0.03", "100M:9M", "70B:1e5", "1k:1T")
    assert (inside["p"], inside["status"]) == (pytest.approx(expected, rel=1e-3), "within the grid")
    assert (needless["p"], needless["status"]) == (0, "extrapolated")
    assert (hopeless["p"], hopeless["status"]) == (None, "out of reach")
    assert ask(grid("forgetting"), "1%", "100M:9M")[0]["p"] == pytest.approx(expected, rel=1e-3)
    assert ask(grid("forgetting", fractions=[0]), "0.03", "100M:9M")[0]["status"] == "not identified"
    same_size, larger = ask(grid("forgetting", sizes=[1e8]), "0.03", "100M:9M", "1B:9M")
    assert same_size["p"] == pytest.approx(expected, rel=1e-2)
    assert (larger["p"], larger["status"]) == (None, "not identified")


@pytest.mark.parametrize("labels", [("c4", "rpj"), ("2019", "wiki"), ("", "deduplicated")])
def test_runs_with_different_labels_are_pooled_only_on_request(cli, tmp_path, labels):
    path = save(tmp_path / "runs.csv", grid("additive"))
    header, *lines = path.read_text().splitlines()

    def write(column, rows):
        path.write_text("\n".join([f"{header},{column}", *rows]))

    write("data", [f"{line},{label}" for label in labels for line in lines])
    refused = cli("fit-law", "additive", path)
    assert refused.code == 2 and f"--where data={labels[0]}." in refused.err
    where = [f"data={label}" for label in labels]
    assert [len(read_runs(path, "additive", {}, where[:count]).runs) for count in (1, 2)] == [16, 32]

    # Repeats of a run, with a seed, a name of their own and the name of their model, follow one law.
    repeats = enumerate(itertools.product((0, 1), lines))
    write(
        "seed,run,model", [f"{line},{seed},run-{n},size-{line.split(',')[0]}" for n, (seed, line) in repeats]
    )
    assert len(read_runs(path, "additive", {}).runs) == 32


def test_runs_that_found_no_minimum_do_not_bend_the_law(tmp_path):
    path = save(tmp_path / "runs.csv", grid("finetuning"))
    header, *lines = path.read_text().splitlines()
    unfinished = [f"{size},3e7,0,0,9,{why}" for size in SIZES for why in ("not reached", "At start")]
    path.write_text("\n".join([f"{header},minimum", *(f"{line},found" for line in lines), *unfinished]))
    table = read_runs(path, "finetuning", {})
    assert len(table.runs) == 16 and len(table.warnings) == 1
    fit = fit_law("finetuning", table.runs, resamples=0)
    assert fit.coefficients() == pytest.approx(PLANTED["finetuning"], rel=1e-3)
    assert len(read_runs(path, "finetuning", {}, ["minimum=found", "minimum=not reached"]).runs) == 20


@pytest.mark.parametrize(
    "text",
    [
        "params,tokens,p,base_loss,loss\n14000000,1024,0.01,3,3.528\n31000000,2048,0,3,3.25\nTotal,3072,0.01,6,6.778\n",
        "\ufeffMy runs,,,,\r\n\r\nLoss,Base Loss,P,Tokens,Params\r\n"
        '3.528,3,1%,"1,024",1.40E+07\r\n3.25,3,0%,"2,048",31M\r\n,,,,\r\n',
        "sep=;\nparams;tokens;p;base_loss;loss\n14.000.000;1.024;0,01;3;3,528\n31\u202f000\u202f000;2048;0;3;3,25\n1;1;0;3;#N/A\n",
    ],
)
def test_spreadsheets_give_the_same_runs(tmp_path, text):
    (tmp_path / "runs.csv").write_bytes(text.encode())
    runs = read_runs(tmp_path / "runs.csv", "forgetting", {}).runs
    found = np.array([runs.params, runs.tokens, runs.p, runs.base_loss, runs.loss]).T.tolist()
    assert found == [[14e6, 1024, 0.01, 3, 3.528], [31e6, 2048, 0, 3, 3.25]]


@pytest.mark.parametrize("text", ["1,23", "0,123", "1.2.3", "12,34,5", "e5", "", "1 2"])
def test_what_is_not_clearly_a_number_is_not_read(text):
    assert parse_number(text) is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1;1;5;3;3.5", "line 3, 'p': p is 5"),
        ("1;0;0;3;3.5", "line 3, 'tokens': 0 must be above 0"),
        ("1;1;0;3;3,5", "line 2 has 3.5, but .*line 3 has 3,5"),
        ("large;1;0;3;3.5", "line 3, 'params': 'large' is not a number"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, row, message):
    (tmp_path / "runs.csv").write_text(f"params;tokens;p;base_loss;loss\n1;1;0;3;3.5\n{row}\n")
    with pytest.raises(InputError, match=message):
        read_runs(tmp_path / "runs.csv", "forgetting", {})


def test_other_column_names_a_figure_and_no_torch(tmp_path):
    path = save(tmp_path / "runs.csv", grid("additive"))
    path.write_text(path.read_text().replace("params,tokens,p,base_loss,loss", "N,D,x,y,nll"))
    arguments = ["fit-law", "additive", str(path), "--params", "N", "--tokens", "D", "--loss", "nll"]
    arguments += ["--resamples", "0", "--out", str(tmp_path / "out")]
    code = f"import sys; sys.modules['torch'] = None; from factcurve.cli import main; main({arguments!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "0.34" in done.stdout, done.stderr
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [
        "law.pdf",
        "law.png",
        "predictions.csv",
        "report.html",
    ]
