"""Reading through ASE: its frames as raw frames, and its exceptions as messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import is_per_atom_key


def images(path: Path, format_name: str) -> Iterator[Atoms]:
    """Return the structures in a file, as ASE reads that format."""
    from ase.io import iread

    # parallel=False: with mpi4py imported, ASE would otherwise read on one rank and broadcast.
    return iread(str(path.absolute()), ":", format_name, parallel=False, do_not_split_by_at_sign=True)


@contextmanager
def explained(format_name: str) -> Iterator[None]:
    """Turn whatever ASE raises inside the block into a refusal that names the format."""
    try:
        yield
    except FrameError:
        raise
    except Exception:  # ASE's readers raise whatever a bad file happens to cause, in words that help no user
        raise FrameError(
            f"ASE cannot read it as {format_name}: it is damaged, cut short or of another format. Write it again, or "
            "convert it to extended XYZ."
        ) from None


def from_atoms(atoms: Atoms, standard: bool) -> RawFrame:
    """Return ASE's structure as a frame, with its calculator's results and all its keys."""
    values: dict[str, Any] = {}
    arrays = {key: array for key, array in atoms.arrays.items() if key not in ("numbers", "positions")}
    # The calculator's results are read directly: the getters would zero the forces on fixed atoms.
    results = getattr(atoms.calc, "results", {})
    for key, value in [*results.items(), *atoms.info.items()]:
        if value is None:
            continue
        entries = arrays if _is_per_atom(str(key).lower(), value) else values
        # A label both on the calculator and beside it gets a second spelling, so that the two are compared.
        spelling = str(key).swapcase() if key in entries else str(key)
        entries[spelling] = value
    return RawFrame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, values, arrays, standard)


def _is_per_atom(key: str, value: Any) -> bool:
    if is_per_atom_key(key) and not np.isscalar(value):
        return True
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return "stress" not in key and "virial" not in key
    return "force" in key and not np.isscalar(value)  # config_forces_weight is one number
