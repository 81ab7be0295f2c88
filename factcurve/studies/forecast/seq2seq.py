"""An encoder-decoder model in the shape of a causal one, so that the one loop and scorer serve both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from factcurve.studies.examples import Example
from factcurve_core.errors import InputError
from probes.scoring.head import device_of, evaluating, replaced_forward
from probes.scoring.spans import TokenSpan, encode, start_ids

_PASS_TOKENS = 1536


class AsCausal(nn.Module):
    """Reads rows of prompt, end-of-text token and reply. The encoder gets all up to that token.

    From there on, the output at each place is the decoder's forecast of the next token. Before it, it means nothing.
    """

    def __init__(self, inner: Any, eos: int) -> None:
        super().__init__()
        self.inner, self._eos = inner, eos
        start = inner.generation_config.decoder_start_token_id
        self._start: Any = getattr(inner.config, "decoder_start_token_id", None) if start is None else start
        if self._start is None:
            raise InputError(f"{inner.name_or_path} does not say which token starts its decoder")
        # A layer of our own on the same weights: the scorer takes over this one, and `forward` the inner one.
        inner_head = inner.get_output_embeddings()
        self.head = nn.Linear(inner_head.in_features, inner_head.out_features, device="meta")
        self.head.weight, self.head.bias = inner_head.weight, inner_head.bias
        if inner_head.bias is None and hasattr(inner, "final_logits_bias"):  # BART and its kin
            self.head.bias = nn.Parameter(inner.final_logits_bias[0], requires_grad=False)
        self._check()

    def get_output_embeddings(self) -> nn.Linear:
        return self.head

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        # The last place predicts a token too, for which the 0 stands.
        spans = [self._as_span((*row, 0)) for row in input_ids.tolist()]
        parts = self.states(spans).split([len(span.target) for span in spans])
        return self.head(
            torch.stack([functional.pad(p, (0, 0, input_ids.shape[1] - len(p), 0)) for p in parts])
        )

    def states(self, spans: Sequence[TokenSpan]) -> torch.Tensor:
        """Return the head's input at each target token, (tokens, width). Like lengths share a pass."""
        whole = [self._as_span(span.ids) for span in spans]
        order = sorted(range(len(spans)), key=lambda n: (len(whole[n].target), whole[n].start))
        rows = max(1, _PASS_TOKENS // max(len(span.ids) for span in spans))
        by_span = {}
        for numbers in (order[start : start + rows] for start in range(0, len(order), rows)):
            for n, states in zip(numbers, self._decode([whole[n] for n in numbers]), strict=True):
                by_span[n] = states[spans[n].start - whole[n].start : len(whole[n].target)]
        return torch.cat([by_span[n] for n in range(len(spans))])

    def _as_span(self, ids: tuple[int, ...]) -> TokenSpan:
        return TokenSpan(ids, 1 + (ids.index(self._eos) if self._eos in ids[:-1] else 0))

    def _decode(self, spans: Sequence[TokenSpan]) -> torch.Tensor:
        def padded(rows: Sequence[Sequence[int]]) -> torch.Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device_of(self))

        states = []

        def keep(hidden: torch.Tensor) -> torch.Tensor:
            states.append(hidden)
            return hidden[..., :1]

        with replaced_forward(self.inner.get_output_embeddings(), keep):
            self.inner(
                input_ids=padded([span.ids[: span.start] for span in spans]),
                attention_mask=padded([[1] * span.start for span in spans]),
                decoder_input_ids=padded([(self._start, *span.target[:-1]) for span in spans]),
                use_cache=False,
            )
        return states[0]

    def _check(self) -> None:
        word = self._eos + 1 if self._eos + 1 < self.head.out_features else self._eos - 1
        row = torch.tensor([[word, self._eos, word]], device=device_of(self))
        with evaluating(self):
            output = self.inner(input_ids=row[:, :2], decoder_input_ids=row.new_tensor([[self._start, word]]))
            if not torch.allclose(self(row)[:, 1:], output.logits, 1e-3, 1e-3):
                raise InputError(f"the logits of {self.inner.name_or_path} are not those of a linear head")


def encode_pairs(tokenizer: Any, examples: Sequence[Example]) -> list[TokenSpan]:
    """Lay out examples for `AsCausal`. A start token that the tokenizer adds is given, not predicted."""
    start, eos = start_ids(tokenizer, None), tokenizer.eos_token_id
    prompts, answers = (
        encode(tokenizer, [getattr(e, part) for e in examples]) for part in ("prompt", "answer")
    )
    spans = []
    for example, prompt, answer in zip(examples, prompts, answers, strict=True):
        if eos in prompt:
            raise InputError(
                f"the prompt {example.prompt!r:.80} holds {tokenizer.eos_token}, which ends the encoder's input. "
                "Remove it."
            )
        given = (*start, *prompt, eos, *start)
        spans.append(TokenSpan((*given, *answer, eos), len(given)))
    return spans
