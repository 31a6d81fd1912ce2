"""A frame as a reader finds it, and as it is once understood."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdtrain.data.reading.findings import Finding

MAX_ATOMS = 1_000_000

_AS_PLAIN_NUMBERS = str.maketrans("[]{},Dd−", "     ee-")


@dataclass(slots=True)
class RawFrame:
    """What every reader yields: the file's own keys and units, with nothing checked.

    Units that the file states go in `values`, as `energy_unit`, `length_unit`, `forces_unit` and `stress_unit`. So do
    `total_charge` and `spin_multiplicity`.
    """

    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray  # (3, 3), zeros if there is none
    pbc: np.ndarray  # (3,)
    values: dict[str, Any] = field(default_factory=dict)  # per frame; numbers may still be text
    arrays: dict[str, Any] = field(default_factory=dict)  # per atom
    standard: bool = False  # the format fixes the keys, and the reader gives eV, Å and ASE's sign of stress
    unconverted: bool = False  # it is in eV and Å only by the format's custom, so data.per_file can say otherwise
    conventions: Mapping[str, tuple[str, ...]] | None = None  # by label, more lower-case keys that the format uses
    unconverged: bool = False  # its SCF cycle did not converge
    findings: list[Finding] = field(default_factory=list)


@dataclass(slots=True)
class Frame:
    """A checked frame, in eV and Å."""

    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray
    pbc: np.ndarray
    volume: float  # zero without a periodic cell
    labels: dict[str, Any]  # by target, of those that the frame has
    weights: list[float]  # one for each of TARGETS
    config_type: str
    unconverged: bool
    head: str = ""  # as the frame's key `head` names it
    lost_labels: bool = False  # findings have left it without any label
    state: tuple[float, ...] = (np.inf, np.inf, 1)  # its charge and spin, as an `electronic_state.Stated`

    @property
    def is_isolated_atom(self) -> bool:
        return len(self.numbers) == 1 and self.config_type.replace("_", "").lower() == "isolatedatom"


def split_numbers(text: str) -> list[str]:
    """Return the numbers in `1 2`, `[1, 2]`, `_JSON [[1], [2]]` or Fortran's `1.0D+00`, as float() reads them."""
    if "_" in text.removeprefix("_JSON"):  # Python would read 1_0 as ten
        raise ValueError(text)
    return text.removeprefix("_JSON").translate(_AS_PLAIN_NUMBERS).split()
