"""The .cfg files of MLIP, which fits moment tensor potentials: in eV and Å, with types that count from 0."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.labels import ZERO_STRESS
from hvdtrain.data.reading.sets.conversions import from_types
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.data.reading.text.tables import columns, lines_of, lines_until, require_width, table
from hvdtrain.runtime.errors import FrameError

_KEYWORDS = ("size", "supercell", "atomdata", "energy", "plusstress", "stress", "virial", "feature", "features")
_VOIGT = ("xx", "yy", "zz", "yz", "xz", "xy")
_OLD_STRESS = Finding(
    Kind.UNUSABLE_LABEL,
    "have `Stress:` or `Virial:`, whose sign and scale depend on what wrote them, so it is left out; rename it to "
    "`PlusStress:` if it is in eV and positive under compression",
    ("stress",),
)

_Fields = dict[str, list[list[str]]]  # by keyword, the rest of its line and then the lines below it


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    lines = lines_of(path)
    for line in lines:
        if (words := line.partition("#")[0].split()) == ["BEGIN_CFG"]:
            yield _frame(_fields(lines), settings.type_map)
        elif words:
            raise FrameError(f"{line.strip()!r:.80} stands where BEGIN_CFG should. Remove it.")


def _fields(lines: Iterator[str]) -> _Fields:
    fields: _Fields = {}
    rows: list[list[str]] = []
    for words in lines_until("END_CFG", "BEGIN_CFG", lines):
        if (keyword := words[0].lower().rstrip(":")) not in _KEYWORDS:
            rows.append(words)
        elif keyword in fields and not keyword.startswith("feature"):
            raise FrameError(f"it has {words[0]} twice. Remove one.")
        else:
            rows = fields.setdefault(keyword, [])
            rows.append(words[1:])
    return fields


def _frame(fields: _Fields, type_map: list[str] | None) -> RawFrame:
    if "atomdata" not in fields:
        raise FrameError("it has no AtomData. Remove the frame.")
    header, *atoms = fields["atomdata"]
    require_width("AtomData", atoms, len(header))
    if "size" in fields and (size := _number("Size", fields["size"])) != len(atoms):
        raise FrameError(f"its Size is {size:g}, but AtomData has {len(atoms)} lines. Correct it.")
    # A slab or a wire has only the vectors along which it is periodic.
    vectors = table("Supercell", list(filter(None, fields.get("supercell", []))), 3)
    if len(vectors) > 3:
        raise FrameError(f"its Supercell has {len(vectors)} vectors. Correct it.")
    cell = np.concatenate([vectors, np.zeros((3 - len(vectors), 3))])
    positions = columns(("cartes_x", "cartes_y", "cartes_z"), header, atoms)
    if positions is None:
        scaled = columns(("direct_x", "direct_y", "direct_z"), header, atoms)
        if scaled is None or len(vectors) < 3:
            raise FrameError("AtomData needs cartes_x, y and z, or direct_x, y and z with a full Supercell. Add them.")
        positions = scaled @ cell
    types = columns(("type",), header, atoms)
    numbers = from_types(np.zeros(len(atoms), int) if types is None else whole_numbers("type", types), 0, type_map)

    is_periodic = np.arange(3) < len(vectors) if cell.any() else np.zeros(3, bool)
    frame = RawFrame(numbers, positions, cell, is_periodic, standard=True, unconverted=True)
    frame.unconverged = ["EFS_by", "VASP_not_converged"] in fields.get("feature", [])
    if "energy" in fields:
        frame.values["energy"] = _number("Energy", fields["energy"])
    forces = columns(("fx", "fy", "fz"), header, atoms)
    if forces is not None:
        frame.arrays["forces"] = forces
    if "plusstress" in fields:
        frame.values["virial"] = _virial(*fields["plusstress"])
        if not frame.values["virial"].any():
            del frame.values["virial"]
            frame.findings.append(ZERO_STRESS)
    elif fields.keys() & {"stress", "virial"}:
        frame.findings.append(_OLD_STRESS)
    return frame


def _number(name: str, rows: list[list[str]]) -> float:
    return table(name, [[word for row in rows for word in row]], 1).item()


def _virial(header: list[str], *rows: list[str]) -> np.ndarray:
    if sorted(header) != sorted(_VOIGT):
        raise FrameError(f"PlusStress must name its components, {' '.join(_VOIGT)} in any order. Correct it.")
    return table("PlusStress", [[word for row in rows for word in row]], 6)[0, list(map(header.index, _VOIGT))]


FORMAT = FileFormat("MTP's .cfg", lambda head: re.match(r"(?:\s|#.*\n)*+BEGIN_CFG\s", head.text), read)
