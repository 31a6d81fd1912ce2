"""HorovodMixin: exact data-parallel training for any trainer class."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch_runstats import RunningStats

from hvdtrain.distributed.devices import DeviceChoice
from hvdtrain.distributed.engine import DEFAULT_TIMEOUT, Engine
from hvdtrain.distributed.horovod_ranks import HorovodRanks, join_ranks
from hvdtrain.distributed.mixin.gradients import GradientSum
from hvdtrain.distributed.mixin.loop_checks import watch_for_undistributed_steps
from hvdtrain.distributed.mixin.shared_loader import Cost, shared_loader
from hvdtrain.distributed.mixin.whole_batch import gather_batch
from hvdtrain.runtime.ranks import Ranks, SingleProcess

T = TypeVar("T")


class RankMethods:
    """A `Ranks` as the methods and attributes of a trainer. HorovodMixin and hvdtrain's Trainer share them."""

    rank = 0
    world_size = 1
    is_writer = True
    local_device: torch.device
    _job_ranks: Ranks = SingleProcess()

    def _use_ranks(self, ranks: Ranks) -> torch.device:
        """Become one of `ranks`, and return this rank's device."""
        self._job_ranks = ranks
        self.rank = ranks.rank
        self.world_size = ranks.size
        self.is_writer = ranks.is_writer
        self.local_device = ranks.device
        return ranks.device

    def share(self, costs: np.ndarray) -> np.ndarray:
        """The positions of the items that this rank handles, so that all ranks' costs are about equal."""
        return self._job_ranks.share(costs)

    def gather(self, value: T, patient: bool = True) -> list[T]:
        """A JSON value from every rank, in rank order. `patient=False` gives up at the timeout."""
        try:
            sent = json.loads(json.dumps(value))  # one process gets what several would
        except TypeError as error:
            raise TypeError(
                f"gather takes only what JSON can represent ({error}). Convert tensors and arrays with .tolist()."
            ) from None
        return self._job_ranks.gather(sent, time_limit=not patient)

    def distribute(self, *objects: Any) -> None:
        """Prepare models, optimizers, and anything else with a `state_dict`, in place.

        All get rank 0's state. From now on an optimizer's `step` first sums the gradients over the ranks,
        and a model's batch normalisation takes its statistics over all ranks' samples.
        """
        self._job_ranks.distribute(*objects)
        if isinstance(self._job_ranks, HorovodRanks):
            engine = self._job_ranks.engine
            for item in objects:
                if isinstance(item, torch.optim.Optimizer) and item not in engine.gradient_sums:
                    engine.gradient_sums[item] = GradientSum(engine, item)

    def broadcast_state(self, *objects: Any) -> None:
        """Load rank 0's `state_dict` of each object on every other rank. No optimizer step is taken."""
        self._job_ranks.broadcast_state(*objects)

    def reduce_gradients(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients before `step` would, to clip or inspect them. Returns the sums of `flags`."""
        numbers = [float(flag) for flag in flags]
        if not isinstance(self._job_ranks, HorovodRanks):
            return numbers
        gradient_sum = self._job_ranks.engine.gradient_sums.get(optimizer)
        if gradient_sum is None:
            raise ValueError("Pass the optimizer to distribute() before reducing its gradients.")
        return gradient_sum.reduce(optimizer, numbers)

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        """A RunningStats over all ranks' samples. `stats` is left as it is, so nothing counts twice."""
        return self._job_ranks.merge_stats(stats)


class HorovodMixin(RankMethods):
    """Put this first among a trainer's base classes. The trainer must then call `distribute` and share its data.

    The ranks meet, and `local_device` is chosen, before the trainer's own `__init__` runs. A trainer that has a
    `join_ranks` of its own calls that itself, with its own settings. Every rank must call the methods that
    communicate, in the same order. Without a launcher they do what one process would, and Horovod is not imported.
    """

    _trainer_joins = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        later_bases = cls.__mro__[cls.__mro__.index(HorovodMixin) + 1 :]
        cls._trainer_joins = any("join_ranks" in vars(base) for base in later_bases)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not self._trainer_joins:
            self.join_ranks()
        super().__init__(*args, **kwargs)

    @staticmethod
    def on(device: DeviceChoice, timeout: float = DEFAULT_TIMEOUT) -> "HorovodMixin":
        """The mixin's methods without a trainer, on a chosen kind of device."""
        mixin = HorovodMixin.__new__(HorovodMixin)
        mixin.join_ranks(device, timeout)
        return mixin

    @property
    def horovod_ranks(self) -> HorovodRanks | None:
        """The ranks behind these methods, or None in a lone process."""
        return self._job_ranks if isinstance(self._job_ranks, HorovodRanks) else None

    def share_batches(self, loader: DataLoader, cost: Cost | None = None) -> DataLoader:
        """A loader that gives this rank its share of each of `loader`'s batches, as rank 0 draws them.

        `cost` gives the work for a sample of the dataset. A rank whose share is empty gets a stand-in, so that it can
        run the same code, and `gather_batch` discards that.
        """
        ranks = self.horovod_ranks
        return loader if ranks is None else shared_loader(ranks.engine, loader, cost)

    def gather_batch(self, values: T, frame_indices: Collection[str] = ()) -> T:
        """The predictions and labels of the whole batch: each tensor in `values`, with the rows of all ranks.

        A backward pass through them leaves the gradient of one process, and every rank must make it. A rank without
        samples may give None. The keys in `frame_indices` hold each atom's frame, and are counted on from rank to rank.
        """
        ranks = self.horovod_ranks
        return values if ranks is None else gather_batch(ranks, values, frame_indices)

    def output_folder(self, path: str | os.PathLike[str]) -> str:
        """`path` on rank 0, and elsewhere a folder that is deleted at the end. It is for code that always writes."""
        if self.is_writer:
            return os.fspath(path)
        folder = tempfile.mkdtemp(prefix=f"hvdtrain-rank-{self.rank}-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def join_ranks(
        self, device: DeviceChoice = "auto", timeout: float = DEFAULT_TIMEOUT, interface: str | None = None
    ) -> torch.device:
        """Start Horovod, claim this rank's device and take its share of the node's cores."""
        local_device = self._use_ranks(join_ranks(device, timeout, interface))
        if Engine.current is not None and self.is_writer:
            watch_for_undistributed_steps(Engine.current)
        return local_device
