"""A user's own measurement of the model, taken on its own steps."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from factcurve_core import collectives
from factcurve_core.errors import InputError
from probes.log.types import Series
from probes.log.writer import Record
from probes.scoring.head import evaluating
from probes.scoring.kernels import tf32

logger = logging.getLogger("factcurve")
MAX_VALUES = 2**20


@dataclass(frozen=True)
class Measurement:
    """A function of the model that returns a number, or an array of fixed shape.

    It is taken at step 0, every `every`th step and the last, with dropout and gradients off. A function
    that only calls the model can say `reads_weights=False`, so that sharded weights are not all gathered for it.
    """

    name: str
    function: Callable[[Any], Any]
    every: int = 1
    reads_weights: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w .+=-]{0,79}", self.name):
            raise InputError(
                f"a measurement cannot be called {self.name!r:.100}. Use up to 80 letters, digits, spaces and _.+=-"
            )
        if not callable(self.function):
            raise InputError(f"the measurement '{self.name}' needs a function of the model")
        if not isinstance(self.every, int | np.integer) or self.every < 1:
            raise InputError(
                f"the measurement '{self.name}' has every={self.every!r}, but needs a whole number from 1"
            )


def check_measurements(measurements: Sequence[Measurement]) -> None:
    if not isinstance(measurements, Sequence) or not all(isinstance(m, Measurement) for m in measurements):
        raise InputError("`measurements` should be a list of Measurement(name, function, every)")
    names = [measurement.name for measurement in measurements]
    if len(set(names)) < len(names):
        raise InputError(f"two measurements are called '{max(names, key=names.count)}'. Rename one.")


class Measurer:
    """Takes a run's measurements when they are due. Every rank calls the functions, and rank 0's values count."""

    def __init__(
        self,
        model: nn.Module,
        measurements: Sequence[Measurement],
        context: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        check_measurements(measurements)
        self._model, self._measurements, self._context = model, measurements, context
        self._latest: dict[str, tuple[int, tuple[int, ...]]] = {}  # by name: the step, and the shape
        self._differing: set[str] = set()
        self.clocks = {f"measurements/{m.name}": f"measurements/{m.name}/steps" for m in measurements}

    def resume(self, step: int, stored: Mapping[str, Series]) -> None:
        """Take note of what the log holds up to `step`."""
        for name, (steps, values) in stored.items():
            if steps[0] <= step:
                self._latest[name] = int(steps[steps <= step][-1]), values.shape[1:]
            if collectives.rank() == 0 and name not in (m.name for m in self._measurements):
                logger.warning(
                    f"The log has the measurement '{name}', which was not given again and so stops here."
                )

    def take(self, step: int, last: bool = False) -> Record:
        """Return those that are due and not yet taken. One that is new to the log is due at once."""
        due = [m for m in self._measurements if self._is_due(m, step, last)]
        if not due:
            return {}
        with ExitStack() as stack:
            gather_all = stack.enter_context(self._context())
            if any(m.reads_weights for m in due):
                if callable(gather_all):  # master weights, which are otherwise gathered a layer at a time
                    gather_all()
                stack.enter_context(_whole_weights(self._model))
            stack.enter_context(evaluating(self._model))
            stack.enter_context(tf32(False))
            values = {m.name: _as_array(m.function(self._model), m.name) for m in due}
        record = {}
        everywhere = collectives.gathered(values)
        for name, value in everywhere[0].items():
            self._check(name, step, [of_rank[name] for of_rank in everywhere])
            self._latest[name] = step, value.shape
            record[f"measurements/{name}/steps"] = np.array([step], np.int64)
            record[f"measurements/{name}/values"] = value[None]
        return record

    def _is_due(self, measurement: Measurement, step: int, last: bool) -> bool:
        if measurement.name not in self._latest:
            return True
        taken_at, _ = self._latest[measurement.name]
        return taken_at < step and (last or step % measurement.every == 0)

    def _check(self, name: str, step: int, by_rank: list[np.ndarray]) -> None:
        value = by_rank[0]
        if name in self._latest and value.shape != self._latest[name][1]:
            raise InputError(
                f"the measurement '{name}' has the shape {value.shape} at step {step}, but had "
                f"{self._latest[name][1]}. Keep one shape, or give the changed function another name."
            )
        agree = all(v.shape == value.shape and np.allclose(v, value, 1e-3, equal_nan=True) for v in by_rank)
        if not agree and name not in self._differing and collectives.rank() == 0:
            self._differing.add(name)
            logger.warning(
                f"The measurement '{name}' differs between ranks, and only rank 0's value is logged. "
                "If it reads a sharded tensor, gather that first."
            )


def _as_array(value: Any, name: str) -> np.ndarray:
    def plain(item: Any) -> Any:
        if isinstance(item, torch.Tensor):  # under FSDP it may be only this rank's part of a tensor
            return getattr(item, "full_tensor", item.detach)().tolist()
        return list(map(plain, item)) if isinstance(item, list | tuple) else item

    try:
        array = np.array(plain(value))
    except ValueError:  # rows of unequal length
        array = np.array(None)
    if array.dtype.kind not in "biuf" or not 0 < array.size <= MAX_VALUES:
        raise InputError(
            f"the measurement '{name}' returned {value!r:.60}. Return a number, or an array of 1 to {MAX_VALUES:,}."
        )
    return array.astype(np.float64)


@contextmanager
def _whole_weights(model: nn.Module) -> Iterator[None]:
    """ZeRO-3 leaves each parameter empty outside its own layer's forward pass, where a norm would read 0."""
    sharded: list[Any] = [parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")]
    if not sharded:
        yield
        return
    with sys.modules["deepspeed"].zero.GatheredParameters(sharded):
        for parameter in sharded:  # as if a layer were using it, so that a forward pass does not release it
            parameter.ds_active_sub_modules.add(-1)
        try:
            yield
        finally:
            for parameter in sharded:
                parameter.ds_active_sub_modules.discard(-1)
