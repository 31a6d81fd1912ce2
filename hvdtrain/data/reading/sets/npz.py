"""The .npz archives of MD17, rMD17 and sGDML.

Many programs save these arrays in units of their own, so the names of the arrays do not settle the unit. Only rMD17's
whole layout does, which keeps the values of MD17 beside its own, and so do sGDML's `e_unit` and `r_unit`.
"""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.labels import CONVENTIONAL_KEYS
from hvdtrain.data.reading.opening import require_uncompressed
from hvdtrain.data.reading.sets.npy import StoredArray, whole_numbers
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import USER_TEXT
from hvdtrain.targets import TARGETS, is_per_atom_key

_POSITIONS = ("R", "coords", "positions")
_NUMBERS = ("z", "Z", "nuclear_charges", "atomic_numbers")
_UNITS = {"e_unit": "energy_unit", "r_unit": "length_unit"}
_CONVENTIONS = {"energy": ("e", "energies"), "forces": ("f",)}
_LABELS = {key for table in (CONVENTIONAL_KEYS, _CONVENTIONS) for keys in table.values() for key in keys}
_RMD17_ARRAYS = {"coords", "nuclear_charges", "energies", "forces", "old_energies"}
_RMD17_UNITS = {"energy_unit": "kcal/mol", "length_unit": "Angstrom"}
_NO_UNIT = (
    "state no energy unit, and .npz files come in several. Set data.units.energy, for this file alone in "
    "data.per_file if need be. MD17 and rMD17 are published in kcal/mol"
)


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    require_uncompressed(path, "npz")
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        if not all(name.endswith(".npy") for name in archive.namelist()):
            raise FrameError("it is a zip archive but no .npz. Unpack it; a torch file is a pickle and is never read.")
        try:
            stored = {n[:-4]: StoredArray(n[:-4], stack.enter_context(archive.open(n))) for n in archive.namelist()}
        except (RuntimeError, NotImplementedError) as error:  # encrypted, or an unknown compression
            raise FrameError(f"the archive cannot be opened ({error}). Save it with numpy.savez.") from None
        yield from _frames(stored, settings)


def _frames(stored: dict[str, StoredArray], settings: ReadingConfig) -> Iterator[RawFrame]:
    stored = {key.lower() if key.lower() in ("cell", "pbc") else key: array for key, array in stored.items()}
    positions, numbers = (next((key for key in keys if key in stored), "") for keys in (_POSITIONS, _NUMBERS))
    shapes = ", ".join(f"{key} {array.shape}" for key, array in stored.items())
    if "natoms" in stored and not positions:
        raise FrameError("it is fairchem's index, which holds no frames. Name its folder, or only the databases.")
    if not (positions and numbers and stored[positions].is_numeric and len(stored[positions].shape) == 3):
        raise FrameError(
            "an .npz needs positions (frames, atoms, 3) as R or coords, and atomic numbers as z or nuclear_charges. "
            f"It has: {shapes}. Rename them, or write extended XYZ."
        )
    if odd := [key for key in stored if key.lower() in ("lattice", "cells", "box", "lattices")]:
        raise FrameError(f"{odd[0]} may hold vectors as rows or as columns. Save them as rows, named cell.")
    count, atoms, _ = stored[positions].shape
    single = {numbers: 1, "cell": 2, "pbc": 1}  # the dimensions that these have if all frames share them
    shared = {
        key: stored.pop(key).whole() for key, rank in single.items() if key in stored and len(stored[key].shape) <= rank
    }
    units = {_UNITS[key]: _text(stored.pop(key).whole()) for key in _UNITS if key in stored}
    units = {key: unit for key, unit in units.items() if unit.strip()}
    for key, array in stored.items():
        needed = key in single or key.lower() in _LABELS
        if needed and not (array.shape[:1] == (count,) and array.is_numeric):
            raise FrameError(f"{key} does not have a numeric row for each of the {count} frames: {shapes}. Correct it.")
    streams = {key: array.rows() for key, array in stored.items() if array.shape[:1] == (count,) and array.is_numeric}

    for _ in range(count):
        row = shared | {key: next(stream) for key, stream in streams.items()}
        cell = row.pop("cell", np.zeros((3, 3)))
        pbc = row.pop("pbc", cell.any())
        if cell.dtype.kind not in "iuf" or pbc.size not in (1, 3):
            raise FrameError(f"cell must be 3×3 numbers and pbc three switches: {shapes}. Correct them.")
        is_rmd17 = not (units or settings.old_rules) and _is_rmd17(row)
        structure = whole_numbers(numbers, row.pop(numbers)), row.pop(positions), cell, np.resize(pbc, 3).astype(bool)
        arrays = {key: row.pop(key) for key in list(row) if _is_per_atom(key, row[key].shape, atoms)}
        frame = RawFrame(*structure, row | units, arrays, conventions=_CONVENTIONS)
        if is_rmd17:
            frame.values |= _RMD17_UNITS
        elif not (settings.units.energy or "energy_unit" in units):
            frame.findings.append(Finding(Kind.UNKNOWN_UNIT, _NO_UNIT, _labels_without_unit(settings)))
        yield frame


def _is_rmd17(row: dict[str, np.ndarray]) -> bool:
    if not row.keys() >= _RMD17_ARRAYS:
        return False
    # The two energies are totals of one molecule. If they are far apart, one was converted or shifted afterwards.
    energy, old_energy = (float(np.sum(row[key])) for key in ("energies", "old_energies"))
    return math.isclose(energy, old_energy, rel_tol=0.5)


def _labels_without_unit(settings: ReadingConfig) -> tuple[str, ...]:
    return tuple(target.name for target in TARGETS if not getattr(settings.units, target.name, None))


def _is_per_atom(key: str, shape: tuple[int, ...], atoms: int) -> bool:
    if "stress" in key.lower() or "virial" in key.lower():  # three atoms would give the same shape
        return False
    return shape == (atoms, 3) or key.lower() == "f" or is_per_atom_key(key)


def _text(value: np.ndarray) -> str:
    item = value.ravel()[0] if value.size else ""
    return item.decode(USER_TEXT) if isinstance(item, bytes) else str(item)


FORMAT = FileFormat(
    "npz", lambda head: head.content.startswith(b"PK\x03\x04"), read, file_names=r"\.npz$", distinctive=False
)
