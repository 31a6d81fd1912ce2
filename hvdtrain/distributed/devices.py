"""Which device a rank gets."""

from collections.abc import Sequence

import torch

from hvdtrain.runtime.errors import InputError

DeviceChoice = str | Sequence[int]


def choose_gpu(choice: DeviceChoice, local_rank: int, local_size: int, visible: int) -> int | None:
    """Return the index of this rank's GPU among the `visible` ones, or None for the CPU."""
    if choice == "cpu" or (choice == "auto" and not visible):
        return None
    if not visible:
        raise InputError(
            f"device is {choice}, but torch {torch.__version__} sees no GPU. Ask the scheduler for one and "
            "check that torch is a CUDA build, or set device: cpu."
        )
    if isinstance(choice, str):
        if visible == 1:  # each task may be bound to its own GPU; refuse_shared_gpus finds out if not
            return 0
        choice = range(visible)
    if max(choice) >= visible:
        raise InputError(f"device lists GPU {max(choice)}, but the visible ones are 0 to {visible - 1}.")
    if local_size > len(choice):
        raise InputError(
            f"{local_size} ranks on this node would share {len(choice)} GPUs. Start at most {len(choice)} "
            "ranks per node, or set device: cpu."
        )
    return choice[local_rank]


def claim_device(choice: DeviceChoice, local_rank: int, local_size: int) -> torch.device:
    """Choose the device and make it current, so that no CUDA context appears on another rank's GPU."""
    # device_count asks the driver's management library and creates no context.
    visible = 0 if choice == "cpu" else torch.cuda.device_count()
    gpu = choose_gpu(choice, local_rank, local_size, visible)
    if gpu is None:
        return torch.device("cpu")
    try:
        torch.cuda.set_device(gpu)
    except RuntimeError as error:
        raise InputError(f"{_cannot_start(error)} To do without a GPU, set device: cpu.") from None
    return torch.device("cuda", gpu)


def driver_problem() -> str | None:
    """Return why torch cannot start its GPUs, or None. It counts them even if their driver is too old for it."""
    try:
        torch.cuda.init()  # creates no context
    except RuntimeError as error:
        return _cannot_start(error)
    return None


def gpu_platform() -> str | None:
    """Return the CUDA or ROCm version of this torch, or None. A ROCm build calls its GPUs `cuda` too."""
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else None


def how_to_get_nccl() -> str:
    """Return a sentence of advice for a user whose Horovod has no GPU operations."""
    if torch.version.hip:
        return "hvdtrain cannot build Horovod's GPU operations for ROCm."
    return "`hvdtrain install-horovod --nccl` builds a Horovod with GPU operations."


def _cannot_start(error: RuntimeError) -> str:
    reason = " ".join(str(error).split()).rstrip(".")
    return f"torch {torch.__version__}, built for {gpu_platform()}, cannot start the GPU: {reason}."


def gpu_identity(device: torch.device) -> str | None:
    """Return a name for the physical GPU that is the same in every process, or None for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def refuse_shared_gpus(identities: Sequence[str | None]) -> None:
    """Raise unless the ranks, whose `gpu_identity` is given, all have their own GPU or all have none."""
    if None in identities and any(identities):
        raise InputError(
            f"Rank {identities.index(None)} sees no GPU while other ranks do. Give every task a GPU, or set "
            "device: cpu."
        )
    for rank, identity in enumerate(identities):
        if identity and identities.index(identity) != rank:
            raise InputError(
                f"Ranks {identities.index(identity)} and {rank} would share one GPU: there are more ranks "
                "than GPUs. Start one rank per GPU, or set device: cpu."
            )
