"""Prepared frames in memory-mapped files, which all ranks on a node share through the page cache.

A store is a folder. `index.bin` has a row per frame, with all that planning and normalising need.
`numbers.bin` and `atoms.bin` have a row per atom. `about.json` has the counts and notes of each file.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.data.frames import QUANTITIES, Frame

STORE_VERSION = 1
ELEMENT_SLOTS = len(chemical_symbols)

INDEX_ROW = np.dtype(
    [
        ("first_atom", "<i8"),
        ("edges", "<i8"),
        ("atoms", "<i4"),
        ("config_type", "<i4"),  # a position in about.json's list
        ("identity", "<u8"),  # a hash of the geometry
        ("energy", "<f8"),
        ("stress", "<f8", 6),
        ("weights", "<f8", len(QUANTITIES)),
        ("cell", "<f8", (3, 3)),
        ("volume", "<f8"),
        ("force_squares", "<f8"),
        ("largest_force", "<f4"),
        ("closest_pair", "<f4"),
        ("labelled", "?", len(QUANTITIES)),
        ("pbc", "?", 3),
        ("isolated", "?"),
        ("padding", "u1"),  # keeps rows aligned
    ]
)
ATOM_ROW = np.dtype([("position", "<f8", 3), ("force", "<f8", 3)])
TABLES = {"index": INDEX_ROW, "numbers": np.dtype("u1"), "atoms": ATOM_ROW}

_CHUNK = 16_384  # frames; bounds the memory of a pass over the whole store


def table_rows(frame: Frame, edges: int, closest_pair: float, config_type: int) -> tuple[tuple, bytes, bytes]:
    """A frame's index row, and its bytes in the two atom tables. A missing label is stored as zeros."""
    numbers = frame.numbers.astype(np.uint8).tobytes()
    atoms = np.zeros((len(numbers), 6))
    atoms[:, :3] = frame.positions
    if frame.forces is not None:
        atoms[:, 3:] = frame.forces
    forces = atoms[:, 3:].ravel()
    geometry = np.rint(np.concatenate([frame.positions, frame.cell * frame.pbc[:, None]]) * 1e4).astype("<i8")
    row = (
        0,
        edges,
        len(numbers),
        config_type,
        int.from_bytes(hashlib.blake2b(numbers + geometry.tobytes(), digest_size=8).digest(), "little"),
        frame.energy or 0.0,
        0.0 if frame.stress is None else frame.stress,
        frame.weights,
        frame.cell,
        frame.volume,
        forces @ forces,
        min(np.abs(forces).max(), 1e30),
        closest_pair,
        (frame.energy is not None, frame.forces is not None, frame.stress is not None),
        frame.pbc,
        frame.is_isolated_atom,
        0,
    )
    return row, numbers, atoms.tobytes()


def is_whole(folder: Path) -> bool:
    """False if the store is absent, or a scratch purge or a full disk has been at it."""
    try:
        rows = json.loads((folder / "about.json").read_text())["rows"]
        return all((folder / f"{name}.bin").stat().st_size == rows[name] * TABLES[name].itemsize for name in rows)
    except (OSError, ValueError, KeyError):
        return False


class Store:
    def __init__(self, folder: Path, paths: Sequence[Path], digest: str) -> None:
        self.folder = folder
        self.paths = list(paths)
        self.digest = digest  # of the files' content alone
        about = json.loads((folder / "about.json").read_text())
        self.notes: list[dict[str, Any]] = about["notes"]  # by file
        self.config_types: list[str] = about["config_types"]
        self.file_starts = np.cumsum([0, *about["frames"]])
        self.index, self.numbers, self.atoms = (
            np.memmap(folder / f"{name}.bin", dtype=row, mode="r").view(np.ndarray) for name, row in TABLES.items()
        )

    def file_of(self, rows: Any) -> Any:
        return np.searchsorted(self.file_starts, rows, side="right") - 1

    def locate(self, row: int) -> str:
        """The file and frame, as messages name them. Frames count from 0, as in ASE."""
        file = self.file_of(row)
        return f"{self.paths[file]}, frame {row - self.file_starts[file]}"

    def atom_rows(self, rows: np.ndarray) -> np.ndarray:
        """Where the atoms of these frames are in `numbers` and `atoms`."""
        sizes = self.index["atoms"][rows]
        ends = np.cumsum(sizes)
        return np.repeat(self.index["first_atom"][rows] - (ends - sizes), sizes) + np.arange(sizes.sum())

    def frames(self) -> "FrameSet":
        """All frames but the isolated atoms."""
        return FrameSet(self, np.flatnonzero(~self.index["isolated"]))


@dataclass(frozen=True)
class FrameSet:
    """Some frames of a store, such as a split."""

    store: Store
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Any) -> "FrameSet":
        return FrameSet(self.store, self.rows[chosen])

    def column(self, name: str) -> np.ndarray:
        return self.store.index[name][self.rows]

    def chunks(self) -> Iterator["FrameSet"]:
        return (self[start : start + _CHUNK] for start in range(0, len(self), _CHUNK))

    def compositions(self) -> Iterator[tuple["FrameSet", np.ndarray]]:
        """Chunks of frames, each with its atom counts by frame and atomic number."""
        for chunk in self.chunks():
            offsets = np.repeat(np.arange(len(chunk)) * ELEMENT_SLOTS, chunk.column("atoms"))
            slots = offsets + self.store.numbers[self.store.atom_rows(chunk.rows)]
            yield chunk, np.bincount(slots, minlength=len(chunk) * ELEMENT_SLOTS).reshape(len(chunk), -1)

    def first_frames_by_element(self) -> dict[int, int]:
        """For each atomic number present, in ascending order, the row of the first frame that has it."""
        first: dict[int, int] = {}
        for chunk, counts in self.compositions():
            for number in np.flatnonzero(counts.any(axis=0)).tolist():
                if number not in first:
                    first[number] = int(chunk.rows[np.argmax(counts[:, number] > 0)])
        return dict(sorted(first.items()))

    def by_file(self) -> Iterator[tuple[Path, "FrameSet"]]:
        """Each file that has frames here, with them. `rows` must be ascending."""
        bounds = np.searchsorted(self.rows, self.store.file_starts)
        for path, start, end in zip(self.store.paths, bounds, bounds[1:], strict=False):
            if end > start:
                yield path, self[start:end]

    def label_counts(self) -> np.ndarray:
        """How many numbers are labelled, for each of QUANTITIES."""
        labelled = self.column("labelled")
        return labelled.sum(axis=0) * [1, 0, 6] + [0, 3 * self.column("atoms")[labelled[:, 1]].sum(), 0]
