"""LAMMPS's text dumps. They hold forces at most, and no energy."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from ase.data import atomic_masses

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.file_units import file_units
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import MAX_ATOMS, RawFrame
from hvdtrain.data.reading.sets.conversions import are_symbols, from_symbols, from_types
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.data.reading.text.lines import lines_of
from hvdtrain.data.reading.text.tables import columns, require_width, table
from hvdtrain.runtime.errors import FrameError

_UNIT_STYLES = {
    "metal": {"energy": "eV", "length": "Angstrom"},
    "real": {"energy": "kcal/mol", "length": "Angstrom"},
    "electron": {"energy": "Hartree", "length": "Bohr"},
}
_MASS_TOLERANCE = 0.1  # u
_CUT_SHORT = "the file is cut short. Remove this frame."
_NO_STYLE = Finding(
    Kind.UNKNOWN_UNIT,
    "state no units. Set data.units.energy to eV for `units metal` or to kcal/mol for `units real`, or write the dump "
    "with `dump_modify units yes`",
    ("forces",),
)
_NO_BOUNDARY = Finding(Kind.NOTE, "state no boundary conditions and are read as periodic")
_NO_NEWLINE = Finding(Kind.NOTE, "end the file without a newline; check that the last number is whole")
_FROM_MASSES = Finding(Kind.NOTE, "take their elements from their masses; data.type_map overrides that")
_CARBON_OVERRULED = Finding(Kind.NOTE, "name every atom C, LAMMPS's default, so data.type_map is followed")
_ALL_CARBON = Finding(
    Kind.UNKNOWN_UNIT,
    "have several types that are all named C, as LAMMPS names them without `dump_modify element`. List the element of "
    "each type in data.type_map",
)


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of a dump, with their atoms in the order of their ids."""
    with lines_of(path, "LAMMPS") as lines:
        yield from _frames(lines.not_blank(), settings)


def _frames(lines: Iterator[str], settings: ReadingConfig) -> Iterator[RawFrame]:
    factors, about_units = _units(None, settings)
    count = None
    box = None
    is_inside_frame = False
    for line in lines:
        is_inside_frame = True
        match line.split():
            case ["ITEM:", "UNITS"]:  # only before the first frame
                factors, about_units = _units(_take(lines, 1)[0].strip(), settings)
            case ["ITEM:", "NUMBER", "OF", "ATOMS"]:
                count = _count(_take(lines, 1)[0].strip())
            case ["ITEM:", "BOX", "BOUNDS", *words]:
                box = _box(words, [row.split() for row in _take(lines, 3)])
            case ["ITEM:", "ATOMS", *header] if count is not None and box is not None:
                frame = _frame(header, _take(lines, count), box, factors, settings.type_map)
                frame.findings += about_units
                yield frame
                count = None
                box = None
                is_inside_frame = False
            case ["ITEM:", *words] if not {"ATOMS", "ENTRIES"} & set(words):  # TIME, TIMESTEP
                _take(lines, 1)
            case _:
                raise FrameError(
                    f"{line.strip()!r:.80} is out of place: a frame has NUMBER OF ATOMS, BOX BOUNDS and that many "
                    "ATOMS. Correct it, or write the file with `dump custom`."
                )
    if is_inside_frame:
        raise FrameError(_CUT_SHORT)


def _take(lines: Iterator[str], count: int) -> list[str]:
    taken = list(islice(lines, count))
    if len(taken) < count:
        raise FrameError(_CUT_SHORT)
    return taken


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 0 < int(text) <= MAX_ATOMS:
        raise FrameError(f"it has {text:.40} atoms, and a frame may have from 1 to {MAX_ATOMS:,}. Remove it.")
    return int(text)


def _units(style: str | None, settings: ReadingConfig) -> tuple[dict[str, float], list[Finding]]:
    """Return the factors to eV and Å for a style of LAMMPS's `units`, or for none, and the findings about them."""
    configured = settings.units
    if style and style not in _UNIT_STYLES and not (configured.energy and configured.length):
        raise FrameError(
            f"it is in `units {style:.20}`, and only metal, real and electron are converted. Write it in one of "
            "those, or set data.units.energy and data.units.length."
        )
    units = file_units(settings, _UNIT_STYLES.get(style or "", {}), complete=style in _UNIT_STYLES)
    if style or configured.energy or configured.forces:
        return units.factors, units.findings
    return units.factors, [_NO_STYLE]


def _box(words: list[str], rows: list[list[str]]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the cell, and where it is periodic if the file says."""
    flags = [word == "pp" for word in words if re.fullmatch("[pfsm]{2}", word)]
    pbc = np.array(flags) if len(flags) == 3 else None
    if "abc" in words:  # general triclinic: each vector, and a component of the origin
        return table("BOX BOUNDS", rows, 4)[:, :3], pbc
    bounds = table("BOX BOUNDS", rows, 3 if "xy" in words or len(rows[0]) == 3 else 2)
    xy = xz = yz = 0.0
    if bounds.shape[1] == 3:
        tilts = bounds[:, 2]
        tilt_names = [word for word in words if word in ("xy", "xz", "yz")]
        if len(tilt_names) == 3:
            tilts = tilts[np.argsort(tilt_names)]
        xy, xz, yz = tilts
    # The bounds are those of the upright box around the tilted one.
    x, y, z = bounds[:, 1] - bounds[:, 0] - [abs(xy) + abs(xz), abs(yz), 0]
    return np.array([[x, 0, 0], [xy, y, 0], [xz, yz, z]]), pbc


def _frame(
    header: list[str],
    lines: list[str],
    box: tuple[np.ndarray, np.ndarray | None],
    factors: dict[str, float],
    type_map: list[str] | None,
) -> RawFrame:
    cell, pbc = box
    atoms = [line.split() for line in lines]
    require_width("ATOMS", atoms, len(header))
    ids = columns(("id",), header, atoms)
    if ids is not None:  # the order of the lines depends on which processor held each atom
        atoms = [atoms[place] for place in np.argsort(ids.ravel(), kind="stable")]
    positions = _positions(header, atoms, cell)
    numbers, findings = _elements(header, atoms, type_map)
    if pbc is None:
        findings.append(_NO_BOUNDARY)
    if not lines[-1][-1].isspace():
        findings.append(_NO_NEWLINE)
    forces = columns(("fx", "fy", "fz"), header, atoms)
    return RawFrame(
        numbers=numbers,
        positions=positions * factors["length"],
        cell=cell * factors["length"],
        pbc=np.ones(3, bool) if pbc is None else pbc,
        arrays={} if forces is None else {"forces": forces * factors["forces"]},
        standard=True,
        findings=findings,
    )


def _positions(header: list[str], atoms: list[list[str]], cell: np.ndarray) -> np.ndarray:
    """Return Cartesian positions, from columns that may be scaled (s) or unwrapped (u)."""
    for ending in ("", "s", "u", "su"):
        positions = columns([axis + ending for axis in "xyz"], header, atoms)
        if positions is not None:
            return positions @ cell if "s" in ending else positions
    raise FrameError("it has no positions. Write it with `dump custom` and the columns id type x y z fx fy fz.")


def _elements(
    header: list[str], atoms: list[list[str]], type_map: list[str] | None
) -> tuple[np.ndarray, list[Finding]]:
    """Return the atomic numbers, from symbols, or else from the type map, or else from masses, and any findings."""
    types = _words("type", header, atoms)
    has_numbered_types = bool(types) and all(map(str.isdecimal, types))
    # LAMMPS calls every atom C unless it is told the elements.
    may_be_default = has_numbered_types and set(_words("element", header, atoms)) == {"C"}
    symbols = _symbols(header, atoms)
    if symbols and not (may_be_default and type_map):
        findings = [_ALL_CARBON] if may_be_default and set(types) != {"1"} else []
        return from_symbols(symbols), findings
    if not (has_numbered_types and type_map):
        by_mass = _elements_by_mass(header, atoms)
        if by_mass is not None:
            return by_mass, [_FROM_MASSES]
    if not has_numbered_types:
        raise FrameError(
            "it has neither elements nor numbered types. Write it with the column `type` and set data.type_map, or "
            "with the column `element` and `dump_modify element`."
        )
    numbers = from_types(whole_numbers("type", np.array(types, dtype=float)), 1, type_map)
    findings = [_CARBON_OVERRULED] if may_be_default and (numbers != 6).any() else []
    return numbers, findings


def _words(name: str, header: list[str], atoms: list[list[str]]) -> list[str]:
    """Return the words in a column, or nothing if the dump does not have it."""
    if name not in header:
        return []
    place = header.index(name)
    return [atom[place] for atom in atoms]


def _symbols(header: list[str], atoms: list[list[str]]) -> list[str]:
    """Return the first column that holds chemical symbols, or nothing."""
    for name in ("element", "typelabel", "type"):
        words = _words(name, header, atoms)
        if words and are_symbols(words):
            return words
    return []


def _elements_by_mass(header: list[str], atoms: list[list[str]]) -> np.ndarray | None:
    """Return the atomic numbers, if the dump has masses and each is that of an element."""
    masses = columns(("mass",), header, atoms)
    if masses is None:
        return None
    distinct, places = np.unique(masses.ravel(), return_inverse=True)
    if len(distinct) > 118:
        return None
    gaps = np.abs(distinct[:, None] - atomic_masses[1:119])
    if not (gaps.min(axis=1) < _MASS_TOLERANCE).all():
        return None
    elements = gaps.argmin(axis=1) + 1
    return elements[places]


FORMAT = FileFormat(
    "a LAMMPS dump",
    lambda head: re.search(r"(?m)^ITEM: TIMESTEP\s", head.text),
    read,
    distinctive=False,  # beside DFT data it is more often a model's trajectory than labels
)
