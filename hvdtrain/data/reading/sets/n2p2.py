"""The input.data of n2p2 and RuNNer, which has no fixed units."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.config.units import unit_factor
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.file_units import file_units
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.sets.conversions import from_symbols
from hvdtrain.data.reading.text.lines import lines_of
from hvdtrain.data.reading.text.tables import frame_rows, require_width, table
from hvdtrain.runtime.errors import FrameError

_USUAL_COLUMNS = ["position(3)", "element", "charge", "atom_energy", "forces(3)"]


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frame of each block from `begin` to `end`."""
    factors, findings = _units(settings)
    with lines_of(path, "n2p2") as all_lines:
        lines = all_lines.not_blank()
        for line in lines:
            keyword, *rest = line.partition("#")[0].split() or [""]
            if keyword == "begin":
                yield _frame(rest, lines, factors, findings)
            elif keyword in ("atom", "lattice", "energy", "end"):
                raise FrameError(f"{line.strip()!r:.80} has no line `begin` before it. Correct it.")


def _units(settings: ReadingConfig) -> tuple[dict[str, float], list[Finding]]:
    """Return the factors to eV and Å, and a finding if the config does not give the units.

    Only beside energies that are not in atomic units do lengths default to Å.
    """
    configured = settings.units
    cure = "Set data.units.energy and data.units.length. The usual pairs are Hartree with Bohr, and eV with Angstrom"
    findings = []
    if not configured.length and _is_atomic("energy", configured.energy, ("Hartree", "Rydberg")):
        findings.append(Finding(Kind.UNKNOWN_UNIT, f"state no units, and n2p2 has no fixed ones. {cure}"))
    elif not configured.energy:
        findings.append(Finding(Kind.UNKNOWN_UNIT, f"state no energy unit. {cure}", ("energy", "forces")))
    assumed = {}
    may_be_hartree = _is_atomic("energy", configured.energy, ("Hartree",))
    may_be_bohr = _is_atomic("length", configured.length, ("Bohr",))
    if settings.old_rules and may_be_hartree and may_be_bohr:
        assumed = {"energy": "Hartree", "length": "Bohr"}
    return file_units(settings, assumed).factors, findings


def _is_atomic(quantity: str, unit: str | None, atomic_units: tuple[str, ...]) -> bool:
    """Return whether the unit is one of these, or could be, since it is not given."""
    return unit is None or any(unit_factor(quantity, unit) == unit_factor(quantity, name) for name in atomic_units)


def _frame(begin: list[str], lines: Iterator[str], factors: dict[str, float], findings: list[Finding]) -> RawFrame:
    rows: dict[str, list[list[str]]] = {"atom": [], "lattice": [], "energy": [], "charge": []}
    for keyword, *rest in frame_rows(lines, "begin", "end"):
        if keyword in rows:
            rows[keyword].append(rest)
    atoms = rows["atom"]
    width, forces_at = _layout(begin)
    require_width("atom", atoms, width)
    if len(rows["lattice"]) not in (0, 3):
        raise FrameError(f"it has {len(rows['lattice'])} lattice lines, not three or none. Correct it.")
    cell = table("lattice", rows["lattice"], 3) if rows["lattice"] else np.zeros((3, 3))
    frame = RawFrame(
        numbers=from_symbols([atom[3] for atom in atoms]),
        positions=table("a position", [atom[:3] for atom in atoms], 3) * factors["length"],
        cell=cell * factors["length"],
        pbc=np.full(3, cell.any()),
        standard=True,
        findings=list(findings),
    )
    if rows["energy"]:
        frame.values["energy"] = table("energy", [row[:1] for row in rows["energy"]], 1) * factors["energy"]
    if rows["charge"]:
        frame.values["total_charge"] = " ".join(rows["charge"][-1][:1])
    if forces_at:
        forces = [atom[forces_at : forces_at + 3] for atom in atoms]
        frame.arrays["forces"] = table("a force", forces, 3) * factors["forces"]
    return frame


def _layout(begin: list[str]) -> tuple[int, int | None]:
    """Return an atom's number of values, and where its force starts. RuNNer 2 names the columns after `begin`."""
    named_columns = [word for word in begin if "=" not in word]  # n2p2 has `begin set=train`
    width = 0
    forces_at = None
    for column in named_columns or _USUAL_COLUMNS:
        if column in ("force(3)", "forces(3)"):
            forces_at = width
        size = re.search(r"\((\d{1,6})\)$", column)
        width += int(size[1]) if size else 1
    if width < 4:
        raise FrameError("its line `begin` must be bare or go on with `position(3) element`. Correct it.")
    return width, forces_at


def _recognise(head: Head) -> object:
    begin = re.search(r"(?m)^[ \t]*begin\s", head.text)
    return begin and re.search(r"(?m)^[ \t]*atom(?:[ \t]+[-+.\d]\S*){3}[ \t]+[A-Z]", head.text[begin.end() :])


def _made_from(path: Path) -> list[Path]:
    """Return the files that n2p2 writes beside input.data in the same format: its split, and predictions."""
    names = ("train.data", "test.data", "output.data") if path.name == "input.data" else ()
    return [path.with_name(name) for name in names]


FORMAT = FileFormat("n2p2's input.data", _recognise, read, order=1, supersedes=_made_from)
