"""HorovodMixin: exact data-parallel training for any trainer class."""

import itertools
import os
import socket
from collections.abc import Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch_runstats import RunningStats

from hvdtrain import tensor_files
from hvdtrain.distributed import batchnorm, devices, engine, runstats
from hvdtrain.distributed.gradients import GradientSum
from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.distributed.sampler import assign_by_cost

T = TypeVar("T")

_MESSAGE = ("hvdtrain-message", 1)
_gradient_sums: WeakKeyDictionary[torch.optim.Optimizer, GradientSum] = WeakKeyDictionary()
_optimizer_numbers = itertools.count()


class HorovodMixin:
    """Put this before a trainer class: `class Parallel(HorovodMixin, MyTrainer)`.

    The ranks meet, and `local_device` is chosen, before the trainer's own `__init__` runs. Every rank must
    call the methods that communicate, in the same order. Without a launcher they do what one process
    would, and Horovod is not imported.
    """

    rank = 0
    world_size = 1
    is_writer = True
    local_device: torch.device
    _engine: engine.Engine | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A trainer that has this hook calls it first thing, with settings from its own config.
        if not hasattr(super(), "join_ranks"):
            self.join_ranks()
        super().__init__(*args, **kwargs)

    def join_ranks(
        self,
        device: devices.DeviceChoice = "auto",
        timeout: float = engine.DEFAULT_TIMEOUT,
        interface: str | None = None,
    ) -> torch.device:
        """Start Horovod, claim this rank's device and take its share of the node's cores."""
        launch = detect_launch()
        if launch is None or launch.size == 1:
            self.local_device = devices.claim_device(device, local_rank=0, local_size=1)
            return self.local_device
        self._engine = ranks = engine.start(launch, timeout, interface)
        self.rank, self.world_size, self.is_writer = ranks.rank, ranks.size, ranks.rank == 0
        self.local_device = devices.claim_device(device, ranks.local_rank, ranks.local_size)

        host, cores = socket.gethostname(), devices.usable_cores()
        seats = ranks.gather({"host": host, "cores": cores, "gpu": devices.gpu_identity(self.local_device)})
        devices.refuse_shared_gpus([seat["gpu"] for seat in seats])
        if "OMP_NUM_THREADS" not in os.environ:
            share = devices.thread_share(cores, [seat["cores"] for seat in seats if seat["host"] == host])
            torch.set_num_threads(min(share, torch.get_num_threads()))
        return self.local_device

    def share(self, costs: np.ndarray) -> np.ndarray:
        """The positions of the items that this rank handles, so that all ranks' costs are about equal."""
        return np.flatnonzero(assign_by_cost(costs, self.world_size) == self.rank)

    def gather(self, value: T, patient: bool = True) -> list[T]:
        """A JSON value from every rank, in rank order. Unless `patient`, the wait ends at the timeout."""
        if self._engine is None:
            return [value]
        return self._engine.gather(value, None if patient else self._engine.timeout)

    def distribute(self, *objects: Any) -> None:
        """Prepare models, optimizers, and anything else with a `state_dict`, in place.

        All get rank 0's state. From now on an optimizer's `step` first sums the gradients over the ranks,
        and a model's batch normalisation takes its statistics over all ranks' samples.
        """
        if self._engine is None:
            return
        for item in objects:
            if isinstance(item, torch.nn.Module):
                batchnorm.synchronise(item)
            if isinstance(item, torch.optim.Optimizer) and item not in _gradient_sums:
                name = f"hvdtrain.gradients{next(_optimizer_numbers)}"
                _gradient_sums[item] = GradientSum(self._engine, item, name)
        self.broadcast_state(*objects)

    def broadcast_state(self, *objects: Any) -> None:
        """Load rank 0's `state_dict` of each object on every other rank. No optimizer step is taken."""
        if self._engine is None:
            return
        content = b""
        if self.is_writer:
            content = tensor_files.encode([item.state_dict() for item in objects], *_MESSAGE)
        content = self._engine.gather_bytes(content)[0]
        if not self.is_writer:
            states = tensor_files.decode(content, *_MESSAGE, place=lambda t: t.to(self.local_device))
            for item, state in zip(objects, states, strict=True):
                item.load_state_dict(state)

    def reduce_gradients(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients before `step` would, to clip or inspect them. Returns the sums of `flags`."""
        if self._engine is None:
            return list(flags)
        if optimizer not in _gradient_sums:
            raise ValueError("Pass the optimizer to distribute() before reducing its gradients.")
        return _gradient_sums[optimizer].reduce(optimizer, flags)

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        """A RunningStats over all ranks' samples. `stats` is left as it is, so nothing counts twice."""
        if self._engine is None:
            return stats
        batchnorm.wait_for_running_ranks()
        state = runstats.get_state(stats)
        parts = self._engine.gather_bytes(tensor_files.encode(state, *_MESSAGE), timeout=self._engine.timeout)
        received = [tensor_files.decode(part, *_MESSAGE) for part in parts]
        home = state[0].device if state[0].is_cpu else self.local_device
        return runstats.with_state(stats, runstats.merge_states(received, home))
