"""DeePMD-kit's systems in HDF5: groups, at any depth, that are laid out like its folders."""

from collections.abc import Iterator
from typing import Any

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.tree import Group, read_all, rows_together, words
from hvdtrain.data.reading.sets import deepmd
from hvdtrain.runtime.errors import FrameError

MARK = "type.raw"

# Early releases of dpdata wrote these.
_OLD_NAMES = {"coord": "coords", "box": "cells", "energy": "energies", "force": "forces", "virial": "virials"}


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of all systems in a file."""
    for system in root.holding(MARK):
        names = words(read_all(system["type_map.raw"])) if "type_map.raw" in system else []
        elements = deepmd.elements_of(names, settings.type_map)
        types = read_all(system[MARK])
        periodic = "nopbc" not in system
        set_names = sorted(name for name in system if name.startswith("set."))
        if not set_names:
            raise FrameError(f"the system {system.name} has no group set.000. Write it again.")
        for set_name in set_names:
            tables = _tables(system[set_name])
            deepmd.require_structure(tables, periodic)
            for row in rows_together(tables):
                yield deepmd.frame(row, types, elements, periodic)


def _tables(group: Group) -> dict[str, Any]:
    """Return the datasets of a set, under today's names."""
    tables = {}
    for table in deepmd.TABLES:
        for name in (_OLD_NAMES.get(table, table), table):
            if f"{name}.npy" in group:
                tables[table] = group[f"{name}.npy"]
    return tables
