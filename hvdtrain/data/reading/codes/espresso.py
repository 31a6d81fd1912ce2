"""The output of Quantum ESPRESSO's pw.x. Its total energy includes the smearing's -TS, as the forces do."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import create_units

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import species as output_species
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text import lines as output_text
from hvdtrain.data.reading.text.lines import Lines, last_number, numbers
from hvdtrain.runtime.errors import FrameError

_UNITS = create_units("2006")  # as in ASE's reader, so that a file and its conversion by ASE give the same numbers
_RYDBERG, _BOHR = _UNITS["Ry"], _UNITS["Bohr"]

_MARKS = re.compile(
    r"(?P<start>Program PWSCF)|(?P<end>JOB DONE)|(?P<atoms>number of atoms/cell)|(?P<alat>celldm\(1\))"
    r"|(?P<threshold>(scf )?convergence threshold +=)|(?P<axes>crystal axes:)|(?P<sites>site n\..*\(alat units\))"
    r"|(?P<cell>CELL_PARAMETERS)|(?P<positions>ATOMIC_POSITIONS)|(?P<energy>!+ +total energy)"
    r"|(?P<accuracy>estimated scf accuracy)|(?P<failed>convergence NOT achieved)|(?P<forces>Forces acting on atoms)"
    r"|(?P<stress>total +stress)|(?P<bands>End of band structure calculation)"
    r"|(?P<electrons>number of electrons +=)|(?P<species>atomic species +valence +mass)"
    r"|(?P<restart>Atomic positions from file used)|(?P<dynamics>Entering Dynamics|Molecular Dynamics Calculation)"
    r"|(?P<pulled>External forces energy|Energy of the external Forces)"
    r"|(?P<field>E field amplitude|Using Berry phase electric field)|(?P<gate>(gate|monopole) field correction)"
    r"|(?P<dipole>Computed dipole along)|(?P<sawtooth>electric field correction)"
    r"|(?P<potentiostat>!? *total charge of GC-SCF|pot\.stat\. contrib\.)|(?P<moments>constraint energy \(Ryd\))"
)
_FINDINGS = {
    "pulled": output_text.applied("external forces (ATOMIC_FORCES)"),
    "field": output_text.applied("an external electric field (tefield or lelfield)"),
    "gate": output_text.applied("the external field of a charged plate (gate)"),
    "potentiostat": output_text.applied("an external electrode potential (lgcscf or lfcp)"),
    "moments": Finding(Kind.OTHER_SURFACE, "have constrained magnetic moments, so they are left out"),
}
_RESTARTED = Finding(
    Kind.OTHER_SURFACE,
    "start a restarted run, whose positions pw.x took from a file and did not print, so they are left out",
)
_SMALLEST_PULL = 1e-3  # eV/Å
_SPECIES = re.compile(r" *(\S+) +(\d+\.\d+) +(\d+\.\d+|\*+) +([A-Za-z]{0,2}) *\(")
_SITE = re.compile(r" *\d+ +(\S+) +tau\(.*?= *\((.*)")
_POSITION = re.compile(r" *([A-Za-z]\S*)( .*)")
_POSITION_ROW = re.compile(r" *[A-Za-z]\S*( +-?\d*\.\d+){3}")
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
    restarted: bool = False


@dataclass
class _Run:
    old_rules: bool
    atoms: int = 0
    alat: float = math.nan
    threshold: float = math.inf
    cell: np.ndarray = field(default_factory=lambda: np.full((3, 3), math.nan))
    step: _Step | None = None
    ended: bool = False
    electrons: float | None = None
    species: dict[str, int] = field(default_factory=dict)  # the element of each name
    valences: dict[str, float] = field(default_factory=dict)
    charge: float | None = None
    findings: dict[str, Finding] = field(default_factory=dict)  # by mark
    corrects_dipole: bool = False
    is_dynamics: bool = False
    last_forces: np.ndarray | None = None


def _frames(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    with output_text.lines_of(path, "pw.x") as lines:
        run = _Run(settings.old_rules)
        for mark, _ in lines.marks(_MARKS):
            if mark == "start":
                yield from _finished(run, lines)
                run = _Run(settings.old_rules)
            elif mark in _FINDINGS or mark in ("dipole", "sawtooth", "dynamics"):
                _note_influence(run, mark, lines)
            elif mark == "end":
                run.ended = True
            elif run.step is None:  # The summary before the last SCF of a vc-relax only repeats the final structure.
                _note_summary(run, mark, lines)
            elif mark in ("cell", "positions"):
                yield from _finished(run, lines)
                run.step = _moved(run, run.step, mark, lines)
            else:
                _note_result(run, run.step, mark, lines)
        if (step := run.step) and not (run.ended or step.unconverged or step.energy is None) and step.forces is None:
            raise lines.cut_short()
        yield from _finished(run, lines)


def _note_influence(run: _Run, mark: str, lines: Lines) -> None:
    if mark == "dipole":
        run.corrects_dipole = True
    elif mark == "dynamics":
        run.is_dynamics = True
    elif mark == "sawtooth":  # which also serves to cancel a slab's own dipole
        if not run.corrects_dipole and last_number(lines.complete()):
            run.findings["field"] = _FINDINGS["field"]
    else:
        run.findings[mark] = _FINDINGS[mark]


def _note_net_force(run: _Run, forces: np.ndarray) -> None:
    """MD lists no terms of the energy. But pw.x removes the net force before it adds the external ones."""
    before, run.last_forces = run.last_forces, forces
    if not run.is_dynamics or before is None or not np.isfinite([before, forces]).all():
        return
    net_force = forces.sum(axis=0)
    is_steady = np.allclose(net_force, before.sum(axis=0), rtol=0, atol=_SMALLEST_PULL / 10)
    if is_steady and np.abs(net_force).max() > _SMALLEST_PULL and not np.array_equal(forces, before):
        run.findings["pulled"] = _FINDINGS["pulled"]


def _note_summary(run: _Run, mark: str, lines: Lines) -> None:
    if mark == "atoms":
        run.atoms = output_text.atom_count(lines.complete().partition("=")[2].split()[0])
    elif mark == "alat":
        run.alat = numbers(lines.complete(), 1)[0] * _BOHR
    elif mark == "threshold":
        run.threshold = last_number(lines.complete())
    elif mark == "axes":
        run.cell = lines.table(3) * run.alat
    elif mark == "electrons":
        run.electrons = numbers(lines.complete(), 1)[0]
    elif mark == "species":
        _note_species(run, lines)
    elif mark == "sites":
        names, positions = _atoms(run, lines, _SITE)
        run.step = _Step(_elements(run, names), positions * run.alat, run.cell)
        if run.electrons is not None and run.valences.keys() >= set(names):
            run.charge = round(sum(run.valences[name] for name in names) - run.electrons, 2)


def _note_species(run: _Run, lines: Lines) -> None:
    while row := _SPECIES.match(lines.peek()):
        lines.take()
        name, valence, mass, potential = row.groups()
        run.valences[name] = float(valence)
        if not run.old_rules:
            cure = "Repeat the run with the right pseudopotential or, if the mass is wrong, correct it in this file."
            run.species[name] = output_species.identify(name, numbers(mass, 1)[0], potential, cure)


def _elements(run: _Run, names: list[str]) -> list[int]:
    if run.old_rules:
        return [output_text.element(name) for name in names]
    for name in dict.fromkeys(names):
        if name not in run.species:
            cure = "Use the whole output, which has a table of the atomic species."
            run.species[name] = output_species.identify(name, None, "", cure)
    return [run.species[name] for name in names]


def _moved(run: _Run, step: _Step, mark: str, lines: Lines) -> _Step:
    card = lines.complete().lower()
    unit = _BOHR if "bohr" in card else 1.0 if "angstrom" in card else run.alat
    if mark == "cell":
        return _Step(
            step.elements, step.positions, lines.table(3) * (last_number(card) * _BOHR if "=" in card else unit)
        )
    names, positions = _atoms(run, lines, _POSITION)
    elements = _elements(run, names)
    with np.errstate(invalid="ignore"):  # positions that overflowed are refused later
        return _Step(elements, positions @ step.cell if "crystal" in card else positions * unit, step.cell)


def _atoms(run: _Run, lines: Lines, row: re.Pattern[str]) -> tuple[list[str], np.ndarray]:
    rows = _rows(run, lines, row)
    return [found[1] for found in rows], np.array([numbers(found[2], 3) for found in rows])


def _rows(run: _Run, lines: Lines, row: re.Pattern[str]) -> list[re.Match[str]]:
    rows = [lines.until(row)]
    while len(rows) < run.atoms:
        if not (found := row.match(lines.take())):
            raise ValueError("too few rows")
        rows.append(found)
    further_row = _POSITION_ROW if row is _POSITION else row  # a sentence may follow the positions
    if further_row.match(lines.peek()) and not run.old_rules:
        raise FrameError(
            f"its header counts {run.atoms:,} atoms, but a table of them goes on in line {lines.number:,}. Copy the "
            "file again, or leave it out."
        )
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
        step.forces = np.array([numbers(row[1], 3) for row in _rows(run, lines, _FORCE)]) * (_RYDBERG / _BOHR)
        _note_net_force(run, step.forces)
    elif mark == "restart":  # Said after the summary, it means that the summary has the input's positions.
        step.restarted = True
    elif mark == "bands":
        step.has_bands = True


def _finished(run: _Run, lines: Lines) -> Iterator[RawFrame]:
    step = run.step
    if step and (step.energy is not None or step.unconverged or step.has_bands):
        lines.whole = lines.number - 1
        findings = list(run.findings.values())
        if step.restarted:
            findings.append(_RESTARTED)
        yield output_text.step_frame(
            step.elements,
            step.positions,
            step.cell,
            unconverged=step.unconverged,
            findings=findings,
            energy=step.energy,
            free_energy=step.energy,
            forces=step.forces,
            stress=step.stress,
            total_charge=run.charge,
        )


FORMAT = FileFormat(
    "Quantum ESPRESSO output",
    lambda head: re.search(r"^ *Program PWSCF", head.text, re.MULTILINE),
    lambda path, settings: output_text.checked(_frames(path, settings), settings, _NO_STEP),
    order=output_text.AFTER_XYZ,
)
