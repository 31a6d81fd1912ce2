"""Running a LAMMPS input so that no step is taken without the model.

That does not rest on recognising the commands that take steps. LAMMPS gets one command at a time, and whenever it has
a box it also has the model's fix. A second fix aborts any step in which the first was not called.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.deploy.calculator import Calculator
from hvdtrain.deploy.lammps.forces import FIX, Forces
from hvdtrain.deploy.lammps.library import Lammps
from hvdtrain.deploy.lammps.refusals import OVERLAY, SCREENED, problem_with, style_of
from hvdtrain.deploy.lammps.script import Command, Script, inner_commands
from hvdtrain.runtime.agreement import require_agreement
from hvdtrain.runtime.errors import InputError

_GUARD = "hvdtrain_model_was_not_called"  # LAMMPS's error quotes this name
# Without a pair style, LAMMPS neither sorts atoms nor wraps them into the box. One is added only before these, so that
# a data file that is written earlier has no Pair Coeffs.
_NEED_A_PAIR_STYLE = re.compile(
    r"(run|minimize|rerun|dynamical_matrix|third_order|fix|compute|thermo_style|create_bonds|delete_atoms overlap) "
)


def run_input(
    calculator: Calculator, path: Path, elements: Sequence[str] | None, library: str | None, options: Sequence[str]
) -> None:
    """Run a LAMMPS input to its end. `options` are words for LAMMPS's command line."""
    lammps = Lammps(library, options)
    lammps_ranks = lammps.setting("world_size")
    if lammps_ranks != calculator.ranks.size:
        raise InputError(
            f"The launcher started {calculator.ranks.size} ranks, but LAMMPS sees {lammps_ranks}, so each would run "
            "the whole input. Use a LAMMPS that was built with MPI, and that MPI's `mpirun`, or `srun` with the right "
            "--mpi."
        )
    require_agreement(calculator.ranks, {"--elements": elements, "--var": options})
    driver = _Driver(lammps, calculator, elements)
    for command in Script(lammps, path):
        # Each rank reads the input for itself, and its host may have another copy.
        require_agreement(calculator.ranks, {"the next command of the input": command.words})
        driver.execute(command)
    require_agreement(calculator.ranks, {"the next command of the input": None})
    lammps.close()


class _Driver:
    """Passes commands to LAMMPS, and keeps the model's fix attached whenever there is a box."""

    def __init__(self, lammps: Lammps, calculator: Calculator, elements: Sequence[str] | None) -> None:
        self._lammps = lammps
        self._calculator = calculator
        self._elements = elements
        self._has_pair_style = False
        self._has_overlay = False
        self._atom_energies: set[str] = set()  # the ids of `compute pe/atom`
        self._forces: Forces | None = None

    def execute(self, command: Command) -> None:
        """Execute one command, and refuse it if it would leave the model out."""
        lammps = self._lammps
        name = command.words[0]
        if name == "replicate" and lammps.has("fix", FIX) and lammps.last_fix() == _GUARD:
            lammps.execute(f"unfix {_GUARD}")
            lammps.execute(f"unfix {FIX}")  # older versions refuse to replicate while it exists
        attached = lammps.has("fix", FIX)
        step = lammps.step()
        if name == "run" and lammps.uses_respa() and command.words[1:] != ["0"]:  # the guard would not say why
            raise InputError(f"{command.file}: `run_style respa` leaves out the model's forces. Use run_style verlet.")
        self._screen(command)
        self._see_to_pair_style(command.words)
        if self._forces is not None:
            sets_up = name in ("run", "minimize", "rerun") and "pre" not in command.words
            self._forces.expects_no_others = sets_up and not self._has_overlay
        if name == "minimize" and self._has_atom_energies():
            # A `fix external` learns only from a run that each atom's energy is wanted, and then remembers it.
            lammps.execute("run 0 post no")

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

    def _screen(self, command: Command) -> None:
        """Refuse the command if it, or one that LAMMPS would run as part of it, would give a wrong result."""
        inner = list(inner_commands(command.words))
        for words in (command.words, *inner):
            problem = problem_with(words, self._has_overlay)
            if problem is None and words is not command.words:
                problem = self._problem_within_a_run(words)
            if problem is not None:
                raise InputError(f"{command.file}: `{' '.join(words):.200}` {problem}")
            match words:
                case ["compute", name, _, style, *_] if style_of(style) == "pe/atom":
                    self._atom_energies.add(name)

    def _problem_within_a_run(self, words: list[str]) -> str | None:
        """Return why a command that LAMMPS runs as part of another cannot be screened, or None if it can."""
        name = words[0]
        deciding = words[3:4] if name in ("fix", "compute") else words[1:]
        is_hidden = "$" in name or (name in SCREENED and "$" in "".join(deciding))
        if is_hidden or name in ("include", "pair_style") or (name == "minimize" and self._has_atom_energies()):
            return "cannot be checked from within another command. Write a loop with `label`, `next` and `jump`."
        return None

    def _has_atom_energies(self) -> bool:
        return any(self._lammps.has("compute", name) for name in self._atom_energies)

    def _attach(self) -> None:
        """Add the model's fix and its guard. It must precede fixes, such as setforce, that act on its forces."""
        lammps = self._lammps
        lammps.execute(f"fix {FIX} all external pf/callback 1 1")
        lammps.execute(f"fix_modify {FIX} energy yes virial yes")
        self._forces = Forces(lammps, self._calculator, self._elements)
        lammps.on_forces(FIX, self._forces)
        lammps.execute(f"variable {_GUARD} equal step-f_{FIX}[1]")
        lammps.execute(f"fix {_GUARD} all halt 1 v_{_GUARD} != 0 error hard")

    def _see_to_pair_style(self, words: list[str]) -> None:
        """Follow the input's pair style, and add one without forces before the first command that needs one."""
        match words:
            case ["clear"]:
                self._has_pair_style = self._has_overlay = False
            case ["pair_style", style, *_]:
                self._has_pair_style = style != "none"
                self._has_overlay = style_of(style) == "hybrid/overlay"
            case ["pair_coeff", _, _, _, *_] if not self._has_pair_style:  # a restart file's style would be replaced
                raise InputError(f"`{' '.join(words):.200}` has no pair_style before it. Remove it. {OVERLAY}")
            case _ if self._lacks_pair_style_for(words):
                # Computes such as rdf and centro/atom see only as far as the pair style does.
                self._lammps.execute(f"pair_style zero {self._calculator._potential.cutoff}")
                self._lammps.execute("pair_coeff * *")
                self._has_pair_style = True

    def _lacks_pair_style_for(self, words: list[str]) -> bool:
        if self._has_pair_style or not _NEED_A_PAIR_STYLE.match(" ".join(words)):
            return False
        return self._lammps.has("fix", FIX)
