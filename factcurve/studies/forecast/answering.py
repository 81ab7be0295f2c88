"""The model under study: its states and logits at answer tokens, and whether its answers are right."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from factcurve.studies.exact_match import ExactMatch
from factcurve.studies.examples import Example, encode_examples
from factcurve.studies.forecast.config import FixSettings, Match
from factcurve.studies.forecast.seq2seq import AsCausal, encode_pairs
from factcurve.studies.lora import lora_adapter, require_peft
from factcurve_core.errors import InputError
from injection.config import ModelConfig
from injection.models import resolve_model
from injection.pretrained import choose_device, tokenizer_hash, weights_hash
from probes.decoding import likeliest_tokens
from probes.scoring import kernels
from probes.scoring.forward import Route, inference
from probes.scoring.head import find_head, text_config
from probes.scoring.packing import make_batches
from probes.scoring.spans import TokenSpan, check_fit


class AnsweringModel:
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
        self._base_weight = head.module.weight.detach().clone()  # (vocabulary, width)
        self._base_bias = None
        if head.module.bias is not None:
            self._base_bias = head.module.bias.detach().clone()

    def encode(self, examples: Sequence[Example]) -> list[TokenSpan]:
        """Return prompt, answer and end-of-text token, once they are known to fit the model."""
        encode = encode_pairs if self.seq2seq else encode_examples
        spans = encode(self.tokenizer, examples)
        check_fit(spans, [f"the example {e.prompt!r:.80}" for e in examples], text_config(self.inner))
        return spans

    def answer_part(self, span: TokenSpan) -> TokenSpan:
        """Drop the token that ends a reply, if a reply need only start with the answer."""
        if self.whole or len(span.target) == 1:
            return span
        return TokenSpan(span.ids[:-1], span.start)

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
        """Return the likeliest token after each state."""
        with torch.no_grad():
            return [token for part in states.split(512) for token in likeliest_tokens(self.head, part)]

    def base_logits(self, states: torch.Tensor, tokens: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """As `logits`, through the head as it was before any correction."""
        bias = None if self._base_bias is None else self._base_bias[tokens]
        return nn.functional.linear(states, self._base_weight[tokens], bias)


def load_answerer(config: ModelConfig, match: Match, device: str) -> AnsweringModel:
    source, place = resolve_model(config), choose_device(device)
    tokenizer = source.tokenizer()
    return AnsweringModel(source.load(encoder_decoder=True).to(place), tokenizer, match)


def check_extras(fix: FixSettings) -> None:
    if fix.weights == "lora":
        require_peft()


@contextmanager
def trainable(answerer: AnsweringModel, fix: FixSettings, seed: int) -> Iterator[None]:
    """Inside the block, only the weights that a correction may change take gradients."""
    with ExitStack() as stack:
        layer = answerer.head.module
        if fix.weights != "all":
            answerer.model.requires_grad_(False)
        if fix.weights == "head":  # a copy, since input embeddings that are tied to it must stay
            layer.weight = nn.Parameter(layer.weight.detach().clone())
        if fix.weights == "lora":
            stack.enter_context(lora_adapter(answerer.inner, fix.lora, seed, merge=False))
            answerer.model.eval()
        yield


class Judge(ExactMatch):
    """Exact match on given spans. With `cache`, the body must never change, and is run only once over them."""

    def __init__(
        self,
        answerer: AnsweringModel,
        examples: Sequence[Example],
        spans: Sequence[TokenSpan],
        cache: bool = False,
    ) -> None:
        super().__init__(answerer.model, answerer.tokenizer, examples, answerer.whole, spans)
        self._answerer = answerer
        self._states = answerer.states(spans) if cache else None

    def first_choices(self) -> list[int]:
        states = self._answerer.states(self.spans) if self._states is None else self._states
        return self._answerer.first_choices(states)
