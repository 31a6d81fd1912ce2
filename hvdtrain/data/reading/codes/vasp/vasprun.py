"""VASP's vasprun.xml. Steps of a machine-learned force field have no SCF iterations, and are passed over."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.species import element_named
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.data.reading.codes.vasp import runs
from hvdtrain.data.reading.codes.vasp import settings as vasp_settings
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines, lines_of, numbers

_VASP_KBAR = 1e-22 / 1.60217733e-19  # in eV/Å³, with the constant by which VASP adds PV
# VASP copies titles without escaping them. With every ampersand gone, no entity can be expanded either.
_NOT_XML = re.compile(r"<\?xml[^>]*>|[&\x00-\x08\x0b\x0c\x0e-\x1f]")
_BAND_ROW = re.compile(r"\s*<r>[^<]*</r>\s*$")  # most of a large file


@dataclass
class _Run:
    """What the sections before a run's first step say."""

    parameters: dict[str, str] = field(default_factory=dict)
    elements: list[int] = field(default_factory=list)
    valence: float | None = None
    findings: list[Finding] = field(default_factory=list)

    def number(self, name: str, default: float) -> float:
        """Return a parameter's value, or the default if it is missing or overflowed."""
        text = self.parameters.get(name, "*")
        return default if "*" in text else float(text)


def _frames(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    with lines_of(path, "VASP") as lines:
        run = _Run()
        incar = vasp_settings.Settings()
        for section in _sections(lines):
            if section.tag in ("incar", "parameters"):
                for item in section.iter():
                    incar.note(item.get("name", ""), item.text or "")
            if section.tag == "parameters":
                # The first of each name: the NELM of response functions comes after that of the SCF loop.
                run = _Run({item.get("name", ""): item.text or "" for item in reversed(list(section.iter("i")))})
                run.findings = incar.findings()
                incar = vasp_settings.Settings()
            elif section.tag == "atominfo":
                _note_atoms(run, section)
            elif section.tag == "calculation" and _is_dft_step(section):
                yield _frame(run, section, settings)
                lines.last_complete_frame = lines.number


def _note_atoms(run: _Run, atominfo: Element) -> None:
    atoms = atominfo.iterfind("array[@name='atoms']/set/rc")
    run.elements = [_element(row.findtext("c", "").strip()) for row in atoms]
    types = atominfo.findall("array[@name='atomtypes']/set/rc")
    if types:  # each has its number of atoms in the first column and their valence in the fourth
        run.valence = sum(float(row[0].text or "") * float(row[3].text or "") for row in types)


def _sections(lines: Lines) -> Iterator[Element]:
    """Yield the children of <modeling>, one at a time, and last an unclosed step that has all its labels."""
    parser: Any = XMLPullParser(("start", "end"))
    parser.feed("<runs>")  # Inside an element, joined files are one document, and a DOCTYPE is an error.
    opened: list[Element] = []
    labelled = False
    damage = None
    try:
        for line in lines:
            if _BAND_ROW.match(line):
                continue
            parser.feed(_NOT_XML.sub("", line))
            for event, element in parser.read_events():
                if event == "start":
                    opened.append(element)
                    continue
                opened.pop()
                if len(opened) == 3 and element.tag == "energy":
                    labelled = True
                elif len(opened) == 2:
                    yield element
                    opened[-1].remove(element)
                    labelled = False
    except ParseError:
        damage = lines.damaged("VASP")
    if len(opened) > 2 and opened[2].tag == "calculation":
        if not labelled or opened[2].find("varray[@name='forces']") is None:
            raise damage or lines.cut_short()
        yield opened[2]
    if damage and any("<calculation>" in line for line in lines):
        raise damage


def _element(name: str) -> int:
    return element_named({"X": "Xe", "r": "Zr"}.get(name, name))  # as some versions misprint them


def _is_dft_step(step: Element) -> bool:
    return all(step.find(part) is not None for part in ("scstep/energy", "structure", "energy"))


def _frame(run: _Run, calculation: Element, settings: ReadingConfig) -> RawFrame:
    cell = _table(calculation, "structure/crystal/varray[@name='basis']", 3)
    fractions = _table(calculation, "structure/varray[@name='positions']", len(run.elements))
    if cell is None or fractions is None:
        raise ValueError("no structure")
    step = Step(run.elements, fractions @ cell, cell, findings=run.findings)

    loop = _scf_loop(run, calculation)
    last = _energy(loop[-1], "e_fr_energy")
    changes = [last - _energy(loop[-2], "e_fr_energy")] if len(loop) > 1 else []
    changes = np.round(changes, 8).tolist()  # as the energies are rounded
    step.unconverged = runs.ran_out(len(loop), run.number("NELM", math.inf), changes, run.number("EDIFF", 0))

    # The step's own e_fr_energy has the dispersion correction, but also PV. Its e_0_energy is wrong before VASP 6.1.
    free_energy = _energy(calculation.findall("energy")[0], "e_fr_energy")
    free_energy -= run.number("PSTRESS", 0) * _VASP_KBAR * abs(np.linalg.det(cell))
    at_sigma_0 = math.inf if math.isinf(last) else free_energy + (_energy(loop[-1], "e_0_energy") - last)
    runs.set_energies(step, free_energy, at_sigma_0, settings)

    step.forces = _table(calculation, "varray[@name='forces']", len(run.elements))
    pressure = _table(calculation, "varray[@name='stress']", 3)
    if pressure is not None:
        step.stress = runs.stress_from_kbar(pressure.ravel()[[0, 4, 8, 1, 5, 2]].tolist())
    electrons = run.number("NELECT", 0)
    if run.valence and electrons:
        step.charge = round(run.valence - electrons, 2)
    return step.frame()


def _scf_loop(run: _Run, step: Element) -> list[Element]:
    """Return the energies of the ground state's iterations, without those of a linear response after them."""
    loop = step.findall("scstep/energy")
    if any("T" in run.parameters.get(name, "") for name in ("LEPSILON", "LCALCEPS")):
        # Only the first and the last iteration of a loop list every term.
        for place in range(1, len(loop)):
            if loop[place].find("i[@name='ewald']") is not None:
                return loop[: place + 1]
    return loop


def _energy(energies: Element, name: str) -> float:
    return _numbers(energies.findtext(f"i[@name='{name}']", ""), 1)[0]


def _table(step: Element, place: str, rows: int) -> np.ndarray | None:
    """Return the vectors at this path in a step, with the shape (rows, 3), or None if it has none."""
    table = step.find(place)
    if table is None:
        return None
    if len(table) != rows:
        raise ValueError(place)
    return np.array([_numbers(row.text or "", 3) for row in table]).reshape(rows, 3)


def _numbers(text: str, count: int) -> list[float]:
    """Return so many numbers, the quick way unless they touch or overflowed."""
    try:
        plain = [float(word) for word in text.split()]
    except ValueError:
        plain = []
    return plain if len(plain) == count else numbers(text, count)


FORMAT = FileFormat(
    "VASP vasprun.xml",
    lambda head: "<modeling>" in head.text and head.text.lstrip().startswith("<"),
    lambda path, settings: steps.checked(_frames(path, settings), settings, runs.NO_DFT_STEP),
    order=steps.AFTER_XYZ,
    file_names=r"^vasprun\.xml$",
    supersedes=lambda path: runs.beside(path, "outcar"),
)
