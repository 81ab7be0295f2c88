"""Turning probes into token ids, and finding the target among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from factcurve_core.errors import InputError
from fictional_knowledge.schema import Fact, Probe, version_sets
from probes.log.notices import Notice
from probes.scoring.chat import answer_gap, chat_prompt, check_template
from probes.scoring.joints import Joint, check_joint, lead_ins


@dataclass(frozen=True, slots=True)
class TokenSpan:
    """A token sequence whose tail, `ids[start:]`, is scored."""

    ids: tuple[int, ...]
    start: int
    straddles: bool = False  # the first scored token also holds the end of the input

    @property
    def target(self) -> tuple[int, ...]:
        return self.ids[self.start :]


def start_ids(tokenizer: Any, start_token: bool | None) -> list[int]:
    """Return the ids that go in front of a scored text. `None` asks for what the tokenizer does."""
    if start_token is False:
        return []
    plain, marked = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    # Only what comes before the text: an end token that the tokenizer appends is no part of a target.
    text_start = max((i for i in range(len(marked)) if marked[i : i + len(plain)] == plain), default=0)
    if text_start or start_token is None:
        return marked[:text_start]
    token = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    if token is None:
        raise InputError("a start token was asked for, but the tokenizer has no start or end-of-text token")
    return [token]


def encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Tokenise texts as they are, with no special token added."""
    if not texts:
        return []
    encoded = tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
    return encoded["input_ids"]


def find_spans(
    tokenizer: Any,
    probes: Sequence[Probe],
    prefix: Sequence[int] = (),
    joint: Joint = "auto",
    facts: Sequence[Fact] = (),
) -> list[TokenSpan]:
    """Tokenise input and target together, as training would see them, and locate the target by offsets.

    With `joint="auto"`, the passages of `facts` show what stands between the two. A probe with `chat` goes
    through the tokenizer's template, which takes the place of `prefix` and `joint`.
    """
    if not probes:
        raise InputError("the facts have no probes to score. `factcurve facts generate` can add them.")
    targets = [[probe.target] for probe in probes]
    return [span for (span,) in spans_after(tokenizer, probes, targets, prefix, joint, facts)]


def spans_after(
    tokenizer: Any,
    probes: Sequence[Probe],
    targets: Sequence[Sequence[str]],
    prefix: Sequence[int],
    joint: Joint,
    facts: Sequence[Fact],
) -> list[list[TokenSpan]]:
    """For each probe, return the spans of its own list of `targets` after its input."""
    texts = _texts(tokenizer, probes, targets, joint, facts)
    spans: list[list[TokenSpan]] = [[] for _ in probes]
    for start in range(0, len(texts), 1024):  # a tokenizer's encodings take far more memory than their ids
        part = texts[start : start + 1024]
        for (number, _, target), (ids, cut, straddles) in zip(part, _cut(tokenizer, part), strict=True):
            probe = probes[number]
            front = () if probe.chat else prefix
            if cut == len(ids) or not target:
                name = "target" if target == probe.target.strip() else f"choice {target!r:.40}"
                raise InputError(f"{describe(probe)}: the {name} has no token of its own. Make it longer.")
            if cut + len(front) == 0:
                raise InputError(f"{describe(probe)}: the input has no token of its own. Make it longer.")
            spans[number].append(TokenSpan((*front, *ids), cut + len(front), straddles))
    return spans


def check_chat(tokenizer: Any, probes: Iterable[Probe]) -> None:
    """Refuse probes with `chat` if the tokenizer has no template. It needs no model, so call it early."""
    first = next((probe for probe in probes if probe.chat), None)
    if first:
        check_template(tokenizer, f"{describe(first)} has `chat`, which")


def _texts(
    tokenizer: Any,
    probes: Sequence[Probe],
    targets: Sequence[Sequence[str]],
    joint: Joint,
    facts: Sequence[Fact],
) -> list[tuple[int, str, str]]:
    """Return for each of the `targets`: its probe's place in `probes`, the text before it, and its own text."""
    check_joint(joint)
    check_chat(tokenizer, probes)
    chat_gap = answer_gap(tokenizer) if any(probe.chat for probe in probes) else ""
    versions = version_sets({number: fact.replaces for number, fact in enumerate(facts)})
    texts = []
    for number, (probe, endings) in enumerate(zip(probes, targets, strict=True)):
        if not endings:
            continue
        if probe.chat:
            before = [chat_prompt(tokenizer, probe.input) + chat_gap] * len(endings)
        else:
            related = [probe.fact, *sorted(versions.get(probe.fact, frozenset()) - {probe.fact})]
            before = lead_ins(probe, endings, joint, [facts[fact] for fact in related if fact < len(facts)])
        texts += [(number, text, target.strip()) for text, target in zip(before, endings, strict=True)]
    return texts


def _cut(tokenizer: Any, parts: Sequence[tuple[int, str, str]]) -> list[tuple[list[int], int, bool]]:
    """Return each text's ids, where its target starts, and whether that token holds some of the input."""
    texts = [lead_in + target for _, lead_in, target in parts]
    inputs = [lead_in.removesuffix(" ") for _, lead_in, _ in parts]  # a space belongs to the next word
    if getattr(tokenizer, "is_fast", False):
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        sequences = encoded["input_ids"]
        cuts = map(_cut_by_offsets, encoded["offset_mapping"], map(len, inputs))
    else:
        sequences = encode(tokenizer, texts)
        cuts = map(_cut_by_prefix, sequences, encode(tokenizer, inputs))
    return [(ids, *cut) for ids, cut in zip(sequences, cuts, strict=True)]


def _cut_by_offsets(offsets: Sequence[tuple[int, int]], boundary: int) -> tuple[int, bool]:
    cut = next((i for i, (_, end) in enumerate(offsets) if end > boundary), len(offsets))
    return cut, cut < len(offsets) and offsets[cut][0] < boundary


def _cut_by_prefix(ids: Sequence[int], input_ids: Sequence[int]) -> tuple[int, bool]:
    cut = shared_length(ids, input_ids)
    return cut, cut < len(input_ids)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    different = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(different, min(len(one), len(other)))


def describe(probe: Probe) -> str:
    return f"fact {probe.fact}, {probe.kind} probe {probe.index}"


def context_length(config: Any) -> int:
    """Return how many tokens a model reads, or 0 if it has no limit."""
    return getattr(config, "max_position_embeddings", None) or 0


def check_row_length(setting: str, length: int, model: str, config: Any) -> None:
    context = context_length(config)
    if 0 < context < length - 1:  # a row's last token is never fed
        raise InputError(f"{setting} is {length}, but {model} reads {context} tokens")


def check_fit(spans: Sequence[TokenSpan], names: Iterable[str], config: Any) -> None:
    """Refuse a text that is longer than the model's context, or has ids that the model lacks."""
    context = context_length(config)
    vocabulary = getattr(config, "vocab_size", None)
    for span, name in zip(spans, names, strict=True):
        if 0 < context < len(span.ids) - 1:
            raise InputError(f"{name} has {len(span.ids)} tokens, but the model reads {context}. Shorten it.")
        if vocabulary and max(span.ids) >= vocabulary:
            raise InputError(
                f"{name} has the token id {max(span.ids)}, beyond the model's vocabulary of {vocabulary}. "
                "Use the model's own tokenizer."
            )


def straddle_warning(probes: Sequence[Probe], spans: Sequence[TokenSpan]) -> Notice | None:
    straddlers = [probe for probe, span in zip(probes, spans, strict=True) if span.straddles]
    if not straddlers:
        return None
    return Notice(
        "straddling-tokens",
        f"In {len(straddlers)} probes one token spans the input and the target, and is scored as target. "
        f"The first is {describe(straddlers[0])}; `factcurve facts check --model` lists them all.",
    )
