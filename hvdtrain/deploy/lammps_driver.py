"""Running a LAMMPS input with `fix external` added, through which a calculator gives the forces."""

import ctypes
import logging
import os
import re
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.data import atomic_masses, atomic_numbers

from hvdtrain.deploy.calculator import Calculator
from hvdtrain.deploy.lammps_library import Lammps
from hvdtrain.runtime.errors import ExplainedError, InputError, show
from hvdtrain.runtime.text import USER_TEXT

log = logging.getLogger(__name__)

FIX = "hvdtrain"

_ENERGY_UNITS = {"metal": 1.0, "real": units.kcal / units.mol}  # in eV; both have lengths in Å
_RUNS = {"run", "minimize", "rerun", "neb", "temper", "dynamical_matrix"}
# The fix is added before the first of these that follows the box. It must precede other fixes, such as setforce,
# that act on its forces; but `replicate` refuses to run once it exists.
_NEED_THE_FIX = _RUNS | {"fix", "label", "jump", "if", "thermo_style", "compute"}
_MASS_TOLERANCE = 0.1
_LAMMPS_ORDER = [0, 1, 2, 5, 4, 3]  # xx yy zz xy xz yz


def run_input(
    calculator: Calculator, path: Path, elements: Sequence[str] | None, library: str | None, options: Sequence[str]
) -> None:
    commands = _commands(path)
    everything = [words for command in commands for words in _with_includes(command)]
    if any(words[0] == "clear" or words[:2] == ["unfix", FIX] for words in everything):
        raise InputError(
            f"{path} would remove the model's forces with `clear` or `unfix`. Split it into several inputs."
        )
    styles = [words[1] for words in everything if words[0] == "pair_style" and words[1:]]
    if others := [style for style in styles if style not in ("zero", "none")]:
        log.warning("The forces of pair_style %s are added to the model's.", others[0])

    lammps = Lammps(library, options)
    while commands:
        names = {words[0] for words in _with_includes(commands[0])}
        if names & _NEED_THE_FIX and lammps.setting("box_exist"):
            break
        if names & (_RUNS | {"jump"}):
            raise InputError(
                f"{path}: create the box outside `{commands[0]}`, so that the forces can be added in time."
            )
        lammps.execute("commands_string", commands.pop(0) + "\n")
    if commands:
        if lammps.units() not in _ENERGY_UNITS:
            raise InputError(f"{path} has `units {lammps.units()}`, which is not converted. Use metal or real.")
        if not styles:  # without one, LAMMPS neither sorts atoms nor wraps them into the box
            lammps.execute("commands_string", "pair_style zero 2.0\npair_coeff * *\n")
        lammps.execute(
            "commands_string", f"fix {FIX} all external pf/callback 1 1\nfix_modify {FIX} energy yes virial yes\n"
        )
        lammps.on_forces(FIX, _Forces(lammps, calculator, elements))
        with tempfile.NamedTemporaryFile("w", suffix=".lammps") as rest:  # a file, so that `jump SELF` works
            rest.write("\n".join(commands) + "\n")
            rest.flush()
            lammps.execute("file", rest.name)
    lammps.close()


def _commands(path: Path) -> list[str]:
    try:
        text = path.read_text(USER_TEXT)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    commands = re.findall(r'(?s)(?:""".*?"""|[^\n])+', re.sub(r"&[ \t]*\n", " ", text))
    return [command for command in commands if command.split() and not command.lstrip().startswith("#")]


def _with_includes(command: str, depth: int = 0) -> Iterator[list[str]]:
    yield (words := command.split())
    if words[0] == "include" and words[1:] and Path(words[1]).is_file() and depth < 16:
        for included in _commands(Path(words[1])):
            yield from _with_includes(included, depth + 1)


class _Forces:
    def __init__(self, lammps: Lammps, calculator: Calculator, elements: Sequence[str] | None) -> None:
        self._lammps, self._calculator, self._chosen = lammps, calculator, elements
        self._numbers: np.ndarray | None = None  # by type; masses may be set after the fix

    def __call__(self, step: int, positions: np.ndarray, forces: np.ndarray) -> None:
        try:
            self._fill(positions, forces)
        except BaseException as error:
            # An exception cannot pass through LAMMPS, which would go on with the last step's forces.
            ctypes.CDLL(None).fflush(None)
            if isinstance(error, ExplainedError | KeyboardInterrupt):
                show(f"LAMMPS step {step}: {str(error) or 'interrupted.'}")
            else:
                traceback.print_exception(error)
            os._exit(getattr(error, "exit_status", 1))

    def _fill(self, positions: np.ndarray, forces: np.ndarray) -> None:
        lammps = self._lammps
        if self._numbers is None:
            self._numbers = np.array([atomic_numbers[symbol] for symbol in self._elements()])
        cell, pbc = lammps.box()
        atoms = Atoms(self._numbers[lammps.types(len(positions)) - 1], positions, cell=cell, pbc=pbc)
        self._calculator.calculate(atoms)
        results, unit = self._calculator.results, _ENERGY_UNITS[lammps.units()]
        forces[:] = results["forces"] / unit
        if "stress" in results:
            virial = -atoms.get_volume() * results["stress"][_LAMMPS_ORDER]
        else:
            virial = (positions.T @ results["forces"])[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
        lammps.set_results(FIX, results["energies"] / unit, virial / unit)

    def _elements(self) -> Sequence[str]:
        known, types = self._calculator.elements, self._lammps.setting("ntypes")
        cure = f"Give one of the model's elements ({' '.join(known)}) for each of the {types} types with --elements."
        if (elements := self._chosen) is None:
            masses = self._lammps.masses() or [0.0] * types
            found = [[s for s in known if abs(atomic_masses[atomic_numbers[s]] - m) < _MASS_TOLERANCE] for m in masses]
            for number, (mass, matches) in enumerate(zip(masses, found, strict=True), start=1):
                if len(matches) != 1:
                    raise InputError(f"The mass of type {number}, {mass:g}, does not single out an element. {cure}")
            elements = [matches[0] for matches in found]
        if len(elements) != types or not set(elements) <= set(known):
            raise InputError(f"--elements is {' '.join(elements)}. {cure}")
        log.info("hvdtrain: types are %s.", ", ".join(f"{n} {symbol}" for n, symbol in enumerate(elements, start=1)))
        return elements
