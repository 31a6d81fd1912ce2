"""Which units a frame's numbers are in: the config's, else those that the file states, else eV and Å."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from hvdtrain.config.schema import UnitsConfig
from hvdtrain.config.units import unit_factor
from hvdtrain.data.frames import FrameError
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


@dataclass(frozen=True)
class FileUnits:
    factors: dict[str, float]  # by target, and for `length` and `virial`
    taken: list[str]  # what the file states and is followed, as "energy in Hartree"
    remarks: list[str]


def file_units(config: UnitsConfig, stated: Mapping[str, str]) -> FileUnits:
    chosen, taken, remarks = {}, [], []
    for quantity in _STEMS:
        dimension = "energy" if quantity == "virial" else quantity
        given, own = getattr(config, quantity, None), stated.get(quantity)
        try:
            own_factor = None if own is None else unit_factor(dimension, own)
        except ValueError as error:
            if not getattr(config, dimension):
                raise FrameError(
                    f"it states its {quantity} unit as {own!r:.60}, which {error}. Set data.units.{dimension}."
                ) from None
            own_factor = None
        if given:
            chosen[quantity] = unit_factor(dimension, given)
            if own_factor and not math.isclose(own_factor, abs(chosen[quantity]), rel_tol=1e-6):
                remarks.append(f"state their {quantity} unit as {own}, but are read in {given}, as data.units says")
        elif own_factor:
            chosen[quantity] = own_factor
            taken.append(f"{quantity} in {own}")
    energy, length = chosen.get("energy", 1.0), chosen.get("length", 1.0)
    derived = {target.name: energy**target.energy_power / length**-target.length_power for target in TARGETS}
    return FileUnits(derived | {"length": length, "virial": energy} | chosen, taken, remarks)
