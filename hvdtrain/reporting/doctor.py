"""What `hvdtrain doctor` finds out."""

import os
import platform
import shutil
import socket
import subprocess
import time
from importlib import metadata

import torch

from hvdtrain import __version__
from hvdtrain.distributed import devices, engine
from hvdtrain.distributed.devices import DeviceChoice
from hvdtrain.distributed.failures import failing_together
from hvdtrain.distributed.horovod_ranks import join_ranks
from hvdtrain.distributed.self_test_rank import SUCCESS_MESSAGE
from hvdtrain.reporting.console import table
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.errors import ExplainedError

_GRADIENT_SIZE = 250_000


def describe_machine(gpus: bool = True) -> str:
    """Return a line each on the installed versions, Horovod, the compiler, the cores and, if wanted, the GPUs."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("ase", "e3nn", "numpy"))
    compiler = shutil.which((os.environ.get("CC") or "cc").split()[0])
    lines = [
        f"hvdtrain {__version__}, Python {platform.python_version()}, torch {torch.__version__}, {versions}",
        f"Horovod: {engine.horovod_problem() or _describe_horovod()}",
        f"C compiler: {compiler or 'none, so the fused CPU kernels cannot be built'}",
        f"CPU cores: {len(usable_cores())} ({platform.machine()})",
    ]
    if gpus:
        lines += [_count_gpus(), *_describe_gpus()]
    return "\n".join(lines)


def gpu_problem() -> str | None:
    """Return why torch cannot use the GPUs that it sees, or None if it can or sees none."""
    return devices.driver_problem() if torch.cuda.device_count() else None


def _count_gpus() -> str:
    count = torch.cuda.device_count()
    built_for = devices.gpu_platform()
    usable = f"0 of {count}" if gpu_problem() else count
    untested = " hvdtrain has never run on ROCm." if torch.version.hip else ""
    return f"GPUs that torch can use: {usable}. This torch is built for {built_for or 'CPUs only'}.{untested}"


def _describe_gpus() -> list[str]:
    """Return a table of the GPUs. It comes from nvidia-smi, since torch would create a context on each."""
    if torch.version.hip or shutil.which("nvidia-smi") is None:
        return []
    try:
        gpus = _nvidia_smi("--query-gpu=index,uuid,name,memory.used,memory.total")
        users = [uuid for (uuid,) in _nvidia_smi("--query-compute-apps=gpu_uuid")]
        rows = []
        for index, uuid, name, used, total in gpus:
            state = f"busy ({users.count(uuid)} processes)" if uuid in users else "free"
            rows.append([index, name, f"{used} of {total} MiB", state])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return [f"nvidia-smi gave no list of GPUs: {error}"]
    lines = [table([["GPU", "name", "memory used", "state"], *rows])]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        lines.append(f"CUDA_VISIBLE_DEVICES is {visible}. The ids in `device:` count from 0 within that list.")
    return lines


def _nvidia_smi(query: str) -> list[list[str]]:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    return [line.split(", ") for line in output.splitlines()]


def _describe_horovod() -> str:
    hvd = engine.import_horovod()
    parts = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    return f"{metadata.version('horovod')} with {', '.join(name for name, built in parts.items() if built)}"


def try_collective(device: DeviceChoice, interface: str | None) -> str:
    """Sum a gradient as training does. Returns a table with a row for each rank."""
    with failing_together():
        ranks = join_ranks(device, interface=interface)
    gradient = torch.full((_GRADIENT_SIZE,), ranks.rank + 1.0, device=ranks.device)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        total, _ = ranks.sum_gradient(gradient, ())
        is_right = bool((total == sum(range(ranks.size + 1))).all())
        times.append(time.perf_counter() - started)
    row = [
        ranks.rank,
        socket.gethostname(),
        str(ranks.device),
        torch.get_num_threads(),
        f"{1000 * min(times):.1f} ms",
    ]
    rows = table([["rank", "host", "device", "threads", "allreduce of 1 MB"], *ranks.gather(row)])
    if not all(ranks.gather(is_right)):
        raise ExplainedError("The allreduce gave a wrong sum. Run `hvdtrain install-horovod --rebuild`.")
    return f"{rows}\n{SUCCESS_MESSAGE} {ranks.size} ranks."
