"""Time one pass over the probes, over the same with foils, and over questions with choices, beside our peers.

    python benchmarks/scoring.py FACTS.json --bear BEAR_FOLDER --peers lm-eval lm-pub-quiz

All use the same model object, probes and dtype, and their scores and answers are checked against ours.
`--model olmo-1b-random` builds an OLMo-1B-shaped random model, for a GPU.
"""

import argparse
import copy
import json
import logging
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import best_times, describe_machine, seconds

from fictional_knowledge import Cloze, Fact, load_facts
from injection.config import named_model
from injection.models import resolve_model
from injection.pretrained import choose_device
from probes import ProbeScorer
from probes.scoring import kernels

TURN_SECONDS = 20  # a contender takes up to five turns, until it has had this long, and keeps its best
TOLERANCE = 0.02  # on a span's summed log probability, in float32
PARTS = {  # of a pass, by words in the names of torch's operators
    "matrix products": ("linear", "mm"),
    "attention": ("attention",),
    "softmax and rank": ("exp2", "::sum", "::gt"),
    "activation": ("gelu", "silu"),
}
make_scorer = partial(ProbeScorer, joint="space")  # the peers put one space before every answer


def bear_facts(folder, questions):
    """The first questions of each relation whose first template ends in the answer, one fact each."""
    facts = []
    for name, relation in json.loads((folder / "metadata_relations.json").read_text("utf-8")).items():
        template, choices = relation["templates"][0], tuple(relation["answer_space_labels"])
        if template.endswith(" [Y].") and (file := folder / f"{name}.jsonl").exists():
            for row in map(json.loads, file.read_text("utf-8").splitlines()[:questions]):
                start = template.removesuffix(" [Y].").replace("[X]", row["sub_label"])
                cloze = Cloze(start, choices[row["answer_idx"]])
                facts.append(Fact("", other_kinds={name: (cloze,)}, choices={name: {0: choices}}))
    return facts


def lm_eval_scores(model, tokenizer, probes, batch_size):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    peer = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    pairs = [(p.input, f" {answer}") for p in probes for answer in p.choices or [p.target]]
    requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
    return lambda: [logprob for logprob, _ in peer.loglikelihood(requests, disable_tqdm=True)]


def lm_pub_quiz_scores(model, tokenizer, probes, batch_size):
    from lm_pub_quiz import Evaluator

    options = {"tokenizer": copy.deepcopy(tokenizer), "conditional_score": True, "capitalize": False}
    peer = Evaluator.from_model(model, model_type="CLM", device=model.device, **options)
    score = partial(peer.score_answers, reduction="sum", batch_size=batch_size)
    return lambda: [value for p in probes for value in score(template=f"{p.input} [Y]", answers=p.choices)]


def minicons_scores(model, tokenizer, probes, batch_size):
    from minicons.scorer import IncrementalLMScorer

    tokenizer.pad_token = tokenizer.eos_token  # or minicons would resize the model's embeddings
    peer = IncrementalLMScorer(model, str(model.device), tokenizer=tokenizer)
    batches = [probes[start : start + batch_size] for start in range(0, len(probes), batch_size)]

    def score(batch):
        inputs, targets = [p.input for p in batch], [p.target for p in batch]
        return peer.conditional_score(inputs, targets, reduction=lambda logprobs: logprobs.sum().item())

    return lambda: [value for batch in batches for value in score(batch)]


def authors_scores(model, spans):
    """Batches of two, and a full pass each for the first target token, the target and the sentence."""

    @torch.no_grad()
    def score(pair):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(s.ids) for s in pair], batch_first=True).to(
            model.device
        )
        places = torch.arange(1, ids.shape[1], device=ids.device)
        start, end = torch.tensor([[s.start, len(s.ids)] for s in pair], device=ids.device).T[..., None]
        sums = []
        for counted in (places == start, (places >= start) & (places < end), places < end):
            logits = model(ids, use_cache=False).logits[:, :-1].float().flatten(0, 1)
            losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
            sums.append(-(losses.view_as(counted) * counted).sum(1))
        return sums[1].tolist()

    return lambda: [value for start in range(0, len(spans), 2) for value in score(spans[start : start + 2])]


PEERS = {"lm-eval": lm_eval_scores, "lm-pub-quiz": lm_pub_quiz_scores, "minicons": minicons_scores}


def with_best_batch_size(name, model, tokenizer, probes):
    """Choose on a sample: a full pass at each size would take many times as long as the benchmark."""
    make = partial(PEERS[name], model, tokenizer)
    sample = probes[:: max(1, sum(len(p.choices) or 1 for p in probes) // 128)]
    times = best_times({size: make(sample, size) for size in (2, 4, 8, 16, 32, 64)}, 2)
    print(
        f"  {name} on a sample, by batch size:", {k: round(v, 2) for k, v in times.items()}, file=sys.stderr
    )
    size = min(times, key=times.get)
    return f"{name}, batch {size}", make(probes, size)


def matmul_rate(model):
    size = 2048 if model.device.type == "cpu" else 8192
    square = torch.randn(size, size, device=model.device, dtype=model.dtype)
    times = best_times(
        {"torch": lambda: square @ square.T, "ours": lambda: kernels.linear(square, square)}, 6
    )
    return 2 * size**3 / min(times.values())


def necessary_flops(scorer):
    """The linear layers on each distinct prefix, and the head on each one that predicts a scored token."""
    head, spans = (
        scorer.model.get_output_embeddings(),
        [*scorer.spans, *scorer.texts.choices, *scorer.texts.foils],
    )
    layers = [m for m in scorer.model.modules() if isinstance(m, torch.nn.Linear) and m is not head]
    fed = {span.ids[:end] for span in spans for end in range(1, len(span.ids))}
    read = {span.ids[:end] for span in spans for end in range(span.start, len(span.ids))}
    return 2 * (sum(m.weight.numel() for m in layers) * len(fed) + head.weight.numel() * len(read))


def profile(scorer):
    with torch.profiler.profile() as profiler:
        scorer.score()
    shares = Counter(dict.fromkeys(PARTS, 0))
    for event in profiler.key_averages():
        part = next((name for name, words in PARTS.items() if any(w in event.key for w in words)), "the rest")
        shares[part] += event.self_cpu_time_total
    return ", ".join(f"{part} {time / shares.total():.0%}" for part, time in shares.items())


def compare(title, scorers, peers, rate):
    """Print the times of our `scorers` and of `peers`, each a pass and the scores that it should give."""
    passes = {label: scorer.score for label, scorer in scorers.items()} | {k: v[0] for k, v in peers.items()}
    times, results = {label: [] for label in passes}, {}
    for _ in range(5):
        for label, turns in times.items():
            if sum(turns) < TURN_SECONDS:
                turns.append(seconds(lambda label=label: results.update({label: passes[label]()})))
    our_time = min(times["ours"])
    differences = {label: np.abs(expected - results[label]).max() for label, (_, expected) in peers.items()}
    print(f"\n{title:28}{'seconds':>9}{'× ours':>9}{'largest difference':>20}   turns")
    for label, turns in times.items():
        difference = f"{differences[label]:.4f}" if label in peers else ""
        each = ", ".join(f"{turn:.2f}" for turn in turns)
        print(f"{label:28}{min(turns):9.2f}{min(turns) / our_time:9.2f}{difference:>20}   {each}")
    for label, scorer in scorers.items():
        flops = necessary_flops(scorer)
        shares = f"; {profile(scorer)}" if scorer.model.device.type == "cpu" else ""
        print(f"{label}: the limit is {flops / rate:.2f} s, for {flops / 1e9:.0f} GFLOP{shares}")
    return results, np.max([0, *differences.values()])


def compare_probes(model, tokenizer, facts, names, rate):
    scorer = make_scorer(model, tokenizer, facts)
    passes = dict(
        with_best_batch_size(n, model, tokenizer, scorer.probes)
        for n in ("lm-eval", "minicons")
        if n in names
    )
    if "authors" in names:
        passes["authors' protocol"] = authors_scores(model, scorer.spans)
    scorers = {"ours": scorer, "ours, with one foil each": make_scorer(model, tokenizer, facts, foils=1)}
    ours = scorer.score().logprob_sum
    peers = {label: (one_pass, ours) for label, one_pass in passes.items()}
    return compare(f"{len(scorer.probes):,} probes", scorers, peers, rate)[1]


def compare_choices(model, tokenizer, facts, names, rate):
    scorer, peers = make_scorer(model, tokenizer, facts), {}
    # lm-pub-quiz always puts a start token in front.
    for name, start_token in {"lm-eval": None, "lm-pub-quiz": True}.items():
        if name in names:
            label, one_pass = with_best_batch_size(name, model, tokenizer, scorer.probes)
            ours = make_scorer(model, tokenizer, facts, start_token=start_token).score()
            peers[label] = one_pass, ours.choice_logprob_sum
    title = f"{len(facts)} questions, {len(scorer.texts.choices):,} choices"
    results, difference = compare(title, {"ours": scorer}, peers, rate)
    for label in (label for label in peers if label.startswith("lm-eval")):
        by_question = np.split(np.array(results[label]), scorer.choices.offsets[1:-1])
        theirs = np.array(
            [p.choices[s.argmax()] == p.target for p, s in zip(scorer.probes, by_question, strict=True)]
        )
        # From the plain sums: our own accuracy differs where one choice begins with another.
        ours = scorer.choices.accuracy(results["ours"].choice_logprob_sum)
        print(
            f"accuracy: ours {ours.mean():.4f}, lm-eval's {theirs.mean():.4f}; {sum(ours != theirs)} questions differ"
        )
    return difference


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("facts", nargs="?")
    parser.add_argument("--bear", type=Path, help="a folder of BEAR's relations, for questions with choices")
    parser.add_argument("--questions", type=int, default=30, help="from each of those relations")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--tokenizer")
    parser.add_argument("--first", type=int, help="use only the first N facts")
    parser.add_argument("--peers", nargs="*", default=[*PEERS, "authors"], choices=[*PEERS, "authors"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)

    source, device = named_model(args.model, tokenizer=args.tokenizer), choose_device(args.device)
    if args.model == "olmo-1b-random":
        shape = {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 16,
        }
        model = transformers.OlmoForCausalLM(transformers.OlmoConfig(**shape, tie_word_embeddings=True))
    else:
        model = resolve_model(source).load()
    model, tokenizer = model.to(device, getattr(torch, args.dtype)).eval(), resolve_model(source).tokenizer()
    rate, differences = matmul_rate(model), []
    print(f"{args.model}, {args.dtype}; {describe_machine(device)}; {rate / 1e9:.0f} GFLOP/s")
    if args.bear:
        questions = bear_facts(args.bear, args.questions)
        differences.append(compare_choices(model, tokenizer, questions, args.peers, rate))
    if args.facts:
        differences.append(
            compare_probes(model, tokenizer, load_facts(args.facts)[: args.first], args.peers, rate)
        )
    if args.dtype == "float32" and any(not difference <= TOLERANCE for difference in differences):
        sys.exit(f"the scores differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
