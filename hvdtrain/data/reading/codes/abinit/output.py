"""ABINIT's main output. Its total energy includes the smearing's -TS and any dispersion, as the forces do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import Bohr, Hartree

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.abinit import variables
from hvdtrain.data.reading.codes.abinit.variables import DataSet, Echo
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, last_number, lines_of, numbers

_BANNER = r"\.Version \S+ of ABINIT"
_MARKS = re.compile(
    rf"(?P<start>{_BANNER})|(?P<echo>-outvars: echo values of preprocessed input)|(?P<set>== DATASET +\d)"
    r"|(?P<end>(?:== )?END DATASET)|(?P<axes>R\(1\)=)|(?P<failed>nstep= *\d+ was not enough SCF cycles)"
    r"|(?P<stress>Cartesian components of stress tensor \(hartree)"
    # A step of a relaxation or of MD
    r"|(?P<xcart>Cartesian coordinates \(xcart\) \[bohr)|(?P<fcart>Cartesian forces \(fcart\) \[Ha/bohr)"
    r"|(?P<rprimd>Real space primitive translations \(rprimd\) \[bohr)|(?P<etotal>Total energy \(etotal\) \[Ha\])"
    # The summary of a data set
    r"|(?P<summary>-+iterations are completed)|(?P<positions>cartesian coordinates \(angstrom\) at end)"
    r"|(?P<forces>cartesian forces \(eV/Angstrom\) at end)|(?P<hartree>>+ *Etotal *=|total_energy +:)"
    r"|(?P<electronvolt>total_energy_eV *:)"
)
_BARE_EXPONENT = re.compile(r"(?<=\d)(?=[-+]\d{3}(?![\d.]))")  # Fortran drops the E of 1.0E-100


@dataclass
class _Run:
    echo: Echo = field(default_factory=dict)
    number: str = ""  # of the data set
    settings: DataSet | None = None
    step: Step | None = None
    has_moved: bool = False  # the data set has printed steps, so its summary only repeats the last
    in_summary: bool = False
    skips_set: bool = False


def _frames(path: Path) -> Iterator[RawFrame]:
    with lines_of(path, "ABINIT") as lines:
        run = _Run()
        for mark, line in lines.marks(_MARKS):
            if mark in ("start", "set", "end"):
                yield from _finished(run, lines)
                run = _Run(echo={} if mark == "start" else run.echo, skips_set=mark == "end")
                if mark == "set":
                    run.number = line.split()[2]
            elif mark == "echo":
                run.echo = variables.read_echo(lines)
            else:
                step = _current_step(run)
                if step:
                    yield from _note(run, step, mark, lines)
        if run.in_summary and run.step and (run.step.energy is None or run.step.awaits_forces):
            raise lines.cut_short()
        yield from _finished(run, lines)


def _current_step(run: _Run) -> Step | None:
    if run.step is None and not run.skips_set:
        run.settings = variables.data_set(run.echo, run.number)
        if run.settings is None:
            run.skips_set = True
        else:
            run.step = _new_step(run.settings, run.settings.cell * Bohr)
    return run.step


def _new_step(settings: DataSet, cell: np.ndarray | None) -> Step:
    """Return a step whose positions are yet to be read."""
    findings = [steps.CONSTRAINED_FORCES] if settings.constrains_forces else []
    return Step(
        settings.elements,
        np.empty((0, 3)),
        cell,
        charge=settings.charge,
        multiplicity=settings.multiplicity,
        findings=findings,
    )


def _finished(run: _Run, lines: Lines) -> Iterator[RawFrame]:
    step = run.step
    if step is None or run.settings is None or step.energy is None or not len(step.positions):
        return
    # What was not computed is printed all the same, as zeros or nines.
    if not run.settings.has_forces:
        step.forces = None
    if not run.settings.has_stress:
        step.stress = None
    yield from steps.finished(step, lines)


def _note(run: _Run, step: Step, mark: str, lines: Lines) -> Iterator[RawFrame]:
    atoms = len(step.elements)
    if mark == "summary":
        run.in_summary = True
        if run.has_moved:
            run.step, run.skips_set = None, True
    elif mark == "axes":
        step.cell = np.array([numbers(lines.complete(), 3), *lines.table(2)]) * Bohr
    elif mark == "rprimd":
        step.cell = _table(lines, 3) * Bohr
    elif mark == "failed":
        step.unconverged = True
    elif mark == "stress":
        diagonal, shear = _table(lines, 3, columns=2).T
        step.stress = np.concatenate([diagonal, shear]) * (Hartree / Bohr**3)
    elif mark == "xcart":
        step.positions = _table(lines, atoms) * Bohr
    elif mark == "positions":
        step.positions = _table(lines, atoms)
    elif mark == "fcart":
        step.forces = _table(lines, atoms) * (Hartree / Bohr)
    elif mark == "forces":
        step.forces = _table(lines, atoms)
    elif mark == "hartree":
        step.energy = last_number(lines.complete()) * Hartree
    elif mark == "electronvolt" and step.energy is None:
        step.energy = last_number(lines.complete())
    elif mark == "etotal" and run.settings:
        step.energy = last_number(lines.complete()) * Hartree
        yield from _finished(run, lines)
        lines.last_complete_frame = lines.number
        run.step, run.has_moved = _new_step(run.settings, step.cell), True


def _table(lines: Lines, rows: int, columns: int = 3) -> np.ndarray:
    return np.array([numbers(_BARE_EXPONENT.sub("E", lines.take()), columns) for _ in range(rows)])


def _is_main_output(head: Head) -> bool:
    # The log has the same banner. It repeats some of the steps, and leaves others out.
    return bool(re.search(rf"^ *{_BANNER}", head.text, re.MULTILINE)) and "Build Information" not in head.text


FORMAT = FileFormat(
    "ABINIT output",
    _is_main_output,
    lambda path, settings: steps.at_least_one(_frames(path), steps.NO_STEP),
    order=steps.AFTER_XYZ,
    file_names=r"\.abo$",
)
