"""The model under study: its states and logits at answer tokens, and whether its answers are right."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from factcurve.studies.examples import ExactMatch, Example, encode_examples
from factcurve.studies.forecast.config import FixSettings, Match
from factcurve.studies.forecast.seq2seq import AsCausal, encode_pairs
from factcurve.studies.lora import lora_adapter, require_peft
from fictional_knowledge.errors import InputError
from injection.config import ModelConfig
from injection.models import (
    choose_device,
    hub_loading,
    load_model,
    load_tokenizer,
    tokenizer_hash,
    weights_hash,
)
from probes import kernels
from probes.forward import Route, inference
from probes.head import find_head, text_config
from probes.packing import make_batches
from probes.spans import TokenSpan, check_fit, shared_length


class Subject:
    """A causal or encoder-decoder model. Logits here come before any scale or cap, which keep their order."""

    def __init__(self, model: Any, tokenizer: Any, match: Match = "whole") -> None:
        self.inner, self.tokenizer, self.whole = model, tokenizer, match == "whole"
        self.seq2seq = bool(getattr(model.config, "is_encoder_decoder", False))
        self.hashes = {"weights": weights_hash(model), "tokenizer": tokenizer_hash(tokenizer)}
        self.model = (AsCausal(model, tokenizer.eos_token_id) if self.seq2seq else model).eval()
        head = find_head(self.model)
        if head is None:
            raise InputError(f"the output head of {model.name_or_path} is not a plain linear layer")
        self.head, self.device = head, head.module.weight.device
        self._base_head = [
            t if t is None else t.detach().clone() for t in (head.module.weight, head.module.bias)
        ]

    def encode(self, examples: Sequence[Example]) -> list[TokenSpan]:
        """Return prompt, answer and end-of-text token, once they are known to fit the model."""
        spans = (encode_pairs if self.seq2seq else encode_examples)(self.tokenizer, examples)
        check_fit(spans, [f"the example {e.prompt!r:.80}" for e in examples], text_config(self.inner))
        return spans

    def answer_part(self, span: TokenSpan) -> TokenSpan:
        """Drop the token that ends a reply, if a reply need only start with the answer."""
        return span if self.whole or len(span.target) == 1 else TokenSpan(span.ids[:-1], span.start)

    def traced_states(self, spans: Sequence[TokenSpan]) -> torch.Tensor:
        """Return the head's input at each target token, (tokens, width), with gradients if they are on."""
        if self.seq2seq:
            return self.model.states(spans)
        route = Route(self.model, self.head)
        batches = [batch.to(self.device) for batch in make_batches(spans, 2048, 0)]
        states = torch.cat([route.read(batch, torch.Tensor.float) for batch in batches])
        return states[torch.cat([batch.slots for batch in batches]).argsort()]

    def states(self, spans: Sequence[TokenSpan]) -> torch.Tensor:
        with inference(self.model):
            return self.traced_states(spans)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return kernels.linear(states, self.head.module.weight, self.head.module.bias)

    def first_choices(self, states: torch.Tensor) -> list[int]:
        """Return the likeliest token after each state; -1 where the model's output is NaN."""
        layer = self.head.module
        with torch.no_grad():
            best = [kernels.linear(part, layer.weight, layer.bias).max(1) for part in states.split(128)]
        return torch.cat([torch.where(peak.isnan(), -1, token) for peak, token in best]).tolist()

    def base_logits(self, states: torch.Tensor, tokens: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """As `logits`, through the head as it was before any correction."""
        weight, bias = self._base_head
        return nn.functional.linear(states, weight[tokens], None if bias is None else bias[tokens])


def load_subject(config: ModelConfig, match: Match, device: str) -> Subject:
    place, tokenizer = choose_device(device), load_tokenizer(config)
    model = None
    if not config.is_olmo_checkpoint:
        with hub_loading("model", config.name, config.revision) as options:
            if transformers.AutoConfig.from_pretrained(config.name, **options).is_encoder_decoder:
                model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
                    config.name, dtype=torch.float32, output_loading_info=True, **options
                )
                if report["missing_keys"]:
                    raise InputError(f"{config.name} lacks the weights {min(report['missing_keys'])}")
    return Subject((load_model(config) if model is None else model).to(place), tokenizer, match)


def check_extras(fix: FixSettings) -> None:
    if fix.weights == "lora":
        require_peft()


@contextmanager
def trainable(subject: Subject, fix: FixSettings, seed: int) -> Iterator[None]:
    """Inside the block, only the weights that a correction may change take gradients."""
    with ExitStack() as stack:
        layer = subject.head.module
        if fix.weights != "all":
            subject.model.requires_grad_(False)
        if fix.weights == "head":  # a copy, since input embeddings that are tied to it must stay
            layer.weight = nn.Parameter(layer.weight.detach().clone())
        if fix.weights == "lora":
            stack.enter_context(lora_adapter(subject.inner, fix.lora, seed, merge=False))
            subject.model.eval()
        yield


class Judge(ExactMatch):
    """Exact match on given spans. With `cache`, the body must never change, and is run only once over them."""

    def __init__(
        self, subject: Subject, examples: Sequence[Example], spans: Sequence[TokenSpan], cache: bool = False
    ) -> None:
        self._tokenizer, self._whole, self._spans = subject.tokenizer, subject.whole, list(spans)
        self._accepted = [{text.strip().lower() for text in (e.answer, *e.aliases)} for e in examples]
        self._subject, self._states = subject, subject.states(spans) if cache else None
        self.replies: dict[int, TokenSpan] = {}  # the prompt and the model's own tokens, where it was right

    def __call__(self) -> np.ndarray:
        subject, spans = self._subject, self._spans
        tops = iter(subject.first_choices(subject.states(spans) if self._states is None else self._states))
        open_replies = {}
        for number, span in enumerate(spans):
            top = tuple(islice(tops, len(span.target)))
            open_replies[number] = list(top[: shared_length(top, span.target) + 1])
        self.replies = {}
        while open_replies:
            asked = {}
            for number, reply in open_replies.items():
                ids = (*spans[number].ids[: spans[number].start], *reply)
                if verdict := self._verdict(number, reply):
                    self.replies[number] = TokenSpan(ids, spans[number].start)
                elif verdict is None:
                    asked[number] = TokenSpan((*ids, 0), len(ids))
            following = subject.first_choices(subject.states(list(asked.values()))) if asked else []
            open_replies = {n: [*open_replies[n], token] for n, token in zip(asked, following, strict=True)}
        return np.isin(np.arange(len(spans)), list(self.replies))
