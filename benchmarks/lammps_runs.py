"""Timing MD of silicon in a real `lmp`, that of the `lammps` extra."""

import os
import re
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import REPOSITORY, Job, Options

_PREFIX = REPOSITORY / ".venv-lammps-pypi"
_PACKAGES = Path(sysconfig.get_path("purelib", vars={"base": _PREFIX}))
SNAP = f"""shell cd {_PACKAGES}/lammps/share/lammps/potentials
include Si_Zuo_JPCA2020.snap
"""

# A turn begins when a line arrives through a named pipe.
_INPUT = """units metal
processors * 1 1
lattice diamond 5.46
region box block 0 {} 0 {} 0 {}
create_box 1 box
create_atoms 1 box
mass 1 28.085
{style}
neighbor 1.0 bin
velocity all create 600 1
fix md all nve
run 0 post no
label turn
shell cat {folder}/orders
run {steps} pre no post no
jump {folder}/in.lammps turn
"""


def pair_style(model: Path, options: Options) -> str:
    return f'pair_style hvdtrain device {options.device}\npair_coeff * * "{model}" Si'


class Md(NamedTuple):
    """NVE dynamics of a crystal with 8 atoms in each cell."""

    style: str
    cells: Sequence[int]
    steps: int  # of a turn
    ranks: int = 1
    core: int = 0  # to which LAMMPS and its worker are bound

    @property
    def atoms(self) -> int:
        return 8 * int(np.prod(self.cells))


class Simulation:
    """A running `lmp` that takes steps when it is told to."""

    def __init__(self, md: Md, options: Options, stack: ExitStack) -> None:
        if not _PACKAGES.exists():
            sys.exit("PyPI's LAMMPS is not installed. Run `make lammps`.")
        self._steps = options.size(md.steps, quick=2)
        self._folder = Path(tempfile.mkdtemp(dir=options.folder))
        self._turns = 0
        os.mkfifo(self._folder / "orders")
        text = _INPUT.format(*md.cells, style=md.style, folder=self._folder, steps=self._steps)
        (self._folder / "in.lammps").write_text(text)
        command = ["env", f"PYTHONPATH={_PACKAGES}:{REPOSITORY}"]
        if md.ranks > 1:
            command += [_PREFIX / "bin/mpirun", "-np", md.ranks, "-bind-to", "hwthread"]
        else:
            command += ["taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[md.core]]
        self._job = stack.enter_context(
            Job([*command, _PREFIX / "bin/lmp", "-nonbuf", "-in", "in.lammps"], self._folder)
        )

    def order(self) -> None:
        self._turns += 1
        self._job.send_signal(signal.SIGCONT)
        while self._job.is_running():
            try:
                os.close(os.open(self._folder / "orders", os.O_WRONLY | os.O_NONBLOCK))
                return
            except OSError:  # it is not yet listening
                time.sleep(0.05)

    def seconds(self) -> float:
        """Wait for the turn's end, and return LAMMPS's own time for a step."""
        pattern = rf"Loop time of (\S+) on \d+ procs for {self._steps} steps"
        while len(times := re.findall(pattern, self._job.output())) < self._turns and self._job.is_running():
            time.sleep(0.1)
        self._job.send_signal(signal.SIGSTOP)  # a rank that waits in MPI keeps its core busy
        return float(times[-1]) / self._steps


def lammps_turns(contenders: Sequence[Sequence[Md]], options: Options) -> list[np.ndarray]:
    """Return each contender's seconds for a step, in each turn. Its runs go at once, and their mean counts."""
    with ExitStack() as stack:
        groups = []
        for contender in contenders:
            groups.append([Simulation(md, options, stack) for md in contender])
            take_turn(groups[-1])  # untimed
        turns = [[take_turn(group) for group in groups] for _ in range(options.turns)]
    return list(np.transpose(turns))


def take_turn(simulations: Sequence[Simulation]) -> float:
    for simulation in simulations:
        simulation.order()
    return float(np.mean([simulation.seconds() for simulation in simulations]))
