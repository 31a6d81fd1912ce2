"""The rows in which a store keeps its frames."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from hvdtrain.data.reading.frames import Frame
from hvdtrain.targets import FORCES, TARGETS

INDEX_ROW = np.dtype(
    [
        ("first_atom", "<i8"),
        ("config_type", "<i4"),  # a position in about.json's list
        ("head", "<i4"),  # the same, of the frame's own key
        ("checksum", "<u4"),  # of the rest of this row, and of the frame's atoms
        ("edges", "<i8"),
        ("geometry", "<u8"),  # a hash. It decides the validation split, so it must never change.
        ("state", "<f8", 3),  # the charge and spin, as an `electronic_state.Stated`
        *((target.name, "<f8", target.shape) for target in TARGETS if not target.per_atom),
        ("weights", "<f8", len(TARGETS)),
        ("cell", "<f8", (3, 3)),
        ("volume", "<f8"),
        ("force_squares", "<f8"),
        ("atoms", "<i4"),
        ("largest_force", "<f4"),
        ("closest_pair", "<f4"),
        ("labelled", "?", len(TARGETS)),
        ("pbc", "?", 3),
        ("isolated", "?"),
        ("unconverged", "?"),
        ("lost_labels", "?"),
    ],
    align=True,
)
ATOM_ROW = np.dtype([("position", "<f8", 3), *((t.name, "<f8", t.shape) for t in TARGETS if t.per_atom)])
NAMED_COLUMNS = ("config_type", "head")
TABLES = {"index": INDEX_ROW, "numbers": np.dtype("u1"), "atoms": ATOM_ROW}

# The columns before this one are renumbered when a store is joined.
_FIRST_CHECKED_BYTE = INDEX_ROW.fields["edges"][1]  # type: ignore[index]


class Names:
    """The names that occur in each of NAMED_COLUMNS, numbered in the order in which they were met."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {column: {} for column in NAMED_COLUMNS}

    def numbers(self, column: str, names: Iterable[str]) -> list[int]:
        """Return the number of each name. A new name gets the next one."""
        known = self._numbers[column]
        return [known.setdefault(name, len(known)) for name in names]

    def as_lists(self) -> dict[str, list[str]]:
        return {column: list(known) for column, known in self._numbers.items()}


def table_rows(frames: Sequence[Frame], neighbours: Sequence[tuple[int, float]], names: Names) -> dict[str, np.ndarray]:
    """Return the rows of each of TABLES, given each frame's edges and closest pair. `names` gains the new names."""
    index = np.zeros(len(frames), INDEX_ROW)
    index["edges"], index["closest_pair"] = zip(*neighbours, strict=True)
    for column in NAMED_COLUMNS:
        index[column] = names.numbers(column, [getattr(frame, column) for frame in frames])
    for column in ("weights", "cell", "volume", "pbc", "state", "unconverged", "lost_labels"):
        index[column] = [getattr(frame, column) for frame in frames]
    index["atoms"] = [len(frame.numbers) for frame in frames]
    index["isolated"] = [frame.is_isolated_atom for frame in frames]

    numbers = np.concatenate([frame.numbers for frame in frames]).astype(np.uint8)
    positions = np.concatenate([frame.positions for frame in frames])
    atoms = np.zeros(len(numbers), ATOM_ROW)
    atoms["position"] = positions
    _fill_in_labels(frames, index, atoms)
    index["geometry"] = _geometry_hashes(index, numbers, positions)
    index["checksum"] = checksums(index, numbers, atoms)
    return {"index": index, "numbers": numbers, "atoms": atoms}


def _fill_in_labels(frames: Sequence[Frame], index: np.ndarray, atoms: np.ndarray) -> None:
    """Write the frames' labels, and the sizes of their forces, into the rows. A missing label stays zero."""
    for place, target in enumerate(TARGETS):
        labelled = np.array([target.name in frame.labels for frame in frames])
        index["labelled"][:, place] = labelled
        values = [frame.labels[target.name] for frame in frames if target.name in frame.labels]
        if not values:
            continue
        if target.per_atom:
            atoms[target.name][labelled.repeat(index["atoms"])] = np.concatenate(values)
        else:
            index[target.name][labelled] = values
    forces = atoms[FORCES.name]
    starts = np.cumsum(index["atoms"]) - index["atoms"]
    with np.errstate(over="ignore"):
        index["force_squares"] = np.add.reduceat(np.square(forces).ravel(), 3 * starts)
        index["largest_force"] = np.maximum.reduceat(np.abs(forces).ravel(), 3 * starts)


def _geometry_hashes(index: np.ndarray, numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return a hash of each frame's elements, positions and periodic cell vectors, rounded to 1e-4 Å."""
    sites = np.column_stack([numbers, np.rint(positions * 1e4)]).astype("<i8", order="C")
    cells = np.rint(index["cell"] * index["pbc"][:, :, None] * 1e4).astype("<i8")
    digests = []
    for (start, end), cell in zip(_atom_spans(index), cells, strict=True):
        digests.append(hashlib.sha256(sites[start:end].tobytes() + cell.tobytes()).digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8")


def checksums(index: np.ndarray, numbers: np.ndarray, atoms: np.ndarray) -> list[int]:
    """Return each frame's CRC-32. The frames' atoms must follow one another in `numbers` and `atoms`."""
    bytes_of_rows = index.view(np.uint8).reshape(len(index), -1)[:, _FIRST_CHECKED_BYTE:]
    sums = []
    for row, (start, end) in zip(bytes_of_rows, _atom_spans(index), strict=True):
        checksum = zlib.crc32(row.tobytes())
        checksum = zlib.crc32(numbers[start:end].tobytes(), checksum)
        sums.append(zlib.crc32(atoms[start:end].tobytes(), checksum))
    return sums


def _atom_spans(index: np.ndarray) -> Iterable[tuple[int, int]]:
    return pairwise([0, *np.cumsum(index["atoms"]).tolist()])
