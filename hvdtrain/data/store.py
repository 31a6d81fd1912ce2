"""Prepared frames in memory-mapped files, which all ranks on a node share through the page cache.

A store is a folder. `index.bin` has a row per frame, with all that planning and normalising need.
`numbers.bin` and `atoms.bin` have a row per atom. `about.json` has the counts and notes of each file.
"""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.data.frames import Frame
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.targets import FORCES, TARGETS, Target

ELEMENT_SLOTS = len(chemical_symbols)

INDEX_ROW = np.dtype(
    [
        ("first_atom", "<i8"),
        ("config_type", "<i4"),  # a position in about.json's list
        ("checksum", "<u4"),  # of the rest of this row, and of the frame's atoms
        ("edges", "<i8"),
        ("identity", "<u8"),  # a hash of the geometry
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
    ],
    align=True,
)
ATOM_ROW = np.dtype([("position", "<f8", 3), *((t.name, "<f8", t.shape) for t in TARGETS if t.per_atom)])
TABLES = {"index": INDEX_ROW, "numbers": np.dtype("u1"), "atoms": ATOM_ROW}

_CHUNK = 16_384  # frames; bounds the memory of a pass over the whole store


def table_rows(
    frames: Sequence[Frame], neighbours: Sequence[tuple[int, float]], config_types: Sequence[int]
) -> dict[str, np.ndarray]:
    """The rows of each of TABLES, given each frame's edges and closest pair. A missing label is stored as zeros."""
    index = np.zeros(len(frames), INDEX_ROW)
    index["edges"], index["closest_pair"] = zip(*neighbours, strict=True)
    index["config_type"] = config_types
    for column in ("weights", "cell", "volume", "pbc"):
        index[column] = [getattr(frame, column) for frame in frames]
    index["atoms"] = [len(frame.numbers) for frame in frames]
    index["isolated"] = [frame.is_isolated_atom for frame in frames]
    index["unconverged"] = [frame.unconverged for frame in frames]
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
    index["checksum"] = _checksums(index, numbers, atoms)
    return {"index": index, "numbers": numbers, "atoms": atoms}


def _checksums(index: np.ndarray, numbers: np.ndarray, atoms: np.ndarray) -> list[int]:
    """Of frames whose atoms follow one another."""
    bytes_of_rows = index.view(np.uint8).reshape(len(index), -1)[:, INDEX_ROW.fields["edges"][1] :]  # type: ignore[index]
    spans = pairwise([0, *np.cumsum(index["atoms"]).tolist()])
    return [
        zlib.crc32(atoms[start:end].tobytes(), zlib.crc32(numbers[start:end].tobytes(), zlib.crc32(row.tobytes())))
        for row, (start, end) in zip(bytes_of_rows, spans, strict=True)
    ]


class Store:
    def __init__(self, folder: Path, paths: Sequence[Path], digest: str, keep_unconverged: bool) -> None:
        self.folder, self.keeps_unconverged = folder, keep_unconverged
        self.paths = list(paths)
        self.digest = digest  # of the files' content alone
        about = json.loads((folder / "about.json").read_text())
        self.notes: list[dict[str, Any]] = [defaultdict(dict, notes) for notes in about["notes"]]  # by file
        self.unreadable = {self.paths[file]: problem for file, problem in about["unreadable"]}
        self.config_types: list[str] = about["config_types"]
        self.file_starts = np.cumsum([0, *about["frames"]])
        self.index, self.numbers, self.atoms = (
            np.memmap(folder / f"{name}.bin", dtype=row, mode="r").view(np.ndarray) for name, row in TABLES.items()
        )

    @cached_property
    def element_count(self) -> int:
        present = np.zeros(ELEMENT_SLOTS, dtype=bool)
        for start in range(0, len(self.numbers), 64 * _CHUNK):
            present[self.numbers[start : start + 64 * _CHUNK]] = True
        return int(present.sum())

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

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These frames' rows of each table, checked, since a store can go bad during a run of days."""
        raw_index = self.index.view(np.uint8).reshape(len(self.index), -1)  # a copy by fields would lose the padding
        index = raw_index[rows].view(INDEX_ROW).ravel()
        starts, sizes = index["first_atom"], index["atoms"]
        if ((starts >= 0) & (sizes > 0) & (sizes <= len(self.numbers) - starts)).all():
            places = self.atom_rows(rows)
            numbers, atoms = self.numbers[places], self.atoms[places]
            if _checksums(index, numbers, atoms) == index["checksum"].tolist():
                return index, numbers, atoms
        raise ExplainedError(
            f"The prepared data in {self.folder} was damaged while in use. Your own files are not at fault. Run the "
            "same command again, which prepares them anew and resumes."
        )

    def usable(self) -> "FrameSet":
        """All frames but those left out as unconverged."""
        return FrameSet(self, np.flatnonzero(self.keeps_unconverged | ~self.index["unconverged"]))

    def frames(self) -> "FrameSet":
        """The usable frames but the isolated atoms."""
        usable = self.usable()
        return usable[~usable.column("isolated")]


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

    def has(self, target: Target) -> np.ndarray:
        return self.store.index["labelled"][self.rows, TARGETS.index(target)]

    def having(self, target: Target) -> "FrameSet":
        return self[self.has(target)]

    def labels(self, target: Target) -> np.ndarray:
        """A row for each atom or for each frame, with zeros where there is no label."""
        if target.per_atom:
            return self.store.atoms[target.name][self.store.atom_rows(self.rows)]
        return self.column(target.name)

    def sizes(self, target: Target) -> np.ndarray:
        """How many numbers the target has in each frame."""
        return target.components * (self.column("atoms") if target.per_atom else np.ones(len(self), dtype=np.int32))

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
            if len(first) == self.store.element_count:
                break
        return dict(sorted(first.items()))

    def by_file(self) -> Iterator[tuple[Path, "FrameSet"]]:
        """Each file that has frames here, with them. `rows` must be ascending."""
        bounds = np.searchsorted(self.rows, self.store.file_starts)
        for path, start, end in zip(self.store.paths, bounds, bounds[1:], strict=False):
            if end > start:
                yield path, self[start:end]

    def label_count(self, target: Target) -> int:
        """How many numbers are labelled."""
        return int(self.sizes(target)[self.has(target)].sum())

    def force_rms(self) -> float | None:
        components = self.label_count(FORCES)
        return math.sqrt(self.column("force_squares").sum() / components) if components else None
