"""One contender of `benchmarks.release`: release_worker.py train | md FOLDER.

It runs on whichever hvdtrain is first on the path, so it uses only what the release and today's code have in common.
For each line that arrives on its pipe, it takes that many steps and answers with a line of JSON.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hvdtrain


def memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def turns(folder: Path, idle: int) -> Iterator[None]:
    """Advanced once before each step. It sleeps between turns, and ends the process when its pipe closes."""
    rank = os.environ.get("HOROVOD_RANK", "0")
    with (folder / f"orders{rank}").open() as orders, (folder / f"answers{rank}").open("w", buffering=1) as answers:
        for line in orders:
            yield  # untimed: the others' turns have emptied the caches
            started = time.perf_counter()
            for _ in range(int(line)):
                yield
            seconds = (time.perf_counter() - started) / int(line)
            print(json.dumps({"seconds": seconds, "memory": memory("VmHWM") - idle}), file=answers)
    os._exit(0)


def train(folder: Path) -> None:
    """The trainer runs as it always does, so the time includes the preparation of batches."""
    from hvdtrain.training.step import Stepper

    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # the first optimizer imports torch's compiler
    run, real = hvdtrain.train, Stepper.step
    clock = turns(folder, idle=memory("VmRSS"))

    def step(*arguments: Any, **options: Any) -> Any:
        next(clock)
        return real(*arguments, **options)

    Stepper.step = step
    run(folder / "config.yaml")


def md(folder: Path) -> None:
    """Verlet steps of 1 fs from 300 K, for 1,000 atoms of silicon."""
    from ase import units
    from ase.build import bulk
    from ase.md.verlet import VelocityVerlet

    atoms = bulk("Si", cubic=True).repeat(5)
    spread = (300 * units.kB / atoms.get_masses()[:, None]) ** 0.5
    atoms.set_velocities(spread * np.random.RandomState(0).normal(size=(len(atoms), 3)))
    atoms.calc = hvdtrain.Calculator(folder / "run", "cpu", "fused")
    dynamics = VelocityVerlet(atoms, units.fs)
    for _ in turns(folder, idle=memory("VmRSS")):
        dynamics.step()
        if atoms.get_temperature() > 1000:
            sys.exit("The crystal has heated up, so its steps are not those of a real simulation.")


if __name__ == "__main__":
    {"train": train, "md": md}[sys.argv[1]](Path(sys.argv[2]))
