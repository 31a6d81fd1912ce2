"""Formats without a reader of their own, as ASE reads them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers import opening
from hvdtrain.runtime.text import USER_TEXT
from hvdtrain.targets import is_per_atom_key

# ASE guesses these from a name alone. A file that is one has been recognised by its content, and has its own reader.
_NEVER_FROM_ASE = ("bundletrajectory", "traj", "db", "json", "gaussian-out", "lammps-dump-text", "runnerdata")
_AS_EXTXYZ = "Write its frames as extended XYZ, in eV and Å."
_DL_POLY_FORCES = r"\A.*\n[ \t]*2\s", f"ASE turns DL_POLY's forces into Hartree/Bohr, not eV/Å. {_AS_EXTXYZ}"
# By format, a pattern in the start of the files that ASE misreads, and what goes wrong.
_MISREAD = {
    "dlp4": _DL_POLY_FORCES,
    "dlp-history": _DL_POLY_FORCES,
    "qbox": ("", f"ASE takes Qbox's Hartree and Bohr for eV and Å. {_AS_EXTXYZ}"),
    "dacapo-text": ("", f"ASE reads Dacapo's cell as not periodic. {_AS_EXTXYZ}"),
    "xsf": (
        r"(?im)^#[ \t]*total energy",
        f"it is ænet's XSF: ASE drops its energy, and takes its forces in eV/Å for Hartree/Å. {_AS_EXTXYZ}",
    ),
    "gamess-us-out": (
        r"(?i)RUNTYP=(OPTIMIZE|SADPOINT|IRC|DRC)",
        "ASE pairs the first geometry of a GAMESS search with the last energy. Use runs with RUNTYP=GRADIENT.",
    ),
    "res": (
        r"(?m)^TITL[ \t]+\S+[ \t]+-?0*\.?0*[1-9]",
        f"it is under pressure, and ASE takes its enthalpy for the energy. {_AS_EXTXYZ}",
    ),
}
_BINARY_DUMP = re.compile(rb"(?s).{8}DUMP(ATOM|CUSTOM)")


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    name = _trusted_format(path)
    with explained(name):
        for atoms in images(path, name):
            frame = from_atoms(atoms, standard=True)
            frame.remark = f"were read by ASE as {name}, and their units are unchecked; compare one with the file"
            yield frame


def images(path: Path, format_name: str) -> Iterator[Atoms]:
    from ase.io import iread

    # parallel=False: with mpi4py imported, ASE would otherwise read on one rank and broadcast.
    return iread(str(path.absolute()), ":", format_name, parallel=False, do_not_split_by_at_sign=True)


def _trusted_format(path: Path) -> str:
    from ase.io import formats

    start = opening.head(path)
    if _BINARY_DUMP.match(start):
        raise FrameError(
            "it is a binary LAMMPS dump, whose types ASE takes for atomic numbers. Convert it to text with LAMMPS's "
            "tool binary2txt, and set data.type_map."
        )
    try:
        name = formats.filetype(str(path.absolute()), guess=False)
    except Exception:  # ASE's guessing fails in several ways
        name = ""
    if name not in formats.ioformats or not formats.ioformats[name].can_read or name in _NEVER_FROM_ASE:
        raise FrameError(
            "its format is not recognised. Convert it to extended XYZ, for example with `ase convert FILE frames.xyz`."
        )
    if name in _MISREAD and re.search(_MISREAD[name][0], start.decode(USER_TEXT)):
        raise FrameError(_MISREAD[name][1])
    return name


@contextmanager
def explained(format_name: str) -> Iterator[None]:
    try:
        yield
    except FrameError:
        raise
    except Exception as error:  # ASE's readers raise whatever a bad file happens to cause
        raise FrameError(
            f"ASE cannot read it as {format_name} ({type(error).__name__}: {str(error)[:200]}). Write it again, or "
            "convert it to extended XYZ."
        ) from None


def from_atoms(atoms: Atoms, standard: bool) -> RawFrame:
    values: dict[str, Any] = {}
    arrays = {key: array for key, array in atoms.arrays.items() if key not in ("numbers", "positions")}
    # The calculator's results are read directly: the getters would zero the forces on fixed atoms.
    results = getattr(atoms.calc, "results", {})
    for key, value in [*results.items(), *atoms.info.items()]:
        if value is None:
            continue
        target = arrays if _is_per_atom(str(key).lower(), value) else values
        # A label both on the calculator and beside it gets a second spelling, so that the two are compared.
        target[str(key).swapcase() if key in target else str(key)] = value
    return RawFrame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, values, arrays, standard)


def _is_per_atom(key: str, value: Any) -> bool:
    if is_per_atom_key(key) and not np.isscalar(value):
        return True
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return "stress" not in key and "virial" not in key
    return "force" in key and not np.isscalar(value)  # config_forces_weight is one number
