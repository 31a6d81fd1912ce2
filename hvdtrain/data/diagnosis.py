"""What is legal in the data but probably not meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data import reference_energies
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.plausibility import doubts_about, median
from hvdtrain.data.reading.findings import findings_in
from hvdtrain.data.reading.labels import ELECTRONIC_STATE
from hvdtrain.data.reading.sources import matches
from hvdtrain.data.statistics import Statistics
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.runtime.text import counted

_SPARSE = 4.0  # Å between the closest atoms of a typical frame
_LARGEST_BINDING_ENERGY = 15.0  # eV/atom
# Limits for single frames.
_CLOSE_PAIR = 0.5  # Å
_LARGE_FORCE = 100.0  # eV/Å
_ENERGY_OUTLIER = 2.0  # eV/atom from the median, and also ten times the usual deviation
_MOST_FILES_NAMED = 3
_MOST_NAMED = 10


def warnings_about(dataset: Dataset, config: Config) -> Iterator[str]:
    statistics = dataset.statistics
    yield from about_files(dataset.stores)
    stores = [*dataset.stores, *([dataset.replay.store] if dataset.replay else [])]
    for pattern in config.data.per_file:
        if config.data.old_rules and not any(matches(path, pattern) for store in stores for path in store.paths):
            yield f"data.per_file has the pattern {pattern}, which matches no file."
    if len(keys := dataset.train.store.head_keys) > 1 and not config.data.use_head_key:
        yield (
            f"The frames differ in their `head` key ({_first_few([key or 'none' for key in keys], ', ')}), which this "
            "run ignores, so it may blend levels of theory. A new run with data.use_head_key: true keeps them apart."
        )
    for head in statistics.heads:
        prefix = f"Head {head}: " if len(statistics.heads) > 1 else ""
        yield from (prefix + warning for warning in _about_references(statistics, head, bool(config.model.init_from)))
    if isinstance(config.data.validation, float) and config.data.validation and not len(dataset.validation):
        yield "No frame can be spared for validation, since the model needs them all or has been trained on them."
    if count := dataset.taken_out.get("train"):
        yield f"Taken out of training, since data.test or data.validation has them too: {counted(count, 'frame')}."
    if count := dataset.taken_out.get("validation"):
        yield f"Taken out of validation, since data.train has them too: {counted(count, 'frame')}."
    for (first, second), count in shared_frames(dataset).items():
        if count:
            yield f"{count:,} {second} frames are also in {first}, so their errors will look too good."
    for name, frames in dataset.splits.items():
        for problem, rows in suspicious_frames(frames, statistics).items():
            yield f"Found {counted(len(rows), f'{name} frame')} with {problem}, first {frames.store.locate(rows[0])}."


def _about_references(statistics: Statistics, head: str, fine_tuning: bool) -> Iterator[str]:
    own = statistics.heads[head]
    if own.residual_rms > _LARGEST_BINDING_ENERGY:
        yield (
            f"The reference energies are far from the data: they leave {own.residual_rms:,.0f} eV/atom (RMS) "
            "for the model to learn. Check that all files and references share a level of theory and data.units, "
            "or set data.reference_energies: fit."
        )
    if own.undetermined and not fine_tuning:
        yield (
            "The compositions of the training frames do not determine the reference energies of "
            f"{', '.join(own.undetermined)}. The fitted values suit these compositions, but energies of others, "
            "and so of reactions, can be far off. If you need those, give data.reference_energies."
        )
    if (absent := [symbol for symbol in statistics.elements if symbol not in own.elements]) and not fine_tuning:
        yield (
            f"No training frame has {', '.join(absent)}, so those reference energies are another head's, and energies "
            "with those elements can be far off. If you need them, give data.reference_energies."
        )


def about_files(stores: Sequence[Store]) -> Iterator[str]:
    """A few of each kind, so that a common one cannot hide the others."""
    by_kind = defaultdict(list)
    yield from _about_electronic_states(stores)
    for store in stores:
        yield from (f"Left out: {path}{problem}" for path, problem in store.unreadable.items())
        yield from _about_unconverged(store)
        yield from _about_lost_labels(store)
        for path, warning in _about_each_file(store.frames()):
            by_kind[re.sub(r"[\d.,+e]", "", warning)].append(f"{path}: {warning}")
    for warnings in by_kind.values():
        yield from warnings[:_MOST_FILES_NAMED]
        if len(warnings) > _MOST_FILES_NAMED:
            yield f"The same holds for {len(warnings) - _MOST_FILES_NAMED:,} more files."


def shared_frames(dataset: Dataset) -> dict[tuple[str, str], int]:
    """For each two splits, how many frames of the later one have a geometry that the earlier one has too."""
    return {
        (first, second): int(np.isin(later.column("identity"), earlier.column("identity")).sum()) if len(later) else 0
        for (first, earlier), (second, later) in combinations(dataset.splits.items(), 2)
    }


def suspicious_frames(frames: FrameSet, statistics: Statistics) -> dict[str, np.ndarray]:
    """The rows of the frames that have each problem, for the problems that some frame has."""
    found = {
        f"atoms closer than {_CLOSE_PAIR} Å": frames.rows[frames.column("closest_pair") < _CLOSE_PAIR],
        f"a force over {_LARGE_FORCE:.0f} eV/Å": frames.rows[frames.column("largest_force") > _LARGE_FORCE],
        "no two atoms within the cutoff": frames.rows[frames.column("edges") == 0],
        "no label": frames.rows[~frames.column("labelled").any(axis=1)],
    }
    outliers = [frames.rows[:0]]
    for head, own in frames.by_head().items():
        energies = np.array(statistics.reference_energies(head))
        labelled, residuals = reference_energies.residuals(own, statistics.elements, energies)
        deviations = np.abs(residuals - median(residuals))
        outliers.append(labelled.rows[deviations > max(_ENERGY_OUTLIER, 10 * median(deviations))])
    found["an energy far from the others'"] = np.sort(np.concatenate(outliers))
    return {problem: rows for problem, rows in found.items() if len(rows)}


def _about_unconverged(store: Store) -> Iterator[str]:
    frames = FrameSet(store, np.flatnonzero(store.index["unconverged"]))
    if len(frames):
        fate = "kept, as data.keep_unconverged is set" if store.keeps_unconverged else "left out"
        cure = "" if store.keeps_unconverged else " `data.keep_unconverged: true` keeps such frames."
        yield f"The SCF cycle did not converge in {counted(len(frames), 'frame')}, {fate}: {_places(frames)}.{cure}"


def _about_lost_labels(store: Store) -> Iterator[str]:
    frames = FrameSet(store, np.flatnonzero(store.index["lost_labels"]))
    if len(frames):
        yield f"No label can be used in {counted(len(frames), 'frame')}, left out: {_places(frames)}."


def _places(frames: FrameSet) -> str:
    """The first few files, each with the numbers of its first few frames."""
    store, places = frames.store, []
    for path, in_file in frames.by_file():
        numbers = in_file.rows - store.file_starts[store.file_of(in_file.rows)]
        places.append(f"{path}, frame {_first_few(numbers.tolist(), ', ')}")
    return _first_few(places, "; ")


def _about_electronic_states(stores: Sequence[Store]) -> Iterator[str]:
    cure = (
        "The model sees only the atoms, so it cannot tell two states of one structure apart. Train a model for each, "
        "unless the atoms decide the state."
    )
    for name in ELECTRONIC_STATE:
        counts = sum((Counter(notes[name]) for store in stores for notes in store.notes), Counter[str]())
        if len(counts) > 1:
            values = _first_few([f"{value} in {count:,}" for value, count in counts.most_common()], ", ")
            yield f"The frames differ in {name} ({values}). {cure}"


def _first_few(items: Sequence[object], joint: str) -> str:
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return joint.join(map(str, items[:_MOST_NAMED])) + more


def _about_each_file(frames: FrameSet) -> Iterator[tuple[Path, str]]:
    for path, notes in zip(frames.store.paths, frames.store.notes, strict=True):
        for finding, count in findings_in(notes).items():
            yield path, finding.about(count)
    for doubt in doubts_about(frames.store):
        yield doubt.path, f"{doubt.problem}. Check data.units.{doubt.setting}."
    for path, in_file in frames.by_file():
        closest = in_file.column("closest_pair")
        typical = median(closest[np.isfinite(closest)])
        if typical > _SPARSE:
            yield path, f"the closest atoms are typically {typical:.3g} Å apart. Check data.units.length."
