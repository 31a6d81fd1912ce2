"""CASTEP's main output, the `.castep` file. The energy is the free energy, with any dispersion correction."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import GPa

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.species import element_named
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, last_number, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_BANNER = r"\| +(?:CCC +AA +SSS|(?:Welcome to|Materials Studio) [^|\n]*CASTEP)"
_TABLE = r"\*+ (?:Constrained |Unconstrained |Symmetrised )*"
_MARKS = re.compile(
    rf"(?P<start>{_BANNER})|(?P<end>Total time +=|Finalisation time +=)|(?P<task>type of calculation +:)"
    r"|(?P<beads>path integral MD +: +ON)|(?P<field>Applied Electric Field)|(?P<mixture>x +Mixture +Fractional)"
    r"|(?P<charge>net charge of system +:)|(?P<cell>Real Lattice ?\()|(?P<atoms>x +Element +Atom +Fractional)"
    r"|(?P<move>Starting \w+ iteration|\w+: (?:starting|improving) iteration)"
    r"|(?P<cutoff>Calculating total energy with cut-off)|(?P<energy>(?:Final|Current total) energy(?:, E)? *=)"
    r"|(?P<better>(?:(?:Final|Current) free energy|Dispersion corrected (?:final|current) (?:free )?energy)[^=]*=)"
    r"|(?P<failed>\*?Warning\*?:? +(?:max\. SCF cycles performed|electronic minimisation did not converge))"
    rf"|(?P<forces>{_TABLE}Forces \*)|(?P<stress>{_TABLE}Stress Tensor \*)"
)
_ATOM = re.compile(r" *x +([A-Z]\S*) +\d+ +(.*\..*)")
_FORCE = re.compile(r" *\* +[A-Z]\S* +\d+ *(.*)")
_STRESS = re.compile(r" *\* +[xyz] +(.*\..*)")
_COMPONENTS = re.compile(r" *\* +Cartesian components \((.*)\)")
_TASKS_THAT_PRINT_EACH_STEP = ("geometry optimi", "molecular dynamics")
_CONSTRAINED_STRESS = Finding(
    Kind.OTHER_SURFACE, "have a stress that a constraint has changed, so it is left out", ("stress",)
)


@dataclass
class _Run:
    elements: list[int] = field(default_factory=list)
    fractions: np.ndarray | None = None
    cell: np.ndarray | None = None
    charge: float | None = None
    step: Step | None = None
    one_geometry: bool = False  # any further cycles displace the atoms without saying how, as for phonons
    printed: bool = False  # a cell or positions were printed after the step's SCF cycle
    moved: bool = False  # an iteration has begun since then
    ended: bool = False

    @property
    def stops_inside_step(self) -> bool:
        """An energy that nothing follows may yet lack its smearing term and dispersion, or be at a trial cut-off."""
        if self.ended or self.printed or self.moved:
            return False
        return self.step is not None and self.step.awaits_forces


def _frames(path: Path) -> Iterator[RawFrame]:
    with lines_of(path, "CASTEP") as lines:
        run = _Run()
        for mark, _ in lines.marks(_MARKS):
            if mark == "start":  # CASTEP appends each run to the same file
                if not run.stops_inside_step:
                    yield from steps.finished(run.step, lines)
                run = _Run()
            elif mark in ("cutoff", "energy", "failed"):
                yield from _find_step_of_cycle(run, mark, lines)
                _note_result(run.step, mark, lines)
            elif mark in ("forces", "stress"):
                yield from _find_step_of_table(run, lines)
                _note_result(run.step, mark, lines)
            elif mark == "better":
                _note_result(run.step, mark, lines)
            else:
                _note_setting(run, mark, lines)
        if run.stops_inside_step:
            raise lines.cut_short()
        yield from steps.finished(run.step, lines)


def _note_setting(run: _Run, mark: str, lines: Lines) -> None:
    if mark == "end":
        run.ended = True
    elif mark == "move":
        run.moved = True
    elif mark == "charge":
        run.charge = float(lines.complete().partition(":")[2].split()[0])
    elif mark == "cell":
        _require_unit(lines.complete().partition("(")[2].partition(")")[0], "A")
        run.cell = lines.table(3)
        run.printed = True
    elif mark == "atoms":
        rows = lines.rows(_ATOM)
        if run.elements and len(rows) != len(run.elements) and not run.one_geometry:
            raise ValueError("another number of atoms")
        run.elements = [element_named(row[1].partition(":")[0]) for row in rows]
        run.fractions = np.array([numbers(row[2], 3) for row in rows])
        run.printed = True
    elif mark == "field":
        if any(numbers(lines.take(), 3)):
            raise steps.not_atoms_alone("an external electric field")
    elif mark == "mixture":
        raise steps.not_atoms_alone("sites that mix several elements")
    elif mark == "beads" or "transition state" in lines.line:
        raise FrameError(
            "it is a transition-state search or path-integral MD, whose output does not pair each energy with its "
            "positions. Compute the structures as single points."
        )
    else:
        run.one_geometry = not any(task in lines.line for task in _TASKS_THAT_PRINT_EACH_STEP)


def _new_step(run: _Run) -> Step:
    if run.fractions is None or run.cell is None:
        raise FrameError("it prints no cell or no positions before its first energy. Run CASTEP with iprint = 1.")
    return Step(run.elements, run.fractions @ run.cell, run.cell, charge=run.charge)


def _find_step_of_cycle(run: _Run, mark: str, lines: Lines) -> Iterator[RawFrame]:
    """Make `run.step` the step that this line of an SCF cycle belongs to, or None if its geometry is unknown."""
    if run.printed:
        yield from steps.finished(run.step, lines)
        run.step = _new_step(run)
    elif run.step is None:
        _new_step(run)  # says what is missing, if no geometry was printed at all
    elif _is_elsewhere(run, run.step, mark):
        run.step.findings.append(steps.LATER_CYCLES_UNREAD)
        yield from steps.finished(run.step, lines)
        run.step = None
    run.printed = run.moved = False


def _is_elsewhere(run: _Run, step: Step, mark: str) -> bool:
    if step.energy is None:
        return False
    if run.moved:
        return True
    if mark == "failed":  # one such warning follows the energy
        return False
    return step.forces is not None or (mark == "energy" and run.one_geometry)


def _find_step_of_table(run: _Run, lines: Lines) -> Iterator[RawFrame]:
    """A relaxation prints its final structure and then the forces, and that structure need not be the last tried."""
    if run.step is None or not run.printed:
        return
    final = _new_step(run)
    before = np.concatenate([run.step.cell, run.step.positions])
    after = np.concatenate([final.cell, final.positions])
    if before.shape != after.shape or not np.allclose(before, after, rtol=0, atol=1e-4):
        yield from steps.finished(run.step, lines)
        run.step = final


def _note_result(step: Step | None, mark: str, lines: Lines) -> None:
    if step is None:
        return
    if mark == "cutoff":  # The finite-basis correction tries lower cut-offs first, and the real one last.
        step.energy, step.unconverged = None, False
    elif mark == "failed":
        step.unconverged = True
    elif mark in ("energy", "better"):  # Each line adds a term that the forces include: -TS, then dispersion.
        step.energy = last_number(lines.complete())
        _require_unit(lines.line.split()[-1].lstrip("-0123456789.*"), "eV")
    elif mark == "forces":
        _note_forces(step, lines)
    elif step.stress is None:  # After MD, some versions repeat the last stress with the other sign.
        if "Constrained" in lines.line:
            step.findings.append(_CONSTRAINED_STRESS)
        _require_unit(lines.until(_COMPONENTS)[1], "GPa")
        tensor = np.array([numbers(row[1], 3) for row in lines.rows(_STRESS)])
        step.stress = steps.voigt(tensor.reshape(3, 3)) * GPa


def _note_forces(step: Step, lines: Lines) -> None:
    title = lines.line
    _require_unit(lines.until(_COMPONENTS)[1], "eV/A")
    rows = lines.rows(_FORCE)
    if len(rows) != len(step.elements):
        raise ValueError("another number of atoms")
    constrained = "Constrained" in title or any("cons'd" in row[1] for row in rows)
    if "Unconstrained" in title:
        constrained = False
    if step.forces is not None:
        if constrained or steps.CONSTRAINED_FORCES not in step.findings:
            return
        step.findings.remove(steps.CONSTRAINED_FORCES)
    step.forces = np.array([numbers(row[1].rstrip().removesuffix("*"), 3) for row in rows])
    if constrained:
        step.findings.append(steps.CONSTRAINED_FORCES)


def _require_unit(unit: str, default: str) -> None:
    if unit != default:
        raise FrameError(
            f"it prints {unit!r:.20} where CASTEP's default unit is {default}. Remove the `_unit` keywords from the "
            ".param file and run it again, or write its frames as extended XYZ, in eV and Å."
        )


FORMAT = FileFormat(
    "CASTEP output",
    lambda head: re.search(rf"^ *{_BANNER}", head.text, re.MULTILINE),
    lambda path, settings: steps.at_least_one(_frames(path), steps.NO_STEP),
    order=steps.AFTER_XYZ,
    file_names=r"\.castep$",
)
