"""The HDF5 layouts of ANI-1, ANI-1x, ANI-1ccx, ANI-2x and COMP6: groups of conformers, in Hartree and Å."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_units import file_units
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5.force_sign import sign_by_bonds
from hvdtrain.data.reading.hdf5.tree import Group, read_all, rows_together, stated_unit, words
from hvdtrain.data.reading.sets.conversions import from_symbols
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.runtime.errors import FrameError

MARK = "coordinates"

_USUAL_ENERGIES = ("energies", "energy", "wb97x_dz.energy")  # the last is the level on which ANI-1x was trained
_CHARGES = ("charge", "total_charge")
_SAMPLED_FRAMES = 300  # on which the sign of the forces is judged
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
    """Yield the conformers of all groups in a file that have labels at one level of theory."""
    names = sorted(set(chain.from_iterable(root.holding(MARK))))
    keys, findings = _label_keys(names, settings)
    conformers = chain.from_iterable(_conformers(group, keys, settings) for group in root.holding(MARK))
    sample = list(islice(conformers, _SAMPLED_FRAMES))
    if keys and not sample:
        raise FrameError(f"{' and '.join(keys.values())} hold no number. Choose another level with data.keys.energy.")
    could_be_comp6 = keys.get("forces") == "forces" and any(map(_is_like_comp6, root.holding(MARK)))
    sign, about_sign = _sign_of_forces(sample, could_be_comp6, settings)
    for frame in chain(sample, conformers):
        frame.arrays = {key: sign * forces for key, forces in frame.arrays.items()}
        frame.findings += findings + about_sign
        yield frame


def _is_like_comp6(group: Group) -> bool:
    """Return whether a group lies inside another and has one list of symbols, as in COMP6's first release."""
    if group.name.count("/") < 2 or "species" not in group:
        return False
    return group["species"].ndim <= 1 and group["species"].dtype.kind in "SOU"


def _sign_of_forces(sample: list[RawFrame], could_be_comp6: bool, settings: ReadingConfig) -> tuple[int, list[Finding]]:
    """Return the factor that turns the file's `forces` into forces, and the findings about it.

    The config or the layout gives the sign. Where neither does, the bonds must leave no doubt.
    """
    by_bonds = sign_by_bonds(sample)
    configured_key = settings.keys.forces or ""
    if settings.old_rules or (could_be_comp6 and not configured_key):
        if by_bonds is None:
            return 1, [_UNKNOWN_SIGN] if could_be_comp6 else []
        return by_bonds, [_REVERSED] if by_bonds < 0 else []
    sign = -1 if configured_key.startswith("-") else 1
    return sign, [_WRONG_SIGN] if by_bonds == -sign else []


def _label_keys(names: list[str], settings: ReadingConfig) -> tuple[dict[str, str], list[Finding]]:
    """Return the arrays of the energy and the forces at one level of theory. ANI-1x has several, as `level.energy`."""
    energy = _configured_name(settings.keys.energy or "", names)
    forces = _configured_name((settings.keys.forces or "").removeprefix("-"), names)
    findings: list[Finding] = []
    if not energy and "." in forces:
        energy = forces.rpartition(".")[0] + ".energy"
    elif not energy:
        energy, findings = _default_energy(names)
    if not forces:
        level, dot, _ = energy.rpartition(".")
        forces = f"{level}{dot}forces" if f"{level}{dot}forces" in names else f"{level}{dot}force"
    keys = {"energy": energy, "forces": forces}
    return {label: key for label, key in keys.items() if key in names}, findings


def _configured_name(key: str, names: list[str]) -> str:
    """Return the file's spelling of a key in the config, or an empty name if the file does not have it."""
    by_lower_case = {name.lower(): name for name in names}
    if "." in key and key.lower() not in by_lower_case:  # any other may be meant for another file
        raise FrameError(f"it has no {key}, but {', '.join(names):.800}. Correct data.keys.")
    return by_lower_case.get(key.lower(), "")


def _default_energy(names: list[str]) -> tuple[str, list[Finding]]:
    """Return the array of energies to read where the config names none, and a note of the other levels."""
    levels = [name for name in names if name.endswith(".energy")]
    usual = [name for name in _USUAL_ENERGIES if name in names]
    if not usual and len(levels) > 1:
        raise FrameError(
            f"it has several levels of theory: {', '.join(levels):.800}. Choose one, as in "
            f'`data.keys: {{energy: "{levels[0]}"}}`.'
        )
    candidates = usual + levels
    energy = candidates[0] if candidates else ""
    others = [level for level in levels if level != energy]
    if not others:
        return energy, []
    text = f"are read at the level {energy}; data.keys.energy can choose {', '.join(others)}"
    return energy, [Finding(Kind.NOTE, text)]


def _structure_tables(group: Group) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort a group's species, cell and charge into values that all conformers share, and datasets with a row each."""
    shared = {}
    by_conformer = {}
    species = group["atomic_numbers" if "atomic_numbers" in group else "species"]
    if species.ndim > 1:
        by_conformer["species"] = species
    else:
        shared["species"] = _numbers(read_all(species))
    for name, shared_dimensions in (("cell", 2), ("pbc", 1)):
        if name not in group:
            continue
        if group[name].ndim > shared_dimensions:
            by_conformer[name] = group[name]
        else:
            shared[name] = read_all(group[name])
    for name in _CHARGES:
        if name in group and group[name].ndim == 1:
            by_conformer[name] = group[name]
    return shared, by_conformer


def _conformers(group: Group, keys: dict[str, str], settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of one group, with the forces as the file has them. `keys` names each label's array."""
    arrays = {"length": MARK} | keys
    tables = {quantity: group[key] for quantity, key in arrays.items() if key in group}
    stated = {"energy": "Hartree", "length": "Angstrom"}
    for quantity, table in tables.items():
        unit = stated_unit(table)
        if unit:
            stated[quantity] = unit
    units = file_units(settings, stated, complete=True)
    shared, by_conformer = _structure_tables(group)
    conventions = {label: (key.lower(),) for label, key in keys.items()}

    for row in rows_together(tables | by_conformer):
        # NaN stands for a conformer that was not computed at this level.
        labels = [label for label in keys if label in row and not np.isnan(row[label]).any()]
        if keys and not labels:
            continue
        row |= shared
        cell = np.asarray(row.get("cell", np.zeros(9)), dtype=float).reshape(3, 3) * units.factors["length"]
        frame = RawFrame(
            numbers=shared["species"] if "species" in shared else _numbers(row["species"]),
            positions=np.asarray(row["length"], dtype=float) * units.factors["length"],
            cell=cell,
            pbc=np.resize(row.get("pbc", cell.any()), 3).astype(bool),
            standard=True,
            conventions=conventions,
            findings=list(units.findings),
        )
        for label in labels:
            entries = frame.arrays if label == "forces" else frame.values
            entries[keys[label]] = np.asarray(row[label], dtype=float) * units.factors[label]
        frame.values |= {name: row[name] for name in _CHARGES if name in row}
        yield frame


def _numbers(species: np.ndarray) -> np.ndarray:
    return from_symbols(words(species)) if species.dtype.kind in "SOU" else whole_numbers("species", species)
