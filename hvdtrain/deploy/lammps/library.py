"""The few calls of LAMMPS's C library that are needed.

Its own Python module belongs to the Python that LAMMPS was installed for, which is seldom this one.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from hvdtrain.deploy.lammps.loading import load_library
from hvdtrain.runtime.errors import InputError

_Rows = POINTER(POINTER(c_double))
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int, c_void_p, _Rows, _Rows)


class Lammps:
    """One instance of LAMMPS in this process."""

    def __init__(self, library: str | None, options: Sequence[str]) -> None:
        self._library = load_library(library)
        words = [word.encode() for word in ("hvdtrain", *options)]
        self._library.lammps_open_no_mpi.restype = c_void_p
        argv = (c_char_p * (len(words) + 1))(*words)
        self._handle = c_void_p(self._library.lammps_open_no_mpi(len(words), argv, None))

    def _call(self, name: str, *arguments: Any, returns: Any = c_int) -> Any:
        function = getattr(self._library, f"lammps_{name}")
        function.restype = returns
        c_arguments = [argument.encode() if isinstance(argument, str) else argument for argument in arguments]
        return function(self._handle, *c_arguments)

    def execute(self, command: str) -> None:
        """Execute a command, and raise its error. A LAMMPS built without exceptions prints that and exits."""
        self._call("command", command)
        if self._call("has_error"):
            message = ctypes.create_string_buffer(2000)
            self._call("get_last_error_message", message, len(message))
            raise InputError(f"LAMMPS stopped. {message.value.decode(errors='replace').strip()}")

    def close(self) -> None:
        is_parallel = self.setting("world_size") > 1
        self._call("close")
        if is_parallel:  # or mpirun would report a failure
            self._library.lammps_mpi_finalize()

    def setting(self, name: str) -> int:
        return self._call("extract_setting", name)

    def has(self, category: str, name: str) -> bool:
        """Return whether a `compute`, `fix` or `variable` of that name exists."""
        return bool(self._call("has_id", category, name))

    def last_fix(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("id_name", "fix", self._call("id_count", "fix") - 1, name, len(name))
        return name.value.decode(errors="replace")

    def variable(self, name: str) -> str:
        """Return the value of a variable that holds text."""
        return self._call("extract_variable", name, None, returns=c_char_p).decode(errors="replace")

    def step(self) -> int:
        return self._call("extract_global", "ntimestep", returns=POINTER(c_int64))[0]

    def uses_respa(self) -> bool:
        return bool(self._call("extract_global", "respa_levels", returns=c_void_p))

    def units(self) -> str:
        return self._call("extract_global", "units", returns=c_char_p).decode()

    def masses(self) -> list[float] | None:
        """Return the mass of each type, from type 1, or None where atoms have their own."""
        masses = self._call("extract_atom", "mass", returns=POINTER(c_double))
        return masses[1 : self.setting("ntypes") + 1] if masses else None

    def types(self, atoms: int) -> np.ndarray:
        types = self._call("extract_atom", "type", returns=POINTER(c_int))
        return np.ctypeslib.as_array(types, (atoms,)) if atoms else np.zeros(0, dtype=int)

    def forces(self, atoms: int) -> np.ndarray:
        """Return what has been added to the forces so far in this step."""
        rows = self._call("extract_atom", "f", returns=_Rows)
        return np.ctypeslib.as_array(rows[0], (atoms, 3)) if atoms else np.zeros((0, 3))

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell's vectors as rows, and its periodicity."""
        low, high, periodic = (c_double * 3)(), (c_double * 3)(), (c_int * 3)()
        tilts = [c_double() for _ in range(3)]
        self._call("extract_box", low, high, *map(ctypes.byref, tilts), periodic, ctypes.byref(c_int()))
        cell = np.diag(np.subtract(high[:], low[:]))
        cell[1, 0], cell[2, 1], cell[2, 0] = (tilt.value for tilt in tilts)  # xy, yz, xz
        return cell, np.array(periodic[:], dtype=bool)

    def on_forces(self, fix: str, callback: Callable[[int, np.ndarray, np.ndarray, np.ndarray], None]) -> None:
        """`callback(step, tags, positions, forces)` fills `forces` at each step. The fix's vector then holds `step`."""
        tag = POINTER(c_int64 if self.setting("tagint") == 8 else c_int)

        def adapter(_caller: int, step: int, atoms: int, tags: int, positions: Any, forces: Any) -> None:
            if atoms:
                arrays = (np.ctypeslib.as_array(rows[0], (atoms, 3)) for rows in (positions, forces))
                callback(step, np.ctypeslib.as_array(ctypes.cast(tags, tag), (atoms,)), *arrays)
            elif self.setting("world_size") > 1:  # the other ranks wait for this one
                callback(step, np.zeros(0, dtype=int), np.zeros((0, 3)), np.zeros((0, 3)))
            self._call("fix_external_set_vector", fix, 1, c_double(step))

        self._callback = _Callback(adapter)  # LAMMPS keeps only the address
        self._call("fix_external_set_vector_length", fix, 1)
        self._call("fix_external_set_vector", fix, 1, c_double(-1))
        # The caller's pointer is not used, but LAMMPS of 22 Jul 2025 skips a callback whose pointer is null.
        self._call("set_fix_external_callback", fix, self._callback, self._handle)

    def set_results(
        self, fix: str, energy: float, virial: np.ndarray, energies: np.ndarray, virials: np.ndarray
    ) -> None:
        """Give a fix the energy and virial of all ranks together, and a row of each for this rank's atoms."""
        rows = virials.ctypes.data + virials.strides[0] * np.arange(len(virials), dtype=np.uintp)
        self._call("fix_external_set_energy_global", fix, c_double(energy))
        for name, array in {"virial_global": virial, "energy_peratom": energies, "virial_peratom": rows}.items():
            self._call(f"fix_external_set_{name}", fix, array.ctypes.data_as(c_void_p))
