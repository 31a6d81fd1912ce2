"""Running a LAMMPS input so that no step is taken without the model.

That does not rest on recognising the commands that take steps. LAMMPS gets one command at a time, and whenever it has
a box it also has the model's fix. A second fix aborts any step in which the first was not called.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.deploy.calculator import Calculator
from hvdtrain.deploy.lammps_forces import FIX, Forces
from hvdtrain.deploy.lammps_library import Lammps
from hvdtrain.deploy.lammps_script import Command, Script
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_GUARD = "hvdtrain_model_was_not_called"  # LAMMPS's error quotes this name
# Without a pair style, LAMMPS neither sorts atoms nor wraps them into the box. One is added only before these, so that
# a data file that is written earlier has no Pair Coeffs.
_NEED_A_PAIR_STYLE = re.compile(
    r"(run|minimize|rerun|dynamical_matrix|third_order|fix|compute|thermo_style|create_bonds|delete_atoms overlap) "
)


def run_input(
    calculator: Calculator, path: Path, elements: Sequence[str] | None, library: str | None, options: Sequence[str]
) -> None:
    lammps = Lammps(library, options)
    if (own := lammps.setting("world_size")) != calculator.ranks.size:
        raise InputError(
            f"The launcher started {calculator.ranks.size} ranks, but LAMMPS sees {own}, so each would run the whole "
            "input. Use a LAMMPS that was built with MPI, and that MPI's `mpirun`, or `srun` with the right --mpi."
        )
    driver = _Driver(lammps, calculator, elements)
    for command in Script(lammps, path):
        driver.execute(command)
    lammps.close()


class _Driver:
    def __init__(self, lammps: Lammps, calculator: Calculator, elements: Sequence[str] | None) -> None:
        self._lammps, self._calculator, self._elements = lammps, calculator, elements
        self._has_pair_style = False

    def execute(self, command: Command) -> None:
        lammps, name = self._lammps, command.words[0]
        if name == "replicate" and lammps.has("fix", FIX) and lammps.last_fix() == _GUARD:
            lammps.execute(f"unfix {_GUARD}")
            lammps.execute(f"unfix {FIX}")  # older versions refuse to replicate while it exists
        attached, step = lammps.has("fix", FIX), lammps.step()
        if name == "run" and lammps.uses_respa() and command.words[1:] != ["0"]:  # the guard would not say why
            raise InputError(f"{command.file}: `run_style respa` leaves out the model's forces. Use run_style verlet.")
        self._see_to_pair_style(command.words)

        lammps.execute(command.text)

        if attached and name != "clear" and not (lammps.has("fix", FIX) and lammps.has("fix", _GUARD)):
            raise InputError(
                f"{command.file}: `{command.text.strip()}` would remove the model's forces. Delete that command."
            )
        if not attached and lammps.setting("box_exist"):
            if lammps.step() != step and name not in ("read_restart", "read_data"):
                raise InputError(
                    f"{command.file}: `{command.text.strip()}` created the box and took steps without the model. "
                    "Discard its output, and create the box with a command of its own."
                )
            self._attach()

    def _attach(self) -> None:
        """At once, because the fix must precede others, such as setforce, that act on its forces."""
        lammps = self._lammps
        lammps.execute(f"fix {FIX} all external pf/callback 1 1")
        lammps.execute(f"fix_modify {FIX} energy yes virial yes")
        lammps.on_forces(FIX, Forces(lammps, self._calculator, self._elements))
        lammps.execute(f"variable {_GUARD} equal step-f_{FIX}[1]")
        lammps.execute(f"fix {_GUARD} all halt 1 v_{_GUARD} != 0 error hard")

    def _see_to_pair_style(self, words: list[str]) -> None:
        match words:
            case ["clear"]:
                self._has_pair_style = False
            case ["pair_style", style, *_]:
                self._has_pair_style = True
                if style not in ("zero", "none"):
                    log.warning("The forces of pair_style %s are added to the model's.", style)
            case _ if (
                not self._has_pair_style and _NEED_A_PAIR_STYLE.match(" ".join(words)) and self._lammps.has("fix", FIX)
            ):
                self._lammps.execute("pair_style zero 2.0")
                self._lammps.execute("pair_coeff * *")
                self._has_pair_style = True
