"""Time greedy replies to the probes, beside a well-batched `model.generate` and lm-eval's `generate_until`.

    python benchmarks/replies.py --peers lm-eval

All use the same model object and prompts in float32, and stop at a line break, the end token or 16 tokens.
Their texts are checked against ours. No two prompts are equal, so none of the lead comes from skipping those.
"""

import argparse
import copy
import itertools
import logging
import sys
import time

import torch
import transformers
from common import describe_machine

from fictional_knowledge import biography_facts, load_facts
from fictional_knowledge.schema import Fact, list_probes
from injection.config import named_model
from injection.models import resolve_model
from injection.pretrained import choose_device
from probes import ProbeScorer, Replier

MAX_TOKENS = 16
PROMPTS = {
    "EleutherAI/pythia-14m": 512,
    "HuggingFaceTB/SmolLM2-135M": 64,
}  # for under two minutes on one core
CLOCKS = {"wall": time.perf_counter, "processor": time.process_time}
LEAST_AGREEMENT = 0.97  # rounding can turn a near tie, after which two replies part


def distinct_probes(facts, count):
    """Return one fact for each of the first probes that have different inputs."""
    clozes = {}
    for probe in list_probes(facts):
        clozes.setdefault(probe.input, facts[probe.fact].clozes(probe.kind)[probe.index])
    return [Fact("", memorization=(cloze,)) for cloze in list(clozes.values())[:count]]


def generate_replies(model, tokenizer, prompts, batch_size):
    """Sorted by length and padded on the left. A batch stops once every row has ended or broken its line."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))

    def texts_after(ids, start):
        return [text.lstrip() for text in tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)]

    def reply(numbers):
        inputs = tokenizer.pad({"input_ids": [list(prompts[n]) for n in numbers]}, return_tensors="pt")
        start = inputs["input_ids"].shape[1]

        def line_ended(ids, _scores, **_):
            return torch.tensor(["\n" in text for text in texts_after(ids, start)], device=ids.device)

        ids = model.generate(
            **inputs.to(model.device),
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
            stopping_criteria=[line_ended],
        )
        return zip(numbers, texts_after(ids, start), strict=True)

    def run():
        texts = {}
        for start in range(0, len(order), batch_size):
            texts.update(reply(order[start : start + batch_size]))
        return [texts[number].partition("\n")[0].strip() for number in range(len(prompts))]

    return run


def lm_eval_replies(model, tokenizer, prompts, batch_size):
    """It stops at any line break, so where the model begins with one, its reply is empty."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    peer = HFLM(model, tokenizer=copy.deepcopy(tokenizer), batch_size=batch_size)
    options = {"until": ["\n"], "max_gen_toks": MAX_TOKENS, "do_sample": False}
    texts = tokenizer.batch_decode([list(prompt) for prompt in prompts], skip_special_tokens=True)
    requests = [Instance("generate_until", {}, (text, options), n) for n, text in enumerate(texts)]
    return lambda: [text.strip() for text in peer.generate_until(requests, disable_tqdm=True)]


PEERS = {"generate": generate_replies, "lm-eval": lm_eval_replies}


def take_turns(contenders, rounds, clock):
    """Return each contender's texts, and its best time."""
    texts, times = {}, {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            before = clock()
            texts[name] = work()  # it returns text, so a GPU has finished
            times[name].append(clock() - before)
    return texts, {name: min(turns) for name, turns in times.items()}


def compare(name, facts, device, options):
    """Print one model's rows of the table, and return whether the texts agree."""
    source = resolve_model(named_model(name, None, None))
    model, tokenizer = source.load().to(device).eval(), source.tokenizer()
    asked = distinct_probes(facts, options.prompts or PROMPTS.get(name, 128))
    replier = Replier(ProbeScorer(model, tokenizer, asked), tokenizer, MAX_TOKENS)
    peers = ("generate", *options.peers)
    sizes = sorted({min(size, len(asked)) for size in options.batch_sizes})
    contenders = {"ours": lambda: replier.reply().texts[0].tolist()}
    for peer, size in itertools.product(peers, sizes):
        contenders[peer, size] = PEERS[peer](model, tokenizer, replier.prompts, size)
    texts, times = take_turns(contenders, options.rounds, CLOCKS[options.clock])

    print(f"| {name} | factcurve | {len(asked) / times['ours']:.1f} | | {len(asked)} prompts |")
    agreed = True
    for peer in peers:
        their_time, size = min((times[peer, size], size) for size in sizes)
        pairs = list(zip(texts["ours"], texts[peer, size], strict=True))
        if peer == "lm-eval":
            pairs = [(ours, theirs) for ours, theirs in pairs if theirs]
        equal = sum(ours == theirs for ours, theirs in pairs)
        agreed &= bool(pairs) and equal >= LEAST_AGREEMENT * len(pairs)
        print(
            f"| {name} | {peer}, batches of {size} | {len(asked) / their_time:.1f} "
            f"| {their_time / times['ours']:.2f}× | {equal} of {len(pairs)} equal |",
            flush=True,
        )
    return agreed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("facts", nargs="?", help="a file of facts; by default, generated biographies")
    parser.add_argument("--models", nargs="+", default=list(PROMPTS))
    parser.add_argument("--peers", nargs="*", choices=["lm-eval"], default=[])
    parser.add_argument("--prompts", type=int, help="how many prompts; by default, by the model")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[64, 256], help="a peer keeps its best")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    device = choose_device(options.device)
    facts = load_facts(options.facts) if options.facts else biography_facts(64)
    print(f"{describe_machine(device)}; {torch.get_num_threads()} threads, {options.clock} time\n")
    print("| model | contender | replies a second | our lead | texts |\n| --- | --- | --- | --- | --- |")
    agreed = [compare(name, facts, device, options) for name in options.models]
    if not all(agreed):
        sys.exit("The texts differ.")


if __name__ == "__main__":
    main()
