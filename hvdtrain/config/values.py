"""Kinds of config value that need more than a type: durations, units, paths and elements."""

import math
import re
from typing import Annotated, Any

from ase.data import atomic_numbers, chemical_symbols
from pydantic import AfterValidator, BeforeValidator, Field

from hvdtrain.config.units import unit_factor

_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(sec|min|[smhd])\s*"


def seconds(text: str) -> float:
    """The length of a duration such as 90s, 1h30m, 12:00:00 or SLURM's 2-12:00:00."""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    if len(text) < 40 and re.fullmatch(f"(?:{_DURATION_PART})+", text.lower()):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text.lower()))
    raise ValueError("must be a duration with its unit, such as 90s, 10m, 1h30m or 12:00:00")


def _unit(quantity: str) -> AfterValidator:
    """Return a validator for the name of a unit of this quantity."""

    def check(name: str) -> str:
        unit_factor(quantity, name)
        return name

    return AfterValidator(check)


def duration(value: Any) -> str:
    """Return a duration as text, and refuse what is none or is zero."""
    if seconds(str(value)) <= 0:
        raise ValueError("must be longer than zero")
    return str(value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(value: Any) -> Any:
    """Turn a float such as 1e3 into an int, and leave any other value to be judged by its type."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def paths(value: Any) -> list[str]:
    """Return no path, one path or several as a list."""
    if value is None:
        return []
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list) or not all(isinstance(path, str) and path for path in listed):
        raise ValueError("must be a path or a list of paths (put a name that looks like a number in quotes)")
    return listed


def element(symbol: Any) -> str:
    if not isinstance(symbol, str) or not atomic_numbers.get(symbol):
        raise ValueError(f"must use chemical symbols such as H or Fe, and {symbol!r:.40} is none")
    return symbol


def element_or_number(key: Any) -> str:
    """Return the symbol for a symbol or an atomic number, by which MACE's users key their reference energies."""
    number = int(key) if re.fullmatch("[0-9]{1,3}", str(key)) else 0
    return chemical_symbols[number] if 0 < number < len(chemical_symbols) else element(key)


def energies_by_element(value: Any) -> dict[str, float]:
    """Return reference energies by chemical symbol."""
    if not isinstance(value, dict) or not all(map(is_number, value.values())):
        raise ValueError("must be energies by element, as in {H: -13.6, O: -2043.9}, a file, or fit")
    energies = {element_or_number(key): float(energy) for key, energy in value.items()}
    if len(energies) < len(value):
        raise ValueError("must name each element once, by symbol or by atomic number")
    return energies


def energies_by_element_or_head(value: Any) -> dict[str, float] | dict[str, dict[str, float]]:
    """Return reference energies by chemical symbol, or such a set for each head."""
    if isinstance(value, dict) and value and all(isinstance(energies, dict) for energies in value.values()):
        return {str(head): energies_by_element(energies) for head, energies in value.items()}
    return energies_by_element(value)


def text_keys(value: Any) -> Any:
    """Turn a mapping's keys into text, since YAML takes a name such as 300 for a number."""
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value


def _head(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be a head's name (put one that looks like a number in quotes)")
    return value


def _switch(value: Any) -> Any:
    """Accept the words for true and false that YAML 1.1 has."""
    words = {"yes": True, "on": True, "no": False, "off": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(whole_number), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(whole_number), Field(ge=0)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Duration = Annotated[str, BeforeValidator(duration)]
Paths = Annotated[list[str], BeforeValidator(paths)]
Head = Annotated[str, BeforeValidator(_head)]
Element = Annotated[str, BeforeValidator(element)]
EnergyUnit = Annotated[str, _unit("energy")]
LengthUnit = Annotated[str, _unit("length")]
ForceUnit = Annotated[str, _unit("forces")]
StressUnit = Annotated[str, _unit("stress")]
