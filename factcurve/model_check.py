"""The part of `facts check` that needs a model, and so torch."""

from collections.abc import Sequence

from fictional_knowledge import Fact, Problem
from fictional_knowledge.schema import kinds_in_order, list_probes
from injection.config import named_model
from injection.models import resolve_model
from injection.pretrained import choose_device
from probes.scoring.head import text_config
from probes.scoring.scorer import ProbeScorer
from probes.scoring.spans import context_length, encode


def check_with_model(
    facts: Sequence[Fact], name: str, revision: str | None, tokenizer_name: str | None
) -> tuple[list[Problem], dict[str, list[int]]]:
    """Return the problems that depend on the model, and the token lengths of each sort of text."""
    source = resolve_model(named_model(name, revision, tokenizer_name))
    tokenizer, model = source.tokenizer(), source.load().to(choose_device("auto"))
    context = context_length(text_config(model))

    problems = []
    lengths: dict[str, list[int]] = {"passage": [], "paraphrase": []}
    for number, fact in enumerate(facts):
        if not fact.passage:
            continue
        for variant, ids in enumerate(encode(tokenizer, [fact.passage, *fact.paraphrases])):
            kind = "paraphrase" if variant else "passage"
            lengths[kind].append(len(ids))
            if context and len(ids) + 1 > context:  # it is injected with an end-of-text token
                detail = f"{len(ids)} tokens and an end token; the model reads {context}"
                problems.append(Problem(number, kind, max(0, variant - 1), "longer than the context", detail))
    if not list_probes(facts):
        return problems, lengths

    scorer = ProbeScorer(model, tokenizer, facts)
    scores = scorer.score()
    kinds = kinds_in_order(probe.kind for probe in scorer.probes)
    lengths |= {f"{kind} {part}": [] for kind in kinds for part in ("probe", "target")}
    for probe, span, greedy, logprob in zip(
        scorer.probes, scorer.spans, scores.greedy, scores.logprob_sum, strict=True
    ):
        lengths[f"{probe.kind} probe"].append(len(span.ids) - len(scorer.start_ids))
        lengths[f"{probe.kind} target"].append(len(span.target))
        place = probe.fact, probe.kind, probe.index
        if span.straddles:
            detail = f"the token '{tokenizer.decode(span.target[:1])}' holds part of the input"
            problems.append(Problem(*place, "straddled span", detail))
        if greedy and facts[probe.fact].passage:  # a fact with no passage is there because it may be known
            detail = f"greedy decoding gives '{probe.target}' (log probability {logprob:.2f})"
            problems.append(Problem(*place, "model already answers", detail))
    return problems, lengths
