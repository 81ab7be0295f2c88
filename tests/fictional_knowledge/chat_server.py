"""A chat server on loopback. By default it plays a model that keeps every rule; a script adds faults."""

import json
import random
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
STAGES = {
    "You write": "passage",
    "Reword": "semantic",
    "Join": "composition",
    "Judge": "judge",
    "Retell": "paraphrase",
}
NOUNS = "charter bell garden archive tower ferry library mill orchard bridge".split()  # noqa: SIM905


@dataclass
class Answer:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    padding: int = 0  # spaces sent first, 20 each second, as a gateway sends them to keep a connection open


def completion(content, finish="stop", **message):
    content = json.dumps(content) if isinstance(content, dict) else content
    choice = {
        "index": 0,
        "finish_reason": finish,
        "message": {"role": "assistant", "content": content, **message},
    }
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return Answer(
        {"id": "1", "object": "chat.completion", "model": "m-2026", "choices": [choice], "usage": usage}
    )


def error(status, message, headers=None, **labels):
    return Answer({"error": {"message": message, **labels}}, status, headers or {})


@dataclass
class Request:
    body: dict
    authorization: str

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]

    @property
    def stage(self):
        return next(stage for start, stage in STAGES.items() if self.prompt.startswith(start))

    @property
    def is_retry(self):
        return "An earlier reply was rejected" in self.prompt

    def value(self, label):
        return re.findall(rf"^{label}:\s(.*)", self.prompt, re.M)[-1]

    @property
    def subject(self):
        return re.search(r"called (\w+)\.", self.prompt)[1]

    def good(self):
        """What a model that keeps every rule would say."""
        if self.stage == "passage":
            names = [self.subject, *re.findall(r"^- (.+) \(an? \w+\)$", self.prompt, re.M)]
            links = zip(NOUNS, names, names[1:], strict=False)
            return {
                "passage": " ".join(
                    f"The {noun} of {head} was paid for by {name}." for noun, head, name in links
                )
            }
        if self.stage == "judge":
            return {"reason": "fine", "supported": True, "needs_two_sentences": True, "stands_alone": True}
        if self.stage == "paraphrase":
            words = re.findall(r"\w+", self.value("Passage").lower())
            random.Random(self.prompt).shuffle(words)
            targets = re.findall(r"^- (.+)", self.prompt, re.M)
            return {"paraphrase": " ".join(["So", *words[len(targets) :], " and ".join(targets), "remain."])}
        target = self.value("Ending")
        source = self.value("Sentence" if self.stage == "semantic" else "First")
        source += "" if self.stage == "semantic" else f" item{self.body.get('seed', len(self.prompt))}"
        words = [word for word in re.findall(r"[^\W_]+", source) if target.lower() not in word.lower()]
        words = [word for word in words if word.lower() not in re.findall(r"\w+", target.lower())]
        return {"sentence": f"When asked about {' or '.join(reversed(words))}, people soon mention {target}."}


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.path = "/v1/chat/completions"
        self.requests = []
        self.script = lambda request: None  # returns an Answer, "hang up", or None for the good reply
        self.lock = threading.Lock()
        self.in_flight = self.most_in_flight = 0

    def first(self, stage, *answers):
        """Give these answers to the first requests of a stage."""
        queue = list(answers)
        self.script = lambda request: queue.pop(0) if queue and request.stage == stage else None

    def of(self, stage):
        return [request for request in self.requests if request.stage == stage]


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(body, self.headers["Authorization"])
        with server.lock:
            server.requests.append(request)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        answer = server.script(request) if self.path == server.path else Answer("Not Found", 404)
        answer = answer or completion(request.good())
        with server.lock:
            server.in_flight -= 1
        if answer == "hang up":
            return
        if callable(answer):
            answer = answer(request)
        data = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        with suppress(OSError):  # the client may have timed out or been killed
            self.send_response(answer.status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data) + answer.padding,
                **answer.headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            for _ in range(answer.padding):
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    """Start a server, and point the client's environment at it alone."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("fictional_knowledge.llm.client.FIRST_DELAY", 0.001)
        # The server speaks plain HTTP, and reading the certificates would take a third of each test.
        monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_, **__: None)
        try:
            yield server
        finally:
            server.shutdown()
