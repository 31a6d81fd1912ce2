"""The .npz archives of MD17, rMD17 and sGDML.

Many programs save these arrays in units of their own, so the names of the arrays do not settle the unit. Only rMD17's
whole layout does, which keeps the values of MD17 beside its own, and so do sGDML's `e_unit` and `r_unit`.
"""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS
from hvdtrain.data.reading.opening import require_uncompressed
from hvdtrain.data.reading.sets.npy import StoredArray, whole_numbers
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import decoded
from hvdtrain.targets import TARGETS, is_per_atom_key

_POSITIONS = ("R", "coords", "positions")
_NUMBERS = ("z", "Z", "nuclear_charges", "atomic_numbers")
_UNITS = {"e_unit": "energy_unit", "r_unit": "length_unit"}
_CONVENTIONS = {"energy": ("e", "energies"), "forces": ("f",)}
_LABELS = set(chain(*CONVENTIONAL_KEYS.values(), *_CONVENTIONS.values()))
_RMD17_ARRAYS = {"coords", "nuclear_charges", "energies", "forces", "old_energies"}
_RMD17_UNITS = {"energy_unit": "kcal/mol", "length_unit": "Angstrom"}
_NO_UNIT = (
    "state no energy unit, and .npz files come in several. Set data.units.energy, for this file alone in "
    "data.per_file if need be. MD17 and rMD17 are published in kcal/mol"
)


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of an archive, without unpacking its arrays whole."""
    require_uncompressed(path, "npz")
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        if not all(name.endswith(".npy") for name in archive.namelist()):
            raise FrameError("it is a zip archive but no .npz. Unpack it; a torch file is a pickle and is never read.")
        stored = {}
        try:
            for member in archive.namelist():
                key = member.removesuffix(".npy")
                stored[key] = StoredArray(key, stack.enter_context(archive.open(member)))
        except (RuntimeError, NotImplementedError) as error:  # encrypted, or an unknown compression
            raise FrameError(f"the archive cannot be opened ({error}). Save it with numpy.savez.") from None
        yield from _frames(stored, settings)


def _frames(stored: dict[str, StoredArray], settings: ReadingConfig) -> Iterator[RawFrame]:
    stored = {key.lower() if key.lower() in ("cell", "pbc") else key: array for key, array in stored.items()}
    shapes = ", ".join(f"{key} {array.shape}" for key, array in stored.items())
    positions_key, numbers_key = _structure_keys(stored, shapes)
    count, atoms, _ = stored[positions_key].shape
    units = _take_units(stored)

    shared_dimensions = {numbers_key: 1, "cell": 2, "pbc": 1}  # those that these have if all frames share them
    shared = {}
    for key, dimensions in shared_dimensions.items():
        if key in stored and len(stored[key].shape) <= dimensions:
            shared[key] = stored.pop(key).read_all()
    streams = {}
    for key, array in stored.items():
        if array.shape[:1] == (count,) and array.is_numeric:
            streams[key] = array.rows()
        elif key in shared_dimensions or key.lower() in _LABELS:
            raise FrameError(f"{key} does not have a numeric row for each of the {count} frames: {shapes}. Correct it.")

    for _ in range(count):
        row = shared | {key: next(stream) for key, stream in streams.items()}
        is_rmd17 = not units and not settings.old_rules and _is_rmd17(row)
        cell, pbc = _take_cell(row, shapes)
        numbers = whole_numbers(numbers_key, row.pop(numbers_key))
        frame = RawFrame(numbers, row.pop(positions_key), cell, pbc, conventions=_CONVENTIONS)
        for key, value in row.items():
            entries = frame.arrays if _is_per_atom(key, value.shape, atoms) else frame.values
            entries[key] = value
        frame.values |= units
        if is_rmd17:
            frame.values |= _RMD17_UNITS
        elif not settings.units.energy and "energy_unit" not in units:
            frame.findings.append(Finding(Kind.UNKNOWN_UNIT, _NO_UNIT, _labels_without_unit(settings)))
        yield frame


def _structure_keys(stored: dict[str, StoredArray], shapes: str) -> tuple[str, str]:
    """Return the keys of the positions and of the atomic numbers, or refuse an archive of another layout."""
    positions = [key for key in _POSITIONS if key in stored]
    numbers = [key for key in _NUMBERS if key in stored]
    if "natoms" in stored and not positions:
        raise FrameError("it is fairchem's index, which holds no frames. Name its folder, or only the databases.")
    if not (positions and numbers and stored[positions[0]].is_numeric and len(stored[positions[0]].shape) == 3):
        raise FrameError(
            "an .npz needs positions (frames, atoms, 3) as R or coords, and atomic numbers as z or nuclear_charges. "
            f"It has: {shapes}. Rename them, or write extended XYZ."
        )
    unclear = [key for key in stored if key.lower() in ("lattice", "cells", "box", "lattices")]
    if unclear:
        raise FrameError(f"{unclear[0]} may hold vectors as rows or as columns. Save them as rows, named cell.")
    return positions[0], numbers[0]


def _take_units(stored: dict[str, StoredArray]) -> dict[str, str]:
    """Remove and return the units that sGDML states, under a RawFrame's keys."""
    units = {}
    for stored_key, key in _UNITS.items():
        unit = _text(stored.pop(stored_key).read_all()) if stored_key in stored else ""
        if unit.strip():
            units[key] = unit
    return units


def _take_cell(row: dict[str, np.ndarray], shapes: str) -> tuple[np.ndarray, np.ndarray]:
    """Remove and return a frame's cell and periodicity."""
    cell = row.pop("cell", np.zeros((3, 3)))
    pbc = row.pop("pbc", cell.any())
    if cell.dtype.kind not in "iuf" or pbc.size not in (1, 3):
        raise FrameError(f"cell must be 3×3 numbers and pbc three switches: {shapes}. Correct them.")
    return cell, np.resize(pbc, 3).astype(bool)


def _is_rmd17(row: dict[str, np.ndarray]) -> bool:
    if not row.keys() >= _RMD17_ARRAYS:
        return False
    # The two energies are totals of one molecule. If they are far apart, one was converted or shifted afterwards.
    return math.isclose(float(np.sum(row["energies"])), float(np.sum(row["old_energies"])), rel_tol=0.5)


def _labels_without_unit(settings: ReadingConfig) -> tuple[str, ...]:
    return tuple(target.name for target in TARGETS if not getattr(settings.units, target.name, None))


def _is_per_atom(key: str, shape: tuple[int, ...], atoms: int) -> bool:
    if "stress" in key.lower() or "virial" in key.lower():  # three atoms would give the same shape
        return False
    return shape == (atoms, 3) or key.lower() == "f" or is_per_atom_key(key)


def _text(value: np.ndarray) -> str:
    item = value.ravel()[0] if value.size else ""
    return decoded(item) if isinstance(item, bytes) else str(item)


FORMAT = FileFormat(
    "npz", lambda head: head.content.startswith(b"PK\x03\x04"), read, file_names=r"\.npz$", distinctive=False
)
