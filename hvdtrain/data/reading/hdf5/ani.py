"""The HDF5 layouts of ANI-1, ANI-1x, ANI-1ccx, ANI-2x and COMP6: groups of conformers, in Hartree and Å."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_units import file_units
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.tree import Group, rows_together, stated_unit, whole, words
from hvdtrain.data.reading.sets.conversions import from_symbols
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.runtime.errors import FrameError

MARK = "coordinates"

_USUAL_ENERGIES = ("energies", "energy", "wb97x_dz.energy")  # the last is the level on which ANI-1x was trained
_SAMPLED_FRAMES, _LARGEST_SAMPLED, _FEWEST_BONDS = 300, 1000, 100
_CLEAR_CORRELATION = 0.6
_REVERSED = Finding(
    Kind.NOTE,
    "have gradients under the name of forces, as COMP6's first release does (stretched C-H bonds would push "
    "outwards), so their sign is reversed",
)
_CURE = "Give this file `keys: {forces: forces}` in data.per_file if they are forces, or `keys: {forces: -forces}`"
_UNKNOWN_SIGN = Finding(
    Kind.UNKNOWN_UNIT,
    "have the layout of COMP6's first release, whose `forces` are gradients, and of other files, whose are not. Their "
    f"C-H bonds do not settle the sign. {_CURE}",
    ("forces",),
)
_WRONG_SIGN = Finding(
    Kind.UNKNOWN_UNIT,
    "have forces that would push stretched C-H bonds outwards, so their sign is wrong. Put a minus before the name in "
    "data.keys.forces, or remove the one that is there",
    ("forces",),
)


def frames(root: Group, settings: ReadingConfig) -> Iterator[RawFrame]:
    names = sorted({name for group in root.holding(MARK) for name in group})
    keys, findings = _label_keys(names, settings)
    found = (frame for group in root.holding(MARK) for frame in _conformers(group, keys, settings))
    if not (sample := list(islice(found, _SAMPLED_FRAMES))) and keys:
        raise FrameError(f"{' and '.join(keys.values())} hold no number. Choose another level with data.keys.energy.")
    could_be_comp6 = keys.get("forces") == "forces" and any(map(_is_like_comp6, root.holding(MARK)))
    sign, about_sign = _sign_of_forces(sample, could_be_comp6, settings)
    for frame in chain(sample, found):
        frame.arrays = {key: sign * forces for key, forces in frame.arrays.items()}
        frame.findings += findings + about_sign
        yield frame


def _is_like_comp6(group: Group) -> bool:
    """Its first release has the molecules within a group for the set, each with one list of symbols."""
    if group.name.count("/") < 2 or "species" not in group:
        return False
    return group["species"].ndim <= 1 and group["species"].dtype.kind in "SOU"


def _sign_of_forces(sample: list[RawFrame], could_be_comp6: bool, settings: ReadingConfig) -> tuple[int, list[Finding]]:
    """The config or the layout gives the sign. Where neither does, the bonds must leave no doubt."""
    by_bonds, named = _sign_by_bonds(sample), settings.keys.forces or ""
    if settings.old_rules or (could_be_comp6 and not named):
        if by_bonds is None:
            return 1, [_UNKNOWN_SIGN] if could_be_comp6 else []
        return by_bonds, [_REVERSED] if by_bonds < 0 else []
    sign = -1 if named.startswith("-") else 1
    return sign, [_WRONG_SIGN] if by_bonds == -sign else []


def _label_keys(names: list[str], settings: ReadingConfig) -> tuple[dict[str, str], list[Finding]]:
    """By label, the arrays of one level of theory for the whole file. ANI-1x has several, as `level.energy`."""
    by_lower_case = {name.lower(): name for name in names}
    wanted = settings.keys.energy or "", (settings.keys.forces or "").removeprefix("-")
    for key in wanted:
        if "." in key and key.lower() not in by_lower_case:  # any other may be meant for another file
            raise FrameError(f"it has no {key}, but {', '.join(names):.800}. Correct data.keys.")
    energy, forces = (by_lower_case.get(key.lower()) for key in wanted)
    levels, findings = [name for name in names if name.endswith(".energy")], []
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
            text = f"are read at the level {energy}; data.keys.energy can choose {', '.join(others)}"
            findings.append(Finding(Kind.NOTE, text))
    level = "".join(energy.rpartition(".")[:2])
    forces = forces or next((level + name for name in ("forces", "force") if level + name in names), "")
    return {label: key for label, key in (("energy", energy), ("forces", forces)) if key in names}, findings


def _conformers(group: Group, keys: dict[str, str], settings: ReadingConfig) -> Iterator[RawFrame]:
    tables = {label: group[key] for label, key in ({"length": MARK} | keys).items() if key in group}
    stated = {quantity: unit for quantity, table in tables.items() if (unit := stated_unit(table))}
    units = file_units(settings, {"energy": "Hartree", "length": "Angstrom"} | stated, complete=True)
    species = "atomic_numbers" if "atomic_numbers" in group else "species"
    shared: dict[str, Any] = {}
    for name, rank in {species: 1, "cell": 2, "pbc": 1}.items():  # the dimensions if all conformers share it
        if name == species or name in group:
            if group[name].ndim > rank:
                tables[name] = group[name]
            else:
                shared[name] = _numbers(whole(group[name])) if name == species else whole(group[name])
    tables |= {name: group[name] for name in ("charge", "total_charge") if name in group and group[name].ndim == 1}
    conventions = {label: (key.lower(),) for label, key in keys.items()}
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
            findings=list(units.findings),
        )


def _numbers(species: np.ndarray) -> np.ndarray:
    return from_symbols(words(species)) if species.dtype.kind in "SOU" else whole_numbers("species", species)


def _sign_by_bonds(sample: list[RawFrame]) -> int | None:
    """1 for forces, which pull a long C-H bond in and push a short one out, -1 for gradients, and None if in doubt."""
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
        return None
    correlation = np.corrcoef(lengths, pushes)[0, 1]
    if not abs(correlation) > _CLEAR_CORRELATION:
        return None
    return -1 if correlation > 0 else 1
