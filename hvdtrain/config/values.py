"""Kinds of config value that need more than a type: durations, units, paths and elements."""

import re
from typing import Annotated, Any

from ase import units as ase_units
from ase.data import atomic_numbers
from pydantic import AfterValidator, BeforeValidator, Field

_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(sec|min|[smhd])\s*"

_ENERGY = {
    "eV": 1.0,
    "meV": 1e-3,
    "kcal/mol": ase_units.kcal / ase_units.mol,
    "kJ/mol": ase_units.kJ / ase_units.mol,
    "Hartree": ase_units.Hartree,
    "Ha": ase_units.Hartree,
    "Rydberg": ase_units.Rydberg,
    "Ry": ase_units.Rydberg,
}
_LENGTH = {"Angstrom": 1.0, "Ang": 1.0, "A": 1.0, "Å": 1.0, "Bohr": ase_units.Bohr, "nm": 10.0, "pm": 0.01}
_PRESSURE = {
    "GPa": ase_units.GPa,
    "MPa": ase_units.GPa / 1000,
    "Pa": ase_units.Pascal,
    "kbar": 1000 * ase_units.bar,
    "bar": ase_units.bar,
}


def seconds(text: str) -> float:
    """The length of a duration such as 90s, 1h30m, 12:00:00 or SLURM's 2-12:00:00."""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    if len(text) < 40 and re.fullmatch(f"(?:{_DURATION_PART})+", text.lower()):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text.lower()))
    raise ValueError("must be a duration with its unit, such as 90s, 10m, 1h30m or 12:00:00")


def unit_factor(quantity: str, name: str) -> float:
    """What one of the unit `name` is in eV and Å. `quantity` is energy, length or stress."""
    table = {"energy": _ENERGY, "length": _LENGTH, "stress": _PRESSURE}[quantity]
    for known, factor in table.items():
        if known.casefold() == name.strip().casefold():
            return factor
    if quantity != "stress":
        raise ValueError(f"must be one of {', '.join(table)}")
    if name.startswith("-"):
        return -unit_factor("stress", name[1:])
    if density := re.fullmatch(r"(.+)/(.+?)(?:\^3|\*\*3|3|³)", name):
        return unit_factor("energy", density[1]) / unit_factor("length", density[2]) ** 3
    raise ValueError(f"must be one of {', '.join(table)}, or of the form eV/A^3")


def _unit(quantity: str) -> AfterValidator:
    def check(name: str) -> str:
        unit_factor(quantity, name)
        return name

    return AfterValidator(check)


def duration(value: Any) -> str:
    if seconds(str(value)) <= 0:
        raise ValueError("must be longer than zero")
    return str(value)


def whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def paths(value: Any) -> list[str]:
    listed = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(listed, list) or not all(isinstance(path, str) and path for path in listed):
        raise ValueError("must be a path or a list of paths (put a name that looks like a number in quotes)")
    return listed


def element(symbol: Any) -> str:
    if not isinstance(symbol, str) or not atomic_numbers.get(symbol):
        raise ValueError(f"must use chemical symbols such as H or Fe, and {symbol!r} is none")
    return symbol


def _switch(value: Any) -> Any:
    words = {"yes": True, "on": True, "no": False, "off": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(whole_number), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(whole_number), Field(ge=0)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Duration = Annotated[str, BeforeValidator(duration)]
Paths = Annotated[list[str], BeforeValidator(paths)]
Element = Annotated[str, BeforeValidator(element)]
EnergyUnit = Annotated[str, _unit("energy")]
LengthUnit = Annotated[str, _unit("length")]
StressUnit = Annotated[str, _unit("stress")]
