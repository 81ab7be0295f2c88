"""The few collective operations that a job on several processes needs. On one they do nothing.

Commands that never import torch may call them too, so importing this module does not import it.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from factcurve_core.errors import InputError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def _distributed() -> Any:
    """Return `torch.distributed` if this process has joined a job, and otherwise None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    return _distributed().get_rank() if _distributed() else 0


def world_size() -> int:
    return _distributed().get_world_size() if _distributed() else 1


def summed(tensor: "torch.Tensor") -> "torch.Tensor":
    """Add a tensor up over the ranks, in place."""
    if world_size() > 1:
        _distributed().all_reduce(tensor)
    return tensor


def any_rank(flag: bool, device: "torch.device") -> bool:
    import torch

    return bool(summed(torch.tensor(int(flag), device=device))) if world_size() > 1 else flag


def gathered(value: T) -> list[T]:
    """Return every rank's value, by rank."""
    values = [value] * world_size()
    if world_size() > 1:
        _distributed().all_gather_object(values, value)
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 while the others wait. All get its result, or the error that stopped it."""
    if world_size() == 1:
        return work()
    outcome: list = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (InputError, OSError) as error:
            outcome[1] = error
    _distributed().broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]
