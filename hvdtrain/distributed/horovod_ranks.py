"""Joining a job's ranks, and the Ranks protocol on Horovod. `runtime.ranks` says what each method does."""

import logging
import math
import socket
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch_runstats import RunningStats

import hvdtrain
from hvdtrain.distributed import batchnorm, devices, runstats, threads
from hvdtrain.distributed.engine import DEFAULT_TIMEOUT, Engine, start
from hvdtrain.distributed.failures import abandoning_lost_ranks
from hvdtrain.distributed.hosts import HostConnections
from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.distributed.sampler import assign_by_cost
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.agreement import require_equal
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.formats import Format
from hvdtrain.runtime.ranks import Ranks, SingleProcess, beside

log = logging.getLogger(__name__)

T = TypeVar("T")

MESSAGE = Format("hvdtrain-message")


def single_process(device: devices.DeviceChoice) -> Ranks:
    """Claim a device, and return the ranks of a process that works alone."""
    return SingleProcess(devices.claim_device(device, local_rank=0, local_size=1))


def join_ranks(
    device: devices.DeviceChoice = "auto", timeout: float = DEFAULT_TIMEOUT, interface: str | None = None
) -> Ranks:
    """Meet the launcher's other ranks, claim this one's device and take its share of the node's cores."""
    launch = detect_launch()
    if launch is None or launch.size == 1:
        return single_process(device)
    engine = start(launch, timeout, interface)
    local_device = devices.claim_device(device, engine.local_rank, engine.local_size)

    host = socket.gethostname()
    cores = usable_cores()
    gpu = devices.gpu_identity(local_device)
    # A plain dict, so that even a rank with another version of hvdtrain can read it.
    report = {"host": host, "cores": cores, "gpu": gpu, "version": hvdtrain.__version__}
    peers = engine.gather(report | {"patched": engine.direct.is_built})

    versions = [{"the version of hvdtrain": peer.get("version", "an earlier one")} for peer in peers]
    require_equal(versions, "Install the same version on every host.")

    gpus = [peer["gpu"] for peer in peers]
    devices.refuse_shared_gpus(gpus)
    engine.gpu = _gpu_for_collectives(engine, local_device, all_have_gpus=all(gpus))
    _choose_collectives(engine, [peer["host"] for peer in peers if not peer["patched"]])
    if any(peer["host"] != host for peer in peers):
        engine.hosts = HostConnections(engine.gather)

    cores_of_local_ranks = [peer["cores"] for peer in peers if peer["host"] == host]
    threads.use_threads(threads.thread_share(cores, cores_of_local_ranks))
    return HorovodRanks(engine, local_device)


def _choose_collectives(engine: Engine, unpatched_hosts: list[str]) -> None:
    """Use direct collectives if every host's Horovod has them."""
    if unpatched_hosts:
        log.warning(
            "Horovod on %s lacks hvdtrain's patches, so every step waits longer for the other ranks, and a lost host "
            "is noticed only after cluster.timeout. Run `hvdtrain install-horovod`.",
            ", ".join(dict.fromkeys(unpatched_hosts)),
        )
        return
    if not engine.direct.works_on_host and engine.gpu is None:
        log.info("Horovod runs on MPI, where it negotiates every sum. For small steps, its Gloo build is quicker.")
    engine.use_direct_collectives(on_host=engine.direct.works_on_host)


def _gpu_for_collectives(engine: Engine, device: torch.device, all_have_gpus: bool) -> torch.device | None:
    """Return this rank's GPU if tensors can go straight between GPUs, and None if they go through the host."""
    if not all_have_gpus:
        return None
    if engine.hvd.nccl_built():
        return device
    log.warning(
        "This Horovod has no GPU operations, so gradients travel through host memory, which is slower. %s",
        devices.how_to_get_nccl(),
    )
    return None


class HorovodRanks(Ranks):
    """The ranks of a Horovod job. State crosses as safetensors bytes, and is moved to the local device on arrival.

    Horovod's `allgather_object` pickles and puts a CUDA tensor on the sender's GPU, and its
    `broadcast_optimizer_state` takes a hidden step.
    """

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine = engine
        self.device = device
        self.rank = engine.rank
        self.size = engine.size
        self.is_writer = engine.rank == 0

    def share(self, costs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(assign_by_cost(costs, self.size) == self.rank)

    def gather(self, value: T, time_limit: bool = False) -> list[T]:
        return self.engine.gather(value, self.engine.timeout if time_limit else None)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        with abandoning_lost_ranks():
            return self.engine.sum(tensor, f"hvdtrain.sum.{tensor.dtype}.{tensor.numel()}")

    def fill_in(self, rows: torch.Tensor, counts: Sequence[int]) -> None:
        width = math.prod(rows.shape[1:])
        with abandoning_lost_ranks():
            self.engine.fill_in(rows.view(-1), [count * width for count in counts])

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int], arriving: Sequence[int]) -> torch.Tensor:
        width = math.prod(rows.shape[1:])
        value_counts = [count * width for count in counts]
        with abandoning_lost_ranks():
            values = self.engine.all_to_all(rows.flatten(), value_counts, [count * width for count in arriving])
        return values.view(sum(arriving), *rows.shape[1:])

    def sum_gradient(self, gradient: torch.Tensor, flags: Sequence[float]) -> tuple[torch.Tensor, torch.Tensor]:
        engine = self.engine
        batchnorm.wait_for_running_ranks(engine)
        engine.sums_gradients = True
        joined = torch.cat([gradient, beside(gradient, flags)])
        with abandoning_lost_ranks():
            total = engine.sum(joined, f"hvdtrain.gradient.{joined.dtype}.{len(joined)}", in_place=True)
        return total[: len(gradient)], total[len(gradient) :]

    def broadcast(self, state: T) -> T:
        # As a gather, so that the ranks hear of it if the writer fails before it gets here.
        if self.is_writer:
            self.engine.gather_bytes(tensor_files.encode(state, MESSAGE))
            return state
        content = self.engine.gather_bytes(b"")[0]
        return tensor_files.decode(content, MESSAGE, lambda tensor: tensor.to(self.device))

    def gather_state(self, state: T, time_limit: bool = True) -> list[T]:
        """Return every rank's nested tensors and plain values. What one has on a GPU arrives on this one's GPU."""
        timeout = self.engine.timeout if time_limit else None
        with abandoning_lost_ranks():
            contents = self.engine.gather_bytes(tensor_files.encode(state, MESSAGE), timeout=timeout)
        return [tensor_files.decode(content, MESSAGE, lambda tensor: tensor.to(self.device)) for content in contents]

    def broadcast_state(self, *objects: Any) -> None:
        if self.is_writer:
            self.broadcast([item.state_dict() for item in objects])
            return
        states: list[Any] = self.broadcast([])
        for item, state in zip(objects, states, strict=True):
            item.load_state_dict(state)

    def distribute(self, *objects: Any) -> None:
        for item in objects:
            if isinstance(item, torch.nn.Module):
                batchnorm.synchronise(self.engine, item)
        self.broadcast_state(*objects)

    def merge_stats(self, stats: RunningStats) -> RunningStats:
        batchnorm.wait_for_running_ranks(self.engine)
        means, counts = runstats.get_state(stats)
        states = self.gather_state((means, counts))
        device = means.device if means.is_cpu else self.device
        return runstats.with_state(stats, runstats.merge_states(states, device))
