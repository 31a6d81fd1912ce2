"""VASP's OUTCAR: the DFT steps that have positions. Its energies never include the PV term of PSTRESS."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.codes.vasp import runs
from hvdtrain.data.reading.codes.vasp import settings as vasp_settings
from hvdtrain.data.reading.codes.vasp.outcar_species import Species
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, atom_count, last_number, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_MARKS = re.compile(
    r"(?P<iteration>-+ *Iteration )|(?P<change>total energy-change)|(?P<loop_end>-+ aborting loop)"
    r"|(?P<dft_stress>FORCE on cell)|(?P<ml_stress>ML FORCE on cell)|(?P<stress>in kB )"
    r"|(?P<cell>direct lattice vectors)|(?P<table>POSITION +TOTAL-FORCE(?!.*\(ML\)))|(?P<energy>FREE ENERGIE OF)"
    r"|(?P<start>vasp\.\d)|(?P<end>General timing and accounting)"
    r"|(?P<potcar>POTCAR: )|(?P<title>TITEL +=)|(?P<ions>number of dos .*NIONS)|(?P<counts>ions per type)"
    r"|(?P<nelm>NELM += *\d+;)|(?P<ediff>EDIFF += 0\.\dE[-+]\d+\s)"
    r"|(?P<valences>ZVAL +=)|(?P<electrons>NELECT += +\d+\.\d{4})"
    r"|(?P<atom_energy>energy of atom +\d+ +EATOM)|(?P<correction>kinetic energy error for atom)"
    r"|(?P<atomic_energy>atomic energy +EATOM)"
    rf"|(?P<setting>({'|'.join(vasp_settings.TAGS)}) *=)"
)
_OLD_VERSION = re.compile(r"vasp\.(4|5\.[0-2])\.")
_ITERATION = re.compile(r"Iteration +([\d*]+) *\( *(\d+)\)")
_ROW = re.compile(r" *-?\d+\.\d")
_FREE_ENERGY = re.compile(r" *free +energy +TOTEN")
_ENERGY = re.compile(r" *energy +without entropy.*sigma->0")


@dataclass
class _Step:
    """What has been printed of one ionic step. It is complete once it has its table and its energies."""

    name: str = ""
    iterations: int = 0
    changes: list[float] = field(default_factory=list)
    unconverged: bool | None = None
    stress: np.ndarray | None = None
    table: np.ndarray | None = None  # positions and forces
    energies: tuple[float, float] | None = None  # the free energy, and that at zero smearing


@dataclass
class _Run:
    """What one run of VASP has printed so far."""

    species: Species = field(default_factory=Species)
    atoms: tuple[np.ndarray, float | None] | None = None
    nelm: float = math.inf
    ediff: float = 0.0
    cell: np.ndarray | None = None
    step: _Step = field(default_factory=_Step)
    in_ml_block: bool = False
    incar: vasp_settings.Settings = field(default_factory=vasp_settings.Settings)
    energy_first: bool | None = False  # whether a step's energy comes before its forces; None until a step shows it


def _frames(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    with lines_of(path, "VASP") as lines:
        run = _Run()
        for mark, line in lines.marks(_MARKS):
            if mark == "start" or (mark == "potcar" and run.species.ions_per_type):  # outputs joined with cat
                run = _Run()
                if _OLD_VERSION.search(line) and not settings.old_rules:
                    run.energy_first = None
            if mark == "energy":
                _note_energies(run, lines)
            elif mark == "table":
                elements, _ = _atoms(run, settings)
                run.step.table = _table(lines, len(elements), settings)
            elif mark == "end":
                run.step = _Step()  # linear response prints tables that belong to no step
            elif line.endswith("\n"):
                _note_step(run, mark, lines)
                _note_header(run, mark, line)
            if run.step.table is not None and run.step.energies:
                yield _frame(run, run.step.table, run.step.energies, settings)
                lines.last_complete_frame = lines.number
                run.step = _Step()
        if run.step.table is not None or run.step.energies:
            raise lines.cut_short()


def _note_energies(run: _Run, lines: Lines) -> None:
    if run.energy_first is None:
        run.energy_first = run.step.table is None
    if run.step.table is None and not run.energy_first:  # NWRITE = 0 prints it for the first and the last step only
        run.step = _Step()
        return
    free_energy = last_number(lines.until(_FREE_ENERGY).string)
    run.step.energies = free_energy, last_number(lines.until(_ENERGY).string)


def _table(lines: Lines, atoms: int, settings: ReadingConfig) -> np.ndarray:
    """Return the table of positions and forces, with the shape (atoms, 6)."""
    lines.take()
    table = lines.table(atoms, 6)
    if _ROW.match(lines.peek()) and not settings.old_rules:
        raise FrameError(
            f"its header counts {atoms:,} atoms, but the table of forces goes on in line {lines.number:,}. Copy the "
            "file again, or use the run's vasprun.xml."
        )
    return table


def _note_step(run: _Run, mark: str, lines: Lines) -> None:
    """Note a line about the current step's SCF loop, stress or cell."""
    step = run.step
    line = lines.line
    if mark == "iteration":
        _note_iteration(run, line)
    elif mark == "change":
        step.changes = numbers(line.partition(":")[2], 2)
    elif mark == "loop_end" and step.unconverged is None:  # any later loop is that of a response
        # VASP 5 says that EDIFF is reached whatever happened.
        admitted = "hard stop" in line or ("not reached" in line and run.ediff > 0)
        step.unconverged = admitted or _ran_out(run)
    elif mark in ("dft_stress", "ml_stress"):
        run.in_ml_block = mark == "ml_stress"
    elif mark == "stress" and not run.in_ml_block:
        step.stress = runs.stress_from_kbar(numbers(line, 6))
    elif mark == "cell":
        run.cell = lines.table(3)


def _note_iteration(run: _Run, line: str) -> None:
    if match := _ITERATION.search(line):
        ionic_step, iteration = match.groups()
        if ionic_step != run.step.name:
            run.step = _Step(ionic_step)
        run.step.iterations = int(iteration)
        run.step.changes = []


def _note_header(run: _Run, mark: str, line: str) -> None:
    """Note a line about the run's species or settings."""
    species = run.species
    if mark == "potcar":
        species.potcars.append(line.partition(":")[2])
    elif mark == "title":
        species.titles += 1
    elif mark == "setting":
        tag, _, values = line.partition("=")
        run.incar.note(tag.strip(), values)
    elif mark == "ions" and not species.ions:
        species.ions = atom_count(line.rpartition("=")[2])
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


def _atoms(run: _Run, settings: ReadingConfig) -> tuple[np.ndarray, float | None]:
    """Return the atomic numbers and the cell's charge, which are worked out once for a run."""
    if run.atoms is None:
        run.atoms = run.species.elements_and_charge(settings.old_rules)
    return run.atoms


def _ran_out(run: _Run) -> bool:
    return runs.ran_out(run.step.iterations, run.nelm, run.step.changes, run.ediff)


def _frame(run: _Run, table: np.ndarray, energies: tuple[float, float], settings: ReadingConfig) -> RawFrame:
    if run.cell is None:
        raise ValueError("no lattice vectors")
    elements, charge = _atoms(run, settings)
    step = Step(elements, table[:, :3], run.cell, forces=table[:, 3:], stress=run.step.stress, charge=charge)
    step.unconverged = _ran_out(run) if run.step.unconverged is None else run.step.unconverged
    step.findings = run.incar.findings()
    free_energy, at_sigma_0 = energies
    runs.set_energies(step, free_energy, at_sigma_0, settings)
    return step.frame()


def _recognise(head: Head) -> bool:
    # What VASP prints to the screen may start with the same banner.
    return "\n POTCAR:  " in head.text or bool(re.match(r"\s*vasp\.\d", head.text) and "POSCAR found" not in head.text)


FORMAT = FileFormat(
    "VASP OUTCAR",
    _recognise,
    lambda path, settings: steps.checked(_frames(path, settings), settings, runs.NO_DFT_STEP),
    order=steps.AFTER_XYZ,
    file_names=r"^outcar$",
)
