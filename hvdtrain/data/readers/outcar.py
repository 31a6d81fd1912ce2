"""VASP's OUTCAR: the DFT steps that have positions. Its energies never include the PV term of PSTRESS."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hvdtrain.data.frames import RawFrame
from hvdtrain.data.readers import output_text, vasp_runs
from hvdtrain.data.readers.file_format import FileFormat, Head
from hvdtrain.data.readers.outcar_species import Species
from hvdtrain.data.readers.output_text import Lines, last_number, numbers

_MARKS = re.compile(
    r"(?P<iteration>-+ *Iteration )|(?P<change>total energy-change)|(?P<loop_end>-+ aborting loop)"
    r"|(?P<dft_stress>FORCE on cell)|(?P<ml_stress>ML FORCE on cell)|(?P<stress>in kB )"
    r"|(?P<cell>direct lattice vectors)|(?P<table>POSITION +TOTAL-FORCE(?!.*\(ML\)))|(?P<energy>FREE ENERGIE OF)"
    r"|(?P<start>vasp\.\d)|(?P<end>General timing and accounting)"
    r"|(?P<potcar>POTCAR: )|(?P<ions>number of dos .*NIONS)|(?P<counts>ions per type)"
    r"|(?P<nelm>NELM += *\d+;)|(?P<ediff>EDIFF += 0\.\dE[-+]\d+\s)"
    r"|(?P<valences>ZVAL +=)|(?P<electrons>NELECT += +\d+\.\d{4})"
    r"|(?P<atom_energy>energy of atom +\d+ +EATOM)|(?P<correction>kinetic energy error for atom)"
    r"|(?P<atomic_energy>atomic energy +EATOM)"
)
_ITERATION = re.compile(r"Iteration +([\d*]+) *\( *(\d+)\)")
_FREE_ENERGY = re.compile(r" *free +energy +TOTEN")
_ENERGY = re.compile(r" *energy +without entropy.*sigma->0")


@dataclass
class _Step:
    name: str = ""
    iterations: int = 0
    changes: list[float] = field(default_factory=list)
    unconverged: bool | None = None
    stress: np.ndarray | None = None
    table: np.ndarray | None = None  # positions and forces


@dataclass
class _Run:
    species: Species = field(default_factory=Species)
    atoms: tuple[np.ndarray, float | None] | None = None
    nelm: float = math.inf
    ediff: float = 0.0
    cell: np.ndarray | None = None
    step: _Step = field(default_factory=_Step)
    in_ml_block: bool = False


def _frames(path: Path) -> Iterator[RawFrame]:
    with output_text.lines_of(path, "VASP") as lines:
        run = _Run()
        for mark, line in lines.marks(_MARKS):
            if mark == "start" or (mark == "potcar" and run.species.ions_per_type):  # outputs joined with cat
                run = _Run()
            if mark == "energy":
                if run.step.table is not None:  # NWRITE = 0 prints it for the first and the last step only
                    yield _frame(run, run.step.table, lines)
                    lines.whole = lines.number
                run.step = _Step()
            elif mark == "table":
                lines.take()
                run.step.table = lines.table(len(_atoms(run)[0]), 6)
            elif mark == "end":
                run.step = _Step()  # linear response prints tables that belong to no step
            elif line.endswith("\n"):
                _note_step(run, mark, lines)
                _note_header(run, mark, line)
        if run.step.table is not None:
            raise lines.cut_short()


def _note_step(run: _Run, mark: str, lines: Lines) -> None:
    step, line = run.step, lines.line
    if mark == "iteration" and (found := _ITERATION.search(line)):
        if found[1] != step.name:
            step = run.step = _Step(found[1])
        step.iterations, step.changes = int(found[2]), []
    elif mark == "change":
        step.changes = numbers(line.partition(":")[2], 2)
    elif mark == "loop_end" and step.unconverged is None:  # any later loop is that of a response
        # VASP 5 says that EDIFF is reached whatever happened.
        admitted = "hard stop" in line or ("not reached" in line and run.ediff > 0)
        step.unconverged = admitted or _ran_out(run)
    elif mark in ("dft_stress", "ml_stress"):
        run.in_ml_block = mark == "ml_stress"
    elif mark == "stress" and not run.in_ml_block:
        step.stress = vasp_runs.stress_from_kbar(numbers(line, 6))
    elif mark == "cell":
        run.cell = lines.table(3)


def _note_header(run: _Run, mark: str, line: str) -> None:
    species = run.species
    if mark == "potcar":
        species.potcars.append(line.partition(":")[2])
    elif mark == "ions" and not species.ions:
        species.ions = output_text.atom_count(line.rpartition("=")[2])
    elif mark == "counts":
        species.ions_per_type = line.partition("=")[2]
    elif mark == "nelm":  # the value in force comes after VASP 6's copy of the INCAR
        run.nelm = int(re.split("[=;]", line)[1])
    elif mark == "ediff":
        run.ediff = numbers(line, 1)[0]
    elif mark == "valences" and species.ions:
        species.valences += numbers(line)
    elif mark == "electrons":
        species.electrons = numbers(line, 1)[0]
    elif mark == "atom_energy":
        species.atom_energies.append(last_number(line))
    elif mark == "correction" and species.atom_energies:
        species.atom_energies[-1] += last_number(line)
    elif mark == "atomic_energy" and species.atomic_energy is None:
        species.atomic_energy = last_number(line)


def _atoms(run: _Run) -> tuple[np.ndarray, float | None]:
    if run.atoms is None:
        run.atoms = run.species.elements_and_charge()
    return run.atoms


def _ran_out(run: _Run) -> bool:
    return vasp_runs.ran_out(run.step.iterations, run.nelm, run.step.changes, run.ediff)


def _frame(run: _Run, table: np.ndarray, lines: Lines) -> RawFrame:
    if run.cell is None:
        raise ValueError("no lattice vectors")
    elements, charge = _atoms(run)
    return output_text.step_frame(
        elements,
        table[:, :3],
        run.cell,
        unconverged=_ran_out(run) if run.step.unconverged is None else run.step.unconverged,
        free_energy=last_number(lines.until(_FREE_ENERGY).string),
        energy=last_number(lines.until(_ENERGY).string),
        forces=table[:, 3:],
        stress=run.step.stress,
        total_charge=charge,
    )


def _recognise(head: Head) -> bool:
    # What VASP prints to the screen may start with the same banner.
    return "\n POTCAR:  " in head.text or bool(re.match(r"\s*vasp\.\d", head.text) and "POSCAR found" not in head.text)


FORMAT = FileFormat(
    "VASP OUTCAR",
    _recognise,
    lambda path, settings: output_text.at_least_one(_frames(path), vasp_runs.NO_DFT_STEP),
    order=output_text.AFTER_XYZ,
    file_names=r"^outcar$",
    supersedes=vasp_runs.repeated_by_output,
)
