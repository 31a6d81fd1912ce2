"""CP2K's PROJECT-pos-1.xyz, joined with the forces, the cells and the output beside it.

Each file has its own stride, and a restart appends steps that are there already. So steps are matched by their
number and their energy, never by their place.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from ase.units import Bohr, Hartree

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.cp2k import run_files
from hvdtrain.data.reading.codes.cp2k.evaluations import Evaluation, evaluations
from hvdtrain.data.reading.codes.species import element_named, identify_element
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import CutShort, Lines, atom_count, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_TITLE = r" *i = *(\d+),(?: time = *[-\d.*]+,)? E = *(-?\d+\.\d+)\s*?$"
_TITLE_LINE = re.compile(_TITLE)
_RESOLUTION = 1e-10 * Hartree  # of the energy in a title
_SAME_STEP = 1e-6 * Hartree  # a restart repeats a step only as exactly as its SCF converges
_NOT_POSITIONS = (
    "it is a CP2K trajectory, and only its name can tell positions from forces or velocities. Name the file "
    "PROJECT-pos-1.xyz, with PROJECT-frc-1.xyz and PROJECT-1.cell beside it."
)
_NO_CELL = (
    "CP2K's positions come without their cell. Put the run's PROJECT-1.cell (MOTION/PRINT/CELL) or, if the cell is "
    "fixed, its output beside them, and PROJECT-frc-1.xyz for the forces."
)
_NO_OUTPUT = Finding(
    Kind.NOTE, "are taken as converged and unrestrained; put CP2K's output beside them to have that checked"
)
_FEWER_CELLS = Finding(Kind.NOTE, "follow steps that are left out, since no file has their cell")


@dataclass
class _Block:
    """One step in a file of positions or of forces. The energy is in eV, and the vectors are as printed."""

    step: int
    energy: float
    names: list[str]
    vectors: np.ndarray


class _Forces:
    """The file of forces, read along with the positions."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = _blocks(path)
        self._next = 0  # the place of the first block that is still to be read
        self._places: dict[tuple[int, float], int] = {}
        with _beside(path), lines_of(path, "CP2K") as lines:
            titles = filter(None, map(_TITLE_LINE.match, lines))
            for place, title in enumerate(titles):
                self._places.setdefault((int(title[1]), float(title[2]) * Hartree), place)

    def of(self, positions: _Block) -> np.ndarray | None:
        """Return the forces of the step with these positions, or None if the file skips that step."""
        place = self._places.get((positions.step, positions.energy), -1)
        if place < self._next:
            return None
        with _beside(self._path):
            block = next(islice(self._blocks, place - self._next, None), None)
        if block is None or block.names != positions.names:
            raise self._mismatch("atoms")
        self._next = place + 1
        return block.vectors * (Hartree / Bohr)

    def check_used(self) -> None:
        if not self._next:
            raise self._mismatch("steps or energies")

    def _mismatch(self, what: str) -> FrameError:
        return FrameError(
            f"{self._path.name} has other {what} than the positions. Put this run's forces there, or move it away."
        )


class _Cells:
    """The file of cells, by step. A step that a restart repeats has several."""

    def __init__(self, path: Path | None) -> None:
        self._by_step: dict[int, list[np.ndarray]] = defaultdict(list)
        self._times_asked: Counter[int] = Counter()
        if path:
            with _beside(path), lines_of(path, "CP2K") as lines:
                self._read(lines)
        cells = list(chain.from_iterable(self._by_step.values()))
        is_fixed = len(cells) > 1 and not np.ptp(cells, axis=0).any()
        self._fixed = cells[0] if is_fixed else None

    def _read(self, lines: Lines) -> None:
        for line in lines:
            if line.strip() and not line.lstrip().startswith("#"):
                _time, *components = numbers(lines.complete(), 10)
                self._by_step[int(line.split()[0])].append(np.reshape(components, (3, 3)))
                lines.last_complete_frame = lines.number

    def of(self, step: int) -> np.ndarray | None:
        """Return the cell of a step. Asked for the same step again, it returns that of the restart."""
        cells = self._by_step.get(step, [])
        repeat = self._times_asked[step]
        self._times_asked[step] += 1
        return cells[repeat] if repeat < len(cells) else self._fixed


class _Outputs:
    """The evaluations in the run's outputs, found by their energy, and what all of them have in common."""

    def __init__(self, paths: list[Path], keep_forces: bool) -> None:
        self._by_energy: dict[int, list[Evaluation]] = defaultdict(list)
        self._common: Evaluation | None = None
        self.elements: list[int] = []
        for path in paths:
            # The output of a killed run ends anywhere, and its last step is not in the trajectory.
            with _beside(path), suppress(CutShort), lines_of(path, "CP2K") as lines:
                for evaluation in evaluations(lines):
                    self._add(evaluation if keep_forces else replace(evaluation, forces=None))

    def _add(self, evaluation: Evaluation) -> None:
        if evaluation.energy is not None and np.isfinite(evaluation.energy):
            self._by_energy[round(evaluation.energy / _RESOLUTION)].append(evaluation)
        common = self._common or Evaluation(
            cell=evaluation.cell, pbc=evaluation.pbc, charge=evaluation.charge, multiplicity=evaluation.multiplicity
        )
        if evaluation.cell is None or common.cell is None or not np.array_equal(evaluation.cell, common.cell):
            common.cell = None
        common.findings = tuple(dict.fromkeys(common.findings + evaluation.findings))
        self._common = common
        self.elements = evaluation.elements or self.elements

    def of(self, block: _Block) -> Evaluation:
        """Return what the outputs say of this step, or else of all steps."""
        key = round(block.energy / _RESOLUTION)
        candidates: list[Evaluation] = []
        for offset in (0, -1, 1):
            candidates += self._by_energy.get(key + offset, [])
        for step in (block.step, None):  # only MD numbers its steps in the output
            for evaluation in candidates:
                if evaluation.step == step:
                    return evaluation
        return self._common or Evaluation()


def _frames(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    if not run_files.is_positions(path):
        raise FrameError(_NOT_POSITIONS)
    force_file = run_files.sibling(path, "frc")
    forces = _Forces(force_file) if force_file else None
    cells = _Cells(run_files.sibling(path, "cell"))
    output_files = run_files.outputs_of(path)
    outputs = _Outputs(output_files, keep_forces=forces is None)
    energies: dict[int, list[float]] = defaultdict(list)
    findings: list[Finding] = []
    has_frames = False
    for block in _blocks(path):
        evaluation = outputs.of(block)
        cell = cells.of(block.step)
        if any(abs(block.energy - before) < _SAME_STEP for before in energies[block.step]):
            continue
        step = replace(evaluation, positions=block.vectors, energy=block.energy)
        if cell is not None:
            step.cell = cell
        if step.cell is None:
            findings = [_FEWER_CELLS]
            continue
        energies[block.step].append(block.energy)
        if not step.elements or len(step.elements) != len(block.names):  # the output knows a kind's true element
            step.elements = _elements(block.names, outputs.elements, settings)
        if forces:
            step.forces = forces.of(block)
        if not output_files:
            findings.append(_NO_OUTPUT)
        yield step.frame(findings)
        findings = []
        has_frames = True
    if forces and has_frames:
        forces.check_used()


def _elements(names: list[str], in_output: list[int], settings: ReadingConfig) -> list[int]:
    """Return the atomic numbers of a step that no output describes."""
    if settings.old_rules:
        return [element_named(name) for name in names]
    if len(in_output) == len(names):
        return in_output
    cure = "Put the run's output beside it, which has the element of each kind."
    by_name = {name: identify_element(name, None, "", cure) for name in dict.fromkeys(names)}
    return [by_name[name] for name in names]


def _blocks(path: Path) -> Iterator[_Block]:
    with lines_of(path, "CP2K") as lines:
        for line in lines:
            if line.strip():
                yield _block(lines, atom_count(line))
                lines.last_complete_frame = lines.number


def _block(lines: Lines, atoms: int) -> _Block:
    title = _TITLE_LINE.match(lines.take())
    if not title:
        raise ValueError("no step")
    names = []
    vectors = []
    for _ in range(atoms):
        name, rest = lines.take().split(maxsplit=1)
        names.append(name)
        vectors.append(numbers(rest, 3))
    return _Block(int(title[1]), float(title[2]) * Hartree, names, np.array(vectors))


@contextmanager
def _beside(path: Path) -> Iterator[None]:
    """Make an error inside the block name this file, which is not the one that the user named."""
    try:
        yield
    except FrameError as error:
        raise FrameError(f"in {path.name} beside it, {error}") from None


FORMAT = FileFormat(
    "CP2K trajectory",
    lambda head: re.match(r"\s*\d+[ \t]*\r?\n" + _TITLE, head.text, re.MULTILINE),
    lambda path, settings: steps.checked(_frames(path, settings), settings, _NO_CELL),
    companions=run_files.companions,
    supersedes=run_files.companions,
)
