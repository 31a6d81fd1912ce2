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
from hvdtrain.data.reading.text.tables import lines_of, lines_until, require_width, table
from hvdtrain.runtime.errors import FrameError

_USUAL_COLUMNS = ["position(3)", "element", "charge", "atom_energy", "forces(3)"]


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    factors, findings = _units(settings)
    lines = lines_of(path)
    for line in lines:
        keyword, *rest = line.partition("#")[0].split() or [""]
        if keyword == "begin":
            yield _frame(rest, lines, factors, findings)
        elif keyword in ("atom", "lattice", "energy", "end"):
            raise FrameError(f"{line.strip()!r:.80} has no line `begin` before it. Correct it.")


def _units(settings: ReadingConfig) -> tuple[dict[str, float], list[Finding]]:
    """The config must give them. Only beside energies that are not in atomic units do lengths default to Å."""
    given = settings.units
    cure = "Set data.units.energy and data.units.length. The usual pairs are Hartree with Bohr, and eV with Angstrom"
    findings = []
    if not given.length and _is_atomic("energy", given.energy, ("Hartree", "Rydberg")):
        findings.append(Finding(Kind.UNKNOWN_UNIT, f"state no units, and n2p2 has no fixed ones. {cure}"))
    elif not given.energy:
        findings.append(Finding(Kind.UNKNOWN_UNIT, f"state no energy unit. {cure}", ("energy", "forces")))
    assumed = {}
    if settings.old_rules and _is_atomic("energy", given.energy, ("Hartree",)):
        assumed = {"energy": "Hartree", "length": "Bohr"} if _is_atomic("length", given.length, ("Bohr",)) else {}
    return file_units(settings, assumed).factors, findings


def _is_atomic(quantity: str, unit: str | None, atomic_units: tuple[str, ...]) -> bool:
    """Whether the unit is one of these, or could be, since it is not given."""
    return unit is None or any(unit_factor(quantity, unit) == unit_factor(quantity, name) for name in atomic_units)


def _frame(begin: list[str], lines: Iterator[str], factors: dict[str, float], findings: list[Finding]) -> RawFrame:
    rows: dict[str, list[list[str]]] = {"atom": [], "lattice": [], "energy": [], "charge": []}
    for keyword, *rest in lines_until("end", "begin", lines):
        rows.get(keyword, []).append(rest)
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
    """The number of an atom's values, and where its force starts. RuNNer 2 names the columns after `begin`."""
    width, forces_at = 0, None
    for column in [word for word in begin if "=" not in word] or _USUAL_COLUMNS:  # n2p2 has `begin set=train`
        if column in ("force(3)", "forces(3)"):
            forces_at = width
        width += int(size[1]) if (size := re.search(r"\((\d{1,6})\)$", column)) else 1
    if width < 4:
        raise FrameError("its line `begin` must be bare or go on with `position(3) element`. Correct it.")
    return width, forces_at


def _recognise(head: Head) -> object:
    begin = re.search(r"(?m)^[ \t]*begin\s", head.text)
    return begin and re.search(r"(?m)^[ \t]*atom(?:[ \t]+[-+.\d]\S*){3}[ \t]+[A-Z]", head.text[begin.end() :])


def _made_from(path: Path) -> list[Path]:
    """n2p2 writes its split of input.data, and predictions, in the same format beside it."""
    names = ("train.data", "test.data", "output.data") if path.name == "input.data" else ()
    return [path.with_name(name) for name in names]


FORMAT = FileFormat("n2p2's input.data", _recognise, read, order=1, supersedes=_made_from)
