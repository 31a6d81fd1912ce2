"""Frames and reading for the tests of data sets' layouts."""

import ase.db
import ase.io
import numpy as np
from ase import units
from ase.calculators.singlepoint import SinglePointCalculator

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.findings import findings_in
from hvdtrain.data.reading.labels import Labeller
from tests.data_tools import expected

KCAL, KBAR = units.kcal / units.mol, 0.1 * units.GPa
TYPE_MAP = {"type_map": ["Mg", "O"]}


def read(path, **settings):
    """The frames as `expected` gives them, and the texts of all findings as one."""
    config = ReadingConfig(**settings)
    labeller = Labeller(config)
    frames = [
        {"numbers": frame.numbers, "positions": frame.positions, "cell": frame.cell, "pbc": frame.pbc * 1}
        | frame.labels
        for frame in map(labeller.interpret, formats.read(path, config))
    ]
    return frames, " ".join(finding.text for finding in findings_in(labeller.notes()))


def crystals(count=3, periodic=True):
    generator, frames = np.random.RandomState(0), []
    for _ in range(count):
        atoms = ase.Atoms("MgOOMg", cell=[[4.2, 0, 0], [-0.3, 4.4, 0], [0.1, 0.2, 4.6]], pbc=True)
        atoms.set_scaled_positions(np.eye(4, 3) / 2 + generator.uniform(0, 0.1, (4, 3)))
        atoms.info, atoms.arrays["forces"] = {"energy": generator.normal(-20)}, generator.normal(size=(4, 3))
        if periodic:
            atoms.info["stress"] = generator.normal(size=6) / 100
        else:
            atoms.cell, atoms.pbc = np.zeros(3), False
        frames.append(atoms)
    return frames


def stack(frames, name):
    return np.array([expected(atoms)[name] for atoms in frames])


def numbers(values):
    return " ".join(map(str, np.ravel(values).tolist()))


def on_calculator(atoms):
    result = ase.Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    result.calc = SinglePointCalculator(result, forces=atoms.arrays["forces"], **atoms.info)
    return result
