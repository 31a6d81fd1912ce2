"""SPICE's HDF5 layout: a group for each molecule, in atomic units, with gradients in place of forces."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_units import defined_units
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.tree import Group, rows_together, stated_unit, whole, words
from hvdtrain.data.reading.sets.npy import whole_numbers

MARK = "conformations"

_GRADIENT = "dft_total_gradient"
_QUANTITIES = {MARK: "length", "dft_total_energy": "energy", "formation_energy": "energy", _GRADIENT: "forces"}
_CONVENTIONS = {"energy": ("dft_total_energy",)}


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    for molecule in root.holding(MARK):
        tables = {name: molecule[name] for name in _QUANTITIES if name in molecule}
        factors = {name: _factor(_QUANTITIES[name], stated_unit(table), settings) for name, table in tables.items()}
        numbers = whole_numbers("atomic_numbers", whole(molecule["atomic_numbers"]))
        shared: dict[str, Any] = {}
        if "smiles" in molecule:
            shared["total_charge"] = _formal_charge("".join(words(whole(molecule["smiles"]))))
        if "subset" in molecule:
            shared["config_type"] = "".join(words(whole(molecule["subset"])))
        for row in rows_together(tables):
            values = {name: np.asarray(value, dtype=float) * factors[name] for name, value in row.items()}
            positions = values.pop(MARK)
            arrays = {"forces": -values.pop(_GRADIENT)} if _GRADIENT in values else {}
            structure = numbers, positions, np.zeros((3, 3)), np.zeros(3, bool)
            yield RawFrame(*structure, values | shared, arrays, standard=True, conventions=_CONVENTIONS)


def _factor(quantity: str, unit: str | None, settings: ReadingConfig) -> float:
    return defined_units(settings, {quantity: unit or "a.u."}).factors[quantity]


def _formal_charge(smiles: str) -> int:
    """The file has no other record of the charge. It ends an atom's brackets, as in [O-], [Mg+2:1] or [Ca++]."""
    charges = re.findall(r"(\+{1,8}|-{1,8})(\d?)(?::\d+)?\]", smiles)
    return sum(int(signs[0] + (digit or str(len(signs)))) for signs, digit in charges)
