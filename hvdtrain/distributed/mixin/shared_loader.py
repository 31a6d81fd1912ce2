"""A copy of a user's DataLoader that gives this rank its share of each of the loader's own batches."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from hvdtrain.distributed.engine import Engine
from hvdtrain.distributed.sampler import BalancedBatchSampler, assign_by_cost
from hvdtrain.runtime.agreement import require_equal
from hvdtrain.runtime.errors import InputError

Cost = Callable[[Any], float]  # of one sample of the dataset


@dataclass
class Share:
    """One batch of a loader, as it is dealt out."""

    loader: DataLoader
    by_rank: list[list[int]]  # the indices of each rank's samples
    rank: int
    was_gathered: bool = False

    @property
    def is_empty(self) -> bool:
        return not self.by_rank[self.rank]

    @property
    def counts(self) -> list[int]:
        return [len(indices) for indices in self.by_rank]

    def indices(self) -> list[int]:
        """What this rank loads. If its share is empty, that is a stand-in from the same batch."""
        return self.by_rank[self.rank] or [indices for indices in self.by_rank if indices][-1][:1]

    def load(self) -> Any:
        """Load this rank's batch anew, in this process."""
        return self.loader.collate_fn([self.loader.dataset[index] for index in self.indices()])


def shared_loader(engine: Engine, loader: DataLoader, cost: Cost | None) -> DataLoader:
    """Return a loader of the same class and with the same workers, which yields one share for each batch."""
    if isinstance(loader, _Sharing):
        return loader
    _require_shareable(engine, loader)
    # A DataLoader refuses a new sampler, and its subclasses' constructors cannot be called in any one way.
    shared: Any = object.__new__(type(type(loader).__name__, (_Sharing, type(loader)), {}))
    vars(shared).update(vars(loader), batch_sampler=_ShareSampler(engine, loader, cost), _iterator=None)
    return shared


def _require_shareable(engine: Engine, loader: DataLoader) -> None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler:
        raise InputError(
            "These batches cannot be shared between ranks. Use a torch DataLoader with a batch_size or a "
            "batch_sampler, on a dataset that has an index and at least one batch."
        )
    samplers = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    for sampler in samplers:
        if isinstance(sampler, BalancedBatchSampler) or getattr(sampler, "num_replicas", 1) > 1:
            raise InputError(f"{type(sampler).__name__} already divides the data. Use the sampler of one process.")
    if not getattr(loader, "in_order", True):
        raise InputError("The ranks must take their batches in the same order. Remove in_order=False from the loader.")
    facts = {
        "the loader's number of samples": len(loader.dataset),  # type: ignore[arg-type]
        "the loader's number of workers": loader.num_workers,
        "the loader's prefetch_factor": loader.prefetch_factor,
    }
    require_equal(engine.gather(facts), "Make the same loader on every rank.")


class _ShareSampler:
    """Deals out the batches that rank 0's sampler draws. Other attributes are those of the loader's own sampler."""

    def __init__(self, engine: Engine, loader: DataLoader, cost: Cost | None) -> None:
        self.engine = engine
        self.dealt: deque[Share] = deque()  # workers load ahead of the loop
        self._loader = loader
        self._batches: Any = loader.batch_sampler
        self._cost = cost
        self._known_costs: dict[int, float] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        engine = self.engine
        self.dealt.clear()
        # Batches are drawn one by one, so that random numbers are used up as they are in one process.
        for drawn in self._batches:
            batch = engine.gather([int(index) for index in drawn], engine.timeout)[0]
            owners = assign_by_cost(self._costs(batch), engine.size)
            by_rank = [np.array(batch)[owners == rank].tolist() for rank in range(engine.size)]
            share = Share(self._loader, by_rank, engine.rank)
            self.dealt.append(share)
            yield share.indices()

    def _costs(self, batch: Sequence[int]) -> np.ndarray:
        """The ranks divide the work of loading the samples whose cost is not known yet."""
        if self._cost is None:
            return np.ones(len(batch))
        engine = self.engine
        unknown = [index for index in batch if index not in self._known_costs]
        if unknown:
            measured = []
            for index in unknown[engine.rank :: engine.size]:
                measured.append((index, float(self._cost(self._loader.dataset[index]))))
            for of_rank in engine.gather(measured, engine.timeout):
                self._known_costs.update(of_rank)
        return np.array([self._known_costs[index] for index in batch])


class _Sharing:
    """Comes before a loader's class, and tells the engine which share the loop is working on."""

    batch_sampler: _ShareSampler

    def __iter__(self) -> Iterator[Any]:
        # The loader's own iterator is made at once, since that draws a random number.
        return self._with_shares(super().__iter__())  # type: ignore[misc]

    def _with_shares(self, batches: Iterator[Any]) -> Iterator[Any]:
        engine = self.batch_sampler.engine
        for batch in batches:
            share = engine.share = self.batch_sampler.dealt.popleft()
            try:
                yield batch
            finally:
                if engine.share is share:
                    engine.share = None
            if 0 in share.counts and not share.was_gathered:
                raise InputError(
                    "A batch had fewer samples than there are ranks, so some ranks got a stand-in, which only "
                    "gather_batch discards. Call it on each batch of share_batches, before you take the next."
                )
