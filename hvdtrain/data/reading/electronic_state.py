"""The total charge and the spin that a frame states, whether it is in a file or is ASE's `Atoms`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.schema import KeysConfig
from hvdtrain.data.reading import values
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.keys import STATE_KEYS, MatchedKeys
from hvdtrain.runtime.errors import FrameError

UNSTATED = math.inf

_LARGEST = 1e6
_MULTIPLICITIES = ("singlet", "doublet", "triplet", "quartet", "quintet", "sextet", "septet", "octet")


class Stated(NamedTuple):
    """What a frame says of its electrons. The charge and the spin may be UNSTATED."""

    charge: float = UNSTATED
    spin: float = UNSTATED  # the multiplicity, 2S + 1
    lowest_spin: float = 1  # 2 for a molecule with an odd number of electrons

    def as_info(self) -> dict[str, float]:
        """Return what is stated, under the keys of ASE's `Atoms.info`."""
        entries = {"charge": self.charge, "spin": self.spin}
        return {key: value for key, value in entries.items() if value != UNSTATED}


def read_state(entries: Mapping[str, Any], keys: MatchedKeys, numbers: np.ndarray, pbc: np.ndarray) -> Stated:
    """Return the state under a frame's keys. A value that is no number counts as none."""
    charge, spin = (_number(entries[keys[quantity][0]]) if quantity in keys else UNSTATED for quantity in STATE_KEYS)
    electrons = int(numbers.sum()) - (0 if charge == UNSTATED else round(charge))
    is_radical = electrons % 2 == 1 and not pbc.any()
    return Stated(charge, spin, 2 if is_radical else 1)


def unread_states(keys: MatchedKeys, state: Stated) -> Iterator[Finding]:
    """Yield a finding for the charge, and one for the spin, if the frame has its key and `state` has no value."""
    for quantity in STATE_KEYS:
        if quantity in keys and getattr(state, quantity) == UNSTATED:
            yield Finding(Kind.NOTE, f"have no number under the key {keys[quantity][0]}, so it is not their {quantity}")


def state_entries(info: Mapping[str, Any], config: KeysConfig) -> dict[str, dict[str, float]]:
    """Return the numbers in `Atoms.info` that may be the charge or the spin, by quantity and key."""
    entries: dict[str, dict[str, float]] = {}
    for quantity, usual_keys in STATE_KEYS.items():
        accepted = {*usual_keys, (getattr(config, quantity) or quantity).lower()}
        numbers = {key: _number(value) for key, value in info.items() if str(key).lower() in accepted}
        entries[quantity] = {key: number for key, number in numbers.items() if number != UNSTATED}
    return entries


def state_in_info(info: Mapping[str, Any], config: KeysConfig, numbers: np.ndarray, pbc: np.ndarray) -> Stated:
    """Return the state in `Atoms.info`.

    Keys that disagree are refused: one of them has probably come from a file, and the other from the user.
    """
    keys = {}
    for quantity, entries in state_entries(info, config).items():
        if len(set(entries.values())) > 1:
            listing = " and ".join(f"{key} = {number:g}" for key, number in entries.items())
            raise FrameError(f"atoms.info has both {listing}. Remove the one that is not the {quantity}.")
        if entries:
            keys[quantity] = list(entries)
    return read_state(info, keys, numbers, pbc)


def _number(value: Any) -> float:
    if isinstance(value, str) and value.strip().lower() in _MULTIPLICITIES:
        return _MULTIPLICITIES.index(value.strip().lower()) + 1
    try:
        number = values.as_numbers("state", value, (1,)).item()
    except FrameError:
        return UNSTATED
    if abs(number) > _LARGEST:
        return UNSTATED
    return round(number, 2) + 0  # adding zero turns -0 into 0
