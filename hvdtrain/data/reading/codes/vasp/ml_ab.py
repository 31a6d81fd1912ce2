"""ML_AB and ML_ABN, where VASP collects the DFT steps for its own force field. Their energy is the free energy."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.species import element_named, identify_element
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.codes.vasp import ml_ab_repeats, runs
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, atom_count, lines_of, numbers
from hvdtrain.runtime.errors import FrameError

_RULE = re.compile(r"\s*([-=*]{5,})?\s*$")
_ROW = re.compile(r"\s*[-+]?(\.?\d|NaN|Inf)")
_SPECIES_ROW = re.compile(r"\s*\S+\s+\d+\s*$")
_ONLY_FREE_ENERGY = Finding(
    Kind.UNUSABLE_LABEL,
    f"have only the free energy, and data.keys.energy asks for {runs.SIGMA_0}, so their energy is left out",
    ("energy",),
)


def _frames(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    with lines_of(path, "VASP") as lines:
        names: list[str] = []
        masses: dict[str, float] = {}
        # The count in the header is not checked: files are often joined or shortened without mending it.
        for line in lines:
            if "Configuration num." in line:
                yield _configuration(lines, masses, settings)
                lines.last_complete_frame = lines.number
            elif "The atom types in the data file" in line:
                names = _words(lines)
                masses = {}
            elif "Atomic mass" in line:
                values = numbers(" ".join(_words(lines)))
                masses = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}


def _configuration(lines: Lines, masses: dict[str, float], settings: ReadingConfig) -> RawFrame:
    """Read the configuration whose title is the current line."""
    _go_to(lines, "The number of atom types")
    types = atom_count(_content(lines))
    _go_to(lines, "The number of atoms")
    atoms = atom_count(_content(lines))
    _go_to(lines, "Atom types and atom numbers")
    species = [line.split() for line in _rows(lines, _SPECIES_ROW, types, "atom types", settings)]
    counts = [int(words[1]) for words in species]
    if sum(counts) != atoms:
        raise _disagreement(lines, f"{atoms:,} atoms", f"atom types that add up to {sum(counts):,}")
    elements = np.repeat([_element(words[0], masses, settings) for words in species], counts)
    cell = _table(lines, "Primitive lattice vectors", 3)
    positions = _per_atom(lines, "Atomic positions", atoms, settings)
    energy = _table(lines, "Total energy", 1, 1).item()
    forces = _per_atom(lines, "Forces", atoms, settings)
    pressure = [*_table(lines, "XX YY ZZ", 1)[0], *_table(lines, "XY YZ ZX", 1)[0]]
    step = Step(elements, positions, cell, energy, forces, other_energies={"free_energy": energy})
    if any(pressure):  # Six exact zeros stand for a stress that was not computed.
        step.stress = runs.stress_from_kbar(pressure)
    if settings.keys.energy == runs.SIGMA_0:
        step.findings.append(_ONLY_FREE_ENERGY)
    return step.frame()


def _element(name: str, masses: dict[str, float], settings: ReadingConfig) -> int:
    if settings.old_rules:
        return element_named(name)
    return identify_element(name, masses.get(name), "", "Write the element's symbol in place of that name.")


def _per_atom(lines: Lines, title: str, atoms: int, settings: ReadingConfig) -> np.ndarray:
    _go_to(lines, title)
    return np.array([_row(line, 3) for line in _rows(lines, _ROW, atoms, "atoms", settings, title)])


def _rows(
    lines: Lines, row: re.Pattern[str], count: int, counted: str, settings: ReadingConfig, title: str = "Atom types"
) -> list[str]:
    """Return the rows of a section, which must be as many as the configuration says."""
    rows = [_content(lines)]
    while row.match(lines.peek()) or lines.peek().isspace():
        if lines.take().strip():
            rows.append(lines.line)
    if not lines.peek().endswith("\n"):
        raise lines.cut_short()
    if len(rows) < count or (len(rows) > count and not settings.old_rules):
        raise _disagreement(lines, f"{count:,} {counted}", f"{len(rows):,} rows under `{title}`")
    return rows[:count]


def _disagreement(lines: Lines, stated: str, actual: str) -> FrameError:
    return FrameError(
        f"the configuration is said to have {stated}, but has {actual}, up to line {lines.number:,}. Correct the "
        "count, or write the file again."
    )


def _words(lines: Lines) -> list[str]:
    """Return the words of a list in the header, which may fill several lines."""
    words = _content(lines).split()
    while not _RULE.match(lines.peek()):
        words += lines.take().split()
    return words


def _content(lines: Lines) -> str:
    """Return the next line that is neither blank nor a rule."""
    line = lines.take()
    while _RULE.match(line):
        line = lines.take()
    return line


def _go_to(lines: Lines, title: str) -> None:
    """Skip to the section with this title, which must be in the current configuration."""
    while True:
        line = " ".join(lines.take().split())
        if line.startswith(title):
            return
        if line.startswith("Configuration num"):
            raise ValueError(title)


def _table(lines: Lines, title: str, rows: int, columns: int = 3) -> np.ndarray:
    _go_to(lines, title)
    return np.array([_row(_content(lines), columns) for _ in range(rows)])


def _row(line: str, columns: int) -> list[float]:
    words = line.replace("D", "E").split()
    if len(words) != columns:
        raise ValueError(line)
    return [float(word) for word in words]


FORMAT = FileFormat(
    "VASP ML_AB",
    lambda head: re.match(r".*\s+\*{10,}\s+The number of configurations", head.text),
    lambda path, settings: steps.at_least_one(_frames(path, settings), runs.NO_DFT_STEP),
    file_names=r"^ml_abn?$",
    supersedes=runs.outputs_without_dft,
    overlapping=runs.overlapping,
    mark_repeats=ml_ab_repeats.marked,
)
