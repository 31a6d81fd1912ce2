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


def try_two_ranks() -> str:
    """Run the doctor on two CPU ranks. Return a sentence that says that it worked, or raise."""
    problem = engine.horovod_problem()
    if problem:
        raise ExplainedError(f"{problem}, so only one process can train. Run `hvdtrain install-horovod`.")
    failure = _launch_failure(2, "hvdtrain", "doctor", "--cpu")
    if failure:
        raise ExplainedError(f"A two-rank allreduce failed:\n{failure}\nTry `hvdtrain install-horovod --rebuild`.")
    return "Horovod works: a two-rank allreduce gave the right sum."


def try_nccl(gpus: Sequence[int] | None = None) -> str:
    """Try NCCL on `gpus`, or on the first two, and return the verdict. It is empty without both NCCL and a GPU."""
    gpu_count = torch.cuda.device_count()
    if not engine.import_horovod().nccl_built():
        return f"Gradients on GPUs will travel through host memory. {devices.how_to_get_nccl()}" if gpu_count else ""
    problem = devices.driver_problem() if gpu_count else "torch sees no GPU here."
    if problem:
        return f"NCCL has not been tried: {problem} Run `hvdtrain doctor` on a GPU node."
    names = [f"cuda:{gpu}" for gpu in gpus or range(min(2, gpu_count))]
    failure = _launch_failure(len(names), self_test_rank.__name__, *names)
    if failure:
        raise ExplainedError(
            f"An allreduce with NCCL on {' and '.join(names)} failed:\n{failure}\nIf those GPUs are busy, pick others "
            "with `hvdtrain doctor --gpus`. Otherwise try `hvdtrain install-horovod --rebuild`, or `--cpu` to do "
            "without NCCL."
        )
    verdict = f"NCCL works: an allreduce on {' and '.join(names)} gave the right sum."
    if len(names) == 1:
        verdict += " With one GPU, nothing travelled between devices."
    return verdict


def _launch_failure(ranks: int, module: str, *arguments: str) -> str | None:
    """Run a module under horovodrun. Return the cause if it does not report the right sum, or else None."""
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
    if self_test_rank.SUCCESS_MESSAGE in output:
        return None
    # The output ends with the launcher's own traceback, which says nothing of the cause.
    causes = re.findall(r"(?:hvdtrain: error: |NCCL WARN )(.*)", output)
    return "\n".join(dict.fromkeys(causes))[:3000] or output[-3000:]
