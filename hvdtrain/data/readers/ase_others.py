"""Formats without a reader of their own, as ASE reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.targets import is_per_atom_key


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    from ase.io import formats, iread

    try:
        name = formats.filetype(str(path.absolute()), guess=False)
    except Exception:  # ASE's guessing fails in several ways
        name = None
    if name not in formats.ioformats or not formats.ioformats[name].can_read or name in ("bundletrajectory", "traj"):
        raise FrameError(
            "its format is not recognised. Convert it to extended XYZ, for example with `ase convert FILE frames.xyz`."
        )
    with explained(name):
        for atoms in iread(str(path.absolute()), ":", name, parallel=False, do_not_split_by_at_sign=True):
            yield from_atoms(atoms, standard=True)


@contextmanager
def explained(format_name: str) -> Iterator[None]:
    try:
        yield
    except FrameError:
        raise
    except Exception as error:  # ASE's readers raise whatever a bad file happens to cause
        raise FrameError(
            f"ASE cannot read it as {format_name} ({type(error).__name__}: {str(error)[:200]}). Write it again, or "
            "convert it to extended XYZ."
        ) from None


def from_atoms(atoms: Atoms, standard: bool) -> RawFrame:
    values: dict[str, Any] = {}
    arrays = {key: array for key, array in atoms.arrays.items() if key not in ("numbers", "positions")}
    # The calculator's results are read directly: the getters would zero the forces on fixed atoms.
    results = getattr(atoms.calc, "results", {})
    for key, value in [*results.items(), *atoms.info.items()]:
        if value is None:
            continue
        target = arrays if _is_per_atom(str(key).lower(), value) else values
        # A label both on the calculator and beside it gets a second spelling, so that the two are compared.
        target[str(key).swapcase() if key in target else str(key)] = value
    return RawFrame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, values, arrays, standard)


def _is_per_atom(key: str, value: Any) -> bool:
    if is_per_atom_key(key) and not np.isscalar(value):
        return True
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return "stress" not in key and "virial" not in key
    return "force" in key and not np.isscalar(value)  # config_forces_weight is one number
