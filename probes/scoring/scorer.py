"""Scoring every probe on the model as it is now."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError
from fictional_knowledge.schema import Fact, list_probes
from probes.choices import Choices, without_longer_choices
from probes.foils import choose_foils
from probes.log.types import Arm
from probes.scoring.forward import Route, choose_route, inference
from probes.scoring.head import device_of, text_config
from probes.scoring.joints import Joint
from probes.scoring.packing import token_offsets
from probes.scoring.spans import TokenSpan, check_fit, encode, start_ids
from probes.scoring.texts import tokenise_probes


@dataclass(frozen=True)
class Scores:
    """One pass over the probes. Probe i, in file order, owns the tokens offsets[i]:offsets[i + 1]."""

    offsets: np.ndarray  # (probes + 1,)
    logit: np.ndarray  # (target tokens,) float32
    logprob: np.ndarray  # (target tokens,) float32
    rank: np.ndarray  # (target tokens,) int32; 1 is the model's first choice
    top_ids: np.ndarray | None = None  # (target tokens, top_k)
    top_logprob: np.ndarray | None = None  # (target tokens, top_k)
    sentence_logprob_mean: np.ndarray | None = None  # (probes,)
    passage_logprob_mean: np.ndarray | None = None  # (scored facts that have a passage,)
    # With foils: (probes, foils) float32, the target after each foil; NaN for a probe that has none.
    foil_logprob_sum: np.ndarray | None = None
    foil_logprob_first: np.ndarray | None = None  # of the target's first token
    specific: np.ndarray | None = None  # (probes,) per token: after its own input, minus after its foils
    # With choices; NaN for a probe that has none.
    choice_logprob_sum: np.ndarray | None = None  # (choices,) float32, probe by probe
    margin: np.ndarray | None = None  # (probes,) the target's sum minus the wrong choices' mean
    accuracy: np.ndarray | None = None  # (probes,) 1 where the target's sum is the highest, else 0

    @property
    def tokens(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def logprob_sum(self) -> np.ndarray:
        return np.add.reduceat(self.logprob, self.offsets[:-1], dtype=np.float64)

    @property
    def logprob_mean(self) -> np.ndarray:
        return self.logprob_sum / self.tokens

    @property
    def greedy(self) -> np.ndarray:
        """Whether greedy decoding gives the probe's whole target."""
        return np.maximum.reduceat(self.rank, self.offsets[:-1]) == 1


class ProbeScorer:
    """Tokenises and packs the probes once. Each `score()` is then one pass that leaves training untouched.

    Args:
        model: a transformers causal LM, or any module that maps token ids (rows, length) to logits.
        only: the numbers of the facts to score; all by default.
        start_token: put a start token in front; by default, what the tokenizer does.
        joint: "auto" joins input and target as the passage, or else as writing does; "space" by one space.
        foils: also score each target after this many other facts' inputs, drawn by `seed` within each of
            the `arms` and kinds. Or the `foils` of a log, to use those.
        sentences, passages: also score every token of each probe's sentence, and of each passage.
        top_k: also keep this many of the model's likeliest tokens at each target position.
        batch_tokens: tokens a forward pass; by default 2,048 on a CPU and 16,384 on a GPU.
        autocast: run the model's body under autocast to this dtype. The head is always float32.
        distributed: share the work among the ranks of torch.distributed, which must all call `score()`.
        scoring_context: makes a context that is entered whenever the model is run.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        facts: Sequence[Fact],
        *,
        only: Collection[int] | None = None,
        start_token: bool | None = None,
        sentences: bool = False,
        passages: bool = False,
        top_k: int = 0,
        batch_tokens: int | None = None,
        autocast: torch.dtype | None = None,
        distributed: bool = False,
        joint: Joint = "auto",
        foils: int | np.ndarray = 0,
        arms: Sequence[Arm] = (),
        seed: int = 0,
        scoring_context: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        wanted = set(range(len(facts)) if only is None else only)
        self.probes = [probe for probe in list_probes(facts) if probe.fact in wanted]
        self.start_ids = start_ids(tokenizer, start_token)
        self.foils = foils if isinstance(foils, np.ndarray) else choose_foils(self.probes, arms, foils, seed)
        config = text_config(model)
        self.texts = tokenise_probes(tokenizer, facts, self.probes, self.start_ids, joint, self.foils, config)
        self.spans, self.choices = self.texts.targets, Choices(self.probes)
        self.offsets = token_offsets(self.spans)
        if not 0 <= top_k <= min(1000, getattr(config, "vocab_size", 1000)):
            raise InputError(f"top_k is {top_k}, but must lie between 0 and 1000, and within the vocabulary")
        self.passage_facts = [number for number in sorted(wanted) if passages and facts[number].passage]
        texts = encode(tokenizer, [facts[number].passage for number in self.passage_facts])
        self.passage_spans = [TokenSpan((*self.start_ids, *ids), 1) for ids in texts]
        check_fit(self.passage_spans, [f"the passage of fact {n}" for n in self.passage_facts], config)

        # The targets come first. Any other span is scored once, whatever it serves as.
        scored = list(self.spans)
        places = {span: number for number, span in enumerate(scored)}

        def place(spans: Sequence[TokenSpan]) -> np.ndarray:
            for span in spans:
                if places.setdefault(span, len(scored)) == len(scored):
                    scored.append(span)
            return np.array([places[span] for span in spans], np.int64)

        self._sentences = place([TokenSpan(span.ids, 1) for span in self.spans if sentences])
        self._passages, self._choices = place(self.passage_spans), place(self.texts.choices)
        self._foils = place(self.texts.foils)
        self.model, self._top_k, self._autocast, self.context = model, top_k, autocast, scoring_context
        with self.running():
            route = choose_route(model, self.spans, distributed)
        self.route = route.name
        self._pass = ScoringPass(route, scored, batch_tokens, distributed, ranked=len(self.spans))

    @contextmanager
    def running(self) -> Iterator[None]:
        device, dtype = device_of(self.model).type, self._autocast
        # Its cache would hold a second copy of every weight.
        with self.context(), torch.autocast(device, dtype, cache_enabled=False) if dtype else nullcontext():
            yield

    def score(self) -> Scores:
        with self.running(), inference(self.model):
            stats = self._pass.run(self._top_k)
        starts, top_k = self._pass.offsets[:-1], self._top_k
        sums = np.add.reduceat(stats[:, 1], starts, dtype=np.float64)  # (scored spans,)
        means = sums / np.diff(self._pass.offsets)
        targets = stats[: self.offsets[-1]]
        broken = np.isnan(targets[:, 1])  # nothing outranks NaN, which must not pass for a first choice
        more = {}
        if self.foils.size:
            more["foil_logprob_sum"] = self.by_foil(sums[self._foils]).astype(np.float32)
            more["foil_logprob_first"] = self.by_foil(stats[starts[self._foils], 1]).astype(np.float32)
            more["specific"] = means[: len(self.probes)] - self.by_foil(means[self._foils]).mean(1)
        if self._choices.size:
            more["choice_logprob_sum"] = sums[self._choices].astype(np.float32)
            choices = without_longer_choices(more["choice_logprob_sum"], self.texts.nested_choices)
            more["margin"], more["accuracy"] = self.choices.margin(choices), self.choices.accuracy(choices)
        return Scores(
            offsets=self.offsets,
            logit=targets[:, 0].copy(),
            logprob=targets[:, 1].copy(),
            rank=np.where(broken, np.iinfo(np.int32).max, targets[:, 2].astype(np.int32)),
            top_ids=targets[:, 3 : 3 + top_k].astype(np.int32) if top_k else None,
            top_logprob=targets[:, 3 + top_k :].copy() if top_k else None,
            sentence_logprob_mean=means[self._sentences] if self._sentences.size else None,
            passage_logprob_mean=means[self._passages] if self._passages.size else None,
            **more,
        )

    def by_foil(self, values: Sequence[float] | np.ndarray, missing: float = np.nan) -> np.ndarray:
        """Lay out one value for each of `texts.foils` as (probes, foils)."""
        table = np.full(self.foils.shape, missing)
        table[self.foils >= 0] = values
        return table


class ScoringPass:
    """This rank's share of the batches, kept on the model's device."""

    def __init__(
        self,
        route: Route,
        spans: Sequence[TokenSpan],
        batch_tokens: int | None = None,
        distributed: bool = False,
        ranked: int | None = None,
    ) -> None:
        batch_tokens = batch_tokens or (2048 if device_of(route.model).type == "cpu" else 16384)
        rank, world = (collectives.rank(), collectives.world_size()) if distributed else (0, 1)
        if world > 1:
            batch_tokens = min(batch_tokens, sum(len(span.ids) for span in spans[:ranked]) // world)
        batches = [batch.with_even_reads() for batch in route.batches(spans, batch_tokens, ranked)]
        self.offsets = token_offsets(spans)
        self._route, self._shared = route, world > 1
        self._own = len(batches[rank::world])
        # Sharded weights are gathered in every forward pass, so each rank must make equally many.
        self._batches = batches[rank::world] + batches[-1:] * (len(batches[::world]) - self._own)

    def run(self, top_k: int) -> np.ndarray:
        device = device_of(self._route.model)
        if self._batches[0].input_ids.device != device:
            self._batches = [batch.to(device) for batch in self._batches]
        stats = torch.zeros((int(self.offsets[-1]), 3 + 2 * top_k), dtype=torch.float32, device=device)
        for number, batch in enumerate(self._batches):
            rows = self._route.stats(batch, top_k)
            if number < self._own:
                stats[batch.slots] = rows
        return (collectives.summed(stats) if self._shared else stats).cpu().numpy()  # the pass's one transfer
