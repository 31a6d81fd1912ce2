"""SPICE's HDF5 layout: a group for each molecule, in atomic units, with gradients in place of forces."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_units import defined_units
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.tree import Group, read_all, rows_together, stated_unit, words
from hvdtrain.data.reading.sets.npy import whole_numbers

MARK = "conformations"

_GRADIENT = "dft_total_gradient"
_QUANTITIES = {MARK: "length", "dft_total_energy": "energy", "formation_energy": "energy", _GRADIENT: "forces"}
_CONVENTIONS = {"energy": ("dft_total_energy",)}


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the conformations of all molecules in a file."""
    for molecule in root.holding(MARK):
        tables = {name: molecule[name] for name in _QUANTITIES if name in molecule}
        factors = {name: _factor(_QUANTITIES[name], stated_unit(table), settings) for name, table in tables.items()}
        numbers = whole_numbers("atomic_numbers", read_all(molecule["atomic_numbers"]))
        shared: dict[str, Any] = {}
        if "smiles" in molecule:
            shared["total_charge"] = _formal_charge("".join(words(read_all(molecule["smiles"]))))
        if "subset" in molecule:
            shared["config_type"] = "".join(words(read_all(molecule["subset"])))
        for row in rows_together(tables):
            values = {name: np.asarray(value, dtype=float) * factors[name] for name, value in row.items()}
            positions = values.pop(MARK)
            arrays = {"forces": -values.pop(_GRADIENT)} if _GRADIENT in values else {}
            yield RawFrame(
                numbers,
                positions,
                cell=np.zeros((3, 3)),
                pbc=np.zeros(3, bool),
                values=values | shared,
                arrays=arrays,
                standard=True,
                conventions=_CONVENTIONS,
            )


def _factor(quantity: str, unit: str | None, settings: ReadingConfig) -> float:
    return defined_units(settings, {quantity: unit or "a.u."}).factors[quantity]


def _formal_charge(smiles: str) -> int:
    """Return the sum of the charges in a SMILES string, such as [O-], [Mg+2:1] or [Ca++]. No other record has it."""
    total = 0
    for signs, digit in re.findall(r"(\+{1,8}|-{1,8})(\d?)(?::\d+)?\]", smiles):
        size = int(digit) if digit else len(signs)
        total += size if signs.startswith("+") else -size
    return total
