"""The input variables that ABINIT echoes at the top of its output, and what they say of each data set."""

import re
from dataclasses import dataclass

import numpy as np

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.text.lines import Lines
from hvdtrain.runtime.errors import FrameError

_VARIABLE = re.compile(r"[-P]? *([a-z][a-z_\d]*?)(\d*) +([-+.\d].*)")
_MORE_VALUES = re.compile(r" +[-+.\d]")
_FIELDS = ("efield", "dfield", "red_efield", "red_efieldbar", "red_dfield", "zeemanfield", "jellslab")
_NEEDED = {
    *_FIELDS,
    *("acell", "rprim", "typat", "znucl", "natom", "ntypalch", "nimage", "nconeq"),
    *("charge", "cellcharge", "spinmagntarget", "iscf", "optdriver", "optforces", "optstress"),
}
_FREE_SPIN = -99.0  # a spinmagntarget below this leaves the magnetisation free

Echo = dict[tuple[str, str], list[float]]
"""Values by the variable's name and the number of its data set, which is empty if they hold for all."""


@dataclass(frozen=True)
class DataSet:
    elements: list[int]
    cell: np.ndarray  # in Bohr
    charge: float
    multiplicity: float | None
    has_forces: bool
    has_stress: bool
    constrains_forces: bool


def read_echo(lines: Lines) -> Echo:
    """Read a listing of the input's variables, and return the needed ones by their name and data set."""
    echo: Echo = {}
    values: list[float] | None = None
    while not (line := lines.take()).startswith("====="):
        if match := _VARIABLE.match(line):
            values = None
            if match[1] in _NEEDED:
                values = echo[match[1], match[2]] = _values(match[3])
        elif values is not None and _MORE_VALUES.match(line):
            values.extend(_values(line))
    return echo


def _values(text: str) -> list[float]:
    return [float(word) for word in text.split() if not word[0].isalpha()]


def data_set(echo: Echo, number: str) -> DataSet | None:
    """Return a data set's settings, or None if it finds no ground state, as for bands or a response."""

    def values(name: str, *default: float) -> list[float]:
        return echo.get((name, number)) or echo.get((name, "")) or list(default)

    if values("optdriver", 0)[0] != 0 or values("iscf", 0)[0] < 0:
        return None
    for name in _FIELDS:
        if any(values(name)):
            raise steps.not_atoms_alone(f"an external field ({name})")
    if values("nimage", 1)[0] > 1:
        raise FrameError(
            "it has several images, and does not pair each energy with its positions. Compute the structures as single "
            "points."
        )
    nuclei = values("znucl")
    if any(values("ntypalch")) or not all(charge.is_integer() for charge in nuclei):
        raise steps.not_atoms_alone("sites that mix several elements")
    types = values("typat", 1)
    if len(types) != values("natom", 1)[0]:
        raise ValueError("typat")
    axes = np.reshape(values("rprim", 1, 0, 0, 0, 1, 0, 0, 0, 1), (3, 3))
    magnetisation = values("spinmagntarget", _FREE_SPIN)[0]
    return DataSet(
        elements=[int(nuclei[int(kind) - 1]) for kind in types],
        cell=axes * np.reshape(values("acell", 1, 1, 1), (3, 1)),
        charge=values("cellcharge", *values("charge", 0))[0],
        multiplicity=abs(magnetisation) + 1 if magnetisation > _FREE_SPIN else None,
        has_forces=values("optforces", 1)[0] != 0,
        has_stress=values("optstress", 1)[0] != 0,
        constrains_forces=any(values("nconeq")),
    )
