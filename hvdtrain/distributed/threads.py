"""How many CPU threads a rank gets."""

import os
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch

_SET_BY_TORCHRUN = "TORCHELASTIC_RUN_ID"


def thread_share(cores: Sequence[int], cores_of_local_ranks: Sequence[Sequence[int]]) -> int:
    """Return a rank's number of threads, given its cores and those of every rank on its node, itself included."""
    sharing_ranks = [others for others in cores_of_local_ranks if set(cores).intersection(others)]
    return max(1, len(cores) // len(sharing_ranks))


def use_threads(share: int) -> None:
    """Take `share` threads, unless the user has chosen a number. Like torch, take no more than the real cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(share, torch.get_num_threads()))
    elif "MKL_NUM_THREADS" not in os.environ and _is_torchruns_default():
        torch.set_num_threads(min(share, psutil.cpu_count(logical=False) or share))


def _is_torchruns_default() -> bool:
    """Return whether OMP_NUM_THREADS is 1 only because torchrun set it, which torchrun's own environment tells."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or _SET_BY_TORCHRUN not in os.environ:
        return False
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            environment = parent.environ()
            if _SET_BY_TORCHRUN not in environment:  # so this parent is torchrun itself
                return "OMP_NUM_THREADS" not in environment
    return False
