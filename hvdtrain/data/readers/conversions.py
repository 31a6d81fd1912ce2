"""From a file's symbols, types and units to ours, for the readers of data sets."""

from collections.abc import Sequence

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.config.units import unit_factor
from hvdtrain.data.frames import FrameError

ZERO_STRESS = "have a stress of exactly zero, which stands for none in this format, so it is left out"


def are_symbols(names: Sequence[str]) -> bool:
    return all(map(atomic_numbers.get, set(names)))


def from_symbols(symbols: Sequence[str]) -> np.ndarray:
    for symbol in dict.fromkeys(symbols):
        if not atomic_numbers.get(symbol):
            raise FrameError(f"{symbol!r:.40} is no chemical element. Correct it.")
    return np.array([atomic_numbers[symbol] for symbol in symbols], dtype=int)


def from_types(types: np.ndarray, first: int, type_map: list[str] | None) -> np.ndarray:
    """`first` is the type that the format counts from."""
    if type_map is None:
        raise FrameError(
            f"its atoms have numbered types, which name no elements. List the elements in order, from type {first}, "
            "as in `data.type_map: [O, H]`."
        )
    if types.size and not first <= types.min() <= types.max() < first + len(type_map):
        raise FrameError(
            f"its types go from {types.min()} to {types.max()}, but data.type_map covers {first} to "
            f"{first + len(type_map) - 1}. List an element for each type from {first} on."
        )
    return from_symbols(type_map)[types - first]


def stated_factor(quantity: str, unit: str, where: str) -> float:
    try:
        return unit_factor(quantity, unit)
    except ValueError as error:
        raise FrameError(f"{where} has the unit {unit!r:.60}, which {error}. Correct it in the file.") from None


def joined(*remarks: str | None) -> str | None:
    return "; and ".join(filter(None, remarks)) or None
