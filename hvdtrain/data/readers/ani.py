"""The HDF5 layouts of ANI-1, ANI-1x, ANI-1ccx, ANI-2x and COMP6: groups of conformers, in Hartree and Å."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.file_units import file_units
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers.arrays import whole_numbers
from hvdtrain.data.readers.conversions import from_symbols, joined
from hvdtrain.data.readers.hdf5_tree import Group, rows_together, stated_unit, whole, words

MARK = "coordinates"

_USUAL_ENERGIES = ("energies", "energy", "wb97x_dz.energy")  # the last is the level on which ANI-1x was trained
_SAMPLED_FRAMES, _LARGEST_SAMPLED, _FEWEST_BONDS = 300, 1000, 100
_GRADIENTS = (
    "have gradients under the name of forces, as COMP6's first release does (stretched C-H bonds would push "
    "outwards), so their sign is reversed"
)


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    names = sorted({name for group in root.holding(MARK) for name in group})
    keys, remark = _label_keys(names, settings)
    found = (frame for group in root.holding(MARK) for frame in _conformers(group, keys, settings))
    if not (sample := list(islice(found, _SAMPLED_FRAMES))) and keys:
        raise FrameError(f"{' and '.join(keys.values())} hold no number. Choose another level with data.keys.energy.")
    reverse = _holds_gradients(sample)
    for frame in chain(sample, found):
        if reverse:
            frame.arrays = {key: -forces for key, forces in frame.arrays.items()}
        frame.remark = joined(remark, frame.remark, _GRADIENTS if reverse else None)
        yield frame


def _label_keys(names: list[str], settings: ReadingConfig) -> tuple[dict[str, str], str | None]:
    """By label, the arrays of one level of theory for the whole file. ANI-1x has several, as `level.energy`."""
    by_lower_case = {name.lower(): name for name in names}
    wanted = settings.keys.energy or "", settings.keys.forces or ""
    for key in wanted:
        if "." in key and key.lower() not in by_lower_case:  # any other may be meant for another file
            raise FrameError(f"it has no {key}, but {', '.join(names):.800}. Correct data.keys.")
    energy, forces = (by_lower_case.get(key.lower()) for key in wanted)
    levels, remark = [name for name in names if name.endswith(".energy")], None
    if energy is None and forces and "." in forces:
        energy = forces.rpartition(".")[0] + ".energy"
    elif energy is None:
        energy = next((name for name in _USUAL_ENERGIES if name in names), levels[0] if len(levels) == 1 else "")
        if levels and not energy:
            raise FrameError(
                f"it has several levels of theory: {', '.join(levels):.800}. Choose one, as in "
                f'`data.keys: {{energy: "{levels[0]}"}}`.'
            )
        if others := [level for level in levels if level != energy]:
            remark = f"are read at the level {energy}; data.keys.energy can choose {', '.join(others)}"
    level = "".join(energy.rpartition(".")[:2])
    forces = forces or next((level + name for name in ("forces", "force") if level + name in names), "")
    return {label: key for label, key in (("energy", energy), ("forces", forces)) if key in names}, remark


def _conformers(group: Group, keys: dict[str, str], settings: ReadingConfig) -> Iterator[RawFrame]:
    tables = {label: group[key] for label, key in ({"length": MARK} | keys).items() if key in group}
    stated = {quantity: unit for quantity, table in tables.items() if (unit := stated_unit(table))}
    units = file_units(settings.units, {"energy": "Hartree", "length": "Angstrom"} | stated)
    species = "atomic_numbers" if "atomic_numbers" in group else "species"
    shared: dict[str, Any] = {}
    for name, rank in {species: 1, "cell": 2, "pbc": 1}.items():  # the dimensions if all conformers share it
        if name == species or name in group:
            if group[name].ndim > rank:
                tables[name] = group[name]
            else:
                shared[name] = _numbers(whole(group[name])) if name == species else whole(group[name])
    tables |= {name: group[name] for name in ("charge", "total_charge") if name in group and group[name].ndim == 1}
    conventions, remark = {label: (key.lower(),) for label, key in keys.items()}, joined(*units.remarks)
    for row in rows_together(tables):
        # NaN stands for a conformer that was not computed at this level.
        labels = {
            keys[label]: np.asarray(row[label], dtype=float) * units.factors[label]
            for label in keys
            if label in row and not np.isnan(row[label]).any()
        }
        if keys and not labels:
            continue
        row |= shared
        cell = np.asarray(row.get("cell", np.zeros(9)), dtype=float).reshape(3, 3) * units.factors["length"]
        arrays = {key: labels.pop(key) for key in list(labels) if key == keys.get("forces")}
        yield RawFrame(
            numbers=shared[species] if species in shared else _numbers(row[species]),
            positions=np.asarray(row["length"], dtype=float) * units.factors["length"],
            cell=cell,
            pbc=np.resize(row.get("pbc", cell.any()), 3).astype(bool),
            values=labels | {name: row[name] for name in ("charge", "total_charge") if name in row},
            arrays=arrays,
            standard=True,
            conventions=conventions,
            remark=remark,
        )


def _numbers(species: np.ndarray) -> np.ndarray:
    return from_symbols(words(species)) if species.dtype.kind in "SOU" else whole_numbers("species", species)


def _holds_gradients(sample: list[RawFrame]) -> bool:
    """Nothing in COMP6's files marks them, but true forces pull a long C-H bond in and push a short one out."""
    lengths, pushes = [], []
    for frame in sample:
        for forces in frame.arrays.values():
            if forces.shape == frame.positions.shape == (len(frame.numbers), 3) and len(forces) <= _LARGEST_SAMPLED:
                hydrogen = frame.numbers == 1
                bonds = frame.positions[hydrogen, None] - frame.positions[frame.numbers == 6]
                distances = np.linalg.norm(bonds, axis=2)
                bonded = (distances > 0.9) & (distances < 1.3)
                lengths += distances[bonded].tolist()
                pushes += ((bonds * forces[hydrogen, None]).sum(axis=2)[bonded] / distances[bonded]).tolist()
    if len(lengths) < _FEWEST_BONDS or not (np.std(lengths) > 1e-3 and np.std(pushes) > 0):
        return False
    return bool(np.corrcoef(lengths, pushes)[0, 1] > 0.6)
