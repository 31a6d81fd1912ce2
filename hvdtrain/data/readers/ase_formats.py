"""Whatever ASE reads with labels."""

from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from hvdtrain.data.frames import FrameError, RawFrame

# Formats in which users choose keys and units. In a program's own output, ASE knows both.
_CONTAINERS = ("extxyz", "traj", "db", "aselmdb", "json")


def read(path: Path, format_name: str) -> Iterator[RawFrame]:
    # With mpi4py imported, ASE would otherwise read on one rank and broadcast.
    images = ase.io.iread(str(path), ":", format_name, parallel=False, do_not_split_by_at_sign=True)
    try:
        for atoms in images:
            yield from_atoms(atoms, standard=format_name not in _CONTAINERS)
    except Exception as error:  # ASE's readers raise whatever a bad file happens to cause
        raise FrameError(
            f"ASE cannot read it as {format_name} ({type(error).__name__}: {str(error)[:200]}). If the file "
            "is cut short, remove its last frame."
        ) from None


def from_atoms(atoms: Atoms, standard: bool) -> RawFrame:
    values = dict(atoms.info)
    arrays = {key: array for key, array in atoms.arrays.items() if key not in ("numbers", "positions")}
    # The calculator's results are read directly: the getters would zero the forces on fixed atoms.
    for key, result in getattr(atoms.calc, "results", {}).items():
        if result is not None:
            (arrays if np.shape(result) == (len(atoms), 3) and key != "stress" else values)[key] = result
    return RawFrame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, values, arrays, standard)
