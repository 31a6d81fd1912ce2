"""Gaussian's logs: every geometry with an energy, in every job of the file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from ase.units import Bohr, Hartree

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.gaussian import energies as gaussian_energies
from hvdtrain.data.reading.codes.gaussian.energies import Energies
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_MARKS = re.compile(
    r"(?P<job>Entering Gaussian System|Link1: +Proceeding|Normal termination|Error termination)|(?P<route>#)"
    r"|(?P<archive>1[\\|]1[\\|])|(?P<state>Charge = *-?\d+ +Multiplicity = *\d+)|(?P<basis>Standard basis:)"
    r"|(?P<input>(Input|Z-Matrix) orientation:)|(?P<standard>Standard orientation:)"
    r"|(?P<rotated>Forces in standard orientation)|(?P<forces>Center +Atomic +Forces \(Hartrees/Bohr\))"
    r"|(?P<not_met>>+ Convergence criterion not met)|(?P<failed>Convergence failure)|" + gaussian_energies.MARKS
)
_ATOM = re.compile(r" *\d+ +(-?\d+)( .*)")
_FORCE = re.compile(r" *(?:\d+ +)?(-?\d+)( +[-\d]*[.*].*| +NaN.*)")  # a lattice vector's row has no number
_WANTS_FORCES = re.compile(r"\b(force|f?opt|freq|irc|bomd|admp)")
_LATTICE_VECTOR = -2  # in place of an atomic number; dummy atoms have -1 and ghosts 0
_NO_STEP = (
    "it holds no geometry with an energy: the job was cut short or aborted, or printed too little (#T). Repeat it "
    "with #N or #P, or leave the file out."
)
_OTHER_LEVEL = Finding(
    Kind.OTHER_SURFACE,
    "come from another level of theory than the file's first job, so they are left out; to use them, "
    "put their job in a file of its own",
)
_EXCITED = Finding(Kind.OTHER_SURFACE, "are of an excited state, so they are left out")
_APPLIED = {
    re.compile(r"\bfield\b"): steps.applied("an external electric field (Field)"),
    re.compile(r"\bcharge\b"): steps.applied("external point charges (Charge)"),
}
_DISPERSION = re.compile(r"\bemp\w*[ =(]+(\w+)")
_SOLVENT = re.compile(r"\bscrf(?: *=? *\(([^)]*)\)| *= *(\S+))?")
_DEFAULT_SOLVENT = {"pcm", "iefpcm", "solvent", "water", "read"}
_ROTATED = (
    "its forces are in the input orientation, but its positions are not printed in that one (only in the standard "
    "orientation, if at all). Repeat the job with NoSymm or Geom=PrintInputOrient."
)


@dataclass
class _Step:
    """What has been printed for one geometry."""

    tables: dict[str, np.ndarray] = field(default_factory=dict)  # by mark; each row has Z and a vector
    energies: Energies = field(default_factory=Energies)
    not_met: bool = False  # said before the energy that it refers to
    rotated_is_next: bool = False
    unconverged: bool = False


@dataclass
class _Job:
    """One job of a log, with what its route says of the level of theory."""

    route: str = ""
    basis: str = ""
    state: tuple[int, ...] = ()  # charge and multiplicity
    step: _Step = field(default_factory=_Step)
    dispersion: str = ""
    solvent: str = ""
    findings: list[Finding] = field(default_factory=list)
    previous: "_Job | None" = None  # whose checkpoint it may read


def _frames(path: Path) -> Iterator[RawFrame]:
    """Yield the frames without repeats: the frequency job after an optimisation computes its last step again."""
    pending = None
    try:
        for frame in _frames_with_levels_checked(path):
            if pending is None:
                pending = frame
            elif not _repeats(pending, frame):
                yield pending
                pending = frame
            elif "forces" not in pending.arrays:
                pending = frame
    except FrameError:
        if pending is not None:
            yield pending  # so that the error names the right frame
        raise
    if pending is not None:
        yield pending


def _frames_with_levels_checked(path: Path) -> Iterator[RawFrame]:
    """Yield the frames, with a finding on those from another level of theory than the first."""
    first_level = None
    for frame, level in _steps(path):
        if not frame.unconverged and _EXCITED not in frame.findings:
            first_level = first_level or level
            if level != first_level:
                frame.findings.append(_OTHER_LEVEL)
        yield frame


def _repeats(one: RawFrame, other: RawFrame) -> bool:
    return (
        np.array_equal(one.numbers, other.numbers)
        and one.unconverged == other.unconverged
        and np.allclose(one.positions, other.positions, rtol=0, atol=2e-6)
        and abs(one.values.get("energy", np.nan) - other.values.get("energy", np.nan)) < 1e-5
    )


def _steps(path: Path) -> Iterator[tuple[RawFrame, str]]:
    """Yield each frame with its level of theory."""
    with lines_of(path, "Gaussian") as lines:
        job = _Job()
        for mark, line in lines.marks(_MARKS):
            step = job.step
            if mark in ("job", "archive"):
                aborted = mark == "job" and "Normal" not in line
                if not aborted or step.unconverged or step.energies.is_final(job.route):
                    yield from _finished(job, lines, lines.number)
                job = _following(job) if mark == "job" else replace(job, state=(), step=_Step())
            elif mark in ("input", "standard"):
                if step.energies.ground is not None or mark == "input" or mark in step.tables:
                    yield from _finished(job, lines, 0)
                job.step.tables[mark] = _table(lines, _ATOM)
            elif mark == "forces" and step.rotated_is_next:
                step.tables["rotated"] = _table(lines, _FORCE)
                step.rotated_is_next = False
            elif mark == "forces" and step.tables:
                step.tables[mark] = _table(lines, _FORCE)
                yield from _finished(job, lines, lines.number)
            elif mark == "forces" and "freq" not in job.route:  # whose displacements are not printed
                raise FrameError(_ROTATED)
            else:
                _note(job, mark, lines)
        lacks_more = _WANTS_FORCES.search(job.route) or not job.step.energies.is_final(job.route)
        if job.step.energies.ground is not None and lacks_more and not job.step.unconverged:
            raise lines.cut_short()
        yield from _finished(job, lines, 0)


def _following(job: _Job) -> _Job:
    """Return the job that begins after this one."""
    if not job.route:  # several lines mark the end of one job
        return _Job(previous=job.previous)
    return _Job(previous=replace(job, previous=None))


def _note_level(job: _Job) -> None:
    """Note what the route adds to the method, and what it takes over from the job before."""
    previous = job.previous or _Job()
    inherits_all = "genchk" in job.route  # as the frequency job after an optimisation does
    if inherits_all or re.search(r"chkbas|checkbas|readbas|rdbas", job.route):
        job.basis = previous.basis
    if match := _DISPERSION.search(job.route):
        job.dispersion = match[1]
    elif inherits_all:
        job.dispersion = previous.dispersion
    if match := _SOLVENT.search(job.route):
        options = set(re.findall(r"[\w-]+", match[1] or match[2] or ""))
        if options & {"check", "checkpoint", "chk"}:
            job.solvent = previous.solvent
        else:
            job.solvent = " ".join(["solvent", *sorted(options - _DEFAULT_SOLVENT)])
    job.findings = [finding for keyword, finding in _APPLIED.items() if keyword.search(job.route)]


def _note(job: _Job, mark: str, lines: Lines) -> None:
    """Note a marked line that is not part of a table."""
    step = job.step
    line = lines.line
    if mark == "route" and not job.route:
        while line.strip(" -\n"):  # it is wrapped in the middle of words
            job.route += line[1:].rstrip("\n").lower()
            line = lines.take()
        job.route = re.sub(r"[^\s#]*//", "opt ", job.route)  # A//B optimises with B, and A follows as a job of its own
        _note_level(job)
    elif mark == "state":  # that of the whole system comes before those of fragments
        job.state = job.state or tuple(map(int, re.findall(r"-?\d+", line)[:2]))
    elif mark == "basis":
        job.basis = line.partition(":")[2].strip().partition(" ")[0]
    elif mark == "rotated":
        step.rotated_is_next = True
    elif mark == "not_met":
        step.not_met = True
    elif mark == "failed":
        step.unconverged = True
    elif mark in ("scf", "correlated", "iterated", "combined", "excited") and step.tables:
        if mark == "scf":  # With SCF=XQC, a second algorithm may succeed where the first did not.
            step.unconverged = step.not_met
            step.not_met = False
        step.energies.note(mark, lines.complete())


def _table(lines: Lines, row: re.Pattern[str]) -> np.ndarray:
    """Return the table that comes next, in which each row has an atomic number and a vector."""
    rows = lines.rows(row)
    if not lines.line.lstrip().startswith("---"):
        raise ValueError("no end of the table")
    return np.array([[int(match[1]), *numbers(match[2], 3)] for match in rows])


def _finished(job: _Job, lines: Lines, last_line: int) -> Iterator[tuple[RawFrame, str]]:
    """Begin a new step, and yield the frame and the level of theory of the last one if it has a result.

    That step ends in `last_line` or, if this is zero, before the current line.
    """
    printed = job.step
    job.step = _Step()
    energies = printed.energies
    has_result = energies.ground is not None or "forces" in printed.tables or printed.unconverged
    if not printed.tables or not has_result:
        return
    step = _step_of_tables(printed.tables)
    step.unconverged = printed.unconverged
    step.findings = list(job.findings)
    step.charge, step.multiplicity = job.state or (None, None)
    step.energy = energies.ground
    if step.forces is not None or not step.unconverged:
        step.energy = energies.label(job.route, has_forces=step.forces is not None)
    if step.energy != energies.ground:
        step.findings.append(_EXCITED)
    lines.last_complete_frame = last_line or lines.number - 1
    yield step.frame(), f"{energies.method}/{job.basis}/{job.dispersion}/{job.solvent}"


def _step_of_tables(tables: dict[str, np.ndarray]) -> Step:
    """Return a step with the geometry and the forces of one orientation, without dummy atoms and ghosts."""
    if "input" in tables:
        geometry = tables["input"]
        force_table = tables.get("forces")
    else:
        geometry = tables["standard"]
        force_table = tables.get("rotated")
    if "forces" in tables and force_table is None:
        raise FrameError(_ROTATED)
    atoms = geometry[geometry[:, 0] > 0]
    vectors = geometry[geometry[:, 0] == _LATTICE_VECTOR][:3, 1:]
    cell = np.vstack([vectors, np.zeros((3 - len(vectors), 3))])
    step = Step(atoms[:, 0], atoms[:, 1:], cell, pbc=[axis < len(vectors) for axis in range(3)])
    if force_table is not None:
        on_atoms = force_table[force_table[:, 0] > 0]
        if not np.array_equal(on_atoms[:, 0], atoms[:, 0]):
            raise ValueError("forces on other atoms")
        step.forces = on_atoms[:, 1:] * Hartree / Bohr
    return step


FORMAT = FileFormat(
    "Gaussian log",
    lambda head: re.search(
        r"^ *(Entering Gaussian System|Entering Link 1 = |Gaussian \d\d: +\S+-G\d\d)", head.text, re.MULTILINE
    ),
    lambda path, settings: steps.checked(_frames(path), settings, _NO_STEP),
    order=steps.AFTER_XYZ,
)
