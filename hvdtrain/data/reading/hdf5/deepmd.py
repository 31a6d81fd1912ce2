"""DeePMD-kit's systems in HDF5: groups, at any depth, that are laid out like its folders."""

from collections.abc import Iterator

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.tree import Group, rows_together, whole, words
from hvdtrain.data.reading.sets import deepmd
from hvdtrain.runtime.errors import FrameError

MARK = "type.raw"

# Early releases of dpdata wrote these.
_OLD_NAMES = {"coord": "coords", "box": "cells", "energy": "energies", "force": "forces", "virial": "virials"}


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    for system in root.holding(MARK):
        names = words(whole(system["type_map.raw"])) if "type_map.raw" in system else []
        elements = deepmd.elements_of(names, settings.type_map)
        types, periodic = whole(system[MARK]), "nopbc" not in system
        if not (sets := sorted(name for name in system if name.startswith("set."))):
            raise FrameError(f"the system {system.name} has no group set.000. Write it again.")
        for group in map(system.__getitem__, sets):
            tables = {
                table: group[f"{name}.npy"]
                for table in deepmd.TABLES
                for name in (_OLD_NAMES.get(table, table), table)
                if f"{name}.npy" in group
            }
            deepmd.require_structure(tables, periodic)
            yield from (deepmd.frame(row, types, elements, periodic) for row in rows_together(tables))
