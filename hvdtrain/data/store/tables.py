"""The rows in which a store keeps its frames."""

import hashlib
import zlib
from collections.abc import Sequence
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
        ("identity", "<u8"),  # a hash of the geometry. It decides the validation split, so it must never change.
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


def table_rows(
    frames: Sequence[Frame], neighbours: Sequence[tuple[int, float]], names: dict[str, dict[str, int]]
) -> dict[str, np.ndarray]:
    """The rows of each of TABLES, given each frame's edges and closest pair. A missing label is stored as zeros.

    `names` numbers the values of each of NAMED_COLUMNS, and gains the new ones.
    """
    index = np.zeros(len(frames), INDEX_ROW)
    index["edges"], index["closest_pair"] = zip(*neighbours, strict=True)
    for column, known in names.items():
        index[column] = [known.setdefault(getattr(frame, column), len(known)) for frame in frames]
    for column in ("weights", "cell", "volume", "pbc"):
        index[column] = [getattr(frame, column) for frame in frames]
    index["atoms"] = [len(frame.numbers) for frame in frames]
    index["isolated"] = [frame.is_isolated_atom for frame in frames]
    index["unconverged"] = [frame.unconverged for frame in frames]
    index["lost_labels"] = [frame.lost_labels for frame in frames]
    index["labelled"] = [[target.name in frame.labels for target in TARGETS] for frame in frames]

    numbers = np.concatenate([frame.numbers for frame in frames]).astype(np.uint8)
    atoms = np.zeros(len(numbers), ATOM_ROW)
    atoms["position"] = positions = np.concatenate([frame.positions for frame in frames])
    for target, labelled in zip(TARGETS, index["labelled"].T, strict=True):
        if values := [frame.labels[target.name] for frame in frames if target.name in frame.labels]:
            if target.per_atom:
                atoms[target.name][labelled.repeat(index["atoms"])] = np.concatenate(values)
            else:
                index[target.name][labelled] = values
    forces = atoms[FORCES.name]
    starts = np.cumsum(index["atoms"]) - index["atoms"]
    with np.errstate(over="ignore"):
        index["force_squares"] = np.add.reduceat(np.square(forces).ravel(), 3 * starts)
        index["largest_force"] = np.maximum.reduceat(np.abs(forces).ravel(), 3 * starts)

    sites = np.column_stack([numbers, np.rint(positions * 1e4)]).astype("<i8", order="C")
    cells = np.rint(index["cell"] * index["pbc"][:, :, None] * 1e4).astype("<i8")
    geometries = zip(starts.tolist(), index["atoms"].tolist(), cells, strict=True)
    digests = (
        hashlib.sha256(sites[start : start + n].tobytes() + cell.tobytes()).digest()[:8]
        for start, n, cell in geometries
    )
    index["identity"] = np.frombuffer(b"".join(digests), "<u8")
    index["checksum"] = checksums(index, numbers, atoms)
    return {"index": index, "numbers": numbers, "atoms": atoms}


def checksums(index: np.ndarray, numbers: np.ndarray, atoms: np.ndarray) -> list[int]:
    """Of frames whose atoms follow one another."""
    bytes_of_rows = index.view(np.uint8).reshape(len(index), -1)[:, INDEX_ROW.fields["edges"][1] :]  # type: ignore[index]
    spans = pairwise([0, *np.cumsum(index["atoms"]).tolist()])
    return [
        zlib.crc32(atoms[start:end].tobytes(), zlib.crc32(numbers[start:end].tobytes(), zlib.crc32(row.tobytes())))
        for row, (start, end) in zip(bytes_of_rows, spans, strict=True)
    ]
