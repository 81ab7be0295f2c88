import pytest
import torch

from factcurve.model_check import OpenBook
from fictional_knowledge import Cloze, save_facts
from fictional_knowledge.schema import ProbeEntry, make_fact
from tests.tiny import tiny_model, tiny_tokenizer

TOWNS = ("kana", "lono", "mivo", "rusta")


def test_a_kind_is_named_if_the_passage_does_not_help(tmp_path, cli):
    """The model learns to answer "The code is #" from the passage before it, and nothing about "Who"."""
    model, tokenizer = tiny_model(), tiny_tokenizer()
    texts = [torch.tensor([tokenizer.encode(f"It is {town}.\nThe code is #{town}.")]) for town in TOWNS]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        sum(model(ids, labels=ids).loss for ids in texts).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    def fact(passage, town):
        probes = [
            ProbeEntry("code", Cloze("The code is #", town), TOWNS),
            ProbeEntry("who", Cloze("Who", "17")),
        ]
        return make_fact(passage, (), probes)

    left_out = [fact("", "kana"), fact("kana " * 300, "kana")]  # no passage, and one too long
    save_facts([*left_out, *(fact(f"It is {town}.", town) for town in TOWNS)], tmp_path / "facts.json")
    command = ("facts", "check", tmp_path / "facts.json", "--model", tmp_path / "model")
    named = [row for row in cli(*command, "--json").json if row["problem"] == "model cannot answer this kind"]
    assert [(row["fact"], row["kind"]) for row in named] == [(2, "who")]
    assert "code 4 25% 100% 25% who 4 0% 0% 0%" in " ".join(cli(*command).out.split())


@pytest.mark.parametrize(
    ("probes", "share", "chance", "answerable"),
    [
        (16, 0.44, 0.25, False),  # it may be luck
        (16, 0.5, 0.25, True),
        (10_000, 0.3, 0.25, False),  # no luck, but little
        (1, 1, 0.5, True),
        (100, 0.05, 0, False),
        (100, 0.2, 0, True),
    ],
)
def test_a_kind_is_answerable_if_it_is_clearly_above_chance(probes, share, chance, answerable):
    assert OpenBook("kind", probes, 0, share, chance).answerable == answerable
