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
from probes.scoring.kernels import LOGIT, LOGPROB, RANK, TOP_ID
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
        if not isinstance(foils, np.ndarray):
            foils = choose_foils(self.probes, arms, foils, seed)
        self.foils = foils  # (probes, foils): the probe whose input each foil is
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
            """Add the spans that are new to `scored`, and return where each one stands in it."""
            for span in spans:
                if span not in places:
                    places[span] = len(scored)
                    scored.append(span)
            return np.array([places[span] for span in spans], np.int64)

        self._sentences = place([TokenSpan(span.ids, 1) for span in self.spans if sentences])
        self._passages = place(self.passage_spans)
        self._choices = place(self.texts.choices)
        self._foils = place(self.texts.foils)
        self.model, self._top_k, self._autocast, self.context = model, top_k, autocast, scoring_context
        with self.running():
            route = choose_route(model, self.spans, distributed)
        self.route = route.name
        self._pass = ScoringPass(route, scored, batch_tokens, distributed, ranked=len(self.spans))

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context in which the model is run: the caller's, and autocast if it was asked for."""
        autocast: AbstractContextManager = nullcontext()
        if self._autocast:  # without its cache, which would hold a second copy of every weight
            autocast = torch.autocast(device_of(self.model).type, self._autocast, cache_enabled=False)
        with self.context(), autocast:
            yield

    def score(self) -> Scores:
        with self.running(), inference(self.model):
            stats = self._pass.run(self._top_k)  # (scored tokens, columns), span after span
        starts = self._pass.offsets[:-1]
        sums = np.add.reduceat(stats[:, LOGPROB], starts, dtype=np.float64)  # (scored spans,)
        means = sums / np.diff(self._pass.offsets)
        targets = stats[: self.offsets[-1]]  # (target tokens, columns)
        broken = np.isnan(targets[:, LOGPROB])  # nothing outranks NaN, which must not pass for a first choice
        optional = {}
        if self._top_k:
            optional["top_ids"] = targets[:, TOP_ID : TOP_ID + self._top_k].astype(np.int32)
            optional["top_logprob"] = targets[:, TOP_ID + self._top_k :].copy()
        if self._sentences.size:
            optional["sentence_logprob_mean"] = means[self._sentences]
        if self._passages.size:
            optional["passage_logprob_mean"] = means[self._passages]
        if self.foils.size:
            first_tokens = stats[starts[self._foils], LOGPROB]
            optional["foil_logprob_sum"] = self.by_foil(sums[self._foils]).astype(np.float32)
            optional["foil_logprob_first"] = self.by_foil(first_tokens).astype(np.float32)
            optional["specific"] = means[: len(self.probes)] - self.by_foil(means[self._foils]).mean(1)
        if self._choices.size:
            optional["choice_logprob_sum"] = sums[self._choices].astype(np.float32)
            exclusive = without_longer_choices(optional["choice_logprob_sum"], self.texts.nested_choices)
            optional["margin"] = self.choices.margin(exclusive)
            optional["accuracy"] = self.choices.accuracy(exclusive)
        return Scores(
            offsets=self.offsets,
            logit=targets[:, LOGIT].copy(),
            logprob=targets[:, LOGPROB].copy(),
            rank=np.where(broken, np.iinfo(np.int32).max, targets[:, RANK].astype(np.int32)),
            **optional,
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
        if not batch_tokens:
            batch_tokens = 2048 if device_of(route.model).type == "cpu" else 16384
        rank, world = 0, 1
        if distributed:
            rank, world = collectives.rank(), collectives.world_size()
        if world > 1:  # small enough that every rank gets a batch
            batch_tokens = min(batch_tokens, sum(len(span.ids) for span in spans[:ranked]) // world)
        batches = [batch.with_even_reads() for batch in route.batches(spans, batch_tokens, ranked)]
        self.offsets = token_offsets(spans)
        self._route, self._shared = route, world > 1
        share = batches[rank::world]
        self._real_batches = len(share)
        # Sharded weights are gathered in every forward pass, so each rank must make equally many.
        self._batches = share + [batches[-1]] * (len(batches[::world]) - len(share))

    def run(self, top_k: int) -> np.ndarray:
        """Return (scored tokens, 3 + 2·top_k), with the columns that `kernels` names."""
        device = device_of(self._route.model)
        if self._batches[0].input_ids.device != device:
            self._batches = [batch.to(device) for batch in self._batches]
        stats = torch.zeros((int(self.offsets[-1]), 3 + 2 * top_k), dtype=torch.float32, device=device)
        for number, batch in enumerate(self._batches):
            rows = self._route.stats(batch, top_k)
            if number < self._real_batches:
                stats[batch.slots] = rows
        if self._shared:  # each rank has filled its own rows, and left the others at zero
            collectives.summed(stats)
        return stats.cpu().numpy()  # the pass's one transfer
