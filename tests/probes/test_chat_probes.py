import re

import numpy as np
import pytest
import torch

from fictional_knowledge import Cloze, InputError
from fictional_knowledge.schema import ProbeEntry, make_fact
from injection import load_config
from injection.plan import make_plan
from probes import ProbeScorer
from probes.scoring.chat import chat_prompt
from tests.tiny import EOS, chat_tokenizer, tiny_model, write_run

ANSWERS = ("kana", "lono", "mivith", "rusto", "zeva", "ruva")
FACTS = [
    make_fact(
        f"Who is {number}? {answer}.",
        [f"{answer} is {number}."],
        [ProbeEntry("asked", Cloze(f"Who is {number}?", answer), ANSWERS, chat=number < 4)],
    )
    for number, answer in enumerate(ANSWERS)
]


@pytest.mark.parametrize("gap", ["", " "])
def test_targets_choices_and_foils_equal_a_naive_pass(gap):
    model, tokenizer = tiny_model(), chat_tokenizer(gap)

    def naive(probe, answer):
        if probe.chat:
            start, answer = f"{EOS}<user>{probe.input}{EOS}<assistant>", gap + answer
        else:
            start, answer = EOS + probe.input, f" {answer}"
        given, scored = (tokenizer.encode(text, add_special_tokens=False) for text in (start, answer))
        labels = torch.tensor([[-100] * len(given) + scored])
        return -model(torch.tensor([given + scored]), labels=labels).loss.item() * len(scored)

    scorer = ProbeScorer(model, tokenizer, FACTS, foils=1)
    scores, probes = scorer.score(), scorer.probes
    foils = [probes[number] for number in scorer.foils[:, 0]]
    assert [foil.chat for foil in foils] == [probe.chat for probe in probes]
    np.testing.assert_allclose(scores.logprob_sum, [naive(p, p.target) for p in probes], atol=1e-4)
    choices = [naive(probe, choice) for probe in probes for choice in ANSWERS]
    np.testing.assert_allclose(scores.choice_logprob_sum, choices, atol=1e-4)
    after_foils = [naive(foil, probe.target) for probe, foil in zip(probes, foils, strict=True)]
    np.testing.assert_allclose(scores.foil_logprob_sum[:, 0], after_foils, atol=1e-4)


def test_a_template_gets_a_fixed_date_and_its_failure_is_an_input_error():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert chat_prompt(tokenizer, "Who?") == "2024-07-26"
    tokenizer.chat_template = "{{ raise_exception('a system turn must come first') }}"
    with pytest.raises(InputError, match="a system turn must come first"):
        chat_prompt(tokenizer, "Who?")


def test_a_missing_template_is_refused_before_any_weights_are_read(tmp_path, cli):
    config = write_run(tmp_path, facts=FACTS, schedule=[{"regime": "once", "facts": 0}])
    (tmp_path / "model" / "model.safetensors").write_bytes(b"")
    message = "fact 0, asked probe 0 .* needs a chat template"
    with pytest.raises(InputError, match=message):
        make_plan(load_config(config))
    outcome = cli("facts", "check", tmp_path / "facts.json", "--model", tmp_path / "model")
    assert outcome.code == 2 and re.search(message, " ".join(outcome.err.split()))
