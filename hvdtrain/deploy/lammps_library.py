"""The few calls of LAMMPS's C library that are needed.

Its own Python module belongs to the Python that LAMMPS was installed for, which is seldom this one.
"""

import ctypes
import ctypes.util
import shutil
import sys
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.runtime.errors import InputError

_Rows = POINTER(POINTER(c_double))
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int, c_void_p, _Rows, _Rows)


def find_library() -> str | None:
    prefixes = [Path(sys.prefix), *([Path(lmp).resolve().parents[1]] if (lmp := shutil.which("lmp")) else [])]
    beside = (path for prefix in prefixes for path in sorted(prefix.glob("lib*/liblammps.so*")))
    return next(map(str, beside), None) or ctypes.util.find_library("lammps")


class Lammps:
    def __init__(self, library: str | None, options: Sequence[str]) -> None:
        cure = "Install it (`apt install liblammps0`, or conda-forge's lammps), or pass --library."
        if (library := library or find_library()) is None:
            raise InputError(f"LAMMPS's shared library was not found. {cure}")
        try:
            self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
            self._library.lammps_fix_external_set_virial_global  # noqa: B018  (it came in 2021)
        except (OSError, AttributeError) as error:
            raise InputError(f"{library} is no usable LAMMPS of 2022 or later ({error}). {cure}") from None
        words = [word.encode() for word in ("hvdtrain", *options)]
        self._library.lammps_open_no_mpi.restype = c_void_p
        self._handle = c_void_p(
            self._library.lammps_open_no_mpi(len(words), (c_char_p * (len(words) + 1))(*words), None)
        )

    def _call(self, name: str, *arguments: Any, returns: Any = c_int) -> Any:
        function = getattr(self._library, f"lammps_{name}")
        function.restype = returns
        return function(self._handle, *(a.encode() if isinstance(a, str) else a for a in arguments))

    def execute(self, how: str, what: str) -> None:
        """`how` is `commands_string` or `file`. A LAMMPS built without exceptions prints its error and exits."""
        self._call(how, what)
        if self._call("has_error"):
            self._call("get_last_error_message", message := ctypes.create_string_buffer(2000), len(message))
            raise InputError(f"LAMMPS stopped. {message.value.decode(errors='replace').strip()}")

    def close(self) -> None:
        self._call("close")

    def setting(self, name: str) -> int:
        return self._call("extract_setting", name)

    def units(self) -> str:
        return self._call("extract_global", "units", returns=c_char_p).decode()

    def masses(self) -> list[float] | None:
        """By type, from type 1. None where atoms have their own."""
        masses = self._call("extract_atom", "mass", returns=POINTER(c_double))
        return masses[1 : self.setting("ntypes") + 1] if masses else None

    def types(self, atoms: int) -> np.ndarray:
        return np.ctypeslib.as_array(self._call("extract_atom", "type", returns=POINTER(c_int)), (atoms,))

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """The cell's vectors as rows, and its periodicity."""
        low, high, periodic = (c_double * 3)(), (c_double * 3)(), (c_int * 3)()
        tilts = [c_double() for _ in range(3)]
        self._call("extract_box", low, high, *map(ctypes.byref, tilts), periodic, ctypes.byref(c_int()))
        cell = np.diag(np.subtract(high[:], low[:]))
        cell[1, 0], cell[2, 1], cell[2, 0] = (tilt.value for tilt in tilts)  # xy, yz, xz
        return cell, np.array(periodic[:], dtype=bool)

    def on_forces(self, fix: str, callback: Callable[[int, np.ndarray, np.ndarray], None]) -> None:
        """`callback(step, positions, forces)` fills `forces` at every step."""

        def adapter(_caller: int, step: int, atoms: int, _tags: int, positions: Any, forces: Any) -> None:
            if atoms:
                callback(step, *(np.ctypeslib.as_array(rows[0], (atoms, 3)) for rows in (positions, forces)))

        self._callback = _Callback(adapter)  # LAMMPS keeps only the address
        self._call("set_fix_external_callback", fix, self._callback, None)

    def set_results(self, fix: str, atom_energies: np.ndarray, virial: np.ndarray) -> None:
        self._call("fix_external_set_energy_global", fix, c_double(atom_energies.sum()))
        self._call("fix_external_set_energy_peratom", fix, np.ctypeslib.as_ctypes(atom_energies))
        self._call("fix_external_set_virial_global", fix, np.ctypeslib.as_ctypes(virial))
