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
    """What one of the unit `name` is in eV and Å. `quantity` is energy, length, forces or stress."""
    text = re.sub(r"[\s_]per[\s_]", "/", name.strip().casefold())
    text = re.sub(r"/\(mole?[*· ](.+)\)$", r"/mol/\1", text)
    text = re.sub(r"[\s()]", "", text)[:60]
    if re.fullmatch(r"a\.?u\.?|atomic_?(units?)?", text):
        return unit_factor(quantity, _ATOMIC_UNITS[quantity])
    table = {"energy": _ENERGY, "length": _LENGTH, "forces": {}, "stress": _PRESSURE}[quantity]
    for known, factor in table.items():
        if text == known.casefold() or re.fullmatch(_OTHER_SPELLINGS.get(known, "(?!)"), text):
            return factor
    if quantity == "forces":
        if ratio := re.fullmatch(r"(.+)/(.+)", text):
            return unit_factor("energy", ratio[1]) / unit_factor("length", ratio[2])
        raise ValueError("must be an energy over a length, such as eV/A or Hartree/Bohr")
    if quantity != "stress":
        raise ValueError(f"must be one of {', '.join(table)}")
    if text.startswith("-"):
        return -unit_factor("stress", text[1:])
    if density := re.fullmatch(r"(.+)/(.+?)(?:\^3|\*\*3|3|³)", text):
        return unit_factor("energy", density[1]) / unit_factor("length", density[2]) ** 3
    raise ValueError(f"must be one of {', '.join(table)}, or of the form eV/A^3")
