"""The numbers under a frame's keys, checked, and still in the file's units."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hvdtrain.data.reading.frames import RawFrame, split_numbers
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS, MatchedKeys
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import Target

_VOIGT = [0, 4, 8, 5, 2, 1]
_VOIGT_TRANSPOSED = [0, 4, 8, 7, 6, 3]
_PLAIN_DECIMAL = re.compile(r"-?[0-9]{1,20}\.[0-9]*")


def read_label(target: Target, raw: RawFrame, keys: MatchedKeys) -> Any:
    """Return the frame's label for a target that it has, in the target's shape."""
    if target.per_atom:
        size = len(raw.numbers) * target.components
        return read_array(target.name, raw.arrays, keys, (size,)).reshape(-1, *target.shape)
    if target.shape:
        return read_array(target.name, raw.values, keys, target.shape)
    return _read_scalar(target.name, raw, keys)


def read_weight(quantity: str, raw: RawFrame, keys: MatchedKeys) -> float:
    """Return a weight such as `energy_weight`, or 1 if the frame has none."""
    if quantity not in keys:
        return 1.0
    weight = _read_scalar(quantity, raw, keys)
    if weight < 0:
        raise FrameError(f"{keys[quantity][0]} is {weight}. A weight must not be negative.")
    return weight


def read_text(quantity: str, raw: RawFrame, keys: MatchedKeys) -> str:
    """Return a name such as the `config_type`, or an empty one if the frame has none."""
    if quantity not in keys:
        return ""
    return str(raw.values[keys[quantity][0]])


def read_array(quantity: str, entries: Mapping[str, Any], keys: MatchedKeys, sizes: tuple[int, ...]) -> np.ndarray:
    """Return a quantity as a flat array of one of these sizes. If several keys hold it, they must agree."""
    key, *rival_keys = keys[quantity]
    value = as_numbers(key, entries[key], sizes)
    for rival_key in rival_keys:
        rival = as_numbers(rival_key, entries[rival_key], sizes)
        if _agree(value, rival):
            continue
        cure = "Remove one of them."
        if quantity in CONVENTIONAL_KEYS:
            cure = f"Choose one with `data.keys: {{{quantity}: {rival_key}}}` or `data.keys: {{{quantity}: {key}}}`."
        raise FrameError(
            f"both {key} ({brief(value)}) and {rival_key} ({brief(rival)}) could be the {quantity}. {cure}"
        )
    return value


def as_numbers(key: str, value: Any, sizes: tuple[int, ...]) -> np.ndarray:
    """Return a value, which may be text, as a flat array of finite numbers with one of these sizes."""
    try:
        items = split_numbers(value) if isinstance(value, str) else value
        numbers = np.array(items, dtype=float).ravel()
    except (TypeError, ValueError):
        raise FrameError(f"{key} is not numeric: {_first_misfit(value)!r:.80}. Correct it.") from None
    if numbers.size not in sizes:
        expected = " or ".join(map(str, sizes))
        raise FrameError(f"{key} has {numbers.size} numbers ({brief(numbers)}), not {expected}. Correct it.")
    if not np.isfinite(numbers).all():
        raise FrameError(f"{key} holds NaN or infinity. Remove the frame, or leave that label out of it.")
    return numbers


def symmetric_voigt(tensor: np.ndarray) -> np.ndarray:
    """Return the symmetric part of a flat tensor of six or nine numbers, in the order xx yy zz yz xz xy."""
    if tensor.size == 6:
        return tensor
    return (tensor[_VOIGT] + tensor[_VOIGT_TRANSPOSED]) / 2


def brief(numbers: np.ndarray) -> str:
    """Return the first three numbers, for a message."""
    start = " ".join(f"{number:.10g}" for number in numbers[:3])
    return f"{start} ..." if len(numbers) > 3 else start


def _read_scalar(quantity: str, raw: RawFrame, keys: MatchedKeys) -> float:
    key, *rival_keys = keys[quantity]
    value = raw.values[key]
    if not rival_keys and isinstance(value, str) and _PLAIN_DECIMAL.fullmatch(value):
        return float(value)  # nearly every energy is, and NumPy would take ten times as long
    return read_array(quantity, raw.values, keys, (1,)).item()


def _agree(value: np.ndarray, rival: np.ndarray) -> bool:
    if value.size != rival.size:  # a stress of six numbers beside one of nine
        value = symmetric_voigt(value)
        rival = symmetric_voigt(rival)
    return np.allclose(value, rival, rtol=1e-12, atol=1e-6)


def _first_misfit(value: Any) -> Any:
    """Return the row to blame in a table that cannot be read as numbers, or else the whole value."""
    if not isinstance(value, list | tuple):
        return value
    for row in value:
        try:
            np.array(row, dtype=float)
        except (TypeError, ValueError):
            return row
    return value
