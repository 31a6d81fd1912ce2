"""Whatever ASE reads with labels."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ase.db
import ase.io
import numpy as np
from ase import Atoms

from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers.detection import open_bytes, open_text
from hvdtrain.targets import is_per_atom_key

_DATABASES = ("db", "aselmdb", "json")
# Of a file that is cut short, ASE silently drops the last frame or its labels. Each of these lines starts a frame.
_FRAME_MARKS = {
    "vasp-out": b"TOTAL-FORCE (eV/Angst)",
    "vasp-xml": b"<calculation>",
    "espresso-out": b"!    total energy",
}
_LAST_WORDS = {"vasp-out": b"General timing and accounting", "vasp-xml": b"</modeling>", "espresso-out": b"JOB DONE"}


def read(path: Path, format_name: str) -> Iterator[RawFrame]:
    if format_name == "aselmdb" and not find_spec("ase_db_backends"):
        raise FrameError("reading .aselmdb needs the extra `aselmdb`. Run `pip install ase-db-backends`.")
    count, frame = 0, None
    try:
        for atoms in _images(path, format_name):
            # In a program's own output ASE knows keys and units. In a container the user chose them.
            yield (frame := _from_atoms(atoms, standard=format_name not in (*_DATABASES, "traj")))
            count += 1
    except FrameError:
        raise
    except Exception as error:  # ASE's readers raise whatever a bad file happens to cause
        raise FrameError(
            f"ASE cannot read it as {format_name} ({type(error).__name__}: {str(error)[:200]}). If the file is cut "
            "short, remove its last frame."
        ) from None
    if format_name in _FRAME_MARKS and _is_cut_short(path, format_name, count, frame):
        raise FrameError(
            f"the file is cut short. Keep its whole frames with `ase convert -n :{max(1, count - 1)} FILE frames.traj`."
        )


def _images(path: Path, format_name: str) -> Iterator[Atoms]:
    # serial and parallel=False: with mpi4py imported, ASE would otherwise read on one rank and broadcast.
    name = str(path.absolute())
    if format_name in _DATABASES:
        options: dict[str, Any] = {"readonly": True} if format_name == "aselmdb" else {}
        database = ase.db.connect(name, type=format_name, serial=True, use_lock_file=False, **options)
        try:
            for row in database.select():
                atoms = row.toatoms()
                atoms.info = {**row.data, **row.key_value_pairs}
                yield atoms
        finally:
            getattr(database, "close", lambda: None)()
    elif format_name in _FRAME_MARKS:
        with open_text(path) as text:
            yield from ase.io.iread(text, ":", format_name, parallel=False)
    else:
        yield from ase.io.iread(name, ":", format_name, parallel=False, do_not_split_by_at_sign=True)


def _from_atoms(atoms: Atoms, standard: bool) -> RawFrame:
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


def _is_cut_short(path: Path, format_name: str, count: int, last: RawFrame | None) -> bool:
    begun, ended = 0, False
    with open_bytes(path) as file:
        for line in file:
            begun += _FRAME_MARKS[format_name] in line
            ended = ended or _LAST_WORDS[format_name] in line
    incomplete = last is not None and not ("forces" in last.arrays and "energy" in last.values)
    return not ended and (begun > count or incomplete)
