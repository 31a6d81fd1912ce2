"""From a file's symbols, types and calculators to ours, for the readers of data sets."""

from collections.abc import Sequence

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.runtime.errors import FrameError

# How the names begin that ASE records for the calculators of machine-learned potentials.
_MODELS = ("hvdtrain", "mace", "nequip", "sevennet", "chgnet", "m3gnet", "mattersim", "fairchem", "orbcalculator")


def about_calculator(name: str) -> list[Finding]:
    """Return what the name of the calculator, in one of ASE's containers, says of a frame's labels."""
    if not str(name).lower().startswith(_MODELS):
        return []
    return [Finding(Kind.PREDICTED, f"hold a model's predictions, from the calculator {name!r:.60}")]


def are_symbols(names: Sequence[str]) -> bool:
    return all(map(atomic_numbers.get, set(names)))


def from_symbols(symbols: Sequence[str]) -> np.ndarray:
    """Return the atomic numbers of these chemical symbols."""
    for symbol in dict.fromkeys(symbols):
        if not atomic_numbers.get(symbol):
            raise FrameError(f"{symbol!r:.40} is no chemical element. Correct it.")
    return np.array([atomic_numbers[symbol] for symbol in symbols], dtype=int)


def from_types(types: np.ndarray, first: int, type_map: list[str] | None) -> np.ndarray:
    """Return the atomic numbers of numbered types, which the format counts from `first`."""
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
