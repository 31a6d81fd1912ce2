"""The HDF5 files that MACE's preprocessing writes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.tree import Group, read_all
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.runtime.text import decoded
from hvdtrain.targets import TARGETS, is_per_atom_key

BATCH = "config_batch_"

_LABELS = (*(target.name for target in TARGETS), "virials")


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of all batches in a file."""
    for batch in _numbered(root, BATCH):
        for group in _numbered(batch, "config_"):
            yield _frame(group)


def _numbered(group: Group, prefix: str) -> Iterator[Group]:
    """Return a group's members in the order of the numbers after this prefix. HDF5 itself puts 10 before 2."""
    names = sorted(group, key=lambda name: int(name.removeprefix(prefix)))
    return (group[name] for name in names)


def _frame(group: Group) -> RawFrame:
    # Early MACE releases keep labels and their weights directly in the frame's group.
    labels = group.get("properties", group)
    weights = group.get("property_weights")
    values = {name: _value(group, name) for name in ("weight", "config_type", "head")}
    for name in _LABELS:
        weight = _value(group, f"{name}_weight") if weights is None else _value(weights, name)
        values |= {name: _value(labels, name), f"config_{name}_weight": weight}
    values = {name: value for name, value in values.items() if value is not None}
    arrays = {name: values.pop(name) for name in list(values) if is_per_atom_key(name)}
    cell = _value(group, "cell")
    pbc = _value(group, "pbc")
    return RawFrame(
        numbers=whole_numbers("atomic_numbers", read_all(group["atomic_numbers"])),
        positions=np.asarray(read_all(group["positions"]), dtype=float),
        cell=np.zeros((3, 3)) if cell is None else np.asarray(cell, dtype=float),
        pbc=np.zeros(3, bool) if pbc is None else np.asarray(pbc, dtype=bool).reshape(3),
        values=values,
        arrays=arrays,
        standard=True,
        unconverted=True,
    )


def _value(group: Group, name: str) -> Any:
    """Return a member's value, or None if it is missing or is the word None, which MACE writes for that."""
    value = read_all(group[name]) if name in group else None
    if isinstance(value, bytes):
        return None if value == b"None" else decoded(value)
    return value
