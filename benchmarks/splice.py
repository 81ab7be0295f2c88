"""The memory and time of `factcurve splice` on a sequential corpus, beside a plain copy of the same file.

    python benchmarks/splice.py [--megabytes 100 1000] [--folder DIR]

Each size runs in a fresh process. The copy and the splice both wait for the disk, and both read a cached file.
It needs twice the largest size of free space, and removes all that it writes.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

BATCH_SIZE, SEQ_LEN, VOCABULARY, ROUNDS = 64, 2048, 50_304, 2
STEP_BYTES = BATCH_SIZE * SEQ_LEN * 2


def write_inputs(folder: Path, steps: int) -> None:
    """Write a model without weights, 64 facts, a corpus of random ids and a config that shows 48 facts 10 times."""
    import tokenizers
    import transformers

    from fictional_knowledge import save_facts
    from fictional_knowledge.biography import biography_facts

    facts = biography_facts(64, 0)
    save_facts(facts, folder / "facts.json")
    trainer = tokenizers.ByteLevelBPETokenizer()
    texts = [fact.passage for fact in facts]
    trainer.train_from_iterator(texts, 1000, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trainer._tokenizer, eos_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(folder / "model")
    transformers.GPTNeoXConfig(vocab_size=VOCABULARY, num_hidden_layers=2).save_pretrained(folder / "model")
    generator = np.random.default_rng(0)
    with open(folder / "corpus.npy", "wb") as file:
        for _ in range(steps):
            file.write(generator.integers(VOCABULARY, size=BATCH_SIZE * SEQ_LEN, dtype="<u2").data)
    config = {
        "out": "unused",
        "model": {"name": "model"},
        "facts": {"path": "facts.json"},
        "corpus": {"path": "corpus.npy", "order": "sequential"},
        "train": {"steps": steps, "batch_size": BATCH_SIZE, "seq_len": SEQ_LEN, "lr": 0},
        "schedule": [{"regime": "duplicate", "facts": "0-47", "times": 10, "within": [0, steps - 1]}],
    }
    (folder / "run.yaml").write_text(json.dumps(config))


def measure(folder: Path, megabytes: int) -> dict[str, float]:
    started = time.perf_counter()
    from factcurve_core.files import flush_to_disk
    from injection import load_config
    from injection.plan import make_plan
    from injection.splicing.order import ReadingOrder
    from injection.splicing.splice import write_rows

    imports = time.perf_counter() - started
    write_inputs(folder, max(10, megabytes * 10**6 // STEP_BYTES))
    flush_to_disk(folder / "corpus.npy")
    started = time.perf_counter()
    plan = make_plan(load_config(folder / "run.yaml"), size_model=False)
    checks = time.perf_counter() - started

    copies, splices = [], []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        flush_to_disk(shutil.copyfile(folder / "corpus.npy", folder / "copy"))
        copies.append(time.perf_counter() - started)
        (folder / "copy").unlink()
        started = time.perf_counter()
        write_rows(plan, folder / "out", ReadingOrder("sequential"))
        splices.append(time.perf_counter() - started)
        shutil.rmtree(folder / "out")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "tokens, MB": megabytes,
        "peak memory, MB": peak / 1e6,
        "copy, s": min(copies),
        "writing, s": min(splices),
        "writing / copy": min(splices) / min(copies),
        "imports, s": imports,
        "checks, s": checks,
        "all / copy": (imports + checks + min(splices)) / min(copies),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the temporary folder")
    arguments = parser.parse_args()
    rows = []
    for megabytes in arguments.megabytes:
        with (
            tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            rows.append(process.submit(measure, Path(folder), megabytes).result())
    print("| " + " | ".join(rows[0]) + " |")
    print("| --- " * len(rows[0]) + "|")
    for row in rows:
        cells = [f"{value:.0f}" if value >= 100 else f"{value:.2f}" for value in row.values()]
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
