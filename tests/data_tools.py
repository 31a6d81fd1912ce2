"""Reading files as a run would, in the test's own process."""

import numpy as np

from hvdtrain.config.loading import load_config
from hvdtrain.data.dataset import load_dataset
from hvdtrain.runtime.ranks import SingleProcess


def data_config(train, loss=None, cutoff=3.5, **data):
    sections = {"data": {"train": train, "validation": 0} | data, "model": {"cutoff": cutoff}, "loss": loss}
    return load_config({"output": "unused"} | sections)


def load(train, **settings):
    return load_dataset(data_config(train, **settings), SingleProcess())


def stored(frames):
    """Each frame of a split as plain arrays, without the labels that it lacks."""
    result = []
    for row in frames.rows:
        entry, atoms = frames.store.index[row], frames.store.atom_rows(np.array([row]))
        table = frames.store.atoms[atoms]
        labels = {"energy": entry["energy"], "forces": table["forces"], "stress": entry["stress"]}
        result.append(
            {"numbers": frames.store.numbers[atoms], "positions": table["position"]}
            | {"cell": entry["cell"], "pbc": entry["pbc"].astype(int)}
            | {name: labels[name] for name, known in zip(labels, entry["labelled"], strict=True) if known}
        )
    return result


def expected(atoms, **labels):
    """The same for ASE's Atoms, with labels from its calculator, its info and arrays, or the arguments."""
    found = atoms.info | atoms.arrays | getattr(atoms.calc, "results", {}) | labels
    structure = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc * 1}
    return structure | {name: found[name] for name in ("energy", "forces", "stress") if found.get(name) is not None}
