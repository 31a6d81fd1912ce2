"""ML_AB and ML_ABN, where VASP collects the DFT steps for its own force field. Their energy is the free energy."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import species as output_species
from hvdtrain.data.reading.codes.vasp import ml_ab_repeats, runs
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text import lines as output_text
from hvdtrain.data.reading.text.lines import Lines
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
    with output_text.lines_of(path, "VASP") as lines:
        names: list[str] = []
        masses: dict[str, float] = {}
        # The count in the header is not checked: files are often joined or shortened without mending it.
        for line in lines:
            if "Configuration num." in line:
                yield _configuration(lines, masses, settings)
                lines.whole = lines.number
            elif "The atom types in the data file" in line:
                names, masses = _words(lines), {}
            elif "Atomic mass" in line:
                values = output_text.numbers(" ".join(_words(lines)))
                masses = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}


def _configuration(lines: Lines, masses: dict[str, float], settings: ReadingConfig) -> RawFrame:
    _go_to(lines, "The number of atom types")
    types = output_text.atom_count(_content(lines))
    _go_to(lines, "The number of atoms")
    atoms = output_text.atom_count(_content(lines))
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
    # Six exact zeros stand for a stress that was not computed.
    stress = runs.stress_from_kbar(pressure) if any(pressure) else None
    findings = [_ONLY_FREE_ENERGY] if settings.keys.energy == runs.SIGMA_0 else []
    return output_text.step_frame(
        elements, positions, cell, findings=findings, energy=energy, free_energy=energy, forces=forces, stress=stress
    )


def _element(name: str, masses: dict[str, float], settings: ReadingConfig) -> int:
    if settings.old_rules:
        return output_text.element(name)
    return output_species.identify(name, masses.get(name), "", "Write the element's symbol in place of that name.")


def _per_atom(lines: Lines, title: str, atoms: int, settings: ReadingConfig) -> np.ndarray:
    _go_to(lines, title)
    return np.array([_row(line, 3) for line in _rows(lines, _ROW, atoms, "atoms", settings, title)])


def _rows(
    lines: Lines, row: re.Pattern[str], count: int, counted: str, settings: ReadingConfig, title: str = "Atom types"
) -> list[str]:
    """The rows of a section, which must be as many as the configuration says."""
    rows = [_content(lines)]
    while row.match(lines.peek()) or lines.peek().isspace():
        if lines.take().strip():
            rows.append(lines.line)
    if not lines.peek().endswith("\n"):
        raise lines.cut_short()
    if len(rows) < count or (len(rows) > count and not settings.old_rules):
        raise _disagreement(lines, f"{count:,} {counted}", f"{len(rows):,} rows under `{title}`")
    return rows[:count]


def _disagreement(lines: Lines, stated: str, found: str) -> FrameError:
    return FrameError(
        f"the configuration is said to have {stated}, but has {found}, up to line {lines.number:,}. Correct the "
        "count, or write the file again."
    )


def _words(lines: Lines) -> list[str]:
    """A list of the header, which may fill several lines."""
    words = _content(lines).split()
    while not _RULE.match(lines.peek()):
        words += lines.take().split()
    return words


def _content(lines: Lines) -> str:
    while _RULE.match(line := lines.take()):
        pass
    return line


def _go_to(lines: Lines, title: str) -> None:
    while not (line := " ".join(lines.take().split())).startswith(title):
        if line.startswith("Configuration num"):
            raise ValueError(title)


def _table(lines: Lines, title: str, rows: int, columns: int = 3) -> np.ndarray:
    _go_to(lines, title)
    return np.array([_row(_content(lines), columns) for _ in range(rows)])


def _row(line: str, columns: int) -> list[float]:
    if len(words := line.replace("D", "E").split()) != columns:
        raise ValueError(line)
    return [float(word) for word in words]


FORMAT = FileFormat(
    "VASP ML_AB",
    lambda head: re.match(r".*\s+\*{10,}\s+The number of configurations", head.text),
    lambda path, settings: output_text.at_least_one(_frames(path, settings), runs.NO_DFT_STEP),
    file_names=r"^ml_abn?$",
    supersedes=runs.outputs_without_dft,
    overlapping=runs.overlapping,
    mark_repeats=ml_ab_repeats.marked,
)
