"""ML_AB and ML_ABN, where VASP collects the DFT steps for its own force field. Their energy is the free energy."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdtrain.data.frames import RawFrame
from hvdtrain.data.readers import output_text, vasp_runs
from hvdtrain.data.readers.file_format import FileFormat
from hvdtrain.data.readers.output_text import Lines

_RULE = re.compile(r"\s*([-=*]{5,})?\s*$")


def _frames(path: Path) -> Iterator[RawFrame]:
    with output_text.lines_of(path, "VASP") as lines:
        # The count in the header is not checked: files are often joined or shortened without mending it.
        for line in lines:
            if "Configuration num." in line:
                yield _configuration(lines)
                lines.whole = lines.number


def _configuration(lines: Lines) -> RawFrame:
    _go_to(lines, "The number of atom types")
    types = output_text.atom_count(_content(lines))
    _go_to(lines, "The number of atoms")
    atoms = output_text.atom_count(_content(lines))
    _go_to(lines, "Atom types and atom numbers")
    species = [_content(lines).split() for _ in range(types)]
    counts = [int(words[1]) for words in species]
    if sum(counts) != atoms:
        raise ValueError(counts)
    elements = np.repeat([output_text.element(words[0]) for words in species], counts)
    cell = _table(lines, "Primitive lattice vectors", 3)
    positions = _table(lines, "Atomic positions", atoms)
    energy = _table(lines, "Total energy", 1, 1).item()
    forces = _table(lines, "Forces", atoms)
    pressure = [*_table(lines, "XX YY ZZ", 1)[0], *_table(lines, "XY YZ ZX", 1)[0]]
    # Six exact zeros stand for a stress that was not computed.
    stress = vasp_runs.stress_from_kbar(pressure) if any(pressure) else None
    return output_text.step_frame(
        elements, positions, cell, energy=energy, free_energy=energy, forces=forces, stress=stress
    )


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
    lambda path, settings: output_text.at_least_one(_frames(path), vasp_runs.NO_DFT_STEP),
    file_names=r"^ml_abn?$",
    supersedes=vasp_runs.repeated_by_training_file,
)
