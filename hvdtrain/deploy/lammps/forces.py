"""The callback of `fix external`, through which a calculator gives LAMMPS its forces."""

import ctypes
import logging
import os
import traceback
from collections.abc import Sequence

import numpy as np
import torch
from ase import Atoms, units
from ase.data import atomic_masses, atomic_numbers

from hvdtrain.deploy.calculator import Calculator
from hvdtrain.deploy.lammps.library import Lammps
from hvdtrain.deploy.lammps.refusals import OVERLAY
from hvdtrain.distributed.failures import end_rank, failing_together
from hvdtrain.runtime.errors import ExplainedError, InputError, show

log = logging.getLogger(__name__)

FIX = "hvdtrain"

_ENERGY_UNITS = {"metal": 1.0, "real": units.kcal / units.mol}  # in eV; both have lengths in Å
_MASS_TOLERANCE = 0.1
_LAMMPS_ORDER = [0, 1, 2, 5, 4, 3]  # xx yy zz xy xz yz


class Forces:
    """The function that LAMMPS calls at each step. It fills in the model's forces, or ends the process."""

    def __init__(self, lammps: Lammps, calculator: Calculator, elements: Sequence[str] | None) -> None:
        self._lammps = lammps
        self._calculator = calculator
        self._users_elements = elements
        self._numbers: np.ndarray | None = None  # by type; masses may be set after the fix
        self.expects_no_others = False  # whether the next call must find that nothing else has given forces

    def __call__(self, step: int, tags: np.ndarray, positions: np.ndarray, forces: np.ndarray) -> None:
        try:
            with failing_together():
                try:
                    self._fill(tags, positions, forces)
                except InputError as error:
                    raise InputError(f"LAMMPS step {step}: {error}") from None
        except BaseException as error:
            # An exception cannot pass through LAMMPS, which would go on with the last step's forces.
            ctypes.CDLL(None).fflush(None)
            if self._calculator.ranks.size > 1:
                end_rank(error)
            if isinstance(error, ExplainedError | KeyboardInterrupt):
                show(str(error) or f"LAMMPS step {step}: interrupted.")
            else:
                traceback.print_exception(error)
            os._exit(getattr(error, "exit_status", 1))

    def _fill(self, tags: np.ndarray, positions: np.ndarray, forces: np.ndarray) -> None:
        """Write the forces into LAMMPS's array, and give it the energies and virials, all in its units."""
        lammps = self._lammps
        if lammps.units() not in _ENERGY_UNITS:
            raise InputError(f"The input has `units {lammps.units()}`, which is not converted. Use metal or real.")
        if self.expects_no_others and lammps.forces(len(positions)).any():
            raise InputError(
                "Another potential adds its forces to the model's, perhaps one that a restart file brought. Switch it "
                f"off, as with `bond_style zero` or `pair_style none`. {OVERLAY}"
            )
        self.expects_no_others = False
        if self._numbers is None:
            self._numbers = np.array([atomic_numbers[symbol] for symbol in self._elements()])
        cell, pbc = lammps.box()
        numbers = self._numbers[lammps.types(len(positions)) - 1]
        atoms = Atoms(numbers=numbers, positions=positions, tags=tags, cell=cell, pbc=pbc)
        self._calculator.calculate(atoms, ["virials"])
        results = self._calculator.results
        unit = _ENERGY_UNITS[lammps.units()]
        forces[:] = results["forces"] / unit
        virials = np.ascontiguousarray(-results["virials"][:, _LAMMPS_ORDER] / unit)
        total = self._calculator.ranks.sum(torch.from_numpy(virials.sum(0))).numpy()
        lammps.set_results(FIX, results["energy"] / unit, total, results["energies"] / unit, virials)

    def _elements(self) -> Sequence[str]:
        """Return the element of each atom type, from --elements or else from the masses."""
        model_elements = self._calculator.elements
        types = self._lammps.setting("ntypes")
        cure = (
            f"Give one of the model's elements ({' '.join(model_elements)}) for each of the {types} types with "
            "--elements."
        )
        elements = self._users_elements
        if elements is None:
            elements = []
            for number, mass in enumerate(self._lammps.masses() or [0.0] * types, start=1):
                matches = [symbol for symbol in model_elements if _has_mass(symbol, mass)]
                if len(matches) != 1:
                    raise InputError(f"The mass of type {number}, {mass:g}, does not single out an element. {cure}")
                elements.append(matches[0])
        if len(elements) != types or not set(elements) <= set(model_elements):
            raise InputError(f"--elements is {' '.join(elements)}. {cure}")
        numbered_elements = [f"{number} {symbol}" for number, symbol in enumerate(elements, start=1)]
        log.info("hvdtrain: types are %s.", ", ".join(numbered_elements))
        return elements


def _has_mass(symbol: str, mass: float) -> bool:
    return abs(atomic_masses[atomic_numbers[symbol]] - mass) < _MASS_TOLERANCE
