"""Synthetic frames of 4 to 16 atoms with EMT's labels."""

import ase.db
import ase.io
import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from tests import samples

# With batches of four, the last of each has one frame, which is fewer than there are ranks.
TRAIN, VALIDATION, TEST = 9, 5, 1


def frames():
    random, result = np.random.RandomState(0), []
    for _ in range(TRAIN + VALIDATION + TEST):
        atoms = samples.crystal(random, (random.randint(1, 5), 1, 1))
        labels = {name: EMT().get_property(name, atoms) for name in ("energy", "forces", "stress")}
        atoms.calc = SinglePointCalculator(atoms, **labels)
        result.append(atoms)
    return result


def write(folder):
    ase.io.write(folder / "frames.xyz", frames())
    with ase.db.connect(folder / "frames.db") as database:
        units = {"energy": "eV", "forces": "eV/Ang"}
        database.metadata = {"_distance_unit": "Ang", "_property_unit_dict": units, "atomrefs": {}}
        for atoms in frames():
            labels = {"energy": np.array([atoms.get_potential_energy()]), "forces": atoms.get_forces()}
            database.write(atoms.copy(), data=labels)
