"""The Ranks protocol on Horovod."""

import math
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch_runstats import RunningStats

import hvdtrain
from hvdtrain.distributed import batchnorm, devices, runstats, threads
from hvdtrain.distributed.engine import DEFAULT_TIMEOUT, Engine, start
from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.distributed.mixin.gradients import FlatGradientSum, GradientSum
from hvdtrain.distributed.sampler import assign_by_cost
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.agreement import require_equal
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.formats import Format
from hvdtrain.runtime.ranks import Ranks, SingleProcess

T = TypeVar("T")

MESSAGE = Format("hvdtrain-message")


def single_process(device: devices.DeviceChoice) -> Ranks:
    return SingleProcess(devices.claim_device(device, local_rank=0, local_size=1))


def join_ranks(
    device: devices.DeviceChoice = "auto", timeout: float = DEFAULT_TIMEOUT, interface: str | None = None
) -> Ranks:
    """Meet the launcher's other ranks, claim this one's device and take its share of the node's cores."""
    launch = detect_launch()
    if launch is None or launch.size == 1:
        return single_process(device)
    engine = start(launch, timeout, interface)
    ranks = HorovodRanks(engine, devices.claim_device(device, engine.local_rank, engine.local_size))

    host, cores = socket.gethostname(), usable_cores()
    gpu = devices.gpu_identity(ranks.device)
    places = engine.gather({"host": host, "cores": cores, "gpu": gpu, "version": hvdtrain.__version__})
    versions = [{"the version of hvdtrain": place.get("version", "an earlier one")} for place in places]
    require_equal(versions, "Install the same version on every host.")
    devices.refuse_shared_gpus([place["gpu"] for place in places])
    threads.use_threads(threads.thread_share(cores, [place["cores"] for place in places if place["host"] == host]))
    return ranks


class HorovodRanks(Ranks):
    """Tensors cross as safetensors bytes, and are moved to the local device on arrival.

    Horovod's `allgather_object` pickles and puts a CUDA tensor on the sender's GPU, and its
    `broadcast_optimizer_state` takes a hidden step.
    """

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self._engine, self.device = engine, device
        self.rank, self.size, self.is_writer = engine.rank, engine.size, engine.rank == 0

    def share(self, costs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(assign_by_cost(costs, self.size) == self.rank)

    def gather(self, value: T, time_limit: bool = False) -> list[T]:
        return self._engine.gather(value, self._engine.timeout if time_limit else None)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Through host memory, which works with every build of Horovod."""
        name = f"hvdtrain.sum.{tensor.dtype}.{tensor.numel()}"
        return self._engine.sum(tensor.cpu(), name).to(tensor.device)

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
        """Through host memory too."""
        width = math.prod(rows.shape[1:])
        values, sizes = self._engine.all_to_all(rows.cpu().flatten(), [count * width for count in counts])
        return values.view(len(values) // width, *rows.shape[1:]).to(rows.device), [size // width for size in sizes]

    def broadcast(self, state: T) -> T:
        content = self._engine.gather_bytes(tensor_files.encode(state, MESSAGE) if self.is_writer else b"")[0]
        return state if self.is_writer else tensor_files.decode(content, MESSAGE, lambda t: t.to(self.device))

    def broadcast_state(self, *objects: Any) -> None:
        states = self.broadcast([item.state_dict() for item in objects] if self.is_writer else [])
        if not self.is_writer:
            for item, state in zip(objects, states, strict=True):
                item.load_state_dict(state)

    def distribute(self, *objects: Any, summing: type[GradientSum] = FlatGradientSum) -> None:
        for item in objects:
            if isinstance(item, torch.nn.Module):
                batchnorm.synchronise(self._engine, item)
            if isinstance(item, torch.optim.Optimizer) and item not in self._engine.gradient_sums:
                self._engine.gradient_sums[item] = summing(self._engine, item)
        self.broadcast_state(*objects)

    def reduce_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        flags: Sequence[float] = (),
        meanwhile: Callable[[], object] | None = None,
    ) -> list[float]:
        if optimizer not in self._engine.gradient_sums:
            raise ValueError("Pass the optimizer to distribute() before reducing its gradients.")
        return self._engine.gradient_sums[optimizer].reduce(optimizer, flags, *filter(None, [meanwhile]))

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        batchnorm.wait_for_running_ranks(self._engine)
        state = runstats.get_state(stats)
        parts = self._engine.gather_bytes(tensor_files.encode(state, MESSAGE), timeout=self._engine.timeout)
        received = [tensor_files.decode(part, MESSAGE) for part in parts]
        home = state[0].device if state[0].is_cpu else self.device
        return runstats.with_state(stats, runstats.merge_states(received, home))
