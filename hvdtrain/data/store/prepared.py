"""Prepared frames in memory-mapped files, which all ranks on a node share through the page cache.

A store is a folder. `index.bin` has a row per frame, with all that planning and normalising need.
`numbers.bin` and `atoms.bin` have a row per atom. `about.json` has the counts and notes of each file.
"""

import hashlib
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.data.reading.electronic_state import UNSTATED, Stated
from hvdtrain.data.reading.findings import Finding, Kind, findings_in
from hvdtrain.data.store.tables import INDEX_ROW, TABLES, checksums
from hvdtrain.runtime.errors import ExplainedError, InputError
from hvdtrain.targets import DEFAULT_HEAD, FORCES, TARGETS, Target

ELEMENT_SLOTS = len(chemical_symbols)

_CHUNK = 16_384  # frames; bounds the memory of a pass over the whole store


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


class Store:
    """The parsed frames of some files, in the tables `index`, `numbers` and `atoms`. A frame is known by its row."""

    def __init__(
        self,
        folder: Path,
        paths: Sequence[Path],
        about: Mapping[str, Any],
        tables: Mapping[str, np.ndarray],
        hashes: Sequence[Sequence[str]] = (),
        keep_unconverged: bool = False,
    ) -> None:
        self.folder = folder
        self.keeps_unconverged = keep_unconverged
        self.uses_states = True  # if not, no frame is taken to state a charge or a spin
        self.paths = list(paths)
        self.hashes = hashes  # by file, the SHA-256 of each block
        self.digest = digest([digest(blocks) for blocks in hashes])  # of the files' content alone
        self.notes: list[dict[str, Any]] = [defaultdict(dict, notes) for notes in about["notes"]]  # by file
        self.unreadable = {self.paths[file]: problem for file, problem in about["unreadable"]}
        self.config_types: list[str] = about["names"]["config_type"]
        self.head_keys: list[str] = about["names"]["head"]
        self.file_starts = np.cumsum([0, *about["frames"]])
        self.index = tables["index"]
        self.numbers = tables["numbers"]
        self.atoms = tables["atoms"]
        self.assign_heads([None] * len(paths))
        self.assign_weights([1.0] * len(paths), {})

    @classmethod
    def open(
        cls, folder: Path, paths: Sequence[Path], hashes: Sequence[Sequence[str]], keep_unconverged: bool
    ) -> "Store":
        """Map the store in `folder`, which was made from the files at `paths`."""
        tables = {name: np.memmap(folder / f"{name}.bin", row, "r").view(np.ndarray) for name, row in TABLES.items()}
        store = cls(folder, paths, json.loads((folder / "about.json").read_text()), tables, hashes, keep_unconverged)
        store._require_known_structures()
        return store

    def noted(self, topic: str) -> Counter[str]:
        """Return what the readers have noted on a topic in all files, such as the keys `present`, with how often."""
        counts: Counter[str] = Counter()
        for notes in self.notes:
            counts.update(notes[topic])
        return counts

    def findings(self) -> Iterator[tuple[Path, Finding, int]]:
        """Yield what the readers found remarkable, each with its file and its number of frames."""
        for path, notes in zip(self.paths, self.notes, strict=True):
            for finding, frames in findings_in(notes).items():
                yield path, finding, frames

    def _require_known_structures(self) -> None:
        """Refuse frames whose elements or unit of length are unknown, since they are of no use for anything."""
        for path, finding, frames in self.findings():
            if finding.kind is Kind.UNKNOWN_UNIT and not finding.labels:
                raise InputError(f"{path}: {finding.about(frames)}")

    def assign_heads(self, by_file: Sequence[str | None], use_keys: bool = True, otherwise: str = DEFAULT_HEAD) -> None:
        """Give each frame its file's head, else that of its key. Heads are not stored, so renaming rebuilds nothing."""
        by_key = [key if key and use_keys else otherwise for key in self.head_keys]
        self.heads = list(dict.fromkeys(filter(None, [*by_file, *by_key])))
        places = {head: place for place, head in enumerate(self.heads)}
        self._file_heads = np.array([places[head] if head else -1 for head in by_file])
        self._key_heads = np.array([places[head] if head else -1 for head in by_key])

    def rename_heads(self, new_name: Callable[[str], str]) -> None:
        """Rename every head. Different heads must keep different names."""
        self.heads = [new_name(head) for head in self.heads]

    def head_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the position in `heads` of each frame's head."""
        of_file = self._file_heads[self.file_of(rows)]
        return np.where(of_file < 0, self._key_heads[self.index["head"][rows]], of_file)

    def assign_weights(self, by_file: Sequence[float], by_config_type: Mapping[str, float]) -> None:
        """Set the config's factors on the frames' weights, which are not stored either."""
        self._file_weights = np.array(by_file)
        self._type_weights = np.array([by_config_type.get(name, 1.0) for name in self.config_types])

    def weight_of(self, rows: np.ndarray) -> np.ndarray:
        """What the config multiplies these frames' own weights by."""
        return self._file_weights[self.file_of(rows)] * self._type_weights[self.index["config_type"][rows]]

    @cached_property
    def element_count(self) -> int:
        """The number of different elements in the store."""
        present = np.zeros(ELEMENT_SLOTS, dtype=bool)
        for start in range(0, len(self.numbers), 64 * _CHUNK):
            present[self.numbers[start : start + 64 * _CHUNK]] = True
        return int(present.sum())

    def file_of(self, rows: Any) -> Any:
        """Return the position in `paths` of the file of one row, or of each of several."""
        return np.searchsorted(self.file_starts, rows, side="right") - 1

    def locate(self, row: int) -> str:
        """The file and frame, as messages name them. Frames count from 0, as in ASE."""
        file = self.file_of(row)
        name = os.fsencode(self.paths[file]).decode(errors="backslashreplace")  # it need not be UTF-8
        return f"{name}, frame {row - self.file_starts[file]}"

    def atom_rows(self, rows: np.ndarray) -> np.ndarray:
        """Where the atoms of these frames are in `numbers` and `atoms`."""
        sizes = self.index["atoms"][rows]
        ends = np.cumsum(sizes)
        return np.repeat(self.index["first_atom"][rows] - (ends - sizes), sizes) + np.arange(sizes.sum())

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return these frames' rows of each table. They are checked, since a store can go bad during a run of days."""
        raw_index = self.index.view(np.uint8).reshape(len(self.index), -1)  # a copy by fields would lose the padding
        index = raw_index[rows].view(INDEX_ROW).ravel()
        starts, sizes = index["first_atom"], index["atoms"]
        if ((starts >= 0) & (sizes > 0) & (sizes <= len(self.numbers) - starts)).all():
            places = self.atom_rows(rows)
            numbers, atoms = self.numbers[places], self.atoms[places]
            if checksums(index, numbers, atoms) == index["checksum"].tolist():
                return index, numbers, atoms
        raise ExplainedError(
            f"The prepared data in {self.folder} was damaged while in use. Your own files are not at fault. Run the "
            "same command again, which prepares them anew and resumes."
        )

    def usable(self) -> "FrameSet":
        """All frames but those that are left out, as unconverged or because they have lost all their labels."""
        converged = self.keeps_unconverged | ~self.index["unconverged"]
        return FrameSet(self, np.flatnonzero(converged & ~self.index["lost_labels"]))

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

    def __getitem__(self, selection: Any) -> "FrameSet":
        return FrameSet(self.store, self.rows[selection])

    def column(self, name: str) -> np.ndarray:
        """Return each frame's value in a column of the index."""
        return self.store.index[name][self.rows]

    def has(self, target: Target) -> np.ndarray:
        """Return for each frame whether it has this label."""
        return self.store.index["labelled"][self.rows, TARGETS.index(target)]

    def having(self, target: Target) -> "FrameSet":
        return self[self.has(target)]

    def is_among(self, others: "FrameSet") -> np.ndarray:
        """Return for each frame whether one of the others has the same geometry, charge and spin."""
        return np.isin(self.identities(), others.identities())

    def stated(self) -> np.ndarray:
        """Return what each frame says of its electrons, as (frames, 3) in the order of `Stated`."""
        return self.column("state") if self.store.uses_states else np.tile(Stated(), (len(self), 1))

    def identities(self) -> np.ndarray:
        """Return a hash of each frame's geometry and state. A neutral frame of the lowest spin has its geometry's."""
        charges, spins, lowest_spins = self.stated().T
        charges = np.where(charges == UNSTATED, 0, charges)
        excess_spins = np.where(spins == UNSTATED, 0, spins - lowest_spins)
        codes = np.rint(100 * charges).astype(np.int64) + (np.rint(100 * excess_spins).astype(np.int64) << 32)
        return self.column("geometry").astype(np.int64) + codes

    def labels(self, target: Target) -> np.ndarray:
        """Return a target's labels, in a row for each atom or for each frame, with zeros where there is none."""
        if target.per_atom:
            return self.store.atoms[target.name][self.store.atom_rows(self.rows)]
        return self.column(target.name)

    def sizes(self, target: Target) -> np.ndarray:
        """How many numbers the target has in each frame."""
        return target.components * (self.column("atoms") if target.per_atom else np.ones(len(self), dtype=np.int32))

    def chunks(self) -> Iterator["FrameSet"]:
        """Yield the frames in sets that are small enough to hold in memory."""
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

    def sample(self, size: int) -> "FrameSet":
        """Return about `size` evenly spaced frames, and among them a frame of every element."""
        is_first_with_element = np.isin(self.rows, list(self.first_frames_by_element().values()))
        stride = math.ceil(len(self) / size)
        return self[is_first_with_element | (np.arange(len(self)) % stride == 0)]

    def by_file(self) -> Iterator[tuple[Path, "FrameSet"]]:
        """Each file that has frames here, with them. `rows` must be ascending."""
        bounds = np.searchsorted(self.rows, self.store.file_starts)
        for path, start, end in zip(self.store.paths, bounds, bounds[1:], strict=False):
            if end > start:
                yield path, self[start:end]

    def by_head(self) -> dict[str, "FrameSet"]:
        """Return the frames of each head that has some here, `default` first and the others by name."""
        places = self.store.head_of(self.rows)
        frames_of = {self.store.heads[place]: self[places == place] for place in np.unique(places)}
        return {head: frames_of[head] for head in sorted(frames_of, key=lambda head: (head != DEFAULT_HEAD, head))}

    def head_index(self, heads: Sequence[str]) -> np.ndarray:
        """Where each frame's head is in `heads`, or -1."""
        places = np.array([heads.index(head) if head in heads else -1 for head in self.store.heads])
        return places[self.store.head_of(self.rows)]

    def label_count(self, target: Target) -> int:
        """Return how many numbers of this target have a label."""
        return int(self.sizes(target)[self.has(target)].sum())

    def median_over_atoms(self, values: np.ndarray) -> float:
        """Return the median of one value for each frame, where a frame counts as often as it has atoms."""
        order = np.argsort(values)
        atoms_so_far = self.column("atoms")[order].cumsum()
        return float(values[order[np.searchsorted(atoms_so_far, atoms_so_far[-1] / 2)]])

    def force_rms(self) -> float | None:
        """Return the root mean square of the labelled force components, or None if there are none."""
        components = self.label_count(FORCES)
        return math.sqrt(self.column("force_squares").sum() / components) if components else None
