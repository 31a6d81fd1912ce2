"""Synthetic frames, since real data does not travel with the bundle."""

import subprocess
from functools import cache

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator


@cache
def small_frames() -> list[Atoms]:
    """The labelled Cu-Au crystals of `hvdtrain init`, with 4 to 16 atoms each."""
    subprocess.run(["hvdtrain", "init", "example"], check=True)
    return list(ase.io.iread("example/train.xyz"))


def large_frames(count: int) -> list[Atoms]:
    """Supercells of 256 atoms, whose labels follow exactly from those of their cells."""
    repeats, frames = (2, 2, 4), []
    copies = int(np.prod(repeats))
    for cell in [frame for frame in small_frames() if len(frame) == 16][:count]:
        atoms = cell.repeat(repeats)
        atoms.calc = SinglePointCalculator(
            atoms,
            energy=copies * cell.get_potential_energy(),
            forces=np.tile(cell.get_forces(), (copies, 1)),
            stress=cell.get_stress(),
        )
        frames.append(atoms)
    return frames


def probes() -> list[Atoms]:
    """Crystals of several sizes, and a cluster with an atom that has no neighbours."""
    cluster = Atoms(small_frames()[-1].symbols, small_frames()[-1].positions) + Atoms("Cu", [(40, 0, 0)])
    return [*small_frames()[-4:], *large_frames(1), cluster]
