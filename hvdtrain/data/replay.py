"""The frames that fine-tuning replays: choosing them, and keeping them without their files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.batches import species_table
from hvdtrain.data.heads import REPLAY_HEAD
from hvdtrain.data.reading.frames import Frame
from hvdtrain.data.states import State, places_in
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.data.store.tables import Names, table_rows
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS

_COLUMNS = ("atoms", "cell", "pbc", "volume", "edges", "closest_pair")


def choose(
    store: Store, known: Sequence[str], states: Sequence[State], wanted: Sequence[str], count: int, seed: int
) -> FrameSet:
    """Return up to `count` frames that have only `known` elements: those with the largest share of `wanted` atoms.

    Chance decides between equals, so frames of other elements fill what is left. Those are forgotten too. If the
    model has recorded its `states`, the frames must be in one of them.
    """
    pool = store.frames()
    is_unknown = species_table(known) < 0
    is_wanted = species_table(wanted) >= 0
    chunk_shares = [np.zeros(0)]
    for chunk, counts in pool.compositions():
        wanted_share = counts[:, is_wanted].sum(axis=1) / chunk.column("atoms")
        chunk_shares.append(np.where(counts[:, is_unknown].any(axis=1), -1, wanted_share))
    shares = np.concatenate(chunk_shares)
    if states:
        shares[places_in(states, pool) < 0] = -1
    shuffled = np.random.RandomState(seed).permutation(len(pool))
    best = shuffled[np.argsort(-shares[shuffled], kind="stable")][:count]
    frames = pool[np.sort(best[shares[best] >= 0])]
    if not len(frames):
        raise InputError(
            f"No frame of replay.files ({store.paths[0]}) has only elements that the model to continue from knows, "
            f"which are {', '.join(known)}, and a charge and spin that it knows. Give frames like those that it was "
            "trained on."
        )
    store.assign_heads([REPLAY_HEAD] * len(store.paths))
    return frames


def as_arrays(frames: FrameSet, labels: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the frames as plain arrays for a checkpoint, since a store's layout may change with any release."""
    store = frames.store
    index, numbers, atoms = store.read(frames.rows)
    files = store.file_of(frames.rows)
    return {column: index[column].copy() for column in _COLUMNS} | {
        "state": frames.stated(),
        "numbers": numbers,
        "positions": atoms["position"].copy(),
        "labels": dict(labels),
        "paths": [str(path) for path in store.paths],
        "hashes": store.hashes,
        "files": files,
        "places": frames.rows - store.file_starts[files],
    }


def from_arrays(arrays: Mapping[str, Any]) -> FrameSet:
    """Return the frames that `as_arrays` has kept."""
    return _ReplayStore(arrays).usable()


class _ReplayStore(Store):
    """A store in memory, whose frames still name the places in the files that they came from."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        ends = np.cumsum(arrays["atoms"]).tolist()
        frames = [_frame(arrays, n, slice(end - arrays["atoms"][n], end)) for n, end in enumerate(ends)]
        names = Names()
        tables = table_rows(frames, list(zip(arrays["edges"], arrays["closest_pair"], strict=True)), names)
        tables["index"]["first_atom"] = ends - arrays["atoms"]
        paths = [Path(path) for path in arrays["paths"]]
        self._places = arrays["places"]
        about = {
            "frames": np.bincount(arrays["files"], minlength=len(paths)),
            "names": names.as_lists(),
            "notes": [{} for _ in paths],
            "unreadable": [],
        }
        super().__init__(Path("memory"), paths, about, tables, arrays["hashes"])

    def locate(self, row: int) -> str:
        return f"{self.paths[self.file_of(row)]}, frame {self._places[row]}"


def _frame(arrays: Mapping[str, Any], number: int, atoms: slice) -> Frame:
    """Return one of the kept frames. `atoms` says where its rows are in the per-atom arrays."""
    volume = arrays["volume"][number]
    labels = {}
    for target in TARGETS:
        if target.name in arrays["labels"] and (volume or not target.needs_cell):
            labels[target.name] = arrays["labels"][target.name][atoms if target.per_atom else number]
    return Frame(
        numbers=arrays["numbers"][atoms],
        positions=arrays["positions"][atoms],
        cell=arrays["cell"][number],
        pbc=arrays["pbc"][number],
        volume=volume,
        labels=labels,
        weights=[1.0] * len(TARGETS),
        config_type="",
        unconverged=False,
        head=REPLAY_HEAD,
        state=tuple(arrays["state"][number]),
    )
