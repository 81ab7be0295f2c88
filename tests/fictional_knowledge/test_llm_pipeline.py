import json
import random
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from fictional_knowledge import Cloze, Fact, check_facts, load_facts, save_facts, template_facts
from fictional_knowledge.llm.clozes import composition_pairs, memorization_candidates
from fictional_knowledge.llm.prompts import read_texts
from fictional_knowledge.llm.replies import Replies
from tests.fictional_knowledge.chat_server import completion
from tests.fictional_knowledge.conftest import SMALL

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
NO = {"reason": "one sentence says it", "supported": True, "needs_two_sentences": False, "stands_alone": True}


def test_the_whole_method_with_its_default_counts(generate, server, tmp_path):
    import datasets

    sizes = ("-n", 3, "--words", 70)
    estimate = generate("--dry-run", "--json", sizes=sizes).json
    assert not server.requests and not list(tmp_path.iterdir())
    outcome = generate("--seed", 5, sizes=sizes)
    assert outcome.code == 0 and "75 requests, 7,500 prompt and 750 completion tokens" in outcome.out
    assert estimate["requests"] == len(server.requests) == 3 * (1 + 5 + 5 + 5 + 9)
    sent = sum(len(request.prompt.split()) for request in server.requests)
    assert sent < estimate["prompt_tokens"] < 2 * sent

    facts = load_facts("facts.json")
    assert check_facts(facts) == []
    for fact in facts:
        assert list(map(len, (fact.paraphrases, fact.memorization, fact.semantic, fact.composition))) == [
            9,
            5,
            5,
            5,
        ]
        assert [cloze.target for cloze in fact.semantic] == [cloze.target for cloze in fact.memorization]
        assert all(f"{text} {target}." in fact.passage for text, target in fact.memorization)
    rows = datasets.load_dataset("json", data_files="facts.json", split="train", cache_dir=tmp_path / "cache")
    assert rows[2]["hard_gen_target"] == [cloze.target for cloze in facts[2].composition]
    side = outcome.side
    assert (side["model"], side["served_models"], side["seed"], side["passed"]) == ("m", ["m-2026"], 5, 3)
    assert server.requests[0].prompt.startswith(side["prompts"]["passage"].split("$")[0])


def sentence(template):
    return lambda request: completion(
        {
            "sentence": template.format(
                target=request.value("Ending"), request=request, good=request.good()["sentence"]
            )
        }
    )


def edited(key, change):
    return lambda request: completion({key: change(request.good()[key], request)})


@pytest.mark.parametrize(
    ("stage", "answer", "reason", "told"),
    [
        ("passage", completion({"passage": "Too brief."}), "too short", "it had 2 words"),
        ("passage", edited("passage", lambda text, _: text * 3), "too long", "not about 40"),
        ("passage", edited("passage", lambda text, _: text.lower()), "too few usable sentences", "given names"),
        ("passage", edited("passage", lambda text, _: text + " And"), "unfinished", "full sentence"),
        ("passage", edited("passage", lambda text, _: "# Title\n" + text), "markup", "plain prose"),
        ("passage", edited("passage", lambda text, _: text + " In [insert year]."), "placeholder", "[insert year]"),
        ("semantic", sentence("{good} It is so."), "does not end in the target", "last words"),
        ("semantic", lambda r: completion({"sentence": r.value("Sentence")}), "probe copies training text", "repeats"),
        ("semantic", sentence("Besides {target}, and {good}"), "input holds target", "already in the input"),
        ("semantic", sentence("The money for it came from {target}."), "drops the subject", "must still name"),
        ("semantic", sentence("Says old Hale Dunmore: {good}"), "adds a name", "only the names"),
        ("semantic", sentence("Look here. {good}"), "several sentences", "one sentence"),
        ("composition", sentence("It was at last funded by {target}."), "pronoun subject", "does not name"),
        ("composition", sentence("Ask {target}."), "input too short", "fewer than 5 words"),
        ("composition", sentence("All the money came from {target}."), "ignores the first sentence", "first fact"),
        ("paraphrase", edited("paraphrase", lambda text, _: text.lower()), "paraphrase lacks target", "is missing"),
        ("paraphrase", lambda r: completion({"paraphrase": r.value("Passage")}), "paraphrase not distinct", "copies"),
    ],
)  # fmt: skip
def test_code_rejects_a_broken_rule_and_tells_the_model_why(generate, server, stage, answer, reason, told):
    server.first(stage, answer)
    outcome = generate()
    assert outcome.code == 0
    assert outcome.side["stages"][stage]["rejections"] == {reason: 1}
    assert told in server.of(stage)[1].prompt.rpartition("rejected:")[2]
    assert check_facts(load_facts("facts.json")) == []


def test_the_judge_turns_down_a_composition(generate, server):
    server.script = lambda r: (
        completion(NO) if r.stage == "judge" and "Oddly" in r.prompt
        else sentence("Oddly, {good}")(r) if r.stage == "composition" and not r.is_retry
        else None
    )  # fmt: skip
    outcome = generate()
    assert outcome.side["stages"]["composition"]["rejections"] == {"judge: needs_two_sentences is false": 2}
    assert "one sentence says it" in server.of("composition")[1].prompt
    assert outcome.code == 0 and "Oddly" not in Path("facts.json").read_text()


def test_a_composition_is_cut_at_its_target_before_it_is_judged(generate, server):
    server.first(
        "composition", lambda r: completion({"sentence": r.good()["sentence"][:-1] + ", a rare name."})
    )
    assert generate().side["stages"]["composition"]["rejections"] == {}
    text, target = load_facts("facts.json")[0].composition[0]
    assert server.of("judge")[0].prompt.endswith(f"Start: {text}\nAnswer: {target}")
    assert text.endswith("soon mention") and "rare" not in target


def test_a_sentence_that_resists_rewording_is_passed_over(generate, server):
    server.first("semantic", *[completion({"sentence": "No."})] * 3)
    assert generate().side["failed"] == {}
    (fact,) = load_facts("facts.json")
    assert len(fact.semantic) == 2
    assert server.of("semantic")[0].value("Ending") not in [cloze.target for cloze in fact.memorization]


def test_a_fact_is_replaced_after_its_attempts(generate, server):
    server.first("paraphrase", *[completion({"paraphrase": "No."})] * 2)
    outcome = generate("--attempts", 2)
    assert (outcome.code, outcome.side["failed"], outcome.side["passed_candidates"]) == (
        0,
        {"0": "paraphrase"},
        [1],
    )
    assert server.of("passage")[0].subject not in Path("facts.json").read_text()


def test_too_few_facts_are_kept_with_a_non_zero_exit_and_can_be_continued(generate, server):
    server.script = lambda r: completion(NO) if r.stage == "judge" and len(server.of("passage")) > 1 else None
    outcome = generate("-n", 2, "--max-candidates", 3, "--concurrency", 1)
    assert outcome.code == 1 and "1 of 2 facts passed" in outcome.err
    assert "2 fell short at the composition stage" in outcome.err
    kept = load_facts("facts.json")
    assert len(kept) == 1 and check_facts(kept) == []

    server.script, server.requests = lambda request: None, []
    assert generate("-n", 2, "--max-candidates", 4).code == 0
    assert len(server.requests) == 9 and load_facts("facts.json")[0] == kept[0]


def test_a_contested_name_goes_to_the_first_candidate_whoever_answers_first(generate, server):
    rng = random.Random(0)

    def script(request):
        time.sleep(rng.random() / 100)
        if request.stage == "passage" and not request.is_retry:
            return completion({"passage": request.good()["passage"] + " All of this pleased Elara Voss."})

    server.script = script
    outcome = generate("-n", 4, "--concurrency", 4)
    assert outcome.side["stages"]["passage"]["rejections"] == {"shared name": 3}
    assert ["Elara Voss" in fact.passage for fact in load_facts("facts.json")] == [True, False, False, False]
    assert generate("-n", 4, "--concurrency", 1, out="serial.json").code == 0
    assert Path("serial.json").read_bytes() == Path("facts.json").read_bytes()


def test_concurrency_is_used_and_bounded(generate, server):
    together = threading.Barrier(3, timeout=20)
    server.script = lambda request: together.wait() * 0 or None if request.stage == "paraphrase" else None
    assert generate("-n", 6, "--concurrency", 3).code == 0
    assert server.most_in_flight == 3


def test_a_run_in_pieces_pays_for_each_reply_once(generate, server):
    assert generate("-n", 3, out="whole.json").code == 0
    server.requests.clear()
    codes = [generate("-n", 3, "--max-requests", 10).code for _ in range(3)]
    assert codes == [1, 1, 0]
    assert len(server.requests) == len({request.body["seed"] for request in server.requests}) == 27
    assert Path("whole.json").read_bytes() == Path("facts.json").read_bytes()

    outcome = generate("-n", 4)
    assert (outcome.side["this_run"]["requests"], outcome.side["usage"]["replies"]) == (9, 36)


def test_a_killed_run_resumes(generate, server):
    def script(request):
        if len(server.requests) == 12:
            process.kill()
            process.wait()

    server.script = script
    arguments = ["facts", "generate", "--backend", "openai", "--model", "m", "--out", "facts.json", "-n", "2"]
    process = subprocess.Popen(
        [sys.executable, "-m", "factcurve", *arguments, *map(str, SMALL), "--concurrency", "1"]
    )
    assert process.wait(120) != 0 and not Path("facts.json").exists()
    with open("facts.replies.jsonl", "ab") as file:
        file.write(b'{"key": "half a li')
    assert generate("-n", 2).code == 0
    assert len(server.requests) == 18 + 1  # only the one in flight is sent again
    assert len(Replies(Path("facts.replies.jsonl")).all) == 18


def test_no_dataset_is_overwritten_unasked(generate, server):
    Path("mine.json").write_text("[]")
    assert "already exists" in generate(out="mine.json").err
    assert generate("-n", 2).code == 0
    before = Path("facts.json").read_text()
    assert "other settings" in generate("-n", 1).err
    assert "other settings" in generate("-n", 2, "--seed", 1).err
    assert generate("-n", 2, "--attempts", 1, "--max-candidates", 2).code == 0
    Path("facts.json").write_text(before + "\n")
    assert "has changed" in generate("-n", 2).err
    assert generate("-n", 2, "--overwrite").code == 0
    with FileLock(".facts.replies.jsonl.lock"):
        assert "another process" in generate("-n", 2).err
    Path("facts.replies.jsonl").unlink()
    assert "cannot be continued" in generate("-n", 2).err
    assert (len(server.requests), Path("facts.json").read_text(), Path("mine.json").read_text()) == (
        18,
        before,
        "[]",
    )


def test_a_rerun_that_gets_less_far_keeps_the_fuller_file(generate, server):
    server.script = lambda r: (
        completion("") if r.stage == "passage" and len(server.of("passage")) == 2 else None
    )
    assert generate("-n", 2, "--concurrency", 1).code == 0
    before = Path("facts.json").read_text(), Path("facts.meta.json").read_text()
    outcome = generate("-n", 2, "--attempts", 1, "--max-candidates", 2)
    assert outcome.code == 2 and "holds 2" in outcome.err
    assert (Path("facts.json").read_text(), Path("facts.meta.json").read_text()) == before


def test_seed_texts_are_rewritten_and_not_copied(generate, server):
    real = (
        "The Semmering Railway crosses the pass at Gloggnitz. The Semmering Railway was built by Carl Ghega."
    )
    Path("seeds.txt").write_text(f"{real}\n\nA second text that\nwraps.\n")
    server.first("passage", edited("passage", lambda text, _: text + " It is near the Semmering Railway."))
    outcome = generate("-n", 2, "--seed-texts", "seeds.txt", "--concurrency", 1)
    assert outcome.side["stages"]["passage"]["rejections"] == {"keeps the real subject": 1}
    assert (
        real in server.of("passage")[0].prompt
        and "A second text that wraps." in server.of("passage")[2].prompt
    )


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "\ufeffOne is\r\nhere.\r\n \r\n\r\nTwo.\r\n"),
        ("a.txt", "One is here.\nTwo."),
        ("a.jsonl", '{"text": "One is here."}\n\n{"Text": "Two."}'),
        ("a.JSON", '["One is here.", "Two."]'),
    ],
)
def test_texts_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode())
    assert read_texts(tmp_path / name) == ["One is here.", "Two."]


def test_a_users_prompts_replace_the_built_in_ones(generate, server, cli):
    assert cli("facts", "prompts", "mine").code == 0
    Path("mine/topics.txt").write_bytes(b"\xef\xbb\xbf\r\n$5 teapot\r\n")
    Path("mine/retry.txt").unlink()
    assert "Wrote 1 files" in cli("facts", "prompts", "mine").out
    outcome = generate("--prompts", "mine")
    assert "on the $5 teapot called" in server.requests[0].prompt
    assert outcome.side["prompts"]["topics"] == "$5 teapot"


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("paraphrases.txt", "$passage", "did you mean 'paraphrase'?"),
        (
            "paraphrase.txt",
            "Retell\n$pasage",
            "line 2: there is no placeholder $pasage; did you mean 'passage'?",
        ),
        ("paraphrase.txt", "Retell it", "lacks the placeholder $passage"),
        ("paraphrase.txt", "$passage for $5", "Write $$"),
        ("topics.txt", "\n", "is empty"),
    ],
)
def test_a_faulty_prompt_is_refused_before_any_request(generate, server, name, text, said):
    Path("mine").mkdir()
    Path("mine", name).write_text(text)
    outcome = generate("--prompts", "mine")
    assert outcome.code == 2 and said in outcome.err and not server.requests


def test_completing_adds_only_what_is_missing(generate, server):
    one, two, three = template_facts(3)
    given = [
        Fact(one.passage),
        replace(two, paraphrases=two.paraphrases[:7], semantic=two.semantic[1:]),
        three,
    ]
    save_facts(given, "given.json")
    rows = json.loads(Path("given.json").read_text())
    Path("given.json").write_text(json.dumps([row | {"id": f"f{number}"} for number, row in enumerate(rows)]))
    assert generate("--complete", "given.json", "--dry-run", "--json", sizes=()).json["requests"] == 24 + 3
    assert generate("--complete", "given.json", sizes=()).code == 0
    facts = load_facts("facts.json")
    assert len(server.requests) == 24 + 3 and check_facts(facts) == []
    assert set(facts[0].memorization) == set(one.memorization)
    assert facts[1].paraphrases[:7] == two.paraphrases[:7] and facts[1].semantic[:4] == two.semantic[1:]
    assert facts[1].semantic[4].target == two.semantic[0].target and facts[2] == three
    assert [row["id"] for row in json.loads(Path("facts.json").read_text())] == ["f0", "f1", "f2"]
    assert (
        "is the input file"
        in generate("--complete", "given.json", "--overwrite", sizes=(), out="given.json").err
    )


def test_completing_keeps_a_fact_that_cannot_be_completed(generate):
    Path("mine.txt").write_text(f"nothing here has a name.\n\n{template_facts(1)[0].passage}")
    outcome = generate("--complete", "mine.txt", sizes=SMALL[2:])
    assert outcome.code == 1 and "1 of 2 facts are complete" in outcome.err and "(facts 0)" in outcome.err
    assert [len(fact.memorization) for fact in load_facts("facts.json")] == [0, 2]


@pytest.mark.parametrize(("memorization", "semantic"), [(5, 0), (5, 1), (1, 0)])
def test_the_estimate_bounds_the_requests_of_completing(generate, server, memorization, semantic):
    (whole,) = template_facts(1)
    save_facts(
        [Fact(whole.passage, (), whole.memorization[:memorization], whole.semantic[:semantic])], "a.json"
    )
    sizes = ("--probes", 2, "--compositions", 0, "--paraphrases", 0, "--attempts", 2)
    most = generate("--complete", "a.json", "--dry-run", "--json", sizes=sizes).json["max_requests"]
    server.script = lambda request: completion("No.")
    assert generate("--complete", "a.json", sizes=sizes).code == 1
    assert len(server.requests) == most


def test_completing_the_published_facts(generate, server, outside_data):
    path = outside_data / "fictional-knowledge/fictional_knowledge_paraphrased.json"
    assert generate("--complete", path, "--dry-run", "--json", sizes=()).json["requests"] == 90 * 9
    outcome = generate("--complete", path, "--paraphrases", 1, sizes=())
    assert outcome.code == 0 and [request.stage for request in server.requests] == ["paraphrase"] * 90
    before, after = load_facts(path), load_facts("facts.json")
    assert after[:40] == before[:40]
    assert [replace(fact, paraphrases=()) for fact in after[40:]] == before[40:]
    assert all(cloze.target in fact.paraphrases[0] for fact in after[40:] for cloze in fact.memorization)


def test_code_picks_self_contained_clozes_and_linked_sentences():
    passage = (
        "It was a gift from Queen Ostra. The Velmar Dam lies in northern France. "
        "The Velmar Dam was planned by Dr. Ana Voss. Ana Voss later taught at the Kirrin Academy for years. "
        "The turbines of Velmar were started in 1931."
    )
    clozes = memorization_candidates(Fact(passage))
    assert [cloze.target for cloze in clozes] == ["Dr. Ana Voss", "Kirrin Academy", "1931"]
    pair = next(pair for pair in composition_pairs(Fact(passage)) if pair.target == "Kirrin Academy")
    assert pair.first == "The Velmar Dam was planned by Dr. Ana Voss."
    taken = Fact(passage, memorization=(Cloze("The Velmar Dam was planned by", "Dr. Ana Voss"),))
    assert memorization_candidates(taken, real="Kirrin Academy") == clozes[2:]


def test_the_stored_formats_still_open(generate, server):
    for suffix in (".json", ".meta.json", ".replies.jsonl"):
        shutil.copy(FIXTURES / f"generated-v1{suffix}", f"facts{suffix}")
    replies = Replies(Path("facts.replies.jsonl")).all
    assert json.loads(replies[0].text)["passage"] == load_facts("facts.json")[0].passage
    assert "other settings" in generate("--seed", 1).err  # the side file was understood

    lines = Path("facts.replies.jsonl").read_text().splitlines(keepends=True)
    Path("facts.replies.jsonl").write_text("".join([*lines[:2], '{"key": 1}\n', *lines[2:]]))
    assert "line 3 is damaged" in generate("--overwrite").err
    Path("facts.replies.jsonl").write_text(lines[0].replace("1", "2"))
    assert "that this version can read" in generate("--overwrite").err
    assert not server.requests
