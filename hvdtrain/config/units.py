"""The names of units, as configs and files spell them."""

import re

from ase import units

_ENERGY = {
    "eV": 1.0,
    "meV": 1e-3,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "Hartree": units.Hartree,
    "Rydberg": units.Rydberg,
}
_LENGTH = {"Angstrom": 1.0, "Bohr": units.Bohr, "nm": 10.0, "pm": 0.01}
_PRESSURE = {
    "GPa": units.GPa,
    "MPa": units.GPa / 1000,
    "Pa": units.Pascal,
    "kbar": 1000 * units.bar,
    "bar": units.bar,
    "atm": 101325 * units.Pascal,
}
_OTHER_SPELLINGS = {
    "eV": "electronvolts?|electron_volts?",
    "kcal/mol": "(kcal|kilocalories?)(/mole?|[.*]?mol\\^?-1)",
    "kJ/mol": "(kj|kilojoules?)(/mole?|[.*]?mol\\^?-1)",
    "Hartree": "ha|e_?h|hartrees",
    "Rydberg": "ry|ryd|rydbergs",
    "Angstrom": "a|å|aa|ang|angst|[aå]ngstr(o|ö|oe)ms?",
    "Bohr": "a_?0|bohrs",
    "nm": "nanomet(er|re)s?",
    "kbar": "kb|kilobars?",
}
_ATOMIC_UNITS = {"energy": "Hartree", "length": "Bohr", "forces": "Hartree/Bohr", "stress": "Hartree/Bohr^3"}


def unit_factor(quantity: str, name: str) -> float:
    """Return one of the unit `name` in eV and Å. `quantity` is energy, length, forces or stress.

    An unknown unit raises a ValueError, whose text follows the name of the setting in a message.
    """
    text = _normalised(name)
    if re.fullmatch(r"a\.?u\.?|atomic_?(units?)?", text):
        return unit_factor(quantity, _ATOMIC_UNITS[quantity])
    if quantity == "forces":
        return _force_factor(text)
    table = {"energy": _ENERGY, "length": _LENGTH, "stress": _PRESSURE}[quantity]
    for unit, factor in table.items():
        if _is_spelling_of(unit, text):
            return factor
    if quantity == "stress":
        return _stress_factor(text)
    raise ValueError(f"must be one of {', '.join(table)}")


def _normalised(name: str) -> str:
    """Return a unit's name in lower case, without spaces and brackets, and with a slash for each division."""
    text = re.sub(r"[\s_]per[\s_]", "/", name.strip().casefold())
    text = re.sub(r"/\(mole?[*· ](.+)\)$", r"/mol/\1", text)  # as in kcal/(mol*A)
    return re.sub(r"[\s()]", "", text)[:60]


def _is_spelling_of(unit: str, text: str) -> bool:
    if text == unit.casefold():
        return True
    return unit in _OTHER_SPELLINGS and re.fullmatch(_OTHER_SPELLINGS[unit], text) is not None


def _force_factor(text: str) -> float:
    if ratio := re.fullmatch(r"(.+)/(.+)", text):
        return unit_factor("energy", ratio[1]) / unit_factor("length", ratio[2])
    raise ValueError("must be an energy over a length, such as eV/A or Hartree/Bohr")


def _stress_factor(text: str) -> float:
    """Return the factor of an energy per volume, or of any unit of stress with a minus sign before it."""
    if text.startswith("-"):
        return -unit_factor("stress", text[1:])
    if density := re.fullmatch(r"(.+)/(.+?)(?:\^3|\*\*3|3|³)", text):
        return unit_factor("energy", density[1]) / unit_factor("length", density[2]) ** 3
    raise ValueError(f"must be one of {', '.join(_PRESSURE)}, or of the form eV/A^3")
