"""Running probe batches through a model by the fastest route that agrees with its own forward pass."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError
from probes.scoring import kernels
from probes.scoring.head import (
    Head,
    attention_of,
    call_model,
    device_of,
    evaluating,
    find_head,
    replaced_forward,
    text_config,
)
from probes.scoring.packing import WIDEST_ROW, ProbeBatch, make_batches
from probes.scoring.spans import TokenSpan, context_length

logger = logging.getLogger("factcurve")


@dataclass(frozen=True)
class Route:
    """How a model is scored. With the defaults: by its own logits, one sequence a row."""

    model: nn.Module
    head: Head | None = None
    pack_up_to: int = 0  # the longest sequence that may share a row
    last_mlp: nn.Module | None = None  # run only where its output is read

    @property
    def name(self) -> str:
        if self.pack_up_to:
            return "packed"
        return "padded" if self.head else "model"

    def batches(self, spans: Sequence[TokenSpan], tokens: int, ranked: int | None = None) -> list[ProbeBatch]:
        return make_batches(spans, tokens, self.pack_up_to, ranked, _widest_row(self.model))

    def stats(self, batch: ProbeBatch, top_k: int) -> torch.Tensor:
        """Return one row of `kernels` statistics for each of the batch's scored tokens."""
        if self.head is None:
            logits = call_model(self.model, batch.input_ids).flatten(0, 1)[batch.reads]
            return kernels.stats_from_logits(logits, batch, top_k)
        return self.read(batch, partial(kernels.stats_from_hidden, self.head, batch=batch, top_k=top_k))

    def read(self, batch: ProbeBatch, use: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Call `use`, in place of the head, on the hidden states that predict the scored tokens."""
        assert self.head
        results = []

        def head_forward(hidden: torch.Tensor) -> torch.Tensor:
            results.append(use(hidden.flatten(0, 1)[batch.reads]))
            return hidden[..., :1].clone()

        with ExitStack() as stack:
            stack.enter_context(replaced_forward(self.head.module, head_forward))
            if self.last_mlp is not None:
                sparse = partial(_only_at, batch.reads, self.last_mlp.forward)
                stack.enter_context(replaced_forward(self.last_mlp, sparse))
            call_model(self.model, batch.input_ids, **batch.model_inputs(next(self.model.parameters()).dtype))
        return results[0]


def _only_at(reads: torch.Tensor, forward: Callable, hidden: torch.Tensor) -> torch.Tensor:
    """Apply a layer to `hidden` (rows, length, width) at the `reads`, and give zeros elsewhere."""
    outputs = forward(hidden.flatten(0, 1)[reads][None])[0]  # (reads, width)
    full = outputs.new_zeros((*hidden.shape[:2], outputs.shape[-1]))
    full.flatten(0, 1)[reads] = outputs
    return full


@contextmanager
def _exact_and_read_only(model: nn.Module) -> Iterator[None]:
    """`evaluating` without TF32. A model that writes to its own weights inside is refused."""
    # torch counts the in-place writes to every tensor, but for those made in inference mode.
    writes = [(weight, weight._version) for weight in model.parameters() if not weight.is_inference()]
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(kernels.tf32(False))
        # cuDNN's convolutions use TF32 by default, and that default cannot be put back once it is changed.
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        yield
    changed = {id(weight) for weight, version in writes if weight._version != version}
    if changed:
        name = next(name for name, weight in model.named_parameters() if id(weight) in changed)
        raise InputError(
            f"the model changes its weight {name} in a forward pass, so scoring would alter what is trained. "
            "Turn off the setting that does so, such as an embedding's `max_norm`."
        )


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """The context of all scoring: no dropout, gradients or TF32, and plain linear layers on a faster kernel."""

    def forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        return kernels.linear(inputs, layer.weight, layer.bias)

    with _exact_and_read_only(model), ExitStack() as stack:
        for layer in model.modules():
            plain = type(layer) is nn.Linear and "forward" not in vars(layer)
            if plain and type(layer.weight) is nn.Parameter and kernels.onednn_applies(layer.weight):
                stack.enter_context(replaced_forward(layer, partial(forward, layer)))  # type: ignore[arg-type]
        yield


def choose_route(model: nn.Module, spans: Sequence[TokenSpan], distributed: bool) -> Route:
    with _exact_and_read_only(model):
        route = _fastest_route(model, spans, distributed)
        if not route.pack_up_to:  # packing has proved more than this
            _check_alignment(model)
    return route


def _check_alignment(model: nn.Module) -> None:
    """Change the third of four tokens. The logits must change there, and not before."""
    ids = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 1]], device=device_of(model))
    one, other = (call_model(model, row[None]).float() for row in ids)
    advice = "Scoring needs a causal language model that gives the next token's logits at every position."
    if one.ndim != 3 or one.shape[:2] != (1, 4):
        raise InputError(f"the model gives logits of shape {tuple(one.shape)} for 1 × 4 token ids. {advice}")
    change = (one - other)[0].nan_to_num(0, 0, 0).norm(dim=1)  # (positions,)
    noise = (0.01 if is_float32(model) else 0.25) * change.max()
    if change[:2].max() > noise or change[2] < 0.01 * change[3]:
        raise InputError(
            f"the model's logits do not line up with its token ids, or see later tokens. {advice}"
        )


def is_float32(model: nn.Module) -> bool:
    autocast = torch.is_autocast_enabled(device_of(model).type)
    return next(model.parameters()).dtype == torch.float32 and not autocast


def _fastest_route(model: nn.Module, spans: Sequence[TokenSpan], distributed: bool) -> Route:
    head = find_head(model)
    if head is None:
        logger.info("This model's output head cannot be run on its own, so scoring uses its full logits.")
        return Route(model)
    padded = Route(model, head)
    packed = Route(model, head, _packing_limit(model), _last_mlp(model))
    short = sorted({span.ids for span in spans if len(span.ids) - 1 <= packed.pack_up_to})
    if not short:
        return padded
    # Neighbours in sorted order share their start; a fork in the longest would show a local attention window.
    longest = max(short, key=len)
    fork = (*longest[:-2], int(not longest[-2]), longest[-1])
    sample = [TokenSpan(ids, 1) for ids in (*short[:3], *short[-2:])]
    sample += [TokenSpan(ids, start) for ids in (longest, fork) for start in {1, max(1, len(ids) - 2)}]
    sample.append(TokenSpan((*short[0][:1], *short[-1][:0:-1]), len(short[-1]) - 1))
    agrees = _agree(packed, padded, sample)
    if distributed:
        agrees = not collectives.any_rank(not agrees, device_of(model))
    return packed if agrees else padded


def _packing_limit(model: nn.Module) -> int:
    """Packing needs a model in which tokens meet only through attention, under our mask and positions."""
    config = text_config(model)
    usable = (
        getattr(model, "_supports_attention_backend", False)
        and attention_of(config) in ("sdpa", "eager")
        and "position_ids" in inspect.signature(type(model).forward).parameters
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    )
    if not usable:
        return 0
    return min(_widest_row(model), getattr(config, "sliding_window", None) or WIDEST_ROW)


def _widest_row(model: nn.Module) -> int:
    return min(WIDEST_ROW, context_length(text_config(model)) or WIDEST_ROW)


def _last_mlp(model: nn.Module) -> nn.Module | None:
    depth = getattr(text_config(model), "num_hidden_layers", None)
    stacks = [
        module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    mlp = getattr(stacks[0][-1], "mlp", None) if len(stacks) == 1 else None
    return mlp if type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts") else None


def _agree(route: Route, reference: Route, sample: Sequence[TokenSpan]) -> bool:
    """Whether two routes give the head the same hidden states for the `sample`, up to rounding."""
    device = device_of(route.model)

    def hidden_states(by: Route) -> torch.Tensor:
        batches = [batch.to(device) for batch in by.batches(sample, 2**14)]
        states = torch.cat([by.read(batch, torch.Tensor.float) for batch in batches])
        return states[torch.cat([batch.slots for batch in batches]).argsort()]

    expected = hidden_states(reference)
    try:
        with inference(route.model):
            error = (hidden_states(route) - expected).norm()
    except (RuntimeError, TypeError, ValueError, IndexError, KeyError) as problem:
        logger.debug("packed scoring does not run on this model: %r", problem)
        return False
    tolerance = 2e-3 if is_float32(route.model) else 5e-2
    return bool(error <= tolerance * (expected - expected.mean(0)).norm())
