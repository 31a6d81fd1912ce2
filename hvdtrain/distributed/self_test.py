"""Trying the installed Horovod under its own launcher."""

import re
import subprocess
import sys
from collections.abc import Sequence

import torch

from hvdtrain.distributed import devices, engine, self_test_rank
from hvdtrain.distributed.launchers import without_launch
from hvdtrain.runtime.errors import ExplainedError

_TIMEOUT = 300


def prove_two_ranks() -> str:
    """Run the doctor on two CPU ranks, and return its verdict."""
    if problem := engine.horovod_problem():
        raise ExplainedError(f"{problem}, so only one process can train. Run `hvdtrain install-horovod`.")
    if failure := _failure(2, "hvdtrain", "doctor", "--cpu"):
        raise ExplainedError(f"A two-rank allreduce failed:\n{failure}\nTry `hvdtrain install-horovod --rebuild`.")
    return "Horovod works: a two-rank allreduce gave the right sum."


def prove_nccl(gpus: Sequence[int] | None = None) -> str:
    """Try NCCL on `gpus`, or on the first two, and return the verdict. A build without NCCL may have none."""
    count = torch.cuda.device_count()
    if not engine.import_horovod().nccl_built():
        return f"Gradients on GPUs will travel through host memory. {devices.how_to_get_nccl()}" if count else ""
    if problem := devices.driver_problem() if count else "torch sees no GPU here.":
        return f"NCCL has not been tried: {problem} Run `hvdtrain doctor` on a GPU node."
    names = [f"cuda:{gpu}" for gpu in gpus or range(min(2, count))]
    if failure := _failure(len(names), self_test_rank.__name__, *names):
        raise ExplainedError(
            f"An allreduce with NCCL on {' and '.join(names)} failed:\n{failure}\nIf those GPUs are busy, pick others "
            "with `hvdtrain doctor --gpus`. Otherwise try `hvdtrain install-horovod --rebuild`, or `--cpu` to do "
            "without NCCL."
        )
    alone = " With one GPU, nothing travelled between devices." if len(names) == 1 else ""
    return f"NCCL works: an allreduce on {' and '.join(names)} gave the right sum.{alone}"


def _failure(ranks: int, module: str, *arguments: str) -> str | None:
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(ranks)]
    try:
        output = subprocess.run(
            [*launcher, sys.executable, "-m", module, *arguments],
            env={"NCCL_DEBUG": "WARN"} | without_launch(),  # NCCL gives its reasons only in its log
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_TIMEOUT,
        ).stdout
    except subprocess.TimeoutExpired:
        return f"There was no answer within {_TIMEOUT} s."
    if self_test_rank.PROOF in output:
        return None
    # The output ends with the launcher's own traceback, which says nothing of the cause.
    causes = re.findall(r"(?:hvdtrain: error: |NCCL WARN )(.*)", output)
    return "\n".join(dict.fromkeys(causes))[:3000] or output[-3000:]
