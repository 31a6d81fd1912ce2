"""The .cfg files of MLIP, which fits moment tensor potentials: in eV and Å, with types that count from 0."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.sets.conversions import from_types
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.data.reading.stress import ZERO_STRESS
from hvdtrain.data.reading.text.lines import lines_of
from hvdtrain.data.reading.text.tables import columns, frame_rows, require_width, table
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
    """Yield the frame of each block from BEGIN_CFG to END_CFG."""
    with lines_of(path, "MLIP") as all_lines:
        lines = all_lines.not_blank()
        for line in lines:
            words = line.partition("#")[0].split()
            if words == ["BEGIN_CFG"]:
                yield _frame(_fields(lines), settings.type_map)
            elif words:
                raise FrameError(f"{line.strip()!r:.80} stands where BEGIN_CFG should. Remove it.")


def _fields(lines: Iterator[str]) -> _Fields:
    """Read the rest of a frame that has begun."""
    fields: _Fields = {}
    rows: list[list[str]] = []
    for words in frame_rows(lines, "BEGIN_CFG", "END_CFG"):
        keyword = words[0].lower().rstrip(":")
        if keyword not in _KEYWORDS:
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
    size = _number("Size", fields["size"]) if "size" in fields else len(atoms)
    if size != len(atoms):
        raise FrameError(f"its Size is {size:g}, but AtomData has {len(atoms)} lines. Correct it.")
    # A slab or a wire has only the vectors along which it is periodic.
    vectors = table("Supercell", [row for row in fields.get("supercell", []) if row], 3)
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
    if types is None:
        types = np.zeros(len(atoms))
    numbers = from_types(whole_numbers("type", types), 0, type_map)

    is_periodic = np.arange(3) < len(vectors) if cell.any() else np.zeros(3, bool)
    frame = RawFrame(numbers, positions, cell, is_periodic, standard=True, unconverted=True)
    frame.unconverged = ["EFS_by", "VASP_not_converged"] in fields.get("feature", [])
    if "energy" in fields:
        frame.values["energy"] = _number("Energy", fields["energy"])
    forces = columns(("fx", "fy", "fz"), header, atoms)
    if forces is not None:
        frame.arrays["forces"] = forces
    if "plusstress" in fields:
        virial = _virial(*fields["plusstress"])
        if virial.any():
            frame.values["virial"] = virial
        else:
            frame.findings.append(ZERO_STRESS)
    elif fields.keys() & {"stress", "virial"}:
        frame.findings.append(_OLD_STRESS)
    return frame


def _number(name: str, rows: list[list[str]]) -> float:
    return table(name, [list(chain(*rows))], 1).item()


def _virial(header: list[str], *rows: list[str]) -> np.ndarray:
    if sorted(header) != sorted(_VOIGT):
        raise FrameError(f"PlusStress must name its components, {' '.join(_VOIGT)} in any order. Correct it.")
    (components,) = table("PlusStress", [list(chain(*rows))], 6)
    return components[[header.index(name) for name in _VOIGT]]


FORMAT = FileFormat("MTP's .cfg", lambda head: re.match(r"(?:\s|#.*\n)*+BEGIN_CFG\s", head.text), read)
