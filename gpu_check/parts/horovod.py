"""Horovod's build from the bundle, and collectives on every GPU."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from gpu_check.check import Check


def run(check: Check) -> None:
    _install(check)
    ranks = torch.cuda.device_count() if check.on_gpu else 2
    program = [sys.executable, "-m", "gpu_check.collectives", check.device]
    launch = subprocess.run(["horovodrun", "--gloo", "-np", str(ranks), *program])
    check.expect(f"`horovodrun -np {ranks}` ends with status 0", launch.returncode == 0)
    by_rank = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(ranks)]
    for claim in by_rank[0]:
        check.expect(claim, all(claims[claim] for claims in by_rank))
    if ranks == 1:
        check.note("With one GPU, NCCL moves nothing between devices, and `HorovodMixin` does not call Horovod.")


def _install(check: Check) -> None:
    environment = dict(os.environ)
    if check.on_gpu:  # compiling for all of torch's architectures would only take longer
        present = {"{}{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in range(torch.cuda.device_count())}
        environment.setdefault("HOROVOD_BUILD_CUDA_CC_LIST", ",".join(sorted(present)))
    command = ["hvdtrain", "install-horovod", "--nccl" if check.on_gpu else "--cpu"]
    started = time.time()
    status = subprocess.run(command, env=environment).returncode
    logs = [log for log in Path(environment["HVDTRAIN_CACHE"]).rglob("build.log") if log.stat().st_mtime > started]
    for log in logs:
        shutil.copy(log, check.out / "horovod-build.log")
    work = "compiling" if logs else "without compiling"
    check.expect(f"`{' '.join(command)}` succeeds ({time.time() - started:.0f} s, {work})", status == 0)
    if status:
        sys.exit(1)
