"""Which element a species is, in the output of codes that let the user name it freely."""

import numpy as np
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from hvdtrain.runtime.errors import FrameError

_MASS_TOLERANCE = 0.003  # relative; it lets 16.0 be oxygen, but not a placeholder of 1.0 be hydrogen


def element_named(name: str) -> int:
    """Return the atomic number for a name such as Fe, FE2, Fe_pv or H1.25, by its longest reading."""
    readings = _readings(name)
    if not readings:
        raise FrameError(f"the species {name!r:.20} is not named after an element. Start its name with the symbol.")
    return readings[0]


def identify_element(name: str, mass: float | None, potential: str, cure: str) -> int:
    """Return a species' atomic number, from its name and, where the file has them, its mass and its potential's symbol.

    A name such as CA or HO may stand for either of two elements. A mass alone proves little, since it may be that of
    an isotope or a placeholder.
    """
    readings = _readings(name)
    by_mass = _with_mass(mass)
    by_potential = atomic_numbers.get(potential.strip().capitalize())
    if by_potential:
        plainly_named = _is_plain(name, readings) and readings[0] == by_potential
        if by_mass and by_potential not in by_mass and not plainly_named:
            raise FrameError(
                f"the species {name!r:.20} has a pseudopotential of {chemical_symbols[by_potential]}, but the mass of "
                f"{chemical_symbols[by_mass[0]]}. {cure}"
            )
        return by_potential
    confirmed = [number for number in readings if number in by_mass]
    if len(confirmed) == 1:
        return confirmed[0]
    if len(readings) == 2 and not _is_plain(name, readings):
        first, second = (chemical_symbols[number] for number in readings)
        raise FrameError(f"the species {name!r:.20} could be {first} or {second}. {cure}")
    return element_named(name)


def _readings(name: str) -> list[int]:
    """Return the elements that a name's first two letters, and its first letter, stand for."""
    symbols = dict.fromkeys([name[:2].capitalize(), name[:1].upper()])
    return [atomic_numbers[symbol] for symbol in symbols if atomic_numbers.get(symbol)]


def _is_plain(name: str, readings: list[int]) -> bool:
    """Return whether a name starts with its longest reading, spelled as in the periodic table."""
    return bool(readings) and name.startswith(chemical_symbols[readings[0]])


def _with_mass(mass: float | None) -> list[int]:
    """Return the elements of about that mass, the closest first."""
    if mass is None:
        return []
    deviations = np.abs(atomic_masses - mass) / atomic_masses
    return [number for number in np.argsort(deviations).tolist() if number and deviations[number] < _MASS_TOLERANCE]
