"""How work is shared between processes, and what that comes to for one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import torch
from torch_runstats import RunningStats

T = TypeVar("T")


class Ranks(Protocol):
    """The processes of a job, as one of them sees them. All make the same calls in the same order, except `share`."""

    rank: int
    size: int
    is_writer: bool  # the one process that writes files and prints
    device: torch.device

    def share(self, costs: np.ndarray) -> np.ndarray:
        """Return the ascending positions of the items that this process handles. All get about equal costs."""

    def gather(self, value: T, time_limit: bool = False) -> list[T]:
        """Return a JSON value from every process, in order. With `time_limit`, a late process counts as frozen."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of all processes' tensors, on the device of this one's."""

    def fill_in(self, rows: torch.Tensor, counts: Sequence[int]) -> None:
        """Overwrite the first `counts[0]` rows of a contiguous tensor with those of process 0, and so on."""

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int], arriving: Sequence[int]) -> torch.Tensor:
        """Send the first `counts[0]` rows to process 0, and so on. Return those that arrive, as many as `arriving`."""

    def broadcast(self, state: T) -> T:
        """Return the writer's nested tensors and plain values. What it has on a GPU arrives on this one's GPU."""

    def broadcast_state(self, *objects: Any) -> None:
        """Give objects with a `state_dict` the writer's state."""

    def distribute(self, *objects: Any) -> None:
        """Give the objects the writer's state, and make the batch normalisation of modules span the ranks."""

    def sum_gradient(self, gradient: torch.Tensor, flags: Sequence[float]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the sums of a flat gradient and of some flags, from one collective and on the gradient's device."""

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        """Return the statistics over the samples of all processes."""


class SingleProcess(Ranks):
    """The ranks of a job that has only this process, so that nothing is sent."""

    rank = 0
    size = 1
    is_writer = True

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def share(self, costs: np.ndarray) -> np.ndarray:
        return np.arange(len(costs))

    def gather(self, value: T, time_limit: bool = False) -> list[T]:
        return [value]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def fill_in(self, rows: torch.Tensor, counts: Sequence[int]) -> None:
        pass

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int], arriving: Sequence[int]) -> torch.Tensor:
        return rows.clone()

    def broadcast(self, state: T) -> T:
        return state

    def broadcast_state(self, *objects: Any) -> None:
        pass

    def distribute(self, *objects: Any) -> None:
        pass

    def sum_gradient(self, gradient: torch.Tensor, flags: Sequence[float]) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, beside(gradient, flags)

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        return stats


def beside(tensor: torch.Tensor, numbers: Sequence[float]) -> torch.Tensor:
    """Return numbers with a tensor's dtype and device. Unlike `new_tensor`, this does not wait for a GPU."""
    return torch.tensor(numbers, dtype=tensor.dtype, device="cpu").to(tensor.device, non_blocking=True)


def on_writer(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do `work` once, and give every process its result, which must be a JSON value."""
    result = work() if ranks.is_writer else None
    return cast(T, ranks.gather(result)[0])
