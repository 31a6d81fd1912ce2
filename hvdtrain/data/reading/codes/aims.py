"""The main output of FHI-aims. The energy is the electronic free energy, which includes any dispersion correction."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.species import element_named
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, last_number, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_BANNER = r"Invoking FHI-aims"
_SETTINGS = (
    r"(?P<end>Have a nice day)|(?P<species>Reading configuration options for species)"
    r"|(?P<nucleus>\| Found nuclear charge)|(?P<charge>(?:Charged system requested: )?Charge =)"
    r"|(?P<spin>fixed_spin_moment +[-+.\d])|(?P<constraint>Found relaxation constraint for atom)"
    r"|(?P<cell>\| Unit cell:)|(?P<atoms>\| Atomic structure:)"
    # The output begins with a copy of the input files, in which these keywords stand.
    r"|(?P<applied>(?:homogeneous_field|external_force) +[-+.\d])|(?P<sites>(?:multipole|pseudocore|empty) +[-+.\d])"
    r"|(?P<method>(?:total_energy_method|force_occupation_\w+|deltascf_\w+) )"
)
_MARKS = re.compile(
    rf"(?P<start>{_BANNER})|{_SETTINGS}|(?P<begin>Begin self-consistency loop)"
    r"|(?P<converged>Self-consistency cycle converged)|(?P<again>Self-consistency cycle not yet converged - restart)"
    r"|(?P<failed>[* ]*(?:WARNING! SELF-CONSISTENCY CYCLE DID NOT CONVERGE|scf_solver: SCF cycle not converged))"
    r"|(?P<energy>Energy and forces in a compact form)|(?P<forces>Total atomic forces)"
    r"|(?P<stress>\| +(?:Analytical stress tensor - Symmetrized|Numerical stress tensor))"
    r"|(?P<next>Updated atomic structure)|(?P<used>(?:Final a|A)tomic structure .*used in the preceding time step)"
)
_SPECIES = re.compile(r" *\| *\d+: Species +(\S+)(.*)")
_GEOMETRY = re.compile(r" *(lattice_vector|atom|velocity) +(.*)|\s*$")
_FREE_ENERGY = re.compile(r" *\| Electronic free energy +:(.*)")
_FORCE = re.compile(r" *\| *\d+ (.*)")
_STRESS = re.compile(r" *\| +[xyz] +(.*\..*)")


@dataclass
class _Run:
    nuclei: dict[str, float] = field(default_factory=dict)  # by the name of the species, which is free
    species: str = ""
    charge: float = 0.0
    multiplicity: float | None = None
    constrained: bool = False
    cell: np.ndarray | None = None
    step: Step | None = None
    placed: bool = True  # the step's positions are its own. In MD they are printed after its forces
    converged: bool = False
    starts_again: bool = False  # the cycle was interrupted to restart the mixer, and what it prints is no result
    ended: bool = False


def _frames(path: Path) -> Iterator[RawFrame]:
    with lines_of(path, "FHI-aims") as lines:
        run = _Run()
        for mark, _ in lines.marks(_MARKS):
            if mark == "start":
                if not _stops_inside_step(run):
                    yield from _finished(run, lines)
                run = _Run()
            elif mark == "end" or run.step is None:
                _note_setting(run, mark, lines)
            elif mark == "begin":
                yield from _begin_cycle(run, run.step, lines)
            elif mark == "next":
                yield from _finished(run, lines)
                run.step, run.placed = _following(run.step), True
                _read_geometry(run.step, lines)
            elif mark == "used":
                _read_geometry(run.step, lines)
                run.placed = True
            else:
                _note_result(run, run.step, mark, lines)
        if _stops_inside_step(run):
            raise lines.cut_short()
        yield from _finished(run, lines)


def _stops_inside_step(run: _Run) -> bool:
    if run.ended or run.step is None or run.step.energy is None:
        return False
    return run.step.awaits_forces or not run.placed


def _finished(run: _Run, lines: Lines) -> Iterator[RawFrame]:
    if run.step is None or run.starts_again:
        return
    if run.placed:
        if run.step.energy is not None or run.step.unconverged:
            yield from steps.finished(run.step, lines)
    elif run.step.unconverged:  # It is only counted, for its positions are those of the step before.
        run.step.energy = run.step.forces = run.step.stress = None
        yield from steps.finished(run.step, lines)
    elif run.step.energy is not None:
        raise FrameError(
            f"the step that ends at line {lines.number:,} has an energy, but its positions are not printed. Compute "
            "the structures as single points, or write the frames as extended XYZ, in eV and Å."
        )


def _following(step: Step) -> Step:
    return Step(step.elements, step.positions, step.cell, charge=step.charge, multiplicity=step.multiplicity)


def _begin_cycle(run: _Run, step: Step, lines: Lines) -> Iterator[RawFrame]:
    # Cycles that print no result, as for a numerical stress, belong to the step that follows them.
    if run.starts_again:
        run.step = _following(step)
    elif step.energy is not None:
        yield from _finished(run, lines)
        run.step, run.placed = _following(step), False
    run.converged = run.starts_again = False


def _note_setting(run: _Run, mark: str, lines: Lines) -> None:
    line = lines.line.partition("#")[0]
    if mark == "end":
        run.ended = True
    elif mark == "species":
        run.species = line.partition("species")[2].split()[0].rstrip(".")
    elif mark == "nucleus":
        run.nuclei[run.species] = numbers(lines.complete(), 1)[0]
    elif mark == "charge":
        run.charge = last_number(lines.complete())
    elif mark == "spin":
        run.multiplicity = abs(float(line.split()[1].lower().replace("d", "e"))) + 1
    elif mark == "constraint":
        run.constrained = True
    elif mark == "cell":
        run.cell = lines.table(3)
    elif mark == "atoms":
        rows = lines.rows(_SPECIES)
        elements = [_element(run, row[1]) for row in rows]
        positions = np.array([numbers(row[2], 3) for row in rows])
        run.step = Step(elements, positions, run.cell, charge=run.charge, multiplicity=run.multiplicity)
    elif mark == "applied" and re.search("[1-9]", line):
        raise steps.not_atoms_alone(f"an external field or force ({line.split()[0]})")
    elif mark == "sites":
        raise steps.not_atoms_alone(f"external charges or ghost atoms ({line.split()[0]})")
    elif mark == "method":
        raise FrameError(
            f"the run uses {line.split()[0]!s:.40}, so its result is not the ground state of the SCF cycle, which is "
            "all that hvdtrain reads. Write the labels that you mean as extended XYZ, in eV and Å."
        )


def _element(run: _Run, species: str) -> int:
    if species not in run.nuclei:
        return element_named(species)
    if not run.nuclei[species].is_integer():
        raise steps.not_atoms_alone(f"a fractional nuclear charge for the species {species!r:.20}")
    return int(run.nuclei[species])


def _read_geometry(step: Step, lines: Lines) -> None:
    # The cell is printed only if it can change.
    vectors: dict[str, list[list[float]]] = {"lattice_vector": [], "atom": [], "velocity": []}
    lines.take()  # the column titles
    for row in lines.rows(_GEOMETRY):
        if row[1]:
            vectors[row[1]].append(numbers(row[2], 3))
    step.positions = np.array(vectors["atom"]).reshape(len(step.elements), 3)
    if vectors["lattice_vector"]:
        step.cell = np.array(vectors["lattice_vector"]).reshape(3, 3)


def _note_result(run: _Run, step: Step, mark: str, lines: Lines) -> None:
    if mark == "converged":
        if run.starts_again:
            step.unconverged = False
        run.converged, run.starts_again = True, False
    elif mark == "again":
        run.starts_again = True
    elif mark == "failed":
        step.unconverged, run.starts_again = True, False
    elif mark == "energy":
        step.energy = numbers(lines.until(_FREE_ENERGY)[1], 1)[0]
        step.forces = None  # those printed inside the cycle are not final
        if not run.converged:
            step.unconverged = True
    elif mark == "stress":
        tensor = np.array([numbers(row[1], 3) for row in lines.rows(_STRESS)])
        step.stress = steps.voigt(tensor.reshape(3, 3))
    elif mark == "forces" and step.energy is not None:
        title = lines.line
        step.forces = np.array([numbers(_FORCE.sub(r"\1", lines.take()), 3) for _ in step.elements])
        if run.constrained and ("constraints were applied" in title or not step.forces.all()):
            step.findings = [steps.CONSTRAINED_FORCES]


FORMAT = FileFormat(
    "FHI-aims output",
    lambda head: re.search(rf"^ *{_BANNER}", head.text, re.MULTILINE),
    lambda path, settings: steps.at_least_one(_frames(path), steps.NO_STEP),
    order=steps.AFTER_XYZ,
)
