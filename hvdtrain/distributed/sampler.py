"""Global batches that depend only on the seed and the epoch, divided between ranks by cost."""

import heapq
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from hvdtrain.distributed.engine import Engine
from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.runtime.agreement import require_equal

T = TypeVar("T")


def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return the shuffled order of `count` samples in an epoch."""
    # RandomState's stream is frozen, so a run resumes in the same order under any NumPy.
    return np.random.RandomState([seed, epoch]).permutation(count)


def assign_by_cost(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Return the rank of each item. The costliest go first, each to the rank with the least so far."""
    owners = np.empty(len(costs), dtype=np.int64)
    loads = [(0.0, 0, rank) for rank in range(ranks)]  # a heap of each rank's cost, number of items and rank
    order = np.argsort(-np.asarray(costs, dtype=np.float64), kind="stable")
    for item in order:
        load, item_count, rank = loads[0]
        owners[item] = rank
        heapq.heapreplace(loads, (load + float(costs[item]), item_count + 1, rank))
    return owners


class BalancedBatchSampler:
    """A `batch_sampler` for a torch or PyG DataLoader that gives this rank its share of each global batch.

    `costs` has a number for each sample, such as its edges or its length. `batch_size` counts over all ranks.
    No sample is dropped or repeated, so a rank's share of a batch can be empty, and is then left out. A loop
    without collectives, such as validation, can use the loader as it is. A training loop uses `steps`.
    """

    def __init__(
        self, costs: Sequence[float] | np.ndarray, batch_size: int, shuffle: bool = True, seed: int = 0
    ) -> None:
        self._costs = np.asarray(costs, dtype=np.float64)
        if batch_size < 1 or self._costs.ndim != 1 or not (self._costs >= 0).all():
            raise ValueError("batch_size must be at least 1, and costs must be one number of 0 or more per sample.")
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        launch = detect_launch()
        self._rank = launch.rank if launch else 0
        self._ranks = launch.size if launch else 1
        self.set_epoch(0)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch's order. `start` skips that many global batches, to resume on any number of ranks."""
        self._epoch = epoch
        self._start = start

    def __iter__(self) -> Iterator[list[int]]:
        return (share.tolist() for _, share in self._plan() if len(share))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def steps(self, loader: Iterable[T], epoch: int, start: int = 0) -> Iterator[tuple[T | None, np.ndarray]]:
        """Yield for each step this rank's batch from `loader` or None, and the global batch's indices.

        Divide a sum of losses by a count over those indices, and step the optimizer even without a batch.
        """
        self.set_epoch(epoch, start)
        self._require_one_plan()
        batches = iter(loader)
        for indices, share in self._plan():
            batch = next(batches) if len(share) else None
            yield batch, indices

    def _require_one_plan(self) -> None:
        """Refuse ranks with different plans, which would repeat some samples and miss others."""
        engine = Engine.current
        if engine is None:
            return
        plan = {
            "the number of samples": len(self._costs),
            "the checksum of the samples' costs": zlib.crc32(self._costs.tobytes()),
            "the sampler's batch_size": int(self._batch_size),
            "the sampler's shuffle": bool(self._shuffle),
            "the sampler's seed": int(self._seed) if self._shuffle else None,
            "the epoch": int(self._epoch),
            "the first step": int(self._start),
        }
        require_equal(engine.gather(plan), "Give BalancedBatchSampler the same data and arguments on every rank.")
        engine.divides_batches = True

    def _plan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of each global batch, and those of this rank's share of it."""
        count = len(self._costs)
        order = epoch_order(count, self._seed, self._epoch) if self._shuffle else np.arange(count)
        for first in range(self._start * self._batch_size, count, self._batch_size):
            indices = order[first : first + self._batch_size]
            owners = assign_by_cost(self._costs[indices], self._ranks)
            yield indices, indices[owners == self._rank]
