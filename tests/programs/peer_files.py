"""What the programs that write other packages' model files share. Each is given a folder, and leaves in it the files
and expected.json, with the package's own float64 predictions by file and head."""

import json

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.calculators.emt import EMT

SYMBOLS = ["O", "H", "Cu"]  # not sorted, as in SevenNet's files
CUTOFF = 3.3


def crystal():
    """Without symmetry, and with pairs so close that ZBL matters."""
    cell = [[3.1, 0.2, 0.0], [0.5, 3.6, 0.1], [-0.3, 0.4, 4.2]]
    places = [[0.02, 0.05, 0.0], [0.22, 0.17, 0.08], [0.5, 0.5, 0.35], [0.8, 0.2, 0.62], [0.2, 0.7, 0.8]]
    return Atoms("OHCuOH", scaled_positions=places, cell=cell, pbc=True)


def write_frame(folder):
    """The crystal with EMT's labels, for a package to train on."""
    atoms = crystal()
    atoms.calc = EMT()
    atoms.get_stress()
    ase.io.write(folder / "frames.xyz", atoms)
    return folder / "frames.xyz"


def randomise(model):
    """Or a conversion could mix up weights that start alike."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.2 * torch.randn_like(parameter))


def predictions(calculator):
    atoms = crystal()
    atoms.calc = calculator
    results = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces(), "stress": atoms.get_stress()}
    return {name: np.asarray(values).tolist() for name, values in results.items()}


def write_expected(folder, expected):
    (folder / "expected.json").write_text(json.dumps(expected))
