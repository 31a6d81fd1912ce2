"""Which units a frame's numbers are in.

A file's entry in `data.per_file` comes first, then what the file states, then `data.units`, and then eV and Å.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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
# By quantity, the lower-case keys under which files state its unit.
UNIT_KEYS = {
    quantity: tuple(f"{stem}{joint}{word}" for stem in stems for joint in ("_", "-", "") for word in ("unit", "units"))
    for quantity, stems in _STEMS.items()
}


class FileSettings(ReadingConfig):
    """How one file is read, if an entry of `data.per_file` gives its units."""

    units_override: bool = True


@dataclass(frozen=True)
class FileUnits:
    """The units of a file's numbers, and how they were settled."""

    factors: dict[str, float]  # to eV and Å, by target, and for `length` and `virial`
    known: frozenset[str]  # the quantities whose own unit the file or the config names
    taken: list[str]  # what the file states and is followed, as "energy in Hartree"
    findings: list[Finding]


def file_units(settings: ReadingConfig, stated: Mapping[str, str], complete: bool = False) -> FileUnits:
    """`stated` has the units that the file gives, by quantity. If `complete`, all its other units follow from them."""
    config_wins = settings.old_rules or isinstance(settings, FileSettings)
    given = {quantity: unit for quantity, unit in settings.units if unit}
    of_config = {quantity: unit_factor(quantity, unit) for quantity, unit in given.items()}
    of_file = _stated_factors(stated, settings.units)
    disputed = [
        quantity
        for quantity, factor in of_config.items()
        if quantity in of_file and not math.isclose(of_file[quantity], abs(factor), rel_tol=1e-6)
    ]

    findings = []
    if config_wins:
        chosen = of_file | of_config
        for quantity in disputed:
            text = (
                f"state their {quantity} unit as {stated[quantity]}, but the config has them read in {given[quantity]}"
            )
            findings.append(Finding(Kind.NOTE, text))
    else:
        # The config can add the sign of a stress, and can stand in for a unit that is spelt in an unknown way.
        undisputed = {name: factor for name, factor in of_config.items() if name in stated and name not in disputed}
        chosen = of_file | undisputed if complete or disputed else of_file | of_config
        for quantity in disputed:
            text = f"have their {quantity} in {stated[quantity]}, so data.units.{quantity} does not apply to them"
            findings.append(Finding(Kind.NOTE, text))
        if disputed and not complete:
            findings += _left_open(of_config, of_file, stated)
    followed = [quantity for quantity in of_file if not (config_wins and quantity in given)]
    taken = [f"{quantity} in {stated[quantity]}" for quantity in followed]
    return FileUnits(_all_factors(chosen), frozenset(chosen), taken, findings)


def defined_units(settings: ReadingConfig, defined: Mapping[str, str]) -> FileUnits:
    """The units of a layout whose files always say them. Only the file's entry in `data.per_file` changes them."""
    return file_units(ReadingConfig() if settings.old_rules else settings, defined, complete=True)


def _stated_factors(stated: Mapping[str, str], config: UnitsConfig) -> dict[str, float]:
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
    """A file that contradicts data.units in one unit may or may not follow it in those that it does not state."""
    findings, implied = [], _all_factors(of_file)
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


def _all_factors(chosen: Mapping[str, float]) -> dict[str, float]:
    energy, length = chosen.get("energy", 1.0), chosen.get("length", 1.0)
    derived = {target.name: energy**target.energy_power / length**-target.length_power for target in TARGETS}
    return derived | {"length": length, "virial": energy} | dict(chosen)
