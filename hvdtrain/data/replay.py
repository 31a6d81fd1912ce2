"""The frames that fine-tuning replays: choosing them, and keeping them without their files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.batches import species_table
from hvdtrain.data.heads import REPLAY_HEAD
from hvdtrain.data.reading.frames import Frame
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.data.store.tables import NAMED_COLUMNS, table_rows
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS

_COLUMNS = ("atoms", "cell", "pbc", "volume", "edges", "closest_pair")


def choose(store: Store, known: Sequence[str], wanted: Sequence[str], count: int, seed: int) -> FrameSet:
    """Of the frames that have only `known` elements, those with the largest share of `wanted` atoms.

    Chance decides between equals, so frames of other elements fill what is left. Those are forgotten too.
    """
    pool, is_known, is_wanted = store.frames(), species_table(known) >= 0, species_table(wanted) >= 0
    shares = [np.zeros(0)]
    for chunk, counts in pool.compositions():
        shares.append(np.where(counts @ ~is_known, -1, counts @ is_wanted / chunk.column("atoms")))
    share, order = np.concatenate(shares), np.random.RandomState(seed).permutation(len(pool))
    order = order[np.argsort(-share[order], kind="stable")][:count]
    if not len(chosen := pool[np.sort(order[share[order] >= 0])]):
        raise InputError(
            f"No frame of replay.files ({store.paths[0]}) has only elements that the model to continue from knows, "
            f"which are {', '.join(known)}. Give frames like those that it was trained on."
        )
    store.assign_heads([REPLAY_HEAD] * len(store.paths))
    return chosen


def as_arrays(frames: FrameSet, labels: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """For a checkpoint. A store's own rows would not do, since their layout may change with any release."""
    store, (index, numbers, atoms) = frames.store, frames.store.read(frames.rows)
    files = store.file_of(frames.rows)
    return {column: index[column].copy() for column in _COLUMNS} | {
        "numbers": numbers,
        "positions": atoms["position"].copy(),
        "labels": dict(labels),
        "paths": [str(path) for path in store.paths],
        "hashes": store.hashes,
        "files": files,
        "places": frames.rows - store.file_starts[files],
    }


def from_arrays(arrays: Mapping[str, Any]) -> FrameSet:
    return _ReplayStore(arrays).usable()


class _ReplayStore(Store):
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        ends = np.cumsum(arrays["atoms"]).tolist()
        frames = [_frame(arrays, n, slice(end - arrays["atoms"][n], end)) for n, end in enumerate(ends)]
        names: dict[str, dict[str, int]] = {column: {} for column in NAMED_COLUMNS}
        tables = table_rows(frames, list(zip(arrays["edges"], arrays["closest_pair"], strict=True)), names)
        tables["index"]["first_atom"] = ends - arrays["atoms"]
        paths, self._places = list(map(Path, arrays["paths"])), arrays["places"]
        about = {
            "frames": np.bincount(arrays["files"], minlength=len(paths)),
            "names": {column: list(known) for column, known in names.items()},
            "notes": [{} for _ in paths],
            "unreadable": [],
        }
        super().__init__(Path("memory"), paths, about, tables, arrays["hashes"])

    def locate(self, row: int) -> str:
        return f"{self.paths[self.file_of(row)]}, frame {self._places[row]}"


def _frame(arrays: Mapping[str, Any], number: int, atoms: slice) -> Frame:
    cell, pbc, volume = (arrays[column][number] for column in ("cell", "pbc", "volume"))
    labels = {
        target.name: arrays["labels"][target.name][atoms if target.per_atom else number]
        for target in TARGETS
        if target.name in arrays["labels"] and (volume or not target.needs_cell)
    }
    geometry = arrays["numbers"][atoms], arrays["positions"][atoms], cell, pbc, volume
    return Frame(*geometry, labels, [1.0] * len(TARGETS), config_type="", unconverged=False, head=REPLAY_HEAD)
