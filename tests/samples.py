"""Synthetic frames with random labels, chosen to be awkward, and tiny configs for them."""

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk

TINY_MODEL = {"cutoff": 3.5, "layers": 2, "l_max": 1, "features": 4, "radial_hidden": [8]}


def labelled(atoms, random, energy=True, forces=True, stress=False, weight=None):
    if energy:
        atoms.info["energy"] = round(-3.0 * len(atoms) + random.normal(), 8)
    if forces:
        atoms.arrays["forces"] = random.normal(size=(len(atoms), 3)).round(8)
    if stress:
        atoms.info["stress"] = (0.05 * random.normal(size=6)).round(8)
    if weight is not None:
        atoms.info["weight"] = weight
    return atoms


def crystal(random, repeats=(1, 1, 1)):
    atoms = bulk("Cu", a=3.7, cubic=True).repeat(repeats)
    atoms.symbols[random.rand(len(atoms)) < 0.4] = "Au"
    atoms.positions += random.normal(0, 0.1, atoms.positions.shape)
    return atoms


def dimer(distance, symbols="CuAu"):
    return Atoms(symbols, positions=[[0, 0, 0], [0.6 * distance, 0.8 * distance, 0]])


def mixed_frames(count, seed):
    """Sizes from 2 to 64, molecules beside crystals, missing labels, and one frame each with Li and stress."""
    random = np.random.RandomState(seed)
    stretch = seed / 100  # or two files would share their dimers
    frames = [
        labelled(crystal(random, (4, 2, 2)), random),
        labelled(dimer(2.3 + stretch, "LiAu"), random),
        labelled(crystal(random), random, stress=True, weight=2.5),
        labelled(dimer(9.0 + stretch), random),
        labelled(crystal(random, (2, 1, 1)), random, energy=False),
        labelled(dimer(2.5 + stretch), random, forces=False, weight=0.3),
    ]
    while len(frames) < count:
        frames.append(labelled(crystal(random, (random.randint(1, 4), 1, 1)), random))
    return [frames[place] for place in random.permutation(count)]


def write(path, frames):
    ase.io.write(path, frames, format="extxyz", parallel=False)
    return path


def write_all(folder):
    random = np.random.RandomState(3)
    write(folder / "train.xyz", mixed_frames(23, seed=0))
    charged = mixed_frames(23, seed=0)
    for number, atoms in enumerate(charged):
        atoms.info.update(charge=number % 3 - 1, spin=1 + number % 2)
    write(folder / "charged.xyz", charged)
    write(folder / "seven.xyz", mixed_frames(7, seed=1))
    write(folder / "one.xyz", [labelled(crystal(random), random)])
    three = [crystal(random, (4, 2, 2)), dimer(2.4), dimer(9.0)]
    write(folder / "three.xyz", [labelled(atoms, random) for atoms in three])


def config(folder, output, **sections):
    """A float64 run of 36 steps. `sections` are merged in, one level deep."""
    result = {
        "output": str(output),
        "dtype": "float64",
        "device": "cpu",
        "data": {"train": f"{folder}/train.xyz", "validation": f"{folder}/seven.xyz", "test": f"{folder}/one.xyz"},
        "model": TINY_MODEL,
        "loss": {"kind": "mse", "energy": 2.0, "forces": 1.0, "stress": 3.0},
        "optimizer": {"name": "adam", "lr": 0.05},
        "schedule": {"warmup_steps": 3},
        "training": {"batch_size": 4, "epochs": 6, "clip_norm": None},
    }
    for name, value in sections.items():
        result[name] = result.get(name, {}) | value if isinstance(value, dict) else value
    return result
