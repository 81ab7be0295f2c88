"""A working folder for the manual: tiny models under the real hub names, small recipes, and made-up files."""

import gzip
import json
import pickle
import random
import re
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from tokenizers import ByteLevelBPETokenizer

from factcurve.studies.examples import Example
from factcurve.studies.forecast.seq2seq import encode_pairs
from factcurve_core.settings import read_settings
from fictional_knowledge import biography_facts, save_facts, template_facts
from injection.schedule import parse_fact_numbers
from tests.tiny import EOS, tiny_model, words

ROOT = Path(__file__).parents[2]
FACTS = template_facts(130)
VOCABULARY = 2000
RUN_STEPS = 16
SMALL_RECIPES = {  # those that keep their own clock
    "doses.yaml": [
        *(f"schedule.{arm}.facts={2 * arm}-{2 * arm + 1}" for arm in range(5)),
        "corpus={path: text.txt, repeat: true}",
        "probe={every: 44, facts: scheduled, around_injections: false}",
        "train.batch_size=4",
        "train.seq_len=64",
        "train.warm_moments=1",
    ],
    "rehearsal.yaml": [
        *(f"schedule.{arm}.facts={2 * arm}-{2 * arm + 1}" for arm in range(4)),
        *(f"schedule.{arm}.within=[0,35]" for arm in range(3)),
        "train={steps: 36, batch_size: 4, seq_len: 64, lr: 1.0e-2, warm_moments: 1}",
    ],
    "relearn.yaml": [
        *(f"schedule.{arm}.facts={2 * arm}-{2 * arm + 1}" for arm in range(4)),
        "corpus={path: text.txt, repeat: true}",
        "train.batch_size=2",
        "train.warm_moments=1",
    ],
    "chat.yaml": [
        *(f"schedule.{arm}.facts={2 * arm}-{2 * arm + 1}" for arm in range(3)),
        "corpus.repeat=true",
        "probe.facts=scheduled",
        "train.batch_size=2",
        "train.seq_len=128",
    ],
    "chat-tune.yaml": [],
    "memorize.yaml": [
        "stages=[{data: {source: key-value, count: 4}, epochs: 1}, {data: {source: facts, count: 4}, epochs: 1}]",
        "methods.1.stages.2.data={source: dates, count: 4, held_out: 4}",
        "methods.12.stages.1.epochs=1",
        "mixing.words=3",
    ],
    "forgetting.yaml": [
        "held_out={domain_tokens: 128, pretraining_tokens: 128}",
        "grid.tokens=[128, 256]",
        "search={max_epochs: 2}",
        "train.lr=3e-3",
        "train.warmup_steps=0",
    ],
    "forecast.yaml": [
        "upstream.skip=10",
        "errors.limit=10",
        "fix={lr: 0.3, steps: 4}",
        "forecasters.steps=2",
        "replay={every: 2, single: 1, stream: 2}",
    ],
    "select.yaml": [
        "evaluate.seq_len=32",
        "evaluate.sweep.budgets=[0.2]",
        "evaluate.epochs=0.1",
        "evaluate.max_tokens=256",
    ],
    "background-select.yaml": ["budget=0.5"],
}


def find_page(name):
    """Return the manual's one page of this name, in whichever folder of docs/ it is."""
    (page,) = (ROOT / "docs").rglob(name)
    return page


def blocks(page):
    """Return a page's fenced blocks as (language, text)."""
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def fill_hub_cache(cache):
    """Lay the models out as downloads are, so that the names and revisions in the manual load offline."""
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(
        [f.passage for f in (*FACTS, *biography_facts(80, 1))],
        VOCABULARY,
        special_tokens=[EOS],
        show_progress=False,
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trainer._tokenizer, eos_token=EOS, pad_token=EOS
    )
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024, "initializer_range": 0.02}
    models = {
        f"EleutherAI/pythia-{size}": tiny_model(hidden_size=width, num_hidden_layers=1, **sizes)
        for size, width in (("14m", 16), ("31m", 32), ("70m", 48))
    }
    models["HuggingFaceTB/SmolLM2-135M-Instruct"] = models["EleutherAI/pythia-14m"]
    encoder = transformers.BertConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, **sizes
    )
    models["sentence-transformers/all-MiniLM-L6-v2"] = transformers.BertModel(encoder)
    models["google/flan-t5-small"] = _answering_model(tokenizer)
    for name, model in models.items():
        folder, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
        model.save_pretrained(folder / "snapshots" / commit)
        tokenizer.save_pretrained(folder / "snapshots" / commit)
        (folder / "refs").mkdir()
        for revision in ("main", "step3000"):
            (folder / "refs" / revision).write_text(commit)


def _questions(count):
    rng = random.Random(0)
    return [Example(words(rng, 3, 4), rng.choice(["the", "of", "and", "in"])) for _ in range(count)]


def _answering_model(tokenizer):
    """An encoder-decoder that has learnt all but the first ten questions."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=VOCABULARY, eos_token_id=0, decoder_start_token_id=1, **sizes)
    model, spans = (
        transformers.T5ForConditionalGeneration(config),
        encode_pairs(tokenizer, _questions(22)[10:]),
    )
    prompts = tokenizer.pad(
        {"input_ids": [list(span.ids[: span.start]) for span in spans]}, return_tensors="pt"
    )
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(span.target) for span in spans], True, -100)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        model(**prompts, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def small_run(config):
    """The same arms with two facts each, on a shorter clock."""
    spacings = sorted({arm["every"] for arm in config["schedule"] if "every" in arm})
    for number, arm in enumerate(config["schedule"]):
        arm["facts"] = parse_fact_numbers(arm["facts"])[:2]
        arm |= {} if arm["regime"] == "control" else {"start": number, "stagger": 0}
        arm |= (
            {"every": 2 + spacings.index(arm["every"]), "times": min(arm["times"], 3)}
            if "every" in arm
            else {}
        )
    config["train"] |= {"steps": RUN_STEPS, "batch_size": 4, "seq_len": 256, "lr": 1e-2, "warm_moments": 1}
    config["corpus"].pop("start_row", None)
    return config | {"analysis": {"window": 2}, "probe": {"facts": "scheduled"}, "assign_block": 1}


def write_recipes(folder):
    folder.mkdir()
    for recipe in (path for path in (ROOT / "data").iterdir() if path.is_file()):
        if recipe.suffix == ".gz":
            shutil.copy(recipe, folder)
            continue
        content = recipe.read_text(encoding="utf-8")
        if recipe.name in SMALL_RECIPES:
            content = yaml.safe_dump(read_settings(recipe, SMALL_RECIPES[recipe.name]))
        elif recipe.suffix == ".yaml" and not recipe.name.startswith("olmo"):
            content = yaml.safe_dump(small_run(read_settings(recipe)))
        (folder / recipe.name).write_text(content, encoding="utf-8")


def write_files(folder):
    """The files that the manual expects a reader to have."""
    rng = random.Random(0)
    for name in ("dolma", "kaist-ai/fictional-knowledge"):
        (folder / name).mkdir(parents=True)
    for name in ("facts", "fictional_knowledge", "fictional_knowledge_paraphrased_all"):
        save_facts(FACTS[:32] if name == "facts" else FACTS, folder / f"{name}.json")
    save_facts(FACTS[:1], folder / "kaist-ai/fictional-knowledge/train.json")
    for name in ("text", "wikitext2_valid", "wikitext2_test"):
        (folder / f"{name}.txt").write_text("".join(words(rng, 40, 50) + "\n" for _ in range(300)))
    lines = "".join(json.dumps({"text": words(rng, 60, 80)}) + "\n" for _ in range(4))
    for name in ("c4-sample.01", "dolma/part"):
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(lines.encode()))
    pairs = [{"question": e.prompt, "answer": e.answer} for e in _questions(75)]
    (folder / "webquestions_train.json").write_text(json.dumps(pairs[:22]))
    (folder / "entity_questions_P36.json").write_text(json.dumps(pairs))
    (folder / "my-passages.txt").write_text(FACTS[0].passage)
    example = yaml.safe_load(blocks(find_page("config.md"))[0][1])
    (folder / "run.yaml").write_text(yaml.safe_dump(small_run(example)))
    _write_released_logs(folder)


def _write_released_logs(folder):
    losses = np.random.default_rng(0).uniform(1, 9, (8, 130, 5)).round(3)
    rows = [{"step": step, "mem_target": loss.tolist()} for step, loss in enumerate(losses)]
    (folder / "results.json").write_text(json.dumps(rows))
    (folder / "ppl_logs").mkdir()
    names = [f"mem-{fact}-{index}" for fact in range(130) for index in range(5)]
    for step, loss in enumerate(losses):
        batch = {"metadata": names} | dict.fromkeys(("target", "first", "full"), loss.ravel().tolist())
        (folder / f"ppl_logs/{step}-0.pkl").write_bytes(pickle.dumps([batch]))
