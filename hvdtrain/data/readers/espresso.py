"""The output of Quantum ESPRESSO's pw.x. Its total energy includes the smearing's -TS, as the forces do."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import create_units

from hvdtrain.data.frames import RawFrame
from hvdtrain.data.readers import output_text
from hvdtrain.data.readers.file_format import FileFormat
from hvdtrain.data.readers.output_text import Lines, last_number, numbers

_UNITS = create_units("2006")  # as in ASE's reader, so that a file and its conversion by ASE give the same numbers
_RYDBERG, _BOHR = _UNITS["Ry"], _UNITS["Bohr"]

_MARKS = re.compile(
    r"(?P<start>Program PWSCF)|(?P<end>JOB DONE)|(?P<atoms>number of atoms/cell)|(?P<alat>celldm\(1\))"
    r"|(?P<threshold>(scf )?convergence threshold +=)|(?P<axes>crystal axes:)|(?P<sites>site n\..*\(alat units\))"
    r"|(?P<cell>CELL_PARAMETERS)|(?P<positions>ATOMIC_POSITIONS)|(?P<energy>!+ +total energy)"
    r"|(?P<accuracy>estimated scf accuracy)|(?P<failed>convergence NOT achieved)|(?P<forces>Forces acting on atoms)"
    r"|(?P<stress>total +stress)|(?P<bands>End of band structure calculation)"
)
_SITE = re.compile(r" *\d+ +(\S+) +tau\(.*?= *\((.*)")
_POSITION = re.compile(r" *([A-Za-z]\S*)( .*)")
_FORCE = re.compile(r" *atom +[\d*]+ +type +\d+ +force =(.*)")
_NO_STEP = (
    "it holds no finished SCF cycle: the run was cut short or aborted before its first. Repeat the calculation or "
    "leave the file out."
)


@dataclass
class _Step:
    elements: list[int]
    positions: np.ndarray
    cell: np.ndarray
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    unconverged: bool = False
    has_bands: bool = False


@dataclass
class _Run:
    atoms: int = 0
    alat: float = math.nan
    threshold: float = math.inf
    cell: np.ndarray = field(default_factory=lambda: np.full((3, 3), math.nan))
    step: _Step | None = None
    ended: bool = False


def _frames(path: Path) -> Iterator[RawFrame]:
    with output_text.lines_of(path, "pw.x") as lines:
        run = _Run()
        for mark, _ in lines.marks(_MARKS):
            if mark == "start":
                yield from _finished(run.step, lines)
                run = _Run()
            elif mark == "end":
                run.ended = True
            elif run.step is None:  # The summary before the last SCF of a vc-relax only repeats the final structure.
                _note_summary(run, mark, lines)
            elif mark in ("cell", "positions"):
                yield from _finished(run.step, lines)
                run.step = _moved(run, run.step, mark, lines)
            else:
                _note_result(run, run.step, mark, lines)
        if (step := run.step) and not (run.ended or step.unconverged or step.energy is None) and step.forces is None:
            raise lines.cut_short()
        yield from _finished(run.step, lines)


def _note_summary(run: _Run, mark: str, lines: Lines) -> None:
    if mark == "atoms":
        run.atoms = output_text.atom_count(lines.complete().partition("=")[2].split()[0])
    elif mark == "alat":
        run.alat = numbers(lines.complete(), 1)[0] * _BOHR
    elif mark == "threshold":
        run.threshold = last_number(lines.complete())
    elif mark == "axes":
        run.cell = lines.table(3) * run.alat
    elif mark == "sites":
        elements, positions = _atoms(lines, _SITE, run.atoms)
        run.step = _Step(elements, positions * run.alat, run.cell)


def _moved(run: _Run, step: _Step, mark: str, lines: Lines) -> _Step:
    card = lines.complete().lower()
    unit = _BOHR if "bohr" in card else 1.0 if "angstrom" in card else run.alat
    if mark == "cell":
        return _Step(
            step.elements, step.positions, lines.table(3) * (last_number(card) * _BOHR if "=" in card else unit)
        )
    elements, positions = _atoms(lines, _POSITION, run.atoms)
    with np.errstate(invalid="ignore"):  # positions that overflowed are refused later
        return _Step(elements, positions @ step.cell if "crystal" in card else positions * unit, step.cell)


def _atoms(lines: Lines, row: re.Pattern[str], count: int) -> tuple[list[int], np.ndarray]:
    rows = _rows(lines, row, count)
    return [output_text.element(found[1]) for found in rows], np.array([numbers(found[2], 3) for found in rows])


def _rows(lines: Lines, row: re.Pattern[str], count: int) -> list[re.Match[str]]:
    rows = [lines.until(row)]
    while len(rows) < count:
        if not (found := row.match(lines.take())):
            raise ValueError("too few rows")
        rows.append(found)
    return rows


def _note_result(run: _Run, step: _Step, mark: str, lines: Lines) -> None:
    if mark == "stress" and step.stress is None:
        step.stress = -lines.table(3).ravel()[[0, 4, 8, 5, 2, 1]] * (_RYDBERG / _BOHR**3)
    elif step.forces is not None:  # a second SCF at the same positions, as a check of the magnetisation
        return
    elif mark == "energy":  # The last one counts: a hybrid functional prints one for each update of the exchange.
        step.energy = last_number(lines.complete()) * _RYDBERG
    elif mark == "accuracy" and step.energy is not None:
        # With scf_must_converge = .false. it claims convergence anyway. The margin covers the rounding of both.
        step.unconverged = numbers(lines.complete(), 1)[0] > 2 * run.threshold + 5e-9
    elif mark == "failed":
        step.unconverged = True
    elif mark == "forces":
        step.forces = np.array([numbers(row[1], 3) for row in _rows(lines, _FORCE, run.atoms)]) * (_RYDBERG / _BOHR)
    elif mark == "bands":
        step.has_bands = True


def _finished(step: _Step | None, lines: Lines) -> Iterator[RawFrame]:
    if step and (step.energy is not None or step.unconverged or step.has_bands):
        lines.whole = lines.number - 1
        yield output_text.step_frame(
            step.elements,
            step.positions,
            step.cell,
            unconverged=step.unconverged,
            energy=step.energy,
            free_energy=step.energy,
            forces=step.forces,
            stress=step.stress,
        )


FORMAT = FileFormat(
    "Quantum ESPRESSO output",
    lambda head: re.search(r"^ *Program PWSCF", head.text, re.MULTILINE),
    lambda path, settings: output_text.at_least_one(_frames(path), _NO_STEP),
    order=output_text.AFTER_XYZ,
)
