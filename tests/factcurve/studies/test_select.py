"""`factcurve study select`: each score against a direct calculation, and planted topics from end to end."""

import csv
import itertools
import json
import random
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
import yaml
from scipy import stats

from factcurve.studies import load_study
from factcurve.studies.folder import StudyFolder
from factcurve.studies.select import evaluation, scores, selecting, shards, study, sweep
from factcurve.studies.select.choosing import combined, fill, order_of, rank_correlations
from factcurve.studies.select.config import (
    EntropySettings,
    PerplexitySettings,
    SelectConfig,
    Selection,
    SimilaritySettings,
    Text,
)
from factcurve_core.errors import InputError, RunStopped
from injection.config import ModelConfig
from tests.tiny import SIZES, WORDS, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def topic_text(rng, topic):
    return " ".join(rng.choices(WORDS[9 * topic : 9 * topic + 9], k=rng.randint(20, 30)))


def first_shard(texts):
    return next(shards.shards(texts))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A run's files, a random encoder, and a corpus whose every fifth document is on the task's topic."""
    folder, rng = tmp_path_factory.mktemp("select"), random.Random(0)
    write_run(folder)
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**SIZES | {"initializer_range": 0.02})).save_pretrained(
        folder / "encoder"
    )
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder / "encoder")
    texts = {
        "domain": [topic_text(rng, number % 5) for number in range(150)],
        "task": [topic_text(rng, 0) for _ in range(20)],
        "general": [topic_text(rng, 1 + number % 4) for number in range(12)],
    }
    for name, lines in texts.items():
        (folder / f"{name}.txt").write_text("\n".join(lines))
    config = {
        "out": "selected",
        "device": "cpu",
        "model": {"name": "model"},
        "corpus": {"path": "domain.txt"},
        "task": {"path": "task.txt", "limit": 10},
        "budget": 0.15,
        "selections": [
            {"score": "similarity", "name": "near"},
            {"score": "similarity", "keep": "low", "name": "far"},
            {"score": "combined", "sampling": "soft"},
        ],
        "combine": ["similarity", "perplexity"],
        "similarity": {"model": "encoder"},
        "perplexity": {"model": {"name": "model"}},
        "evaluate": {
            "task": {"path": "task.txt", "skip": 9},
            "general": {"path": "general.txt"},
            "seq_len": 16,
            "random_draws": 2,
            "train": {"batch_size": 8, "lr": 1e-2},
        },
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    return folder, texts


@pytest.mark.parametrize("to", ["centroid", "nearest"])
def test_similarity_is_the_cosine_of_mean_pooled_states(files, to, monkeypatch):
    pytest.importorskip("sentence_transformers")
    folder, texts = files
    encoder, tokenizer = transformers.AutoModel.from_pretrained(folder / "encoder"), tiny_tokenizer()

    def unit_vectors(lines):
        vectors = [
            encoder(torch.tensor([tokenizer.encode(line)])).last_hidden_state[0].mean(0) for line in lines
        ]
        return torch.nn.functional.normalize(torch.stack(vectors)).detach()

    documents, task = unit_vectors(texts["domain"][:6]), unit_vectors(texts["task"][:9])
    expected = (
        torch.cosine_similarity(documents, task.mean(0)) if to == "centroid" else (documents @ task.T).amax(1)
    )
    monkeypatch.setattr(shards, "SHARD_DOCUMENTS", 6)  # the task spans two shards of unlike size
    embed = scores.embeddings(SimilaritySettings(model=str(folder / "encoder")), CPU)
    found = scores.similarity(embed, texts["task"][:9], to)(first_shard(texts["domain"]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("max_tokens", [5, 9999])
def test_perplexity_is_that_of_transformers(files, max_tokens):
    folder, texts = files
    lines, model = [*texts["domain"][:3], "k", "kano " * 400], tiny_model()
    rows = [torch.tensor([[0, *tiny_tokenizer().encode(line)[: min(max_tokens, 256)]]]) for line in lines]
    expected = [float(model(row, labels=row).loss.detach().exp()) for row in rows]
    settings = PerplexitySettings(model=ModelConfig(name=str(folder / "model")), max_tokens=max_tokens)
    np.testing.assert_allclose(scores.perplexity(settings, CPU)(first_shard(lines)), expected, rtol=1e-4)


def test_tag_entropy_is_shannons():
    assert scores.tag_entropy("NNVD") == 1.5 and scores.tag_entropy("") == scores.tag_entropy("NN") == 0
    assert scores.tag_entropy("AAAAABBC") == pytest.approx(stats.entropy([5, 2, 1], base=2))


def test_entropy_with_the_real_tagger():
    pytest.importorskip("en_core_web_sm", reason="needs: python -m spacy download en_core_web_sm")
    # DET NOUN VERB DET NOUN PUNCT; then nothing but numbers, whose spacing is no tag.
    found = scores.entropy(EntropySettings())(first_shard(["The dog chased a cat.", "12  45   78\n90 33"]))
    np.testing.assert_allclose(found, [stats.entropy([2, 2, 1, 1], base=2), 0])


def test_a_pipeline_that_is_missing_or_does_not_tag_is_refused(tmp_path):
    pytest.importorskip("spacy").blank("en").to_disk(tmp_path)
    for name, message in (("no_such_pipeline", "spacy download"), (str(tmp_path), "gives no universal")):
        with pytest.raises(InputError, match=message):
            scores.entropy(EntropySettings(model=name))


def test_combination_and_correlations():
    one, other = np.array([1.0, 5, 5, 900]), np.array([4.0, 3, 2, 1])
    assert combined([one, other]).tolist() == [4 / 8, 4.5 / 8, 3.5 / 8, 4 / 8]
    found = rank_correlations({"one": one, "other": other, "flat": np.ones(4)})
    assert found["one"]["other"] == pytest.approx(stats.spearmanr(one, other)[0]) and np.isnan(
        found["one"]["flat"]
    )


@pytest.mark.parametrize("seed", range(10))
def test_hard_sampling_takes_the_top_until_the_budget_is_reached(seed):
    rng = np.random.default_rng(seed)
    values, tokens = rng.normal(size=40), rng.integers(1, 9, 40)
    budget = int(rng.integers(1, tokens.sum() + 1))
    for keep, sign in (("high", 1), ("low", -1)):
        left, expected = sorted(range(40), key=lambda n: sign * values[n]), []
        while tokens[expected].sum() < budget:
            expected.append(left.pop())
        chosen = fill(order_of(values, Selection(score="entropy", keep=keep), rng), tokens, budget)
        assert np.flatnonzero(chosen).tolist() == sorted(expected)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({}, [0, 1, 2, 7]), ({"weights": "quantile"}, [1, 3, 5, 7]), ({"keep": "low"}, [7, 5, 4, 0])],
)
def test_soft_sampling_is_successive_draws_by_weight(settings, weights):
    selection, rng = Selection(score="similarity", sampling="soft", **settings), np.random.default_rng(0)
    draws = [tuple(order_of(np.array([-1.0, 1, 2, 7]), selection, rng)[:2]) for _ in range(2000)]
    p = np.array(weights) / sum(weights)
    for first, second in itertools.permutations(range(4), 2):
        assert draws.count((first, second)) / 2000 == pytest.approx(
            p[first] * p[second] / (1 - p[first]), abs=0.035
        )


def test_a_shard_is_scored_once_for_each_identity_and_text():
    calls = []

    def compute(texts):
        calls.append(texts)
        return np.array([len(text) for text in texts])

    for identity, texts in ((1, ["ab", "c"]), (1, ["ab", "c"]), (2, ["ab", "c"]), (1, ["a", "bc"])):
        assert shards.CachedScore("test", identity, compute)(first_shard(texts)).tolist() == list(
            map(len, texts)
        )
    assert len(calls) == 3


def test_streaming_holds_a_shard_at_a_time_and_notices_a_change(tmp_path):
    path = tmp_path / "large.txt"
    path.write_text("".join(f"{number} {'x' * 8000}\n" for number in range(2000)))
    source = Text(path=[str(path)])
    tracemalloc.start()
    digests = [shard.digest for shard in shards.shards(shards.documents(source, "corpus"))]
    shards.write_corpora(shards.reread(source, digests), {tmp_path / "copy.jsonl": None})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5 < (tmp_path / "copy.jsonl").stat().st_size / 5
    path.write_text("another corpus")
    with pytest.raises(InputError, match="changed while"):
        shards.write_corpora(shards.reread(source, digests), {tmp_path / "half.jsonl": None})
    assert not list(tmp_path.glob("*half*"))


def test_similarity_finds_the_planted_topic_and_training_on_it_helps(files, cli, monkeypatch):
    monkeypatch.chdir(files[0])
    pytest.importorskip("sentence_transformers")
    folder, texts = files
    found = cli("study", "select", folder / "study.yaml", "--evaluate", "--json").json
    near = [json.loads(line) for line in (folder / "selected/selections/near.jsonl").read_text().splitlines()]
    assert all(row["document"] % 5 == 0 and row["text"] == texts["domain"][row["document"]] for row in near)
    lengths = [len(tiny_tokenizer().encode(row["text"])) + 1 for row in near]
    assert (
        found["budget"] <= sum(lengths) == found["selections"][0]["tokens"] < found["budget"] + max(lengths)
    )
    with open(folder / "selected/scores.csv") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["document"]) for row in rows if row["in_near"] == "1"] == [
        row["document"] for row in near
    ]
    rho = stats.spearmanr(*([float(row[name]) for row in rows] for name in ("similarity", "perplexity")))[0]
    assert found["correlations"]["similarity"]["perplexity"] == pytest.approx(rho)

    arms = {row["arm"]: row for row in found["evaluation"]}
    assert list(arms) == [
        "untrained",
        "near",
        "far",
        "combined-soft",
        "random-1",
        "random-2",
        "whole",
        "task",
    ]
    assert arms["near"]["steps"] == arms["random-1"]["steps"] < arms["whole"]["steps"] / 5
    assert arms["near"]["task_less_random"] < -0.2 < 0.2 < arms["near"]["general_less_random"]
    assert arms["far"]["task_less_random"] > 0
    assert found["warnings"] == [
        "Left out 1 of the 11 documents of evaluate.task: `corpus` or `task` has them too."
    ]
    ids = [token for text in texts["task"][10:] for token in (*tiny_tokenizer().encode(text), 0)]
    rows = torch.tensor(ids[: len(ids) // 16 * 16]).view(-1, 16)
    assert arms["untrained"]["task_loss"] == pytest.approx(
        tiny_model()(rows, labels=rows).loss.item(), rel=1e-5
    )

    plan = cli(
        "plan", folder / "run.yaml", "--set", "corpus={path: selected/selections/near.jsonl, repeat: true}"
    )
    assert plan.code == 0 and f"{sum(lengths):,} tokens" in plan.out + plan.err


def test_a_point_of_the_sweep_is_the_study_with_that_budget(files, tmp_path, monkeypatch):
    monkeypatch.setattr(StudyFolder, "save", lambda _, report: report)

    def evaluate(out, *overrides):
        common = ["selections=[{score: perplexity, sampling: soft}]", "evaluate.random_draws=1"]
        config = load_study(
            SelectConfig,
            files[0] / "study.yaml",
            [*common, "evaluate.epochs=0.3", *overrides],
            tmp_path / out,
        )
        return study.run(config, evaluate=True)

    before = evaluate("swept", "evaluate.baselines=[random, whole]").data
    report = evaluate("swept", "evaluate.baselines=[random, whole]", "evaluate.sweep.budgets=[1, 0.3, 0.15]")
    assert report.data["evaluation"] == before["evaluation"] and before["sweep"] == []
    # The untrained model, the whole corpus, and two arms at two budgets: nothing is trained twice.
    assert len(list((tmp_path / "swept/units").iterdir())) == 6
    alone = evaluate("alone", "evaluate.baselines=[random]", "budget=0.3").data
    small, larger = ({row["arm"]: row for row in data["evaluation"]} for data in (before, alone))
    for arm in ("perplexity-soft", "random-1"):
        points = [point for point in report.data["sweep"] if point["arm"] == arm]
        assert [point["share"] for point in points] == pytest.approx([0.15, 0.3, 1], abs=1e-3)
        for point, expected in zip(points, (small[arm], larger[arm], small["whole"]), strict=True):
            assert all(point[key] == expected[key] for key in ("steps", "task_loss", "general_loss"))
    extras = report.extras()
    line = next(plot for plot in extras.plots if plot.name == "budgets").draw().panels["Task text"][1]
    assert line.y == [point["task_loss"] for point in points] and extras.csv["sweep"] == report.data["sweep"]


def test_the_sweeps_intervals_are_those_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    base, noise = rng.normal(5, 1, 12), rng.normal(0, 0.05, 12)
    shifts = {25: 0.5, 50: 0.001, 200: -0.2, 1000: 0.3}
    losses = dict(
        sorted(({100: base} | {n: base + noise - noise.mean() + s for n, s in shifts.items()}).items())
    )
    points = {n: {"steps": n, "task": values, "general": -values} for n, values in losses.items()}
    rows = sweep.rows({"near": points}, selecting.Survey([], np.array([400, 600]), 100, set()))
    for row in (row for row in rows if row["budget"] != 100):
        low, high = stats.ttest_rel(losses[row["budget"]], base).confidence_interval()
        keys = ("task_change", "task_low", "task_high", "general_low")
        assert [row[key] for key in keys] == pytest.approx([shifts[row["budget"]], low, high, -high])
    assert sweep.findings(rows, 100) == [
        f"near has its lowest task loss, {base.mean() - 0.2:.3f}, at 20% of the corpus. Against 10%, the loss is "
        "higher at 2.5% and 100%; not clearly different at 5%; lower at 20%."
    ]


def test_an_interrupted_evaluation_resumes_to_the_same_losses(files, tmp_path, monkeypatch):
    overrides = [
        "selections=[{score: perplexity}]",
        "evaluate.baselines=[]",
        "evaluate.train.checkpoint_every=2",
    ]

    def evaluate(out):
        config = load_study(SelectConfig, files[0] / "study.yaml", overrides, out)
        with selecting.open_folder(config) as folder:
            evaluator, survey = (
                evaluation.Evaluator(config, tiny_tokenizer()),
                selecting.survey_corpus(config, tiny_tokenizer()),
            )
            evaluator.prepare(survey)
            return evaluator.run(folder, selecting.select(config, folder, survey))

    whole, seen = evaluate(tmp_path / "whole"), []

    def stop_once(_hook, update):
        seen.append(update.done)
        if seen == [1, 2, 3]:
            raise RunStopped("killed")
        return ""

    monkeypatch.setattr(evaluation.Checkpointing, "after_update", stop_once)
    with pytest.raises(RunStopped):
        evaluate(tmp_path / "parts")
    assert evaluate(tmp_path / "parts") == whole and seen[:5] == [1, 2, 3, 3, 4]


def test_facts_with_no_passage_are_no_documents(tmp_path):
    probes = [{"kind": "probe", "input": "Ilo Tarn was born in", "target": "Oslo"}]
    facts = [{"train_context": text, "probes": probes} for text in ("", "Ilo Tarn was born in Oslo.")]
    (tmp_path / "facts.json").write_text(json.dumps(facts))
    found = shards.documents(Text(facts=str(tmp_path / "facts.json")), "task")
    assert list(found) == ["Ilo Tarn was born in Oslo."]


def test_facts_can_be_the_task(files):
    passages = list(shards.documents(Text(facts=str(files[0] / "facts.json"), skip=1, limit=2), "task"))
    assert passages == [
        fact["train_context"] for fact in json.loads((files[0] / "facts.json").read_text())[1:3]
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("budget=10", "Write a share as in 0.1"),
        ("budget=1000000", "but the corpus has only"),
        ("budget=0.001", "do not fill one batch"),
        ("evaluate.sweep.budgets=[0.5, 5]", "evaluate.sweep.budgets.1: it is 5. Write a share"),
        ("evaluate.sweep.budgets=[1000000]", "budgets is 1,000,000 tokens, but the corpus has only"),
        ("evaluate.sweep.budgets=[0.001]", "evaluate.sweep.budgets do not fill one batch"),
        ("evaluate.sweep={budgets: [1], arms: random-3}", "is no selection or random draw"),
        ("task=null", "similarity needs `task`"),
        ("task.limit=1", "of `task` do not fill"),
        ("corpus.min_characters=9999", "has no document"),
        ("selections.1.name=near", "'near' is taken"),
        ("selections.1.name=whole", "'whole' is taken"),
        ("selections.1.name=../up", "selections.1.name"),
        ("evaluate=null", "needs an `evaluate` section"),
        ("evaluate.seq_len=999", "reads 256 tokens"),
        ("evaluate.general.path=domain.txt", "not also in `corpus` or `task`"),
    ],
)
def test_what_cannot_work_is_refused_before_scoring(files, cli, tmp_path, override, message, monkeypatch):
    monkeypatch.chdir(files[0])
    result = cli(
        "study", "select", files[0] / "study.yaml", "--evaluate", "--set", override, "--out", tmp_path
    )
    assert result.code == 2 and message in result.err and not (tmp_path / "selections").exists()
