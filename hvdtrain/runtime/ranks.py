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

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
        """Send the first `counts[0]` rows to process 0, and so on. Return the rows that arrive and their counts."""

    def broadcast(self, state: T) -> T:
        """Return the writer's nested tensors and plain values. What it has on a GPU arrives on this one's GPU."""

    def broadcast_state(self, *objects: Any) -> None:
        """Give objects with a `state_dict` the writer's state."""

    def distribute(self, *objects: Any) -> None:
        """Give the objects the writer's state, and make the batch normalisation of modules span the ranks."""

    def sum_gradient(
        self, gradient: torch.Tensor, flags: Sequence[float], meanwhile: Callable[[], object] | None = None
    ) -> tuple[torch.Tensor, list[float]]:
        """Return the sums of a flat gradient and of some flags, from one collective. `meanwhile` fills the wait."""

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

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
        return rows.clone(), list(counts)

    def broadcast(self, state: T) -> T:
        return state

    def broadcast_state(self, *objects: Any) -> None:
        pass

    def distribute(self, *objects: Any) -> None:
        pass

    def sum_gradient(
        self, gradient: torch.Tensor, flags: Sequence[float], meanwhile: Callable[[], object] | None = None
    ) -> tuple[torch.Tensor, list[float]]:
        return gradient, list(flags)

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        return stats


def on_writer(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do `work` once, and give every process its result, which must be a JSON value."""
    result = work() if ranks.is_writer else None
    return cast(T, ranks.gather(result)[0])
