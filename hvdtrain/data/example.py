"""Synthetic data to try the trainer on."""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

_LATTICE_CONSTANTS = (3.59, 4.06)  # Å, of copper and gold in EMT


def copper_gold_frames(count: int, seed: int) -> list[Atoms]:
    """Strained and rattled random alloys of 4 to 16 atoms, with EMT's energy, forces and stress."""
    random = np.random.RandomState(seed)
    frames = []
    for _ in range(count):
        repeats = (random.randint(1, 3), random.randint(1, 3), 1)
        gold = random.rand(4 * int(np.prod(repeats))) < random.rand()
        atoms = bulk("Cu", a=np.interp(gold.mean(), (0, 1), _LATTICE_CONSTANTS), cubic=True).repeat(repeats)
        atoms.symbols[gold] = "Au"
        atoms.set_cell(atoms.cell.array @ (np.eye(3) + random.normal(0, 0.015, (3, 3))), scale_atoms=True)
        atoms.positions += random.normal(0, random.uniform(0.03, 0.12), atoms.positions.shape)
        atoms.calc = EMT()
        labels = {
            "stress": atoms.get_stress(),
            "forces": atoms.get_forces(),
            "energy": atoms.get_potential_energy(),
        }
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    return frames
