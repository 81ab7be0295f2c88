"""One small experiment for the tests of every trainer, and a naive account of the rows that it must train on."""

import numpy as np
import torch

from injection import Splicer
from probes import read_log
from probes.log.store import StoredLog
from tests.tiny import tiny_facts, tiny_tokenizer

STEPS, BATCH, LENGTH = 6, 4, 48
REPLIES = {"every": 4, "max_tokens": 3}
SCHEDULE = [
    {"regime": "paraphrase", "facts": "0-2", "every": 4, "times": 2},  # row 2 is in the second micro-batch
    {"regime": "once", "facts": 3, "start": 3},
    {"regime": "control", "facts": "4-5"},
]
SHOWN = {
    0: [(0, 0), (1, 0), (2, 0)],
    3: [(3, 0)],
    4: [(0, 1), (1, 1), (2, 1)],
}  # step: (fact, wording) by row


def make_splicer(schedule=SCHEDULE, batch_size=BATCH):
    return Splicer(tiny_facts(), tiny_tokenizer(), schedule, batch_size=batch_size, seq_len=LENGTH)


def background(rows):
    return torch.randint(1, 320, (rows, LENGTH), generator=torch.Generator().manual_seed(0))


def passage_ids(fact, wording=0):
    facts, tokenizer = tiny_facts(), tiny_tokenizer()
    return [
        *tokenizer.encode([facts[fact].passage, *facts[fact].paraphrases][wording]),
        tokenizer.eos_token_id,
    ]


def spliced_by_hand(batches):
    batches = [batch.tolist() for batch in batches]
    for step, shown in SHOWN.items():
        for row, (fact, wording) in enumerate(shown):
            batches[step][row] = (passage_ids(fact, wording) + batches[step][row])[:LENGTH]
    return torch.tensor(batches)


def read(path, name):
    with StoredLog(path) as log:
        return log.read(name)


def assert_same_log(one, other):
    with StoredLog(one) as a, StoredLog(other) as b:
        assert a.status == b.status == "finished" and a.growing_names() == b.growing_names()
        for name in a.growing_names():
            np.testing.assert_array_equal(a.read(name), b.read(name), name)


@torch.no_grad()
def assert_greedy_replies(path, logits_of):
    """The last replies are those of plain greedy decoding, a probe and a token at a time."""
    log, tokenizer = read_log(path), tiny_tokenizer()
    assert log.replies.steps.tolist() == [0, 4, STEPS]
    expected = []
    for probe in log.probes:
        prompt, reply = tokenizer.encode(probe.input), []
        for _ in range(REPLIES["max_tokens"]):
            token = int(logits_of(torch.tensor([prompt + reply]))[0, -1].argmax())
            if token == tokenizer.eos_token_id:
                break
            reply.append(token)
        first_line = tokenizer.decode(reply).lstrip().partition("\n")[0]
        expected.append(first_line.rstrip())
    assert log.replies.texts[-1].tolist() == expected
    assert any(expected)


def assert_analysed(cli, path):
    assert read(path, "injections/step").tolist() == [step for step, shown in SHOWN.items() for _ in shown]
    groups = cli("analyze", path, "--window", 1, "--resamples", 200, "--json").json["groups"]
    gains = {g["regime"]: g["effectivity"] for g in groups if g["kind"] == "memorization"}
    log = read_log(path)
    shown_once = log.logprob[:, [probe.fact == 3 and probe.kind == "memorization" for probe in log.probes]]
    np.testing.assert_allclose(gains["once"], (shown_once[4] - shown_once[3]).mean(), atol=1e-6)
