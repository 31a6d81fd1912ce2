"""Warnings about data files: what is legal in them, but probably not meant."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import DataConfig
from hvdtrain.data.plausibility import doubts_about, typical_closest_pair
from hvdtrain.data.reading.findings import Kind
from hvdtrain.data.reading.sources import is_marked_predicted
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.runtime.text import counted

_SPARSE = 4.0  # Å between the closest atoms of a typical frame
_MOST_FILES_NAMED = 3
_MOST_NAMED = 10


def about_files(stores: Sequence[Store], data: DataConfig | None = None) -> Iterator[str]:
    """Yield the warnings about some files. Each kind names only a few, so that a common one cannot hide the others.

    Predictions that `data` marks as such need no warning.
    """
    by_kind = defaultdict(list)
    for store in stores:
        yield from (f"Left out: {path}{problem}" for path, problem in store.unreadable.items())
        yield from _about_unconverged(store)
        yield from _about_lost_labels(store)
        for path, warning in _about_each_file(store, data):
            without_numbers = re.sub(r"[\d.,+e]", "", warning)
            by_kind[without_numbers].append(f"{path}: {warning}")
    for warnings in by_kind.values():
        yield from warnings[:_MOST_FILES_NAMED]
        if len(warnings) > _MOST_FILES_NAMED:
            yield f"The same holds for {len(warnings) - _MOST_FILES_NAMED:,} more files."


def _about_unconverged(store: Store) -> Iterator[str]:
    frames = FrameSet(store, np.flatnonzero(store.index["unconverged"]))
    if not len(frames):
        return
    problem = f"The SCF cycle did not converge in {counted(len(frames), 'frame')}"
    if store.keeps_unconverged:
        yield f"{problem}, kept, as data.keep_unconverged is set: {_places(frames)}."
    else:
        yield f"{problem}, left out: {_places(frames)}. `data.keep_unconverged: true` keeps such frames."


def _about_lost_labels(store: Store) -> Iterator[str]:
    frames = FrameSet(store, np.flatnonzero(store.index["lost_labels"]))
    if len(frames):
        yield f"No label can be used in {counted(len(frames), 'frame')}, left out: {_places(frames)}."


def _places(frames: FrameSet) -> str:
    """Name the first few files of some frames, each with the numbers of its first few frames."""
    store = frames.store
    places = []
    for path, in_file in frames.by_file():
        numbers = in_file.rows - store.file_starts[store.file_of(in_file.rows)]
        places.append(f"{path}, frame {first_few(numbers.tolist(), ', ')}")
    return first_few(places, "; ")


def first_few(items: Sequence[object], joint: str) -> str:
    """Join the first few items for a message, and say how many more there are."""
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return joint.join(map(str, items[:_MOST_NAMED])) + more


def _about_each_file(store: Store, data: DataConfig | None) -> Iterator[tuple[Path, str]]:
    """Yield the warnings that concern a single file, each with that file."""
    for path, finding, count in store.findings():
        is_meant = finding.kind is Kind.PREDICTED and data is not None and is_marked_predicted(path, data)
        if not is_meant:
            yield path, finding.about(count)
    for doubt in doubts_about(store):
        yield doubt.path, f"{doubt.problem}. Check data.units.{doubt.setting}."
    for path, frames in store.frames().by_file():
        typical = typical_closest_pair(frames)
        if typical > _SPARSE:
            yield path, f"the closest atoms are typically {typical:.3g} Å apart. Check data.units.length."
