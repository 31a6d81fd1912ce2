"""Starting Horovod, and the collectives that everything else is built from."""

import itertools
import json
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hvdtrain.distributed.direct import Direct, DirectError
from hvdtrain.distributed.gpu_watch import GpuWatch
from hvdtrain.distributed.hosts import HostConnections
from hvdtrain.distributed.launchers import Launch
from hvdtrain.runtime.errors import ExplainedError, InputError, show

DEFAULT_TIMEOUT = 600.0
NOT_INSTALLED = "Horovod is not installed"
LOST_RANK = (
    "Another rank has failed, was killed, or has not answered within cluster.timeout. If it gave a cause, that is "
    "above. Run the same command to resume."
)
_GLOO_TIMEOUT = re.compile("Timed out waiting|Application timeout")
_FOR_EVER = 1e8  # seconds
_IDLE_SECONDS = 2  # more than Horovod's thread sleeps when it has nothing to do

# Horovod joins what it gathers end to end, so each rank's bytes begin with their length and whether they are a failure.
_PACKET_HEADER = struct.Struct("<Q?")


class RankLostError(ExplainedError):
    """This rank is well, but cannot go on because of another."""


def horovod_problem() -> str | None:
    """Return why Horovod cannot be used with this torch, or None if it can. This does not import it."""
    try:
        record = Path(str(metadata.distribution("horovod").locate_file("horovod/metadata.json")))
        built_for = json.loads(record.read_text()).get("pytorch")
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED
    except (OSError, ValueError):
        built_for = None
    if built_for is None:
        return "Horovod was built without torch support"
    if built_for != torch.__version__:
        return f"Horovod was built for torch {built_for}, but torch {torch.__version__} is installed"
    return None


def import_horovod() -> ModuleType:
    """Return the module `horovod.torch`, or refuse with the reason why it cannot be used."""
    problem = horovod_problem()
    if problem is None:
        try:
            import horovod.torch as hvd

            if hasattr(hvd, "init"):  # Horovod only prints a warning when its library is missing
                return hvd
            problem = "Horovod's compiled library is missing"
        except (ImportError, OSError) as error:
            problem = f"Horovod cannot be imported ({error})"
    raise InputError(f"{problem}, and several ranks need it. Run `hvdtrain install-horovod`.")


class Engine:
    """Horovod once the ranks have met, with a time limit on its collectives.

    Horovod starts only once in a process, so there is one engine, `Engine.current`, however many trainers a program
    makes. It is None in a lone process. Horovod matches the ranks' tensors by the `name` that a collective is given.
    Collectives are `direct` once all ranks are known to have those, and are otherwise negotiated by Horovod's thread.
    """

    current: ClassVar["Engine | None"] = None

    def __init__(self, hvd: ModuleType, timeout: float) -> None:
        self.hvd = hvd
        self.timeout = timeout
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.local_rank: int = hvd.local_rank()
        self.local_size: int = hvd.local_size()
        self.gpu: torch.device | None = None  # this rank's, if tensors can travel between the ranks' GPUs
        self.direct = Direct(hvd)
        self.hosts: HostConnections | None = None  # if there are several
        self._direct_devices: set[str] = set()  # by type
        self._gpu_watch: GpuWatch | None = None
        self._name_numbers = itertools.count()

        # Other modules keep here what must outlive a trainer.
        self.batch_norm_layers: list[Any] = []  # those that span the ranks, in the same order on all
        self.gradient_sums: WeakKeyDictionary[torch.optim.Optimizer, Any] = WeakKeyDictionary()  # the mixin's
        self.sums_gradients = False  # whether any trainer has done so, or has distributed an optimizer
        self.divides_batches = False  # whether a user's training loop has taken its share of a batch
        self.share: Any = None  # the mixin's Share of the batch that a user's loop is working on
        self.is_averaging_due = False  # at the end of the present backward pass

    def use_direct_collectives(self, on_host: bool) -> None:
        """Stop negotiating collectives, on GPUs and perhaps on the host. All ranks must agree."""
        if on_host:
            self._direct_devices.add("cpu")
        if self.gpu is not None and self._gpu_watch is None:
            nccl_id = self.gather_bytes(self.direct.new_nccl_id() if self.rank == 0 else b"", timeout=self.timeout)[0]
            self.direct.open_nccl(nccl_id, self.rank, self.size, self.gpu)
            self._gpu_watch = GpuWatch(self.direct.has_ended, self._give_up_on_gpu)
            self._direct_devices.add("cuda")

    def lost_hosts_message(self) -> str | None:
        """Return a message that names the hosts to which connections have broken, if there are any."""
        lost = self.hosts.lost() if self.hosts else []
        if not lost:
            return None
        return (
            f"Rank {self.rank} on {socket.gethostname()} has lost its connection to {', '.join(lost)}. A rank has "
            "ended there, or the host or its network is down. Run the same command to resume."
        )

    def new_name(self, prefix: str) -> str:
        """Return a name for a collective that no other has. Ranks that ask in the same order get the same names."""
        return f"hvdtrain.{prefix}{next(self._name_numbers)}"

    def wait(self, handle: int, timeout: float | None = None) -> Tensor:
        """Return the result of a collective that has begun. Horovod's own wait spins on a core and never gives up."""
        started = time.monotonic()
        while not self.hvd.poll(handle):
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                raise RankLostError(self._frozen_message(timeout))
            time.sleep(min(0.01, 3e-4 + waited / 50))  # asking more often takes the core from the transfer
        try:
            return self.hvd.synchronize(handle)
        except Exception:
            message = self.lost_hosts_message()  # now, before the other ranks end too
            if message:
                raise RankLostError(message) from None
            raise

    def for_sending(self, tensor: Tensor) -> Tensor:
        """Return the tensor as it is if it can travel from its GPU, and otherwise on the host."""
        return tensor if tensor.device == self.gpu else tensor.cpu()

    def sum(self, tensor: Tensor, name: str, in_place: bool = False) -> Tensor:
        """Return the sum of a tensor over the ranks, on its device. With `in_place`, it may be overwritten."""
        sent = self.for_sending(tensor.detach())
        if self._is_direct(sent) and sent.dtype in (torch.float32, torch.float64):
            total = sent if in_place else sent.clone(memory_format=torch.contiguous_format)
            self._call_directly(self.direct.sum, total, name, timeout=self.timeout)
        else:
            total = self.wait(self.start_sum(sent, name), self.timeout)
        return total.to(tensor.device)

    def start_sum(self, tensor: Tensor, name: str) -> int:
        """Begin a negotiated sum of a tensor that can be sent as it is, and return its handle for `wait`."""
        return self.hvd.allreduce_async(tensor, name=f"{name}.{tensor.device.type}", op=self.hvd.Sum)

    def fill_in(self, values: Tensor, counts: Sequence[int]) -> None:
        """Overwrite each rank's count of a flat tensor's values with that rank's."""
        sent = self.for_sending(values)
        if self._is_direct(sent):
            self._call_directly(self.direct.fill_in, sent, counts, "fill in", timeout=self.timeout)
            filled = sent
        else:
            part = sent.split(list(counts))[self.rank]
            handle = self.hvd.allgather_async(part, name=f"hvdtrain.fill_in.{sent.dtype}.{sent.device.type}")
            filled = self.wait(handle, self.timeout)
        if filled is not values:
            values.copy_(filled)

    def all_to_all(self, values: Tensor, counts: list[int], arriving: list[int]) -> Tensor:
        """Send each rank its count of a flat tensor's values. Return those that arrive, as many as `arriving`."""
        sent = self.for_sending(values.contiguous())
        if self._is_direct(sent):
            received = sent.new_empty(sum(arriving))
            self._call_directly(self.direct.all_to_all, sent, counts, received, arriving, timeout=self.timeout)
        else:
            handle = self.hvd.alltoall_async(sent, counts, name=f"hvdtrain.all_to_all.{sent.dtype}.{sent.device.type}")
            received, _ = self.wait(handle, self.timeout)
        return received.to(values.device)

    def gather_bytes(self, content: bytes, failed: bool = False, timeout: float | None = None) -> list[bytes]:
        """Return every rank's bytes. If some rank sends a failure instead, all ranks raise the first one.

        All gathers share one name, so a failing rank's message meets whichever gather the others are in.
        """
        packet = _PACKET_HEADER.pack(len(content), failed) + content
        sent = torch.frombuffer(bytearray(packet), dtype=torch.uint8)
        if not self._is_direct(sent):
            handle = self.hvd.allgather_async(sent, name="hvdtrain.gather")
            return _unpack(self.wait(handle, timeout).numpy().data)
        lengths = sent.new_full((self.size,), len(packet), dtype=torch.int64)
        self._call_directly(self.direct.fill_in, lengths, [1] * self.size, "lengths", timeout=timeout or _FOR_EVER)
        counts = lengths.tolist()
        packets = sent.new_empty(sum(counts))
        packets.split(counts)[self.rank].copy_(sent)
        self._call_directly(self.direct.fill_in, packets, counts, "packets", timeout=self.timeout)
        return _unpack(packets.numpy().data)

    def gather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Return every rank's JSON value, in rank order."""
        contents = self.gather_bytes(json.dumps(value).encode(), timeout=timeout)
        return [json.loads(content) for content in contents]

    def share_failure(self, error: ExplainedError, timeout: float) -> ExplainedError:
        """Return the job's first failure if all ranks hear of it within `timeout`, or else `error` itself."""
        content = json.dumps([str(error), error.exit_status]).encode()
        try:
            self.gather_bytes(content, failed=True, timeout=timeout)
        except Exception as first_failure:
            if isinstance(first_failure, ExplainedError) and first_failure.known_to_all_ranks:
                return first_failure
        return error

    def _is_direct(self, tensor: Tensor) -> bool:
        return tensor.device.type in self._direct_devices

    def _call_directly(self, collective: Callable[..., None], tensor: Tensor, *more: Any, timeout: float) -> None:
        """Make a direct collective on `tensor`, and explain its failure."""
        try:
            collective(tensor, *more, timeout)
        except DirectError as error:
            if tensor.is_cuda:
                raise RankLostError(gpu_failure_message(str(error))) from None
            if _GLOO_TIMEOUT.search(str(error)):
                raise RankLostError(self._frozen_message(min(timeout, self.timeout))) from None
            raise RankLostError(self.lost_hosts_message() or LOST_RANK) from None
        if tensor.is_cuda and self._gpu_watch is not None:
            self._gpu_watch.expect(torch.cuda.current_stream(tensor.device).record_event(), self.timeout)

    def _give_up_on_gpu(self, timed_out: bool) -> None:
        """End the process, whose main thread is stuck in CUDA."""
        show(self._frozen_message(self.timeout) if timed_out else self.lost_hosts_message() or LOST_RANK)
        os._exit(1)

    def _frozen_message(self, timeout: float) -> str:
        return (
            f"Rank {self.rank} waited {timeout:.0f} s for the other ranks, so one of them is frozen. "
            "Run the same command to resume. If a step can take that long, raise cluster.timeout."
        )


def gpu_failure_message(reason: str) -> str:
    return (
        f"An exchange between GPUs failed: {reason}. If another rank gave a cause, that is above. The same "
        "command resumes, and with NCCL_DEBUG=WARN set, NCCL gives its reasons."
    )


def _unpack(packets: memoryview) -> list[bytes]:
    """Return the contents of the ranks' joined packets, or raise the first failure among them."""
    contents = []
    while packets:
        length, failed = _PACKET_HEADER.unpack_from(packets)
        end = _PACKET_HEADER.size + length
        content = bytes(packets[_PACKET_HEADER.size : end])
        if failed:
            raise _shared_error(*json.loads(content))
        contents.append(content)
        packets = packets[end:]
    return contents


def _shared_error(message: str, exit_status: int) -> ExplainedError:
    error = InputError(message) if exit_status == InputError.exit_status else ExplainedError(message)
    error.known_to_all_ranks = True
    return error


def start(launch: Launch, timeout: float = DEFAULT_TIMEOUT, interface: str | None = None) -> Engine:
    """Meet the other ranks, unless this process already has, and return the engine."""
    if Engine.current is not None:
        Engine.current.timeout = timeout
        return Engine.current
    hvd = import_horovod()
    # Gloo's 30 s would end a job whose rank 0 loads slowly from a network file system.
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(round(timeout) + _IDLE_SECONDS)
    # Horovod names the missing ranks when a collective has waited this long.
    os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = str(max(1, round(timeout / 2)))
    # With this, a NCCL collective would count as done once it is queued, and the wait would be CUDA's, without limit.
    os.environ.pop("HOROVOD_ENABLE_ASYNC_COMPLETION", None)
    if not hvd.is_initialized():
        from hvdtrain.distributed.rendezvous import meeting

        with meeting(hvd, launch, timeout, interface or os.environ.get("HVDTRAIN_INTERFACE")):
            hvd.init()
    if hvd.size() != launch.size:
        raise InputError(
            f"{launch.launcher} started {launch.size} tasks, but Horovod reports a size of {hvd.size()}, so "
            "each task would train alone and overwrite the others' files. Clear stale HOROVOD_* variables, "
            "or rebuild Horovod with `hvdtrain install-horovod`."
        )
    Engine.current = Engine(hvd, timeout)
    return Engine.current


def is_lost_rank(error: BaseException) -> bool:
    """Return whether `error` only follows from another rank's end, and so is not the cause of a failure."""
    if Engine.current is None:
        return False
    from horovod.common.exceptions import HorovodInternalError

    return isinstance(error, RankLostError | HorovodInternalError)
