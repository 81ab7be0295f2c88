"""`factcurve study forecast` and `study breaks`, on a tiny model that has learnt its upstream examples."""

import copy
import csv
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.nn import functional

from factcurve.studies import load_study
from factcurve.studies.examples import Example, encode_examples, to_batch
from factcurve.studies.forecast import experiment, matrix, report
from factcurve.studies.forecast.config import METHODS, ForecastConfig
from factcurve.studies.forecast.features import Correction
from factcurve.studies.forecast.saved import load_forecaster
from tests.tiny import tiny_model, tiny_tokenizer, words

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
LR, STEPS = 0.25, 4


def loss_of(model, spans):
    batch = to_batch(spans)
    return model(batch.tokens, labels=batch.tokens.masked_fill(~batch.targets, -100)).loss


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("forecast"), random.Random(0)
    examples = [Example(words(rng, 3, 5), words(rng, 1, 1)) for _ in range(44)]
    model, tokenizer = tiny_model(), tiny_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(30):
        optimizer.zero_grad()
        loss_of(model, encode_examples(tokenizer, examples[:30])).backward()
        optimizer.step()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    for name, part in (("upstream", examples[:34]), ("errors", [examples[0], *examples[34:]])):
        (folder / f"{name}.json").write_text(
            json.dumps([{"question": e.prompt, "answer": e.answer} for e in part])
        )
    config = {
        "out": "out",
        "device": "cpu",
        "model": {"name": "model"},
        "upstream": {"path": "upstream.json", "template": "{prompt}"},
        "errors": {"path": "errors.json", "template": "{prompt}"},
        "fix": {"weights": "head", "optimizer": "sgd", "lr": LR, "steps": STEPS, "clip": None},
        "forecasters": {"steps": 6, "width": 4, "top_k": 384},
        "replay": {"every": 2, "examples": 4, "single": 2, "stream": 2},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    return folder, model, run_with(folder)


def run_with(folder, *overrides, out=None):
    config = load_study(ForecastConfig, folder / "study.yaml", overrides, out)
    with experiment.open_folder(config) as opened:
        return experiment.run_study(config, opened)


def naive_fix(model, error, steps=STEPS, everything=False):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD((model if everything else model.get_output_embeddings()).parameters(), LR)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, encode_examples(tiny_tokenizer(), [error])).backward()
        optimizer.step()
    return model


def naive_right(model, examples):
    batch = to_batch(encode_examples(tiny_tokenizer(), examples))
    hits = model(batch.tokens).logits[:, :-1].argmax(2) == batch.tokens[:, 1:]
    return (hits | ~batch.predicted()).all(1).numpy()


def test_the_matrix_and_the_stream_equal_plain_finetuning(study):
    _, model, outcome = study
    assert 20 <= len(outcome.upstream) <= 31 and naive_right(model, outcome.upstream).all()
    assert (len(outcome.errors), outcome.training) == (10, 6) and not naive_right(model, outcome.errors).any()
    assert 0.02 < outcome.truth.mean() < 0.8
    for error, row, fixed in zip(outcome.errors, outcome.truth, outcome.fixed, strict=True):
        right = naive_right(naive_fix(model, error), [error, *outcome.upstream])
        assert right.tolist() == [fixed, *~row]
    twice = naive_fix(naive_fix(model, outcome.errors[6]), outcome.errors[7])
    assert outcome.stream["none"]["right"][1] == naive_right(twice, outcome.upstream).sum()
    assert all(outcome.single[m][0]["right"] == outcome.stream[m]["right"][0] for m in outcome.stream)


def test_fixed_logit_forecasts_the_whole_matrix_of_head_only_sgd(study):
    outcome = study[2]
    scores, cut = outcome.forecasts["fixed-logit"]
    assert np.array_equal(scores >= cut, outcome.truth[outcome.training :])


def test_each_method_replays_its_own_picks_and_that_saves_answers(study, monkeypatch):
    replays, fix_error = [], matrix.fix_error
    monkeypatch.setattr(matrix, "fix_error", lambda *given: (replays.append(given[3]), fix_error(*given)))
    methods = "methods: [none, threshold, oracle]"
    outcome = run_with(study[0], f"replay={{every: 2, examples: 3, single: 1, stream: 0, {methods}}}")
    scores, cut = outcome.forecasts["threshold"]
    for replay, flagged in zip(replays, (scores[0] >= cut, outcome.truth[6]), strict=True):
        assert list(replay.picks) == [1, 3]
        assert all(flagged[picks].sum() == min(3, flagged.sum()) > 0 for picks in replay.picks.values())
    assert outcome.single["oracle"][0]["right"] > outcome.single["none"][0]["right"]


@pytest.mark.parametrize("weights", ["head", "all"])
def test_mir_replays_the_candidates_that_the_correction_has_hurt_most(study, tmp_path, monkeypatch, weights):
    folder, model, _ = study
    seen, fix_error = [], matrix.fix_error

    def watched(answerer, span, fix, replay):
        def narrow(candidates):
            seen.append((candidates, replay.narrow(candidates)))
            return seen[-1][1]

        fix_error(answerer, span, fix, replay and replace(replay, narrow=narrow))

    monkeypatch.setattr(matrix, "fix_error", watched)
    replay = "replay={methods: mir, every: 4, examples: 6, candidates: 15, single: 4, stream: 0}"
    outcome = run_with(folder, replay, f"fix.weights={weights}", out=tmp_path)
    assert len(seen) == 4 and len({tuple(candidates) for candidates, _ in seen}) == 4
    for error, (candidates, chosen) in zip(outcome.errors[6:], seen, strict=True):
        now = naive_fix(model, error, 3, weights == "all")  # as the fourth step finds it

        def harm(number, now=now):
            spans = encode_examples(tiny_tokenizer(), [outcome.upstream[number]])
            rise = (loss_of(now, spans) - loss_of(model, spans)).item()
            return not naive_right(now, [outcome.upstream[number]])[0], rise

        assert len(set(candidates)) == 15
        assert chosen.tolist() == sorted(candidates, key=harm, reverse=True)[:6]


def test_a_finetuned_representation_takes_the_frozen_ones_place_and_nothing_else_is_redone(
    study, cli, tmp_path, monkeypatch
):
    folder, _, frozen = study
    out = shutil.copytree(folder / "out", tmp_path / "out")
    before, setting = set((out / "units").iterdir()), "forecasters.finetune={steps: 4, width: 8, lr: 1e-3}"
    outcome = run_with(folder, setting, out=out)
    added = [path.name for path in set((out / "units").iterdir()) - before]
    assert len(added) == 4 and all("finetuned" in name or "representation" in name for name in added)
    for method in METHODS:
        same = np.allclose(outcome.forecasts[method][0], frozen.forecasts[method][0], atol=1e-4)
        assert same == (method != "representation")
    for path, version in ((folder / "out", 1), (out, 2)):
        with np.load(path / "forecaster.npz") as stored:
            assert stored["format_version"] == version

    (scores, cut), error = outcome.forecasts["representation"], outcome.errors[6]
    ask = ("study", "breaks", out, "--question", error.prompt, "--answer", error.answer, "--json")
    for flags in ((), ("--verify",)):
        found = cli(*ask, "--method", "representation", *flags).json
        rows = {row["prompt"]: row["score"] for row in found["examples"]}
        np.testing.assert_allclose([rows[e.prompt] for e in outcome.upstream], scores[0], atol=1e-4)
        assert found["cut"] == cut
    monkeypatch.setattr(experiment, "fit_finetuned", lambda *_: pytest.fail("it was fitted again"))
    assert np.array_equal(run_with(folder, setting, out=out).forecasts["representation"][0], scores)


def test_near_misses_are_the_errors_whose_answers_trail_least_and_get_units_of_their_own(study, tmp_path):
    folder, model, every = study
    out = shutil.copytree(folder / "out", tmp_path / "out")
    before = set((out / "units").iterdir())

    def shortfall(error):
        (span,) = encode_examples(tiny_tokenizer(), [error])
        logits = model(torch.tensor([span.ids])).logits[0, span.start - 1 : -1]
        return max((row.max() - row[token]).item() for row, token in zip(logits, span.target, strict=True))

    # As many training errors as before, then as many held-out ones, so that only the choice tells units apart.
    for share, unit in ((0.75, "forecasters-"), (0.5, "single-random-")):
        outcome = run_with(folder, "near_misses=8", f"train_share={share}", "replay.methods=random", out=out)
        assert any(path.name.startswith(unit) for path in set((out / "units").iterdir()) - before)
        before = set((out / "units").iterdir())
    nearest = sorted(every.errors, key=shortfall)[:8]
    kept = [number for number, error in enumerate(every.errors) if error in nearest]
    assert outcome.errors == [every.errors[n] for n in kept] and np.array_equal(
        outcome.truth, every.truth[kept]
    )


def test_one_file_can_give_both_the_upstream_examples_and_the_errors(study, tmp_path, monkeypatch):
    monkeypatch.chdir(study[0])
    folder, model, apart = study
    outcome = run_with(folder, "errors.path=upstream.json", "replay.methods=[]", "fix.lr=1", out=tmp_path)
    assert outcome.upstream == apart.upstream and len(outcome.upstream) + len(outcome.errors) == 34
    assert not naive_right(model, outcome.errors).any()


def test_the_names_of_stored_units_stay_those_of_the_first_release(study):
    names = {path.name for path in (study[0] / "out" / "units").iterdir()}
    assert {"forecasters-c6e59e092c", "single-random-2d02393f84-0", "stream-threshold-31a8d7823c-2"} <= names


def test_nothing_of_the_held_out_errors_reaches_a_forecaster(study, tmp_path):
    folder, _, outcome = study
    settings = "replay.methods=[]", "forecasters.finetune={steps: 4, width: 8, lr: 1e-3}"
    for name in ("out", "untouched"):
        shutil.copytree(folder / "out", tmp_path / name, ignore=shutil.ignore_patterns("forecasters-*"))
    run_with(folder, *settings, out=tmp_path / "untouched")
    prompts = [row["question"] for row in json.loads((folder / "errors.json").read_text())]
    for error in outcome.errors[outcome.training :]:
        path = tmp_path / "out" / "units" / f"error-{prompts.index(error.prompt)}" / "result.npz"
        with np.load(path) as old:
            new = dict(old) | {
                "forgotten": ~old["forgotten"],
                "states": -old["states"],
                "change": -old["change"],
            }
        np.savez(path, **new)
    again = run_with(folder, *settings, out=tmp_path / "out")
    assert np.array_equal(again.truth[6:], ~outcome.truth[6:])
    with (
        np.load(tmp_path / "untouched/forecaster.npz") as one,
        np.load(tmp_path / "out/forecaster.npz") as other,
    ):
        assert all(np.array_equal(one[key], other[key]) for key in one.files if key != "about")


def test_a_resume_corrects_only_the_missing_error(study, tmp_path, monkeypatch):
    folder, _, outcome = study
    shutil.copytree(folder / "out", tmp_path / "out", ignore=shutil.ignore_patterns("error-3"))
    calls, fix_error = [], matrix.fix_error
    monkeypatch.setattr(matrix, "fix_error", lambda *given: calls.append(fix_error(*given)))
    again = run_with(folder, out=tmp_path / "out")
    assert len(calls) == 1 and np.array_equal(again.truth, outcome.truth) and again.stream == outcome.stream


def test_em_over_all_counts_answers_that_become_right(study, tmp_path, monkeypatch):
    folder, model, _ = study
    monkeypatch.chdir(folder)
    files = (
        "upstream=[{path: upstream.json, template: '{prompt}'}, {path: errors.json, template: '{prompt}'}]"
    )
    replay = "replay={methods: none, single: 4, stream: 0, em_over: all}"
    outcome = run_with(folder, files, replay, out=tmp_path)
    rows = [
        row for name in ("upstream", "errors") for row in json.loads((folder / f"{name}.json").read_text())
    ]
    everything = list({Example(row["question"], row["answer"]) for row in rows})
    expected = [naive_right(naive_fix(model, error), everything).sum() for error in outcome.errors[6:]]
    assert [row["right"] for row in outcome.single["none"]] == expected
    assert sum(expected) > (~outcome.truth[6:]).sum()


def test_the_command_reports_and_its_forecaster_answers(study, cli):
    folder, _, outcome = study
    found = cli("study", "forecast", folder / "study.yaml", "--json").json
    assert found["positive_share"] == outcome.truth[6:].mean() and found["forecasters"][1]["f1"] == 1
    assert found["replay"][0]["single_em_drop"] == pytest.approx(outcome.truth[6:8].mean())
    assert [row["method"] for row in found["replay"]] == ["none", "random", *METHODS, "oracle"]
    right = {method: np.array([row["right"] for row in rows]) for method, rows in outcome.single.items()}
    one, other = (right["random"] - right["none"]) / len(outcome.upstream)
    assert found["replay"][0]["single_em_drop_minus_random"] == pytest.approx((one + other) / 2)
    assert found["replay"][0]["single_em_drop_minus_random_error"] == pytest.approx(abs(one - other) / 2)
    assert found["forecasters"][1]["f1_minus_threshold"] == pytest.approx(1 - found["forecasters"][0]["f1"])
    assert any("not comparable" in text for text in found["warnings"]) == (found["positive_share"] > 0.1)
    with open(folder / "out/report/errors.csv", encoding="utf-8-sig") as file:
        assert [int(row["broke"]) for row in csv.DictReader(file)] == outcome.truth.sum(1).tolist()
    with np.load(folder / "out" / report.MATRIX) as stored:
        assert np.array_equal(stored["forgotten"], outcome.truth)

    error, prompts = outcome.errors[6], [example.prompt for example in outcome.upstream]
    ask = ("study", "breaks", folder / "out", "--question", error.prompt, "--answer", error.answer)
    for method in METHODS:
        rows = {row["prompt"]: row for row in cli(*ask, "--method", method, "--json").json["examples"]}
        np.testing.assert_allclose(
            [rows[p]["score"] for p in prompts], outcome.forecasts[method][0][0], atol=1e-4
        )
    broke = outcome.truth[6].sum()
    assert f"It broke {broke}, {broke} of them flagged" in cli(*ask, "--verify").out
    tiny_model(seed=1).save_pretrained(folder / "other")
    tiny_tokenizer().save_pretrained(folder / "other")
    assert "was made for other weights" in cli(*ask, "--model", folder / "other").err


def test_a_reply_that_only_starts_right_needs_no_end_token(study, tmp_path):
    outcome = run_with(
        study[0], "match=start", "replay.methods=[]", "forecasters.answer_tokens=false", out=tmp_path
    )
    _, forecasters = load_forecaster(tmp_path)
    upstream = forecasters.upstream
    assert set(study[2].upstream) <= set(outcome.upstream) and 0 not in upstream.columns[upstream.kept[:, 0]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("upstream.skip=31", "none of the 3 examples right"),
        ("errors.limit=2", "too few to both train and test"),
        ("fix.lr=1e-9", "nothing to forecast"),
        ("fix={weights: all, optimizer: sgd, lr: 1e18, clip: null}", "Lower `fix.lr`"),
        ("replay.every=9", "would replay nothing"),
        ("replay={every: 2, methods: mir, candidates: 8}", "leaves `mir` no choice"),
        ("forecasters.finetune={steps: 4, lr: 1e15}", "Lower `forecasters.finetune.lr`"),
        ("errors.template='{prompt}" + " kano" * 300 + "'", "but the model reads 256"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_work_is_explained(study, cli, tmp_path, override, message):
    result = cli("study", "forecast", study[0] / "study.yaml", "--set", override, "--out", tmp_path)
    assert result.code == 2 and message in result.err


def test_another_fix_cannot_reuse_the_matrix(study, cli):
    assert (
        "fix.lr (was 0.25, now 0.5)"
        in cli("study", "forecast", study[0] / "study.yaml", "--set", "fix.lr=0.5").err
    )


def test_a_version_1_forecaster_opens():
    about, forecasters = load_forecaster(FIXTURES / "forecaster-v1.npz")
    expected = json.loads((FIXTURES / "forecaster-v1.json").read_text())
    assert about.fix.optimizer == "sgd" and forecasters.cuts == expected["cuts"]
    scores = forecasters.scores("representation", Correction(functional.one_hot(torch.arange(2), 32).float()))
    np.testing.assert_allclose(scores, expected["representation"], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "later factcurve"),
        ({"finetuned.cut": np.zeros(())}, "damaged"),
        ({"counts": np.array([{}], object)}, "damaged"),
        ({"counts": np.zeros(1)}, "damaged"),
        ({"about": np.frombuffer(b"[" * 10**5, np.uint8)}, "damaged"),
    ],
)
def test_a_bad_forecaster_is_refused(cli, tmp_path, change, message):
    with np.load(FIXTURES / "forecaster-v1.npz") as stored:
        np.savez(tmp_path / "bad.npz", **(dict(stored) | change))
    result = cli("study", "breaks", tmp_path / "bad.npz", "--question", "a", "--answer", "b")
    assert result.code == 2 and message in result.err


def test_the_matrix_file_keeps_the_arrays_of_format_1(study, tmp_path):
    *_, outcome = study
    report.write_matrix(tmp_path, outcome)
    with np.load(FIXTURES / "matrix-v1.npz") as old, np.load(tmp_path / "matrix.npz") as new:
        assert old["format_version"] == 1
        for name in old.files:
            assert (new[name].dtype, new[name].ndim) == (old[name].dtype, old[name].ndim), name
        np.testing.assert_array_equal(new["forgotten"], outcome.truth)
