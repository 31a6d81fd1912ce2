"""The hooks through which work is shared, as they behave on one process.

HorovodMixin overrides each of them, and that is the whole of distribution.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch_runstats import RunningStats

from hvdtrain.distributed.devices import DeviceChoice, claim_device

T = TypeVar("T")


class RankHooks:
    is_writer = True
    """Whether this process writes files and prints."""

    def join_ranks(
        self, device: DeviceChoice = "auto", timeout: float = 600, interface: str | None = None
    ) -> torch.device:
        """Meet the other processes, and return the device that this one computes on."""
        return claim_device(device, local_rank=0, local_size=1)

    def share(self, costs: np.ndarray) -> np.ndarray:
        """The positions, ascending, of the items that this process handles."""
        return np.arange(len(costs))

    def gather(self, value: T, patient: bool = True) -> list[T]:
        """A JSON value from every process, in order. Unless `patient`, a late one counts as frozen."""
        return [value]

    def distribute(self, *objects: Any) -> None:
        """Give models and optimizers the writer's state, and make the optimizers sum their gradients."""

    def broadcast_state(self, *objects: Any) -> None:
        """Give objects with a `state_dict` the writer's state."""

    def reduce_gradients(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients over the processes, and return the sums of `flags`."""
        return list(flags)

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        """The statistics over the samples of all processes."""
        return stats


def on_writer(ranks: RankHooks, work: Callable[[], T]) -> T:
    """Do `work` once, and give every process its result, which must be a JSON value."""
    return ranks.gather([work()] if ranks.is_writer else [])[0][0]
