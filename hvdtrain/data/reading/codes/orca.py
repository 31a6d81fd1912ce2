"""ORCA's main output. The energy is the final single-point energy, with correlation and dispersion."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers
from ase.units import Bohr, Hartree

from hvdtrain.data.reading import opening
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, lines_of, numbers

_BANNER = r"\* O   R   C   A \*"
_MARKS = re.compile(
    rf"(?P<start>{_BANNER})|(?P<end>\*+ORCA TERMINATED NORMALLY)|(?P<input>\| *\d+>)"
    r"|(?P<atoms>CARTESIAN COORDINATES \(ANGSTROEM\))|(?P<nuclei>NO LB +ZA +FRAG)"
    r"|(?P<charge>Total Charge +Charge +\.\.)|(?P<multiplicity>Multiplicity +Mult +\.\.)"
    r"|(?P<method>(?:Density Functional|Ab initio Hamiltonian) +Method +\.\.)"
    r"|(?P<functional>(?:Exchange Functional|Correlation Functional|Fraction HF Exchange) +\w+ +\.\.)"
    r"|(?P<basis>Basis Dimension +Dim +\.\.)|(?P<dispersion>Dispersion correction +-?\d)"
    r"|(?P<correlation>(?:RI-)?MP2 (?:TOTAL|CORRELATION) ENERGY|E\(CCSD(?:\(T\))?\))"
    r"|(?P<failed>[* ]*SCF NOT CONVERGED AFTER|The wavefunction IS NOT YET CONVERGED)"
    r"|(?P<converged>[* ]*SCF CONVERGED AFTER)|(?P<excited>DE\(CIS\) *=)|(?P<energy>FINAL SINGLE POINT ENERGY)"
    r"|(?P<gradient>CARTESIAN GRADIENT|The cartesian numerical gradient)|(?P<mp2>The final MP2 gradient)"
)
_EXTERNAL = re.compile(r"\befield +[-+0., ]*[1-9]|% *pointcharges|\bqmmm\b|\bqm/(?:xtb|qm2)", re.IGNORECASE)
_ATOM = re.compile(r" *([^\s\d.]\S*)((?: +-?\d+\.\d+){3})\s*$")
_NUCLEUS = re.compile(r" *\d+ +\S+ +(-?\d+\.\d+)")
_GRADIENT = re.compile(r" *\d+(?: +[A-Za-z]+)? *:(.*)")
_EXCITED = Finding(Kind.OTHER_SURFACE, "are in an excited state, so their labels are left out")
_OTHER_LEVEL = Finding(
    Kind.OTHER_SURFACE,
    "are at another level of theory than the first job of their file, so their labels are left out; to use them, put "
    "each job's output in a file of its own",
)
_DISPERSION_IN_DOUBT = Finding(
    Kind.UNUSABLE_LABEL,
    "have only the gradient of ORCA's MP2 module, which need not include their dispersion correction, so their forces "
    "are left out; write the forces of the .engrad file as extended XYZ",
    ("forces",),
)


@dataclass
class _Run:
    step: Step | None = None
    charge: float | None = None
    multiplicity: float | None = None
    method: dict[str, str] = field(default_factory=dict)  # a relaxation prints it only for its first step
    basis_size: str = ""
    corrections: set[str] = field(default_factory=set)  # what the step adds to its SCF energy
    only_mp2_gradient: bool = False
    ended: bool = False

    @property
    def stops_inside_step(self) -> bool:
        return not self.ended and self.step is not None and self.step.awaits_forces


@dataclass
class _Levels:
    """The level of theory of a file's first step. The size of a basis can be compared only for the same atoms."""

    first: tuple | None = None
    basis_sizes: dict[tuple[int, ...], str] = field(default_factory=dict)

    def differs(self, run: _Run, step: Step) -> bool:
        level = (dict(run.method), set(run.corrections))
        self.first = self.first or level
        if level != self.first:
            return True
        return self.basis_sizes.setdefault(tuple(sorted(step.elements)), run.basis_size) != run.basis_size


def _frames(path: Path) -> Iterator[RawFrame]:
    with lines_of(path, "ORCA") as lines:
        run, levels = _Run(), _Levels()
        for mark, line in lines.marks(_MARKS):
            if mark == "start":
                yield from _finished(run, levels, lines)
                run = _Run()
            elif mark == "end":
                run.ended = True
            elif mark == "input":
                if match := _EXTERNAL.search(line.partition("#")[0]):
                    raise steps.not_atoms_alone(f"an external field or external charges ({match[0].split()[0]})")
            elif mark == "atoms":
                yield from _finished(run, levels, lines)
                run.step, run.corrections, run.only_mp2_gradient = _read_atoms(lines), set(), False
            elif mark in ("charge", "multiplicity", "method", "functional", "basis", "nuclei"):
                _note_setting(run, mark, lines)
            elif run.step and mark in ("energy", "converged", "failed") and run.step.energy is not None:
                # MD and reaction paths go on without printing their positions here.
                if mark == "energy":
                    run.step.findings.append(steps.LATER_CYCLES_UNREAD)
                    yield from _finished(run, levels, lines)
                    run.step = None
            elif run.step:
                _note_result(run, run.step, mark, lines)
        if run.stops_inside_step:
            raise lines.cut_short()
        yield from _finished(run, levels, lines)


def _finished(run: _Run, levels: _Levels, lines: Lines) -> Iterator[RawFrame]:
    step = run.step
    if step is None or (step.energy is None and not step.unconverged):
        return
    step.charge, step.multiplicity = run.charge, run.multiplicity
    if not step.unconverged and _EXCITED not in step.findings and levels.differs(run, step):
        step.findings.append(_OTHER_LEVEL)
    if run.only_mp2_gradient and "Dispersion correction" in run.corrections:
        step.findings.append(_DISPERSION_IN_DOUBT)
    yield from steps.finished(step, lines)


def _read_atoms(lines: Lines) -> Step:
    rows = lines.rows(_ATOM)
    for row in rows:
        if row[1] not in atomic_numbers or row[1] == "X":
            raise steps.not_atoms_alone(f"a ghost atom, a dummy atom or an external charge ({row[1]!r:.20})")
    return Step([atomic_numbers[row[1]] for row in rows], np.array([numbers(row[2], 3) for row in rows]), None)


def _note_setting(run: _Run, mark: str, lines: Lines) -> None:
    name, _, value = lines.complete().partition("..")
    value = value.strip(". \n")
    if mark == "charge":
        run.charge = float(value)
    elif mark == "multiplicity":
        run.multiplicity = float(value)
    elif mark == "basis":
        run.basis_size = value
    elif mark == "method":
        run.method = {"method": value}
    elif mark == "functional":
        run.method[name.strip()] = value
    elif not all(float(row[1]) for row in lines.rows(_NUCLEUS)):
        raise steps.not_atoms_alone("ghost atoms, as in a counterpoise correction")


def _note_result(run: _Run, step: Step, mark: str, lines: Lines) -> None:
    if mark in ("converged", "failed"):  # ORCA may try another solver after a failure
        step.unconverged = mark == "failed"
    elif mark == "excited":
        step.findings = [_EXCITED]
    elif mark in ("dispersion", "correlation"):
        run.corrections.add(re.split(r"  |:| \.\.| -", lines.line.strip())[0])
    elif mark == "energy":
        step.energy = numbers(lines.complete(), 1)[0] * Hartree
        if "not fully converged" in lines.line:
            step.unconverged = True
    elif step.forces is None or run.only_mp2_gradient:
        rows = lines.rows(_GRADIENT)
        gradient = np.array([numbers(row[1], 3) for row in rows]).reshape(len(step.elements), 3)
        step.forces = -gradient * (Hartree / Bohr)
        run.only_mp2_gradient = mark == "mp2"


def _repeats(path: Path) -> list[Path]:
    """Return the XYZ files in which ORCA writes the positions of a relaxation once more, without forces."""
    repeats = []
    for file in (path.with_name(f"{path.stem}.xyz"), path.with_name(f"{path.stem}_trj.xyz")):
        with suppress(*opening.READ_ERRORS):
            if b"Coordinates from ORCA-job" in opening.head(file):
                repeats.append(file)
    return repeats


FORMAT = FileFormat(
    "ORCA output",
    lambda head: re.search(rf"^ *{_BANNER}", head.text, re.MULTILINE),
    lambda path, settings: steps.at_least_one(_frames(path), steps.NO_STEP),
    order=steps.AFTER_XYZ,
    supersedes=_repeats,
)
