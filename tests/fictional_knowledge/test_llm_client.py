"""The real client, over HTTP, against each fault of a server."""

import email.utils
import json
import socket
import threading
import time
import traceback
from pathlib import Path

import pytest

from factcurve.cli import main
from fictional_knowledge import InputError, check_facts, load_facts
from fictional_knowledge.llm import client
from fictional_knowledge.llm.answers import Rejected, parse_reply
from fictional_knowledge.llm.replies import Reply
from tests.fictional_knowledge.chat_server import KEY, Answer, completion, error

pytestmark = pytest.mark.slow


def test_a_request_has_the_key_a_strict_schema_and_its_own_seed(generate, server):
    assert generate().code == 0
    first = server.requests[0]
    assert first.authorization == f"Bearer {KEY}"
    assert first.body["response_format"]["json_schema"]["strict"] is True
    assert first.body["response_format"]["json_schema"]["schema"] == {
        "type": "object",
        "properties": {"passage": {"type": "string"}},
        "required": ["passage"],
        "additionalProperties": False,
    }
    assert len({request.body["seed"] for request in server.requests}) == len(server.requests) == 9


@pytest.mark.parametrize(
    ("rejection", "accepted"),
    [
        (error(400, "'response_format' of type 'json_schema' is not supported"), "json_object"),
        (error(400, "This response_format type is unavailable now"), None),
        (error(500, "1 validation error: ('body', 'response_format', 'type')"), "json_object"),
        (Answer({"detail": "Unsupported fields in the request: {'response_format'}"}, 422), None),
        (error(400, "Bad request"), None),
    ],
)
def test_falls_back_where_a_server_lacks_schemas(generate, server, rejection, accepted):
    def script(request):
        if request.body.get("response_format", {}).get("type") not in (accepted, None):
            return rejection
        return completion(f"<think>{{hm}}</think>Here it is:\n```json\n{json.dumps(request.good())}\n```")

    server.script = script
    outcome = generate("-n", 3)
    assert outcome.code == 0
    assert outcome.side["parameters"] == {f"{accepted or ''} max_tokens temperature seed".strip(): 27}
    assert len(server.requests) == 27 + (1 if accepted else 2)  # found out once, not for each fact
    assert check_facts(load_facts("facts.json")) == []


def test_adapts_to_a_reasoning_model(generate, server):
    def script(request):
        if "max_tokens" in request.body:
            message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            return error(400, message, param="max_tokens", code="unsupported_parameter")
        if "temperature" in request.body:
            return error(400, "Unsupported value: only the default (1) is supported.", param="temperature")
        if "seed" in request.body:
            return error(400, 'Unknown name "seed": Cannot find field.')

    server.script = script
    assert generate().code == 0
    assert set(server.requests[-1].body) == {"model", "messages", "response_format", "max_completion_tokens"}
    assert len(server.requests) == 9 + 3


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (completion(None, refusal="I cannot help with that."), "refused"),
        (completion("", "content_filter"), "refused"),
        (error(400, "The prompt was filtered.", code="content_filter"), "refused"),
        (lambda request: completion(request.good(), "length"), "cut off"),
        (completion(None, "length"), "cut off"),
        (completion(None), "empty reply"),
        (completion(" \n"), "empty reply"),
        (completion("Sorry, no."), "not the JSON asked for"),
        (completion('{"passage": ["a list"]}'), "not the JSON asked for"),
        (completion('{"passage":' * 5000), "not the JSON asked for"),
        (error(400, "Failed to generate JSON.", code="json_validate_failed"), "not the JSON asked for"),
        (completion('{"passage": "Half \\ud83d a character."}'), "broken characters"),
    ],
)
def test_an_unusable_reply_is_counted_and_asked_for_again(generate, server, answer, reason):
    server.first("passage", answer)
    outcome = generate()
    assert outcome.code == 0
    assert outcome.side["stages"]["passage"] == {"replies": 2, "accepted": 1, "rejections": {reason: 1}}
    assert [request.is_retry for request in server.of("passage")] == [False, True]


def test_a_prompt_past_the_context_costs_one_fact_and_is_not_repeated(generate, server):
    server.first("passage", error(400, "Too many tokens.", code="context_length_exceeded"))
    outcome = generate()
    assert (outcome.code, outcome.side["failed"], len(server.of("passage"))) == (0, {"0": "passage"}, 2)


def test_a_higher_token_limit_asks_again_only_for_cut_off_replies(generate, server):
    server.script = lambda r: (
        completion("{", "length") if r.stage == "paraphrase" and r.body["max_tokens"] < 99 else None
    )
    outcome = generate("--max-tokens", 50, "--max-candidates", 1)
    assert outcome.code == 1 and "cut off at --max-tokens 50" in outcome.err
    server.requests.clear()
    assert generate("--max-tokens", 500).code == 0
    assert [request.stage for request in server.requests] == ["paraphrase"] * 2


@pytest.mark.parametrize(
    ("headers", "wait"), [({"Retry-After": "70"}, 70), ({"retry-after-ms": "25000", "Retry-After": "30"}, 25)]
)
def test_a_rate_limit_waits_as_long_as_the_server_says(generate, server, monkeypatch, headers, wait):
    waits, sleep = [], client.asyncio.sleep

    async def no_sleep(seconds):
        waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr(client.asyncio, "sleep", no_sleep)
    server.first("judge", error(429, "Rate limit reached.", headers, code="rate_limit_exceeded"))
    assert generate().code == 0
    assert wait - 10 < max(waits) <= wait
    assert len(server.requests) == 10


def test_retry_after_can_be_a_date_or_nonsense():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert client._retry_after({"retry-after": date}) == pytest.approx(100, abs=20)
    assert client._retry_after({"retry-after": "soon"}) is client._retry_after({}) is None


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (error(429, "You exceeded your current quota.", code="insufficient_quota"), "quota is used up"),
        (error(402, "Payment required"), "quota is used up"),
        (error(429, "Daily limit.", {"Retry-After": "7200"}), "wait of 7200 s"),
    ],
)
def test_exhausted_quota_stops_at_once_and_keeps_what_passed(generate, server, answer, said):
    server.script = lambda request: answer if len(server.requests) > 12 else None
    outcome = generate("-n", 3, "--concurrency", 1)
    assert outcome.code == 1 and said in outcome.err and "1 of 3 facts passed" in outcome.err
    assert (len(server.requests), len(load_facts("facts.json"))) == (13, 1)


def test_passing_faults_are_retried(generate, server):
    faults = [
        error(500, "Oops"),
        Answer("<html>Bad gateway", 502),
        "hang up",
        Answer({"choices": []}),
        error(429, "Slow"),
    ]
    server.first("semantic", *faults)
    outcome = generate()
    assert outcome.code == 0
    assert outcome.side["this_run"]["requests"] == len(server.requests) == 9 + len(faults)
    assert outcome.side["stages"]["semantic"]["rejections"] == {}


def test_a_request_that_hangs_is_sent_again(generate, server):
    again = threading.Event()

    def script(request):
        if len(server.requests) == 1:
            again.wait(30)
        again.set()

    server.script = script
    outcome = generate("--timeout", 0.5)
    assert outcome.code == 0 and "no reply in time" in outcome.err


def test_a_server_that_keeps_failing_stops_the_run(generate, server):
    server.script = lambda request: error(503, "Overloaded")
    outcome = generate("-n", 5)
    assert outcome.code == 1 and "Overloaded" in outcome.err
    assert len(server.requests) == client.RETRIES + 1
    assert not Path("facts.json").exists()


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        (error(401, f"Incorrect API key provided: {KEY}", code="invalid_api_key"), "Check OPENAI_API_KEY"),
        (error(400, "API key not valid."), "Check OPENAI_API_KEY"),
        (error(404, "The model `m` does not exist.", code="model_not_found"), "Check --model: 'm'"),
        (error(400, "m is not a valid model ID"), "Check --model: 'm'"),
        (error(500, "model 'm' not found"), "Check --model: 'm'"),
        (Answer("Not Found", 404), "usually ends in /v1"),
        (Answer(f"<html>Welcome, {KEY}</html>"), "usually ends in /v1"),
    ],
)
def test_a_bad_key_model_or_address_fails_on_the_first_request(generate, server, answer, fix):
    server.script = lambda request: answer
    outcome = generate("-n", 20)
    assert (outcome.code, len(server.requests)) == (2, 1)
    assert fix in outcome.err and KEY not in outcome.err + outcome.out
    assert not Path("facts.json").exists()


def test_the_key_is_in_no_traceback_and_no_file(generate, server, tmp_path):
    server.script = lambda request: error(401, f"Incorrect API key provided: {KEY}")
    with pytest.raises(InputError) as raised:
        main(["--debug", "facts", "generate", "--backend", "openai", "--model", "m", "--out", "a.json"])
    assert KEY not in "".join(traceback.format_exception(raised.value))

    server.first("passage", completion(f"Your key is {KEY}"), error(429, f"Slow down, {KEY}"))
    outcome = generate()
    assert outcome.code == 0
    assert KEY not in outcome.out + outcome.err + "".join(path.read_text() for path in tmp_path.iterdir())


def test_a_server_that_is_not_running(generate, monkeypatch):
    with socket.socket() as closed:  # bound and not listening, so the port is ours and refuses
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/v1")
        outcome = generate()
    assert outcome.code == 2 and "cannot reach http://127.0.0.1:" in outcome.err
    assert "hunter2" not in outcome.err


@pytest.mark.parametrize(
    ("url", "key", "said"),
    [("", "", "set OPENAI_API_KEY"), ("127.0.0.1/v1", KEY, "not an address"), (None, "sk-“x”", "not ASCII")],
)
def test_a_bad_environment_builds_no_client(generate, server, monkeypatch, url, key, said):
    monkeypatch.setattr(client.openai, "AsyncOpenAI", lambda **_: pytest.fail("a client was built"))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url if url is None else url)
    monkeypatch.setenv("OPENAI_API_KEY", key)
    outcome = generate()
    assert outcome.code == 2 and said in outcome.err


def test_a_local_server_needs_no_key(generate, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert generate().code == 0


def test_the_timeout_is_a_deadline_for_a_reply_that_trickles(generate, server):
    server.first("passage", lambda request: Answer(completion(request.good()).body, padding=200))
    outcome = generate("--timeout", 1)
    assert outcome.code == 0 and "no reply in time" in outcome.err


CONTEXT = "This model's maximum context length is 2048 tokens"


@pytest.mark.parametrize(
    "complaint",
    [
        f"{CONTEXT}. However, you requested 4396 tokens (300 in the messages, 4096 in the completion).",
        f"{CONTEXT}. However, you requested 4096 output tokens and your prompt contains at least 1 input tokens",
        f"'max_tokens' or 'max_completion_tokens' is too large: 4096. {CONTEXT} and your request has 300",
        "max_tokens=4096 cannot be greater than max_model_len=2048.",
    ],
)
def test_a_limit_that_does_not_fit_the_context_is_lowered(generate, server, complaint):
    server.script = lambda request: error(400, complaint) if request.body["max_tokens"] > 1748 else None
    outcome = generate("-n", 3)
    assert (outcome.code, outcome.side["failed"], outcome.side["lowered_max_tokens"]) == (0, {}, 1024)
    assert outcome.side["parameters"] == {"json_schema max_tokens temperature seed": 27}
    assert len(server.requests) < 2 * 27  # not found out afresh for each


def test_a_prompt_that_leaves_no_room_lowers_no_other_limit(generate, server):
    full = error(400, f"{CONTEXT}. However, you requested 64 output tokens and your prompt contains 2047")
    server.first("passage", *[full] * 7)
    outcome = generate()
    assert (outcome.code, outcome.side["failed"]) == (0, {"0": "passage"})
    assert [request.body["max_tokens"] for request in server.requests[5:8]] == [128, 64, 4096]


DRAFT, FINAL = (json.dumps({"sentence": f"The {word} wording of it."}) for word in ("first", "last"))


def parsed(text):
    return parse_reply(Reply("", "", text, "stop", 1), {"sentence": "string"})


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{DRAFT}</think>{FINAL}",
        f"{DRAFT} No.</think>```json\n{FINAL}\n```\nHope this helps!",
        f"[THINK]{DRAFT}[/THINK]{FINAL}",
        f"<|channel|>analysis<|message|>{DRAFT}<|end|><|start|>assistant<|channel|>final<|message|>{FINAL}<|return|>",
        f"analysis{DRAFT}assistantfinal{FINAL}",
        f"{DRAFT} is poor. " * 80 + f"<answer>{FINAL}</answer>",
        f"{FINAL}<seed:think>Or {DRAFT}</seed:think>",
        f'{{"draft": {DRAFT}, {FINAL[1:]}',
    ],
)
def test_the_final_answer_is_taken_and_not_a_draft(text):
    assert parsed(text)["sentence"] == "The last wording of it."


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{DRAFT}",
        f"[THINK]{DRAFT}[/THINK]No JSON.",
        f"<|channel|>analysis<|message|>{DRAFT}<|end|>",
        f"{DRAFT} No. {FINAL[:20]}",
        f"{DRAFT} {{'sentence': 'b'}}",
        f"Try {DRAFT} That is poor. The last wording of it, in prose.",
        f"{FINAL} beats {DRAFT} by far",
    ],
)
def test_a_draft_does_not_stand_in_for_a_missing_answer(text):
    with pytest.raises(Rejected):
        parsed(text)


def test_reasoning_among_the_parts_of_a_reply_is_left_out(generate, server):
    parts = [{"type": "reasoning", "text": json.dumps({"passage": "Draft."})}]
    server.first("passage", lambda r: completion([{"type": "text", "text": json.dumps(r.good())}, *parts]))
    assert generate().side["stages"]["passage"]["rejections"] == {}


@pytest.mark.parametrize(
    "option",
    "-n --seed --words --paraphrases --probes --compositions --max-tokens --attempts --max-candidates "  # noqa: SIM905
    "--max-requests --concurrency --timeout --temperature".split(),
)
def test_absurd_values_are_refused_before_any_request(generate, server, option):
    assert [generate(option, value).code for value in (10**19, "nan")] == [2, 2]
    assert not server.requests


def test_completing_reads_a_spreadsheet_and_leaves_watched_facts_alone(generate, server):
    Path("in.csv").write_text(
        "body,input,target\nAna Voss dug a dam at Velmar.,Ana Voss dug a,dam\n,Two and two is,4\n"
    )
    sizes = ("--complete", "in.csv", "--column", "passage=body", "--probes", 0, "--paraphrases", 1)
    assert generate(sizes=sizes).code == 0
    assert [len(fact.paraphrases) for fact in load_facts("facts.json")] == [1, 0]
    assert len(server.requests) == 1


@pytest.mark.parametrize("reasoning", [{"reasoning_content": "{}"}, {}])
def test_a_format_under_which_the_answer_is_empty_is_dropped(generate, server, reasoning):
    server.script = lambda request: completion("", **reasoning) if "response_format" in request.body else None
    outcome = generate()
    assert (outcome.code, outcome.side["failed"]) == (0, {})
    assert outcome.side["parameters"]["max_tokens temperature seed"] == 9


def test_running_out_of_tokens_as_an_error_costs_one_reply(generate, server):
    server.first(
        "semantic", error(400, "Could not finish because max_tokens or model output limit was reached.")
    )
    outcome = generate()
    assert (outcome.code, outcome.side["stages"]["semantic"]["rejections"]) == (0, {"cut off": 1})
    assert outcome.side["parameters"] == {"json_schema max_tokens temperature seed": 10}


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: error(400, "the request exceeds the available context size"),
        lambda request: error(413, "Request too large for model on tokens per minute (TPM)"),
        lambda r: (
            error(400, "max_tokens is too large") if r.body["max_tokens"] > 99 else completion("", "length")
        ),
    ],
)
def test_what_a_better_server_cures_is_asked_again(generate, server, fault):
    server.script = lambda request: fault(request) if request.stage == "paraphrase" else None
    assert generate("--max-candidates", 1).code == 1
    server.script = lambda request: None
    server.requests.clear()
    assert generate("--max-candidates", 1).code == 0
    assert [request.stage for request in server.requests] == ["paraphrase"] * 2


@pytest.mark.parametrize("path", ["", "/chat/completions"])
def test_an_address_keeps_its_query_and_no_file_holds_it(generate, server, monkeypatch, tmp_path, path):
    query = "?api-version=2024-10-21&code=0123456789abcdefgh"
    server.path += query
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + path + query)
    server.first("judge", error(503, f"No upstream for {server.path}"))
    outcome = generate()
    assert outcome.code == 0
    assert "abcdefgh" not in outcome.err + "".join(file.read_text() for file in tmp_path.iterdir())
