"""The evaluations of energy and forces in CP2K's output, in the layouts from before version 8 to 2025 and later."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from ase.geometry import cellpar_to_cell
from ase.units import Bohr, Hartree

from hvdtrain.config.units import unit_factor
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, numbers
from hvdtrain.runtime.errors import FrameError

BANNER = re.compile(r"^ *(CP2K\| version string|[* ]+PROGRAM STARTED AT)", re.MULTILINE)
SINGLE_POINTS = ("ENERGY", "ENERGY_FORCE", "WAVEFUNCTION_OPTIMIZATION", "WFN_OPT", "")

_MARKS = re.compile(
    r"(?P<start>[* ]+PROGRAM STARTED AT)|(?P<end>[* ]+PROGRAM ENDED AT)|(?P<run_type>GLOBAL\| Run type)"
    r"|(?P<vector>CELL\| Vector a)|(?P<angle>CELL\| Angle)|(?P<periodicity>(CELL|POISSON)\| Periodicity)"
    r"|(?P<charge>DFT\| Charge)|(?P<multiplicity>DFT\| Multiplicity)|(?P<ensemble>MD(_PAR)?\| Ensemble [Tt]ype)"
    r"|(?P<positions>MODULE QUICKSTEP: +ATOMIC COORDINATES IN)"
    r"|(?P<converged>[* ]*SCF run converged|outer SCF loop converged)"
    r"|(?P<failed>\*.*SCF run NOT converged|outer SCF loop FAILED|Leaving inner SCF loop)"
    r"|(?P<energy>ENERGY\| Total FORCE_EVAL)|(?P<forces>ATOMIC FORCES in|FORCES\| Atomic forces)"
    r"|(?P<stress>(NUMERICAL )?STRESS TENSOR \[|STRESS\| (Analytical|Numerical) stress tensor)"
    r"|(?P<step>MD\| Step number|STEP NUMBER +=)|(?P<lengths>MD\| Cell lengths \[bohr|CELL LNTHS\[bohr)"
    r"|(?P<restraints>(DOF\| )?Number of [Ii]nt(ra|er)molecular restraints:? +[1-9])|(?P<bias>METADYN\|)"
    r"|(?P<field>Electric field interaction energy:)|(?P<embedded>QM/MM Electrostatic energy:)"
    r"|(?P<constrained>CDFT SCF iter|Mulliken restraint energy:)"
)
_FINDINGS = {
    "restraints": Finding(Kind.OTHER_SURFACE, "have restraints in their energy and forces, so they are left out"),
    "bias": Finding(Kind.OTHER_SURFACE, "have the bias of metadynamics in their labels, so they are left out"),
    "field": steps.applied("an external electric field"),
    "embedded": steps.applied("the external charges of QM/MM"),
    "constrained": Finding(Kind.OTHER_SURFACE, "have constrained charges or spins, so they are left out"),
}
_GHOSTS = Finding(Kind.OTHER_SURFACE, "have ghost atoms, which only lend their basis, so they are left out")
_FIXED_ATOMS = Finding(
    Kind.OTHER_SURFACE,
    "have forces of exactly zero, which CP2K writes for fixed atoms in place of the true ones, so their forces are "
    "left out",
    ("forces",),
)
_ROUNDING = 1e-8 * Hartree / Bohr  # of the forces with the fewest decimals
_ATOM = re.compile(r" *\d+ +\d+ +[A-Za-z]\S* +(\d+)([ -].*)")
_FORCE = re.compile(r" *(?:FORCES\| +\d+|\d+ +\d+ +[A-Za-z]\S*)([ -].*)")
_STRESS = re.compile(r" *(?:STRESS\| +)?[XYZxyz]( +[-\d*N].*)")
_UNIT = re.compile(r"[\[(]([^\s\])]+)[\])]")
_FIXED_CELL = re.compile(r"NVE|NVT|LANGEVIN|ISOKIN|REFTRAJ|$")


@dataclass
class Evaluation:
    """One evaluation of the energy and the forces, in eV and Å. What the output does not say of it is None."""

    elements: list[int] | None = None
    positions: np.ndarray | None = None
    cell: np.ndarray | None = None
    pbc: tuple[bool, ...] | None = None
    charge: int | None = None
    multiplicity: int | None = None
    step: int | None = None
    unconverged: bool = False
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    findings: tuple[Finding, ...] = ()

    def frame(self, findings: list[Finding]) -> RawFrame:
        """Return the frame, with these further findings, of an evaluation whose geometry is known."""
        assert self.elements is not None and self.positions is not None and self.cell is not None
        step = Step(
            self.elements,
            self.positions,
            self.cell,
            energy=self.energy,
            forces=self.forces,
            stress=self.stress,
            charge=self.charge,
            multiplicity=self.multiplicity,
            unconverged=self.unconverged,
            findings=[*findings, *self.findings],
            pbc=self.pbc,
        )
        if self.forces is not None and _has_fixed_atoms(self.forces):
            step.findings.append(_FIXED_ATOMS)
        return step.frame()


def _has_fixed_atoms(forces: np.ndarray) -> bool:
    """Return whether whole atoms, or some of their coordinates, have had their forces set to zero."""
    if not np.isfinite(forces).all():
        return False
    moved = forces.any(axis=1)
    if moved.any() and not moved.all():
        return True
    # Symmetry also makes components vanish, as in a flat molecule, but then their sum over the atoms vanishes too.
    has_zero = (forces == 0).any(axis=0)
    unbalanced = np.abs(forces.sum(axis=0)) > _ROUNDING * len(forces)
    return bool((has_zero & unbalanced).any())


@dataclass
class _Run:
    """What one run of CP2K has printed so far."""

    run_type: str = ""
    ensemble: str = ""
    cell: np.ndarray | None = None  # the last one printed in full
    parameters: list[float] = field(default_factory=list)  # its lengths and angles, if they have more digits
    coming: Evaluation = field(default_factory=Evaluation)  # what is printed before the energy
    last: Evaluation | None = None
    ended: bool = False


def evaluations(lines: Lines) -> Iterator[Evaluation]:
    """Yield the evaluations of all runs in an output."""
    run = _Run()
    for mark, line in lines.marks(_MARKS):
        if mark == "start":
            yield from _rest(run, lines)
            run = _Run()
        elif mark == "energy":
            if run.run_type not in SINGLE_POINTS:  # whose last energy counts, after those of finite differences
                yield from _finished(run.last, lines)
            _note_energy(run, lines.complete())
        elif mark in ("forces", "stress", "step", "lengths"):
            if run.last:
                _note_result(run, run.last, mark, lines)
        elif line.endswith("\n"):
            _note_setting(run, mark, lines)
    if run.run_type == "ENERGY_FORCE" and run.last and run.last.forces is None and not run.ended:
        raise lines.cut_short()
    yield from _rest(run, lines)


def _finished(evaluation: Evaluation | None, lines: Lines) -> Iterator[Evaluation]:
    if evaluation:
        lines.last_complete_frame = lines.number - 1
        yield evaluation


def _rest(run: _Run, lines: Lines) -> Iterator[Evaluation]:
    """Yield the last evaluation of a run that has come to its end."""
    if run.last:
        yield from _finished(run.last, lines)
    elif run.coming.unconverged:  # Since version 2024 a failed SCF aborts the run, before any energy.
        yield from _finished(run.coming, lines)


def _note_energy(run: _Run, line: str) -> None:
    """Make the coming evaluation the last, and forget what of its geometry will not hold for the next."""
    after_unit = re.split(r"[\])]", line)[-1]
    energy = numbers(after_unit, 1)[0] * _factor(line, "energy")
    run.last = replace(run.coming, energy=energy)
    run.coming.unconverged = False
    if run.run_type not in SINGLE_POINTS:
        run.coming.positions = None
        if run.run_type == "CELL_OPT" or not _FIXED_CELL.match(run.ensemble):
            run.coming.cell = None


def _note_setting(run: _Run, mark: str, lines: Lines) -> None:
    """Note a line that is printed before the energy that it bears on."""
    coming = run.coming
    line = lines.line
    word = line.split()[-1]
    if mark == "end":
        run.ended = True
    elif mark in _FINDINGS:
        _note_finding(coming, _FINDINGS[mark])
    elif mark == "run_type":
        run.run_type = word
    elif mark == "ensemble":
        run.ensemble = word
    elif mark == "vector":
        rows = [line, lines.take(), lines.take()]
        table = np.array([numbers(row, 4) for row in rows]) * _factor(line, "length")
        run.cell = table[:, :3]
        decimals_of_length = len(word.partition(".")[2])
        run.parameters = table[:, 3].tolist() if decimals_of_length > 3 else []
        # A cell optimisation prints each cell after its evaluation.
        coming.cell = None if run.last and run.run_type == "CELL_OPT" else run.cell
    elif mark == "angle" and run.parameters and run.cell is not None:
        run.parameters += numbers(word, 1)
        if len(run.parameters) == 6 and coming.cell is not None:
            coming.cell = run.cell = _with_more_digits(run.cell, run.parameters)
    elif mark == "periodicity":
        coming.pbc = coming.pbc or tuple(axis in word for axis in "XYZ")
    elif mark in ("charge", "multiplicity"):
        setattr(coming, mark, int(word))
    elif mark in ("converged", "failed"):  # An inner loop may fail before the outer one converges.
        coming.unconverged = mark == "failed"
    elif mark == "positions":
        atoms = lines.rows(_ATOM)
        coming.elements = [int(atom[1]) for atom in atoms]
        coming.positions = np.array([numbers(atom[2], 3) for atom in atoms]) * _factor(f"[{word}]", "length")
        if any(numbers(atom[2])[3:4] == [0] for atom in atoms):  # the charge of the core
            _note_finding(coming, _GHOSTS)


def _note_finding(evaluation: Evaluation, finding: Finding) -> None:
    if finding not in evaluation.findings:
        evaluation.findings += (finding,)


def _with_more_digits(cell: np.ndarray, parameters: list[float]) -> np.ndarray:
    """Return the cell from its lengths and angles, which have six decimals, if that agrees with its three."""
    try:
        with np.errstate(invalid="ignore"):
            exact = cellpar_to_cell(parameters)
    except (AssertionError, ZeroDivisionError):  # no cell has these angles
        return cell
    return exact if np.abs(exact - cell).max() < 6e-4 else cell


def _note_result(run: _Run, last: Evaluation, mark: str, lines: Lines) -> None:
    """Note a line that is printed after the energy that it belongs to."""
    line = lines.complete()
    if mark == "forces":
        last.forces = np.array([numbers(row[1], 3) for row in lines.rows(_FORCE)]) * _factor(line, "forces")
        if last.elements and len(last.forces) != len(last.elements):
            raise FrameError(
                f"it has forces on {len(last.forces):,} atoms and coordinates of {len(last.elements):,}, so it is "
                "damaged or from a QM/MM run. Copy it again or leave it out."
            )
    elif mark == "stress":  # positive in compression, and without the kinetic part
        last.stress = -np.array([numbers(lines.until(_STRESS)[1], 3) for _ in range(3)]) * _factor(line, "stress")
    elif mark == "step":
        last.step = int(line.split()[-1])
    elif run.ensemble == "NPT_I" and run.cell is not None:  # which keeps the cell's shape
        last.cell = run.cell * (np.array(numbers(line, 3)) * Bohr / np.linalg.norm(run.cell, axis=1))[:, None]


def _factor(line: str, quantity: str) -> float:
    """Return the factor to eV and Å of the unit in the line's last brackets."""
    unit = _UNIT.findall(line)[-1]
    try:
        return unit_factor(quantity, unit)
    except ValueError:
        raise FrameError(
            f"it prints a result in {unit!r:.30}, which is not read. Run CP2K with its default units."
        ) from None
