"""Which units a frame's numbers are in.

A file's entry in `data.per_file` comes first, then what the file states, then `data.units`, and then eV and Å.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from hvdtrain.config.schema import ReadingConfig, UnitsConfig
from hvdtrain.config.units import unit_factor
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import ENERGY, FORCES, STRESS, TARGETS, with_prefixes

_STEMS = {
    "energy": (*ENERGY.keys, "energies"),
    "length": ("length", "distance", "pos", "position", "positions", "coord", "coords", "coordinate", "coordinates"),
    "forces": FORCES.keys,
    "stress": STRESS.keys,
    "virial": with_prefixes("virial", "virials"),
}
_ENDINGS = ("_unit", "_units", "-unit", "-units", "unit", "units")
# By quantity, the lower-case keys under which files state its unit.
UNIT_KEYS = {quantity: tuple(map("".join, product(stems, _ENDINGS))) for quantity, stems in _STEMS.items()}


class FileSettings(ReadingConfig):
    """How one file is read, if an entry of `data.per_file` gives its units."""

    units_override: bool = True


@dataclass(frozen=True)
class FileUnits:
    """The units of a file's numbers, and how they were settled."""

    factors: dict[str, float]  # to eV and Å, by target, and for `length` and `virial`
    known: frozenset[str]  # the quantities whose unit the file or the config names, and is not derived
    taken: list[str]  # what the file states and is followed, as "energy in Hartree"
    findings: list[Finding]


def file_units(settings: ReadingConfig, stated: Mapping[str, str], complete: bool = False) -> FileUnits:
    """Return the units in which a file is read.

    `stated` has the units that the file gives, by quantity. If `complete`, all its other units follow from them.
    """
    configured = {quantity: unit for quantity, unit in settings.units if unit}
    of_config = {quantity: unit_factor(quantity, unit) for quantity, unit in configured.items()}
    of_file = _stated_factors(stated, settings.units)
    disputed = [
        quantity
        for quantity, factor in of_config.items()
        if quantity in of_file and not math.isclose(of_file[quantity], abs(factor), rel_tol=1e-6)
    ]

    findings = []
    if settings.old_rules or isinstance(settings, FileSettings):  # the config wins
        factors = of_file | of_config
        followed = [quantity for quantity in of_file if quantity not in configured]
        for quantity in disputed:
            unit = configured[quantity]
            text = f"state their {quantity} unit as {stated[quantity]}, but the config has them read in {unit}"
            findings.append(Finding(Kind.NOTE, text))
    else:
        if complete or disputed:
            # The config can add the sign of a stress, and can stand in for a unit that is spelt in an unknown way.
            undisputed = {name: factor for name, factor in of_config.items() if name in stated and name not in disputed}
            factors = of_file | undisputed
        else:
            factors = of_file | of_config
        followed = list(of_file)
        for quantity in disputed:
            text = f"have their {quantity} in {stated[quantity]}, so data.units.{quantity} does not apply to them"
            findings.append(Finding(Kind.NOTE, text))
        if disputed and not complete:
            findings += _left_open(of_config, of_file, stated)
    taken = [f"{quantity} in {stated[quantity]}" for quantity in followed]
    return FileUnits(_all_factors(factors), frozenset(factors), taken, findings)


def defined_units(settings: ReadingConfig, defined: Mapping[str, str]) -> FileUnits:
    """Return the units of a layout that defines them. Only the file's entry in `data.per_file` changes them."""
    return file_units(ReadingConfig() if settings.old_rules else settings, defined, complete=True)


def _stated_factors(stated: Mapping[str, str], config: UnitsConfig) -> dict[str, float]:
    """Return the factors of the units that a file states. An unknown one is refused unless the config gives it."""
    factors = {}
    for quantity, unit in stated.items():
        dimension = "energy" if quantity == "virial" else quantity
        try:
            factors[quantity] = unit_factor(dimension, unit)
        except ValueError as error:
            if not getattr(config, dimension):
                raise FrameError(
                    f"it states its {quantity} unit as {unit!r:.60}, which {error}. Set data.units.{dimension}."
                ) from None
    return factors


def _left_open(
    of_config: Mapping[str, float], of_file: Mapping[str, float], stated: Mapping[str, str]
) -> list[Finding]:
    """Return a finding for each unit of data.units that a file leaves unstated, though it contradicts another."""
    findings = []
    implied = _all_factors(of_file)
    for quantity, factor in of_config.items():
        follows_from_file = quantity == FORCES.name and {"energy", "length"} <= of_file.keys()
        if quantity in stated or follows_from_file or math.isclose(factor, implied[quantity], rel_tol=1e-6):
            continue
        text = (
            f"state other units than data.units, but none for their {quantity}, so data.units.{quantity} may not hold "
            "for them either. Give this file its units in data.per_file"
        )
        findings.append(Finding(Kind.UNKNOWN_UNIT, text, () if quantity == "length" else (quantity,)))
    return findings


def _all_factors(named: Mapping[str, float]) -> dict[str, float]:
    """Return the factors of all quantities. Those that are not named follow from the energy's and the length's."""
    energy = named.get("energy", 1.0)
    length = named.get("length", 1.0)
    derived = {target.name: energy**target.energy_power / length**-target.length_power for target in TARGETS}
    return derived | {"length": length, "virial": energy} | dict(named)
