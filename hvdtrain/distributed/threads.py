"""How many CPU threads a rank gets."""

import os
from collections.abc import Sequence

import psutil
import torch

_SET_BY_TORCHRUN = "TORCHELASTIC_RUN_ID"


def thread_share(own_cores: Sequence[int], local_cores: Sequence[Sequence[int]]) -> int:
    """Threads for a rank, given the cores that each rank on its node may use, itself included."""
    sharers = sum(not set(own_cores).isdisjoint(cores) for cores in local_cores)
    return max(1, len(own_cores) // sharers)


def use_threads(share: int) -> None:
    """Take `share` threads, unless the user has chosen a number. Like torch, take no more than the real cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(share, torch.get_num_threads()))
    elif "MKL_NUM_THREADS" not in os.environ and is_torchruns_default():
        torch.set_num_threads(min(share, psutil.cpu_count(logical=False) or share))


def is_torchruns_default() -> bool:
    """torchrun sets OMP_NUM_THREADS to 1 if it is unset. Only the environment that torchrun began with tells."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or _SET_BY_TORCHRUN not in os.environ:
        return False
    try:
        environments = (parent.environ() for parent in psutil.Process().parents())
        torchruns = next((found for found in environments if _SET_BY_TORCHRUN not in found), None)
    except psutil.Error:
        return False
    return torchruns is not None and "OMP_NUM_THREADS" not in torchruns
