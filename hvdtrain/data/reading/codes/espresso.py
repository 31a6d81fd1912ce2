"""The output of Quantum ESPRESSO's pw.x. Its total energy includes the smearing's -TS, as the forces do."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import create_units

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.species import element_named, identify_element
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, atom_count, last_number, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_UNITS = create_units("2006")  # as in ASE's reader, so that a file and its conversion by ASE give the same numbers
_RYDBERG = _UNITS["Ry"]
_BOHR = _UNITS["Bohr"]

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
    "pulled": steps.applied("external forces (ATOMIC_FORCES)"),
    "field": steps.applied("an external electric field (tefield or lelfield)"),
    "gate": steps.applied("the external field of a charged plate (gate)"),
    "potentiostat": steps.applied("an external electrode potential (lgcscf or lfcp)"),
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
class _Step(Step):
    """A step of pw.x, which always has a cell."""

    cell: np.ndarray
    has_bands: bool = False  # a calculation of bands gives a structure without labels
    restarted: bool = False


@dataclass
class _Run:
    """What one run of pw.x has printed so far. Lengths are in Å."""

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
    with lines_of(path, "pw.x") as lines:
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
        if run.step and run.step.awaits_forces and not run.ended:
            raise lines.cut_short()
        yield from _finished(run, lines)


def _note_influence(run: _Run, mark: str, lines: Lines) -> None:
    """Note a line that shows whether something outside the atoms acts on them."""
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
    """Recognise external forces in MD, which lists no terms of the energy, by a steady net force.

    pw.x removes the net force before it adds the external ones.
    """
    before = run.last_forces
    run.last_forces = forces
    if not run.is_dynamics or before is None or not np.isfinite([before, forces]).all():
        return
    net_force = forces.sum(axis=0)
    is_steady = np.allclose(net_force, before.sum(axis=0), rtol=0, atol=_SMALLEST_PULL / 10)
    if is_steady and np.abs(net_force).max() > _SMALLEST_PULL and not np.array_equal(forces, before):
        run.findings["pulled"] = _FINDINGS["pulled"]


def _note_summary(run: _Run, mark: str, lines: Lines) -> None:
    """Note a line of the summary that precedes the first SCF cycle. Its table of sites begins the first step."""
    if mark == "atoms":
        run.atoms = atom_count(lines.complete().partition("=")[2].split()[0])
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
            run.species[name] = identify_element(name, numbers(mass, 1)[0], potential, cure)


def _elements(run: _Run, names: list[str]) -> list[int]:
    if run.old_rules:
        return [element_named(name) for name in names]
    for name in dict.fromkeys(names):
        if name not in run.species:
            cure = "Use the whole output, which has a table of the atomic species."
            run.species[name] = identify_element(name, None, "", cure)
    return [run.species[name] for name in names]


def _moved(run: _Run, step: _Step, mark: str, lines: Lines) -> _Step:
    """Return the step that a card of a new cell or of new positions begins."""
    card = lines.complete().lower()
    unit = _card_unit(run, card)
    if mark == "cell":
        vectors = lines.table(3)
        if "=" in card:  # as in CELL_PARAMETERS (alat= 10.2)
            unit = last_number(card) * _BOHR
        return _Step(step.elements, step.positions, vectors * unit)
    names, positions = _atoms(run, lines, _POSITION)
    elements = _elements(run, names)
    with np.errstate(invalid="ignore"):  # positions that overflowed are refused later
        positions = positions @ step.cell if "crystal" in card else positions * unit
    return _Step(elements, positions, step.cell)


def _card_unit(run: _Run, card: str) -> float:
    if "bohr" in card:
        return _BOHR
    if "angstrom" in card:
        return 1.0
    return run.alat


def _atoms(run: _Run, lines: Lines, row: re.Pattern[str]) -> tuple[list[str], np.ndarray]:
    """Return the species' names and the coordinates in the table of atoms that comes next."""
    rows = _rows(run, lines, row)
    return [match[1] for match in rows], np.array([numbers(match[2], 3) for match in rows])


def _rows(run: _Run, lines: Lines, row: re.Pattern[str]) -> list[re.Match[str]]:
    """Return the matches of a table that must have one row for each atom."""
    rows = [lines.until(row)]
    while len(rows) < run.atoms:
        match = row.match(lines.take())
        if not match:
            raise ValueError("too few rows")
        rows.append(match)
    further_row = _POSITION_ROW if row is _POSITION else row  # a sentence may follow the positions
    if further_row.match(lines.peek()) and not run.old_rules:
        raise FrameError(
            f"its header counts {run.atoms:,} atoms, but a table of them goes on in line {lines.number:,}. Copy the "
            "file again, or leave it out."
        )
    return rows


def _note_result(run: _Run, step: _Step, mark: str, lines: Lines) -> None:
    """Note a line with a result of the current step."""
    if mark == "stress" and step.stress is None:
        step.stress = -steps.voigt(lines.table(3)) * (_RYDBERG / _BOHR**3)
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
    """Yield the frame of the run's current step, if anything was computed for it."""
    step = run.step
    if step is None or (step.energy is None and not step.unconverged and not step.has_bands):
        return
    lines.last_complete_frame = lines.number - 1
    step.charge = run.charge
    step.other_energies = {"free_energy": step.energy}
    step.findings = list(run.findings.values())
    if step.restarted:
        step.findings.append(_RESTARTED)
    yield step.frame()


FORMAT = FileFormat(
    "Quantum ESPRESSO output",
    lambda head: re.search(r"^ *Program PWSCF", head.text, re.MULTILINE),
    lambda path, settings: steps.checked(_frames(path, settings), settings, _NO_STEP),
    order=steps.AFTER_XYZ,
)
