"""Synthetic structures that are awkward to divide among ranks."""

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111
from ase.cluster import Icosahedron


def awkward_structures():
    triclinic = bulk("Cu", a=3.9).repeat((7, 3, 2))
    triclinic.set_cell(triclinic.cell.array @ [[1, 0.2, 0], [0, 1, -0.1], [0.3, 0, 1]], scale_atoms=True)
    triclinic.positions[::5] += 3 * triclinic.cell[0] - triclinic.cell[2]  # not wrapped
    slab = fcc111("Cu", (6, 2, 3), a=3.9, vacuum=9.0)
    slab.cell[2] = 0
    across = fcc111("Cu", (2, 2, 7), a=3.9, vacuum=12.0, periodic=True)
    across.translate(across.cell[2] / 2)  # the vacuum is now in the middle
    across.wrap()
    structures = {
        "triclinic": triclinic,
        "slab": slab,
        "slab across the boundary": across,
        "cluster": Icosahedron("Cu", 3, latticeconstant=3.9),
        "thinner than the cutoff": Atoms("Cu", cell=[2.6, 2.3, 2.9], pbc=True).repeat((9, 1, 1)),
        "fewer atoms than ranks": Atoms("Cu2", [[0, 0, 0], [1.5, 1.2, 1.1]], cell=[3.0, 3.1, 2.8], pbc=True),
        "one atom": Atoms("Cu", cell=[2.6, 2.7, 2.8], pbc=True),
        "no edges": Atoms("Cu2", [[0, 0, 0], [9, 0, 0]]),
    }
    random = np.random.RandomState(0)
    for atoms in structures.values():
        atoms.numbers[random.rand(len(atoms)) < 0.4] = 79
        atoms.positions += random.normal(0, 0.08, atoms.positions.shape)
    return structures
